//! A filter comes and goes while Ringway serves, with `service_path = "auto"`.

use ringway_tests::kube::*;
use ringway_tests::*;

use super::filter::Filter;
use super::iptables::Backend::{Legacy, Nft};
use super::node::{Node, REPLACE, Services, expect_path};
use super::verdicts::{Caller, expect_verdicts};

/// Calico and kube-router each have the backend here that they do not have in `verdicts`.
const FILTERS: [Filter; 4] = [
    Filter::Calico(Legacy),
    Filter::KubeRouter(Nft),
    Filter::KubeNetworkPolicies,
    Filter::Ufw,
];

#[apply(both_engines)]
#[scenarios(|| FILTERS.map(|filter| filter.name().into()).into())]
fn the_path_follows_a_filter(lab: &Lab) {
    Node::with(lab, |node| {
        let services = node.services(json!({}));
        for filter in FILTERS {
            node.scenario(filter.name(), || {
                let ringway = node.cluster.ringway(REPLACE).start();
                comes_and_goes(node, filter, &services, |path| {
                    expect_path(&ringway, &services[0].public, path);
                });
                node.stop(ringway);
            });
        }
    });
}

#[apply(one_engine)]
#[scenarios(|| FILTERS.map(|filter| filter.name().into()).into())]
fn kube_proxy_gives_the_same(lab: &Lab) {
    Node::with(lab, |node| {
        let services = node.services(json!({}));
        for filter in FILTERS {
            node.scenario(filter.name(), || {
                let _kube_proxy = node.start_kube_proxy("nftables");
                comes_and_goes(node, filter, &services, |_| ());
            });
        }
    });
}

/// `await_path` returns once the Services are on the path that it is given.
fn comes_and_goes(
    node: &Node<'_>,
    filter: Filter,
    services: &[Services<'_>],
    await_path: impl Fn(&str),
) {
    let ways = Vec::from_iter(services.iter().flat_map(|it| ways(node, it)));
    let each_way = || {
        let ways = ways.iter();
        ways.flat_map(|&(from, fronts)| fronts.map(|front| (from, front)))
    };
    let open_all = || Vec::from_iter(each_way().map(|((_, from), front)| open(from, front)));
    // Unlike `open`, this tries once.
    let connect_all = || {
        for ((name, from), front) in each_way() {
            let greeting = from.enter(|| Conn::try_open(None, front)?.try_read_line());
            let is_greeted = greeting.as_ref().is_ok_and(|line| !line.is_empty());
            assert!(is_greeted, "from {name} to {front}: {greeting:?}");
        }
    };
    let flows = Vec::from_iter(each_way().map(|((name, from), front)| {
        let any = addr(if front.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        });
        (name, from.enter(|| Udp::at(any)), front)
    }));
    let expect_alive = |connections: &[Conn]| {
        connections.iter().for_each(Conn::ping);
        for (name, flow, front) in &flows {
            let what = format!("the UDP flow from {name} to {front} is answered");
            eventually(&what, || flow.try_ask(*front, secs(1)).is_some());
        }
    };

    await_path("proxy");
    let mut connections = open_all();
    for (from, fronts) in services.iter().flat_map(|it| ways_with_a_policy(node, it)) {
        connections.extend(fronts.map(|front| open(from, front)));
    }
    expect_alive(&connections);

    let arrive = || {
        filter.install(node);
        await_path("kernel");
    };
    if filter == Filter::Ufw {
        // Until Ringway has noticed it, ufw drops the handshakes of proxied connections.
        arrive();
    } else {
        during(connect_all, arrive);
    }
    connections.extend(open_all());
    expect_alive(&connections);
    expect_verdicts(node, filter, services);

    during(connect_all, || {
        filter.remove(node);
        await_path("proxy");
    });
    expect_alive(&connections);
}

/// Lists callers and addresses that every filter allows.
fn ways<'a>(node: &Node<'a>, services: &Services<'a>) -> [(Caller<'a>, Fronts); 8] {
    let pod = ("other", &services.pods.other.host);
    let (host, client) = (("node", node.net.node), ("client", &node.net.client));
    let public = &services.public;
    [
        (pod, public.cluster_ip()),
        (pod, node.node_port(public)),
        (pod, services.remote.cluster_ip()),
        (host, public.cluster_ip()),
        (host, node.node_port(public)),
        (host, public.load_balancer_ip()),
        (client, node.node_port(public)),
        (client, public.load_balancer_ip()),
    ]
}

/// Lists callers and addresses that a policy of the caller or of the endpoint allows.
fn ways_with_a_policy<'a>(node: &Node<'a>, services: &Services<'a>) -> [(&'a Host, Fronts); 5] {
    let (frontend, control) = (&services.pods.frontend.host, &node.net.control);
    [
        (frontend, services.private.cluster_ip()),
        (frontend, services.remote.cluster_ip()),
        (frontend, node.node_port(&services.remote)),
        (control, services.private.load_balancer_ip()),
        (control, node.node_port(&services.private_local)),
    ]
}
