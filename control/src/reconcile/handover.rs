//! The reconciler's part in a handover, on either side.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use ringway_lb::{ListenSocket, Protocol};

use super::Reconciler;
use crate::protocol::handover::{ControlState, FdKind, SavedName, SavedPool};

/// The sockets and the saved state for the new process, which only the main thread can collect.
pub(crate) struct HandoverPayload {
    pub(crate) ports: Vec<(FdKind, Arc<ListenSocket>)>,
    pub(crate) control_state: ControlState,
}

impl Reconciler {
    /// Collects the sockets, and adds the pools and the DNS answers to `control_state`.
    pub(crate) fn handover_payload(&self, mut control_state: ControlState) -> HandoverPayload {
        let sockets = self.ports.sockets();
        let listeners = sockets.map(|(address, socket)| (FdKind::Listener(address.into()), socket));
        let ports = listeners.chain(self.tproxy.sockets()).collect();
        for (name, pool) in &self.pools {
            control_state.pools.insert(name.to_string(), pool.save());
        }
        control_state.names = self.context.dns.save();
        HandoverPayload {
            ports,
            control_state,
        }
    }

    /// Takes the old process's state and listening sockets. Call it before the first change.
    pub(crate) fn inherit(
        &mut self,
        pools: BTreeMap<String, SavedPool>,
        names: Vec<SavedName>,
    ) -> io::Result<()> {
        self.context.inherited_pools = pools;
        self.context.dns.inherit(names);
        self.ports.inherit(&self.inherited_fds)
    }

    /// Whether some pool still waits for its first probes or DNS look-ups.
    pub(crate) fn is_starting(&self) -> bool {
        let mut pools = self.snapshot.pools.iter();
        pools.any(|(_, pool)| pool.is_starting())
    }

    /// Serves each inherited socket whose address one of our wildcard listeners covers. Call it
    /// before the UDP flows arrive, since they need those sockets.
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

    /// Restores our packet mark on the listening sockets, after another process has had them.
    pub(crate) fn reclaim_ports(&self) {
        self.ports.reapply_mark();
    }

    /// Closes every port for good, since another process serves them.
    pub(crate) fn close_all_ports(&mut self) {
        self.ports.close_for_good(Protocol::Udp, &mut self.snapshot);
        self.tproxy.close(&mut self.snapshot);
        self.stop_accepting();
    }
}
