//! Commands to a worker, and the eventfd that wakes it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use super::placement::Endpoints;
use crate::addr::Protocol;
use crate::handover::{Batch, ConnectionSelection, FlowSelection, Incoming, Limit};
use crate::io::Fd;
use crate::listen::ListenSocket;
use crate::report::{Filter, Killed, Session};
use crate::stats::WorkerStats;
use crate::time::Time;
use crate::usage::Usage;

/// Commands that can be done without are dropped while this many are pending, so that a stuck
/// worker's mailbox is bounded.
const MAX_PENDING_COMMANDS: usize = 64;

/// One worker's pending commands and its progress. The worker takes the lock only when woken.
pub(crate) struct Mailbox {
    pub(crate) stats: WorkerStats,
    /// The version of the last snapshot that the worker has fully applied.
    pub(crate) settled: AtomicU64,
    /// The version of the last snapshot that the worker has begun to serve.
    pub(crate) applied: AtomicU64,
    commands: Mutex<Vec<Command>>,
    wake: OwnedFd,
}

pub(crate) enum Command {
    /// The connection in this slot is first in a queue, and a backend may have room.
    WakeWaiter(u32),
    /// The BPF programs have news of the connections in these slots.
    WakeOffloaded(Vec<u32>),
    /// Evict flows. Another worker has exceeded a shared limit, but has less than its share of the
    /// flows, so it evicts none itself.
    ShedFlows,
    List {
        filter: Filter,
        limit: usize,
        reply: mpsc::Sender<Vec<Session>>,
    },
    Kill {
        filter: Filter,
        reply: mpsc::Sender<Killed>,
    },
    Measure {
        filter: Filter,
        until: Time,
        reply: mpsc::Sender<Usage>,
    },
    /// Stop reading this protocol's ports. `reply` is dropped once they have nothing in flight.
    Hold {
        protocol: Protocol,
        reply: mpsc::Sender<()>,
    },
    /// Stop reading these sockets. `reply` is dropped once they have nothing in flight.
    HoldSockets {
        sockets: Arc<[Arc<ListenSocket>]>,
        /// `true` stops reading the sockets, and `false` resumes.
        is_held: bool,
        reply: mpsc::Sender<()>,
    },
    Resume,
    ReleaseConnections {
        selection: ConnectionSelection,
        reply: mpsc::Sender<Batch>,
    },
    ReleaseFlows {
        selection: FlowSelection,
        reply: mpsc::Sender<Batch>,
    },
    /// Send these unplaced flows to `worker`, which has received their datagram on its socket
    /// `shard`.
    ClaimFlows {
        endpoints: Endpoints,
        worker: usize,
        shard: Fd,
    },
    /// Ends a claim: the other worker has sent all the claimed flows that still exist.
    EndClaim(Endpoints),
    CountLimits(mpsc::Sender<Vec<(Limit, u32)>>),
    Adopt(Vec<Incoming>),
    Stop,
}

impl Mailbox {
    pub(crate) fn post(&self, command: Command) {
        let mut commands = self.commands.lock();
        let mut pending = commands.iter();
        let needless = match command {
            Command::WakeWaiter(slot) => {
                pending.any(|c| matches!(c, Command::WakeWaiter(s) if *s == slot))
            }
            Command::ShedFlows => pending.any(|c| matches!(c, Command::ShedFlows)),
            Command::List { .. }
            | Command::Kill { .. }
            | Command::Measure { .. }
            | Command::CountLimits(_)
            | Command::WakeOffloaded(_) => commands.len() >= MAX_PENDING_COMMANDS,
            _ => false,
        };
        if !needless {
            commands.push(command);
            drop(commands);
            self.wake();
        }
    }

    pub(crate) fn take_commands(&self) -> Vec<Command> {
        std::mem::take(&mut self.commands.lock())
    }

    pub(crate) fn wake_fd(&self) -> Fd {
        Fd::of(&self.wake)
    }

    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            stats: WorkerStats::default(),
            settled: AtomicU64::new(0),
            applied: AtomicU64::new(0),
            commands: Mutex::default(),
            wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub(super) fn wake(&self) {
        // The write fails only if the counter is full, and the worker is then woken anyway.
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }
}
