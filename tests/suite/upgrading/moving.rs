//! Connections and flows carry on in the new process, whatever state they are in.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use ringway_tests::handover::Tap;
use ringway_tests::tls::{self, Ca, Tls};
use ringway_tests::*;
use rustix::process::Resource;

/// Keeps every buffer of every pair full in both directions, and verifies each byte.
fn pump(pairs: &[(Conn, Conn)], stop: &AtomicBool) {
    let directions = pairs.iter().flat_map(|(a, b)| [(a, b, 0), (b, a, 0)]);
    let mut directions: Vec<(&Conn, &Conn, usize)> = directions.collect();
    while !stop.load(Relaxed) {
        for (sender, receiver, owed) in &mut directions {
            while let taken @ 1.. = sender.offer().unwrap() {
                *owed += taken;
            }
            let len = (*owed).min(48 * KIB);
            receiver.expect_stream(len);
            *owed -= len;
        }
        thread::sleep(millis(2));
    }
    for (sender, receiver, owed) in directions {
        sender.finish();
        receiver.expect_stream(owed);
        receiver.expect_eof();
    }
}

#[apply(one_engine)]
fn twenty_upgrades_under_load_lose_no_byte_and_refuse_no_client(lab: &Lab) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    lab.needs_io_uring();
    let (backend, echo, udp_backend) = (Backend::new(), Server::echo(), Udp::backend());
    let quick = unused();
    let configure = |round: usize| {
        let io = ["io_uring", "epoll"][round / 2 % 2];
        let workers = 1 + round % 3;
        let streams = Service::tcp([&backend]);
        let short = Service::tcp([&echo]).named("short").on(quick);
        let udp = Service::udp([&udp_backend]).named("udp");
        let config = format!("io = '{io}'\nworkers = {workers}\n{streams}{short}{udp}");
        lab.write("ringway.toml", config);
        (io, workers)
    };
    configure(0);
    let ringway = lab.ringway("run --config ringway.toml").start();
    let pairs = [FRONT, FRONT6, FRONT, FRONT6].map(|front| backend.connect(front));
    let udp_client = Udp::client(FRONT.ip());
    let source = udp_client.reach(FRONT, &udp_backend);

    let stop = AtomicBool::new(false);
    let repeat = |step: &dyn Fn()| {
        while !stop.load(Relaxed) {
            step();
            thread::sleep(millis(1));
        }
    };
    thread::scope(|scope| {
        let _stop = Stop(&stop);
        scope.spawn(|| pump(&pairs, &stop));
        scope.spawn(|| repeat(&|| Conn::open(quick).ping()));
        scope.spawn(|| repeat(&|| assert_eq!(ringway.probe("/healthz"), 200)));
        scope.spawn(|| {
            repeat(&|| {
                assert_eq!(udp_client.reach(FRONT, &udp_backend), source);
                assert_eq!(udp_backend.reach(source, &udp_client), FRONT);
            })
        });
        for round in 1..=20 {
            let (old, (io, workers)) = (ringway.status()["pid"].clone(), configure(round));
            ringway.admin("upgrade").success();
            assert_fields(&ringway.status(), json!({"engine": io, "workers": workers}));
            eventually("the old process has ended", || handover::has_ended(&old));
        }
    });
    ringway.expect_clean_ends();
    assert!(!ringway.log().contains("ERROR"), "{}", ringway.log());
}

#[apply(both_engines)]
fn a_redis_subscriber_stays_subscribed_on_the_same_source_port(lab: &Lab) {
    let server = unused();
    let _redis = peers::redis(lab, server, "");
    let mut ringway = lab.start(Service::tcp([server]));
    let (subscriber, direct) = (Conn::open(FRONT), Conn::open(server));
    subscriber.send("SUBSCRIBE news\r\n");
    subscriber.expect("*3\r\n$9\r\nsubscribe\r\n$4\r\nnews\r\n:1\r\n");
    let source = || {
        direct.send("CLIENT LIST TYPE pubsub\r\n");
        let [_length, line, _end] = [(); 3].map(|()| direct.read_line());
        line.split(' ').nth(1).unwrap().to_owned()
    };
    let before = source();
    assert!(before.starts_with("addr="), "{before}");

    for round in 0..3 {
        ringway = lab.take_over(&mut ringway);
        let publisher = Conn::open(FRONT);
        publisher.send(format!("PUBLISH news {round}\r\n"));
        publisher.expect(":1\r\n");
        subscriber.expect(format!(
            "*3\r\n$7\r\nmessage\r\n$4\r\nnews\r\n$1\r\n{round}\r\n"
        ));
        assert_eq!(source(), before);
    }
}

#[apply(both_engines)]
fn half_closes_and_resets_wait_behind_the_bytes_that_are_owed(lab: &Lab) {
    let backend = Backend::new();
    let mut old = lab.start(Service::tcp([&backend]));
    let [half, behind, cut] = [(); 3].map(|()| backend.connect(FRONT));
    half.0.finish();
    half.1.expect_eof();
    let owed = behind.1.fill();
    behind.1.finish();
    let new = lab.take_over(&mut old);

    half.1.stream_to(&half.0, MIB);
    half.1.finish();
    half.0.expect_eof();
    behind.0.expect_stream(owed);
    behind.0.expect_eof();
    behind.0.stream_to(&behind.1, KIB);
    cut.0.reset();
    cut.1.expect_reset();
    new.expect_metric("ringway_connections_active", 1);
}

#[apply(both_engines)]
fn a_connection_keeps_its_deadline_its_age_and_its_counts(lab: &Lab) {
    let backend = Server::echo();
    let service = Service::tcp([&backend]);
    let mut old = lab.start(service.clone().listener("idle_timeout = '3s'"));
    let client = Conn::open(FRONT);
    client.ping();
    lab.write(
        "ringway.toml",
        format!("access_log = 'stdout'\nlog_format = 'json'\n{service}"),
    );
    let new = lab.take_over(&mut old);

    client.expect_reset();
    new.expect_errors("idle_timeout", 1);
    eventually("the access log has it", || new.stdout().ends_with('\n'));
    let entry: Value = serde_json::from_str(&new.stdout()).unwrap();
    let client = client.local().to_string();
    assert_fields(
        &entry,
        json!({"client": client, "bytes_to_backend": 16, "bytes_to_client": 16}),
    );
    assert!(
        entry["duration_seconds"].as_f64().unwrap() >= 3.0,
        "{entry}"
    );
}

#[apply(both_engines)]
fn a_handshake_finishes_first_while_the_new_process_takes_clients(lab: &Lab) {
    const HEADER: &str = "PROXY TCP4 192.0.2.1 192.0.2.2 1000 2000\r\n";
    let backend = Server::echo();
    let keys = "accept_proxy_from = ['127.0.0.1/32']\nhandshake_timeout = '1m'";
    let mut old = lab.start(Service::tcp([&backend]).listener(keys));
    let slow = Conn::open(FRONT);
    slow.send(&HEADER[..20]);
    old.expect_metric("ringway_connections_active", 1);

    let first = old.status()["pid"].clone();
    let new = lab.successor().spawn();
    eventually("the new process serves", || old.status()["pid"] != first);
    let prompt = Conn::open(FRONT);
    prompt.send(HEADER);
    prompt.ping();
    assert!(old.is_running());

    slow.send(&HEADER[20..]);
    old.finish().success();
    slow.ping();
    let listed = new.admin_json("connections");
    assert_fields(
        &listed["connections"][0],
        json!({"client": "192.0.2.1:1000"}),
    );
}

#[apply(both_engines)]
fn a_queued_client_keeps_waiting_for_the_place_that_a_moved_one_holds(lab: &Lab) {
    let backend = Server::named("only");
    let service = Service::tcp([backend.with("max_connections = 1")]);
    let mut old = lab.start(service.pool("queue_timeout = '1m'"));
    let holder = greeted(FRONT).1;
    let queued = Conn::open(FRONT);
    old.expect_metric("ringway_connections_active", 2);
    let _new = lab.take_over(&mut old);

    queued.expect_silence(millis(300));
    drop(holder);
    assert_eq!(queued.read_line(), "only");
}

#[apply(both_engines)]
fn terminated_and_passed_through_tls_both_move(lab: &Lab) {
    let ca = Ca::new(lab, "ca");
    let backend = Server::echo();
    let routed = unused();
    ca.issue("site", &["site.test"]);
    let terminating =
        Service::tcp([&backend]).listener(&format!("tls = {{ {} }}", tls::pair("site")));
    let by_name = Service::tcp([&backend])
        .named("routed")
        .on(routed)
        .listener("sni = { 'site.test' = 'main' }");
    let mut old = lab.start(format!("drain_timeout = '1m'\n{terminating}{by_name}"));
    let config = ca.client(&rustls::version::TLS13, None);
    let mut secure = Tls::open(FRONT, &config, "site.test");
    let passed = Conn::open(routed);
    let hello = tls::hello("site.test");
    passed.send(&hello);
    passed.expect(&hello);

    let new = lab.take_over(&mut old);
    new.expect_metric("ringway_connections_active", 2);
    secure.send("still here");
    secure.expect("still here");
    passed.ping();
    Tls::open(FRONT, &config, "site.test");
}

#[apply(both_engines)]
fn more_flows_than_fit_one_message_keep_their_source_ports(lab: &Lab) {
    let backend = Udp::backend();
    let mut ringway = lab.start(Service::udp([&backend]));
    let fronts = [FRONT, FRONT6].into_iter().cycle().take(600);
    let clients = Vec::from_iter(fronts.map(|front| (Udp::client(front.ip()), front)));
    let sources = || {
        Vec::from_iter(
            clients
                .iter()
                .map(|(udp, front)| udp.reach(*front, &backend)),
        )
    };
    let before = sources();
    ringway = lab.take_over(&mut ringway);

    for ((client, front), &source) in clients.iter().zip(&before) {
        assert_eq!(backend.reach(source, client), *front);
    }
    assert_eq!(sources(), before);
    ringway.expect_metric("ringway_udp_flows_active", 600);
}

#[apply(both_engines)]
fn a_flow_keeps_its_source_port_when_its_listener_has_been_widened(lab: &Lab) {
    let backend = Udp::backend();
    let client = Udp::client(FRONT.ip());
    let service = Service::udp([&backend]);
    let mut ringway = lab.start(service.clone().on(FRONT));
    let source = client.reach(FRONT, &backend);
    lab.write("ringway.toml", service.on(format!(":{PORT}")).to_string());
    for _ in 0..2 {
        ringway = lab.take_over(&mut ringway);
        assert_eq!(client.reach(FRONT, &backend), source);
    }
}

#[apply(both_engines)]
fn a_process_at_its_descriptor_limit_hands_over_late_connections_too(lab: &Lab) {
    const HEADER: &str = "PROXY UNKNOWN\r\n";
    let backend = Server::echo();
    let keys = "accept_proxy_from = ['127.0.0.1/32']\nhandshake_timeout = '1m'";
    let launch = lab.launch(Service::tcp([&backend]).listener(keys));
    let mut old = launch.limit(Resource::Nofile, 256, 256).start();
    let late = Vec::from_iter((0..60).map(|_| Conn::open(FRONT)));
    old.expect_metric("ringway_connections_active", late.len());
    let first = old.status()["pid"].clone();
    let new = lab.successor().limit(Resource::Nofile, 256, 256).spawn();
    eventually("the new process serves", || old.status()["pid"] != first);
    let crowd = Vec::from_iter((0..100).map(|_| Conn::open(FRONT)));
    for client in &crowd {
        client.send(HEADER);
    }
    new.expect_log(&["out of descriptors"]);

    for client in &late {
        client.send(HEADER);
    }
    old.finish().success();
    for conn in &late {
        conn.ping();
    }
}

#[apply(both_engines)]
fn the_old_process_does_not_fill_the_room_that_moved_connections_leave(lab: &Lab) {
    let backend = Server::echo();
    let launch = lab.launch(Service::tcp([&backend]));
    let mut old = launch.limit(Resource::Nofile, 256, 256).start();
    let clients = Vec::from_iter((0..300).map(|_| Conn::open(FRONT)));
    old.expect_log(&["out of descriptors"]);
    clients[60].ping();
    let admitted = old.metric("ringway_connections_active");
    let (mut tap, _new) = Tap::start(lab, lab.successor().limit(Resource::Nofile, 256, 256));
    let step = tap.hold_at("connections");
    throughout(secs(1), || assert!(backend.accepted() <= admitted + 8));
    tap.pass(step);
    tap.finish();
    old.finish().success();
    // Each client that closes lets another in.
    for client in clients {
        client.ping();
    }
}

#[apply(both_engines)]
fn a_new_file_applies_as_a_reload_would(lab: &Lab) {
    let a = Server::named("a");
    let b = Server::named("b");
    let added = unused();
    let (removed, narrowed) = (unused(), unused());
    let any = |port: u16| format!(":{port}");
    let named = |name: &str, backend: &Server| Service::tcp([backend]).named(name);
    let mut old = lab.start(format!(
        "{}{}{}",
        named("widened", &a).on(FRONT),
        named("removed", &a).on(removed),
        named("narrowed", &a).on(any(narrowed.port())),
    ));
    let open = [FRONT, removed, narrowed].map(|front| greeted(front).1);
    let config = format!(
        "healthz_bind_address = ':{}'\n{}{}{}",
        HEALTH.port(),
        named("widened", &b).on(any(FRONT.port())),
        named("added", &b).on(added),
        named("narrowed", &b).on(narrowed),
    );
    lab.write("ringway.toml", config);
    let new = lab.take_over(&mut old);

    for conn in &open {
        conn.ping();
    }
    for front in [FRONT, FRONT6, added, narrowed] {
        assert_eq!(greeted(front).0, "b", "{front}");
    }
    for gone in [removed, (FRONT6.ip(), narrowed.port()).into()] {
        eventually("the port is closed", || Conn::is_refused(gone));
    }
    assert_eq!(new.probe("/healthz"), 200);
    assert!(http::serves(
        (FRONT6.ip(), HEALTH.port()).into(),
        "/healthz"
    ));
}
