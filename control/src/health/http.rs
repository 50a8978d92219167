//! The request of an HTTP probe, and the verdict on its answer.
//!
//! A full HTTP client will not do: it rejects an answer that comes before the request, and check
//! scripts often send one.

use httparse::Status::{Complete, Partial};
use ringway_config::schema::Check;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::io::{MAX_ANSWER_BYTES, ProbeError, end_of, missing_text, read_more};

const MAX_HEADERS: usize = 128;

/// Sends the request, and reads into `answer` until the verdict is known.
pub(super) async fn exchange(
    check: &Check,
    host: &str,
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    answer: &mut Vec<u8>,
) -> Result<(), ProbeError> {
    let Check { method, path, .. } = check;
    let length = if ["POST", "PUT"].contains(&&**method) {
        "Content-Length: 0\r\n"
    } else {
        ""
    };
    let request = format!(
        "{method} {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: ringway/{}\r\n\
         {length}Connection: close\r\n\r\n",
        crate::VERSION
    );
    stream.write_all(request.as_bytes()).await?;
    stream.flush().await?;
    loop {
        let ended = !read_more(stream, answer).await?;
        if let Some(verdict) = evaluate(check, answer, ended) {
            return verdict.map_err(|Mismatch { reason, reply }| {
                ProbeError::Backend(reason).with_reply(check, &reply)
            });
        }
    }
}

/// Returns why a response that ended early fails the check, provided its headers are complete.
pub(super) fn verdict_if_cut_short(check: &Check, answer: &[u8]) -> Option<Mismatch> {
    end_of(b"\r\n\r\n", answer)?;
    evaluate(check, answer, true)?.err()
}

/// Why an answer fails.
#[derive(Debug, PartialEq)]
pub(super) struct Mismatch {
    pub(super) reason: String,
    /// The part of the answer to quote. It is never a header, which may hold a cookie.
    pub(super) reply: Vec<u8>,
}

pub(super) fn first_line(answer: &[u8]) -> &[u8] {
    &answer[..end_of(b"\n", answer).unwrap_or(answer.len())]
}

/// Compares the answer so far with `check`. Returns `None` while more could change the verdict.
fn evaluate(check: &Check, mut answer: &[u8], ended: bool) -> Option<Result<(), Mismatch>> {
    let fail_with = |reason: &str, reply: &[u8]| {
        Some(Err(Mismatch {
            reason: reason.to_owned(),
            reply: reply.to_vec(),
        }))
    };
    let fail = |reason: &str| fail_with(reason, &[]);
    let is_full = answer.len() >= MAX_ANSWER_BYTES;
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let (status, chunked, length) = loop {
        let mut head = httparse::Response::new(&mut headers);
        let mut parser = httparse::ParserConfig::default();
        match parser
            .ignore_invalid_headers_in_responses(true)
            .parse_response(&mut head, answer)
        {
            Ok(Complete(length)) => answer = &answer[length..],
            Ok(Partial) if !ended => return None,
            Ok(Partial) if is_full => return fail("the HTTP headers are over 64 KiB"),
            // Some scripts print a status line and close.
            Ok(Partial) if head.reason.is_some() => answer = &[],
            Ok(Partial) => return fail_with("closed without an HTTP answer", first_line(answer)),
            Err(httparse::Error::TooManyHeaders) => {
                return fail(&format!("the answer has over {MAX_HEADERS} HTTP headers"));
            }
            Err(error) => {
                return fail_with(
                    &format!("the answer is not HTTP: {error}"),
                    first_line(answer),
                );
            }
        }
        let header = |name: &str| {
            let header = head
                .headers
                .iter()
                .find(|header| header.name.eq_ignore_ascii_case(name))?;
            str::from_utf8(header.value).ok().map(str::trim)
        };
        let chunked =
            header("transfer-encoding").is_some_and(|v| v.eq_ignore_ascii_case("chunked"));
        let length = header("content-length").and_then(|value| value.parse::<usize>().ok());
        match head.code {
            Some(status @ 200..) => break (status, chunked, length),
            _ => continue,
        }
    };
    if !check.status.iter().any(|range| range.0.contains(&status)) {
        return fail(&format!("HTTP status {status}"));
    }
    let (body, whole) = match length {
        _ if chunked => join_chunks(answer),
        Some(length) if length <= answer.len() => (answer[..length].to_vec(), true),
        _ => (answer.to_vec(), false),
    };
    // An expression with `$` may match the start of a body, and not the whole of it.
    let may_grow = !(whole || ended || is_full);
    if check.is_met_by(&body) && !(may_grow && check.expect_regex.is_some()) {
        Some(Ok(()))
    } else if may_grow {
        None
    } else if is_full {
        fail_with(
            "the first 64 KiB of the answer lack the expected text",
            &body,
        )
    } else {
        fail_with(&missing_text(body.len(), "the expected text"), &body)
    }
}

/// Decodes a chunked body. Returns the body so far, and whether it has ended.
fn join_chunks(mut rest: &[u8]) -> (Vec<u8>, bool) {
    let mut body = Vec::new();
    loop {
        let (start, size) = match httparse::parse_chunk_size(rest) {
            Ok(Complete((_, 0))) | Err(_) => return (body, true),
            Ok(Complete((start, size))) => (start, size.min(rest.len() as u64) as usize),
            Ok(Partial) => return (body, false),
        };
        body.extend_from_slice(&rest[start..rest.len().min(start + size)]);
        rest = rest.get(start + size + "\r\n".len()..).unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ringway_config::keys::Section;
    use ringway_config::keys::Table;

    fn expecting(text: &str) -> Check {
        Check {
            expect: text.into(),
            ..Check::parse(&Table::default()).unwrap()
        }
    }

    #[test]
    fn no_prefix_of_a_good_answer_fails() {
        let answer = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n\
            Transfer-Encoding: chunked\r\n\r\n4\r\nprim\r\n3\r\nary\r\n0\r\n\r\n";
        for end in 0..answer.len() {
            assert!(!matches!(
                evaluate(&expecting("primary"), &answer[..end], false),
                Some(Err(_))
            ));
        }
        assert_eq!(evaluate(&expecting("primary"), answer, false), Some(Ok(())));
        assert!(
            evaluate(&expecting("replica"), answer, false)
                .unwrap()
                .is_err()
        );
    }

    #[test]
    fn bad_answers_fail_with_their_reason() {
        for (answer, reason) in [
            ("HTTP/1.1 503 No\r\n\r\n", "status 503"),
            ("SSH-2.0-OpenSSH\r\n", "not HTTP"),
            ("", "closed without"),
            ("HTTP/1.1 100 Continue\r\n", "closed without"),
            ("HTTP/1.1 200 OK\r\nX: ready\r\n\r\n", "got 0 bytes without"),
            (
                "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffffffffffffffff\r\nx",
                "got 1 bytes without",
            ),
        ] {
            let error = evaluate(&expecting("ready"), answer.as_bytes(), true)
                .unwrap()
                .unwrap_err()
                .reason;
            assert!(error.contains(reason), "{answer:?}: {error}");
        }
    }
}
