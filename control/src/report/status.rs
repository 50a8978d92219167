//! The document behind `/status.json` and `ringway status`. Its field names are a stable interface.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::Arc;

use ringway_config::keys::parse::Keyword;
use ringway_config::schema::Target;
use ringway_lb::stats::{BackendError, Direction, DropReason, ListenerStats, TcpError};
use ringway_lb::{Member, Time};
use serde::{Deserialize, Serialize, Serializer};

use crate::log;
use crate::log::timestamp;
use crate::state::ProcessState;
use crate::views::{BackendView, ListenerView, PoolView};

/// The whole document. The lists are generic, so that the server can make their items one at a time
/// as it writes them.
#[derive(Deserialize, Serialize)]
pub(crate) struct Status<Listeners = Vec<Listener>, Pools = Vec<Pool>> {
    pub(crate) version: String,
    pub(crate) pid: u32,
    pub(crate) state: String,
    pub(crate) uptime_seconds: f64,
    pub(crate) engine: String,
    pub(crate) engine_fallback_reason: Option<String>,
    pub(crate) workers: usize,
    pub(crate) workers_stalled: usize,
    pub(crate) config: Config,
    pub(crate) kubernetes: Option<Kubernetes>,
    pub(crate) totals: Totals,
    pub(crate) listeners_matched: usize,
    pub(crate) listeners: Listeners,
    pub(crate) pools: Pools,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Config {
    pub(crate) path: Option<String>,
    pub(crate) reloads_applied: u64,
    pub(crate) reloads_refused: u64,
    pub(crate) last_reload_error: Option<String>,
    pub(crate) restart_needed: Vec<String>,
}

/// Where a role's Services have come from.
#[derive(Deserialize, Serialize)]
pub(crate) struct Kubernetes {
    pub(crate) synced: bool,
    pub(crate) from_state_file: bool,
    pub(crate) last_updated: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Totals {
    pub(crate) listeners: usize,
    pub(crate) pools: usize,
    pub(crate) backends: usize,
    pub(crate) backends_available: usize,
    #[serde(flatten)]
    pub(crate) traffic: Traffic,
    pub(crate) connection_errors: u64,
    pub(crate) datagrams_dropped: u64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Listener {
    pub(crate) name: String,
    pub(crate) listen: Vec<String>,
    /// Only in the node role: `proxy` or `kernel`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) path: Option<String>,
    /// The default pool. `None` if the listener routes by `sni` and has no fall-back.
    pub(crate) pool: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) sni: BTreeMap<String, String>,
    #[serde(flatten)]
    pub(crate) traffic: Traffic,
    pub(crate) connection_errors: ByCause,
    pub(crate) datagrams_dropped: ByCause,
}

/// The traffic of one listener, or of all.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Traffic {
    pub(crate) connections_active: u64,
    pub(crate) connections_total: u64,
    pub(crate) udp_flows_active: u64,
    pub(crate) udp_flows_total: u64,
    pub(crate) bytes_to_backend: u64,
    pub(crate) bytes_to_client: u64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Pool {
    pub(crate) name: String,
    pub(crate) balance: String,
    pub(crate) health: Option<String>,
    pub(crate) connections_queued: usize,
    pub(crate) backends_available: usize,
    pub(crate) unresolved: BTreeMap<String, String>,
    pub(crate) backends: Vec<Backend>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Backend {
    pub(crate) name: String,
    pub(crate) address: String,
    pub(crate) state: String,
    pub(crate) drained: bool,
    pub(crate) weight: u32,
    pub(crate) backup: bool,
    pub(crate) max_connections: Option<u32>,
    pub(crate) connections_active: u64,
    pub(crate) connections_total: u64,
    pub(crate) bytes_to_backend: u64,
    pub(crate) bytes_to_client: u64,
    pub(crate) errors: ByCause,
    pub(crate) last_failure: Option<LastFailure>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct LastFailure {
    pub(crate) time: String,
    pub(crate) age_seconds: u64,
    pub(crate) reason: String,
}

/// Counts by cause, without the causes that have not occurred.
pub(crate) type ByCause = BTreeMap<String, u64>;

/// Which listeners to list. Unless that is all of them, only their pools are listed.
#[derive(Default, PartialEq)]
pub(crate) struct Selection {
    /// Lower-case text to look for in the names and addresses of a listener, its pools and their
    /// backends.
    pub(crate) text: String,
    /// Lists only the listeners with a backend that is not available, or a name that does not
    /// resolve.
    pub(crate) problems: bool,
    pub(crate) offset: usize,
    pub(crate) limit: Option<usize>,
}

pub(crate) fn write(
    process: &ProcessState,
    selection: &Selection,
    out: &mut dyn io::Write,
) -> serde_json::Result<()> {
    process.collect_counts();
    let (mut listeners, mut pools) = process.views.lock().list();
    let has_paths = process
        .cluster
        .as_ref()
        .is_some_and(|it| it.read().paths.is_some() || it.read().is_leader.is_some());
    let totals = totals(&listeners, &pools);
    let listeners_matched = selection.narrow(&mut listeners, &mut pools);
    let reloads = process.reloads.lock().clone();
    let config_path = process.config_path.as_ref();
    let now = process.lifecycle.now();
    let state = if !now.is_live() {
        "stalled"
    } else if now.is_stopping {
        "stopping"
    } else if now.is_draining() {
        "draining"
    } else {
        "serving"
    };
    let sync = process.cluster.as_ref().map(|cluster| cluster.read());
    let status = Status {
        version: crate::VERSION.to_owned(),
        pid: std::process::id(),
        state: state.to_owned(),
        uptime_seconds: process.started.0.elapsed().as_millis() as f64 / 1e3,
        engine: process.plane.engine().to_string(),
        engine_fallback_reason: process.plane.uring_unavailable().map(ToString::to_string),
        workers: process.plane.workers().len(),
        workers_stalled: now.stalled_workers,
        config: Config {
            path: config_path.map(|path| path.display().to_string()),
            reloads_applied: reloads.applied,
            reloads_refused: reloads.refused,
            last_reload_error: reloads.error,
            restart_needed: reloads
                .restart_needed
                .iter()
                .map(|&key| key.into())
                .collect(),
        },
        kubernetes: sync.map(|sync| Kubernetes {
            synced: sync.is_synced(),
            from_state_file: sync.is_from_state_file,
            last_updated: sync.last_updated.map(|it| log::timestamp(it).to_string()),
        }),
        totals,
        listeners_matched,
        listeners: Lazy(
            listeners,
            if has_paths {
                service_listener
            } else {
                listener
            },
        ),
        pools: Lazy(pools, pool),
    };
    serde_json::to_writer(out, &status)
}

impl Selection {
    /// Drops the listeners and pools that are not selected. Returns how many listeners match,
    /// before `offset` and `limit`.
    fn narrow(
        &self,
        listeners: &mut Vec<Arc<ListenerView>>,
        pools: &mut Vec<Arc<PoolView>>,
    ) -> usize {
        if *self == Self::default() {
            return listeners.len();
        }
        let has_text = |text: &dyn ToString| {
            self.text.is_empty() || text.to_string().to_lowercase().contains(&self.text)
        };
        let is_found = |pool: &PoolView| {
            let mut backends = pool.serving.members().iter().map(|member| &member.backend);
            has_text(&pool.serving.state().name)
                || backends.any(|b| has_text(&b.name) || has_text(&b.address))
        };
        let has_problem = |pool: &PoolView| {
            pool.available() < pool.backends.len().max(1) || !pool.unresolved.is_empty()
        };
        let candidates = pools
            .iter()
            .filter(|pool| !self.problems || has_problem(pool));
        let found: HashMap<&str, bool> = candidates
            .map(|pool| (pool.serving.state().name.as_str(), is_found(pool)))
            .collect();
        listeners.retain(|view| {
            let is_found = || {
                has_text(&view.state.name) || view.spec.listen.iter().any(|listen| has_text(listen))
            };
            let mut in_pools = view.spec.pools().filter_map(|pool| found.get(pool));
            in_pools.any(|&in_pool| in_pool || is_found())
        });
        let matched = listeners.len();
        listeners.drain(..self.offset.min(matched));
        listeners.truncate(self.limit.unwrap_or(usize::MAX));
        let used: HashSet<&str> = listeners
            .iter()
            .flat_map(|view| view.spec.pools())
            .collect();
        pools.retain(|pool| used.contains(&*pool.serving.state().name));
        matched
    }
}

impl Traffic {
    fn add(&mut self, stats: &ListenerStats) {
        let bytes = |direction| stats.traffic.sum(|t| &t.forwarded.bytes[direction]);
        self.connections_active += u64::from(stats.connections_active.get());
        self.connections_total += stats.connections.get();
        self.udp_flows_active += u64::from(stats.flows_active.get());
        self.udp_flows_total += stats.flows.get();
        self.bytes_to_backend += bytes(Direction::ToBackend);
        self.bytes_to_client += bytes(Direction::ToClient);
    }
}

fn totals(listeners: &[Arc<ListenerView>], pools: &[Arc<PoolView>]) -> Totals {
    let mut totals = Totals {
        listeners: listeners.len(),
        pools: pools.len(),
        backends: pools.iter().map(|pool| pool.backends.len()).sum(),
        backends_available: pools.iter().map(|pool| pool.available()).sum(),
        ..Totals::default()
    };
    for stats in listeners.iter().map(|view| &view.state.stats) {
        let drops = DropReason::ALL.map(|cause| stats.traffic.sum(|t| &t.drops[cause]));
        totals.traffic.add(stats);
        totals.connection_errors += stats.errors.iter().map(|count| count.get()).sum::<u64>();
        totals.datagrams_dropped += drops.iter().sum::<u64>();
    }
    totals
}

fn listener(view: &ListenerView) -> Listener {
    let stats = &view.state.stats;
    let mut traffic = Traffic::default();
    traffic.add(stats);
    let errors = TcpError::ALL.map(|cause| (cause.label(), stats.errors[cause].get()));
    let drops =
        DropReason::ALL.map(|cause| (cause.label(), stats.traffic.sum(|t| &t.drops[cause])));
    let listen = view.spec.listen.iter().map(ToString::to_string);
    let sctp = view
        .spec
        .sctp
        .iter()
        .map(|address| format!("sctp://{address}"));
    Listener {
        name: view.state.name.clone(),
        listen: listen.chain(sctp).collect(),
        path: None,
        pool: view.spec.fallback().map(str::to_owned),
        sni: view.spec.sni.0.clone(),
        traffic,
        connection_errors: by_cause(errors),
        datagrams_dropped: by_cause(drops),
    }
}

/// Describes a listener of a Kubernetes role.
fn service_listener(view: &ListenerView) -> Listener {
    let path = if view.spec.in_kernel {
        "kernel"
    } else {
        "proxy"
    };
    Listener {
        path: Some(path.to_owned()),
        ..listener(view)
    }
}

fn pool(view: &PoolView) -> Pool {
    let state = view.serving.state();
    let check = view.spec.health.as_ref();
    let members = view
        .members()
        .map(|(member, view)| backend(&member.backend, Some((member, view))));
    let removed = state.removed.in_use();
    let removed = removed.iter().map(|removed| backend(removed, None));
    Pool {
        name: state.name.clone(),
        balance: view.spec.balance.word().to_owned(),
        health: check.map(|check| check.kind.word().to_owned()),
        connections_queued: state.queued(),
        backends_available: view.available(),
        unresolved: view.unresolved.iter().cloned().collect(),
        backends: members.chain(removed).collect(),
    }
}

/// Describes a backend. One that was removed from its pool and is still in use has no `membership`.
fn backend(backend: &ringway_lb::Backend, membership: Option<(&Member, &BackendView)>) -> Backend {
    let (member, view) = membership.unzip();
    let drained = view.is_some_and(|view| view.drained);
    let state = match view {
        None => "removed",
        Some(view) if view.up.is_none() => "checking",
        Some(view) if view.up == Some(false) => "down",
        Some(_) if drained => "draining",
        Some(_) if backend.is_ejected(Time::now()) => "ejected",
        Some(_) => "up",
    };
    let failure = view.and_then(|view| view.health.as_ref()?.state().last_failure.clone());
    let stats = &backend.stats;
    Backend {
        name: backend.name.clone(),
        address: Target::from(backend.address).to_string(),
        state: state.to_owned(),
        drained,
        weight: view.map_or(0, |view| view.weight),
        backup: member.is_some_and(|member| member.backup),
        max_connections: member.and_then(|member| member.max_connections),
        connections_active: stats.active.get().into(),
        connections_total: stats.connections.get(),
        bytes_to_backend: stats.traffic.sum(|t| &t.bytes[Direction::ToBackend]),
        bytes_to_client: stats.traffic.sum(|t| &t.bytes[Direction::ToClient]),
        errors: by_cause(BackendError::ALL.map(|cause| (cause.label(), stats.errors[cause].get()))),
        last_failure: failure.map(|(time, reason)| LastFailure {
            time: timestamp(time),
            age_seconds: time.elapsed().unwrap_or_default().as_secs(),
            reason,
        }),
    }
}

fn by_cause(counts: impl IntoIterator<Item = (&'static str, u64)>) -> ByCause {
    counts
        .into_iter()
        .filter(|&(_, count)| count > 0)
        .map(|(cause, count)| (cause.to_owned(), count))
        .collect()
}

/// A list whose items are made as they are written.
struct Lazy<View, Item>(Vec<Arc<View>>, fn(&View) -> Item);

impl<View, Item: Serialize> Serialize for Lazy<View, Item> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|view| self.1(view)))
    }
}
