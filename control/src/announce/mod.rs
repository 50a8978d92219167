//! Draws clients to our addresses for as long as we can serve them.
//!
//! One thread compares the listeners and their pools with what is announced. `route` publishes
//! routes for a BGP daemon. `l2` shares addresses with the other balancers of a link: `wire`
//! carries their claims, and `election` decides who holds each.

mod arp_ndp;
mod election;
mod l2;
mod route;
mod sys;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ringway_config::load::Config;
use ringway_config::schema::{AnnounceMethod, Mode, Settings};
use ringway_host::Error;
use ringway_host::HostState;
use ringway_lb::{Member, Status};
use tracing::{info, warn};

use self::l2::L2Announcer;
use self::route::RouteAnnouncer;
use crate::error::CommandError;
use crate::fds::InheritedFds;
use crate::lifecycle::{Lifecycle, Phase, Stage};
use crate::protocol::handover::FdKind;
use crate::views::PoolView;
use crate::views::{SharedViews, Views};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Does nothing until a configuration asks for it.
pub(crate) struct Announcer {
    views: SharedViews,
    lifecycle: Lifecycle,
    host_state: HostState,
    inherited_fds: Arc<InheritedFds>,
    /// The thread ends when the sender is dropped.
    running: Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>,
    has_begun: AtomicBool,
    announced: Mutex<BTreeMap<IpAddr, bool>>,
    device: Mutex<Weak<OwnedFd>>,
}

/// An address of a listener that is to be announced.
#[derive(Clone, Copy)]
struct VipStatus {
    health: VipHealth,
    /// Sockets here take its clients, so the host must have the address.
    is_local: bool,
    /// Connections or flows are open on it, and the workers carry them.
    has_clients: bool,
}

/// From the worst to the best.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum VipHealth {
    Unhealthy(&'static str),
    /// The first probes or look-ups have not ended. What is announced stays so, or a reload that
    /// replaces every backend would make the address flap.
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
        inherited_fds: Arc<InheritedFds>,
    ) -> Self {
        Self {
            views,
            lifecycle,
            host_state,
            inherited_fds,
            running: Mutex::default(),
            has_begun: AtomicBool::default(),
            announced: Mutex::default(),
            device: Mutex::default(),
        }
    }

    /// The method that `config` asks for, if it is the first to ask for one.
    pub(crate) fn method_to_start(&self, config: &Config) -> Option<AnnounceMethod> {
        let mut listeners = config.desired.listeners.values();
        let method = match config.settings.kubernetes {
            Some(_) => config.settings.announce,
            None => listeners.find_map(|listener| listener.announce),
        };
        method.filter(|_| lock(&self.running).is_none())
    }

    /// Gets ready to announce. [`stop`](Self::stop) takes that back.
    pub(crate) async fn start(
        self: &Arc<Self>,
        settings: &Settings,
        method: AnnounceMethod,
    ) -> Result<(), CommandError> {
        let mechanism = match method {
            AnnounceMethod::L2 => {
                L2Announcer::open(settings.announce_interface.0.clone()).map(Mechanism::L2)
            }
            AnnounceMethod::Route => {
                let inherited = self.inherited_fds.take(FdKind::AnnouncedRoutes);
                let announced = self.addresses().into_keys().collect();
                let routes = RouteAnnouncer::open(
                    &self.host_state,
                    settings.announce_table,
                    inherited,
                    announced,
                );
                routes.await.map(Mechanism::Route)
            }
        };
        let refuse = |error: Error| CommandError::Runtime(format!("announce: {error}"));
        let (mechanism, shared) = (mechanism.map_err(refuse)?, self.clone());
        let (running, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("announce".into());
        let thread = (thread.spawn(move || announce(&shared, mechanism, &stopped)))
            .map_err(|error| refuse(Error::system("start a thread", error)))?;
        *lock(&self.running) = Some((running, thread));
        Ok(())
    }

    /// Says that the listeners are all there. Until then, what a predecessor announced is left alone.
    pub(crate) fn begin(&self) {
        self.has_begun.store(true, Relaxed);
    }

    /// Says what a predecessor announces, which stays so until we know better.
    pub(crate) fn inherit(&self, addresses: &[IpAddr]) {
        *lock(&self.announced) = addresses.iter().map(|&ip| (ip, true)).collect();
    }

    /// The one that announced routes lead to.
    pub(crate) fn device(&self) -> Option<Arc<OwnedFd>> {
        lock(&self.device).upgrade()
    }

    /// Withdraws everything, unless another process serves, and waits for that.
    pub(crate) fn stop(&self) {
        if let Some((running, thread)) = lock(&self.running).take() {
            drop(running);
            let _ = thread.join();
        }
    }

    /// Each address that may be announced, and whether this process does so now.
    pub(crate) fn addresses(&self) -> BTreeMap<IpAddr, bool> {
        lock(&self.announced).clone()
    }
}

fn announce(announcer: &Announcer, mut mechanism: Mechanism, stopped: &mpsc::Receiver<()>) {
    let is_serving = || announcer.lifecycle.now().phase.accepts();
    // A predecessor goes on until it has retired, or a successor that hangs would cost an address.
    let (mut last_failure, mut has_served) = (None, false);
    loop {
        if let Mechanism::Route(routes) = &mechanism {
            *lock(&announcer.device) = routes.device();
        }
        if stopped.recv_timeout(POLL_INTERVAL) != Err(RecvTimeoutError::Timeout) {
            break;
        }
        has_served |= is_serving();
        let has_retired = announcer.lifecycle.now().phase == Phase::Retired;
        if !announcer.has_begun.load(Relaxed) || !has_served || has_retired {
            continue;
        }
        let statuses = statuses(&announcer.views.lock(), announcer.lifecycle.now());
        let failure = mechanism
            .update(&statuses)
            .err()
            .map(|error| error.to_string());
        if let Some(cause) = failure.as_ref().filter(|_| failure != last_failure) {
            warn!(cause, "cannot announce an address; trying on");
        }
        last_failure = failure;

        let now = statuses
            .keys()
            .map(|&ip| (ip, mechanism.announces(ip)))
            .collect();
        let before = std::mem::replace(&mut *lock(&announcer.announced), now);
        for (&address, status) in &statuses {
            match (
                before.get(&address) == Some(&true),
                mechanism.announces(address),
            ) {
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
    }
}

/// An address with several listeners is worth announcing while any of them has a backend.
fn statuses(views: &Views, stage: Stage) -> VipStatuses {
    let is_live = stage.is_live();
    // Connections that have gone to a successor still need their address.
    let is_handing_over = stage.phase.is_handing_over();
    let unhealthy =
        (stage.is_draining().then_some("draining")).or((!is_live).then_some("a worker is stalled"));
    let mut statuses = VipStatuses::new();
    for view in views
        .listeners
        .values()
        .filter(|view| view.spec.announce.is_some())
    {
        let (listener, stats) = (&view.spec, &view.state.stats);
        let is_used = stats.connections_active.get() > 0 || stats.flows_active.get() > 0;
        let of_pool = |name: &str| {
            views
                .pools
                .get(name)
                .map_or(VipHealth::Undecided, |pool| health(pool))
        };
        let best = listener.pools().map(of_pool).max();
        let status = VipStatus {
            health: unhealthy
                .map(VipHealth::Unhealthy)
                .or(best)
                .unwrap_or(VipHealth::Undecided),
            is_local: listener.mode != Mode::DirectReturn,
            has_clients: is_live && (is_used || is_handing_over),
        };
        for listen in &listener.listen {
            if let Some(ip) = listen.host.ip() {
                let known = statuses.entry(ip).or_insert(status);
                known.health = known.health.max(status.health);
                known.has_clients |= status.has_clients;
            }
        }
    }
    statuses
}

/// Passive health has no say: a pool still tries its backends when all are ejected, and only
/// clients can show that they are back.
fn health(pool: &PoolView) -> VipHealth {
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
    fn is_due(self, is_announced: bool) -> bool {
        self.health == VipHealth::Healthy || self.health == VipHealth::Undecided && is_announced
    }
}

impl Mechanism {
    fn update(&mut self, statuses: &VipStatuses) -> Result<(), Error> {
        match self {
            Self::L2(l2) => l2.update(statuses),
            Self::Route(routes) => routes.update(statuses),
        }
    }

    fn announces(&self, ip: IpAddr) -> bool {
        match self {
            Self::L2(l2) => l2.holds(ip),
            Self::Route(routes) => routes.publishes(ip),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
