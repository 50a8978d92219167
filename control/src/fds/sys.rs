//! The one call of this module that needs `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(super) fn watch_for_clients(socket: Arc<OwnedFd>) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    // SAFETY: the result owns a share of the descriptor, which so stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}
