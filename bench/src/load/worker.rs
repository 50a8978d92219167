//! One generator thread: its event loop, and the stages of a run.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use anyhow::Result;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use rustix::time::{self, ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::clients::{Client, Clients, Context};
use super::pacer::Pacer;
use super::tally::Tally;
use super::tcp::TcpClient;
use super::udp::UdpClient;
use super::{Nanos, Plan, RunState};
use crate::endpoint::Protocol;
use crate::report::format::Kind;
use crate::serve::Backend;
use crate::sys::Batch;
use crate::{host, payload};

/// Runs thread `index` of the plan until told to stop.
pub(super) fn run(plan: &Plan<'_>, index: usize, shared: &RunState) -> Result<Tally> {
    let tally = match plan.traffic.kind.protocol() {
        Protocol::Tcp => Worker::<TcpClient>::run(plan, index, shared),
        Protocol::Udp => Worker::<UdpClient>::run(plan, index, shared),
    };
    // If this thread failed, the others must stop waiting for it.
    shared.stop.store(true, Release);
    tally
}

const TICK: Token = Token(Backend::FIRST_TOKEN - 1);
const PACER_TIMER: Token = Token(Backend::FIRST_TOKEN - 2);
const TICK_INTERVAL: Nanos = 10_000_000;
/// How long before an operation is due the thread starts to busy-poll, since waking from a sleep
/// can take this long.
const SPIN: Nanos = 60_000;
/// How many connections open at once. More would overflow a small accept queue.
const RAMP: usize = 64;
/// The least time allowed for a first reply, and for working off a backlog at the end.
const MIN_TIMEOUT: Nanos = 1_000_000_000;

struct Worker<'a, C> {
    plan: &'a Plan<'a>,
    index: usize,
    cx: Context<'a>,
    clients: Clients<C>,
    stage: Stage,
    pacer: Option<Pacer>,
    /// The time spent busy-polling until an operation was due, which does not count as work.
    spun: Nanos,
    /// The clock and the thread's work time when it first saw the window open.
    window_mark: Option<(Nanos, Nanos)>,
    published: (u64, u64),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Each client does one operation.
    Opening {
        left: usize,
    },
    /// The thread waits for the others to open their connections.
    Connected,
    Running,
    /// Idle connections each do one last operation.
    Checking {
        left: usize,
    },
    /// The thread finishes the operations that were due in the window.
    Draining,
    /// The thread only serves its backend, which other threads may still need.
    Drained,
}

impl<'a, C: Client> Worker<'a, C> {
    fn run(plan: &'a Plan<'a>, index: usize, shared: &'a RunState) -> Result<Tally> {
        let thread = plan.threads[index];
        thread.cpu.map(host::pin_thread).transpose()?;
        let mut poll = Poll::new()?;
        let backend = thread
            .backend
            .map(|at| Backend::new(at, poll.registry(), false));
        let mut backend = backend.transpose()?;

        let mut clients = Clients::new(plan, index);
        clients.timeout = clients.timeout.max(MIN_TIMEOUT);
        let mut worker = Self {
            plan,
            index,
            cx: Context {
                shared,
                tls: plan.tls,
                registry: poll.registry().try_clone()?,
                tally: Tally::new(),
                buffer: vec![0; payload::CHUNK],
                batch: Batch::new(),
            },
            stage: Stage::Opening {
                left: clients.free(),
            },
            clients,
            pacer: None,
            spun: 0,
            window_mark: None,
            published: (0, 0),
        };
        worker.event_loop(&mut poll, &mut backend)?;
        if let Some(backend) = backend {
            // In `compare`, runs follow each other closely, and must leave nothing in TIME_WAIT.
            worker.clients.reset();
            backend.reset_connections();
        }
        Ok(worker.cx.tally)
    }

    fn event_loop(&mut self, poll: &mut Poll, backend: &mut Option<Backend>) -> io::Result<()> {
        let shared = self.cx.shared;
        let mut events = Events::with_capacity(256);
        // These are timerfds, because a timeout on each wait would arm a kernel timer for every
        // sleep.
        let tick = Timer::new(poll.registry(), TICK)?;
        let pacer_timer = Timer::new(poll.registry(), PACER_TIMER)?;
        let mut timer_set_for = None;
        tick.set(1)?;

        while !shared.stop.load(Acquire) {
            let before = shared.now();
            let mut timeout = None;
            if let Some(turn) = self.next_turn() {
                if turn <= before + SPIN {
                    timeout = Some(Duration::ZERO);
                } else if timer_set_for.replace(turn) != Some(turn) {
                    pacer_timer.set(turn - before - SPIN)?;
                }
            }
            match poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                other => other?,
            }
            if events.is_empty() {
                self.spun += shared.now() - before;
                self.dispatch();
            }
            let mut ticked = false;
            for event in &events {
                self.follow_window();
                match (event.token(), &mut *backend) {
                    (TICK, _) => ticked = true,
                    (PACER_TIMER, _) => timer_set_for = None,
                    (Token(Backend::FIRST_TOKEN..), Some(backend)) => {
                        backend.handle(poll.registry(), event)?;
                    }
                    _ => self.clients.handle(&mut self.cx, event),
                }
                self.dispatch();
            }
            if ticked {
                self.tick();
                self.dispatch();
                tick.set(TICK_INTERVAL)?;
            }
        }
        Ok(())
    }

    /// When to wake for the next operation of a fixed-rate run, if one could start.
    fn next_turn(&self) -> Option<Nanos> {
        let turn = self.pacer.as_ref()?.next_turn();
        (self.clients.free() > 0 && turn < self.cx.tally.window.end).then_some(turn)
    }

    fn follow_window(&mut self) {
        match self.stage {
            // Count every byte for now, to notice the first reply. `forget_work` resets the count.
            Stage::Opening { .. } => self.cx.tally.window = 0..Nanos::MAX,
            Stage::Connected | Stage::Running if self.plan.traffic.kind != Kind::Idle => {
                self.cx.tally.window = self.cx.shared.window();
            }
            _ => {}
        }
    }

    /// Starts the operations that are due.
    fn dispatch(&mut self) {
        let shared = self.cx.shared;
        match &mut self.stage {
            Stage::Opening { left } | Stage::Checking { left } => {
                while *left > 0 && self.clients.in_flight < RAMP {
                    *left -= 1;
                    let now = shared.now();
                    self.clients.begin(&mut self.cx, now, now);
                }
            }
            Stage::Running | Stage::Draining if self.pacer.is_some() => {
                while let Some(turn) = self.next_turn() {
                    let now = shared.now();
                    let Some(pacer) = self.pacer.as_mut().filter(|_| turn <= now) else {
                        break;
                    };
                    pacer.take();
                    self.clients.begin(&mut self.cx, turn, now);
                }
            }
            Stage::Running if self.plan.traffic.kind != Kind::Idle => {
                while self.clients.free() > 0 {
                    let now = shared.now();
                    self.clients.begin(&mut self.cx, now, now);
                }
            }
            _ => {}
        }
    }

    fn tick(&mut self) {
        let shared = self.cx.shared;
        let now = shared.now();
        let window = shared.window();
        self.follow_window();
        let in_flight = self.clients.in_flight;
        self.clients.expire(&mut self.cx, now);
        let timed_out = self.clients.in_flight < in_flight;
        let settled = self.clients.in_flight == 0;
        match self.stage {
            Stage::Opening { left } => {
                let reached = self.cx.tally.bytes > 0;
                // Give up on a silent target early, or each of thousands of connections would time
                // out.
                let unreachable = timed_out && !reached;
                if unreachable && self.plan.traffic.kind == Kind::Udp && now < 3 * MIN_TIMEOUT {
                    // Retry over UDP, where a lost datagram or two do not mean that it is
                    // unreachable.
                    self.stage = Stage::Opening {
                        left: self.clients.free(),
                    };
                } else if (left == 0 && settled) || unreachable {
                    self.cx.tally.forget_work();
                    shared.reached.fetch_or(reached, Release);
                    shared.connected.fetch_add(1, Release);
                    self.stage = Stage::Connected;
                }
            }
            Stage::Connected if shared.go.load(Acquire) => self.start(now),
            Stage::Running if window.end <= now => self.close_window(now, window.end),
            Stage::Running if window.start <= now => {
                self.window_mark.get_or_insert((now, work_time(self.spun)));
                self.publish();
            }
            Stage::Checking { left: 0 } => self.stage = Stage::Draining,
            Stage::Draining => {
                if now > window.end + self.clients.timeout.max(MIN_TIMEOUT) {
                    self.abandon_backlog(now);
                }
                self.pacer.take_if(|pacer| pacer.next_turn() >= window.end);
                if settled && self.pacer.is_none() {
                    shared.drained.fetch_add(1, Release);
                    self.stage = Stage::Drained;
                }
            }
            _ => {}
        }
    }

    fn start(&mut self, now: Nanos) {
        let traffic = self.plan.traffic;
        let threads = self.plan.threads.len();
        self.clients.timeout = self.plan.timeout.as_nanos() as Nanos;
        // With more threads than connections, the spare threads only serve the backend.
        let sending = threads.min(traffic.connections);
        self.pacer = traffic.rate.filter(|_| self.index < sending).map(|rate| {
            // The threads take turns, so that together they send evenly.
            let gap = 1e9 * traffic.burst as f64 / rate as f64;
            Pacer::new(
                now + (gap * self.index as f64) as Nanos,
                gap * sending as f64,
            )
        });
        self.stage = Stage::Running;
    }

    fn close_window(&mut self, now: Nanos, end: Nanos) {
        if let Some((since, work)) = self.window_mark {
            let worked = work_time(self.spun).saturating_sub(work);
            self.cx.tally.busy = (worked as f64 / (now - since) as f64).min(1.0);
        }
        self.stage = Stage::Draining;
        if self.plan.traffic.kind == Kind::Idle {
            self.clients.retire_failed();
            self.cx.tally.window = end..Nanos::MAX;
            self.stage = Stage::Checking {
                left: self.clients.free(),
            };
        }
    }

    /// Counts the operations that never started as missed, with the latency that they have so far.
    fn abandon_backlog(&mut self, now: Nanos) {
        const STEPS: u64 = 10_000;
        let Some(mut pacer) = self.pacer.take() else {
            return;
        };
        let tally = &mut self.cx.tally;
        let window = tally.window.clone();
        pacer.skip_to(window.start);
        let step = (window.end - window.start).div_ceil(STEPS).max(1);
        for from in window.clone().step_by(step as usize) {
            let turns = pacer.skip_to(window.end.min(from + step));
            let missed = turns * self.plan.traffic.burst as u64;
            if missed > 0 {
                tally.missed += missed;
                tally.waited(from, now, missed);
            }
        }
    }

    fn publish(&mut self) {
        let shared = self.cx.shared;
        let tally = &self.cx.tally;
        let (operations, bytes) = self.published;
        shared
            .operations
            .fetch_add(tally.operations - operations, Relaxed);
        shared.bytes.fetch_add(tally.bytes - bytes, Relaxed);
        self.published = (tally.operations, tally.bytes);
    }
}

/// Returns the calling thread's CPU time, less the time that it `spun` polling.
fn work_time(spun: Nanos) -> Nanos {
    let cpu = time::clock_gettime(ClockId::ThreadCPUTime);
    (cpu.tv_sec as Nanos * 1_000_000_000 + cpu.tv_nsec as Nanos).saturating_sub(spun)
}

/// A one-shot timer in the event loop. `epoll_wait` itself counts only in milliseconds.
struct Timer(OwnedFd);

impl Timer {
    fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        let fd = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        registry.register(&mut SourceFd(&fd.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self(fd))
    }

    fn set(&self, delay: Nanos) -> io::Result<()> {
        let once = Itimerspec {
            it_interval: Default::default(),
            it_value: Duration::from_nanos(delay)
                .try_into()
                .map_err(io::Error::other)?,
        };
        time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }
}
