//! The listening sockets of HTTP and admin. During a handover two processes have them, and only the
//! one that serves may accept.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;
pub(crate) use tokio_util::task::task_tracker::TaskTrackerToken as RequestGuard;

use super::sys;
use crate::lifecycle::{Lifecycle, Phase};
use crate::protocol::handover::FdKind;

/// How long a process that has retired goes on answering the clients that it has accepted.
const GRACE: Duration = Duration::from_millis(500);

/// The listening sockets of HTTP and admin that are open, and the requests under way on them.
pub(crate) struct ControlSockets {
    lifecycle: Lifecycle,
    open: Mutex<Vec<(FdKind, Weak<OwnedFd>)>>,
    requests: TaskTracker,
}

/// A listening socket that accepts only while [`Phase::accepts`] holds for this process.
pub(crate) struct GatedListener {
    socket: Arc<OwnedFd>,
    watched: Option<AsyncFd<Arc<OwnedFd>>>,
    lifecycle: Lifecycle,
    requests: TaskTracker,
}

impl ControlSockets {
    pub(crate) fn new(lifecycle: Lifecycle) -> Self {
        Self {
            lifecycle,
            open: Mutex::default(),
            requests: TaskTracker::new(),
        }
    }

    /// Registers a non-blocking socket that listens, so that a successor inherits it.
    pub(crate) fn open(&self, kind: FdKind, socket: Socket) -> GatedListener {
        let socket = Arc::new(OwnedFd::from(socket));
        let mut open = self.open.lock();
        if open.len() == open.capacity() {
            open.retain(|(_, socket)| socket.strong_count() > 0);
        }
        open.push((kind, Arc::downgrade(&socket)));
        GatedListener {
            socket,
            watched: None,
            lifecycle: self.lifecycle.clone(),
            requests: self.requests.clone(),
        }
    }

    /// Waits a little for the requests under way to end.
    pub(crate) async fn wait_idle(&self) {
        self.requests.close();
        let _ = timeout(GRACE, self.requests.wait()).await;
    }

    pub(crate) fn sockets(&self) -> Vec<(FdKind, Arc<OwnedFd>)> {
        let open = self.open.lock();
        let alive = |(kind, socket): &(FdKind, Weak<OwnedFd>)| Some((*kind, socket.upgrade()?));
        open.iter().filter_map(alive).collect()
    }
}

impl GatedListener {
    /// Accepts a client, with a non-blocking socket. Returns `None` once the process has retired.
    pub(crate) async fn accept(&mut self) -> Option<io::Result<(OwnedFd, RequestGuard)>> {
        use rustix::net::{SocketFlags, accept_with};
        loop {
            let is_decided = |phase: Phase| phase.accepts() || phase == Phase::Retired;
            if self.lifecycle.wait_for(is_decided).await == Phase::Retired {
                return None;
            }
            let watched = match &mut self.watched {
                Some(watched) => watched,
                None => match sys::watch_for_clients(self.socket.clone()) {
                    Ok(watched) => self.watched.insert(watched),
                    Err(error) => return Some(Err(error)),
                },
            };
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let accept = |socket: &Arc<OwnedFd>| Ok(accept_with(socket, flags)?);
            tokio::select! {
                biased;
                _ = self.lifecycle.wait_for(|phase| !phase.accepts()) => {}
                client = watched.async_io(Interest::READABLE, accept) => {
                    return Some(client.map(|client| (client, self.requests.token())));
                }
            }
        }
    }

    /// Closes the socket, and gives the requests under way time to finish.
    pub(crate) async fn close(self) {
        drop(self);
        sleep(GRACE).await;
    }
}
