//! The life of one TCP connection, from accept to close.

mod admission;
mod handover;
mod offload;
mod passive;
mod reload;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(super) use self::handover::Readiness;
use self::offload::Offload;
use self::passive::Unanswered;
use super::client_tls::ClientTls;
use super::close;
use super::dialer::{Attempt, DialRequest, Dialer, resolve_local};
use super::keepalive::Keepalive;
use super::relay::Relay;
use super::removed_backend::RemovedBackendCheck;
use crate::addr::Protocol;
use crate::balance::{BackendId, BackendPermit};
use crate::context::{Context, PortShard, RETRY_DELAY, TimerHandle, TimerKey};
use crate::io::{Event, Fd, Io, Op, Syscalls, Token};
use crate::proxy_header::{self, Addresses, Tlvs};
use crate::record::ProxyInfo;
use crate::report::{CloseReason, Phase, Session};
use crate::side::Side;
use crate::snapshot::{Admission, Listener};
use crate::stats::{Direction, NotOffloaded, TcpError};
use crate::time::Time;
use crate::tls::TlsInfo;

pub(super) struct Connection {
    relay: Relay,
    stage: Stage,
    pub(super) touched: bool,
    /// Whether the connection is being frozen for a handover.
    pub(super) is_detaching: bool,
    timer: TimerHandle,
    keepalive: Keepalive,
    /// Set once the backend has left its pool.
    removed_backend: Option<Box<RemovedBackendCheck>>,
    opened: Time,
    listener: Arc<Listener>,
    admission: Admission,
    /// The search for a backend, until one is connected.
    dialer: Option<Box<Dialer>>,
    permit: Option<BackendPermit>,
    /// Set from the connect until the backend proves healthy, for passive health.
    unanswered: Option<Unanswered>,
    peer: SocketAddr,
    /// The address that the client reached. Its IP is unspecified on a wildcard port.
    local: SocketAddr,
    proxied: Option<Box<ProxyInfo>>,
    /// The client's hello and handshake, on a listener that reads them.
    client_tls: Option<Box<ClientTls>>,
    offload: Option<Box<Offload>>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Stage {
    /// Waiting for a PROXY header.
    ProxyHeader,
    /// Waiting for a TLS hello, or for the rest of the handshake.
    ClientTls,
    Dialing,
    Relaying,
    /// Waiting for operations to finish, so that the sockets can be closed.
    Closing(CloseReason),
}

impl Connection {
    pub(super) fn new<I: Io>(
        cx: &mut Context<I>,
        slot: u32,
        shard: &PortShard,
        socket: OwnedFd,
        peer: SocketAddr,
        reserved: Option<Admission>,
    ) -> Self {
        let fd = Fd::of(&socket);
        let mut local = shard.port.socket.address().local();
        if shard.port.socket.is_tproxy() {
            local = cx.io.syscalls().local_address(fd).unwrap_or(local);
        }
        let listener = shard.port.listener_for(peer.ip(), local).clone();
        listener.state.stats.connections.add(1);
        let dialer = shard.pool(&cx.snapshot, listener.pool).map(|pool| {
            let mut dialer = Box::new(Dialer::new(slot, shard, listener.pool, pool.clone()));
            if listener.sni.is_some() {
                dialer.await_server_name(&cx.snapshot);
            }
            dialer
        });
        let mut connection = Self {
            relay: Relay::new(slot, socket, listener.traffic(cx.worker).clone(), cx.now),
            stage: Stage::ProxyHeader,
            touched: false,
            is_detaching: false,
            timer: TimerHandle::default(),
            keepalive: Keepalive::new(cx.now),
            removed_backend: None,
            opened: cx.now,
            admission: reserved.unwrap_or_else(|| Admission::new(listener.state.clone())),
            dialer,
            permit: None,
            unanswered: None,
            peer,
            local,
            proxied: None,
            client_tls: None,
            offload: Offload::for_client_of(&listener),
            listener,
        };
        if let Err(fault) = connection.admit(cx) {
            connection.abort(fault);
        }
        connection
    }

    pub(super) fn handle<I: Io>(&mut self, cx: &mut Context<I>, token: Token, event: Event) {
        let side = token.side();
        if let Some(dialer) = &mut self.dialer
            && dialer.is_handshaking()
            && side == Side::Backend
        {
            return dialer.handle_handshake(cx, event);
        }
        match (event, token.op) {
            (Event::Received { result, more }, _) => {
                self.relay.handle_received(cx, side, result, more)
            }
            (Event::Sent { buffer, result }, _) => self.relay.handle_sent(cx, side, buffer, result),
            (Event::Ready { failed }, Op::Connect) => self.handle_connect(cx, failed),
            (Event::Ready { .. }, Op::Readable) => {
                let splice = self.stage == Stage::Relaying && !self.is_detaching;
                self.relay.handle_readable(cx, side, splice);
            }
            (Event::Ready { .. }, _) => self.relay.handle_writable(side, cx.now),
            (Event::Accepted(_) | Event::Datagrams { .. }, _) => unreachable!("not a connection's"),
        }
    }

    pub(super) fn handle_timeout<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        cx.timers.clear(TimerKey::Connection(slot), &mut self.timer);
        self.relay.end_gathering(cx.now);
        if self.relay.ack_deadline().is_some() {
            self.relay.end_ack_delay(cx);
        }
        if self.is_offloaded() {
            return;
        }
        if let Some(quiet) = self.listener.keepalive
            && let Some(fault) = self.keepalive.handle_timeout(cx, &self.relay, quiet)
        {
            self.abort(fault);
        }
        if let Some(check) = &mut self.removed_backend
            && check.handle_timeout(cx, &self.relay)
            && self.has_removed_backend()
        {
            self.abort(TcpError::BackendVanished);
        }
        if self.stage == Stage::Relaying
            && let Some(fault) = close::timeout(cx, &mut self.relay, &self.listener)
        {
            self.abort(fault);
        }
    }

    pub(super) fn unpark(&mut self, side: Side) {
        self.relay.unpark(side);
    }

    pub(super) fn is_closing(&self) -> bool {
        matches!(self.stage, Stage::Closing(_))
    }

    /// Resets both sides, unless the connection is ending already.
    pub(super) fn abort(&mut self, fault: TcpError) {
        if !self.is_closing() {
            self.stage = Stage::Closing(CloseReason::Failed(fault));
        }
    }

    /// Acts on this turn's events. Returns the reason to [close](Self::close), once nothing is in
    /// flight.
    pub(super) fn advance<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> Option<CloseReason> {
        let key = TimerKey::Connection(slot);
        if let Err(reason) = self.step(cx, slot) {
            self.stage = Stage::Closing(reason);
            let dialer = self.dialer.as_mut();
            let dialer_is_quiet = dialer.is_none_or(|dialer| dialer.cancel_io(cx));
            if self.relay.cancel_io(cx) && dialer_is_quiet {
                cx.timers.clear(key, &mut self.timer);
                return Some(reason);
            }
        }
        let mut deadline = self.offload_deadline(self.deadline(cx.now));
        if let (Stage::Relaying, Some(at)) = (self.stage, self.relay.gathering_deadline()) {
            // Move the timer. It would otherwise fire between any two splices.
            cx.timers.clear(key, &mut self.timer);
            deadline = deadline.min(at);
        }
        cx.timers.arm(key, &mut self.timer, deadline);
        None
    }

    pub(super) fn close<I: Io>(mut self, cx: &mut Context<I>, reason: CloseReason) {
        if let CloseReason::Failed(fault) = reason {
            self.listener.state.stats.errors[fault].add(1);
        }
        self.end_offload();
        self.record_outcome(cx, reason);
        cx.report(reason, |cx| self.session(cx));
        // Release the limits before the peers see the close, so that a client can reconnect at
        // once.
        cx.uncount(&self.admission);
        drop(self.admission);
        if let Some(permit) = self.permit {
            cx.release(permit);
        }
        for side in Side::BOTH {
            let Some(socket) = self.relay.take_socket(side) else {
                continue;
            };
            let fd = Fd::of(&socket);
            // Do not reset a connection that only waits for ACKs: the kernel can still deliver both
            // streams in full.
            let has_failed = matches!(reason, CloseReason::Failed(_)) && !self.relay.is_lingering();
            if has_failed {
                cx.io.syscalls().reset_on_close(fd);
            }
            if cx.shared.are_fds_shared() {
                cx.io.forget(fd);
                cx.io.syscalls().shutdown_shared(fd, has_failed);
            }
            cx.io.close(socket);
        }
    }

    /// Handles the loss of the backend. An established connection is reset, while a client that is
    /// still connecting is given another backend.
    pub(super) fn lose_backend(&mut self, fault: TcpError) {
        match &mut self.dialer {
            Some(dialer) => dialer.abandon_attempt(),
            None => self.abort(fault),
        }
    }

    /// Starts the [`RemovedBackendCheck`] if the backend has left its pool. Returns whether it did,
    /// since the connection must then advance to set its timer.
    pub(super) fn check_removed_backend(&mut self, now: Time) -> bool {
        let starts = self.removed_backend.is_none() && self.has_removed_backend();
        if starts {
            self.removed_backend = Some(Box::new(RemovedBackendCheck::new(now)));
        }
        starts
    }

    fn has_removed_backend(&self) -> bool {
        let permit = self.permit.as_ref();
        permit.is_some_and(|permit| permit.backend.is_removed())
    }

    pub(super) fn backend(&self) -> Option<BackendId> {
        self.current_permit().map(|permit| permit.backend.id)
    }

    /// The permit of the backend that is connected, or is being dialled.
    fn current_permit(&self) -> Option<&BackendPermit> {
        let dialled = || self.dialer.as_ref()?.permit();
        self.permit.as_ref().or_else(dialled)
    }

    pub(super) fn session<I: Io>(&self, cx: &mut Context<I>) -> Session {
        let addresses = self.addresses(&mut cx.io);
        let last_tried = || {
            let dialer = self.dialer.as_ref()?;
            Some((&dialer.pool.state, dialer.last_tried.as_ref()?))
        };
        let connected = self.permit.as_ref().map(|it| (&it.pool, &it.backend));
        let tlvs = self.proxied.as_ref().map(|proxied| proxied.tlvs.clone());
        let queued = self.dialer.as_ref().filter(|dialer| dialer.is_queued());
        let session = Session {
            protocol: Protocol::Tcp,
            listener: self.listener.state.clone(),
            client: addresses.source,
            destination: addresses.destination,
            peer: self.peer,
            tlvs: tlvs.unwrap_or_default(),
            tls: self.tls_info(),
            backend: connected.or_else(last_tried).map(|(pool, backend)| {
                let target = backend.target(self.local.port());
                (pool.clone(), backend.clone(), target)
            }),
            queue: queued.map(|dialer| dialer.pool.state.clone()),
            phase: match self.stage {
                Stage::ProxyHeader | Stage::ClientTls => Phase::Handshake,
                Stage::Dialing if queued.is_some() => Phase::Queued,
                Stage::Dialing => Phase::Connecting,
                Stage::Relaying if self.relay.fault.is_some() => Phase::Closing,
                Stage::Relaying if self.relay.first_fin.is_some() => Phase::HalfClosed,
                Stage::Relaying => Phase::Open,
                Stage::Closing(_) => Phase::Closing,
            },
            is_offloaded: false,
            age: cx.now.since(self.opened),
            idle: cx.now.since(self.relay.last_active),
            bytes: if self.permit.is_some() {
                self.relay.bytes
            } else {
                [0; Direction::COUNT]
            },
        };
        self.with_offload(cx.now, session)
    }

    fn step<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> Result<(), CloseReason> {
        if self.stage == Stage::ProxyHeader {
            self.read_header(cx)?;
        }
        let reads_ahead = match self.stage {
            Stage::ClientTls => self.advance_client_tls(cx)?,
            stage => stage == Stage::ProxyHeader,
        };
        match self.stage {
            Stage::Closing(reason) => return Err(reason),
            Stage::Dialing => self.dial(cx).map_err(CloseReason::Failed)?,
            Stage::Relaying if self.offload.is_some() => {
                if self.advance_offload(cx, slot)? {
                    return Ok(());
                }
            }
            Stage::ProxyHeader | Stage::ClientTls | Stage::Relaying => {}
        }
        self.relay.advance(cx, reads_ahead);
        if self.stage != Stage::Relaying {
            return Ok(());
        }
        self.check_answer(cx.now);
        if let Some(reason) = close::should_close(cx, &mut self.relay) {
            return Err(reason);
        }
        // Release a backend that is done, even if the client is slow to read its last bytes.
        if self.relay.is_lingering()
            && !self.relay.awaits_acknowledgement(cx, Side::Backend)
            && let Some(permit) = &mut self.permit
        {
            permit.release();
            cx.wake_waiter(&permit.pool);
        }
        Ok(())
    }

    /// Advances TLS with the client. Returns whether more bytes are needed from it.
    fn advance_client_tls<I: Io>(&mut self, cx: &mut Context<I>) -> Result<bool, CloseReason> {
        let client_tls = self.client_tls.get_or_insert_default();
        let is_late = cx.now >= self.opened + self.listener.handshake_timeout;
        if !client_tls.advance(cx, &mut self.relay, &self.listener, is_late)? {
            if is_late {
                return Err(CloseReason::Failed(TcpError::TlsTimeout));
            }
            return Ok(!client_tls.queue_entry.is_waiting);
        }
        let pool = self.listener.pool_for(Some(&client_tls.info));
        // The programs cannot shift the stream towards the client by the byte of our answer.
        if client_tls.has_declined_gssapi && self.offload.is_some() {
            self.stay_in_relay(NotOffloaded::Tls);
        }
        let (Some(dialer), Some(pool)) = (&mut self.dialer, pool) else {
            return Err(CloseReason::Failed(TcpError::NoBackend));
        };
        dialer.route_to(pool).map_err(CloseReason::Failed)?;
        self.stage = Stage::Dialing;
        Ok(false)
    }

    fn dial<I: Io>(&mut self, cx: &mut Context<I>) -> Result<(), TcpError> {
        // What a client sent before its reset is still delivered.
        if let Some(fault) = self.relay.fault
            && self.relay.is_drained(Side::Client)
        {
            return Err(fault);
        }
        if let Some((attempt, done)) = self.dialer.as_mut().and_then(|d| d.advance_handshake(cx)) {
            self.attach(cx, attempt, None);
            self.relay.start_backend_tls(cx, done);
            return Ok(());
        }
        self.follow_reload(cx)?;
        let direct = Addresses {
            source: self.peer,
            destination: self.local,
        };
        let request = DialRequest {
            listener: &self.listener,
            addresses: self.proxied_addresses().unwrap_or(direct),
            peer: self.peer,
            local: self.local,
            fd: self.relay.fd(Side::Client),
        };
        let dialer = self.dialer.as_mut().ok_or(TcpError::NoBackend)?;
        dialer.advance(cx, &request)
    }

    fn handle_connect<I: Io>(&mut self, cx: &mut Context<I>, failed: bool) {
        let mut dialer = self.dialer.take().expect("only a dialer connects");
        let Some((attempt, error)) = dialer.handle_connect(cx, failed) else {
            self.dialer = Some(dialer);
            return;
        };
        let settings = &dialer.pool.settings;
        let version = settings.send_proxy.unwrap_or(self.listener.send_proxy);
        let tls_info = self.client_tls.as_ref().map(|tls| &tls.info);
        let mut header = version.map(|version| {
            let none = Tlvs::default();
            let tlvs = self.proxied.as_ref().map_or(&none, |proxied| &proxied.tlvs);
            let own = tls_info.and_then(|info| info.tlvs(tlvs));
            let tlvs = own.as_ref().unwrap_or(tlvs);
            proxy_header::encode(version, Protocol::Tcp, self.addresses(&mut cx.io), tlvs)
        });
        if let Some(offload) = &mut self.offload {
            offload.added = header.as_ref().map_or(0, Vec::len) as u32;
        }
        let dialer = self.dialer.insert(dialer);
        if let Some(attempt) = dialer.start_tls(cx, attempt, &mut header, tls_info) {
            self.attach(cx, attempt, header);
            if let Some(error) = error {
                self.relay.handle_error(Side::Backend, error);
            }
        }
    }

    fn attach<I: Io>(&mut self, cx: &mut Context<I>, attempt: Attempt, header: Option<Vec<u8>>) {
        let traffic = attempt.permit.backend.stats.traffic.of(cx.worker).clone();
        self.relay
            .attach_backend(cx, attempt.socket, traffic, header);
        self.permit = Some(attempt.permit);
        self.check_removed_backend(cx.now);
        let dialer = self.dialer.take();
        self.unanswered = dialer.map(|dialer| Unanswered::new(dialer.pool, cx.now));
        if self.stage == Stage::Dialing {
            self.stage = Stage::Relaying;
        }
    }

    fn deadline(&self, now: Time) -> Time {
        let dialer = self.dialer.as_ref();
        let of_stage = match self.stage {
            Stage::ProxyHeader | Stage::ClientTls => self.opened + self.listener.handshake_timeout,
            Stage::Dialing => dialer.map_or(Time::NEVER, |dialer| dialer.deadline(now)),
            Stage::Relaying => {
                let check = self.removed_backend.as_ref();
                let of_check = check.map_or(Time::NEVER, |check| check.deadline(&self.relay));
                let of_close = close::deadline(now, &self.relay, &self.listener);
                let of_ack = self.relay.ack_deadline().unwrap_or(Time::NEVER);
                of_close
                    .min(self.answer_deadline())
                    .min(of_check)
                    .min(of_ack)
            }
            Stage::Closing(_) => return now + RETRY_DELAY,
        };
        let of_keepalive = |quiet| self.keepalive.deadline(&self.relay, quiet);
        of_stage.min(self.listener.keepalive.map_or(Time::NEVER, of_keepalive))
    }

    fn tls_info(&self) -> Option<Box<TlsInfo>> {
        let client_tls = self.client_tls.as_ref();
        let mut info = client_tls.map(|tls| Box::new(tls.info.clone()));
        if let Some(error) = self.relay.tls_error() {
            info.get_or_insert_default().error = Some(error.into());
        }
        info
    }

    /// The client's address: the one in its PROXY header, if there was one.
    fn client(&self) -> SocketAddr {
        self.proxied_addresses().map_or(self.peer, |it| it.source)
    }

    fn proxied_addresses(&self) -> Option<Addresses> {
        self.proxied.as_ref()?.addresses
    }

    fn addresses(&self, io: &mut impl Io) -> Addresses {
        self.proxied_addresses().unwrap_or_else(|| Addresses {
            source: self.peer,
            destination: resolve_local(io, self.local, self.relay.fd(Side::Client)),
        })
    }
}
