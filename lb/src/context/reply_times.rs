//! How soon backends have replied, which tells whether a worker's pause would be noticed.

use std::time::Duration;

/// A reply is quick if a worker's pauses would add a large part to its time.
const QUICK: Duration = Duration::from_micros(500);

#[derive(Default)]
pub(crate) struct ReplyTimes {
    quick: usize,
    slow: usize,
}

impl ReplyTimes {
    /// Counts the time from reading a request until reading the start of its reply.
    pub(crate) fn add(&mut self, time: Duration) {
        if time < QUICK {
            self.quick += 1;
        } else {
            self.slow += 1;
        }
    }

    pub(crate) fn are_mostly_quick(&self) -> bool {
        self.quick > self.slow
    }
}
