//! Watching a connection that the kernel carries, for its end, its timeouts and a vanished peer.
//!
//! Its sockets see no packets, so all of this rests on what the programs note. They send an event
//! when the connection closes. The rest is found by looking once in each [`CHECK_INTERVAL`].

use std::os::fd::AsFd;
use std::time::Duration;

use ringway_offload::{Entry, Peer, State, socket};

use super::relay::Relay;
use super::removed_backend;
use crate::io::{Fd, KeepaliveConfig};
use crate::offload::{CHECK_INTERVAL, Counted, time_of};
use crate::report::CloseReason;
use crate::side::Side;
use crate::snapshot::Listener;
use crate::stats::TcpError;
use crate::time::Time;

/// How long a peer may leave data unacknowledged without `keepalive`. It is about what Linux allows.
const RETRANSMISSION_TIMEOUT: Duration = Duration::from_mins(15);

pub(super) struct Carried {
    pub(super) entry: Entry,
    /// The length of the client's PROXY header, which is no payload.
    header_len: u32,
    next_check: Time,
    /// When each peer was sent the first of the probes that it has not answered.
    probed_since: [Option<Time>; 2],
    _counted: Counted,
}

impl Carried {
    pub(super) fn new(entry: Entry, header_len: u32, relay: &Relay, counted: Counted) -> Self {
        for (side, fd) in relay.sockets().into_iter().enumerate() {
            socket::silence(fd.as_fd());
            if entry.is_held(side) {
                entry.update_window(side, fd.as_fd());
            }
        }
        Self {
            entry,
            header_len,
            next_check: Time::default(),
            probed_since: [None; 2],
            _counted: counted,
        }
    }

    /// Returns why the connection should close now, if it should.
    pub(super) fn advance(
        &mut self,
        now: Time,
        relay: &mut Relay,
        listener: &Listener,
        is_backend_removed: bool,
    ) -> Option<CloseReason> {
        // The state is read first, so that the counts of a closed connection are final.
        let state = self.entry.state();
        self.update(relay);
        if state != State::Carried {
            return Some(self.close_reason(relay));
        }
        let mut timeouts = self.timeouts(relay, listener);
        if let Some((_, fault)) = timeouts.find(|&(at, _)| at <= now) {
            return Some(CloseReason::Failed(fault));
        }
        if now < self.next_check {
            return None;
        }
        self.next_check = now + CHECK_INTERVAL;
        let [client, backend] = relay.sockets();
        let quiet = listener.keepalive;
        if self.has_vanished(now, Side::Client, client, quiet, false) {
            return Some(CloseReason::Failed(TcpError::ClientVanished));
        }
        self.has_vanished(now, Side::Backend, backend, quiet, is_backend_removed)
            .then_some(CloseReason::Failed(TcpError::BackendVanished))
    }

    pub(super) fn deadline(&self, relay: &Relay, listener: &Listener) -> Time {
        let timeouts = self.timeouts(relay, listener);
        timeouts.fold(self.next_check, |next, (at, _)| next.min(at))
    }

    /// Stops the forwarding, so that closing the sockets resets any peer that is still connected.
    pub(super) fn end(&self, relay: &mut Relay) {
        let [client, backend] = relay.sockets();
        self.entry.abort([client.as_fd(), backend.as_fd()]);
        self.update(relay);
    }

    /// The payload that a peer has sent, before the switch and since.
    pub(super) fn bytes_from(&self, side: Side) -> u64 {
        let header_len = if side == Side::Client {
            self.header_len
        } else {
            0
        };
        self.peer(side).bytes.saturating_sub(header_len.into())
    }

    pub(super) fn last_active(&self) -> Time {
        time_of(self.entry.last_active())
    }

    pub(super) fn first_fin(&self) -> Option<Side> {
        let mut sides = Side::BOTH.into_iter();
        sides.find(|&side| self.peer(side).was_first_to_finish)
    }

    fn update(&self, relay: &mut Relay) {
        for side in Side::BOTH {
            relay.count_offloaded(side.outward(), self.bytes_from(side));
        }
        relay.last_active = relay.last_active.max(self.last_active());
        relay.first_fin = self.first_fin();
    }

    fn close_reason(&self, relay: &Relay) -> CloseReason {
        match relay.first_fin {
            _ if self.peer(Side::Client).has_reset => CloseReason::Failed(TcpError::ClientReset),
            Some(side) if !self.peer(Side::Backend).has_reset => CloseReason::Closed(side),
            _ => CloseReason::Failed(TcpError::BackendReset),
        }
    }

    /// Returns when each timeout that applies would expire, with its error.
    fn timeouts(
        &self,
        relay: &Relay,
        listener: &Listener,
    ) -> impl Iterator<Item = (Time, TcpError)> + use<> {
        // Time spent waiting for a slow reader does not count towards the half-close timeout.
        let is_slow = |side| self.peer(side).owes_ack || self.peer(side).has_shut_window;
        let is_half_closed = relay.first_fin.is_some() && !Side::BOTH.into_iter().any(is_slow);
        let half_close = is_half_closed.then_some(listener.half_close_timeout);
        let timeouts = [
            listener.idle_timeout.zip(Some(TcpError::IdleTimeout)),
            half_close.zip(Some(TcpError::HalfCloseTimeout)),
        ];
        let since = relay.last_active;
        let timeouts = timeouts.into_iter().flatten();
        timeouts.map(move |(span, fault)| (since + span, fault))
    }

    /// Probes a peer if that is due. Returns whether it has ignored its probes for too long.
    fn has_vanished(
        &mut self,
        now: Time,
        side: Side,
        socket: Fd,
        keepalive: Option<Duration>,
        is_removed: bool,
    ) -> bool {
        let peer = self.peer(side);
        let heard = time_of(peer.last_heard);
        let silence = now.since(heard);
        let probed_since = &mut self.probed_since[side as usize];
        probed_since.take_if(|since| heard >= *since);
        // A peer that leaves data unacknowledged may only be behind another device now.
        let is_late = peer.owes_ack && silence >= CHECK_INTERVAL;
        let is_quiet = keepalive.is_some_and(|quiet| silence >= quiet);
        if !(is_late || is_quiet || self.entry.needs_probe(side as usize)) {
            return false;
        }
        self.entry.probe(side as usize, socket.as_fd());
        let unanswered = now.since(*probed_since.get_or_insert(now));
        let has_missed_keepalive = keepalive.is_some_and(|quiet| {
            let total = KeepaliveConfig::after(quiet).total();
            silence >= total && unanswered >= total.saturating_sub(quiet)
        });
        let patience = if is_removed {
            removed_backend::MAX_SILENCE
        } else {
            RETRANSMISSION_TIMEOUT
        };
        has_missed_keepalive || (peer.owes_ack && unanswered >= patience)
    }

    fn peer(&self, side: Side) -> Peer {
        self.entry.peer(side as usize)
    }
}
