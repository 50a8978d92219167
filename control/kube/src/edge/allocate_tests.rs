//! Tests of the allocator, on objects written as JSON.

use std::collections::HashSet;
use std::net::IpAddr;

use serde_json::{Value, from_value, json};

use super::allocate::{Allocation, Allocator};
use super::claim::Claim;
use super::objects::LbService;
use super::ownership::Owner;
use super::roster::{OtherEdge, Ranges};
use super::status::StatusBuilder;
use super::tests::policy;
use crate::objects::EDGE_CONDITION;
use crate::tests::fixtures::merge;

const SMALL: &str = "address_pool = '192.0.2.1-192.0.2.3'";
const FIRST_RELEASE: &str = "The edge role serves this Service and applies its annotations";
const THEIRS: &str = "[address_pools.theirs]\naddresses = '192.0.2.7-192.0.2.9'";
const NAMED: &str = "
    [address_pools.any]
    addresses = '192.0.2.0/30'
    [address_pools.both]
    addresses = '192.0.2.40,2001:db8::40'
    [address_pools.reserved]
    addresses = '192.0.2.10'
    auto_assign = false
    [address_pools.shop]
    addresses = '192.0.2.20'
    namespaces = ['shop']
    [address_pools.web]
    addresses = '192.0.2.30'
    service_selector = ['tier in (web,front)', { app = 'web' }]
    priority = 1";

/// Allocates for Services from the oldest to the youngest. Returns the last byte of each address,
/// and the reasons of the warnings.
fn allocate(file: &str, patches: &[Value], reserved: &[(&str, u8)]) -> Vec<String> {
    allocate_as(file, patches, reserved, &[], false)
}

fn allocate_as(
    file: &str,
    patches: &[Value],
    reserved: &[(&str, u8)],
    others: &[OtherEdge],
    follows_first_release: bool,
) -> Vec<String> {
    let lb_services: Vec<LbService> = patches.iter().zip('a'..).map(lb_service).collect();
    let reservation = |&(key, last): &(&str, u8)| (key.to_owned(), [ip(last)].into());
    let policy = &policy(&format!("claim_classless = true\n{file}"));
    let allocator = Allocator {
        policy,
        owner: &Owner {
            name: "ours",
            pools: &policy.settings.address_pools,
            others,
            follows_first_release,
        },
        node_addresses: &HashSet::new(),
    };
    let describe = |allocation: &Allocation<'_>| {
        let addresses = allocation.addresses.iter().flatten();
        let addresses = addresses.map(|ip| ip.to_string().replace("192.0.2.", ""));
        let reasons = allocation
            .warnings
            .iter()
            .map(|it| format!("{:?}", it.reason));
        let loss = allocation.losses.iter().map(|_| "changed".to_owned());
        Vec::from_iter(addresses.chain(reasons).chain(loss)).join(" ")
    };
    let mut allocations =
        allocator.allocate(&lb_services, &reserved.iter().map(reservation).collect());
    allocations.sort_by_key(|allocation| allocation.lb_service.service.id.parts().1);
    allocations.iter().map(describe).collect()
}

fn lb_service((patch, name): (&Value, char)) -> LbService {
    let object = json!({
        "metadata": {"name": name, "uid": name, "resourceVersion": "7"},
        "spec": {"type": "LoadBalancer", "clusterIPs": ["10.96.0.9"], "ports": [{"port": 80}]},
    });
    from_value(merge(object, patch.clone())).unwrap()
}

fn ip(last: u8) -> IpAddr {
    [192, 0, 2, last].into()
}

fn plain() -> Value {
    json!({})
}

fn has(last: u8) -> Value {
    json!({"status": {"loadBalancer": {"ingress": [{"ip": ip(last)}]}}})
}

fn given(last: u8, message: &str) -> Value {
    let condition = json!({"type": EDGE_CONDITION, "status": "True", "message": message});
    merge(has(last), json!({"status": {"conditions": [condition]}}))
}

/// Returns the status that an edge with the pools of [`THEIRS`] writes.
fn given_by(edge: &str, last: u8) -> Value {
    let pools = &policy(THEIRS).settings.address_pools;
    given(last, &Claim::message(edge, &[ip(last)], pools))
}

fn asks(last: u8) -> Value {
    json!({"spec": {"loadBalancerIP": ip(last)}})
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {format!("metallb.io/{key}"): value}}})
}

fn sharing(key: &str, port: u16) -> Value {
    let ports = json!({"spec": {"ports": [{"port": port}]}});
    merge(annotated("allow-shared-ip", key), ports)
}

#[test]
fn statuses_and_requests_come_before_older_services() {
    let pinned =
        json!({"metadata": {"annotations": {"metallb.universe.tf/loadBalancerIPs": " 192.0.2.2"}}});
    for request in [asks(2), pinned] {
        assert_eq!(
            allocate(SMALL, &[plain(), plain(), has(1), request], &[]),
            ["3", "AddressPoolExhausted", "1", "2"]
        );
    }
    let asking = annotated("address-pool", "default");
    assert_eq!(
        allocate(SMALL, &[plain(), has(1), has(2), asking], &[]),
        ["AddressPoolExhausted", "1", "2", "3"]
    );
}

#[test]
fn another_writers_reservation_holds_until_its_service_changes() {
    let services = [plain(), plain()];
    assert_eq!(allocate(SMALL, &services, &[("b@7", 1)]), ["2", "1"]);
    assert_eq!(allocate(SMALL, &services, &[("b@6", 1)]), ["1", "2"]);
}

#[test]
fn a_bad_request_costs_no_address_and_a_left_one_is_not_reused_at_once() {
    for request in [
        asks(9),
        annotated("address-pool", "other"),
        annotated("loadBalancerIPs", "192.0.2.1,192.0.2.3"),
        annotated("loadBalancerIPs", "one"),
        merge(annotated("loadBalancerIPs", "192.0.2.1"), asks(9)),
    ] {
        let services = [merge(request, has(1)), merge(asks(3), has(2)), asks(2)];
        assert_eq!(
            allocate(SMALL, &services, &[]),
            ["1 AddressUnavailable", "3 changed", "AddressUnavailable"]
        );
    }
}

#[test]
fn only_an_address_that_this_edge_gave_is_replaced() {
    let services = [
        given_by("ours", 7),
        given(8, FIRST_RELEASE),
        given_by("theirs", 9),
        has(10),
        merge(given_by("ours", 3), has(11)),
    ];
    assert_eq!(
        allocate(SMALL, &services, &[]),
        ["1 changed", "", "", "AddressNotServed", "AddressNotServed"]
    );
    assert_eq!(
        allocate_as(SMALL, &services[1..2], &[], &[], true),
        ["1 changed"]
    );
    for (is_running, expected) in [(true, ""), (false, "AddressNotServed")] {
        let ranges = Ranges::of(&policy(THEIRS).settings.address_pools);
        let others = [OtherEdge { ranges, is_running }];
        assert_eq!(
            allocate_as(SMALL, &services[..1], &[], &others, false),
            [expected]
        );
    }
    assert_eq!(allocate(SMALL, &[has(1), has(1)], &[]), ["1", "2 changed"]);
}

#[test]
fn sharing_takes_one_key_other_ports_and_the_same_nodes() {
    let local = |app, port| {
        let spec = json!({"externalTrafficPolicy": "Local", "selector": {"app": app}});
        merge(sharing("dns", port), json!({"spec": spec}))
    };
    let udp = json!({"spec": {"ports": [{"port": 53, "protocol": "UDP"}]}});
    for (first, second, is_shared) in [
        (sharing("dns", 53), merge(sharing("dns", 53), udp), true),
        (local("a", 53), local("a", 54), true),
        (sharing("dns", 53), sharing("dns", 53), false),
        (sharing("dns", 53), sharing("web", 54), false),
        (sharing("", 53), sharing("", 54), false),
        (plain(), sharing("dns", 54), false),
        (local("a", 53), local("b", 54), false),
        (local("a", 53), sharing("dns", 54), false),
    ] {
        let outcome = |patch| {
            let services = [merge(first.clone(), has(2)), merge(second.clone(), patch)];
            allocate(SMALL, &services, &[]).remove(1)
        };
        let expected = if is_shared {
            ["2"; 3]
        } else {
            ["1", "1 changed", "AddressUnavailable"]
        };
        assert_eq!(
            [plain(), has(2), asks(2)].map(outcome),
            expected,
            "{second}"
        );
    }
}

#[test]
fn a_pool_is_chosen_by_name_priority_and_restriction() {
    let in_shop = json!({"metadata": {"namespace": "shop"}});
    let labelled = |labels| json!({"metadata": {"labels": labels}});
    let dual = |policy| json!({"spec": {"ipFamilyPolicy": policy, "clusterIPs": ["10.96.0.9", "fd00::9"]}});
    for (patch, expected) in [
        (plain(), "1"),
        (has(0), "0"),
        (asks(0), "AddressUnavailable"),
        (asks(10), "10"),
        (annotated("address-pool", "reserved"), "10"),
        (
            merge(annotated("address-pool", "reserved"), has(1)),
            "10 changed",
        ),
        (
            merge(annotated("address-pool", "reserved"), asks(1)),
            "AddressUnavailable",
        ),
        (annotated("address-pool", "shop"), "AddressUnavailable"),
        (asks(20), "AddressUnavailable"),
        (has(20), "1 changed"),
        (in_shop.clone(), "20"),
        (merge(in_shop.clone(), has(1)), "1"),
        (merge(in_shop, labelled(json!({"tier": "front"}))), "30"),
        (labelled(json!({"app": "web"})), "30"),
        (dual("PreferDualStack"), "40 2001:db8::40"),
        (merge(dual("PreferDualStack"), has(1)), "1"),
        (merge(dual("RequireDualStack"), has(1)), "1 2001:db8::40"),
    ] {
        assert_eq!(
            allocate(NAMED, std::slice::from_ref(&patch), &[]),
            [expected],
            "{patch}"
        );
    }
}

#[test]
fn the_edited_one_of_two_sharers_loses_the_address() {
    let untouched = merge(sharing("dns", 53), has(2));
    for edit in [
        json!({"spec": {"externalTrafficPolicy": "Local", "selector": {"app": "a"}}}),
        sharing("web", 54),
        sharing("dns", 53),
    ] {
        let edited = merge(merge(sharing("dns", 54), has(2)), edit);
        let edited = merge(edited, json!({"metadata": {"resourceVersion": "10"}}));
        assert_eq!(
            allocate(SMALL, &[edited, untouched.clone()], &[]),
            ["1 changed", "2"]
        );
    }
}

#[test]
fn services_may_swap_addresses_but_lose_none_in_vain() {
    let moving = |from, to| merge(has(from), asks(to));
    let ring = [moving(1, 2), moving(2, 3), moving(3, 1)];
    assert_eq!(allocate(SMALL, &ring, &[]), ["changed"; 3]);
    assert_eq!(
        allocate(SMALL, &[moving(1, 2), moving(2, 1)], &[]),
        ["changed"; 2]
    );
    assert_eq!(
        allocate(SMALL, &[plain(), asks(2), asks(1)], &[]),
        ["3", "2", "1"]
    );
    assert_eq!(
        allocate(SMALL, &[moving(1, 2), moving(2, 3), has(3), asks(1)], &[]),
        [
            "1 AddressUnavailable",
            "2 AddressUnavailable",
            "3",
            "AddressUnavailable"
        ]
    );
}

#[test]
fn a_service_moves_to_the_edge_that_has_what_it_asks_for() {
    let outcome =
        |file, patch| allocate(file, &[merge(given_by("theirs", 9), patch), has(2)], &[]).remove(0);
    assert_eq!(outcome(SMALL, asks(1)), "1 changed");
    assert_eq!(outcome(SMALL, asks(2)), "AddressUnavailable");
    assert_eq!(outcome(SMALL, asks(8)), "");
    assert_eq!(
        outcome(SMALL, annotated("address-pool", "default")),
        "1 changed"
    );
    let same_name = "[address_pools.theirs]\naddresses = '192.0.2.1-192.0.2.3'";
    assert_eq!(outcome(same_name, annotated("address-pool", "theirs")), "");
}

#[test]
fn another_edges_claim_in_our_pools_is_replaced_once() {
    let service = lb_service((&given_by("theirs", 9), 'a'));
    for (once_claimed, edge) in [(None, "ours"), (Some("a".to_owned()), "theirs")] {
        let builder = StatusBuilder {
            edge: "ours",
            pools: &policy(THEIRS).settings.address_pools,
            once_claimed: &once_claimed.into_iter().collect(),
            unbound: &HashSet::new(),
        };
        assert_eq!(
            builder.build(&service, &[ip(9)], true)["conditions"][0]["message"],
            format!("The edge {edge} has given this Service 192.0.2.9 from theirs")
        );
    }
}
