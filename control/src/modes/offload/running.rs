//! The loaded programs, and the thread that passes on their events and keeps them attached.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringway_host::blocking::BlockingError;
use ringway_host::lock::OffloadLock;
use ringway_host::tc_programs::{self, Changes, Monitor};
use ringway_host::{Error, Instance};
use ringway_lb::DataPlane;
use ringway_offload::{Events, Pins, Programs, Table};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::Notify;
use tracing::warn;

use super::leftovers;

const TICK: Duration = Duration::from_secs(1);
/// The least time between two passes over the devices.
const ATTACH_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Running {
    pub(crate) table: Arc<Table>,
    params: Params,
    lock: OffloadLock,
    programs: Programs,
    hooks: Mutex<Hooks>,
    /// The records of processes that have died, until they are taken for adoption. Each has a socket
    /// that reserves its port meanwhile.
    orphans: Mutex<BTreeMap<u32, Option<OwnedFd>>>,
    has_orphans: Notify,
}

/// The settings that the process started with.
#[derive(Clone)]
pub(super) struct Params {
    pub(super) instance: Instance,
    pub(super) pins: PathBuf,
    pub(super) max_flows: u32,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum StartError {
    #[error("it is not available in a Kubernetes role")]
    Role,
    #[error(transparent)]
    Programs(#[from] ringway_offload::Error),
    #[error(transparent)]
    Host(#[from] ringway_host::Error),
    #[error(transparent)]
    Thread(#[from] BlockingError),
}

/// The lock is held while filters are changed.
#[derive(Default)]
struct Hooks {
    /// Whether a listener asks for offload.
    is_wanted: bool,
    is_attached: bool,
    /// Whether the last pass could not list the devices, as when descriptors have run out.
    must_retry: bool,
    has_stopped: bool,
    /// The errors of the last pass, which have been logged.
    errors: BTreeSet<String>,
}

/// Finds the records that another process has left behind.
#[derive(Default)]
struct OrphanSearch {
    /// The records that the last tick found. It is `None` while there is nothing to search for.
    suspects: Option<BTreeSet<u32>>,
}

impl Running {
    pub(super) fn start(
        params: Params,
        plane: Arc<DataPlane>,
        is_wanted: bool,
        is_taking_over: bool,
    ) -> Result<Arc<Self>, StartError> {
        Programs::check_support()?;
        let lock = if is_taking_over {
            OffloadLock::share(&params.instance)?
        } else {
            OffloadLock::acquire(&params.instance)?
        };
        let monitor = Monitor::open()?;
        let pins = Pins::open(&params.pins, &params.instance.to_string())?;
        let (table, programs, events) = load(&params, &pins, is_taking_over).inspect_err(|_| {
            // Programs that are attached may carry flows, which a later start may yet adopt.
            if lock.leave() && tc_programs::attached(&params.instance).is_none() {
                remove(&params);
            }
        })?;
        if table.capacity() != params.max_flows as usize {
            let kept = table.capacity();
            warn!(
                "offload_max_flows stays at {kept} until a restart, since the maps are an earlier process's"
            );
        }
        let running = Arc::new(Self {
            table: Arc::new(table),
            params,
            lock,
            programs,
            hooks: Mutex::default(),
            orphans: Mutex::default(),
            has_orphans: Notify::new(),
        });
        running.hooks.lock().is_wanted = is_wanted;
        let begin = || {
            running.begin(is_taking_over)?;
            let (running, plane) = (running.clone(), plane.clone());
            let tend = move || running.tend(&plane, events, &monitor);
            let spawned = thread::Builder::new().name("offload".into()).spawn(tend);
            spawned.map_err(|error| Error::system("start a thread", error))?;
            Ok::<_, StartError>(())
        };
        begin().inspect_err(|_| running.stop(true))?;
        plane.enable_offload(running.table.clone());
        Ok(running)
    }

    /// Notes whether a listener asks for offload, and returns whether one did before.
    pub(crate) fn set_wanted(&self, is_wanted: bool) -> bool {
        let hooks = &mut self.hooks.lock();
        if is_wanted && !hooks.is_attached {
            self.attach(hooks, true);
        }
        mem::replace(&mut hooks.is_wanted, is_wanted)
    }

    /// Waits until there are records of a dead process.
    pub(crate) async fn wait_for_orphans(&self) {
        while self.orphans.lock().is_empty() {
            self.has_orphans.notified().await;
        }
    }

    /// Takes up to `limit` of those records. There are none once a successor shares the maps.
    pub(crate) fn take_orphans(&self, limit: usize) -> Vec<(u32, Option<OwnedFd>)> {
        let mut orphans = self.orphans.lock();
        if self.lock.is_shared() {
            orphans.clear();
        }
        let all = std::iter::from_fn(|| orphans.pop_first());
        all.take(limit).collect()
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.hooks.lock().is_wanted || self.table.has_flows()
    }

    pub(super) fn stop(&self, spare_flows: bool) {
        let mut hooks = self.hooks.lock();
        hooks.has_stopped = true;
        if self.lock.leave() && !(spare_flows && self.table.has_flows()) {
            remove(&self.params);
        }
    }

    fn begin(&self, is_taking_over: bool) -> Result<(), StartError> {
        if !is_taking_over {
            self.add_orphans(self.table.foreign_records());
        }
        self.attach(&mut self.hooks.lock(), true);
        Ok(ringway_offload::self_test(&self.table)?)
    }

    fn tend(&self, plane: &DataPlane, mut events: Events, monitor: &Monitor) {
        let mut changes = Changes::default();
        let mut search = OrphanSearch {
            suspects: Some(BTreeSet::new()),
        };
        let mut next_tick = Instant::now() + TICK;
        let mut next_attach = Instant::now();
        loop {
            let deadline = if changes.devices {
                next_attach
            } else {
                next_tick
            };
            let timeout = deadline.saturating_duration_since(Instant::now());
            let sources = [events.as_fd(), monitor.as_fd()];
            let mut sources = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            // A failed wait only makes for a needless turn.
            let _ = poll(&mut sources, timeout.try_into().ok().as_ref());
            if !sources[1].revents().is_empty() {
                monitor.read(&mut changes);
            }
            plane.deliver(&mut events);
            if mem::take(&mut changes.routes) {
                self.table.note_route_change();
            }

            let now = Instant::now();
            let hooks = &mut self.hooks.lock();
            if hooks.has_stopped {
                return;
            }
            if now >= next_tick {
                next_tick = now + TICK;
                changes.devices |= self.tick(hooks, &mut search) || hooks.must_retry;
            }
            if changes.devices && now >= next_attach {
                changes.devices = false;
                if hooks.is_attached {
                    // While two processes share the maps, the newer one's programs stay.
                    self.attach(hooks, !self.lock.is_shared());
                }
                // Among many devices that keep changing, this limits the cost to a third of a core.
                next_attach = Instant::now() + ATTACH_INTERVAL.max(2 * now.elapsed());
            }
        }
    }

    /// Does what is due once a second. Returns whether the filters may be another process's.
    fn tick(&self, hooks: &mut Hooks, search: &mut OrphanSearch) -> bool {
        self.table.free_ended();
        if self.lock.is_shared() {
            search.suspects = Some(BTreeSet::new());
            return false;
        }
        // The programs cost each packet a little, so they are attached only while they have a use.
        let has_use = hooks.is_wanted || !self.table.is_empty();
        if has_use && !hooks.is_attached {
            self.attach(hooks, true);
        } else if !has_use && hooks.is_attached {
            hooks.is_attached = tc_programs::detach(&self.params.instance).is_err();
        }
        let was_shared = search.suspects.is_some();
        self.add_orphans(search.advance(&self.table));
        was_shared
    }

    fn attach(&self, hooks: &mut Hooks, replace: bool) {
        let errors = tc_programs::attach(&self.params.instance, &self.programs, replace);
        hooks.must_retry = errors.is_err();
        let errors = errors.unwrap_or_else(|error| vec![error]);
        let errors = BTreeSet::from_iter(errors.iter().map(Error::to_string));
        for error in errors.difference(&hooks.errors) {
            warn!("some flows stay in the relay, because offload {error}");
        }
        hooks.errors = errors;
        hooks.is_attached = true;
    }

    fn add_orphans(&self, records: impl IntoIterator<Item = u32>) {
        let reserve = |index| (index, self.table.reserve_port(index));
        self.orphans.lock().extend(records.into_iter().map(reserve));
        self.has_orphans.notify_one();
    }
}

impl OrphanSearch {
    /// Returns the records that two ticks in a row found to be another process's. One that is on its
    /// way to a worker of ours looks the same, but only for a moment.
    fn advance(&mut self, table: &Table) -> BTreeSet<u32> {
        let Some(earlier) = self.suspects.take() else {
            return BTreeSet::new();
        };
        let foreign = table.foreign_records();
        let (orphans, new): (_, BTreeSet<_>) = foreign.partition(|index| earlier.contains(index));
        self.suspects = (!new.is_empty()).then_some(new);
        orphans
    }
}

/// Loads the programs, on the maps of an earlier process if there are any that we can read.
fn load(
    params: &Params,
    pins: &Pins,
    is_taking_over: bool,
) -> Result<(Table, Programs, Events), ringway_offload::Error> {
    let earlier = tc_programs::attached(&params.instance);
    if let Some(earlier) = earlier.as_ref().filter(|it| it.has_our_layout) {
        ringway_offload::pin_maps_of(earlier.program_id, pins);
    }
    if !is_taking_over {
        let has_other_layout = pins.remove_other_layouts()?;
        if has_other_layout || earlier.is_some_and(|it| !it.has_our_layout) {
            warn!("the offloaded flows that another release has left cannot be adopted, and end");
        }
    }
    ringway_offload::load(pins, params.max_flows)
}

fn remove(params: &Params) {
    if let Err(error) = leftovers::remove(&params.instance, &params.pins) {
        warn!("offload's programs may be left behind; run `ringway cleanup`: {error}");
    }
}
