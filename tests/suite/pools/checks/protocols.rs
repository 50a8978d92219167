//! The checks that know a protocol, against real servers that work and that only listen.

use std::net::SocketAddr;

use ringway_tests::peers::{dnsmasq, mail_server, mariadb, postgres, postgres_program, redis};
use ringway_tests::*;

/// Returns why the first probe with these keys fails, or `passes`.
pub(super) fn verdict(lab: &Lab, backend: SocketAddr, keys: &str) -> String {
    let timeout = if keys.contains("timeout") {
        ""
    } else {
        "timeout = '20s',"
    };
    let health = format!("health = {{ interval = '1h', {timeout} {keys} }}");
    let ringway = lab.start(Service::tcp([backend]).pool(&health));
    eventually("it is probed", || {
        ringway.backends()[0]["state"] != "checking"
    });
    let reason = &ringway.backends()[0]["last_failure"]["reason"];
    reason.as_str().unwrap_or("passes").to_owned()
}

#[track_caller]
pub(super) fn expect_verdicts(lab: &Lab, backend: SocketAddr, cases: &[(&str, &str)]) {
    for (keys, words) in cases {
        let verdict = verdict(lab, backend, keys);
        assert!(verdict.contains(words), "{keys}: {verdict}");
    }
}

#[apply(one_engine)]
fn mysql_logs_in_and_never_gets_its_host_blocked(lab: &Lab) {
    // MariaDB counts errors only for hosts that have a name, and not for 127.0.0.1.
    lab.write("hosts", "127.0.0.2 two.test\n127.0.0.3 three.test\n");
    lab.mount("--bind hosts /etc/hosts");
    let at = unused();
    let _mariadb = mariadb(
        lab,
        at,
        "SET GLOBAL max_connect_errors = 5; INSTALL SONAME 'auth_ed25519'; CREATE DATABASE shop; \
         CREATE USER bare; CREATE USER app IDENTIFIED BY 'open sesame'; GRANT ALL ON shop.* TO app; \
         CREATE USER curve IDENTIFIED VIA ed25519 USING PASSWORD('x'); \
         CREATE USER peer IDENTIFIED VIA unix_socket;",
    );
    expect_verdicts(
        lab,
        at,
        &[
            ("kind = 'mysql'", "passes"),
            ("kind = 'mysql', user = 'bare'", "passes"),
            (
                "kind = 'mysql', user = 'app', password = 'open sesame', database = 'shop'",
                "passes",
            ),
            (
                "kind = 'mysql', user = 'app', password = 'wrong'",
                "error 1045",
            ),
            (
                "kind = 'mysql', user = 'bare', database = 'shop'",
                "error 1044",
            ),
            (
                "kind = 'mysql', user = 'curve', password = 'x'",
                "mysql_native_password",
            ),
            ("kind = 'postgresql'", "not PostgreSQL's"),
        ],
    );

    let from = |source: &str, keys: &str| {
        let health = format!("health = {{ interval = '10ms', timeout = '20s', {keys} }}");
        Service::tcp([at]).pool(&format!("source_address = '{source}'\n{health}"))
    };
    let probe_often = |ringway: &Ringway<'_>| {
        let count = || ringway.metric("ringway_backend_checks_total");
        let before = count();
        eventually("it is probed often", || count() > before + 12);
    };
    // Whichever plug-in refuses the login, the handshake is finished.
    let ringway = lab.start(from("127.0.0.2", "kind = 'mysql'"));
    for user in ["app", "curve", "peer", ""] {
        probe_often(&ringway);
        ringway.reload(from(
            "127.0.0.2",
            &format!("kind = 'mysql', user = '{user}'"),
        ));
    }
    ringway.expect_up(at);

    ringway.reload(from("127.0.0.3", "kind = 'tcp'"));
    probe_often(&ringway);
    ringway.reload(from("127.0.0.3", "kind = 'mysql'"));
    ringway.expect_log(&["backend is down", "MySQL error 1129"]);
}

#[apply(one_engine)]
fn postgresql_fails_a_server_that_is_shutting_down(lab: &Lab) {
    lab.needs_root();
    let at = unused();
    let server = postgres(lab, at);
    expect_verdicts(
        lab,
        at,
        &[
            ("kind = 'postgresql'", "passes"),
            (
                "kind = 'postgresql', user = 'postgres', database = 'template1'",
                "passes",
            ),
            ("kind = 'postgresql', user = 'nobody'", "error 28000"),
            (
                "kind = 'postgresql', user = 'postgres', database = 'lost'",
                "error 3D000",
            ),
        ],
    );
    let mut psql = lab.command(postgres_program("psql"));
    psql.arg(format!("postgresql://postgres@{at}"));
    let session = lab.spawn(psql.args(["-c", "\\warn in", "-c", "SELECT pg_sleep(300)"]));
    session.expect_log(&["in"]);
    for rule in ["reject", "scram-sha-256"] {
        lab.write("postgres/hba", format!("host all all all {rule}"));
        server.signal(Signal::HUP);
        let expected = if rule == "reject" {
            "error 28000"
        } else {
            "passes"
        };
        let named = || verdict(lab, at, "kind = 'postgresql', user = 'postgres'");
        eventually("the rule applies", || named().contains(expected));
        assert_eq!(verdict(lab, at, "kind = 'postgresql'"), "passes");
    }
    assert!(!server.log().contains("incomplete startup packet"));

    // The server waits for its session to end, and meanwhile accepts connections only to refuse them.
    server.signal(Signal::TERM);
    server.expect_log(&["smart shutdown"]);
    expect_verdicts(
        lab,
        at,
        &[
            ("kind = 'tcp'", "passes"),
            ("kind = 'postgresql'", "error 57P03"),
        ],
    );
}

#[apply(one_engine)]
fn redis_tells_the_roles_apart_and_fails_a_replica_without_its_master(lab: &Lab) {
    let (master, replica) = (unused(), unused());
    let mut first = redis(
        lab,
        master,
        "--requirepass sesame --user probe on >secret +ping +info",
    );
    let follow = format!(
        "--replicaof {} {} --masterauth sesame",
        master.ip(),
        master.port()
    );
    let _second = redis(
        lab,
        replica,
        &format!("{follow} --replica-serve-stale-data no"),
    );
    expect_verdicts(
        lab,
        master,
        &[
            ("kind = 'redis'", "needs a `password`"),
            ("kind = 'redis', password = 'wrong'", "WRONGPASS"),
            (
                "kind = 'redis', password = 'sesame', role = 'master'",
                "passes",
            ),
            (
                "kind = 'redis', user = 'probe', password = 'secret', role = 'primary'",
                "passes",
            ),
            (
                "kind = 'redis', password = 'sesame', role = 'replica'",
                "it is the master",
            ),
        ],
    );
    eventually_eq(
        "the replica",
        || verdict(lab, replica, "kind = 'redis', role = 'replica'"),
        "passes",
    );
    expect_verdicts(
        lab,
        replica,
        &[("kind = 'redis', role = 'master'", "it is a replica")],
    );
    first.kill();
    eventually("the replica fails", || {
        verdict(lab, replica, "kind = 'redis'").contains("MASTERDOWN")
    });
}

#[apply(one_engine)]
fn dns_fails_a_resolver_that_cannot_resolve(lab: &Lab) {
    let at = unused();
    let _dnsmasq = dnsmasq(lab, at, "--host-record=web.test,192.0.2.80");
    expect_verdicts(
        lab,
        at,
        &[
            ("kind = 'dns'", "REFUSED"),
            ("kind = 'dns', query = 'web.test'", "passes"),
            (
                "kind = 'dns', query = 'web.test.', expect_regex = '^192[.]0[.]2[.]80$'",
                "passes",
            ),
            (
                "kind = 'dns', query = 'web.test', expect = '192.0.2.81'",
                "192.0.2.80",
            ),
            (
                "kind = 'dns', query = 'web.test', query_type = 'aaaa'",
                "no record",
            ),
            ("kind = 'dns', query = '_lost._tcp.test'", "NXDOMAIN"),
        ],
    );
    let echo = UdpServer::echo();
    expect_verdicts(
        lab,
        addr(&echo.to_string()),
        &[("kind = 'dns'", "no answer to our DNS query")],
    );
}

#[apply(one_engine)]
fn smtp_needs_a_greeting_and_a_hello(lab: &Lab) {
    for (greeting, verbs, words) in [
        ("220-mail.test\r\n220 ready", &["EHLO lb.test"], "passes"),
        ("220 old", &["HELO lb.test"], "passes"),
        ("220 shut", &["NOOP"], "502 not here"),
        ("421 busy", &["EHLO"], "421 busy"),
    ] {
        let at = unused();
        let _server = mail_server(at, greeting, verbs);
        expect_verdicts(lab, at, &[("kind = 'smtp', helo = 'lb.test'", words)]);
    }
}

#[apply(one_engine)]
fn no_kind_passes_a_server_of_another_protocol(lab: &Lab) {
    let [silent, ssh] = [unused(), unused()];
    let _servers = (
        Backend::at(silent),
        Server::named_at("SSH-2.0-OpenSSH", ssh),
    );
    for kind in ["mysql", "postgresql", "redis", "smtp"] {
        expect_verdicts(
            lab,
            silent,
            &[(&format!("kind = '{kind}', timeout = '50ms'"), "timed out")],
        );
        expect_verdicts(lab, ssh, &[(&format!("kind = '{kind}'"), "SSH-2.0")]);
    }
}
