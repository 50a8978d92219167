//! The configuration and health that the control plane publishes to the workers.

mod destinations;
mod listener;
mod networks;
mod rate;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub use self::destinations::Destinations;
pub(crate) use self::listener::Admission;
pub use self::listener::{
    DatagramHeader, Listener, ListenerState, OnLimit, ReplyPorts, SourceOverride,
};
pub use self::networks::Networks;
pub(crate) use self::rate::Exceeded;
pub use self::rate::{Rate, RateLimits};
use crate::balance::Pool;
use crate::cow_table::Table;
use crate::listen::ListenSocket;
use crate::proxy_header::Addresses;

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
    /// The limit on the TCP connections of all listeners together.
    pub max_connections: Option<u32>,
}

/// One bound address and the listener that it belongs to.
///
/// To change the listener, [`Table::replace`] the port and keep its socket. When a port is removed,
/// the clients that were already queued on it are still served, and its live connections go on.
#[derive(Clone)]
pub struct Port {
    pub socket: Arc<ListenSocket>,
    /// The port's listener. On a TPROXY socket it serves only the addresses that `destinations`
    /// lacks.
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

    /// Whether this port would take a UDP flow that began under other rules.
    pub(crate) fn allows_flow(
        &self,
        peer: SocketAddr,
        local: SocketAddr,
        proxied: Option<Addresses>,
    ) -> bool {
        if self.socket.is_tproxy() && self.destinations.get(local).is_none() {
            return false;
        }
        let listener = self.listener_for(peer.ip(), local);
        let is_trusted = proxied.is_none() || listener.accept_proxy_from.contains(peer.ip());
        is_trusted && listener.permits(proxied.map_or(peer, |it| it.source).ip())
    }

    /// The rules for a peer that asked for `local`.
    pub(crate) fn listener_for(&self, peer: IpAddr, local: SocketAddr) -> &Arc<Listener> {
        let listener = self.destinations.get(local).unwrap_or(&self.listener);
        let mut overrides = listener.source_overrides.iter();
        let found = overrides.find(|found| found.peers.contains(peer));
        found.map_or(listener, |found| &found.listener)
    }
}
