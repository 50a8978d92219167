//! Rules in the shape that Calico and kube-router give iptables: the same hooks, order, marks and
//! conntrack tests, and the same trust in the host.

use std::net::IpAddr;

use ringway_tests::Lab;
use ringway_tests::kube::TARGET_PORTS;

use super::iptables::{Backend, FAMILIES};
use super::node::Policy;

/// Both engines set this bit on a packet that a policy allows.
const ALLOWED: &str = "0x10000/0x10000";

/// Calico picks a pod's chains by its device. Its egress policy also holds for packets to the host,
/// and packets from the host skip its ingress policy.
pub(super) fn install_calico(lab: &Lab, backend: Backend, policies: &[Policy]) {
    for family in FAMILIES {
        let mut rules = format!(
            "-I INPUT -j cali-INPUT
             -I FORWARD -j cali-FORWARD
             -I OUTPUT -j cali-OUTPUT
             -A FORWARD -m mark --mark {ALLOWED} -j ACCEPT
             -A FORWARD -j MARK --set-xmark {ALLOWED}
             -A cali-FORWARD -j MARK --set-xmark 0x0/0xe0000
             -A cali-FORWARD -m mark --mark 0x0/0x10000 -j cali-from-hep-forward
             -A cali-FORWARD -i cali+ -j cali-from-wl-dispatch
             -A cali-FORWARD -o cali+ -j cali-to-wl-dispatch
             -A cali-FORWARD -j cali-to-hep-forward
             -A cali-INPUT -i cali+ -g cali-wl-to-host
             -A cali-INPUT -m mark --mark {ALLOWED} -j ACCEPT
             -A cali-INPUT -j MARK --set-xmark 0x0/0xf0000
             -A cali-INPUT -j cali-from-host-endpoint
             -A cali-OUTPUT -m mark --mark {ALLOWED} -j ACCEPT
             -A cali-OUTPUT -o cali+ -j RETURN
             -A cali-OUTPUT -j MARK --set-xmark 0x0/0xf0000
             -A cali-OUTPUT -m conntrack ! --ctstate DNAT -j cali-to-host-endpoint
             -A cali-pri-kns.default -j MARK --set-xmark {ALLOWED}
             -A cali-pro-kns.default -j MARK --set-xmark {ALLOWED}\n"
        );
        rules += &accept_neighbour_discovery(family, "cali-wl-to-host");
        rules += "-A cali-wl-to-host -j cali-from-wl-dispatch\n-A cali-wl-to-host -j ACCEPT\n";

        for policy in policies {
            let device = &policy.device;
            rules += &format!(
                "-A cali-from-wl-dispatch -i {device} -g cali-fw-{device}
                 -A cali-to-wl-dispatch -o {device} -g cali-tw-{device}\n"
            );
            for (chain, direction, side, peers) in [
                (format!("cali-fw-{device}"), 'o', "dst", &policy.egress),
                (format!("cali-tw-{device}"), 'i', "src", &policy.ingress),
            ] {
                let mut decider = format!("cali-pr{direction}-kns.default");
                if let Some(peers) = peers {
                    decider = format!("cali-p{direction}-{device}");
                    rules += &allow_peers(lab, family, &decider, "", side, peers);
                }
                rules += &format!(
                    "-A {chain} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
                     -A {chain} -m conntrack --ctstate INVALID -j DROP
                     -A {chain} -j MARK --set-xmark 0x0/0x30000
                     -A {chain} -j {decider}
                     -A {chain} -m mark --mark {ALLOWED} -j RETURN
                     -A {chain} -j DROP\n"
                );
            }
        }
        rules += "-A cali-from-wl-dispatch -j DROP\n-A cali-to-wl-dispatch -j DROP";
        backend.add(lab, family, "filter", &rules);
    }
}

/// kube-router picks a pod's chain by its address, and rejects where Calico drops. It trusts a local
/// source address, and lets pods send the host whatever is for a ClusterIP or a NodePort.
pub(super) fn install_kube_router(lab: &Lab, backend: Backend, policies: &[Policy]) {
    for family in FAMILIES {
        let cluster_ips = ["10.96.0.0/16", "fd00:96::/112"][family];
        let node_ports = "-m addrtype --dst-type LOCAL -m multiport --dports 30000:32767";
        let mut rules = format!(
            "-I INPUT -j KUBE-ROUTER-INPUT
             -I FORWARD -j KUBE-ROUTER-FORWARD
             -I OUTPUT -j KUBE-ROUTER-OUTPUT
             -A KUBE-ROUTER-INPUT -d {cluster_ips} -j RETURN
             -A KUBE-ROUTER-INPUT -p tcp {node_ports} -j RETURN
             -A KUBE-ROUTER-INPUT -p udp {node_ports} -j RETURN
             -A KUBE-NWPLCY-DEFAULT -j MARK --set-xmark {ALLOWED}
             -A KUBE-NWPLCY-COMMON -m conntrack --ctstate INVALID -j DROP
             -A KUBE-NWPLCY-COMMON -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n"
        );
        rules += &accept_neighbour_discovery(family, "KUBE-NWPLCY-COMMON");

        for (index, policy) in policies.iter().enumerate() {
            let (pod, chain) = (policy.ips[family], format!("KUBE-POD-FW-{index}"));
            rules += &format!(
                "-A KUBE-ROUTER-FORWARD -d {pod} -j {chain}
                 -A KUBE-ROUTER-FORWARD -d {pod} -m physdev --physdev-is-bridged -j {chain}
                 -A KUBE-ROUTER-OUTPUT -d {pod} -j {chain}
                 -A KUBE-ROUTER-INPUT -s {pod} -j {chain}
                 -A KUBE-ROUTER-FORWARD -s {pod} -j {chain}
                 -A KUBE-ROUTER-FORWARD -s {pod} -m physdev --physdev-is-bridged -j {chain}
                 -A KUBE-ROUTER-OUTPUT -s {pod} -j {chain}
                 -A {chain} -j KUBE-NWPLCY-COMMON
                 -A {chain} -d {pod} -m addrtype --src-type LOCAL -j ACCEPT\n"
            );
            for (own, side, peers) in [
                (format!("-s {pod}"), "dst", &policy.egress),
                (format!("-d {pod}"), "src", &policy.ingress),
            ] {
                let mut decider = "KUBE-NWPLCY-DEFAULT".to_owned();
                if let Some(peers) = peers {
                    decider = format!("KUBE-NWPLCY-{index}-{side}");
                    rules += &allow_peers(lab, family, &decider, &own, side, peers);
                }
                rules += &format!("-A {chain} {own} -j {decider}\n");
            }
            rules += &format!(
                "-A {chain} -m mark ! --mark {ALLOWED} -m limit --limit 10/minute \
                     -j NFLOG --nflog-group 100
                 -A {chain} -m mark ! --mark {ALLOWED} -j REJECT
                 -A {chain} -j MARK --set-xmark 0x0/0x10000
                 -A {chain} -j MARK --set-xmark 0x20000/0x20000\n"
            );
        }
        for hook in ["INPUT", "FORWARD", "OUTPUT"] {
            rules += &format!("-A KUBE-ROUTER-{hook} -m mark --mark 0x20000/0x20000 -j ACCEPT\n");
        }
        backend.add(lab, family, "filter", &rules);
    }
}

/// Puts `peers` in an ipset, and returns the rules of a `chain` that marks their packets as allowed.
/// `side` is `src` or `dst`, and `matching` narrows each rule.
fn allow_peers(
    lab: &Lab,
    family: usize,
    chain: &str,
    matching: &str,
    side: &str,
    peers: &[[IpAddr; 2]],
) -> String {
    if peers.is_empty() {
        return String::new();
    }
    let kind = ["inet", "inet6"][family];
    let set = format!("{kind}-{chain}");
    let mut script = format!("create {set} hash:ip family {kind}\n");
    script.extend(
        peers
            .iter()
            .map(|peer| format!("add {set} {}\n", peer[family])),
    );
    let file = lab.write("ipset.rules", script);
    let arguments = format!("restore -exist -file {}", file.display());
    lab.host().run("ipset", &arguments);

    let port = TARGET_PORTS[0];
    let allow = |protocol| {
        format!(
            "-A {chain} {matching} -p {protocol} --dport {port} -m set --match-set {set} {side} \
                 -j MARK --set-xmark {ALLOWED}
             -A {chain} -m mark --mark {ALLOWED} -j RETURN\n"
        )
    };
    ["tcp", "udp"].map(allow).concat()
}

fn accept_neighbour_discovery(family: usize, chain: &str) -> String {
    let types: &[u8] = [&[][..], &[133, 135, 136]][family];
    let accept = |kind| format!("-A {chain} -p ipv6-icmp --icmpv6-type {kind} -j ACCEPT\n");
    types.iter().map(accept).collect()
}
