//! A worker's timers.

use std::collections::BTreeSet;

use crate::time::Time;

/// Holds at most one deadline for each connection, flow and port.
///
/// Traffic only ever makes a deadline later, so a timer is not moved: it fires early, and its owner
/// finds nothing due and arms it again. That keeps timers off the path of reads.
#[derive(Default)]
pub(crate) struct Timers(BTreeSet<(Time, TimerKey)>);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum TimerKey {
    Connection(u32),
    Flow(u32),
    Port(u32),
    /// The one timer that all TCP ports share while accepts are throttled.
    Throttle,
}

/// The deadline that is armed for one [`TimerKey`]. The timer's owner keeps it.
pub(crate) struct TimerHandle(Time);

impl Timers {
    /// Arms the timer to fire no later than `at`. An earlier deadline stays.
    pub(crate) fn arm(&mut self, owner: TimerKey, timer: &mut TimerHandle, at: Time) {
        if at < timer.0 {
            self.clear(owner, timer);
            self.0.insert((at, owner));
            timer.0 = at;
        }
    }

    /// Disarms the timer. The owner must do this when it fires, and before its slot is freed.
    pub(crate) fn clear(&mut self, owner: TimerKey, timer: &mut TimerHandle) {
        if timer.0 != Time::NEVER {
            self.0.remove(&(timer.0, owner));
            timer.0 = Time::NEVER;
        }
    }

    pub(crate) fn next(&self) -> Time {
        self.0.first().map_or(Time::NEVER, |&(at, _)| at)
    }

    pub(crate) fn pop_due(&mut self, now: Time) -> Option<TimerKey> {
        self.0.first().filter(|&&(at, _)| at <= now)?;
        self.0.pop_first().map(|(_, owner)| owner)
    }
}

impl Default for TimerHandle {
    fn default() -> Self {
        Self(Time::NEVER)
    }
}
