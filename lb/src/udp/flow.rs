//! One client's datagrams to and from one backend.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::offered::{self, Offload};
use super::turn_buffer::{DatagramList, Payload, TurnBuffer};
use super::{OverflowMeter, header};
use crate::addr::Protocol;
use crate::balance::{BackendPermit, Pool, Step};
use crate::context::{Context, DialError, PortShard, TimerHandle};
use crate::io::{Errno, Fd, Io, Op, Syscalls, Transmit, is_transient};
use crate::proxy_header::{self, Addresses, Tlvs, Version};
use crate::quic::{Destination, FlowIds};
use crate::report::{Phase, Session};
use crate::snapshot::{DatagramHeader, Listener, Port, ReplyPorts, Snapshot};
use crate::stats::{Direction, DropReason, ListenerTraffic, Traffic};
use crate::time::Time;
use crate::tls::TlsInfo;

/// The most datagrams that the kernel takes in one GSO send.
const MAX_SEGMENTS: usize = 64;
const MAX_GSO_LEN: usize = 65_507;

const BURST: usize = 4;

/// A reply that finds the send buffer full is retried on a new socket. If that fails too, the flow
/// makes no such retry for this long.
const CONGESTION_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct FlowKey {
    pub(super) peer: SocketAddr,
    pub(super) local: SocketAddr,
    pub(super) proxied: Option<Addresses>,
    /// Tells apart the flows of a QUIC client that has several backends. Otherwise it is 0.
    pub(super) index: u8,
}

/// The listener and socket through which a flow's replies reach its client.
#[derive(Clone)]
pub(super) struct ReturnPath {
    pub(super) key: FlowKey,
    pub(super) listener: Arc<Listener>,
    pub(super) shard: Fd,
    /// Whether the socket must be told which address to send from.
    pub(super) wildcard: bool,
    /// For a TPROXY client, the raw socket that sends in place of `shard`.
    pub(super) raw_reply: Option<Fd>,
}

pub(super) struct Flow {
    pub(super) path: ReturnPath,
    /// The socket to the backend. The flow's slot owns it, except while we forward requests for a
    /// successor, when the `DetachedSession` owns it.
    pub(super) fd: Fd,
    pub(super) permit: BackendPermit,
    /// Where requests go, if replies may come from any port. The socket is then connected to the
    /// backend's host alone.
    pub(super) backend_port: Option<u16>,
    pub(super) pending: [DatagramList; Direction::COUNT],
    /// The result of a request that was in this turn's batch. A send takes the socket's error, so a
    /// failed one cannot simply be repeated.
    pub(super) batched_request: Option<Result<(), Errno>>,
    pub(super) touched: bool,
    /// The receive in flight.
    pub(super) receiving: Option<Op>,
    /// Whether replies have come in a burst, so that GRO is worth enabling.
    pub(super) gro_enabled: bool,
    /// Whether the client's next datagram belongs to this flow.
    pub(super) current: bool,
    /// The snapshot version in which the backend was last found usable.
    pub(super) checked_version: u64,
    pub(super) requests: u32,
    pub(super) replies_owed: u64,
    /// Whether the last datagram was the client's.
    pub(super) awaits_reply: bool,
    pub(super) last_active: Time,
    /// The timestamp of this flow's entry in the LRU list.
    pub(super) lru_time: Time,
    pub(super) timer: TimerHandle,
    pub(super) overflow: OverflowMeter,
    pub(super) traffic: Arc<ListenerTraffic>,
    pub(super) tlvs: Tlvs,
    pub(super) backend_traffic: Arc<Traffic>,
    /// The PROXY header for the next request. It is empty if that needs none.
    header: Vec<u8>,
    /// Which requests get a PROXY header. A flow that stays on a removed backend keeps the mode
    /// that this backend expects.
    pub(super) header_mode: Option<DatagramHeader>,
    /// When the flow's source address was last known to be on this host.
    pub(super) source_checked: Time,
    /// The end of the current [`CONGESTION_PAUSE`].
    congested_until: Time,
    /// For each direction, the smallest GSO segment length at which a send has failed.
    segment_limits: [usize; Direction::COUNT],
    pub(super) bytes: [u64; Direction::COUNT],
    pub(super) opened: Time,
    pub(super) offload: Option<Box<Offload>>,
    /// The number of requests after which the flow is offered to the kernel.
    pub(super) offload_after: u32,
    pub(super) quic: Option<Box<FlowIds>>,
}

/// The socket and the addresses for one direction's datagrams, as in [`Transmit`].
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) fd: Fd,
    pub(super) to: Option<SocketAddr>,
    pub(super) from: Option<IpAddr>,
}

/// Datagrams from the head of a list that can leave in one send.
struct GsoBatch {
    count: usize,
    payload_len: usize,
    segment_len: usize,
}

impl FlowKey {
    pub(super) fn addresses(&self) -> Addresses {
        self.proxied.unwrap_or(Addresses {
            source: self.peer,
            destination: self.local,
        })
    }
}

impl ReturnPath {
    /// Whether a changed port would still take this client.
    pub(super) fn is_allowed_on(&self, port: &Port) -> bool {
        port.allows_flow(self.key.peer, self.key.local, self.key.proxied)
    }

    pub(super) fn at(shard: &PortShard, key: FlowKey) -> Self {
        Self {
            key,
            listener: shard.port.listener_for(key.peer.ip(), key.local).clone(),
            raw_reply: shard.port.socket.raw_reply(shard.fd),
            shard: shard.fd,
            wildcard: shard.port.socket.address().local().ip().is_unspecified(),
        }
    }
}

impl Flow {
    pub(super) fn new<I: Io>(
        cx: &Context<I>,
        path: ReturnPath,
        fd: Fd,
        permit: BackendPermit,
    ) -> Self {
        let takes_any_port = path.listener.udp_reply_ports == ReplyPorts::Any;
        let target = permit.backend.target(path.key.local.port());
        let mut flow = Self {
            fd,
            backend_port: takes_any_port.then_some(target.port()),
            pending: Default::default(),
            batched_request: None,
            touched: false,
            receiving: None,
            gro_enabled: false,
            current: true,
            checked_version: cx.snapshot_version,
            requests: 0,
            replies_owed: 0,
            awaits_reply: false,
            last_active: cx.now,
            lru_time: cx.now,
            timer: TimerHandle::default(),
            overflow: OverflowMeter::default(),
            traffic: path.listener.state.stats.traffic.of(cx.worker).clone(),
            tlvs: Tlvs::default(),
            backend_traffic: permit.backend.stats.traffic.of(cx.worker).clone(),
            header: Vec::new(),
            header_mode: path.listener.send_proxy_udp,
            source_checked: cx.now,
            congested_until: Time::default(),
            segment_limits: [usize::MAX; Direction::COUNT],
            bytes: [0; Direction::COUNT],
            opened: cx.now,
            offload: None,
            offload_after: offered::MIN_REQUESTS,
            quic: None,
            path,
            permit,
        };
        flow.write_header();
        flow
    }

    pub(super) fn expiry(&self) -> Time {
        self.last_active + self.path.listener.udp_idle_timeout
    }

    pub(super) fn server_name(&self) -> Option<&str> {
        self.quic.as_ref()?.server_name()
    }

    pub(super) fn has_id(&self, destination: &Destination) -> bool {
        self.quic.as_ref().is_some_and(|ids| ids.has(destination))
    }

    /// Returns the flow's connection IDs. If it has had none, it takes this server name.
    pub(super) fn quic_ids(&mut self, server_name: Option<&str>) -> &mut FlowIds {
        self.quic.get_or_insert_with(|| {
            let table = self.path.listener.state.quic_ids().clone();
            Box::new(FlowIds::new(table, server_name, &self.permit))
        })
    }

    /// Takes on the connection IDs of an earlier flow of the client, if the listener reads QUIC.
    pub(super) fn inherit_ids(&mut self, earlier: Option<&FlowIds>) {
        let listener = &self.path.listener;
        let copy = |ids: &FlowIds| ids.copy_for(listener.state.quic_ids().clone(), &self.permit);
        self.quic = earlier.filter(|_| listener.quic).map(copy).map(Box::new);
    }

    pub(super) fn pool<'a>(&self, snapshot: &'a Snapshot) -> Option<&'a Arc<Pool>> {
        let listener = &self.path.listener;
        listener.pool_of_flow(&snapshot.pools, self.server_name(), &self.permit.pool)
    }

    /// Whether the flow may stay on its backend under the current snapshot.
    pub(super) fn may_stay<I: Io>(&mut self, cx: &Context<I>) -> bool {
        if self.checked_version != cx.snapshot_version {
            let pool = self.pool(&cx.snapshot);
            if !pool.is_some_and(|pool| pool.keeps_flows_on(self.permit.backend.id)) {
                return false;
            }
            self.checked_version = cx.snapshot_version;
        }
        true
    }

    pub(super) fn record_failure<I: Io>(&self, cx: &Context<I>, error: Errno) {
        let pool = self.pool(&cx.snapshot);
        if let (Some(pool), DialError::Backend(cause)) = (pool, error.into()) {
            let port = self.path.key.local.port();
            cx.record_failure(pool, &self.permit, port, Step::Answer, cause);
        }
    }

    /// Sends requests to the backend's own port again, after the port of its last reply has closed.
    /// Returns false if they went there already.
    pub(super) fn forget_reply_port(&mut self) -> bool {
        let own = self
            .permit
            .backend
            .target(self.path.key.local.port())
            .port();
        let port = self.backend_port.as_mut();
        port.is_some_and(|port| std::mem::replace(port, own) != own)
    }

    /// Replaces the header's TLVs. Flush the requests first, since they would get the new header.
    pub(super) fn set_tlvs(&mut self, tlvs: Tlvs) {
        self.tlvs = tlvs;
        if !self.header.is_empty() {
            self.write_header();
        }
    }

    pub(super) fn write_header(&mut self) {
        let addresses = self.path.key.addresses();
        let encode = |_| proxy_header::encode(Version::V2, Protocol::Udp, addresses, &self.tlvs);
        self.header = self.header_mode.map(encode).unwrap_or_default();
    }

    pub(super) fn note_header_sent(&mut self) {
        if !self.header.is_empty() && self.header_goes_once() {
            self.header = Vec::new();
        }
    }

    /// Whether the flow sends a PROXY header only once, and has already sent it.
    pub(super) fn has_sent_header(&self) -> bool {
        self.header.is_empty() && self.header_goes_once()
    }

    /// Sends the pending datagrams of one direction. It stops at an error that says that the
    /// backend is unreachable; the datagram that met the error is then still first in the list.
    pub(super) fn flush<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        turn_buffer: &TurnBuffer,
        direction: Direction,
    ) -> Result<(), Errno> {
        let mut retried = false;
        while !self.pending[direction].is_empty() {
            let batch = self.next_batch(turn_buffer, direction);
            let result = self
                .batched_request
                .take_if(|sent| sent.is_err() && direction == Direction::ToBackend)
                .unwrap_or_else(|| self.send(cx, turn_buffer, direction, &batch));
            let is_harmless = direction == Direction::ToBackend
                && result.is_err_and(|error| !is_transient(error))
                && cx.io.syscalls().clear_errors(self.fd);
            let drop_reason = match result {
                Ok(()) => None,
                // The error was an earlier datagram's, and says nothing of the backend.
                Err(error) if is_harmless && error != Errno::MSGSIZE && !retried => {
                    retried = true;
                    continue;
                }
                Err(Errno::INVAL | Errno::MSGSIZE | Errno::IO | Errno::OPNOTSUPP)
                    if batch.count > 1 =>
                {
                    self.segment_limits[direction] = batch.segment_len;
                    continue;
                }
                // Retry once, since the error may be an earlier datagram's "fragmentation needed".
                Err(Errno::MSGSIZE) if !std::mem::replace(&mut retried, true) => continue,
                Err(Errno::MSGSIZE) => Some(DropReason::TooBig),
                Err(error) if is_transient(error) => Some(DropReason::SendOverflow),
                Err(error) if direction == Direction::ToBackend => return Err(error),
                Err(_) => Some(DropReason::Unreachable),
            };
            retried = false;
            turn_buffer.pop(&mut self.pending[direction], batch.count);
            match drop_reason {
                Some(cause) => self.traffic.drops[cause].add(batch.count as u64),
                None => self.count_sent(direction, batch.count, batch.payload_len),
            }
        }
        Ok(())
    }

    /// Sends requests that were received in earlier turns. It stops at an error that says that the
    /// backend is unreachable.
    pub(super) fn send_at_once<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        datagrams: &[Box<[u8]>],
    ) -> Result<(), Errno> {
        let Route { fd, to, from } = self.route(Direction::ToBackend);
        for datagram in datagrams {
            let transmit = Transmit {
                parts: &[IoSlice::new(&self.header), IoSlice::new(datagram)],
                segment_len: None,
                to,
                from,
            };
            let drops = &self.traffic.drops;
            match cx.io.syscalls().send_datagrams(fd, &transmit) {
                Ok(()) => self.count_sent(Direction::ToBackend, 1, datagram.len()),
                Err(Errno::MSGSIZE) => drops[DropReason::TooBig].add(1),
                Err(error) if is_transient(error) => drops[DropReason::SendOverflow].add(1),
                Err(_) if cx.io.syscalls().clear_errors(fd) => {
                    drops[DropReason::Unreachable].add(1)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Whether a datagram needs nothing but a plain send on its [`route`](Self::route).
    pub(super) fn may_batch(&self, direction: Direction, now: Time) -> bool {
        match direction {
            Direction::ToBackend => self.header.is_empty() && !self.should_check_source(now),
            Direction::ToClient => self.path.raw_reply.is_none(),
        }
    }

    pub(super) fn route(&self, direction: Direction) -> Route {
        let ReturnPath { key, wildcard, .. } = &self.path;
        match direction {
            Direction::ToBackend => Route {
                fd: self.fd,
                to: self.backend_port.map(|port| {
                    let mut to = self.permit.backend.address;
                    to.set_port(port);
                    to
                }),
                from: None,
            },
            Direction::ToClient => Route {
                fd: self.path.shard,
                to: Some(key.peer),
                from: Some(key.local.ip()).filter(|ip| *wildcard && !ip.is_unspecified()),
            },
        }
    }

    pub(super) fn count_sent(&mut self, direction: Direction, count: usize, len: usize) {
        self.gro_enabled |= direction == Direction::ToClient && count >= BURST;
        let (count, len) = (count as u64, len as u64);
        self.bytes[direction] += len;
        for traffic in [&self.traffic.forwarded, &*self.backend_traffic] {
            traffic.datagrams[direction].add(count);
            traffic.bytes[direction].add(len);
        }
        if count > 1 {
            self.traffic.segmented_datagrams.add(count);
        }
        if direction == Direction::ToBackend {
            self.note_header_sent();
        }
    }

    pub(super) fn discard_requests(&mut self, turn_buffer: &TurnBuffer, cause: DropReason) {
        let list = std::mem::take(&mut self.pending[Direction::ToBackend]);
        self.traffic.drops[cause].add(turn_buffer.iter(list).count() as u64);
    }

    pub(super) fn session(&self, now: Time) -> Session {
        let ReturnPath { key, listener, .. } = &self.path;
        let backend = &self.permit.backend;
        let target = backend.target(key.local.port());
        let session = Session {
            protocol: Protocol::Udp,
            tls: self.server_name().map(|name| {
                Box::new(TlsInfo {
                    server_name: Some(name.into()),
                    ..TlsInfo::default()
                })
            }),
            listener: listener.state.clone(),
            client: key.addresses().source,
            destination: key.addresses().destination,
            peer: key.peer,
            tlvs: self.tlvs.clone(),
            backend: Some((self.permit.pool.clone(), backend.clone(), target)),
            queue: None,
            phase: Phase::Open,
            is_offloaded: false,
            age: now.since(self.opened),
            idle: now.since(self.last_active),
            bytes: self.bytes,
        };
        self.with_offload(now, session)
    }

    /// Measures the next batch. GSO cuts at equal lengths, so only the last datagram may be
    /// shorter, and none may be empty.
    fn next_batch(&self, turn_buffer: &TurnBuffer, direction: Direction) -> GsoBatch {
        let header_len = self.header(direction).len();
        let mut lens = turn_buffer.iter(self.pending[direction]).map(Payload::len);
        let first = lens.next().expect("the list is not empty");
        let mut batch = GsoBatch {
            count: 1,
            payload_len: first,
            segment_len: header_len + first,
        };
        let header_goes_once = header_len > 0 && self.header_goes_once();
        let is_raw = direction == Direction::ToClient && self.path.raw_reply.is_some();
        if header_goes_once || is_raw || batch.segment_len >= self.segment_limits[direction] {
            return batch;
        }
        for len in lens.take(MAX_SEGMENTS - 1) {
            let total = batch.payload_len + len + (batch.count + 1) * header_len;
            if len > first || header_len + len == 0 || total > MAX_GSO_LEN {
                break;
            }
            batch.count += 1;
            batch.payload_len += len;
            if len < first {
                break;
            }
        }
        batch
    }

    fn send<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        turn_buffer: &TurnBuffer,
        direction: Direction,
        batch: &GsoBatch,
    ) -> Result<(), Errno> {
        let now = cx.now;
        let (syscalls, buffers) = cx.io.parts();
        let header = self.header(direction);
        let payloads = turn_buffer.iter(self.pending[direction]).take(batch.count);
        let mut payloads = payloads.map(|payload| turn_buffer.bytes(buffers, payload));
        if let (Direction::ToClient, Some(raw_reply)) = (direction, self.path.raw_reply) {
            let payload = payloads.next().unwrap_or_default();
            return send_raw(syscalls, raw_reply, &self.path.key, payload);
        }
        let (single, mut several);
        let parts: &[IoSlice<'_>] = if batch.count == 1 && header.is_empty() {
            single = [IoSlice::new(payloads.next().unwrap_or_default())];
            &single
        } else {
            several = [IoSlice::new(&[]); 2 * MAX_SEGMENTS];
            let pieces = payloads.flat_map(|payload| [header, payload]);
            let mut count = 0;
            for piece in pieces.filter(|piece| !piece.is_empty()) {
                several[count] = IoSlice::new(piece);
                count += 1;
            }
            &several[..count]
        };
        let key = &self.path.key;
        let Route { fd, to, from } = self.route(direction);
        let segment_len = (batch.count > 1).then_some(batch.segment_len as u16);
        let mut transmit = Transmit {
            parts,
            segment_len,
            to,
            from,
        };
        let result = syscalls.send_datagrams(fd, &transmit);
        if result != Err(Errno::AGAIN)
            || direction == Direction::ToBackend
            || now < self.congested_until
        {
            return result;
        }
        // All clients of a listener share its send buffer. Datagrams to a few that have left the
        // link can fill it, since they wait there for ARP or neighbour discovery.
        transmit.from = Some(key.local.ip()).filter(|ip| !ip.is_unspecified());
        let port = key.local.port();
        if syscalls.send_on_new_socket(fd, port, &transmit).is_ok() {
            return Ok(());
        }
        self.congested_until = now + CONGESTION_PAUSE;
        result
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

fn send_raw(
    syscalls: &mut impl Syscalls,
    fd: Fd,
    key: &FlowKey,
    payload: &[u8],
) -> Result<(), Errno> {
    let header = header::encode(key.local, key.peer, payload);
    // Clear the port, since a raw socket would read it as an IP protocol number.
    let mut to = key.peer;
    to.set_port(0);
    let transmit = Transmit {
        parts: &[IoSlice::new(&header), IoSlice::new(payload)],
        segment_len: None,
        to: Some(to),
        from: Some(key.local.ip()),
    };
    syscalls.send_datagrams(fd, &transmit)
}
