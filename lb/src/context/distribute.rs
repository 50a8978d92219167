//! Spreading another process's sessions over the workers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::placement::{Endpoints, Placement, PortIndex};
use super::shared::Published;
use super::{Command, Shared};
use crate::addr::ListenAddress;
use crate::handover::{DetachedSession, Incoming};
use crate::listen::ListenSocket;
use crate::snapshot::Snapshot;

impl Shared {
    /// Gives each session to the worker that reads its port, or else to the next in turn.
    pub(crate) fn distribute(&self, detached_sessions: Vec<DetachedSession>) {
        let (index, snapshot) = self.index_ports();
        let workers = self.mailboxes.len();
        let mut per_worker: Vec<Vec<Incoming>> = (0..workers).map(|_| Vec::new()).collect();
        for detached in detached_sessions {
            let record = &detached.record;
            if record.is_connection() {
                // Count the connection now and not when the worker adopts it, so that a drain does
                // not see zero while it is queued.
                self.budget.adopt_connection();
            }
            let placement = index.place(&snapshot, record);
            let placed = placement.as_ref();
            let reader = placed.and_then(|it| it.port.socket.reader_of(it.shard, workers));
            let next = || self.distributed.fetch_add(1, Relaxed) % workers;
            let worker = reader.map_or_else(next, |(worker, _)| worker);
            let is_unplaced = placement.is_some_and(|placed| placed.is_unplaced);
            if is_unplaced {
                self.unplaced
                    .insert(Endpoints::new(record.peer, record.local), worker);
            }
            per_worker[worker].push(Incoming {
                detached,
                shard: reader.map(|(_, fd)| fd),
                is_unplaced,
            });
        }
        for (mailbox, incoming) in self.mailboxes.iter().zip(per_worker) {
            if !incoming.is_empty() {
                mailbox.post(Command::Adopt(incoming));
            }
        }
    }

    /// Drops the flows whose datagrams no listening port would accept.
    pub(crate) fn retain_served(&self, detached_sessions: &mut Vec<DetachedSession>) {
        let (index, snapshot) = self.index_ports();
        detached_sessions.retain(|DetachedSession { record, .. }| {
            let proxied = record.proxied_addresses();
            let allows =
                |it: Placement<'_>| it.port.allows_flow(record.peer, record.local, proxied);
            !record.is_flow() || index.place(&snapshot, record).is_some_and(allows)
        });
    }

    /// Returns the listening sockets of those addresses that are served.
    pub(crate) fn sockets(&self, addresses: &[ListenAddress]) -> Arc<[Arc<ListenSocket>]> {
        let (index, snapshot) = self.index_ports();
        let ports = addresses.iter().filter_map(|&it| index.get(&snapshot, it));
        ports.map(|port| port.socket.clone()).collect()
    }

    fn index_ports(&self) -> (MutexGuard<'_, PortIndex>, Arc<Snapshot>) {
        let mut index = self.port_index.lock();
        let Published { version, snapshot } = self.latest();
        if index.version != version {
            *index = PortIndex::new(version, &snapshot);
        }
        (index, snapshot)
    }
}
