//! Deciding when an established connection is over.

use std::time::Duration;

use super::relay::Relay;
use crate::context::Context;
use crate::io::{Io, Syscalls};
use crate::report::CloseReason;
use crate::side::Side;
use crate::snapshot::Listener;
use crate::stats::TcpError;
use crate::time::Time;

/// How often a half-closed or stalled connection is checked.
const POLL: Duration = Duration::from_secs(1);

/// The timeout for a peer that keeps sending after the other peer has gone, and does not read the
/// last bytes that we have for it.
const WRITER_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns why the connection should close now, if its FINs or errors say so.
pub(super) fn should_close<I: Io>(cx: &mut Context<I>, relay: &mut Relay) -> Option<CloseReason> {
    let Some(fault) = relay.fault else {
        let done = Side::BOTH.iter().all(|&side| relay.is_drained(side));
        let closed_by = relay.first_fin.filter(|_| done)?;
        // Keep the sockets open until all data is acknowledged. The kernel drops an orphaned
        // socket, with its unsent data, if the peer does not read for some minutes.
        let is_unacknowledged = |side| relay.awaits_acknowledgement(cx, side);
        if Side::BOTH.into_iter().any(is_unacknowledged) {
            relay.linger(cx);
            return None;
        }
        return Some(CloseReason::Closed(closed_by));
    };
    // A reset discards whatever has not been acknowledged, so wait for the last bytes to arrive.
    let owed = |side: Side| {
        let mut in_kernel = relay.fd(side).into_iter();
        !relay.is_broken(side)
            && (!relay.is_drained(side.other())
                || in_kernel.any(|fd| cx.io.syscalls().has_unacknowledged(fd)))
    };
    (!Side::BOTH.into_iter().any(owed)).then_some(CloseReason::Failed(fault))
}

/// Returns the timeout that has expired, if any. Call it when the connection's timer fires.
pub(super) fn timeout<I: Io>(
    cx: &mut Context<I>,
    relay: &mut Relay,
    listener: &Listener,
) -> Option<TcpError> {
    relay.check_unread_sockets(cx);
    let now = cx.now;
    let overdue = |relay: &Relay, span: Duration| now >= relay.silent_since() + span;
    if !timeouts(relay, listener).any(|(span, _)| overdue(relay, span)) {
        return None;
    }
    // The connection is not idle if the kernel is still sending our earlier writes to a slow
    // reader.
    let mut undelivered = false;
    for side in Side::BOTH {
        let Some(fd) = relay.fd(side).filter(|_| !relay.is_broken(side)) else {
            continue;
        };
        let queue = cx.io.syscalls().send_queue(fd);
        relay.last_active = relay.last_active.max(now.before(queue.since_last_sent));
        undelivered |= queue.pending || relay.has_unsent(side);
    }
    let expired = timeouts(relay, listener).filter(|&(span, _)| overdue(relay, span));
    // Time spent waiting for a slow reader does not count towards the half-close timeout.
    let mut faults = expired.map(|(_, fault)| fault);
    faults.find(|&fault| fault != TcpError::HalfCloseTimeout || !undelivered)
}

/// Returns when the connection must be checked next.
pub(super) fn deadline(now: Time, relay: &Relay, listener: &Listener) -> Time {
    let poll = if relay.fault.is_some() || relay.is_lingering() {
        // Poll, since no event reports an acknowledgement.
        now + (now.since(relay.last_active) / 4).clamp(Duration::from_millis(1), POLL)
    } else if relay.first_fin.is_some() || relay.is_stalled() {
        now + POLL
    } else {
        Time::NEVER
    };
    let expiries =
        timeouts(relay, listener).map(|(span, fault)| (relay.silent_since() + span, fault));
    let waived = |&(at, fault): &(Time, TcpError)| at <= now && fault == TcpError::HalfCloseTimeout;
    expiries
        .filter(|expiry| !waived(expiry))
        .fold(poll, |next, (at, _)| next.min(at))
}

/// Returns the timeouts that apply in the connection's present state, each with its error.
fn timeouts(
    relay: &Relay,
    listener: &Listener,
) -> impl Iterator<Item = (Duration, TcpError)> + use<> {
    let idle = listener.idle_timeout.zip(Some(TcpError::IdleTimeout));
    let timeout = listener.half_close_timeout;
    let closing = match relay.fault {
        Some(fault) if relay.discarded_bytes => Some((timeout.min(WRITER_TIMEOUT), fault)),
        Some(fault) => Some((timeout, fault)),
        None if relay.first_fin.is_some() => Some((timeout, TcpError::HalfCloseTimeout)),
        None => None,
    };
    [idle, closing].into_iter().flatten()
}
