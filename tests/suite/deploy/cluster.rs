//! The Helm chart on a real API server, which takes seconds to start and so serves one long test.

use std::net::SocketAddr;

use ringway_tests::kube::*;
use ringway_tests::*;

use super::chart::{helm, variants};
use super::kubelet::{self, Kubelet};

const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/balancers/daemonsets";
const INSTALL: &str = "upgrade --install --kubeconfig=admin.kubeconfig --namespace=balancers --create-namespace ringway";

#[apply(one_engine)]
fn the_chart_installs_serves_and_rolls_out(lab: &Lab) {
    let net = &Network::build(lab);
    let api = &ControlPlane::start(lab, &net.control, net.control_ip);
    api.create_node(NODE, &net.node_ips, &Network::POD_NETWORKS);
    for values in variants() {
        for daemon_set in install(lab, api, &values) {
            check_arguments(lab, &daemon_set, net);
        }
    }

    // The edge has had another health port since it was installed, and keeps its instance.
    let edge = &api.get(DAEMON_SETS)["items"][0];
    assert!(edge.to_string().contains("--instance=edge_8003"), "{edge}");

    let mut values = json!({
        "apiServer": "https://10.96.0.1",
        "node": {"replaceKubeProxy": true},
        "edge": {
            "enabled": true,
            "addressPool": ["10.0.1.128/28", "fd00:1::80/124"],
            "announce": "l2",
            "drainDelaySeconds": 0,
        },
    });
    helm(lab, INSTALL, &values).failure(1, &["apiServer cannot be 10.96.0.1"]);
    values["apiServer"] = json!(format!("https://{}:6443", api.address));

    let kubelet = Kubelet::new(lab, api, net.node_ips);
    let old = Vec::from_iter(
        install(lab, api, &values)
            .iter()
            .map(|set| kubelet.run(set)),
    );
    the_accounts_may_do_no_more_than_they_need(api);
    let ways = both_roles_serve(api, net);
    let connections = ways.map(|(from, front)| open(from, front));

    values["logFormat"] = json!("json");
    let mut new = Vec::new();
    for (daemon_set, old) in install(lab, api, &values).iter().zip(old) {
        assert_fields(
            &daemon_set["spec"],
            json!({
                "updateStrategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
                "template": {"spec": {"containers": [{"ports": null}]}},
            }),
        );
        let readiness = &daemon_set["spec"]["template"]["spec"]["containers"][0]["readinessProbe"];
        assert!(
            !kubelet::passes(readiness, net.node_ips[0]),
            "the old pod answers for the new one"
        );
        new.push(kubelet.run(daemon_set));
        retire(old);
    }
    for conn in &connections {
        conn.ping();
    }
    for (from, front) in ways {
        open(from, front).ping();
    }

    // Close the connections first, or the drain would wait for them.
    drop(connections);
    let log = new.remove(0).terminate();
    assert!(!log.contains("state file"), "{log}");
    for role in ["node", "edge"] {
        let stored = lab.read(&format!("host/var/lib/ringway-{role}/state.json"));
        assert!(stored.contains("LoadBalancer"), "{role}: {stored}");
    }
    named_pools_are_announced_by_bgp(lab, api, net, &kubelet, values);
}

/// The client is the router here.
fn named_pools_are_announced_by_bgp(
    lab: &Lab,
    api: &ControlPlane<'_>,
    net: &Network<'_>,
    kubelet: &Kubelet<'_>,
    mut values: Value,
) {
    let routers = [ip("10.0.1.2"), ip("fd00:1::2")];
    let pool = json!({
        "addresses": ["203.0.113.1", "2001:db8:1::1"],
        "autoAssign": true,
        "namespaces": ["default"],
        "serviceSelector": ["tier in (front)"],
        "priority": 1,
    });
    let peers = routers.map(|address| json!({"address": address, "asn": 4_200_000_000_u32}));
    let bgp = json!({"localASN": 64513, "peers": peers, "bfd": true});
    let edge = json!({"announce": "route", "addressPools": {"example.com": pool}, "bgp": bgp});
    merge(&mut values["edge"], edge);
    let daemon_sets = install(lab, api, &values);
    let _pods = [0, 1].map(|index| kubelet.run(&daemon_sets[index]));

    let mut config = "router id 10.0.1.2; protocol device { } protocol bfd { }".to_owned();
    for (node, family) in net.node_ips.iter().zip(["ipv4", "ipv6"]) {
        config += &format!(
            "protocol kernel {{ {family} {{ export all; }}; }}
             protocol bgp {{ local as 4200000000; neighbor {node} as 64513; bfd on; passive on;
                             {family} {{ import all; export none; }}; }}"
        );
    }
    lab.write("router.conf", config);
    let arguments = ["-f", "-c", "router.conf", "-s", "router.bird"];
    let _router = net
        .client
        .enter(|| lab.spawn(lab.command("bird").args(arguments)));
    let spec = json!({"type": "LoadBalancer", "loadBalancerClass": "ringway/edge"});
    let service = KubeService::create(
        api,
        json!({"metadata": {"labels": {"tier": "front"}}, "spec": spec}),
    );
    service.set_endpoints(&[net.routed.a.ready()]);
    for (vip, node) in ["203.0.113.1", "2001:db8:1::1"]
        .into_iter()
        .zip(net.node_ips)
    {
        eventually(&format!("the router has {vip}"), || {
            net.client
                .ip("route show table all")
                .contains(&format!("{vip} via {node}"))
        });
        open(&net.client, SocketAddr::new(ip(vip), 80)).ping();
    }
    eventually_eq(
        "the BFD sessions",
        || {
            lab.run("birdcl", "-s router.bird show bfd sessions")
                .success()
                .matches(" Up ")
                .count()
        },
        2,
    );
}

/// Installs the chart, and returns the DaemonSets as stored, the edge's first.
fn install(lab: &Lab, api: &ControlPlane<'_>, values: &Value) -> Vec<Value> {
    let warnings = helm(lab, INSTALL, values).failure(0, &[]);
    assert!(!warnings.contains("unknown field"), "{warnings}");
    api.get(DAEMON_SETS)["items"].as_array().unwrap().clone()
}

/// Checks the pod's arguments on a node whose first address is of either family.
fn check_arguments(lab: &Lab, daemon_set: &Value, net: &Network<'_>) {
    let container = &daemon_set["spec"]["template"]["spec"]["containers"][0];
    let port = container["livenessProbe"]["httpGet"]["port"]
        .as_u64()
        .unwrap() as u16;
    let [v4, v6] = net.node_ips;
    for ips in [[v4, v6], [v6, v4]] {
        let arguments = kubelet::arguments(container, ips);
        let check = lab
            .ringway("check")
            .with(|command| command.args(&arguments[1..]));
        let outcome = check.finish();
        assert_eq!(outcome.stderr, "");
        let report = outcome.success();
        let probed = SocketAddr::new(ips[0], port);
        assert!(
            report.contains(&probed.to_string()),
            "no {probed} in:\n{report}"
        );
    }
}

fn the_accounts_may_do_no_more_than_they_need(api: &ControlPlane<'_>) {
    let may = |role: &str, verb: &str, group: &str, resource: &str, name: &str| {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:balancers:ringway-{role}"),
            "resourceAttributes": {
                "namespace": "balancers", "verb": verb, "group": group,
                "resource": resource, "subresource": subresource, "name": name,
            },
        }});
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        api.create(path, &review)["status"]["allowed"] == true
    };
    const LEASES: &str = "coordination.k8s.io";
    for role in ["node", "edge"] {
        assert!(!may(role, "list", "", "secrets", "") && !may(role, "list", "", "pods", ""));
        assert!(!may(role, "patch", "", "services", "") && !may(role, "patch", "", "nodes", ""));
        assert!(!may(role, "update", LEASES, "leases", "another"));
        assert_eq!(
            may(role, "update", LEASES, "leases", "ringway-edge"),
            role == "edge"
        );
        assert_eq!(
            may(role, "patch", "", "services/status", ""),
            role == "edge"
        );
    }
}

/// Returns one path to a pod through the node role, and one through the edge and then the node
/// role.
fn both_roles_serve<'a>(
    api: &'a ControlPlane<'a>,
    net: &'a Network<'a>,
) -> [(&'a Host, SocketAddr); 2] {
    let spec = json!({"type": "LoadBalancer", "loadBalancerClass": "ringway/edge"});
    let mut outer = KubeService::create(api, json!({"spec": spec}));
    let metadata = json!({"annotations": {"ringway/balance": "fairly"}});
    let inner = KubeService::create(api, json!({"metadata": metadata}));
    for service in [&outer, &inner] {
        service.set_endpoints(&[net.routed.a.ready()]);
    }
    api.expect_warning(&inner.name, &["InvalidAnnotation"]);
    eventually("the Service has its addresses", || {
        outer.patch(json!({}));
        outer.object["status"]["loadBalancer"]["ingress"][1].is_object()
    });

    let ways = [
        (&net.routed.caller.host, inner.cluster_ip(), "a:caller"),
        (&net.client, outer.load_balancer_ip(), "a:node"),
    ];
    for (from, fronts, result) in ways {
        for front in fronts {
            for protocol in Protocol::BOTH {
                let what = format!("{protocol:?} to {front}");
                eventually_eq(&what, || call(from, protocol, front), result);
            }
        }
    }
    for role in ["node", "edge"] {
        let path = format!("/api/v1/namespaces/balancers/services/ringway-{role}-metrics");
        let port = api.get(&path)["spec"]["ports"][0]["port"].as_u64().unwrap() as u16;
        let scrape = http::get(SocketAddr::new(net.node_ips[0], port), "/metrics").ok();
        let metrics = Metrics::parse(&scrape);
        assert_eq!(metrics.sum("ringway_kubernetes_api_errors_total"), 0);
        assert_eq!(metrics.sum("ringway_build_info"), 1);
    }
    ways.map(|(from, fronts, _)| (from, fronts[0]))
}

/// Ends a pod that has handed over. Until it is deleted, it must give the kubelet no cause to
/// restart it.
fn retire(mut pod: kubelet::Pod) {
    throughout(millis(500), || {
        assert!(pod.process.is_running() && pod.passes("livenessProbe"));
    });
    let log = pod.terminate();
    assert!(!log.contains("ERROR") && !log.contains("without "), "{log}");
}
