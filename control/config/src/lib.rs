//! Ringway's configuration. Internal: it has no stable API.
//!
//! Each module imports only those before it: [`text`], [`keys`], [`certs`], [`schema`], [`load`].

pub mod certs;
pub mod keys;
pub mod load;
pub mod schema;
pub mod text;
