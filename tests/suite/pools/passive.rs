//! Which failures passive health checks count against a backend.

use std::io::Read;
use std::net::SocketAddr;

use ringway_tests::tls::{Ca, Tls, pair};
use ringway_tests::*;
use rustls::version::TLS13;

const EJECT: &str = "passive_health = { fall = 3, duration = '1h' }";

/// How many of `count` clients, one after another, are not greeted.
fn failures(count: usize) -> usize {
    let is_greeted = |client: Conn| client.try_read_line().is_ok();
    let fails = |_: &usize| !Conn::try_open(None, FRONT).is_ok_and(is_greeted);
    (0..count).filter(fails).count()
}

/// A server that resets each client once it has read `len` bytes, or the client's FIN.
fn resetting_after(len: u64) -> Server {
    Server::serve(unused(), move |conn| {
        conn.socket().set_linger(Some(secs(0)))?;
        conn.io().take(len).read_to_end(&mut Vec::new()).map(drop)
    })
}

#[apply(both_engines)]
fn a_backend_that_accepts_and_resets_is_ejected(lab: &Lab) {
    let bad = resetting_after(0);
    let good = Server::named("good");
    let ringway = lab.start(Service::tcp([&bad, &good]).pool(EJECT));
    assert_eq!(failures(40), 3);
    ringway.expect_metric("ringway_backend_errors_total{cause=reset}", 3);
    ringway.expect_log(&["ejected", "reset"]);
}

#[apply(both_engines)]
fn a_backend_that_resets_each_request_is_ejected(lab: &Lab) {
    let bad = resetting_after(1);
    let ringway = lab.start(Service::tcp([&bad]).pool(EJECT));
    for _ in 0..3 {
        let client = Conn::open(FRONT);
        client.send("?");
        client.expect_reset();
    }
    ringway.expect_metric("ringway_backend_ejections_total", 1);
}

#[apply(both_engines)]
fn a_reset_after_an_answer_or_after_a_bare_probe_ejects_nobody(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(Service::tcp([&backend]).pool(EJECT));
    for _ in 0..4 {
        let (client, server) = backend.connect(FRONT);
        server.stream_to(&client, 1);
        server.reset();
        client.expect_reset();
    }
    for _ in 0..4 {
        let (client, server) = backend.connect(FRONT);
        client.finish();
        server.expect_eof();
        server.reset();
        client.expect_reset();
    }
    assert_eq!(ringway.metric("ringway_backend_ejections_total"), 0);
}

#[apply(both_engines)]
fn a_backend_that_refuses_our_certificate_is_ejected(lab: &Lab) {
    let (ca, stranger) = (Ca::new(lab, "ca"), Ca::new(lab, "stranger"));
    ca.issue("db", &["db.test"]);
    stranger.issue("ringway", &[]);
    let (bad, good) = (Backend::new(), Backend::new());
    let tls = format!(
        "tls = {{ ca = 'ca.pem', server_name = 'db.test', {} }}",
        pair("ringway")
    );
    let service = Service::tcp([&bad, &good]).pool("balance = 'first'");
    let ringway = lab.start(service.pool(&tls).pool(EJECT));
    for _ in 0..3 {
        let client = Conn::open(FRONT);
        assert!(Tls::accept(bad.accept(), &ca.server(&TLS13, "db", true)).is_err());
        client.expect_reset();
    }
    ringway.expect_metric("ringway_backend_ejections_total", 1);
    let client = Conn::open(FRONT);
    let mut server = Tls::accept(good.accept(), &ca.server(&TLS13, "db", false)).unwrap();
    server.send("hello");
    client.expect("hello");
}

#[apply(both_engines)]
fn closed_ports_of_a_range_move_no_client_of_an_open_one(lab: &Lab) {
    let hosts = ["127.0.1.1", "127.0.1.2"];
    let _servers = hosts.map(|host| Server::named_at(host, SocketAddr::new(ip(host), PORT)));
    let service = Service::tcp(hosts).on(format!("127.0.0.1:{PORT}-{}", PORT + 9));
    let ringway = lab.start(
        service
            .pool("balance = 'client_ip'\nretries = 0")
            .pool(EJECT),
    );
    let clients: Vec<_> = (1..=20).map(|n| ip(&format!("127.0.2.{n}"))).collect();
    let servers = || {
        Vec::from_iter(
            clients
                .iter()
                .map(|&from| Conn::open_from(from, FRONT).read_line()),
        )
    };
    let before = servers();

    for port in [1, 2, 3, 9, 9, 9] {
        Conn::expect_turned_away(
            Some((clients[0], 0).into()),
            (FRONT.ip(), PORT + port).into(),
        );
    }
    assert_eq!(servers(), before);
    // The port that failed three times is ejected by itself.
    ringway.expect_metric("ringway_backend_ejections_total", 1);
    assert_eq!(ringway.metric("ringway_backend_up"), 2);
}

#[apply(one_engine)]
fn a_backend_that_takes_the_only_port_is_ejected_as_a_whole(lab: &Lab) {
    let _live = Server::named_at("live", SocketAddr::new(ip("127.0.1.2"), PORT));
    let ringway = lab.start(
        Service::tcp(["127.0.1.1", "127.0.1.2"])
            .on(FRONT)
            .pool(EJECT),
    );
    assert_eq!(failures(10), 0);
    assert_eq!(ringway.backends()[0]["state"], "ejected");
}

#[apply(one_engine)]
fn a_pool_that_loses_its_last_backend_says_so(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab.start(Service::tcp([&backend]).checked("timeout = '10s'"));
    ringway.expect_up(&backend);
    backend.stop();
    ringway.expect_log(&["WARN", "no backend available", "main"]);
    let _back = Server::echo_at(backend.addr);
    ringway.expect_log(&["available again", "main"]);
}
