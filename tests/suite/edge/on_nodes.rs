//! The edge on the cluster's nodes, in MetalLB's place.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ringway_tests::kube::*;
use ringway_tests::site::*;
use ringway_tests::*;

use super::cluster::{Cluster, ServiceProxy, scan, wildcard_daemon};

const POOLS: &str = "
    claim_classless = true
    [address_pools.office]
    addresses = ['192.0.2.128/28', '2001:db8::100/124']
    [address_pools.reserved]
    addresses = ['192.0.2.200-192.0.2.201', '2001:db8::200']
    auto_assign = false";

#[apply(one_engine)]
fn beside_kube_proxy(lab: &Lab) {
    play(lab, ["nftables", "iptables"].map(ServiceProxy::KubeProxy));
}

#[apply(one_engine)]
fn beside_the_node_role(lab: &Lab) {
    play(lab, ["proxy", "kernel"].map(ServiceProxy::NodeRole));
}

fn play(lab: &Lab, proxies: [ServiceProxy; 2]) {
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    let cluster = &Cluster::build(site, api, proxies);
    lab.write("edge.toml", POOLS);
    // `a` is known by its name, and `b` by its address.
    let start = |more: &str| {
        let names = ["--node-name a", ""];
        [0, 1].map(|n| site.start_edge(n, &format!("{} {more}", names[n])))
    };
    let edges = every_address_of_metallb_stays_and_answers(cluster, || {
        start("--config edge.toml --announce l2")
    });
    affinity_spreads_clients_and_source_ranges_admit_pods(cluster);
    a_local_service_follows_its_pod(cluster);
    only_the_services_ports_are_open(cluster);
    drop(edges);

    let _birds = site.start_bgp();
    let edges = start(BY_ROUTE);
    let service = only_fitting_nodes_announce_a_route(cluster);
    drop(edges);

    // This is the last step of the way back, in docs/metallb.md.
    let patch = r#"{"status":{"conditions":[{"type":"ringway/EdgeClaimed","$patch":"delete"}]}}"#;
    api.kubectl(&format!(
        "patch service {} --subresource=status -p {patch}",
        service.name
    ));
    assert_eq!(status(api, &service)["conditions"], Value::Null);
    assert_eq!(addresses(api, &service).len(), 2);
}

fn every_address_of_metallb_stays_and_answers<T>(
    cluster: &Cluster<'_>,
    start: impl FnOnce() -> T,
) -> T {
    let Cluster {
        site, api, pods, ..
    } = cluster;
    let dns = |protocol: &str| {
        let port = json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": 53});
        json!({"ports": [port]})
    };
    let shared = json!({"metallb.universe.tf/allow-shared-ip": "dns"});
    let cases = [
        (json!({}), json!({}), &["192.0.2.131"][..], "a-1:node"),
        (shared.clone(), dns("TCP"), &["192.0.2.128"], "a-1:node"),
        (shared, dns("UDP"), &["192.0.2.128"], "a-1:node"),
        (
            json!({"metallb.io/address-pool": "reserved"}),
            json!({}),
            &["192.0.2.201"],
            "a-1:node",
        ),
        (
            json!({"metallb.universe.tf/loadBalancerIPs": "2001:db8::200, 192.0.2.200"}),
            json!({"ipFamilyPolicy": "RequireDualStack"}),
            &["2001:db8::200", "192.0.2.200"],
            "a-1:node",
        ),
        (
            json!({}),
            json!({"externalTrafficPolicy": "Local"}),
            &["192.0.2.129"],
            "a-1:caller",
        ),
    ];
    let services = cases.map(|(mut annotations, spec, ips, result)| {
        let pool = if ips[0].contains(".20") || ips.len() > 1 {
            "reserved"
        } else {
            "office"
        };
        annotations["metallb.io/ip-allocated-from-pool"] = pool.into();
        let mut object = json!({
            "metadata": {"annotations": annotations},
            "spec": {"type": "LoadBalancer", "ipFamilyPolicy": "SingleStack"},
        });
        merge(&mut object, json!({"spec": spec}));
        let mut service = KubeService::create(api, object);
        let ingress = Vec::from_iter(ips.iter().map(|ip| json!({"ip": ip})));
        service.set_status(json!({"loadBalancer": {"ingress": ingress}}));
        service.set_endpoints(&[pods[0][0].ready()]);
        (service, ips, result)
    });

    let edges = start();
    for (service, ips, result) in &services {
        eventually("the edge has the Service", || {
            !status(api, service)["conditions"].is_null()
        });
        let after = stored(api, service);
        assert_eq!(
            after["status"]["loadBalancer"],
            service.object["status"]["loadBalancer"]
        );
        assert_eq!(after["spec"], service.object["spec"]);
        for port in after["spec"]["ports"].as_array().unwrap() {
            let protocol = if port["protocol"] == "TCP" {
                Protocol::Tcp
            } else {
                Protocol::Udp
            };
            for text in *ips {
                let front = SocketAddr::new(ip(text), port["port"].as_u64().unwrap() as u16);
                eventually_eq(
                    &front.to_string(),
                    || call(&site.client, protocol, front),
                    *result,
                );
            }
        }
    }
    for (service, ..) in &services {
        assert_eq!(api.warnings(&service.name), [""; 0]);
        service.delete();
    }
    edges
}

fn affinity_spreads_clients_and_source_ranges_admit_pods(cluster: &Cluster<'_>) {
    let Cluster {
        site, api, pods, ..
    } = cluster;
    let sticky = balanced(api, json!({"spec": {"sessionAffinity": "ClientIP"}}));
    sticky.set_endpoints(
        &[&pods[0][0], &pods[0][1], &pods[1][0], &pods[1][1]].map(|pod| pod.ready()),
    );
    let ranges = json!(["10.244.0.0/16"]);
    let internal = balanced(api, json!({"spec": {"loadBalancerSourceRanges": ranges}}));
    internal.set_endpoints(&[pods[0][0].ready()]);

    let [front, _] = expect_fronts(api, &sticky);
    open(&site.client, front);
    eventually("one balancer has it", || {
        site.holders(front.ip()).len() == 1
    });
    let pod_of = |last: u8| {
        let from = site.client.add_address(&format!("10.0.1.{last}"));
        let [first, second] = [(); 2].map(|()| {
            site.client
                .enter(|| Conn::open_from(from, front))
                .read_line()
        });
        assert_eq!(first, second);
        first.split(' ').next().unwrap().to_owned()
    };
    let reached = BTreeSet::from_iter((100..116).map(pod_of));
    assert!(reached.len() > 1, "{reached:?}");

    let fronts = expect_fronts(api, &internal);
    for [_, caller] in pods {
        let result = || call(&caller.host, Protocol::Tcp, fronts[0]);
        eventually_eq(&format!("the call of {}", caller.name), result, "a-1:node");
    }
    for front in fronts {
        eventually("it is announced", || site.holders(front.ip()).len() == 1);
        assert_eq!(scan(&site.client, front.ip(), &[80]), [""; 0]);
    }
}

fn a_local_service_follows_its_pod(cluster: &Cluster<'_>) {
    let Cluster {
        site, api, pods, ..
    } = cluster;
    let nodes = [&site.balancers[0], &site.balancers[1], &site.nodes[0]];
    let pod = |node: usize| &pods[node][0];
    let mut service = balanced(api, json!({"spec": {"externalTrafficPolicy": "Local"}}));
    service.set_endpoints(&[pod(0).ready()]);
    let fronts = expect_fronts(api, &service);
    cluster.expect(fronts, "a-1:caller");

    let is_served = || fronts.into_iter().for_each(|front| site.open(front).ping());
    // As in a rolling update, the new pod serves before the old one is told to go.
    let surge = |service: &KubeService<'_>, old: usize, new: usize| {
        service.set_endpoints(&[pod(old).ready(), pod(new).ready()]);
        let [health, _] = service.health_check_port(nodes[new].ips);
        eventually("its node has it", || http::serves(health, "/healthz"));
    };
    during(is_served, || {
        for (old, new, result) in [
            (0, 1, "b-1:caller"),
            (1, 2, "node-1-1:node"),
            (2, 0, "a-1:caller"),
        ] {
            let conns = fronts.map(|front| site.open(front));
            surge(&service, old, new);
            service.set_endpoints(&[pod(old).terminating(), pod(new).ready()]);
            cluster.expect(fronts, result);
            for conn in conns {
                conn.ping();
            }
            service.set_endpoints(&[pod(new).ready()]);
            if new == 2 {
                api.expect_warning(&service.name, &["ClientAddressHidden", "no replica"]);
            }
        }
    });

    // The proxy path, too, follows a pod sooner than its probes do.
    service.patch(json!({"metadata": {"annotations": {"ringway/retries": "1"}}}));
    api.expect_warning(&service.name, &["ClientAddressHidden", "an annotation"]);
    cluster.expect(fronts, "a-1:node");
    during(is_served, || {
        surge(&service, 0, 2);
        service.set_endpoints(&[pod(0).terminating(), pod(2).ready()]);
        eventually_eq(
            "the pods",
            || survey(&site.client, Protocol::Tcp, fronts[0]),
            "node-1-1:node",
        );
    });
    service.delete();
}

fn only_the_services_ports_are_open(cluster: &Cluster<'_>) {
    let Cluster {
        site, api, pods, ..
    } = cluster;
    let _daemons = site.balancers.each_ref().map(|Machine { host, .. }| {
        // This is what the CNI plug-in portmap does for a pod with hostPort 80. Of two chains with one
        // priority, the later one runs first.
        host.nft(
            "table inet portmap { chain prerouting { type nat hook prerouting priority dstnat; \
               fib daddr type local meta l4proto { tcp, udp } th dport { 80, 81 } redirect to :9999; }; }",
        );
        for program in ["iptables", "ip6tables"] {
            let rule = "-p tcp --dport 22 -m addrtype --dst-type LOCAL -j REDIRECT --to-ports 9999";
            host.run(program, &format!("-t nat -A PREROUTING {rule}"));
        }
        [22, 9999].map(|port| wildcard_daemon(host, port))
    });
    let port = |name: &str, protocol: &str, port: u16| json!({"name": name, "protocol": protocol, "port": port});
    let ports = [
        port("tcp", "TCP", 22),
        port("udp", "UDP", 22),
        port("web", "TCP", 80),
    ];
    let targets = [
        port("tcp", "TCP", 8080),
        port("udp", "UDP", 8080),
        port("web", "TCP", 8080),
    ];
    let services = [json!({}), json!({"ringway/retries": "1"})].map(|annotations| {
        let service = balanced(
            api,
            json!({"metadata": {"annotations": annotations}, "spec": {"ports": ports}}),
        );
        service.set_slice("first", json!(targets), &[pods[0][0].ready()]);
        service
    });
    let modes = services.each_ref().map(|service| {
        expect_fronts(api, service);
        status(api, service)["loadBalancer"]["ingress"][0]["ipMode"].clone()
    });
    assert_eq!(modes, ["VIP", "Proxy"]);
    let node_port = services[0].node_port(site.balancers[0].ips)[0].port();
    let all = [22, 80, 81, 9999, node_port];

    for holder in 0..2 {
        let own = site.balancers[holder].ips[0];
        eventually_eq(
            "the node's own ports",
            || scan(&site.client, own, &all).len(),
            10,
        );
        site.admin(holder, "resume");
        site.admin(1 - holder, "drain");
        let fronts = services
            .each_ref()
            .map(|service| expect_fronts(api, service));
        for fronts in fronts {
            cluster.expect_holder(fronts, holder);
            cluster.expect(fronts, "a-1:node");
        }
        std::thread::scope(|scope| {
            for front in fronts.concat() {
                let found = move || scan(&site.client, front.ip(), &all);
                let expected = ["Tcp/22 a-1", "Udp/22 a-1", "Tcp/80 a-1"];
                scope.spawn(move || eventually_eq(&front.to_string(), found, expected));
            }
        });
    }
}

fn only_fitting_nodes_announce_a_route<'a>(cluster: &Cluster<'a>) -> KubeService<'a> {
    let Cluster {
        site, api, pods, ..
    } = cluster;
    let service = balanced(api, json!({"spec": {"externalTrafficPolicy": "Local"}}));
    let fronts = expect_fronts(api, &service);
    service.set_endpoints(&[pods[1][0].ready()]);
    site.expect_paths(fronts, &[1]);
    // The hostPort 80 of the last scenario is still there.
    cluster.expect(fronts, "b-1:caller");

    site.admin(1, "drain");
    site.expect_paths(fronts, &[0]);
    cluster.expect(fronts, "b-1:node");
    site.admin(1, "resume");
    site.expect_paths(fronts, &[1]);
    service
}

#[apply(one_engine)]
fn a_node_without_a_service_proxy_gives_way(lab: &Lab) {
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    for node in &site.balancers {
        api.create_node(node.name, &node.ips, &[]);
    }
    let service = balanced(api, json!({}));
    service.set_endpoints(&[site.pod.endpoint()]);
    let _first = site.start_edge(0, &format!("{ON_THE_LINK} --node-name a"));
    let [front, _] = expect_fronts(api, &service);
    eventually_eq("the holders", || site.holders(front.ip()), [0]);

    // This stands for a Service proxy that has no health port.
    let Machine { host, ips, .. } = &site.balancers[1];
    let _node_port = serve_as_pod(host, "pod".into(), service.node_port(*ips)[0]);
    let _second = site.start_edge(1, &format!("{ON_THE_LINK} --node-name b"));
    eventually_eq("the holders", || site.holders(front.ip()), [1]);
    api.expect_warning(&service.name, &["ServiceProxySilent", "on a,"]);
    assert_eq!(api.warnings(&service.name).len(), 1);
}
