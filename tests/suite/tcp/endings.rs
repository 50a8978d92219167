//! A FIN stays a FIN and a reset stays a reset, and neither overtakes a byte.

use std::thread;

use ringway_tests::*;

#[apply(both_engines)]
fn a_fin_follows_the_last_byte(lab: &Lab) {
    let relay = Relay::start(lab, "");
    for len in [0, 1, 8 * MIB] {
        relay.every_way(|sender, receiver| {
            thread::scope(|scope| {
                scope.spawn(|| {
                    sender.send_stream(len);
                    sender.finish();
                });
                receiver.expect_stream(len);
                receiver.expect_eof();
            });
        });
    }
    relay.ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_fin_waits_behind_a_stalled_stream(lab: &Lab) {
    Relay::start(lab, "").every_way(|sender, receiver| {
        let backlog = sender.fill();
        drop(sender);
        receiver.expect_stream(backlog);
        receiver.expect_eof();
    });
}

#[apply(both_engines)]
fn a_late_reply_reaches_an_end_that_has_finished_sending(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        sender.finish();
        receiver.expect_eof();
        sender.expect_silence(secs(2));
        relay.ringway.expect_no_spin();
        receiver.stream_to(&sender, 4 * MIB);
        receiver.finish();
        sender.expect_eof();
    });
    relay.ringway.expect_clean_ends();
}

/// Ringway's socket then has both FINs, and may be closed while the kernel still holds the reply.
#[apply(both_engines)]
fn a_reply_that_is_read_late_survives_both_fins(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        receiver.finish();
        sender.expect_eof();
        let backlog = sender.fill();
        drop(sender);
        thread::sleep(millis(500));
        receiver.expect_stream(backlog);
        receiver.expect_eof();
    });
    relay.ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_request_and_its_fin_may_come_before_the_backend_is_dialled(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(Service::tcp([&backend]));
    for request in ["", "request"] {
        let client = ringway.while_stopped(|| {
            let client = Conn::open(FRONT);
            client.send(request);
            client.finish();
            client
        });
        let server = backend.accept();
        server.expect(request);
        server.expect_eof();
        server.send("reply");
        client.expect("reply");
    }
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn both_ends_may_close_at_once(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.each_way_in_turn(|one, other| {
        relay.ringway.while_stopped(|| {
            for end in [&one, &other] {
                end.send_stream(5000);
                end.finish();
            }
        });
        for end in [one, other] {
            end.expect_stream(5000);
            end.expect_eof();
        }
    });
    relay.ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_reset_from_either_end_is_passed_on_and_counted(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        sender.reset();
        receiver.expect_reset();
    });
    relay.every_way(|sender, receiver| {
        receiver.reset();
        sender.expect_reset();
    });
    relay.ringway.expect_errors("client_reset", Relay::WAYS);
    relay.ringway.expect_errors("backend_reset", Relay::WAYS);
    relay.ringway.expect_metric("ringway_connections_active", 0);
}

#[apply(both_engines)]
fn last_words_arrive_before_the_reset(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.each_way_in_turn(|sender, receiver| {
        relay.ringway.while_stopped(|| {
            sender.send_stream(20_000);
            sender.reset();
        });
        assert_eq!(receiver.expect_stream_until_reset(), 20_000);
    });
}

/// The kernel reports a reset once. If a send gets that error, the next read finds a plain end.
#[apply(both_engines)]
fn a_reset_that_a_send_discovers_is_no_clean_end(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.each_way_in_turn(|sender, receiver| {
        relay.ringway.while_stopped(|| {
            sender.send_stream(100);
            receiver.send_stream(100);
            receiver.reset();
        });
        assert_eq!(sender.expect_stream_until_reset(), 100);
    });
}

#[apply(both_engines)]
fn every_acknowledged_byte_reaches_a_slow_reader_before_the_reset(lab: &Lab) {
    Relay::start(lab, "").every_way(|sender, receiver| {
        let acknowledged = sender.fill() - sender.unacknowledged();
        sender.reset();
        thread::sleep(millis(500));
        let received = receiver.expect_stream_until_reset();
        assert!(
            received >= acknowledged,
            "got {received} of {acknowledged} bytes"
        );
    });
}

/// This happens when a server answers "413 Content Too Large", and closes with the upload unread.
#[apply(both_engines)]
fn an_early_refusal_reaches_an_end_that_is_still_sending(lab: &Lab) {
    Relay::start(lab, "").every_way(|sender, receiver| {
        sender.fill();
        receiver.send("too large");
        drop(receiver);
        sender.expect_broken();
        sender.expect("too large");
    });
}

#[apply(both_engines)]
fn a_reset_frees_a_sender_that_was_held_back(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        sender.fill();
        receiver.reset();
        sender.expect_reset();
    });
    relay.ringway.expect_metric("ringway_connections_active", 0);
}

/// Without a proxy, the reset would fail the other end's blocked send, whether or not that end
/// reads.
#[apply(both_engines)]
fn a_reset_ends_a_connection_that_is_stalled_in_both_directions(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        sender.fill();
        receiver.fill();
        sender.reset();
        receiver.expect_broken();
    });
    relay.ringway.expect_metric("ringway_connections_active", 0);
}

#[apply(both_engines)]
fn a_reset_reaches_an_end_that_has_finished_sending(lab: &Lab) {
    Relay::start(lab, "").every_way(|sender, receiver| {
        sender.finish();
        receiver.expect_eof();
        receiver.reset();
        sender.expect_reset();
    });
}

#[apply(both_engines)]
fn sending_to_an_end_that_has_closed_fails(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        drop(receiver);
        sender.expect_eof();
        sender.expect_broken();
    });
    relay.ringway.expect_metric("ringway_connections_active", 0);
}

#[apply(both_engines)]
fn a_message_and_its_reset_may_come_before_the_backend_is_dialled(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(Service::tcp([&backend]));
    ringway.while_stopped(|| {
        let client = Conn::open(FRONT);
        client.send("fire and forget");
        client.reset();
    });
    let server = backend.accept();
    server.expect("fire and forget");
    server.expect_reset();
}

/// This happens when a database says "too many connections" and hangs up.
#[apply(both_engines)]
fn a_greeting_and_its_reset_may_come_before_the_dial_is_seen_to_end(lab: &Lab) {
    let backend = Backend::unresponsive();
    let ringway = lab.start(Service::tcp([&backend]).pool("connect_timeout = '1h'"));
    let client = Conn::open(FRONT);
    ringway.expect_metric("ringway_backend_connections_active", 1);
    ringway.while_stopped(|| {
        // This makes room in the queue for the kernel's next SYN.
        drop(backend.accept());
        let server = backend.accept();
        server.send("too many connections");
        server.reset();
    });
    client.expect("too many connections");
    client.expect_reset();
}

#[apply(both_engines)]
fn a_client_that_resets_before_it_is_accepted_leaves_nothing_behind(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab.start(Service::tcp([&backend]));
    ringway.while_stopped(|| (0..50).for_each(|_| Conn::open(FRONT).reset()));
    Conn::open(FRONT).ping();
    ringway.expect_metric("ringway_connections_active", 0);
    ringway.expect_metric("ringway_backend_connections_active", 0);
    assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
}
