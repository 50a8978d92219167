//! Extends timeouts while a sender is silent because of our own backpressure.
//!
//! While a relay does not read, its full receive buffer may drop a segment or refuse window probes,
//! and the sender doubles its retransmission timeout each time. After reading resumes, the sender
//! can therefore stay silent for as long again.

use std::time::Duration;

use crate::time::Time;

/// `TCP_RTO_MAX`: a sender backs off no further.
const MAX_BACKOFF: Duration = Duration::from_secs(120);

pub(super) struct SenderBackoff {
    /// When the current stall began, or [`Time::NEVER`] if there is none.
    stalled_since: Time,
    ends: Time,
}

impl SenderBackoff {
    /// Starts in a stall, since a client is not read until there is a backend.
    pub(super) fn new(now: Time) -> Self {
        Self {
            stalled_since: now,
            ends: Time::default(),
        }
    }

    pub(super) fn begin_stall(&mut self, now: Time) {
        self.stalled_since = self.stalled_since.min(now);
    }

    /// Ends a stall, and allows the sender to stay silent for as long again. Stalls in close
    /// succession add up, since the receive window may stay closed between them.
    pub(super) fn end_stall(&mut self, now: Time) {
        let began = std::mem::replace(&mut self.stalled_since, Time::NEVER);
        if began != Time::NEVER {
            let backoff = self.ends.since(began) + now.since(began);
            self.ends = now + backoff.min(MAX_BACKOFF);
        }
    }

    /// The time by which a sender that backed off during our stalls must have retransmitted.
    pub(super) fn ends(&self) -> Time {
        self.ends
    }
}
