//! Turns the desired state, health and DNS answers into the snapshot that the workers serve.
//!
//! Each step touches only the listeners and pools that changed.

mod agent;
mod context;
mod descriptors;
mod dns_watches;
mod event;
mod handover;
mod member;
mod pool;
mod ports;
mod resolve;
#[cfg(test)]
mod tests;
mod tproxy;
mod translate;
mod warnings;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use ringway_config::schema::{self, Change, Desired, Name, update};
use ringway_config::text::suggest;
use ringway_host::process;
use ringway_lb::{
    BindError, DataPlane, ListenAddress, Listener, ListenerState, Pool, PoolSettings, PoolState,
    Protocol, Snapshot,
};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::context::PoolContext;
pub(crate) use self::descriptors::descriptor_warning;
use self::dns_watches::DnsWatches;
pub(crate) use self::event::Event;
pub(crate) use self::handover::HandoverPayload;
pub(crate) use self::pool::Override;
use self::pool::{LivePool, SelectError};
use self::ports::Ports;
pub(crate) use self::ports::{ListenerBindError, PreparedSockets};
use self::tproxy::TproxySockets;
use crate::fds::InheritedFds;
use crate::health::Checker;
use crate::modes::{Modes, direct};
use crate::state_file::{Stored, StoredAffinity};
use crate::views::{ListenerView, PoolView, SharedViews};

/// How long a change may wait for new backends' first look-ups and probes.
pub(crate) const WARM_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// When a change replaces a wildcard socket with one on a specific address, the wildcard stays open
/// for this long, so that the TCP handshakes under way on it can finish.
const LINGER: Duration = Duration::from_millis(500);

/// Owns the snapshot and everything in it. It lives on the main thread.
///
/// A change takes two steps: [`bind`](Self::bind), which can fail, and [`commit`](Self::commit),
/// which cannot.
pub(crate) struct Reconciler {
    plane: Arc<DataPlane>,
    views: SharedViews,
    inherited_fds: Arc<InheritedFds>,
    desired: Desired,
    snapshot: Snapshot,
    ports: Ports,
    tproxy: TproxySockets,
    /// The descriptors that a Kubernetes role needs for itself.
    reserved: usize,
    pools: HashMap<Name, LivePool>,
    /// The rules of the direct-return listeners. They bind no socket, so `ports` does not hold
    /// them.
    direct: BTreeMap<Name, Arc<Listener>>,
    /// The pools that the next `publish` rebuilds.
    stale: HashSet<Name>,
    /// The pools with a new DNS answer. `publish` updates each once, however many answers came.
    resolved: HashSet<Name>,
    warm_up: Option<WarmUp>,
    /// When the replaced wildcard sockets are closed.
    linger_ends: Option<Instant>,
    context: PoolContext,
    /// Each pool gets its part of this before the workers get the pool.
    stored_affinity: Option<StoredAffinity>,
    /// Where to name the pools that change by themselves. See [`Self::watch_pools`].
    pool_watcher: Option<mpsc::UnboundedSender<Name>>,
}

/// A change that is held back from the workers until its new pools have their first probes and DNS
/// answers. The old snapshot serves meanwhile; the new one would stall TCP and drop datagrams.
struct WarmUp {
    pools: Vec<Name>,
    ends: Instant,
}

impl Reconciler {
    /// Makes a reconciler whose probes and look-ups run on `probes`. Pass each event from the
    /// returned channel to [`Self::handle`].
    pub(crate) fn new(
        plane: Arc<DataPlane>,
        views: SharedViews,
        modes: Arc<Modes>,
        inherited_fds: Arc<InheritedFds>,
        probes: Handle,
    ) -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (events, receiver) = mpsc::unbounded_channel();
        let workers = plane.workers().len();
        probes.spawn(descriptors::warn_of_throttling(Arc::downgrade(&plane)));
        let context = PoolContext {
            workers,
            modes: modes.clone(),
            checker: Checker::new(probes.clone(), process::descriptor_limit()),
            dns: DnsWatches::new(probes, events.clone()),
            inherited_pools: BTreeMap::new(),
            stored_choices: BTreeMap::new(),
            events,
        };
        let reconciler = Self {
            ports: Ports::new(workers, modes.listener_mark()),
            plane,
            views,
            inherited_fds,
            tproxy: TproxySockets::default(),
            reserved: 0,
            desired: Desired::default(),
            snapshot: Snapshot::default(),
            pools: HashMap::new(),
            direct: BTreeMap::new(),
            stale: HashSet::new(),
            resolved: HashSet::new(),
            warm_up: None,
            linger_ends: None,
            context,
            stored_affinity: None,
            pool_watcher: None,
        };
        (reconciler, receiver)
    }

    pub(crate) fn desired(&self) -> &Desired {
        &self.desired
    }

    /// Returns a pool with the health and the weights that its backends have now.
    pub(crate) fn pool(&self, name: &str) -> Option<&Pool> {
        Some(self.snapshot.pools.get(self.pools.get(name)?.key)?)
    }

    /// Returns a channel that names each pool that a health check or an operator has changed.
    pub(crate) fn watch_pools(&mut self) -> mpsc::UnboundedReceiver<Name> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.pool_watcher = Some(sender);
        receiver
    }

    /// Sets what the state file has for the pools that are yet to be made.
    pub(crate) fn restore(&mut self, stored: Stored) {
        self.stored_affinity = stored.affinity;
        self.context.stored_choices = stored.choices;
    }

    /// Sets `total_max_connections`, from the next commit on.
    pub(crate) fn limit_connections(&mut self, limit: Option<u32>) {
        self.snapshot.max_connections = limit;
    }

    /// Whether there is an access log.
    pub(crate) fn reports_sessions(&self) -> bool {
        self.snapshot.report_sessions
    }

    /// Binds the new addresses of a change. Dropping the result leaves everything as it was.
    pub(crate) fn bind(&self, change: &Change) -> Result<PreparedSockets, ListenerBindError> {
        self.ports.bind(change, |_, error| Err(error))
    }

    /// Applies a change at once, and returns the addresses that could not be bound. Those are left
    /// out until their listener is in a change again.
    ///
    /// This suits Kubernetes, where no Service may hold up another, so it waits for no backend.
    pub(crate) fn apply_best_effort(&mut self, change: Change) -> Vec<(ListenAddress, BindError)> {
        let mut failures = Vec::new();
        let Ok(bound) = self.ports.bind(&change, |address, error| {
            failures.push((address, error.cause));
            Ok::<_, Infallible>(())
        });
        self.stage(change, bound);
        self.publish();
        failures
    }

    /// Opens the TPROXY sockets of a protocol, and returns their addresses.
    ///
    /// Traffic that they drop before it is matched to a listener is counted under a listener named
    /// `captured`, which is reported with the settings of `defaults`.
    pub(crate) fn open_tproxy(
        &mut self,
        protocol: Protocol,
        defaults: &schema::Listener,
    ) -> io::Result<Vec<ListenAddress>> {
        let mut views = self.views.lock();
        let view = views.tproxy.get_or_insert_with(|| {
            let spec = Arc::new(defaults.clone());
            let state = ListenerState::new("captured", self.context.workers);
            Arc::new(ListenerView { spec, state })
        });
        let empty = Pool::new(PoolState::new(""), PoolSettings::default(), Vec::new());
        let unclaimed = Listener::new(view.state.clone(), self.snapshot.pools.insert(empty));
        self.tproxy.open(
            protocol,
            &self.context,
            &Arc::new(unclaimed),
            &self.inherited_fds,
            &mut self.snapshot,
        )
    }

    /// Keeps `count` descriptors out of the workers' budget, for a Kubernetes role's own use.
    pub(crate) fn reserve_descriptors(&mut self, count: usize) {
        self.reserved = count;
    }

    /// Applies a change with the sockets from [`Self::bind`]. Returns notes for the operator.
    pub(crate) fn commit(
        &mut self,
        change: Change,
        bound: PreparedSockets,
        report_sessions: bool,
    ) -> Vec<String> {
        let mut notes = self.ports.notes(&change, &self.desired);
        notes.extend(warnings::absent_addresses(&change));
        if !self.desired.listeners.is_empty() && self.warm_up.is_none() {
            let pools = change.pools.iter().map(|(name, _)| name.clone()).collect();
            let ends = Instant::now() + WARM_UP_TIMEOUT;
            self.warm_up = Some(WarmUp { pools, ends });
            self.context.wake_at(ends, None);
        }
        self.stage(change, bound);
        self.snapshot.report_sessions = report_sessions;
        self.publish();
        notes.extend(self.descriptor_warning());
        notes
    }

    /// Puts a change into the snapshot, without publishing it.
    fn stage(&mut self, change: Change, bound: PreparedSockets) {
        self.stage_pools(&change);
        self.stage_listeners(&change, bound);
        self.context.modes.follow(&change, &self.desired);
        self.desired.apply(change);
    }

    fn stage_pools(&mut self, change: &Change) {
        let context = &mut self.context;
        let mut removed = Vec::new();
        for (name, spec) in &change.pools {
            match (spec.clone(), self.pools.get_mut(name)) {
                (Some(spec), Some(pool)) => pool.change(spec, context),
                (Some(spec), None) => {
                    let state = self.views.lock().states.pool(name);
                    let pool = LivePool::new(name, spec, state, &mut self.snapshot, context);
                    self.pools.insert(name.clone(), pool);
                }
                (None, _) => removed.extend(self.pools.remove(name)),
            }
            self.stale.insert(name.clone());
        }
        // Removals come last, so that a DNS name that moves between pools keeps its answer.
        for pool in removed {
            pool.remove(&mut self.snapshot, context);
        }
        context.dns.forget_unused();
    }

    fn stage_listeners(&mut self, change: &Change, bound: PreparedSockets) {
        let workers = self.context.workers;
        let mut views = Vec::new();
        for (name, spec) in &change.listeners {
            self.direct.remove(name);
            match self.desired.listeners.get(name) {
                Some(old) if old.captured => self.tproxy.set(old, None),
                Some(old) => self.ports.set(old, None),
                None => {}
            }
            let view = spec.clone().map(|spec| {
                let state = self.views.lock().states.listener(name, workers);
                Arc::new(ListenerView { spec, state })
            });
            views.push((name.clone(), view));
        }
        for (name, view) in &views {
            let Some(ListenerView { spec, state }) = view.as_deref() else {
                continue;
            };
            let rules = translate::rules(spec, state.clone(), |pool| self.pools[pool].key);
            if spec.mode == schema::Mode::DirectReturn {
                self.direct.insert(name.clone(), rules.clone());
            }
            if spec.captured {
                self.tproxy.set(spec, Some(&rules));
            } else {
                self.ports.set(spec, Some(&rules));
            }
        }
        warnings::warn_of_small_buffers(change);
        self.ports.commit(bound, &mut self.snapshot);
        self.tproxy.commit(&mut self.snapshot);
        self.linger_ends = None;
        update(&mut self.views.lock().listeners, views);
    }

    /// Takes note of an event; [`Self::publish`] puts it into effect.
    pub(crate) fn handle(&mut self, event: Event) {
        match event {
            Event::HealthChanged(pool) | Event::Failover(pool) | Event::Timer(Some(pool)) => {
                self.mark_stale(pool)
            }
            Event::Timer(None) => {
                let now = Instant::now();
                if self.linger_ends.take_if(|ends| *ends <= now).is_some() {
                    self.ports.close_lingering(&mut self.snapshot);
                }
            }
            Event::Resolved(query, outcome) => {
                let pools = self.context.dns.record(&query, outcome);
                self.resolved.extend(pools);
            }
        }
    }

    fn mark_stale(&mut self, pool: Name) {
        if let Some(watcher) = &self.pool_watcher {
            let _ = watcher.send(pool.clone());
        }
        self.stale.insert(pool);
    }

    /// Rebuilds the stale pools, and gives the snapshot to the workers unless it is warming up.
    pub(crate) fn publish(&mut self) {
        for name in mem::take(&mut self.resolved) {
            if let Some(pool) = self.pools.get_mut(&name) {
                pool.find_members(&mut self.context);
            }
            self.stale.insert(name);
        }
        let mut views = Vec::new();
        for name in mem::take(&mut self.stale) {
            let pool = self.pools.get_mut(&name);
            let view = pool.map(|pool| Arc::new(pool.build(&mut self.snapshot, &self.context)));
            let lacks_backends = |view: &PoolView| {
                view.serving.is_starting() && self.pools[&name].is_resolving(&self.context)
            };
            if let (Some(stored), Some(view)) = (&mut self.stored_affinity, &view)
                && !lacks_backends(view)
            {
                stored.restore(&view.serving);
            }
            views.push((name, view));
        }
        update(&mut self.views.lock().pools, views);
        self.budget_descriptors();
        if let Some(WarmUp { pools, ends }) = &mut self.warm_up {
            let serving = |name: &Name| self.snapshot.pools.get(self.pools.get(name)?.key);
            pools.retain(|name| serving(name).is_some_and(|pool| pool.is_starting()));
            if !pools.is_empty() && Instant::now() < *ends {
                return;
            }
        }
        self.warm_up = None;
        self.plane.publish(self.snapshot.clone());
        self.publish_direct();
        if self.ports.has_lingering() && self.linger_ends.is_none() {
            let ends = *self.linger_ends.insert(Instant::now() + LINGER);
            self.context.wake_at(ends, None);
        }
    }

    /// Whether the workers serve exactly what was last committed.
    pub(crate) fn is_settled(&self) -> bool {
        self.warm_up.is_none() && !self.ports.has_lingering() && self.plane.is_settled()
    }

    /// Sets a drain or a weight for the backends that `backend` selects, and returns their names.
    pub(crate) fn set_backends(
        &mut self,
        pool: &str,
        backend: &str,
        value: Override,
    ) -> Result<Vec<String>, SelectError> {
        let Some(live) = self.pools.get_mut(pool) else {
            let hint = suggest(pool, self.desired.pools.keys().map(|name| &**name));
            let pool = pool.into();
            return Err(SelectError::NoPool { pool, hint });
        };
        let names = live.set(backend, value)?;
        self.mark_stale(pool.into());
        self.publish();
        Ok(names)
    }

    /// Looks every DNS name up again, without waiting for its TTL.
    pub(crate) fn resolve_again(&self) {
        self.context.dns.resolver.refresh();
    }

    /// Closes the TCP ports for good. UDP ones stay, since their flows need them, and so do
    /// the TPROXY sockets, whose clients have nowhere else to go.
    pub(crate) fn stop_accepting(&mut self) {
        self.ports.close_for_good(Protocol::Tcp, &mut self.snapshot);
        self.warm_up = None;
        self.publish();
    }

    /// Gives the direct-return listeners, with their pools, to the packet forwarder.
    fn publish_direct(&self) {
        let services = self.direct.iter().filter_map(|(name, listener)| {
            let spec = self.desired.listeners.get(name)?;
            Some(direct::Service {
                encapsulation: self.desired.pools.get(&*spec.pool)?.encapsulation,
                pool: self.snapshot.pools.get(listener.pool)?.clone(),
                listener: listener.clone(),
                spec: spec.clone(),
            })
        });
        self.context.modes.direct.publish(services.collect());
    }
}
