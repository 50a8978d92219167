//! The routes, tunnels and `notrack` rules that DSR needs, with or without the fast path.

use ringway_host::{Chain, Element, Family, IpVersion, Route, Ruleset, nft};

use super::{Options, Service, topology};

/// Routes the VIPs into the TUN device, exempts them from conntrack, and adds the tunnels.
pub(super) fn build(options: &Options, services: &[Service]) -> Ruleset {
    let mut state = Ruleset::default();
    let mut arriving = Vec::new();
    // Conntrack would class an ICMP "too big" about an untracked packet as invalid. An ICMP error
    // about a tracked packet already has its conntrack entry, so `notrack` does not affect it.
    let mut leaving = vec![
        nft!("icmp type destination-unreachable icmp code frag-needed notrack"),
        nft!("icmpv6 type packet-too-big notrack"),
    ];
    for version in IpVersion::BOTH {
        let definition = version.pick("type ipv4_addr", "type ipv6_addr");
        let vips = nft!("{}_fronts", version);
        let peers = nft!("{}_peers", version);
        let vxlan = nft!("udp dport {}", options.vxlan_port);
        arriving.push(nft!("{} daddr @{} notrack", version, vips));
        leaving.push(nft!("{} daddr @{} {} notrack", version, peers, vxlan));

        let table = state.tables.entry(Family::Inet).or_default();
        let vips = table.set(vips, definition);
        for (ip, _) in services.iter().flat_map(|s| s.addresses_in(version)) {
            vips.insert(Element::Address(ip));
            state.routes.insert(Route {
                table: Route::MAIN_TABLE,
                destination: ip.into(),
                device: Some(options.tun()),
            });
        }
        let peers = table.set(peers, definition);
        let Some(tunnel) = topology::tunnel(options, services, version) else {
            continue;
        };
        for &ip in tunnel.peers.values() {
            peers.insert(Element::Address(ip));
        }
        // A VXLAN device receives too, and would let anyone inject frames into this host.
        let device = options.tunnel(version);
        let hook = nft!("type filter hook ingress device {} priority 0", device);
        let chain = Chain::hooked(hook, vec![nft!("drop")]);
        let chains = &mut state.table(Family::Netdev).chains;
        chains.insert(nft!("{}_tunnel", version), chain);
        state.tunnels.insert(device, tunnel);
    }
    for (hook, rules) in [("prerouting", arriving), ("output", leaving)] {
        let chain = Chain::hooked(nft!("type filter hook {} priority raw", hook), rules);
        let table = state.table(Family::Inet);
        table.chains.insert(nft!("{}", hook), chain);
    }
    state
}
