//! PROXY headers from trusted peers. The header sent on to the backend shows what Ringway believed.

use std::net::SocketAddr;
use std::thread;
use std::time::Instant;

use ringway_tests::header::{self, v1, v2, v2_raw, with_checksum, with_tlv};
use ringway_tests::*;

const TRUST_LOOPBACK: &str = "accept_proxy_from = ['127.0.0.1/32', '::1/128']";

fn relay_of_headers(backend: &Backend) -> Service {
    Service::tcp([backend])
        .listener(TRUST_LOOPBACK)
        .listener("send_proxy = 'v2'")
}

fn claim() -> (SocketAddr, SocketAddr) {
    (addr("192.0.2.1:56324"), addr("198.51.100.2:443"))
}

fn claim6() -> (SocketAddr, SocketAddr) {
    (
        addr("[2001:db8::1]:1"),
        addr("[2001:db8:ffff:ffff:ffff:ffff:ffff:ffff]:65535"),
    )
}

/// Headers of each version and family, with the v2 header that each must become.
fn headers() -> Vec<(Vec<u8>, Vec<u8>)> {
    let versions = |(source, destination)| {
        let plain = v2(source, destination);
        let full = with_checksum(&with_tlv(&plain, 0xEA, b"\x01vpce-0a1b"));
        [
            (v1(source, destination), plain.clone()),
            (plain.clone(), plain),
            (full.clone(), full),
        ]
    };
    [claim(), claim6()].into_iter().flat_map(versions).collect()
}

/// Sends `bytes` as a new client, and returns both ends.
fn arrive_with(bytes: &[u8], backend: &Backend) -> (Conn, Conn) {
    let client = Conn::open(FRONT);
    client.send(bytes);
    (client, backend.accept())
}

#[apply(both_engines)]
fn a_header_may_be_cut_at_any_byte(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(relay_of_headers(&backend));
    for (sent, expected) in headers() {
        let bytes = [&sent, b"payload".as_slice()].concat();
        let cuts = 1..=sent.len();
        let clients: Vec<_> = cuts.clone().map(|_| Conn::open(FRONT)).collect();
        for (cut, client) in cuts.clone().zip(&clients) {
            client.send(&bytes[..cut]);
        }
        // Give Ringway time to read each first part by itself.
        thread::sleep(millis(200));
        for (cut, client) in cuts.zip(&clients) {
            client.send(&bytes[cut..]);
        }
        for _ in &clients {
            let server = backend.accept();
            server.expect(&expected);
            server.expect("payload");
        }
    }
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_header_may_come_a_byte_at_a_time(lab: &Lab) {
    let backend = Backend::new();
    let _ringway = lab.start(relay_of_headers(&backend));
    for (sent, expected) in headers() {
        let client = Conn::open(FRONT6);
        for byte in sent {
            assert!(!backend.was_dialled());
            client.send([byte]);
            thread::sleep(millis(2));
        }
        backend.accept().expect(expected);
    }
}

#[apply(both_engines)]
fn a_header_may_be_joined_to_the_payload_and_the_fin(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(relay_of_headers(&backend));
    for (sent, expected) in headers() {
        for payload in [0, 1, 40_000].map(|len| noise(0, len)) {
            let client = ringway.while_stopped(|| {
                let client = Conn::open(FRONT);
                client.send([&sent, payload].concat());
                client.finish();
                client
            });
            let server = backend.accept();
            server.expect(&expected);
            assert!(server.read(payload.len()) == payload);
            server.expect_eof();
            server.send("reply");
            client.expect("reply");
        }
    }
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn exactly_one_header_is_consumed(lab: &Lab) {
    let backend = Backend::new();
    let _ringway = lab.start(Service::tcp([&backend]).listener(TRUST_LOOPBACK));
    for (first, _) in headers() {
        for (second, _) in headers() {
            let (client, server) = arrive_with(&[first.as_slice(), &second].concat(), &backend);
            server.expect(second);
            client.pair_with(&server);
            client.stream_to(&server, 200 * KIB);
        }
    }
}

#[apply(both_engines)]
fn a_server_may_speak_first_after_a_header(lab: &Lab) {
    let backend = Server::named("220 hello");
    let _ringway = lab.start(Service::tcp([&backend]).listener(TRUST_LOOPBACK));
    for (sent, _) in headers() {
        let client = Conn::open(FRONT);
        client.send(sent);
        assert_eq!(client.read_line(), "220 hello");
    }
}

#[apply(both_engines)]
fn a_bad_header_is_reset_and_counted_by_cause(lab: &Lab) {
    let good = v2(claim().0, claim().1);
    let addresses = &good[16..];
    let mut corrupted = with_checksum(&good);
    corrupted[16] ^= 1;
    let line = |text: &str| text.as_bytes().to_vec();
    let cases = [
        ("proxy_missing", line("GET / HTTP/1.1\r\n\r\n")),
        ("proxy_missing", line("\x16\x03\x01")),
        (
            "proxy_missing",
            line("proxy TCP4 192.0.2.1 192.0.2.2 1 2\r\n"),
        ),
        (
            "proxy_malformed",
            line("PROXY TCP5 192.0.2.1 192.0.2.2 1 2\r\n"),
        ),
        (
            "proxy_malformed",
            line("PROXY TCP4 192.0.2.1 192.0.2.2 1\r\n"),
        ),
        (
            "proxy_malformed",
            line("PROXY TCP4 192.0.2.1 192.0.2.2 +1 2\r\n"),
        ),
        (
            "proxy_malformed",
            line("PROXY TCP4 192.0.2.1 192.0.2.2 1 65536\r\n"),
        ),
        (
            "proxy_malformed",
            line("PROXY TCP4 192.0.2.1 192.0.2.2 1 2 3\r\n"),
        ),
        (
            "proxy_malformed",
            line("PROXY TCP4 192.0.2.256 192.0.2.2 1 2\r\n"),
        ),
        (
            "proxy_malformed",
            line("PROXY TCP4 192.0.2.1 2001:db8::1 1 2\r\n"),
        ),
        (
            "proxy_malformed",
            line("PROXY TCP6 192.0.2.1 192.0.2.2 1 2\r\n"),
        ),
        (
            "proxy_malformed",
            line("PROXY TCP4 192.0.2.1 192.0.2.2 1 2\rpayload"),
        ),
        ("proxy_malformed", v2_raw(0x31, 0x11, addresses)),
        ("proxy_malformed", v2_raw(0x22, 0x11, addresses)),
        ("proxy_malformed", v2_raw(0x21, 0x41, addresses)),
        ("proxy_malformed", v2_raw(0x21, 0x21, addresses)),
        ("proxy_malformed", v2_raw(0x21, 0x11, &addresses[..11])),
        (
            "proxy_malformed",
            v2_raw(0x21, 0x11, &[addresses, b"\xE0\x00\x09short"].concat()),
        ),
        (
            "proxy_too_long",
            line(&format!("PROXY UNKNOWN {}\r\n", "x".repeat(100))),
        ),
        (
            "proxy_too_long",
            with_tlv(&good, 0xE0, &[0; 17 * KIB])[..16].to_vec(),
        ),
        ("proxy_checksum", corrupted),
    ];

    let backend = Backend::new();
    let ringway = lab.start(relay_of_headers(&backend).listener("handshake_timeout = '1h'"));
    for (index, (cause, bytes)) in cases.iter().enumerate() {
        println!("{}", bytes.escape_ascii());
        let client = Conn::open(FRONT);
        client.send(bytes);
        client.expect_reset();
        ringway.expect_errors(
            cause,
            cases[..=index]
                .iter()
                .filter(|(other, _)| other == cause)
                .count(),
        );
    }
    assert!(!backend.was_dialled());
}

#[apply(both_engines)]
fn a_header_that_a_fin_cuts_short_is_malformed(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(relay_of_headers(&backend));
    for (sent, _) in headers() {
        let client = Conn::open(FRONT);
        client.send(&sent[..sent.len() - 1]);
        client.finish();
        client.expect_reset();
    }
    ringway.expect_errors("proxy_malformed", headers().len());
    assert!(!backend.was_dialled());
}

#[apply(both_engines)]
fn a_late_header_times_out_however_it_trickles(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(relay_of_headers(&backend).listener("handshake_timeout = '1s'"));
    let started = Instant::now();
    let (silent, slow) = (Conn::open(FRONT), Conn::open(FRONT));
    slow.send(&v2_raw(0x21, 0x11, &[0; 10_000])[..16]);
    eventually("the slow client is reset", || {
        slow.socket().send(&[0]).is_err()
    });
    assert!(
        started.elapsed() > millis(900),
        "after {:?}",
        started.elapsed()
    );
    silent.expect_reset();
    ringway.expect_errors("proxy_timeout", 2);
    assert!(!backend.was_dialled());
}

#[apply(both_engines)]
fn the_handshake_timeout_ends_with_the_header(lab: &Lab) {
    let backend = Server::echo();
    let _ringway = lab.start(
        Service::tcp([&backend])
            .listener(TRUST_LOOPBACK)
            .listener("handshake_timeout = '1s'"),
    );
    let client = Conn::open(FRONT);
    client.send(v1(claim().0, claim().1));
    client.expect_silence(secs(2));
    client.ping();
}

/// Other balancers check a port in this way; HAProxy's checks end in a reset.
#[apply(both_engines)]
fn a_bare_connect_and_close_is_no_error(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(relay_of_headers(&backend));
    let (closing, resetting) = (Conn::open(FRONT), Conn::open(FRONT));
    ringway.expect_metric("ringway_connections_total", 2);
    drop(closing);
    resetting.reset();
    ringway.expect_clean_ends();
    assert!(!backend.was_dialled());
}

#[apply(both_engines)]
fn an_untrusted_peers_header_is_payload(lab: &Lab) {
    let backend = Backend::new();
    let _ringway = lab.start(relay_of_headers(&backend));
    for (forged, _) in headers() {
        let client = Conn::open_from(ip("127.0.0.2"), FRONT);
        let server = backend.accept();
        client.send(&forged);
        server.expect(v2(client.local(), FRONT));
        server.expect(forged);
    }
}

#[apply(both_engines)]
fn local_and_unknown_mean_the_sockets_own_addresses(lab: &Lab) {
    let backend = Backend::new();
    let _ringway = lab.start(relay_of_headers(&backend));
    let addresses = v2(claim().0, claim().1).split_off(16);
    let anonymous = [
        b"PROXY UNKNOWN\r\n".to_vec(),
        b"PROXY UNKNOWN 192.0.2.1 192.0.2.2 1 2\r\n".to_vec(),
        v2_raw(0x20, 0x00, &[]),
        v2_raw(0x20, 0x11, &[]),
        v2_raw(0x20, 0x11, &addresses),
        v2_raw(0x20, 0x21, noise(0, 5)),
        v2_raw(0x20, 0x00, noise(0, 3000)),
        v2_raw(0x21, 0x00, &[]),
        v2_raw(0x21, 0x01, &addresses),
        v2_raw(0x21, 0x10, &addresses),
        v2_raw(0x21, 0x20, &v2(claim6().0, claim6().1)[16..]),
        v2_raw(0x21, 0x31, &[b'/'; 216]),
    ];
    for sent in anonymous {
        let (client, server) = arrive_with(&[&sent, b"payload".as_slice()].concat(), &backend);
        server.expect(v2(client.local(), FRONT));
        server.expect("payload");
    }
}

#[apply(both_engines)]
fn tlvs_are_passed_on_byte_for_byte(lab: &Lab) {
    let backend = Backend::new();
    let _ringway = lab.start(relay_of_headers(&backend));
    let azure_link_id: &[u8] = b"\x01\x00\xFF\r\n";
    let tlvs = [
        (0xEE, azure_link_id),
        (0x02, b"example.test"),
        (0x04, b""),
        (0xE0, b"a"),
        (0xE0, b"b"),
        (0xE1, noise(0, 15_000)),
    ];
    for (source, destination) in [claim(), claim6()] {
        let sent = tlvs
            .iter()
            .fold(v2(source, destination), |header, (kind, value)| {
                with_tlv(&header, *kind, value)
            });
        let (_client, server) = arrive_with(&sent, &backend);
        assert!(header::read_v2(&server) == sent);
    }
}

/// Unmapping the addresses changes the header, so a copied checksum would be wrong.
#[apply(both_engines)]
fn the_checksum_is_made_anew(lab: &Lab) {
    let backend = Backend::new();
    let _ringway = lab.start(relay_of_headers(&backend));
    let mapped = v2(
        addr("[::ffff:192.0.2.1]:56324"),
        addr("[::ffff:198.51.100.2]:443"),
    );
    let (_client, server) = arrive_with(&with_checksum(&with_tlv(&mapped, 0xE0, b"id")), &backend);
    let expected = with_tlv(&v2(claim().0, claim().1), 0xE0, b"id");
    assert_eq!(
        header::without_checksum(&header::read_v2(&server)),
        expected
    );
}

#[apply(both_engines)]
fn a_header_never_mixes_families(lab: &Lab) {
    let backend = Backend::new();
    let _ringway = lab.start(
        Service::tcp([&backend])
            .listener(TRUST_LOOPBACK)
            .listener("send_proxy = 'v1'"),
    );
    for (source, destination, expected) in [
        (
            "[::ffff:192.0.2.1]:1",
            "[::ffff:192.0.2.2]:2",
            "PROXY TCP4 192.0.2.1 192.0.2.2 1 2",
        ),
        (
            "[::ffff:192.0.2.1]:1",
            "[2001:db8::2]:2",
            "PROXY TCP6 ::ffff:192.0.2.1 2001:db8::2 1 2",
        ),
        (
            "[2001:db8::1]:1",
            "[::ffff:192.0.2.2]:2",
            "PROXY TCP6 2001:db8::1 ::ffff:192.0.2.2 1 2",
        ),
    ] {
        let (_client, server) = arrive_with(
            &with_tlv(&v2(addr(source), addr(destination)), 0xE0, b"id"),
            &backend,
        );
        let parse = |line: &str| format!("{line}\r\n").parse::<ppp::v1::Addresses>().unwrap();
        assert_eq!(parse(&server.read_line()), parse(expected));
    }
}

#[apply(both_engines)]
fn rules_judge_the_claimed_address(lab: &Lab) {
    let backend = Server::echo();
    let rules = "allow = ['192.0.2.0/24']\ndeny = ['192.0.2.66/32']";
    let ringway = lab.start(
        Service::tcp([&backend])
            .listener(TRUST_LOOPBACK)
            .listener(rules),
    );
    let claiming = |source: &str| {
        let client = Conn::open(FRONT);
        let source = addr(source);
        client.send(v2(source, source));
        client
    };
    claiming("192.0.2.1:1").ping();
    claiming("[::ffff:192.0.2.1]:1").ping();
    for source in ["192.0.2.66:1", "[::ffff:192.0.2.66]:1", "198.51.100.1:1"] {
        claiming(source).expect_reset();
    }
    ringway.expect_errors("denied", 3);
}
