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
use ringway_kube::translate::Names;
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
    names: Names,
    marks: Box<[SetEntry]>,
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
        site: &NodeInfo,
        defaults: &Defaults,
        reconciler: &mut Reconciler,
    ) {
        let mut changed = catalog.take_changed();
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if changed.is_empty() && !is_first {
            return;
        }
        let restate = |id| self.claims.restate(id, catalog.service(id), site);
        let stale_successors: Vec<Id> = changed.iter().flat_map(restate).collect();
        changed.extend(stale_successors);

        let (mut change, mut gone, mut plans) = (Change::default(), BTreeSet::new(), Vec::new());
        for id in &changed {
            let planner = Planner {
                site,
                defaults,
                claims: &self.claims,
            };
            let service = catalog.service(id);
            let plan = service.map(|service| planner.plan(service, catalog.slices_of(id)));
            let mut plan = plan.unwrap_or_default();
            let old = self.served.remove(id).unwrap_or_default();
            let (desired, must_bind) = (reconciler.desired(), self.unbound.contains_key(id));
            let names = std::mem::take(&mut plan.parts).replace(
                &old.names,
                desired,
                must_bind,
                &mut change,
            );
            gone.extend(old.marks);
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
        let (failures, mut come) = (failures.collect(), BTreeSet::new());
        for (service, plan, names) in plans {
            let marks = self.finish(service, plan, &failures, site);
            come.extend(marks.iter().copied());
            self.served
                .insert(service.id.clone(), Served { names, marks });
        }
        reconciler.reserve_descriptors(self.health_ports.descriptors());
        if let Some(capture) = self.capture.as_ref().filter(|_| gone != come || is_first) {
            capture.change(gone.difference(&come), come.difference(&gone));
        }
        if changed.len() >= LARGE_UPDATE {
            drop((changed, gone, come));
            ringway_lb::trim_heap();
        }
    }

    /// Opens the health-check port and tells of all trouble. Returns the marks that stand.
    fn finish(
        &mut self,
        service: &Service,
        mut plan: Plan,
        failures: &HashMap<Frontend, String>,
        site: &NodeInfo,
    ) -> Box<[SetEntry]> {
        let mut causes = Vec::new();
        // Our rules must leave alone a port that another program has.
        plan.marks.retain(|mark| match mark {
            SetEntry::Bound(front) => failures
                .get(front)
                .inspect(|&cause| causes.push(cause.clone()))
                .is_none(),
            SetEntry::Closed(front) => !failures.contains_key(front),
            SetEntry::ClusterIp(_) | SetEntry::Captured(_) => true,
        });
        for (address, error) in self.health_ports.set(service, &plan.ready_here, site) {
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
                |cause| Warning::new("PortUnavailable", format!("on {}, {cause}", site.name));
            plan.warnings.extend(causes.into_iter().map(warning));
        }
        self.recorder.set(service, plan.warnings);
        plan.marks.into_iter().collect()
    }

    fn forget(&mut self, service: &Id) {
        self.recorder.forget(service);
        self.health_ports.close(service);
        self.unbound.remove(service);
    }
}
