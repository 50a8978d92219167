//! One log line, as `key=value` text or as JSON. Whatever a value holds, it stays one line.

use std::fmt::{Debug, Display, Write};
use std::time::SystemTime;

use ringway_config::keys::parse::Keyword;
use ringway_config::keys::show::string as json_string;
use ringway_config::schema::LogFormat;
use ringway_config::text::printable;
use tracing::Level;
use tracing::field::{Field, Visit};

use super::timestamp;

pub(super) struct Line<'a> {
    out: &'a mut String,
    format: LogFormat,
}

impl<'a> Line<'a> {
    pub(super) fn start(out: &'a mut String, format: LogFormat, time: SystemTime) -> Self {
        match format {
            LogFormat::Text => out.push_str(&timestamp(time)),
            LogFormat::Json => out.extend(["{\"time\":\"", &timestamp(time), "\""]),
        }
        Self { out, format }
    }

    pub(super) fn level(&mut self, level: Level) {
        match self.format {
            LogFormat::Text => drop(write!(self.out, " {:<5}", level.as_str())),
            LogFormat::Json => self.text("level", level.word()),
        }
    }

    /// Adds a string, quoted and escaped as the format needs.
    pub(super) fn text(&mut self, key: &str, value: &str) {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"\\=".contains(&byte);
        let is_word = !value.is_empty() && value.bytes().all(is_plain);
        let _ = match self.format {
            LogFormat::Text if key == "message" => write!(self.out, " {}", printable(value)),
            LogFormat::Text if is_word => write!(self.out, " {key}={value}"),
            LogFormat::Text => write!(self.out, " {key}={value:?}"),
            LogFormat::Json if is_word => write!(self.out, ",\"{key}\":\"{value}\""),
            LogFormat::Json => write!(self.out, ",\"{key}\":{}", json_string(value)),
        };
    }

    /// Adds a number or a boolean, without quotes.
    pub(super) fn bare(&mut self, key: &str, value: impl Display) {
        let _ = match self.format {
            LogFormat::Text => write!(self.out, " {key}={value}"),
            LogFormat::Json => write!(self.out, ",\"{key}\":{value}"),
        };
    }

    pub(super) fn finish(self) {
        match self.format {
            LogFormat::Text => self.out.push('\n'),
            LogFormat::Json => self.out.push_str("}\n"),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\nb\u{1b}[2J\" x=\\";

    fn line(format: LogFormat) -> String {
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
        assert_eq!(line(LogFormat::Text), format!("{expected}\n"));
        let json: serde_json::Value = serde_json::from_str(&line(LogFormat::Json)).unwrap();
        assert_eq!(
            (&json["name"], &json["count"]),
            (&HOSTILE.into(), &3.into())
        );
    }
}
