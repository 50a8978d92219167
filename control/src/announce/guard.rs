//! The nftables table that lets only its listeners' ports be reached on an announced address.
//!
//! An announced address is one of the host's own. Without this table, every daemon on a wildcard
//! address would answer on it, as would NodePorts and hostPorts. The table outlives a crash, and
//! applies only while the host has the address. An address that the host has for itself is never
//! filtered.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::FutureExt;
use ringway_config::schema::{Listen, Listener, Mode, Preference};
use ringway_host::{
    Capability, Chain, Element, Error, Family, Feature, IpVersion, Marks, NftExpr, Ruleset, Table,
    Transport, nft, nftables, sysctl, transparent,
};
use ringway_lb::ListenAddress;
use tracing::warn;

use crate::views::Views;

/// The set of every port that may be reached.
const PORTS: &str = "ports";
/// The ports on which no wildcard socket may answer, whatever has become of our own.
const RESERVED: &str = "reserved";
/// The ports that have a socket of ours.
const BOUND: &str = "bound";
/// The ports whose clients go to our TPROXY sockets.
const CAPTURED: &str = "captured";
/// The ports whose source ranges admit no client of their family.
const REFUSED: &str = "refused";

const SYN: &str = "tcp flags & (syn | ack) == syn";
const NOT_SYN: &str = "tcp flags & (syn | ack) != syn";

pub(super) struct Guard {
    feature: Feature,
    layout: Layout,
    /// Whether the kernel has NAT.
    supports_nat: bool,
    /// The listeners that the table was last built for; `None` before the first update.
    listeners: Option<Vec<Arc<Listener>>>,
    declared: BTreeSet<IpAddr>,
    /// Those of `declared` that the host has for itself.
    spared: BTreeSet<IpAddr>,
    /// The addresses that the host has the rules for, or has failed to get them for.
    settled: BTreeSet<IpAddr>,
}

/// All that the rules depend on, apart from the listeners.
#[derive(Clone)]
pub(super) struct Layout {
    pub(super) marks: Marks,
    pub(super) route_table: u32,
    /// The addresses of our TPROXY sockets.
    pub(super) tproxy_sockets: Vec<ListenAddress>,
    /// Whether the bound ports are kept from other programs' DNAT.
    pub(super) overrides_dnat: bool,
}

impl Guard {
    /// Finds which rules the host supports, and changes nothing. It blocks while `nft` runs.
    pub(super) fn open(feature: Feature, mut layout: Layout) -> Result<Self, Error> {
        layout.overrides_dnat = true;
        let supports_nat = layout.check().is_ok();
        layout.overrides_dnat = false;
        if !supports_nat {
            layout.check()?;
        }
        Ok(Self {
            feature,
            layout,
            supports_nat,
            listeners: None,
            declared: BTreeSet::new(),
            spared: BTreeSet::new(),
            settled: BTreeSet::new(),
        })
    }

    /// Whether the address may be put on the host. A table that fails holds no address back.
    pub(super) fn is_settled(&self, ip: IpAddr) -> bool {
        self.settled.contains(&ip)
    }

    /// Declares the table for these listeners, if they or the host's `own` addresses have changed.
    /// It does not wait for the host.
    pub(super) fn update(&mut self, listeners: Vec<Arc<Listener>>, own: &BTreeSet<IpAddr>) {
        if self.settled != self.declared
            && let Some(result) = self.feature.applied().now_or_never()
        {
            if let Err(cause) = result {
                warn_of_exposure(&cause);
            }
            self.settled = self.declared.clone();
        }
        // A NAT rule turns conntrack on. So ours is added only where conntrack is on already, as it
        // is wherever there is DNAT to override.
        let needs_nat = self.supports_nat
            && !self.layout.overrides_dnat
            && sysctl::read("net/netfilter/nf_conntrack_count").is_some_and(|count| count > 0);
        self.layout.overrides_dnat |= needs_nat;
        let is_same = |old: &Vec<Arc<Listener>>| {
            (old.iter().map(Arc::as_ptr)).eq(listeners.iter().map(Arc::as_ptr))
        };
        if !needs_nat
            && self.listeners.as_ref().is_some_and(is_same)
            && self.declared.intersection(own).eq(&self.spared)
        {
            return;
        }
        let announced = listeners.iter().filter(|it| it.announce.is_some());
        let local = announced.filter(|listener| listener.mode != Mode::DirectReturn);
        self.declared = local.flat_map(|it| addresses(it)).collect();
        let spared = &self.declared & own;
        for address in spared.difference(&self.spared) {
            warn!(%address, "this is the host's own address, so its other ports stay open");
        }
        self.spared = spared;
        let filtered = &self.declared - own;
        let mut state = Ruleset::default();
        if !filtered.is_empty() {
            state = self.layout.ruleset();
            // Only a VIP whose holder can be displaced leaves with connections that go on.
            // `AddressType` needs this routing rule too.
            if listeners
                .iter()
                .any(|it| it.preference != Preference::Normal)
            {
                transparent::deliver_marked(&mut state, self.layout.marks, self.layout.route_table);
            }
            fill(state.table(Family::Inet), &filtered, &listeners);
        }
        self.feature.edit(|old| *old = state);
        self.listeners = Some(listeners);
    }
}

impl Layout {
    /// Has the kernel judge the rules, without adding them.
    pub(super) fn check(&self) -> Result<(), Error> {
        Capability::NetAdmin.require()?;
        nftables::check(&self.ruleset())
    }

    /// Returns the chains, with empty sets.
    fn ruleset(&self) -> Ruleset {
        let mut state = Ruleset::default();
        let table = state.table(Family::Inet);
        for version in IpVersion::BOTH {
            let address = version.pick("ipv4_addr", "ipv6_addr");
            table.set(set(version, "addresses"), nft!("type {}", address));
            for name in [PORTS, RESERVED, BOUND, CAPTURED, REFUSED] {
                let definition = nft!("type {} . inet_proto . inet_service", address);
                table.set(set(version, name), definition);
            }
        }
        let chains = &mut table.chains;
        chains.insert(nft!("arriving"), Chain::plain(self.arriving()));
        chains.insert(nft!("closing"), Chain::plain(closing()));
        // This comes before conntrack and all DNAT. It comes after the node role's TPROXY, so that
        // ours has the last word.
        let hook = nft!("type filter hook prerouting priority -290");
        chains.insert(nft!("prerouting"), Chain::hooked(hook, self.prerouting()));
        let mut hook = |name: &'static str, hook: &'static str, rule: &dyn Fn(_) -> NftExpr| {
            let chain = Chain::hooked(nft!("{}", hook), IpVersion::BOTH.map(rule).into());
            chains.insert(nft!("{}", name), chain);
        };
        // This comes after IPVS has taken its packets.
        hook("input", "type filter hook input priority 110", &|it| {
            nft!("{} goto delivering", is_ours(it, "daddr"))
        });
        if !self.tproxy_sockets.is_empty() {
            let bit = self.marks.untracked;
            hook("output", "type filter hook output priority -290", &|it| {
                let from_vip = is_ours(it, "saddr");
                nft!(
                    "meta mark & {} == {} oif != lo {} notrack",
                    bit,
                    bit,
                    from_vip
                )
            });
        }
        if self.overrides_dnat {
            // Only a connection's first translation counts, and this one changes nothing.
            let keep = |it: IpVersion| nft!("dnat {} to {} daddr", it, it);
            hook(
                "nat_prerouting",
                "type nat hook prerouting priority -110",
                &|it| nft!("{} socket wildcard 0 {}", to(it, BOUND), keep(it)),
            );
            hook("nat_output", "type nat hook output priority -110", &|it| {
                nft!("{} {}", to(it, BOUND), keep(it))
            });
        }
        chains.insert(nft!("delivering"), Chain::plain(delivering()));
        state
    }

    fn prerouting(&self) -> Vec<NftExpr> {
        let mut rules = Vec::new();
        for version in IpVersion::BOTH {
            let to_vip = is_ours(version, "daddr");
            // Captured traffic is untracked, so that a Service proxy neither translates nor drops it.
            // A connection that began otherwise has no transparent socket, and stays tracked.
            let is_captured = nft!("{} {} socket transparent 1", to_vip, NOT_SYN);
            let deliver = nft!("meta mark set meta mark | {}", self.marks.deliver);
            if !self.tproxy_sockets.is_empty() {
                rules.extend([
                    // After a handoff, only this mark brings the connection to this host.
                    nft!("{} fib daddr type != local {}", is_captured, deliver),
                    nft!("{} notrack accept", is_captured),
                ]);
            }
            rules.push(nft!("{} fib daddr type local goto arriving", to_vip));
            // A VIP that the Service proxy serves is not local, and its DNAT comes next.
            rules.push(nft!("{} goto closing", to(version, REFUSED)));
        }
        rules
    }

    /// Captures the clients of [`CAPTURED`], and closes the other ports.
    fn arriving(&self) -> Vec<NftExpr> {
        let mut rules = Vec::new();
        for socket in &self.tproxy_sockets {
            let ip = socket.local().ip();
            let version = IpVersion::of(ip);
            let address = version.pick(nft!("{}", ip), nft!("[{}]", ip));
            let start = match Transport::from(socket.protocol) {
                Transport::Tcp => nft!("meta l4proto 6 {}", SYN),
                other => nft!("meta l4proto {}", other.number()),
            };
            let tproxy = nft!("tproxy {} to {}:{}", version, address, socket.port);
            rules.push(nft!(
                "{} {} {} notrack accept",
                start,
                to(version, CAPTURED),
                tproxy
            ));
        }
        rules.push(nft!("goto closing"));
        rules
    }
}

/// Lists every listener, for [`Guard::update`].
pub(super) fn listeners(views: &Views) -> Vec<Arc<Listener>> {
    views.listeners.values().map(|it| it.spec.clone()).collect()
}

/// Lists a listener's addresses, without their ports.
pub(super) fn addresses(listener: &Listener) -> impl Iterator<Item = IpAddr> {
    let listen = listener.listen.iter().filter_map(|listen| listen.host.ip());
    listen.chain(listener.sctp.iter().map(|address| address.ip()))
}

pub(super) fn warn_of_exposure(cause: &Error) {
    warn!(%cause, "cannot filter, so the host's other ports are open on announced addresses");
}

/// Drops whatever would begin a flow to another port than those of [`PORTS`]. Open TCP connections
/// outlive their port.
fn closing() -> Vec<NftExpr> {
    let mut rules = vec![
        nft!("iif lo accept"),
        nft!("{} accept", NOT_SYN),
        nft!("meta l4proto {{ 1, 58 }} accept"),
        nft!("meta l4proto != {{ 6, 17, 132 }} drop"),
    ];
    // A later fragment has no port, so it does not match.
    rules.extend(IpVersion::BOTH.map(|it| nft!("{} drop", not_to(it, PORTS))));
    rules
}

/// Drops what is about to reach a socket that is not ours.
fn delivering() -> Vec<NftExpr> {
    let reserved = |version| nft!("{} socket wildcard 1 drop", to(version, RESERVED));
    let mut rules = Vec::from(IpVersion::BOTH.map(reserved));
    // A packet that came in fragments is whole only now, and prerouting has passed over the VIPs
    // whose type is not `local`.
    rules.push(nft!("goto closing"));
    rules
}

/// Adds the VIPs and their ports to the sets.
fn fill(table: &mut Table, vips: &BTreeSet<IpAddr>, listeners: &[Arc<Listener>]) {
    let mut add = |name, ip, element| {
        if let Some(set) = table.sets.get_mut(&set(IpVersion::of(ip), name)) {
            set.insert(element);
        }
    };
    for &ip in vips {
        add("addresses", ip, Element::Address(ip));
    }
    // Our own wildcard socket may serve a VIP's port too.
    let all = listeners.iter().flat_map(|listener| &listener.listen);
    let wildcards = all.filter(|listen| listen.host.ip().is_none_or(|ip| ip.is_unspecified()));
    let wildcards = wildcards.flat_map(Listen::addresses);
    let wildcards: HashSet<_> = wildcards.map(|it| (it.protocol.into(), it.port)).collect();

    for listener in listeners {
        let sockets = listener.listen.iter().flat_map(Listen::addresses);
        let sockets = sockets.map(|it| (Transport::from(it.protocol), it.local()));
        let sctp = listener.sctp.iter().map(|&it| (Transport::Sctp, it));
        for (protocol, address) in sockets.chain(sctp) {
            let (ip, port) = (address.ip(), address.port());
            // A Service proxy admits everyone if no source range is of the client's family.
            let admits_none = listener.allow.0.as_ref().is_some_and(|networks| {
                !networks
                    .iter()
                    .any(|it| it.addr().is_ipv4() == ip.is_ipv4())
            });
            if !vips.contains(&ip) {
                continue;
            }
            let element = Element::Socket(ip, protocol, port);
            if listener.in_kernel && admits_none {
                add(REFUSED, ip, element);
                continue;
            }
            add(PORTS, ip, element);
            if !wildcards.contains(&(protocol, port)) {
                add(RESERVED, ip, element);
            }
            if !listener.in_kernel {
                add(
                    if listener.captured { CAPTURED } else { BOUND },
                    ip,
                    element,
                );
            }
        }
    }
}

fn set(version: IpVersion, name: &'static str) -> NftExpr {
    nft!("{}_{}", version, name)
}

/// Matches packets whose `saddr` or `daddr` is a VIP.
fn is_ours(version: IpVersion, field: &'static str) -> NftExpr {
    nft!("{} {} @{}", version, field, set(version, "addresses"))
}

fn to(version: IpVersion, name: &'static str) -> NftExpr {
    nft!(
        "{} daddr . meta l4proto . th dport @{}",
        version,
        set(version, name)
    )
}

fn not_to(version: IpVersion, name: &'static str) -> NftExpr {
    nft!(
        "{} daddr . meta l4proto . th dport != @{}",
        version,
        set(version, name)
    )
}
