//! The messages of the admin socket and of a handover, which other releases must read.

pub(crate) mod admin;
pub(crate) mod framing;
pub(crate) mod handover;
