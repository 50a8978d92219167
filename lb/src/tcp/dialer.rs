//! Getting a client a connected backend: choosing, queueing and retrying.

mod route;
mod tls;

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use ringway_offload::Mirror;

use self::tls::Handshake;
use crate::addr::{ListenAddress, Protocol};
use crate::balance::{
    Backend, BackendId, BackendPermit, PickError, Pool, Request, Step, Ticket, Waiter,
};
use crate::context::{Context, DialError, PortShard, RETRY_DELAY};
use crate::cow_table::{Key, Table};
use crate::io::{Errno, Fd, Io, Op, Syscalls, Token};
use crate::loop_detect::LocalSocket;
use crate::proxy_header::Addresses;
use crate::side::Side;
use crate::snapshot::{Listener, Port, Snapshot};
use crate::stats::{BackendError, Resource, TcpError};
use crate::time::Time;

/// How often a queued client tries again, since no event marks the end of an ejection.
const QUEUE_POLL: Duration = Duration::from_millis(250);

pub(super) struct Dialer {
    slot: u32,
    port: Key<Port>,
    /// Whether the client came by TPROXY. Our own connects are not redirected, so they cannot loop
    /// back to such a port.
    is_tproxy: bool,
    pool_key: Key<Pool>,
    /// The newest version of the pool that matches the connection's listener.
    pub(super) pool: Arc<Pool>,
    /// The pools as they were at accept, kept until the server name has chosen one.
    pools: Option<Table<Pool>>,
    /// The version of the snapshot that `pool` was last compared with.
    checked_version: u64,
    /// The port that the client came in on.
    local_port: u16,
    /// Backends that have failed this client.
    tried: Vec<BackendId>,
    pub(super) last_tried: Option<Arc<Backend>>,
    last_fault: TcpError,
    state: State,
}

enum State {
    /// A backend is chosen at the next advance.
    Ready,
    Queued {
        ticket: Ticket,
        since: Time,
    },
    /// We had no descriptor, port or memory, and will try again shortly.
    Exhausted {
        since: Time,
    },
    Connecting {
        attempt: Attempt,
        abort: Option<Abort>,
    },
    BackendTls(Box<Handshake>),
}

/// Why a connect or handshake in flight is being cancelled.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Abort {
    /// The failure counts against the backend.
    Failed(BackendError),
    /// The backend is not at fault: it was removed or marked down, or we were too busy to answer
    /// it.
    NoFault,
}

pub(super) struct Attempt {
    pub(super) socket: OwnedFd,
    pub(super) permit: BackendPermit,
    began: Time,
}

/// What the choice of a backend depends on.
pub(super) struct DialRequest<'a> {
    pub(super) listener: &'a Listener,
    /// The client's addresses, from its PROXY header if there was one.
    pub(super) addresses: Addresses,
    pub(super) peer: SocketAddr,
    /// Where the client reached us; its IP is unspecified on a wildcard port.
    pub(super) local: SocketAddr,
    /// The client's socket.
    pub(super) fd: Option<Fd>,
}

impl Attempt {
    fn record_success(&self, port: u16, now: Time) {
        let backend = &self.permit.backend;
        backend.record_success(Protocol::Tcp, port, Step::Connect, now);
        backend.stats.connections.add(1);
        backend.stats.connect_time.record(now.since(self.began));
    }
}

impl Dialer {
    pub(super) fn new(slot: u32, shard: &PortShard, pool_key: Key<Pool>, pool: Arc<Pool>) -> Self {
        Self {
            slot,
            port: shard.key,
            is_tproxy: shard.port.socket.is_tproxy(),
            pool_key,
            pool,
            pools: None,
            checked_version: 0,
            local_port: 0,
            tried: Vec::new(),
            last_tried: None,
            last_fault: TcpError::NoBackend,
            state: State::Ready,
        }
    }

    /// Starts a connect unless one is under way. An error is final.
    pub(super) fn advance<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        request: &DialRequest<'_>,
    ) -> Result<(), TcpError> {
        if let State::Connecting { attempt, abort } = &mut self.state {
            if cx.now >= attempt.began + self.pool.settings.connect_timeout {
                abort.get_or_insert(Abort::Failed(BackendError::Timeout));
            }
            if abort.is_some() {
                cx.io
                    .cancel(connect_token(self.slot), Fd::of(&attempt.socket));
            }
            return Ok(());
        }
        if self.is_handshaking() {
            return Ok(());
        }
        self.local_port = request.local.port();
        let arrival = LocalSocket::new(Protocol::Tcp, request.peer, request.local.port());
        let mut passed_over = self.tried.clone();
        while self.tried.len() <= self.pool.settings.retries as usize {
            let mut permit = match self.pick(cx, request, &passed_over) {
                Ok(permit) => permit,
                Err(PickError::Wait) => return self.queue(cx),
                Err(PickError::NoBackend) if passed_over.len() > self.tried.len() => {
                    return self.await_resources(cx);
                }
                Err(PickError::NoBackend) => break,
            };
            passed_over.push(permit.backend.id);
            self.last_tried = Some(permit.backend.clone());
            let target = permit.backend.target(request.local.port());
            let is_loop = !self.is_tproxy
                && target.port() == request.local.port()
                && target == resolve_local(&mut cx.io, request.local, request.fd);
            let client = request.addresses.source;
            let result = if is_loop {
                Err(DialError::Backend(BackendError::Loop))
            } else {
                let mirror = self.mirror(cx, request);
                cx.dial(
                    arrival,
                    client,
                    request.listener,
                    &self.pool,
                    &mut permit,
                    mirror.as_ref(),
                )
            };
            match result {
                Ok(socket) => {
                    cx.io.watch(connect_token(self.slot), Fd::of(&socket));
                    let attempt = Attempt {
                        socket,
                        permit,
                        began: cx.now,
                    };
                    let abort = None;
                    self.enter(cx, State::Connecting { attempt, abort });
                    return Ok(());
                }
                Err(DialError::Backend(cause)) => self.fail_attempt(cx, permit, Some(cause)),
                // Source ports run out for each backend separately, so another backend may still
                // work.
                Err(DialError::Exhausted(Resource::Ports)) => cx.release(permit),
                Err(DialError::Exhausted(_)) => {
                    cx.release(permit);
                    return self.await_resources(cx);
                }
            }
        }
        Err(self.last_fault)
    }

    /// Handles the end of a connect. Returns the attempt if it connected, with any error that
    /// directly followed.
    pub(super) fn handle_connect<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        failed: bool,
    ) -> Option<(Attempt, Option<Errno>)> {
        let State::Connecting { attempt, abort } = std::mem::replace(&mut self.state, State::Ready)
        else {
            unreachable!("no connect was in flight");
        };
        // A Unix socket was connected from the start, so a hang-up is left for the relay to read.
        let failed = failed && attempt.permit.backend.socket_path().is_none();
        let take_error = || cx.io.syscalls().take_error(Fd::of(&attempt.socket));
        let error = failed.then(take_error).and_then(Result::err);
        let cause = match (error, abort) {
            (_, Some(Abort::NoFault)) => None,
            (None, Some(Abort::Failed(cause))) if failed => Some(cause),
            // The wait itself failed or was cancelled.
            (None, None) if failed => None,
            // A reset means that the connect succeeded, and what the backend sent first can still
            // be read.
            (None | Some(Errno::CONNRESET | Errno::PIPE), _) => {
                if self.pool.settings.tls.is_none() {
                    attempt.record_success(self.local_port, cx.now);
                }
                return Some((attempt, error));
            }
            (Some(error), _) => match error.into() {
                DialError::Backend(cause) => Some(cause),
                DialError::Exhausted(_) => None,
            },
        };
        self.close_attempt(cx, attempt, cause);
        None
    }

    pub(super) fn abandon_attempt(&mut self) {
        match &mut self.state {
            State::Connecting { abort, .. } => *abort = Some(Abort::NoFault),
            State::BackendTls(handshake) => handshake.abort = Some(Abort::NoFault),
            _ => {}
        }
    }

    pub(super) fn permit(&self) -> Option<&BackendPermit> {
        match &self.state {
            State::Connecting { attempt, .. } => Some(&attempt.permit),
            State::BackendTls(handshake) => Some(&handshake.attempt.permit),
            _ => None,
        }
    }

    /// Leaves the queue and cancels a connect. Returns true once none is in flight.
    pub(super) fn cancel_io<I: Io>(&mut self, cx: &mut Context<I>) -> bool {
        if let State::Connecting { attempt, .. } = &self.state {
            cx.io
                .cancel(connect_token(self.slot), Fd::of(&attempt.socket));
            return false;
        }
        if !self.end_handshake(cx) {
            return false;
        }
        self.enter(cx, State::Ready);
        true
    }

    pub(super) fn deadline(&self, now: Time) -> Time {
        let settings = &self.pool.settings;
        match &self.state {
            State::Ready => Time::NEVER,
            State::Queued { .. } if self.pool.is_starting() => now + QUEUE_POLL,
            State::Queued { since, .. } => (*since + settings.queue_timeout).min(now + QUEUE_POLL),
            State::Exhausted { .. } | State::Connecting { abort: Some(_), .. } => now + RETRY_DELAY,
            State::Connecting { attempt, .. } => attempt.began + settings.connect_timeout,
            State::BackendTls(handshake) if handshake.abort.is_some() => now + RETRY_DELAY,
            State::BackendTls(handshake) => handshake.attempt.began + settings.connect_timeout,
        }
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(self.state, State::Queued { .. })
    }

    /// The address of the port that the client came by, if that is still open.
    pub(super) fn port_address(&self, snapshot: &Snapshot) -> Option<ListenAddress> {
        Some(self.port(snapshot)?.socket.address())
    }

    /// Returns the client's TCP options, if its connection may be offloaded later.
    fn mirror<I>(&self, cx: &Context<I>, request: &DialRequest<'_>) -> Option<Mirror> {
        let listener = request.listener;
        let max_rtt = listener.offload_max_rtt?;
        if listener.transparent || listener.tls.is_some() || self.pool.settings.tls.is_some() {
            return None;
        }
        Mirror::of(cx.shared.offload.get()?, request.fd?.as_fd(), max_rtt)
    }

    fn pick<I: Io>(
        &self,
        cx: &Context<I>,
        request: &DialRequest<'_>,
        tried: &[BackendId],
    ) -> Result<BackendPermit, PickError> {
        // A first attempt must not overtake queued clients. A retry may, since it has already been
        // through the queue.
        let first = self.pool.state.queue.first().filter(|_| tried.is_empty());
        if first.is_some_and(|first| first != self.waiter(cx)) {
            return Err(PickError::Wait);
        }
        let client = request.addresses.source;
        self.pool.pick(&Request {
            protocol: Protocol::Tcp,
            client,
            transparent_source: request.listener.transparent_source(client.ip()),
            destination_port: request.addresses.destination.port(),
            local_port: request.local.port(),
            tried,
            now: cx.now,
        })
    }

    fn queue<I: Io>(&mut self, cx: &mut Context<I>) -> Result<(), TcpError> {
        match &mut self.state {
            State::Queued { ticket, since } if Arc::ptr_eq(&ticket.pool, &self.pool.state) => {
                if self.pool.is_starting() {
                    *since = cx.now;
                } else if cx.now >= *since + self.pool.settings.queue_timeout {
                    return Err(TcpError::QueueTimeout);
                }
            }
            _ => {
                // A pool that is starting is not overloaded.
                let limit = self.pool.settings.max_queue;
                let limit = limit.filter(|_| !self.pool.is_starting());
                let ticket = Ticket::take(self.pool.state.clone(), self.waiter(cx), limit);
                let ticket = ticket.ok_or(TcpError::QueueFull)?;
                let since = cx.now;
                self.enter(cx, State::Queued { ticket, since });
                // Wake the first waiter, in case a backend fell below its limit just before we
                // joined the queue.
                cx.wake_waiter(&self.pool.state);
            }
        }
        Ok(())
    }

    fn await_resources<I: Io>(&mut self, cx: &mut Context<I>) -> Result<(), TcpError> {
        match self.state {
            State::Exhausted { since } if cx.now >= since + self.pool.settings.connect_timeout => {
                return Err(TcpError::OutOfResources);
            }
            State::Exhausted { .. } => {}
            _ => self.enter(cx, State::Exhausted { since: cx.now }),
        }
        Ok(())
    }

    fn enter<I: Io>(&mut self, cx: &mut Context<I>, state: State) {
        if let State::Queued { ticket, .. } = std::mem::replace(&mut self.state, state) {
            let pool = ticket.pool.clone();
            drop(ticket);
            cx.wake_waiter(&pool);
        }
    }

    /// Counts a failed attempt, and rules its backend out for this client.
    fn fail_attempt<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        permit: BackendPermit,
        cause: Option<BackendError>,
    ) {
        if let Some(cause) = cause {
            cx.record_failure(&self.pool, &permit, self.local_port, Step::Connect, cause);
        }
        if cause == Some(BackendError::Loop) {
            self.last_fault = TcpError::Loop;
        }
        self.tried.push(permit.backend.id);
        cx.release(permit);
    }

    fn waiter<I>(&self, cx: &Context<I>) -> Waiter {
        Waiter {
            worker: cx.worker,
            slot: self.slot,
        }
    }
}

fn connect_token(slot: u32) -> Token {
    Token::on(Op::Connect, slot, Side::Backend)
}

/// Fills in the IP of a wildcard port's `local` address, which takes a system call.
pub(super) fn resolve_local(io: &mut impl Io, local: SocketAddr, fd: Option<Fd>) -> SocketAddr {
    let asked = fd.filter(|_| local.ip().is_unspecified());
    asked.map_or(local, |fd| io.syscalls().local_address(fd).unwrap_or(local))
}
