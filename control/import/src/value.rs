//! TOML values. All text is quoted here, so none can break out of its string.

use std::fmt::{self, Display};
use std::time::Duration;

use ringway_config::keys::show;
use ringway_config::text::format_duration;

/// The longest duration that Ringway accepts.
pub(crate) const MAX_DURATION: Duration = Duration::from_hours(30 * 24);

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Value {
    /// A string, number or boolean as TOML writes it.
    Scalar(String),
    List(Vec<Value>),
    Table(Vec<(String, Value)>),
}

impl Value {
    /// A string that Ringway reads literally, even if it has a `${`.
    pub(crate) fn text(text: impl Display) -> Self {
        Self::template(&escape(&text.to_string()))
    }

    /// A string in which Ringway expands `${NAME}`.
    pub(crate) fn template(text: &str) -> Self {
        Self::Scalar(show::string(text))
    }

    /// A list, or its only item alone.
    pub(crate) fn one_or_list(items: impl IntoIterator<Item = Self>) -> Self {
        match <[Self; 1]>::try_from(Vec::from_iter(items)) {
            Ok([only]) => only,
            Err(items) => Self::List(items),
        }
    }
}

/// Escapes text for a string in which Ringway expands `${NAME}`.
pub(crate) fn escape(text: &str) -> String {
    text.replace("${", "$${")
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<u32> for Value {
    fn from(number: u32) -> Self {
        Self::Scalar(number.to_string())
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Scalar(flag.to_string())
    }
}

impl From<Duration> for Value {
    fn from(duration: Duration) -> Self {
        Self::text(format_duration(duration.min(MAX_DURATION)))
    }
}

impl From<Keys> for Value {
    fn from(keys: Keys) -> Self {
        let pairs = keys.0.into_iter();
        Self::Table(pairs.map(|it| (it.key.to_owned(), it.value)).collect())
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(text) => f.write_str(text),
            Self::List(items) => {
                let items = Vec::from_iter(items.iter().map(Self::to_string));
                write!(f, "[{}]", items.join(", "))
            }
            Self::Table(pairs) => {
                let pair =
                    |(name, value): &(String, Self)| format!("{} = {value}", show::key(name));
                let pairs = Vec::from_iter(pairs.iter().map(pair));
                write!(f, "{{ {} }}", pairs.join(", "))
            }
        }
    }
}

/// The keys of one table, in the order in which they were first set.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub(crate) struct Keys(pub(crate) Vec<Entry>);

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Entry {
    pub(crate) key: &'static str,
    pub(crate) value: Value,
    pub(crate) scope: Scope,
}

/// Where the original has a value, which decides whether it may go in `[defaults]`.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Scope {
    /// In the section itself.
    Own,
    /// In HAProxy's `defaults`, or nginx's `stream`.
    Inherited,
    /// Nowhere: it is the other program's default.
    Implied,
}

impl Keys {
    pub(crate) fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.set_in(Scope::Own, key, value);
    }

    pub(crate) fn set_some(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    pub(crate) fn set_in(&mut self, scope: Scope, key: &'static str, value: impl Into<Value>) {
        let value = value.into();
        let entry = Entry { key, value, scope };
        match self.0.iter_mut().find(|entry| entry.key == key) {
            Some(old) => *old = entry,
            None => self.0.push(entry),
        }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.key == key)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub(crate) fn extend(&mut self, other: Self) {
        for Entry { key, value, scope } in other.0 {
            self.set_in(scope, key, value);
        }
    }

    /// Makes an inline table, or `short` if there are no keys.
    pub(crate) fn or(self, short: impl Into<Value>) -> Value {
        if self.0.is_empty() {
            short.into()
        } else {
            self.into()
        }
    }
}
