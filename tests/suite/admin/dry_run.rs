//! `ringway reload --dry-run`, and what a reload logs.

use std::net::SocketAddr;

use ringway_tests::*;

const OTHER: SocketAddr = SocketAddr::new(FRONT.ip(), PORT + 1);

fn dry_run(lab: &Lab, ringway: &Ringway, config: impl ToString) -> Outcome {
    lab.write("ringway.toml", config.to_string());
    ringway.admin("reload --dry-run")
}

#[apply(one_engine)]
fn it_names_the_changes_and_the_connections_that_a_reload_then_cuts(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let service = Service::tcp([&a, &b]).pool("on_backend_removed = 'close'");
    let ringway = lab.start(&service);
    let mut clients = [greeted(FRONT), greeted(FRONT)];
    clients.sort_by(|x, y| x.0.cmp(&y.0));
    let [(_, on_a), (_, on_b)] = clients;
    let same = dry_run(lab, &ringway, &service).success();
    assert_eq!(
        same,
        "a reload would change nothing\nwould cut no connection or flow\n"
    );

    let changed = service
        .to([b.with("weight = 2")])
        .listener("idle_timeout = '1h'");
    let other = Service::tcp([&b]).named("other").on(OTHER);
    let output = dry_run(
        lab,
        &ringway,
        format!("drain_timeout = '1s'\n{changed}{other}"),
    )
    .success();
    let changes = [
        r#"drain_timeout changed from "25s" to "1s""#.to_owned(),
        r#"listener main: idle_timeout changed from "off" to "1h""#.to_owned(),
        format!(r#"listener other: added, with listen = ["tcp://{OTHER}"]"#),
        format!("pool main: backend {b}: weight changed from 1 to 2"),
        format!("pool main: backend {a} removed"),
        format!(r#"pool other: added, with backends = ["{b}"]"#),
    ];
    let cut = format!(
        "  tcp {} on main to {a}: its backend is removed",
        on_a.local()
    );
    assert_eq!(
        output,
        format!(
            "a reload would make 6 changes:\n{}\nwould cut 1 TCP connection and 0 UDP flows:\n{cut}\n",
            changes.join("\n")
        )
    );
    assert!(Conn::is_refused(OTHER));
    assert_eq!(ringway.metric("ringway_connections_active"), 2);
    assert_eq!(ringway.metric("ringway_config_reloads_total"), 0);

    ringway.admin("reload").success();
    on_a.expect_reset();
    on_b.expect_silence(millis(20));
    for change in &changes {
        ringway.expect_log(&[change]);
    }
}

#[apply(one_engine)]
fn it_shows_no_value_that_is_or_was_in_a_secret_file(lab: &Lab) {
    lab.write("limit", "31337");
    let limited =
        |to: &str| Service::tcp([unused()]).listener(&format!("max_connections = '{to}'"));
    let ringway = lab.start(limited("1"));
    for to in ["${file:limit}", "2"] {
        let output = dry_run(lab, &ringway, limited(to)).success();
        assert!(output.contains("max_connections changed\n"), "{output}");
        ringway.admin("reload").success();
    }
    assert!(!ringway.log().contains("31337"));
}

#[apply(one_engine)]
fn it_predicts_the_end_of_flows_that_are_idle_for_too_long(lab: &Lab) {
    let backend = UdpServer::echo();
    let ringway = lab.start(Service::udp([&backend]));
    Udp::client(ip("127.0.0.2")).ping(FRONT);
    let shorter = Service::udp([&backend]).listener("udp_idle_timeout = '100ms'");
    eventually("the flow is named", || {
        dry_run(lab, &ringway, &shorter)
            .success()
            .contains("has been idle")
    });
}

#[apply(one_engine)]
fn it_predicts_which_flows_end(lab: &Lab) {
    let [a, b] = [UdpServer::echo(), UdpServer::echo()];
    let service = Service::udp([&a]);
    let ringway = lab.start(&service);
    Udp::client(ip("127.0.0.2")).ping(FRONT);
    for (config, verdict) in [
        (
            service.clone().listener("udp_idle_timeout = '1h'"),
            "cut no",
        ),
        (service.clone().to([&b]), "its backend is removed"),
        (
            service
                .clone()
                .to([&b])
                .pool("udp_on_backend_removed = 'drain'"),
            "cut no",
        ),
        (service.clone().on(OTHER), "its port is closed"),
        (service.clone().on(format!(":{PORT}")), "cut no"),
        (
            service.clone().listener("deny = '127.0.0.2'"),
            "its client is denied",
        ),
        (
            service.clone().named("renamed"),
            "its listener has another pool",
        ),
    ] {
        let output = dry_run(lab, &ringway, config).success();
        assert!(output.contains(verdict), "{verdict}: {output}");
    }
    assert_eq!(ringway.metric("ringway_udp_flows_active"), 1);
}

#[apply(one_engine)]
fn it_refuses_what_a_reload_would_and_shows_no_secret(lab: &Lab) {
    let [backend, squatter] = [Server::echo(), Server::echo()];
    let checked = |password| {
        Service::tcp([&backend]).checked(&format!("steps = [{{ send = '{password}' }}]"))
    };
    let ringway = lab.start(checked("sesame"));
    dry_run(lab, &ringway, "[listener.main]\nlisten = 5").failure(2, &["ringway.toml:2"]);
    dry_run(lab, &ringway, checked("sesame").on(&squatter)).failure(1, &["in use"]);
    assert_eq!(ringway.metric("ringway_config_last_reload_successful"), 1);

    let output = dry_run(lab, &ringway, checked("swordfish")).success();
    assert!(output.contains("pool main: health changed"), "{output}");
    ringway.admin("reload").success();
    ringway.expect_log(&["pool main: health changed"]);
    let all = output + &ringway.log();
    assert!(
        !all.contains("sesame") && !all.contains("swordfish"),
        "{all}"
    );
}
