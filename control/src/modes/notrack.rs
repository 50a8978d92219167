//! Keeps our traffic out of conntrack, in both directions: with only one exempt, the other would
//! be invalid.
//!
//! Our sockets bear a mark, which also finds the ICMP errors about them. A socket that is still in
//! its handshake, or in TIME-WAIT, has none to read, so listeners are matched by address as well.

use ringway_host::{Chain, Element, Family, IpVersion, Marks, NftExpr, Ruleset, nft};
use ringway_lb::ListenAddress;

const PORTS: &str = "type inet_proto . inet_service";

pub(super) fn declare(state: &mut Ruleset, marks: Marks) {
    let table = state.table(Family::Inet);
    let (mut arriving, mut leaving) = (Vec::new(), Vec::new());
    for version in IpVersion::BOTH {
        let (sockets, ports) = (sockets(version), ports(version));
        table.set(sockets.clone(), version.pick(SOCKETS_V4, SOCKETS_V6));
        table.set(ports.clone(), PORTS);
        let family = nft!("meta nfproto {}", version.pick("ipv4", "ipv6"));
        let to_listener = [
            nft!(
                "{} daddr . meta l4proto . th dport @{} notrack accept",
                version,
                sockets
            ),
            // Without `fib`, a wildcard would also take what this host forwards and masquerades.
            nft!(
                "{} meta l4proto . th dport @{} fib daddr type local notrack accept",
                family,
                ports
            ),
        ];
        arriving.extend(to_listener.clone());
        leaving.extend([
            nft!(
                "{} saddr . meta l4proto . th sport @{} notrack accept",
                version,
                sockets
            ),
            nft!(
                "{} meta l4proto . th sport @{} notrack accept",
                family,
                ports
            ),
        ]);
        // For clients on this host.
        leaving.extend(to_listener);
    }
    let marked = nft!("mark & {} == {}", marks.untracked, marks.untracked);
    arriving.extend([
        nft!("fib daddr type local socket {} notrack accept", marked),
        nft!(
            "socket transparent 1 socket wildcard 0 socket {} notrack",
            marked
        ),
    ]);
    leaving.insert(0, nft!("meta {} notrack accept", marked));
    for (hook, rules) in [("prerouting", arriving), ("output", leaving)] {
        let chain = Chain::hooked(nft!("type filter hook {} priority raw", hook), rules);
        table.chains.insert(nft!("{}", hook), chain);
    }
}

pub(super) fn set_listening(state: &mut Ruleset, address: ListenAddress, is_listening: bool) {
    let ListenAddress {
        protocol,
        host,
        port,
    } = address;
    for version in IpVersion::BOTH {
        let (set, element) = match host.ip() {
            Some(ip) if IpVersion::of(ip) != version => continue,
            Some(ip) if !ip.is_unspecified() => {
                (sockets(version), Element::Socket(ip, protocol, port))
            }
            _ => (ports(version), Element::Port(protocol, port)),
        };
        match state.table(Family::Inet).sets.get_mut(&set) {
            Some(set) if is_listening => set.insert(element),
            Some(set) => set.remove(element),
            None => {}
        }
    }
}

const SOCKETS_V4: &str = "type ipv4_addr . inet_proto . inet_service";
const SOCKETS_V6: &str = "type ipv6_addr . inet_proto . inet_service";

fn sockets(version: IpVersion) -> NftExpr {
    nft!("{}_sockets", version)
}

fn ports(version: IpVersion) -> NftExpr {
    nft!("{}_ports", version)
}
