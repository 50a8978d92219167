//! `/metrics` says what happened.

use std::fs::File;

use ringway_tests::*;

#[apply(both_engines)]
fn the_engine_in_use_is_named(lab: &Lab) {
    let ringway = lab.start(Service::tcp([unused()]));
    assert_eq!(
        ringway.metrics().values_of("engine", "ringway_engine_info"),
        [lab.engine.name()]
    );
    assert_eq!(
        ringway.metrics().values_of("version", "ringway_build_info"),
        [env!("CARGO_PKG_VERSION")]
    );
    ringway.expect_log(&[lab.engine.name()]);
}

#[apply(both_engines)]
fn connections_and_bytes_are_counted_exactly_while_they_flow(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(format!(
        "{}{}",
        Service::tcp([&backend]),
        Service::tcp([unused()]).named("quiet").on(unused())
    ));
    let connections = [FRONT, FRONT6, FRONT].map(|front| backend.connect(front));
    for (client, server) in &connections {
        client.stream_to(server, 100);
        server.stream_to(client, 5 * MIB);
    }

    let of_backend = format!("pool=main,backend={backend}");
    for (prefix, labels) in [
        ("ringway", "listener=main"),
        ("ringway_backend", &of_backend),
    ] {
        ringway.expect_metric(&format!("{prefix}_connections_total{{{labels}}}"), 3);
        ringway.expect_metric(&format!("{prefix}_connections_active{{{labels}}}"), 3);
        ringway.expect_metric(
            &format!("{prefix}_bytes_total{{{labels},direction=to_backend}}"),
            300,
        );
        ringway.expect_metric(
            &format!("{prefix}_bytes_total{{{labels},direction=to_client}}"),
            15 * MIB,
        );
    }
    ringway.expect_metric(
        &format!("ringway_backend_connect_seconds_count{{{of_backend}}}"),
        3,
    );
    ringway.expect_metric(
        &format!("ringway_backend_connect_seconds_bucket{{{of_backend},le=+Inf}}"),
        3,
    );
    assert_eq!(ringway.metric("ringway_bytes_total{listener=quiet}"), 0);

    drop(connections);
    ringway.expect_clean_ends();
    ringway.expect_metric("ringway_backend_connections_active", 0);
    ringway.expect_metric("ringway_connections_total", 3);
}

#[apply(both_engines)]
fn flows_and_datagrams_are_counted_exactly(lab: &Lab) {
    let backend = UdpServer::named("answer");
    let ringway = lab.start(Service::udp([&backend]));
    for client in [(); 2].map(|()| Udp::client(FRONT.ip())) {
        for _ in 0..5 {
            client.ask(FRONT);
        }
    }
    ringway.expect_metric("ringway_udp_flows_total{listener=main}", 2);
    ringway.expect_metric("ringway_udp_flows_active{listener=main}", 2);
    ringway.expect_metric("ringway_backend_connections_active{pool=main}", 2);
    for prefix in ["ringway", "ringway_backend"] {
        for (direction, payload) in [("to_backend", "who?"), ("to_client", "answer")] {
            ringway.expect_metric(
                &format!("{prefix}_datagrams_total{{direction={direction}}}"),
                10,
            );
            ringway.expect_metric(
                &format!("{prefix}_bytes_total{{direction={direction}}}"),
                10 * payload.len(),
            );
        }
    }
}

#[apply(one_engine)]
fn names_stay_text_in_labels(lab: &Lab) {
    let name = r#"a"} 1 \n <b>é"#;
    let backend = Server::echo();
    let ringway = lab
        .start(Service::tcp([format!("{{ address = '{backend}', name = {name:?} }}")]).named(name));
    Conn::open(FRONT).ping();
    let metrics = ringway.metrics();
    assert_eq!(
        metrics.values_of("listener", "ringway_connections_total"),
        [name]
    );
    assert_eq!(
        metrics.values_of("pool", "ringway_backend_connections_total"),
        [name]
    );
    assert_eq!(
        metrics.values_of("backend", "ringway_backend_connections_total"),
        [name]
    );
}

#[apply(both_engines)]
fn peers_cannot_grow_a_label_set(lab: &Lab) {
    let backend = Server::echo();
    let ringway =
        lab.start(Service::tcp([&backend]).listener("accept_proxy_from = ['127.0.0.0/8']"));
    let visit = |number: u8| {
        let source = addr(&format!("192.0.2.{number}:1"));
        let good = Conn::open(FRONT);
        let bad = Conn::open_from(ip(&format!("127.0.1.{number}")), FRONT);
        good.send(header::with_tlv(
            &header::v2(source, source),
            number | 0x80,
            noise(number.into(), 20),
        ));
        good.ping();
        bad.send(format!("PROXY \x1b[2J{number}\r\n"));
        bad.expect_reset();
    };
    visit(1);
    ringway.expect_errors("proxy_malformed", 1);
    let series = ringway.metrics().series();
    for number in 2..=100 {
        visit(number);
    }
    assert_eq!(ringway.metrics().series(), series);
    assert!(!ringway.log().contains('\x1b'));
}

#[apply(one_engine)]
fn promtool_accepts_the_metrics(lab: &Lab) {
    let backend = Server::echo();
    let service =
        Service::tcp_and_udp([backend.addr, unused()]).listener("deny = ['127.0.0.2/32']");
    let ringway = lab.start(
        service
            .named(r#"quote " and \ slash"#)
            .pool("health = { kind = 'tcp' }"),
    );
    for _ in 0..4 {
        Conn::open(FRONT).ping();
    }
    Conn::expect_turned_away(Some(addr("127.0.0.2:0")), FRONT);
    Udp::client(ip("127.0.0.2")).send(FRONT, "denied");
    ringway.expect_drops("denied", 1);
    assert_eq!(
        [ringway.probe("/healthz"), ringway.probe("/livez")],
        [200, 200]
    );

    let scrape = http::get(METRICS, "/metrics");
    assert!(
        scrape.head.contains("content-type: text/plain") || scrape.head.contains("openmetrics")
    );
    let file = File::open(lab.write("scrape", scrape.ok())).unwrap();
    lab.spawn(
        lab.command("promtool")
            .args(["check", "metrics"])
            .stdin(file),
    )
    .finish()
    .success();
    assert!(
        ringway
            .metrics()
            .names()
            .iter()
            .all(|name| name.starts_with("ringway_"))
    );
}
