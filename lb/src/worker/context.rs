//! What every port, connection and flow of a worker is handed with each event.

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::{Command, Shared, Timers};
use crate::balance::{BackendPermit, LocalSocket, MAX_HOPS, PortShortages, Step};
use crate::io::{Errno, Fd, Io, Source, Syscalls, Token};
use crate::stats::{BackendError, Resource, WorkerStats};
use crate::tcp::{HandshakeQueue, Pipes};
use crate::tls::Scratch;
use crate::{CloseReason, Pool, PoolState, Protocol, Session, Snapshot, Time, WorkerEvent};

/// How long to wait before asking again for a resource that ran out, or for a cancel.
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
    /// Whether this turn has enough to send for one submission to beat a call for each.
    pub(crate) batches_sends: bool,
    /// Reads to start at the end of the turn, in order, as far as there are buffers for them.
    pub(crate) parked: VecDeque<Token>,
    /// Queued connections of this worker whose turn may have come.
    pub(crate) woken_waiters: Vec<u32>,
    port_shortages: PortShortages,
}

/// Why a backend could not be reached.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum DialError {
    /// Our own shortage, for which no backend is blamed.
    Exhausted(Resource),
    Backend(BackendError),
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
            parked: VecDeque::new(),
            woken_waiters: Vec::new(),
            port_shortages: PortShortages::default(),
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
        if matches!(
            resource,
            Resource::Descriptors | Resource::Ports | Resource::Memory
        ) {
            self.shared.report_exhausted(resource, self.now);
        }
    }

    /// Puts off a read that found no buffer. Asking again at once would spin.
    pub(crate) fn park(&mut self, token: Token) {
        if self.io.buffers().available() == 0 {
            self.exhausted(Resource::Buffers);
        }
        self.parked.push_back(token);
    }

    /// Begins to connect to `target` for a client that came by `arrival`: as that client, or from
    /// any of the pool's source addresses that will do.
    pub(crate) fn dial(
        &mut self,
        arrival: LocalSocket,
        pool: &Pool,
        permit: &mut BackendPermit,
        target: SocketAddr,
        transparent_source: Option<IpAddr>,
    ) -> Result<Fd, DialError> {
        let protocol = arrival.protocol;
        // A backend would keep for itself a reply to its own address.
        let transparent_source = transparent_source.filter(|&client| client != target.ip());
        let mut attempt = |address| {
            let from = Source {
                address,
                transparent: transparent_source.is_some(),
                mark: permit.mark,
            };
            self.dial_from(protocol, from, target)
        };
        let as_client = transparent_source.map(|client| SocketAddr::new(client, 0));
        let mut sources = pool
            .sources_for(target)
            .filter(|_| transparent_source.is_none());
        let mut result = attempt(sources.next().unwrap_or(as_client));
        while let (Err(_), Some(source)) = (result, sources.next()) {
            result = attempt(source);
        }
        let fd = result?;
        self.refuse_loops(arrival, permit, fd, target)
            .map_err(|cause| {
                if protocol == Protocol::Tcp {
                    self.io.syscalls().reset_on_close(fd);
                }
                self.io.close(fd);
                DialError::Backend(cause)
            })?;
        Ok(fd)
    }

    /// Counts a backend's failure, towards its passive health too. The client came in on `port`.
    pub(crate) fn record_failure(
        &self,
        pool: &Pool,
        permit: &BackendPermit,
        port: u16,
        step: Step,
        cause: BackendError,
    ) {
        let passive = pool.settings.passive_health;
        permit.backend.stats.errors[cause].add(1);
        if permit
            .backend
            .record_failure(permit.protocol, port, step, passive, self.now)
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

    /// Reports a failure of TLS with a backend. Only the first of a run is reported, so that the log
    /// is not flooded.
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

    /// Gives a backend's place to whoever waits for one.
    pub(crate) fn release(&mut self, permit: BackendPermit) {
        let pool = permit.give_back();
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
        if self.snapshot.report_sessions {
            let session = session(self);
            self.shared.observer.session_ended(session, reason);
        }
    }

    fn dial_from(
        &mut self,
        protocol: Protocol,
        from: Source,
        target: SocketAddr,
    ) -> Result<Fd, DialError> {
        const NO_PORTS: DialError = DialError::Exhausted(Resource::Ports);
        // UDP frees a port by evicting a flow, so it may try again at once.
        let is_tcp = protocol == Protocol::Tcp;
        let path = (from.address, target);
        if is_tcp && !self.port_shortages.may_try(path, self.now) {
            return Err(NO_PORTS);
        }
        let result = self.io.syscalls().dial(protocol, from, target);
        let result = result.map_err(DialError::from);
        if let Err(DialError::Exhausted(resource)) = result {
            self.exhausted(resource);
        }
        if is_tcp && result == Err(NO_PORTS) {
            self.port_shortages.note(path, self.now);
        }
        result
    }

    fn refuse_loops(
        &mut self,
        arrival: LocalSocket,
        permit: &mut BackendPermit,
        fd: Fd,
        target: SocketAddr,
    ) -> Result<(), BackendError> {
        let is_local = |from: &SocketAddr| from.ip() == target.ip() || target.ip().is_loopback();
        let Some(from) = self.io.syscalls().local_address(fd).ok().filter(is_local) else {
            return Ok(());
        };
        // A port that nobody holds can be given to this very socket, which then hears itself.
        if from == target {
            return Err(BackendError::Refused);
        }
        let hops = self.shared.loop_table.hops_before(arrival) + 1;
        if hops > MAX_HOPS {
            return Err(BackendError::Loop);
        }
        let departure = LocalSocket {
            from,
            to_port: target.port(),
            ..arrival
        };
        permit.loop_guard = Some(self.shared.loop_table.register(departure, hops));
        Ok(())
    }
}

impl From<Errno> for DialError {
    fn from(error: Errno) -> Self {
        match error {
            Errno::MFILE | Errno::NFILE => Self::Exhausted(Resource::Descriptors),
            Errno::NOMEM | Errno::NOBUFS => Self::Exhausted(Resource::Memory),
            Errno::ADDRNOTAVAIL | Errno::ADDRINUSE | Errno::AGAIN => {
                Self::Exhausted(Resource::Ports)
            }
            Errno::CONNREFUSED => Self::Backend(BackendError::Refused),
            Errno::TIMEDOUT => Self::Backend(BackendError::Timeout),
            _ => Self::Backend(BackendError::Unreachable),
        }
    }
}
