//! What the process tells of itself: its status, its metrics and its connections.

pub(crate) mod connections;
pub(crate) mod metrics;
pub(crate) mod status;
