//! Turns the desired state, health and DNS answers into the snapshot that the workers serve.
//!
//! Each step touches only the listeners and pools that changed.

mod descriptors;
mod dns_watches;
mod handover;
mod pool;
mod ports;
mod resolve;
mod tproxy;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::io;
use std::num::NonZeroU32;
use std::sync::{Arc, Once};
use std::time::Duration;

use ringway_config::schema::{self, Change, Desired, Name, update};
use ringway_config::text::{quote, suggest};
use ringway_host::process;
use ringway_lb::DataPlane;
use ringway_lb::tls::{Routes, Termination};
use ringway_lb::{
    BindError, Key, ListenAddress, ListenerState, PoolSettings, PoolState, Protocol, SmallBuffers,
    Snapshot,
};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tracing::warn;

pub(crate) use self::descriptors::descriptor_warning;
use self::dns_watches::DnsWatches;
pub(crate) use self::handover::HandoverPayload;
use self::pool::LivePool;
use self::ports::Ports;
pub(crate) use self::ports::{ListenerBindError, PreparedSockets};
use self::tproxy::TproxySockets;
use crate::dns::{Outcome, Query};
use crate::fds::InheritedFds;
use crate::health::Checker;
use crate::modes::{Modes, direct};
use crate::protocol::handover::SavedPool;
use crate::views::ListenerView;
use crate::views::SharedViews;

/// How long a change may wait for new backends' first look-ups and probes.
pub(crate) const WARM_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a wildcard socket outlives its replacement by one address.
const LINGER: Duration = Duration::from_millis(500);

/// News from the probing thread. Only changes are sent, so they come at the pace of probes at most.
pub(crate) enum Event {
    Checked(Name),
    Resolved(Query, Outcome),
    /// A time has come that the reconciler asked to be woken at.
    Due(Option<Name>),
}

pub(crate) struct Reconciler {
    plane: Arc<DataPlane>,
    views: SharedViews,
    inherited_fds: Arc<InheritedFds>,
    desired: Desired,
    snapshot: Snapshot,
    ports: Ports,
    tproxy: TproxySockets,
    /// Descriptors that a source needs for itself.
    reserved: usize,
    pools: HashMap<Name, LivePool>,
    /// The rules of the direct-return listeners, which have no port to keep them.
    direct: BTreeMap<Name, Arc<ringway_lb::Listener>>,
    /// The pools to build anew at the next publication.
    stale: HashSet<Name>,
    /// Pools with a new DNS answer. Their members are found once for all of them.
    resolved: HashSet<Name>,
    warm_up: Option<WarmUp>,
    linger_ends: Option<Instant>,
    context: PoolContext,
}

/// A change that the workers have not been given, since some of its pools have nothing to serve
/// with yet. The old snapshot serves meanwhile; the new one would stall TCP and drop datagrams.
struct WarmUp {
    pools: Vec<Name>,
    ends: Instant,
}

/// What a pool needs to find and check its backends.
struct PoolContext {
    workers: usize,
    modes: Arc<Modes>,
    checker: Checker,
    dns: DnsWatches,
    /// What a predecessor knew of each pool, until we take new clients.
    inherited_pools: BTreeMap<String, SavedPool>,
    events: mpsc::UnboundedSender<Event>,
}

impl PoolContext {
    fn wake_at(&self, time: Instant, pool: Option<Name>) {
        let events = self.events.clone();
        tokio::spawn(async move {
            tokio::time::sleep_until(time).await;
            let _ = events.send(Event::Due(pool));
        });
    }
}

impl Reconciler {
    /// Probes and look-ups run on `probes`. Pass what comes out of the channel to [`Self::handle`].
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
        };
        (reconciler, receiver)
    }

    pub(crate) fn desired(&self) -> &Desired {
        &self.desired
    }

    /// The half of a change that can fail. Dropping the result leaves everything as it was.
    pub(crate) fn bind(&self, change: &Change) -> Result<PreparedSockets, ListenerBindError> {
        self.ports.bind(change, |_, error| Err(error))
    }

    /// For a source whose parts have different authors, so that none may hold up another: it waits
    /// for no backend, and leaves out the addresses that it returns until their listener is restated.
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

    /// Opens the sockets for this protocol's captured listeners, and returns their addresses.
    /// What they drop before it has a listener is counted as one named `captured`, which is `like`
    /// this one.
    pub(crate) fn capture(
        &mut self,
        protocol: Protocol,
        like: &schema::Listener,
    ) -> io::Result<Vec<ListenAddress>> {
        let (workers, mark) = (self.context.workers, self.context.modes.marks.untracked);
        let mut views = self.views.lock();
        let view = views.tproxy.get_or_insert_with(|| {
            let (spec, state) = (
                Arc::new(like.clone()),
                ListenerState::new("captured", workers),
            );
            Arc::new(ListenerView { spec, state })
        });
        let nowhere =
            ringway_lb::Pool::new(PoolState::new(""), PoolSettings::default(), Vec::new());
        let unclaimed =
            ringway_lb::Listener::new(view.state.clone(), self.snapshot.pools.insert(nowhere));
        (self.tproxy).open(
            protocol,
            (workers, mark),
            &Arc::new(unclaimed),
            &self.inherited_fds,
            &mut self.snapshot,
        )
    }

    pub(crate) fn reserve_descriptors(&mut self, count: usize) {
        self.reserved = count;
    }

    /// The half that cannot. Returns what the operator should know of it.
    pub(crate) fn commit(
        &mut self,
        change: Change,
        bound: PreparedSockets,
        report_sessions: bool,
    ) -> Vec<String> {
        let mut notes = self.ports.notes(&change, &self.desired);
        notes.extend(absent_addresses(&change));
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

    /// Puts a change into the snapshot.
    fn stage(&mut self, change: Change, bound: PreparedSockets) {
        let mut removed_pools = Vec::new();
        for (name, spec) in &change.pools {
            match (spec, self.pools.get_mut(name)) {
                (Some(spec), Some(pool)) => pool.change(spec.clone(), &mut self.context),
                (Some(spec), None) => {
                    let state = self.views.lock().states.pool(name);
                    let pool = LivePool::new(
                        name,
                        spec.clone(),
                        state,
                        &mut self.snapshot,
                        &mut self.context,
                    );
                    self.pools.insert(name.clone(), pool);
                }
                (None, _) => removed_pools.extend(self.pools.remove(name)),
            }
            self.stale.insert(name.clone());
        }
        // Only now, so that a name that moves between pools keeps its answer.
        for pool in removed_pools {
            pool.remove(&mut self.snapshot, &mut self.context);
        }
        self.context.dns.forget_unused();

        let mut views = Vec::new();
        for (name, spec) in &change.listeners {
            self.direct.remove(name);
            match self.desired.listeners.get(name) {
                Some(old) if old.captured => self.tproxy.set(old, None),
                Some(old) => self.ports.release(old),
                None => {}
            }
            let view = spec.clone().map(|spec| {
                let state = (self.views.lock().states).listener(name, self.context.workers);
                Arc::new(ListenerView { spec, state })
            });
            views.push((name.clone(), view));
        }
        for ListenerView { spec, state } in views.iter().filter_map(|(_, view)| view.as_deref()) {
            let rules = rules(spec, state.clone(), |pool| self.pools[pool].key);
            if spec.mode == schema::Mode::DirectReturn {
                self.direct
                    .insert(state.name.as_str().into(), rules.clone());
            }
            match spec.captured {
                true => self.tproxy.set(spec, Some(&rules)),
                false => self.ports.claim(spec, rules),
            }
        }
        warn_of_small_buffers(&change);
        self.ports.commit(bound, &mut self.snapshot);
        self.tproxy.commit(&mut self.snapshot);
        self.linger_ends = None;
        update(&mut self.views.lock().listeners, views);
        self.context.modes.follow(&change, &self.desired);
        self.desired.apply(change);
    }

    /// Takes note of an event; [`Self::publish`] puts it into effect.
    pub(crate) fn handle(&mut self, event: Event) {
        match event {
            Event::Checked(pool) | Event::Due(Some(pool)) => drop(self.stale.insert(pool)),
            Event::Due(None) => {
                if self
                    .linger_ends
                    .take_if(|ends| *ends <= Instant::now())
                    .is_some()
                {
                    self.ports.close_lingering(&mut self.snapshot);
                }
            }
            Event::Resolved(query, outcome) => {
                (self.resolved).extend(self.context.dns.record(&query, outcome));
            }
        }
    }

    pub(crate) fn publish(&mut self) {
        for name in std::mem::take(&mut self.resolved) {
            if let Some(pool) = self.pools.get_mut(&name) {
                pool.find_members(&mut self.context);
            }
            self.stale.insert(name);
        }
        let views = std::mem::take(&mut self.stale).into_iter().map(|name| {
            let pool = self.pools.get_mut(&name);
            (
                name,
                pool.map(|pool| Arc::new(pool.build(&mut self.snapshot, &self.context))),
            )
        });
        let views = views.collect();
        update(&mut self.views.lock().pools, views);
        self.budget_descriptors();
        if let Some(WarmUp { pools, ends }) = &mut self.warm_up {
            let is_cold = |name: &Name| {
                let pool = self
                    .pools
                    .get(name)
                    .and_then(|pool| self.snapshot.pools.get(pool.key));
                pool.is_some_and(|pool| pool.is_starting())
            };
            pools.retain(is_cold);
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

    /// Returns the names of the backends that `backend` stands for.
    pub(crate) fn drain(
        &mut self,
        pool: &str,
        backend: &str,
        drained: bool,
    ) -> Result<Vec<String>, String> {
        let Some(live) = self.pools.get_mut(pool) else {
            let hint = suggest(pool, self.desired.pools.keys().map(|name| &**name));
            return Err(format!("there is no pool {}; {hint}", quote(pool)));
        };
        let names = live.drain(backend, drained)?;
        self.stale.insert(pool.into());
        self.publish();
        Ok(names)
    }

    pub(crate) fn resolve_again(&self) {
        self.context.dns.refresh();
    }

    /// Closes the TCP ports for good. UDP ones stay, since their flows need them, and so do
    /// captured addresses, whose clients have nowhere else to go.
    pub(crate) fn stop_accepting(&mut self) {
        self.ports.close_for_good(Protocol::Tcp, &mut self.snapshot);
        self.warm_up = None;
        self.publish();
    }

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

fn rules(
    spec: &schema::Listener,
    state: Arc<ListenerState>,
    key_of: impl Fn(&str) -> Key<ringway_lb::Pool>,
) -> Arc<ringway_lb::Listener> {
    let usual = ringway_lb::Listener {
        state,
        pool: key_of(spec.pools().next().expect("a listener has a destination")),
        sni: routes(spec, &key_of).map(Arc::new),
        tls: termination(spec).map(Arc::new),
        transparent: spec.mode == schema::Mode::Transparent,
        masquerade_backends: spec.masquerade_backends.iter().copied().collect(),
        source_overrides: Vec::new(),
        send_proxy: spec.send_proxy,
        send_proxy_udp: spec.send_proxy_udp,
        accept_proxy_from: spec.accept_proxy_from.iter().copied().collect(),
        allow: spec
            .allow
            .0
            .as_ref()
            .map(|networks| networks.iter().copied().collect()),
        deny: spec.deny.iter().copied().collect(),
        max_connections: spec.max_connections,
        max_connections_per_client: spec.max_connections_per_client,
        idle_timeout: spec.idle_timeout,
        keepalive: spec.keepalive,
        handshake_timeout: spec.handshake_timeout,
        half_close_timeout: spec.half_close_timeout,
        udp_idle_timeout: spec.udp_idle_timeout,
        udp_max_flows: NonZeroU32::new(spec.udp_max_flows).unwrap_or(NonZeroU32::MIN),
        udp_replies: spec.udp_replies,
        udp_requests: spec.udp_requests.and_then(NonZeroU32::new),
    };
    let source_overrides =
        spec.source_overrides
            .iter()
            .map(|source_override| ringway_lb::SourceOverride {
                peers: source_override.peers.clone(),
                listener: Arc::new(ringway_lb::Listener {
                    pool: key_of(&source_override.pool),
                    transparent: source_override.mode == schema::Mode::Transparent,
                    masquerade_backends: source_override
                        .masquerade_backends
                        .iter()
                        .copied()
                        .collect(),
                    ..usual.clone()
                }),
            });
    let source_overrides = source_overrides.collect();
    Arc::new(ringway_lb::Listener {
        source_overrides,
        ..usual
    })
}

fn routes(
    spec: &schema::Listener,
    key_of: impl Fn(&str) -> Key<ringway_lb::Pool>,
) -> Option<Routes> {
    let names = spec
        .sni
        .0
        .iter()
        .map(|(name, pool)| (&**name, key_of(pool)));
    (!spec.sni.0.is_empty()).then(|| Routes {
        names: names.collect(),
        fallback: spec.fallback().map(&key_of),
    })
}

fn termination(spec: &schema::Listener) -> Option<Termination> {
    let loaded = spec.tls.iter().flat_map(|certificate| &certificate.loaded);
    Termination::new(&Vec::from_iter(
        loaded.map(|server| server.identity.clone()),
    ))
}

/// Warns once, when the first UDP listener comes.
fn warn_of_small_buffers(change: &Change) {
    static CHECKED: Once = Once::new();
    let listeners = change.listeners.iter().flat_map(|(_, listener)| listener);
    let mut sockets = listeners.flat_map(|listener| listener.sockets());
    if sockets.any(|listen| listen.protocol == Protocol::Udp) {
        CHECKED.call_once(|| {
            if let Some(small) = SmallBuffers::detect() {
                warn!("{small}; {}", small.advice());
            }
        });
    }
}

/// A standby rightly names addresses that it does not hold yet, but so does a typing mistake.
fn absent_addresses(change: &Change) -> Vec<String> {
    let local = std::cell::LazyCell::new(process::LocalAddresses::now);
    let mut seen = HashSet::new();
    let mut notes = Vec::new();
    let mut note = |kind: &str, name: &str, ip, effect: &str| {
        if seen.insert((kind.to_owned(), ip)) && !local.contains(ip) {
            notes.push(format!(
                "{kind} {}: {ip} is not an address of this host; {effect} until it is",
                quote(name)
            ));
        }
    };
    for (name, listener) in &change.listeners {
        // An address that we announce is ours to add.
        let unannounced = listener.iter().filter(|spec| spec.announce.is_none());
        for listen in unannounced.flat_map(|listener| listener.sockets()) {
            if let ringway_lb::Host::Ip(ip) = listen.host {
                note("listener", name, ip, "it gets no clients");
            }
        }
    }
    for (name, pool) in &change.pools {
        let sources = pool.iter().flat_map(|pool| pool.source_addresses());
        // `LocalAddresses` lists no link-local address.
        for source in sources.filter(|source| !source.has_zone()) {
            let ip = source.ip();
            note("pool", name, ip, "nothing can connect from it");
        }
    }
    notes
}
