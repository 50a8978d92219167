//! Scenarios that concern the whole node, and so run one at a time.

use std::net::SocketAddr;

use ringway_tests::kube::*;
use ringway_tests::*;
use serde_json::{Value, json};

use super::fixture::{Fixture, Proxy, local_policy, scenarios};

pub(super) const HEALTHZ: SocketAddr = SocketAddr::new(FRONT.ip(), 10256);
pub(super) const METRICS: SocketAddr = SocketAddr::new(FRONT.ip(), 10249);

scenarios![
    health_bodies,
    an_outage_changes_neither_traffic_nor_health,
    healthz_fails_for_a_node_that_is_leaving,
];

fn health_bodies(s: &Fixture<'_>) {
    for (path, has_eligibility) in [("/healthz", true), ("/livez", false)] {
        // Ask from outside and over IPv6, as a load balancer may.
        let address = SocketAddr::new(s.net.node_ips[1], HEALTHZ.port());
        let response = s.client.enter(|| http::get(address, path));
        for header in [
            "content-type: application/json",
            "x-content-type-options: nosniff",
        ] {
            assert!(response.head.contains(header), "{}", response.head);
        }
        let body: Value = serde_json::from_str(&response.ok()).unwrap();
        let is_time = |time: &Value| {
            time.as_str()
                .is_some_and(|text| text.as_bytes()[10] == b'T')
        };
        for part in [&body, &body["status"]["IPv4"], &body["status"]["IPv6"]] {
            assert!(
                part["healthy"] == true && is_time(&part["lastUpdated"]),
                "{body}"
            );
        }
        assert!(is_time(&body["currentTime"]), "{body}");
        assert_eq!(
            body["nodeEligible"].as_bool(),
            has_eligibility.then_some(true)
        );
    }
}

fn an_outage_changes_neither_traffic_nor_health(s: &Fixture<'_>) {
    let (steady, changing) = (
        s.service(json!({}), &[s.a.ready()]),
        s.service(json!({}), &[s.a.ready()]),
    );
    s.catch_up();
    let front = steady.cluster_ip()[0];
    let serves = || {
        drop(s.pod.enter(|| Conn::open(front)).read_line());
        assert_eq!(http::get(HEALTHZ, "/healthz").status, 200);
    };
    let is_over = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|scope| {
        // Keep checking through the outage, and through the relists that follow it.
        scope.spawn(|| {
            within(secs(200), "the outage is over", || {
                serves();
                is_over.load(std::sync::atomic::Ordering::Relaxed)
            })
        });
        s.api.kill_server();
        s.api.start_server();
        changing.set_endpoints(&[s.b.ready()]);
        // kube-proxy waits up to a minute before it asks again.
        within(secs(90), "the change is served", || {
            call(s.pod, Protocol::Tcp, changing.cluster_ip()[0]) == "b:caller"
        });
        is_over.store(true, std::sync::atomic::Ordering::Relaxed);
    });
}

fn healthz_fails_for_a_node_that_is_leaving(s: &Fixture<'_>) {
    let path = format!("/api/v1/nodes/{NODE}");
    let taint = |key| json!({"spec": {"unschedulable": true, "taints": [{"key": key, "effect": "NoSchedule"}]}});
    let expect = |status: u16| {
        within(secs(90), &format!("/healthz is {status}"), || {
            http::get(HEALTHZ, "/healthz").status == status
        });
        let body: Value = serde_json::from_str(&http::get(HEALTHZ, "/healthz").body).unwrap();
        assert!(
            body["nodeEligible"] == (status == 200) && body["healthy"] == true,
            "{body}"
        );
        assert_eq!(http::get(HEALTHZ, "/livez").status, 200);
    };
    let service = s.exposed(local_policy(), &[s.a.ready()]);
    within(secs(90), "the Service is served", || {
        call(s.client, Protocol::Tcp, s.node_port(&service)[0]) == "a:caller"
    });

    s.api.patch(&path, &taint("ToBeDeletedByClusterAutoscaler"));
    expect(503);
    s.expect(s.client, s.node_port(&service), "a:caller");
    assert!(http::serves(
        service.health_check_port(s.net.node_ips)[0],
        "/"
    ));
    s.api.patch(&path, &taint("another"));
    expect(200);
    s.api
        .patch(&path, &json!({"metadata": {"finalizers": ["test/hold"]}}));
    s.api.delete(&path);
    expect(503);

    let metrics = Metrics::parse(&http::get(METRICS, "/metrics").ok());
    let count = |name: &str| {
        metrics.sum(&format!(
            "{}_{name}",
            s.either("ringway", "kubeproxy_proxy")
        ))
    };
    assert!(count("healthz_total{code=200}") >= 2 && count("healthz_total{code=503}") >= 4);
    assert!(count("livez_total{code=200}") >= 3 && count("livez_total{code=503}") == 0);

    // After the Node is deleted, its addresses still serve the clients that come.
    if s.proxy == Proxy::Ringway {
        s.api
            .patch(&path, &json!({"metadata": {"finalizers": null}}));
        s.catch_up();
        expect(503);
        s.expect(s.client, s.node_port(&service), "a:caller");
    }
}
