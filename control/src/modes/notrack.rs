//! Keeps our traffic out of conntrack, in both directions: if only one were exempt, conntrack would
//! class the other as invalid.
//!
//! The rules match our sockets by `SO_MARK`, which also covers the ICMP errors about them. They
//! cannot read the mark of a socket in SYN-RECV or TIME-WAIT, so listeners are matched by address
//! as well.

use ringway_config::schema::{Listen, Listener};
use ringway_host::transparent::TRANSPARENT_SOCKET;
use ringway_host::{Chain, Element, Family, IpVersion, Marks, NftExpr, Ruleset, nft};

const SOCKETS_V4: &str = "type ipv4_addr . inet_proto . inet_service";
const SOCKETS_V6: &str = "type ipv6_addr . inet_proto . inet_service";
const PORTS: &str = "type inet_proto . inet_service";

/// Adds the chains, and the sets that [`set_listening`] fills.
pub(super) fn declare(state: &mut Ruleset, marks: Marks) {
    let table = state.table(Family::Inet);
    let marked = nft!("mark & {} == {}", marks.untracked, marks.untracked);
    let mut arriving = Vec::new();
    let mut leaving = vec![nft!("meta {} notrack accept", marked)];
    for version in IpVersion::BOTH {
        let sockets = sockets(version);
        let ports = ports(version);
        table.set(sockets.clone(), version.pick(SOCKETS_V4, SOCKETS_V6));
        table.set(ports.clone(), PORTS);
        let family = nft!("meta nfproto {}", version.pick("ipv4", "ipv6"));
        let exempt = |key: NftExpr| nft!("{} notrack accept", key);
        let to_address = nft!("{} daddr . meta l4proto . th dport @{}", version, sockets);
        let from_address = nft!("{} saddr . meta l4proto . th sport @{}", version, sockets);
        let to_port = nft!("{} meta l4proto . th dport @{}", family, ports);
        let from_port = nft!("{} meta l4proto . th sport @{}", family, ports);
        // Without `fib`, a wildcard listener's port would also match packets that this host
        // forwards and masquerades.
        let to_listener = [to_address, nft!("{} fib daddr type local", to_port)].map(exempt);
        arriving.extend(to_listener.clone());
        leaving.extend([from_address, from_port].map(exempt));
        // Packets from clients on this host pass the output hook.
        leaving.extend(to_listener);
    }
    arriving.extend([
        nft!("fib daddr type local socket {} notrack accept", marked),
        nft!("{} socket {} notrack", TRANSPARENT_SOCKET, marked),
    ]);

    for (hook, rules) in [("prerouting", arriving), ("output", leaving)] {
        let chain = Chain::hooked(nft!("type filter hook {} priority raw", hook), rules);
        table.chains.insert(nft!("{}", hook), chain);
    }
}

/// Adds a listener's addresses to the sets, or removes them.
pub(super) fn set_listening(state: &mut Ruleset, listener: &Listener, is_listening: bool) {
    for address in listener.sockets().iter().flat_map(Listen::addresses) {
        for version in IpVersion::BOTH {
            let (set, element) = match address.host.ip() {
                Some(ip) if IpVersion::of(ip) != version => continue,
                Some(ip) if !ip.is_unspecified() => (
                    sockets(version),
                    Element::Socket(ip, address.protocol.into(), address.port),
                ),
                _ => (
                    ports(version),
                    Element::Port(address.protocol.into(), address.port),
                ),
            };
            match state.table(Family::Inet).sets.get_mut(&set) {
                Some(set) if is_listening => set.insert(element),
                Some(set) => set.remove(element),
                None => {}
            }
        }
    }
}

/// Returns the name of the set of listeners on one address.
fn sockets(version: IpVersion) -> NftExpr {
    nft!("{}_sockets", version)
}

/// Returns the name of the set of listeners on a wildcard address.
fn ports(version: IpVersion) -> NftExpr {
    nft!("{}_ports", version)
}
