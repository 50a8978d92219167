//! Serves the VIPs that Services have in their status, whoever wrote it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::take;
use std::net::IpAddr;
use std::time::Instant;

use ringway_config::schema::Change;
use ringway_kube::catalog::Catalog;
use ringway_kube::edge::objects::LbFields;
use ringway_kube::edge::path::{Path, PathState};
use ringway_kube::edge::plan::{Placement, Plan, Planner, Socket, Subject};
use ringway_kube::events::Recorder;
use ringway_kube::objects::Id;
use ringway_kube::translate::ResourceNames;
use ringway_kube::warning::Warning;
use ringway_lb::{BindError, ListenAddress, Pool, Status};
use tokio::sync::mpsc;

use super::own_node::{self, Probe};
use crate::reconcile::Reconciler;
use crate::task::Task;

pub(super) struct Serving {
    recorder: Recorder,
    served: HashMap<Id, Served>,
    /// The ports of the VIPs that are being served.
    claimed: HashSet<Socket>,
    /// The Services that lack an address or a port which may yet come free.
    pub(super) incomplete: HashSet<Id>,
    /// When each Service's path is next due to change.
    deadlines: BTreeSet<(Instant, Id)>,
    /// Where to name a Service that this node's Service proxy has taken up.
    confirmations: mpsc::UnboundedSender<Id>,
}

struct Served {
    addresses: Vec<IpAddr>,
    sockets: Vec<Socket>,
    path: PathState,
    /// The ports that we capture by TPROXY, and do not bind.
    captured: HashSet<Socket>,
    unbound: Vec<ListenAddress>,
    names: ResourceNames,
    /// For how many checks in a row we have announced it as a fallback.
    announced_checks: u8,
    /// Asks this node's Service proxy whether it has the Service, while we wait for that.
    probe: Option<Task>,
    /// Whether it has said so since its health port last passed.
    is_confirmed: bool,
}

/// A fallback counts as announced after this many checks. A fitting replica takes over sooner.
const ANNOUNCED_CHECKS: u8 = 2;

impl Serving {
    pub(super) fn new(recorder: Recorder, confirmations: mpsc::UnboundedSender<Id>) -> Self {
        Self {
            recorder,
            served: HashMap::new(),
            claimed: HashSet::new(),
            incomplete: HashSet::new(),
            deadlines: BTreeSet::new(),
            confirmations,
        }
    }

    /// The addresses that have failed to bind more than once.
    pub(super) fn unbound(&self) -> HashSet<ListenAddress> {
        let served = self.incomplete.iter().filter_map(|id| self.served.get(id));
        served.flat_map(|served| &served.unbound).copied().collect()
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Marks the Services whose deadline has passed as changed.
    pub(super) fn touch_due(&mut self, catalog: &mut Catalog) {
        let now = Instant::now();
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            catalog.touch(self.deadlines.pop_first().as_ref().map(|(_, id)| id));
        }
    }

    /// Notes that this node's Service proxy has taken a Service up.
    pub(super) fn confirm(&mut self, id: &Id, catalog: &mut Catalog) {
        if let Some(served) = self.served.get_mut(id) {
            served.is_confirmed = true;
            served.path.confirm_node(Instant::now());
            catalog.touch([id]);
        }
    }

    /// Marks the Services that we have begun or ceased to announce as a fallback as changed.
    pub(super) fn check_announced(
        &mut self,
        announced: &BTreeMap<IpAddr, bool>,
        catalog: &mut Catalog,
    ) {
        for (id, served) in &mut self.served {
            let is_announced = served.path.current() == Path::Fallback
                && served
                    .addresses
                    .iter()
                    .any(|ip| announced.get(ip) == Some(&true));
            let before = served.announced_checks;
            served.announced_checks = if is_announced {
                ANNOUNCED_CHECKS.min(before + 1)
            } else {
                0
            };
            if served.announced_checks != before {
                catalog.touch([id]);
            }
        }
    }

    /// Plans the Services that have changed, and applies the difference. Returns whether any had.
    /// Some may need planning again at once, and are then marked as changed.
    pub(super) fn update(
        &mut self,
        catalog: &mut Catalog,
        lb_fields: &HashMap<Id, LbFields>,
        planner: &Planner<'_>,
        reconciler: &mut Reconciler,
    ) -> bool {
        let mut changed = Vec::from_iter(catalog.take_changed());
        if changed.is_empty() {
            return false;
        }
        // If two Services have one port, the one that was changed last loses it, as the writer will
        // also decide.
        changed.sort_by_key(|id| lb_fields.get(id).map(LbFields::revision));
        for served in changed.iter().filter_map(|id| self.served.get(id)) {
            for socket in &served.sockets {
                self.claimed.remove(socket);
            }
        }

        let mut change = Change::default();
        let mut reports = Vec::new();
        let mut released = Vec::new();
        for id in &changed {
            let mut old = self.served.remove(id);
            let old_names = old
                .as_mut()
                .map(|it| take(&mut it.names))
                .unwrap_or_default();
            let is_retry = self.incomplete.remove(id);
            let Some((service, fields)) = catalog.service(id).zip(lb_fields.get(id)) else {
                let nothing = Plan::default().resources;
                nothing.replace(&old_names, reconciler.desired(), false, &mut change);
                self.recorder.forget(id);
                continue;
            };
            let slices = catalog.slices_of(id);
            let is_confirmed = old.as_ref().is_some_and(|it| it.is_confirmed);
            let subject = Subject {
                service,
                fields,
                slices,
                is_node_silent: planner.health_port.is_silent && !is_confirmed,
            };
            let was_proxied = old
                .as_ref()
                .is_some_and(|it| it.path.current() == Path::Proxy);
            let mut served = self.place(subject, old, planner);
            if was_proxied && served.path.current() == Path::Node {
                released.extend(&served.addresses);
            }
            let placement = Placement {
                addresses: &served.addresses,
                path: &served.path,
                captured: &served.captured,
                is_announced: served.announced_checks == ANNOUNCED_CHECKS,
            };
            let mut plan = planner.plan(subject, &placement);
            served.captured.extend(&plan.captured);
            let resources = take(&mut plan.resources);
            served.names =
                resources.replace(&old_names, reconciler.desired(), is_retry, &mut change);
            reports.push((service, served, plan, is_retry));
        }

        let failures = reconciler.apply_best_effort(change);
        if !released.is_empty() {
            tokio::spawn(own_node::release_flows(released));
        }
        let mut to_capture = Vec::new();
        for (service, mut served, mut plan, is_retry) in reports {
            for (address, error) in &failures {
                let socket = (address.protocol.into(), address.local());
                if !served.sockets.contains(&socket) {
                    continue;
                }
                let can_capture = planner.capturable.contains(&address.protocol);
                if matches!(error, BindError::InUse(_))
                    && can_capture
                    && served.captured.insert(socket)
                {
                    to_capture.push(service.id.clone());
                    continue;
                }
                self.incomplete.insert(service.id.clone());
                // A port that was just closed stays in use for a moment, so one failure is not
                // reported.
                if is_retry {
                    served.unbound.push(*address);
                    let host = &planner.policy.settings.node_name;
                    plan.warnings.push(Warning::bind_failed(host, error));
                }
            }
            let probed = plan.probed.into_iter();
            let failing = probed.filter(|(pool, _)| reconciler.pool(pool).is_some_and(is_all_down));
            plan.warnings.extend(failing.map(|(_, warning)| warning));
            self.recorder.set(service, plan.warnings);
            self.served.insert(service.id.clone(), served);
        }
        catalog.touch(&to_capture);
        true
    }

    /// Claims a Service's addresses, and advances its path.
    fn place(
        &mut self,
        subject: Subject<'_>,
        old: Option<Served>,
        planner: &Planner<'_>,
    ) -> Served {
        let id = &subject.service.id;
        let fit = planner.fit(subject);
        // A Service that had no address has no clients to spare a change of path.
        let mut served = match old.filter(|old| !old.addresses.is_empty()) {
            Some(mut served) => {
                served.path.advance(fit, Instant::now());
                served
            }
            None => Served {
                addresses: Vec::new(),
                sockets: Vec::new(),
                path: PathState::new(fit, Instant::now()),
                captured: HashSet::new(),
                unbound: Vec::new(),
                names: ResourceNames::default(),
                announced_checks: 0,
                probe: None,
                is_confirmed: false,
            },
        };
        served.addresses = self.claim(subject, planner);
        let sockets = served.addresses.iter().flat_map(|&ip| subject.sockets(ip));
        served.sockets = sockets.collect();
        served
            .captured
            .retain(|socket| served.sockets.contains(socket));
        served.unbound.clear();
        self.deadlines.extend(
            served
                .path
                .deadline()
                .map(|deadline| (deadline, id.clone())),
        );

        served.is_confirmed &= planner.health_port.is_silent;
        match probe(subject, planner)
            .filter(|_| served.path.awaits_node() || subject.is_node_silent)
        {
            Some(probe) if served.probe.is_none() => {
                let (id, confirmations) = (id.clone(), self.confirmations.clone());
                served.probe = Some(Task::spawn(async move {
                    own_node::until_ready(probe).await;
                    let _ = confirmations.send(id);
                }));
            }
            Some(_) => {}
            None => served.probe = None,
        }
        served
    }

    /// Claims the Service's ports on its first VIP of each family. Only addresses in our pools
    /// count, so that editing a Service's status cannot make us serve any other.
    fn claim(&mut self, subject: Subject<'_>, planner: &Planner<'_>) -> Vec<IpAddr> {
        let pools = &planner.policy.settings.address_pools;
        let first = |is_ipv6| {
            let mut all = subject.fields.addresses.iter().copied();
            all.find(|&ip| ip.is_ipv6() == is_ipv6 && pools.contains(ip))
        };
        let wanted = [false, true].into_iter().filter_map(first);
        let is_free = |&ip: &IpAddr| !subject.sockets(ip).any(|it| self.claimed.contains(&it));
        let (free, taken): (Vec<_>, Vec<_>) = wanted.partition(is_free);
        self.claimed
            .extend(free.iter().flat_map(|&ip| subject.sockets(ip)));
        if !taken.is_empty() {
            self.incomplete.insert(subject.service.id.clone());
        }
        free
    }
}

/// Chooses how to ask this node's Service proxy whether it has a Service.
fn probe(subject: Subject<'_>, planner: &Planner<'_>) -> Option<Probe> {
    let ip = planner.own_address()?;
    if let Some(port) = subject.service.health_check_port {
        return Some(Probe::HealthCheck((ip, port).into()));
    }
    // A NodePort outlasts its Service proxy, so it counts only where there is no health port.
    if !subject.is_node_silent || planner.health_port.has_passed {
        return None;
    }
    Some(Probe::NodePort((ip, subject.tcp_node_port()?).into()))
}

/// Whether the pool has backends, and each that should take clients has failed its probe.
fn is_all_down(pool: &Pool) -> bool {
    let mut wanted = pool.members().iter().filter(|it| it.weight > 0).peekable();
    !pool.is_starting() && wanted.peek().is_some() && wanted.all(|it| it.status == Status::Down)
}
