//! Plans the Services that changed, and applies the difference from their last plans.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::Change;
use ringway_host::Transport;
use ringway_kube::catalog::Catalog;
use ringway_kube::events::Recorder;
use ringway_kube::node::capture::SetEntry;
use ringway_kube::node::dnat::StaleFlows;
use ringway_kube::node::frontends::{Claims, Frontend};
use ringway_kube::node::host_scan::Bridge;
use ringway_kube::node::info::NodeInfo;
use ringway_kube::node::path::{Path, PathChoice};
use ringway_kube::node::plan::{Plan, Planner};
use ringway_kube::node::rules::{Changes, InUse, Layout, NodeRules};
use ringway_kube::node::tracking::ProxySockets;
use ringway_kube::objects::{Id, Service};
use ringway_kube::sync_status::PathCounts;
use ringway_kube::translate::ResourceNames;
use ringway_kube::warning::Warning;
use tokio::time::Instant;

use super::health_ports::HealthPorts;
use crate::http;
use crate::lifecycle::Phase;
use crate::reconcile::Reconciler;
use crate::state::ProcessState;

/// How long a failure to bind is retried quickly and not reported. A port that we or the old
/// process have just closed stays in use for some milliseconds.
const GRACE: Duration = Duration::from_millis(600);
const QUICK_RETRY: Duration = Duration::from_millis(50);

/// After an update of this many Services, the heap is trimmed.
const LARGE_UPDATE: usize = 200;

pub(super) struct Serving {
    process: Arc<ProcessState>,
    recorder: Recorder,
    /// `None` without the privileges for nftables.
    rules: Option<NodeRules>,
    health_ports: HealthPorts,
    claims: Claims,
    served: HashMap<Id, Served>,
    /// How many of `served` are on the kernel path.
    in_kernel: usize,
    /// The Services with a port that could not be bound, and since when.
    unbound: HashMap<Id, Instant>,
    /// The Services with an endpoint in slow start, and when its weight next rises.
    ramping: HashMap<Id, Instant>,
    /// The Services that have taken the kernel path since the last [`Self::take_follow_up`].
    switched: Vec<Id>,
    /// The paths that have rules on the host. One that no Service takes may still have connections.
    in_use: InUse,
    /// What the last update chose the paths by.
    paths: PathChoice,
    /// Whether the next follow-up puts the proxy's open connections into conntrack.
    must_track: bool,
    has_begun: bool,
}

/// The part of a plan that is kept once it is in effect, to work out the next change.
#[derive(Default)]
struct Served {
    path: Option<Path>,
    /// Whether the workers have its listeners.
    has_workers: bool,
    names: ResourceNames,
    set_entries: Box<[SetEntry]>,
}

/// What is left to do once the host has the rules of an update.
#[derive(Default)]
pub(super) struct FollowUp {
    pub(super) stale_flows: StaleFlows,
    /// The Services whose listeners the workers can then let go of.
    pub(super) switched: Vec<Id>,
    pub(super) must_track: bool,
}

impl Serving {
    pub(super) fn new(recorder: Recorder, rules: Option<NodeRules>, http: http::Context) -> Self {
        Self {
            process: http.process.clone(),
            recorder,
            in_use: rules
                .as_ref()
                .map(NodeRules::found_on_host)
                .unwrap_or_default(),
            rules,
            health_ports: HealthPorts::new(http),
            claims: Claims::default(),
            served: HashMap::new(),
            in_kernel: 0,
            unbound: HashMap::new(),
            ramping: HashMap::new(),
            switched: Vec::new(),
            paths: PathChoice::default(),
            must_track: false,
            has_begun: false,
        }
    }

    pub(super) fn unbound(&self) -> impl Iterator<Item = &Id> {
        self.unbound.keys()
    }

    /// When to retry the [`unbound`](Self::unbound) Services, if one of them has only just failed.
    pub(super) fn next_try(&self) -> Option<Instant> {
        let is_fresh = |since: &Instant| since.elapsed() < GRACE + QUICK_RETRY;
        self.unbound
            .values()
            .any(is_fresh)
            .then(|| Instant::now() + QUICK_RETRY)
    }

    /// When slow start next needs an update.
    pub(super) fn next_step(&self) -> Option<Instant> {
        self.ramping.values().min().copied()
    }

    pub(super) fn is_in_kernel(&self, service: &Id) -> bool {
        let served = self.served.get(service);
        served.is_some_and(|served| served.path == Some(Path::Kernel))
    }

    pub(super) fn path_counts(&self, node: &NodeInfo) -> PathCounts {
        let proxy = self.served.len() - self.in_kernel;
        PathCounts {
            proxy,
            kernel: self.in_kernel,
            bypassing_policy: if node.paths.has_policy_engine {
                proxy
            } else {
                0
            },
        }
    }

    pub(super) fn take_follow_up(&mut self) -> FollowUp {
        let rules = self.rules.as_mut();
        FollowUp {
            stale_flows: rules
                .map(|it| take(&mut it.dnat.stale_flows))
                .unwrap_or_default(),
            switched: take(&mut self.switched),
            must_track: take(&mut self.must_track),
        }
    }

    /// Has the next follow-up look at the flows of every UDP frontend, and at those that are `left`.
    pub(super) fn recheck_flows(&mut self, left: StaleFlows) {
        if let Some(rules) = &mut self.rules {
            rules.dnat.recheck_flows(left);
        }
    }

    /// Has the next plan of a Service on the kernel path leave the workers out.
    pub(super) fn finish_switch(&mut self, service: &Id) {
        if let Some(served) = self.served.get_mut(service) {
            served.has_workers = served.path == Some(Path::Proxy);
        }
    }

    pub(super) fn track_again(&mut self) {
        self.must_track = true;
    }

    /// Returns the proxy's sockets, if they may have a filter to pass and may be tracked.
    pub(super) fn sockets_to_track(&self) -> Option<ProxySockets> {
        let is_ruled_out = self.paths.settings_needing_proxy.contains(&"notrack");
        let is_due = self.in_use.proxy && self.paths.usual() == Path::Kernel && !is_ruled_out;
        is_due.then(|| self.sockets())?
    }

    /// Returns the same, if only old connections keep the rules of the kernel path on the host.
    pub(super) fn sockets_beside_old_dnat(&self) -> Option<ProxySockets> {
        let is_left = self.has_begun && self.in_use.kernel && self.paths.usual() == Path::Proxy;
        is_left.then(|| self.sockets())?
    }

    fn sockets(&self) -> Option<ProxySockets> {
        let tcp = self
            .claims
            .frontends()
            .filter(|it| it.protocol == Transport::Tcp);
        Some(ProxySockets {
            marks: self.rules.as_ref()?.marks(),
            frontends: tcp.map(|frontend| frontend.address).collect(),
        })
    }

    /// Has the next update remove the rules of the kernel path, unless the node is back on it.
    pub(super) fn forget_old_dnat(&mut self) {
        self.in_use.kernel = false;
    }

    pub(super) fn update(
        &mut self,
        catalog: &mut Catalog,
        node: &NodeInfo,
        bridges: &[Bridge],
        defaults: &Defaults,
        reconciler: &mut Reconciler,
    ) {
        let now = Instant::now();
        let due = self.ramping.iter().filter(|&(_, &step)| step <= now);
        catalog.touch(due.map(|(id, _)| id));
        let is_large = catalog.changed().nth(LARGE_UPDATE).is_some();
        let changes = self.plan_changed(catalog, node, defaults, reconciler);

        if self.paths != node.paths {
            self.paths = node.paths.clone();
            self.must_track = true;
        }
        self.in_use.kernel |= self.paths.usual() == Path::Kernel;
        self.in_use.proxy = self.paths.usual() == Path::Proxy
            || self.served.len() > self.in_kernel
            || self.in_use.proxy && self.may_have_connections();
        if let Some(rules) = &mut self.rules {
            let layout = Layout {
                in_use: self.in_use,
                bridges: bridges.to_vec(),
                pods: (*node.pods).clone(),
            };
            rules.update(layout, changes);
        }
        if is_large {
            ringway_lb::trim_heap();
        }
    }

    /// Whether the workers have connections, or may be about to get some.
    fn may_have_connections(&self) -> bool {
        let stage = self.process.lifecycle.now();
        let is_handing_over = !stage.is_ready || stage.phase != Phase::Serving;
        is_handing_over
            || self.process.plane.connections() > 0
            || self.served.values().any(|served| served.has_workers)
    }

    /// Plans the Services that changed, and gives the reconciler its part. Returns the part for
    /// nftables.
    fn plan_changed(
        &mut self,
        catalog: &mut Catalog,
        node: &NodeInfo,
        defaults: &Defaults,
        reconciler: &mut Reconciler,
    ) -> Changes {
        let mut changes = Changes::default();
        let mut changed = catalog.take_changed();
        if std::mem::replace(&mut self.has_begun, true) && changed.is_empty() {
            return changes;
        }
        let update = |id| self.claims.update_claims(id, catalog.service(id), node);
        let competitors: Vec<Id> = changed.iter().flat_map(update).collect();
        changed.extend(competitors);

        let planner = Planner {
            node,
            defaults,
            claims: &self.claims,
        };
        let mut change = Change::default();
        let mut plans = Vec::new();
        for id in &changed {
            let old = self.served.remove(id).unwrap_or_default();
            let service = catalog.service(id);
            let plan = service.map(|it| planner.plan(it, catalog.slices_of(id), old.has_workers));
            let mut plan = plan.unwrap_or_default();
            let must_bind = self.unbound.contains_key(id);
            let resources = take(&mut plan.resources);
            let served = Served {
                path: Some(plan.path),
                has_workers: plan.path == Path::Proxy || old.has_workers,
                names: resources.replace(&old.names, reconciler.desired(), must_bind, &mut change),
                set_entries: Box::default(),
            };
            changes.removed.extend(old.set_entries);
            self.ramping.remove(id);
            self.in_kernel -= usize::from(old.path == Some(Path::Kernel));
            match (old.path, plan.path) {
                (Some(Path::Kernel), Path::Proxy) => changes.dnat.push((id.clone(), None)),
                (Some(Path::Proxy), Path::Kernel) => self.switched.push(id.clone()),
                _ => {}
            }
            match service {
                Some(service) => plans.push((service, plan, served, old.path)),
                None => {
                    self.recorder.forget(id);
                    self.health_ports.close(id);
                    self.unbound.remove(id);
                }
            }
        }

        let mut failures = HashMap::new();
        for (listen, error) in reconciler.apply_best_effort(change) {
            let frontend = Frontend {
                protocol: listen.protocol.into(),
                address: listen.local(),
            };
            failures.insert(frontend, error.to_string());
        }
        for (service, mut plan, mut served, old_path) in plans {
            let id = service.id.clone();
            if plan.path == Path::Kernel {
                let is_new = old_path != Some(Path::Kernel);
                let rules = take(&mut plan.dnat).with_pools(is_new, |name| reconciler.pool(name));
                if let Some(wait) = rules.next_step() {
                    self.ramping.insert(id.clone(), Instant::now() + wait);
                }
                changes.dnat.push((id.clone(), Some(rules)));
                self.in_kernel += 1;
            }
            served.set_entries = self.finish(service, plan, &failures, node);
            changes.added.extend(served.set_entries.iter().copied());
            self.served.insert(id, served);
        }
        reconciler.reserve_descriptors(self.health_ports.descriptors());
        changes
    }

    /// Opens a Service's health-check port and records its warnings. Returns its set entries,
    /// without those of ports that failed to bind.
    fn finish(
        &mut self,
        service: &Service,
        mut plan: Plan,
        failures: &HashMap<Frontend, String>,
        node: &NodeInfo,
    ) -> Box<[SetEntry]> {
        let mut causes = Vec::new();
        // Our rules must leave alone a port that another program has.
        plan.set_entries.retain(|entry| match entry {
            SetEntry::Bound(frontend) => {
                causes.extend(failures.get(frontend).cloned());
                !failures.contains_key(frontend)
            }
            SetEntry::Closed(frontend) => !failures.contains_key(frontend),
            SetEntry::ClusterIp(_) | SetEntry::Captured(_) | SetEntry::Leaving(_) => true,
        });
        for (address, error) in self.health_ports.set(service, &plan.local_ready_ips, node) {
            causes.push(format!(
                "cannot bind the health-check port {address}: {error}"
            ));
        }
        if causes.is_empty() {
            self.unbound.remove(&service.id);
        } else {
            let since = self.unbound.entry(service.id.clone());
            if since.or_insert_with(Instant::now).elapsed() >= GRACE {
                let warning = |cause| Warning::bind_failed(&node.name, cause);
                plan.warnings.extend(causes.into_iter().map(warning));
            }
        }
        self.recorder.set(service, plan.warnings);
        plan.set_entries.into_iter().collect()
    }
}
