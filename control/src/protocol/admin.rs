//! The messages of the admin socket. A client sends an [`AdminRequest`] as one line of JSON. It
//! gets a line with the [`ReplyStatus`], then the answer in JSON up to the end of the stream.
//!
//! During an upgrade a new binary talks to an old process, so these types may only grow.

use ringway_config::keys::ScopedIp;
use serde::{Deserialize, Serialize};

use super::handover::Hello;
use crate::error::CommandError;

pub(crate) const MAX_LIMIT: u32 = 100_000;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AdminRequest {
    Status,
    Connections(ConnectionsQuery),
    /// A successor asks to take over. The stream then carries the frames of a handover.
    Takeover(Hello),
    #[serde(untagged)]
    Change(Request),
}

pub(crate) type ReplyStatus = Result<(), CommandError>;

/// A request that changes the process.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Reload,
    Upgrade,
    Drain {
        /// A pool and one of its backends; `None` for the whole process.
        backend: Option<(String, String)>,
        drained: bool,
    },
}

#[derive(Deserialize, Serialize)]
pub(crate) struct CommandResult {
    pub(crate) message: String,
    pub(crate) warnings: Vec<String>,
}

#[derive(clap::Args, Clone, Deserialize, Serialize)]
pub(crate) struct ConnectionsQuery {
    /// Only those of this listener
    #[arg(long, value_name = "NAME")]
    pub(crate) listener: Option<String>,
    /// Only those to this backend, by its name, address or DNS name
    #[arg(long, value_name = "NAME")]
    pub(crate) backend: Option<String>,
    /// Only those from this address
    #[arg(long, value_name = "IP")]
    pub(crate) client: Option<ScopedIp>,
    /// The most to list
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_LIMIT)))]
    pub(crate) limit: u32,
}
