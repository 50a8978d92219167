//! The start of a backend's reply, as text that is safe to log.
//!
//! A backend may echo what the check sent, and that may be a password. So any text that the reply
//! shares with the check's secrets is hidden.

use ringway_config::schema::Check;
use ringway_config::text::without_secrets;

const MAX_BYTES: usize = 80;

/// Returns the start of `reply`, quoted and escaped, or `None` if it is blank.
pub(super) fn excerpt(check: &Check, reply: &[u8]) -> Option<String> {
    quote(reply, check.secrets())
}

pub(super) fn quote<'a>(reply: &[u8], secrets: impl Iterator<Item = &'a [u8]>) -> Option<String> {
    let reply = reply.trim_ascii();
    if reply.is_empty() {
        return None;
    }
    let text = without_secrets(reply, MAX_BYTES, secrets);
    let cut = if reply.len() > MAX_BYTES { "..." } else { "" };
    Some(format!("\"{}\"{cut}", text.escape_ascii()))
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
