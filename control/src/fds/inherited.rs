//! The descriptors that a predecessor has passed on. Code that would bind a socket or make a device
//! looks here first.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use parking_lot::Mutex;
use ringway_lb::ListenAddress;
use socket2::SockRef;

use crate::protocol::handover::FdKind;

/// The descriptors by their purpose. It is empty unless a takeover is under way.
#[derive(Default)]
pub(crate) struct InheritedFds(Mutex<HashMap<FdKind, Vec<OwnedFd>>>);

impl InheritedFds {
    pub(crate) fn add(&self, descriptors: impl Iterator<Item = (FdKind, OwnedFd)>) {
        let mut held = self.0.lock();
        for (kind, fd) in descriptors {
            held.entry(kind).or_default().push(fd);
        }
    }

    pub(crate) fn take_all(&self, kind: FdKind) -> Vec<OwnedFd> {
        self.0.lock().remove(&kind).unwrap_or_default()
    }

    pub(crate) fn take(&self, kind: FdKind) -> Option<OwnedFd> {
        let mut held = self.0.lock();
        let found = held.get_mut(&kind).filter(|found| !found.is_empty())?;
        Some(found.remove(0))
    }

    pub(crate) fn take_listeners(&self) -> Vec<(ListenAddress, Vec<OwnedFd>)> {
        let mut held = self.0.lock();
        let listeners = held.extract_if(|kind, _| matches!(kind, FdKind::Listener(_)));
        let addressed = listeners.filter_map(|(kind, shards)| match kind {
            FdKind::Listener(address) => Some((address.into(), shards)),
            _ => None,
        });
        addressed.collect()
    }

    /// Lets a new socket bind beside the HTTP sockets of this port. Returns whether there are any.
    pub(crate) fn share_http_port(&self, port: u16) -> bool {
        let held = self.0.lock();
        let on_port = held
            .iter()
            .filter(
                |(kind, _)| matches!(kind, FdKind::Http { address, .. } if address.port() == port),
            )
            .flat_map(|(_, sockets)| sockets);
        let share = |socket: &&OwnedFd| SockRef::from(&socket.as_fd()).set_reuse_port(true).is_ok();
        on_port.filter(share).count() > 0
    }

    /// Closes the descriptors that nothing has taken.
    pub(crate) fn clear(&self) {
        *self.0.lock() = HashMap::new();
    }
}
