//! Who is accepted, where, and by which worker.

use std::net::SocketAddr;

use ringway_tests::*;

#[apply(both_engines)]
fn a_bare_port_serves_every_address_of_both_families(lab: &Lab) {
    let addresses = [
        FRONT.ip(),
        FRONT6.ip(),
        lab.host().add_address("10.9.0.1"),
        lab.host().add_address("fd00:9::1"),
    ];
    let backend = Server::echo();
    let _ringway = lab.start(Service::tcp([&backend]).on(format!(":{PORT}")));
    for address in addresses {
        Conn::open(SocketAddr::new(address, PORT)).ping();
    }
}

#[apply(both_engines)]
fn each_familys_wildcard_can_have_its_own_listener(lab: &Lab) {
    lab.host();
    let [four, six] = ["four", "six"].map(Server::named);
    let four_service = Service::tcp([&four]).on(format!("0.0.0.0:{PORT}"));
    let six_service = Service::tcp([&six]).named("six").on(format!("[::]:{PORT}"));
    let _ringway = lab.start(format!("{four_service}{six_service}"));
    assert_eq!(Conn::open(FRONT).read_line(), "four");
    assert_eq!(Conn::open(FRONT6).read_line(), "six");
}

#[apply(both_engines)]
fn a_range_forwards_each_port_to_the_same_port(lab: &Lab) {
    let ports = PORT..=PORT + 20;
    let at = |host: &str, port| SocketAddr::new(ip(host), port);
    let _backends: Vec<_> = ports
        .clone()
        .map(|port| Server::named_at(&port.to_string(), at("127.0.0.2", port)))
        .collect();
    let _ringway =
        lab.start(Service::tcp(["127.0.0.2"]).on(format!("127.0.0.1:{PORT}-{}", ports.end())));
    for port in ports {
        assert_eq!(
            Conn::open(at("127.0.0.1", port)).read_line(),
            port.to_string()
        );
    }
    assert!(Conn::is_refused(at("127.0.0.1", PORT + 21)));
}

#[apply(both_engines)]
fn a_floating_address_is_bound_before_it_arrives(lab: &Lab) {
    let host = lab.host();
    let backend = Server::echo();
    for (address, front) in [
        ("10.9.0.1", addr("10.9.0.1:80")),
        ("fd00:9::1", addr("[fd00:9::1]:80")),
    ] {
        let ringway = lab.start(Service::tcp([&backend]).on(front));
        ringway.expect_log(&["WARN", address]);
        host.add_address(address);
        Conn::open(front).ping();
    }
}

/// The listener is dual-stack, so IPv4 clients reach it with mapped addresses.
#[apply(both_engines)]
fn only_allowed_clients_are_served_and_deny_wins(lab: &Lab) {
    let other6 = lab.host().add_address("fd00:9::1");
    let backend = Server::echo();
    let rules = "allow = ['127.0.1.0/24', '::1']\ndeny = ['127.0.1.128/25']";
    let ringway = lab.start(
        Service::tcp([&backend])
            .on(format!(":{PORT}"))
            .listener(rules),
    );

    Conn::open_from(ip("127.0.1.127"), FRONT).ping();
    Conn::open(FRONT6).ping();
    for (from, front) in [
        (ip("127.0.1.128"), FRONT),
        (ip("127.0.2.1"), FRONT),
        (other6, FRONT6),
    ] {
        Conn::expect_turned_away(Some(SocketAddr::new(from, 0)), front);
    }
    ringway.expect_errors("denied", 3);
    assert_eq!(backend.accepted(), 2);
}

#[apply(both_engines)]
fn a_burst_of_clients_waits_in_a_backlog_as_long_as_the_kernel_allows(lab: &Lab) {
    lab.needs_descriptors(12_000);
    lab.host().sysctl("net.core.somaxconn", "20000");
    let backend = Backend::new();
    let ringway = lab.start(Service::tcp([&backend]));
    let listening = lab.host().run("ss", &format!("-Hltn src {FRONT}"));
    assert_eq!(
        listening.split_whitespace().nth(2),
        Some("20000"),
        "{listening}"
    );

    let clients: Vec<_> = ringway.while_stopped(|| (0..5000).map(|_| Conn::open(FRONT)).collect());
    let servers: Vec<_> = clients.iter().map(|_| backend.accept()).collect();
    for server in &servers {
        server.send("hello");
    }
    for client in &clients {
        client.expect("hello");
    }
}

#[apply(both_engines)]
fn every_worker_takes_a_share_of_the_connections(lab: &Lab) {
    let backend = Backend::new();
    for shards in [1, 4] {
        let ringway = lab
            .launch(Service::tcp([&backend]).listener(&format!("shards = {shards}")))
            .workers(4)
            .start();
        let _connections: Vec<_> = (0..400).map(|_| backend.connect(FRONT)).collect();
        ringway.expect_metric("ringway_worker_connections_total", 400);
        for worker in 0..4 {
            let share = ringway.metric(&format!(
                "ringway_worker_connections_total{{worker={worker}}}"
            ));
            assert!(
                share >= 25,
                "with {shards} shards, worker {worker} took {share} of 400"
            );
        }
    }
}
