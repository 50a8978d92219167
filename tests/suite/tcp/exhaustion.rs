//! Running out of descriptors, ports or memory.

use ringway_tests::*;
use rustix::process::Resource;

#[apply(both_engines)]
fn without_descriptors_new_clients_wait_and_the_rest_goes_on(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab
        .launch(Service::tcp([&backend]))
        .limit(Resource::Nofile, 256, 256)
        .start();
    let live = Conn::open(FRONT);
    live.ping();

    let crowd: Vec<_> = (0..300).map(|_| Conn::open(FRONT)).collect();
    expect_shortage_handled(&ringway, "descriptors", &live);

    for client in crowd {
        client.ping();
    }
    Conn::open(FRONT).ping();
}

#[apply(both_engines)]
fn clients_on_many_ports_leave_the_reserve_alone(lab: &Lab) {
    let backend = Server::echo();
    let ports = PORT..PORT + 200;
    let service = Service::tcp([&backend]).on(format!("127.0.0.1:{PORT}-{}", ports.end - 1));
    let ringway = lab
        .launch(service)
        .limit(Resource::Nofile, 1000, 1000)
        .start();
    let live = Conn::open(FRONT);
    live.ping();

    let open = |port| Conn::open((FRONT.ip(), port).into());
    let crowd: Vec<_> = ports.cycle().take(700).map(open).collect();
    expect_shortage_handled(&ringway, "descriptors", &live);
    drop(crowd);
    open(PORT + 199).ping();
}

#[apply(both_engines)]
fn near_the_limit_the_log_warns_and_a_crowd_on_one_of_many_ports_is_served(lab: &Lab) {
    let backend = Server::echo();
    let service = Service::tcp([&backend]).on("127.0.0.1:23000-23299");
    let launch = lab.launch(service).limit(Resource::Nofile, 1024, 1024);
    let ringway = launch.start();
    let open = |port| {
        let client = Conn::open((FRONT.ip(), port).into());
        client.ping();
        client
    };
    let _held = Vec::from_iter((0..215).map(|_| open(23_000)));
    ringway.expect_log(&["accepts are rationed", "ulimit -n"]);

    let connect = |_| Conn::open((FRONT.ip(), 23_299).into());
    let crowd: Vec<_> = ringway.while_stopped(|| (0..30).map(connect).collect());
    for conn in &crowd {
        conn.ping();
    }
    let shortage = "ringway_resource_exhausted_total{resource=descriptors}";
    assert_eq!(ringway.metric(shortage), 0);
    ringway.expect_no_spin();
}

#[apply(one_engine)]
fn ports_that_take_most_descriptors_get_a_warning(lab: &Lab) {
    const WARNING: &str = "900 listening sockets leave room for only";
    let on = |ports: &str| Service::tcp([unused()]).on(format!("127.0.0.1:{ports}"));
    let start = |ports| {
        lab.launch(on(ports))
            .limit(Resource::Nofile, 1024, 1024)
            .start()
    };
    let mut crowded = start("23000-23899");
    crowded.expect_log(&[WARNING, "1024", "ulimit -n"]);
    crowded.kill();

    let ringway = start("24000-24099");
    assert!(!ringway.log().contains("listening sockets"));
    ringway.reload(on("24000-24899"));
    ringway.expect_log(&[WARNING]);
}

#[apply(both_engines)]
fn service_resumes_when_the_descriptor_limit_is_raised(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab.start(Service::tcp([&backend]));
    let live = Conn::open(FRONT);
    live.ping();

    ringway.limit_descriptors(3);
    let crowd: Vec<_> = (0..50).map(|_| Conn::try_open(None, FRONT)).collect();
    ringway.expect_no_spin();
    live.stream_to(&live, 8 * MIB);
    drop(crowd);

    ringway.limit_descriptors(1024);
    Conn::open(FRONT).ping();
    expect_shortage_handled(&ringway, "descriptors", &live);
}

#[apply(both_engines)]
fn without_ports_new_clients_are_reset_and_the_rest_goes_on(lab: &Lab) {
    lab.host()
        .sysctl("net.ipv4.ip_local_port_range", "40000 40039");
    let backend = Server::named("hello");
    let ringway = lab.start(Service::tcp([&backend]));
    // The test's own clients take their ports from outside the range.
    let open = || Conn::try_open(Some(unused()), FRONT).unwrap();
    let mut served: Vec<_> = (0..40).map(|_| open()).collect();
    for client in &served {
        client.expect("hello\n");
    }

    let crowd: Vec<_> = ringway.while_stopped(|| (0..100).map(|_| open()).collect());
    expect_shortage_handled(&ringway, "ports", &served[0]);
    for conn in &crowd {
        conn.expect_reset();
    }
    ringway.expect_errors("out_of_resources", 100);

    served.pop().unwrap().reset();
    ringway.expect_metric("ringway_connections_active", 39);
    open().expect("hello\n");
}

#[apply(both_engines)]
fn a_source_address_does_not_shrink_the_port_range(lab: &Lab) {
    lab.host()
        .sysctl("net.ipv4.ip_local_port_range", "40000 40039");
    let backends = [Server::echo(), Server::echo()];
    let _ringway = lab.start(Service::tcp(&backends).pool("source_address = '127.0.0.7'"));
    let clients: Vec<_> = (0..70)
        .map(|_| Conn::try_open(Some(unused()), FRONT).unwrap())
        .collect();
    for conn in &clients {
        conn.ping();
    }
}

/// The filter stands in for a kernel that has no memory for a socket to one of the backends.
#[apply(both_engines)]
fn without_memory_for_a_socket_the_rest_goes_on(lab: &Lab) {
    let backend = Server::echo();
    let starved = unused();
    let config = format!(
        "{}{}",
        Service::tcp([&backend]).on(FRONT),
        Service::tcp([unused6()]).named("starved").on(starved)
    );
    for errno in [libc::ENOMEM, libc::ENOBUFS] {
        let ringway = lab
            .launch(&config)
            .refusing(Refusal::Ipv6Sockets(errno))
            .start();
        let live = Conn::open(FRONT);
        let crowd = ringway.while_stopped(|| [(); 20].map(|()| Conn::open(starved)));
        for conn in &crowd {
            conn.expect_reset();
        }
        ringway.expect_errors("out_of_resources", 20);
        expect_shortage_handled(&ringway, "memory", &live);
    }
}

#[apply(both_engines)]
fn without_pipes_streams_are_copied(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab
        .launch(Service::tcp([&backend]))
        .refusing(Refusal::Pipes(libc::ENFILE))
        .start();
    let live = Conn::open(FRONT);
    live.stream_to(&live, 32 * MIB);
    live.expect_stream(live.fill());
    expect_shortage_handled(&ringway, "pipes", &live);
    assert_eq!(ringway.metric("ringway_spliced_bytes_total"), 0);
}

/// Asserts that the shortage is counted, ends no live connection, fails no probe, causes no spin or
/// flood of logs, and is blamed on no backend.
#[track_caller]
fn expect_shortage_handled(ringway: &Ringway, resource: &str, live: &Conn) {
    let shortage = format!("ringway_resource_exhausted_total{{resource={resource}}}");
    eventually(&shortage, || ringway.metric(&shortage) > 0);
    ringway.expect_no_spin();
    live.stream_to(live, 8 * MIB);
    assert_eq!(ringway.probe("/livez"), 200);
    assert_eq!(ringway.probe("/healthz"), 200);
    assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
    assert_eq!(ringway.metric("ringway_backend_ejections_total"), 0);
    assert!(ringway.log().lines().count() < 30, "the log is flooded");
}
