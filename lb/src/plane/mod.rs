//! The worker threads, as the control plane sees them.

mod handover;

use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io};

use ringway_offload::{Events, Table};

use crate::context::{Command, MAX_PIPES, Shared};
use crate::io::epoll::Epoll;
use crate::io::uring::{Uring, UringUnavailable};
use crate::io::{Io, process};
use crate::offload::Owner;
use crate::report::{Killed, Observer, Session};
use crate::snapshot::Snapshot;
use crate::stats::WorkerStats;
use crate::time::Time;
use crate::usage::Usage;
use crate::worker::Worker;

/// The running data plane. Only the methods that take a timeout, and the steps of a handover,
/// block.
pub struct DataPlane {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    engine: Engine,
    uring_unavailable: Option<UringUnavailable>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Engine {
    IoUring,
    Epoll,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EngineChoice {
    /// Uses io_uring, or epoll where io_uring is unavailable.
    Auto,
    Only(Engine),
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("io_uring is not available: {0}")]
    Ring(UringUnavailable),
    #[error("cannot start a worker: {0}")]
    Worker(#[from] io::Error),
}

impl DataPlane {
    /// Starts threads named `worker-N`, which serve nothing until a snapshot is published.
    ///
    /// Raise the descriptor limit first, and call this before starting other threads: growing the
    /// descriptor table is far quicker while there is only one.
    pub fn start(
        workers: NonZeroUsize,
        choice: EngineChoice,
        observer: Arc<dyn Observer>,
    ) -> Result<Self, StartError> {
        process::prepare_process();
        let start = |engine| Self::start_on(engine, workers.get(), observer.clone());
        match choice {
            EngineChoice::Only(engine) => start(engine),
            EngineChoice::Auto => match start(Engine::IoUring) {
                Err(StartError::Ring(uring_unavailable)) => {
                    let mut plane = start(Engine::Epoll)?;
                    plane.uring_unavailable = Some(uring_unavailable);
                    Ok(plane)
                }
                result => result,
            },
        }
    }

    pub fn engine(&self) -> Engine {
        self.engine
    }

    /// Why [`EngineChoice::Auto`] fell back to epoll.
    pub fn uring_unavailable(&self) -> Option<&UringUnavailable> {
        self.uring_unavailable.as_ref()
    }

    /// Sends a snapshot to the workers. It must be a changed clone of the previous one.
    pub fn publish(&self, snapshot: Snapshot) {
        self.shared.publish(snapshot);
    }

    /// Lets the workers offer sessions to the kernel, from now until the process ends.
    pub fn enable_offload(&self, table: Arc<Table>) {
        self.shared.offload.get_or_init(|| table);
    }

    /// Passes the programs' pending events to the workers.
    pub fn deliver(&self, events: &mut Events) {
        /// The most events that one call takes, so that a steady stream does not hold up the first.
        const MAX_EVENTS: usize = 1024;
        let mut per_worker = vec![Vec::new(); self.shared.mailboxes.len()];
        let owners = std::iter::from_fn(|| events.next_owner()).take(MAX_EVENTS);
        for Owner { worker, slot } in owners.map(Owner::from) {
            // An event may be meant for another process, and a needless wake-up does no harm.
            if let Some(slots) = per_worker.get_mut(worker) {
                slots.push(slot);
            }
        }
        for (mailbox, slots) in self.shared.mailboxes.iter().zip(per_worker) {
            if !slots.is_empty() {
                mailbox.post(Command::WakeOffloaded(slots));
            }
        }
    }

    /// Whether every worker serves the latest snapshot, and has released the sockets that were
    /// removed.
    pub fn is_settled(&self) -> bool {
        self.shared.is_settled()
    }

    /// Limits the descriptors that connections (two each) and flows (one each) may take together.
    ///
    /// At the limit new TCP clients wait in the kernel's backlog, and UDP evicts its oldest flows.
    /// It can be passed by the few accepts that were under way, so leave a reserve. Each worker
    /// also keeps up to [`Self::DESCRIPTORS_PER_WORKER`] for itself.
    pub fn set_descriptor_budget(&self, descriptors: usize) {
        self.shared.budget.set_descriptors(descriptors);
    }

    /// Whether a worker has begun to throttle accepts since the last call, which it does near the
    /// descriptor budget.
    pub fn take_throttled(&self) -> bool {
        self.shared.budget.has_throttled.swap(false, Relaxed)
    }

    /// The descriptors that a worker needs for itself: a ring or epoll instance, an eventfd, and
    /// pipes.
    pub const DESCRIPTORS_PER_WORKER: usize = 2 + 2 * MAX_PIPES;

    /// Live TCP connections, those of removed listeners included.
    pub fn connections(&self) -> usize {
        self.shared.budget.connections.get() as usize
    }

    /// From now on, calls [`Observer::progressed`] whenever [`connections`](Self::connections)
    /// falls to zero. Read that count after this call, since it may be zero already.
    pub fn watch_for_idle(&self) {
        self.shared.reports_idle.store(true, SeqCst);
    }

    pub fn flows(&self) -> usize {
        self.shared.budget.flows.get() as usize
    }

    pub fn workers(&self) -> impl ExactSizeIterator<Item = &WorkerStats> {
        self.shared.mailboxes.iter().map(|mailbox| &mailbox.stats)
    }

    /// The `limit` oldest sessions that pass `filter`, which runs on the workers, and the number of
    /// workers that did not answer within `timeout`.
    pub fn list_sessions(
        &self,
        filter: impl Fn(&Session) -> bool + Send + Sync + 'static,
        limit: usize,
        timeout: Duration,
    ) -> (Vec<Session>, usize) {
        let filter = Arc::new(filter);
        let replies = self.ask_all(|reply| Command::List {
            filter: filter.clone(),
            limit,
            reply,
        });
        let (batches, missing) = self.gather(&replies, timeout);
        let sessions = Session::oldest(batches.into_iter().flatten(), limit);
        (sessions, missing)
    }

    /// Resets the connections and ends the flows that pass `filter`. Returns how many there were,
    /// and the number of workers that did not answer within `timeout`.
    pub fn kill_sessions(
        &self,
        filter: impl Fn(&Session) -> bool + Send + Sync + 'static,
        timeout: Duration,
    ) -> (Killed, usize) {
        let filter = Arc::new(filter);
        let replies = self.ask_all(|reply| Command::Kill {
            filter: filter.clone(),
            reply,
        });
        let (counts, missing) = self.gather(&replies, timeout);
        let killed = Killed {
            connections: counts.iter().map(|it| it.connections).sum(),
            flows: counts.iter().map(|it| it.flows).sum(),
        };
        (killed, missing)
    }

    /// Watches the sessions that pass `filter` for `span`. Returns what they did, and the number of
    /// workers that did not answer within `timeout` after that.
    pub fn measure(
        &self,
        filter: impl Fn(&Session) -> bool + Send + Sync + 'static,
        span: Duration,
        timeout: Duration,
    ) -> (Usage, usize) {
        let filter = Arc::new(filter);
        let until = Time::now() + span;
        let replies = self.ask_all(|reply| Command::Measure {
            filter: filter.clone(),
            until,
            reply,
        });
        let (parts, missing) = self.gather(&replies, span + timeout);
        let usage = parts.into_iter().reduce(Usage::merged);
        (usage.unwrap_or_default(), missing)
    }

    /// Resets the connections that are left, and waits until the workers have ended. Returns false
    /// if one had not within `timeout`.
    pub fn stop(&self, timeout: Duration) -> bool {
        self.shared.broadcast(|| Command::Stop);
        let deadline = Instant::now() + timeout;
        while !self.threads.iter().all(JoinHandle::is_finished) {
            if Instant::now() >= deadline {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }

    /// Returns the workers' replies, and the number of workers that gave none within `timeout`.
    fn gather<T>(&self, replies: &mpsc::Receiver<T>, timeout: Duration) -> (Vec<T>, usize) {
        let deadline = Instant::now() + timeout;
        let next = || replies.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        let all = Vec::from_iter(std::iter::repeat_with(next).map_while(Result::ok));
        let missing = self.shared.mailboxes.len() - all.len();
        (all, missing)
    }

    fn start_on(
        engine: Engine,
        workers: usize,
        observer: Arc<dyn Observer>,
    ) -> Result<Self, StartError> {
        let mut plane = Self {
            shared: Arc::new(Shared::new(workers, observer)?),
            threads: Vec::new(),
            engine,
            uring_unavailable: None,
        };
        for index in 0..workers {
            let shared = plane.shared.clone();
            let spawned = match engine {
                Engine::IoUring => spawn(index, shared, || Uring::new().map_err(StartError::Ring)),
                Engine::Epoll => spawn(index, shared, || Ok(Epoll::new()?)),
            };
            match spawned {
                Ok(thread) => plane.threads.push(thread),
                Err(error) => {
                    plane.stop(Duration::from_secs(1));
                    return Err(error);
                }
            }
        }
        Ok(plane)
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::IoUring => "io_uring",
            Self::Epoll => "epoll",
        })
    }
}

/// Starts a worker's thread. `open` runs on it, since a ring belongs to the thread that made it.
fn spawn<I: Io + 'static>(
    index: usize,
    shared: Arc<Shared>,
    open: fn() -> Result<I, StartError>,
) -> Result<JoinHandle<()>, StartError> {
    let (report, outcome) = mpsc::channel();
    let builder = thread::Builder::new().name(format!("worker-{index}"));
    let thread = builder.spawn(move || match open() {
        Ok(io) => {
            let worker = Worker::new(io, index, shared);
            drop(report);
            worker.run();
        }
        Err(error) => drop(report.send(error)),
    })?;
    match outcome.recv() {
        Ok(error) => Err(error),
        Err(mpsc::RecvError) => Ok(thread),
    }
}
