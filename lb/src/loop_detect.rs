//! Detects traffic that loops back to our own listeners. No check of the configuration can rule
//! that out, since names resolve anew and VIPs move.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use dashmap::DashMap;

use crate::addr::Protocol;

/// The most times that a client may pass through us. No deliberate chain of listeners is this long.
pub(crate) const MAX_HOPS: u8 = 8;

/// The sockets that we have connected to addresses of this host. Each has the number of times that
/// its client has passed through Ringway.
#[derive(Default)]
pub(crate) struct LoopTable(DashMap<LocalSocket, u8, foldhash::fast::RandomState>);

/// Identifies a connection or flow within this host, by values that both of its ends can see.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) struct LocalSocket {
    pub(crate) protocol: Protocol,
    // These two take less room than a `SocketAddr`, and each such session stores them twice.
    from_ip: IpAddr,
    from_port: u16,
    pub(crate) to_port: u16,
}

/// An entry of [`LoopTable`], removed on drop.
pub(crate) struct LoopGuard {
    loop_table: Arc<LoopTable>,
    socket: LocalSocket,
}

impl LocalSocket {
    pub(crate) fn new(protocol: Protocol, from: SocketAddr, to_port: u16) -> Self {
        Self {
            protocol,
            from_ip: from.ip(),
            from_port: from.port(),
            to_port,
        }
    }
}

impl LoopTable {
    /// Returns how often the client has passed through us, which is 0 unless the socket is ours.
    pub(crate) fn hops_before(&self, arrival: LocalSocket) -> u8 {
        self.0.get(&arrival).map_or(0, |hops| *hops)
    }

    pub(crate) fn register(self: &Arc<Self>, socket: LocalSocket, hops: u8) -> Box<LoopGuard> {
        self.0.insert(socket, hops);
        Box::new(LoopGuard {
            loop_table: self.clone(),
            socket,
        })
    }
}

impl Drop for LoopGuard {
    fn drop(&mut self) {
        self.loop_table.0.remove(&self.socket);
    }
}
