//! Detaching a worker's connections batch by batch, and adopting another process's.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use foldhash::HashMap;

use super::Connections;
use super::connection::{Connection, Readiness};
use crate::balance::{Backend, OnLoss, Pool};
use crate::context::{Context, PortShard};
use crate::handover::{Batch, ConnectionSelection, DetachedSession, Limit, MAX_SOCKETS};
use crate::io::Io;
use crate::snapshot::Listener;
use crate::stats::TcpError;

/// A batch stops growing at this many unsent bytes, since its connections are frozen in transit.
const MAX_BATCH_BYTES: usize = 2 << 20;
/// The most slots that one batch scans, so that connections that must stay cannot stall a turn.
const MAX_SCANNED: usize = 16_384;

/// A batch that waits for its connections' operations to end.
pub(super) struct PendingDetach {
    batch: Batch,
    freezing: usize,
    reply: mpsc::Sender<Batch>,
}

impl Connections {
    /// Begins to freeze the next batch of connections. The previous batch must have been answered.
    pub(crate) fn release<I: Io>(
        &mut self,
        cx: &Context<I>,
        selection: ConnectionSelection,
        reply: mpsc::Sender<Batch>,
    ) {
        let mut freezing = 0;
        let mut unready = 0;
        let mut bytes = 0;
        let end = self.slots.capacity().min(self.next_to_detach + MAX_SCANNED);
        while self.next_to_detach < end && freezing < MAX_SOCKETS / 2 && bytes < MAX_BATCH_BYTES {
            let slot = self.next_to_detach;
            self.next_to_detach += 1;
            let found = self.slots.get(slot);
            let selected = found.filter(|found| selection.with_tls || !found.has_tls());
            match selected.map(|found| found.readiness(cx)) {
                None | Some(Readiness::Never) => continue,
                Some(Readiness::Now) => {}
                Some(Readiness::Queued) if selection.with_queued => {}
                Some(Readiness::Queued | Readiness::Later) => {
                    unready += 1;
                    continue;
                }
            }
            let connection = self.touch(slot as u32);
            connection.is_detaching = true;
            freezing += 1;
            bytes += connection.unsent_len();
        }
        let is_last = self.next_to_detach >= self.slots.capacity();
        if is_last {
            self.next_to_detach = 0;
        }
        let batch = Batch {
            detached_sessions: Vec::with_capacity(freezing),
            is_last,
            unready,
        };
        self.detach = Some(PendingDetach {
            batch,
            freezing,
            reply,
        });
    }

    /// How many of the connections count against each limit.
    #[expect(clippy::mutable_key_type, reason = "a limit is hashed by its address")]
    pub(crate) fn count_limits(&self) -> Vec<(Limit, u32)> {
        let mut counts = HashMap::default();
        for limit in self.slots.iter().flat_map(|(_, found)| found.limits()) {
            *counts.entry(limit).or_default() += 1;
        }
        counts.into_iter().collect()
    }

    pub(crate) fn adopt<'a, I: Io>(
        &mut self,
        cx: &mut Context<I>,
        arrivals: impl Iterator<Item = (DetachedSession, Option<&'a PortShard>)>,
    ) {
        let snapshot = cx.snapshot.clone();
        let mut strict = HashMap::default();
        for (_, pool) in snapshot.pools.iter() {
            let settings = &pool.settings;
            if [settings.on_backend_removed, settings.on_backend_down].contains(&OnLoss::Close) {
                strict.insert(Arc::as_ptr(&pool.state), &**pool);
            }
        }
        let mut shared_rules = HashMap::default();
        for (detached, shard) in arrivals {
            let backend = detached.binding.backend.as_ref();
            let loss = backend
                .and_then(|(pool, backend)| loss_in(strict.get(&Arc::as_ptr(pool))?, backend));
            let share = |rules: Listener| {
                let timeouts = (
                    rules.idle_timeout,
                    rules.keepalive,
                    rules.half_close_timeout,
                );
                let entry = shared_rules.entry((Arc::as_ptr(&rules.state), timeouts));
                entry.or_insert_with(|| Arc::new(rules)).clone()
            };
            let slot = self.slots.vacant_key() as u32;
            let mut connection = Connection::unpack(cx, slot, detached, shard, share);
            connection.check_removed_backend(cx.now);
            if let Some(fault) = loss {
                connection.abort(fault);
            }
            self.slots.insert(connection);
            self.touch(slot);
        }
    }

    /// Freezes a detaching connection, and packs it once it has no I/O in flight. Returns false if
    /// it can no longer be handed over.
    pub(super) fn try_detach<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> bool {
        let detach = self.detach.as_mut().expect("set with `is_detaching`");
        let connection = &mut self.slots[slot as usize];
        let readiness = connection.readiness(cx);
        if matches!(readiness, Readiness::Later | Readiness::Never) {
            detach.batch.unready += usize::from(readiness == Readiness::Later);
            connection.is_detaching = false;
            detach.freezing -= 1;
            return false;
        }
        if connection.freeze(cx, slot) {
            let detached = self.slots.remove(slot as usize).pack(cx);
            detach.batch.detached_sessions.push(detached);
            detach.freezing -= 1;
            cx.shared.budget.connections_elsewhere.fetch_add(1, Relaxed);
            cx.shared.remove_connection();
        }
        true
    }

    pub(super) fn finish_batch(&mut self) {
        if let Some(PendingDetach { batch, reply, .. }) =
            self.detach.take_if(|detach| detach.freezing == 0)
        {
            // The send cannot fail, since the receiver is kept until the batch has come.
            let _ = reply.send(batch);
        }
    }

    #[cfg(test)]
    pub(crate) fn client_fds(&self) -> impl Iterator<Item = (u32, crate::io::Fd)> {
        self.slots
            .iter()
            .filter_map(|(slot, found)| Some((slot as u32, found.client_fd()?)))
    }
}

/// Returns the error to close an adopted connection with, if the pool closes this backend's
/// connections. The backend may have been removed or gone down during the handover.
fn loss_in(pool: &Pool, backend: &Backend) -> Option<TcpError> {
    let (policy, fault) = match pool.member(backend.id) {
        None => (pool.settings.on_backend_removed, TcpError::BackendRemoved),
        Some(_) if pool.keeps_flows_on(backend.id) => return None,
        Some(_) => (pool.settings.on_backend_down, TcpError::BackendDown),
    };
    (policy == OnLoss::Close).then_some(fault)
}
