//! `/healthz` and `/livez`.

use ringway_tests::*;

#[apply(both_engines)]
fn an_idle_process_is_healthy_alive_and_quiet(lab: &Lab) {
    let ringway = lab.start(Service::tcp_and_udp([unused()]));
    ringway.expect_no_spin();
    // This is longer than a worker may stay silent, to show that an idle one does not count as
    // stalled.
    throughout(secs(7), || {
        assert_eq!(
            [ringway.probe("/healthz"), ringway.probe("/livez")],
            [200, 200]
        )
    });
}

#[apply(both_engines)]
fn a_wedged_worker_fails_both_probes_until_it_recovers(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab.start(Service::tcp([&backend]));
    ringway.while_thread_stopped("worker-1", || {
        eventually_eq("/livez", || ringway.probe("/livez"), 503);
        assert_eq!(ringway.probe("/healthz"), 503);
        ringway.expect_metric("ringway_workers_stalled", 1);
        ringway.expect_metric("ringway_livez_total{code=503}", 1);
    });
    eventually_eq("/livez", || ringway.probe("/livez"), 200);
    assert_eq!(ringway.probe("/healthz"), 200);
    ringway.expect_metric("ringway_workers_stalled", 0);
    for _ in 0..10 {
        Conn::open(FRONT).ping();
    }
}

#[apply(one_engine)]
fn probes_are_counted_by_code(lab: &Lab) {
    let ringway = lab.start(Service::tcp([unused()]));
    for path in ["/healthz", "/healthz?verbose", "/livez"] {
        assert_eq!(ringway.probe(path), 200);
    }
    assert_eq!(
        http::request(HEALTH, "HEAD", "/healthz").unwrap().status,
        200
    );
    ringway.expect_metric("ringway_healthz_total{code=200}", 3);
    ringway.expect_metric("ringway_livez_total{code=200}", 1);
}

#[apply(one_engine)]
fn the_health_address_shows_nothing_else_and_http_changes_nothing(lab: &Lab) {
    let ringway = lab.start(Service::tcp([unused()]));
    for path in ["/metrics", "/status.json", "/"] {
        assert_eq!(ringway.probe(path), 404, "{path}");
    }
    for (server, path) in [(HEALTH, "/healthz"), (METRICS, "/metrics")] {
        assert_eq!(http::request(server, "POST", path).unwrap().status, 405);
    }
}

#[apply(one_engine)]
fn silent_and_confused_http_clients_do_not_block_a_probe(lab: &Lab) {
    let ringway = lab.start(Service::tcp([unused()]));
    let clients: Vec<_> = [HEALTH, METRICS]
        .repeat(15)
        .into_iter()
        .map(Conn::open)
        .collect();
    for (client, bytes) in clients
        .iter()
        .zip([b"GET /hea".as_slice(), noise(0, 500), b""].iter().cycle())
    {
        client.send(bytes);
    }
    assert_eq!(ringway.probe("/healthz"), 200);
    ringway.expect_metric("ringway_workers", 2);
}
