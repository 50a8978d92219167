//! The DSR fast path: forwards whole TCP and UDP packets in nftables, at the ingress hook.
//!
//! ```text
//! device ─ address and port ─> listener ─ hash ─> slot of the pool ─> backend ─> out
//! ```
//!
//! A packet that these chains do not forward goes on to the TUN device, which uses the same hash.
//! That applies to fragments, ICMP, packets that may be too large, and clients that are refused.

use std::collections::HashMap;
use std::sync::Arc;

use ipnet::IpNet;
use ringway_host::nftables::{self, Count};
use ringway_host::{
    Chain, Element, Family, Feature, HostState, IpVersion, Mac, MapValue, NftExpr, Table, nft,
};
use ringway_lb::stats::Direction::ToBackend;
use ringway_lb::{Backend, Balance, ListenerState, MAGLEV_SEED, MAGLEV_SLOTS};
use tracing::warn;

use super::Service;
use super::topology::Topology;

pub(super) struct FastPath {
    feature: Feature,
    /// The number that stands for each listener, pool and backend in nftables names, since their
    /// own names are untrusted text. Each keeps its number, so that a change rewrites only the
    /// Maglev slots whose backend changes.
    numbers: HashMap<ObjectKey, u64>,
    next_number: u64,
    /// The table's counters, by name.
    counters: HashMap<String, NftCounter>,
}

/// Identifies a listener, a pool, or a backend within its pool.
#[derive(Clone, Eq, Hash, PartialEq)]
enum ObjectKey {
    Listener(String),
    Pool(String),
    Backend(String, String),
}

/// A named nftables counter, and whose statistics it feeds.
struct NftCounter {
    owner: CounterOwner,
    /// The count as last read.
    seen: Count,
}

enum CounterOwner {
    Listener(Arc<ListenerState>),
    Backend(Arc<Backend>),
}

/// Builds the next version of the table.
struct Builder<'a> {
    old: &'a mut FastPath,
    topology: &'a Topology,
    table: Table,
    numbers: HashMap<ObjectKey, u64>,
    counters: HashMap<String, NftCounter>,
}

impl FastPath {
    pub(super) fn new(host_state: &HostState) -> Self {
        Self {
            feature: host_state.feature("fast"),
            numbers: HashMap::new(),
            next_number: 0,
            counters: HashMap::new(),
        }
    }

    /// Rebuilds the table. If the kernel refuses it, the table is emptied.
    pub(super) async fn apply(&mut self, services: &[Service], topology: &Topology) {
        let mut builder = Builder {
            old: self,
            topology,
            table: Table::default(),
            numbers: HashMap::new(),
            counters: HashMap::new(),
        };
        builder.add_ingress_chains();
        for service in services {
            builder.add_listener(service);
        }

        let table = builder.table;
        builder.old.numbers = builder.numbers;
        builder.old.counters = builder.counters;
        self.feature
            .edit(|state| *state.table(Family::Netdev) = table);
        if let Err(error) = self.feature.applied().await {
            warn!("direct return has no fast path, and uses the TUN device alone: {error}");
            // The previous table must not stay, as it would send packets to backends that are gone.
            self.feature
                .edit(|state| *state.table(Family::Netdev) = Table::default());
            let _ = self.feature.applied().await;
        }
    }

    /// Adds what the kernel has counted since the last call to the listeners and backends. Returns
    /// the packets.
    pub(super) fn collect_counts(&mut self) -> u64 {
        if self.counters.is_empty() {
            return 0;
        }
        let mut total = 0;
        let counts = nftables::counters(&self.feature.table_name()).unwrap_or_default();
        for (name, count) in counts {
            let Some(counter) = self.counters.get_mut(&name) else {
                continue;
            };
            let Count { packets, bytes } = count.since(std::mem::replace(&mut counter.seen, count));
            match &counter.owner {
                CounterOwner::Listener(state) => {
                    state.stats.add_from_kernel(ToBackend, packets, bytes)
                }
                CounterOwner::Backend(backend) => {
                    backend.stats.add_fast_path(packets, bytes);
                    total += packets;
                }
            }
        }
        total
    }
}

impl Builder<'_> {
    /// Adds a chain for each device, which looks packets up in the VIP maps.
    fn add_ingress_chains(&mut self) {
        for version in IpVersion::BOTH {
            self.vips(version);
        }
        for (device, link) in &self.topology.ingress_devices {
            let mut rules = Vec::new();
            if link.mtu > self.topology.mtu {
                rules.push(nft!("meta length > {} accept", self.topology.mtu));
            }
            // `ether type` also skips VLAN-tagged frames. The VLAN device's own chain sees those.
            rules.extend([
                nft!(
                    "meta pkttype host ether type ip ip frag-off & 0x3fff == 0 \
                     ip daddr . ip protocol . th dport vmap @ip_fronts"
                ),
                nft!(
                    "meta pkttype host ether type ip6 \
                     ip6 daddr . ip6 nexthdr . th dport vmap @ip6_fronts"
                ),
            ]);
            let hook = nft!("type filter hook ingress device {} priority 0", *device);
            let name = nft!("device_{}", link.index);
            self.table.chains.insert(name, Chain::hooked(hook, rules));
        }
    }

    fn add_listener(&mut self, service: &Service) {
        let Some(slots) = self.add_pool(service) else {
            return;
        };
        let state = &service.listener.state;
        let number = self.number(ObjectKey::Listener(state.name.clone()));
        let counter = self.counter(
            nft!("listener_{}", number),
            CounterOwner::Listener(state.clone()),
        );
        for version in IpVersion::BOTH {
            let chain = nft!("listener_{}_{}", number, version);
            let mut rules = Vec::new();
            if let Some(allow) = &service.spec.allow.0 {
                let set = self.networks(nft!("{}_allow", chain), version, allow);
                rules.push(nft!("{} saddr != @{} accept", version, set));
            }
            if !service.spec.deny.is_empty() {
                let set = self.networks(nft!("{}_deny", chain), version, &service.spec.deny);
                rules.push(nft!("{} saddr @{} accept", version, set));
            }
            let key = match service.pool.settings().balance {
                Balance::ClientIp => nft!("{} saddr", version),
                _ => nft!("{} saddr . th sport . th dport", version),
            };
            let hash = nft!("jhash {} mod {} seed {}", key, MAGLEV_SLOTS, MAGLEV_SEED);
            rules.push(nft!("counter name {} {} vmap @{}", counter, hash, slots));
            self.table.chains.insert(chain.clone(), Chain::plain(rules));

            for (ip, listen) in service.addresses_in(version) {
                let vips = self.vips(version);
                for port in listen.ports.clone() {
                    let vip = Element::Socket(ip, listen.protocol.into(), port);
                    vips.put(vip, MapValue::Goto(chain.clone()));
                }
            }
        }
    }

    /// Adds the pool's map from Maglev slot to backend chain, and returns its name. Returns `None`
    /// if the pool has no backend to offer.
    fn add_pool(&mut self, service: &Service) -> Option<NftExpr> {
        let pool = &service.pool.state().name;
        let owners = service.pool.maglev_slots()?;
        let name = nft!("pool_{}", self.number(ObjectKey::Pool(pool.clone())));
        if self.table.sets.contains_key(&name) {
            return Some(name);
        }
        let mut chains = Vec::new();
        for (member, key) in service.pool.members().iter().zip(service.backends()) {
            let object = ObjectKey::Backend(pool.clone(), member.backend.name.clone());
            let chain = nft!("backend_{}", self.number(object));
            let counter =
                self.counter(chain.clone(), CounterOwner::Backend(member.backend.clone()));
            let rule = self.topology.next_hop(key).map(|next_hop| {
                nft!(
                    "counter name {} ether saddr set {} ether daddr set {} fwd to {}",
                    counter,
                    Mac(next_hop.source),
                    Mac(next_hop.destination),
                    next_hop.device
                )
            });
            let rules = Vec::from_iter(rule);
            self.table.chains.insert(chain.clone(), Chain::plain(rules));
            chains.push(chain);
        }
        // nftables has no type name for a plain integer key, so `typeof` takes one from `numgen`.
        let definition = "typeof numgen inc mod 2 : verdict";
        let slots = self.table.map(name.clone(), definition);
        for (slot, owner) in (0..).zip(owners) {
            let chain = chains[owner as usize].clone();
            slots.put(Element::Number(slot), MapValue::Goto(chain));
        }
        Some(name)
    }

    /// Returns the map from VIP, protocol and port to a listener's chain.
    fn vips(&mut self, version: IpVersion) -> &mut ringway_host::Set {
        let definition = version.pick(
            "type ipv4_addr . inet_proto . inet_service : verdict",
            "type ipv6_addr . inet_proto . inet_service : verdict",
        );
        self.table.map(nft!("{}_fronts", version), definition)
    }

    /// Adds an interval set of the networks in one IP version, and returns its name.
    fn networks(&mut self, name: NftExpr, version: IpVersion, networks: &Vec<IpNet>) -> NftExpr {
        let definition = version.pick(
            "type ipv4_addr; flags interval",
            "type ipv6_addr; flags interval",
        );
        let set = self.table.set(name.clone(), definition);
        for network in IpNet::aggregate(networks) {
            if IpVersion::of(network.addr()) == version {
                set.insert(Element::Network(network));
            }
        }
        name
    }

    fn counter(&mut self, name: NftExpr, owner: CounterOwner) -> NftExpr {
        let old = self.old.counters.get(&name.to_string());
        let seen = old.map(|counter| counter.seen).unwrap_or_default();
        self.counters
            .insert(name.to_string(), NftCounter { owner, seen });
        self.table.counters.insert(name.clone());
        name
    }

    fn number(&mut self, object: ObjectKey) -> u64 {
        *self.numbers.entry(object).or_insert_with_key(|object| {
            self.old.numbers.get(object).copied().unwrap_or_else(|| {
                self.old.next_number += 1;
                self.old.next_number
            })
        })
    }
}
