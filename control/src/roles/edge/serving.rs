//! Forwards for the addresses that Services have in their status, whoever wrote it.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ringway_config::schema::Change;
use ringway_kube::catalog::Catalog;
use ringway_kube::edge::objects::LbFields;
use ringway_kube::edge::plan::Planner;
use ringway_kube::events::{Recorder, Warning};
use ringway_kube::objects::Id;
use ringway_kube::translate::ResourceNames;
use ringway_lb::ListenAddress;

use crate::reconcile::Reconciler;

pub(super) struct Serving {
    recorder: Recorder,
    served: HashMap<Id, Served>,
    taken: HashSet<IpAddr>,
    /// The Services that lack an address or a port which may yet come free.
    incomplete: HashSet<Id>,
}

#[derive(Default)]
struct Served {
    addresses: Vec<IpAddr>,
    unbound: Vec<ListenAddress>,
    names: ResourceNames,
}

impl Serving {
    pub(super) fn new(recorder: Recorder) -> Self {
        Self {
            recorder,
            served: HashMap::new(),
            taken: HashSet::new(),
            incomplete: HashSet::new(),
        }
    }

    pub(super) fn incomplete(&self) -> impl Iterator<Item = &Id> {
        self.incomplete.iter()
    }

    /// The ports that have been tried more than once in vain.
    pub(super) fn unbound(&self) -> HashSet<ListenAddress> {
        let served = self.incomplete().filter_map(|id| self.served.get(id));
        served.flat_map(|served| &served.unbound).copied().collect()
    }

    pub(super) fn update(
        &mut self,
        catalog: &mut Catalog,
        lb_fields: &HashMap<Id, LbFields>,
        planner: &Planner<'_>,
        reconciler: &mut Reconciler,
    ) {
        let mut changed = Vec::from_iter(catalog.take_changed());
        if changed.is_empty() {
            return;
        }
        // If two have one address, the older keeps it, as the writer will decide too.
        changed.sort_by_key(|id| catalog.service(id).map(|service| service.created));
        for served in changed.iter().filter_map(|id| self.served.get(id)) {
            served
                .addresses
                .iter()
                .for_each(|ip| _ = self.taken.remove(ip));
        }

        let (mut change, mut reports) = (Change::default(), Vec::new());
        for id in &changed {
            let (old, is_retry) = (
                self.served.remove(id).unwrap_or_default(),
                self.incomplete.remove(id),
            );
            let found = catalog.service(id).zip(lb_fields.get(id));
            let addresses = found.map_or(Vec::new(), |(_, fields)| self.take(id, fields, planner));
            let plan = found.map(|(service, fields)| {
                planner.plan(service, fields, catalog.slices_of(id), &addresses)
            });
            let (plan, desired) = (plan.unwrap_or_default(), reconciler.desired());
            let served = Served {
                addresses,
                unbound: Vec::new(),
                names: plan
                    .resources
                    .replace(&old.names, desired, is_retry, &mut change),
            };
            match found {
                Some((service, _)) => reports.push((service, served, plan.warnings, is_retry)),
                None => self.recorder.forget(id),
            }
        }

        let failures = reconciler.apply_best_effort(change);
        for (service, mut served, mut warnings, is_retry) in reports {
            let own = (failures.iter())
                .filter(|(address, _)| served.addresses.contains(&address.local().ip()));
            for (address, error) in own {
                self.incomplete.insert(service.id.clone());
                // A port that has just been let go of stays taken for a moment.
                if is_retry {
                    served.unbound.push(*address);
                    let message = format!("on {}, {error}", planner.settings.node_name);
                    warnings.push(Warning::new("PortUnavailable", message));
                }
            }
            self.recorder.set(service, warnings);
            self.served.insert(service.id.clone(), served);
        }
    }

    /// Only addresses of the pool are served, so that a status cannot make us take any other.
    fn take(&mut self, id: &Id, fields: &LbFields, planner: &Planner<'_>) -> Vec<IpAddr> {
        let pool = &planner.settings.address_pool;
        let first = |is_ipv6| {
            (fields.addresses.iter()).find(|&&ip| ip.is_ipv6() == is_ipv6 && pool.contains(ip))
        };
        let wanted = [false, true].into_iter().filter_map(first).copied();
        let (free, taken): (Vec<_>, Vec<_>) = wanted.partition(|&ip| self.taken.insert(ip));
        self.incomplete.extend(taken.first().map(|_| id.clone()));
        free
    }
}
