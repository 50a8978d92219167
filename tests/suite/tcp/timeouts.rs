//! What ends a quiet connection, and what does not.

use std::thread;
use std::time::Instant;

use ringway_tests::*;

#[apply(both_engines)]
fn an_idle_connection_is_reset_at_its_timeout(lab: &Lab) {
    let relay = Relay::start(lab, "idle_timeout = '2s'");
    relay.every_way(|sender, receiver| {
        let started = Instant::now();
        sender.stream_to(&receiver, 1);
        sender.expect_reset();
        receiver.expect_reset();
        assert!(
            started.elapsed() > millis(1900),
            "after {:?}",
            started.elapsed()
        );
    });
    relay.ringway.expect_errors("idle_timeout", Relay::WAYS);
}

#[apply(both_engines)]
fn bytes_in_one_direction_are_not_idleness(lab: &Lab) {
    let relay = Relay::start(lab, "idle_timeout = '2s'");
    relay.every_way(|sender, receiver| {
        throughout(secs(5), || sender.stream_to(&receiver, 1));
        receiver.stream_to(&sender, 1);
    });
    relay.ringway.expect_clean_ends();
}

/// Ringway's send buffer takes seconds to drain, in which it has nothing to read or write.
#[apply(both_engines)]
fn a_reader_that_slowly_drains_the_kernels_buffers_is_not_idle(lab: &Lab) {
    lab.host().sysctl("net.ipv4.tcp_rmem", "4096 65536 65536");
    lab.host()
        .sysctl("net.ipv4.tcp_wmem", "4096 4194304 4194304");
    Relay::start(lab, "idle_timeout = '2s'").every_way(|sender, receiver| {
        sender.send_stream(2 * MIB);
        for _ in 0..64 {
            receiver.expect_stream(32 * KIB);
            thread::sleep(millis(80));
        }
        receiver.stream_to(&sender, 1);
    });
}

#[apply(both_engines)]
fn a_silent_half_closed_connection_is_reset_at_its_timeout(lab: &Lab) {
    let relay = Relay::start(lab, "half_close_timeout = '1s'");
    relay.every_way(|sender, receiver| {
        // The timeout starts at the FIN, not at the last byte.
        sender.expect_silence(millis(1500));
        let started = Instant::now();
        sender.finish();
        receiver.expect_eof();
        sender.expect_reset();
        assert!(
            started.elapsed() > millis(900),
            "after {:?}",
            started.elapsed()
        );
        receiver.expect_broken();
    });
    relay
        .ringway
        .expect_errors("half_close_timeout", Relay::WAYS);
}

#[apply(both_engines)]
fn a_half_closed_connection_lives_while_bytes_flow(lab: &Lab) {
    Relay::start(lab, "half_close_timeout = '2s'").every_way(|sender, receiver| {
        receiver.finish();
        sender.expect_eof();
        throughout(secs(5), || sender.stream_to(&receiver, 1));
    });
}

#[apply(both_engines)]
fn a_half_closed_connection_lives_while_a_reply_waits_for_its_reader(lab: &Lab) {
    Relay::start(lab, "half_close_timeout = '2s'").every_way(|sender, receiver| {
        receiver.finish();
        let backlog = sender.fill();
        thread::sleep(secs(4));
        receiver.expect_stream(backlog);
    });
}

/// The filter stands in for a full receive buffer that drops a segment. The sender retransmits
/// after 0.2, 0.6, 1.4, 3 and 6.2 s, so it is silent for 3 s after the reader has gone on.
#[apply(both_engines)]
fn a_sender_that_backed_off_while_we_held_it_back_is_not_silent(lab: &Lab) {
    let host = lab.host();
    let backend = Backend::new();
    let _ringway = lab.start(Service::tcp([&backend]).listener("half_close_timeout = '1s'"));
    let (client, server) = backend.connect(FRONT);
    let backlog = server.fill();
    client.finish();
    thread::sleep(secs(3));
    host.drop_packets(&format!("tcp sport {}", backend.addr.port()));
    let arrived = backlog - server.unacknowledged();
    client.expect_stream(arrived);
    client.expect_silence(secs(2));
    host.nft("flush ruleset");
    client.expect_stream(backlog - arrived);
}

/// The kernel drops a closed socket whose peer does not read; `tcp_orphan_retries` hastens that.
#[apply(both_engines)]
fn a_reply_waits_for_its_reader_after_both_sides_have_closed(lab: &Lab) {
    let host = lab.host();
    host.sysctl("net.ipv4.tcp_orphan_retries", "1");
    host.sysctl("net.ipv4.tcp_rmem", "4096 65536 65536");
    host.sysctl("net.ipv4.tcp_wmem", "4096 4194304 4194304");
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        receiver.finish();
        sender.expect_eof();
        sender.send_stream(MIB);
        sender.finish();
        thread::sleep(secs(5));
        receiver.expect_stream(MIB);
        receiver.expect_eof();
    });
    relay.ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_finished_backend_is_free_while_its_reply_waits_and_a_stop_loses_none_of_it(lab: &Lab) {
    let host = lab.host();
    let backend = Backend::new();
    host.sysctl("net.ipv4.tcp_rmem", "4096 65536 65536");
    host.sysctl("net.ipv4.tcp_wmem", "4096 4194304 4194304");
    let service = Service::tcp([format!("{{ address = '{backend}', max_connections = 1 }}")]);
    let mut ringway = lab.start(format!(
        "drain_delay = '0s'\ndrain_timeout = '1s'\n{service}"
    ));
    let (client, server) = backend.connect(FRONT);
    client.finish();
    server.send_stream(MIB);
    server.finish();
    drop(backend.connect(FRONT));

    ringway.signal(rustix::process::Signal::TERM);
    ringway.finish().success();
    client.expect_stream(MIB);
    client.expect_eof();
}

/// Ringway has passed on every byte and the FIN, but they are still in its send buffer.
#[apply(both_engines)]
fn a_half_closed_connection_lives_while_the_kernel_holds_its_last_bytes(lab: &Lab) {
    lab.host().sysctl("net.ipv4.tcp_rmem", "4096 65536 65536");
    lab.host()
        .sysctl("net.ipv4.tcp_wmem", "4096 4194304 4194304");
    Relay::start(lab, "half_close_timeout = '2s'").every_way(|sender, receiver| {
        sender.send_stream(MIB);
        sender.finish();
        thread::sleep(secs(4));
        receiver.expect_stream(MIB);
        receiver.expect_eof();
    });
}

#[apply(both_engines)]
fn keepalive_ends_a_connection_whose_peer_has_vanished(lab: &Lab) {
    let host = lab.host();
    let relay = Relay::start(lab, "keepalive = '1s'");
    relay.every_way(|sender, receiver| {
        // Peers that answer the probes stay.
        sender.expect_silence(secs(2));
        sender.stream_to(&receiver, 1);
        host.drop_packets(&format!(
            "tcp sport {} tcp dport {}",
            sender.peer().port(),
            sender.local().port()
        ));
        receiver.expect_reset();
    });
    relay
        .ringway
        .expect_errors("client_vanished", Relay::WAYS / 2);
    relay
        .ringway
        .expect_errors("backend_vanished", Relay::WAYS / 2);
}

/// The kernel's own keepalive is silent while it retransmits.
#[apply(both_engines)]
fn keepalive_finds_a_peer_that_vanished_with_bytes_on_their_way(lab: &Lab) {
    let host = lab.host();
    Relay::start(lab, "keepalive = '1s'").every_way(|sender, receiver| {
        let from = receiver.peer().port();
        let to = receiver.local().port();
        host.drop_packets(&format!("tcp sport {from} tcp dport {to}"));
        sender.send("is anybody there?");
        sender.expect_reset();
    });
}

#[apply(both_engines)]
fn a_reset_behind_a_stalled_reader_is_noticed(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(Service::tcp([&backend]).listener("half_close_timeout = '1s'"));
    let (client, server) = backend.connect(FRONT);
    server.pair_with(&client);
    server.fill();
    server.reset();
    ringway.expect_errors("backend_reset", 1);
    client.expect_stream_until_reset();
}

#[apply(both_engines)]
fn keepalive_is_on_for_both_sides_unless_turned_off(lab: &Lab) {
    let backend = Backend::new();
    let probing = || {
        lab.host()
            .run("ss", "-Htno state established")
            .matches("timer:(keepalive")
            .count()
    };
    {
        let _ringway = lab.start(Service::tcp([&backend]));
        let _connection = backend.connect(FRONT);
        eventually_eq("the number of sockets with keepalive", probing, 2);
    }
    let _ringway = lab.start(Service::tcp([&backend]).listener("keepalive = 'off'"));
    let _connection = backend.connect(FRONT);
    throughout(millis(2500), || assert_eq!(probing(), 0));
}

#[apply(both_engines)]
fn keepalive_spares_a_peer_that_only_stops_reading(lab: &Lab) {
    Relay::start(lab, "keepalive = '1s'").every_way(|sender, receiver| {
        let backlog = sender.fill();
        thread::sleep(secs(7));
        receiver.expect_stream(backlog);
        sender.stream_to(&receiver, 1);
    });
}

#[apply(both_engines)]
fn a_pause_of_our_own_times_out_nobody_who_kept_talking(lab: &Lab) {
    let backend = Backend::new();
    let keys = "idle_timeout = '2s'\nhandshake_timeout = '2s'\naccept_proxy_from = ['::1/128']";
    let ringway = lab.start(Service::tcp([&backend]).listener(keys));
    let ((client, server), introducing) = (backend.connect(FRONT), Conn::open(FRONT6));
    ringway.expect_metric("ringway_connections_active", 2);
    ringway.while_stopped(|| {
        client.send("still here");
        introducing.send("PROXY UNKNOWN\r\nin time");
        thread::sleep(secs(3));
    });
    server.expect("still here");
    backend.accept().expect("in time");
    server.stream_to(&client, 1);
}
