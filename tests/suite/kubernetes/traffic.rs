//! Which addresses reach a Service, and whose address its pods see.

use std::net::SocketAddr;

use ringway_tests::kube::Protocol::{Tcp, Udp as Datagrams};
use ringway_tests::kube::*;
use ringway_tests::*;
use serde_json::json;

use super::fixture::{Fixture, local_policy, scenarios};

scenarios![
    a_cluster_ip_keeps_a_pods_address,
    internal_policy_local,
    external_policy_cluster,
    external_policy_local,
    masquerading_keeps_a_port_privileged,
    an_ip_in_proxy_mode_is_left_alone,
    source_ranges_guard_only_the_load_balancer_ip,
    node_ports_are_only_on_primary_addresses,
    no_daemon_is_reached_through_a_service_address,
    host_network_pods,
    an_endpoint_outside_the_cluster_sees_the_node,
    open_connections_outlive_their_service,
    streams_and_fragments_arrive_whole,
    conntrack_has_no_entry,
];

fn a_cluster_ip_keeps_a_pods_address(s: &Fixture<'_>) {
    let front = s
        .service(json!({}), &[s.a.ready(), s.r.ready()])
        .cluster_ip();
    s.expect(s.pod, front, "a:caller r:caller");
    s.expect(&s.a.host, front, "a:node r:caller");
    s.expect(s.client, front, "a:node r:node");
    s.expect(s.node, front, "a:node r:node");
}

fn internal_policy_local(s: &Fixture<'_>) {
    let spec = json!({"spec": {"internalTrafficPolicy": "Local"}});
    let service = s.exposed(spec, &[s.a.ready(), s.r.ready()]);
    s.expect(s.pod, service.cluster_ip(), "a:caller");
    s.expect(s.client, s.node_port(&service), "a:node r:node");

    service.set_endpoints(&[s.r.ready()]);
    s.expect(s.pod, service.cluster_ip(), s.by_path("refused", "silent"));
}

fn external_policy_cluster(s: &Fixture<'_>) {
    let service = s.exposed(json!({}), &[s.a.ready(), s.r.ready()]);
    for front in s.outer_fronts(&service) {
        s.expect(s.client, front, "a:node r:node");
        s.expect(s.pod, front, "a:node r:node");
        s.expect(s.node, front, "a:node r:node");
    }
}

fn external_policy_local(s: &Fixture<'_>) {
    let service = s.exposed(local_policy(), &[s.a.ready(), s.r.ready()]);
    for front in s.outer_fronts(&service) {
        s.expect(s.client, front, "a:caller");
        s.expect(s.pod, front, "a:caller r:caller");
        s.expect(s.node, front, "a:node r:node");
    }

    service.set_endpoints(&[s.r.ready()]);
    s.expect(s.pod, s.node_port(&service), "r:caller");
    s.expect_denied(
        s.client,
        &[s.node_port(&service)[0], service.load_balancer_ip()[1]],
    );
}

fn masquerading_keeps_a_port_privileged(s: &Fixture<'_>) {
    let fronts = s.node_port(&s.exposed(json!({}), &[s.a.ready()]));
    s.expect_over(Tcp, s.pod, &fronts, "a:node");
    for (from, front) in ["0.0.0.0:700", "[::]:701"].into_iter().zip(fronts) {
        let conn = s
            .pod
            .enter(|| Conn::try_open(Some(addr(from)), front))
            .unwrap();
        conn.read_line();
        let family = if front.is_ipv4() { "-4" } else { "-6" };
        // Other scenarios have the pod dial port 80 meanwhile.
        let filter = format!("dport lt :1024 and sport = :{}", TARGET_PORTS[0]);
        let privileged = s.a.host.run("ss", &format!("{family} -Htn {filter}"));
        assert_eq!(privileged.is_empty(), s.by_path(true, false));
    }
}

fn an_ip_in_proxy_mode_is_left_alone(s: &Fixture<'_>) {
    let mut service = s.exposed(json!({}), &[s.a.ready()]);
    let front = service.load_balancer_ip();
    s.expect(s.pod, front, "a:node");
    service.set_ingress(front.map(|address| address.ip()), "Proxy");
    s.expect_over(Tcp, s.pod, &front, "silent");
    s.expect(s.pod, s.node_port(&service), "a:node");
}

fn source_ranges_guard_only_the_load_balancer_ip(s: &Fixture<'_>) {
    let [v4, v6] = s.net.node_ips;
    let ranges = |ranges| json!({"spec": {"loadBalancerSourceRanges": ranges}});
    let clients = [
        v4.to_string().replace(".1.1", ".1.0/24 "),
        format!(" {}/64", v6.to_string().trim_end_matches('1')),
    ];
    let mut service = s.exposed(ranges(&clients[..]), &[s.a.ready()]);
    let front = service.load_balancer_ip();
    s.expect(s.client, front, "a:node");
    s.expect_denied(s.pod, &front);
    s.expect(s.pod, service.external_ip(), "a:node");
    s.expect(s.pod, s.node_port(&service), "a:node");

    // No range is left for IPv6.
    service.patch(ranges(&clients[..1]));
    s.expect_over(
        Tcp,
        s.pod,
        &front[1..],
        s.either(s.by_path("reset", "silent"), "a:node"),
    );
    s.expect_over(Tcp, s.client, &front[..1], "a:node");
}

fn node_ports_are_only_on_primary_addresses(s: &Fixture<'_>) {
    let service = s.exposed(json!({}), &[s.a.ready()]);
    s.expect(s.client, s.node_port(&service), "a:node");
    s.expect(s.client, service.node_port(s.net.secondary_ips), "refused");
    s.expect(
        s.node,
        service.node_port([FRONT.ip(), FRONT6.ip()]),
        "refused",
    );
}

fn no_daemon_is_reached_through_a_service_address(s: &Fixture<'_>) {
    let (declared, undeclared) = (unused().port(), unused().port());
    let _daemons = [declared, undeclared].map(|port| {
        let any = addr(&format!("[::]:{port}"));
        (
            Server::named_at("daemon here", any),
            UdpServer::named_at("daemon here", any),
        )
    });
    let service = s.exposed(
        json!({"spec": {"ports": KubeService::ports(declared)}}),
        &[s.a.ready()],
    );
    let on_port = |fronts: Fronts, port| fronts.map(|front| SocketAddr::new(front.ip(), port));
    s.expect(s.pod, service.cluster_ip(), "a:caller");
    s.expect_over(
        Tcp,
        s.pod,
        &on_port(s.node_port(&service), declared),
        "daemon:node",
    );
    for from in [s.pod, s.node] {
        s.expect(from, on_port(service.cluster_ip(), undeclared), "refused");
    }
    service.set_endpoints(&[]);
    for from in [s.pod, s.node] {
        s.expect(from, service.cluster_ip(), "refused");
    }
}

/// The pod is on the node's own address, which the Service has too. Ingress controllers often run
/// so.
fn host_network_pods(s: &Fixture<'_>) {
    let port = unused().port();
    let _servers = s.net.serve_on_node(port);
    let spec = json!({"spec": {
        "externalTrafficPolicy": "Local",
        "externalIPs": s.net.node_ips,
        "ports": KubeService::ports(port),
    }});
    let service = KubeService::exposed(s.api, spec);
    let endpoint = Endpoint::at(s.net.node_ips).with(json!({"nodeName": NODE}));
    service.set_slice("first", KubeService::ports(port), &[endpoint]);
    s.expect(s.pod, service.cluster_ip(), "host:caller");
    for front in s.outer_fronts(&service) {
        s.expect(s.client, front, "host:caller");
    }
    open(s.node, service.cluster_ip()[0]).ping();
    open(s.client, service.load_balancer_ip()[1]).ping();
}

/// The API server is such an endpoint. It has no route back to a pod.
fn an_endpoint_outside_the_cluster_sees_the_node(s: &Fixture<'_>) {
    let backend = SocketAddr::new(s.net.control_ip, unused().port());
    let backend = s.net.control.enter(|| Backend::at(backend));
    let service = KubeService::create(s.api, json!({}));
    let endpoint = Endpoint::at([s.net.control_ip, ip("fd00:dead::1")]);
    service.set_slice(
        "first",
        KubeService::ports(backend.addr.port()),
        &[endpoint],
    );
    s.catch_up();
    let _client = s.pod.enter(|| Conn::open(service.cluster_ip()[0]));
    assert_eq!(backend.accept().peer().ip(), s.net.secondary_ips[0]);
}

fn open_connections_outlive_their_service(s: &Fixture<'_>) {
    let service = s.exposed(json!({}), &[s.a.ready()]);
    let ways = [
        (s.pod, service.cluster_ip()),
        (s.node, service.cluster_ip()),
        (s.client, s.node_port(&service)),
        (s.client, service.load_balancer_ip()),
    ];
    let connections = ways.map(|(from, fronts)| fronts.map(|front| open(from, front)));
    service.set_endpoints(&[]);
    for (from, fronts) in ways {
        s.expect(from, fronts, "refused");
    }
    for conn in connections.iter().flatten() {
        conn.ping();
    }
    service.delete();
    s.expect_over(Tcp, s.pod, &service.cluster_ip(), "silent");
    for conn in connections.iter().flatten() {
        conn.ping();
    }
}

fn streams_and_fragments_arrive_whole(s: &Fixture<'_>) {
    let service = s.exposed(local_policy(), &[s.a.ready()]);
    for (from, fronts) in [
        (s.pod, service.cluster_ip()),
        (s.client, service.load_balancer_ip()),
    ] {
        s.expect(from, fronts, "a:caller");
        for front in fronts {
            let conn = open(from, front);
            conn.stream_to(&conn, 4 * MIB);
            let client = from.enter(|| Udp::at(SocketAddr::new(conn.local().ip(), 0)));
            for len in [0, 1, 1001, 9000] {
                client.send(front, noise(len, len));
                let greeting = format!("a {}\n", conn.local().ip());
                assert_eq!(
                    client.expect([greeting.as_bytes(), noise(len, len)].concat()),
                    front
                );
            }
        }
    }
}

fn conntrack_has_no_entry(s: &Fixture<'_>) {
    let service = KubeService::exposed(s.api, json!({}));
    let target = TARGET_PORTS[2];
    service.set_slice(
        "first",
        KubeService::ports(target),
        &[s.a.ready(), s.r.ready()],
    );
    // Calls made before the Service is served would be tracked like any other traffic.
    s.catch_up();
    let fronts = [
        service.cluster_ip(),
        s.node_port(&service),
        service.load_balancer_ip(),
    ];
    let mut connections = Vec::new();
    for from in [s.pod, s.client, s.node] {
        for &front in fronts.iter().flatten() {
            connections.push(open(from, front));
            eventually("a pod answers", || {
                call(from, Datagrams, front).contains(':')
            });
        }
    }
    let table = s.node.run("conntrack", "-L -f ipv4") + &s.node.run("conntrack", "-L -f ipv6");
    let is_ours = |entry: &&str| {
        let has = |field: String| entry.split(' ').any(|found| found == field);
        let asks = |front: &SocketAddr| {
            has(format!("dst={}", front.ip())) && has(format!("dport={}", front.port()))
        };
        has(format!("sport={target}")) || fronts.iter().flatten().any(asks)
    };
    let entries: Vec<&str> = table.lines().filter(is_ours).collect();
    assert_eq!(entries.is_empty(), s.by_path(true, false), "{entries:#?}");
}
