//! The chains and sets of the kernel path that every Service shares.

use std::collections::HashMap;

use ringway_host::nftables::{self, Count};
use ringway_host::{Chain, Element, IpVersion, NftExpr, Table, Transport, nft};
use ringway_lb::Networks;

use crate::node::frontends::Frontend;
use crate::node::syntax::{NOT_SYN, address_type, destination, frontends_type, set, to};

/// A base chain that only these rules have.
pub(in crate::node) const FIRST_CHAIN: &str = "nat_prerouting";

/// The sets whose elements count a frontend's connections, and its traffic in each direction.
pub(super) const COUNTERS: [&str; 3] = ["connections", "to_backend", "to_client"];

const HAS_PORTS: &str = "meta l4proto { 6, 17, 132 }";

/// The clients of a frontend whose address the pod does not see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::node) enum Masquerade {
    All,
    AllButPods,
    ThisHost,
}

impl Masquerade {
    const ALL: [Self; 3] = [Self::All, Self::AllButPods, Self::ThisHost];

    /// Returns the name of the set of such frontends.
    pub(super) fn set_name(self) -> &'static str {
        match self {
            Self::All => "masquerade_all",
            Self::AllButPods => "masquerade_all_but_pods",
            Self::ThisHost => "masquerade_this_host",
        }
    }

    fn clients(self, version: IpVersion) -> NftExpr {
        match self {
            Self::All => nft!(""),
            Self::AllButPods => not_from_pod(version),
            Self::ThisHost => nft!("fib saddr type local"),
        }
    }
}

pub(in crate::node) fn declare(table: &mut Table, pods: &Networks) {
    for version in IpVersion::BOTH {
        table.sets.remove(&set(version, "pods"));
    }
    table.include(shared(pods));
}

pub(in crate::node) fn withdraw(table: &mut Table) {
    table.exclude(&shared(&Networks::default()));
}

/// Reads the [`COUNTERS`] of each frontend. A counter is missing if the host lacks it, and also if
/// its dump has failed or has skipped it.
pub fn read_counters(table: &str) -> HashMap<Frontend, [Option<Count>; 3]> {
    let mut all: HashMap<_, [Option<Count>; 3]> = HashMap::new();
    for version in IpVersion::BOTH {
        for (index, name) in COUNTERS.into_iter().enumerate() {
            let counters = nftables::socket_counters(table, &set(version, name).to_string());
            for (protocol, address, count) in counters.unwrap_or_default() {
                all.entry(Frontend { protocol, address }).or_default()[index] = Some(count);
            }
        }
    }
    all
}

/// Matches the packets that no pod has sent. Calico allocates addresses without regard to the Node's
/// `podCIDRs`, so its pods are known by their devices too.
pub(super) fn not_from_pod(version: IpVersion) -> NftExpr {
    let pods = set(version, "pods");
    nft!("{} saddr != @{} iifname != \"cali*\"", version, pods)
}

/// Returns the name of the map from a frontend and a slot to an endpoint. Each protocol has its own,
/// since `nft` 1.0.6 cannot use a map with `th dport` in its values once it has read it back.
pub(super) fn endpoints_map(version: IpVersion, transport: Transport) -> NftExpr {
    nft!("{}_{}_endpoints", version, transport)
}

fn shared(pods: &Networks) -> Table {
    let mut table = Table::default();
    for version in IpVersion::BOTH {
        add_sets(&mut table, version, pods);
    }
    let mut hook = |name: &'static str, hook: &'static str, rule: &'static str| {
        let chain = Chain::hooked(nft!("{}", hook), vec![nft!("{}", rule)]);
        table.chains.insert(nft!("{}", name), chain);
    };
    // A NAT chain sees only the first packet of a connection.
    hook(
        FIRST_CHAIN,
        "type nat hook prerouting priority -100",
        "goto services",
    );
    hook(
        "nat_output",
        "type nat hook output priority -100",
        "goto services",
    );
    hook(
        "nat_postrouting",
        "type nat hook postrouting priority 100",
        "ct status dnat goto source_nat",
    );
    // Every packet passes exactly one of these two.
    hook(
        "count_postrouting",
        "type filter hook postrouting priority 300",
        "ct status dnat goto count",
    );
    hook(
        "count_input",
        "type filter hook input priority 300",
        "ct status dnat iif != lo goto count",
    );
    for (name, rules) in [
        ("services", services()),
        ("source_nat", source_nat()),
        ("masquerading", masquerading()),
        ("count", count()),
    ] {
        table.chains.insert(nft!("{}", name), Chain::plain(rules));
    }
    table
}

fn add_sets(table: &mut Table, version: IpVersion, pods: &Networks) {
    let address = address_type(version);
    let frontends = frontends_type(version);
    table.map(set(version, "frontends"), nft!("{} : verdict", frontends));
    for transport in Transport::ALL {
        // nftables has no type name for a plain integer, so `typeof` takes one from `numgen`.
        let socket = nft!("{} daddr . {} dport", version, transport);
        let definition = nft!("typeof {} . numgen random mod 1 : {}", socket, socket);
        table.map(endpoints_map(version, transport), definition);
    }
    for name in COUNTERS {
        table.set(set(version, name), nft!("{}; counter", frontends));
    }
    for masquerade in Masquerade::ALL {
        table.set(set(version, masquerade.set_name()), frontends.clone());
    }
    table.set(set(version, "kernel_cluster_ips"), nft!("type {}", address));
    table.set(
        set(version, "hairpin"),
        nft!("type {} . {}", address, address),
    );
    let networks = table.set(
        set(version, "pods"),
        nft!("type {}; flags interval", address),
    );
    for network in ipnet::IpNet::aggregate(&pods.iter().collect()) {
        if IpVersion::of(network.addr()) == version {
            networks.insert(Element::Network(network));
        }
    }
}

fn services() -> Vec<NftExpr> {
    // Conntrack picks up a connection that the proxy took on a NodePort as if it were new.
    let mut rules = vec![nft!("{} fib daddr type local accept", NOT_SYN)];
    for version in IpVersion::BOTH {
        let cluster_ips = set(version, "kernel_cluster_ips");
        rules.extend([
            to(version, COUNTERS[0]),
            nft!(
                "{} vmap @{}",
                destination(version),
                set(version, "frontends")
            ),
            nft!(
                "{} daddr @{} fib daddr type != local goto refuse",
                version,
                cluster_ips
            ),
        ]);
    }
    rules
}

fn source_nat() -> Vec<NftExpr> {
    const MASQUERADE: &str = "goto masquerading";
    let mut rules = Vec::new();
    for version in IpVersion::BOTH {
        for masquerade in Masquerade::ALL {
            let was_to = originally_to(version, masquerade.set_name());
            rules.push(nft!(
                "{} {} {}",
                was_to,
                masquerade.clients(version),
                MASQUERADE
            ));
        }
        // A pod that reaches itself would answer itself, and the answer would not be translated.
        let hairpin = set(version, "hairpin");
        rules.push(nft!(
            "{} {} saddr . {} daddr @{} {}",
            HAS_PORTS,
            version,
            version,
            hairpin,
            MASQUERADE
        ));
    }
    rules
}

/// Random ports keep two connections from racing for one.
fn masquerading() -> Vec<NftExpr> {
    vec![
        // Without a range, a privileged port stays one. An NFS server insists on that.
        nft!("th sport < 1024 masquerade fully-random"),
        // Conntrack does not know the proxy's own connections, so these ports keep clear of the
        // host's ephemeral ones, and of NodePorts.
        nft!("{} masquerade to :1024-29999 fully-random", HAS_PORTS),
    ]
}

fn count() -> Vec<NftExpr> {
    let mut rules = Vec::new();
    for version in IpVersion::BOTH {
        for (direction, name) in [("original", COUNTERS[1]), ("reply", COUNTERS[2])] {
            let was_to = originally_to(version, name);
            rules.push(nft!("ct direction {} {} accept", direction, was_to));
        }
    }
    rules
}

/// Matches connections whose destination before DNAT is in the set of frontends `name`.
fn originally_to(version: IpVersion, name: &'static str) -> NftExpr {
    // `nft` knows the type of `proto-dst` only after a match on the protocol.
    let key = nft!(
        "ct original {} daddr . meta l4proto . ct original proto-dst",
        version
    );
    nft!("{} {} @{}", HAS_PORTS, key, set(version, name))
}
