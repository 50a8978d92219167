//! Termination: streams, their endings, and what the handshake agrees on.

use std::thread;

use ringway_tests::tls::{Ca, RSA, TLS12, TLS13, Tls, hello, pair};
use ringway_tests::*;

const NAME: &str = "web.test";

fn start<'lab>(lab: &'lab Lab, backend: &Backend, keys: &str) -> (Ca<'lab>, Ringway<'lab>) {
    let ca = Ca::new(lab, "ca");
    ca.issue("web", &[NAME]);
    let service = Service::tcp([backend]).listener(&format!("tls = {{ {}{keys} }}", pair("web")));
    (ca, lab.launch(service).workers(2).start())
}

#[apply(both_engines)]
fn streams_and_half_closes_pass_both_ways(lab: &Lab) {
    const LEN: usize = 12 * MIB;
    let backend = Backend::new();
    let (ca, ringway) = start(lab, &backend, "");
    for version in [&TLS12, &TLS13] {
        let mut client = Tls::open(FRONT, &ca.client(version, None), NAME);
        let server = backend.accept().paired_with_tls();
        thread::scope(|scope| {
            scope.spawn(|| {
                client.send_stream(LEN);
                client.finish();
                client.expect_stream(LEN);
                client.expect_close_notify();
                client.tcp.expect_eof();
            });
            server.expect_stream(LEN);
            server.expect_eof();
            server.send_stream(LEN);
            server.finish();
        });

        // The server speaks first, and closes behind full buffers.
        let mut client = Tls::open(FRONT, &ca.client(version, None), NAME);
        let server = backend.accept().paired_with_tls();
        let len = server.fill();
        server.finish();
        client.expect_stream(len);
        client.expect_close_notify();
        client.send("late");
        client.finish();
        server.expect("late");
        server.expect_eof();
    }
    ringway.expect_clean_ends();
    ringway.expect_metric("ringway_bytes_total{direction=to_backend}", 2 * (LEN + 4));
}

#[apply(both_engines)]
fn records_may_be_cut_anywhere_and_keys_may_change(lab: &Lab) {
    let backend = Backend::new();
    let (ca, _ringway) = start(lab, &backend, "");
    let mut client = Tls::open(FRONT, &ca.client(&TLS13, None), NAME);
    let server = backend.accept();
    for cut in 0..60 {
        let first = client.seal("first");
        client.update_keys();
        let rest = client.seal("and the second one");
        client.tcp.send([&first, &rest[..cut]].concat());
        server.expect("first");
        server.send("meanwhile");
        client.expect("meanwhile");
        client.tcp.send(&rest[cut..]);
        server.expect("and the second one");
    }
}

#[apply(both_engines)]
fn a_truncated_or_damaged_stream_never_looks_complete(lab: &Lab) {
    let backend = Backend::new();
    let (ca, ringway) = start(lab, &backend, "");
    for version in [&TLS12, &TLS13] {
        let connect = || {
            (
                Tls::open(FRONT, &ca.client(version, None), NAME),
                backend.accept(),
            )
        };
        let (mut client, server) = connect();
        client.send("half of it");
        client.tcp.finish();
        server.expect("half of it");
        server.expect_reset();
        client.expect_abort();

        let (mut client, server) = connect();
        let (good, mut bad) = (client.seal("good"), client.seal("bad"));
        *bad.last_mut().unwrap() ^= 1;
        client.tcp.send([good, bad].concat());
        server.expect("good");
        server.expect_reset();
        client.expect_abort();

        let (mut client, server) = connect();
        server.send("half of it");
        server.reset();
        client.expect("half of it");
        client.expect_abort();
    }
    for cause in ["client_truncated", "client_tls_error", "backend_reset"] {
        ringway.expect_errors(cause, 2);
    }
}

#[apply(both_engines)]
fn sessions_resume_on_any_worker_and_across_a_reload(lab: &Lab) {
    let backend = Backend::new();
    let (ca, ringway) = start(lab, &backend, "");
    let configs = [&TLS12, &TLS13].map(|version| ca.client(version, None));
    let visit = |config| {
        let mut client = Tls::open(FRONT, config, NAME);
        backend.accept().send("tickets come before this");
        client.expect("tickets come before this");
        client.finish();
        client.was_resumed()
    };
    for config in &configs {
        assert!(!visit(config));
        let served = |worker| {
            ringway.metric(&format!(
                "ringway_worker_connections_total{{worker={worker}}}"
            ))
        };
        let before = [0, 1].map(served);
        eventually("both workers have resumed it", || {
            assert!(visit(config));
            served(0) > before[0] && served(1) > before[1]
        });
    }
    ringway.reload(
        lab.read("ringway.toml")
            .replace("tls =", "idle_timeout = '1h'\ntls ="),
    );
    assert!(configs.iter().all(visit));
    assert_eq!(ringway.metric("ringway_tls_handshakes_total{kind=full}"), 2);
}

#[apply(both_engines)]
fn the_name_chooses_certificate_protocol_and_pool(lab: &Lab) {
    let ca = Ca::new(lab, "ca");
    ca.issue("first", &["first.test"]);
    ca.issue("wild", &["*.example.test"]);
    ca.issue("api", &["api.example.test"]);
    ca.issue_with(RSA, "rsa", &["api.example.test"]);
    let (api, other) = (Server::named("api"), Server::named("other"));
    let [first, wild, exact, rsa] = ["first", "wild", "api", "rsa"].map(pair);
    let tls = format!(
        "tls = [{{ {first} }}, {{ {wild} }}, {{ {exact}, alpn = ['h2', 'http/1.1'] }}, {{ {rsa} }}]"
    );
    let service = Service::tcp([&other])
        .listener(&tls)
        .listener("sni = { 'api.example.test' = 'api' }");
    let _ringway = lab.start(format!("{service}\n[pool.api]\nbackends = '{api}'"));

    let mut config = ca.client(&TLS13, None);
    config.alpn_protocols = vec!["http/1.1".into(), "h2".into()];
    for (name, stem, protocol, greeting) in [
        ("first.test", "first", None, "other"),
        ("www.example.test", "wild", None, "other"),
        ("API.example.test", "api", Some(&b"h2"[..]), "api"),
    ] {
        let mut client = Tls::open(FRONT, &config, name);
        assert_eq!(client.peer_certificate(), ca.chain(stem)[0]);
        assert_eq!(client.state.alpn_protocol(), protocol);
        client.expect(greeting);
    }
    for (options, stem) in [
        ("-noservername", "first"),
        ("-servername unknown.test", "first"),
        (
            "-servername api.example.test -sigalgs rsa_pss_rsae_sha256",
            "rsa",
        ),
        (
            "-servername api.example.test -tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256",
            "rsa",
        ),
    ] {
        let said = lab
            .run("openssl", &format!("s_client -connect {FRONT} {options}"))
            .success();
        assert!(
            said.contains(lab.read(&format!("{stem}.pem")).trim()),
            "{options}: {said}"
        );
    }
}

#[apply(both_engines)]
fn clients_without_a_trusted_certificate_are_refused_and_counted(lab: &Lab) {
    let backend = Backend::new();
    let (ca, ringway) = start(lab, &backend, ", client_ca = 'ca.pem'");
    ca.issue("alice", &[]);
    Ca::new(lab, "rival").issue("mallory", &[]);
    let expect_refused = |version, own| {
        // In TLS 1.3 a client has finished before its certificate is judged.
        if let Ok(mut client) = Tls::connect(Conn::open(FRONT), &ca.client(version, own), NAME) {
            client.expect_abort();
        }
        assert!(!backend.was_dialled());
    };
    for version in [&TLS12, &TLS13] {
        expect_refused(version, None);
        expect_refused(version, Some("mallory"));
        let mut client = Tls::open(FRONT, &ca.client(version, Some("alice")), NAME);
        client.send("hello");
        backend.accept().expect("hello");
    }
    ringway.expect_errors("tls_client_certificate", 4);

    ringway.reload(
        lab.read("ringway.toml")
            .replace("client_ca", "client_auth = 'optional', client_ca"),
    );
    expect_refused(&TLS13, Some("mallory"));
    let _client = Tls::open(FRONT, &ca.client(&TLS13, None), NAME);
    backend.accept();
}

#[apply(both_engines)]
fn failed_handshakes_are_counted_and_reach_no_backend(lab: &Lab) {
    let backend = Backend::new();
    let (ca, ringway) = start(lab, &backend, ", alpn = 'h2'");
    let mut config = ca.client(&TLS13, None);
    config.alpn_protocols = vec!["imap".into()];
    let error = Tls::connect(Conn::open(FRONT), &config, NAME)
        .err()
        .unwrap();
    assert!(
        error.to_string().contains("NoApplicationProtocol"),
        "{error}"
    );
    ringway.expect_errors("tls_handshake", 1);

    let client = Conn::open(FRONT);
    client.send("GET / HTTP/1.0\r\n\r\n");
    client.expect_reset();
    ringway.expect_errors("tls_missing", 1);

    ringway.reload(
        lab.read("ringway.toml")
            .replace("tls =", "handshake_timeout = '300ms'\ntls ="),
    );
    let client = Conn::open(FRONT);
    client.send(hello(NAME));
    ringway.expect_errors("tls_timeout", 1);
    assert!(!backend.was_dialled());
}

#[apply(both_engines)]
fn a_burst_of_handshakes_does_not_hold_up_other_connections(lab: &Lab) {
    const BURST: usize = 500;
    let ca = Ca::new(lab, "ca");
    ca.issue_with(RSA, "web", &[NAME]);
    let backend = Backend::new();
    let plain = unused();
    let secure = Service::tcp([&backend]).listener(&format!(
        "tls = {{ {} }}\nhandshake_timeout = '1m'",
        pair("web")
    ));
    let config = format!(
        "{secure}{}",
        Service::tcp([&backend]).named("plain").on(plain)
    );
    let ringway = lab.launch(config).workers(1).start();
    let (client, server) = backend.connect(plain);
    let burst: Vec<_> = (0..BURST).map(|_| Conn::open(FRONT)).collect();
    ringway.expect_metric("ringway_connections_active", BURST + 1);

    let hello = hello(NAME);
    ringway.while_stopped(|| {
        for conn in &burst {
            conn.send(&hello);
        }
        client.send("ping");
        server.send("pong");
    });
    // This goes by order and not by time: a whole exchange ends before the burst has been served.
    server.expect("ping");
    client.expect("pong");
    client.stream_to(&server, 1);
    let has_answer = |conn: &&Conn| rustix::io::ioctl_fionread(conn.io()).unwrap() > 0;
    assert!(ringway.while_stopped(|| burst.iter().filter(has_answer).count()) < BURST);
    for conn in &burst {
        conn.expect([22]);
    }
}

#[apply(both_engines)]
fn an_idle_connection_holds_no_buffer(lab: &Lab) {
    const COUNT: usize = 400;
    let backend = Backend::new();
    let (ca, ringway) = start(lab, &backend, "");
    let config = ca.client(&TLS13, None);
    let open = |_| {
        let mut client = Tls::open(FRONT, &config, NAME);
        let server = backend.accept().paired_with_tls();
        client.send_stream(40 * KIB);
        server.expect_stream(40 * KIB);
        server.send_stream(40 * KIB);
        client.expect_stream(40 * KIB);
        (client, server)
    };
    let _warm: Vec<_> = (0..50).map(open).collect();
    let before = ringway.resident_bytes();
    let _idle: Vec<_> = (0..COUNT).map(open).collect();
    let each = ringway.resident_bytes().saturating_sub(before) / COUNT;
    lab.figure(format!(
        "{each} bytes resident for each of {COUNT} idle TLS connections"
    ));
    assert!(each < 12 * KIB, "{each} bytes each");
}
