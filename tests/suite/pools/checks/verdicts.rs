//! A health result is about the backend: not about our own shortages, nor about other pools.

use std::io::Write;
use std::net::UdpSocket;
use std::sync::{Arc, Mutex};
use std::thread;

use ringway_tests::peers::redis;
use ringway_tests::tls::{Ca, TLS13, Tls, pair};
use ringway_tests::*;

const SOURCE: &str = "source_address = '127.0.0.9'";

#[track_caller]
fn expect_reason(ringway: &Ringway<'_>, words: &str) {
    eventually(&format!("the last failure says {words}"), || {
        let reason = &ringway.backends()[0]["last_failure"]["reason"];
        reason.as_str().is_some_and(|text| text.contains(words))
    });
}

fn failed_probes(ringway: &Ringway<'_>) -> usize {
    ringway.metric("ringway_backend_checks_total{result=fail}")
}

#[apply(both_engines)]
fn a_pool_that_uses_up_the_source_ports_takes_no_backend_down(lab: &Lab) {
    let busy = Server::echo();
    let quiet = Server::echo();
    let front = unused();
    let checked = |backend: &Server| {
        let service = Service::tcp([backend]).checked("kind = 'tcp'");
        service.pool(SOURCE).pool("on_backend_down = 'close'")
    };
    let other = checked(&quiet).named("other").on(front);
    let ringway = lab.start(format!("{}{other}", checked(&busy)));
    ringway.expect_count_up(2);
    let clients = [(); 4].map(|()| Conn::open(FRONT));
    for conn in &clients {
        conn.ping();
    }

    // The range shrinks to ports that connections to the busy backend hold.
    let held = lab
        .host()
        .run("ss", &format!("-Htn src 127.0.0.9 dst {busy}"));
    let source = held
        .split_whitespace()
        .find(|word| word.starts_with("127.0.0.9:"));
    let port = addr(source.unwrap()).port();
    let range = "net.ipv4.ip_local_port_range";
    lab.host().sysctl(range, &format!("{port} {port}"));
    ringway.expect_log(&["WARN", "probe skipped", "short of ports"]);
    throughout(millis(500), || clients.iter().for_each(Conn::ping));
    lab.host().sysctl(range, "32768 60999");
    assert_eq!(failed_probes(&ringway), 0);
    assert_eq!(ringway.metric("ringway_backend_up"), 2);
}

#[apply(one_engine)]
fn a_first_probe_that_finds_no_port_is_made_again_and_counts_for_nothing(lab: &Lab) {
    let range = "net.ipv4.ip_local_port_range";
    let backend = Server::echo();
    let _udp = UdpServer::echo_at(backend.addr);
    for (keys, source) in [
        ("kind = 'tcp'", ""),
        ("kind = 'tcp'", SOURCE),
        ("kind = 'udp'", ""),
        ("kind = 'udp'", SOURCE),
    ] {
        let port = unused().port();
        let everywhere = addr(&format!("0.0.0.0:{port}"));
        let _taken = (
            Backend::at(everywhere),
            UdpSocket::bind(everywhere).unwrap(),
        );
        lab.host().sysctl(range, &format!("{port} {port}"));
        let health = format!("health = {{ {keys}, interval = '1h', timeout = '200ms' }}");
        let ringway = lab.start(Service::tcp([&backend]).pool(source).pool(&health));
        ringway.expect_log(&["WARN", "probe skipped", "short of ports"]);

        lab.host().sysctl(range, "32768 60999");
        ringway.expect_up(&backend);
        assert_eq!(failed_probes(&ringway), 0, "{keys} {source}");
    }
}

#[apply(one_engine)]
fn a_backend_that_this_host_has_no_address_for_starts_as_down(lab: &Lab) {
    lab.host();
    let backend = Server::echo();
    let service = Service::tcp([&backend]).pool("source_address = '203.0.113.9'");
    lab.start(service.checked("kind = 'tcp'"))
        .expect_down(&backend);
}

#[apply(one_engine)]
fn a_tls_13_backend_that_refuses_our_certificate_is_down(lab: &Lab) {
    #[derive(Clone, Copy, Debug)]
    enum Manner {
        Prompt,
        SlowWithoutTickets,
        WithoutAlert,
    }
    let (ca, stranger) = (Ca::new(lab, "ca"), Ca::new(lab, "stranger"));
    ca.issue("db", &["db.test"]);
    ca.issue("known", &[]);
    stranger.issue("unknown", &[]);
    for manner in [
        Manner::Prompt,
        Manner::SlowWithoutTickets,
        Manner::WithoutAlert,
    ] {
        let mut config = ca.server(&TLS13, "db", true);
        if let Manner::SlowWithoutTickets = manner {
            config.send_tls13_tickets = 0;
        }
        let config = Arc::new(config);
        let backend = Server::serve(unused(), move |conn| {
            let mut state = rustls::ServerConnection::new(config.clone()).unwrap();
            while state.read_tls(&mut conn.io())? > 0 {
                let processed = state.process_new_packets();
                match (&processed, manner) {
                    (Err(_), Manner::WithoutAlert) => break,
                    (Err(_), Manner::SlowWithoutTickets) => thread::sleep(millis(400)),
                    _ => {}
                }
                while state.wants_write() {
                    state.write_tls(&mut conn.io())?;
                }
                if !processed.is_ok_and(|io| !io.peer_has_closed()) {
                    break;
                }
            }
            conn.socket().shutdown(std::net::Shutdown::Write)
        });
        for (own, state) in [("known", "up"), ("unknown", "down")] {
            let tls = format!(
                "tls = {{ ca = 'ca.pem', server_name = 'db.test', {} }}",
                pair(own)
            );
            let health = "health = { interval = '1h', timeout = '1m' }";
            let ringway = lab.start(Service::tcp([&backend]).pool(&tls).pool(health));
            eventually_eq(
                &format!("the state with {own} before a {manner:?} server"),
                || ringway.backends()[0]["state"].clone(),
                state,
            );
            if state == "down" {
                expect_reason(&ringway, "TLS: ");
            }
        }
    }
}

#[apply(one_engine)]
fn a_tls_13_backend_that_wants_a_certificate_says_so_in_its_check(lab: &Lab) {
    let ca = Ca::new(lab, "ca");
    let backend = Backend::new();
    ca.issue("db", &["db.test"]);
    let ringway = lab.start(
        Service::tcp([&backend])
            .pool("tls = { ca = 'ca.pem', server_name = 'db.test' }")
            .pool("health = { interval = '1h', timeout = '1m', steps = [{ send = 'hello' }] }"),
    );
    let probe = backend.accept();
    let _open = probe.io().try_clone().unwrap();
    assert!(Tls::accept(probe, &ca.server(&TLS13, "db", true)).is_err());
    ringway.expect_down(&backend);
    expect_reason(&ringway, "set `cert` and `key`");
}

#[apply(one_engine)]
fn a_failure_quotes_redis_but_not_the_password(lab: &Lab) {
    let server = unused();
    let _redis = redis(lab, server, "--requirepass sesame");
    for (command, words) in [
        ("AUTH", "the reply starts \"-WRONGPASS invalid"),
        ("ATUH", "the reply starts \"-ERR unknown command"),
    ] {
        let steps = format!("steps = [{{ send = \"{command} hunter2\\r\\n\", expect = '+OK' }}]");
        let ringway = lab.start(Service::tcp([server]).checked(&steps));
        expect_reason(&ringway, words);
        ringway.expect_log(&["backend is down", "the reply starts"]);
        assert!(!ringway.log().contains("hunter2"));
    }
}

#[apply(one_engine)]
fn any_unexpected_reply_is_quoted_as_safe_text(lab: &Lab) {
    const STEPS: &str = "steps = [{ send = 'ping', expect = 'pong' }]";
    const HTTP: &str = "kind = 'http', expect = 'pong'";
    let closing = Server::serve(unused(), |conn| {
        conn.io().write_all(b"\x1b[2Jno\xff\nmore")?;
        conn.socket().shutdown(std::net::Shutdown::Write)
    });
    let udp = UdpServer::named("busy");
    let ssh = Server::named("SSH-2.0-x");
    let unfinished = Server::serve(unused(), |conn| {
        conn.io()
            .write_all(b"HTTP/1.1 200 OK\r\nSet-Cookie: secret")?;
        std::io::copy(&mut conn.io(), &mut std::io::sink()).map(drop)
    });
    let body = Server::named("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbusy");
    for (backend, keys, quoted) in [
        (closing.addr, STEPS, r#""\x1b[2Jno\xff\nmore""#),
        (udp.addr, &format!("kind = 'udp', {STEPS}"), r#""busy""#),
        (ssh.addr, HTTP, r#""SSH-2.0-x""#),
        (unfinished.addr, HTTP, r#""HTTP/1.1 200 OK""#),
        (body.addr, HTTP, r#""busy""#),
    ] {
        let ringway = lab.start(Service::tcp([backend]).checked(keys));
        expect_reason(&ringway, &format!("the reply starts {quoted}"));
    }
}

#[apply(one_engine)]
fn a_question_mark_is_refused_where_it_cannot_work(lab: &Lab) {
    let long = format!("expect_hex = '{}'", "0?".repeat(65));
    for (step, words) in [("send_hex = '0?'", "cannot hold"), (&long, "64 bytes")] {
        let service = Service::tcp([unused()]).checked(&format!("steps = [{{ {step} }}]"));
        lab.check(service.to_string()).failure(2, &[words]);
    }
}

#[apply(one_engine)]
fn a_new_pool_is_probed_ahead_of_a_large_one_whose_check_keeps_changing(lab: &Lab) {
    const BACKENDS: usize = 10_000;
    lab.host();
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let log = arrivals.clone();
    let _sink = UdpServer::serve(addr("0.0.0.0:18080"), move |probe| {
        log.lock().unwrap().push(probe);
        None
    });
    let health = |text: &str| {
        let keys = "kind = 'udp', interval = '1h', timeout = '20ms'";
        format!("health = {{ {keys}, steps = [{{ send = '{text}' }}] }}")
    };
    let addresses = (0..BACKENDS).map(|n| format!("127.1.{}.{}:18080", n / 250, n % 250 + 1));
    let large = Service::tcp(addresses).named("large");
    let ringway = lab.start(large.clone().pool(&health("0")));
    for round in 1..8 {
        ringway.reload(large.clone().pool(&health(&round.to_string())));
    }
    let new = Service::tcp(["127.0.0.1:18080"]).named("new").on(unused());
    ringway.reload(format!(
        "{}{}",
        large.pool(&health("8")),
        new.pool(&health("new"))
    ));

    let position = || {
        arrivals
            .lock()
            .unwrap()
            .iter()
            .position(|probe| probe == b"new")
    };
    eventually("the new pool is probed", || position().is_some());
    let position = position().unwrap();
    let arrivals = arrivals.lock().unwrap();
    let ahead = arrivals[..position]
        .iter()
        .filter(|probe| *probe == b"8")
        .count();
    assert!(ahead < BACKENDS / 2, "{ahead} probes went first");
}

#[apply(one_engine)]
fn a_pool_of_silent_backends_does_not_keep_another_from_being_probed(lab: &Lab) {
    lab.host();
    let silent = Backend::at(addr("0.0.0.0:18080"));
    let live = Server::echo();
    let check = "health = { interval = '1h', timeout = '1h', steps = [{ expect = 'up' }] }";
    let large = Service::tcp((1..=200).map(|n| format!("127.0.1.{n}:18080"))).pool(check);
    let launch = lab.launch(&large);
    let ringway = launch
        .limit(rustix::process::Resource::Nofile, 256, 256)
        .start();
    let probes = Vec::from_iter((0..64).map(|_| silent.accept()));
    let small = Service::tcp([&live]).named("small").on(unused());
    ringway.reload(format!("{large}{}", small.pool("health = 'tcp'")));

    // 136 of the large pool's probes still wait, and the small pool's need not wait for them all.
    for probe in &probes {
        probe.send("up");
    }
    ringway.expect_up(&live);
}
