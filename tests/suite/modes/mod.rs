//! Forwarding modes and host state, between hosts made of network namespaces.

mod bench;
mod direct_return;
mod doctor;
mod host_state;
mod lock;
mod notrack;
mod refusals;
mod source_ports;
mod transparent;

use std::net::{IpAddr, SocketAddr};

use ringway_tests::*;

/// Indices into a link's addresses.
const FAMILIES: [usize; 2] = [0, 1];

/// Drops invalid packets on every hook, as kube-proxy and most firewalls do. This also switches
/// conntrack on.
fn drop_invalid(host: &Host) {
    for hook in ["input", "forward", "output"] {
        host.nft(&format!(
            "table inet firewall {{ chain {hook} {{ type filter hook {hook} priority 0; ct state invalid counter drop; }}; }}"
        ));
    }
}

/// The TCP and UDP entries of conntrack, but for the test's own scrapes.
fn tracked(host: &Host) -> Vec<String> {
    let lists = ["ipv4", "ipv6"].map(|family| host.run("conntrack", &format!("-L -f {family}")));
    let entries = lists.iter().flat_map(|list| list.lines());
    let entries = entries.filter(|entry| entry.starts_with("tcp") || entry.starts_with("udp"));
    let entries = entries.filter(|entry| !entry.contains(&format!("dport={}", METRICS.port())));
    entries.map(str::to_owned).collect()
}

fn forward(host: &Host) {
    host.sysctl("net.ipv4.conf.all.forwarding", "1");
    host.sysctl("net.ipv6.conf.all.forwarding", "1");
}

/// Adds routes on `host` to the addresses `to`, one of each family, through the gateways `via`.
fn route(host: &Host, to: [IpAddr; 2], via: [IpAddr; 2]) {
    for family in FAMILIES {
        host.ip(&format!("route replace {} via {}", to[family], via[family]));
    }
}

fn at(ip: IpAddr, port: u16) -> SocketAddr {
    SocketAddr::new(ip, port)
}

/// Everything that Ringway may add to a host.
fn host_state(host: &Host) -> String {
    let routes = host.ip("route show table all");
    // The kernel adds these some time after a link comes up.
    let routes = routes.lines().filter(|route| !route.contains("fe80:"));
    let devices = host.ip("-brief link");
    let devices = devices.lines().filter_map(|line| line.split(' ').next());
    let rest = [
        host.ip("-4 rule"),
        host.ip("-6 rule"),
        host.nft("--stateless list ruleset"),
    ];
    let lines = routes.chain(devices).chain(rest.iter().map(String::as_str));
    lines.collect::<Vec<_>>().join("\n")
}

/// Runs `action` so that the programs it starts have no capability.
fn without_capabilities<T>(action: impl FnOnce() -> T) -> T {
    use rustix::thread::{CapabilitiesSecureBits as Bits, set_capabilities_secure_bits};
    set_capabilities_secure_bits(Bits::NO_ROOT).unwrap();
    let result = action();
    set_capabilities_secure_bits(Bits::empty()).unwrap();
    result
}
