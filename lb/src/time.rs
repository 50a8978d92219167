//! The clock that the forwarding logic is handed.

use std::ops::Add;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Microseconds on the system's monotonic clock.
///
/// Unlike an `Instant` it is plain data: it fits an atomic, and a simulator can make one up.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Time(pub(crate) u64);

impl Time {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        let now = clock_gettime(ClockId::Monotonic);
        Self(now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1_000)
    }

    /// Returns the time since `earlier`, or zero if that is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.micros_since(earlier))
    }

    pub fn before(self, span: Duration) -> Self {
        self.minus_micros(micros(span))
    }

    /// Returns the first later time that is a whole number of `step`s.
    pub(crate) fn next_multiple_of(self, step: Duration) -> Self {
        Self((self.0 + 1).next_multiple_of(micros(step)))
    }

    pub(crate) fn micros_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    pub(crate) fn plus_micros(self, span: u64) -> Self {
        Self(self.0.saturating_add(span))
    }

    pub(crate) fn minus_micros(self, span: u64) -> Self {
        Self(self.0.saturating_sub(span))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        self.plus_micros(micros(span))
    }
}

pub(crate) fn micros(span: Duration) -> u64 {
    u64::try_from(span.as_micros()).unwrap_or(u64::MAX)
}
