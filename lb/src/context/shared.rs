//! What the workers and the control plane have in common.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringway_offload::Table;

use super::budget::Budget;
use super::mailbox::{Command, Mailbox};
use super::placement::{PortIndex, Unplaced};
use crate::loop_detect::LoopTable;
use crate::report::{Observer, WorkerEvent};
use crate::snapshot::Snapshot;
use crate::stats::Resource;
use crate::time::Time;

const REPORT_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Shared {
    pub(crate) mailboxes: Box<[Mailbox]>,
    pub(crate) observer: Arc<dyn Observer>,
    pub(crate) budget: Budget,
    pub(crate) loop_table: Arc<LoopTable>,
    /// How many other processes may have copies of our sockets.
    pub(crate) fd_sharers: AtomicUsize,
    /// A successor has copies of our sockets, and reads only those that we have stopped reading.
    pub(crate) is_handing_over: AtomicBool,
    /// Whether the observer is told when the last connection has gone.
    pub(crate) reports_idle: AtomicBool,
    pub(crate) unplaced: Unplaced,
    /// The maps of the BPF programs, once those are attached.
    pub(crate) offload: OnceLock<Arc<Table>>,
    /// The latest snapshot's ports by address. It is cached, since building it visits every port.
    pub(super) port_index: Mutex<PortIndex>,
    /// How many sessions have been distributed round robin, which decides the next worker.
    pub(super) distributed: AtomicUsize,
    latest: Mutex<Published>,
    next_report: [AtomicU64; Resource::COUNT],
}

#[derive(Clone, Default)]
pub(crate) struct Published {
    pub(crate) version: u64,
    pub(crate) snapshot: Arc<Snapshot>,
}

impl Shared {
    pub(crate) fn new(workers: usize, observer: Arc<dyn Observer>) -> io::Result<Self> {
        let mailboxes = (0..workers).map(|_| Mailbox::new());
        let budget = Budget::default();
        budget.set_descriptors(usize::MAX);
        Ok(Self {
            mailboxes: mailboxes.collect::<Result<_, _>>()?,
            observer,
            budget,
            fd_sharers: AtomicUsize::new(0),
            is_handing_over: AtomicBool::new(false),
            reports_idle: AtomicBool::new(false),
            unplaced: Unplaced::default(),
            offload: OnceLock::new(),
            port_index: Mutex::default(),
            distributed: AtomicUsize::new(0),
            loop_table: Arc::default(),
            latest: Mutex::default(),
            next_report: Default::default(),
        })
    }

    pub(crate) fn publish(&self, snapshot: Snapshot) {
        let mut latest = self.latest.lock();
        latest.version += 1;
        let replaced = std::mem::replace(&mut latest.snapshot, Arc::new(snapshot));
        drop(latest);
        drop(replaced);
        for mailbox in &self.mailboxes {
            mailbox.wake();
        }
    }

    /// Posts a command to every worker.
    pub(crate) fn broadcast(&self, command: impl Fn() -> Command) {
        for mailbox in &self.mailboxes {
            mailbox.post(command());
        }
    }

    pub(crate) fn latest(&self) -> Published {
        self.latest.lock().clone()
    }

    pub(crate) fn is_settled(&self) -> bool {
        let version = self.latest.lock().version;
        let mut mailboxes = self.mailboxes.iter();
        mailboxes.all(|mailbox| mailbox.settled.load(SeqCst) == version)
    }

    pub(crate) fn have_all_applied(&self, version: u64) -> bool {
        let mut mailboxes = self.mailboxes.iter();
        mailboxes.all(|mailbox| mailbox.applied.load(SeqCst) >= version)
    }

    /// Lowers the connection count, after a connection has closed or been detached.
    pub(crate) fn remove_connection(&self) {
        self.budget.connections.lower();
        if self.reports_idle.load(SeqCst) && self.budget.connections.get() == 0 {
            self.observer.progressed();
        }
    }

    pub(crate) fn are_fds_shared(&self) -> bool {
        self.is_handing_over.load(Relaxed) || self.has_fd_sharers()
    }

    /// Whether another process may have accepts in flight on our listening sockets. If that process
    /// is suspended, it can swallow a wake-up that we need.
    pub(crate) fn has_fd_sharers(&self) -> bool {
        self.fd_sharers.load(Relaxed) > 0
    }

    pub(crate) fn report_exhausted(&self, resource: Resource, now: Time) {
        let due = |next: u64| (Time(next) <= now).then_some((now + REPORT_INTERVAL).0);
        let next_report = &self.next_report[resource];
        if next_report.fetch_update(Relaxed, Relaxed, due).is_ok() {
            self.observer.notice(WorkerEvent::Exhausted(resource));
        }
    }
}
