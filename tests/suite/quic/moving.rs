//! Keeping a connection's backend through a change of its address, a reload or an upgrade.

use ringway_tests::handover::{Tap, Wire};
use ringway_tests::quic::Version::{V1, V2};
use ringway_tests::quic::{hello, short};
use ringway_tests::*;

use super::{API, Site, WEB, client, config, connect, pass, random_id, reply};

#[apply(both_engines)]
fn a_known_id_keeps_its_backend_and_takes_no_replies_away(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config("pool = 'other'"));
    let (first, backend) = (client(), &site.api[0]);
    let flow = connect(&first, API, backend, b"announced");
    connect(&client(), WEB, &site.web, b"four");
    pass(&first, &short(b"encrypted"), backend);

    // So many ports reach both workers. To Ringway, a move and a replay look the same.
    for number in 1..=16 {
        let moved = Udp::client(ip(&format!("127.0.0.{number}")));
        let id = [b"announced", b"encrypted"][number % 2];
        let new_flow = pass(&moved, &short(id), backend);
        assert_ne!(new_flow, flow);
        reply(backend, flow, b"to the old address", &first);
        reply(backend, new_flow, b"to the new address", &moved);
        assert_eq!(pass(&first, &short(id), backend), flow);
    }
    pass(&client(), &short(b"four"), &site.web);
    pass(&client(), &short(b"not seen yet"), &site.other);
    ringway.expect_metric("ringway_quic_rebindings_total", 17);

    ringway.admin("kill --listener front").success();
    pass(&client(), &short(b"announced"), &site.other);
}

#[apply(both_engines)]
fn using_another_clients_id_does_not_redirect_that_client(lab: &Lab) {
    let site = Site::new();
    let _ringway = lab.start(site.config(""));
    let [owner, stranger] = [client(), client()];
    let flow = connect(&owner, API, &site.api[0], b"owner's 1");
    connect(&stranger, WEB, &site.web, b"stranger!");

    // The stranger is first with the owner's next ID.
    pass(&stranger, &short(b"owner's 2"), &site.web);
    let next = short(b"owner's 2");
    assert_eq!(pass(&owner, &next, &site.api[0]), flow);
    site.web.expect(next);

    pass(&stranger, &short(b"owner's 1"), &site.api[0]);
    pass(&client(), &short(b"owner's 1"), &site.api[0]);
    pass(&stranger, &short(b"stranger!"), &site.web);
    reply(&site.api[0], flow, b"still the owner's", &owner);
}

#[apply(one_engine)]
fn forged_ids_do_not_crowd_out_the_ones_in_use(lab: &Lab) {
    let site = Site::new();
    let _ringway = lab.start(site.config(""));
    let (own, [first, later]) = (client(), [random_id(), random_id()]);
    connect(&own, WEB, &site.web, &first);
    for id in [first, first, later, later] {
        pass(&own, &short(&id), &site.web);
    }
    for _ in 0..20 {
        connect(&own, WEB, &site.web, &random_id());
        pass(&own, &short(&random_id()), &site.web);
    }
    for id in [first, later] {
        pass(&client(), &short(&id), &site.web);
    }
}

#[apply(one_engine)]
fn a_dry_run_follows_a_flow_into_its_own_pool(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config(""));
    connect(&client(), WEB, &site.web, &random_id());
    let elsewhere = config("", &[site.api[0].addr], site.other.addr);
    for (config, verdict) in [
        (site.config("pool = 'other'"), "would cut no connection"),
        (elsewhere, "its backend is removed"),
    ] {
        lab.write("ringway.toml", config);
        let output = ringway.admin("reload --dry-run").success();
        assert!(output.contains(verdict), "{output}");
    }
}

#[apply(both_engines)]
fn an_empty_id_is_routed_by_address_alone(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config(""));
    let first = client();
    let flow = connect(&first, WEB, &site.web, b"");
    let datagram = short(b"");
    assert_eq!(pass(&first, &datagram, &site.web), flow);
    assert_eq!(pass(&first, &V1.opening(b"", WEB), &site.web), flow);
    client().send(FRONT, datagram);
    ringway.expect_drops("quic_unknown_id", 1);
}

#[apply(both_engines)]
fn a_new_address_is_held_to_the_rules_and_limits(lab: &Lab) {
    let site = Site::new();
    let config = site.config("deny = '127.0.0.2'\nrate_limit_per_client = '1/1h'");
    let limited = format!("[{{ address = '{}', max_connections = 2 }}]", site.web);
    let ringway = lab.start(config.replace(&format!("'{}'", site.web), &limited));
    let first = client();
    connect(&first, WEB, &site.web, b"id");
    pass(&Udp::client(ip("127.0.0.3")), &short(b"id"), &site.web);
    for (from, cause) in [
        ("127.0.0.1", "client_rate_limit"),
        ("127.0.0.2", "denied"),
        ("127.0.0.4", "no_backend"),
    ] {
        Udp::client(ip(from)).send(FRONT, short(b"id"));
        ringway.expect_drops(cause, 1);
    }
    pass(&first, &short(b"id"), &site.web);
}

#[apply(both_engines)]
fn replays_do_not_evict_the_flow_that_they_name(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config("udp_max_flows = 2\nshards = 1"));
    let owner = client();
    connect(&client(), API, &site.api[0], b"idle");
    let flow = connect(&owner, WEB, &site.web, b"id");
    pass(&client(), &short(b"id"), &site.web);
    for _ in 0..10 {
        client().send(FRONT, short(b"id"));
    }
    ringway.expect_drops("quic_flow_limit", 10);
    assert_eq!(ringway.metric("ringway_udp_flows_evicted_total"), 1);
    reply(&site.web, flow, b"still the owner's", &owner);
}

#[apply(both_engines)]
fn a_reload_changes_the_routes_of_new_connections_alone(lab: &Lab) {
    let site = Site::new();
    let config = site.config("pool = 'other'");
    let ringway = lab.start(&config);
    let [api, web] = [client(), client()];
    let flow = connect(&api, API, &site.api[0], b"api-id");
    connect(&web, WEB, &site.web, b"web-id");

    let swapped = "= 'web', '*.example.test' = 'api'";
    let config = config.replace("= 'api', '*.example.test' = 'web'", swapped);
    ringway.reload(&config);
    assert_eq!(pass(&api, &short(b"api-id"), &site.api[0]), flow);
    pass(&client(), &short(b"web-id"), &site.web);
    connect(&api, API, &site.web, b"new-id");

    // A removed backend keeps its flows only with `drain`.
    let removed = config.replace(&format!("\"{}\", ", site.api[0]), "");
    let draining = "[pool.api]\nudp_on_backend_removed = 'drain'";
    ringway.reload(removed.replace("[pool.api]", draining));
    pass(&client(), &short(b"api-id"), &site.api[0]);
    ringway.reload(&removed);
    pass(&api, &short(b"api-id"), &site.web);
}

#[apply(both_engines)]
fn a_flow_that_is_older_than_the_key_keeps_its_backend(lab: &Lab) {
    let site = Site::new();
    let config = site.config("pool = 'other'");
    let plain = Service::udp([&site.other]).named("other").on(FRONT);
    let mut ringway = lab.start(
        plain
            .to_string()
            .replace("listener.\"other\"", "listener.front"),
    );
    let client = client();
    let flow = connect(&client, WEB, &site.other, b"id");
    ringway.reload(&config);
    assert_eq!(pass(&client, &short(b"id"), &site.other), flow);
    let _new = lab.take_over(&mut ringway);
    assert_eq!(pass(&client, &short(b"id"), &site.other), flow);
}

#[apply(both_engines)]
fn a_refusing_backend_is_replaced_from_the_same_pool(lab: &Lab) {
    let site = Site::new();
    let config = site.config("pool = 'other'");
    let _ringway = lab.start(config.replace(&site.api[0].to_string(), &unused().to_string()));
    let (client, hello, id) = (client(), hello(API), random_id());
    let parts = [0..40, 40..80, 80..hello.len()].map(|it| V1.initial(&id, it.start, &hello[it]));
    for part in &parts {
        client.send(FRONT, part);
    }
    for part in &parts {
        site.api[1].expect(part);
    }
}

#[apply(both_engines)]
fn an_upgrade_keeps_flows_ids_and_half_a_hello(lab: &Lab) {
    let site = Site::new();
    let mut old = lab.start(site.config("handshake_timeout = '1m'"));
    let both = client();
    let api = connect(&both, API, &site.api[0], b"api-id-1");
    pass(&both, &short(b"api-id-2"), &site.api[0]);
    let web = connect(&both, WEB, &site.web, b"web-id-1");
    let (slow, hello, id) = (client(), hello(WEB), random_id());
    let parts = [0..40, 40..80, 80..hello.len()].map(|it| V2.initial(&id, it.start, &hello[it]));
    slow.send(FRONT, &parts[0]);
    slow.send(FRONT, &parts[1]);
    old.expect_metric("ringway_quic_datagrams_held", 2);
    let expect_both_flows = || {
        assert_eq!(pass(&both, &short(b"api-id-2"), &site.api[0]), api);
        assert_eq!(pass(&both, &short(b"web-id-1"), &site.web), web);
        reply(&site.web, web, b"reply", &both);
    };

    // The flows have left, and the old process still reads their port.
    let (mut tap, new) = Tap::start(lab, lab.successor());
    let mut offer = tap.hold_at("flows");
    tap.pass(offer);
    offer = tap.hold_at("habits");
    expect_both_flows();
    pass(&client(), &short(b"web-id-1"), &site.web);
    tap.pass(offer);
    tap.finish();
    old.finish().success();

    expect_both_flows();
    pass(&client(), &short(b"api-id-1"), &site.api[0]);
    pass(&client(), &short(b"api-id-2"), &site.api[0]);
    slow.send(FRONT, &parts[2]);
    for part in &parts {
        site.web.expect(part);
    }
    site.expect_silence();
    drop(new);
}

#[apply(both_engines)]
fn a_failed_upgrade_gives_back_the_ids_and_half_a_hello(lab: &Lab) {
    let site = Site::new();
    let old = lab.start(site.config("handshake_timeout = '1m'"));
    connect(&client(), API, &site.api[0], b"id");
    let (slow, hello, id) = (client(), hello(WEB), random_id());
    let parts = [0..40, 40..hello.len()].map(|it| V1.initial(&id, it.start, &hello[it]));
    let (mut tap, mut new) = Tap::start(lab, lab.successor());
    let flows = tap.hold_at("flows");
    new.kill();
    drop((flows, tap));
    old.expect_metric("ringway_udp_flows_active", 1);
    pass(&client(), &short(b"id"), &site.api[0]);

    slow.send(FRONT, &parts[0]);
    old.expect_metric("ringway_quic_datagrams_held", 1);
    let (mut tap, mut new) = Tap::start(lab, lab.successor());
    let held = tap.hold_at("datagrams");
    assert_eq!(held.bytes, parts[0]);
    new.kill();
    drop(tap);
    old.expect_metric("ringway_quic_datagrams_held", 1);
    slow.send(FRONT, &parts[1]);
    for part in &parts {
        site.web.expect(part);
    }
}

#[apply(one_engine)]
fn a_successor_of_an_earlier_revision_is_sent_no_held_datagrams(lab: &Lab) {
    let site = Site::new();
    let mut old = lab.start(site.config("handshake_timeout = '1m'"));
    client().send(FRONT, V1.zero_rtt(&random_id()));
    old.expect_metric("ringway_quic_datagrams_held", 1);
    let wire = Wire::to_ringway(lab);
    wire.send_line(&json!({"takeover": {"formats": [1], "revision": 3, "release": "0.1.0"}}));
    assert_eq!(wire.receive_line(), json!({"Ok": null}));
    while let Some(frame) = wire.receive() {
        let answer = match frame.step() {
            "datagrams" => panic!("revision 3 cannot read {}", frame.message),
            "terms" | "sockets" => continue,
            "memory" => "ready",
            _ => "taken",
        };
        wire.say(answer);
    }
    old.finish().success();
}
