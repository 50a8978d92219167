//! Version 2 headers on datagrams.

use ringway_tests::header::{v1, v2, v2_raw, v2_udp, with_checksum, with_tlv};
use ringway_tests::*;

const TRUST_LOOPBACK: &str = "accept_proxy_from = ['127.0.0.1/32']";

fn datagram(header: &[u8], payload: impl AsRef<[u8]>) -> Vec<u8> {
    [header, payload.as_ref()].concat()
}

fn claiming(source: &str) -> Vec<u8> {
    v2_udp(addr(source), addr("198.51.100.2:53"))
}

#[apply(both_engines)]
fn every_datagram_can_carry_a_header_and_replies_are_bare(lab: &Lab) {
    lab.host();
    let backend = Udp::backend();
    let ringway = lab.start(
        Service::udp([&backend])
            .on(format!(":{PORT}"))
            .listener("send_proxy_udp = 'every'"),
    );
    for front in [FRONT, FRONT6] {
        let client = Udp::client(front.ip());
        let payloads = [0, 0, 1, 900, 900, 900, 20].map(|len| noise(len, len));
        ringway.while_stopped(|| {
            payloads
                .iter()
                .for_each(|payload| client.send(front, payload))
        });
        for payload in payloads {
            let flow = backend.expect(datagram(&v2_udp(client.addr, front), payload));
            backend.reach(flow, &client);
        }
    }
}

#[apply(both_engines)]
fn the_first_datagram_of_a_flow_alone_can_carry_it(lab: &Lab) {
    let backend = Udp::backend();
    let ringway = lab.start(Service::udp([&backend]).listener("send_proxy_udp = 'first'"));
    for front in [FRONT, FRONT6] {
        let client = Udp::client(front.ip());
        ringway.while_stopped(|| ["one", "two", "six"].map(|word| client.send(front, word)));
        backend.expect(datagram(&v2_udp(client.addr, front), "one"));
        backend.expect("two");
        backend.expect("six");
    }
}

#[apply(both_engines)]
fn a_flow_that_moves_introduces_itself_again(lab: &Lab) {
    let client = Udp::client(FRONT.ip());
    let backend = Udp::backend();
    let service = Service::udp([unused(), backend.addr]).listener("send_proxy_udp = 'first'");
    let _ringway = lab.start(service.pool("balance = 'first'"));
    let mut first = None;
    eventually("the flow moves", || {
        client.send(FRONT, "hello");
        first = backend.receive_within(millis(200));
        first.is_some()
    });
    assert_eq!(
        first.unwrap().0,
        datagram(&v2_udp(client.addr, FRONT), "hello")
    );
}

#[apply(both_engines)]
fn a_datagram_that_the_header_makes_too_big_is_dropped_and_counted(lab: &Lab) {
    let backend = Udp::backend();
    for mode in ["every", "first"] {
        let ringway =
            lab.start(Service::udp([&backend]).listener(&format!("send_proxy_udp = '{mode}'")));
        let client = Udp::client(FRONT.ip());
        let header = v2_udp(client.addr, FRONT);
        let room = 65_507 - header.len();
        client.send(FRONT, noise(0, room + 1));
        client.send(FRONT, noise(0, room));
        backend.expect(datagram(&header, noise(0, room)));
        ringway.expect_drops("too_big", 1);
    }
}

#[apply(both_engines)]
fn with_both_keys_tcp_and_udp_each_get_their_header(lab: &Lab) {
    let backend = Backend::new();
    let udp_client = Udp::client(FRONT.ip());
    let udp_backend = Udp::at(backend.addr);
    let _ringway = lab.start(
        Service::tcp_and_udp([&backend]).listener("send_proxy = 'v2'\nsend_proxy_udp = 'every'"),
    );
    let (client, server) = backend.connect(FRONT);
    server.expect(v2(client.local(), FRONT));
    udp_client.send(FRONT, "query");
    udp_backend.expect(datagram(&v2_udp(udp_client.addr, FRONT), "query"));
}

#[apply(both_engines)]
fn two_claimed_clients_behind_one_sender_are_two_flows(lab: &Lab) {
    let sender = Udp::client(FRONT.ip());
    let backend = Udp::backend();
    let ringway = lab.start(Service::udp([&backend]).listener(TRUST_LOOPBACK));
    let flow_of = |source| {
        sender.send(FRONT, datagram(&claiming(source), "query"));
        backend.expect("query")
    };
    let sources = ["192.0.2.1:1", "192.0.2.1:2", "192.0.2.2:1"];
    let flows = sources.map(flow_of);
    assert_eq!(sources.map(flow_of), flows);
    ringway.expect_metric("ringway_udp_flows_active", 3);
    for flow in flows {
        assert_eq!(backend.reach(flow, &sender), FRONT);
    }
}

#[apply(both_engines)]
fn a_claim_is_passed_on_with_its_tlvs(lab: &Lab) {
    let sender = Udp::client(FRONT.ip());
    let backend = Udp::backend();
    let _ringway = lab.start(
        Service::udp([&backend])
            .listener(TRUST_LOOPBACK)
            .listener("send_proxy_udp = 'every'"),
    );
    let header = with_checksum(&with_tlv(&claiming("192.0.2.1:1"), 0xEA, b"\x01vpce-0a1b"));
    for payload in ["query", ""] {
        sender.send(FRONT, datagram(&header, payload));
        backend.expect(datagram(&header, payload));
    }

    let own = v2_udp(sender.addr, FRONT);
    sender.send(FRONT, datagram(&v2_raw(0x20, 0x00, &[]), "local"));
    backend.expect(datagram(&own, "local"));
}

#[apply(both_engines)]
fn a_bad_header_is_dropped_and_counted_by_cause(lab: &Lab) {
    let sender = Udp::client(FRONT.ip());
    let backend = Udp::backend();
    let ringway = lab.start(
        Service::udp([&backend])
            .listener(TRUST_LOOPBACK)
            .listener("deny = ['192.0.2.66/32']"),
    );
    let good = claiming("192.0.2.1:1");
    let mut corrupted = with_checksum(&good);
    corrupted[16] ^= 1;
    let cases = [
        ("proxy_missing", b"a bare query".to_vec()),
        ("proxy_malformed", good[..good.len() - 1].to_vec()),
        ("proxy_too_long", with_tlv(&good, 0xE0, &[0; 17 * KIB])),
        ("proxy_checksum", corrupted),
        ("denied", claiming("192.0.2.66:1")),
    ];
    for (cause, bytes) in &cases {
        sender.send(FRONT, bytes);
        ringway.expect_drops(cause, 1);
    }
    sender.send(FRONT, v1(addr("192.0.2.1:1"), addr("192.0.2.2:2")));
    sender.send(FRONT, "");
    ringway.expect_metric("ringway_datagrams_dropped_total", cases.len() + 2);

    sender.send(FRONT, datagram(&good, "first to arrive"));
    backend.expect("first to arrive");
}

#[apply(both_engines)]
fn an_untrusted_senders_header_is_payload(lab: &Lab) {
    let sender = Udp::client(ip("127.0.0.2"));
    let backend = Udp::backend();
    let _ringway = lab.start(Service::udp([&backend]).listener(TRUST_LOOPBACK));
    let forged = datagram(&claiming("192.0.2.1:1"), "query");
    sender.send(FRONT, &forged);
    backend.expect(forged);
}
