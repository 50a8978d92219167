//! Finding a peer that has vanished.
//!
//! The kernel probes only while nothing is in flight, and otherwise retransmits for a quarter of an
//! hour. `TCP_USER_TIMEOUT` would shorten that, but also cuts off a live peer that has stopped
//! reading. So connections that carry traffic are looked at from here.

use std::time::Duration;

use super::relay::Relay;
use crate::context::Context;
use crate::io::{Io, KeepaliveConfig, Syscalls};
use crate::side::Side;
use crate::stats::TcpError;
use crate::time::Time;

/// The age at which keepalive is enabled. Most connections end sooner, and save the system calls.
const MIN_AGE: Duration = Duration::from_secs(1);

pub(super) struct Keepalive {
    last_check: Time,
    /// Whether keepalive is enabled on each [`Side`].
    enabled: [bool; 2],
    had_bytes_in_flight: bool,
}

impl Keepalive {
    pub(super) fn new(now: Time) -> Self {
        Self {
            last_check: now,
            enabled: [false; 2],
            had_bytes_in_flight: false,
        }
    }

    /// Makes the state of an adopted connection, which may have bytes in flight.
    pub(super) fn resumed(now: Time, enabled: [bool; 2]) -> Self {
        Self {
            last_check: now,
            enabled,
            had_bytes_in_flight: true,
        }
    }

    pub(super) fn is_enabled(&self, side: Side) -> bool {
        self.enabled[side as usize]
    }

    pub(super) fn deadline(&self, relay: &Relay, quiet: Duration) -> Time {
        let is_due = |side: Side| !self.enabled[side as usize] && relay.fd(side).is_some();
        if Side::BOTH.into_iter().any(is_due) {
            self.last_check + MIN_AGE
        } else if self.had_bytes_in_flight || relay.last_active >= self.last_check {
            self.last_check + quiet / 2
        } else {
            Time::NEVER
        }
    }

    /// Enables keepalive, and checks both peers. A peer is reported as vanished only once the other
    /// peer has received all bytes meant for it, or has vanished too.
    pub(super) fn handle_timeout<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        relay: &Relay,
        quiet: Duration,
    ) -> Option<TcpError> {
        if cx.now < self.deadline(relay, quiet) {
            return None;
        }
        self.last_check = cx.now;
        let config = KeepaliveConfig::after(quiet);
        let mut is_owed = [false; 2];
        let mut is_gone = [false; 2];
        for side in Side::BOTH {
            let Some(fd) = relay.fd(side) else { continue };
            if !std::mem::replace(&mut self.enabled[side as usize], true) {
                cx.io.syscalls().enable_keepalive(fd, config);
            }
            let queue = cx.io.syscalls().send_queue(fd);
            is_owed[side as usize] = queue.pending || relay.has_unsent(side);
            is_gone[side as usize] = queue.unanswered_for >= config.total();
        }
        let [client_is_owed, backend_is_owed] = is_owed;
        let [client_is_gone, backend_is_gone] = is_gone;
        self.had_bytes_in_flight = client_is_owed || backend_is_owed;
        if client_is_gone && (backend_is_gone || !backend_is_owed) {
            Some(TcpError::ClientVanished)
        } else {
            (backend_is_gone && !client_is_owed).then_some(TcpError::BackendVanished)
        }
    }
}
