//! Reaching a backend, or another one.

use std::time::Instant;

use ringway_tests::*;

#[apply(both_engines)]
fn backends_take_turns(lab: &Lab) {
    let backends = ["a", "b", "c"].map(Server::named);
    let _ringway = lab.launch(Service::tcp(&backends)).workers(1).start();
    for _ in 0..5 {
        assert_eq!(tally(greetings(FRONT, 3)), "a=1 b=1 c=1");
    }
}

#[apply(both_engines)]
fn a_refusing_backend_goes_unnoticed(lab: &Lab) {
    let dead = unused();
    let dead6 = unused6();
    let live = Server::echo();
    let ringway = lab.start(Service::tcp([dead, dead6, live.addr]));
    for _ in 0..20 {
        // These bytes are sent before any backend has answered.
        let client = Conn::open(FRONT);
        client.stream_to(&client, 100 * KIB);
    }
    ringway.expect_clean_ends();
    for backend in [dead, dead6] {
        assert!(
            ringway.metric(&format!(
                "ringway_backend_errors_total{{backend={backend},cause=refused}}"
            )) > 0
        );
    }
}

#[apply(both_engines)]
fn a_backend_that_never_answers_goes_unnoticed(lab: &Lab) {
    let silent = Backend::unresponsive();
    let live = Server::echo();
    let ringway =
        lab.start(Service::tcp([silent.addr, live.addr]).pool("connect_timeout = '500ms'"));
    for _ in 0..6 {
        Conn::open(FRONT).ping();
    }
    ringway.expect_clean_ends();
    assert!(
        ringway.metric(&format!(
            "ringway_backend_errors_total{{backend={silent},cause=timeout}}"
        )) > 0
    );
}

#[apply(both_engines)]
fn a_backend_with_no_route_goes_unnoticed(lab: &Lab) {
    lab.host().ip("route add unreachable 10.9.0.0/16");
    let live = Server::echo();
    let ringway = lab.start(Service::tcp([
        addr("10.9.0.1:80"),
        addr("[fd00:9::1]:80"),
        live.addr,
    ]));
    for _ in 0..6 {
        Conn::open(FRONT).ping();
    }
    assert!(
        ringway.metric("ringway_backend_errors_total{backend=10.9.0.1:80,cause=unreachable}") > 0
    );
    assert_eq!(ringway.metric("ringway_resource_exhausted_total"), 0);
}

#[apply(both_engines)]
fn with_no_backend_left_the_client_is_reset_at_once(lab: &Lab) {
    let service =
        Service::tcp([unused(), unused6()]).pool("connect_timeout = '1h'\nqueue_timeout = '1h'");
    let ringway = lab.start(service);
    for front in [FRONT, FRONT6].repeat(5) {
        Conn::expect_turned_away(None, front);
    }
    ringway.expect_errors("no_backend", 10);
}

#[apply(both_engines)]
fn a_client_waits_no_longer_than_the_connect_timeout(lab: &Lab) {
    let silent = Backend::unresponsive();
    let ringway = lab.start(Service::tcp([&silent]).pool("connect_timeout = '700ms'"));
    let started = Instant::now();
    Conn::expect_turned_away(None, FRONT);
    assert!(
        started.elapsed() > millis(600),
        "after {:?}",
        started.elapsed()
    );
    ringway.expect_metric("ringway_backend_errors_total{cause=timeout}", 1);
}

#[apply(both_engines)]
fn each_retry_goes_to_another_backend_until_they_are_used_up(lab: &Lab) {
    for retries in [0, 2, 4] {
        let ringway = lab
            .start(Service::tcp([(); 6].map(|()| unused())).pool(&format!("retries = {retries}")));
        Conn::expect_turned_away(None, FRONT);
        ringway.expect_metric("ringway_backend_errors_total{cause=refused}", retries + 1);
        assert_eq!(
            ringway
                .metrics()
                .values_of("backend", "ringway_backend_errors_total")
                .len(),
            retries + 1
        );
    }
}

#[apply(both_engines)]
fn a_client_that_gives_up_during_the_dial_leaves_nothing_behind(lab: &Lab) {
    let silent = Backend::unresponsive();
    let ringway = lab.start(Service::tcp([&silent]).pool("connect_timeout = '1s'"));
    let client = Conn::open(FRONT);
    ringway.expect_metric("ringway_connections_total", 1);
    client.reset();
    ringway.expect_metric("ringway_connections_active", 0);
    ringway.expect_metric("ringway_backend_connections_active", 0);
}

#[apply(both_engines)]
fn a_pool_whose_every_backend_was_ejected_is_still_tried(lab: &Lab) {
    let backends = [unused(), unused()];
    let ringway =
        lab.start(Service::tcp(backends).pool("passive_health = { fall = 1, duration = '1h' }"));
    Conn::expect_turned_away(None, FRONT);
    ringway.expect_metric("ringway_backend_ejections_total", 2);
    let _revived = Server::named_at("b", backends[1]);
    assert_eq!(tally(greetings(FRONT, 4)), "b=4");
}

#[apply(both_engines)]
fn backends_see_the_chosen_source_addresses(lab: &Lab) {
    let backend = Backend::new();
    let _ringway = lab
        .start(Service::tcp([&backend]).pool("source_address = ['127.0.0.7', '::1', '127.0.0.8']"));
    let mut sources: Vec<_> = (0..40)
        .map(|_| backend.connect(FRONT).1.peer().ip())
        .collect();
    sources.sort();
    sources.dedup();
    assert_eq!(sources, [ip("127.0.0.7"), ip("127.0.0.8")]);
}

#[apply(one_engine)]
fn a_backend_that_is_the_listener_itself_is_a_config_error(lab: &Lab) {
    let other = unused();
    let cycle = format!(
        "{}{}",
        Service::tcp([other]),
        Service::tcp([FRONT]).named("other").on(other)
    );
    let loops = [
        Service::tcp([FRONT]).to_string(),
        Service::udp([FRONT6]).to_string(),
        Service::tcp([FRONT]).on(format!(":{PORT}")).to_string(),
        Service::tcp(["127.0.0.1"]).to_string(),
        Service::tcp([format!("[::ffff:127.0.0.1]:{PORT}")]).to_string(),
        Service::tcp([FRONT])
            .on(format!("127.0.0.1:{}-{}", PORT - 5, PORT + 5))
            .to_string(),
        cycle,
    ];
    for config in loops {
        println!("{config}");
        lab.check(config).failure(2, &["loop"]);
    }
}

#[apply(both_engines)]
fn one_listener_may_lead_to_another(lab: &Lab) {
    let backend = Server::echo();
    let inner = unused();
    let _ringway = lab.start(format!(
        "{}{}",
        Service::tcp([inner]),
        Service::tcp([&backend]).named("inner").on(inner)
    ));
    Conn::open(FRONT).ping();
}

#[apply(both_engines)]
fn a_loop_that_appears_later_is_refused(lab: &Lab) {
    let host = lab.host();
    let ringway =
        lab.start(Service::tcp_and_udp([format!("10.9.0.1:{PORT}")]).on(format!(":{PORT}")));
    host.add_address("10.9.0.1");

    Conn::expect_turned_away(None, FRONT);
    ringway.expect_errors("loop", 1);
    Udp::client(FRONT.ip()).send(FRONT, "round and round");
    ringway.expect_drops("loop", 1);
    assert!(ringway.metric("ringway_connections_total") <= 2);
    assert!(ringway.metric("ringway_udp_flows_total") <= 2);
}

/// A socket that dials a closed local port may be given that very port, and so reach itself.
#[apply(both_engines)]
fn a_socket_that_reaches_itself_is_no_backend(lab: &Lab) {
    lab.host()
        .sysctl("net.ipv4.ip_local_port_range", "40000 40001");
    let live = Server::named("live");
    let _udp_live = UdpServer::named_at("live", live.addr);
    let service = Service::tcp_and_udp([addr("127.0.0.1:40000"), live.addr]);
    let _ringway = lab.start(
        service
            .listener("udp_replies = 1")
            .pool("balance = 'first'\npassive_health = 'off'"),
    );
    for _ in 0..10 {
        let client = Conn::try_open(Some(unused()), FRONT).unwrap();
        client.send("my own words\n");
        assert_eq!(client.read_line(), "live");
        client.reset();
    }
    for _ in 0..10 {
        let answer = Udp::client(FRONT.ip()).try_ask(FRONT, millis(100));
        assert!(
            answer.as_deref().is_none_or(|name| name == "live"),
            "{answer:?}"
        );
    }
}

/// Each turn dials the other address, so no connection goes back to the one it came in on.
#[apply(both_engines)]
fn a_loop_that_only_dns_reveals_dies_out(lab: &Lab) {
    let hosts = lab.write("hosts", "127.0.0.2 ourselves\n127.0.0.3 ourselves\n");
    lab.mount(&format!("--bind {} /etc/hosts", hosts.display()));
    let ringway = lab.start(Service::tcp_and_udp(["ourselves"]).on(format!(":{PORT}")));
    ringway.expect_count_up(2);

    Conn::expect_turned_away(None, FRONT);
    ringway.expect_errors("loop", 1);
    Udp::client(FRONT.ip()).send(FRONT, "round and round");
    ringway.expect_drops("loop", 1);
    assert!(ringway.metric("ringway_connections_total") < 10);
    assert!(ringway.metric("ringway_udp_flows_total") < 10);
}

#[apply(both_engines)]
fn answers_over_udp_do_not_vouch_for_tcp(lab: &Lab) {
    let backend = UdpServer::echo();
    let ringway = lab.start(Service::tcp_and_udp([&backend]));
    for _ in 0..3 {
        Udp::client(FRONT.ip()).ping(FRONT);
        Conn::expect_turned_away(None, FRONT);
    }
    ringway.expect_metric("ringway_backend_ejections_total", 1);
}
