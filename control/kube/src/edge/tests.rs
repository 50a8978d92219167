//! Tests of the edge role's planner, on objects written as JSON.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Instant;

use ringway_config::load::Sources;
use ringway_config::schema::{Kind, Preference};
use ringway_lb::Protocol;
use ringway_lb::proxy_header::Version;
use serde_json::{Value, from_value, json};

use super::objects::{EdgeNode, LbService};
use super::path::{Path, PathState, Policy};
use super::plan::{HealthPort, Placement, Plan, Planner, Subject};
use crate::annotations::OPENSTACK_PROXY;
use crate::tests::fixtures::*;
use crate::warning::EventReason;

const VIP: &str = "203.0.113.1";

/// Returns the policy of an edge outside the cluster that has this file.
pub(super) fn policy(file: &str) -> Policy {
    let file = format!("kubernetes = 'edge'\n{file}");
    Policy {
        settings: Sources::default()
            .load(&file.as_bytes().into())
            .unwrap()
            .settings,
        defaults: defaults(),
        own_node: None,
    }
}

/// Plans for a cluster in which `a` is dual stack, `b` has only IPv4, `c` is being deleted and `d`
/// is excluded from load balancers. `a` and `b` have replicas. The Service proxy of `c` is silent,
/// and every host has 203.0.113.9 for itself.
fn plan_by(policy: &Policy, vips: &[&str], patch: Value, endpoints: &[Value]) -> (Path, Plan) {
    let node = |name: &str, ips: &[&str], metadata: Value| {
        let address = |ip| json!({"type": "InternalIP", "address": ip});
        let object = json!({
            "metadata": merge(metadata, json!({"name": name})),
            "status": {"addresses": Vec::from_iter(ips.iter().map(address))},
        });
        (name.to_owned(), from_value::<EdgeNode>(object).unwrap())
    };
    let excluded = json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""});
    let nodes = [
        node("a", &["192.0.2.1", "2001:db8::1"], json!({})),
        node("b", &["192.0.2.2"], json!({})),
        node(
            "c",
            &["192.0.2.3"],
            json!({"deletionTimestamp": "2020-01-01T00:00:00Z"}),
        ),
        node("d", &["192.0.2.4"], json!({"labels": excluded})),
    ];
    let is_silent = policy.own_node.as_deref() == Some("c");
    let planner = Planner {
        policy,
        nodes: &nodes.into(),
        replicas: &["a", "b"].map(|name| (name.to_owned(), true)).into(),
        host_addresses: &[[203, 0, 113, 9].into()].into(),
        capturable: &[Protocol::Tcp],
        health_port: HealthPort {
            is_on_loopback: false,
            has_passed: true,
            is_silent,
            is_overdue: is_silent,
        },
    };
    let LbService { service, fields } = &load_balancer(patch);
    let slices = &[slice(endpoints)];
    let subject = Subject {
        service,
        fields,
        slices,
        is_node_silent: is_silent,
    };
    let placement = Placement {
        addresses: &Vec::from_iter(vips.iter().map(|ip| ip.parse::<IpAddr>().unwrap())),
        path: &PathState::new(planner.fit(subject), Instant::now()),
        captured: &HashSet::new(),
        is_announced: true,
    };
    (placement.path.current(), planner.plan(subject, &placement))
}

fn plan_on(vips: &[&str], patch: Value, endpoints: &[Value]) -> Plan {
    plan_by(
        &policy("address_pool = '203.0.113.0/24'"),
        vips,
        patch,
        endpoints,
    )
    .1
}

fn plan(patch: Value, endpoints: &[Value]) -> Plan {
    plan_on(&[VIP], patch, endpoints)
}

fn load_balancer(patch: Value) -> LbService {
    let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30080}]});
    service(merge(json!({"spec": spec}), patch))
}

fn annotated(name: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {name: value}}})
}

fn probe(plan: &Plan) -> Option<(Kind, Option<u16>)> {
    let check = pool(&plan.resources, "").health.as_ref()?;
    Some((check.kind, check.port.0))
}

#[test]
fn a_node_port_is_served_by_the_usable_nodes() {
    let plan = plan(json!({}), &[ready("10.1.0.5", "a")]);
    assert_eq!(addresses(&plan.resources), ["tcp://203.0.113.1:80"]);
    assert_eq!(
        backends(&plan.resources, ""),
        [
            "192.0.2.1:30080*1",
            "192.0.2.2:30080*1",
            "192.0.2.3:30080*0"
        ]
    );
    assert_eq!(probe(&plan), Some((Kind::Http, Some(10256))));
    assert_eq!(plan.warnings, []);
}

#[test]
fn a_port_without_a_node_port_is_served_by_pods_outside_the_address_pool() {
    let endpoints = [
        ready("10.1.0.5", "a"),
        terminating("10.2.0.5", "b"),
        ready("203.0.113.2", "b"),
    ];
    let plan = plan(json!({"spec": {"ports": [{"port": 80}]}}), &endpoints);
    assert_eq!(
        backends(&plan.resources, ""),
        ["10.1.0.5:8080*1", "10.2.0.5:8080*0"]
    );
    assert_eq!(probe(&plan), None);
}

#[test]
fn a_local_policy_probes_the_health_check_port_and_weighs_nodes_by_ready_pods() {
    let patch = json!({"spec": {"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}});
    let endpoints = [
        ready("10.1.0.5", "a"),
        ready("10.1.0.6", "a"),
        terminating("10.2.0.5", "b"),
    ];
    let weighted = plan(patch.clone(), &endpoints);
    assert_eq!(probe(&weighted), Some((Kind::Http, Some(31000))));
    assert_eq!(
        backends(&weighted.resources, "")[..2],
        ["192.0.2.1:30080*2", "192.0.2.2:30080*0"]
    );

    // With no ready pod in the slices, the probes alone decide.
    let unweighted = plan(patch, &[]);
    assert_eq!(
        backends(&unweighted.resources, "")[..2],
        ["192.0.2.1:30080*1", "192.0.2.2:30080*1"]
    );
}

#[test]
fn a_health_annotation_may_probe_only_the_services_ports_on_a_node() {
    let own = plan(
        annotated("ringway/health", "{ kind = 'tcp', port = 30080 }"),
        &[],
    );
    assert_eq!(probe(&own), Some((Kind::Tcp, Some(30080))));
    let foreign = plan(
        annotated("ringway/health", "{ kind = 'tcp', port = 22 }"),
        &[],
    );
    assert_eq!(probe(&foreign), Some((Kind::Http, Some(10256))));
    assert_eq!(reasons(&foreign.warnings), [EventReason::InvalidAnnotation]);
}

#[test]
fn each_vip_reaches_the_nodes_of_its_family_with_the_services_affinity() {
    let patch = json!({"spec": {"sessionAffinity": "ClientIP"}});
    let plan = plan_on(&[VIP, "2001:db8:1::1"], patch, &[]);
    assert_eq!(
        addresses(&plan.resources),
        ["tcp://203.0.113.1:80", "tcp://[2001:db8:1::1]:80"]
    );
    assert_eq!(
        backends(&plan.resources, "/ipv6"),
        ["[2001:db8::1]:30080*1"]
    );
    assert!(pool(&plan.resources, "/ipv6").sticky.is_some());
}

#[test]
fn source_ranges_and_the_allow_annotation_must_both_admit_a_client() {
    let ranges = annotated(
        "service.beta.kubernetes.io/load-balancer-source-ranges",
        "10.0.0.0/8, 198.51.100.0/24",
    );
    let plan = plan(
        merge(ranges, annotated("ringway/allow", "10.5.0.0/16")),
        &[],
    );
    assert_eq!(
        listener(&plan.resources, "").allow.0,
        Some(vec!["10.5.0.0/16".parse().unwrap()])
    );
}

#[test]
fn openstacks_annotation_yields_to_ours_and_is_named_in_warnings() {
    let header = |patch| listener(&plan(patch, &[]).resources, "").send_proxy;
    let openstack = annotated(OPENSTACK_PROXY, "True");
    assert_eq!(header(openstack.clone()), Some(Version::V1));
    assert_eq!(
        header(merge(openstack, annotated("ringway/send-proxy", "v2"))),
        Some(Version::V2)
    );
    let message = &plan(annotated(OPENSTACK_PROXY, "v3"), &[]).warnings[0].message;
    assert!(
        message.starts_with(&format!("{OPENSTACK_PROXY} is ignored: \"v3\"")),
        "{message}"
    );
}

#[test]
fn nothing_is_served_without_a_vip_or_on_sctp() {
    assert!(plan_on(&[], json!({}), &[]).resources.listeners.is_empty());
    let ports = json!([{"name": "a", "port": 80}, {"name": "b", "port": 81, "protocol": "SCTP"}]);
    let plan = plan(json!({"spec": {"ports": ports}}), &[]);
    assert_eq!(addresses(&plan.resources), ["tcp://203.0.113.1:80"]);
    assert_eq!(reasons(&plan.warnings), [EventReason::UnsupportedProtocol]);
}

#[test]
fn an_unusable_service_gets_no_first_address() {
    let blocker = |protocol, patch| {
        let ports = json!({"spec": {"ports": [{"port": 80, "protocol": protocol}]}});
        let warning = load_balancer(merge(ports, patch)).allocation_blocker(&defaults());
        warning.map(|warning| warning.reason)
    };
    let send_proxy = || annotated("ringway/send-proxy", "v2");
    assert_eq!(
        blocker("SCTP", json!({})),
        Some(EventReason::UnsupportedProtocol)
    );
    assert_eq!(
        blocker("UDP", send_proxy()),
        Some(EventReason::ProxyProtocolUnusable)
    );
    assert_eq!(blocker("UDP", json!({})), None);
    assert_eq!(blocker("TCP", send_proxy()), None);
}

#[test]
fn a_service_is_left_to_a_fitting_node_unless_something_needs_the_proxy() {
    let path = |file: &str, node: &str, patch, endpoints: &[Value]| {
        let policy = Policy {
            own_node: Some(node.to_owned()),
            ..policy(&format!("address_pool = '203.0.113.0/24'\n{file}"))
        };
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": VIP}]}}});
        plan_by(&policy, &[VIP], merge(status, patch), endpoints).0
    };
    let [l2, route] = ["announce = 'l2'", "announce = 'route'"];
    assert_eq!(path(l2, "a", json!({}), &[]), Path::Node);
    assert_eq!(path(l2, "d", json!({}), &[]), Path::Fallback);
    for key in ["edge_path = 'proxy'", "access_log = '-'", "notrack = true"] {
        assert_eq!(
            path(&format!("{l2}\n{key}"), "a", json!({}), &[]),
            Path::Proxy
        );
    }
    assert_eq!(path("", "a", json!({}), &[]), Path::Proxy);
    for (name, value) in [
        ("ringway/send-proxy", "v2"),
        ("ringway/deny", "10.0.0.0/8"),
        (
            "service.beta.kubernetes.io/load-balancer-source-ranges",
            "10.0.0.0/8",
        ),
    ] {
        assert_eq!(path(l2, "a", annotated(name, value), &[]), Path::Proxy);
    }

    let local = || json!({"spec": {"externalTrafficPolicy": "Local"}});
    let old = || terminating("10.1.0.5", "a");
    for (file, endpoints, expected) in [
        (l2, vec![ready("10.1.0.5", "a")], Path::Node),
        (l2, vec![old()], Path::Node),
        (l2, vec![old(), ready("10.2.0.5", "b")], Path::Fallback),
        (route, vec![old(), ready("10.2.0.5", "b")], Path::Standby),
        (route, vec![ready("10.3.0.5", "c")], Path::Fallback),
    ] {
        assert_eq!(
            path(file, "a", local(), &endpoints),
            expected,
            "{endpoints:?}"
        );
    }
}

#[test]
fn what_a_proxy_cannot_give_is_reported() {
    let spec = json!({"spec": {"externalTrafficPolicy": "Local", "sessionAffinity": "ClientIP"}});
    assert_eq!(
        reasons(&plan(spec.clone(), &[]).warnings),
        [
            EventReason::ClientAddressHidden,
            EventReason::AffinityLimited
        ]
    );
    let to_pods = merge(spec, json!({"spec": {"ports": [{"port": 80}]}}));
    let plan = plan(merge(to_pods, annotated("ringway/send-proxy", "v2")), &[]);
    assert_eq!(plan.warnings, []);
}

/// Plans on a node, for a Service that is left to the nodes and has a pod on `a`.
fn plan_on_node(node: &str, announce: &str, vip: &str, patch: Value) -> (Path, Plan) {
    let policy = Policy {
        own_node: Some(node.to_owned()),
        ..policy(&format!(
            "address_pool = '203.0.113.0/24'\nannounce = '{announce}'"
        ))
    };
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": vip}]}}});
    plan_by(
        &policy,
        &[vip],
        merge(status, patch),
        &[ready("10.1.0.5", "a")],
    )
}

#[test]
fn a_hosts_address_is_reported_and_a_nodes_is_not_announced() {
    for (vip, is_announced) in [
        ("192.0.2.1", false),
        ("192.0.2.2", false),
        ("203.0.113.9", true),
    ] {
        let (_, plan) = plan_on_node("a", "route", vip, json!({}));
        let listener = listener(&plan.resources, "");
        assert_eq!(
            (listener.announce.is_some(), listener.captured),
            (is_announced, false)
        );
        assert_eq!(reasons(&plan.warnings), [EventReason::AddressOfHost]);
    }
}

#[test]
fn a_node_whose_service_proxy_is_silent_gives_way() {
    for (node, announce, expected) in [
        ("a", "l2", Preference::High),
        ("c", "l2", Preference::Low),
        ("c", "route", Preference::Withheld),
    ] {
        let (_, plan) = plan_on_node(node, announce, VIP, json!({}));
        assert_eq!(listener(&plan.resources, "").preference, expected);
        let is_reported = reasons(&plan.warnings) == [EventReason::ServiceProxySilent];
        assert_eq!(is_reported, node == "c");
    }
}

#[test]
fn a_pool_without_a_usable_node_is_reported() {
    let local = json!({"spec": {"externalTrafficPolicy": "Local"}});
    let plan = plan(local, &[ready("10.4.0.5", "d")]);
    let warning = plan.warnings.last().unwrap();
    assert_eq!(warning.reason, EventReason::NoHealthyBackend);
    assert!(warning.message.contains("lacks the ready pod"));
}
