//! Plans the Services that changed, and applies the difference from their last plans.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::Change;
use ringway_kube::catalog::Catalog;
use ringway_kube::events::Recorder;
use ringway_kube::node::capture::{Capture, SetEntry};
use ringway_kube::node::frontends::{Claims, Frontend};
use ringway_kube::node::info::NodeInfo;
use ringway_kube::node::plan::{Plan, Planner};
use ringway_kube::objects::{Id, Service};
use ringway_kube::translate::ResourceNames;
use ringway_kube::warning::Warning;
use tokio::time::Instant;

use super::health_ports::HealthPorts;
use crate::reconcile::Reconciler;

/// How long a failure to bind is retried quickly and not reported. A port that we or the old
/// process have just closed stays in use for some milliseconds.
const GRACE: Duration = Duration::from_millis(600);
const QUICK_RETRY: Duration = Duration::from_millis(50);

/// After an update of this many Services, the heap is trimmed.
const LARGE_UPDATE: usize = 200;

pub(super) struct Serving {
    recorder: Recorder,
    capture: Option<Capture>,
    health_ports: HealthPorts,
    claims: Claims,
    served: HashMap<Id, Served>,
    /// The Services with a port that could not be bound, and since when.
    unbound: HashMap<Id, Instant>,
    has_begun: bool,
}

/// The part of a plan that is kept once it is in effect, to work out the next change.
#[derive(Default)]
struct Served {
    names: ResourceNames,
    set_entries: Box<[SetEntry]>,
}

impl Serving {
    pub(super) fn new(
        recorder: Recorder,
        capture: Option<Capture>,
        http: crate::http::Context,
    ) -> Self {
        Self {
            recorder,
            capture,
            health_ports: HealthPorts::new(http),
            claims: Claims::default(),
            served: HashMap::new(),
            unbound: HashMap::new(),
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

    pub(super) fn update(
        &mut self,
        catalog: &mut Catalog,
        node: &NodeInfo,
        defaults: &Defaults,
        reconciler: &mut Reconciler,
    ) {
        let mut changed = catalog.take_changed();
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if changed.is_empty() && !is_first {
            return;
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
        let mut removed = BTreeSet::new();
        let mut plans = Vec::new();
        for id in &changed {
            let service = catalog.service(id);
            let plan = service.map(|service| planner.plan(service, catalog.slices_of(id)));
            let mut plan = plan.unwrap_or_default();
            let old = self.served.remove(id).unwrap_or_default();
            let must_bind = self.unbound.contains_key(id);
            let resources = std::mem::take(&mut plan.resources);
            let names = resources.replace(&old.names, reconciler.desired(), must_bind, &mut change);
            removed.extend(old.set_entries);
            match service {
                Some(service) => plans.push((service, plan, names)),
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
                protocol: listen.protocol,
                address: listen.local(),
            };
            failures.insert(frontend, error.to_string());
        }
        let mut added = BTreeSet::new();
        for (service, plan, names) in plans {
            let set_entries = self.finish(service, plan, &failures, node);
            added.extend(set_entries.iter().copied());
            self.served
                .insert(service.id.clone(), Served { names, set_entries });
        }
        reconciler.reserve_descriptors(self.health_ports.descriptors());
        if let Some(capture) = &self.capture
            && (removed != added || is_first)
        {
            capture.change(removed.difference(&added), added.difference(&removed));
        }
        if changed.len() >= LARGE_UPDATE {
            drop((changed, removed, added));
            ringway_lb::trim_heap();
        }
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
            SetEntry::ClusterIp(_) | SetEntry::Captured(_) => true,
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
