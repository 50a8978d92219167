//! One client's datagrams to and from one backend.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::outbox::{Line, Outbox};
use super::{OverflowMeter, wire};
use crate::balance::{Lease, Step};
use crate::io::{Calls, Errno, Fd, Io, Message, Op, is_transient};
use crate::proxy_header::{self, Addresses, Tlvs, Version};
use crate::stats::{Direction, DropReason, ListenerTraffic, Traffic};
use crate::worker::{Alarm, Context, DialError, Front};
use crate::{DatagramHeader, Listener, Phase, Port, Protocol, Session, Time};

/// What the kernel takes in one segmented send.
const MAX_SEGMENTS: usize = 64;
const MAX_RUN_LEN: usize = 65_507;

const BURST: usize = 4;

/// How long a flow does without a second socket for its replies, after that one failed too.
const CONGESTION_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct FlowKey {
    pub(super) peer: SocketAddr,
    pub(super) local: SocketAddr,
    pub(super) claimed: Option<Addresses>,
}

/// The way back to a client.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) key: FlowKey,
    pub(super) listener: Arc<Listener>,
    pub(super) front: Fd,
    /// Whether the socket must be told which address to send from.
    pub(super) wildcard: bool,
    /// For a captured client, the raw socket that sends in place of `front`.
    pub(super) replier: Option<Fd>,
}

pub(super) struct Flow {
    pub(super) origin: Origin,
    pub(super) fd: Fd,
    pub(super) lease: Lease,
    pub(super) lines: [Line; Direction::COUNT],
    pub(super) touched: bool,
    /// The receive in flight.
    pub(super) receiving: Option<Op>,
    /// Its replies have come in a burst, so it pays to let the kernel join them.
    pub(super) bursts: bool,
    /// Whether the client's next datagram comes here.
    pub(super) current: bool,
    /// The snapshot in which its backend was last seen to be good.
    pub(super) checked_version: u64,
    pub(super) requests: u32,
    pub(super) replies_owed: u64,
    pub(super) last_active: Time,
    /// Its place in the order of eviction.
    pub(super) listed_at: Time,
    pub(super) alarm: Alarm,
    pub(super) overflow: OverflowMeter,
    pub(super) traffic: Arc<ListenerTraffic>,
    pub(super) tlvs: Tlvs,
    backend_traffic: Arc<Traffic>,
    /// Empty if the next request needs none.
    header: Vec<u8>,
    /// Which requests get a header. A flow that stays on a removed backend keeps what that expects.
    pub(super) header_mode: Option<DatagramHeader>,
    /// When its source address was last known to be one of this host.
    pub(super) source_checked: Time,
    /// The way to the client is congested until then.
    congested_until: Time,
    /// By direction: the path refuses segments from this length up.
    segment_limits: [usize; Direction::COUNT],
    pub(super) bytes: [u64; Direction::COUNT],
    pub(super) opened: Time,
}

/// Datagrams from the head of a line that can leave in one send.
struct Run {
    count: usize,
    payload_len: usize,
    segment_len: usize,
}

impl FlowKey {
    pub(super) fn addresses(&self) -> Addresses {
        self.claimed.unwrap_or(Addresses {
            source: self.peer,
            destination: self.local,
        })
    }
}

impl Origin {
    /// Whether a changed port would still take this client.
    pub(super) fn is_welcome_at(&self, port: &Port) -> bool {
        let key = &self.key;
        if port.socket.is_capturing() && port.destinations.get(key.local).is_none() {
            return false;
        }
        let listener = port.listener_for(key.peer.ip(), key.local);
        let believed = key.claimed.is_none() || listener.accept_proxy_from.contains(key.peer.ip());
        believed && listener.permits(key.addresses().source.ip())
    }

    pub(super) fn at(front: &Front, key: FlowKey) -> Self {
        Self {
            key,
            listener: front.port.listener_for(key.peer.ip(), key.local).clone(),
            replier: front.port.socket.replier(front.fd),
            front: front.fd,
            wildcard: front.port.socket.address().local().ip().is_unspecified(),
        }
    }
}

impl Flow {
    pub(super) fn new<I: Io>(cx: &Context<I>, origin: Origin, fd: Fd, lease: Lease) -> Self {
        let mut flow = Self {
            fd,
            lines: Default::default(),
            touched: false,
            receiving: None,
            bursts: false,
            current: true,
            checked_version: cx.snapshot_version,
            requests: 0,
            replies_owed: 0,
            last_active: cx.now,
            listed_at: cx.now,
            alarm: Alarm::default(),
            overflow: OverflowMeter::default(),
            traffic: origin.listener.state.stats.traffic.of(cx.worker).clone(),
            tlvs: Tlvs::default(),
            backend_traffic: lease.backend.stats.traffic.of(cx.worker).clone(),
            header: Vec::new(),
            header_mode: origin.listener.send_proxy_udp,
            source_checked: cx.now,
            congested_until: Time::default(),
            segment_limits: [usize::MAX; Direction::COUNT],
            bytes: [0; Direction::COUNT],
            opened: cx.now,
            origin,
            lease,
        };
        flow.write_header();
        flow
    }

    pub(super) fn expiry(&self) -> Time {
        self.last_active + self.origin.listener.udp_idle_timeout
    }

    /// Whether its backend may still have it.
    pub(super) fn may_stay<I: Io>(&mut self, cx: &Context<I>) -> bool {
        if self.checked_version != cx.snapshot_version {
            let pool = cx.snapshot.pools.get(self.origin.listener.pool);
            if !pool.is_some_and(|pool| pool.keeps_flows_on(self.lease.backend.id)) {
                return false;
            }
            self.checked_version = cx.snapshot_version;
        }
        true
    }

    pub(super) fn blame_backend<I: Io>(&self, cx: &Context<I>, error: Errno) {
        let pool = cx.snapshot.pools.get(self.origin.listener.pool);
        if let (Some(pool), DialError::Backend(cause)) = (pool, error.into()) {
            let port = self.origin.key.local.port();
            cx.blame(pool, &self.lease, port, Step::Answer, cause);
        }
    }

    /// Nothing may be waiting to go to the backend, or it would get the new header.
    pub(super) fn set_tlvs(&mut self, tlvs: Tlvs) {
        self.tlvs = tlvs;
        if !self.header.is_empty() {
            self.write_header();
        }
    }

    pub(super) fn write_header(&mut self) {
        let addresses = self.origin.key.addresses();
        let encode = |_| proxy_header::encode(Version::V2, Protocol::Udp, addresses, &self.tlvs);
        self.header = self.header_mode.map(encode).unwrap_or_default();
    }

    pub(super) fn note_header_sent(&mut self) {
        if !self.header.is_empty() && self.header_goes_once() {
            self.header = Vec::new();
        }
    }

    /// Whether it was to send one header, and has.
    pub(super) fn has_sent_header(&self) -> bool {
        self.header.is_empty() && self.header_goes_once()
    }

    /// Sends a line's datagrams. It stops at an error that says the backend cannot be reached; the
    /// datagram that met it has not been sent, and is still first in line.
    pub(super) fn flush<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        outbox: &Outbox,
        direction: Direction,
    ) -> Result<(), Errno> {
        let mut retried = false;
        while !self.lines[direction].is_empty() {
            let run = self.next_run(outbox, direction);
            let result = self.send(cx, outbox, direction, &run);
            let is_harmless = direction == Direction::ToBackend
                && result.is_err_and(|error| !is_transient(error))
                && cx.io.calls().clear_errors(self.fd);
            let discard = match result {
                Ok(()) => None,
                // The error was an earlier datagram's, and says nothing of the backend.
                Err(error) if is_harmless && error != Errno::MSGSIZE && !retried => {
                    retried = true;
                    continue;
                }
                Err(Errno::INVAL | Errno::MSGSIZE | Errno::IO | Errno::OPNOTSUPP)
                    if run.count > 1 =>
                {
                    self.segment_limits[direction] = run.segment_len;
                    continue;
                }
                // It may be an earlier datagram's "fragmentation needed".
                Err(Errno::MSGSIZE) if !std::mem::replace(&mut retried, true) => continue,
                Err(Errno::MSGSIZE) => Some(DropReason::TooBig),
                Err(error) if is_transient(error) => Some(DropReason::SendOverflow),
                Err(error) if direction == Direction::ToBackend => return Err(error),
                Err(_) => Some(DropReason::Unreachable),
            };
            retried = false;
            outbox.pop(&mut self.lines[direction], run.count);
            match discard {
                Some(cause) => self.traffic.drops[cause].add(run.count as u64),
                None => self.count_sent(direction, &run),
            }
        }
        Ok(())
    }

    pub(super) fn discard_requests(&mut self, outbox: &Outbox, cause: DropReason) {
        let line = std::mem::take(&mut self.lines[Direction::ToBackend]);
        self.traffic.drops[cause].add(outbox.iter(line).count() as u64);
    }

    pub(super) fn session(&self, now: Time) -> Session {
        let Origin { key, listener, .. } = &self.origin;
        let backend = &self.lease.backend;
        Session {
            protocol: Protocol::Udp,
            tls: None,
            listener: listener.state.clone(),
            client: key.addresses().source,
            destination: key.addresses().destination,
            peer: key.peer,
            tlvs: self.tlvs.clone(),
            backend: Some((
                self.lease.pool.clone(),
                backend.clone(),
                backend.target(key.local.port()),
            )),
            phase: Phase::Open,
            age: now.since(self.opened),
            idle: now.since(self.last_active),
            bytes: self.bytes,
        }
    }

    /// The kernel cuts a run at equal lengths, so only its last datagram may be shorter, and none
    /// may be empty.
    fn next_run(&self, outbox: &Outbox, direction: Direction) -> Run {
        let header_len = self.header(direction).len();
        let mut lens = outbox
            .iter(self.lines[direction])
            .map(|payload| payload.len());
        let first = lens.next().expect("the line is not empty");
        let mut run = Run {
            count: 1,
            payload_len: first,
            segment_len: header_len + first,
        };
        let header_goes_once = header_len > 0 && self.header_goes_once();
        let is_raw = direction == Direction::ToClient && self.origin.replier.is_some();
        if header_goes_once || is_raw || run.segment_len >= self.segment_limits[direction] {
            return run;
        }
        for len in lens.take(MAX_SEGMENTS - 1) {
            let total = run.payload_len + len + (run.count + 1) * header_len;
            if len > first || header_len + len == 0 || total > MAX_RUN_LEN {
                break;
            }
            run.count += 1;
            run.payload_len += len;
            if len < first {
                break;
            }
        }
        run
    }

    fn send<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        outbox: &Outbox,
        direction: Direction,
        run: &Run,
    ) -> Result<(), Errno> {
        let now = cx.now;
        let (calls, buffers) = cx.io.parts();
        let header = self.header(direction);
        let payloads = outbox.iter(self.lines[direction]).take(run.count);
        let mut payloads = payloads.map(|payload| outbox.bytes(buffers, payload));
        if let (Direction::ToClient, Some(replier)) = (direction, self.origin.replier) {
            return send_raw(
                calls,
                replier,
                &self.origin.key,
                payloads.next().unwrap_or_default(),
            );
        }
        let (single, mut several);
        let parts: &[IoSlice<'_>] = if run.count == 1 && header.is_empty() {
            single = [IoSlice::new(payloads.next().unwrap_or_default())];
            &single
        } else {
            several = [IoSlice::new(&[]); 2 * MAX_SEGMENTS];
            let pieces = payloads
                .flat_map(|payload| [header, payload])
                .filter(|piece| !piece.is_empty());
            let count = pieces
                .zip(&mut several)
                .map(|(piece, part)| *part = IoSlice::new(piece))
                .count();
            &several[..count]
        };
        let Origin {
            key,
            front,
            wildcard,
            ..
        } = &self.origin;
        let (fd, to, from) = match direction {
            Direction::ToBackend => (self.fd, None, None),
            Direction::ToClient => {
                let from = Some(key.local.ip()).filter(|ip| *wildcard && !ip.is_unspecified());
                (*front, Some(key.peer), from)
            }
        };
        let segment_len = (run.count > 1).then_some(run.segment_len as u16);
        let mut message = Message {
            parts,
            segment_len,
            to,
            from,
        };
        let result = calls.send_datagrams(fd, &message);
        if result != Err(Errno::AGAIN) || to.is_none() || now < self.congested_until {
            return result;
        }
        // All clients of a listener share its send buffer. Datagrams to a few that have left the
        // link can fill it, since they wait there for ARP or neighbour discovery.
        message.from = Some(key.local.ip()).filter(|ip| !ip.is_unspecified());
        if calls.send_beside(fd, key.local.port(), &message).is_ok() {
            return Ok(());
        }
        self.congested_until = now + CONGESTION_PAUSE;
        result
    }

    fn count_sent(&mut self, direction: Direction, run: &Run) {
        let (count, len) = (run.count as u64, run.payload_len as u64);
        self.bytes[direction] += len;
        for traffic in [&self.traffic.forwarded, &*self.backend_traffic] {
            traffic.datagrams[direction].add(count);
            traffic.bytes[direction].add(len);
        }
        self.bursts |= direction == Direction::ToClient && run.count >= BURST;
        if count > 1 {
            self.traffic.segmented_datagrams.add(count);
        }
        if direction == Direction::ToBackend {
            self.note_header_sent();
        }
    }

    fn header(&self, direction: Direction) -> &[u8] {
        match direction {
            Direction::ToBackend => &self.header,
            Direction::ToClient => &[],
        }
    }

    fn header_goes_once(&self) -> bool {
        self.header_mode == Some(DatagramHeader::First)
    }
}

fn send_raw(calls: &mut impl Calls, fd: Fd, key: &FlowKey, payload: &[u8]) -> Result<(), Errno> {
    let header = wire::header(key.local, key.peer, payload);
    // A raw socket would read the port as a protocol.
    let mut to = key.peer;
    to.set_port(0);
    let message = Message {
        parts: &[IoSlice::new(&header), IoSlice::new(payload)],
        segment_len: None,
        to: Some(to),
        from: Some(key.local.ip()),
    };
    calls.send_datagrams(fd, &message)
}
