//! One log line, as `key=value` text or as JSON. Whatever a value holds, it stays one line.

use std::borrow::Cow;
use std::fmt::{Debug, Display, Write};
use std::time::SystemTime;

use tracing::Level;
use tracing::field::{Field, Visit};

use super::{Format, timestamp};
use crate::config::parse::Keyword;
use crate::config::show::string as json_string;

pub(super) struct Line<'a> {
    out: &'a mut String,
    format: Format,
}

impl<'a> Line<'a> {
    pub(super) fn start(out: &'a mut String, format: Format, time: SystemTime) -> Self {
        match format {
            Format::Text => out.push_str(&timestamp(time)),
            Format::Json => out.extend(["{\"time\":\"", &timestamp(time), "\""]),
        }
        Self { out, format }
    }

    pub(super) fn level(&mut self, level: Level) {
        match self.format {
            Format::Text => drop(write!(self.out, " {:<5}", level.as_str())),
            Format::Json => self.text("level", level.word()),
        }
    }

    pub(super) fn text(&mut self, key: &str, value: &str) {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"\\=".contains(&byte);
        let is_word = !value.is_empty() && value.bytes().all(is_plain);
        let _ = match self.format {
            Format::Text if key == "message" => write!(self.out, " {}", printable(value)),
            Format::Text if is_word => write!(self.out, " {key}={value}"),
            Format::Text => write!(self.out, " {key}={value:?}"),
            Format::Json if is_word => write!(self.out, ",\"{key}\":\"{value}\""),
            Format::Json => write!(self.out, ",\"{key}\":{}", json_string(value)),
        };
    }

    /// A number or a boolean.
    pub(super) fn bare(&mut self, key: &str, value: impl Display) {
        let _ = match self.format {
            Format::Text => write!(self.out, " {key}={value}"),
            Format::Json => write!(self.out, ",\"{key}\":{value}"),
        };
    }

    pub(super) fn finish(self) {
        self.out.push_str(if self.format == Format::Json {
            "}\n"
        } else {
            "\n"
        });
    }
}

impl Visit for Line<'_> {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.text(field.name(), &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.text(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.bare(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.bare(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.bare(field.name(), value);
    }
}

/// Escapes the characters that would break a line or steer a terminal.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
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

/// Controls, line separators, and the marks that turn text round.
pub(crate) fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\nb\u{1b}[2J\" x=\\";

    fn line(format: Format) -> String {
        let mut out = String::new();
        let mut line = Line::start(&mut out, format, SystemTime::UNIX_EPOCH);
        line.text("message", "one\ntwo");
        line.text("name", HOSTILE);
        line.bare("count", 3);
        line.finish();
        out
    }

    #[test]
    fn outside_text_stays_text() {
        let expected = r#"1970-01-01T00:00:00.000Z one\ntwo name="a\nb\u{1b}[2J\" x=\\" count=3"#;
        assert_eq!(line(Format::Text), format!("{expected}\n"));
        let json: serde_json::Value = serde_json::from_str(&line(Format::Json)).unwrap();
        assert_eq!(
            (&json["name"], &json["count"]),
            (&HOSTILE.into(), &3.into())
        );
    }
}
