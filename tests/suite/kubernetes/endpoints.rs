//! Which endpoint a client gets.

use std::net::SocketAddr;

use ringway_tests::kube::Protocol::{Tcp, Udp as Datagrams};
use ringway_tests::kube::*;
use ringway_tests::*;
use serde_json::{Value, json};

use super::fixture::{Fixture, local_policy, scenarios};

scenarios![
    ready_endpoints_come_before_terminating_ones,
    a_local_terminating_pod_comes_before_a_remote_ready_one,
    hints_count_only_if_all_have_them_and_one_names_us,
    affinity_holds_while_other_endpoints_come_and_go,
    affinity_ends_after_its_timeout,
    a_udp_flow_stays_while_its_endpoint_serves,
    slices_match_ports_by_name_and_protocol,
    a_repeated_endpoint_counts_once,
    services_of_other_kinds_and_proxies_are_skipped,
    the_health_check_port_counts_ready_addresses_here,
];

fn ready_endpoints_come_before_terminating_ones(s: &Fixture<'_>) {
    let service = s.exposed(json!({}), &[s.a.ready(), s.b.terminating(), s.r.unready()]);
    let front = service.cluster_ip();
    s.expect(s.pod, front, "a:caller");
    service.set_endpoints(&[s.a.unready(), s.b.terminating(), s.r.unready()]);
    s.expect(s.pod, front, "b:caller");

    let stopped =
        s.b.terminating()
            .with(json!({"conditions": {"serving": false}}));
    service.set_endpoints(&[s.a.unready(), stopped]);
    s.expect(s.pod, front, "refused");
    for front in s.outer_fronts(&service) {
        s.expect(s.client, front, "refused");
    }
    service.set_endpoints(&[s.r.ready()]);
    s.expect(s.pod, front, "r:caller");
    s.expect(s.client, s.node_port(&service), "r:node");
}

fn a_local_terminating_pod_comes_before_a_remote_ready_one(s: &Fixture<'_>) {
    let service = s.exposed(local_policy(), &[s.a.terminating(), s.r.ready()]);
    s.expect(s.client, s.node_port(&service), "a:caller");
    s.expect(s.pod, service.cluster_ip(), "r:caller");
}

fn hints_count_only_if_all_have_them_and_one_names_us(s: &Fixture<'_>) {
    let zone = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "here"}}});
    s.api.patch(&format!("/api/v1/nodes/{NODE}"), &zone);
    let hinted = |pod: &Pod, zone: &str, node: Option<&str>| {
        let nodes = node.map(|name| json!([{"name": name}]));
        pod.ready()
            .with(json!({"hints": {"forZones": [{"name": zone}], "forNodes": nodes}}))
    };
    let service = s.exposed(local_policy(), &[]);
    for (endpoints, reached) in [
        (
            [hinted(s.a, "there", None), hinted(s.r, "here", None)],
            "r:caller",
        ),
        (
            [hinted(s.a, "there", None), hinted(s.r, "there", None)],
            "a:caller r:caller",
        ),
        (
            [
                hinted(s.a, "there", Some(NODE)),
                hinted(s.r, "here", Some("other")),
            ],
            "a:caller",
        ),
        (
            [s.a.ready(), hinted(s.r, "here", None)],
            "a:caller r:caller",
        ),
        (
            [hinted(s.a, "there", Some(NODE)), hinted(s.r, "here", None)],
            "r:caller",
        ),
    ] {
        service.set_endpoints(&endpoints);
        s.expect(s.pod, service.cluster_ip(), reached);
    }
    // A local policy goes by the node alone.
    s.expect(s.client, s.node_port(&service), "a:caller");
}

fn affinity(seconds: u32) -> Value {
    let config = json!({"clientIP": {"timeoutSeconds": seconds}});
    json!({"spec": {"sessionAffinity": "ClientIP", "sessionAffinityConfig": config}})
}

fn affinity_holds_while_other_endpoints_come_and_go(s: &Fixture<'_>) {
    let service = s.exposed(affinity(600), &[s.b.ready()]);
    let front = service.cluster_ip();
    s.expect(s.pod, front, "b:caller");
    for others in [&[s.a.ready(), s.r.ready()][..], &[s.r.ready()]] {
        service.set_endpoints(&[others, &[s.b.ready()]].concat());
        s.catch_up();
        s.expect(s.pod, front, "b:caller");
        s.expect(s.pod, s.node_port(&service), "b:node");
    }
    service.set_endpoints(&[s.r.ready(), s.b.terminating()]);
    s.expect(s.pod, front, "r:caller");
    service.set_endpoints(&[s.r.ready(), s.b.ready()]);
    s.catch_up();
    s.expect(s.pod, front, "r:caller");
}

fn affinity_ends_after_its_timeout(s: &Fixture<'_>) {
    const AFFINITY_SECONDS: u32 = 3;
    let service = s.service(affinity(AFFINITY_SECONDS), &[s.a.ready()]);
    let front = service.cluster_ip()[0];
    s.expect_over(Tcp, s.pod, &[front], "a:caller");
    service.set_endpoints(&[s.a.ready(), s.b.ready(), s.r.ready()]);
    let first = call(s.pod, Tcp, front);
    throughout(secs(AFFINITY_SECONDS.into()) + millis(500), || {
        assert_eq!(call(s.pod, Tcp, front), first, "use did not renew it");
    });
    // kube-proxy chooses at random, so this can take it several rounds.
    within(secs(100), "the client gets another pod", || {
        std::thread::sleep(secs(AFFINITY_SECONDS.into()) + millis(200));
        call(s.pod, Tcp, front) != first
    });
}

fn a_udp_flow_stays_while_its_endpoint_serves(s: &Fixture<'_>) {
    let service = s.exposed(json!({}), &[]);
    let ways = [
        (s.pod, service.cluster_ip()),
        (s.client, s.node_port(&service)),
    ];
    let mut flows = Vec::new();
    for (from, fronts) in ways {
        s.expect(from, fronts, "refused");
        let any = [addr("0.0.0.0:0"), addr("[::]:0")];
        flows.extend(
            any.map(|any| from.enter(|| Udp::at(any)))
                .into_iter()
                .zip(fronts),
        );
    }
    let ask = |(flow, front): &(Udp, SocketAddr)| {
        let answer = flow.try_ask(*front, millis(500)).unwrap_or_default();
        answer.split(' ').next().unwrap().to_owned()
    };
    let expect = |pod: &str| {
        flows
            .iter()
            .for_each(|flow| eventually_eq("the pod", || ask(flow), pod))
    };
    for (flow, front) in &flows {
        flow.send(*front, "anyone?");
    }
    service.set_endpoints(&[s.a.ready()]);
    expect("a");

    service.set_endpoints(&[s.a.terminating(), s.b.ready()]);
    s.expect_over(Datagrams, s.pod, &service.cluster_ip(), "b:caller");
    for flow in &flows {
        while flow.0.receive_within(millis(1)).is_some() {}
    }
    expect("a");
    service.set_endpoints(&[s.a.unready(), s.b.ready()]);
    expect("b");
}

fn slices_match_ports_by_name_and_protocol(s: &Fixture<'_>) {
    let name = KubeService::fresh_name();
    let slice = |slice, ports, endpoints: &[Endpoint]| {
        KubeService::set_slice_of(s.api, &name, slice, ports, endpoints);
    };
    let crossed = json!([
        {"name": "udp", "protocol": "TCP", "port": TARGET_PORTS[0]},
        {"name": "other", "protocol": "UDP", "port": TARGET_PORTS[0]},
    ]);
    slice("early", KubeService::ports(TARGET_PORTS[0]), &[s.a.ready()]);
    slice("crossed", crossed, &[s.r.ready()]);
    slice("portless", Value::Null, &[s.r.ready()]);
    slice("empty", KubeService::ports(TARGET_PORTS[0]), &[]);
    let service = KubeService::create(s.api, json!({"metadata": {"name": name}}));
    s.expect(s.pod, service.cluster_ip(), "a:caller");
    slice("late", KubeService::ports(TARGET_PORTS[1]), &[s.b.ready()]);
    s.expect(s.pod, service.cluster_ip(), "a:caller b#8081:caller");
}

fn a_repeated_endpoint_counts_once(s: &Fixture<'_>) {
    let service = s.service(json!({}), &[s.a.ready(), s.b.ready()]);
    for slice in ["second", "third", "fourth"] {
        service.set_slice(slice, KubeService::ports(TARGET_PORTS[0]), &[s.a.ready()]);
    }
    s.catch_up();
    let calls = (0..300).map(|_| call(s.pod, Tcp, service.cluster_ip()[0]));
    let to_a = calls.filter(|reached| reached == "a:caller").count();
    // If `a` counted once for each slice, it would get 240.
    assert!((100..200).contains(&to_a), "{to_a} of 300");
}

fn services_of_other_kinds_and_proxies_are_skipped(s: &Fixture<'_>) {
    let label = |proxy: Value| json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": proxy}}});
    s.service(json!({"spec": {"clusterIP": "None"}}), &[s.a.ready()]);
    let alias =
        json!({"type": "ExternalName", "externalName": "example.test", "ipFamilyPolicy": null});
    s.service(json!({"spec": alias}), &[s.a.ready()]);
    let mut service = s.exposed(label("another".into()), &[s.a.ready()]);
    let front = s.node_port(&service);
    s.catch_up();
    s.expect(s.client, front, "refused");
    service.patch(label(Value::Null));
    s.expect(s.client, front, "a:node");
    service.patch(label("another".into()));
    s.expect(s.client, front, "refused");
    service.patch(label("ringway".into()));
    s.expect(s.client, front, s.either("a:node", "refused"));
}

fn the_health_check_port_counts_ready_addresses_here(s: &Fixture<'_>) {
    let mut service = s.exposed(local_policy(), &[s.a.ready(), s.b.ready(), s.r.ready()]);
    let fronts = service.health_check_port(s.net.node_ips);
    let name = service.name.clone();
    let expect = |status: u16, count: usize| {
        let body = json!({
            "service": {"namespace": "default", "name": name},
            "localEndpoints": count,
            "serviceProxyHealthy": true,
        });
        for front in fronts {
            let get = || {
                s.client
                    .enter(|| http::request(front, "GET", "/any/path"))
                    .ok()
            };
            let read = || get().map(|got| (got.status, serde_json::from_str(&got.body).unwrap()));
            eventually_eq("the health-check port", read, Some((status, body.clone())));
            let head = get().unwrap().head;
            let weight = format!("x-load-balancing-endpoint-weight: {count}");
            for header in [
                "content-type: application/json",
                "x-content-type-options: nosniff",
                &weight,
            ] {
                assert!(head.contains(header), "{head}");
            }
        }
    };
    expect(200, 2);
    service.set_endpoints(&[s.a.terminating(), s.b.unready(), s.r.ready()]);
    expect(503, 0);
    service.patch(json!({"spec": {"externalTrafficPolicy": "Cluster"}}));
    s.expect_over(Tcp, s.client, &fronts, "refused");
}
