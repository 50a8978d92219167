//! Notices traffic that keeps coming back to us, which no check of the configuration can rule out:
//! names resolve anew, and floating addresses arrive.

use std::net::SocketAddr;
use std::sync::Arc;

use dashmap::DashMap;

use crate::addr::Protocol;

/// No chain of our own listeners is this long on purpose.
pub(crate) const MAX_HOPS: u8 = 8;

/// Our sockets to addresses of this host, each with how often its client has passed through us.
#[derive(Default)]
pub(crate) struct LoopTable(DashMap<LocalSocket, u8, foldhash::fast::RandomState>);

/// What both ends of a local socket know about it.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) struct LocalSocket {
    pub(crate) protocol: Protocol,
    pub(crate) from: SocketAddr,
    pub(crate) to_port: u16,
}

/// An entry of [`LoopTable`], removed on drop.
pub(crate) struct LoopGuard {
    loop_table: Arc<LoopTable>,
    socket: LocalSocket,
}

impl LoopTable {
    /// 0 for anyone but ourselves.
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
