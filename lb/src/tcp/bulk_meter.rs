//! Whether a direction carries a bulk transfer: one so long and fast that a millisecond's delay is
//! little to it.

use std::time::Duration;

/// The rate, in bytes per microsecond, below which a millisecond gathers no more than one read.
const MIN_RATE: u32 = if cfg!(test) { 1 } else { 64 };
/// How far a direction must get ahead of that rate. The simulator's streams are short.
const MIN_SURPLUS: u32 = if cfg!(test) { 100_000 } else { 16 << 20 };

/// A leaky bucket of the bytes read. The relay empties it whenever the other side speaks, so an
/// exchange of requests and replies does not add up.
#[derive(Clone, Copy, Default)]
pub(super) struct BulkMeter {
    surplus: u32,
}

impl BulkMeter {
    /// Records a read that came `gap` after the last.
    pub(super) fn record(&mut self, len: usize, gap: Duration) {
        let leaked = u32::try_from(gap.as_micros() * u128::from(MIN_RATE)).unwrap_or(u32::MAX);
        let surplus = (self.surplus + len as u32).saturating_sub(leaked);
        self.surplus = surplus.min(2 * MIN_SURPLUS);
    }

    pub(super) fn is_bulk(self) -> bool {
        self.surplus >= MIN_SURPLUS
    }

    /// Ends the bulk transfer, unless the next read keeps up its rate.
    pub(super) fn pause(&mut self) {
        self.surplus = self.surplus.min(MIN_SURPLUS - 1);
    }
}
