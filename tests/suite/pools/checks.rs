//! What each kind of probe sends, and what passes.

mod commands;
mod options;
mod protocols;
mod verdicts;

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::thread;

use ringway_tests::http::Endpoint;
use ringway_tests::peers::{certificate, nginx_http};
use ringway_tests::*;

/// Whether the first probe with these keys passes. A client waits for that result.
fn passes(lab: &Lab, backend: SocketAddr, keys: &str) -> bool {
    let service = Service::tcp([backend]).pool(&format!(
        "health = {{ timeout = '4s', interval = '1h', {keys} }}"
    ));
    let ringway = lab.start(service);
    let _client = Conn::try_open(None, FRONT);
    let up = || ringway.metric("ringway_backend_up") == 1;
    eventually("there is a verdict", || {
        up() || ringway.metric("ringway_connection_errors_total{cause=no_backend}") == 1
    });
    up()
}

#[apply(one_engine)]
fn a_tcp_probe_passes_if_it_connects(lab: &Lab) {
    let live = Server::echo();
    let live6 = Server::echo_at(unused6());
    let silent = Backend::unresponsive();
    let verdicts = [live.addr, live6.addr, unused(), silent.addr]
        .map(|backend| passes(lab, backend, "kind = 'tcp'"));
    assert_eq!(verdicts, [true, true, false, false]);
}

#[apply(one_engine)]
fn an_http_probe_judges_the_status_and_the_body(lab: &Lab) {
    let endpoint = Endpoint::at(unused(), 200);
    for (status, body, keys, expected) in [
        (200, "", "", true),
        (204, "", "", true),
        (404, "", "", false),
        (503, "", "", false),
        (401, "", "status = 401", true),
        (200, "", "status = 401", false),
        (200, "role: primary", "expect = 'primary'", true),
        (200, "role: replica", "expect = 'primary'", false),
        (500, "role: primary", "expect = 'primary'", false),
    ] {
        endpoint.answer(status, body);
        assert_eq!(
            passes(lab, endpoint.server.addr, &format!("kind = 'http', {keys}")),
            expected,
            "{status} {body:?} with {keys}"
        );
    }
}

#[apply(one_engine)]
fn an_http_probe_understands_every_framing_of_a_body(lab: &Lab) {
    for response in [
        "HTTP/1.0 200 OK\r\n\r\nprimary",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\npri\r\n4\r\nmary\r\n0\r\n\r\n",
        "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 7\r\n\r\nprimary",
    ] {
        let backend = Server::serve(unused(), |conn| {
            while !conn.try_read_line()?.is_empty() {}
            for piece in response.as_bytes().chunks(5) {
                conn.io().write_all(piece)?;
                thread::sleep(millis(2));
            }
            Ok(())
        });
        assert!(
            passes(lab, backend.addr, "kind = 'http', expect = 'primary'"),
            "{response:?}"
        );
    }
}

#[apply(one_engine)]
fn an_http_probe_asks_what_and_where_it_is_told(lab: &Lab) {
    let (pools_port, own_port) = (Endpoint::at(unused(), 200), Endpoint::at(unused(), 200));
    let [a, b] = ["a", "b"].map(Server::named);
    let service = Service::tcp([
        a.to_string(),
        b.with(&format!("health_port = {}", own_port.server.addr.port())),
    ]);
    let keys = "kind = 'http', method = 'OPTIONS', path = '/ready?full=1', host = 'db.test'";
    let _ringway =
        lab.start(service.checked(&format!("{keys}, port = {}", pools_port.server.addr.port())));
    for endpoint in [pools_port, own_port] {
        endpoint.expect_requests(1);
        let request = &endpoint.requests()[0];
        assert!(
            request.starts_with("OPTIONS /ready?full=1 HTTP/1."),
            "{request}"
        );
        assert!(
            request.to_lowercase().contains("\nhost: db.test\n"),
            "{request}"
        );
    }
    assert_eq!(a.accepted() + b.accepted(), 0);
}

#[apply(one_engine)]
fn an_https_probe_verifies_the_certificate_unless_told_not_to(lab: &Lab) {
    certificate(lab, "DNS:api.test,IP:127.0.0.1");
    let web = unused();
    let plain = Endpoint::at(unused(), 200);
    let tls = "ssl_certificate cert.pem; ssl_certificate_key key.pem;";
    let _nginx = nginx_http(
        lab,
        web,
        &format!(
            "server {{ listen {web} ssl; {tls} location = /readyz {{ return 200; }} location / {{ return 500; }} }}"
        ),
    );
    for (backend, keys, expected) in [
        (web, "path = '/readyz', ca = 'ca.pem'", true),
        (
            web,
            "path = '/readyz', ca = 'ca.pem', host = 'api.test'",
            true,
        ),
        (
            web,
            "path = '/readyz', ca = 'ca.pem', host = 'other.test'",
            false,
        ),
        (
            web,
            "path = '/readyz', verify = false, host = 'other.test'",
            true,
        ),
        (web, "path = '/readyz'", false),
        (web, "path = '/broken', ca = 'ca.pem'", false),
        (plain.server.addr, "verify = false", false),
    ] {
        assert_eq!(
            passes(lab, backend, &format!("kind = 'https', {keys}")),
            expected,
            "{keys}"
        );
    }
}

#[apply(one_engine)]
fn steps_hold_a_dialogue(lab: &Lab) {
    let backend = Server::named("220 ready");
    for (steps, expected) in [
        (
            "{ expect = '220' }, { send = 'one', expect = 'one' }, { send = 'two', expect = 'two' }",
            true,
        ),
        ("{ expect = '220' }, { expect = 'ready' }", true),
        ("{ expect = '554' }", false),
        (
            "{ send = 'one', expect = 'one' }, { send = 'two', expect = 'one' }",
            false,
        ),
    ] {
        assert_eq!(
            passes(
                lab,
                backend.addr,
                &format!("kind = 'tcp', steps = [{steps}]")
            ),
            expected,
            "{steps}"
        );
    }
}

#[apply(one_engine)]
fn a_udp_probe_judges_the_answer(lab: &Lab) {
    let talking = UdpServer::named("pong");
    let mute = Udp::backend();
    for (backend, step, expected) in [
        (talking.addr, "send = 'ping', expect = 'pong'", true),
        (talking.addr, "send = 'ping', expect = 'other'", false),
        (mute.addr, "send = 'ping', expect = 'pong'", false),
        (mute.addr, "send = 'ping'", true),
        (unused(), "send = 'ping'", false),
    ] {
        assert_eq!(
            passes(
                lab,
                backend,
                &format!("kind = 'udp', steps = [{{ {step} }}]")
            ),
            expected,
            "{backend}: {step}"
        );
    }
}

#[apply(one_engine)]
fn a_password_in_a_step_is_never_shown(lab: &Lab) {
    // This backend even sends the password back.
    let backend = Server::echo();
    let service = |keys| {
        Service::tcp([&backend]).checked(&format!(
            "kind = 'tcp', steps = [{{ send = 'AUTH hunter2', {keys} }}]"
        ))
    };
    let ringway = lab
        .launch(service("expect = '+OK'"))
        .args("--log-level debug")
        .start();
    Conn::expect_turned_away(None, FRONT);

    let refused = [service("expcet = '+OK'"), service("expect = ")]
        .map(|config| ringway.try_reload(config).failure(2, &["ringway.toml"]));
    let mut shown = vec![
        lab.check(service("expect = '+OK'").to_string()).success(),
        ringway.log(),
    ];
    shown.extend(["/", "/status.json", "/metrics"].map(|path| http::get(METRICS, path).ok()));
    shown.extend(["status", "status --json"].map(|command| ringway.admin(command).success()));
    for text in shown.iter().chain(&refused) {
        assert!(!text.contains("hunter2"), "{text}");
    }
}

#[apply(one_engine)]
fn a_probe_carries_a_header_where_traffic_would(lab: &Lab) {
    let (backend, other) = (Backend::new(), Backend::new());
    let first_probe = |version: &str, keys: &str, probed: &Backend| {
        let service = Service::tcp([&backend]).listener(&format!("send_proxy = '{version}'"));
        let _ringway = lab.start(service.pool(&format!(
            "health = {{ interval = '1h', steps = [{{ send = 'probe' }}], {keys} }}"
        )));
        let mut bytes = Vec::new();
        let _ = probed.accept().io().read_to_end(&mut bytes);
        bytes
            .strip_suffix(b"probe")
            .expect("no probe came")
            .to_vec()
    };
    let local = header::v2_raw(0x20, 0x00, &[]);
    let elsewhere = format!("port = {}", other.addr.port());
    assert_eq!(first_probe("v2", "", &backend), local);
    assert!(ppp::v1::Header::try_from(first_probe("v1", "", &backend).as_slice()).is_ok());
    assert_eq!(first_probe("v2", "send_proxy = 'off'", &backend), b"");
    assert_eq!(first_probe("v2", &elsewhere, &other), b"");
    assert_eq!(
        first_probe("off", &format!("{elsewhere}, send_proxy = 'v2'"), &other),
        local
    );
}

#[apply(one_engine)]
fn nginx_accepts_a_probes_header(lab: &Lab) {
    let web = unused();
    let _nginx = nginx_http(
        lab,
        web,
        &format!("server {{ listen {web} proxy_protocol; return 200; }}"),
    );
    for (version, expected) in [("v1", true), ("v2", true), ("off", false)] {
        assert_eq!(
            passes(
                lab,
                web,
                &format!("kind = 'http', send_proxy = '{version}'")
            ),
            expected,
            "{version}"
        );
    }
}

#[apply(both_engines)]
fn a_probe_ends_by_its_timeout_whatever_the_answer_and_the_next_one_runs(lab: &Lab) {
    let endless = |start: &'static str, piece: &'static [u8], pause| {
        Server::serve(unused(), move |conn| {
            conn.io().write_all(start.as_bytes())?;
            loop {
                conn.io().write_all(piece)?;
                thread::sleep(millis(pause));
            }
        })
    };
    let backends = [
        endless("HTTP/1.1 200 OK\r\n\r\n", &[b'x'; 64 * KIB], 0),
        endless("HTTP/1.1 200 OK\r\nX-Endless: ", &[b'x'; 64 * KIB], 0),
        endless(
            "HTTP/1.1 200 OK\r\nContent-Length: 99999999999999\r\n\r\n",
            b"x",
            20,
        ),
        endless("", b"HTTP/1.1 100 Continue\r\n\r\n", 1),
        endless("", b"H", 50),
        endless("", noise(0, 1000), 1),
    ];
    for keys in [
        "kind = 'http', expect = 'healthy'",
        "kind = 'https', verify = false",
        "steps = [{ expect = 'healthy' }]",
    ] {
        let ringway =
            lab.start(Service::tcp(&backends).checked(&format!("timeout = '200ms', {keys}")));
        let rounds = |count| {
            for (backend, before) in backends
                .iter()
                .zip(backends.each_ref().map(Server::accepted))
            {
                eventually("more probes come", || backend.accepted() >= before + count);
            }
        };
        rounds(2);
        let memory = ringway.resident_bytes();
        let descriptors = ringway.descriptors();
        rounds(8);
        assert_eq!(ringway.metric("ringway_backend_up"), 0, "{keys}");
        assert!(ringway.descriptors() <= descriptors + backends.len());
        assert!(ringway.resident_bytes() < memory + 8 * MIB);
    }
}

#[apply(one_engine)]
fn thousands_of_backends_are_probed_again_and_again_beside_traffic(lab: &Lab) {
    const BACKENDS: usize = 2000;
    lab.host();
    let sink = Server::echo_at(addr("0.0.0.0:18080"));
    let live = Server::echo();
    let addresses =
        (0..BACKENDS).map(|index| format!("127.1.{}.{}:18080", index / 250, index % 250 + 1));
    let probed = Service::tcp(addresses)
        .named("probed")
        .on(unused())
        .pool("health = { interval = '2s', timeout = '1m' }");

    let ringway = lab.start(format!("{}{probed}", Service::tcp([&live])));
    let client = Conn::open(FRONT);
    within(secs(60), "two rounds are over", || {
        client.ping();
        sink.accepted() >= 2 * BACKENDS
    });
    ringway.expect_metric("ringway_backend_up{pool=probed}", BACKENDS);
}

/// A socket that dials a closed local port may be given that very port, and so reach itself.
#[apply(one_engine)]
fn a_probe_that_reaches_itself_does_not_pass(lab: &Lab) {
    lab.host()
        .sysctl("net.ipv4.ip_local_port_range", "40000 40001");
    for keys in [
        "kind = 'tcp'",
        "kind = 'udp', steps = [{ send = 'ping', expect = 'ping' }]",
    ] {
        let ringway = lab.start(Service::tcp(["127.0.0.1:40000"]).checked(keys));
        throughout(secs(2), || {
            let status = ringway.admin_json("status");
            assert_ne!(status["pools"][0]["backends"][0]["state"], "up", "{keys}");
        });
    }
}

#[apply(one_engine)]
fn a_wrong_answer_is_told_from_none(lab: &Lab) {
    const STEPS: &str = "steps = [{ send = 'x', expect = 'master' }]";
    const HTTP: &str = "kind = 'http', expect = 'master'";
    let talker = Server::named("slave");
    let silent = Backend::new();
    let echo = unused();
    let web = Endpoint::at(unused(), 200);
    let endless = Server::named("HTTP/1.1 200 OK\r\n\r\nslave");
    let _echo = UdpServer::echo_at(echo);
    web.answer(200, "slave");
    for (backend, keys, reason) in [
        (
            talker.to_string(),
            STEPS,
            "bytes without the text that step 1 expects, and timed out",
        ),
        (
            silent.to_string(),
            STEPS,
            "waiting for the text that step 1 expects",
        ),
        (
            echo.to_string(),
            &format!("kind = 'udp', {STEPS}"),
            "got 1 bytes without the text",
        ),
        (
            web.server.to_string(),
            HTTP,
            "got 5 bytes without the expected text",
        ),
        (
            endless.to_string(),
            HTTP,
            "bytes without the expected text, and timed out",
        ),
    ] {
        let ringway =
            lab.start(Service::tcp([backend]).checked(&format!("timeout = '200ms', {keys}")));
        eventually(reason, || {
            ringway.backends()[0]["last_failure"]["reason"]
                .to_string()
                .contains(reason)
        });
    }
}

#[apply(one_engine)]
fn pools_that_check_an_address_alike_share_one_probe(lab: &Lab) {
    let web = Endpoint::at(unused(), 200);
    let fronts = [unused(), unused(), unused()];
    let pools = |numbers: &[usize], interval: &str| {
        let health = format!("health = {{ kind = 'http', interval = '{interval}' }}");
        let pool = |&n: &usize| {
            let service = Service::tcp([&web.server]).named(&format!("pool{n}"));
            service.on(fronts[n]).pool(&health).to_string()
        };
        numbers.iter().map(pool).collect::<String>()
    };
    let ringway = lab.start(pools(&[0, 1], "1h"));
    ringway.expect_count_up(2);
    ringway.reload(pools(&[0, 1, 2], "1h"));
    ringway.expect_count_up(3);
    assert_eq!(web.requests().len(), 1);

    // The probe outlives the pool that began it.
    ringway.reload(pools(&[0, 1, 2], "50ms"));
    ringway.reload(pools(&[1, 2], "50ms"));
    web.answer(503, "");
    ringway.expect_count_up(0);
}
