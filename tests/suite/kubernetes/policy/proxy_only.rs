//! Services whose annotations or settings need the proxy, on a node that calls for the kernel path.

use ringway_tests::kube::*;
use ringway_tests::*;

use super::filter::Filter;
use super::firewalld;
use super::iptables::Backend::{Legacy, Nft};
use super::node::{Node, expect_path, labelled};
use super::verdicts::expect_cases;

const GAUGE: &str = "ringway_kubernetes_network_policy_not_enforced";
const NFT_RULE: &str = "meta mark & 0x70 != 0 accept";
const IPTABLES_RULE: &str = "-m mark ! --mark 0/0x70 -j ACCEPT";

type Scenario = (&'static str, fn(&Node<'_>));

const ALL: [Scenario; 8] = [
    ("a_header_under_an_engine", a_header_under_an_engine),
    (
        "an_access_log_under_an_engine",
        an_access_log_under_an_engine,
    ),
    ("a_header_under_ufw", a_header_under_ufw),
    ("a_header_under_firewalld", a_header_under_firewalld),
    (
        "a_header_under_firewalld_in_iptables",
        a_header_under_firewalld_in_iptables,
    ),
    ("both_paths_to_one_endpoint", both_paths_to_one_endpoint),
    ("a_header_on_the_kernel_path", a_header_on_the_kernel_path),
    (
        "allow_and_deny_on_the_kernel_path",
        allow_and_deny_on_the_kernel_path,
    ),
];

#[apply(one_engine)]
#[scenarios(|| ALL.iter().map(|&(name, _)| name.into()).collect())]
fn what_needs_the_proxy(lab: &Lab) {
    Node::with(lab, |node| {
        for (name, body) in ALL {
            node.scenario(name, || body(node));
        }
    });
}

fn a_header_under_an_engine(node: &Node<'_>) {
    let engine = Filter::Calico(Nft);
    let (service, plain) = (with_header(node), annotated(node, json!({})));
    let ringway = node.cluster.ringway("").start();
    expect_headers(node, &service);
    assert_eq!(ringway.metric(GAUGE), 0);
    assert_eq!(node.api.warnings(&service.name), [""; 0]);

    engine.install(node);
    expect_path(&ringway, &plain, "kernel");
    expect_path(&ringway, &service, "proxy");
    expect_headers(node, &service);
    node.api
        .expect_warning(&service.name, &["NetworkPolicyNotEnforced"]);
    ringway.expect_log(&["NetworkPolicyNotEnforced", &service.name]);
    ringway.expect_metric(GAUGE, 1);
    assert_eq!(node.api.warnings(&service.name).len(), 1);
    assert_eq!(node.api.warnings(&plain.name), [""; 0]);

    engine.remove(node);
    ringway.expect_metric(GAUGE, 0);
    node.stop(ringway);
    service.delete();
    plain.delete();
}

fn an_access_log_under_an_engine(node: &Node<'_>) {
    Filter::KubeNetworkPolicies.install(node);
    let service = annotated(node, json!({}));
    let ringway = node.cluster.ringway("--access-log stdout").start();
    expect_path(&ringway, &service, "proxy");
    let caller = open(&node.net.client, node.node_port(&service)[0]).local();
    eventually("the connection is logged", || {
        ringway.stdout().contains(&caller.to_string())
    });
    node.api
        .expect_warning(&service.name, &["NetworkPolicyNotEnforced"]);
    ringway.expect_log(&["NetworkPolicyNotEnforced"]);
    ringway.expect_metric(GAUGE, 1);
    node.stop(ringway);
    service.delete();
}

fn a_header_under_ufw(node: &Node<'_>) {
    Filter::Ufw.install(node);
    let service = with_header(node);
    let ringway = node.cluster.ringway("").start();
    expect_path(&ringway, &service, "proxy");
    let words = ["BlockedByFirewall", NFT_RULE, IPTABLES_RULE];
    node.api.expect_warning(&service.name, &words);
    ringway.expect_log(&words);
    let pod = &node.routed.other.host;
    assert_eq!(call(pod, Protocol::Tcp, service.cluster_ip()[0]), "silent");

    Nft.add_to_both(node.lab, "filter", &format!("-I INPUT {IPTABLES_RULE}"));
    expect_headers(node, &service);
    node.stop(ringway);
    service.delete();
}

fn a_header_under_firewalld(node: &Node<'_>) {
    firewalld::install_in_nftables(node.lab);
    expect_only_a_firewall(node, |service| {
        // This is what the manual advises: trust the pods, and open the NodePort.
        let port = node.node_port(service)[0].port();
        node.net.node.nft(&format!(
            "insert rule inet firewalld filter_INPUT_ZONES ip saddr 10.244.0.0/16 accept; \
             insert rule inet firewalld filter_INPUT_ZONES ip6 saddr fd00:244::/32 accept; \
             insert rule inet firewalld filter_IN_public tcp dport {port} accept"
        ));
        expect_headers(node, service);
    });
}

fn a_header_under_firewalld_in_iptables(node: &Node<'_>) {
    firewalld::install_in_iptables(node.lab, Legacy);
    expect_only_a_firewall(node, |_| ());
}

/// Checks that the node's rules count as a firewall, and not as a policy engine. `then` is given a
/// proxied Service.
fn expect_only_a_firewall(node: &Node<'_>, then: impl FnOnce(&KubeService<'_>)) {
    let (service, plain) = (with_header(node), annotated(node, json!({})));
    let ringway = node.cluster.ringway("").start();
    expect_path(&ringway, &plain, "kernel");
    open(&node.routed.other.host, plain.cluster_ip()[0]).ping();
    assert_eq!(ringway.metric(GAUGE), 0);
    node.api
        .expect_warning(&service.name, &["BlockedByFirewall"]);
    assert_eq!(node.api.warnings(&service.name).len(), 1);
    then(&service);
    node.stop(ringway);
    service.delete();
    plain.delete();
}

/// The endpoint sees the node's address on both paths. Conntrack does not know the ports of proxied
/// connections, and the host's sockets do not know the masqueraded ones.
fn both_paths_to_one_endpoint(node: &Node<'_>) {
    Filter::Calico(Nft).install(node);
    let (proxied, translated) = (with_header(node), annotated(node, json!({})));
    let ringway = node.cluster.ringway("").start();
    expect_path(&ringway, &proxied, "proxy");
    expect_path(&ringway, &translated, "kernel");
    let connect = |service: &KubeService<'_>| {
        let front = node.node_port(service)[0];
        let conn = Conn::open(front);
        conn.read_line();
        if service.name == proxied.name {
            conn.expect(header::v2(conn.local(), front));
        }
        conn
    };
    for (lasting, brief) in [(&proxied, &translated), (&translated, &proxied)] {
        node.net.client.enter(|| {
            // With random ports, several of these would meet.
            let connections = Vec::from_iter((0..300).map(|_| connect(lasting)));
            (0..1000).for_each(|_| connect(brief).reset());
            connections.iter().for_each(Conn::ping);
            connections.into_iter().for_each(Conn::reset);
        });
    }
    node.stop(ringway);
    proxied.delete();
    translated.delete();
}

fn a_header_on_the_kernel_path(node: &Node<'_>) {
    let service = with_header(node);
    let ringway = node.cluster.ringway("--service-path kernel").start();
    expect_path(&ringway, &service, "kernel");
    node.api
        .expect_warning(&service.name, &["ProxyRequired", "send-proxy"]);
    for front in node.node_port(&service) {
        // The pod would echo a header before these bytes.
        open(&node.net.client, front).ping();
    }
    node.stop(ringway);
    service.delete();
}

fn allow_and_deny_on_the_kernel_path(node: &Node<'_>) {
    let pods = &node.routed;
    let list = format!("{},{}", pods.other.ips[0], pods.other.ips[1]);
    let allowing = annotated(node, json!({"ringway/allow": list}));
    let denying = annotated(node, json!({"ringway/deny": list}));
    let ringway = node.cluster.ringway("--service-path kernel").start();
    let (listed, unlisted) = (
        ("other", &pods.other.host),
        ("frontend", &pods.frontend.host),
    );
    let client = ("client", &node.net.client);
    let mut cases = vec![
        (client, node.node_port(&allowing), "silent"),
        (client, allowing.load_balancer_ip(), "silent"),
        (("node", node.net.node), denying.cluster_ip(), "public:node"),
        (client, node.node_port(&denying), "public:node"),
    ];
    for (service, admitted, denied) in [(&allowing, listed, unlisted), (&denying, unlisted, listed)]
    {
        for (fronts, result) in [
            (service.cluster_ip(), "public:caller"),
            (node.node_port(service), "public:node"),
            (service.load_balancer_ip(), "public:node"),
        ] {
            cases.extend([(admitted, fronts, result), (denied, fronts, "silent")]);
        }
    }
    expect_cases(node, cases);
    for service in [allowing, denying] {
        expect_path(&ringway, &service, "kernel");
        assert_eq!(node.api.warnings(&service.name), [""; 0]);
        service.delete();
    }
    node.stop(ringway);
}

/// Creates a labelled Service of the routed pod `public`.
fn annotated<'a>(node: &'a Node<'_>, annotations: Value) -> KubeService<'a> {
    let mut patch = labelled();
    patch["metadata"]["annotations"] = annotations;
    node.service(patch, &node.routed.public)
}

/// Creates the same with one TCP port, which sends PROXY headers.
pub(super) fn with_header<'a>(node: &'a Node<'_>) -> KubeService<'a> {
    let mut patch = labelled();
    patch["metadata"]["annotations"] = json!({"ringway/send-proxy": "v2"});
    patch["spec"] = json!({"ports": [KubeService::ports(80)[0]]});
    node.service(patch, &node.routed.public)
}

/// Connects to the ClusterIP and the NodePort. The pod echoes each header.
#[track_caller]
fn expect_headers(node: &Node<'_>, service: &KubeService<'_>) {
    for (from, fronts) in [
        (&node.routed.other.host, service.cluster_ip()),
        (&node.bridged.other.host, service.cluster_ip()),
        (node.net.node, service.cluster_ip()),
        (&node.net.client, node.node_port(service)),
    ] {
        for front in fronts {
            let conn = open(from, front);
            conn.expect(header::v2(conn.local(), front));
        }
    }
}
