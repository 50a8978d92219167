//! The document behind `/status.json` and `ringway status`. Its field names are a stable interface.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::Arc;

use ringway_config::keys::parse::Keyword;
use ringway_config::schema::{Listen, Target};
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
    /// The default pool. `None` if the listener has routes and no fall-back.
    pub(crate) pool: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) sni: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) first_bytes: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) on_silence: Option<String>,
    #[serde(default)]
    pub(crate) max_connections: Option<u32>,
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
    /// The name of the backend to which `first` sends new clients.
    #[serde(default)]
    pub(crate) active_backend: Option<String>,
    pub(crate) health: Option<String>,
    /// How many listeners have the pool. Its backends count the traffic of them all.
    #[serde(default)]
    pub(crate) listeners: usize,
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
    /// The weight that it would have without `ringway weight`.
    #[serde(default)]
    pub(crate) configured_weight: Option<u32>,
    pub(crate) backup: bool,
    pub(crate) max_connections: Option<u32>,
    pub(crate) connections_active: u64,
    pub(crate) connections_total: u64,
    pub(crate) bytes_to_backend: u64,
    pub(crate) bytes_to_client: u64,
    pub(crate) errors: ByCause,
    pub(crate) last_failure: Option<LastFailure>,
    #[serde(default)]
    pub(crate) down_seconds: Option<u64>,
    #[serde(default)]
    pub(crate) failing: Option<Failing>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) agent: Option<Agent>,
}

/// The clients that a backend has failed since it last served one.
#[derive(Deserialize, Serialize)]
pub(crate) struct Failing {
    pub(crate) clients: u32,
    /// The time since the last of them.
    pub(crate) age_seconds: u64,
}

/// What a backend's agent has said.
#[derive(Deserialize, Serialize)]
pub(crate) struct Agent {
    pub(crate) weight_percent: u32,
    pub(crate) drained: bool,
    /// Why the agent has the backend down.
    pub(crate) down: Option<String>,
    /// Why the last question got no answer.
    pub(crate) error: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct LastFailure {
    pub(crate) time: String,
    pub(crate) age_seconds: u64,
    pub(crate) reason: String,
}

/// Counts by cause, without the causes that have not occurred.
pub(crate) type ByCause = BTreeMap<String, u64>;

/// Which listeners to list. Unless that is all of them, only their pools are listed, and on the
/// first page the matching pools that no listener has.
#[derive(Default, PartialEq)]
pub(crate) struct Selection {
    /// Lower-case text to look for in the names and addresses of a listener, its pools and their
    /// backends.
    pub(crate) text: String,
    /// Lists only the listeners that are full, or whose pool has a problem.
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
    let mut users = HashMap::<String, usize>::new();
    for pool in listeners.iter().flat_map(|view| view.spec.pools()) {
        *users.entry(pool.to_owned()).or_default() += 1;
    }
    let listeners_matched = selection.narrow(&mut listeners, &mut pools, &users);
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
        pools: Lazy(pools, |view: &PoolView| {
            pool(
                view,
                users.get(&view.serving.state().name).copied().unwrap_or(0),
            )
        }),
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
        users: &HashMap<String, usize>,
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
        // For each pool: whether it has the text, and whether it has a problem.
        let facts = pools.iter().map(|pool| {
            let facts = (is_found(pool), self.problems && has_problem(pool));
            (pool.serving.state().name.clone(), facts)
        });
        let facts: HashMap<String, (bool, bool)> = facts.collect();
        listeners.retain(|view| {
            let pools = || view.spec.pools().filter_map(|pool| facts.get(pool));
            let is_found = || {
                pools().any(|&(is_found, _)| is_found)
                    || has_text(&view.state.name)
                    || view
                        .spec
                        .listen
                        .iter()
                        .any(|it| has_text(it) || self.names_port_of(it))
                    || view
                        .spec
                        .sni
                        .0
                        .keys()
                        .any(|it| has_text(it) || self.is_under(it))
            };
            let has_problem = || is_full(view) || pools().any(|&(_, has_problem)| has_problem);
            (!self.problems || has_problem()) && is_found()
        });
        let matched = listeners.len();
        let limit = self.limit.unwrap_or(usize::MAX);
        listeners.drain(..self.offset.min(matched));
        listeners.truncate(limit);
        let listed = HashSet::<&str>::from_iter(listeners.iter().flat_map(|it| it.spec.pools()));
        let mut room = if self.offset == 0 { limit } else { 0 };
        pools.retain(|pool| {
            let name = &pool.serving.state().name;
            let (is_found, has_problem) = facts[name];
            let is_extra =
                room > 0 && is_found && has_problem == self.problems && !users.contains_key(name);
            room -= usize::from(is_extra);
            is_extra || listed.contains(&**name)
        });
        matched
    }

    /// Whether the text is a port within the range of `listen`, alone or after that address.
    fn names_port_of(&self, listen: &Listen) -> bool {
        let (before, port) = self.text.rsplit_once(':').unwrap_or(("", &self.text));
        port.parse().is_ok_and(|port| listen.ports.contains(&port))
            && listen.to_string().contains(before)
    }

    /// Whether the text is a server name that `wildcard` matches.
    fn is_under(&self, wildcard: &str) -> bool {
        wildcard
            .strip_prefix('*')
            .is_some_and(|end| self.text.ends_with(end))
    }
}

/// Whether a listener is at its `max_connections`.
fn is_full(view: &ListenerView) -> bool {
    let active = view.state.stats.connections_active.get();
    view.spec
        .max_connections
        .is_some_and(|limit| active >= limit)
}

/// Whether a pool has no backend for clients, a name that does not resolve, clients in its queue, or
/// a backend that is out of use or failing. A weight of 0 is a choice, and no problem.
fn has_problem(pool: &PoolView) -> bool {
    let now = Time::now();
    let is_unwell = |member: &Member| {
        member.status != ringway_lb::Status::Up
            || member.backend.is_ejected(now)
            || member.backend.failing().is_some()
    };
    pool.available() == 0
        || !pool.unresolved.is_empty()
        || pool.serving.state().queued() > 0
        || pool.serving.members().iter().any(is_unwell)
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
        first_bytes: view.spec.first_bytes.0.clone(),
        on_silence: view.spec.on_silence.clone(),
        max_connections: view.spec.max_connections,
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

fn pool(view: &PoolView, listeners: usize) -> Pool {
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
        active_backend: view
            .serving
            .active_backend(Time::now())
            .map(|it| it.name.clone()),
        health: check.map(|check| check.kind.word().to_owned()),
        listeners,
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
    let agent = view.and_then(|view| view.agent.as_ref()).map(|agent| {
        let state = agent.lock();
        Agent {
            weight_percent: state.advice.weight_percent(),
            drained: state.advice.drained,
            down: state.advice.down.clone(),
            error: state.error.clone(),
        }
    });
    let seconds_since = |time| Time::now().since(time).as_secs();
    let state = match view {
        None => "removed",
        Some(view) if view.up.is_none() => "checking",
        Some(view) if view.up == Some(false) => "down",
        Some(_) if drained || agent.as_ref().is_some_and(|agent| agent.drained) => "draining",
        Some(_) if backend.is_ejected(Time::now()) => "ejected",
        Some(_) => "up",
    };
    let failure = view.and_then(|view| view.health.as_ref()?.state().last_failure.clone());
    let stats = &backend.stats;
    Backend {
        name: backend.name.clone(),
        address: backend.describe(Target::from(backend.address)),
        state: state.to_owned(),
        drained,
        weight: view.map_or(0, |view| view.weight),
        configured_weight: view.map(|view| view.configured_weight),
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
        down_seconds: view.and_then(|view| view.down_since).map(seconds_since),
        failing: backend.failing().map(|(clients, last)| Failing {
            clients,
            age_seconds: seconds_since(last),
        }),
        agent,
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
struct Lazy<View, Make>(Vec<Arc<View>>, Make);

impl<View, Item: Serialize, Make: Fn(&View) -> Item> Serialize for Lazy<View, Make> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|view| self.1(view)))
    }
}
