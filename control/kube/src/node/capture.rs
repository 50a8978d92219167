//! The host's rules that bring Service traffic to us, past conntrack and with no address rewritten.
//!
//! `tproxy` hands packets for a Service address to one socket for each protocol and family, and a
//! mark has them routed to this host. Service addresses are never local, so no daemon that listens
//! on a wildcard can be reached through one, not even while we are dead.

use std::time::Duration;

use ringway_host::{
    Chain, Element, Family, Feature, HostState, IpVersion, Marks, NftExpr, Rule, Ruleset, nft,
};
use ringway_host::{sysctl, transparent};
use ringway_lb::{ListenAddress, Protocol};

use super::frontends::Frontend;
use super::host_scan::Bridge;
use super::plan::SetEntry;

/// What this host sends to itself passes no hook where a socket could be looked up before it is
/// routed. So the `looped` sets remember, for this long after its last packet, each flow between
/// us and a process on this host. They turn back a host-network pod's replies to a caller's
/// address, and keep the host's own connections alive once their Service is gone.
pub const LOOPED_TIMEOUT: Duration = Duration::from_mins(3);

#[derive(Clone)]
pub struct Capture {
    services: Feature,
    /// Apart, so that a kernel without nftables for bridges loses only this.
    bridges: Feature,
    marks: Marks,
    route_table: u32,
    sockets: Vec<ListenAddress>,
}

impl Capture {
    /// Changes nothing yet, so that what a dead predecessor left guards its addresses meanwhile.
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

    /// The first call brings the rules too.
    pub fn change<'a>(
        &self,
        removed: impl Iterator<Item = &'a SetEntry>,
        added: impl Iterator<Item = &'a SetEntry>,
    ) {
        self.services.edit(|state| {
            if state.tables.is_empty() {
                self.declare(state);
            }
            let steps = (removed.map(|mark| (mark, false))).chain(added.map(|mark| (mark, true)));
            for (&mark, is_wanted) in steps {
                let (name, element) = element(mark);
                match state.table(Family::Inet).sets.get_mut(&name) {
                    Some(set) if is_wanted => set.insert(element),
                    Some(set) => set.remove(element),
                    None => {}
                }
            }
        });
    }

    /// Call after [`change`](Self::change), and whenever the bridges under `br_netfilter` differ.
    pub fn set_bridges(&self, bridges: &[Bridge]) {
        // `br_netfilter` runs prerouting early, loses the socket, and has a hook of the lowest
        // priority skip the real pass. Only a newer hook of that priority gets ahead of it.
        self.services.edit(|state| {
            let chains = &mut state.table(Family::Inet).chains;
            let generation = chains
                .get(&nft!("bridged"))
                .map_or(0, |old| old.generation + 1);
            let delivered = has_mark(self.marks.deliver);
            let again = self
                .tproxy()
                .map(|rule| nft!("meta {} {}", delivered, rule));
            let hook = nft!("type filter hook prerouting priority -2147483648");
            let chain = Chain::hooked(hook, again.collect());
            chains.insert(
                nft!("bridged"),
                Chain {
                    generation,
                    ..chain
                },
            );
        });
        // A pod's reply to its neighbour's address would be bridged straight to that neighbour.
        // Subnets tell the bridges apart, since many kernels cannot match one by name.
        let mut rules = Vec::new();
        for Bridge { mac, subnets } in bridges {
            rules.extend(subnets.iter().map(|&subnet| {
                let (delivered, version) =
                    (has_mark(self.marks.deliver), IpVersion::of(subnet.addr()));
                let within = nft!("{} saddr {} {} daddr {}", version, subnet, version, subnet);
                nft!(
                    "meta {} {} meta pkttype set host ether daddr set {}",
                    delivered,
                    within,
                    *mac
                )
            }));
        }
        self.bridges.edit(|state| {
            state.tables.clear();
            if !rules.is_empty() {
                let chain = Chain::hooked(nft!("type filter hook prerouting priority 100"), rules);
                (state.table(Family::Bridge).chains).insert(nft!("prerouting"), chain);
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
        let hooked = |hook: &'static str, rules| Chain::hooked(nft!("type {}", hook), rules);
        let refuse = vec![
            nft!("meta l4proto tcp reject with tcp reset"),
            nft!("reject"),
        ];
        let refuse_new = vec![
            nft!("tcp flags & (syn | ack) != syn accept"),
            nft!("goto refuse"),
        ];
        let chains = [
            (
                "prerouting",
                hooked("filter hook prerouting priority raw", self.prerouting()),
            ),
            (
                "output",
                hooked("route hook output priority raw", self.output()),
            ),
            (
                "input",
                hooked("filter hook input priority filter - 10", self.input()),
            ),
            (
                "forward",
                hooked("filter hook forward priority filter - 10", forward()),
            ),
            ("refuse", Chain::plain(refuse)),
            ("refuse_new", Chain::plain(refuse_new)),
        ];
        (table.chains).extend(chains.map(|(name, chain)| (nft!("{}", name), chain)));
    }

    fn prerouting(&self) -> Vec<NftExpr> {
        let ours = has_mark(self.marks.untracked);
        let take = nft!(
            "notrack meta mark set meta mark | {} accept",
            self.marks.deliver
        );
        let mut rules = vec![
            // An endpoint may have the very address and port of its Service.
            nft!("iif lo meta {} accept", ours),
            // Of any protocol, so that ICMP errors arrive too.
            nft!("socket {} socket wildcard 0 {}", ours, take),
        ];
        rules.extend(self.tproxy().map(|rule| nft!("{} {}", rule, take)));
        for version in IpVersion::BOTH {
            rules.push(nft!("{} notrack accept", to(version, "bound")));
            // A client that comes straight to a host-network pod from a port that we once used.
            rules.extend(FLOW_STARTS.map(|flow_start| {
                nft!(
                    "{} iif != lo {}",
                    flow_start,
                    forget(version, &reply_flow(version))
                )
            }));
        }
        rules
    }

    fn output(&self) -> Vec<NftExpr> {
        let ours = has_mark(self.marks.untracked);
        let divert = nft!(
            "notrack meta mark set meta mark | {} accept",
            self.marks.divert
        );
        let remember = |version, key: &NftExpr| {
            let (set, life) = (set(version, "looped"), LOOPED_TIMEOUT.as_secs());
            nft!("update @{} {{ {} timeout {}s }}", set, *key, life)
        };
        let mut rules = Vec::from(IpVersion::BOTH.map(|version| {
            nft!(
                "meta {} oif lo {} {}",
                ours,
                TCP_OR_UDP,
                remember(version, &reply_flow(version))
            )
        }));
        rules.push(nft!("meta {} notrack accept", ours));
        for version in IpVersion::BOTH {
            let (flow, looped) = (flow(version), set(version, "looped"));
            rules.extend([
                nft!("{} {}", to(version, "captured"), divert),
                nft!("{} {}", FLOW_STARTS[0], forget(version, &flow)),
                nft!(
                    "{} {} @{} {} {}",
                    TCP_OR_UDP,
                    flow,
                    looped,
                    remember(version, &flow),
                    divert
                ),
                nft!("{} goto refuse_new", to(version, "closed")),
                nft!("{} notrack accept", to(version, "bound")),
                nft!(
                    "{} saddr . meta l4proto . th sport @{} notrack accept",
                    version,
                    set(version, "bound")
                ),
                nft!(
                    "{} daddr @{} goto refuse",
                    version,
                    set(version, "cluster_ips")
                ),
            ]);
        }
        rules
    }

    fn input(&self) -> Vec<NftExpr> {
        let Marks {
            untracked,
            deliver,
            divert,
        } = self.marks;
        let mut rules = vec![nft!("iif lo meta {} accept", has_mark(untracked))];
        // A captured packet that has lost its way to our socket must find no other.
        rules.extend(IpVersion::BOTH.map(|version| {
            nft!(
                "{} socket transparent 0 goto refuse",
                to(version, "captured")
            )
        }));
        rules.push(nft!("meta {} accept", has_mark(deliver)));
        rules.extend(
            IpVersion::BOTH.map(|version| nft!("{} goto refuse_new", to(version, "closed"))),
        );
        rules.push(nft!(
            "iif lo meta {} socket wildcard 1 goto refuse",
            has_mark(divert)
        ));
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
            nft!(
                "meta l4proto {} {} tproxy {} to {}:{}",
                protocol,
                captured,
                version,
                address,
                socket.port
            )
        })
    }
}

const FRONTENDS_V4: &str = "type ipv4_addr . inet_proto . inet_service";
const FRONTENDS_V6: &str = "type ipv6_addr . inet_proto . inet_service";
const FLOWS_V4: &str = "type ipv4_addr . inet_service . ipv4_addr . inet_service . inet_proto; \
                        flags dynamic, timeout; size 1048576";
const FLOWS_V6: &str = "type ipv6_addr . inet_service . ipv6_addr . inet_service . inet_proto; \
                        flags dynamic, timeout; size 1048576";

/// TCP and UDP.
const TCP_OR_UDP: &str = "meta l4proto { 6, 17 }";
/// The packets that may begin a flow: of TCP, and of UDP.
const FLOW_STARTS: [&str; 2] = ["tcp flags & (syn | ack) == syn", "meta l4proto 17"];

/// Nothing for a Service is passed on: it was captured, or there is no one to take it.
fn forward() -> Vec<NftExpr> {
    let rules = IpVersion::BOTH.map(|version| {
        [
            nft!(
                "{} daddr @{} goto refuse",
                version,
                set(version, "cluster_ips")
            ),
            nft!("{} goto refuse", to(version, "captured")),
            nft!("{} goto refuse", to(version, "closed")),
        ]
    });
    rules.concat()
}

fn element(mark: SetEntry) -> (NftExpr, Element) {
    let socket = |name, Frontend { protocol, address }| {
        let element = Element::Socket(address.ip(), protocol, address.port());
        (set(IpVersion::of(address.ip()), name), element)
    };
    match mark {
        SetEntry::ClusterIp(ip) => (set(IpVersion::of(ip), "cluster_ips"), Element::Address(ip)),
        SetEntry::Captured(frontend) => socket("captured", frontend),
        SetEntry::Bound(frontend) => socket("bound", frontend),
        SetEntry::Closed(frontend) => socket("closed", frontend),
    }
}

fn set(version: IpVersion, name: &'static str) -> NftExpr {
    nft!("{}_{}", version, name)
}

fn to(version: IpVersion, name: &'static str) -> NftExpr {
    nft!(
        "{} daddr . meta l4proto . th dport @{}",
        version,
        set(version, name)
    )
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

/// The key of the packet that answers it.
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
