//! What the process is doing, shared with the threads that report on it.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Instant, SystemTime};

use ringway_config::schema::{self, Name};
use ringway_kube::sync_status::SyncStatus;
use ringway_lb::{DataPlane, ListenerState, PoolState, Status};

use crate::announce::Announcer;
use crate::fds::{ControlSockets, InheritedFds};
use crate::handover::{Ledgers, StaleSuccessors};
use crate::health::Health;
use crate::log::AccessLog;
use crate::modes::Modes;

pub(crate) struct ProcessState {
    pub(crate) plane: DataPlane,
    pub(crate) network: Arc<Modes>,
    pub(crate) announcer: Announcer,
    pub(crate) control_sockets: ControlSockets,
    pub(crate) inherited_fds: InheritedFds,
    pub(crate) stale_successors: StaleSuccessors,
    pub(crate) ledgers: Ledgers,
    pub(crate) access_log: Arc<AccessLog>,
    pub(crate) config_path: Option<PathBuf>,
    pub(crate) started: (Instant, SystemTime),
    /// By `ringway drain`.
    pub(crate) drained: AtomicBool,
    /// By a signal.
    pub(crate) stopping: AtomicBool,
    pub(crate) workers_stalled: AtomicUsize,
    pub(crate) healthz: ProbeCounters,
    pub(crate) livez: ProbeCounters,
    /// Only in a Kubernetes role.
    pub(crate) cluster: OnceLock<Arc<SyncStatus>>,
    /// Counts what the capturing sockets cannot put down to a listener.
    pub(crate) captured: OnceLock<Arc<ListenerView>>,
    reloads: Mutex<Reloads>,
    views: Mutex<Views>,
}

/// How often a health route has answered 200, and how often 503.
#[derive(Default)]
pub(crate) struct ProbeCounters {
    pub(crate) ok: AtomicU64,
    pub(crate) unavailable: AtomicU64,
}

#[derive(Clone, Default)]
pub(crate) struct Reloads {
    pub(crate) applied: u64,
    pub(crate) refused: u64,
    /// Why the last one was refused, if it was.
    pub(crate) error: Option<String>,
    pub(crate) restart_needed: Vec<&'static str>,
}

#[derive(Default)]
pub(crate) struct Views {
    pub(crate) listeners: BTreeMap<Name, Arc<ListenerView>>,
    pub(crate) pools: BTreeMap<Name, Arc<PoolView>>,
    pub(crate) states: States,
}

/// The counts of listeners and pools by name. A name that is removed and comes back finds its own
/// again, for as long as any connection refers to them.
#[derive(Default)]
pub(crate) struct States {
    listeners: ByName<ListenerState>,
    pools: ByName<PoolState>,
}

type ByName<T> = Mutex<HashMap<String, Weak<T>>>;

pub(crate) struct ListenerView {
    pub(crate) spec: Arc<schema::Listener>,
    pub(crate) state: Arc<ListenerState>,
}

pub(crate) struct PoolView {
    pub(crate) spec: Arc<schema::Pool>,
    pub(crate) serving: Arc<ringway_lb::Pool>,
    /// One for each of `serving`'s members, in the same order.
    pub(crate) backends: Vec<BackendView>,
    /// The names whose last look-up failed, each with the reason.
    pub(crate) unresolved: Vec<(String, String)>,
}

pub(crate) struct BackendView {
    /// `None` without an active check.
    pub(crate) health: Option<Arc<Health>>,
    /// `None` until the first probe has ended.
    pub(crate) up: Option<bool>,
    pub(crate) weight: u32,
    pub(crate) drained: bool,
}

impl States {
    pub(crate) fn listener(&self, name: &str, workers: usize) -> Arc<ListenerState> {
        find_or_add(&self.listeners, name, || ListenerState::new(name, workers))
    }

    pub(crate) fn pool(&self, name: &str) -> Arc<PoolState> {
        find_or_add(&self.pools, name, || PoolState::new(name))
    }
}

fn find_or_add<T>(states: &ByName<T>, name: &str, new: impl FnOnce() -> Arc<T>) -> Arc<T> {
    let mut states = states.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(state) = states.get(name).and_then(Weak::upgrade) {
        return state;
    }
    if states.len() == states.capacity() {
        states.retain(|_, state| state.strong_count() > 0);
        // Room for as many again, so that pruning stays rare.
        let len = states.len();
        states.reserve(len);
    }
    let state = new();
    states.insert(name.to_owned(), Arc::downgrade(&state));
    state
}

impl PoolView {
    pub(crate) fn members(&self) -> impl Iterator<Item = (&ringway_lb::Member, &BackendView)> {
        self.serving.members().iter().zip(&self.backends)
    }

    /// How many backends can be given a new client.
    pub(crate) fn available(&self) -> usize {
        let now = ringway_lb::Time::now();
        let members = self.serving.members().iter();
        members
            .filter(|member| {
                member.status == Status::Up && member.weight > 0 && !member.backend.is_ejected(now)
            })
            .count()
    }
}

impl ProcessState {
    pub(crate) fn new(
        plane: DataPlane,
        network: Modes,
        access_log: Arc<AccessLog>,
        config_path: Option<PathBuf>,
    ) -> Self {
        Self {
            plane,
            network: Arc::new(network),
            announcer: Announcer::default(),
            control_sockets: ControlSockets::default(),
            inherited_fds: InheritedFds::default(),
            stale_successors: StaleSuccessors::default(),
            ledgers: Ledgers::default(),
            access_log,
            config_path,
            started: (Instant::now(), SystemTime::now()),
            drained: AtomicBool::default(),
            stopping: AtomicBool::default(),
            workers_stalled: AtomicUsize::default(),
            healthz: ProbeCounters::default(),
            livez: ProbeCounters::default(),
            cluster: OnceLock::new(),
            captured: OnceLock::new(),
            reloads: Mutex::default(),
            views: Mutex::default(),
        }
    }

    pub(crate) fn is_live(&self) -> bool {
        self.workers_stalled.load(Relaxed) == 0
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.drained.load(Relaxed) || self.stopping.load(Relaxed)
    }

    pub(crate) fn reloads(&self) -> MutexGuard<'_, Reloads> {
        self.reloads.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn views(&self) -> MutexGuard<'_, Views> {
        self.views.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The listeners and pools of one moment, by name, to be read at leisure.
    pub(crate) fn list(&self) -> (Vec<Arc<ListenerView>>, Vec<Arc<PoolView>>) {
        let views = self.views();
        (
            views.listeners.values().cloned().collect(),
            views.pools.values().cloned().collect(),
        )
    }
}
