//! The Helm chart, without a cluster.

use ringway_tests::*;

use super::{read_shipped, shipped};

/// Runs Helm on the chart with these values, as from a file.
pub(super) fn helm(lab: &Lab, arguments: &str, values: &Value) -> Outcome {
    lab.write("values.json", values.to_string());
    let mut command = lab.command("helm");
    command.args(arguments.split_whitespace());
    command.arg(shipped("helm/ringway"));
    lab.spawn(command.arg("--values=values.json"))
        .finish_within(secs(90))
}

/// Returns three sets of values, which together change every value from its default but the named
/// pools and BGP. `cluster` runs those.
pub(super) fn variants() -> [Value; 3] {
    let common = json!({
        "drainDelaySeconds": 5,
        "drainTimeoutSeconds": 1_000_000,
        "extraArgs": ["--balance=least_connections", "--health", "{ kind = \"tcp\", rise = 1 }"],
        "maxSurge": "10%",
        "resources": {"limits": {"cpu": 2}},
        "priorityClassName": "",
        "nodeSelector": {"example.com/balancer": "true"},
        "affinity": {"nodeAffinity": {}},
        "tolerations": [{"key": "example.com/edge", "operator": "Exists"}],
        "podAnnotations": {"example.com/note": "a: b"},
        "podLabels": {"team": "1"},
    });
    let role = |own: Value| {
        let mut role = common.clone();
        kube::merge(&mut role, own);
        role
    };
    [
        json!({}),
        json!({
            "image": {"repository": "registry.example.com:5000/ringway", "tag": "1", "pullPolicy": "Always"},
            "imagePullSecrets": [{"name": "registry"}],
            "apiServer": "https://[2001:db8::1]:6443",
            "seccompProfile": {"type": "Localhost", "localhostProfile": "ringway.json"},
            "io": "io_uring",
            "logFormat": "json",
            "logLevel": "debug",
            "node": role(json!({
                "replaceKubeProxy": true,
                "clusterCIDRs": ["10.244.0.0/16", "fd00:244::/32"],
                "nodePortAddresses": ["primary", "192.0.2.0/24"],
                "healthzPort": 8001,
                "metricsPort": 8002,
            })),
            "edge": role(json!({
                "enabled": true,
                "addressPool": ["192.0.2.16/28", "2001:db8::10-2001:db8::20"],
                "announce": "l2",
                "announceInterface": "eth1",
                "claimClassless": true,
                "edgePath": "proxy",
                "loadBalancerClass": "example.com/balancer",
                "healthzPort": 8003,
                "metricsPort": 8004,
            })),
        }),
        json!({
            "exposeMetrics": false,
            "node": {"enabled": false},
            // YAML reads a bare `off` as false.
            "edge": {"enabled": true, "addressPool": ["192.0.2.16/28"], "announce": false},
        }),
    ]
}

#[apply(one_engine)]
fn helm_lint_passes(lab: &Lab) {
    for values in variants() {
        helm(lab, "lint --strict", &values).success();
    }
    let version = format!("appVersion: {}\n", env!("CARGO_PKG_VERSION"));
    assert!(read_shipped("helm/ringway/Chart.yaml").contains(&version));
}

#[apply(one_engine)]
fn values_that_cannot_work_are_refused_by_name(lab: &Lab) {
    let replacing = |server| json!({"apiServer": server, "node": {"replaceKubeProxy": true}});
    let edge = |patch| {
        let mut edge = json!({"enabled": true, "addressPool": ["192.0.2.16/28"]});
        kube::merge(&mut edge, patch);
        json!({"edge": edge})
    };
    let peer = json!({"address": "192.0.2.1", "asn": 64512});
    let node = |node| json!({"node": node});
    let mut replacing_without_the_role = edge(json!({}));
    replacing_without_the_role["node"] = json!({"enabled": false, "replaceKubeProxy": true});
    for (values, words) in [
        (replacing(""), "node.replaceKubeProxy needs apiServer"),
        (
            replacing("https://kubernetes.default.svc:443"),
            "apiServer cannot be",
        ),
        (
            replacing("192.0.2.1:6443"),
            "apiServer: \"192.0.2.1:6443\" is not a URL",
        ),
        (
            replacing_without_the_role,
            "node.replaceKubeProxy needs node.enabled",
        ),
        (
            node(json!({"enabled": false})),
            "node.enabled and edge.enabled",
        ),
        (node(json!({"replaceKubeproxy": true})), "replaceKubeproxy"),
        (node(json!({"maxSurge": 0})), "maxSurge"),
        (
            node(json!({"healthzPort": 10256})),
            "node.healthzPort: port 10256 is taken by kube-proxy",
        ),
        (
            node(json!({"extraArgs": ["--drain-timeout=1s"]})),
            "set node.drainTimeoutSeconds",
        ),
        (
            node(json!({"extraArgs": ["--admin-socket", "off"]})),
            "node.extraArgs: --admin-socket",
        ),
        (
            node(json!({"podLabels": {"app.kubernetes.io/name": "x"}})),
            "node.podLabels",
        ),
        (
            edge(json!({"addressPool": []})),
            "edge.enabled needs edge.addressPool",
        ),
        (
            edge(json!({"addressPool": ["pool.example.com"]})),
            "addressPool",
        ),
        (edge(json!({"announce": "bgp"})), "announce"),
        (
            edge(json!({"addressPools": {"a": {"autoAssign": false}}})),
            "addresses",
        ),
        (
            edge(json!({"addressPools": {"default": {"addresses": ["192.0.2.1"]}}})),
            "are the same pool",
        ),
        (
            edge(json!({"bgp": {"localASN": 1, "peers": [peer]}})),
            "edge.bgp.peers needs edge.announce: route",
        ),
        (
            edge(json!({"announce": "route", "bgp": {"peers": [peer]}})),
            "needs edge.bgp.localASN",
        ),
        (
            edge(json!({"bgp": {"bfd": true}})),
            "without edge.bgp.peers",
        ),
        (
            edge(json!({"announceInterface": "eth0"})),
            "edge.announceInterface",
        ),
        (
            edge(json!({"metricsPort": 7249})),
            "taken by edge.metricsPort",
        ),
        (json!({"io": "io_uring"}), "seccompProfile.type"),
        (
            json!({"seccompProfile": {"type": "Localhost"}}),
            "seccompProfile.localhostProfile",
        ),
    ] {
        helm(lab, "template ringway", &values).failure(1, &[words]);
    }
}

#[apply(one_engine)]
fn a_second_edge_on_the_same_nodes_has_its_own_instance(lab: &Lab) {
    for (patch, expected) in [
        (json!({}), &[][..]),
        (json!({"healthzPort": 7258}), &["edge_7258"]),
        (
            json!({"healthzPort": 7258, "extraArgs": ["--instance=edge"]}),
            &["edge"],
        ),
    ] {
        let mut edge = json!({"enabled": true, "addressPool": ["192.0.2.16/28"]});
        kube::merge(&mut edge, patch);
        let rendered = helm(lab, "template second", &json!({"edge": edge})).success();
        let instances = rendered
            .lines()
            .filter_map(|line| line.split_once("--instance="));
        let instances = instances.map(|(_, name)| name.trim_end_matches('"'));
        assert_eq!(Vec::from_iter(instances), expected);
    }
}
