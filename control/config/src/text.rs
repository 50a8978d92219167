//! Helpers for untrusted text: reading it from a file, splitting it, and printing it safely.

use std::borrow::Cow;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use ipnet::{IpNet, Ipv4Net};
use memchr::memmem;

const MAX_FILE_MIB: u64 = 16;

/// What is printed in place of a secret.
pub const HIDDEN: &str = "(hidden)";
/// A run of this many bytes that is also in a secret is hidden, even if it is only part of a word.
const SECRET_RUN: usize = 8;
/// A secret's word of at least this length is hidden even inside a longer word. Hiding shorter ones
/// there would leave little of a text.
const MIN_EMBEDDED_WORD: usize = 4;

/// Reads a whole file, up to a bound in size and time.
pub(crate) fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    ringway_host::files::read(path, MAX_FILE_MIB << 20)
}

/// Decodes UTF-8 or UTF-16, and makes every line end a `\n`. Undecodable bytes become U+FFFD,
/// which is harmless in a comment and refused in a value.
pub fn decode(bytes: &[u8]) -> String {
    // A byte-order mark overrules this guess.
    let guess = match bytes {
        [1..=127, 0, ..] => UTF_16LE,
        [0, 1..=127, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (mut text, encoding, _) = guess.decode(bytes);
    if encoding != UTF_8 && bytes.len() % 2 == 1 {
        // Drop the half character that `echo >> FILE` leaves.
        text.to_mut().pop();
    }
    let text = text
        .trim_start_matches('\u{feff}')
        .trim_end_matches('\u{1a}');
    let text = text
        .replace("\r\r\n", "\n")
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    // Files joined by `cat` have a byte-order mark at the start of each part.
    text.replace("\n\u{feff}", "\n")
}

/// Quotes outside text for a message, escaped and cut to a bounded length.
pub fn quote(text: &str) -> String {
    const MAX_CHARS: usize = 80;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Quotes text that was not understood. It names the first non-ASCII character, which may be a
/// look-alike of an ASCII one.
pub(crate) fn quote_unknown(text: &str) -> String {
    match text.chars().find(|c| !c.is_ascii()).map(u32::from) {
        Some(code) => format!("{} (U+{code:04X} is not ASCII)", quote(text)),
        None => quote(text),
    }
}

/// Returns the first `max_bytes` of `text`, with [`HIDDEN`] for whatever may have come from one of
/// `secrets`.
pub fn without_secrets<'a>(
    text: &[u8],
    max_bytes: usize,
    secrets: impl Iterator<Item = &'a [u8]>,
) -> Vec<u8> {
    // Search beyond the end, to find a secret that begins just before it.
    let head = &text[..text.len().min(max_bytes.saturating_add(SECRET_RUN))];
    let mut hidden = vec![false; head.len()];
    for secret in secrets {
        mark_secret(head, secret, &mut hidden);
    }
    let mut shown = Vec::new();
    for (at, &byte) in text.iter().enumerate().take(max_bytes) {
        if !hidden[at] {
            shown.push(byte);
        } else if at == 0 || !hidden[at - 1] {
            shown.extend(HIDDEN.bytes());
        }
    }
    shown
}

/// Marks in `hidden` the bytes of `head` that may have come from `secret`.
fn mark_secret(head: &[u8], secret: &[u8], hidden: &mut [bool]) {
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

/// Advises on a wrong `word`: names the nearest of `choices`, or lists them if none is near.
pub fn suggest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    const MAX_LISTED: usize = 24;
    // Likeness is the sum of two scores from 0 to 1. A three-letter word with two letters swapped
    // just reaches this threshold.
    const MIN_LIKENESS: f64 = 1.2;
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let choices: Vec<&str> = choices.into_iter().collect();
    let likeness = |choice: &str| {
        strsim::normalized_damerau_levenshtein(&word, choice) + strsim::jaro_winkler(&word, choice)
    };
    let nearest = choices.iter().map(|choice| (likeness(choice), choice));
    match nearest.max_by(|a, b| a.0.total_cmp(&b.0)) {
        None => "none is defined".to_owned(),
        Some((score, choice)) if score > MIN_LIKENESS && choices.len() > 6 => {
            format!("did you mean `{choice}`?")
        }
        Some((score, choice)) if score > MIN_LIKENESS => {
            format!("did you mean `{choice}`? (choices: {})", choices.join(", "))
        }
        Some(_) if choices.len() <= MAX_LISTED => format!("use one of: {}", choices.join(", ")),
        Some(_) => format!("use one of: {}, ...", choices[..MAX_LISTED].join(", ")),
    }
}

/// Escapes the characters that would break a line or steer a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_terminal_control) {
        return text.into();
    }
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if is_terminal_control(c) {
            out.extend(c.escape_default())
        } else {
            out.push(c)
        }
    }
    out.into()
}

/// Whether `c` is a control character, a line separator or a bidirectional override.
pub(crate) fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes a number with a noun whose plural ends in `s`, as in `2 flows`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats a duration as it would be written in the file.
pub fn format_duration(duration: Duration) -> String {
    let signed = jiff::SignedDuration::try_from(duration).unwrap_or(jiff::SignedDuration::MAX);
    format!("{signed:#}")
}

/// Parses an IP address, with or without brackets. An IPv4-mapped address becomes IPv4.
pub fn bare_ip(text: &str) -> Option<IpAddr> {
    let ip: IpAddr = without_brackets(text).parse().ok()?;
    Some(ip.to_canonical())
}

pub(crate) fn without_brackets(text: &str) -> &str {
    let inner = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    inner.unwrap_or(text)
}

/// Parses a network and clears its host bits. An IPv4-mapped network becomes IPv4.
pub fn cidr(text: &str) -> Option<IpNet> {
    let network = text.replace(['[', ']'], "").parse::<IpNet>().ok()?.trunc();
    // Clients are compared as IPv4, so a rule in the mapped form would never match.
    match (network, network.addr().to_canonical()) {
        (IpNet::V6(_), IpAddr::V4(ip)) => Ipv4Net::new(ip, network.prefix_len().checked_sub(96)?)
            .ok()
            .map(IpNet::V4),
        _ => Some(network),
    }
}

/// Splits `host:port`, where the host may be missing or IPv6, and the port may be missing.
pub fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (text, None),
    }
}
