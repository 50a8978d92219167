//! Parsers for the plain kinds of value.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;

use super::error::{Error, Origin, Result};
use super::scoped_ip::ScopedIp;
use super::secret::Secret;
use super::show::{Show, string};
use super::value::Value;
use crate::text::{bare_ip, cidr, quote, suggest};

/// An enum that is written as one of a few words.
pub trait Keyword: Copy + PartialEq + 'static {
    const WORDS: &[(&str, Self)];

    fn word(self) -> &'static str {
        let entry = Self::WORDS.iter().find(|(_, variant)| *variant == self);
        entry.expect("every variant has a word").0
    }

    /// Finds the variant for a word in any letter case.
    fn from_word(text: &str) -> Option<Self> {
        let mut words = Self::WORDS.iter();
        Some(words.find(|(word, _)| word.eq_ignore_ascii_case(text))?.1)
    }
}

/// Gives each variant of an enum its word, for parsing and for showing.
macro_rules! keywords {
    ($type:ty { $($word:literal => $variant:expr),+ $(,)? }) => {
        impl $crate::keys::parse::Keyword for $type {
            const WORDS: &[(&str, Self)] = &[$(($word, $variant)),+];
        }

        impl $crate::keys::show::Show for $type {
            fn show(&self) -> String {
                $crate::keys::show::string($crate::keys::parse::Keyword::word(*self))
            }
        }
    };
}
pub(crate) use keywords;

pub(crate) fn keyword<T: Keyword>(value: &Value) -> Result<T> {
    let text = value.text()?;
    T::from_word(text).ok_or_else(|| {
        let hint = suggest(text, T::WORDS.iter().map(|(word, _)| *word));
        value.invalid(format_args!("is not known; {hint}"))
    })
}

/// Lets a value be `off` (or `none`).
pub(crate) fn or_off<T>(
    parse: impl Fn(&Value) -> Result<T>,
) -> impl Fn(&Value) -> Result<Option<T>> {
    move |value| {
        if value.is(OFF) {
            return Ok(None);
        }
        parse(value)
            .map(Some)
            .map_err(|error| mention_off(value, error))
    }
}

/// Adds to the error that `off` is allowed, unless the value is a list or a table: whoever wrote
/// one of those did not mean to turn the key off.
pub(crate) fn mention_off(value: &Value, error: Error) -> Error {
    match value.text() {
        Ok(_) => error.or_off(),
        Err(_) => error,
    }
}

pub(crate) const OFF: &[&str] = &["off", "none", "false"];
pub(crate) const UNSET: &[&str] = &["auto", ""];

/// Lets a value be `auto`, which leaves it to be worked out later.
pub(crate) fn or_auto<T>(
    parse: impl Fn(&Value) -> Result<T>,
) -> impl Fn(&Value) -> Result<Auto<T>> {
    move |value| {
        if value.is(&["auto"]) {
            return Ok(Auto(None));
        }
        Ok(Auto(Some(parse(value)?)))
    }
}

/// Like [`or_auto`], but an empty value also means `auto`. A DaemonSet's flag is empty when it is
/// filled from a variable that has no value.
pub(crate) fn or_unset<T>(
    parse: impl Fn(&Value) -> Result<T>,
) -> impl Fn(&Value) -> Result<Auto<T>> {
    move |value| {
        if value.is(UNSET) {
            return Ok(Auto(None));
        }
        Ok(Auto(Some(parse(value)?)))
    }
}

/// The value of a key that may be `auto`, which is `None`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Auto<T>(pub Option<T>);

impl<T> Auto<T> {
    /// Borrows the value, unless the key is `auto`.
    pub fn get(&self) -> Option<&T> {
        self.0.as_ref()
    }

    /// Returns the value, unless the key is `auto`.
    pub fn value(self) -> Option<T> {
        self.0
    }
}

impl Auto<PathBuf> {
    pub fn path(&self) -> Option<&Path> {
        self.0.as_deref()
    }
}

impl<T: Show> Show for Auto<T> {
    fn show(&self) -> String {
        self.get().map_or_else(|| string("auto"), T::show)
    }
}

pub fn boolean(value: &Value) -> Result<bool> {
    if value.is(&["true", "yes", "on", "1"]) {
        Ok(true)
    } else if value.is(&["false", "no", "off", "0"]) {
        Ok(false)
    } else {
        Err(value.invalid("is neither true nor false"))
    }
}

pub fn number(min: u32, max: u32) -> impl Fn(&Value) -> Result<u32> {
    move |value| match value.text()?.parse() {
        Ok(number) if (min..=max).contains(&number) => Ok(number),
        _ => Err(value.invalid(format_args!("is not a whole number from {min} to {max}"))),
    }
}

/// Parses a limit on connections, flows or datagrams.
pub fn limit(value: &Value) -> Result<u32> {
    number(1, 1_000_000_000)(value)
}

pub fn port(value: &Value) -> Result<u16> {
    number(1, u16::MAX.into())(value).map(|port| port as u16)
}

/// Parses a duration that may be zero.
pub fn duration(value: &Value) -> Result<Duration> {
    const MAX_DAYS: u64 = 30;
    let text = value.text()?.to_ascii_lowercase();
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    if text
        .parse::<f64>()
        .is_ok_and(|number| number.is_finite() && number > 0.0)
    {
        return Err(value.invalid(format_args!(
            "needs a unit, as in \"{text}s\" or \"{text}ms\""
        )));
    }
    // jiff would read "1,500ms" as one and a half.
    let has_comma_in_number = |three: &[u8]| matches!(three, [b'0'..=b'9', b',', b'0'..=b'9']);
    if text.as_bytes().windows(3).any(has_comma_in_number) {
        return Err(value.invalid("has a comma in its number; write it as \"1500ms\" or \"1.5s\""));
    }
    let days = jiff::SpanRelativeTo::days_are_24_hours();
    let Ok(duration) = text
        .parse::<jiff::Span>()
        .and_then(|span| span.to_duration(days))
    else {
        return Err(value.invalid("is not a duration such as \"250ms\", \"5s\" or \"1h 30m\""));
    };
    match Duration::try_from(duration) {
        Err(_) => Err(value.invalid("is negative")),
        Ok(duration) if duration > Duration::from_hours(24 * MAX_DAYS) => {
            Err(value.invalid(format_args!("is too long; the most is {MAX_DAYS} days")))
        }
        Ok(duration) => Ok(duration),
    }
}

/// Parses a duration of at least a millisecond.
pub fn timeout(value: &Value) -> Result<Duration> {
    between(Duration::from_millis(1), Duration::MAX)(value)
}

/// Parses a duration from `min` to `max`.
pub fn between(min: Duration, max: Duration) -> impl Fn(&Value) -> Result<Duration> {
    move |value| match duration(value)? {
        short if short < min => {
            Err(value.invalid(format_args!("is too short; the least is {min:?}")))
        }
        long if long > max => Err(value.invalid(format_args!("is too long; the most is {max:?}"))),
        duration => Ok(duration),
    }
}

/// Parses a name that goes into logs, labels and tables.
pub fn name(value: &Value) -> Result<String> {
    const MAX_BYTES: usize = 255;
    match value.text()? {
        name if (1..=MAX_BYTES).contains(&name.len()) => Ok(name.to_owned()),
        name => Err(value.error(format!(
            "{} is not a name of 1 to {MAX_BYTES} bytes",
            quote(name)
        ))),
    }
}

/// Parses text that is kept as it is, with its spaces, and never printed.
pub fn secret(value: &Value) -> Result<Secret> {
    const MAX_KIB: usize = 16;
    match value.exact_text()? {
        text if text.len() <= MAX_KIB << 10 => Ok(Secret::new(text)),
        _ => Err(value.error(format!("is over the limit of {MAX_KIB} KiB"))),
    }
}

/// Parses a path. A relative path in a file starts at that file's folder.
pub fn path(value: &Value) -> Result<PathBuf> {
    let text = value.text()?;
    if text.is_empty() || text.contains('\0') {
        return Err(value.invalid("is not a path"));
    }
    Ok(match &value.origin {
        Origin::File { path, .. } => path.parent().unwrap_or(path).join(text),
        _ => text.into(),
    })
}

pub fn ip(value: &Value) -> Result<ScopedIp> {
    value.text()?.parse().map_err(|error| value.invalid(error))
}

pub fn networks(value: &Value) -> Result<Vec<IpNet>> {
    if value.is(OFF) {
        return Ok(Vec::new());
    }
    value.list(|item| {
        let text = item.text()?;
        let network = bare_ip(text).map(IpNet::from).or_else(|| cidr(text));
        network.ok_or_else(|| {
            item.invalid(if text.contains('%') {
                "has a zone, and a network matches on every interface; leave the zone out, or give \
                 every `listen` address that zone"
            } else {
                "is not an address or a network such as 10.0.0.0/8"
            })
        })
    })
}

/// Parses a port from digits only, since `u16::from_str` would take a plus sign.
pub fn port_number(text: &str) -> Option<u16> {
    text.parse()
        .ok()
        .filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Value {
        Value::new(text, Origin::Default)
    }

    #[test]
    fn reads_durations_as_people_write_them() {
        for (text, millis) in [
            ("250ms", 250),
            ("1m 30s", 90_000),
            (" 1.5S ", 1500),
            ("1d", 86_400_000),
            ("0", 0),
        ] {
            assert_eq!(
                duration(&value(text)).unwrap().as_millis(),
                millis,
                "{text}"
            );
        }
    }

    #[test]
    fn refuses_absurd_timeouts() {
        for (text, cause) in [
            ("30", "needs a unit"),
            ("1,500ms", "comma"),
            ("0s", "too short"),
            ("-1s", "negative"),
            ("999999h", "too long"),
            ("99999999999999999999s", "not a duration"),
            ("", "not a duration"),
        ] {
            let error = timeout(&value(text)).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn mapped_networks_become_ipv4() {
        let parsed = networks(&value("::ffff:10.1.0.0/112, 10.0.0.9/8, ::1,")).unwrap();
        let shown: Vec<String> = parsed.iter().map(IpNet::to_string).collect();
        assert_eq!(shown, ["10.1.0.0/16", "10.0.0.0/8", "::1/128"]);
    }
}
