//! Backing off from backends to which the host has no source port left.
//!
//! `connect` searches the whole ephemeral range before it fails, which takes milliseconds. If every
//! waiting client repeated it, the worker would have no time for its other listeners.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;

use crate::time::Time;

/// The back-off grows by this much for each [`Path`] that is out of source ports. That bounds the
/// total time spent in failing connects.
const WAIT_PER_PATH: Duration = Duration::from_millis(100);
const MAX_WAIT: Duration = Duration::from_secs(1);

/// A source address (`None` if the kernel chooses it) and a destination. Each such pair has its own
/// supply of ephemeral TCP ports.
type Path = (Option<SocketAddr>, SocketAddr);

/// One worker's paths that were short of ports, each with the time of its next attempt.
#[derive(Default)]
pub(crate) struct PortShortages(HashMap<Path, Time>);

impl PortShortages {
    pub(crate) fn may_try(&mut self, path: Path, now: Time) -> bool {
        if self.0.is_empty() {
            return true;
        }
        if self.0.get(&path).is_some_and(|&next| now < next) {
            return false;
        }
        self.0.remove(&path);
        true
    }

    /// Records that an attempt has found no port.
    pub(crate) fn note(&mut self, path: Path, now: Time) {
        self.0.retain(|_, &mut next| now < next + WAIT_PER_PATH);
        let wait = WAIT_PER_PATH * (self.0.len() as u32 + 1);
        self.0.insert(path, now + wait.min(MAX_WAIT));
    }
}
