//! What a worker hands to its ports, connections and flows with each event, and the state that the
//! workers share.

mod admission;
mod budget;
mod dial;
mod distribute;
pub(crate) mod handshake_queue;
mod mailbox;
mod pipes;
mod placement;
mod port_shard;
mod port_shortage;
mod reply_times;
mod shared;
mod source_ports;
mod timers;

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::dial::DialError;
use self::handshake_queue::HandshakeQueue;
pub(crate) use self::mailbox::Command;
pub(crate) use self::pipes::MAX_PIPES;
use self::pipes::Pipes;
pub(crate) use self::placement::Endpoints;
pub(crate) use self::port_shard::{PortShard, Retirement};
use self::port_shortage::PortShortages;
pub(crate) use self::reply_times::ReplyTimes;
pub(crate) use self::shared::Shared;
use self::source_ports::SourcePorts;
use self::timers::Timers;
pub(crate) use self::timers::{TimerHandle, TimerKey};
use crate::addr::Protocol;
use crate::balance::{BackendPermit, Pool, PoolState, Step};
use crate::io::{Io, Token};
use crate::report::{CloseReason, Session, WorkerEvent};
use crate::snapshot::Snapshot;
use crate::stats::{BackendError, Resource, WorkerStats};
use crate::time::Time;
use crate::tls::Scratch;
use crate::usage::Meter;

/// How long to wait before asking again for a resource that ran out, or repeating a cancel.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(50);

pub(crate) struct Context<I> {
    pub(crate) io: I,
    pub(crate) now: Time,
    pub(crate) worker: usize,
    pub(crate) shared: Arc<Shared>,
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) snapshot_version: u64,
    pub(crate) timers: Timers,
    pub(crate) pipes: Pipes,
    pub(crate) scratch: Scratch,
    pub(crate) handshake_queue: HandshakeQueue,
    /// Whether this turn submits its sends together, and not with a system call each.
    pub(crate) batches_sends: bool,
    pub(crate) reply_times: ReplyTimes,
    /// Deferred reads. They start in order at the end of the turn, while free buffers last.
    pub(crate) parked: VecDeque<Token>,
    /// This worker's connections that wait in a pool's queue, and should try for a backend again.
    pub(crate) woken_waiters: Vec<u32>,
    /// The measurements that are running. The control plane bounds their number.
    pub(crate) meters: Vec<Meter>,
    port_shortages: PortShortages,
    source_ports: SourcePorts,
}

impl<I: Io> Context<I> {
    pub(crate) fn new(io: I, worker: usize, shared: Arc<Shared>) -> Self {
        Self {
            io,
            now: Time::default(),
            worker,
            shared,
            snapshot: Arc::default(),
            snapshot_version: 0,
            timers: Timers::default(),
            pipes: Pipes::default(),
            scratch: Scratch::default(),
            handshake_queue: HandshakeQueue::default(),
            batches_sends: false,
            reply_times: ReplyTimes::default(),
            parked: VecDeque::new(),
            woken_waiters: Vec::new(),
            meters: Vec::new(),
            port_shortages: PortShortages::default(),
            source_ports: SourcePorts::default(),
        }
    }

    pub(crate) fn stats(&self) -> &WorkerStats {
        &self.shared.mailboxes[self.worker].stats
    }

    pub(crate) fn workers(&self) -> usize {
        self.shared.mailboxes.len()
    }

    pub(crate) fn exhausted(&self, resource: Resource) {
        self.stats().exhausted[resource].add(1);
        if let Resource::Descriptors | Resource::Ports | Resource::Memory = resource {
            self.shared.report_exhausted(resource, self.now);
        }
    }

    /// Defers a read to the end of the turn. Restarting it at once would spin while no buffer is
    /// free.
    pub(crate) fn park(&mut self, token: Token) {
        if self.io.buffers().available() == 0 {
            self.exhausted(Resource::Buffers);
        }
        self.parked.push_back(token);
    }

    /// Counts a backend's failure in its metrics and its passive health. The client came in on
    /// `port`.
    pub(crate) fn record_failure(
        &self,
        pool: &Pool,
        permit: &BackendPermit,
        port: u16,
        step: Step,
        cause: BackendError,
    ) {
        let passive = pool.settings.passive_health;
        let backend = &permit.backend;
        backend.stats.errors[cause].add(1);
        if backend.record_failure(permit.protocol, port, step, passive, self.now)
            && let Some(passive) = passive
        {
            self.shared.observer.notice(WorkerEvent::Ejected {
                pool: permit.pool.clone(),
                backend: permit.backend.clone(),
                cause,
                duration: passive.duration,
            });
        }
    }

    /// Reports a TLS failure with a backend. Of consecutive failures only the first is reported, so
    /// that the log is not flooded.
    pub(crate) fn report_tls_failure(
        &self,
        permit: &BackendPermit,
        port: u16,
        reason: &dyn Display,
    ) {
        if !permit.backend.failed_lately(Protocol::Tcp, port) {
            self.shared.observer.notice(WorkerEvent::HandshakeFailed {
                pool: permit.pool.clone(),
                backend: permit.backend.clone(),
                reason: reason.to_string(),
            });
        }
    }

    /// Drops a permit, and wakes the first client that waits for one.
    pub(crate) fn release(&mut self, permit: BackendPermit) {
        let pool = permit.pool.clone();
        drop(permit);
        self.wake_waiter(&pool);
    }

    pub(crate) fn wake_waiter(&mut self, pool: &PoolState) {
        match pool.queue.first() {
            Some(first) if first.worker == self.worker => self.woken_waiters.push(first.slot),
            Some(first) => {
                self.shared.mailboxes[first.worker].post(Command::WakeWaiter(first.slot))
            }
            None => {}
        }
    }

    pub(crate) fn report(
        &mut self,
        reason: CloseReason,
        session: impl FnOnce(&mut Self) -> Session,
    ) {
        if !self.snapshot.report_sessions && self.meters.is_empty() {
            return;
        }
        let session = session(self);
        for meter in &mut self.meters {
            meter.count(&session, false, self.now);
        }
        if self.snapshot.report_sessions {
            self.shared.observer.session_ended(session, reason);
        }
    }
}
