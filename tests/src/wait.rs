//! Waiting for conditions.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// How long anything that should happen may take. Only a failing test waits this long.
pub const TIMEOUT: Duration = secs(20);

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(TIMEOUT, what, condition);
}

#[track_caller]
pub fn within(time: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < time, "waited in vain until {what}");
        pause(started);
    }
}

#[track_caller]
pub fn eventually_eq<T: Debug + PartialEq<U>, U: Debug>(
    what: &str,
    mut read: impl FnMut() -> T,
    expected: U,
) {
    let started = Instant::now();
    loop {
        let value = read();
        if value == expected {
            return;
        }
        assert!(
            started.elapsed() < TIMEOUT,
            "{what} is {value:?}, not {expected:?}"
        );
        pause(started);
    }
}

/// Repeats `step` for a time, to show that something goes on, or never happens.
pub fn throughout(time: Duration, mut step: impl FnMut()) {
    let started = Instant::now();
    while started.elapsed() < time {
        step();
        thread::sleep(millis(25));
    }
    step();
}

fn pause(started: Instant) {
    thread::sleep((started.elapsed() / 4).clamp(millis(2), millis(50)));
}
