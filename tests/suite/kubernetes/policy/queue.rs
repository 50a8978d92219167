//! Rules in the shape of kube-network-policies, which passes the first packet of each connection to
//! a program, and that program's verdicts.

use std::net::IpAddr;
use std::sync::Once;
use std::thread;

use nfq::{Queue, Verdict};
use ringway_tests::kube::TARGET_PORTS;
use ringway_tests::{Lab, skip};

use super::iptables::{Backend, FAMILIES};
use super::node::Policy;

const QUEUE: u16 = 100;

/// The nftables table that holds the rules. Some kernels lack the `queue` statement, so they jump to
/// an `NFQUEUE` rule of iptables-nft, and must be in one of its tables.
pub(super) const TABLE: &str = "security";

/// The engine judges packets just before SNAT and on input, not in the forward hook. It trusts the
/// host's root user.
pub(super) fn install_kube_network_policies(lab: &Lab, policies: Vec<Policy>) {
    let selected = policies
        .iter()
        .filter(|policy| policy.ingress.is_some() || policy.egress.is_some());
    let selected = Vec::from_iter(selected.map(|policy| policy.ips));
    // The thread lasts as long as the test, whose policies never change.
    static JUDGE: Once = Once::new();
    JUDGE.call_once(|| start_judge(policies));

    let rule = format!("-A judge -j NFQUEUE --queue-num {QUEUE} --queue-bypass");
    Backend::Nft.add_to_both(lab, TABLE, &rule);
    let table = |family: usize| {
        let (ip, kind) = [("ip", "ipv4_addr"), ("ip6", "ipv6_addr")][family];
        let pods = Vec::from_iter(selected.iter().map(|ips| ips[family].to_string())).join(", ");
        let discovery = ["", "icmpv6 type 133-137 accept;"][family];
        format!(
            "table {ip} {TABLE} {{
               set podips {{ type {kind}; elements = {{ {pods} }}; }};
               chain postrouting {{ type filter hook postrouting priority 95;
                 {discovery}
                 meta skuid 0 accept;
                 ct state established,related accept;
                 {ip} saddr @podips jump judge;
                 {ip} daddr @podips jump judge; }};
               chain input {{ type filter hook input priority 101;
                 iifname lo accept;
                 {ip} saddr @podips ct state new jump judge; }}; }};"
        )
    };
    lab.host().nft(&FAMILIES.map(table).concat());
}

fn start_judge(policies: Vec<Policy>) {
    let bound = Queue::open().and_then(|mut queue| queue.bind(QUEUE).map(|()| queue));
    let mut queue = bound.unwrap_or_else(|error| {
        skip(&format!(
            "needs nfnetlink_queue ({error}): run `modprobe nfnetlink_queue`"
        ))
    });
    thread::spawn(move || {
        loop {
            // The kernel reports an error for a verdict on a packet that went with its rules.
            let Ok(mut message) = queue.recv() else {
                continue;
            };
            if !allows(&policies, message.get_payload()) {
                message.set_verdict(Verdict::Drop);
            }
            queue.verdict(message).unwrap();
        }
    });
}

fn allows(policies: &[Policy], packet: &[u8]) -> bool {
    let v4 = |at: usize| IpAddr::from(*packet[at..].first_chunk::<4>().unwrap());
    let v6 = |at: usize| IpAddr::from(*packet[at..].first_chunk::<16>().unwrap());
    let (source, destination, transport) = match packet[0] >> 4 {
        4 => (v4(12), v4(16), usize::from(packet[0] & 0xf) * 4),
        _ => (v6(8), v6(24), 40),
    };
    let has_port = packet[transport + 2..].starts_with(&TARGET_PORTS[0].to_be_bytes());
    let admits = |peers: &Option<Vec<[IpAddr; 2]>>, peer| match peers {
        Some(peers) => has_port && peers.as_flattened().contains(&peer),
        None => true,
    };
    policies.iter().all(|policy| {
        (!policy.ips.contains(&source) || admits(&policy.egress, destination))
            && (!policy.ips.contains(&destination) || admits(&policy.ingress, source))
    })
}
