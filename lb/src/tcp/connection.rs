//! The life of one TCP connection, from accept to close.

mod handover;
mod passive;
mod reload;

use std::net::SocketAddr;
use std::sync::Arc;

pub(super) use self::handover::Readiness;
use super::dialer::{Attempt, Caller, Dialer};
use super::greeting::Greeting;
use super::keepalive::Keepalive;
use super::relay::Relay;
use super::watchdog;
use crate::balance::{BackendId, Lease};
use crate::io::{Calls, Event, Fd, Io, Op, Token};
use crate::proxy_header::{self, Addresses, Invalid, Tlvs};
use crate::snapshot::Admission;
use crate::stats::{Direction, TcpError};
use crate::tls::TlsInfo;
use crate::worker::{Alarm, Context, Front, Owner, RETRY_DELAY};
use crate::{CloseReason, Listener, Phase, Protocol, Session, Side, Time};

pub(super) struct Connection {
    relay: Relay,
    stage: Stage,
    pub(super) touched: bool,
    /// It is being frozen for a hand-over.
    pub(super) is_leaving: bool,
    alarm: Alarm,
    keepalive: Keepalive,
    opened: Time,
    listener: Arc<Listener>,
    admission: Option<Admission>,
    /// Until a backend is connected.
    dialer: Option<Box<Dialer>>,
    lease: Option<Lease>,
    peer: SocketAddr,
    /// With an unspecified IP on a wildcard port.
    local: SocketAddr,
    claim: Option<Box<Claim>>,
    /// On a listener that reads TLS hellos.
    greeting: Option<Box<Greeting>>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Stage {
    /// Waiting for a PROXY header.
    Handshake,
    /// Waiting for a TLS hello, or for the rest of the handshake.
    Greeting,
    Dialing,
    Relaying,
    /// Waiting for operations to finish, so that the sockets can be closed.
    Closing(CloseReason),
}

/// What a PROXY header said.
struct Claim {
    addresses: Option<Addresses>,
    tlvs: Tlvs,
}

impl Connection {
    pub(super) fn new<I: Io>(
        cx: &mut Context<I>,
        slot: u32,
        front: &Front,
        fd: Fd,
        peer: SocketAddr,
    ) -> Self {
        let bound = front.port.socket.address().local();
        let local = match front.port.socket.is_capturing() {
            true => cx.io.calls().local_address(fd).unwrap_or(bound),
            false => bound,
        };
        let listener = front.port.listener_for(peer.ip(), local).clone();
        listener.state.stats.connections.add(1);
        let dialer = front.pool(&cx.snapshot, listener.pool).map(|pool| {
            let mut dialer = Box::new(Dialer::new(slot, front, listener.pool, pool.clone()));
            if listener.sni.is_some() {
                dialer.await_server_name(&cx.snapshot);
            }
            dialer
        });
        let mut connection = Self {
            relay: Relay::new(slot, fd, listener.traffic(cx.worker).clone(), cx.now),
            stage: Stage::Handshake,
            touched: false,
            is_leaving: false,
            alarm: Alarm::default(),
            keepalive: Keepalive::new(cx.now),
            opened: cx.now,
            admission: None,
            dialer,
            lease: None,
            peer,
            local,
            claim: None,
            greeting: None,
            listener,
        };
        if let Err(fault) = connection.admit() {
            connection.abort(fault);
        }
        connection
    }

    pub(super) fn handle<I: Io>(&mut self, cx: &mut Context<I>, token: Token, event: Event) {
        let side = token.side();
        if let Some(dialer) = self.dialer.as_mut().filter(|dialer| dialer.is_securing())
            && side == Side::Backend
        {
            return dialer.handle_handshake(cx, event);
        }
        match (event, token.op) {
            (Event::Received { result, more }, _) => {
                self.relay.handle_received(cx, side, result, more)
            }
            (Event::Sent { buffer, result }, _) => self.relay.handle_sent(cx, side, buffer, result),
            (Event::Ready { trouble }, Op::Connect) => self.handle_connect(cx, trouble),
            (Event::Ready { .. }, Op::Readable) => {
                let splice = self.stage == Stage::Relaying && !self.is_leaving;
                self.relay.handle_readable(cx, side, splice);
            }
            (Event::Ready { .. }, _) => self.relay.handle_writable(side, cx.now),
            (Event::Accepted(_) | Event::Datagrams { .. }, _) => unreachable!("not a connection's"),
        }
    }

    pub(super) fn handle_alarm<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        cx.timers.clear(Owner::Connection(slot), &mut self.alarm);
        if let Some(quiet) = self.listener.keepalive
            && let Some(fault) = self.keepalive.handle_alarm(cx, &self.relay, quiet)
        {
            self.abort(fault);
        }
        if self.stage == Stage::Relaying
            && let Some(fault) = watchdog::timeout(cx, &mut self.relay, &self.listener)
        {
            self.abort(fault);
        }
    }

    pub(super) fn unpark(&mut self, side: Side) {
        self.relay.unpark(side);
    }

    /// Resets both sides, unless the connection is ending already.
    pub(super) fn abort(&mut self, fault: TcpError) {
        if !matches!(self.stage, Stage::Closing(_)) {
            self.stage = Stage::Closing(CloseReason::Failed(fault));
        }
    }

    /// Acts on what has happened. Returns how it ended, once it is ready to be [closed](Self::close).
    pub(super) fn advance<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> Option<CloseReason> {
        if let Err(ending) = self.step(cx) {
            self.stage = Stage::Closing(ending);
            let dialer_is_quiet = self
                .dialer
                .as_mut()
                .is_none_or(|dialer| dialer.wind_down(cx));
            if self.relay.wind_down(cx) && dialer_is_quiet {
                cx.timers.clear(Owner::Connection(slot), &mut self.alarm);
                return Some(ending);
            }
        }
        let deadline = self.deadline(cx.now);
        cx.timers
            .call_by(Owner::Connection(slot), &mut self.alarm, deadline);
        None
    }

    pub(super) fn close<I: Io>(mut self, cx: &mut Context<I>, ending: CloseReason) {
        if let CloseReason::Failed(fault) = ending {
            self.listener.state.stats.errors[fault].add(1);
        }
        self.judge_backend(cx, ending);
        cx.report(ending, |cx| self.session(cx));
        // Before the peers can tell, so that one who reconnects at once finds its place free.
        self.admission = None;
        if let Some(lease) = self.lease.take() {
            cx.release(lease);
        }
        for fd in Side::BOTH
            .into_iter()
            .filter_map(|side| self.relay.fd(side))
        {
            // The kernel can still deliver a complete stream that we have stopped waiting for.
            let has_failed = matches!(ending, CloseReason::Failed(_)) && !self.relay.is_lingering();
            if has_failed {
                cx.io.calls().reset_on_close(fd);
            }
            if cx.shared.are_fds_shared() {
                cx.io.forget(fd);
                cx.io.calls().hang_up(fd, has_failed);
            }
            cx.io.close(fd);
        }
    }

    /// Lets go of a backend that is lost: an established connection is reset, while a client that
    /// has yet to get through is given another.
    pub(super) fn lose_backend(&mut self, fault: TcpError) {
        match &mut self.dialer {
            Some(dialer) => dialer.disown_attempt(),
            None => self.abort(fault),
        }
    }

    pub(super) fn backend(&self) -> Option<BackendId> {
        let dialled = || self.dialer.as_ref()?.lease();
        self.lease
            .as_ref()
            .or_else(dialled)
            .map(|lease| lease.backend.id)
    }

    pub(super) fn session<I: Io>(&self, cx: &mut Context<I>) -> Session {
        let addresses = self.addresses(&mut cx.io);
        let backend = match (&self.lease, &self.dialer) {
            (Some(lease), _) => Some((&lease.pool, &lease.backend)),
            (None, Some(dialer)) => dialer
                .last_tried
                .as_ref()
                .map(|backend| (&dialer.pool.state, backend)),
            (None, None) => None,
        };
        Session {
            protocol: Protocol::Tcp,
            listener: self.listener.state.clone(),
            client: addresses.source,
            destination: addresses.destination,
            peer: self.peer,
            tlvs: self
                .claim
                .as_ref()
                .map(|claim| claim.tlvs.clone())
                .unwrap_or_default(),
            tls: self.tls_facts(),
            backend: backend.map(|(pool, backend)| {
                (
                    pool.clone(),
                    backend.clone(),
                    backend.target(self.local.port()),
                )
            }),
            phase: match self.stage {
                Stage::Handshake | Stage::Greeting => Phase::Handshake,
                Stage::Dialing if self.dialer.as_ref().is_some_and(|d| d.is_queued()) => {
                    Phase::Queued
                }
                Stage::Dialing => Phase::Connecting,
                Stage::Relaying if self.relay.fault.is_some() => Phase::Closing,
                Stage::Relaying if self.relay.first_fin.is_some() => Phase::HalfClosed,
                Stage::Relaying => Phase::Open,
                Stage::Closing(_) => Phase::Closing,
            },
            age: cx.now.since(self.opened),
            idle: cx.now.since(self.relay.last_active),
            bytes: if self.lease.is_some() {
                self.relay.bytes
            } else {
                [0; Direction::COUNT]
            },
        }
    }

    fn admit(&mut self) -> Result<(), TcpError> {
        let owes_header = self.listener.accept_proxy_from.contains(self.peer.ip());
        // A denied client must not take a place, even for a moment.
        if !owes_header && !self.listener.permits(self.peer.ip()) {
            return Err(TcpError::Denied);
        }
        self.admission = Some(self.listener.admit()?);
        if owes_header {
            Ok(())
        } else {
            self.admit_client()
        }
    }

    fn admit_client(&mut self) -> Result<(), TcpError> {
        let client = self.claimed().map_or(self.peer, |claimed| claimed.source);
        let admission = self.admission.as_mut().expect("admitted on accept");
        self.listener.admit_client(admission, client.ip())?;
        self.stage = Stage::Dialing;
        if self.listener.reads_hello() {
            (self.stage, self.greeting) = (Stage::Greeting, Some(Box::default()));
        }
        Ok(())
    }

    fn step<I: Io>(&mut self, cx: &mut Context<I>) -> Result<(), CloseReason> {
        if self.stage == Stage::Handshake {
            self.read_header(cx)?;
        }
        let reads_ahead = match self.stage {
            Stage::Greeting => self.greet(cx)?,
            stage => stage == Stage::Handshake,
        };
        match self.stage {
            Stage::Closing(ending) => return Err(ending),
            Stage::Dialing => self.dial(cx).map_err(CloseReason::Failed)?,
            Stage::Handshake | Stage::Greeting | Stage::Relaying => {}
        }
        self.relay.advance(cx, reads_ahead);
        if self.stage != Stage::Relaying {
            return Ok(());
        }
        self.note_answer(cx.now);
        if let Some(ending) = watchdog::verdict(cx, &mut self.relay) {
            return Err(ending);
        }
        // A client that is slow to read its last bytes keeps no place at a backend that is done.
        if self.relay.is_lingering()
            && !self.relay.awaits_acknowledgement(cx, Side::Backend)
            && let Some(lease) = &mut self.lease
        {
            lease.vacate();
            cx.nudge(&lease.pool);
        }
        Ok(())
    }

    fn read_header<I: Io>(&mut self, cx: &mut Context<I>) -> Result<(), CloseReason> {
        let mut outcome = Ok(None);
        self.relay.consume_early_bytes(cx, |bytes| {
            let decoded = proxy_header::decode(bytes);
            let len = decoded
                .as_ref()
                .map_or(0, |header| header.as_ref().map_or(0, |header| header.len));
            outcome = decoded.map(|header| {
                header.map(|header| Claim {
                    addresses: header.addresses,
                    tlvs: Tlvs::copy_of(header.tlvs),
                })
            });
            len
        });
        let has_ended = self.relay.has_ended(Side::Client);
        let fault = match outcome {
            Ok(Some(claim)) => {
                self.claim = Some(Box::new(claim));
                return self.admit_client().map_err(CloseReason::Failed);
            }
            // A port scan, or someone's health check.
            Ok(None) if has_ended && !self.relay.has_unsent(Side::Backend) => {
                return Err(CloseReason::Closed(Side::Client));
            }
            Ok(None) if has_ended => TcpError::ProxyMalformed,
            Ok(None) if cx.now >= self.opened + self.listener.handshake_timeout => {
                TcpError::ProxyTimeout
            }
            Ok(None) => return Ok(()),
            Err(Invalid::Missing) => TcpError::ProxyMissing,
            Err(Invalid::Malformed) => TcpError::ProxyMalformed,
            Err(Invalid::TooLong) => TcpError::ProxyTooLong,
            Err(Invalid::Checksum) => TcpError::ProxyChecksum,
        };
        Err(CloseReason::Failed(fault))
    }

    /// Returns whether more is needed from the client.
    fn greet<I: Io>(&mut self, cx: &mut Context<I>) -> Result<bool, CloseReason> {
        let greeting = self.greeting.as_mut().expect("made on admission");
        if !greeting.advance(cx, &mut self.relay, &self.listener)? {
            return match cx.now < self.opened + self.listener.handshake_timeout {
                true => Ok(!greeting.place.is_waiting),
                false => Err(CloseReason::Failed(TcpError::TlsTimeout)),
            };
        }
        let pool = self.listener.pool_for(Some(&greeting.facts));
        let (dialer, pool) =
            (self.dialer.as_mut().zip(pool)).ok_or(CloseReason::Failed(TcpError::NoBackend))?;
        dialer.route_to(pool).map_err(CloseReason::Failed)?;
        self.stage = Stage::Dialing;
        Ok(false)
    }

    fn dial<I: Io>(&mut self, cx: &mut Context<I>) -> Result<(), TcpError> {
        // What a client sent before its reset is still delivered.
        if let Some(fault) = self
            .relay
            .fault
            .filter(|_| self.relay.is_drained(Side::Client))
        {
            return Err(fault);
        }
        if let Some((attempt, done)) = self.dialer.as_mut().and_then(|d| d.advance_handshake(cx)) {
            self.attach(cx, attempt, None);
            self.relay.secure_backend(cx, done);
            return Ok(());
        }
        self.follow_reload(cx)?;
        let (local, fd) = (self.local, self.relay.fd(Side::Client));
        let client = self.claimed().map_or(self.peer, |claimed| claimed.source);
        let caller = Caller {
            client,
            peer: self.peer,
            posing_as: self.listener.poses_as(client.ip()),
            masquerade_backends: &self.listener.masquerade_backends,
            destination_port: self
                .claimed()
                .map_or(local, |claimed| claimed.destination)
                .port(),
            local,
            local_address: |io: &mut I| resolve_local(io, local, fd),
        };
        self.dialer
            .as_mut()
            .ok_or(TcpError::NoBackend)?
            .advance(cx, &caller)
    }

    fn handle_connect<I: Io>(&mut self, cx: &mut Context<I>, trouble: bool) {
        let dialer = self.dialer.as_mut().expect("only a dialer connects");
        let Some((attempt, error)) = dialer.handle_connect(cx, trouble) else {
            return;
        };
        let version = dialer
            .pool
            .settings
            .send_proxy
            .unwrap_or(self.listener.send_proxy);
        let greeted = self.greeting.as_ref().map(|greeting| &greeting.facts);
        let mut header = version.map(|version| {
            let none = Tlvs::default();
            let tlvs = self.claim.as_ref().map_or(&none, |claim| &claim.tlvs);
            let own = greeted.and_then(|facts| facts.tlvs(tlvs));
            let tlvs = own.as_ref().unwrap_or(tlvs);
            proxy_header::encode(version, Protocol::Tcp, self.addresses(&mut cx.io), tlvs)
        });
        let dialer = self.dialer.as_mut().expect("only a dialer connects");
        if let Some(attempt) =
            dialer.secure(cx, attempt, &mut header, greeted.and_then(TlsInfo::alpn))
        {
            self.attach(cx, attempt, header);
            if let Some(error) = error {
                self.relay.handle_error(Side::Backend, error);
            }
        }
    }

    fn attach<I: Io>(&mut self, cx: &mut Context<I>, attempt: Attempt, header: Option<Vec<u8>>) {
        let traffic = attempt.lease.backend.stats.traffic.of(cx.worker).clone();
        self.relay.attach_backend(cx, attempt.fd, traffic, header);
        self.lease = Some(attempt.lease);
        if let Some(dialer) = self.dialer.take() {
            self.await_answer(dialer.pool, cx.now);
        }
        if self.stage == Stage::Dialing {
            self.stage = Stage::Relaying;
        }
    }

    fn deadline(&self, now: Time) -> Time {
        let of_stage = match self.stage {
            Stage::Handshake | Stage::Greeting => self.opened + self.listener.handshake_timeout,
            Stage::Dialing => self
                .dialer
                .as_ref()
                .map_or(Time::NEVER, |dialer| dialer.deadline(now)),
            Stage::Relaying => {
                watchdog::deadline(now, &self.relay, &self.listener).min(self.answer_deadline())
            }
            Stage::Closing(_) => return now + RETRY_DELAY,
        };
        let of_keepalive = |quiet| self.keepalive.deadline(&self.relay, quiet);
        of_stage.min(self.listener.keepalive.map_or(Time::NEVER, of_keepalive))
    }

    fn tls_facts(&self) -> Option<Box<TlsInfo>> {
        let mut facts = self
            .greeting
            .as_ref()
            .map(|greeting| Box::new(greeting.facts.clone()));
        if let Some(error) = self.relay.tls_error() {
            facts.get_or_insert_default().error = Some(error.to_string().into());
        }
        facts
    }

    fn claimed(&self) -> Option<Addresses> {
        self.claim.as_ref()?.addresses
    }

    fn addresses(&self, io: &mut impl Io) -> Addresses {
        self.claimed().unwrap_or_else(|| Addresses {
            source: self.peer,
            destination: resolve_local(io, self.local, self.relay.fd(Side::Client)),
        })
    }
}

fn resolve_local(io: &mut impl Io, local: SocketAddr, fd: Option<Fd>) -> SocketAddr {
    let asked = fd.filter(|_| local.ip().is_unspecified());
    asked
        .and_then(|fd| io.calls().local_address(fd).ok())
        .unwrap_or(local)
}
