//! Counters go on from where the old process left them, so a dashboard shows no upgrade.

use ringway_tests::*;

#[apply(both_engines)]
fn every_counter_keeps_its_count(lab: &Lab) {
    let backend = Server::echo();
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let refusing = Service::tcp([unused()]).named("refusing").on(FRONT6);
    let config = format!("{}{refusing}", Service::tcp_and_udp([&backend]).on(FRONT));
    let mut ringway = lab.start(&config);
    ringway.reload(&config);
    let (client, udp) = (Conn::open(FRONT), Udp::client(FRONT.ip()));
    Conn::expect_turned_away(None, FRONT6);
    ringway.expect_errors("no_backend", 1);
    assert_eq!(ringway.probe("/livez"), 200);
    for round in 1..=2 {
        client.stream_to(&client, MIB);
        udp.ping(FRONT);
        ringway.expect_metric("ringway_datagrams_total", 2 * round);
        let (before, totals) = (ringway.metrics(), ringway.status()["totals"].clone());
        ringway = lab.take_over(&mut ringway);
        let after = ringway.metrics();
        let is_counter = |name: &&str| {
            ["_total", "_count", "_bucket"]
                .iter()
                .any(|end| name.ends_with(end))
        };
        for name in before.names().into_iter().filter(is_counter) {
            assert_eq!(after.sum(name), before.sum(name), "{name}");
        }
        eventually_eq("the totals", || ringway.status()["totals"].clone(), totals);
    }
    assert_eq!(ringway.metric("ringway_config_reloads_total"), 1);
    assert!(ringway.metric("ringway_bytes_total") > 4 * MIB);

    ringway.reload(&refusing);
    drop(client);
    eventually("a listener that comes back starts from zero", || {
        ringway.reload(&refusing);
        ringway.reload(&config);
        ringway.metric("ringway_connections_total{listener=main}") == 0
    });
}

#[apply(one_engine)]
fn a_check_that_two_pools_share_is_not_counted_twice(lab: &Lab) {
    let backend = Server::echo();
    let service = || Service::tcp([&backend]).pool("health = { interval = '1h' }");
    let mut ringway = lab.start(format!(
        "{}{}",
        service(),
        service().named("other").on(unused())
    ));
    let checks = "ringway_backend_checks_total{pool=main}";
    ringway.expect_metric(checks, 1);
    for _ in 0..3 {
        ringway = lab.take_over(&mut ringway);
    }
    // Each process may have made a first probe of its own.
    assert!((1..=4).contains(&ringway.metric(checks)));
}
