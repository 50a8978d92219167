//! Writes effective values back as TOML, for `ringway check`.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::scoped_ip::ScopedIp;
use super::secret::Secret;
use crate::text::{HIDDEN, format_duration, is_terminal_control};

/// A value that can be written as TOML.
pub trait Show {
    fn show(&self) -> String;
}

/// Writes a key bare if TOML allows that, and otherwise in quotes.
pub fn key(name: &str) -> String {
    let is_bare = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if !name.is_empty() && name.chars().all(is_bare) {
        name.to_owned()
    } else {
        string(name)
    }
}

/// Quotes text as a TOML string that is safe to print on a terminal.
pub fn string(text: impl Display) -> String {
    // JSON's escapes are all valid in TOML.
    let quoted = serde_json::Value::from(text.to_string()).to_string();
    // serde_json leaves some terminal controls unescaped.
    let escape = |c| {
        if is_terminal_control(c) {
            format!("\\u{:04x}", u32::from(c))
        } else {
            c.to_string()
        }
    };
    quoted.chars().map(escape).collect()
}

/// Shows types through their `Display`, as TOML strings or bare.
macro_rules! show_as {
    ($write:path: $($type:ty),+) => {$(
        impl $crate::keys::show::Show for $type {
            fn show(&self) -> String {
                $write(self)
            }
        }
    )+};
}
pub(crate) use show_as;

show_as!(ToString::to_string: bool, u16, u32);
show_as!(string: String, ScopedIp, IpNet);

impl Show for () {
    fn show(&self) -> String {
        String::new()
    }
}

impl Show for Secret {
    fn show(&self) -> String {
        string(if self.expose().is_empty() {
            "off"
        } else {
            HIDDEN
        })
    }
}

impl Show for PathBuf {
    fn show(&self) -> String {
        string(self.display())
    }
}

impl Show for Duration {
    fn show(&self) -> String {
        string(format_duration(*self))
    }
}

impl<T: Show> Show for Option<T> {
    fn show(&self) -> String {
        self.as_ref().map_or_else(|| string("off"), T::show)
    }
}

impl<T: Show> Show for Vec<T> {
    fn show(&self) -> String {
        if self.is_empty() {
            return string("off");
        }
        format!(
            "[{}]",
            self.iter().map(T::show).collect::<Vec<_>>().join(", ")
        )
    }
}

impl<T: Show> Show for Arc<T> {
    fn show(&self) -> String {
        T::show(self)
    }
}
