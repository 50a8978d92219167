//! The admin socket. A client sends one line of JSON, a [`AdminRequest`]. It gets a line with the verdict,
//! then the answer in JSON up to the end of the stream.
//!
//! During an upgrade a new binary talks to an old process, so these types may only grow.

pub(crate) mod client;
mod connections;
mod server;
mod table;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

pub(crate) use self::connections::ConnectionsQuery;
pub(crate) use self::server::{MAX_CLIENTS, Server, SocketFile};
use crate::CommandError;
use crate::handover::TakeoverRequest;
use crate::handover::format::Hello;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AdminRequest {
    Status,
    Connections(ConnectionsQuery),
    /// The stream goes on as [`crate::handover`] says.
    Takeover(Hello),
    #[serde(untagged)]
    Change(Request),
}

pub(crate) type ReplyStatus = Result<(), CommandError>;

/// A call that changes the process.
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

/// A call on its way to the main thread.
pub(crate) enum ControlMsg {
    Change(
        Request,
        oneshot::Sender<Result<CommandResult, CommandError>>,
    ),
    HandOver(TakeoverRequest),
}

#[derive(Deserialize, Serialize)]
pub(crate) struct CommandResult {
    pub(crate) message: String,
    pub(crate) warnings: Vec<String>,
}
