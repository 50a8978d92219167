//! Annotations, and the Events that tell of what cannot be done.

use std::net::SocketAddr;

use ringway_tests::kube::Protocol::{Tcp, Udp as Datagrams};
use ringway_tests::kube::*;
use ringway_tests::*;
use serde_json::{Value, json};

use super::fixture::{Fixture, scenarios};

scenarios![
    a_bad_allow_closes_its_port_alone,
    an_external_ip_goes_to_one_service_and_takes_no_cluster_ip,
];

// These are about what only the proxy path does.
scenarios![
    PROXIED:
    proxy_protocol_applies_to_tcp_and_leaves_udp_working,
    proxy_protocol_that_fits_no_port_says_how_to_get_it,
    a_bad_annotation_is_ignored_and_told_once,
    a_claimed_address_is_never_dialled_from,
    annotations_are_left_to_an_edge_that_has_claimed_the_service,
    sctp_costs_only_its_port,
    a_taken_port_costs_only_itself_and_is_tried_again,
];

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

fn proxy_protocol_applies_to_tcp_and_leaves_udp_working(s: &Fixture<'_>) {
    let mut object = annotated(json!({"ringway/send-proxy": "v2"}));
    merge(
        &mut object,
        json!({"spec": {"ports": KubeService::ports(443)}}),
    );
    let service = s.exposed(object, &[s.a.ready()]);
    // One good call does not show that the proxy has applied all of a new Service.
    s.catch_up();
    for front in s.outer_fronts(&service).into_iter().flatten() {
        // The pod echoes the header.
        let conn = open(s.client, front);
        conn.expect(header::v2(conn.local(), front));
        let client = s
            .client
            .enter(|| Udp::at(SocketAddr::new(conn.local().ip(), 0)));
        assert!(client.ask(front).ends_with("\nwho?"));
    }
    s.api
        .expect_warning(&service.name, &["ProxyProtocolSkipped", "443/UDP"]);
    let description = s.api.kubectl(&format!("describe svc {}", service.name));
    let shown = |line: &str| {
        ["Warning", "ProxyProtocolSkipped", "ringway"]
            .iter()
            .all(|word| line.contains(word))
    };
    assert!(description.lines().any(shown), "{description}");
}

fn proxy_protocol_that_fits_no_port_says_how_to_get_it(s: &Fixture<'_>) {
    let mut object = annotated(json!({"ringway/send-proxy": "v2"}));
    merge(
        &mut object,
        json!({"spec": {"ports": [KubeService::ports(443)[1]]}}),
    );
    let mut service = s.service(object, &[s.a.ready()]);
    s.api.expect_warning(
        &service.name,
        &["ProxyProtocolUnusable", "ringway/send-proxy-udp"],
    );
    s.expect_over(Datagrams, s.pod, &service.cluster_ip(), "a:caller");

    service.patch(annotated(json!({"ringway/send-proxy-udp": "every"})));
    let front = service.cluster_ip()[0];
    let own = SocketAddr::new(s.net.routed.caller.ips[0], unused().port());
    let client = s.pod.enter(|| Udp::at(own));
    eventually("the pod gets a header", || {
        client.send(front, "");
        client.receive().0.ends_with(&header::v2_udp(own, front))
    });
}

fn a_bad_annotation_is_ignored_and_told_once(s: &Fixture<'_>) {
    let annotations = json!({
        "ringway/balance": "at\nrandom",
        "ringway/balance.tcp": "first",
        "ringway/source-address": "10.0.0.1",
        "ringway/retries.nowhere": "1",
    });
    let mut service = s.service(annotated(annotations), &[s.a.ready(), s.b.ready()]);
    s.expect_over(Tcp, s.pod, &service.cluster_ip(), "a:caller");
    s.expect_over(Datagrams, s.pod, &service.cluster_ip(), "a:caller b:caller");

    service.set_endpoints(&[s.b.ready()]);
    service.patch(annotated(json!({"ringway/zzz": "1"})));
    for key in ["zzz", "balance is", "source-address", "retries.nowhere"] {
        s.api.expect_warning(
            &service.name,
            &["InvalidAnnotation", &format!("ringway/{key}")],
        );
    }
    assert_eq!(s.api.warnings(&service.name).len(), 4);
}

fn a_bad_allow_closes_its_port_alone(s: &Fixture<'_>) {
    let mut service = s.exposed(
        annotated(json!({"ringway/allow.tcp": "10.0.0.0/33"})),
        &[s.a.ready()],
    );
    s.api
        .expect_warning(&service.name, &["ringway/allow.tcp closes", "10.0.0.0/33"]);
    for front in s.outer_fronts(&service) {
        s.expect_over(Datagrams, s.client, &front, "a:node");
        s.expect_over(Tcp, s.client, &front, "refused");
    }

    // An open UDP flow is cut off too.
    let front = service.cluster_ip()[0];
    let client = s.pod.enter(|| Udp::at(addr("0.0.0.0:0")));
    client.ask(front);
    service.patch(annotated(
        json!({"ringway/allow.tcp": null, "ringway/deny": "10.244.0.0/16"}),
    ));
    s.expect_denied(s.pod, &[front]);
    assert_eq!(client.try_ask(front, millis(300)), None);
    s.expect(s.client, s.node_port(&service), "a:node");
}

fn a_claimed_address_is_never_dialled_from(s: &Fixture<'_>) {
    let service = s.service(
        annotated(json!({"ringway/accept-proxy-from": "10.244.0.0/16"})),
        &[s.a.ready()],
    );
    s.catch_up();
    let front = service.cluster_ip()[0];
    let claimed = SocketAddr::new(s.b.ips[0], 1234);
    let conn = s.pod.enter(|| Conn::open(front));
    conn.send(header::v1(claimed, front));
    assert_eq!(conn.read_line(), "a 10.244.1.1");
}

fn annotations_are_left_to_an_edge_that_has_claimed_the_service(s: &Fixture<'_>) {
    let mut service = s.exposed(
        annotated(json!({"ringway/balance": "first"})),
        &[s.a.ready(), s.b.ready()],
    );
    s.expect(s.client, s.node_port(&service), "a:node");
    service.set_status(json!({"conditions": [{
        "type": "ringway/EdgeClaimed",
        "status": "True",
        "reason": "Claimed",
        "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }]}));
    s.expect(s.client, s.node_port(&service), "a:node b:node");
}

fn sctp_costs_only_its_port(s: &Fixture<'_>) {
    let mut ports = KubeService::ports(80);
    ports
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "sctp", "protocol": "SCTP", "port": 80}));
    let service = s.exposed(json!({"spec": {"ports": ports}}), &[s.a.ready()]);
    s.api
        .expect_warning(&service.name, &["UnsupportedProtocol", "80/SCTP"]);
    s.expect(s.pod, service.cluster_ip(), "a:caller");
}

fn a_taken_port_costs_only_itself_and_is_tried_again(s: &Fixture<'_>) {
    // These ports are from the range that the API server allocates last.
    let node_port = 30_001;
    let health_port = 30_002;
    let v4 = s.net.node_ips[0];
    let owners = [node_port, health_port]
        .map(|port| Server::named_at("owner here", SocketAddr::new(v4, port)));
    let mut ports = KubeService::ports(80);
    for index in 0..2 {
        ports[index]["nodePort"] = node_port.into();
    }
    let spec = json!({"ports": ports, "externalTrafficPolicy": "Local", "healthCheckNodePort": health_port});
    let service = s.exposed(json!({"spec": spec}), &[s.a.ready()]);
    for port in [node_port, health_port] {
        s.api.expect_warning(
            &service.name,
            &["PortUnavailable", &format!("{v4}:{port}"), NODE],
        );
    }
    let front = s.node_port(&service);
    s.expect_over(Tcp, s.client, &front[..1], "owner:node");
    s.expect_over(Tcp, s.client, &front[1..], "a:caller");
    s.expect_over(Datagrams, s.client, &front, "a:caller");
    // The port's owner also keeps its clients when the Service has no endpoints.
    service.set_endpoints(&[]);
    s.expect_over(Datagrams, s.client, &front, "refused");
    s.expect_over(Tcp, s.client, &front[..1], "owner:node");

    service.set_endpoints(&[s.a.ready()]);
    drop(owners);
    s.expect(s.client, front, "a:caller");
    eventually("the health-check port opens", || {
        http::serves(SocketAddr::new(v4, health_port), "/")
    });
}

fn an_external_ip_goes_to_one_service_and_takes_no_cluster_ip(s: &Fixture<'_>) {
    let named = |name: &str, spec| json!({"metadata": {"name": name}, "spec": spec});
    let first = s.exposed(named("rival-1", json!({})), &[s.a.ready()]);
    let wanted = [first.external_ip(), first.cluster_ip()].concat();
    let wanted: Vec<_> = wanted.iter().map(SocketAddr::ip).collect();
    let second = s.service(
        named("rival-2", json!({"externalIPs": wanted})),
        &[s.b.ready()],
    );
    let taken = format!("tcp://{}", first.external_ip()[0]);
    s.api.expect_warning(
        &second.name,
        &["PortUnavailable", &taken, "default/rival-1"],
    );
    s.expect(s.pod, second.cluster_ip(), "b:caller");
    s.expect(s.pod, first.cluster_ip(), "a:caller");
    s.expect(s.client, first.external_ip(), "a:node");
    first.delete();
    s.expect(s.client, first.external_ip(), "b:node");
}
