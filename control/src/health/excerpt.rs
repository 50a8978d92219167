//! The start of a backend's reply, as text that is safe to log.
//!
//! A backend may echo what the check sent, and that may be a password. So any text that the reply
//! shares with the check's `send` strings, or with the query string of its path, is hidden.

use memchr::memmem;
use ringway_config::schema::Check;

const MAX_BYTES: usize = 80;
/// A run of this many bytes that the check also sent is hidden, even if it is only part of a word.
const SECRET_RUN: usize = 8;
/// A sent word of at least this length is hidden even inside a longer word of the reply. Hiding
/// shorter ones there would leave little of a reply.
const MIN_EMBEDDED_WORD: usize = 4;

/// Returns the start of `reply`, quoted and escaped, or `None` if it is blank.
pub(super) fn excerpt(check: &Check, reply: &[u8]) -> Option<String> {
    let query = check
        .path
        .split_once('?')
        .map(|(_, query)| query.as_bytes());
    let sent = check.steps.iter().map(|step| &step.send[..]);
    quote(reply, sent.chain(query))
}

fn quote<'a>(reply: &[u8], secrets: impl Iterator<Item = &'a [u8]>) -> Option<String> {
    let reply = reply.trim_ascii();
    if reply.is_empty() {
        return None;
    }
    // Search beyond the end of the excerpt, to find a secret that begins just before that end.
    let head = &reply[..reply.len().min(MAX_BYTES + SECRET_RUN)];
    let mut hidden = vec![false; head.len()];
    for secret in secrets {
        hide(head, secret, &mut hidden);
    }
    let mut text = String::new();
    for (at, byte) in head.iter().enumerate().take(MAX_BYTES) {
        if !hidden[at] {
            text.extend(byte.escape_ascii().map(char::from));
        } else if at == 0 || !hidden[at - 1] {
            text.push_str("(hidden)");
        }
    }
    let cut = if reply.len() > MAX_BYTES { "..." } else { "" };
    Some(format!("\"{text}\"{cut}"))
}

/// Marks in `hidden` the bytes of `head` that may have come from `secret`.
fn hide(head: &[u8], secret: &[u8], hidden: &mut [bool]) {
    for (at, run) in head.windows(SECRET_RUN).enumerate() {
        if memmem::find(secret, run).is_some() {
            hidden[at..at + SECRET_RUN].fill(true);
        }
    }
    let is_separator = |byte: &u8| byte.is_ascii_control() || b" \"'".contains(byte);
    let is_punctuation = |byte: &u8| byte.is_ascii() && !byte.is_ascii_alphanumeric();
    let words = secret
        .split(is_separator)
        .chain(secret.split(is_punctuation));
    for word in words.filter(|word| (1..SECRET_RUN).contains(&word.len())) {
        for start in memmem::find_iter(head, word) {
            let end = start + word.len();
            let stands_alone = head[..start].last().is_none_or(is_punctuation)
                && head.get(end).is_none_or(is_punctuation);
            if stands_alone || word.len() >= MIN_EMBEDDED_WORD {
                hidden[start..end].fill(true);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quoted(sent: &str, reply: &str) -> String {
        quote(reply.as_bytes(), [sent.as_bytes()].into_iter()).unwrap()
    }

    #[test]
    fn control_bytes_and_quotes_are_escaped() {
        assert_eq!(quoted("", "a\x1b[2J\"\nb\r\n"), r#""a\x1b[2J\"\nb""#);
    }

    #[test]
    fn an_echoed_password_is_hidden_whole_or_in_part() {
        for (sent, reply, expected) in [
            ("AUTH 'p@s!'\r\n", "-ERR bad `p@s!`", "-ERR bad `(hidden)`"),
            ("AUTH ab\r\n", "cable ab", "cable (hidden)"),
            ("key=hunter2&x", "no hunter2", "no (hidden)"),
            ("AUTH correcthorse", "no: <correcthor>", "no: <(hidden)>"),
            ("AUTH wrong\r\n", "-WRONGPASS no", "-WRONGPASS no"),
        ] {
            assert_eq!(quoted(sent, reply), format!("\"{expected}\""));
        }
    }

    #[test]
    fn a_password_that_straddles_the_cut_is_hidden() {
        for padding in 60..MAX_BYTES {
            let reply = format!("{}0123456789", "-".repeat(padding));
            assert!(!quoted("0123456789", &reply).contains('0'), "{padding}");
        }
    }
}
