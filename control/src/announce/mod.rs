//! Announces VIPs, which draws clients to this host for as long as it can serve them.
//!
//! One thread compares the listeners and their pools with what is announced, by one of two
//! mechanisms. `route` publishes routes for a BGP daemon. `l2` shares VIPs with the other balancers
//! on a link: `arp_ndp` carries their claims, `heartbeat` shows that they run, and `election`
//! decides who holds each. A `handoff` keeps connections open when that changes.
//! The `guard` closes the host's other ports on a VIP before it is announced.

mod addresses;
mod arp_ndp;
mod election;
mod guard;
mod handoff;
mod heartbeat;
mod l2;
mod route;
mod sys;
pub(crate) mod watchdog;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringway_config::load::Config;
use ringway_config::schema::{AnnounceMethod, Mode, Preference, Settings};
use ringway_host::blocking::BlockingPool;
use ringway_host::{Error, HostState, Rtnetlink};
use ringway_lb::{ListenAddress, Member, Status};
use tracing::{info, warn};

use self::addresses::{SCAN_INTERVAL, Scan};
use self::guard::{Guard, Layout};
use self::l2::L2Announcer;
use self::route::RouteAnnouncer;
use crate::error::CommandError;
use crate::fds::InheritedFds;
use crate::lifecycle::{Lifecycle, Phase, Stage};
use crate::protocol::handover::FdKind;
use crate::views::{PoolView, SharedViews, Views};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

static CHECKS: BlockingPool = BlockingPool::new("guard", 2);

/// The handle to the `announce` thread, which starts when a configuration first asks for it.
pub(crate) struct Announcer {
    views: SharedViews,
    lifecycle: Lifecycle,
    host_state: HostState,
    inherited_fds: Arc<InheritedFds>,
    running: Mutex<Option<Running>>,
    /// `None` while nothing is filtered.
    guard: Mutex<Option<Guard>>,
    /// What the guard's rules will depend on.
    layout: Mutex<Layout>,
    has_begun: AtomicBool,
    announced: Mutex<BTreeMap<IpAddr, bool>>,
    /// The addresses that the host had for itself at the last scan.
    own_addresses: Mutex<BTreeSet<IpAddr>>,
    device: Mutex<Weak<OwnedFd>>,
}

struct Running {
    method: AnnounceMethod,
    /// A message has the thread update at once. It ends when this is dropped.
    wake: mpsc::SyncSender<()>,
    thread: JoinHandle<()>,
}

/// The state of the listeners on a VIP.
#[derive(Clone, Copy)]
struct VipStatus {
    health: VipHealth,
    /// The lowest of its listeners' preferences.
    preference: Preference,
    /// Whether the guard has its rules in place, or will have none.
    is_guarded: bool,
    /// Whether the VIP's clients connect to local sockets, so that the host must have the address.
    is_local: bool,
    /// Whether the node's Service proxy serves all its ports.
    in_kernel: bool,
    /// Whether the workers have connections or flows open on the VIP.
    has_clients: bool,
}

/// Whether a VIP can be served, ordered from worst to best.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum VipHealth {
    Unhealthy(&'static str),
    /// The first probes or DNS look-ups have not ended. A VIP that is announced stays so; otherwise
    /// a reload that replaces every backend would make it flap.
    Undecided,
    Healthy,
}

type VipStatuses = BTreeMap<IpAddr, VipStatus>;

enum Mechanism {
    L2(L2Announcer),
    Route(RouteAnnouncer),
}

impl Announcer {
    pub(crate) fn new(
        views: SharedViews,
        lifecycle: Lifecycle,
        host_state: HostState,
        settings: &Settings,
        inherited_fds: Arc<InheritedFds>,
    ) -> Self {
        Self {
            views,
            lifecycle,
            host_state,
            inherited_fds,
            running: Mutex::default(),
            guard: Mutex::default(),
            layout: Mutex::new(Layout {
                marks: settings.mark_bits,
                route_table: settings.route_table,
                tproxy_sockets: Vec::new(),
                overrides_dnat: false,
            }),
            has_begun: AtomicBool::default(),
            announced: Mutex::default(),
            own_addresses: Mutex::default(),
            device: Mutex::default(),
        }
    }

    /// Returns the method that `config` asks for, unless the thread runs already. Fails if that runs
    /// with the other method.
    pub(crate) fn method_to_start(
        &self,
        config: &Config,
    ) -> Result<Option<AnnounceMethod>, CommandError> {
        let mut listeners = config.desired.listeners.values();
        let of_file = listeners.find_map(|listener| listener.announce);
        let Some(running) = &*self.running.lock() else {
            return Ok(config
                .settings
                .kubernetes
                .and(config.settings.announce)
                .or(of_file));
        };
        if of_file.is_some_and(|method| method != running.method) {
            let cause = "a change between l2 and route needs a restart";
            return Err(config.explicit.error("announce", cause).into());
        }
        Ok(None)
    }

    /// Has the guard bring the clients of captured listeners to these TPROXY sockets. Fails if the
    /// host cannot do that. Call it before [`start`](Self::start).
    pub(crate) async fn capture_to(&self, tproxy_sockets: Vec<ListenAddress>) -> Result<(), Error> {
        let layout = Layout {
            tproxy_sockets,
            ..self.layout.lock().clone()
        };
        let checked = run_check(move || layout.check().map(|()| layout)).await?;
        *self.layout.lock() = checked;
        Ok(())
    }

    /// Opens the mechanism and starts the thread. [`stop`](Self::stop) undoes that.
    pub(crate) async fn start(
        self: &Arc<Self>,
        settings: &Settings,
        method: AnnounceMethod,
    ) -> Result<(), CommandError> {
        let mechanism = match method {
            AnnounceMethod::L2 => {
                let interface = settings.announce_interface.0.clone();
                let is_successor = self.lifecycle.now().phase == Phase::TakingOver;
                L2Announcer::open(interface, &self.host_state, is_successor).map(Mechanism::L2)
            }
            AnnounceMethod::Route => {
                let inherited = self.inherited_fds.take(FdKind::AnnouncedRoutes);
                let announced = self.addresses().into_keys().collect();
                let table = settings.announce_table;
                let routes = RouteAnnouncer::open(&self.host_state, table, inherited, announced);
                routes.await.map(Mechanism::Route)
            }
        };
        let refuse = |error: Error| CommandError::Runtime(format!("announce: {error}"));
        let mechanism = mechanism.map_err(refuse)?;
        let rtnetlink = Rtnetlink::open().map_err(refuse)?;
        self.scan(&rtnetlink).map_err(refuse)?;
        if settings.guards_addresses() {
            let feature = self.host_state.feature("guard");
            let layout = self.layout.lock().clone();
            let guard = run_check(move || Guard::open(feature, layout)).await;
            *self.guard.lock() = guard.inspect_err(guard::warn_of_exposure).ok();
        }
        let announcer = self.clone();
        let (wake, woken) = mpsc::sync_channel(1);
        let thread = thread::Builder::new()
            .name("announce".into())
            .spawn(move || announce(&announcer, mechanism, &rtnetlink, &woken))
            .map_err(|error| refuse(Error::system("start a thread", error)))?;
        *self.running.lock() = Some(Running {
            method,
            wake,
            thread,
        });
        Ok(())
    }

    /// Lets the thread start announcing. Call it once all listeners exist. Until then, what the old
    /// process announced is left alone. It declares the guard, so call it before the host's sweep.
    pub(crate) fn begin(&self) {
        self.update_guard();
        self.has_begun.store(true, Relaxed);
    }

    /// Has the thread act on a change of the listeners now, and not at its next turn.
    pub(crate) fn wake(&self) {
        if let Some(running) = &*self.running.lock() {
            let _ = running.wake.try_send(());
        }
    }

    /// Records the VIPs that the old process announces. They count as announced until our first
    /// update.
    pub(crate) fn inherit(&self, addresses: &[IpAddr]) {
        *self.announced.lock() = addresses.iter().map(|&ip| (ip, true)).collect();
    }

    /// Returns the TUN device that announced routes lead to.
    pub(crate) fn device(&self) -> Option<Arc<OwnedFd>> {
        self.device.lock().upgrade()
    }

    /// Ends the thread and waits for it. It withdraws every VIP, unless another process serves.
    pub(crate) fn stop(&self) {
        if let Some(Running { wake, thread, .. }) = self.running.lock().take() {
            drop(wake);
            let _ = thread.join();
        }
    }

    /// Returns each VIP that may be announced, and whether this process announces it now.
    pub(crate) fn addresses(&self) -> BTreeMap<IpAddr, bool> {
        self.announced.lock().clone()
    }

    /// Returns the addresses that the host has for itself, which the guard leaves alone.
    pub(crate) fn own_addresses(&self) -> BTreeSet<IpAddr> {
        self.own_addresses.lock().clone()
    }

    fn scan(&self, rtnetlink: &Rtnetlink) -> Result<(), Error> {
        let own = Scan::read(rtnetlink)?.own;
        *self.own_addresses.lock() = own.iter().map(|it| it.network.addr()).collect();
        Ok(())
    }

    fn update_guard(&self) {
        if let Some(guard) = &mut *self.guard.lock() {
            let listeners = guard::listeners(&self.views.lock());
            guard.update(listeners, &self.own_addresses.lock());
        }
    }

    fn vip_statuses(&self) -> VipStatuses {
        let mut statuses = vip_statuses(&self.views.lock(), self.lifecycle.now());
        if let Some(guard) = &*self.guard.lock() {
            for (&ip, status) in statuses.iter_mut().filter(|(_, it)| it.is_local) {
                status.is_guarded = guard.is_settled(ip);
            }
        }
        statuses
    }
}

/// Runs `nft` on another thread, because it can hang.
async fn run_check<T: Send + 'static>(
    check: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let result = CHECKS.run(check).await;
    result.map_err(|error| Error::system("run nft", error.into()))?
}

/// The body of the `announce` thread.
fn announce(
    announcer: &Announcer,
    mut mechanism: Mechanism,
    rtnetlink: &Rtnetlink,
    woken: &mpsc::Receiver<()>,
) {
    let is_serving = || announcer.lifecycle.now().phase.accepts();

    let mut last_failure = None;
    let mut has_served = false;
    let mut next_scan = Instant::now();
    loop {
        if let Mechanism::Route(routes) = &mechanism {
            *announcer.device.lock() = routes.device();
        }
        if woken.recv_timeout(mechanism.pause()) == Err(RecvTimeoutError::Disconnected) {
            break;
        }
        has_served |= is_serving();
        // Keep announcing until a handover has finished. If we stopped earlier and the new process
        // hung, the VIP would expire.
        let has_retired = announcer.lifecycle.now().phase == Phase::Retired;
        if !announcer.has_begun.load(Relaxed) || !has_served || has_retired {
            continue;
        }
        let statuses = announcer.vip_statuses();
        let mut result = mechanism.update(&statuses);
        if Instant::now() >= next_scan {
            next_scan = Instant::now() + SCAN_INTERVAL;
            result = result.and(announcer.scan(rtnetlink));
        }
        // This comes second, so that an address has left the host before its rules do.
        announcer.update_guard();
        let failure = result.err().map(|error| error.to_string());
        if let Some(cause) = failure.as_ref().filter(|_| failure != last_failure) {
            warn!(cause, "cannot announce an address; trying on");
        }
        last_failure = failure;

        let now = statuses.keys().map(|&ip| (ip, mechanism.announces(ip)));
        let before = std::mem::replace(&mut *announcer.announced.lock(), now.collect());
        for (&address, status) in &statuses {
            let was_announced = before.get(&address) == Some(&true);
            match (was_announced, mechanism.announces(address)) {
                (false, true) => info!(%address, "address announced"),
                (true, false) => {
                    let reason = match status.health {
                        VipHealth::Unhealthy(reason) => reason,
                        _ => "it is no longer ours to hold",
                    };
                    warn!(%address, reason, "address withdrawn");
                }
                _ => {}
            }
        }
    }
    if is_serving() {
        let _ = mechanism.update(&VipStatuses::new());
        if let Some(mut guard) = announcer.guard.lock().take() {
            guard.update(Vec::new(), &BTreeSet::new());
        }
    }
}

/// Computes the status of each VIP. One with several listeners is healthy while any of them has a
/// backend.
fn vip_statuses(views: &Views, stage: Stage) -> VipStatuses {
    let is_live = stage.is_live();
    // Connections that have gone to the new process still need their address.
    let is_handing_over = stage.phase.is_handing_over();
    let mut statuses = VipStatuses::new();
    let listeners = views.listeners.values();
    for view in listeners.filter(|view| view.spec.announce.is_some()) {
        let listener = &view.spec;
        let stats = &view.state.stats;
        let is_used = stats.connections_active.get() > 0 || stats.flows_active.get() > 0;
        let of_pool = |name: &str| {
            let pool = views.pools.get(name);
            pool.map_or(VipHealth::Undecided, |pool| pool_health(pool))
        };
        let health = if stage.is_draining() {
            VipHealth::Unhealthy("draining")
        } else if !is_live {
            VipHealth::Unhealthy("a worker is stalled")
        } else {
            let best = listener.pools().map(of_pool).max();
            let least = listener.awaits_probes.then_some(VipHealth::Undecided);
            best.max(least).unwrap_or(VipHealth::Undecided)
        };
        let status = VipStatus {
            health,
            preference: listener.preference,
            is_guarded: true,
            is_local: listener.mode != Mode::DirectReturn,
            in_kernel: listener.in_kernel,
            has_clients: is_live && (is_used || is_handing_over),
        };
        for ip in guard::addresses(listener) {
            let known = statuses.entry(ip).or_insert(status);
            known.health = known.health.max(status.health);
            known.preference = known.preference.min(status.preference);
            known.in_kernel &= status.in_kernel;
            known.has_clients |= status.has_clients;
        }
    }
    statuses
}

/// Judges a pool by its active health checks. Ejections do not count: a pool still tries its
/// backends when all are ejected, and only clients can show that they are back.
fn pool_health(pool: &PoolView) -> VipHealth {
    let takes_clients = |member: &Member| member.status == Status::Up && member.weight > 0;
    if pool.serving.members().iter().any(takes_clients) {
        VipHealth::Healthy
    } else if pool.serving.is_starting() {
        VipHealth::Undecided
    } else {
        VipHealth::Unhealthy("no backend is available")
    }
}

impl VipStatus {
    /// Whether the VIP should be announced now.
    fn is_due(self, is_announced: bool) -> bool {
        let may_begin = self.health == VipHealth::Healthy && self.is_guarded;
        let may_go_on = self.health >= VipHealth::Undecided && is_announced;
        (may_begin || may_go_on) && self.preference != Preference::Withheld
    }
}

impl Mechanism {
    fn update(&mut self, statuses: &VipStatuses) -> Result<(), Error> {
        match self {
            Self::L2(l2) => l2.update(statuses),
            Self::Route(routes) => routes.update(statuses),
        }
    }

    /// Returns the time until the next update is due.
    fn pause(&self) -> Duration {
        match self {
            Self::L2(l2) => l2.pause(),
            Self::Route(_) => POLL_INTERVAL,
        }
    }

    fn announces(&self, ip: IpAddr) -> bool {
        match self {
            Self::L2(l2) => l2.holds(ip),
            Self::Route(routes) => routes.publishes(ip),
        }
    }
}
