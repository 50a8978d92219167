//! The files in examples/, run as they are, with their backends on a host of the test's own.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use ringway_tests::http::Endpoint;
use ringway_tests::peers::{
    Reply, certificate, dns_server, dnsmasq, haproxy, mail_server, mariadb, nginx_http, redis,
};
use ringway_tests::*;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples")
}

fn example<'lab>(lab: &'lab Lab, name: &str) -> Launch<'lab> {
    lab.launch(fs::read_to_string(folder().join(name)).unwrap())
}

/// A neighbour that has every address of 203.0.113.0/24.
fn servers(lab: &Lab) -> Host {
    let (servers, link) = lab.host().add_neighbour();
    servers.ip("address add 203.0.113.1/24 dev lo");
    lab.host()
        .ip(&format!("route add 203.0.113.0/24 via {}", link.far[0]));
    servers
}

fn server(number: u8, port: u16) -> SocketAddr {
    ([203, 0, 113, number], port).into()
}

fn front(port: u16) -> SocketAddr {
    (FRONT.ip(), port).into()
}

#[apply(one_engine)]
fn every_example_passes_check_without_a_warning(lab: &Lab) {
    let files: Vec<_> = fs::read_dir(folder())
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(files.len() >= 6);
    for file in files
        .iter()
        .filter(|file| file.extension().is_some_and(|end| end == "toml"))
    {
        let outcome = lab.check(fs::read(file).unwrap());
        assert!(
            outcome.status.success() && outcome.stderr.is_empty(),
            "{}: {}",
            file.display(),
            outcome.stderr
        );
    }
}

#[apply(both_engines)]
fn kubernetes_api_avoids_a_server_that_is_not_ready(lab: &Lab) {
    certificate(lab, "IP:127.0.0.1");
    let api_server = |number, readyz| {
        let at = server(number, 6443);
        let tls = "ssl_certificate cert.pem; ssl_certificate_key key.pem;";
        format!(
            "server {{ listen {at} ssl; {tls} location = /readyz {{ return {readyz}; }} location / {{ return 200 {number}; }} }}"
        )
    };
    let config = [
        api_server(11, 500),
        api_server(12, 200),
        api_server(13, 500),
    ]
    .concat();
    let _nginx = servers(lab).enter(|| nginx_http(lab, server(11, 6443), &config));
    let ringway = example(lab, "kubernetes-api.toml").start();
    ringway.expect_up(server(12, 6443));
    for _ in 0..4 {
        assert_eq!(
            lab.run(
                "curl",
                &format!("--silent --cacert ca.pem https://{}/version", front(6443))
            )
            .success(),
            "12"
        );
    }
}

#[apply(both_engines)]
fn postgresql_follows_the_primary_and_closes_sessions_on_demotion(lab: &Lab) {
    let node = |(number, status): (u8, u16)| {
        (
            Server::named_at(&number.to_string(), server(number, 5432)),
            Endpoint::at(server(number, 8008), status),
        )
    };
    let [_replica, (_old, old_role), (_new, new_role)] =
        servers(lab).enter(|| [(21, 503), (22, 200), (23, 503)].map(node));
    let ringway = example(lab, "postgresql.toml").start();
    let (name, session) = greeted(front(5432));
    assert_eq!(name, "22");

    old_role.answer(503, "");
    new_role.answer(200, "");
    session.expect_reset();
    ringway.expect_up(server(23, 5432));
    assert_eq!(tally(greetings(front(5432), 4)), "23=4");
}

#[apply(both_engines)]
fn redis_follows_a_real_failover(lab: &Lab) {
    let start = |number, role: &str| {
        let identity = format!(
            "--bind-source-addr 203.0.113.{number} --requirepass sesame --masterauth sesame"
        );
        redis(lab, server(number, 6379), &format!("{identity} {role}"))
    };
    let session = |at| {
        let session = Conn::open(at);
        assert_eq!(ask(&session, "AUTH sesame"), "+OK");
        session
    };
    fn ask(session: &Conn, command: &str) -> String {
        session.send(format!("{command}\r\n"));
        session.read_line()
    }

    let replica = "--replicaof 203.0.113.32 6379";
    let [_first, _second, mut third] =
        servers(lab).enter(|| [start(31, replica), start(32, ""), start(33, replica)]);
    let ringway = example(lab, "redis.toml")
        .env("REDIS_PASSWORD", "sesame")
        .start();
    ringway.expect_up(server(32, 6379));
    let old = session(front(6379));
    assert_eq!(ask(&old, "INCR visits"), ":1");
    eventually_eq(
        "the number of replicas in step",
        || ask(&old, "WAIT 2 100"),
        ":2",
    );

    // A planned switch, in which the old master lives on as a replica.
    assert_eq!(
        ask(&session(server(32, 6379)), "FAILOVER TO 203.0.113.33 6379"),
        "+OK"
    );
    old.expect_reset();
    ringway.expect_up(server(33, 6379));
    let new = session(front(6379));
    assert_eq!(ask(&new, "INCR visits"), ":2");
    eventually_eq(
        "the number of replicas in step",
        || ask(&new, "WAIT 1 100"),
        ":1",
    );

    // A crash, after which the replica is promoted.
    third.kill();
    assert_eq!(ask(&session(server(32, 6379)), "REPLICAOF NO ONE"), "+OK");
    ringway.expect_up(server(32, 6379));
    assert_eq!(ask(&session(front(6379)), "INCR visits"), ":3");
}

#[apply(one_engine)]
fn mysql_moves_to_the_next_node_and_stays_there(lab: &Lab) {
    // The servers look their clients up, and have no resolver to ask.
    lab.write("nsswitch.conf", "passwd: files\nhosts: files\n");
    lab.mount("--bind nsswitch.conf /etc/nsswitch.conf");
    let start = |number| {
        let sql = format!(
            "SET GLOBAL server_id = {number}; CREATE USER ringway_check; CREATE USER app; GRANT ALL ON *.* TO app;"
        );
        mariadb(lab, server(number, 3306), &sql)
    };
    let _servers = servers(lab).enter(|| [81, 82].map(start));
    let ringway = example(lab, "mysql.toml").start();
    let ask = |at: SocketAddr, sql: &str| {
        let mut command = lab.command("mariadb");
        command.args([
            "--no-defaults",
            "-u",
            "app",
            "-N",
            "-h",
            &at.ip().to_string(),
            "-e",
            sql,
        ]);
        lab.spawn(&mut command).finish().success()
    };
    ringway.expect_count_up(2);
    let first = ask(front(3306), "SELECT @@server_id");
    let in_use = server(first.trim().parse().unwrap(), 3306);

    ask(in_use, "ALTER USER ringway_check ACCOUNT LOCK");
    ringway.expect_down(in_use);
    let second = ask(front(3306), "SELECT @@server_id");
    assert_ne!(second, first);
    ask(in_use, "ALTER USER ringway_check ACCOUNT UNLOCK");
    ringway.expect_up(in_use);
    assert_eq!(ask(front(3306), "SELECT @@server_id"), second);
}

#[apply(one_engine)]
fn mail_avoids_a_server_that_turns_clients_away(lab: &Lab) {
    certificate(lab, "DNS:mail.test");
    lab.write("both.pem", lab.read("cert.pem") + &lab.read("key.pem"));
    // HAProxy takes off the PROXY header and TLS, as the mail servers would.
    let host = |number, [smtp, imap]: [&'static str; 2]| {
        let at = |port| server(number, port);
        let sections = format!(
            "listen smtp\n bind {} accept-proxy\n bind {} accept-proxy\n server it {}\n\
             listen imap\n bind {} accept-proxy ssl crt both.pem\n server it {}",
            at(25),
            at(587),
            at(2525),
            at(993),
            at(143)
        );
        let servers = (
            mail_server(at(2525), smtp, &["EHLO"]),
            Server::named_at(imap, at(143)),
        );
        (servers, haproxy(lab, server(number, 993), &sections))
    };
    let hosts = servers(lab);
    let _hosts = hosts.enter(|| {
        [
            host(91, ["421 busy", "* BYE"]),
            host(92, ["220 ready", "* OK ready\r\na OK"]),
        ]
    });
    let ringway = example(lab, "mail.toml").start();
    for port in [25, 587] {
        ringway.expect_down(server(91, port));
        assert_eq!(tally(greetings(front(port), 4)), "220 ready=4");
    }
    ringway.expect_up(server(92, 993));
    assert_eq!(ringway.metric("ringway_backend_up"), 3);
}

#[apply(both_engines)]
fn dns_answers_over_udp_and_tcp_with_one_resolver_down(lab: &Lab) {
    let servers = servers(lab);
    servers.add_address("203.0.113.42");
    let records = "--host-record=web.test,203.0.113.80 --host-record=localhost,127.0.0.1";
    let _dnsmasq = servers.enter(|| dnsmasq(lab, server(42, 53), records));
    let _ringway = example(lab, "dns.toml").start();
    for query in [
        "@127.0.0.1 +notcp",
        "@127.0.0.1 +tcp",
        "@::1 +notcp",
        "@::1 +tcp",
    ] {
        let answer = lab.run("dig", &format!("{query} +short +tries=1 +time=15 web.test"));
        assert_eq!(answer.success().trim(), "203.0.113.80");
    }
}

#[apply(one_engine)]
fn dns_takes_down_a_resolver_that_answers_with_an_error(lab: &Lab) {
    let servers = servers(lab);
    let (broken, working) = (server(41, 53), server(42, 53));
    let _working = servers.enter(|| dns_server(working, |_, _| Reply::address([127, 0, 0, 1])));
    for reply in [Reply::REFUSED, Reply::SERVFAIL] {
        let _broken = servers.enter(|| dns_server(broken, move |_, _| reply.clone()));
        let ringway = example(lab, "dns.toml").start();
        ringway.expect_up(working);
        ringway.expect_down(broken);
        ringway.expect_log(&[&broken.to_string(), "the DNS answer is"]);
    }
}

#[apply(both_engines)]
fn syslog_spreads_one_senders_messages_over_the_live_collectors(lab: &Lab) {
    Udp::needs_large_buffers();
    let collector = |number| {
        (
            Udp::at(server(number, 514)),
            Server::echo_at(server(number, 514)),
        )
    };
    let collectors = servers(lab).enter(|| [51, 53].map(collector));
    let ringway = example(lab, "syslog.toml").start();
    ringway.expect_count_up(2);

    let sender = Udp::client(FRONT.ip());
    // Messages that arrive together may go on together, so the shares are only roughly even.
    ringway.while_stopped(|| (0..2000).for_each(|_| sender.send(front(514), "<14>message")));
    ringway.expect_metric("ringway_datagrams_total", 2000);
    let shares = collectors
        .map(|(collector, _)| std::iter::from_fn(|| collector.receive_within(millis(200))).count());
    assert!(
        shares[0] + shares[1] == 2000 && shares.iter().all(|&share| share > 500),
        "{shares:?}"
    );
}

#[apply(both_engines)]
fn ingress_gets_the_clients_address_on_a_healthy_node(lab: &Lab) {
    let (ports, _health) = servers(lab).enter(|| {
        let health = [(61, 503), (62, 200)]
            .map(|(number, status)| Endpoint::at(server(number, 10256), status));
        (
            [30080, 30443].map(|port| Backend::at(([0; 4], port).into())),
            health,
        )
    });
    let _ringway = example(lab, "ingress.toml").start();
    for (port, node_port) in [80, 443].into_iter().zip(&ports).cycle().take(6) {
        let (client, ingress) = node_port.connect(front(port));
        assert_eq!(ingress.local().ip(), server(62, 0).ip());
        ingress.expect(header::v2(client.local(), front(port)));
    }
}

#[apply(both_engines)]
fn quic_keeps_a_client_on_its_server_until_its_session_ends(lab: &Lab) {
    let web_server = |number: u8| {
        let name = number.to_string();
        let at = server(number, 443);
        (Server::named_at(&name, at), UdpServer::named_at(&name, at))
    };
    let _servers = servers(lab).enter(|| [71, 72, 73].map(web_server));
    let ringway = example(lab, "quic.toml").start();
    ringway.expect_count_up(3);
    let [client, rebound @ ..] = [(); 6].map(|()| Udp::client(FRONT.ip()));
    let chosen = client.ask(front(443));
    for client in rebound {
        assert_eq!(client.ask(front(443)), chosen);
    }

    let config = lab.read("ringway.toml");
    ringway.reload(config.replace(&format!("113.{chosen}"), "113.74"));
    assert_eq!(client.ask(front(443)), chosen);
    assert_ne!(Udp::client(FRONT.ip()).ask(front(443)), chosen);
}

#[apply(both_engines)]
fn ssh_turns_a_guesser_away_and_keeps_a_person_on_one_bastion(lab: &Lab) {
    let bastion = |number| Server::named_at(&format!("SSH-2.0-{number}"), server(number, 22));
    let _bastions = servers(lab).enter(|| [61, 62].map(bastion));
    let ringway = example(lab, "ssh.toml").start();
    ringway.expect_count_up(2);
    assert_eq!(
        tally(greetings(front(2222), 10)).split_once('=').unwrap().1,
        "10"
    );
    Conn::expect_turned_away(None, front(2222));
    ringway.expect_errors("client_rate_limit", 1);
    let person = Conn::open_from(ip("127.0.0.2"), front(2222));
    assert!(person.read_line().starts_with("SSH-2.0-"));
}
