//! Both roles restart while a real API server is away, and serve their state files.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use ringway_tests::kube::*;
use ringway_tests::site::*;
use ringway_tests::*;

const NODE_ROLE: &str = "run --kubernetes node --replace-kube-proxy --kubeconfig proxy.kubeconfig \
                         --healthz-bind-address 127.0.0.1:7256 --metrics-bind-address 127.0.0.1:7249";
const ANNOUNCING: &str =
    "--announce l2 --announce-interface eth0 --address-pool 198.51.100.0/24,2001:db8:2::/64";
const CLUSTER_IPS: [&str; 2] = ["10.96.0.100", "fd00:96::100"];

#[apply(one_engine)]
fn a_node_serves_its_file_until_the_api_server_is_back(lab: &Lab) {
    let net = &Network::build(lab);
    let api = &ControlPlane::start(lab, &net.control, net.control_ip);
    api.create_node(NODE, &net.node_ips, &Network::POD_NETWORKS);
    let Pods { a, b, caller } = &net.routed;
    let spec = json!({
        "clusterIP": CLUSTER_IPS[0], "clusterIPs": CLUSTER_IPS, "ipFamilies": ["IPv4", "IPv6"],
        "ports": [
            {"name": "tcp", "port": 80, "nodePort": 30080},
            {"name": "udp", "port": 80, "nodePort": 30080, "protocol": "UDP"},
        ],
        "externalTrafficPolicy": "Local",
        "sessionAffinity": "ClientIP",
    });
    let annotations = json!({"ringway/deny": "192.0.2.1", "example.org/note": "hunter2"});
    let object = json!({"metadata": {"annotations": annotations}, "spec": spec});
    let kept = KubeService::exposed(api, object);
    kept.set_endpoints(&[a.ready(), b.unready()]);
    let doomed = KubeService::create(api, json!({}));
    doomed.set_endpoints(&[b.ready()]);
    let start = || node_role(lab).start();

    let mut ringway = start();
    expect_sample_served(net);
    stop(&mut ringway);
    assert!(!lab.read("node.json").contains("hunter2"));
    record(lab, "node.json", "state-v1-node.json");
    doomed.delete();
    api.kill_server();

    let ringway = start();
    expect_sample_served(net);
    expect(&caller.host, doomed.cluster_ip(), "b:caller");
    assert_eq!(ringway.metric("ringway_kubernetes_from_state_file"), 1);
    api.start_server();
    ringway.expect_metric("ringway_kubernetes_synced", 1);
    assert_eq!(ringway.metric("ringway_kubernetes_from_state_file"), 0);
    for front in doomed.cluster_ip() {
        assert!(!call(&caller.host, Protocol::Tcp, front).contains(':'));
    }
    eventually("the file has lost the Service", || {
        !lab.read("node.json").contains(&doomed.name)
    });
    drop(ringway);

    // A cluster is known by its CA, whatever its address.
    let elsewhere = node_role(lab).args("--api-server https://127.0.0.1:1");
    stop(&mut elsewhere.start());
    let other_ca = "req -x509 -key sa.key -out api.crt -subj /CN=other";
    lab.run("openssl", other_ca).success();
    let ringway = node_role(lab).spawn();
    ringway.expect_log(&["ignoring the state file", "another cluster"]);
}

#[apply(one_engine)]
fn an_edge_serves_and_announces_its_file(lab: &Lab) {
    let site = &build_site(lab);
    let api = &site.start_cluster();
    let mut edge = start_edge(site);
    let (service, fronts) = straight_to_the_pod(site, api);
    expect_announced(site, fronts);
    stop(&mut edge);
    record(lab, "edge.json", "state-v1-edge.json");
    service.delete();
    api.kill_server();

    let _edge = start_edge(site);
    expect_announced(site, fronts);
    api.start_server();
    for front in fronts {
        eventually("it is withdrawn", || site.holders(front.ip()).is_empty());
    }
}

/// The samples were written by the two tests above, and are never edited.
#[apply(one_engine)]
fn a_nodes_file_of_format_1_is_served(lab: &Lab) {
    let net = &Network::build(lab);
    lab.write(
        "node.json",
        include_str!("../../samples/state-v1-node.json"),
    );
    write_kubeconfig(lab, "proxy", SocketAddr::new(net.control_ip, 6443));
    let _ringway = node_role(lab).start();
    expect_sample_served(net);
}

#[apply(one_engine)]
fn an_edges_file_of_format_1_is_served(lab: &Lab) {
    let site = &build_site(lab);
    lab.write(
        "edge.json",
        include_str!("../../samples/state-v1-edge.json"),
    );
    write_kubeconfig(lab, "edge", addr("192.0.2.5:6443"));
    let _edge = start_edge(site);
    expect_announced(site, ["198.51.100.1:80", "[2001:db8:2::1]:80"].map(addr));
}

fn node_role(lab: &Lab) -> Launch<'_> {
    let launch = lab.ringway(NODE_ROLE).args(&format!("--node-name {NODE}"));
    launch.env("STATE_DIRECTORY", lab.path("")).workers(2)
}

fn expect_sample_served(net: &Network<'_>) {
    let cluster_ips = CLUSTER_IPS.map(|it| SocketAddr::new(ip(it), 80));
    expect(&net.routed.caller.host, cluster_ips, "a:caller");
    let node_ports = net.node_ips.map(|ip| SocketAddr::new(ip, 30080));
    expect(&net.client, node_ports, "a:caller");
}

fn expect(from: &Host, fronts: Fronts, result: &str) {
    for protocol in Protocol::BOTH {
        for front in fronts {
            eventually_eq("the answer", || survey(from, protocol, front), result);
        }
    }
}

fn build_site(lab: &Lab) -> Site<'_> {
    let site = Site::build(lab);
    site.router.ip("route add 198.51.100.0/24 dev lan");
    site.router.ip("route add 2001:db8:2::/64 dev lan");
    site
}

fn start_edge<'a>(site: &Site<'a>) -> Ringway<'a> {
    site.start_edge(
        0,
        &format!("{ANNOUNCING} --node-name edge-1 --state-file edge.json"),
    )
}

fn expect_announced(site: &Site<'_>, fronts: Fronts) {
    for front in fronts {
        site.expect_holder(front, 0);
        site.open(front).ping();
    }
}

fn stop(ringway: &mut Ringway<'_>) {
    ringway.signal(Signal::TERM);
    ringway.finish().success();
}

/// Writes a kubeconfig without a CA, since the samples' CA is gone with the run that made them.
fn write_kubeconfig(lab: &Lab, name: &str, server: SocketAddr) {
    let cluster = json!({"server": format!("https://{server}"), "insecure-skip-tls-verify": true});
    let kubeconfig = json!({
        "clusters": [{"name": "test", "cluster": cluster}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "current-context": "test",
    });
    lab.write(&format!("{name}.kubeconfig"), kubeconfig.to_string());
}

fn record(lab: &Lab, file: &str, sample: &str) {
    if let Some(folder) = std::env::var_os("LAB_RECORDINGS") {
        fs::copy(lab.path(file), Path::new(&folder).join(sample)).unwrap();
    }
}
