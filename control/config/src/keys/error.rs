//! Mistakes in a configuration, and where they were made.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::text::printable;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A configuration error or warning, printed as `file:line: key: cause`. It stays on one line even
/// if a name has a newline. It never quotes a line of the file, which may hold a password.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Error {
    origin: Origin,
    key: String,
    cause: String,
    /// Whether `cause` already says that the key may be `off`.
    mentions_off: bool,
}

impl Error {
    pub fn new(origin: &Origin, cause: impl Into<String>) -> Self {
        Self {
            origin: origin.clone(),
            key: String::new(),
            cause: cause.into(),
            mentions_off: false,
        }
    }

    /// Puts the enclosing key in front of the path.
    pub fn within(mut self, key: &str) -> Self {
        let dot = if self.key.is_empty() { "" } else { "." };
        self.key = format!("{key}{dot}{}", self.key);
        self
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
    pub fn renamed(mut self, read_as: &str, written_as: &str) -> Self {
        if let Some(rest) = self.key.strip_prefix(read_as) {
            self.key = format!("{written_as}{rest}");
        }
        self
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
            Self::File { path, line: 0 } => write!(f, "{}", path.display()),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::Variable(name) | Self::Flag(name) => f.write_str(name),
        }
    }
}
