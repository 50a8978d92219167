//! What the workers and the control plane have in common.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::placement::{Endpoints, PortIndex, Unplaced};
use crate::balance::LoopTable;
use crate::handover::{Batch, DetachedSession, FlowSelection, Incoming, Limit};
use crate::io::Fd;
use crate::stats::{Gauge, Resource, WorkerStats};
use crate::udp::Flows;
use crate::{
    ListenAddress, ListenSocket, Observer, Protocol, Session, Snapshot, Time, WorkerEvent,
};

const REPORT_INTERVAL: Duration = Duration::from_secs(10);
const FLOW_CEILING_LIFE: Duration = Duration::from_secs(10);

/// A wedged worker's unanswered listings beyond this many are dropped.
const MAX_PENDING_COMMANDS: usize = 64;

pub(crate) struct Shared {
    pub(crate) mailboxes: Box<[Mailbox]>,
    pub(crate) observer: Arc<dyn Observer>,
    pub(crate) connections: Gauge,
    pub(crate) flows: Gauge,
    pub(crate) loop_table: Arc<LoopTable>,
    /// How many other processes may have copies of our sockets.
    pub(crate) fd_sharers: AtomicUsize,
    /// A successor has copies of our sockets, and reads only those that we have stopped reading.
    pub(crate) is_handing_over: AtomicBool,
    /// Connections in the other process of a hand-over. Either may end up with all, so they count
    /// against the descriptors of both.
    pub(crate) connections_elsewhere: AtomicUsize,
    pub(crate) unplaced: Unplaced,
    /// Whether a worker has begun to ration accepts since this was last cleared.
    pub(crate) has_throttled: AtomicBool,
    /// Kept between batches, since making it takes as long as there are ports.
    port_index: Mutex<PortIndex>,
    /// How many sessions have been dealt out, which says whose turn it is.
    distributed: AtomicUsize,
    descriptor_budget: AtomicUsize,
    /// How many flows the host has ports for, as last found out, and until when that is believed.
    flow_ceiling: AtomicUsize,
    flow_ceiling_until: AtomicU64,
    latest: Mutex<Published>,
    next_report: [AtomicU64; Resource::COUNT],
}

#[derive(Clone, Default)]
pub(crate) struct Published {
    pub(crate) version: u64,
    pub(crate) snapshot: Arc<Snapshot>,
}

/// A worker's letter box. The worker takes its lock only when woken.
pub(crate) struct Mailbox {
    pub(crate) stats: WorkerStats,
    /// The version of the last snapshot that the worker has fully applied.
    pub(super) settled: AtomicU64,
    /// The version of the last snapshot that it has begun to serve.
    pub(super) applied: AtomicU64,
    commands: Mutex<Vec<Command>>,
    wake: OwnedFd,
}

pub(crate) enum Command {
    /// The connection in this slot is first in a queue, and a backend may have room.
    WakeWaiter(u32),
    /// Another worker took a flow past a shared bound, having less than its share.
    ShedFlows,
    List {
        filter: Arc<dyn Fn(&Session) -> bool + Send + Sync>,
        limit: usize,
        reply: mpsc::Sender<Vec<Session>>,
    },
    /// `reply` is dropped once the protocol's ports have nothing in flight.
    Hold {
        protocol: Protocol,
        reply: mpsc::Sender<()>,
    },
    /// As `Hold`, for some sockets.
    HoldSockets {
        sockets: Arc<[Arc<ListenSocket>]>,
        reply: mpsc::Sender<()>,
    },
    Resume,
    ResumeSockets(Arc<[Arc<ListenSocket>]>),
    ReleaseConnections {
        with_queued: bool,
        reply: mpsc::Sender<Batch<Fd>>,
    },
    ReleaseFlows {
        selection: FlowSelection,
        reply: mpsc::Sender<Batch<Fd>>,
    },
    /// Another worker has got a datagram of an unplaced flow, on its socket `shard`.
    ClaimFlows {
        endpoints: Endpoints,
        worker: usize,
        shard: Fd,
    },
    /// The claimed flows that still exist have been sent.
    EndClaim(Endpoints),
    CountLimits(mpsc::Sender<Vec<(Limit, u32)>>),
    Adopt(Vec<Incoming>),
    Stop,
}

impl Shared {
    pub(crate) fn new(workers: usize, observer: Arc<dyn Observer>) -> io::Result<Self> {
        Ok(Self {
            mailboxes: (0..workers)
                .map(|_| Mailbox::new())
                .collect::<Result<_, _>>()?,
            observer,
            connections: Gauge::default(),
            flows: Gauge::default(),
            fd_sharers: AtomicUsize::new(0),
            is_handing_over: AtomicBool::new(false),
            connections_elsewhere: AtomicUsize::new(0),
            unplaced: Unplaced::default(),
            has_throttled: AtomicBool::new(false),
            port_index: Mutex::default(),
            distributed: AtomicUsize::new(0),
            descriptor_budget: AtomicUsize::new(usize::MAX),
            loop_table: Arc::default(),
            flow_ceiling: AtomicUsize::new(0),
            flow_ceiling_until: AtomicU64::new(0),
            latest: Mutex::default(),
            next_report: Default::default(),
        })
    }

    pub(crate) fn publish(&self, snapshot: Snapshot) {
        let mut latest = lock(&self.latest);
        latest.version += 1;
        let replaced = std::mem::replace(&mut latest.snapshot, Arc::new(snapshot));
        drop(latest);
        drop(replaced);
        self.mailboxes.iter().for_each(Mailbox::wake);
    }

    pub(crate) fn latest(&self) -> Published {
        lock(&self.latest).clone()
    }

    pub(crate) fn is_settled(&self) -> bool {
        let version = lock(&self.latest).version;
        (self.mailboxes.iter()).all(|mailbox| mailbox.settled.load(SeqCst) == version)
    }

    pub(crate) fn have_all_applied(&self, version: u64) -> bool {
        (self.mailboxes.iter()).all(|mailbox| mailbox.applied.load(SeqCst) >= version)
    }

    pub(crate) fn are_fds_shared(&self) -> bool {
        self.is_handing_over.load(Relaxed) || self.has_fd_sharers()
    }

    /// Whether a process that may be stopped can have accepts in flight on our sockets.
    pub(crate) fn has_fd_sharers(&self) -> bool {
        self.fd_sharers.load(Relaxed) > 0
    }

    /// Gives each session to the worker that reads its port, or else to the next in turn.
    pub(crate) fn distribute(&self, parcels: impl Iterator<Item = DetachedSession<Fd>>) {
        let (index, snapshot) = self.index_ports();
        let workers = self.mailboxes.len();
        let mut per_worker: Vec<Vec<Incoming>> = (0..workers).map(|_| Vec::new()).collect();
        for parcel in parcels {
            let record = &parcel.record;
            if record.is_connection() {
                // Here already, so that no one takes the plane for empty while they are in the post.
                self.connections.raise();
                let one_fewer = |count: usize| count.checked_sub(1);
                let _ = (self.connections_elsewhere).fetch_update(Relaxed, Relaxed, one_fewer);
            }
            let placement = index.place(&snapshot, record);
            let reader = (placement.as_ref())
                .and_then(|placed| placed.port.socket.reader_of(placed.shard, workers));
            let next = || self.distributed.fetch_add(1, Relaxed) % workers;
            let worker = reader.map_or_else(next, |(worker, _)| worker);
            let is_unplaced = placement.is_some_and(|placed| placed.is_unplaced);
            if is_unplaced {
                (self.unplaced).insert(Endpoints::new(record.peer, record.local), worker);
            }
            per_worker[worker].push(Incoming {
                parcel,
                shard: reader.map(|(_, fd)| fd),
                is_unplaced,
            });
        }
        for (mailbox, incoming) in self.mailboxes.iter().zip(per_worker) {
            if !incoming.is_empty() {
                mailbox.post(Command::Adopt(incoming));
            }
        }
    }

    /// Leaves out the flows whose clients no port would take.
    pub(crate) fn retain_served<S>(&self, parcels: &mut Vec<DetachedSession<S>>) {
        let (index, snapshot) = self.index_ports();
        parcels.retain(|DetachedSession { record, .. }| {
            let placement = || index.place(&snapshot, record);
            !record.is_flow()
                || placement().is_some_and(|placed| Flows::is_welcome(record, placed.port))
        });
    }

    /// Those of the addresses' sockets that are served.
    pub(crate) fn sockets(&self, addresses: &[ListenAddress]) -> Arc<[Arc<ListenSocket>]> {
        let (index, snapshot) = self.index_ports();
        let ports = (addresses.iter()).filter_map(|&address| index.get(&snapshot, address));
        ports.map(|port| port.socket.clone()).collect()
    }

    fn index_ports(&self) -> (MutexGuard<'_, PortIndex>, Arc<Snapshot>) {
        let mut index = lock(&self.port_index);
        let Published { version, snapshot } = self.latest();
        if index.version != version {
            *index = PortIndex::new(version, &snapshot);
        }
        (index, snapshot)
    }

    pub(crate) fn set_descriptor_budget(&self, descriptors: usize) {
        self.descriptor_budget.store(descriptors, Relaxed);
    }

    fn descriptors_of_connections(&self) -> usize {
        2 * (self.connections.get() as usize + self.connections_elsewhere.load(Relaxed))
    }

    /// How many more connections the descriptor budget has room for.
    pub(crate) fn room_for_connections(&self) -> usize {
        let used = self.descriptors_of_connections() + self.flows.get() as usize;
        self.descriptor_budget.load(Relaxed).saturating_sub(used) / 2
    }

    /// How many accepts a worker may have in flight on one socket. All workers may spend theirs
    /// before any looks at the budget again, so the last of it is taken one at a time.
    pub(crate) fn accepts_allowed_at_once(&self, room: usize) -> usize {
        let margin = self.descriptor_budget.load(Relaxed) / 8;
        if room > margin {
            (margin / self.mailboxes.len()).max(1)
        } else {
            1
        }
    }

    /// Whether the accepts that `sockets` listening sockets keep in flight could overdraw the budget.
    pub(crate) fn must_throttle_accepts(&self, sockets: usize) -> bool {
        let in_flight = sockets * self.mailboxes.len();
        self.room_for_connections()
            < in_flight
                .min(self.descriptor_budget.load(Relaxed) / 8)
                .max(1)
    }

    /// What there would be too little of with `extra` more flows. They leave a quarter of the
    /// descriptors to TCP, which cannot evict them.
    pub(crate) fn flow_shortage(&self, extra: usize, now: Time) -> Option<Resource> {
        let flows = self.flows.get() as usize + extra;
        let budget = self.descriptor_budget.load(Relaxed);
        let for_tcp = self.descriptors_of_connections().max(budget / 4);
        if flows > budget.saturating_sub(for_tcp) {
            return Some(Resource::Descriptors);
        }
        let has_ceiling = now < Time(self.flow_ceiling_until.load(Relaxed));
        (has_ceiling && flows > self.flow_ceiling.load(Relaxed)).then_some(Resource::Ports)
    }

    /// Call when UDP ports run out. Keeping some spare lets every worker have one, and makes it
    /// less likely that a new flow gets the port, and the late replies, of the one just evicted.
    pub(crate) fn lower_flow_ceiling(&self, now: Time) {
        let flows = self.flows.get() as usize;
        self.flow_ceiling.store(flows - flows.div_ceil(8), Relaxed);
        self.flow_ceiling_until
            .store((now + FLOW_CEILING_LIFE).0, Relaxed);
    }

    pub(super) fn report_exhausted(&self, resource: Resource, now: Time) {
        let due = |next: u64| (Time(next) <= now).then_some((now + REPORT_INTERVAL).0);
        if self.next_report[resource]
            .fetch_update(Relaxed, Relaxed, due)
            .is_ok()
        {
            self.observer.notice(WorkerEvent::Exhausted(resource));
        }
    }
}

impl Mailbox {
    pub(crate) fn post(&self, command: Command) {
        let mut commands = lock(&self.commands);
        let needless = match command {
            Command::WakeWaiter(slot) => commands
                .iter()
                .any(|c| matches!(c, Command::WakeWaiter(s) if *s == slot)),
            Command::ShedFlows => commands.iter().any(|c| matches!(c, Command::ShedFlows)),
            Command::List { .. } | Command::CountLimits(_) => {
                commands.len() >= MAX_PENDING_COMMANDS
            }
            Command::Hold { .. }
            | Command::HoldSockets { .. }
            | Command::Resume
            | Command::ResumeSockets(_)
            | Command::ReleaseConnections { .. }
            | Command::ReleaseFlows { .. }
            | Command::ClaimFlows { .. }
            | Command::EndClaim(_)
            | Command::Adopt(_)
            | Command::Stop => false,
        };
        if !needless {
            commands.push(command);
            drop(commands);
            self.wake();
        }
    }

    pub(super) fn take_commands(&self) -> Vec<Command> {
        std::mem::take(&mut lock(&self.commands))
    }

    pub(crate) fn wake_fd(&self) -> Fd {
        Fd(self.wake.as_raw_fd())
    }

    fn new() -> io::Result<Self> {
        Ok(Self {
            stats: WorkerStats::default(),
            settled: AtomicU64::new(0),
            applied: AtomicU64::new(0),
            commands: Mutex::default(),
            wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    fn wake(&self) {
        // It can only fail on a full counter, which is as good as a wake-up.
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
