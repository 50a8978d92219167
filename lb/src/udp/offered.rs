//! What a flow keeps of its offer to the kernel.

use ringway_offload::{Entry, State};

use crate::offload::{CHECK_INTERVAL, Counted};
use crate::stats::Direction;
use crate::time::Time;

/// A flow is offered after this many requests, if it has had a reply.
pub(super) const MIN_REQUESTS: u32 = 4;

/// An offer is withdrawn after this many checks that found the relay still at work both ways.
const MAX_BUSY_CHECKS: u8 = 3;

pub(super) struct Offload {
    pub(super) entry: Entry,
    /// Set once the programs have been seen to carry the flow.
    pub(super) counted: Option<Counted>,
    /// The table's count of route changes at the offer. The programs learn a flow's devices once.
    route_changes: u32,
    next_check: Time,
    busy_checks: u8,
    /// The flow's counts at the last of those checks, or at the offer.
    bytes: [u64; Direction::COUNT],
}

impl Offload {
    pub(super) fn new(entry: Entry, bytes: [u64; Direction::COUNT], now: Time) -> Self {
        Self {
            route_changes: entry.table().route_changes(),
            entry,
            counted: None,
            next_check: now + CHECK_INTERVAL,
            busy_checks: 0,
            bytes,
        }
    }

    /// Whether the programs have not taken the flow, and never will.
    pub(super) fn has_no_path(&mut self, now: Time, bytes: [u64; Direction::COUNT]) -> bool {
        if self.counted.is_some() {
            return false;
        }
        if now >= self.next_check && bytes.iter().zip(self.bytes).all(|(&new, old)| new > old) {
            self.next_check = now + CHECK_INTERVAL;
            self.busy_checks += 1;
            self.bytes = bytes;
        }
        self.busy_checks >= MAX_BUSY_CHECKS || self.entry.state() == State::Withdrawn
    }

    /// Whether the flow's packets may leave by other devices now.
    pub(super) fn is_outdated(&self) -> bool {
        self.entry.table().route_changes() != self.route_changes
            || self.counted.is_some() && self.entry.state() == State::Withdrawn
    }
}
