//! Untyped values with their origins, and the means to declare, parse and show a key.

pub mod error;
pub mod expand;
pub mod file;
pub mod nesting;
pub mod parse;
pub mod scoped_ip;
pub mod section;
pub mod show;
pub mod syntax;
pub mod value;

pub use self::error::{Error, Origin, Result};
pub use self::file::parse_argument;
pub use self::scoped_ip::ScopedIp;
pub use self::section::{Key, Section};
pub use self::value::{Data, Table, Value};
