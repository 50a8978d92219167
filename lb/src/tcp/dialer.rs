//! Getting a client a connected backend: choosing, queueing and retrying.

mod route;
mod secure;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use self::secure::Handshake;
use crate::balance::{BackendId, Hop, Lease, Refusal, Request, Step, Ticket, Waiter};
use crate::io::{Calls, Errno, Fd, Io, Op, Token};
use crate::stats::{BackendError, Resource, TcpError};
use crate::worker::{Context, DialError, Front, RETRY_DELAY};
use crate::{
    Backend, Key, ListenAddress, Networks, Pool, Port, Protocol, Side, Snapshot, Table, Time,
};

/// A queued client looks again this often, since an ejection ends without telling anyone.
const QUEUE_POLL: Duration = Duration::from_millis(250);

pub(super) struct Dialer {
    slot: u32,
    port: Key<Port>,
    /// What we dial is never captured, so it cannot lead back to such a port.
    is_captured: bool,
    pool_key: Key<Pool>,
    /// The newest version that goes with the connection's listener.
    pub(super) pool: Arc<Pool>,
    /// The pools as they were at accept, while a server name has yet to choose among them.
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
    /// To choose a backend at the next advance.
    Ready,
    Queued {
        ticket: Ticket,
        since: Time,
    },
    /// We had no descriptor, port or memory.
    Starved {
        since: Time,
    },
    Connecting {
        attempt: Attempt,
        given_up: Option<GivenUp>,
    },
    Securing(Box<Handshake>),
}

/// Why a connect in flight is being cancelled.
#[derive(Clone, Copy, Eq, PartialEq)]
enum GivenUp {
    TimedOut,
    /// Its backend has gone down or been removed, and may keep no connection.
    Disowned,
}

pub(super) struct Attempt {
    pub(super) fd: Fd,
    pub(super) lease: Lease,
    began: Time,
}

/// What the choice of a backend depends on.
pub(super) struct Caller<'a, F> {
    pub(super) client: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) posing_as: Option<IpAddr>,
    pub(super) masquerade_backends: &'a Networks,
    pub(super) destination_port: u16,
    /// Where the client reached us; its IP is unspecified on a wildcard port.
    pub(super) local: SocketAddr,
    /// The whole address, which may take a system call.
    pub(super) local_address: F,
}

impl Attempt {
    fn record_success(&self, port: u16, now: Time) {
        let backend = &self.lease.backend;
        backend.record_success(Protocol::Tcp, port, Step::Connect, now);
        backend.stats.connections.add(1);
        backend.stats.connect_time.record(now.since(self.began));
    }
}

impl Dialer {
    pub(super) fn new(slot: u32, front: &Front, pool_key: Key<Pool>, pool: Arc<Pool>) -> Self {
        Self {
            slot,
            port: front.key,
            is_captured: front.port.socket.is_capturing(),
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
        caller: &Caller<'_, impl Fn(&mut I) -> SocketAddr>,
    ) -> Result<(), TcpError> {
        if let State::Connecting { attempt, given_up } = &mut self.state {
            if cx.now >= attempt.began + self.pool.settings.connect_timeout {
                given_up.get_or_insert(GivenUp::TimedOut);
            }
            if given_up.is_some() {
                cx.io.cancel(connect_token(self.slot), attempt.fd);
            }
            return Ok(());
        }
        if self.is_securing() {
            return Ok(());
        }
        self.local_port = caller.local.port();
        let arrival = Hop {
            protocol: Protocol::Tcp,
            from: caller.peer,
            to_port: caller.local.port(),
        };
        let mut passed_over = self.tried.clone();
        while self.tried.len() <= self.pool.settings.retries as usize {
            let mut lease = match self.pick(cx, caller, &passed_over) {
                Ok(lease) => lease,
                Err(Refusal::Wait) => return self.queue(cx),
                Err(Refusal::NoBackend) if passed_over.len() > self.tried.len() => {
                    return self.starve(cx);
                }
                Err(Refusal::NoBackend) => break,
            };
            passed_over.push(lease.backend.id);
            self.last_tried = Some(lease.backend.clone());
            let target = lease.backend.target(caller.local.port());
            let is_loop = !self.is_captured
                && target.port() == caller.local.port()
                && target == (caller.local_address)(&mut cx.io);
            let posing_as =
                (caller.posing_as).filter(|_| !caller.masquerade_backends.contains(target.ip()));
            let result = match is_loop {
                true => Err(DialError::Backend(BackendError::Loop)),
                false => cx.dial(arrival, &self.pool, &mut lease, target, posing_as),
            };
            match result {
                Ok(fd) => {
                    cx.io.watch(connect_token(self.slot), fd);
                    let attempt = Attempt {
                        fd,
                        lease,
                        began: cx.now,
                    };
                    self.enter(
                        cx,
                        State::Connecting {
                            attempt,
                            given_up: None,
                        },
                    );
                    return Ok(());
                }
                Err(DialError::Backend(cause)) => self.pass_over(cx, lease, Some(cause)),
                // Ports run out for one backend at a time.
                Err(DialError::Exhausted(Resource::Ports)) => cx.release(lease),
                Err(DialError::Exhausted(_)) => {
                    cx.release(lease);
                    return self.starve(cx);
                }
            }
        }
        Err(self.last_fault)
    }

    /// Returns the attempt if it connected, with any error that has come on its heels.
    pub(super) fn handle_connect<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        trouble: bool,
    ) -> Option<(Attempt, Option<Errno>)> {
        let State::Connecting { attempt, given_up } =
            std::mem::replace(&mut self.state, State::Ready)
        else {
            unreachable!("no connect was in flight");
        };
        let fd = attempt.fd;
        let error = if trouble {
            cx.io.calls().take_error(fd).err()
        } else {
            None
        };
        let blame = match (error, given_up) {
            (_, Some(GivenUp::Disowned)) => None,
            (None, Some(GivenUp::TimedOut)) if trouble => Some(BackendError::Timeout),
            // The wait itself failed or was cancelled.
            (None, None) if trouble => None,
            // After a reset it did connect, and what it sent first can still be read.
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
        self.drop_attempt(cx, attempt, blame);
        None
    }

    pub(super) fn disown_attempt(&mut self) {
        match &mut self.state {
            State::Connecting { given_up, .. } => *given_up = Some(GivenUp::Disowned),
            State::Securing(handshake) => handshake.given_up = Some(None),
            _ => {}
        }
    }

    pub(super) fn lease(&self) -> Option<&Lease> {
        match &self.state {
            State::Connecting { attempt, .. } => Some(&attempt.lease),
            State::Securing(handshake) => Some(&handshake.attempt.lease),
            _ => None,
        }
    }

    /// Leaves the queue and cancels a connect. Returns true once none is in flight.
    pub(super) fn wind_down<I: Io>(&mut self, cx: &mut Context<I>) -> bool {
        if let State::Connecting { attempt, .. } = &self.state {
            cx.io.cancel(connect_token(self.slot), attempt.fd);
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
            State::Starved { .. }
            | State::Connecting {
                given_up: Some(_), ..
            } => now + RETRY_DELAY,
            State::Connecting { attempt, .. } => attempt.began + settings.connect_timeout,
            State::Securing(handshake) if handshake.given_up.is_some() => now + RETRY_DELAY,
            State::Securing(handshake) => handshake.attempt.began + settings.connect_timeout,
        }
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(self.state, State::Queued { .. })
    }

    /// The address of the port that the client came by, if that is still open.
    pub(super) fn front(&self, snapshot: &Snapshot) -> Option<ListenAddress> {
        Some(self.port(snapshot)?.socket.address())
    }

    fn pick<I: Io, F>(
        &self,
        cx: &Context<I>,
        caller: &Caller<'_, F>,
        tried: &[BackendId],
    ) -> Result<Lease, Refusal> {
        // A retry has had its turn already.
        let first = self.pool.state.queue.first().filter(|_| tried.is_empty());
        if first.is_some_and(|first| first != self.waiter(cx)) {
            return Err(Refusal::Wait);
        }
        self.pool.pick(&Request {
            protocol: Protocol::Tcp,
            client: caller.client,
            posing_as: caller.posing_as,
            destination_port: caller.destination_port,
            local_port: caller.local.port(),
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
                let ticket = Ticket::take(&self.pool.state, self.waiter(cx));
                self.enter(
                    cx,
                    State::Queued {
                        ticket,
                        since: cx.now,
                    },
                );
                // A place may have come free before anyone could see us waiting.
                cx.nudge(&self.pool.state);
            }
        }
        Ok(())
    }

    fn starve<I: Io>(&mut self, cx: &mut Context<I>) -> Result<(), TcpError> {
        match self.state {
            State::Starved { since } if cx.now >= since + self.pool.settings.connect_timeout => {
                return Err(TcpError::OutOfResources);
            }
            State::Starved { .. } => {}
            _ => self.enter(cx, State::Starved { since: cx.now }),
        }
        Ok(())
    }

    fn enter<I: Io>(&mut self, cx: &mut Context<I>, state: State) {
        if let State::Queued { ticket, .. } = std::mem::replace(&mut self.state, state) {
            let pool = ticket.pool.clone();
            drop(ticket);
            cx.nudge(&pool);
        }
    }

    /// Uses up an attempt on this backend.
    fn pass_over<I: Io>(&mut self, cx: &mut Context<I>, lease: Lease, blame: Option<BackendError>) {
        if let Some(cause) = blame {
            cx.blame(&self.pool, &lease, self.local_port, Step::Connect, cause);
        }
        if blame == Some(BackendError::Loop) {
            self.last_fault = TcpError::Loop;
        }
        self.tried.push(lease.backend.id);
        cx.release(lease);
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
