//! Untyped values. The file, variables and flags are all read into these before they are parsed.

use super::error::{Error, Mistakes, Origin, Result};
use super::secret::Secret;
use crate::text::{quote, quote_unknown};

/// An untyped value, with the place where it was written.
#[derive(Clone, Debug)]
pub struct Value {
    pub data: Data,
    pub origin: Origin,
    /// Whether the value is a single-quoted TOML string with a sequence such as `\n`. TOML does not
    /// treat that as an escape, which may surprise the author.
    pub has_literal_escape: bool,
    /// Whether a listener or pool has the value from `[defaults]`.
    pub is_inherited: bool,
    /// What `${file:PATH}` has put into this value, or into one within it.
    pub secrets: Vec<Secret>,
}

#[derive(Clone, Debug)]
pub enum Data {
    /// Any scalar. Numbers and booleans are kept as text too, so that `4`, `"${WORKERS}"` and a
    /// flag's argument all go through the same parser.
    Text(String),
    List(Vec<Value>),
    Table(Table),
    /// A value that could not be read, with the reason. It is an error only if nothing overrides
    /// it.
    Broken(String),
}

impl Value {
    pub fn new(text: impl Into<String>, origin: Origin) -> Self {
        Self::of(Data::Text(text.into()), origin)
    }

    pub fn of(data: Data, origin: Origin) -> Self {
        Self {
            data,
            origin,
            has_literal_escape: false,
            is_inherited: false,
            secrets: Vec::new(),
        }
    }

    /// Returns the text without the spaces round it.
    pub fn text(&self) -> Result<&str> {
        self.exact_text().map(str::trim)
    }

    pub(crate) fn exact_text(&self) -> Result<&str> {
        match &self.data {
            Data::Text(text) => Ok(text),
            _ => Err(self.mismatch("a single value")),
        }
    }

    pub fn table(&self) -> Result<&Table> {
        match &self.data {
            Data::Table(table) => Ok(table),
            _ => Err(self.mismatch("a table, { key = value }")),
        }
    }

    /// Whether this is one of `words`, in any letter case.
    pub fn is(&self, words: &[&str]) -> bool {
        let Data::Text(text) = &self.data else {
            return false;
        };
        words
            .iter()
            .any(|word| word.eq_ignore_ascii_case(text.trim()))
    }

    /// Parses a list, however it is written: one item, an array, or text with commas.
    pub fn list<T>(&self, parse: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        let items = match &self.data {
            Data::List(items) => items,
            _ => std::slice::from_ref(self),
        };
        let mut parsed = Vec::with_capacity(items.len());
        let mut mistakes = Mistakes::default();
        for item in items {
            let Data::Text(text) = &item.data else {
                parsed.extend(mistakes.note(parse(item)));
                continue;
            };
            for part in text.split(',').filter(|part| !part.trim().is_empty()) {
                if mistakes.is_full() {
                    break;
                }
                let read = |text: &str| parse(&Self::new(text, item.origin.clone()));
                parsed.extend(mistakes.note(read(part).map_err(|error| {
                    let mut words = part
                        .split_whitespace()
                        .flat_map(|it| it.split_terminator(';'));
                    if words.all(|word| read(word).is_ok()) {
                        item.error(format!("{} needs commas between its items", quote(part)))
                    } else {
                        error
                    }
                })));
            }
        }
        mistakes.or(Some(parsed))
    }

    /// Whether printing the parsed value could show a secret. The keys in `NEVER_PRINTED` cannot.
    pub(crate) fn would_show_secret(&self) -> bool {
        const NEVER_PRINTED: [&str; 4] = ["steps", "password", "command", "send"];
        let is_printed = |key: &str| !NEVER_PRINTED.iter().any(|it| it.eq_ignore_ascii_case(key));
        let Data::Table(table) = &self.data else {
            return !self.secrets.is_empty();
        };
        let mut entries = table.entries.iter();
        entries.any(|(key, value)| is_printed(key) && value.would_show_secret())
    }

    pub fn error(&self, cause: impl Into<String>) -> Error {
        Error::new(&self.origin, cause)
    }

    /// Makes an error that quotes the text, followed by `problem`. Do not use it for a value that
    /// may be secret.
    pub fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        match self.text() {
            Ok(text) => self.error(format!("{} {problem}", quote_unknown(text))),
            Err(error) => error,
        }
    }

    fn mismatch(&self, expected: &str) -> Error {
        let found = match &self.data {
            Data::Text(_) => "a single value",
            Data::List(_) => "a list",
            Data::Table(_) => "a table",
            Data::Broken(cause) => return self.error(cause),
        };
        self.error(format!("expected {expected}, found {found}"))
    }
}

/// Entries in the order they were written. Keys are looked up in any letter case.
#[derive(Clone, Debug, Default)]
pub struct Table {
    pub entries: Vec<(String, Value)>,
    pub origin: Origin,
}

impl Table {
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(key))
            .map(|(_, value)| value)
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.take(key);
        self.entries.push((key.to_owned(), value));
    }

    /// Removes a key in all its spellings.
    pub fn take(&mut self, key: &str) -> Vec<Value> {
        let taken = self
            .entries
            .extract_if(.., |(name, _)| name.eq_ignore_ascii_case(key));
        taken.map(|(_, value)| value).collect()
    }

    /// Returns where `key` was written, or the table's own origin if the key is absent.
    pub(crate) fn origin_of(&self, key: &str) -> &Origin {
        self.get(key).map_or(&self.origin, |value| &value.origin)
    }

    pub fn error(&self, key: &str, cause: impl Into<String>) -> Error {
        let secrets = self.get(key).map_or(&[][..], |value| &value.secrets);
        let error = Error::new(self.origin_of(key), cause);
        error.hiding(secrets).within(key)
    }
}
