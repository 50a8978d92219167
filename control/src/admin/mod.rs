//! The server of the admin socket.

mod server;

use tokio::sync::oneshot;

pub(crate) use self::server::{MAX_CLIENTS, Server, SocketFile};
use crate::error::CommandError;
use crate::handover::TakeoverRequest;
use crate::protocol::admin::{CommandResult, Request};

/// An admin request that only the main thread can carry out.
pub(crate) enum ControlMsg {
    /// A reload, an upgrade or a drain, with the channel for its result.
    Change(
        Request,
        oneshot::Sender<Result<CommandResult, CommandError>>,
    ),
    /// A new process asks to take over.
    HandOver(TakeoverRequest),
}
