//! The nftables rules that bring Service traffic to us, without conntrack or NAT.
//!
//! `tproxy` hands packets for a Service address to one socket for each protocol and family, and a
//! packet mark routes them to this host. Service addresses are never assigned to the host. So a
//! daemon that listens on a wildcard address cannot be reached through one, even while Ringway is
//! not running.

use std::net::IpAddr;
use std::time::Duration;

use ringway_host::{
    Chain, Element, Family, Feature, HostState, IpVersion, Marks, NftExpr, Rule, Ruleset, nft,
};
use ringway_host::{sysctl, transparent};
use ringway_lb::{ListenAddress, Protocol};

use super::frontends::Frontend;
use super::host_scan::Bridge;

/// How long the `looped` sets remember an idle flow between us and a process on this host. Packets
/// that the host sends pass no hook that can look up a socket before routing, so the rules match
/// such flows in these sets instead. That has two uses. A host-network pod's replies to a client's
/// address are diverted back to us, and the host's own connections to a Service survive its
/// deletion.
pub(super) const LOOPED_TIMEOUT: Duration = Duration::from_mins(3);

/// An element of one of the nftables sets, which tells the rules how to treat an address.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum SetEntry {
    /// Traffic to this ClusterIP that no listener takes is refused.
    ClusterIp(IpAddr),
    /// TPROXY delivers the traffic.
    Captured(Frontend),
    /// A socket is bound to the address, so its traffic only has to bypass conntrack.
    Bound(Frontend),
    /// New clients are refused before their handshake.
    Closed(Frontend),
}

/// The node role's share of the host state.
#[derive(Clone)]
pub struct Capture {
    services: Feature,
    /// The bridge rules are a separate feature, so that a kernel without nftables for bridges loses
    /// only them.
    bridges: Feature,
    marks: Marks,
    route_table: u32,
    sockets: Vec<ListenAddress>,
}

impl Capture {
    /// Changes nothing on the host yet. Rules left by a killed process keep protecting the Service
    /// addresses until the first sync.
    pub fn new(
        host_state: &HostState,
        marks: Marks,
        route_table: u32,
        sockets: Vec<ListenAddress>,
    ) -> Self {
        Self {
            services: host_state.feature("services"),
            bridges: host_state.feature("bridges"),
            marks,
            route_table,
            sockets,
        }
    }

    /// Removes and adds set entries. The first call also declares the sets and rules.
    pub fn change<'a>(
        &self,
        removed: impl Iterator<Item = &'a SetEntry>,
        added: impl Iterator<Item = &'a SetEntry>,
    ) {
        self.services.edit(|state| {
            if state.tables.is_empty() {
                self.declare(state);
            }
            let steps = removed.map(|entry| (entry, false));
            for (&entry, is_wanted) in steps.chain(added.map(|entry| (entry, true))) {
                let (name, element) = element(entry);
                match state.table(Family::Inet).sets.get_mut(&name) {
                    Some(set) if is_wanted => set.insert(element),
                    Some(set) => set.remove(element),
                    None => {}
                }
            }
        });
    }

    /// Updates the rules for bridges under `br_netfilter`. Call it after the first
    /// [`change`](Self::change), and whenever those bridges change.
    pub fn set_bridges(&self, bridges: &[Bridge]) {
        let delivered = has_mark(self.marks.deliver);
        // `br_netfilter` runs the IP prerouting hooks while it bridges a frame, and then loses the
        // socket that `tproxy` chose. Its own hook, at the lowest priority number, skips the IP
        // stack's prerouting pass. This chain repeats `tproxy` before that hook. It must be the
        // newer hook of that priority to run first.
        self.services.edit(|state| {
            let chains = &mut state.table(Family::Inet).chains;
            let again = self
                .tproxy()
                .map(|rule| nft!("meta {} {}", delivered, rule));
            let hook = nft!("type filter hook prerouting priority -2147483648");
            let mut chain = Chain::hooked(hook, again.collect());
            chain.generation = chains
                .get(&nft!("bridged"))
                .map_or(0, |old| old.generation + 1);
            chains.insert(nft!("bridged"), chain);
        });
        // A pod's reply to a client on the same bridge would be bridged straight to that client, so
        // redirect it to the host. The rules match bridges by subnet, since many kernels cannot
        // match a bridge by name.
        let mut rules = Vec::new();
        for Bridge { mac, subnets } in bridges {
            let to_host = nft!("meta pkttype set host ether daddr set {}", *mac);
            for &subnet in subnets {
                let version = IpVersion::of(subnet.addr());
                let within = nft!("{} saddr {} {} daddr {}", version, subnet, version, subnet);
                rules.push(nft!("meta {} {} {}", delivered, within, to_host));
            }
        }
        self.bridges.edit(|state| {
            state.tables.clear();
            if !rules.is_empty() {
                let chain = Chain::hooked(nft!("type filter hook prerouting priority 100"), rules);
                let table = state.table(Family::Bridge);
                table.chains.insert(nft!("prerouting"), chain);
            }
        });
    }

    /// Waits until the host has every change so far.
    pub async fn applied(&self) -> Result<(), ringway_host::Error> {
        self.services.applied().await
    }

    fn declare(&self, state: &mut Ruleset) {
        transparent::deliver_marked(state, self.marks, self.route_table);
        state.rules.extend(sysctl::versions().map(|version| Rule {
            version,
            priority: 99,
            mark: self.marks.divert,
            from_this_host: false,
            table: self.route_table,
        }));
        let table = state.table(Family::Inet);
        for version in IpVersion::BOTH {
            table.set(
                set(version, "cluster_ips"),
                version.pick("type ipv4_addr", "type ipv6_addr"),
            );
            for name in ["captured", "bound", "closed"] {
                table.set(set(version, name), version.pick(FRONTENDS_V4, FRONTENDS_V6));
            }
            table.set(set(version, "looped"), version.pick(FLOWS_V4, FLOWS_V6));
        }
        let mut add = |name: &'static str, chain| table.chains.insert(nft!("{}", name), chain);
        let hook = nft!("type filter hook prerouting priority raw");
        add("prerouting", Chain::hooked(hook, self.prerouting()));
        let hook = nft!("type route hook output priority raw");
        add("output", Chain::hooked(hook, self.output()));
        let hook = nft!("type filter hook input priority filter - 10");
        add("input", Chain::hooked(hook, self.input()));
        let hook = nft!("type filter hook forward priority filter - 10");
        add("forward", Chain::hooked(hook, forward()));
        let reset = nft!("meta l4proto tcp reject with tcp reset");
        add("refuse", Chain::plain(vec![reset, nft!("reject")]));
        let established = nft!("tcp flags & (syn | ack) != syn accept");
        add(
            "refuse_new",
            Chain::plain(vec![established, nft!("goto refuse")]),
        );
    }

    fn prerouting(&self) -> Vec<NftExpr> {
        let ours = has_mark(self.marks.untracked);
        let take = notrack_and_mark(self.marks.deliver);
        let mut rules = vec![
            // Do not capture our own connections to an endpoint on this host, which may have the
            // same address and port as its Service.
            nft!("iif lo meta {} accept", ours),
            // This matches any protocol, so that ICMP errors arrive too.
            nft!("socket {} socket wildcard 0 {}", ours, take),
        ];
        rules.extend(self.tproxy().map(|rule| nft!("{} {}", rule, take)));
        for version in IpVersion::BOTH {
            rules.push(nft!("{} notrack accept", to(version, "bound")));
            // A client may reach a host-network pod directly, from an address and port that we once
            // used on its behalf. Remove that flow from `looped`, or the pod's replies would be
            // diverted to us.
            let forget = forget(version, &reply_flow(version));
            rules.extend(FLOW_STARTS.map(|start| nft!("{} iif != lo {}", start, forget)));
        }
        rules
    }

    fn output(&self) -> Vec<NftExpr> {
        let ours = has_mark(self.marks.untracked);
        let divert = notrack_and_mark(self.marks.divert);
        let remember = |version, key: &NftExpr| {
            let set = set(version, "looped");
            let seconds = LOOPED_TIMEOUT.as_secs();
            nft!("update @{} {{ {} timeout {}s }}", set, *key, seconds)
        };
        let mut rules = Vec::from(IpVersion::BOTH.map(|version| {
            let remember = remember(version, &reply_flow(version));
            nft!("meta {} oif lo {} {}", ours, TCP_OR_UDP, remember)
        }));
        rules.push(nft!("meta {} notrack accept", ours));
        for version in IpVersion::BOTH {
            let flow = flow(version);
            let is_looped = nft!("{} {} @{}", TCP_OR_UDP, flow, set(version, "looped"));
            let bound = set(version, "bound");
            let from_bound = nft!("{} saddr . meta l4proto . th sport @{}", version, bound);
            rules.extend([
                nft!("{} {}", to(version, "captured"), divert),
                nft!("{} {}", FLOW_STARTS[0], forget(version, &flow)),
                nft!("{} {} {}", is_looped, remember(version, &flow), divert),
                nft!("{} goto refuse_new", to(version, "closed")),
                nft!("{} notrack accept", to(version, "bound")),
                nft!("{} notrack accept", from_bound),
                refuse_cluster_ips(version),
            ]);
        }
        rules
    }

    fn input(&self) -> Vec<NftExpr> {
        let ours = has_mark(self.marks.untracked);
        let mut rules = vec![nft!("iif lo meta {} accept", ours)];
        // A captured packet that missed our TPROXY socket must not reach another socket.
        let captured = IpVersion::BOTH.map(|version| to(version, "captured"));
        rules.extend(captured.map(|to| nft!("{} socket transparent 0 goto refuse", to)));
        rules.push(nft!("meta {} accept", has_mark(self.marks.deliver)));
        let closed = IpVersion::BOTH.map(|version| to(version, "closed"));
        rules.extend(closed.map(|to| nft!("{} goto refuse_new", to)));
        let diverted = nft!("iif lo meta {}", has_mark(self.marks.divert));
        rules.push(nft!("{} socket wildcard 1 goto refuse", diverted));
        rules
    }

    fn tproxy(&self) -> impl Iterator<Item = NftExpr> {
        self.sockets.iter().map(|socket| {
            let ip = socket.local().ip();
            let version = IpVersion::of(ip);
            let address = version.pick(nft!("{}", ip), nft!("[{}]", ip));
            let protocol = match socket.protocol {
                Protocol::Tcp => libc::IPPROTO_TCP as u32,
                Protocol::Udp => libc::IPPROTO_UDP as u32,
            };
            let captured = to(version, "captured");
            let tproxy = nft!("tproxy {} to {}:{}", version, address, socket.port);
            nft!("meta l4proto {} {} {}", protocol, captured, tproxy)
        })
    }
}

const FRONTENDS_V4: &str = "type ipv4_addr . inet_proto . inet_service";
const FRONTENDS_V6: &str = "type ipv6_addr . inet_proto . inet_service";
const FLOWS_V4: &str = "type ipv4_addr . inet_service . ipv4_addr . inet_service . inet_proto; \
                        flags dynamic, timeout; size 1048576";
const FLOWS_V6: &str = "type ipv6_addr . inet_service . ipv6_addr . inet_service . inet_proto; \
                        flags dynamic, timeout; size 1048576";

const TCP_OR_UDP: &str = "meta l4proto { 6, 17 }";
/// Matches for the packets that may start a flow: one for TCP, one for UDP.
const FLOW_STARTS: [&str; 2] = ["tcp flags & (syn | ack) == syn", "meta l4proto 17"];

/// Builds the forward chain. Service traffic is never forwarded: what was not captured has no
/// listener.
fn forward() -> Vec<NftExpr> {
    let rules = IpVersion::BOTH.map(|version| {
        [
            refuse_cluster_ips(version),
            nft!("{} goto refuse", to(version, "captured")),
            nft!("{} goto refuse", to(version, "closed")),
        ]
    });
    rules.concat()
}

fn refuse_cluster_ips(version: IpVersion) -> NftExpr {
    let cluster_ips = set(version, "cluster_ips");
    nft!("{} daddr @{} goto refuse", version, cluster_ips)
}

fn element(entry: SetEntry) -> (NftExpr, Element) {
    let socket = |name, Frontend { protocol, address }| {
        let element = Element::Socket(address.ip(), protocol, address.port());
        (set(IpVersion::of(address.ip()), name), element)
    };
    match entry {
        SetEntry::ClusterIp(ip) => (set(IpVersion::of(ip), "cluster_ips"), Element::Address(ip)),
        SetEntry::Captured(frontend) => socket("captured", frontend),
        SetEntry::Bound(frontend) => socket("bound", frontend),
        SetEntry::Closed(frontend) => socket("closed", frontend),
    }
}

fn set(version: IpVersion, name: &'static str) -> NftExpr {
    nft!("{}_{}", version, name)
}

/// Matches packets whose destination is in the set `name`.
fn to(version: IpVersion, name: &'static str) -> NftExpr {
    let set = set(version, name);
    nft!("{} daddr . meta l4proto . th dport @{}", version, set)
}

fn notrack_and_mark(bit: u32) -> NftExpr {
    nft!("notrack meta mark set meta mark | {} accept", bit)
}

fn has_mark(bit: u32) -> NftExpr {
    nft!("mark & {} == {}", bit, bit)
}

/// A packet's key in `looped`.
fn flow(version: IpVersion) -> NftExpr {
    nft!(
        "{} saddr . th sport . {} daddr . th dport . meta l4proto",
        version,
        version
    )
}

/// The key of the reply to a packet.
fn reply_flow(version: IpVersion) -> NftExpr {
    nft!(
        "{} daddr . th dport . {} saddr . th sport . meta l4proto",
        version,
        version
    )
}

fn forget(version: IpVersion, key: &NftExpr) -> NftExpr {
    nft!("delete @{} {{ {} }}", set(version, "looped"), *key)
}
