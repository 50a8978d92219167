//! The reconciler's part in a hand-over, on either side.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use ringway_lb::ListenSocket;
use ringway_lb::Protocol;

use super::Reconciler;
use crate::protocol::handover::{ControlState, FdKind, SavedName, SavedPool};

/// What only the main thread can provide.
pub(crate) struct HandoverPayload {
    pub(crate) ports: Vec<(FdKind, Arc<ListenSocket>)>,
    pub(crate) memory: ControlState,
}

impl Reconciler {
    /// Fills in the pools and the names of `memory`.
    pub(crate) fn handover_payload(&self, memory: ControlState) -> HandoverPayload {
        let listeners = self.ports.sockets();
        let listeners =
            listeners.map(|(address, socket)| (FdKind::Listener(address.into()), socket));
        let pools = self.pools.iter();
        HandoverPayload {
            ports: listeners.chain(self.tproxy.sockets()).collect(),
            memory: ControlState {
                pools: (pools.map(|(name, pool)| (name.to_string(), pool.save()))).collect(),
                names: self.context.dns.save(),
                ..memory
            },
        }
    }

    /// Call before the first change.
    pub(crate) fn inherit(
        &mut self,
        pools: BTreeMap<String, SavedPool>,
        names: Vec<SavedName>,
    ) -> io::Result<()> {
        self.context.inherited_pools = pools;
        self.context.dns.inherit(names);
        self.ports.inherit(&self.inherited_fds)
    }

    /// Whether some pool has yet to hear of its first probes or look-ups.
    pub(crate) fn is_starting(&self) -> bool {
        (self.snapshot.pools.iter()).any(|(_, pool)| pool.is_starting())
    }

    /// Call before the flows come, since they need their sockets.
    pub(crate) fn adopt_covered_ports(&mut self) {
        self.ports.adopt_covered(&mut self.snapshot);
        self.publish();
    }

    /// Lets go of what was inherited and is not in use.
    pub(crate) fn drop_unused_inherited(&mut self) {
        self.context.inherited_pools = BTreeMap::new();
        self.context.dns.inherit(Vec::new());
        self.ports.forget_inherited();
        self.reclaim_ports();
    }

    pub(crate) fn reclaim_ports(&self) {
        self.ports.reapply_mark();
    }

    /// Closes every port for good, since another process serves them.
    pub(crate) fn step_down(&mut self) {
        self.ports.close_for_good(Protocol::Udp, &mut self.snapshot);
        self.tproxy.close(&mut self.snapshot);
        self.stop_accepting();
    }
}
