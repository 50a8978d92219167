//! Untyped values that record where they were written, and helpers to declare, parse and print
//! keys.

mod error;
pub(crate) mod expand;
pub(crate) mod file;
mod nesting;
pub mod parse;
mod scoped_ip;
mod secret;
pub(crate) mod section;
pub mod show;
mod syntax;
mod value;

pub use self::error::{Error, Mistakes, Origin, Result};
pub use self::file::parse_argument;
pub use self::scoped_ip::ScopedIp;
pub use self::secret::Secret;
pub use self::section::{Key, Section, Tag};
pub use self::value::{Data, Table, Value};
