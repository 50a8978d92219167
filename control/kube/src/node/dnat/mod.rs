//! The kernel path: nftables translates a Service's address to an endpoint's, and conntrack keeps
//! the choice.
//!
//! ```text
//! address, protocol and port ─> [allow, deny, Local policy] ─> random slot ─> DNAT to the endpoint
//!         `frontends` map               a chain                `endpoints` map
//! ```
//!
//! Chains with the same rules are shared, and those of a plain Service depend only on its number of
//! endpoints. So a change adds and removes elements of maps, however many Services there are. A
//! chain for each Service would make every run of `nft` read them all.

mod affinity;
mod choice;
mod hooks;
mod stale;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use ringway_config::schema::Name;
use ringway_host::{Chain, Element, IpVersion, MapValue, NftExpr, Table, Transport, nft};
use ringway_lb::handover::AffinityEntry;
use ringway_lb::{Networks, Pool, Time};

pub use self::affinity::collect_affinity;
use self::choice::Choice;
pub use self::hooks::read_counters;
use self::hooks::{COUNTERS, endpoints_map, not_from_pod};
pub(super) use self::hooks::{FIRST_CHAIN, Masquerade, declare, withdraw};
pub(super) use self::stale::Access;
pub use self::stale::StaleFlows;
use self::stale::{ByFrontend, ValidFlows};
use super::frontends::Frontend;
use super::syntax::{REFUSE, set};
use crate::objects::Id;

/// A listener with more addresses than this names its endpoints in a chain. In the map, each address
/// has an element for each endpoint.
const MAX_FRONTENDS_BY_MAP: usize = 8;

/// The slots of the endpoints on this node begin here, apart from those of the whole pool.
const FIRST_LOCAL_SLOT: u32 = 1 << 24;

/// What the planner wants for one Service.
#[derive(Default)]
pub struct ServicePlan {
    pub(super) cluster_ips: Vec<IpAddr>,
    /// The endpoints that may be on this node, and so may call their own Service.
    pub(super) hairpin: Vec<IpAddr>,
    pub(super) listeners: Vec<ListenerPlan>,
}

/// The frontends of one kind, for one port of a Service in one family.
pub(super) struct ListenerPlan {
    /// There is at least one.
    pub(super) frontends: Vec<Frontend>,
    pub(super) access: Access,
    /// Whether every client is refused.
    pub(super) is_closed: bool,
    pub(super) pool: Name,
    /// Under `externalTrafficPolicy: Local`, the pool for clients other than pods and this host.
    pub(super) external_pool: Option<Name>,
    /// Whether a pool may be empty only because the endpoints are on other nodes. Its clients are
    /// then dropped and not refused, so that a retransmission can reach one of those nodes.
    pub(super) has_endpoints_elsewhere: bool,
    pub(super) masquerade: Option<Masquerade>,
}

/// A Service's plan, with the health and the weights that its endpoints have now.
pub struct ServiceRules {
    plan: ServicePlan,
    pools: HashMap<Name, PoolState>,
}

struct PoolState {
    choice: Choice,
    /// The endpoints on which UDP flows may stay.
    keeping_flows: BTreeSet<SocketAddr>,
    /// The clients with which its affinity sets start.
    first_clients: Vec<AffinityEntry>,
}

/// The rules of the Services on the kernel path.
#[derive(Default)]
pub struct Dnat {
    installed: HashMap<Id, Installed>,
    /// The name of the chain that has these rules.
    chain_names: HashMap<Arc<[NftExpr]>, NftExpr>,
    last_chain_number: u64,
    /// How often each shared object is in use.
    users: HashMap<Shared, usize>,
    /// Delete these once the host has the rules.
    pub stale_flows: StaleFlows,
}

/// What a Service has in the table, kept to remove it again.
#[derive(Default)]
struct Installed {
    elements: Vec<(SetName, Element)>,
    shared: Vec<Shared>,
    /// The endpoint in each slot, by pool.
    slots: Vec<(Name, Vec<SocketAddr>)>,
    flows: Vec<(SocketAddr, Arc<ValidFlows>)>,
}

/// Names one of the sets of [`hooks`] in less memory than its text takes.
#[derive(Clone, Copy)]
enum SetName {
    Named(IpVersion, &'static str),
    Endpoints(IpVersion, Transport),
}

/// An object that several listeners or Services may need.
#[derive(Clone, Eq, Hash, PartialEq)]
enum Shared {
    Chain(Arc<[NftExpr]>),
    AffinitySet(NftExpr),
    Hairpin(IpAddr),
}

/// Adds one Service to the table.
struct Installer<'a> {
    dnat: &'a mut Dnat,
    table: &'a mut Table,
    pools: &'a HashMap<Name, PoolState>,
    old_slots: &'a [(Name, Vec<SocketAddr>)],
    installed: Installed,
}

impl ServicePlan {
    /// Joins the plan with its pools as the reconciler has them. A Service that `is_new` on the
    /// kernel path brings its clients' affinity along.
    pub fn with_pools<'a>(
        self,
        is_new: bool,
        find: impl Fn(&str) -> Option<&'a Pool>,
    ) -> ServiceRules {
        let now = Time::now();
        let state = |pool: &Pool| PoolState {
            choice: Choice::of(pool, now),
            keeping_flows: pool
                .members_keeping_flows()
                .map(|it| it.backend.address)
                .collect(),
            first_clients: if is_new {
                pool.export_affinity(now)
            } else {
                Vec::new()
            },
        };
        let mut pools = HashMap::new();
        for listener in &self.listeners {
            for name in [&listener.pool].into_iter().chain(&listener.external_pool) {
                if let Some(pool) = find(name) {
                    pools.entry(name.clone()).or_insert_with(|| state(pool));
                }
            }
        }
        ServiceRules { plan: self, pools }
    }
}

impl ServiceRules {
    /// Returns the time until the rules must be made again, while an endpoint is in slow start.
    pub fn next_step(&self) -> Option<Duration> {
        let pools = self.pools.values();
        pools.filter_map(|pool| pool.choice.next_step).min()
    }
}

impl Dnat {
    /// Replaces the rules of these Services. The table is only data, so what is removed and added
    /// again does not reach the kernel.
    pub(super) fn change(&mut self, table: &mut Table, services: Vec<(Id, Option<ServiceRules>)>) {
        // Every removal comes first, since a frontend may pass from one Service to another.
        let mut removed = Vec::new();
        for (id, _) in &services {
            let old = self.installed.remove(id).unwrap_or_default();
            for &(name, element) in &old.elements {
                name.edit(table, |set| set.remove(element));
            }
            removed.push(old);
        }
        let mut flows = ByFrontend::new();
        for ((id, rules), old) in services.into_iter().zip(&removed) {
            if let Some(ServiceRules { plan, pools }) = rules {
                let installer = Installer {
                    dnat: self,
                    table,
                    pools: &pools,
                    old_slots: &old.slots,
                    installed: Installed::default(),
                };
                let installed = installer.install(&plan);
                flows.extend(installed.flows.iter().cloned());
                self.installed.insert(id, installed);
            }
        }
        let mut old_flows = ByFrontend::new();
        for old in removed {
            old_flows.extend(old.flows);
            for shared in old.shared {
                self.release(table, shared);
            }
        }
        self.stale_flows.note(old_flows, flows);
    }

    /// Has the next deletion look at every UDP frontend, and at those that a failed one has `left`.
    pub fn recheck_flows(&mut self, left: StaleFlows) {
        let present = self.installed.values().flat_map(|it| &it.flows);
        self.stale_flows
            .note_again(left, present.cloned().collect());
    }

    /// Removes a shared object with its last user.
    fn release(&mut self, table: &mut Table, shared: Shared) {
        let Entry::Occupied(mut users) = self.users.entry(shared) else {
            return;
        };
        *users.get_mut() -= 1;
        if *users.get() > 0 {
            return;
        }
        match users.remove_entry().0 {
            Shared::Chain(rules) => {
                if let Some(name) = self.chain_names.remove(&rules) {
                    table.chains.remove(&name);
                }
            }
            Shared::AffinitySet(name) => drop(table.sets.remove(&name)),
            Shared::Hairpin(ip) => {
                let name = SetName::Named(IpVersion::of(ip), "hairpin");
                name.edit(table, |set| set.remove(Element::Addresses(ip, ip)));
            }
        }
    }
}

impl Installer<'_> {
    fn install(mut self, plan: &ServicePlan) -> Installed {
        for &ip in &plan.cluster_ips {
            let name = SetName::Named(IpVersion::of(ip), "kernel_cluster_ips");
            self.add(name, Element::Address(ip), None);
        }
        for &ip in &plan.hairpin {
            let name = SetName::Named(IpVersion::of(ip), "hairpin");
            name.edit(self.table, |set| set.insert(Element::Addresses(ip, ip)));
            self.acquire(Shared::Hairpin(ip));
        }
        for listener in &plan.listeners {
            self.add_listener(listener);
        }
        self.installed.elements.shrink_to_fit();
        self.installed.shared.shrink_to_fit();
        self.installed.slots.shrink_to_fit();
        self.installed
    }

    fn add_listener(&mut self, listener: &ListenerPlan) {
        let version = listener.frontends[0].version();
        let chain = self.listener_chain(listener);
        let masquerade = listener.masquerade.map(Masquerade::set_name);
        for frontend in &listener.frontends {
            let verdict = Some(MapValue::Goto(chain.clone()));
            self.add(
                SetName::Named(version, "frontends"),
                frontend.element(),
                verdict,
            );
            for name in COUNTERS.into_iter().chain(masquerade) {
                self.add(SetName::Named(version, name), frontend.element(), None);
            }
        }
        if listener.frontends[0].protocol == Transport::Udp {
            let keeping = self
                .pools
                .get(&listener.pool)
                .map(|it| it.keeping_flows.clone());
            let valid = Arc::new(ValidFlows {
                endpoints: keeping.unwrap_or_default(),
                access: listener.access.clone(),
            });
            let flows = listener
                .frontends
                .iter()
                .map(|it| (it.address, valid.clone()));
            self.installed.flows.extend(flows);
        }
    }

    /// Returns the chain that a listener's frontends lead to.
    fn listener_chain(&mut self, listener: &ListenerPlan) -> NftExpr {
        if listener.is_closed {
            return nft!("{}", REFUSE);
        }
        let version = listener.frontends[0].version();
        let mut rules = access_rules(&listener.access, version);
        if let Some(pool) = &listener.external_pool {
            let local = self.choice_chain(listener, pool, FIRST_LOCAL_SLOT);
            let not_a_pod = not_from_pod(version);
            rules.push(nft!("{} fib saddr type != local goto {}", not_a_pod, local));
        }
        let choice = self.choice_chain(listener, &listener.pool, 0);
        if rules.is_empty() {
            return choice;
        }
        rules.push(nft!("goto {}", choice));
        self.chain(rules)
    }

    /// Returns the chain that chooses among a pool's endpoints.
    fn choice_chain(&mut self, listener: &ListenerPlan, pool: &Name, first_slot: u32) -> NftExpr {
        let like = listener.frontends[0];
        let Some(PoolState {
            choice,
            first_clients,
            ..
        }) = self.pools.get(pool).filter(|it| !it.choice.is_empty())
        else {
            let is_local = pool != &listener.pool || listener.external_pool.is_none();
            if is_local && listener.has_endpoints_elsewhere {
                return self.chain(vec![nft!("drop")]);
            }
            return nft!("{}", REFUSE);
        };
        if !choice.is_uniform() || listener.frontends.len() > MAX_FRONTENDS_BY_MAP {
            for endpoint in choice.with_affinity() {
                let name = affinity::set_name(pool, endpoint);
                affinity::add_set(self.table, name.clone(), endpoint, first_clients);
                self.acquire(Shared::AffinitySet(name));
            }
            return self.chain(choice.rules_in_turn(like, pool));
        }

        let old = self.old_slots.iter().find(|(name, _)| name == pool);
        let slots = choice.slots(old.map_or(&[], |(_, slots)| slots));
        let map = SetName::Endpoints(like.version(), like.protocol);
        for Frontend { address, .. } in &listener.frontends {
            for (slot, &endpoint) in (first_slot..).zip(&slots) {
                let key = Element::Slot(address.ip(), address.port(), slot);
                self.add(map, key, Some(MapValue::Destination(endpoint)));
            }
        }
        if self.installed.slots.iter().all(|(name, _)| name != pool) {
            self.installed.slots.push((pool.clone(), slots));
        }
        self.chain(choice.rules_by_map(like, first_slot))
    }

    /// Returns the name of the chain with these rules, and adds it if there is none.
    fn chain(&mut self, rules: Vec<NftExpr>) -> NftExpr {
        let known = self.dnat.chain_names.get_key_value(&rules[..]);
        let known = known.map(|(rules, name)| (rules.clone(), name.clone()));
        let (rules, name) = known.unwrap_or_else(|| {
            self.dnat.last_chain_number += 1;
            let name = nft!("service_{}", self.dnat.last_chain_number);
            let shared = Arc::<[NftExpr]>::from(&rules[..]);
            self.dnat.chain_names.insert(shared.clone(), name.clone());
            self.table.chains.insert(name.clone(), Chain::plain(rules));
            (shared, name)
        });
        self.acquire(Shared::Chain(rules));
        name
    }

    fn acquire(&mut self, shared: Shared) {
        *self.dnat.users.entry(shared.clone()).or_default() += 1;
        self.installed.shared.push(shared);
    }

    fn add(&mut self, name: SetName, element: Element, value: Option<MapValue>) {
        name.edit(self.table, |set| match value {
            Some(value) => set.put(element, value),
            None => set.insert(element),
        });
        self.installed.elements.push((name, element));
    }
}

impl SetName {
    /// Changes the set, unless the kernel path is no longer in use and has taken it along.
    fn edit(self, table: &mut Table, change: impl FnOnce(&mut ringway_host::Set)) {
        let name = match self {
            Self::Named(version, name) => set(version, name),
            Self::Endpoints(version, transport) => endpoints_map(version, transport),
        };
        if let Some(set) = table.sets.get_mut(&name) {
            change(set);
        }
    }
}

/// Returns the rules that drop the clients that a listener does not let in.
fn access_rules(access: &Access, version: IpVersion) -> Vec<NftExpr> {
    let of_version = |networks: &Networks| {
        let own = networks
            .iter()
            .filter(|it| IpVersion::of(it.addr()) == version);
        Some(IpNet::aggregate(&own.collect())).filter(|own| !own.is_empty())
    };
    let mut rules = Vec::new();
    if let Some(denied) = of_version(&access.deny) {
        rules.push(nft!("{} saddr {} drop", version, denied));
    }
    match access.allow.as_ref().map(of_version) {
        Some(Some(allowed)) => rules.push(nft!("{} saddr != {} drop", version, allowed)),
        Some(None) => rules.push(nft!("drop")),
        None => {}
    }
    rules
}
