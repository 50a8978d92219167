//! A reload applies whole or not at all, and harms no connection.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use ringway_tests::http::Endpoint;
use ringway_tests::*;

/// Runs `action` while clients keep connecting to `front`. None of them may fail.
fn under_load(front: SocketAddr, action: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let stopped = AtomicBool::new(false);
    let lasting = Conn::open(front);
    let repeat = |step: &dyn Fn()| {
        while !stopped.load(Relaxed) {
            step();
            thread::sleep(millis(1));
        }
    };
    thread::scope(|scope| {
        let _stop = Stop(&stopped);
        scope.spawn(|| repeat(&|| lasting.stream_to(&lasting, 256 * KIB)));
        for _ in 0..3 {
            scope.spawn(|| repeat(&|| Conn::open(front).ping()));
        }
        action();
    });
}

#[apply(both_engines)]
fn sighup_and_the_command_both_apply_the_file(lab: &Lab) {
    let [a, b, c] = ["a", "b", "c"].map(Server::named);
    let ringway = lab.start(Service::tcp([&a]));
    let (_, old) = greeted(FRONT);

    // The command returns only once every worker has the change.
    ringway.reload(Service::tcp([&b]));
    assert_eq!(tally(greetings(FRONT, 10)), "b=10");

    lab.write("ringway.toml", Service::tcp([&c]).to_string());
    ringway.signal(Signal::HUP);
    eventually_eq("the backend", || greeted(FRONT).0, "c");
    old.ping();
}

#[apply(both_engines)]
fn listeners_come_and_go_and_their_connections_stay(lab: &Lab) {
    let backend = Server::echo();
    let other = unused();
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let ringway = lab.start(Service::tcp_and_udp([&backend]));
    let old = Conn::open(FRONT);
    old.ping();

    ringway.reload(Service::tcp_and_udp([&backend]).named("other").on(other));
    Conn::open(other).ping();
    Udp::client(other.ip()).ping(other);
    assert!(Conn::is_refused(FRONT));
    drop(Udp::at(FRONT));
    old.stream_to(&old, 4 * MIB);

    ringway.reload(Service::tcp_and_udp([&backend]));
    Conn::open(FRONT).ping();
    old.ping();
}

#[apply(both_engines)]
fn changing_a_busy_listener_refuses_and_resets_nobody(lab: &Lab) {
    let (a, b) = (Server::echo(), Server::echo());
    let service = Service::tcp([&a]);
    let ringway = lab.start(&service);
    let changes = [
        service.clone().to([&b]),
        service.clone().to([&a, &b]).pool("balance = 'maglev'"),
        service.clone().listener(
            "idle_timeout = '1h'\nmax_connections = 1000\nmax_connections_per_client = 1000",
        ),
        service.clone().checked("kind = 'tcp', timeout = '10s'"),
        service
            .clone()
            .to([&b])
            .checked("kind = 'tcp', timeout = '9s'"),
        service.clone().named("renamed"),
        service.clone().on(format!("127.0.0.1:{PORT}-{}", PORT + 3)),
        service.clone().listener("shards = 2"),
        service,
    ];
    under_load(FRONT, || {
        changes
            .iter()
            .cycle()
            .take(45)
            .for_each(|config| ringway.reload(config))
    });
}

#[apply(both_engines)]
fn a_listener_can_move_between_the_wildcard_and_one_address(lab: &Lab) {
    lab.host();
    let backend = Server::echo();
    let elsewhere = SocketAddr::new(ip("127.0.0.9"), PORT);
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let on = |host: &str| Service::tcp_and_udp([&backend]).on(format!("{host}:{PORT}"));
    let ringway = lab.start(on(""));
    let outsider = Conn::open(elsewhere);
    let udp_client = Udp::client(FRONT.ip());
    outsider.ping();

    under_load(FRONT, || {
        for wildcard in ["", "0.0.0.0"].repeat(5) {
            ringway.reload(on("127.0.0.1"));
            assert!(Conn::is_refused(elsewhere));
            udp_client.ping(FRONT);
            ringway.reload(on(wildcard));
            Conn::open(elsewhere).ping();
            udp_client.ping(FRONT);
        }
    });
    outsider.ping();
    lab.launch(on("127.0.0.1")).finish().failure(1, &["in use"]);
}

#[apply(both_engines)]
fn health_rotation_counters_and_limits_carry_over(lab: &Lab) {
    let ([a, b, c, sick], health) = (
        ["a", "b", "c", "sick"].map(Server::named),
        Endpoint::at(unused(), 200),
    );
    let backends = [
        a.to_string(),
        b.to_string(),
        c.to_string(),
        sick.with(&format!("health_port = {}", unused().port())),
    ];
    let check = format!(
        "health = {{ kind = 'http', interval = '1h', port = {} }}",
        health.server.addr.port()
    );
    let config = |round| {
        Service::tcp(&backends)
            .pool(&check)
            .listener(&format!("max_connections = 6\nidle_timeout = '{round}h'"))
    };
    let ringway = lab.launch(config(99)).workers(1).start();
    ringway.expect_count_up(3);
    // A backend that was probed anew would now count as down.
    health.answer(503, "");

    let held = [1, 2, 3, 4, 5, 6].map(|round| {
        ringway.reload(config(round));
        greeted(FRONT)
    });
    assert_eq!(
        tally(held.iter().map(|(name, _)| name.clone())),
        "a=2 b=2 c=2"
    );
    ringway.expect_metric("ringway_connections_total", 6);
    ringway.expect_metric("ringway_backend_connections_active", 6);
    Conn::expect_turned_away(None, FRONT);
}

#[apply(both_engines)]
fn a_new_limit_counts_the_connections_that_are_already_there(lab: &Lab) {
    let backend = Server::named("hello");
    let ringway = lab.start(Service::tcp([&backend]));
    let held = [(); 3].map(|()| greeted(FRONT));
    ringway.reload(Service::tcp([&backend]).listener("max_connections = 2"));
    Conn::expect_turned_away(None, FRONT);
    for (_, client) in &held {
        client.ping();
    }

    drop(held);
    ringway.expect_metric("ringway_connections_active", 0);
    let _held = [(); 2].map(|()| greeted(FRONT));
    Conn::expect_turned_away(None, FRONT);
}

#[apply(both_engines)]
fn udp_flows_carry_over_with_their_source_ports(lab: &Lab) {
    let backend = Udp::backend();
    let newcomer = unused();
    let ringway = lab.launch(Service::udp([&backend])).workers(4).start();
    let clients = [(); 20].map(|()| Udp::client(FRONT.ip()));
    let flows = || {
        clients
            .each_ref()
            .map(|client| client.reach(FRONT, &backend))
    };
    let before = flows();
    ringway.reload(
        Service::udp([newcomer, backend.addr])
            .listener("udp_idle_timeout = '1h'")
            .pool("balance = 'maglev'"),
    );
    assert_eq!(flows(), before);
    backend.reach(before[0], &clients[0]);
}

#[apply(both_engines)]
fn a_removed_backends_connections_drain_or_close_as_asked(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    for policy in ["drain", "close"] {
        let service = Service::tcp([&a, &b]).pool(&format!("on_backend_removed = '{policy}'"));
        let ringway = lab.launch(&service).workers(1).start();
        let held = [(); 4].map(|()| greeted(FRONT));
        ringway.reload(service.to([&b]));
        for (name, client) in &held {
            if name == "a" && policy == "close" {
                client.expect_reset()
            } else {
                client.ping()
            }
        }
        ringway.expect_errors("backend_removed", if policy == "close" { 2 } else { 0 });
    }
}

#[apply(both_engines)]
fn a_removed_backends_flows_move_or_drain_as_asked_and_others_stay(lab: &Lab) {
    let [a, b, c] = ["a", "b", "c"].map(UdpServer::named);
    for policy in ["move", "drain"] {
        let service =
            Service::udp([&a, &b, &c]).pool(&format!("udp_on_backend_removed = '{policy}'"));
        let ringway = lab.start(&service);
        let flows = [(); 12]
            .map(|()| Udp::client(FRONT.ip()))
            .map(|client| (client.ask(FRONT), client));
        ringway.reload(service.to([&b, &c]));
        for (before, client) in &flows {
            let after = client.ask(FRONT);
            assert_eq!(
                after != *before,
                before == "a" && policy == "move",
                "{before} became {after}"
            );
        }
        assert!((0..6).all(|_| Udp::client(FRONT.ip()).ask(FRONT) != "a"));
    }
}

#[apply(both_engines)]
fn a_bad_file_is_refused_whole_and_the_old_state_serves(lab: &Lab) {
    let ([old, new], added, taken) = (["old", "new"].map(Server::named), unused(), Backend::new());
    let ringway = lab.start(Service::tcp([&old]));
    let good_part = format!(
        "{}{}",
        Service::tcp([&new]),
        Service::tcp([&new]).named("added").on(added)
    );
    let refusals: [(String, &[&str]); 4] = [
        (
            format!("{good_part}retires = 1"),
            &["ringway.toml:15", "retries"],
        ),
        (format!("{good_part}[listener"), &["ringway.toml:15"]),
        (String::new(), &["ringway.toml", "listener"]),
        (
            format!(
                "{good_part}{}",
                Service::tcp([&new]).named("clash").on(&taken)
            ),
            &[&taken.to_string(), "in use"],
        ),
    ];
    for (index, (config, words)) in refusals.iter().enumerate() {
        let outcome = ringway.try_reload(config);
        assert!(
            !outcome.status.success() && words.iter().all(|word| outcome.stderr.contains(word)),
            "{outcome:?}"
        );
        ringway.expect_log(&words[..1]);
        ringway.expect_metric("ringway_config_reloads_total{result=refused}", index + 1);
        assert_eq!(ringway.metric("ringway_config_last_reload_successful"), 0);
        assert_eq!(tally(greetings(FRONT, 4)), "old=4");
        assert!(Conn::is_refused(added));
    }

    std::fs::remove_file(lab.path("ringway.toml")).unwrap();
    assert!(!ringway.admin("reload").status.success());
    assert_eq!(ringway.probe("/healthz"), 200);
    ringway.reload(good_part);
    assert_eq!(greeted(added).0, "new");
    assert_eq!(ringway.metric("ringway_config_last_reload_successful"), 1);
}

#[apply(both_engines)]
fn a_refused_move_to_the_wildcard_leaves_the_old_address_serving(lab: &Lab) {
    lab.host();
    let backend = Server::echo();
    let _squatter = Backend::at(SocketAddr::new(ip("127.0.0.9"), PORT));
    let ringway = lab.start(Service::tcp([&backend]).on(FRONT));
    under_load(FRONT, || {
        let outcome = ringway.try_reload(Service::tcp([&backend]).on(format!(":{PORT}")));
        assert!(
            !outcome.status.success() && outcome.stderr.contains("in use"),
            "{outcome:?}"
        );
    });
    Conn::open(FRONT).ping();
}

#[apply(one_engine)]
fn a_setting_that_needs_a_restart_is_named_and_a_flag_still_wins(lab: &Lab) {
    let service = Service::tcp([unused()]);
    lab.write("ringway.toml", format!("workers = 1\n{service}"));
    let ringway = lab.ringway("run --config ringway.toml --io epoll").start();

    let outcome = ringway.try_reload(format!("workers = 1\nio = 'io_uring'\n{service}"));
    assert!(!outcome.stderr.contains("restart") && !outcome.success().contains("restart"));

    let outcome = ringway.try_reload(format!("workers = 2\n{service}"));
    let said = outcome.stdout + &outcome.stderr;
    assert!(
        said.contains("workers") && said.contains("restart"),
        "{said}"
    );
    ringway.expect_log(&["workers", "restart"]);
    ringway.expect_metric("ringway_workers", 1);
}

#[apply(both_engines)]
fn backends_and_listeners_that_come_and_go_leave_nothing_behind(lab: &Lab) {
    lab.host();
    let _backend = Server::echo_at(addr("0.0.0.0:18080"));
    let ringway = lab.start(Service::tcp(["127.1.0.1:18080"]));
    let generation = |number: u8| {
        let front = unused();
        let backends = (1..=20).map(|host| format!("127.1.{number}.{host}:18080"));
        ringway.reload(
            Service::tcp(backends)
                .named(&format!("web{number}"))
                .on(front)
                .pool("balance = 'maglev'\nhealth = { interval = '1h' }"),
        );
        Conn::open(front).ping();
        ringway.expect_clean_ends();
    };
    for number in 1..=10 {
        generation(number);
    }
    let series = ringway.metrics().series();
    let memory = ringway.resident_bytes();
    let descriptors = ringway.descriptors();
    for number in 11..=110 {
        generation(number);
    }

    eventually_eq(
        "the pools with series",
        || {
            ringway
                .metrics()
                .values_of("pool", "ringway_backend_connections_total")
        },
        ["web110"],
    );
    eventually("there are no more series than before", || {
        ringway.metrics().series() <= series
    });
    eventually("the descriptors are back", || {
        ringway.descriptors() <= descriptors
    });
    assert!(
        ringway.resident_bytes() < memory + 2 * MIB,
        "{memory} bytes became {}",
        ringway.resident_bytes()
    );
}

#[apply(both_engines)]
fn a_new_deny_rule_stops_a_live_flow(lab: &Lab) {
    let client = Udp::client(ip("127.0.0.2"));
    let backend = Udp::backend();
    let ringway = lab.start(Service::udp([&backend]));
    client.reach(FRONT, &backend);
    ringway.reload(Service::udp([&backend]).listener("deny = ['127.0.0.2/32']"));
    client.send(FRONT, "denied");
    ringway.expect_drops("denied", 1);
    backend.expect_silence();
}
