//! The counters of one generator thread.

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use hdrhistogram::Histogram;

use super::Nanos;
use crate::report::format::{Datagrams, Errors, Latency, Outcome};

/// One thread's results. Work and latency count only within the window, and errors at any time.
pub(super) struct Tally {
    pub(super) window: Range<Nanos>,
    pub(super) operations: u64,
    pub(super) bytes: u64,
    pub(super) datagrams: Datagrams,
    pub(super) missed: u64,
    /// The share of the window in which the thread had work to do.
    pub(super) busy: f64,
    pub(super) first_error: Option<String>,
    errors: Errors,
    latency: Histogram<u64>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("closed before the whole reply came")]
    Closed,
    #[error("no reply in time")]
    Timeout,
    #[error("the reply is not what was sent")]
    Corrupt,
}

impl Tally {
    pub(super) fn new() -> Self {
        const HOUR: Nanos = 3600 * 1_000_000_000;
        Self {
            window: Nanos::MAX..Nanos::MAX,
            operations: 0,
            bytes: 0,
            datagrams: Datagrams::default(),
            missed: 0,
            busy: 0.0,
            first_error: None,
            errors: Errors::default(),
            latency: Histogram::new_with_max(HOUR, 3).expect("valid bounds"),
        }
    }

    pub(super) fn received(&mut self, bytes: usize, now: Nanos) {
        if self.window.contains(&now) {
            self.bytes += bytes as u64;
        }
    }

    pub(super) fn completed(&mut self, intended: Nanos, now: Nanos) {
        if self.window.contains(&now) {
            self.operations += 1;
        }
        self.waited(intended, now, 1);
    }

    /// Records latency for operations that were due within the window. Going by the due time makes
    /// a stall at the window's end show.
    pub(super) fn waited(&mut self, intended: Nanos, now: Nanos, operations: u64) {
        if self.window.contains(&intended) {
            let latency = now.saturating_sub(intended);
            self.latency.saturating_record_n(latency, operations);
        }
    }

    pub(super) fn failed(&mut self, target: SocketAddr, failure: &Failure) {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut};
        *match failure {
            Failure::Io(error) => match error.kind() {
                BrokenPipe | ConnectionAborted | ConnectionReset => &mut self.errors.closed,
                TimedOut => &mut self.errors.timeout,
                _ => &mut self.errors.connect,
            },
            Failure::Closed => &mut self.errors.closed,
            Failure::Timeout => &mut self.errors.timeout,
            Failure::Corrupt => &mut self.errors.corrupt,
        } += 1;
        self.first_error
            .get_or_insert_with(|| format!("{target}: {failure}"));
    }

    /// Resets the work and latency counts, and keeps the errors.
    pub(super) fn forget_work(&mut self) {
        self.window = Nanos::MAX..Nanos::MAX;
        self.operations = 0;
        self.bytes = 0;
        self.latency.reset();
    }

    pub(super) fn merge(tallies: Vec<Self>) -> Self {
        let mut sum = Self::new();
        for tally in tallies {
            sum.operations += tally.operations;
            sum.bytes += tally.bytes;
            sum.missed += tally.missed;
            sum.datagrams += tally.datagrams;
            sum.errors += tally.errors;
            sum.busy = sum.busy.max(tally.busy);
            sum.first_error = sum.first_error.or(tally.first_error);
            sum.latency += tally.latency;
        }
        sum
    }

    pub(super) fn into_outcome(self, window: Duration) -> Outcome {
        let micros = |quantile| self.latency.value_at_quantile(quantile) as f64 / 1000.0;
        Outcome {
            seconds: window.as_secs_f64(),
            operations: self.operations,
            bytes: self.bytes,
            latency_us: (!self.latency.is_empty()).then(|| Latency {
                p50: micros(0.5),
                p90: micros(0.9),
                p99: micros(0.99),
                p99_9: micros(0.999),
                max: micros(1.0),
            }),
            errors: self.errors,
            datagrams: self.datagrams,
            missed: self.missed,
            generator_busy: self.busy,
            first_error: self.first_error,
        }
    }
}
