//! The node role hands over to its successor, and no caller notices.

use ringway_tests::kube::*;
use ringway_tests::*;

use super::fixture::{Cluster, Proxy, local_policy};
use super::node::HEALTHZ;

/// Takes over from `old` under traffic, and leaves the successor in its place.
pub(super) fn run<'a>(cluster: Cluster<'a>, proxy: Proxy, old: &mut Ringway<'a>) {
    let s = cluster.fixture(proxy);
    let pods = [s.a.ready(), s.b.ready(), s.r.ready()];
    let local = s.exposed(local_policy(), &pods);
    let sticky = s.service(json!({"spec": {"sessionAffinity": "ClientIP"}}), &pods[2..]);
    let doomed = s.exposed(json!({}), &pods);
    let on_the_host = s.exposed(local_policy(), &[]);
    let port = unused().port();
    let _servers = s.net.serve_on_node(port);
    let endpoint = Endpoint::at(s.net.node_ips).with(json!({"nodeName": NODE}));
    on_the_host.set_slice("first", KubeService::ports(port), &[endpoint]);
    let ways = |service: &KubeService<'_>| {
        let ways = [
            (s.pod, service.cluster_ip()),
            (&s.net.bridged.caller.host, service.cluster_ip()),
            (s.node, service.cluster_ip()),
            (s.client, s.node_port(service)),
            (s.client, service.load_balancer_ip()),
        ];
        let each = ways.map(|(from, fronts)| fronts.map(|front| (from, front)));
        each.concat()
    };
    let live = [ways(&local), ways(&on_the_host)].concat();
    let gone = ways(&doomed);
    let connections = live
        .iter()
        .chain(&gone)
        .map(|&(from, front)| open(from, front));
    let connections = Vec::from_iter(connections);
    s.expect(s.pod, sticky.cluster_ip(), "r:caller");
    sticky.set_endpoints(&pods);
    doomed.delete();
    s.catch_up();

    // The answer names the pod, and the address that it sees.
    let flows = Vec::from_iter(live.iter().map(|&(from, front)| {
        let any = addr(["0.0.0.0:0", "[::]:0"][usize::from(front.is_ipv6())]);
        let flow = from.enter(|| Udp::at(any));
        (flow.ask(front), flow, front)
    }));
    let health_ports = local.health_check_port(s.net.node_ips);
    let is_served = || {
        for conn in &connections {
            conn.ping();
        }
        for (answer, flow, front) in &flows {
            assert_eq!(flow.ask(*front), *answer);
        }
        for &(from, front) in &live {
            let conn = from.enter(|| Conn::open(front));
            conn.read_line();
            conn.ping();
        }
        for address in health_ports.into_iter().chain([HEALTHZ]) {
            http::get(address, "/healthz").ok();
        }
    };

    let successor = cluster.ringway(proxy.arguments()).args("--takeover");
    let new = during(is_served, || {
        let new = successor.workers(3).start();
        old.finish().success();
        new
    });
    assert!(!old.log().contains("ERROR"), "an error was logged");
    s.expect(s.pod, sticky.cluster_ip(), "r:caller");

    // The successor follows the cluster, with the old one's sockets and rules.
    local.set_endpoints(&[s.r.ready()]);
    s.expect(s.pod, local.cluster_ip(), "r:caller");
    for address in health_ports {
        eventually_eq("health", || http::get(address, "/").status, 503);
    }
    local.delete();
    eventually("the health-check port closes", || {
        health_ports.into_iter().all(Conn::is_refused)
    });
    for conn in &connections {
        conn.ping();
    }
    *old = new;
}
