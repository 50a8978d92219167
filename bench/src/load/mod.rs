//! The load generator. A run opens its connections, warms up, measures one window, and drains.

mod cli;
mod clients;
mod pacer;
mod stream;
mod tally;
mod tcp;
mod udp;
mod worker;

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

pub(crate) use self::cli::{Args, command};
use self::tally::Tally;
use crate::endpoint::Protocol;
use crate::host;
use crate::report::format::{Kind, Outcome, Traffic};
use crate::serve::Listeners;
use crate::tls::Connector;

/// Everything about one run.
pub(crate) struct Plan<'a> {
    pub(crate) traffic: &'a Traffic,
    /// The target addresses. Connections are assigned to them round-robin.
    pub(crate) targets: &'a [SocketAddr],
    /// Present if the traffic is TLS.
    pub(crate) tls: Option<&'a Connector>,
    pub(crate) warmup: Duration,
    pub(crate) duration: Duration,
    pub(crate) timeout: Duration,
    pub(crate) threads: Vec<Thread<'a>>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Thread<'a> {
    pub(crate) cpu: Option<usize>,
    /// A share of the backend to serve from the same event loop.
    pub(crate) backend: Option<&'a Listeners>,
}

/// Receives the events of a run, on the thread that called [`run`].
pub(crate) trait Observer {
    /// Called when every connection is up, before the warm-up.
    fn connected(&mut self) {}
    fn window_opens(&mut self) {}
    fn progress(&mut self, _elapsed: Duration, _operations: u64, _bytes: u64) {}
    /// Called at the end of the window. Operations are still in flight, so a delay here adds to
    /// their latency.
    fn window_closed(&mut self) {}
    /// Called after the window, when every connection is open and none is busy.
    fn at_rest(&mut self) {}
}

impl Observer for () {}

pub(crate) fn run(plan: &Plan<'_>, observer: &mut dyn Observer) -> Result<Outcome> {
    let shared = RunState::new();
    let (window, tallies) = thread::scope(|scope| {
        let shared = &shared;
        let workers: Vec<_> = (0..plan.threads.len())
            .map(|index| scope.spawn(move || worker::run(plan, index, shared)))
            .collect();
        let window = coordinate(plan, shared, observer);
        shared.stop.store(true, Release);
        let joined = workers.into_iter().map(|worker| worker.join());
        let tallies: Result<Vec<_>> = joined.map(|tally| tally.expect("no panic")).collect();
        (window, tallies)
    });
    let tally = Tally::merge(tallies?);
    let cause = tally.first_error.as_deref().unwrap_or("no reply");
    let Some(window) = window? else {
        bail!(
            "nothing came back intact: {cause}. Check that the proxy listens there, and that its \
             backend is `ringway-bench serve`"
        );
    };
    ensure!(
        tally.bytes > 0,
        "nothing came back while measuring: {cause}"
    );
    Ok(tally.into_outcome(window))
}

impl Kind {
    pub(crate) fn protocol(self) -> Protocol {
        match self {
            Self::RoundTrip | Self::Connect | Self::Bulk | Self::Idle => Protocol::Tcp,
            Self::Udp => Protocol::Udp,
        }
    }

    pub(crate) fn default_timeout(self) -> Duration {
        match self.protocol() {
            // This outlasts two retransmissions of a SYN.
            Protocol::Tcp => Duration::from_secs(5),
            // This is short because a flow sends nothing while it waits for a lost datagram.
            Protocol::Udp => Duration::from_millis(250),
        }
    }
}

/// Nanoseconds since the run began.
type Nanos = u64;

/// The state that the coordinating thread and the workers share.
struct RunState {
    epoch: Instant,
    connected: AtomicUsize,
    reached: AtomicBool,
    go: AtomicBool,
    /// The bounds of the measured window. Each is `Nanos::MAX` until that time has come.
    window_start: AtomicU64,
    window_end: AtomicU64,
    drained: AtomicUsize,
    stop: AtomicBool,
    /// Running totals, for the progress bar.
    operations: AtomicU64,
    bytes: AtomicU64,
}

impl RunState {
    fn new() -> Self {
        Self {
            epoch: Instant::now(),
            connected: 0.into(),
            reached: false.into(),
            go: false.into(),
            window_start: Nanos::MAX.into(),
            window_end: Nanos::MAX.into(),
            drained: 0.into(),
            stop: false.into(),
            operations: 0.into(),
            bytes: 0.into(),
        }
    }

    fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }

    fn window(&self) -> std::ops::Range<Nanos> {
        self.window_start.load(Relaxed)..self.window_end.load(Relaxed)
    }

    /// Sleeps for `duration`, or less if the run is cut short.
    fn sleep(&self, duration: Duration, mut each_step: impl FnMut(Duration)) {
        let start = Instant::now();
        while let Some(left) = duration.checked_sub(start.elapsed()) {
            if host::interrupted() || self.stop.load(Acquire) {
                return;
            }
            thread::sleep(left.min(Duration::from_millis(100)));
            each_step(start.elapsed());
        }
    }

    fn wait_until(&self, done: impl Fn() -> bool) {
        while !done() && !self.stop.load(Acquire) {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Leads the workers through a run. Returns the window's length, or `None` if the target was
/// never reached.
fn coordinate(
    plan: &Plan<'_>,
    shared: &RunState,
    observer: &mut dyn Observer,
) -> Result<Option<Duration>> {
    let threads = plan.threads.len();
    shared.wait_until(|| shared.connected.load(Acquire) == threads || host::interrupted());
    ensure!(!host::interrupted(), "interrupted");
    if !shared.reached.load(Acquire) {
        return Ok(None);
    }
    observer.connected();
    shared.go.store(true, Release);
    shared.sleep(plan.warmup, |_| ());
    ensure!(!host::interrupted(), "interrupted");

    observer.window_opens();
    let start = shared.now();
    shared.window_start.store(start, Relaxed);
    shared.sleep(plan.duration, |elapsed| {
        let operations = shared.operations.load(Relaxed);
        let bytes = shared.bytes.load(Relaxed);
        observer.progress(elapsed, operations, bytes);
    });
    let end = shared.now();
    let drain = || shared.wait_until(|| shared.drained.load(Acquire) == threads);
    if plan.traffic.kind == Kind::Idle {
        // Idle connections send again once they see the window closed, so measure before that.
        observer.window_closed();
        observer.at_rest();
        shared.window_end.store(end, Relaxed);
        drain();
    } else {
        shared.window_end.store(end, Relaxed);
        observer.window_closed();
        drain();
        observer.at_rest();
    }
    Ok(Some(Duration::from_nanos(end - start)))
}
