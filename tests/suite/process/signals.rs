//! Signals, draining, and output that nobody reads.

use std::fs::File;
use std::io;
use std::thread;
use std::time::Instant;

use ringway_tests::*;

#[apply(both_engines)]
fn sigterm_fails_only_healthz_and_waits_for_the_last_connection(lab: &Lab) {
    let backend = Backend::new();
    let mut ringway = lab
        .launch(Service::tcp([&backend]))
        .args("--drain-timeout 1h")
        .start();
    let connections = [FRONT, FRONT6].map(|front| backend.connect(front));

    ringway.signal(Signal::TERM);
    eventually_eq("/healthz", || ringway.probe("/healthz"), 503);
    eventually("new clients are refused", || {
        let refused = Conn::is_refused(FRONT);
        while backend.was_dialled() {
            backend.accept();
        }
        // A client that got in just before may be dialled late, and would hold up the drain.
        refused && ringway.metric("ringway_connections_active") == 2
    });
    ringway.expect_no_spin();
    for (client, server) in connections {
        assert_eq!(ringway.probe("/livez"), 200);
        ringway.expect_metric("ringway_draining", 1);
        server.stream_to(&client, 8 * MIB);
        drop(server);
        client.expect_eof();
    }
    ringway.finish().success();
}

#[apply(both_engines)]
fn with_no_connection_sigterm_and_sigint_end_it_at_once(lab: &Lab) {
    for signal in [Signal::TERM, Signal::INT] {
        let mut ringway = lab
            .launch(Service::tcp_and_udp([unused()]))
            .args("--drain-timeout 1h")
            .start();
        ringway.signal(signal);
        ringway.finish().success();
    }
}

#[apply(both_engines)]
fn at_the_drain_timeout_the_rest_are_reset(lab: &Lab) {
    let backend = Backend::new();
    let mut ringway = lab
        .launch(Service::tcp([&backend]))
        .args("--drain-timeout 1s")
        .start();
    let ((client, server), (sender, stalled)) = (backend.connect(FRONT), backend.connect(FRONT));
    sender.fill();

    let started = Instant::now();
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    assert!(
        started.elapsed() > millis(900),
        "after {:?}",
        started.elapsed()
    );
    client.expect_reset();
    server.expect_reset();
    stalled.expect_stream_until_reset();
}

#[apply(both_engines)]
fn a_download_that_is_read_late_survives_the_exit(lab: &Lab) {
    let backend = Backend::new();
    let mut ringway = lab
        .launch(Service::tcp([&backend]))
        .args("--drain-timeout 1h")
        .start();
    let (client, server) = backend.connect(FRONT);
    client.finish();
    server.expect_eof();
    let backlog = server.fill();
    drop(server);

    ringway.signal(Signal::TERM);
    thread::sleep(millis(500));
    client.expect_stream(backlog);
    client.expect_eof();
    ringway.finish().success();
}

#[apply(both_engines)]
fn during_the_drain_delay_new_clients_are_served(lab: &Lab) {
    let backend = Server::echo();
    let mut ringway = lab
        .launch(Service::tcp([&backend]))
        .args("--drain-delay 4s")
        .start();
    let started = Instant::now();
    ringway.signal(Signal::TERM);
    eventually_eq("/healthz", || ringway.probe("/healthz"), 503);
    throughout(secs(1), || Conn::open(FRONT).ping());
    ringway.finish().success();
    assert!(
        started.elapsed() > millis(3900),
        "after {:?}",
        started.elapsed()
    );
}

#[apply(both_engines)]
fn udp_flows_are_served_during_a_drain_but_delay_nothing(lab: &Lab) {
    let backend = Server::echo();
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let mut ringway = lab
        .launch(Service::tcp_and_udp([&backend]))
        .args("--drain-timeout 1h")
        .start();
    let tcp_client = Conn::open(FRONT);
    let udp_client = Udp::client(FRONT.ip());
    tcp_client.ping();
    udp_client.ping(FRONT);

    ringway.signal(Signal::TERM);
    ringway.expect_metric("ringway_draining", 1);
    throughout(secs(1), || udp_client.ping(FRONT));
    drop(tcp_client);
    ringway.finish().success();
}

#[apply(both_engines)]
fn forwarding_outlasts_stray_signals_and_pauses(lab: &Lab) {
    let backend = Server::echo();
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let ringway = lab.start(Service::tcp_and_udp([&backend]));
    let tcp_client = Conn::open(FRONT);
    let udp_client = Udp::client(FRONT.ip());
    let signals = [
        Signal::HUP,
        Signal::PIPE,
        Signal::USR1,
        Signal::USR2,
        Signal::WINCH,
        Signal::CHILD,
        Signal::URG,
    ];

    thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            throughout(secs(2), || {
                tcp_client.stream_to(&tcp_client, 4 * MIB);
                udp_client.ping(FRONT);
                Conn::open(FRONT).ping();
            })
        });
        while !traffic.is_finished() {
            for signal in signals {
                ringway.signal(signal);
            }
            ringway.while_stopped(|| thread::sleep(millis(20)));
            thread::sleep(millis(50));
        }
    });
    assert_eq!(ringway.probe("/healthz"), 200);
}

#[apply(both_engines)]
fn forwarding_outlasts_output_that_is_closed_or_full(lab: &Lab) {
    let backend = Server::echo();
    let closed = || io::pipe().unwrap().1;
    let full_disk = || File::options().write(true).open("/dev/full").unwrap();
    serve_with_unread_output(
        lab.launch(Service::tcp([&backend]))
            .stdout(closed())
            .stderr(closed()),
    );
    serve_with_unread_output(
        lab.launch(Service::tcp([&backend]))
            .stdout(full_disk())
            .stderr(full_disk()),
    );
}

#[apply(both_engines)]
fn forwarding_outlasts_output_that_is_blocked(lab: &Lab) {
    let backend = Server::echo();
    let ((_unread, stdout), (_also_unread, stderr)) = (blocked_pipe(), blocked_pipe());
    serve_with_unread_output(
        lab.launch(Service::tcp([&backend]))
            .stdout(stdout)
            .stderr(stderr),
    );
}

/// Makes Ringway start, forward, reload and stop, with all of its logging turned on.
fn serve_with_unread_output(launch: Launch) {
    let mut ringway = launch.args("--log-level debug --access-log stdout").spawn();
    eventually("Ringway is healthy", || http::serves(HEALTH, "/healthz"));
    for _ in 0..5 {
        for _ in 0..100 {
            Conn::open(FRONT).ping();
        }
        ringway.signal(Signal::HUP);
    }
    ringway.expect_no_spin();
    assert_eq!(ringway.probe("/livez"), 200);
    ringway.signal(Signal::TERM);
    ringway.finish().success();
}

#[apply(both_engines)]
fn clients_that_wait_in_the_backlog_at_sigterm_are_served(lab: &Lab) {
    let backend = Server::echo();
    let mut ringway = lab.start(Service::tcp([&backend]));
    let waiting = ringway.while_stopped(|| {
        ringway.signal(Signal::TERM);
        [(); 120].map(|()| Conn::open(FRONT))
    });
    for client in waiting {
        client.ping();
    }
    ringway.finish().success();
}

#[apply(both_engines)]
fn neither_a_reload_nor_resume_undoes_sigterm(lab: &Lab) {
    let backend = Server::echo();
    let mut ringway = lab
        .launch(Service::tcp([&backend]))
        .args("--drain-timeout 1h")
        .start();
    let client = Conn::open(FRONT);
    client.ping();
    ringway.signal(Signal::TERM);
    ringway.expect_metric("ringway_draining", 1);

    ringway.try_reload(Service::tcp([&backend]).pool("retries = 1"));
    ringway.admin("resume");
    assert_eq!(ringway.probe("/healthz"), 503);
    eventually("new clients are refused", || Conn::is_refused(FRONT));
    client.ping();
    drop(client);
    ringway.finish().success();
}
