//! Ringway's configuration, from flags, variables and a file to a desired state. The crate is
//! internal and has no stable API.
//!
//! Each module imports only those before it: [`text`], [`keys`], [`certs`], [`schema`], [`load`].

pub mod certs;
pub mod keys;
pub mod load;
pub mod schema;
pub mod text;
