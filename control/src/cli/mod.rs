//! The commands, apart from `run`.

pub(crate) mod args;
pub(crate) mod cleanup;
pub(crate) mod client;
pub(crate) mod demo;
pub(crate) mod doctor;
pub(crate) mod drain;
pub(crate) mod import;
pub(crate) mod man;
mod table;
pub(crate) mod top;
