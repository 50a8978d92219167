//! Which rules make `service_path = "auto"` choose the kernel path, and which do not.

use ringway_tests::kube::*;
use ringway_tests::*;

use super::iptables::Backend::{self, Legacy, Nft};
use super::node::{Node, expect_path, labelled, paths};
use super::verdicts::expect_cases;

/// A name, and a function that writes rules on the node. It is given the Service under test.
type Rules = (&'static str, fn(&Node<'_>, &KubeService<'_>));

/// Rules that neither filter pods' traffic nor drop Ringway's.
const HARMLESS: &[Rules] = &[
    ("kube_proxy_nftables", |node, _| {
        kube_proxy(node, "nftables")
    }),
    ("kube_proxy_iptables", |node, _| {
        kube_proxy(node, "iptables")
    }),
    ("kubelet_nft", |node, _| kubelet(node.lab, Nft)),
    ("kubelet_legacy", |node, _| kubelet(node.lab, Legacy)),
    ("docker_nft", |node, _| docker(node, Nft)),
    ("docker_legacy", |node, _| docker(node, Legacy)),
    ("docker_28", |node, _| docker_28(node)),
    ("flannel", |node, _| flannel(node.lab, Nft)),
    ("docker_and_flannel", |node, _| {
        docker(node, Nft);
        flannel(node.lab, Nft);
    }),
    ("empty_chains_of_engines", |node, _| {
        let rules = "-A FORWARD -j cali-FORWARD\n-A FORWARD -j KUBE-ROUTER-FORWARD";
        Nft.add_to_both(node.lab, "filter", rules);
        Legacy.add_to_both(node.lab, "filter", rules);
        node.net.node.nft(
            "table inet kube-network-policies { \
               chain postrouting { type filter hook postrouting priority 95; }; }",
        );
    }),
    ("a_ban_in_iptables", |node, _| {
        let rules = "-I INPUT -p tcp -j f2b-sshd
                     -A f2b-sshd -s 203.0.113.7 -j REJECT
                     -A f2b-sshd -j RETURN";
        Nft.add(node.lab, 0, "filter", rules);
        Legacy.add(node.lab, 0, "filter", rules);
    }),
    ("a_ban_in_nftables", |node, _| {
        node.net.node.nft(
            "table inet f2b-table { \
               set addr-set-sshd { type ipv4_addr; elements = { 203.0.113.7 }; }; \
               chain f2b-chain { type filter hook input priority -1; \
                 meta l4proto tcp ip saddr @addr-set-sshd reject; }; }",
        );
    }),
    ("a_reverse_path_filter", |node, _| {
        chain(
            node,
            "prerouting",
            "accept",
            "meta nfproto ipv4 iif != lo fib saddr . iif oif missing drop",
        );
    }),
    ("a_drop_of_an_unused_port", |node, _| {
        chain(node, "input", "accept", "tcp dport 23 drop");
        Legacy.add_to_both(node.lab, "filter", "-A INPUT -p udp --dport 111 -j DROP");
    }),
];

/// Rules that do one or the other. No name in them is an engine's or a firewall's.
const FILTERING: &[Rules] = &[
    ("nftables", |node, _| {
        let rule = format!("ip daddr {} drop", node.routed.private.ips[0]);
        chain(node, "forward", "accept", &rule);
    }),
    ("iptables_nft", |node, _| drop_for_a_pod(node, Nft, 0)),
    ("iptables_legacy", |node, _| drop_for_a_pod(node, Legacy, 0)),
    ("ipv6_only_nft", |node, _| drop_for_a_pod(node, Nft, 1)),
    ("ipv6_only_legacy", |node, _| {
        drop_for_a_pod(node, Legacy, 1)
    }),
    ("docker_user", |node, _| {
        docker(node, Nft);
        flannel(node.lab, Nft);
        let rule = format!("-I DOCKER-USER -d {} -j DROP", node.routed.private.ips[0]);
        node.net.node.run("iptables-nft", &rule);
    }),
    ("a_drop_that_spares_the_host", |node, _| {
        let pod = node.routed.private.ips[0];
        let rule = format!("ip daddr {pod} fib saddr type != local drop");
        chain(node, "postrouting", "accept", &rule);
    }),
    ("a_verdict_map_that_drops", |node, _| {
        let rule = format!("ip saddr vmap {{ {} : drop }}", node.routed.isolated.ips[0]);
        chain(node, "forward", "accept", &rule);
    }),
    ("a_verdict_map_that_jumps", |node, _| {
        let device = &node.routed.private.device;
        node.net.node.nft(&format!(
            "table inet site {{ \
               chain one {{ ct state established accept; reject; }}; \
               map pods {{ type ifname : verdict; elements = {{ {device} : jump one }}; }}; \
               chain main {{ type filter hook forward priority 0; oifname vmap @pods; }}; }}"
        ));
    }),
    ("a_default_drop_on_input", |node, _| {
        let rules = "iif lo accept; ct state established accept; meta l4proto ipv6-icmp accept";
        chain(node, "input", "drop", rules);
    }),
    ("a_default_drop_on_output", |node, _| {
        let rules = "oif lo accept; ct state established accept; meta l4proto ipv6-icmp accept; \
                     tcp dport 6443 accept";
        chain(node, "output", "drop", rules);
    }),
    ("a_drop_of_a_node_port", |node, service| {
        let rule = format!("th dport {} drop", node.node_port(service)[0].port());
        chain(node, "input", "accept", &rule);
    }),
    ("a_drop_of_a_service_port", |node, _| {
        Legacy.add_to_both(node.lab, "filter", "-A INPUT -p tcp --dport 80 -j DROP");
    }),
    ("a_tc_filter", |node, _| {
        // This classic BPF program returns TC_ACT_SHOT for every packet.
        let program = node.lab.write("drop.bpf", "1,6 0 0 2");
        let (device, program) = (&node.routed.isolated.device, program.display());
        let filter = format!("filter add dev {device} ingress bpf da bytecode-file {program}");
        node.net.node.run("tc", &filter);
    }),
];

#[apply(one_engine)]
#[scenarios(scenario_names)]
fn auto_chooses(lab: &Lab) {
    Node::with(lab, |node| {
        let service = node.service(labelled(), &node.routed.public);
        add_services_that_kube_proxy_drops_for(node);
        // A qdisc without a filter counts for nothing.
        let device = &node.routed.isolated.device;
        node.net
            .node
            .run("tc", &format!("qdisc add dev {device} clsact"));

        for (name, write) in HARMLESS {
            node.scenario(&format!("proxy::{name}"), || {
                // Ringway reads the rules before it serves, so no change is left to wait for.
                write(node, &service);
                let ringway = node.cluster.ringway("").start();
                expect_served(node, &service);
                assert_eq!(paths(&ringway, &service), "proxy");
                node.stop(ringway);
            });
        }
        for (name, write) in FILTERING {
            node.scenario(&format!("kernel::{name}"), || {
                let ringway = node.cluster.ringway("").start();
                expect_path(&ringway, &service, "proxy");
                write(node, &service);
                expect_path(&ringway, &service, "kernel");
                expect_served(node, &service);
                node.stop(ringway);
                node.net
                    .node
                    .run("tc", &format!("filter del dev {device} ingress"));
            });
        }
    });
}

fn scenario_names() -> Vec<String> {
    let harmless = HARMLESS.iter().map(|(name, _)| format!("proxy::{name}"));
    let filtering = FILTERING.iter().map(|(name, _)| format!("kernel::{name}"));
    harmless.chain(filtering).collect()
}

fn expect_served(node: &Node<'_>, service: &KubeService<'_>) {
    let (pod, client) = (&node.routed.other.host, &node.net.client);
    let cases = vec![
        (("other", pod), service.cluster_ip(), "public:caller"),
        (("client", client), node.node_port(service), "public:node"),
    ];
    expect_cases(node, cases);
}

/// kube-proxy writes rules that drop or reject for each of these.
fn add_services_that_kube_proxy_drops_for(node: &Node<'_>) {
    KubeService::exposed(node.api, json!({}));
    let spec = json!({
        "externalTrafficPolicy": "Local",
        "internalTrafficPolicy": "Local",
        "loadBalancerSourceRanges": ["203.0.113.0/24", "2001:db8::/32"],
    });
    node.service(json!({"spec": spec}), &node.net.remote);
}

/// Leaves the real kube-proxy's rules on the node.
fn kube_proxy(node: &Node<'_>, mode: &str) {
    node.start_kube_proxy(mode).kill();
}

fn kubelet(lab: &Lab, backend: Backend) {
    let rules = "-I INPUT -j KUBE-FIREWALL
                 -I OUTPUT -j KUBE-FIREWALL
                 -A KUBE-FIREWALL -m mark --mark 0x8000/0x8000 -j DROP";
    backend.add(lab, 1, "filter", rules);
    let localnet = "-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 \
                    -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP";
    backend.add(lab, 0, "filter", &format!("{rules}\n{localnet}"));
}

/// Docker makes FORWARD drop by default, and keeps its own networks apart.
fn docker(node: &Node<'_>, backend: Backend) {
    let rules = ":FORWARD DROP [0:0]
         -A FORWARD -j DOCKER-USER
         -A FORWARD -j DOCKER-ISOLATION-STAGE-1
         -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
         -A FORWARD -o docker0 -j DOCKER
         -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
         -A FORWARD -i docker0 -o docker0 -j ACCEPT
         -A DOCKER-ISOLATION-STAGE-1 -i docker0 ! -o docker0 -j DOCKER-ISOLATION-STAGE-2
         -A DOCKER-ISOLATION-STAGE-1 -j RETURN
         -A DOCKER-ISOLATION-STAGE-2 -o docker0 -j DROP
         -A DOCKER-ISOLATION-STAGE-2 -j RETURN
         -A DOCKER-USER -j RETURN";
    backend.add(node.lab, 0, "filter", rules);
    add_docker_bridge(node);
}

/// Docker 28 has other chains, and lets nothing but its bridge address a container.
fn docker_28(node: &Node<'_>) {
    let rules = ":FORWARD DROP [0:0]
         -A FORWARD -j DOCKER-USER
         -A FORWARD -j DOCKER-FORWARD
         -A DOCKER-FORWARD -j DOCKER-CT
         -A DOCKER-FORWARD -j DOCKER-BRIDGE
         -A DOCKER-FORWARD -i docker0 -j ACCEPT
         -A DOCKER-CT -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
         -A DOCKER-BRIDGE -o docker0 -j DOCKER
         -A DOCKER -d 172.17.0.2 ! -i docker0 -o docker0 -p tcp --dport 80 -j ACCEPT
         -A DOCKER ! -i docker0 -o docker0 -j DROP";
    Nft.add(node.lab, 0, "filter", rules);
    let direct = "-A PREROUTING -d 172.17.0.2 ! -i docker0 -j DROP";
    Nft.add(node.lab, 0, "raw", direct);
    add_docker_bridge(node);
}

/// Adds Docker's bridge, with the veth of one container.
fn add_docker_bridge(node: &Node<'_>) {
    if !node.net.node.ip("link show").contains("docker0") {
        node.net.node.ip("link add docker0 up type bridge");
        node.net.node.ip("address add 172.17.0.1/16 dev docker0");
        node.net
            .node
            .ip("link add veth1a2b3c4 master docker0 up type veth");
    }
}

fn flannel(lab: &Lab, backend: Backend) {
    for (family, pods) in ["10.244.0.0/16", "fd00:244::/32"].into_iter().enumerate() {
        let rules = format!(
            "-A FORWARD -j FLANNEL-FWD
             -A FLANNEL-FWD -s {pods} -j ACCEPT
             -A FLANNEL-FWD -d {pods} -j ACCEPT"
        );
        backend.add(lab, family, "filter", &rules);
        let rules = format!(
            "-A POSTROUTING -j FLANNEL-POSTRTG
             -A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
             -A FLANNEL-POSTRTG -s {pods} -d {pods} -j RETURN
             -A FLANNEL-POSTRTG -s {pods} ! -d {pods} -j MASQUERADE --random-fully"
        );
        backend.add(lab, family, "nat", &rules);
    }
}

fn chain(node: &Node<'_>, hook: &str, policy: &str, rules: &str) {
    node.net.node.nft(&format!(
        "table inet site {{ \
           chain main {{ type filter hook {hook} priority 0; policy {policy}; {rules}; }}; }}"
    ));
}

fn drop_for_a_pod(node: &Node<'_>, backend: Backend, family: usize) {
    let pod = node.routed.private.ips[family];
    let rules = format!("-A FORWARD -j site\n-A site -d {pod} -p tcp --dport 8080 -j DROP");
    backend.add(node.lab, family, "filter", &rules);
}
