//! Choosing a pool by the hello in a client's Initial packets.

use ringway_tests::quic::Version::{V1, V2};
use ringway_tests::quic::{hello, short};
use ringway_tests::*;

use super::{API, Site, WEB, client, connect, pass, random_id, reply};

const HELD: &str = "ringway_quic_datagrams_held";

/// A long header of a version that is reserved to draw a Version Negotiation packet.
fn other_version(id: &[u8]) -> Vec<u8> {
    [&[0xc0, 0x1a, 0x2a, 0x3a, 0x4a, 8], id, &[0; 1200]].concat()
}

#[apply(both_engines)]
fn names_wildcards_and_the_fall_back_choose_the_pool(lab: &Lab) {
    let site = Site::new();
    let config = site.config("pool = 'other'");
    let ringway = lab.start(format!("access_log = 'access.log'\n{config}"));
    for (turn, version) in [V1, V2].into_iter().enumerate() {
        for (name, backend) in [
            ("API.Example.Test", &site.api[turn]),
            ("a.b.example.test", &site.web),
            ("example.test", &site.other),
            ("192.0.2.1", &site.other),
        ] {
            // The ID that a client makes up does not bind another client.
            let client = client();
            let flow = pass(&client, &version.opening(b"the same", name), backend);
            reply(
                backend,
                flow,
                &version.handshake_from(&random_id()),
                &client,
            );
        }
    }
    for datagram in [other_version(&random_id()), short(b"unknown"), vec![]] {
        pass(&client(), &datagram, &site.other);
    }
    ringway.admin("kill --listener front").success();
    eventually("the name is logged", || {
        lab.read("access.log")
            .contains(&format!("server_name={API}"))
    });
}

#[apply(both_engines)]
fn a_hello_may_come_in_any_order_and_behind_early_data(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config("pool = 'other'"));
    let hello = hello(WEB);
    for version in [V1, V2] {
        let (client, id) = (client(), random_id());
        let part = |start, end| version.initial(&id, start, &hello[start..end]);
        let held = [
            version.zero_rtt(&id),
            part(100, hello.len()),
            [part(0, 30), part(20, 60), version.zero_rtt(&id)].concat(),
            part(0, 30),
        ];
        for datagram in &held {
            client.send(FRONT, datagram);
        }
        ringway.expect_metric(HELD, held.len());
        // A damaged datagram costs the hello nothing.
        let last = part(50, 110);
        client.send(FRONT, &last[..last.len() - 1]);
        client.send(FRONT, &last);
        for datagram in held.iter().chain([&last]) {
            site.web.expect(datagram);
        }
        pass(&client, &part(0, 30), &site.web);
        pass(&client, &version.zero_rtt(&id), &site.web);
        ringway.expect_metric(HELD, 0);
    }
    ringway.expect_drops("tls_malformed", 2);
}

#[apply(both_engines)]
fn one_gro_batch_may_hold_the_hellos_of_two_connections(lab: &Lab) {
    let site = Site::new();
    let _ringway = lab.start(site.config(""));
    let [api, web] = [API, WEB].map(|name| {
        let (hello, id) = (hello(name), random_id());
        // Both halves are padded to the same length, as segmentation needs.
        let half = hello.len() / 2;
        [
            V1.initial(&id, half, &hello[half..]),
            V1.initial(&id, 0, &hello[..half]),
        ]
    });
    let batch = [&api[0][..], &web[0], &web[1], &api[1]].concat();
    client().send_segmented(FRONT, &batch, api[0].len() as u16);
    for part in [0, 1] {
        site.api[0].expect(&api[part]);
        site.web.expect(&web[part]);
    }
}

#[apply(both_engines)]
fn what_has_no_route_is_dropped_with_its_cause(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config("handshake_timeout = '100ms'\ndeny = '127.0.0.2'"));
    let id = random_id();
    for (datagram, cause) in [
        (V1.opening(&id, "unknown.test"), "tls_unknown_name"),
        (V1.initial(&id, 0, b"GET /"), "tls_malformed"),
        (V1.initial(&id, 0, &[1, 1, 0, 0]), "tls_too_long"),
        (V1.initial(&id, 0, &hello(API)[..50]), "tls_timeout"),
        (short(&id), "quic_unknown_id"),
        (other_version(&id), "quic_unknown_version"),
    ] {
        client().send(FRONT, datagram);
        ringway.expect_drops(cause, 1);
    }
    Udp::client(ip("127.0.0.2")).send(FRONT, V1.zero_rtt(&id));
    ringway.expect_drops("denied", 1);
    assert_eq!(ringway.metric(HELD), 0);
    assert_eq!(ringway.metric("ringway_udp_flows_total"), 0);
}

#[apply(both_engines)]
fn held_datagrams_are_bounded_for_each_connection_and_in_all(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config("handshake_timeout = '1m'"));
    let (client, id) = (client(), random_id());
    for _ in 0..20 {
        client.send(FRONT, V1.zero_rtt(&id));
    }
    ringway.expect_drops("quic_hold_limit", 3);
    ringway.expect_metric(HELD, 17);
    client.send(FRONT, V1.initial(&id, 1, &[0; 50_000]));
    ringway.expect_drops("tls_too_long", 18);

    // One client reaches one worker, whose 4 MiB hold 69 of these.
    for count in 1..=80 {
        client.send(FRONT, V1.initial(&random_id(), 1, &[0; 60_000]));
        ringway.expect_metric(HELD, count.min(69));
        ringway.expect_drops("quic_hold_limit", 3 + count.saturating_sub(69));
    }
    pass(&client, &V1.opening(&id, WEB), &site.web);
}

#[apply(both_engines)]
fn one_port_may_have_connections_to_several_pools(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config(""));
    let client = client();
    let api = connect(&client, API, &site.api[0], b"api-1");
    let web = connect(&client, WEB, &site.web, b"web");
    assert_eq!(connect(&client, API, &site.api[0], b"api-2"), api);
    assert_eq!(pass(&client, &short(b"api-1"), &site.api[0]), api);
    assert_eq!(pass(&client, &short(b"web"), &site.web), web);
    assert_eq!(pass(&client, &short(b"api-2"), &site.api[0]), api);

    // Either backend may have issued an ID that we have not seen.
    let unseen = short(b"unseen");
    pass(&client, &unseen, &site.api[0]);
    site.web.expect(&unseen);

    ringway
        .admin(&format!("drain api {}", site.api[0]))
        .success();
    connect(&client, API, &site.api[1], b"api-3");
    pass(&client, &short(b"api-1"), &site.api[0]);
    site.expect_silence();
}

#[apply(both_engines)]
fn one_port_has_a_bounded_number_of_flows(lab: &Lab) {
    let backend = Udp::backend();
    let names = (0..17).map(|number| format!("'{number}.test' = '{number}'\n"));
    let pools = (0..17).map(|number| format!("[pool.{number}]\nbackends = '{backend}'\n"));
    let tables = String::from_iter(names.chain(pools));
    let ringway = lab.start(format!(
        "[listener.front]\nlisten = 'udp://{FRONT}'\nquic = true\n[listener.front.sni]\n{tables}"
    ));
    let client = client();
    for number in 0..16 {
        connect(&client, &format!("{number}.test"), &backend, &[number; 8]);
    }
    client.send(FRONT, V1.opening(&random_id(), "16.test"));
    ringway.expect_drops("quic_flow_limit", 1);
    pass(&client, &short(&[0; 8]), &backend);
}

#[apply(both_engines)]
fn a_client_may_begin_again_after_a_retry_or_in_another_version(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config("pool = 'other'"));
    let (client, id) = (client(), random_id());
    let flow = pass(&client, &other_version(&id), &site.other);
    let negotiation = [&[0x80, 0, 0, 0, 0, 0, 8][..], &id, &[0, 0, 0, 1]].concat();
    reply(&site.other, flow, &negotiation, &client);

    let backend = &site.api[0];
    let flow = pass(&client, &V1.opening(&id, API), backend);
    reply(backend, flow, &V1.retry_from(b"retry"), &client);
    let first_part = V1.initial(b"retry", 0, &hello(API)[..50]);
    assert_eq!(pass(&client, &first_part, backend), flow);
    assert_eq!(pass(&client, &short(b"unseen"), backend), flow);
    site.expect_silence();
    assert_eq!(ringway.metric(HELD), 0);
}

#[apply(both_engines)]
fn proxy_headers_name_the_client_on_both_sides(lab: &Lab) {
    let site = Site::new();
    let keys = "accept_proxy_from = '127.0.0.1'\nsend_proxy_udp = 'every'\ndeny = '192.0.2.3'";
    let ringway = lab.start(site.config(keys));
    let balancer = client();
    let from = |source: &str, datagram: &[u8]| {
        let header = header::v2_udp(addr(source), addr("192.0.2.100:443"));
        [&header::with_tlv(&header, 0xe0, b"tlv"), datagram].concat()
    };
    let (hello, id) = (hello(WEB), random_id());
    let first = from("192.0.2.1:1000", &V1.initial(&id, 0, &hello[..50]));
    let second = from("192.0.2.1:1000", &V1.initial(&id, 50, &hello[50..]));
    balancer.send(FRONT, &first);
    balancer.send(FRONT, &second);
    let flow = site.web.expect(first);
    site.web.expect(second);
    reply(&site.web, flow, &V1.handshake_from(b"id"), &balancer);

    pass(&balancer, &from("192.0.2.2:2000", &short(b"id")), &site.web);
    balancer.send(FRONT, from("192.0.2.3:3000", &short(b"id")));
    ringway.expect_drops("denied", 1);
}

#[apply(both_engines)]
fn offload_leaves_the_flows_in_the_relay(lab: &Lab) {
    lab.needs_offload();
    let site = Site::new();
    let ringway = lab.start(site.config("offload = 'auto'"));
    let client = client();
    connect(&client, WEB, &site.web, b"id");
    for _ in 0..5 {
        pass(&client, &short(b"id"), &site.web);
    }
    ringway.expect_metric("ringway_not_offloaded_total{cause=per_datagram}", 1);
}
