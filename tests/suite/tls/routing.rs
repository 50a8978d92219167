//! Pass-through: choosing a pool by the name in a ClientHello.

use ringway_tests::tls::hello;
use ringway_tests::*;

const SNI: &str = "sni = { 'api.example.test' = 'api', '*.example.test' = 'web' }";

struct Site {
    api: Backend,
    web: Backend,
    other: Backend,
}

impl Site {
    fn new() -> Self {
        Self {
            api: Backend::new(),
            web: Backend::new(),
            other: Backend::new(),
        }
    }

    fn config(&self, keys: &str) -> String {
        let pools = [
            ("api", &self.api),
            ("web", &self.web),
            ("other", &self.other),
        ];
        let pools = pools.map(|(name, backend)| format!("[pool.{name}]\nbackends = '{backend}'\n"));
        format!(
            "[listener.front]\nlisten = 'tcp://{FRONT}'\n{SNI}\n{keys}\n{}",
            pools.concat()
        )
    }
}

/// Sends `bytes`, and expects exactly those at `backend`.
#[track_caller]
fn expect_routed(bytes: &[u8], backend: &Backend) -> (Conn, Conn) {
    let client = Conn::open(FRONT);
    client.send(bytes);
    let server = backend.accept();
    server.expect(bytes);
    (client, server)
}

fn in_records(hello: &[u8], len: usize) -> Vec<u8> {
    let record = |part: &[u8]| [&hello[..3], &(part.len() as u16).to_be_bytes(), part].concat();
    hello[5..].chunks(len).flat_map(record).collect()
}

#[apply(both_engines)]
fn names_wildcards_and_the_fall_back_choose_the_pool(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config("pool = 'other'"));
    for (name, backend) in [
        ("api.example.test", &site.api),
        ("API.Example.Test", &site.api),
        ("www.example.test", &site.web),
        ("a.b.example.test", &site.web),
        ("example.test", &site.other),
        ("api.example.test.evil.test", &site.other),
        ("127.0.0.1", &site.other),
    ] {
        expect_routed(&hello(name), backend);
    }
    expect_routed(b"SSH-2.0-x\r\n", &site.other);
    ringway.expect_clean_ends();

    let (client, server) = expect_routed(&hello("api.example.test"), &site.api);
    client.pair_with(&server);
    eventually("the stream is spliced", || {
        server.stream_to(&client, 2 * MIB);
        ringway.metric("ringway_spliced_bytes_total") > 0
    });
    let status = ringway.status();
    assert_fields(
        &status["listeners"][0],
        json!({"pool": "other", "sni": {"*.example.test": "web"}}),
    );
    assert_eq!(status["pools"].as_array().unwrap().len(), 3);
}

#[apply(both_engines)]
fn a_hello_is_routed_when_cut_at_any_byte_or_spread_over_records(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(
        site.config("pool = 'other'\naccept_proxy_from = '127.0.0.0/8'\nhandshake_timeout = '1m'"),
    );
    let header = header::v2(addr("192.0.2.1:1"), addr("192.0.2.2:443"));
    let whole = hello("api.example.test");
    let hellos = [1, 3, 100].map(|len| in_records(&whole, len));

    // All the hellos are cut at once, so that one pause is enough.
    for hello in [&whole, &hellos[2]] {
        let stream = [&header[..], hello].concat();
        let clients: Vec<_> = (1..stream.len())
            .map(|cut| (Conn::open(FRONT), cut))
            .collect();
        for (client, cut) in &clients {
            client.send(&stream[..*cut]);
        }
        ringway.expect_metric("ringway_connections_active", clients.len());
        assert!(!site.api.was_dialled() && !site.other.was_dialled());
        for (client, cut) in clients {
            client.send(&stream[cut..]);
            site.api.accept().expect(hello);
        }
        ringway.expect_clean_ends();
    }
    for hello in hellos {
        let client = Conn::open(FRONT);
        client.send([&header[..], &hello, b"more"].concat());
        client.finish();
        let server = site.api.accept();
        server.expect([&hello[..], b"more"].concat());
        server.expect_eof();
    }
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_slow_oversized_or_broken_hello_never_takes_the_fall_back(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config("pool = 'other'\nhandshake_timeout = '1s'"));
    let whole = hello("api.example.test");
    drop(Conn::open(FRONT));
    let cases: [(&[u8], _); 3] = [
        (&[22, 3, 1, 0, 4, 1, 1, 0, 0], "tls_too_long"),
        (&[22, 3, 1, 0, 5, 1, 0, 0, 1, 0], "tls_malformed"),
        (&whole[..whole.len() - 1], "tls_timeout"),
    ];
    for (bytes, cause) in cases {
        let client = Conn::open(FRONT);
        client.send(bytes);
        client.expect_reset();
        ringway.expect_errors(cause, 1);
    }
    assert_eq!(ringway.metric("ringway_connection_errors_total"), 3);
    assert!(!site.other.was_dialled() && !site.api.was_dialled());
}

#[apply(both_engines)]
fn without_a_fall_back_other_names_get_an_alert(lab: &Lab) {
    let site = Site::new();
    let ringway = lab.start(site.config(""));
    for name in ["unknown.test", "127.0.0.1"] {
        let client = Conn::open(FRONT);
        client.send(hello(name));
        client.expect([21, 3, 3, 0, 2, 2, 112]);
        client.expect_reset();
    }
    ringway.expect_errors("tls_unknown_name", 2);
    let client = Conn::open(FRONT);
    client.send("GET / HTTP/1.0\r\n\r\n");
    client.expect_reset();
    ringway.expect_errors("tls_missing", 1);
    expect_routed(&hello("www.example.test"), &site.web);
    assert!(ringway.admin("status").success().contains("api,web"));
}

#[apply(both_engines)]
fn a_waiting_client_keeps_to_its_name_across_a_reload(lab: &Lab) {
    let site = Site::new();
    let config = site.config("pool = 'other'");
    let limited = format!(
        "backends = [{{ address = '{}', max_connections = 1 }}]\nqueue_timeout = '20s'",
        site.api
    );
    let ringway = lab.start(config.replace(&format!("backends = '{}'", site.api), &limited));
    let hello = hello("api.example.test");
    let _holder = expect_routed(&hello, &site.api);
    let queued = Conn::open(FRONT);
    queued.send(&hello);
    ringway.expect_metric("ringway_pool_connections_queued", 1);
    let silent = Conn::open(FRONT);
    ringway.expect_metric("ringway_connections_active", 3);

    ringway.reload(
        config
            .replace("'api'", "'renamed'")
            .replace("pool.api", "pool.renamed"),
    );
    site.api.accept().expect(&hello);
    silent.send(&hello);
    site.api.accept().expect(&hello);
    assert!(!site.other.was_dialled());
}

#[apply(one_engine)]
fn mistakes_in_sni_are_refused(lab: &Lab) {
    let config = Site::new().config("");
    let api = config
        .lines()
        .find(|line| line.starts_with("backends"))
        .unwrap();
    for (from, to, complaint) in [
        ("= 'api'", "= 'apl'", "there is no pool \"apl\""),
        ("'*.example", "'w*.example", "misplaced `*`"),
        ("'*.example.test'", "'API.example.test.'", "listed twice"),
        ("'*.example.test'", "'example.test:443'", "no port"),
        ("'api.example.test'", "api.example.test", "in quotes"),
        ("tcp://", "udp://", "is for TCP"),
        (api, &format!("backends = '{FRONT}'"), "loop"),
    ] {
        lab.write("bad.toml", config.replace(from, to));
        lab.ringway("check --config bad.toml")
            .finish()
            .failure(2, &["bad.toml:3", complaint]);
    }
}
