//! TLS to the backends.

use std::thread;

use ringway_tests::tls::{Ca, TLS12, TLS13, Tls, pair};
use ringway_tests::*;

const TLS: &str = "tls = { ca = 'ca.pem', server_name = 'db.test' }";

fn authority(lab: &Lab) -> Ca<'_> {
    let ca = Ca::new(lab, "ca");
    ca.issue("db", &["db.test"]);
    ca
}

#[apply(both_engines)]
fn streams_and_their_endings_pass_both_ways(lab: &Lab) {
    const LEN: usize = 8 * MIB;
    let ca = authority(lab);
    let backend = Backend::new();
    let ringway = lab.start(Service::tcp([&backend]).pool(TLS));
    for version in [&TLS12, &TLS13] {
        let config = ca.server(version, "db", false);
        let accept = || Tls::accept(backend.accept(), &config).unwrap();
        let client = Conn::open(FRONT).paired_with_tls();
        thread::scope(|scope| {
            scope.spawn(|| {
                client.send_stream(LEN);
                client.finish();
                client.expect_stream(LEN);
                client.expect_eof();
            });
            let mut server = accept();
            server.expect_stream(LEN);
            server.expect_close_notify();
            server.send_stream(LEN);
            server.finish();
        });

        let client = Conn::open(FRONT);
        let mut server = accept();
        assert!(server.was_resumed());
        server.send("half of it");
        server.tcp.finish();
        client.expect("half of it");
        client.expect_reset();

        let client = Conn::open(FRONT);
        let mut server = accept();
        server.send("220");
        client.expect("220");
        client.reset();
        server.expect_abort();
    }
    ringway.expect_errors("backend_truncated", 2);
    ringway.expect_errors("client_reset", 2);
    assert_eq!(ringway.metric("ringway_connection_errors_total"), 4);
}

#[apply(both_engines)]
fn a_backend_whose_handshake_fails_is_blamed_and_gets_no_byte(lab: &Lab) {
    let ca = authority(lab);
    ca.issue("misnamed", &["other.test"]);
    Ca::new(lab, "rival").issue("forged", &["db.test"]);
    let [misnamed, forged, plain, mute, good] = [(); 5].map(|()| Backend::new());
    let service = Service::tcp([&misnamed, &forged, &plain, &mute, &good]).pool(TLS);
    let ringway = lab.start(service.pool("balance = 'first'\nretries = 4\nconnect_timeout = '2s'"));

    let client = Conn::open(FRONT);
    client.send("secret");
    client.finish();
    for (backend, stem) in [(&misnamed, "misnamed"), (&forged, "forged")] {
        assert!(Tls::accept(backend.accept(), &ca.server(&TLS13, stem, false)).is_err());
    }
    plain.accept().send("220 no TLS here\r\n");
    let mut server = Tls::accept(good.accept(), &ca.server(&TLS13, "db", false)).unwrap();
    server.expect("secret");
    server.expect_close_notify();
    server.finish();
    client.expect_eof();

    ringway.expect_clean_ends();
    assert_eq!(ringway.metric("ringway_backend_errors_total{cause=tls}"), 3);
    assert_eq!(
        ringway.metric("ringway_backend_errors_total{cause=timeout}"),
        1
    );
    assert_eq!(ringway.metric("ringway_backend_connections_total"), 1);
    ringway.expect_log(&[&forged.to_string(), "unknown issuer"]);
    ringway.expect_log(&[&misnamed.to_string(), "other.test"]);
}

#[apply(both_engines)]
fn verification_is_on_unless_it_is_switched_off(lab: &Lab) {
    let ca = authority(lab);
    let backend = Backend::new();
    let config = ca.server(&TLS13, "db", false);
    let ringway = lab.start(Service::tcp([&backend]).pool("tls = { ca = 'ca.pem' }"));
    let client = Conn::open(FRONT);
    assert!(
        Tls::accept(backend.accept(), &config).is_err(),
        "its address is not in its certificate"
    );
    client.expect_reset();
    ringway.expect_errors("no_backend", 1);

    ringway.reload(Service::tcp([&backend]).pool("tls = { verify = false }"));
    let client = Conn::open(FRONT);
    Tls::accept(backend.accept(), &config)
        .unwrap()
        .send("hello");
    client.expect("hello");
}

#[apply(both_engines)]
fn a_backend_is_known_by_its_dns_name(lab: &Lab) {
    let ca = authority(lab);
    let backend = Backend::new();
    let dns = peers::own_resolver(lab);
    let _dnsmasq = peers::dnsmasq(
        lab,
        dns,
        &format!("--host-record=db.test,{}", backend.addr.ip()),
    );
    let _ringway = lab.start(
        Service::tcp([format!("db.test:{}", backend.addr.port())]).pool("tls = { ca = 'ca.pem' }"),
    );
    let client = Conn::open(FRONT);
    Tls::accept(backend.accept(), &ca.server(&TLS13, "db", false))
        .unwrap()
        .send("hello");
    client.expect("hello");
}

#[apply(both_engines)]
fn encrypting_again_carries_header_protocol_and_our_certificate(lab: &Lab) {
    let ca = authority(lab);
    let backend = Backend::new();
    ca.issue("ringway", &[]);
    let service = Service::tcp([&backend])
        .listener(&format!(
            "send_proxy = 'v2'\ntls = {{ {}, alpn = 'h2' }}",
            pair("db")
        ))
        .pool(&TLS.replace(" }", &format!(", {} }}", pair("ringway"))));
    let ringway = lab.start(service);
    let mut front = ca.client(&TLS13, None);
    let mut back = ca.server(&TLS13, "db", true);
    front.alpn_protocols = vec!["h2".into()];
    back.alpn_protocols = vec!["http/1.1".into(), "h2".into()];

    let mut client = Tls::open(FRONT, &front, "db.test");
    let conn = backend.accept();
    header::read_v2(&conn);
    let mut server = Tls::accept(conn, &back).unwrap();
    assert_eq!(server.state.alpn_protocol(), Some(&b"h2"[..]));
    assert_eq!(server.peer_certificate(), ca.chain("ringway")[0]);
    thread::scope(|scope| {
        scope.spawn(|| {
            server.send_stream(4 * MIB);
            server.finish();
            server.expect_close_notify();
        });
        client.expect_stream(4 * MIB);
        client.expect_close_notify();
        client.finish();
    });
    ringway.expect_clean_ends();
}

#[apply(one_engine)]
fn probes_of_the_traffic_port_speak_the_pools_tls(lab: &Lab) {
    let ca = authority(lab);
    ca.issue("misnamed", &["other.test"]);
    ca.issue("ringway", &[]);
    let (good, bad) = (unused(), unused());
    let server = |at, stem| {
        format!(
            "server {{ listen {at} ssl; ssl_certificate {stem}.pem; ssl_certificate_key {stem}.key; \
             ssl_client_certificate ca.pem; ssl_verify_client on; return 200; }}"
        )
    };
    let _nginx = peers::nginx_http(lab, good, &(server(good, "db") + &server(bad, "misnamed")));
    let tls = TLS.replace(" }", &format!(", {} }}", pair("ringway")));
    for kind in ["tcp", "http", "https"] {
        let service = Service::tcp([good, bad]).pool(&tls);
        let ringway = lab.start(service.checked(&format!("kind = '{kind}', timeout = '10s'")));
        ringway.expect_up(good);
        ringway.expect_down(bad);
    }
    let plain = http::Endpoint::at(unused(), 200);
    let check = format!(
        "kind = 'http', timeout = '10s', port = {}",
        plain.server.addr.port()
    );
    lab.start(Service::tcp([bad]).pool(&tls).checked(&check))
        .expect_up(bad);
}
