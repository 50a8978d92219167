//! The timetable of a fixed-rate run.

use super::Nanos;

/// Schedules when each operation should start, however late the earlier ones were. A backlog takes
/// no memory, since it only means that the next start time is in the past.
pub(super) struct Pacer {
    origin: Nanos,
    interval: f64,
    taken: u64,
}

impl Pacer {
    pub(super) fn new(origin: Nanos, interval: f64) -> Self {
        Self {
            origin,
            interval,
            taken: 0,
        }
    }

    pub(super) fn next_turn(&self) -> Nanos {
        self.origin + (self.taken as f64 * self.interval) as Nanos
    }

    pub(super) fn take(&mut self) {
        self.taken += 1;
    }

    /// Skips the operations that were due before `time`, and returns how many there were.
    pub(super) fn skip_to(&mut self, time: Nanos) -> u64 {
        let turns = (time.saturating_sub(self.origin) as f64 / self.interval).ceil() as u64;
        let skipped = turns.saturating_sub(self.taken);
        self.taken += skipped;
        skipped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_do_not_drift_and_skipped_ones_are_counted() {
        let mut pacer = Pacer::new(1000, 2.5);
        for _ in 0..4 {
            pacer.take();
        }
        assert_eq!(pacer.next_turn(), 1010);
        assert_eq!(pacer.skip_to(1005), 0);
        assert_eq!(pacer.skip_to(1020), 4);
        assert_eq!(pacer.next_turn(), 1020);
    }
}
