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
    a_cache_that_binds_a_cluster_ip_on_the_node_gets_its_clients,
    a_host_network_endpoint_beyond_an_overlay_is_reached,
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

/// NodeLocal DNSCache adds the address to a device of its own, exempts it from conntrack, and binds
/// it. The Service's other ports are not the cache's.
fn a_cache_that_binds_a_cluster_ip_on_the_node_gets_its_clients(s: &Fixture<'_>) {
    let mut ports = KubeService::ports(53);
    let metrics = json!({"name": "metrics", "protocol": "TCP", "port": 9153});
    ports.as_array_mut().unwrap().push(metrics);
    let service = s.service(json!({"spec": {"ports": ports}}), &[s.a.ready()]);
    let target = json!([{"name": "metrics", "protocol": "TCP", "port": TARGET_PORTS[0]}]);
    service.set_slice("metrics", target, &[s.b.ready()]);
    let fronts = service.cluster_ip();
    let callers = [s.pod, &s.net.bridged.caller.host, s.node];
    s.expect(s.pod, fronts, "a:caller");

    let [v4, v6] = fronts.map(|front| front.ip());
    s.node.ip("link add nodelocaldns up type bridge");
    s.node.ip(&format!("address add {v4} dev nodelocaldns"));
    s.node
        .ip(&format!("address add {v6} dev nodelocaldns nodad"));
    let to_cache = format!("ip daddr {v4} th dport 53 notrack; ip6 daddr {v6} th dport 53 notrack");
    s.node.nft(&format!(
        "table inet cache {{ \
           chain prerouting {{ type filter hook prerouting priority raw; {to_cache}; }}; \
           chain output {{ type filter hook output priority raw; {to_cache}; \
             ip saddr {v4} th sport 53 notrack; ip6 saddr {v6} th sport 53 notrack; }}; }}"
    ));
    let _cache = fronts.map(|front| serve_as_pod(s.node, "cache".into(), front));
    for from in callers {
        s.expect(from, fronts, "cache:caller");
    }
    let metrics = fronts.map(|front| SocketAddr::new(front.ip(), 9153));
    s.expect_over(Protocol::Tcp, s.pod, &metrics, "b:caller");

    // The cache also answers while the Service has no endpoints.
    service.set_endpoints(&[]);
    s.catch_up();
    for from in callers {
        s.expect(from, fronts, "cache:caller");
    }
    service.delete();
    s.node.nft("delete table inet cache");
    s.node.ip("link delete nodelocaldns");
}

/// The other node routes our pods into VXLAN, so its reverse path check drops a packet from a pod's
/// address that comes over the plain link.
fn a_host_network_endpoint_beyond_an_overlay_is_reached(s: &Fixture<'_>) {
    let other = Host::alone();
    let link = s.node.link_to(&other);
    let [near, far] = [link.near[0], link.far[0]];
    for (host, own, peer, pods) in [
        (s.node, near, far, "10.244.2.0/23"),
        (&other, far, near, "10.244.1.0/24"),
    ] {
        host.ip(&format!(
            "link add flannel.1 up type vxlan id 1 dstport 8472 local {own} remote {peer}"
        ));
        host.ip(&format!("route add {pods} dev flannel.1"));
    }
    other.sysctl("net.ipv4.conf.all.rp_filter", "1");
    let _server = serve_as_pod(&other, "host".into(), SocketAddr::new(far, TARGET_PORTS[0]));
    let on_host = Endpoint::at(link.far).with(json!({"nodeName": "node-3"}));
    let service = s.service(json!({}), &[on_host, s.r.ready()]);
    for protocol in Protocol::BOTH {
        s.expect_over(
            protocol,
            s.pod,
            &service.cluster_ip()[..1],
            "host:node r:caller",
        );
    }
    service.delete();
    s.node.ip("link delete flannel.1");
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
    if s.proxy != Proxy::KubeProxy {
        s.api
            .patch(&path, &json!({"metadata": {"finalizers": null}}));
        s.catch_up();
        expect(503);
        s.expect(s.client, s.node_port(&service), "a:caller");
    }
}
