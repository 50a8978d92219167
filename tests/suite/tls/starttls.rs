//! PostgreSQL's SSLRequest ahead of the hello: `starttls`.

use std::net::SocketAddr;

use ringway_tests::peers::{postgres_program, postgres_with_tls};
use ringway_tests::tls::{Ca, hello, pair};
use ringway_tests::*;

const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
const GSSENC_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x30";
const STARTUP: &[u8] = b"\0\0\0\x10\0\x03\0\0user\0a\0\0";

fn by_name(backends: &str, keys: &str) -> String {
    format!(
        "[listener.db]\nlisten = 'tcp://{FRONT}'\nstarttls = 'postgresql'\nhandshake_timeout = '1m'\n\
         sni = {{ 'a.test' = 'a' }}\n{keys}\n[pool.a]\nbalance = 'first'\nbackends = [{backends}]"
    )
}

fn ask_for_tls() -> Conn {
    let client = Conn::open(FRONT);
    client.send(SSL_REQUEST);
    client.expect("S");
    client
}

fn psql(lab: &Lab, host: &str, sql: &str) -> Process {
    let mut psql = lab.command(postgres_program("psql"));
    psql.arg(format!(
        "host={host} hostaddr={} port={PORT} user=postgres sslmode=verify-full sslrootcert=ca.pem",
        FRONT.ip()
    ));
    lab.spawn(psql.args(["-At", "-c", "\\warn in", "-c", sql]))
}

#[apply(both_engines)]
fn psql_reaches_two_servers_by_name_on_one_port(lab: &Lab) {
    let ca = Ca::new(lab, "ca");
    ca.issue("site", &["a.test", "b.test"]);
    let [a, b] = [unused(), unused()];
    let _servers = [a, b].map(|at| postgres_with_tls(lab, at, "site"));
    let config = |listener: &str, pool: &str| {
        format!(
            "[listener.db]\nlisten = 'tcp://{FRONT}'\nstarttls = 'postgresql'\n\
             sni = {{ 'b.test' = 'b' }}\npool = 'a'\n{listener}\n\
             [pool.a]\nbackends = '{a}'\nhealth = 'tcp'\n{pool}\n\
             [pool.b]\nbackends = '{b}'\nhealth = {{ kind = 'postgresql', tls = true, ca = 'ca.pem', host = 'b.test' }}\n{pool}"
        )
    };
    let terminating = format!("tls = {{ {} }}", pair("site"));
    let encrypting = "tls = { ca = 'ca.pem', server_name = 'a.test' }";
    for (listener, pool, ssl) in [
        ("", "", "t"),
        (&*terminating, "", "f"),
        (&terminating, encrypting, "t"),
    ] {
        let ringway = lab.start(config(listener, pool));
        ringway.expect_count_up(2);
        let ask = |host: &str, server: SocketAddr| {
            let sql =
                "SELECT inet_server_port(), ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
            let answer = psql(lab, host, sql).finish().success();
            assert_eq!(
                answer,
                format!("{}|{ssl}\n", server.port()),
                "{listener} {pool}"
            );
        };
        ask("a.test", a);
        ask("b.test", b);

        // A cancel request has no name, and goes to the fall-back.
        let mut sleeper = psql(lab, "a.test", "SELECT pg_sleep(300)");
        let sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        eventually("the query runs", || {
            psql(lab, "a.test", sleepers).finish().success() == "1\n"
        });
        sleeper.signal(Signal::INT);
        sleeper.finish().failure(1, &["canceling statement"]);
    }
}

#[apply(both_engines)]
fn the_backend_gets_the_hello_only_after_it_has_agreed(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(by_name(&format!("'{backend}'"), "send_proxy = 'v1'"));
    let client = Conn::open(FRONT);
    client.send(GSSENC_REQUEST);
    client.expect("N");
    for byte in SSL_REQUEST {
        client.send([*byte]);
    }
    client.expect("S");
    let hello = hello("a.test");
    client.send(&hello);

    let server = backend.accept();
    server.expect(header::v1(client.local(), FRONT));
    server.expect(SSL_REQUEST);
    server.expect_silence(millis(100));
    server.send("S");
    server.expect(&hello);
    client.pair_with(&server);
    server.stream_to(&client, MIB);
    client.stream_to(&server, MIB);
    drop((client, server));

    // A client that begins with its hello, as `sslnegotiation=direct` does, is passed on as it is.
    let client = Conn::open(FRONT);
    client.send(&hello);
    backend
        .accept()
        .expect([&header::v1(client.local(), FRONT)[..], &hello].concat());
    drop(client);
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_backend_that_does_not_agree_is_passed_over(lab: &Lab) {
    for (answer, reason) in [
        ("N", "ssl = on"),
        ("Sinjected", "not PostgreSQL's"),
        ("", "closed"),
    ] {
        let (bad, good) = (Backend::new(), Backend::new());
        let ringway = lab.start(by_name(&format!("'{bad}', '{good}'"), ""));
        let (client, hello) = (ask_for_tls(), hello("a.test"));
        client.send(&hello);
        let first = bad.accept();
        first.expect(SSL_REQUEST);
        first.send(answer);
        drop(first);

        let second = good.accept();
        second.expect(SSL_REQUEST);
        second.send("S");
        second.expect(&hello);
        second.send("hello");
        client.expect("hello");
        ringway.expect_log(&[reason]);
    }
}

#[apply(both_engines)]
fn plain_text_takes_the_fall_back_only_where_no_tls_is_owed(lab: &Lab) {
    let backend = Backend::new();
    let backends = format!("'{backend}'");
    let ringway = lab.start(by_name(&backends, "pool = 'a'"));
    let client = Conn::open(FRONT);
    client.send(STARTUP);
    backend.accept().expect(STARTUP);

    let client = ask_for_tls();
    client.send(STARTUP);
    client.expect_reset();
    let client = Conn::open(FRONT);
    client.send(GSSENC_REQUEST);
    client.expect("N");
    client.send(GSSENC_REQUEST);
    client.expect_reset();

    Ca::new(lab, "ca").issue("site", &["a.test"]);
    let guarded = format!(
        "pool = 'a'\ntls = {{ {}, client_ca = 'ca.pem' }}",
        pair("site")
    );
    ringway.reload(by_name(&backends, &guarded));
    for bytes in [STARTUP, b"\0\0\0\x10\x04\xd2\x16\x2epid key "] {
        let client = Conn::open(FRONT);
        client.send(bytes);
        client.expect_reset();
    }
    ringway.expect_errors("tls_missing", 4);
    assert!(!backend.was_dialled());
}

#[apply(both_engines)]
fn a_queued_client_is_introduced_by_the_successor(lab: &Lab) {
    let backend = Backend::new();
    let backends = format!("{{ address = '{backend}', max_connections = 1 }}");
    let mut old = lab.start(by_name(&backends, "pool = 'a'") + "\nqueue_timeout = '1m'");
    let holder = Conn::open(FRONT);
    holder.send(STARTUP);
    let held = backend.accept();
    held.expect(STARTUP);
    let (queued, hello) = (ask_for_tls(), hello("a.test"));
    queued.send(&hello);
    eventually_eq(
        "it is queued",
        || old.status()["pools"][0]["connections_queued"].clone(),
        1,
    );
    let _new = lab.take_over(&mut old);

    drop((holder, held));
    let server = backend.accept();
    server.expect(SSL_REQUEST);
    server.send("S");
    server.expect(&hello);
}

#[apply(one_engine)]
fn a_pool_s_tls_must_suit_all_its_listeners(lab: &Lab) {
    Ca::new(lab, "ca").issue("site", &["a.test"]);
    let config = |keys: &str| by_name("'127.0.0.1:2'", keys) + "\ntls = { ca = 'ca.pem' }";
    let terminating = config(&format!("tls = {{ {} }}", pair("site")));
    lab.check(&terminating).success();
    lab.check(config("")).failure(2, &["would wrap the TLS"]);
    let plain = "\n[listener.plain]\nlisten = 'tcp://:3'\npool = 'a'";
    lab.check(terminating + plain).failure(2, &["a pool each"]);
}
