//! Mistakes in a configuration, and where they were made.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::text::printable;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A mistake or a warning. It reads `file:line: key: cause`, on one line whatever the names in it
/// hold. It never quotes a line of the file, which may hold a password.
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

    /// Leaves out `key`, for a caller that names it in its own way. A longer path such as
    /// `health.port` stays whole.
    pub fn without_key(mut self, key: &str) -> Self {
        if self.key == key {
            self.key.clear();
        }
        self
    }

    /// Adds that the key may also be `off`, once. An error from within the key's table stays as it is.
    pub(super) fn or_off(mut self) -> Self {
        if self.key.is_empty() && !self.mentions_off {
            self.cause += " (\"off\" is allowed too)";
        }
        self.mentioning_off()
    }

    /// Marks an error whose cause offers `off` in its own words.
    pub(crate) fn mentioning_off(mut self) -> Self {
        self.mentions_off = true;
        self
    }

    /// Names the key that the operator wrote, for a value that was read under another.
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
