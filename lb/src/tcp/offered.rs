//! Watching a connection that the kernel may take at any moment, while its relay goes on.

use std::mem;
use std::os::fd::AsFd;
use std::time::Duration;

use ringway_offload::{Entry, State};

use super::relay::Relay;
use crate::offload::CHECK_INTERVAL;
use crate::stats::NotOffloaded;
use crate::time::Time;

/// An offer is withdrawn after this many checks that found the relay busy: the first number if the
/// programs do not see both legs, and the second if they find no moment to switch.
const MAX_UNSEEN_CHECKS: u8 = 2;
const MAX_BUSY_CHECKS: u8 = 16;

/// How often the programs get a chance to let go of a window that they hold.
const UPDATE_INTERVAL: Duration = Duration::from_millis(20);
/// How many updates follow a hold. The segment that ended it may have been lost, or have been a
/// retransmission, whose window a peer ignores.
const LAST_UPDATES: u8 = 3;

pub(super) struct Offered {
    pub(super) entry: Entry,
    next_check: Time,
    /// This is [`Time::NEVER`] while no window update is owed.
    next_update: Time,
    updates_owed: [u8; 2],
    busy_checks: u8,
    /// The relay's count at the last check.
    bytes: u64,
}

impl Offered {
    pub(super) fn new(entry: Entry, now: Time, relay: &Relay) -> Self {
        Self {
            entry,
            next_check: now + CHECK_INTERVAL,
            next_update: Time::NEVER,
            updates_owed: [0; 2],
            busy_checks: 0,
            bytes: relay.bytes.iter().sum(),
        }
    }

    /// Fails once the offer has come to nothing.
    pub(super) fn advance(&mut self, now: Time, relay: &Relay) -> Result<(), NotOffloaded> {
        match self.entry.state() {
            State::Withdrawn if relay.is_closing() => return Err(NotOffloaded::Closing),
            State::Withdrawn => return Err(NotOffloaded::Path),
            State::Offered | State::Carried | State::Closed => {}
        }
        self.update_windows(now, relay);
        if now < self.next_check {
            return Ok(());
        }
        self.next_check = now + CHECK_INTERVAL;
        let total = relay.bytes.iter().sum();
        let is_busy = mem::replace(&mut self.bytes, total) != total;
        self.busy_checks = self.busy_checks.saturating_add(is_busy.into());
        let (cause, limit) = if self.entry.sees_both_legs() {
            (NotOffloaded::Busy, MAX_BUSY_CHECKS)
        } else {
            (NotOffloaded::Path, MAX_UNSEEN_CHECKS)
        };
        if self.busy_checks >= limit && self.entry.withdraw_offer() {
            return Err(cause);
        }
        Ok(())
    }

    pub(super) fn deadline(&self) -> Time {
        self.next_check.min(self.next_update)
    }

    fn update_windows(&mut self, now: Time, relay: &Relay) {
        let is_due = now >= self.next_update;
        for (side, socket) in relay.sockets().into_iter().enumerate() {
            let owed = &mut self.updates_owed[side];
            if self.entry.is_held(side) {
                *owed = 1 + LAST_UPDATES;
            }
            if is_due && *owed > 0 {
                *owed -= 1;
                self.entry.update_window(side, socket.as_fd());
            }
        }
        if self.updates_owed == [0; 2] {
            self.next_update = Time::NEVER;
        } else if is_due || self.next_update == Time::NEVER {
            self.next_update = now + UPDATE_INTERVAL;
        }
    }
}
