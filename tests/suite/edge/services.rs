//! LoadBalancer Services, from their creation to their pods. `node-1` runs the real kube-proxy,
//! and `node-2` Ringway's node role.

use std::collections::BTreeSet;
use std::net::TcpListener;

use ringway_tests::kube::{ControlPlane, KubeService};
use ringway_tests::site::*;
use ringway_tests::*;

const LEADER: &str = "ringway_kubernetes_leader";

#[apply(one_engine)]
fn clients_reach_pods_through_both_kinds_of_node(lab: &Lab) {
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    for (node, number) in site.nodes.iter().zip(1..) {
        let (v4, v6) = (
            format!("10.244.{number}.0/24"),
            format!("fd00:244:{number}::/64"),
        );
        api.create_node(node.name, &node.ips, &[&v4, &v6]);
        for key in ["net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"] {
            node.host.sysctl(key, "1");
        }
    }
    let _kube_proxy = site.nodes[0]
        .host
        .enter(|| api.start_kube_proxy("node-1", "--iptables-min-sync-period=0"));
    let node_role = "run --kubernetes node --replace-kube-proxy --kubeconfig proxy.kubeconfig --node-name node-2";
    let _node_role = site.nodes[1]
        .host
        .enter(|| lab.ringway(node_role).workers(1).start());
    // With announce = "off", the operator routes the pool to the balancer.
    let Machine { host, ips, .. } = &site.balancers[0];
    for (pool, gateway) in ["203.0.113.0/24", "2001:db8:1::/64"].into_iter().zip(ips) {
        site.router.ip(&format!("route add {pool} via {gateway}"));
        host.ip(&format!("route add local {pool} dev lo"));
    }
    let _edge = site.start_edge(0, "--address-pool 203.0.113.0/24,2001:db8:1::/64");

    tcp_gets_its_header_and_udp_does_not(site, api);
    let asking = balanced(api, json!({"spec": {"loadBalancerIP": "2001:db8:1::77"}}));
    assert_eq!(expect_fronts(api, &asking)[1].ip(), ip("2001:db8:1::77"));
    source_ranges_are_enforced(site, api);
    a_failed_port_costs_only_itself(site, api);
    a_local_policy_uses_only_nodes_with_pods(site, api);
    a_node_that_is_going_away_is_drained(site, api);
}

fn tcp_gets_its_header_and_udp_does_not(site: &Site<'_>, api: &ControlPlane<'_>) {
    let annotations = json!({"loadbalancer.openstack.org/proxy-protocol": "true"});
    let service = balanced(
        api,
        json!({"metadata": {"annotations": annotations}, "spec": {"ports": KubeService::ports(443)}}),
    );
    service.set_endpoints(&[site.pod.endpoint()]);
    let fronts = expect_fronts(api, &service);
    assert!(api.kubectl("get svc").contains("203.0.113.1"));
    assert_eq!(
        status(api, &service)["loadBalancer"]["ingress"][0]["ipMode"],
        "Proxy"
    );
    api.expect_warning(
        &service.name,
        &["ProxyProtocolSkipped", "openstack", "443/UDP"],
    );
    let through_both = |family| {
        site.nodes
            .each_ref()
            .map(|node| site.pod.greeting_to(node, family))
    };
    for (family, front) in fronts.into_iter().enumerate() {
        site.expect_greetings(front, through_both(family));
        for _node in &site.nodes {
            let conn = site.open(front);
            conn.expect(header::v1(conn.local(), front));
            conn.ping();
        }
        eventually("UDP is served", || {
            let client = site.client.enter(|| Udp::client(site.client_ips[family]));
            client.send(front, "bare");
            client.receive_within(secs(1)) == Some((b"bare".into(), front))
        });
    }

    // The node role knows the first annotation too, and must leave it to the edge.
    for annotations in [
        json!({"ringway/send-proxy.tcp": "v2"}),
        json!({"loadbalancer.openstack.org/proxy-protocol": "v2"}),
    ] {
        let service = balanced(api, json!({"metadata": {"annotations": annotations}}));
        let [front, _] = expect_fronts(api, &service);
        service.set_endpoints(&[site.pod.endpoint()]);
        site.expect_greetings(front, through_both(0));
        for _node in &site.nodes {
            let conn = site.open(front);
            conn.expect(header::v2(conn.local(), front));
            conn.ping();
        }
    }
}

fn source_ranges_are_enforced(site: &Site<'_>, api: &ControlPlane<'_>) {
    let (mut service, fronts) = straight_to_the_pod(site, api);
    let expect_served = |family: usize| {
        site.expect_greetings(
            fronts[family],
            [site.pod.greeting_to(&site.balancers[0], family)],
        );
    };
    for number in 0..2 {
        expect_served(number);
    }
    service.patch(
        json!({"spec": {"loadBalancerSourceRanges": [format!("{}/32", site.client_ips[0])]}}),
    );
    eventually("IPv6 is shut out", || {
        site.call(fronts[1], TIMEOUT).is_err()
    });
    expect_served(0);

    // An annotation can only narrow the source ranges.
    service.patch(
        json!({"metadata": {"annotations": {"ringway/allow": "::/0", "ringway/retries": "many"}}}),
    );
    api.expect_warning(&service.name, &["InvalidAnnotation", "ringway/retries"]);
    eventually("both are shut out", || {
        fronts
            .iter()
            .all(|&front| site.call(front, TIMEOUT).is_err())
    });
}

fn a_failed_port_costs_only_itself(site: &Site<'_>, api: &ControlPlane<'_>) {
    let balancer = &site.balancers[0];
    let squatter = balancer
        .host
        .enter(|| TcpListener::bind("0.0.0.0:7000").unwrap());
    let ports = json!([
        {"name": "tcp", "port": 7001},
        {"name": "taken", "port": 7000},
        {"name": "sctp", "port": 7000, "protocol": "SCTP"},
    ]);
    let service = balanced(
        api,
        json!({"spec": {"allocateLoadBalancerNodePorts": false, "ports": ports}}),
    );
    service.set_endpoints(&[site.pod.endpoint()]);
    let [front, _] = expect_fronts(api, &service);
    let errors = || {
        let ports = &status(api, &service)["loadBalancer"]["ingress"][0]["ports"];
        json!([0, 1, 2].map(|n| &ports[n]["error"]))
    };
    let taken = "ringway/PortUnavailable";
    let sctp = "ringway/UnsupportedProtocol";
    eventually_eq("the ports' errors", errors, json!([null, taken, sctp]));
    api.expect_warning(
        &service.name,
        &["PortUnavailable", &format!("{}:7000", front.ip())],
    );
    site.expect_greetings(front, [site.pod.greeting_to(balancer, 0)]);
    drop(squatter);
    eventually_eq("the ports' errors", errors, json!([null, null, sctp]));
}

fn a_local_policy_uses_only_nodes_with_pods(site: &Site<'_>, api: &ControlPlane<'_>) {
    let service = balanced(api, json!({"spec": {"externalTrafficPolicy": "Local"}}));
    let node = &site.nodes[0];
    service.set_endpoints(&[node.endpoint().with(json!({"nodeName": node.name}))]);
    let [front, _] = expect_fronts(api, &service);
    site.expect_greetings(front, [node.greeting_to(&site.balancers[0], 0)]);
    let up = |node| {
        format!(
            "ringway_backend_up{{pool=default/{}:tcp,backend={node}}}",
            service.name
        )
    };
    assert_eq!(
        ["node-1", "node-2"].map(|node| site.edge_metric(0, &up(node))),
        [1, 0]
    );

    let other = &site.nodes[1];
    let on_other = |machine: &Machine| machine.endpoint().with(json!({"nodeName": other.name}));
    let first = node.endpoint().with(json!({"nodeName": node.name}));
    service.set_endpoints(&[first, on_other(other), on_other(&site.pod)]);
    let is_first = |_: &u8| {
        site.call(front, secs(1))
            .is_ok_and(|line| line.starts_with(node.name))
    };
    let share = || (0..12).filter(is_first).count();
    eventually_eq("the share of the node with one pod of three", share, 4);
}

fn a_node_that_is_going_away_is_drained(site: &Site<'_>, api: &ControlPlane<'_>) {
    let service = balanced(api, json!({}));
    service.set_endpoints(&[site.pod.endpoint()]);
    let [front, _] = expect_fronts(api, &service);
    let [first, second] = site
        .nodes
        .each_ref()
        .map(|node| site.pod.greeting_to(node, 0));
    let both = [first.clone(), second.clone()];
    site.expect_greetings(front, both.clone());
    let mut open = Vec::new();
    eventually("a connection passes node-1", || {
        open.push(site.client.enter(|| Conn::open(front)));
        open.last().unwrap().read_line() == first
    });

    let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"});
    api.patch(
        "/api/v1/nodes/node-1",
        &json!({"spec": {"taints": [taint]}}),
    );
    site.expect_greetings(front, [second]);
    let up = format!("ringway_backend_up{{pool=default/{}:tcp}}", service.name);
    eventually_eq(
        "the nodes that pass their probe",
        || site.edge_metric(0, &up),
        1,
    );
    for conn in &open {
        conn.ping();
    }

    // Readiness and cordons concern only the scheduler.
    let not_ready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    api.patch("/api/v1/nodes/node-1/status", &not_ready);
    let cordon = json!({"spec": {"taints": null, "unschedulable": true}});
    api.patch("/api/v1/nodes/node-1", &cordon);
    let patch_second = |metadata| api.patch("/api/v1/nodes/node-2", &json!({"metadata": metadata}));
    let exclude = |value| {
        patch_second(
            json!({"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": value}}),
        )
    };
    exclude("");
    site.expect_greetings(front, [first.clone()]);
    exclude("false");
    site.expect_greetings(front, both);
    patch_second(json!({"finalizers": ["example.com/hold"]}));
    api.delete("/api/v1/nodes/node-2");
    site.expect_greetings(front, [first]);
    for conn in &open {
        conn.ping();
    }
}

#[apply(one_engine)]
fn addresses_are_given_once_and_taken_back(lab: &Lab) {
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    let create = |mut patch: Value| {
        patch["spec"]["ipFamilyPolicy"] = "SingleStack".into();
        balanced(api, patch)
    };
    let expect = |service: &KubeService<'_>, expected: &[&str]| {
        eventually_eq(&service.name, || addresses(api, service), expected);
    };
    let small = "--address-pool 203.0.113.1-203.0.113.2";
    let mut edges = [0, 1].map(|n| site.start_edge(n, small));

    let classless = create(json!({"spec": {"loadBalancerClass": null}}));
    let foreign = create(json!({"spec": {"loadBalancerClass": "example.com/other"}}));
    let outside = create(json!({"spec": {"loadBalancerIP": "198.51.100.1"}}));
    api.expect_warning(
        &outside.name,
        &["AddressUnavailable", "198.51.100.1", "outside"],
    );
    let only_udp = json!([{"name": "dns", "protocol": "UDP", "port": 53}]);
    let bare = create(
        json!({"metadata": {"annotations": {"ringway/send-proxy": "v2"}}, "spec": {"ports": only_udp}}),
    );
    api.expect_warning(
        &bare.name,
        &["ProxyProtocolUnusable", "no address", "53/UDP"],
    );
    let mut asking = create(json!({"spec": {"loadBalancerIP": "203.0.113.2"}}));
    expect(&asking, &["203.0.113.2"]);
    let first = create(json!({}));
    expect(&first, &["203.0.113.1"]);
    let waiting = create(json!({}));
    api.expect_warning(&waiting.name, &["AddressPoolExhausted", "full"]);
    for service in [&classless, &foreign, &outside, &bare, &waiting] {
        expect(service, &[]);
    }

    first.delete();
    expect(&waiting, &["203.0.113.1"]);
    asking.patch(json!({"spec": {"type": "ClusterIP", "loadBalancerIP": null}}));
    eventually("our condition goes", || {
        status(api, &asking)["conditions"].is_null()
    });
    let heir = create(json!({}));
    expect(&heir, &["203.0.113.2"]);

    let settled = [&waiting, &heir].map(|service| stored(api, service));
    assert_eq!(settled[0]["metadata"]["finalizers"], Value::Null);

    // Restart with a wider pool that starts elsewhere, and pause the writer during a burst.
    for edge in &mut edges {
        edge.kill();
    }
    let wide = "--address-pool 203.0.113.64/27,203.0.113.1-203.0.113.2 --claim-classless";
    let edges = [0, 1].map(|n| site.start_edge(n, wide));
    let mut leaders = Vec::new();
    eventually("one replica leads", || {
        leaders = (0..2)
            .filter(|&n| site.edge_metric(n, LEADER) == 1)
            .collect();
        leaders.len() == 1
    });
    let burst = || (0..8).map(|_| create(json!({})));
    let mut all: Vec<_> = burst().chain([classless]).collect();
    edges[leaders[0]].while_stopped(|| {
        all.extend(burst());
        eventually("the other leads", || {
            site.edge_metric(1 - leaders[0], LEADER) == 1
        });
    });
    all.extend(burst());
    let distinct = || {
        all.iter()
            .flat_map(|service| addresses(api, service))
            .collect::<BTreeSet<_>>()
            .len()
    };
    eventually_eq("the different addresses", distinct, all.len());
    assert_eq!(
        [&waiting, &heir].map(|service| stored(api, service)),
        settled
    );
    expect(&foreign, &[]);
}
