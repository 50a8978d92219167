//! The steps of a check's dialogue, and the patterns that an answer must match.

use std::fmt;
use std::hash::{Hash, Hasher};

use regex::bytes::{Regex, RegexBuilder};

use crate::keys::section::refuse_unknown;
use crate::keys::show::{self, Show};
use crate::keys::{Result, Table, Value};
use crate::text::HIDDEN;

/// One step of a probe's dialogue: it sends some bytes, then waits for others. Either may be empty.
#[derive(Clone, Hash, PartialEq)]
pub struct Step {
    pub send: Vec<u8>,
    expect: Vec<u8>,
    /// The bits of `expect` that must match. A `?` in `expect_hex` clears four.
    mask: Vec<u8>,
    /// What is expected in place of `expect`.
    pattern: Option<Pattern>,
}

impl Step {
    pub(super) fn parse(value: &Value) -> Result<Self> {
        const KEYS: [&str; 5] = ["send", "expect", "send_hex", "expect_hex", "expect_regex"];
        let table = value.table()?;
        refuse_unknown(table, &KEYS)?;
        let (send, send_mask) = payload(table, "send")?;
        if !is_exact(&send_mask) {
            return Err(table.error("send_hex", "cannot hold a `?`; write the digit to send"));
        }
        let (expect, mask) = payload(table, "expect")?;
        let pattern = table.get("expect_regex").map(Pattern::parse).transpose();
        let pattern = pattern.map_err(|error| error.within("expect_regex"))?;
        if pattern.is_some() && !expect.is_empty() {
            return Err(table.error("expect_regex", "cannot stand beside `expect`; keep one"));
        }
        if send.is_empty() && expect.is_empty() && pattern.is_none() {
            return Err(value.error("a step needs `send`, `expect` or both"));
        }
        Ok(Self {
            send,
            expect,
            mask,
            pattern,
        })
    }

    pub fn expects_reply(&self) -> bool {
        !self.expect.is_empty() || self.pattern.is_some()
    }

    /// Returns the offset just past the first match of `expect` in `reply`.
    pub fn end_of_match(&self, reply: &[u8]) -> Option<usize> {
        if let Some(pattern) = &self.pattern {
            return pattern.end_of_match(reply);
        }
        let len = self.expect.len();
        let start = if is_exact(&self.mask) {
            memchr::memmem::find(reply, &self.expect)
        } else {
            reply.windows(len).position(|window| {
                let bits = window
                    .iter()
                    .zip(&self.mask)
                    .map(|(byte, mask)| byte & mask);
                bits.eq(self.expect.iter().copied())
            })
        };
        start.map(|start| start + len)
    }
}

fn is_exact(mask: &[u8]) -> bool {
    mask.iter().all(|&bits| bits == 0xff)
}

// A step may hold a password, so neither form of printing shows what is in it.
impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Step(hidden)")
    }
}

impl Show for Step {
    fn show(&self) -> String {
        show::string(HIDDEN)
    }
}

/// Returns the bytes under `key` or its hexadecimal form, and the mask of the bits that are given.
fn payload(step: &Table, key: &str) -> Result<(Vec<u8>, Vec<u8>)> {
    const MAX_KIB: usize = 16;
    /// The limit for a pattern with `?` wildcards, since the search time grows with its length.
    const MAX_PATTERN_BYTES: usize = 64;
    let hex_key = format!("{key}_hex");
    let (bytes, mask) = match (step.get(key), step.get(&hex_key)) {
        (None, None) => Default::default(),
        (Some(text), None) => {
            let text = text.exact_text().map_err(|error| error.within(key))?;
            (text.into(), vec![0xff; text.len()])
        }
        (None, Some(hex)) => from_hex(hex.text().map_err(|error| error.within(&hex_key))?)
            .ok_or_else(|| step.error(&hex_key, "must be pairs of hexadecimal digits"))?,
        (Some(_), Some(_)) => {
            return Err(step.error(&hex_key, format!("cannot stand beside `{key}`")));
        }
    };
    if bytes.len() > MAX_KIB << 10 {
        return Err(step.error(key, format!("is over the limit of {MAX_KIB} KiB")));
    }
    if bytes.len() > MAX_PATTERN_BYTES && !is_exact(&mask) {
        let cause = format!("is over the limit of {MAX_PATTERN_BYTES} bytes for a text with `?`");
        return Err(step.error(&hex_key, cause));
    }
    Ok((bytes, mask))
}

/// Decodes hexadecimal digits and `?` wildcards into the bytes and their mask.
fn from_hex(text: &str) -> Option<(Vec<u8>, Vec<u8>)> {
    let digits: String = text.split_whitespace().collect();
    let decode = |digits: &str| hex::decode(digits.replace('?', "0")).ok();
    let mask = digits.replace(|c| c != '?', "f");
    decode(&digits).zip(decode(&mask))
}

/// A regular expression over bytes. A search takes time in proportion to the text's length.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub(super) fn parse(value: &Value) -> Result<Self> {
        const MAX_BYTES: usize = 1024;
        /// The bound on the compiled form, and on its cache.
        const MAX_COMPILED_BYTES: usize = 64 << 10;
        let text = value.exact_text()?;
        if !(1..=MAX_BYTES).contains(&text.len()) {
            return Err(value.error(format!("must have 1 to {MAX_BYTES} bytes")));
        }
        let regex = RegexBuilder::new(text)
            .unicode(false)
            .size_limit(MAX_COMPILED_BYTES)
            .dfa_size_limit(MAX_COMPILED_BYTES)
            .build();
        regex.map(Self).map_err(|error| {
            // The lines before the last one quote the expression.
            let message = error.to_string();
            let cause = message.lines().last().unwrap_or_default();
            let cause = cause.trim_start_matches("error: ");
            value.error(format!(
                "is not a regular expression that can be used: {cause}"
            ))
        })
    }

    /// Returns the offset just past the first match in `reply`.
    pub fn end_of_match(&self, reply: &[u8]) -> Option<usize> {
        self.0.find(reply).map(|found| found.end())
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_str().hash(state);
    }
}

impl Show for Pattern {
    fn show(&self) -> String {
        show::string(self.0.as_str())
    }
}
