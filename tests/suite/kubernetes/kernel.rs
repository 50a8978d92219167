//! What the kernel path does beyond kube-proxy, and how it starts and stops.

use std::net::SocketAddr;

use ringway_tests::kube::Protocol::Tcp;
use ringway_tests::kube::*;
use ringway_tests::*;
use rustix::thread::CapabilitySet;

use super::fixture::{Cluster, Fixture, Proxy};

const KERNEL: Proxy = Proxy::RingwayKernel;

/// A scenario that is given a running Ringway of its own.
type Scenario = (&'static str, fn(Cluster<'_>, &Fixture<'_>, Ringway<'_>));

const SCENARIOS: [Scenario; 10] = [
    ("each_service_is_counted", each_service_is_counted),
    ("a_missed_counter_counts_once", a_missed_counter_counts_once),
    ("checks_drains_and_slow_start", checks_drains_and_slow_start),
    (
        "a_change_touches_only_its_own",
        a_change_touches_only_its_own,
    ),
    ("many_addresses", many_addresses),
    ("a_flushed_ruleset_returns", a_flushed_ruleset_returns),
    ("a_flow_begun_without_rules", a_flow_begun_without_rules),
    ("killed_and_stopped", killed_and_stopped),
    ("taken_over_by_the_proxy_path", taken_over_by_the_proxy_path),
    ("a_pod_of_calico", a_pod_of_calico),
];

#[apply(one_engine)]
#[scenarios(|| SCENARIOS.map(|(name, _)| name.into()).into())]
fn on_the_kernel_path(lab: &Lab) {
    Cluster::with(lab, |cluster| {
        for (name, body) in SCENARIOS {
            lab.scenario(name, || {
                _ = std::fs::remove_file(lab.path("state.json"));
                let ringway = launch(cluster, KERNEL).start();
                body(cluster, &cluster.fixture(KERNEL), ringway);
            });
        }
    });
}

#[apply(one_engine)]
fn what_it_cannot_do_is_said_at_the_start(lab: &Lab) {
    let kernel = "--kubernetes node --service-path kernel";
    let flags = "--send-proxy v2 --allow 10.0.0.0/8 --access-log stdout";
    let check = lab.ringway("check").args(kernel).args(flags).finish();
    let warnings = Vec::from_iter(check.stderr.lines().filter(|it| it.contains("rules out")));
    assert!(
        matches!(warnings[..], [header, log] if header.contains("--send-proxy") && log.contains("--access-log")),
        "{}",
        check.stderr
    );

    lab.host();
    let config = "{clusters: [{name: c, cluster: {server: 'http://127.0.0.1:1'}}], \
                  contexts: [{name: c, context: {cluster: c}}], current-context: c}";
    lab.write("kubeconfig", config);
    let run = lab.ringway("run --kubeconfig kubeconfig").args(kernel);
    run.without(CapabilitySet::NET_ADMIN)
        .finish()
        .failure(2, &["--service-path", "NET_ADMIN", "auto"]);
}

fn launch(cluster: Cluster<'_>, proxy: Proxy) -> Launch<'_> {
    let launch = cluster.ringway(proxy.arguments());
    launch.args("--metrics-bind-address 127.0.0.1:7249 --state-file state.json")
}

fn stop(mut ringway: Ringway<'_>) {
    ringway.signal(Signal::TERM);
    ringway.finish().success();
}

fn table(s: &Fixture<'_>) -> String {
    s.node.nft("list table inet ringway-node-services")
}

fn each_service_is_counted(_: Cluster<'_>, s: &Fixture<'_>, ringway: Ringway<'_>) {
    let service = s.exposed(json!({}), &[s.a.ready(), s.r.ready()]);
    s.catch_up();
    let count = |metric: &str, listener: &str, labels: &str| {
        let listener = format!("default/{}:{listener}", service.name);
        ringway.metric(&format!("ringway_{metric}{{listener={listener}{labels}}}"))
    };
    for (from, front, listener) in [
        (s.pod, service.cluster_ip()[0], "tcp"),
        (s.node, service.cluster_ip()[1], "tcp/ipv6"),
        (s.client, s.node_port(&service)[0], "tcp/node-port"),
    ] {
        for _ in 0..3 {
            let conn = from.enter(|| Conn::open(front));
            conn.read_line();
            conn.stream_to(&conn, 100 * KIB);
        }
        assert_eq!(count("connections_total", listener, ""), 3);
        for direction in ["to_backend", "to_client"] {
            // The kernel counts headers too.
            let bytes = count("bytes_total", listener, &format!(",direction={direction}"));
            assert!(
                (300 * KIB..450 * KIB).contains(&(bytes as usize)),
                "{bytes}"
            );
        }
    }
    let client = s.pod.enter(|| Udp::at(addr("0.0.0.0:0")));
    for _ in 0..5 {
        client.ask(service.cluster_ip()[0]);
    }
    assert_eq!(count("udp_flows_total", "udp", ""), 1);
    assert_eq!(count("datagrams_total", "udp", ",direction=to_client"), 5);

    // The counts outlive a change of the endpoints.
    service.set_endpoints(&[s.b.ready()]);
    s.catch_up();
    assert_eq!(count("connections_total", "tcp", ""), 3);
    let name = format!("default/{}:tcp ", service.name);
    let status = ringway.admin("status").success();
    let row = status.lines().find(|row| row.starts_with(&name)).unwrap();
    assert_eq!(
        Vec::from_iter(row.split_whitespace())[2],
        "kernel",
        "{status}"
    );
    assert_eq!(Vec::from_iter(row.split_whitespace())[5], "3", "{status}");
    assert_eq!(
        ringway.metric("ringway_kubernetes_services_by_path{path=proxy}"),
        0
    );
    stop(ringway);
}

fn a_missed_counter_counts_once(_: Cluster<'_>, s: &Fixture<'_>, ringway: Ringway<'_>) {
    let service = s.service(json!({}), &[s.a.ready()]);
    s.catch_up();
    let front = service.cluster_ip()[0];
    let connect = || s.pod.enter(|| Conn::open(front)).read_line();
    let listener = format!("default/{}:tcp", service.name);
    let count = || ringway.metric(&format!("ringway_connections_total{{listener={listener}}}"));
    let edit = |verb: &str, counter: &str| {
        let element = format!("{} . 6 . {} {counter}", front.ip(), front.port());
        let set = "inet ringway-node-services ip_connections";
        s.node.nft(&format!("{verb} element {set} {{ {element} }}"));
    };
    connect();
    assert_eq!(count(), 1);

    // The element is away for one read, as when a dump skips it.
    edit("delete", "");
    assert_eq!(count(), 1);
    edit("add", "counter packets 1 bytes 60");
    assert_eq!(count(), 1);

    // A counter that reads zero has begun again.
    edit("delete", "");
    edit("add", "");
    assert_eq!(count(), 1);
    connect();
    assert_eq!(count(), 2);
    stop(ringway);
}

fn checks_drains_and_slow_start(_: Cluster<'_>, s: &Fixture<'_>, ringway: Ringway<'_>) {
    let check = "{ kind = 'tcp', interval = '1s', timeout = '1s', fall = 1, rise = 1 }";
    let annotations = json!({"ringway/health": check, "ringway/slow-start": "1h"});
    let object = json!({"metadata": {"annotations": annotations}});
    let mut service = s.service(object, &[s.a.ready(), s.b.ready()]);
    let front = service.cluster_ip();
    let pool = format!("default/{}:tcp", service.name);
    let [a, b] = [s.a, s.b].map(|pod| SocketAddr::new(pod.ips[0], TARGET_PORTS[0]));
    s.expect_over(Tcp, s.pod, &front[..1], "a:caller b:caller");
    let flow = s.pod.enter(|| Udp::at(addr("0.0.0.0:0")));

    // This fails only the probes, which come from the node, so a caller would still reach the pod.
    let fail_probes = |pod: &Pod| {
        pod.host.nft(
            "table inet sick { chain input { type filter hook input priority 0; \
             ip saddr 10.244.1.1 tcp dport 8080 reject with tcp reset; }; }",
        );
    };
    let first = flow.ask(front[0]);
    let (sick, sick_address, well) = if first.starts_with('a') {
        (s.a, a, s.b)
    } else {
        (s.b, b, s.a)
    };
    let only_the_well = format!("{}:caller", well.name);
    fail_probes(sick);
    eventually("the UDP flow moves", || {
        flow.ask(front[0]).starts_with(well.name)
    });
    eventually("the endpoint is left out", || {
        (0..100).all(|_| call(s.pod, Tcp, front[0]) == only_the_well)
    });

    // It returns with a tenth of its weight.
    sick.host.nft("delete table inet sick");
    let share = || {
        (0..400)
            .filter(|_| call(s.pod, Tcp, front[0]) != only_the_well)
            .count()
    };
    eventually("the endpoint returns", || share() > 0);
    let ramping = share();
    assert!((5..100).contains(&ramping), "{ramping} of 400");
    // The rest of a short slow start needs no further change.
    service.patch(json!({"metadata": {"annotations": {"ringway/slow-start": "4s"}}}));
    eventually("it has its whole weight", || {
        !table(s).contains(&format!("to {sick_address}"))
    });
    let full = share();
    assert!((130..270).contains(&full), "{full} of 400");

    ringway
        .admin(&format!("drain {pool} {sick_address}"))
        .success();
    eventually("the drained endpoint is left out", || share() == 0);
    service.delete();
    stop(ringway);
}

fn a_change_touches_only_its_own(cluster: Cluster<'_>, s: &Fixture<'_>, ringway: Ringway<'_>) {
    let _other = s.exposed(json!({}), &[s.a.ready(), s.b.ready()]);
    let service = s.service(json!({}), &[s.a.ready(), s.b.ready()]);
    s.catch_up();
    let monitor = cluster.lab.spawn(
        cluster
            .lab
            .command("stdbuf")
            .args(["-oL", "nft", "monitor"]),
    );
    eventually("the monitor listens", || {
        s.node.nft("add table ip mark1; delete table ip mark1");
        monitor.stdout().contains("mark1")
    });
    service.set_endpoints(&[s.a.ready(), s.r.ready()]);
    s.expect(s.pod, service.cluster_ip(), "a:caller r:caller");
    s.node.nft("add table ip mark2; delete table ip mark2");
    eventually("the monitor has it all", || {
        monitor.stdout().contains("mark2")
    });

    // For each family and protocol, one slot is emptied and filled again.
    let log = monitor.stdout();
    let ours = Vec::from_iter(log.lines().filter(|line| line.contains("ringway-node")));
    assert!(ours.iter().all(|line| line.contains(" element ")), "{log}");
    let slots = ours.iter().filter(|line| line.contains("_endpoints"));
    assert_eq!(slots.count(), 8, "{log}");
    assert!(!table(s).contains("invalid") && !table(s).contains("notrack"));
    stop(ringway);
}

fn many_addresses(_: Cluster<'_>, s: &Fixture<'_>, ringway: Ringway<'_>) {
    let ips = Vec::from_iter((1..=20).map(|number| ip(&format!("10.201.0.{number}"))));
    let service = s.service(
        json!({"spec": {"externalIPs": ips}}),
        &[s.a.ready(), s.r.ready()],
    );
    for protocol in Protocol::BOTH {
        let fronts = [ips[0], ips[19]].map(|ip| SocketAddr::new(ip, 80));
        s.expect_over(protocol, s.client, &fronts, "a:node r:node");
    }
    service.delete();
    eventually("nothing of it is left", || {
        let table = table(s);
        !table.contains("10.201.0.") && !table.contains("to 10.244.")
    });
    stop(ringway);
}

fn a_flushed_ruleset_returns(_: Cluster<'_>, s: &Fixture<'_>, ringway: Ringway<'_>) {
    let service = s.service(
        json!({"spec": {"sessionAffinity": "ClientIP"}}),
        &[s.a.ready()],
    );
    s.expect(s.pod, service.cluster_ip(), "a:caller");
    s.node.nft("delete table inet ringway-node-services");
    s.expect(s.pod, service.cluster_ip(), "a:caller");
    service.delete();
    eventually("its affinity sets are gone", || {
        !table(s).contains("affinity")
    });
    stop(ringway);
}

fn a_flow_begun_without_rules(_: Cluster<'_>, s: &Fixture<'_>, ringway: Ringway<'_>) {
    let service = s.service(json!({}), &[s.a.ready()]);
    s.catch_up();
    // Like a firewall, this table keeps conntrack and NAT at work while ours is gone.
    s.node.nft(
        "table inet wall { chain nat { type nat hook prerouting priority 0; ct state new accept; }; }",
    );
    let fronts = service.cluster_ip();
    let flows = ["0.0.0.0:0", "[::]:0"].map(|any| s.pod.enter(|| Udp::at(addr(any))));
    ringway.while_stopped(|| {
        s.node.nft("delete table inet ringway-node-services");
        for (flow, front) in flows.iter().zip(fronts) {
            eventually("the flow has an entry", || {
                flow.send(front, "who?");
                let query = format!("-L -p udp -d {}", front.ip());
                !s.node.run("conntrack", &query).is_empty()
            });
        }
    });
    for (flow, front) in flows.iter().zip(fronts) {
        eventually("the flow is answered", || {
            flow.try_ask(front, millis(200)).is_some()
        });
    }
    s.node.nft("delete table inet wall");
    stop(ringway);
}

fn killed_and_stopped(cluster: Cluster<'_>, s: &Fixture<'_>, mut ringway: Ringway<'_>) {
    let sticky = s.exposed(
        json!({"spec": {"sessionAffinity": "ClientIP"}}),
        &[s.r.ready()],
    );
    let checked = json!({"metadata": {"annotations": {"ringway/health": "tcp"}}});
    let checked = s.exposed(checked, &[s.a.ready()]);
    s.expect(s.pod, sticky.cluster_ip(), "r:caller");
    sticky.set_endpoints(&[s.a.ready(), s.b.ready(), s.r.ready()]);
    s.catch_up();
    let conn = open(s.client, s.node_port(&checked)[0]);
    let is_served = || {
        conn.ping();
        for (from, front, reached) in [
            (s.pod, sticky.cluster_ip()[0], "r "),
            (s.pod, sticky.cluster_ip()[1], "r "),
            (s.client, s.node_port(&checked)[0], "a "),
        ] {
            assert!(
                from.enter(|| Conn::open(front))
                    .read_line()
                    .starts_with(reached)
            );
        }
    };
    let ringway = during(is_served, || {
        ringway.kill();
        is_served();
        launch(cluster, KERNEL).start()
    });

    assert!(!s.node.ip("rule").contains("fwmark"));
    stop(ringway);
    assert!(!s.node.nft("list tables").contains("ringway"));

    // Affinity comes back from the state file.
    let ringway = launch(cluster, KERNEL).start();
    for protocol in Protocol::BOTH {
        for front in sticky.cluster_ip() {
            assert_eq!(survey(s.pod, protocol, front), "r:caller");
        }
    }
    stop(ringway);
    for service in [sticky, checked] {
        service.delete();
    }
}

fn taken_over_by_the_proxy_path(cluster: Cluster<'_>, s: &Fixture<'_>, mut old: Ringway<'_>) {
    let service = s.exposed(json!({}), &[s.a.ready()]);
    let ways = [
        (s.pod, service.cluster_ip()),
        (s.node, service.cluster_ip()),
        (s.client, s.node_port(&service)),
        (s.client, service.load_balancer_ip()),
    ];
    let open_all = || ways.map(|(from, fronts)| fronts.map(|front| open(from, front)));
    let translated = open_all();
    let new = launch(cluster, Proxy::Ringway).args("--takeover").start();
    old.finish().success();
    let proxied = open_all();
    eventually("the new ones are proxied", || {
        new.metric("ringway_connections_active") == 8
    });
    for conn in translated.iter().chain(&proxied).flatten() {
        conn.ping();
    }

    // The rules of the kernel path go with its last connection.
    drop(translated);
    s.node.run("conntrack", "-F");
    within(secs(70), "DNAT is gone", || {
        !table(s).contains("nat_prerouting")
    });
    for conn in proxied.iter().flatten() {
        conn.ping();
    }
    drop(proxied);
    stop(new);
}

/// Its address is outside the Node's `podCIDRs`. A policy could not admit it once it is masqueraded.
fn a_pod_of_calico(_: Cluster<'_>, s: &Fixture<'_>, ringway: Ringway<'_>) {
    let service = s.exposed(json!({}), &[s.a.ready()]);
    let (pod, Link { device, .. }) = s.node.add_neighbour();
    s.expect(&pod, service.cluster_ip(), "a:node");

    s.node
        .sysctl(&format!("net.ipv6.conf.{device}.keep_addr_on_down"), "1");
    s.node.ip(&format!("link set {device} down"));
    s.node.ip(&format!("link set {device} name cali1 up"));
    s.expect(&pod, service.cluster_ip(), "a:caller");
    s.expect(s.node, service.cluster_ip(), "a:node");
    stop(ringway);
}
