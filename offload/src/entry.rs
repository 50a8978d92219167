//! One flow in the table, from its offer to its end.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::net::sockopt;
use rustix::time::{ClockId, clock_gettime};

use crate::error::Refusal;
use crate::layout::{Endpoints, Flow, IN_TRANSIT, Leg, NO_PROCESS, flag, request, state};
use crate::socket;
use crate::table::Table;

/// A flow for the programs to carry.
pub struct Offer<'a> {
    /// Our sockets. No other thread may be using a TCP socket.
    pub sockets: [BorrowedFd<'a>; 2],
    pub endpoints: [Endpoints; 2],
    /// What the flow's [events](crate::Events) say.
    pub owner: u64,
    /// What a later process needs to adopt the flow. It must not end in a zero.
    pub note: &'a [u8],
}

/// A record that this process watches. Dropping it takes the flow from the programs.
///
/// Times are on the monotonic clock.
pub struct Entry {
    table: Arc<Table>,
    index: u32,
    is_detached: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum State {
    /// The sockets carry the flow, and the programs may take it at any moment.
    Offered,
    /// The programs carry the flow. Whatever a TCP socket still holds or sends is void.
    Carried,
    /// The peers have ended a TCP connection that the programs carried.
    Closed,
    /// The sockets keep the flow.
    Withdrawn,
}

/// What the programs have seen of a TCP peer.
#[derive(Clone, Copy)]
pub struct Peer {
    /// The length of its stream so far.
    pub bytes: u64,
    pub last_heard: Duration,
    pub was_first_to_finish: bool,
    pub has_reset: bool,
    /// Whether it has yet to acknowledge something that it was sent.
    pub owes_ack: bool,
    pub has_shut_window: bool,
}

/// A flow whose process has died.
pub struct Orphan {
    pub entry: Entry,
    pub note: Vec<u8>,
    /// The time since the flow was offered.
    pub age: Duration,
}

impl Entry {
    /// Offers a TCP connection, whose relay must go on until the state changes. `added` is how much
    /// longer the client's stream is on the backend's leg than on its own.
    pub fn offer_tcp(
        table: &Arc<Table>,
        offer: &Offer<'_>,
        added: i32,
        max_rtt: Duration,
    ) -> Result<Self, Refusal> {
        check_addresses(offer.endpoints)?;
        let scales = socket::compare(offer.sockets, max_rtt)?;
        let entry = Self::claim(table, offer, libc::IPPROTO_TCP)?;
        for ((leg, scales), added) in entry.flow().legs.iter().zip(scales).zip([added, 0]) {
            leg.added.store(added, Relaxed);
            leg.scale.store(scales.peer.into(), Relaxed);
            leg.our_scale.store(scales.ours.into(), Relaxed);
        }
        entry.publish(offer.note)
    }

    /// Offers a UDP flow. Its sockets go on receiving what the programs leave to them.
    pub fn offer_udp(table: &Arc<Table>, offer: &Offer<'_>) -> Result<Self, Refusal> {
        check_addresses(offer.endpoints)?;
        let entry = Self::claim(table, offer, libc::IPPROTO_UDP)?;
        for (leg, endpoints) in entry.flow().legs.iter().zip(offer.endpoints) {
            leg.mtu
                .store(socket::path_mtu(endpoints).unwrap_or(0), Relaxed);
        }
        entry.publish(offer.note)
    }

    /// Leaves the flow as it is, and returns the index by which to [`resume`](Self::resume) it.
    pub fn detach(mut self) -> u32 {
        self.is_detached = true;
        self.flow().process.store(IN_TRANSIT, SeqCst);
        self.index
    }

    /// Takes over a record that was detached, or whose process has died.
    pub fn resume(table: &Arc<Table>, index: u32, owner: u64) -> Option<Self> {
        let flow = table.flows.get(index as usize)?;
        let take = |old| (old != NO_PROCESS && old != table.process).then_some(table.process);
        flow.process.fetch_update(SeqCst, SeqCst, take).ok()?;
        flow.owner.store(owner, SeqCst);
        Some(Self {
            table: table.clone(),
            index,
            is_detached: false,
        })
    }

    /// Takes over a record whose process has died. It is freed unless the programs had its flow.
    pub fn orphan(table: &Arc<Table>, index: u32) -> Option<Orphan> {
        let entry = Self::resume(table, index, 0)?;
        entry.withdraw_offer();
        let is_aborted = entry.flow().state.load(SeqCst) == state::ABORTED;
        if is_aborted || entry.state() == State::Withdrawn {
            return None;
        }
        let offered = Duration::from_nanos(entry.flow().offered_ns.load(Relaxed));
        Some(Orphan {
            note: table.note(index)?,
            age: now().saturating_sub(offered),
            entry,
        })
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn state(&self) -> State {
        let legs = || self.flow().legs.iter();
        let has_closed = || {
            legs().any(|leg| leg.has(flag::SENT_RESET))
                || legs().all(|leg| leg.has(flag::FIN_WAS_ACKED))
        };
        match self.flow().state.load(SeqCst) {
            state::OFFERED => State::Offered,
            state::CARRIED => State::Carried,
            state::CLOSED | state::ABORTED => State::Closed,
            // A new connection on the same ports makes the programs let go of a closed one.
            _ if has_closed() => State::Closed,
            _ => State::Withdrawn,
        }
    }

    /// Keeps the flow with the sockets, unless the programs have taken it already.
    pub fn withdraw_offer(&self) -> bool {
        self.flow().change_state(state::OFFERED, state::WITHDRAWN)
    }

    /// Stops the programs from forwarding a flow. A TCP connection cannot go on after that.
    pub fn withdraw(&self) {
        self.withdraw_offer();
        self.flow().change_state(state::CARRIED, state::WITHDRAWN);
    }

    /// Stops a carried TCP connection. Closing its sockets then resets the peers.
    pub fn abort(&self, sockets: [BorrowedFd<'_>; 2]) {
        if self.flow().change_state(state::CARRIED, state::ABORTED) {
            for (side, socket) in sockets.into_iter().enumerate() {
                let _ = socket::reconnect(socket, self.endpoints(side));
            }
        }
    }

    /// Whether the programs have seen each TCP socket send, and its peer answer on the same device.
    /// They do not if NAT changes a leg's packets, or if those use a device that they are not on.
    pub fn sees_both_legs(&self) -> bool {
        self.flow().legs.iter().all(|leg| leg.has(flag::SEEN_IN))
    }

    /// Whether the programs keep a TCP peer from sending, or did so at the switch. It goes on only
    /// once it is sent a segment, so call [`update_window`](Self::update_window).
    pub fn is_held(&self, side: usize) -> bool {
        self.leg(side).has(flag::IS_HELD)
    }

    /// Tells a TCP peer its present window, through our socket to it.
    pub fn update_window(&self, side: usize, socket: BorrowedFd<'_>) {
        self.leg(side).request.store(request::WINDOW_UPDATE, SeqCst);
        // The peer's own window probe does the same, only later.
        let _ = socket::send_probe(socket);
    }

    pub fn last_active(&self) -> Duration {
        Duration::from_nanos(self.flow().active_ns.load(Relaxed))
    }

    pub fn endpoints(&self, side: usize) -> Endpoints {
        Endpoints::of_key(&self.leg(side).key())
    }

    pub fn peer(&self, side: usize) -> Peer {
        let leg = self.leg(side);
        Peer {
            bytes: leg.bytes.load(Relaxed),
            last_heard: Duration::from_nanos(leg.heard_ns.load(Relaxed)),
            was_first_to_finish: leg.has(flag::SENT_FIRST_FIN),
            has_reset: leg.has(flag::SENT_RESET),
            owes_ack: leg.has(flag::OWES_ACK),
            has_shut_window: leg.has(flag::WINDOW_IS_SHUT),
        }
    }

    /// Whether the programs have asked for a [`probe`](Self::probe) since the last one.
    pub fn needs_probe(&self, side: usize) -> bool {
        self.leg(side).needs_probe.load(Relaxed) != 0
    }

    /// Sends a keepalive probe to a peer of a carried TCP connection, through our socket to it. The
    /// programs learn from it which device now leads to that peer.
    pub fn probe(&self, side: usize, socket: BorrowedFd<'_>) {
        let leg = self.leg(side);
        leg.needs_probe.store(0, Relaxed);
        leg.request.store(request::KEEPALIVE_PROBE, SeqCst);
        // A probe that cannot be sent counts as one that is not answered.
        let _ = socket::reconnect(socket, self.endpoints(side));
        let _ = socket::send_probe(socket);
    }

    /// Returns the datagrams and bytes that were forwarded from a UDP peer since the last call.
    pub fn take_counts(&self, side: usize) -> (u64, u64) {
        let leg = self.leg(side);
        let (datagrams, bytes) = (leg.datagrams.load(Relaxed), leg.bytes.load(Relaxed));
        (
            datagrams.saturating_sub(leg.counted_datagrams.swap(datagrams, Relaxed)),
            bytes.saturating_sub(leg.counted_bytes.swap(bytes, Relaxed)),
        )
    }

    /// The bytes from a UDP peer that [`take_counts`](Self::take_counts) has yet to return.
    pub fn uncounted_bytes(&self, side: usize) -> u64 {
        let leg = self.leg(side);
        let counted = leg.counted_bytes.load(Relaxed);
        leg.bytes.load(Relaxed).saturating_sub(counted)
    }

    fn claim(table: &Arc<Table>, offer: &Offer<'_>, protocol: i32) -> Result<Self, Refusal> {
        let entry = Self {
            index: table.claim().ok_or(Refusal::Full)?,
            table: table.clone(),
            is_detached: false,
        };
        let flow = entry.flow();
        flow.owner.store(offer.owner, Relaxed);
        for time in [&flow.offered_ns, &flow.active_ns] {
            time.store(now().as_nanos() as u64, Relaxed);
        }
        for ((leg, endpoints), socket) in flow.legs.iter().zip(offer.endpoints).zip(offer.sockets) {
            leg.reset(&endpoints.to_key(protocol));
            let cookie = sockopt::socket_cookie(socket).or(Err(Refusal::Closing))?;
            leg.cookie.store(cookie, Relaxed);
        }
        Ok(entry)
    }

    fn publish(self, note: &[u8]) -> Result<Self, Refusal> {
        self.table.publish(self.index, note)?;
        // The programs ignore a free record, so they see both keys appear at once.
        self.flow().state.store(state::OFFERED, SeqCst);
        Ok(self)
    }

    fn flow(&self) -> &Flow {
        &self.table.flows[self.index as usize]
    }

    fn leg(&self, side: usize) -> &Leg {
        &self.flow().legs[side]
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if !self.is_detached {
            self.withdraw();
            self.table.release(self.index);
        }
    }
}

fn check_addresses(endpoints: [Endpoints; 2]) -> Result<(), Refusal> {
    let [client, backend] = endpoints;
    let addresses = [client.remote, client.local, backend.local, backend.remote];
    // A key names no device, so it cannot tell equal link-local addresses apart.
    let is_unusable = |address: &SocketAddr| match address.ip() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => true,
        ip => ip.is_unspecified() || ip.is_multicast(),
    };
    if addresses.iter().any(is_unusable) {
        return Err(Refusal::Path);
    }
    let is_foreign = |address: &SocketAddr| address.is_ipv4() != client.remote.is_ipv4();
    if addresses.iter().any(is_foreign) {
        return Err(Refusal::Family);
    }
    Ok(())
}

pub(crate) fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}
