//! Serves the VIPs that Services have in their status, whoever wrote it.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ringway_config::schema::Change;
use ringway_kube::catalog::Catalog;
use ringway_kube::edge::objects::LbFields;
use ringway_kube::edge::plan::{Plan, Planner};
use ringway_kube::events::Recorder;
use ringway_kube::objects::Id;
use ringway_kube::translate::ResourceNames;
use ringway_kube::warning::Warning;
use ringway_lb::ListenAddress;

use crate::reconcile::Reconciler;

pub(super) struct Serving {
    recorder: Recorder,
    served: HashMap<Id, Served>,
    /// The VIPs that are being served.
    taken: HashSet<IpAddr>,
    /// The Services that lack an address or a port which may yet come free.
    pub(super) incomplete: HashSet<Id>,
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

    /// The addresses that have failed to bind more than once.
    pub(super) fn unbound(&self) -> HashSet<ListenAddress> {
        let served = self.incomplete.iter().filter_map(|id| self.served.get(id));
        served.flat_map(|served| &served.unbound).copied().collect()
    }

    /// Plans the Services that have changed, and applies the difference.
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
        // If two Services have one VIP, the older keeps it, as the writer will also decide.
        changed.sort_by_key(|id| catalog.service(id).map(|service| service.created));
        for served in changed.iter().filter_map(|id| self.served.get(id)) {
            for ip in &served.addresses {
                self.taken.remove(ip);
            }
        }

        let mut change = Change::default();
        let mut reports = Vec::new();
        for id in &changed {
            let old = self.served.remove(id).unwrap_or_default();
            let is_retry = self.incomplete.remove(id);
            let found = catalog.service(id).zip(lb_fields.get(id));
            let addresses = found.map_or(Vec::new(), |(_, fields)| self.take(id, fields, planner));
            let slices = catalog.slices_of(id);
            let plan = found.map(|(service, _)| planner.plan(service, slices, &addresses));
            let Plan {
                resources,
                warnings,
            } = plan.unwrap_or_default();
            let served = Served {
                addresses,
                unbound: Vec::new(),
                names: resources.replace(&old.names, reconciler.desired(), is_retry, &mut change),
            };
            match found {
                Some((service, _)) => reports.push((service, served, warnings, is_retry)),
                None => self.recorder.forget(id),
            }
        }

        let failures = reconciler.apply_best_effort(change);
        for (service, mut served, mut warnings, is_retry) in reports {
            let own = failures
                .iter()
                .filter(|(address, _)| served.addresses.contains(&address.local().ip()));
            for (address, error) in own {
                self.incomplete.insert(service.id.clone());
                // A port that was just closed stays in use for a moment, so one failure is not
                // reported.
                if is_retry {
                    served.unbound.push(*address);
                    warnings.push(Warning::bind_failed(&planner.settings.node_name, error));
                }
            }
            self.recorder.set(service, warnings);
            self.served.insert(service.id.clone(), served);
        }
    }

    /// Claims the Service's first VIP of each family. Only addresses in `address_pool` count, so
    /// that editing a Service's status cannot make us serve any other.
    fn take(&mut self, id: &Id, fields: &LbFields, planner: &Planner<'_>) -> Vec<IpAddr> {
        let pool = &planner.settings.address_pool;
        let first = |is_ipv6| {
            fields
                .addresses
                .iter()
                .find(|&&ip| ip.is_ipv6() == is_ipv6 && pool.contains(ip))
        };
        let wanted = [false, true].into_iter().filter_map(first).copied();
        let (free, taken): (Vec<_>, Vec<_>) = wanted.partition(|&ip| self.taken.insert(ip));
        if !taken.is_empty() {
            self.incomplete.insert(id.clone());
        }
        free
    }
}
