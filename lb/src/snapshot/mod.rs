//! What the workers are told to do.

mod destinations;
mod listener;
mod networks;
mod table;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub use destinations::Destinations;
pub(crate) use listener::Admission;
pub use listener::{DatagramHeader, Listener, ListenerState, SourceOverride};
pub use networks::Networks;
pub use table::{Key, Table};

use crate::{ListenSocket, Pool};

/// Listeners, backends and health at one moment.
///
/// Keep one, change it and publish a clone. Clones share what is unchanged, so an update costs
/// what changed, here and in the workers.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub ports: Table<Port>,
    pub pools: Table<Pool>,
    /// Whether finished sessions go to [`Observer::session_ended`](crate::Observer).
    pub report_sessions: bool,
}

/// One bound address and the listener that it belongs to.
///
/// To change the listener, [`Table::replace`] the port and keep its socket. When a port is removed,
/// the clients that were already queued on it are still served, and its live connections go on.
#[derive(Clone)]
pub struct Port {
    pub socket: Arc<ListenSocket>,
    /// On a [capturing](ListenSocket::capture) socket, for the addresses that `destinations` lacks.
    pub listener: Arc<Listener>,
    pub destinations: Destinations,
}

impl Port {
    pub fn new(socket: Arc<ListenSocket>, listener: Arc<Listener>) -> Self {
        Self {
            socket,
            listener,
            destinations: Destinations::default(),
        }
    }

    /// The rules for a peer that asked for `local`.
    pub(crate) fn listener_for(&self, peer: IpAddr, local: SocketAddr) -> &Arc<Listener> {
        let listener = self.destinations.get(local).unwrap_or(&self.listener);
        let source_override =
            (listener.source_overrides.iter()).find(|found| found.peers.contains(peer));
        source_override.map_or(listener, |source_override| &source_override.listener)
    }
}
