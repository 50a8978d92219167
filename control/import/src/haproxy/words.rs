//! Splits a line of HAProxy's file into words, with its quotes, escapes and variables.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use ringway_config::text::{bare_ip, quote};

use crate::directive::{Directive, Word};
use crate::source::Surroundings;
use crate::value::{MAX_DURATION, escape};

const MAX_LINE_KIB: usize = 256;
/// Bounds what variables that refer to each other can make of the files.
const MAX_EXPANDED_MIB: usize = 4;

/// The variables that the file sets, over those of the process.
pub(super) struct Environment<'a> {
    pub(super) host: &'a dyn Surroundings,
    pub(super) set: HashMap<String, Word>,
    pub(super) expanded_bytes: Cell<usize>,
    /// The variables of the present line that have been split into words.
    pub(super) lists: RefCell<Vec<Word>>,
}

impl Environment<'_> {
    pub(super) fn get(&self, name: &str) -> Option<String> {
        let set = self.set.get(name).map(|word| word.text.clone());
        set.or_else(|| self.host.variable(name))
    }
}

/// A word, with the first `${NAME}` that it has outside quotes. HAProxy expands those in an address
/// only.
pub(super) type Token = (Word, Option<String>);

pub(super) fn split(line: &str, environment: &Environment<'_>) -> Result<Vec<Token>, String> {
    if line.len() > MAX_LINE_KIB << 10 {
        return Err(format!("the line is longer than {MAX_LINE_KIB} KiB"));
    }
    let mut tokens = Vec::new();
    let mut word: Option<Builder> = None;
    let mut quoted = None;

    let mut rest = line;
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        match (quoted, c) {
            (None, '#') => break,
            (None, ' ' | '\t') => tokens.extend(word.take().map(Builder::finish)),
            (None, '"' | '\'') => {
                word.get_or_insert_default();
                quoted = Some(c);
            }
            (Some(open), _) if open == c => quoted = None,
            (None | Some('"'), '\\') => {
                let byte = unescape(&mut rest, quoted.is_some())?;
                word.get_or_insert_default().literal.push(byte);
            }
            (Some('"'), '$') if rest.starts_with(|c| c == '{' || starts_name(c)) => {
                let reference = Reference::read(&mut rest)?;
                let value = reference.resolve(environment);
                let expanded = &environment.expanded_bytes;
                let so_far = word.as_ref().map_or(0, |word| word.start.len());
                expanded.update(|bytes| bytes + so_far + value.len() + value.as_template().len());
                if expanded.get() > MAX_EXPANDED_MIB << 20 {
                    return Err(format!("variables expand to over {MAX_EXPANDED_MIB} MiB"));
                }
                if !reference.is_list || value.contains("${") {
                    word.get_or_insert_default().push(&value);
                    continue;
                }
                // The number of words must be known now, so the present value is used.
                for (index, part) in value.split_whitespace().enumerate() {
                    tokens.extend(word.take_if(|_| index > 0).map(Builder::finish));
                    word.get_or_insert_default().push(&part.into());
                }
                environment.lists.borrow_mut().push(value);
            }
            _ => {
                let word = word.get_or_insert_default();
                if quoted.is_none() && c == '$' && rest.starts_with('{') {
                    let name = rest.split(['}', ' ', '$']).next().unwrap_or_default();
                    word.unquoted.get_or_insert(format!("${name}}}"));
                }
                word.literal.extend(c.encode_utf8(&mut [0; 4]).bytes());
            }
        }
    }
    if let Some(open) = quoted {
        return Err(format!("a {open} is not closed"));
    }
    tokens.extend(word.map(Builder::finish));
    Ok(tokens)
}

/// Expands the variables that an address has outside quotes.
pub(super) fn expand(address: &str, environment: &Environment<'_>) -> Result<Word, String> {
    let tokens = split(&format!("\"{address}\""), environment)?;
    Ok(tokens.into_iter().next().unwrap_or_default().0)
}

/// Reads what follows a backslash. An unknown escape stands for itself.
fn unescape(rest: &mut &str, is_quoted: bool) -> Result<u8, String> {
    let (byte, len) = match rest.bytes().next() {
        Some(byte @ (b' ' | b'#' | b'\\' | b'\'' | b'"')) => (byte, 1),
        Some(b'$') if is_quoted => (b'$', 1),
        Some(b'r') => (b'\r', 1),
        Some(b'n') => (b'\n', 1),
        Some(b't') => (b'\t', 1),
        Some(b'x') => match rest.get(1..3).map(hex::decode) {
            Some(Ok(bytes)) => (bytes[0], 3),
            _ => return Err(r"\x needs two hexadecimal digits".to_owned()),
        },
        _ => (b'\\', 0),
    };
    *rest = &rest[len..];
    Ok(byte)
}

#[derive(Default)]
struct Builder {
    /// The word up to its last variable.
    start: Word,
    /// The bytes since then.
    literal: Vec<u8>,
    unquoted: Option<String>,
}

impl Builder {
    fn push(&mut self, value: &Word) {
        if value.template.is_none() {
            return self.literal.extend(value.bytes());
        }
        let literal = Word::from(&*String::from_utf8_lossy(&self.literal));
        self.start = value.with_prefix(&literal.with_prefix(&self.start));
        self.literal.clear();
    }

    fn finish(self) -> Token {
        let literal = Word::from(&*String::from_utf8_lossy(&self.literal));
        let mut word = literal.with_prefix(&self.start);
        if word.template.is_none() && word.as_bytes() != self.literal {
            word.binary = Some(self.literal);
        }
        (word, self.unquoted)
    }
}

/// `$NAME`, `${NAME}`, `${NAME-default}` or `${NAME[*]}`.
struct Reference<'a> {
    name: &'a str,
    default: Option<&'a str>,
    is_list: bool,
}

impl<'a> Reference<'a> {
    fn read(rest: &mut &'a str) -> Result<Self, String> {
        let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let (inner, after) = match rest.strip_prefix('{') {
            Some(braced) => braced.split_once('}').ok_or("a ${ is not closed")?,
            None => rest.split_at(rest.find(|c| !is_name(c)).unwrap_or(rest.len())),
        };
        *rest = after;
        let (name, default) = match inner.split_once('-') {
            Some((name, default)) => (name, Some(default)),
            None => (inner, None),
        };
        let list = name.strip_suffix("[*]");
        let name = list.unwrap_or(name);
        let plain = name.strip_prefix('.').unwrap_or(name);
        if !plain.starts_with(starts_name) || !plain.chars().all(is_name) {
            return Err(format!("{} is not the name of a variable", quote(name)));
        }
        Ok(Self {
            name,
            default,
            is_list: list.is_some(),
        })
    }

    fn resolve(&self, environment: &Environment<'_>) -> Word {
        let name = self.name;
        if let Some(word) = environment.set.get(name) {
            return word.clone();
        }
        // Pseudo-variables such as `.LINE` only decorate messages.
        if name.starts_with('.') {
            return name.into();
        }
        let template = match self.default {
            Some(default) => format!("${{{name}:-{}}}", escape(default)),
            None => format!("${{{name}}}"),
        };
        let text = environment.get(name).or(self.default.map(str::to_owned));
        Word::variable(text.unwrap_or_else(|| template.clone()), template)
    }
}

fn starts_name(c: char) -> bool {
    c.is_ascii_alphabetic() || c == '_'
}

/// Reads one of a directive's words as a time, which is in milliseconds unless it has a unit. Zero
/// is no time at all, as HAProxy takes it. A word that is no time is left out, with a note.
pub(super) fn time(directive: &Directive, word: Option<&Word>) -> Option<Duration> {
    let missing = Word::default();
    let word = word.unwrap_or(&missing);
    if !fixed(directive, word) {
        return None;
    }
    let Some(time) = parse_time(word) else {
        directive.left_out(format!("{} is not a time", quote(&word.as_template())));
        return None;
    };
    let millis = time.as_micros().div_ceil(1000) as u64;
    (millis > 0).then(|| Duration::from_millis(millis))
}

pub(super) fn parse_time(text: &str) -> Option<Duration> {
    let digits = text.find(|c: char| !c.is_ascii_digit());
    let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
    let micros: u64 = match unit {
        "us" => 1,
        "" | "ms" => 1000,
        "s" => 1_000_000,
        "m" => 60_000_000,
        "h" => 3_600_000_000,
        "d" => 86_400_000_000,
        _ => return None,
    };
    let time = Duration::from_micros(micros.checked_mul(number.parse().ok()?)?);
    (time <= MAX_DURATION).then_some(time)
}

/// Notes it if `word` has a variable, whose value the import must know. Returns whether it does.
pub(super) fn fixed(directive: &Directive, word: &Word) -> bool {
    let Some(template) = word.template.as_deref().map(quote) else {
        return true;
    };
    let is_known = !word.contains("${");
    if is_known {
        directive.approximated(format!("{template} is replaced by its present value"));
    } else {
        directive.left_out(format!("{template} must be set for the import"));
    }
    is_known
}

/// Whether `word` has a variable that the environment lacks, even one with a default.
pub(super) fn has_unset(word: &Word, host: &dyn Surroundings) -> bool {
    let references = word.template.iter().flat_map(|it| it.split("${").skip(1));
    let mut names = references.filter_map(|it| it.split([':', '}']).next());
    names.any(|name| host.variable(name).is_none())
}

/// Splits an address at its last colon outside a variable, as HAProxy does even for IPv6 without
/// brackets. The port may be empty.
pub(super) fn split_address(text: &str) -> (&str, &str) {
    let mut depth = 0;
    for (at, c) in text.char_indices().rev() {
        match c {
            '}' | ']' => depth += 1,
            '{' | '[' => depth -= 1,
            ':' if depth == 0 => return (&text[..at], &text[at + 1..]),
            _ => {}
        }
    }
    (text, "")
}

/// Puts brackets round a host that is an IPv6 address.
pub(super) fn bracketed(host: &str) -> String {
    match bare_ip(host) {
        Some(ip) if ip.is_ipv6() => format!("[{ip}]"),
        Some(ip) => ip.to_string(),
        None => host.to_owned(),
    }
}
