//! The proxied connections that are open when a firewall arrives, and so get into conntrack.

use std::net::SocketAddr;

use ringway_tests::kube::*;
use ringway_tests::*;

use super::filter::Filter;
use super::node::{Node, expect_path, labelled};
use super::proxy_only::with_header;

type Scenario = (&'static str, fn(&Node<'_>));

const ALL: [Scenario; 3] = [
    ("through_an_upgrade_and_back", through_an_upgrade_and_back),
    ("a_new_one_stays_untracked", a_new_one_stays_untracked),
    ("not_with_the_proxy_forced", not_with_the_proxy_forced),
];

#[apply(one_engine)]
#[scenarios(|| ALL.map(|(name, _)| name.into()).into())]
fn open_connections_are_tracked(lab: &Lab) {
    Node::with(lab, |node| {
        for (name, body) in ALL {
            node.scenario(name, || body(node));
        }
    });
}

fn through_an_upgrade_and_back(node: &Node<'_>) {
    let service = node.service(labelled(), &node.bridged.public);
    let on_the_host = KubeService::exposed(node.api, labelled());
    let port = unused().port();
    let _servers = node.net.serve_on_node(port);
    let endpoint = Endpoint::at(node.net.node_ips).with(json!({"nodeName": NODE}));
    on_the_host.set_slice("first", KubeService::ports(port), &[endpoint]);
    let mut old = node.cluster.ringway("").start();
    let mut connections = Vec::new();
    for service in [&service, &on_the_host] {
        for (from, fronts) in [
            (&node.bridged.other.host, service.cluster_ip()),
            (node.net.node, service.cluster_ip()),
            (&node.net.client, node.node_port(service)),
        ] {
            connections.extend(fronts.map(|front| open(from, front)));
        }
    }
    let ping_all = || connections.iter().for_each(Conn::ping);

    Filter::Ufw.install(node);
    for conn in &connections {
        // This is more than a window without its scale.
        conn.stream_to(conn, MIB);
    }
    let new = during(ping_all, || {
        let new = node.cluster.ringway("--takeover").start();
        old.finish().success();
        new
    });

    // A table that is put back has empty sets.
    node.remove_tables(|table| table == "ringway-node-services");
    eventually("the connections are listed again", || {
        let ruleset = node.net.node.nft("list ruleset");
        let set = ruleset.split_once("set ip6_tracked").map(|(_, rest)| rest);
        set.is_some_and(|set| set.split('}').next().unwrap().contains("elements"))
    });
    ping_all();

    Filter::Ufw.remove(node);
    expect_path(&new, &service, "proxy");
    ping_all();

    // Without these connections, the rules of the kernel path would go within 5 s.
    let has_dnat = || node.net.node.nft("list chains").contains("nat_prerouting");
    connections[0].expect_silence(secs(6));
    assert!(has_dnat());

    // Conntrack sees each one end, so no entry stands in the way of a later connection.
    drop(connections);
    for front in service.cluster_ip() {
        eventually("the entries are closed", || {
            !entries(node, front).contains("ESTABLISHED")
        });
    }
    within(secs(70), "DNAT is gone", || !has_dnat());
    node.stop(new);
    for service in [service, on_the_host] {
        service.delete();
    }
}

/// It has the ports of a tracked one, which has ended.
fn a_new_one_stays_untracked(node: &Node<'_>) {
    let service = with_header(node);
    let ringway = node.cluster.ringway("").start();
    let (pod, front) = (&node.routed.other.host, service.cluster_ip()[0]);
    let old = open(pod, front);
    let local = old.local();
    old.expect(header::v2(local, front));
    Filter::Ufw.install(node);
    old.ping();
    assert_eq!(call(pod, Protocol::Tcp, front), "silent");

    node.net
        .node
        .run("iptables-nft", "-I INPUT -m mark ! --mark 0/0x70 -j ACCEPT");
    old.reset();
    ringway.expect_metric("ringway_connections_active", 0);
    node.net
        .node
        .run("conntrack", &format!("-D -d {}", front.ip()));
    let new = pod.enter(|| Conn::try_open(Some(local), front)).unwrap();
    new.read_line();
    new.expect(header::v2(local, front));
    new.ping();
    assert_eq!(entries(node, front), "");
    node.stop(ringway);
    service.delete();
}

fn not_with_the_proxy_forced(node: &Node<'_>) {
    let service = node.service(labelled(), &node.routed.public);
    let ringway = node.cluster.ringway("--service-path proxy").start();
    let (pod, front) = (&node.routed.other.host, service.cluster_ip()[0]);
    let _conn = open(pod, front);
    Filter::Ufw.install(node);
    ringway.expect_log(&["the firewall drops"]);
    assert_eq!(call(pod, Protocol::Tcp, front), "silent");
    assert_eq!(entries(node, front), "");
    node.stop(ringway);
    service.delete();
}

/// Lists the conntrack entries of the TCP connections to an address.
fn entries(node: &Node<'_>, front: SocketAddr) -> String {
    let query = format!("-L -p tcp -d {}", front.ip());
    node.net.node.run("conntrack", &query)
}
