//! The descriptors and ports that the connections and flows of all workers share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::stats::{Gauge, Resource};
use crate::time::Time;

const FLOW_CEILING_LIFE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Budget {
    pub(crate) connections: Gauge,
    pub(crate) flows: Gauge,
    /// The connections that count against the process's limit. A refused one does not.
    pub(super) admitted: Gauge,
    /// Connections in the other process of a handover. Either process may end up with all of them,
    /// so they count against the descriptors of both.
    pub(crate) connections_elsewhere: AtomicUsize,
    /// Whether a worker has begun to throttle accepts since this was last cleared.
    pub(crate) has_throttled: AtomicBool,
    descriptors: AtomicUsize,
    /// A temporary limit on flows, set when the host last ran out of ephemeral UDP ports.
    flow_ceiling: AtomicUsize,
    /// When `flow_ceiling` expires.
    flow_ceiling_until: AtomicU64,
}

impl Budget {
    /// Moves one connection from the other process's count to ours.
    pub(super) fn adopt_connection(&self) {
        self.connections.raise();
        let elsewhere = &self.connections_elsewhere;
        let _ = elsewhere.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }

    pub(crate) fn set_descriptors(&self, descriptors: usize) {
        self.descriptors.store(descriptors, Relaxed);
    }

    fn descriptors_of_connections(&self) -> usize {
        2 * (self.connections.get() as usize + self.connections_elsewhere.load(Relaxed))
    }

    /// How many more connections the descriptor budget has room for.
    pub(crate) fn room_for_connections(&self) -> usize {
        let used = self.descriptors_of_connections() + self.flows.get() as usize;
        self.descriptors.load(Relaxed).saturating_sub(used) / 2
    }

    /// How many clients a worker may accept from one socket before it checks the descriptor budget
    /// again. Every worker may do so at once, so near the limit only one is allowed.
    pub(crate) fn accepts_allowed_at_once(&self, workers: usize) -> usize {
        let margin = self.descriptors.load(Relaxed) / 8;
        if self.room_for_connections() <= margin {
            return 1;
        }
        (margin / workers).max(1)
    }

    /// Whether the accepts that `sockets` listening sockets keep in flight could overdraw the
    /// budget.
    pub(crate) fn must_throttle_accepts(&self, sockets: usize, workers: usize) -> bool {
        let margin = self.descriptors.load(Relaxed) / 8;
        self.room_for_connections() < (sockets * workers).min(margin).max(1)
    }

    /// Returns the resource that `extra` more flows would exhaust, if any. Flows leave a quarter of
    /// the descriptors to TCP, which cannot evict them.
    pub(crate) fn flow_shortage(&self, extra: usize, now: Time) -> Option<Resource> {
        let flows = self.flows.get() as usize + extra;
        let budget = self.descriptors.load(Relaxed);
        let for_tcp = self.descriptors_of_connections().max(budget / 4);
        if flows > budget.saturating_sub(for_tcp) {
            return Some(Resource::Descriptors);
        }
        let has_ceiling = now < Time(self.flow_ceiling_until.load(Relaxed));
        (has_ceiling && flows > self.flow_ceiling.load(Relaxed)).then_some(Resource::Ports)
    }

    /// Limits the flows to seven eighths of their present number, after ephemeral UDP ports have
    /// run out. The ports that this frees let every worker open new flows. They also make it less
    /// likely that a new flow gets the port, and the late replies, of the flow just evicted.
    pub(crate) fn lower_flow_ceiling(&self, now: Time) {
        let flows = self.flows.get() as usize;
        self.flow_ceiling.store(flows - flows.div_ceil(8), Relaxed);
        self.flow_ceiling_until
            .store((now + FLOW_CEILING_LIFE).0, Relaxed);
    }
}
