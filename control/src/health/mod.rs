//! Active health checks: one task for each different probe, on a thread that forwards nothing.

mod agent;
mod checker;
mod command;
mod dns;
mod endpoint;
mod excerpt;
mod http;
mod io;
mod mysql;
mod postgresql;
mod probe;
mod queue;
mod redis;
mod smtp;
mod sys;
mod tls;

use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use ringway_config::schema::Check;

pub(crate) use self::agent::{AgentQuestion, AgentState, SharedAgentState};
pub(crate) use self::checker::{Checker, Subscription};
pub(crate) use self::command::kill_commands;
pub(crate) use self::endpoint::Endpoint;
pub(crate) use self::probe::Probe;

/// What the probes of one backend have found. It outlives a change of the check's settings.
#[derive(Debug)]
pub(crate) struct Health(Mutex<ProbeState>);

#[derive(Clone, Debug, Default)]
pub(crate) struct ProbeState {
    /// Whether the backend is up. `None` until the first probe has ended.
    pub(crate) up: Option<bool>,
    pub(crate) passed: u64,
    pub(crate) failed: u64,
    pub(crate) last_failure: Option<(SystemTime, String)>,
    /// The number of consecutive results that disagree with `up`.
    streak: u32,
}

impl Health {
    /// Starts with the verdict `up`. A backend that was serving before it had a check starts as up.
    pub(crate) fn starting_at(up: Option<bool>) -> Self {
        Self(Mutex::new(ProbeState {
            up,
            ..ProbeState::default()
        }))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, ProbeState> {
        self.0.lock()
    }
}

impl ProbeState {
    /// Returns the time to the next probe.
    fn interval(&self, check: &Check) -> Duration {
        let special = match self.up {
            _ if self.streak > 0 => check.interval_changing.value(),
            Some(false) => check.interval_down.value(),
            _ => None,
        };
        special.unwrap_or(check.interval)
    }

    /// Counts a probe's result. Returns whether the verdict changed.
    fn record(&mut self, result: Result<(), String>, rise: u32, fall: u32) -> bool {
        let passed = result.is_ok();
        match result {
            Ok(()) => self.passed += 1,
            Err(reason) => {
                self.failed += 1;
                self.last_failure = Some((SystemTime::now(), reason));
            }
        }
        self.streak = if self.up == Some(passed) {
            0
        } else {
            self.streak + 1
        };
        let threshold = if passed { rise } else { fall };
        let changed = self.up.is_none() || self.streak >= threshold;
        if changed {
            self.up = Some(passed);
            self.streak = 0;
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_probe_decides_and_later_ones_need_a_streak() {
        let mut state = ProbeState::default();
        let verdicts = "+--+---+-++".chars().map(|probe| {
            state.record(
                if probe == '+' {
                    Ok(())
                } else {
                    Err("no".into())
                },
                2,
                3,
            );
            if state.up == Some(true) { 'U' } else { 'd' }
        });
        assert_eq!(verdicts.collect::<String>(), "UUUUUUddddU");
    }
}
