//! Mistakes in a configuration, and where they were made.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::secret::Secret;
use crate::text::{printable, without_secrets};

/// The most mistakes that one load reports.
const MAX_MISTAKES: usize = 100;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A configuration error or warning, printed as `file:line: key: cause`. It stays on one line even
/// if a name has a newline. It never quotes a line of the file, which may hold a password.
///
/// It carries the other mistakes that were found with it, which [`Self::lines`] prints too.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Error {
    origin: Origin,
    key: String,
    cause: String,
    /// Whether `cause` already says that the key may be `off`.
    mentions_off: bool,
    others: Vec<Self>,
}

/// Collects errors, so that a load can go on and report them all.
#[derive(Debug, Default)]
pub struct Mistakes(Vec<Error>);

impl Mistakes {
    pub fn add(&mut self, mut error: Error) {
        let others = std::mem::take(&mut error.others);
        let room = MAX_MISTAKES - self.0.len();
        self.0.extend([error].into_iter().chain(others).take(room));
    }

    /// Returns the value, or keeps the error.
    pub fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.add(error)).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a search for more mistakes would be wasted.
    pub fn is_full(&self) -> bool {
        self.0.len() == MAX_MISTAKES
    }

    /// Fails with all the mistakes, if there is one.
    pub fn finish(self) -> Result<()> {
        self.or(Some(()))
    }

    /// Returns `value` unless there is a mistake. It may be `None` only because of one.
    pub fn or<T>(self, value: Option<T>) -> Result<T> {
        let mut all = self.0.into_iter();
        match all.next() {
            None => Ok(value.expect("only a mistake leaves no value")),
            Some(first) => Err(Error {
                others: all.collect(),
                ..first
            }),
        }
    }
}

impl Error {
    pub fn new(origin: &Origin, cause: impl Into<String>) -> Self {
        Self {
            origin: origin.clone(),
            key: String::new(),
            cause: cause.into(),
            mentions_off: false,
            others: Vec::new(),
        }
    }

    /// Prints each mistake on a line, in the order of the files.
    pub fn lines(&self) -> Vec<String> {
        let mut all = Vec::from_iter([self].into_iter().chain(&self.others));
        all.sort_by_key(|&error| match &error.origin {
            Origin::File { path, line } => Some((path, *line)),
            _ => None,
        });
        let mut lines = Vec::from_iter(all.iter().map(ToString::to_string));
        lines.dedup();
        if all.len() == MAX_MISTAKES {
            lines.push(format!("the search ended after {MAX_MISTAKES} mistakes"));
        }
        lines
    }

    fn map(mut self, change: impl Fn(&mut Self)) -> Self {
        change(&mut self);
        self.others.iter_mut().for_each(change);
        self
    }

    /// Hides what the message has quoted of `secrets`.
    pub(super) fn hiding(self, secrets: &[Secret]) -> Self {
        if secrets.is_empty() {
            return self;
        }
        // A parser may quote its text in another letter case.
        let forms = |it: &str| {
            [
                it.to_owned(),
                it.to_ascii_lowercase(),
                it.to_ascii_uppercase(),
            ]
        };
        let secrets = Vec::from_iter(secrets.iter().flat_map(|secret| forms(secret.expose())));
        self.map(|error| {
            let secrets = secrets.iter().map(String::as_bytes);
            let hidden = without_secrets(error.cause.as_bytes(), usize::MAX, secrets);
            error.cause = String::from_utf8_lossy(&hidden).into_owned();
        })
    }

    /// Puts the enclosing key in front of the path.
    pub fn within(self, key: &str) -> Self {
        self.map(|error| {
            let dot = if error.key.is_empty() { "" } else { "." };
            error.key = format!("{key}{dot}{}", error.key);
        })
    }

    /// Removes the key from the message if it is exactly `key`, for a caller that prints the name
    /// itself. A longer path such as `health.port` is kept.
    pub fn without_key(mut self, key: &str) -> Self {
        if self.key == key {
            self.key.clear();
        }
        self
    }

    /// Appends the hint that `off` is allowed too, at most once. An error about a nested key gets
    /// no hint.
    pub(super) fn or_off(mut self) -> Self {
        if self.key.is_empty() && !self.mentions_off {
            self.cause += " (\"off\" is allowed too)";
        }
        self.mentioning_off()
    }

    /// Records that the message already mentions `off`, so that the hint is not appended.
    pub(crate) fn mentioning_off(mut self) -> Self {
        self.mentions_off = true;
        self
    }

    /// Replaces the key `read_as` in the message with `written_as`, the name that the operator
    /// wrote.
    pub fn renamed(self, read_as: &str, written_as: &str) -> Self {
        self.map(|error| {
            if let Some(rest) = error.key.strip_prefix(read_as) {
                error.key = format!("{written_as}{rest}");
            }
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::Default => {}
            origin => write!(f, "{origin}: ")?,
        }
        if !self.key.is_empty() {
            write!(f, "{}: ", printable(&self.key))?;
        }
        f.write_str(&printable(&self.cause))
    }
}

/// Where a value was written.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Origin {
    #[default]
    Default,
    /// Line 0 stands for the file as a whole.
    File {
        path: Arc<Path>,
        line: usize,
    },
    Variable(Arc<str>),
    Flag(Arc<str>),
}

impl Origin {
    /// Names the origin with its kind, as `ringway check` prints it.
    pub fn describe(&self) -> String {
        match self {
            Self::Default => self.to_string(),
            Self::File { .. } => format!("file {self}"),
            Self::Variable(_) => format!("variable {self}"),
            Self::Flag(_) => format!("flag {self}"),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line: 0 } => f.write_str(&printable(&path.to_string_lossy())),
            Self::File { path, line } => write!(f, "{}:{line}", printable(&path.to_string_lossy())),
            Self::Variable(name) | Self::Flag(name) => f.write_str(name),
        }
    }
}
