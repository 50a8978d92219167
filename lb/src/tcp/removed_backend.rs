//! Finding out soon that a backend which has left its pool is dead.
//!
//! Such a backend keeps its connections, but it has often lost its address too, and then sends no
//! reset. Keepalive would take minutes to give it up.

use std::time::Duration;

use super::relay::Relay;
use crate::context::Context;
use crate::io::{Io, Syscalls};
use crate::side::Side;
use crate::time::Time;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the backend may leave a segment unanswered. On a LAN that is four retransmissions.
pub(super) const MAX_SILENCE: Duration = Duration::from_secs(4);

/// Checks that a removed backend acknowledges what it is sent. An idle connection is not checked.
pub(super) struct RemovedBackendCheck {
    last_check: Time,
    had_bytes_in_flight: bool,
    /// The first check that found a segment unanswered, if the backend has been silent since.
    unanswered_since: Option<Time>,
}

impl RemovedBackendCheck {
    pub(super) fn new(now: Time) -> Self {
        Self {
            last_check: now,
            had_bytes_in_flight: true,
            unanswered_since: None,
        }
    }

    pub(super) fn deadline(&self, relay: &Relay) -> Time {
        if self.had_bytes_in_flight || relay.last_active >= self.last_check {
            self.last_check + CHECK_INTERVAL
        } else {
            Time::NEVER
        }
    }

    /// Returns true once the backend counts as dead, and the client has received all that it sent.
    pub(super) fn handle_timeout<I: Io>(&mut self, cx: &mut Context<I>, relay: &Relay) -> bool {
        let now = cx.now;
        if now < self.deadline(relay) {
            return false;
        }
        self.last_check = now;
        let (Some(client), Some(backend)) = (relay.fd(Side::Client), relay.fd(Side::Backend))
        else {
            return false;
        };
        let queue = cx.io.syscalls().send_queue(backend);
        self.had_bytes_in_flight = queue.pending || relay.has_unsent(Side::Backend);
        let is_still_silent = |&since: &Time| queue.since_last_ack >= now.since(since);
        let earlier = self.unanswered_since.filter(is_still_silent);
        let since = earlier.or(queue.awaits_answer.then_some(now));
        self.unanswered_since = since.filter(|_| queue.pending);
        self.unanswered_since
            .is_some_and(|since| now >= since + MAX_SILENCE)
            && !relay.has_unsent(Side::Client)
            && !cx.io.syscalls().has_unacknowledged(client)
    }
}
