//! The sockets of HTTP and admin. During a hand-over two processes have them, and only the one
//! that serves may answer.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::sys;
use crate::protocol::handover::FdKind;

/// How long a process that has retired goes on answering those whom it has let in.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub(crate) enum Tenure {
    /// Another process takes the clients, for now.
    Standby,
    #[default]
    Serving,
    /// Another process takes them for good.
    Retired,
}

#[derive(Default)]
pub(crate) struct ControlSockets {
    tenure: watch::Sender<Tenure>,
    open: Mutex<Vec<(FdKind, Weak<OwnedFd>)>>,
    visits: RequestGuard,
}

/// A listening socket that heeds the tenure.
pub(crate) struct GatedListener {
    socket: Arc<OwnedFd>,
    watched: Option<AsyncFd<Arc<OwnedFd>>>,
    tenure: watch::Receiver<Tenure>,
    visits: Weak<()>,
}

/// Keep it for as long as a client is being answered.
#[derive(Default)]
pub(crate) struct RequestGuard(Arc<()>);

impl ControlSockets {
    pub(crate) fn tenure(&self) -> Tenure {
        *self.tenure.borrow()
    }

    pub(crate) fn set_tenure(&self, tenure: Tenure) {
        self.tenure.send_replace(tenure);
    }

    pub(crate) fn until_serving(&self) -> impl Future<Output = ()> + use<> {
        let mut tenure = self.tenure.subscribe();
        async move { _ = tenure.wait_for(|&now| now == Tenure::Serving).await }
    }

    /// `socket` listens, and does not block.
    pub(crate) fn open(&self, role: FdKind, socket: Socket) -> GatedListener {
        let socket = Arc::new(OwnedFd::from(socket));
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        if open.len() == open.capacity() {
            open.retain(|(_, socket)| socket.strong_count() > 0);
        }
        open.push((role, Arc::downgrade(&socket)));
        GatedListener {
            socket,
            watched: None,
            tenure: self.tenure.subscribe(),
            visits: Arc::downgrade(&self.visits.0),
        }
    }

    /// Waits a little for the visits to end.
    pub(crate) async fn emptied(&self) {
        let deadline = Instant::now() + GRACE;
        while Arc::strong_count(&self.visits.0) > 1 && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
    }

    pub(crate) fn sockets(&self) -> Vec<(FdKind, Arc<OwnedFd>)> {
        let open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let alive = |(role, socket): &(FdKind, Weak<OwnedFd>)| Some((*role, socket.upgrade()?));
        open.iter().filter_map(alive).collect()
    }
}

impl GatedListener {
    /// The next client, whose socket does not block. `None` once the process has retired.
    pub(crate) async fn accept(&mut self) -> Option<io::Result<(OwnedFd, RequestGuard)>> {
        use rustix::net::{SocketFlags, accept_with};
        loop {
            let tenure = self.tenure.wait_for(|&now| now != Tenure::Standby).await;
            if !tenure.is_ok_and(|now| *now == Tenure::Serving) {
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
                _ = self.tenure.changed() => {}
                client = watched.async_io(Interest::READABLE, accept) => {
                    let visit = RequestGuard(self.visits.upgrade().unwrap_or_default());
                    return Some(client.map(|client| (client, visit)));
                }
            }
        }
    }

    /// Closes it, and gives those who are in the time to finish.
    pub(crate) async fn close(self) {
        drop(self);
        sleep(GRACE).await;
    }
}
