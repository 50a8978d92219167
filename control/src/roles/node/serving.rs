//! Puts the plans of the Services that changed into effect, by their difference from the last.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::Change;
use ringway_kube::catalog::Catalog;
use ringway_kube::events::{Recorder, Warning};
use ringway_kube::node::capture::Capture;
use ringway_kube::node::frontends::{Claims, Frontend};
use ringway_kube::node::info::NodeInfo;
use ringway_kube::node::plan::{Plan, Planner, SetEntry};
use ringway_kube::objects::{Id, Service};
use ringway_kube::translate::ResourceNames;
use tokio::time::Instant;

use super::health_ports::HealthPorts;
use crate::reconcile::Reconciler;

/// A port that we or a predecessor have just let go of stays taken for some milliseconds. It is
/// tried again quickly, and is no one's concern until this has passed.
const GRACE: Duration = Duration::from_millis(600);
const QUICK_RETRY: Duration = Duration::from_millis(50);

/// After this many Services at once, the heap has much to give back.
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

/// What is left of a plan once it is in effect.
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

    /// When to try the [`unbound`](Self::unbound) again, if that should be soon.
    pub(super) fn next_try(&self) -> Option<Instant> {
        let is_fresh = |since: &Instant| since.elapsed() < GRACE + QUICK_RETRY;
        (self.unbound.values().any(is_fresh)).then(|| Instant::now() + QUICK_RETRY)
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
        let update_claims = |id| self.claims.update_claims(id, catalog.service(id), node);
        let competitors: Vec<Id> = changed.iter().flat_map(update_claims).collect();
        changed.extend(competitors);

        let (mut change, mut removed, mut plans) = (Change::default(), BTreeSet::new(), Vec::new());
        for id in &changed {
            let planner = Planner {
                node,
                defaults,
                claims: &self.claims,
            };
            let service = catalog.service(id);
            let plan = service.map(|service| planner.plan(service, catalog.slices_of(id)));
            let mut plan = plan.unwrap_or_default();
            let old = self.served.remove(id).unwrap_or_default();
            let (desired, must_bind) = (reconciler.desired(), self.unbound.contains_key(id));
            let names = std::mem::take(&mut plan.resources).replace(
                &old.names,
                desired,
                must_bind,
                &mut change,
            );
            removed.extend(old.set_entries);
            match service {
                Some(service) => plans.push((service, plan, names)),
                None => self.forget(id),
            }
        }

        let failures = reconciler
            .apply_best_effort(change)
            .into_iter()
            .map(|(address, error)| {
                let (protocol, address) = (address.protocol, address.local());
                (Frontend { protocol, address }, error.to_string())
            });
        let (failures, mut added) = (failures.collect(), BTreeSet::new());
        for (service, plan, names) in plans {
            let set_entries = self.finish(service, plan, &failures, node);
            added.extend(set_entries.iter().copied());
            self.served
                .insert(service.id.clone(), Served { names, set_entries });
        }
        reconciler.reserve_descriptors(self.health_ports.descriptors());
        if let Some(capture) = self
            .capture
            .as_ref()
            .filter(|_| removed != added || is_first)
        {
            capture.change(removed.difference(&added), added.difference(&removed));
        }
        if changed.len() >= LARGE_UPDATE {
            drop((changed, removed, added));
            ringway_lb::trim_heap();
        }
    }

    /// Opens the health-check port and tells of all trouble. Returns the marks that stand.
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
            SetEntry::Bound(frontend) => failures
                .get(frontend)
                .inspect(|&cause| causes.push(cause.clone()))
                .is_none(),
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
        } else if self
            .unbound
            .entry(service.id.clone())
            .or_insert_with(Instant::now)
            .elapsed()
            >= GRACE
        {
            let warning =
                |cause| Warning::new("PortUnavailable", format!("on {}, {cause}", node.name));
            plan.warnings.extend(causes.into_iter().map(warning));
        }
        self.recorder.set(service, plan.warnings);
        plan.set_entries.into_iter().collect()
    }

    fn forget(&mut self, service: &Id) {
        self.recorder.forget(service);
        self.health_ports.close(service);
        self.unbound.remove(service);
    }
}
