//! Tests of the node role's planner, on objects written as JSON.

use ringway_config::schema::{Listener, Mode, ServicePath};
use ringway_host::Transport;
use serde_json::{Value, from_value, json};

use super::capture::SetEntry;
use super::frontends::{Claims, Frontend};
use super::host_scan::HostScan;
use super::info::{NodeInfo, Privileges};
use super::path::{Path, PathChoice};
use super::plan::{Plan, Planner};
use crate::objects::Service;
use crate::tests::fixtures::*;
use crate::warning::{EventReason, Warning};

const LOCAL_POD: &str = "10.1.0.5";
const REMOTE_POD: &str = "10.2.0.5";
const HOST: &str = "192.0.2.1";
const EXTERNAL_CLIENT: &str = "198.51.100.7";

/// The dual-stack node `here`, in zone `a`.
fn node(keys: &[(&str, &str)], privileges: Privileges) -> NodeInfo {
    let ips = [HOST, "2001:db8::1"];
    let object = json!({
        "metadata": {"name": "here", "labels": {"topology.kubernetes.io/zone": "a"}},
        "spec": {"podCIDRs": ["10.1.0.0/24", "fd01::/64"]},
        "status": {"addresses": ips.map(|ip| json!({"type": "InternalIP", "address": ip}))},
    });
    let scan = HostScan {
        addresses: ips.map(|ip| ip.parse().unwrap()).into(),
        ..HostScan::default()
    };
    NodeInfo::new(
        &settings(keys),
        &from_value(object).unwrap(),
        &scan,
        privileges,
        PathChoice::default(),
    )
}

fn plan_with(node: &NodeInfo, claims: &Claims, service: &Service, endpoints: &[Value]) -> Plan {
    let defaults = &defaults();
    Planner {
        node,
        defaults,
        claims,
    }
    .plan(service, &[slice(endpoints)], false)
}

fn plan_on(node: &NodeInfo, patch: Value, endpoints: &[Value]) -> Plan {
    let service: Service = service(patch);
    let mut claims = Claims::default();
    claims.update_claims(&service.id, Some(&service), node);
    plan_with(node, &claims, &service, endpoints)
}

fn plan(patch: Value, endpoints: &[Value]) -> Plan {
    plan_on(&node(&[], Privileges::All), patch, endpoints)
}

fn two_pods() -> [Value; 2] {
    [ready(LOCAL_POD, "here"), ready(REMOTE_POD, "there")]
}

/// A patch for a Service with the NodePort 30080 and the VIP 203.0.113.1.
fn load_balancer(spec: Value) -> Value {
    let base = json!({"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30080}]});
    json!({
        "spec": merge(base, spec),
        "status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.1"}]}},
    })
}

fn tcp(address: &str) -> Frontend {
    Frontend {
        protocol: Transport::Tcp,
        address: address.parse().unwrap(),
    }
}

/// The pool and the mode that a client gets.
fn route<'a>(listener: &'a Listener, client: &str) -> (&'a str, Mode) {
    let mut overrides = listener.source_overrides.iter();
    match overrides.find(|it| it.peers.contains(client.parse().unwrap())) {
        Some(found) => (&found.pool, found.mode),
        None => (&listener.pool, listener.mode),
    }
}

#[test]
fn a_cluster_ip_is_captured_and_preserves_only_the_addresses_of_pods() {
    let plan = plan(json!({}), &two_pods());
    assert_eq!(addresses(&plan.resources), ["tcp://10.96.0.1:80"]);
    assert_eq!(
        backends(&plan.resources, ""),
        ["10.1.0.5:8080*1", "10.2.0.5:8080*1"]
    );
    assert!(
        plan.set_entries
            .contains(&SetEntry::Captured(tcp("10.96.0.1:80")))
    );
    let listener = listener(&plan.resources, "");
    assert_eq!(route(listener, LOCAL_POD).1, Mode::Transparent);
    assert_eq!(route(listener, EXTERNAL_CLIENT).1, Mode::Proxy);
    assert_eq!(plan.warnings, []);
}

#[test]
fn masquerade_all_and_proxy_headers_masquerade_pods_too() {
    let masquerading = node(&[("masquerade_all", "true")], Privileges::All);
    let annotations = json!({"ringway/accept-proxy-from": "10.0.0.0/8"});
    for plan in [
        plan_on(&masquerading, json!({}), &two_pods()),
        plan(
            json!({"metadata": {"annotations": annotations}}),
            &two_pods(),
        ),
    ] {
        assert_eq!(
            route(listener(&plan.resources, ""), LOCAL_POD).1,
            Mode::Proxy
        );
    }
}

#[test]
fn an_endpoint_outside_the_cluster_is_masqueraded() {
    let endpoints = [
        ready(REMOTE_POD, "there"),
        json!({"addresses": ["198.51.100.9"]}),
    ];
    let plan = plan(json!({}), &endpoints);
    let for_pods = &listener(&plan.resources, "").source_overrides[0];
    assert_eq!(
        for_pods.masquerade_backends,
        ["198.51.100.9/32".parse().unwrap()]
    );
}

#[test]
fn a_local_internal_policy_uses_this_nodes_pods_or_refuses() {
    let patch = json!({"spec": {"internalTrafficPolicy": "Local"}});
    let served = plan(patch.clone(), &two_pods());
    assert_eq!(
        route(listener(&served.resources, ""), LOCAL_POD).0,
        "ns/web:80/local"
    );
    assert_eq!(backends(&served.resources, "/local"), ["10.1.0.5:8080*1"]);

    let refused = plan(patch, &[ready(REMOTE_POD, "there")]);
    let cluster_ip = SetEntry::ClusterIp("10.96.0.1".parse().unwrap());
    assert_eq!(
        refused.set_entries,
        [cluster_ip, SetEntry::Closed(tcp("10.96.0.1:80"))].into()
    );
}

#[test]
fn a_node_port_is_bound_and_masquerades_to_any_pod() {
    let plan = plan(load_balancer(json!({})), &two_pods());
    let listener = listener(&plan.resources, "/node-port");
    assert!(!listener.captured);
    assert!(
        plan.set_entries
            .contains(&SetEntry::Bound(tcp("192.0.2.1:30080")))
    );
    for client in [EXTERNAL_CLIENT, LOCAL_POD] {
        assert_eq!(route(listener, client), ("ns/web:80", Mode::Proxy));
    }
}

#[test]
fn a_local_external_policy_binds_only_external_clients_to_this_node() {
    let plan = plan(
        load_balancer(json!({"externalTrafficPolicy": "Local"})),
        &two_pods(),
    );
    for suffix in ["/node-port", "/load-balancer"] {
        let listener = listener(&plan.resources, suffix);
        assert_eq!(
            route(listener, EXTERNAL_CLIENT),
            ("ns/web:80/local", Mode::Transparent)
        );
        assert_eq!(route(listener, LOCAL_POD), ("ns/web:80", Mode::Transparent));
        assert_eq!(route(listener, HOST), ("ns/web:80", Mode::Proxy));
    }
    assert_eq!(plan.local_ready_ips, [LOCAL_POD.parse().unwrap()].into());
}

#[test]
fn terminating_endpoints_get_new_clients_only_if_none_in_scope_is_ready() {
    let stopped =
        json!({"addresses": ["10.2.0.6"], "conditions": {"ready": false, "serving": false}});
    let endpoints = [
        terminating(LOCAL_POD, "here"),
        ready(REMOTE_POD, "there"),
        stopped,
    ];
    let plan = plan(
        load_balancer(json!({"externalTrafficPolicy": "Local"})),
        &endpoints,
    );
    assert_eq!(
        backends(&plan.resources, ""),
        ["10.1.0.5:8080*0", "10.2.0.5:8080*1"]
    );
    assert_eq!(backends(&plan.resources, "/local"), ["10.1.0.5:8080*1"]);
    assert!(plan.local_ready_ips.is_empty());
}

#[test]
fn zone_hints_count_only_if_every_ready_endpoint_has_one() {
    let hinted = |ip, zone| {
        merge(
            ready(ip, "there"),
            json!({"hints": {"forZones": [{"name": zone}]}}),
        )
    };
    let all = plan(
        json!({}),
        &[hinted("10.2.0.5", "a"), hinted("10.2.0.6", "b")],
    );
    assert_eq!(
        backends(&all.resources, ""),
        ["10.2.0.5:8080*1", "10.2.0.6:8080*0"]
    );
    let some = plan(
        json!({}),
        &[hinted("10.2.0.5", "a"), ready("10.2.0.6", "there")],
    );
    assert_eq!(
        backends(&some.resources, ""),
        ["10.2.0.5:8080*1", "10.2.0.6:8080*1"]
    );
}

#[test]
fn each_family_has_its_own_listeners_and_pool() {
    let patch = load_balancer(json!({"clusterIPs": ["10.96.0.1", "fd96::1"]}));
    let plan = plan(patch, &[ready(LOCAL_POD, "here"), ready("fd01::5", "here")]);
    assert_eq!(
        addresses(&plan.resources),
        [
            "tcp://10.96.0.1:80",
            "tcp://[fd96::1]:80",
            "tcp://203.0.113.1:80",
            "tcp://192.0.2.1:30080",
            "tcp://[2001:db8::1]:30080"
        ]
    );
    assert_eq!(backends(&plan.resources, ""), ["10.1.0.5:8080*1"]);
    assert_eq!(backends(&plan.resources, "/ipv6"), ["[fd01::5]:8080*1"]);
}

#[test]
fn client_ip_affinity_lasts_three_hours_unless_configured() {
    let seconds = |spec| {
        let plan = plan(json!({"spec": spec}), &two_pods());
        pool(&plan.resources, "").sticky.map(|it| it.as_secs())
    };
    assert_eq!(seconds(json!({})), None);
    assert_eq!(
        seconds(json!({"sessionAffinity": "ClientIP"})),
        Some(10_800)
    );
    let config = json!({"clientIP": {"timeoutSeconds": 60}});
    assert_eq!(
        seconds(json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": config})),
        Some(60)
    );
}

#[test]
fn source_ranges_restrict_only_the_load_balancers_vip() {
    let spec = json!({"loadBalancerSourceRanges": [" 198.51.100.0/24", "nonsense"]});
    let plan = plan(load_balancer(spec), &two_pods());
    let allow = |suffix| listener(&plan.resources, suffix).allow.0.clone();
    assert_eq!(
        allow("/load-balancer"),
        Some(vec!["198.51.100.0/24".parse().unwrap()])
    );
    assert_eq!(allow("/node-port"), None);
    assert_eq!(allow(""), None);
    assert_eq!(reasons(&plan.warnings), [EventReason::InvalidSourceRange]);
}

#[test]
fn a_contested_address_goes_to_its_cluster_ip_and_otherwise_to_the_older_service() {
    let node = node(&[], Privileges::All);
    let older: Service = service(json!({
        "metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"},
        "spec": {"externalIPs": ["10.96.0.2", "203.0.113.9"]},
    }));
    let newer: Service = service(json!({
        "metadata": {"name": "api", "creationTimestamp": "2021-01-01T00:00:00Z"},
        "spec": {"clusterIPs": ["10.96.0.2"], "externalIPs": ["203.0.113.9"]},
    }));
    for order in [[&older, &newer], [&newer, &older]] {
        let mut claims = Claims::default();
        for service in order {
            claims.update_claims(&service.id, Some(service), &node);
        }
        let plan = plan_with(&node, &claims, &older, &two_pods());
        assert_eq!(
            addresses(&plan.resources),
            ["tcp://10.96.0.1:80", "tcp://203.0.113.9:80"]
        );
        let plan = plan_with(&node, &claims, &newer, &two_pods());
        assert_eq!(addresses(&plan.resources), ["tcp://10.96.0.2:80"]);
        assert_eq!(reasons(&plan.warnings), [EventReason::PortUnavailable]);

        assert!(
            claims
                .update_claims(&older.id, None, &node)
                .contains(&newer.id)
        );
        let plan = plan_with(&node, &claims, &newer, &two_pods());
        assert_eq!(
            addresses(&plan.resources),
            ["tcp://10.96.0.2:80", "tcp://203.0.113.9:80"]
        );
    }
}

#[test]
fn an_endpoint_that_is_our_own_node_port_is_left_out() {
    let patch = json!({"spec": {"ports": [{"port": 80, "nodePort": 8080}]}});
    let plan = plan(patch, &[ready(HOST, "here"), ready(LOCAL_POD, "here")]);
    assert_eq!(backends(&plan.resources, ""), ["10.1.0.5:8080*1"]);
    assert_eq!(reasons(&plan.warnings), [EventReason::EndpointLoop]);
}

#[test]
fn the_kernel_path_keeps_an_endpoint_on_our_own_node_port() {
    let patch = json!({"spec": {"ports": [{"port": 80, "nodePort": 8080}]}});
    let plan = plan_on(&filtered_node(false), patch, &[ready(HOST, "here")]);
    assert_eq!(backends(&plan.resources, ""), ["192.0.2.1:8080*1"]);
    assert_eq!(plan.warnings, []);
}

#[test]
fn without_privileges_only_the_node_port_is_served() {
    let node = node(&[], Privileges::BindOnly("the program nft"));
    let patch = load_balancer(json!({"externalTrafficPolicy": "Local"}));
    let plan = plan_on(&node, patch, &two_pods());
    assert_eq!(addresses(&plan.resources), ["tcp://192.0.2.1:30080"]);
    assert_eq!(listener(&plan.resources, "/node-port").mode, Mode::Proxy);
    assert_eq!(reasons(&plan.warnings), [EventReason::AddressNotServed; 2]);
}

#[test]
fn annotations_are_left_to_an_edge_that_has_claimed_the_service() {
    let sends_header = |claimed| {
        let patch = json!({
            "metadata": {"annotations": {"ringway/send-proxy": "v2"}},
            "status": {"conditions": [{"type": "ringway/EdgeClaimed", "status": claimed}]},
        });
        let plan = plan(merge(load_balancer(json!({})), patch), &two_pods());
        listener(&plan.resources, "/node-port").send_proxy.is_some()
    };
    assert!(sends_header("False"));
    assert!(!sends_header("True"));
}

/// A node in `auto` that has a policy engine, and a firewall too if asked.
fn filtered_node(has_firewall: bool) -> NodeInfo {
    let mut node = node(&[], Privileges::All);
    node.paths.has_policy_engine = true;
    node.paths.has_firewall = has_firewall;
    node
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {format!("ringway/{key}"): value}}})
}

#[test]
fn only_a_key_that_needs_the_proxy_keeps_a_service_on_it() {
    let node = filtered_node(false);
    for (key, value, path) in [
        ("allow", "10.0.0.0/8", Path::Kernel),
        ("deny", "10.0.0.0/8", Path::Kernel),
        ("health", "tcp", Path::Kernel),
        ("slow-start", "10s", Path::Kernel),
        ("retries", "2", Path::Kernel),
        ("retries", "many", Path::Kernel),
        ("udp-replies", "1", Path::Kernel),
        ("failback", "false", Path::Kernel),
        ("retries", "3", Path::Proxy),
        ("send-proxy", "v2", Path::Proxy),
        ("max-connections", "10", Path::Proxy),
        ("balance", "least_connections", Path::Proxy),
    ] {
        let plan = plan_on(&node, annotated(key, value), &two_pods());
        assert_eq!(plan.path, path, "{key}: {value}");
        assert_eq!(
            listener(&plan.resources, "").in_kernel,
            path == Path::Kernel
        );
        assert_eq!(plan.set_entries.is_empty(), path == Path::Kernel);
        let warns = |it: &Warning| it.reason == EventReason::NetworkPolicyNotEnforced;
        assert_eq!(
            plan.warnings.iter().any(warns),
            path == Path::Proxy,
            "{key}"
        );
    }
}

#[test]
fn a_setting_that_needs_the_proxy_is_named_in_both_warnings() {
    let mut node = filtered_node(true);
    node.paths.settings_needing_proxy = vec!["access_log"];
    let plan = plan_on(&node, json!({}), &two_pods());
    assert_eq!(plan.path, Path::Proxy);
    let names_it = |warning: &&Warning| warning.message.contains("access_log");
    assert_eq!(plan.warnings.iter().filter(names_it).count(), 2);
}

#[test]
fn the_kernel_path_by_choice_drops_what_needs_the_proxy() {
    let mut node = node(&[], Privileges::All);
    node.paths.setting = ServicePath::Kernel;
    let patch = merge(
        annotated("send-proxy", "v2"),
        annotated("deny", "10.0.0.0/8"),
    );
    let plan = plan_on(&node, patch, &two_pods());
    let listener = listener(&plan.resources, "");
    assert!(listener.send_proxy.is_none() && listener.deny.len() == 1);
    assert!(matches!(&plan.warnings[..], [only] if only.reason == EventReason::ProxyRequired));
}

#[test]
fn an_endpoint_that_the_overlay_does_not_reach_is_masqueraded() {
    let scan = HostScan {
        overlay_networks: vec!["10.2.0.0/16".parse().unwrap()],
        ..HostScan::default()
    };
    let object = from_value(json!({"spec": {"podCIDRs": ["10.1.0.0/24"]}})).unwrap();
    let node = NodeInfo::new(
        &settings(&[]),
        &object,
        &scan,
        Privileges::All,
        PathChoice::default(),
    );
    let endpoints = [ready(REMOTE_POD, "there"), ready("192.0.2.2", "there")];
    let plan = plan_on(&node, json!({}), &endpoints);
    let for_pods = &listener(&plan.resources, "").source_overrides[0];
    assert_eq!(
        for_pods.masquerade_backends,
        ["192.0.2.2/32".parse().unwrap()]
    );
}
