//! The nftables rules of the proxy path, which bring Service traffic to us without conntrack or NAT.
//!
//! `tproxy` hands packets for a Service address to one socket for each protocol and family, and a
//! packet mark routes them to this host. Service addresses are never assigned to the host. So a
//! daemon that listens on a wildcard address cannot be reached through one, even while Ringway is
//! not running.

use std::net::IpAddr;
use std::time::Duration;

use ringway_host::{
    Chain, Element, IpVersion, Marks, NftExpr, Rule, Ruleset, Table, Transport, nft,
};
use ringway_host::{sysctl, transparent};
use ringway_lb::ListenAddress;

use super::frontends::Frontend;
use super::host_scan::Bridge;
use super::syntax::{NOT_SYN, address_type, from, frontends_type, set, to};
use super::tracking::TRACKED;

/// How long the `looped` sets remember an idle flow between us and a process on this host. Packets
/// that the host sends pass no hook that can look up a socket before routing, so the rules match
/// such flows in these sets instead. That has two uses. A host-network pod's replies to a client's
/// address are diverted back to us, and the host's own TCP connections to a Service survive its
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
    /// The kernel path has just taken the address over. Handshakes under way still reach us.
    Leaving(Frontend),
}

pub struct Capture {
    pub marks: Marks,
    pub route_table: u32,
    /// The addresses of our TPROXY sockets.
    pub sockets: Vec<ListenAddress>,
}

impl SetEntry {
    /// Returns the name of the entry's set, and its element.
    pub(super) fn element(self) -> (NftExpr, Element) {
        let (name, frontend) = match self {
            Self::ClusterIp(ip) => {
                return (set(IpVersion::of(ip), "cluster_ips"), Element::Address(ip));
            }
            Self::Captured(frontend) => ("captured", frontend),
            Self::Bound(frontend) => ("bound", frontend),
            Self::Closed(frontend) => ("closed", frontend),
            Self::Leaving(frontend) => ("leaving", frontend),
        };
        (set(frontend.version(), name), frontend.element())
    }
}

impl Capture {
    /// A base chain that only these rules have.
    pub(super) const FIRST_CHAIN: &str = "prerouting";

    /// Adds the routing rules and routes that deliver marked packets to this host.
    pub(super) fn add_routing(&self, state: &mut Ruleset) {
        transparent::deliver_marked(state, self.marks, self.route_table);
        state.rules.extend(sysctl::versions().map(|version| Rule {
            version,
            priority: 99,
            mark: self.marks.divert,
            from_this_host: false,
            table: self.route_table,
        }));
    }

    /// Returns the chains, with empty sets.
    ///
    /// With `beside_dnat`, a proxied address may still have connections from its time on the kernel
    /// path. Only conntrack can tell those, so a TCP packet that belongs to none of our sockets
    /// passes conntrack before it is captured, and our bound ports are tracked. So are the
    /// connections in the [`TRACKED`] sets.
    pub(super) fn table(&self, beside_dnat: bool, bridges_generation: u64) -> Table {
        let mut table = Table::default();
        for version in IpVersion::BOTH {
            let address = address_type(version);
            table.set(set(version, "cluster_ips"), nft!("type {}", address));
            for name in ["captured", "bound", "closed", "leaving"] {
                table.set(set(version, name), frontends_type(version));
            }
            let end = nft!("{} . inet_service", address);
            let flags = "flags dynamic, timeout; size 1048576";
            let flows = nft!("type {} . {} . inet_proto; {}", end, end, flags);
            if beside_dnat {
                table.dynamic_set(set(version, TRACKED), flows.clone());
            }
            table.dynamic_set(set(version, "looped"), flows);
        }
        let mut add = |name: &'static str, chain| table.chains.insert(nft!("{}", name), chain);
        let hook = nft!("type filter hook prerouting priority raw");
        add(
            Self::FIRST_CHAIN,
            Chain::hooked(hook, self.prerouting(beside_dnat)),
        );
        let hook = nft!("type route hook output priority raw");
        add("output", Chain::hooked(hook, self.output(beside_dnat)));
        let hook = nft!("type filter hook input priority filter - 10");
        add("input", Chain::hooked(hook, self.input()));
        let hook = nft!("type filter hook forward priority filter - 10");
        add("forward", Chain::hooked(hook, forward()));
        let refuse_new = vec![nft!("{} accept", NOT_SYN), nft!("goto refuse")];
        add("refuse_new", Chain::plain(refuse_new));
        add("bridged", self.bridged(bridges_generation));
        if beside_dnat {
            let deliver = self
                .tproxy()
                .map(|rule| nft!("{} {}", rule, mark(self.marks.deliver)));
            let hook = nft!("type filter hook prerouting priority mangle");
            add("tracked_prerouting", self.after_conntrack(hook, deliver));
            let divert = IpVersion::BOTH
                .map(|version| nft!("{} {}", to(version, "captured"), mark(self.marks.divert)));
            let hook = nft!("type route hook output priority mangle");
            add("tracked_output", self.after_conntrack(hook, divert));
        }
        table
    }

    /// Returns the rules for bridges under `br_netfilter`. A pod's reply to a client on the same
    /// bridge would be bridged straight to that client, so they redirect it to the host. They match
    /// bridges by subnet, since many kernels cannot match a bridge by name.
    pub(super) fn bridge_rules(&self, bridges: &[Bridge]) -> Vec<NftExpr> {
        let delivered = has_mark(self.marks.deliver);
        let mut rules = Vec::new();
        for Bridge { mac, subnets } in bridges {
            let to_host = nft!("meta pkttype set host ether daddr set {}", *mac);
            for &subnet in subnets {
                let version = IpVersion::of(subnet.addr());
                let within = nft!("{} saddr {} {} daddr {}", version, subnet, version, subnet);
                rules.push(nft!("meta {} {} {}", delivered, within, to_host));
            }
        }
        rules
    }

    /// `br_netfilter` runs the IP prerouting hooks while it bridges a frame, and then loses the
    /// socket that `tproxy` chose. Its own hook, at the lowest priority number, skips the IP stack's
    /// prerouting pass. This chain repeats `tproxy` before that hook. It must be the newer hook of
    /// that priority to run first, so it has a new `generation` whenever the bridges change.
    fn bridged(&self, generation: u64) -> Chain {
        let delivered = has_mark(self.marks.deliver);
        let again = self
            .tproxy()
            .map(|rule| nft!("meta {} {}", delivered, rule));
        let hook = nft!("type filter hook prerouting priority -2147483648");
        Chain {
            generation,
            ..Chain::hooked(hook, again.collect())
        }
    }

    fn prerouting(&self, beside_dnat: bool) -> Vec<NftExpr> {
        let ours = has_mark(self.marks.untracked);
        let take = nft!("notrack {}", mark(self.marks.deliver));
        let mut rules = vec![
            // Do not capture our own connections to an endpoint on this host, which may have the
            // same address and port as its Service.
            nft!("iif lo meta {} accept", ours),
        ];
        if beside_dnat {
            rules.extend(end_tracking());
            rules.extend(IpVersion::BOTH.map(|it| self.tracked_arriving(it)).concat());
        }
        // This matches any protocol, so that ICMP errors arrive too.
        rules.push(nft!("socket {} socket wildcard 0 {}", ours, take));
        for version in IpVersion::BOTH {
            rules.push(nft!(
                "{} {}",
                to(version, "bound"),
                self.pass_bound(beside_dnat)
            ));
            rules.push(nft!(
                "{} socket wildcard 0 accept",
                to_own_cluster_ip(version)
            ));
            if beside_dnat {
                // A socket's mark cannot be read during its handshake.
                let handshake = |name| {
                    nft!(
                        "{} {} socket transparent 1 {}",
                        NOT_SYN,
                        to(version, name),
                        take
                    )
                };
                rules.extend(["captured", "leaving"].map(handshake));
                rules.push(nft!("{} {} accept", NOT_SYN, to(version, "captured")));
            }
        }
        rules.extend(self.tproxy().map(|rule| nft!("{} {}", rule, take)));
        for version in IpVersion::BOTH {
            // A client may reach a host-network pod directly, from an address and port that we once
            // used on its behalf. Remove that flow from `looped`, or the pod's replies would be
            // diverted to us.
            let forget = forget(version, "looped", &reply_flow(version));
            rules.extend(FLOW_STARTS.map(|start| nft!("{} iif != lo {}", start, forget)));
        }
        rules
    }

    fn output(&self, beside_dnat: bool) -> Vec<NftExpr> {
        let ours = has_mark(self.marks.untracked);
        let divert = nft!("notrack {}", mark(self.marks.divert));
        let remember = |version, key: &NftExpr| {
            let set = set(version, "looped");
            let seconds = LOOPED_TIMEOUT.as_secs();
            nft!("update @{} {{ {} timeout {}s }}", set, *key, seconds)
        };
        let mut rules = Vec::new();
        for version in IpVersion::BOTH {
            let to_host = nft!("meta {} oif lo", ours);
            // The host's UDP flows to a Service are not remembered. They do not outlive it, and
            // would keep themselves away from whatever serves its address next.
            let reply = |name| {
                nft!(
                    "{} meta l4proto 17 {} notrack accept",
                    to_host,
                    from(version, name)
                )
            };
            rules.extend(["captured", "leaving"].map(reply));
            let remember = remember(version, &reply_flow(version));
            rules.push(nft!("{} {} {}", to_host, TCP_OR_UDP, remember));
        }
        if beside_dnat {
            rules.extend(end_tracking());
            let tracked = IpVersion::BOTH.map(|it| is_tracked(it, &reply_flow(it)));
            rules.extend(tracked.map(|tracked| nft!("meta {} {} accept", ours, tracked)));
        }
        rules.push(nft!("meta {} notrack accept", ours));
        for version in IpVersion::BOTH {
            let flow = flow(version);
            let looped = set(version, "looped");
            let is_looped = nft!("{} {} @{}", TCP_OR_UDP, flow, looped);
            let captured = to(version, "captured");
            if beside_dnat {
                // This does not rely on `looped`, which is empty in a table that was put back.
                rules.push(nft!(
                    "{} {} {}",
                    is_tracked(version, &flow),
                    remember(version, &flow),
                    mark(self.marks.divert)
                ));
                rules.push(nft!(
                    "{} {} {} != @{} accept",
                    NOT_SYN,
                    captured,
                    flow,
                    looped
                ));
            }
            rules.extend([
                nft!("{} accept", to_own_cluster_ip(version)),
                nft!("{} {}", captured, divert),
                nft!("{} {}", FLOW_STARTS[0], forget(version, "looped", &flow)),
                nft!("{} {} {}", is_looped, remember(version, &flow), divert),
                nft!("{} goto refuse_new", to(version, "closed")),
                nft!("{} {}", to(version, "bound"), self.pass_bound(beside_dnat)),
                nft!(
                    "{} {}",
                    from(version, "bound"),
                    self.pass_bound(beside_dnat)
                ),
                refuse_cluster_ips(version),
            ]);
        }
        rules
    }

    /// Delivers the packets of a [`TRACKED`] connection without `notrack`.
    fn tracked_arriving(&self, version: IpVersion) -> [NftExpr; 2] {
        let tracked = is_tracked(version, &flow(version));
        let deliver = mark(self.marks.deliver);
        let ours = has_mark(self.marks.untracked);
        [
            nft!("{} socket {} {}", tracked, ours, deliver),
            // A socket's mark cannot be read in FIN-WAIT-2 or TIME-WAIT.
            nft!("{} socket transparent 1 {}", tracked, deliver),
        ]
    }

    fn input(&self) -> Vec<NftExpr> {
        let ours = has_mark(self.marks.untracked);
        let mut rules = vec![nft!("iif lo meta {} accept", ours)];
        for version in IpVersion::BOTH {
            let own = to_own_cluster_ip(version);
            rules.extend([
                nft!("{} socket wildcard 0 accept", own),
                nft!("{} {} accept", own, NOT_SYN),
                // A captured packet that missed our TPROXY socket must not reach another socket.
                nft!(
                    "{} socket transparent 0 goto refuse",
                    to(version, "captured")
                ),
            ]);
        }
        rules.push(nft!("meta {} accept", has_mark(self.marks.deliver)));
        let closed = IpVersion::BOTH.map(|version| to(version, "closed"));
        rules.extend(closed.map(|to| nft!("{} goto refuse_new", to)));
        let diverted = nft!("iif lo meta {}", has_mark(self.marks.divert));
        rules.push(nft!("{} socket wildcard 1 goto refuse", diverted));
        rules
    }

    /// Builds a chain that applies `rules` to the packets that conntrack does not translate, and
    /// that the earlier chains have not marked.
    fn after_conntrack(&self, hook: NftExpr, rules: impl IntoIterator<Item = NftExpr>) -> Chain {
        let marked = nft!("meta mark & {} != 0 accept", self.marks.bits());
        let mut all = vec![nft!("ct status dnat accept"), marked];
        all.extend(rules);
        Chain::hooked(hook, all)
    }

    /// Lets a packet of a bound port pass. It is marked like all of the proxy's packets, so that one
    /// rule can let them through a firewall.
    fn pass_bound(&self, is_tracked: bool) -> NftExpr {
        let notrack = if is_tracked { "" } else { "notrack " };
        nft!("{}{}", notrack, mark(self.marks.untracked))
    }

    fn tproxy(&self) -> impl Iterator<Item = NftExpr> {
        self.sockets.iter().map(|socket| {
            let ip = socket.local().ip();
            let version = IpVersion::of(ip);
            let address = version.pick(nft!("{}", ip), nft!("[{}]", ip));
            let protocol = Transport::from(socket.protocol).number();
            let captured = to(version, "captured");
            let tproxy = nft!("tproxy {} to {}:{}", version, address, socket.port);
            nft!("meta l4proto {} {} {}", protocol, captured, tproxy)
        })
    }
}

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

/// Matches packets for a ClusterIP that is also an address of this host. A program that binds that
/// very address gets them, as NodeLocal DNSCache does for the cluster's DNS.
fn to_own_cluster_ip(version: IpVersion) -> NftExpr {
    let cluster_ips = set(version, "cluster_ips");
    nft!("{} daddr @{} fib daddr type local", version, cluster_ips)
}

/// Sets a bit of the packet's mark, and ends the chain.
fn mark(bit: u32) -> NftExpr {
    nft!("meta mark set meta mark | {} accept", bit)
}

fn has_mark(bit: u32) -> NftExpr {
    nft!("mark & {} == {}", bit, bit)
}

/// A packet's key in `looped` and in [`TRACKED`].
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

fn is_tracked(version: IpVersion, key: &NftExpr) -> NftExpr {
    nft!("{} {} @{}", NOT_SYN, *key, set(version, TRACKED))
}

/// Takes a SYN's ports out of [`TRACKED`], since it begins another connection.
fn end_tracking() -> Vec<NftExpr> {
    let rule = |version, key| nft!("{} {}", FLOW_STARTS[0], forget(version, TRACKED, &key));
    let rules = IpVersion::BOTH.map(|it| [rule(it, flow(it)), rule(it, reply_flow(it))]);
    rules.concat()
}

fn forget(version: IpVersion, name: &'static str, key: &NftExpr) -> NftExpr {
    nft!("delete @{} {{ {} }}", set(version, name), *key)
}
