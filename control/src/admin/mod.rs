//! The server of the admin socket.

mod server;

use tokio::sync::oneshot;

pub(crate) use self::server::{MAX_CLIENTS, Server, SocketFile};
use crate::error::CommandError;
use crate::handover::TakeoverRequest;
use crate::protocol::admin::{CommandResult, Request};

/// A call on its way to the main thread.
pub(crate) enum ControlMsg {
    Change(
        Request,
        oneshot::Sender<Result<CommandResult, CommandError>>,
    ),
    HandOver(TakeoverRequest),
}
