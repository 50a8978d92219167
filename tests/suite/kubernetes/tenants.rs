//! What the author of a Service's annotations can make Ringway reach, in both roles.

use std::net::SocketAddr;

use ringway_tests::kube::{KubeService, Protocol};
use ringway_tests::site::{Site, balanced, expect_fronts};
use ringway_tests::*;

use super::fixture::{Cluster, Proxy};

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

fn check(keys: &str) -> Value {
    annotated(json!({"ringway/health": format!("{{ steps = [{{ send = 'chosen' }}], {keys} }}")}))
}

#[apply(one_engine)]
fn the_edge_probes_only_the_services_own_ports_on_a_node(lab: &Lab) {
    const NODE_PORT: u16 = 30080;
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    let node = &site.nodes[0];
    api.create_node(node.name, &node.ips, &[]);
    let listen = |port| {
        node.host
            .enter(|| Backend::at(SocketAddr::new(node.ips[0], port)))
    };
    let [daemon, own, node_health] = [2222, NODE_PORT, 10256].map(listen);
    let _edge = site.start_edge(0, "--address-pool 203.0.113.0/24,2001:db8:1::/64");

    // On a Node, the port number of the Service itself belongs to some other program.
    let mut object = check("port = 2222");
    object["spec"] = json!({"ports": [{"port": 2222, "nodePort": NODE_PORT}]});
    let mut service = balanced(api, object);
    expect_fronts(api, &service);
    api.expect_warning(&service.name, &["InvalidAnnotation", "port 2222", "30080"]);
    node_health.accept().expect("GET /healthz");

    service.patch(check(&format!("port = {NODE_PORT}, interval = '10ms'")));
    api.expect_warning(
        &service.name,
        &["AnnotationLimited", "10ms", "raised to 1s"],
    );
    own.accept().expect("chosen");
    let first = std::time::Instant::now();
    for _ in 0..3 {
        own.accept().expect("chosen");
    }
    assert!(first.elapsed() > secs(1));
    assert!(!daemon.was_dialled());
}

#[apply(one_engine)]
fn the_node_role_bounds_annotations_and_tells_of_unused_ones(lab: &Lab) {
    Cluster::with(lab, |cluster| {
        let _ringway = cluster.ringway("--replace-kube-proxy").start();
        let s = cluster.fixture(Proxy::Ringway);
        let deep = format!("{{ {}a = ", "a.".repeat(78)).repeat(78) + "1" + &"}".repeat(78);
        let networks = "10.0.0.0/8,".repeat(20_000);
        let ports: Vec<_> = (1..=6)
            .map(|n| json!({"name": format!("p{n}"), "port": n}))
            .collect();
        let mut wide = annotated(json!({"ringway/accept-proxy-from": networks}));
        wide["spec"] = json!({"ports": ports});
        let wide = KubeService::create(s.api, wide);
        s.api.expect_warning(&wide.name, &["6 ports", "1024 KiB"]);

        for (key, text, words) in [
            ("health", "{ port = 9 }", "port 9 of its backends"),
            ("health", "{ interval = '10ms' }", "raised to 1s"),
            ("health", &deep, "limit is 80 levels"),
            ("health", r"{ steps = { send = 'a\n' } }", "double quotes"),
            ("passive-health", "{ duration = '1ms' }", "raised to 1s"),
            ("queue-timeout", "1s", "no effect"),
            ("failback", "false", "no effect"),
            ("on-all-down", "try", "no effect"),
            ("on-backend-down", "close", "no effect"),
            ("handshake-timeout", "1s", "no effect"),
            ("connect-timeout.udp", "1s", "for TCP ports"),
            ("udp-on-backend-removed.tcp", "drain", "for UDP ports"),
        ] {
            let name = format!("ringway/{key}");
            let service = s.service(annotated(json!({&name: text})), &[s.a.ready()]);
            s.api.expect_warning(&service.name, &[&name, words]);
            s.expect_over(Protocol::Tcp, s.pod, &service.cluster_ip()[..1], "a:caller");
        }
        let used = json!({
            "ringway/balance.tcp": "first",
            "ringway/failback": "false",
            "ringway/health": "{ port = 80 }",
            "ringway/on-all-down": "try",
        });
        let service = s.service(annotated(used), &[s.a.ready()]);
        let ordered = json!({"ringway/allow": "10.0.0.0/8", "ringway/deny": "0.0.0.0/0"});
        let later = s.service(annotated(ordered), &[]);
        s.api
            .expect_warning(&later.name, &["DoubtfulAnnotation", "`allow` alone"]);
        let events = s.api.warnings(&service.name).concat();
        assert!(!events.contains("ringway/"), "{events}");
    });
}
