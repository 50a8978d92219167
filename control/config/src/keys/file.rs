//! Reads TOML into values that know their line.

use std::path::Path;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Error, Origin, Result};
use super::expand::{Environment, expand};
use super::secret::Secret;
use super::value::{Data, Table, Value};
use super::{nesting, syntax};
use crate::text::{decode, quote};

/// Reads a file's bytes into a table, with variables expanded.
pub(crate) fn parse(path: &Path, bytes: &[u8], env: &Environment) -> Result<Table> {
    let text = decode(bytes);
    let path: Arc<Path> = path.into();
    let line_ends: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
    let at_line = |line| Origin::File {
        path: path.clone(),
        line,
    };
    let locate = |offset| at_line(line_ends.partition_point(|&end| end < offset) + 1);
    let refuse = |offset, cause: String| {
        let cause = syntax::other_proxy(&text).unwrap_or(cause);
        Error::new(&locate(offset), cause)
    };
    nesting::check_document(&text).map_err(|error| refuse(error.offset, error.to_string()))?;
    let root = DeTable::parse(&text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let cause = match text.get(span.clone()) {
            Some(key) if error.message() == "duplicate key" => {
                let first = syntax::first_definition(&text, span.clone());
                let also = first.map(|offset| format!(", also at {}", locate(offset)));
                format!(
                    "duplicate key {}{}; keep one",
                    quote(key),
                    also.unwrap_or_default()
                )
            }
            _ => syntax::cause(&text, &error),
        };
        refuse(span.start, cause)
    })?;
    let reader = Reader {
        source: &text,
        locate: &locate,
        env: Some((env, path.parent().unwrap_or(&path))),
    };
    Ok(reader.table(root.into_inner(), at_line(0)))
}

/// Reads a flag or a variable: plain text, or an inline table in braces.
pub fn parse_argument(text: &str, origin: Origin) -> Value {
    if !text.trim_start().starts_with('{') {
        return Value::new(text, origin);
    }
    let text = text.trim();
    if let Err(error) = nesting::check_value(text) {
        return Value::of(Data::Broken(error.to_string()), origin);
    }
    match DeValue::parse(text) {
        Ok(value) => Reader {
            source: text,
            locate: &|_| origin.clone(),
            env: None,
        }
        .value("", value),
        Err(error) => Value::of(
            Data::Broken(format!("not a TOML table: {}", error.message())),
            origin,
        ),
    }
}

/// Converts the TOML parser's tree into [`Value`]s.
struct Reader<'a> {
    source: &'a str,
    locate: &'a dyn Fn(usize) -> Origin,
    /// What references are looked up in, and the file's folder. A flag has no references.
    env: Option<(&'a Environment, &'a Path)>,
}

impl Reader<'_> {
    fn table(&self, table: DeTable<'_>, origin: Origin) -> Table {
        let entries = table.into_iter().map(|(key, value)| {
            let key = key.into_inner().trim().to_owned();
            let value = self.value(&key, value);
            (key, value)
        });
        Table {
            entries: entries.collect(),
            origin,
        }
    }

    fn value(&self, key: &str, value: Spanned<DeValue<'_>>) -> Value {
        let origin = (self.locate)(value.span().start);
        let written = self.source.get(value.span()).unwrap_or_default();
        let has_literal_escape = written.starts_with('\'')
            && ["\\r", "\\n", "\\t", "\\0", "\\x", "\\u"]
                .iter()
                .any(|escape| written.contains(escape));
        let mut secrets = Vec::new();
        let data = match value.into_inner() {
            DeValue::String(text) => self.string(key, &text, &mut secrets),
            DeValue::Integer(number) => {
                let parsed = i128::from_str_radix(number.as_str(), number.radix());
                Data::Text(parsed.map_or_else(|_| number.to_string(), |n| n.to_string()))
            }
            DeValue::Float(number) => Data::Text(number.to_string()),
            DeValue::Boolean(flag) => Data::Text(flag.to_string()),
            DeValue::Datetime(time) => Data::Text(time.to_string()),
            DeValue::Array(items) => Data::List(
                items
                    .into_iter()
                    .map(|item| self.value(key, item))
                    .collect(),
            ),
            DeValue::Table(table) => Data::Table(self.table(table, origin.clone())),
        };
        match &data {
            Data::List(items) => secrets.extend(items.iter().flat_map(|it| it.secrets.clone())),
            Data::Table(table) => {
                secrets.extend(table.entries.iter().flat_map(|(_, it)| it.secrets.clone()));
            }
            Data::Text(_) | Data::Broken(_) => {}
        }
        Value {
            has_literal_escape,
            secrets,
            ..Value::of(data, origin)
        }
    }

    fn string(&self, key: &str, text: &str, secrets: &mut Vec<Secret>) -> Data {
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Data::Broken("this text is not UTF-8; save the file as UTF-8".to_owned());
        }
        let Some((env, folder)) = self.env else {
            return Data::Text(text.to_owned());
        };
        let is_payload = ["send", "expect", "expect_regex", "password", "command"]
            .iter()
            .any(|name| name.eq_ignore_ascii_case(key));
        expand(text, !is_payload, folder, env).map_or_else(Data::Broken, |(text, inserted)| {
            *secrets = inserted;
            Data::Text(text)
        })
    }
}
