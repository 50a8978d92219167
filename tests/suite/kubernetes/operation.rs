//! Starting, stopping and configuring the node role.

use std::net::SocketAddr;

use ringway_tests::kube::Protocol::{Tcp, Udp as Datagrams};
use ringway_tests::kube::*;
use ringway_tests::*;
use rustix::thread::CapabilitySet;

use super::fixture::{Cluster, Proxy, local_policy};
use super::node::HEALTHZ;

const REPLACE: &str = "--replace-kube-proxy";

/// A scenario that starts a Ringway of its own.
type Surrounding = (&'static str, fn(Cluster<'_>));

const SURROUNDINGS: [Surrounding; 7] = [
    ("beside_kube_proxy", beside_kube_proxy),
    ("with_fewer_capabilities", with_fewer_capabilities),
    ("with_kube_proxys_file", with_kube_proxys_file),
    ("in_a_pod", in_a_pod),
    ("as_bridges_change", as_bridges_change),
    ("killed_and_stopped", killed_and_stopped),
    ("before_the_first_sync", before_the_first_sync),
];

#[apply(one_engine)]
#[scenarios(|| SURROUNDINGS.map(|(name, _)| name.into()).into())]
fn the_node_role_in_its_surroundings(lab: &Lab) {
    Cluster::with(lab, |cluster| {
        for (name, body) in SURROUNDINGS {
            lab.scenario(name, || body(cluster));
        }
    });
}

/// This takes a real minute, which passes while other tests run.
#[apply(one_engine)]
fn health_fails_once_a_change_has_waited_a_minute(lab: &Lab) {
    Cluster::with(lab, |cluster| {
        let s = cluster.fixture(Proxy::Ringway);
        let ringway = cluster.ringway(REPLACE).start();
        let service = s.exposed(local_policy(), &[s.a.ready()]);
        let port = service.health_check_port(s.net.node_ips)[0];
        let statuses = || {
            let asked = [(HEALTHZ, "/livez"), (HEALTHZ, "/healthz"), (port, "/")];
            asked.map(|(address, path)| {
                http::request(address, "GET", path).map_or(0, |got| got.status)
            })
        };
        eventually_eq("health", statuses, [200; 3]);
        ringway.while_thread_stopped("worker-0", || eventually_eq("health", statuses, [503; 3]));
        eventually_eq("health", statuses, [200; 3]);

        ringway.while_thread_stopped("ringway", || {
            let began = std::time::Instant::now();
            service.set_endpoints(&[s.b.ready()]);
            within(secs(60) + TIMEOUT, "health fails", || {
                statuses() == [503; 3]
            });
            assert!(began.elapsed() >= secs(60));
            assert!(
                http::get(HEALTHZ, "/livez")
                    .body
                    .contains("\"healthy\":false")
            );
        });
        eventually_eq("health", statuses, [200; 3]);
        s.expect(s.pod, service.cluster_ip(), "b:caller");
    });
}

fn labelled() -> Value {
    json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "ringway"}}})
}

fn stop(mut ringway: Ringway<'_>) {
    ringway.signal(Signal::TERM);
    ringway.finish().success();
}

fn beside_kube_proxy(cluster: Cluster<'_>) {
    let s = cluster.fixture(Proxy::Ringway);
    let (ours, theirs) = (
        s.exposed(labelled(), &[s.a.ready()]),
        s.exposed(json!({}), &[s.b.ready()]),
    );
    let kube_proxy = s.api.start_kube_proxy(NODE, "");
    s.expect(s.pod, theirs.cluster_ip(), "b:caller");
    let refused = |words: &[&str]| cluster.ringway(REPLACE).finish().failure(1, words);
    refused(&["kube-proxy is running", "delete daemonset kube-proxy"]);

    let ringway = cluster.ringway("").start();
    for from in [s.pod, &s.net.bridged.caller.host] {
        s.expect(from, ours.cluster_ip(), "a:caller");
        s.expect(from, theirs.cluster_ip(), "b:caller");
    }
    s.expect(s.client, s.node_port(&ours), "a:node");
    s.expect(s.client, s.node_port(&theirs), "b:node");
    assert_eq!(ringway.metric("ringway_kubernetes_services"), 1);
    assert_eq!(ringway.probe("/healthz"), 200);
    stop(ringway);

    drop(kube_proxy);
    refused(&["nftables table kube-proxy", "kube-proxy --cleanup"]);
    s.expect(s.pod, theirs.cluster_ip(), "b:caller");
    // This fails for the proxy modes whose programs are absent, after it has cleaned up the others.
    cluster.lab.run("kube-proxy", "--cleanup");
    s.node.nft("table ip nat { chain KUBE-SERVICES { }; }");
    refused(&["KUBE-SERVICES", "kube-proxy --cleanup"]);
    s.node.nft("delete table ip nat");
}

fn with_fewer_capabilities(cluster: Cluster<'_>) {
    let s = cluster.fixture(Proxy::Ringway);
    let mut object = labelled();
    let spec =
        json!({"externalIPs": s.net.secondary_ips, "ports": KubeService::ports(unused().port())});
    merge(&mut object, json!({"spec": spec}));
    let service = s.exposed(object, &[s.a.ready(), s.r.ready()]);

    let ringway = cluster
        .ringway("")
        .without(CapabilitySet::NET_ADMIN)
        .start();
    s.expect(s.client, s.node_port(&service), "a:node r:node");
    s.expect(s.client, service.external_ip(), "a:node r:node");
    s.api
        .expect_warning(&service.name, &["AddressNotServed", "NET_ADMIN"]);
    stop(ringway);

    let ringway = cluster.ringway("").without(CapabilitySet::NET_RAW).start();
    s.expect_over(Tcp, s.pod, &service.cluster_ip(), "a:caller r:caller");
    s.expect_over(Datagrams, s.client, &s.node_port(&service), "a:node r:node");
    s.api
        .expect_warning(&service.name, &["AddressNotServed", "NET_RAW"]);
    service.delete();
    stop(ringway);
}

fn with_kube_proxys_file(cluster: Cluster<'_>) {
    let s = cluster.fixture(Proxy::Ringway);
    let lab = cluster.lab;
    let options = "--kubeconfig=proxy.kubeconfig --hostname-override=another --masquerade-all \
                   --healthz-bind-address=127.0.0.1:18001 --metrics-bind-address=127.0.0.1:18002 \
                   --nodeport-addresses=10.0.2.0/24,fd00:2::/64 --write-config-to=written.yaml";
    lab.run("kube-proxy", options).success();
    let command =
        "run --kubernetes node --replace-kube-proxy --config written.yaml --v=2 --profiling=false";
    let flags = format!("--hostname-override={NODE} --healthz-bind-address=127.0.0.1");
    let ringway = lab.ringway(command).args(&flags).start();
    let service = s.exposed(local_policy(), &[s.a.ready()]);
    s.expect(s.client, service.node_port(s.net.secondary_ips), "a:caller");
    s.expect(s.client, s.node_port(&service), "refused");
    s.expect(s.pod, service.cluster_ip(), "a:node");
    assert!(
        http::serves(HEALTHZ, "/healthz") && !http::serves(addr("127.0.0.1:18001"), "/healthz")
    );
    assert!(http::serves(addr("127.0.0.1:18002"), "/metrics"));

    ringway.admin("reload").success();
    s.expect(s.pod, service.cluster_ip(), "a:node");
    for unused in ["conntrack.maxPerCore", "winkernel", "--v, --profiling"] {
        assert_eq!(ringway.log().matches(unused).count(), 1, "{unused}");
    }
    stop(ringway);

    // kubeadm's file has empty values for the defaults, and comes after other YAML documents.
    let defaults = lab.run(
        "kubeadm",
        "config print init-defaults --component-configs KubeProxyConfiguration",
    );
    lab.write("kubeadm.yaml", defaults.success());
    let report = lab
        .ringway("check --kubernetes node --replace-kube-proxy --config kubeadm.yaml")
        .finish()
        .success();
    for line in [
        "[\"0.0.0.0:10256\"]",
        "[\"127.0.0.1:10249\"]",
        "\"/var/lib/kube-proxy/kubeconfig.conf\"",
    ] {
        assert!(report.contains(line), "{report}");
    }
}

fn in_a_pod(cluster: Cluster<'_>) {
    const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
    let lab = cluster.lab;
    lab.mount("-t tmpfs tmpfs /var/run");
    let pod = |host: &str| {
        let launch = lab.ringway(&format!(
            "run --kubernetes node {REPLACE} --node-name {NODE}"
        ));
        launch
            .env("KUBERNETES_SERVICE_HOST", host)
            .env("KUBERNETES_SERVICE_PORT", "6443")
            .env("KUBERNETES_PORT_443_TCP_ADDR", "10.96.0.1")
    };
    pod("10.96.0.1")
        .finish()
        .failure(2, &["no pod", "--kubeconfig"]);
    std::fs::create_dir_all(ACCOUNT).unwrap();
    for (name, text) in [
        ("token", "proxy"),
        ("namespace", "kube-system"),
        ("ca.crt", &lab.read("api.crt")),
    ] {
        std::fs::write(format!("{ACCOUNT}/{name}"), text).unwrap();
    }
    pod("10.96.0.1")
        .finish()
        .failure(2, &["the API server's Service", "KUBERNETES_SERVICE_HOST"]);

    let ringway = pod(&cluster.api.address.to_string()).start();
    let request = "--silent --insecure --max-time 20 https://10.96.0.1/livez";
    assert_eq!(cluster.net.routed.caller.host.run("curl", request), "ok");
    stop(ringway);
}

fn as_bridges_change(cluster: Cluster<'_>) {
    let s = cluster.fixture_with(Proxy::Ringway, &cluster.net.bridged);
    let service = s.service(json!({}), &[s.a.ready(), s.r.ready()]);
    s.net.filter_bridges(false);
    let ringway = cluster.ringway(REPLACE).start();
    // Without br_netfilter, a neighbour's reply would bypass the host, so the source is
    // masqueraded.
    s.expect(s.pod, service.cluster_ip(), "a:node r:caller");
    s.net.filter_bridges(true);
    s.expect(s.pod, service.cluster_ip(), "a:caller r:caller");

    s.node.ip("link add docker0 up type bridge");
    s.node.ip("address add 172.17.0.1/16 dev docker0");
    eventually("the rules know the new bridge", || {
        s.node.nft("list ruleset").contains("172.17.0.0/16")
    });
    s.expect(s.pod, service.cluster_ip(), "a:caller r:caller");
    stop(ringway);
}

fn killed_and_stopped(cluster: Cluster<'_>) {
    let s = cluster.fixture(Proxy::Ringway);
    let host_state = || {
        [
            s.node.nft("list tables"),
            s.node.ip("rule"),
            s.node.ip("-6 rule"),
        ]
    };
    let before = host_state();
    let port = unused().port();
    let _daemon = Server::named_at("daemon here", addr(&format!("[::]:{port}")));
    let mut object = json!({"metadata": {"annotations": {"ringway/retries": "many"}}});
    merge(&mut object, local_policy());
    object["spec"]["ports"] = KubeService::ports(port);
    let service = s.exposed(object, &[s.a.ready()]);

    let mut ringway = cluster.ringway(REPLACE).start();
    let running = host_state();
    let conn = open(s.pod, service.cluster_ip()[0]);
    s.api.expect_warning(&service.name, &["ringway/retries"]);
    ringway.kill();
    conn.send("anyone?");
    assert!(conn.try_read_line().unwrap_or_default().is_empty());
    for from in [s.pod, s.node] {
        s.expect_over(Tcp, from, &service.cluster_ip(), "refused");
    }

    let mut ringway = cluster.ringway(REPLACE).args("--drain-delay 1s").start();
    assert_eq!(call(s.client, Tcp, s.node_port(&service)[0]), "a:caller");
    assert_eq!(
        host_state().map(|text| text.lines().count()),
        running.map(|text| text.lines().count())
    );
    let conn = open(s.pod, service.cluster_ip()[0]);
    ringway.signal(Signal::TERM);
    for address in [HEALTHZ, service.health_check_port(s.net.node_ips)[0]] {
        eventually_eq("health", || http::get(address, "/healthz").status, 503);
    }
    s.expect_over(Tcp, s.client, &s.node_port(&service), "refused");
    // ClusterIPs are served during the drain, since this node's pods have no other way to them.
    s.expect(s.pod, service.cluster_ip(), "a:caller");
    assert_eq!(s.api.warnings(&service.name).len(), 1);
    drop(conn);
    ringway.finish().success();
    assert_eq!(host_state(), before);
}

fn before_the_first_sync(cluster: Cluster<'_>) {
    let s = cluster.fixture(Proxy::Ringway);
    let service = s.exposed(json!({}), &[s.a.ready()]);
    // This account may list Services and its Node, but not yet slices.
    let grant = |name: &str, resources: &str| {
        s.api.kubectl(&format!(
            "create clusterrole {name} --verb=list,watch --resource={resources}"
        ));
        s.api.kubectl(&format!(
            "create clusterrolebinding {name} --clusterrole={name} --serviceaccount=default:partial"
        ));
    };
    s.api.kubectl("create serviceaccount partial");
    grant("services", "services,nodes");
    s.api
        .write_kubeconfig("partial", s.api.kubectl("create token partial").trim());

    let ringway = cluster
        .ringway(REPLACE)
        .args("--kubeconfig partial.kubeconfig")
        .spawn();
    ringway.expect_log(&["cannot follow", "endpointslices", "forbidden"]);
    eventually("/livez answers", || http::serves(HEALTHZ, "/livez"));
    let metrics = SocketAddr::new(HEALTHZ.ip(), 10249);
    assert!(
        http::get(metrics, "/metrics")
            .ok()
            .contains("ringway_kubernetes_watches_failing 1")
    );
    assert_eq!(http::get(HEALTHZ, "/healthz").status, 503);
    assert_eq!(call(s.client, Tcp, s.node_port(&service)[0]), "refused");

    grant("slices", "endpointslices.discovery.k8s.io");
    s.expect(s.client, s.node_port(&service), "a:node");
    eventually("/healthz passes", || http::serves(HEALTHZ, "/healthz"));
}

#[apply(one_engine)]
fn settings_that_cannot_work_together_are_refused(lab: &Lab) {
    let header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
    lab.write("good.yaml", header);
    lab.write("bad.yaml", format!("{header}clusterCIDR: 10.0.0.0/33\n"));
    lab.write("broken.yaml", format!("{header}conntrack: [\n"));
    lab.write("newer.yaml", header.replace("v1alpha1", "v2"));
    lab.write(
        "listeners.toml",
        "[listener.web]\nlisten = ':80'\nto = '10.0.0.1:80'\n",
    );
    let replace = "--kubernetes node --replace-kube-proxy --config";
    for (arguments, words) in [
        (REPLACE, "needs --kubernetes node"),
        (
            "--kubernetes node --config good.yaml",
            "only with --kubernetes node --replace-kube-proxy",
        ),
        (
            "--kubernetes node --proxy-mode ipvs",
            "--proxy-mode is kube-proxy's",
        ),
        (
            "--kubernetes node --config listeners.toml",
            "a second Ringway",
        ),
        ("--kubernetes node --listen :80", "no meaning for Services"),
        ("--kubernetes node --node-name a,b", "not a Node's name"),
        (
            "--kubernetes node --nodeport-addresses secondary",
            "not an address or a network",
        ),
        (&format!("{replace} bad.yaml"), "bad.yaml:3: cluster_cidr"),
        (&format!("{replace} broken.yaml"), "not valid YAML"),
        (
            &format!("{replace} newer.yaml"),
            "only kubeproxy.config.k8s.io/v1alpha1",
        ),
    ] {
        lab.ringway("check")
            .args(arguments)
            .finish()
            .failure(2, &[words]);
    }
    lab.write(
        "secret.kubeconfig",
        "users: [{name: a, user: {token: hunter2}}]\n  clusters: {",
    );
    let run = lab.ringway("run --kubernetes node --kubeconfig secret.kubeconfig");
    assert!(
        !run.finish()
            .failure(2, &["secret.kubeconfig"])
            .contains("hunter2")
    );
}
