//! Reports on the running process: its status, its metrics and its connections.

pub(crate) mod connections;
pub(crate) mod filter;
pub(crate) mod metrics;
pub(crate) mod status;
pub(crate) mod top;
