//! Passive health: ejecting a backend that has failed several clients in a row.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use std::time::Duration;

use crate::time::Time;

/// How many further ports of one backend can have failures on record at once.
const PORT_RECORDS: usize = 128;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct PassiveHealth {
    pub fall: u32,
    pub duration: Duration,
}

/// The stage of serving a client at which a backend succeeds or fails.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Step {
    /// Accepting the TCP connection, including its TLS handshake.
    Connect,
    /// Answering on the connection or flow, or at least not resetting it.
    Answer,
}

/// The failures of one backend over one protocol. They are kept by port, because a backend that
/// takes the client's port may have only some ports of a range open.
#[derive(Default)]
pub(super) struct Failures {
    /// The record of the first port that was dialled. Most backends have no other.
    first: PortFailures,
    /// The records of further ports, indexed by port modulo the length, so that no lock is needed.
    others: OnceLock<Box<[PortFailures]>>,
    last_failure: AtomicU64,
}

#[derive(Default)]
struct PortFailures {
    /// The backend's port, or 0 while the record is unused.
    port: AtomicU16,
    /// Failures in a row, by [`Step`].
    counts: [AtomicU32; 2],
    ejected_until: AtomicU64,
}

impl Failures {
    pub(super) fn in_a_row(&self, port: u16) -> u32 {
        self.find(port).map_or(0, PortFailures::in_a_row)
    }

    pub(super) fn ejected_until(&self, port: u16) -> Time {
        self.find(port).map(PortFailures::until).unwrap_or_default()
    }

    /// Returns the count of consecutive failures and the time when the ejection ends, or `None` if
    /// failures are tracked for several ports.
    pub(super) fn of_only_port(&self) -> Option<(u32, Time)> {
        let is_only = self.others.get().is_none();
        is_only.then(|| (self.first.in_a_row(), self.first.until()))
    }

    /// Returns the count of consecutive failures and the time of the last one, if the last client
    /// has failed.
    pub(super) fn lately(&self) -> Option<(u32, Time)> {
        let (in_a_row, _) = self.of_only_port()?;
        let last = self.last_failure.load(Relaxed);
        (in_a_row > 0 && last > 0).then_some((in_a_row, Time(last)))
    }

    /// Restores what [`of_only_port`](Self::of_only_port) returned in another process.
    pub(super) fn restore(&self, in_a_row: u32, ejected_until: Time) {
        self.first.counts[Step::Connect as usize].store(in_a_row, Relaxed);
        self.first.ejected_until.store(ejected_until.0, Relaxed);
    }

    /// Counts a failure, and returns whether it began an ejection.
    pub(super) fn record_failure(
        &self,
        port: u16,
        step: Step,
        passive: Option<PassiveHealth>,
        now: Time,
    ) -> bool {
        let record = self.slot(port);
        if record.port.load(Relaxed) != port {
            // Keep another port's ejection, which matters more than this port's first failure.
            if now < record.until() {
                return false;
            }
            record.reuse_for(port);
        }
        record.counts[step as usize].fetch_add(1, Relaxed);
        self.last_failure.store(now.0, Relaxed);
        let Some(passive) = passive.filter(|passive| record.in_a_row() >= passive.fall) else {
            return false;
        };
        let until = now + passive.duration;
        Time(record.ejected_until.swap(until.0, Relaxed)) <= now
    }

    /// Forgets the failures at this step and before it.
    pub(super) fn record_success(&self, port: u16, step: Step, now: Time) {
        let record = self.slot(port);
        // Reading before writing keeps the cache line shared while the backend is healthy.
        if record.in_a_row() == 0 || record.port.load(Relaxed) != port {
            return;
        }
        for count in &record.counts[..=step as usize] {
            count.store(0, Relaxed);
        }
        if record.in_a_row() == 0 {
            record.ejected_until.fetch_min(now.0, Relaxed);
        }
    }

    fn find(&self, port: u16) -> Option<&PortFailures> {
        if [0, port].contains(&self.first.port.load(Relaxed)) {
            return Some(&self.first);
        }
        let record = &self.others.get()?[usize::from(port) % PORT_RECORDS];
        (record.port.load(Relaxed) == port).then_some(record)
    }

    /// Returns the record that this port maps to. Another port may hold it now.
    fn slot(&self, port: u16) -> &PortFailures {
        let claim = |owner: u16| (owner == 0).then_some(port);
        match self.first.port.fetch_update(Relaxed, Relaxed, claim) {
            Err(owner) if owner != port => {
                let unused = || (0..PORT_RECORDS).map(|_| PortFailures::default()).collect();
                &self.others.get_or_init(unused)[usize::from(port) % PORT_RECORDS]
            }
            _ => &self.first,
        }
    }
}

impl PortFailures {
    fn in_a_row(&self) -> u32 {
        let [connects, answers] = self.counts.each_ref().map(|count| count.load(Relaxed));
        connects.saturating_add(answers)
    }

    fn until(&self) -> Time {
        Time(self.ejected_until.load(Relaxed))
    }

    fn reuse_for(&self, port: u16) {
        self.port.store(port, Relaxed);
        self.ejected_until.store(0, Relaxed);
        for count in &self.counts {
            count.store(0, Relaxed);
        }
    }
}

impl Default for PassiveHealth {
    fn default() -> Self {
        Self {
            fall: 3,
            duration: Duration::from_secs(10),
        }
    }
}
