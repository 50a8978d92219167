//! Bytes arrive whole, in order and at once.

use std::thread;
use std::time::Instant;

use ringway_tests::*;

#[apply(both_engines)]
fn streams_cross_intact_in_both_directions_at_once(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|one, other| {
        thread::scope(|scope| {
            scope.spawn(|| one.stream_to(&other, 24 * MIB));
            other.stream_to(&one, 24 * MIB);
        });
    });
    relay.ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn messages_of_any_size_alternate_with_bulk(lab: &Lab) {
    Relay::start(lab, "").every_way(|sender, receiver| {
        for len in (0..23).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]) {
            sender.stream_to(&receiver, len);
            receiver.stream_to(&sender, 1);
        }
        for len in [1, 4 * MIB, 1, 1, 4 * MIB, 100] {
            sender.stream_to(&receiver, len);
        }
    });
}

#[apply(both_engines)]
fn either_family_reaches_a_backend_of_the_other(lab: &Lab) {
    for (front, backend) in [(FRONT, unused6()), (FRONT6, unused())] {
        let _backend = Server::echo_at(backend);
        let _ringway = lab.start(Service::tcp([backend]));
        let client = Conn::open(front);
        client.stream_to(&client, MIB);
    }
}

#[apply(both_engines)]
fn a_server_may_speak_first(lab: &Lab) {
    let backend = Server::named("220 hello");
    let _ringway = lab.start(Service::tcp([&backend]));
    for front in [FRONT, FRONT6] {
        assert_eq!(Conn::open(front).read_line(), "220 hello");
    }
}

#[apply(both_engines)]
fn a_stream_goes_on_after_a_zero_window(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        for _ in 0..2 {
            let backlog = sender.fill();
            receiver.stream_to(&sender, 100 * KIB);
            receiver.expect_stream(backlog);
        }
        sender.stream_to(&receiver, 1);
    });
    relay.ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_stream_goes_on_after_urgent_data(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        for (before, after) in [(MIB, MIB), (MIB, 1), (0, 1), (10, 10), (1, 4 * MIB)] {
            thread::scope(|scope| {
                scope.spawn(|| {
                    sender.send_stream(before);
                    sender.socket().send_out_of_band(b"!").unwrap();
                    sender.send_stream(after);
                });
                receiver.expect_stream(before + after);
            });
        }
    });
    relay.ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn urgent_data_is_neither_an_end_nor_a_reason_to_spin(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| {
        sender.socket().send_out_of_band(b"!").unwrap();
        relay.ringway.expect_no_spin();
        receiver.expect_silence(millis(0));
        sender.stream_to(&receiver, 10);
    });
}

/// A read stops short at the urgent mark, with more bytes waiting and no new event to announce them.
#[apply(both_engines)]
fn bytes_queued_behind_urgent_data_arrive_before_the_fin(lab: &Lab) {
    let relay = Relay::start(lab, "");
    for fin in [false, true] {
        relay.each_way_in_turn(|sender, receiver| {
            relay.ringway.while_stopped(|| {
                sender.send_stream(100);
                sender.socket().send_out_of_band(b"!").unwrap();
                sender.send_stream(100);
                if fin {
                    sender.finish();
                }
            });
            receiver.expect_stream(200);
            if fin {
                receiver.expect_eof();
            }
        });
    }
}

/// Nagle's algorithm would hold each second write for the receiver's delayed ACK, 40 ms or more.
#[apply(both_engines)]
fn small_writes_go_on_at_once(lab: &Lab) {
    Relay::start(lab, "").each_way_in_turn(|sender, receiver| {
        let message = || {
            receiver.stream_to(&sender, 1);
            receiver.socket().set_tcp_quickack(false).unwrap();
            let started = Instant::now();
            for _ in 0..3 {
                sender.stream_to(&receiver, 10);
            }
            started.elapsed()
        };
        // A busy machine slows some of the messages; Nagle's algorithm would slow nearly all.
        let prompt = (0..40).filter(|_| message() < millis(35)).count();
        assert!(prompt >= 10, "only {prompt} of 40 messages were prompt");
    });
}

/// The backend's second write waits for our ACK of its first, which would take 40 ms if delayed.
#[apply(both_engines)]
fn a_backend_with_nagles_algorithm_is_not_held_up_in_its_first_reply(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.launch(Service::tcp([&backend])).workers(1).start();
    let open = |_| {
        let client = ringway.while_stopped(|| {
            let client = Conn::open(FRONT);
            client.send("request");
            client
        });
        let server = backend.accept();
        server.socket().set_tcp_nodelay(false).unwrap();
        server.expect("request");
        (client, server)
    };
    // A worker that finds many replies in one turn holds back their ACKs for a moment.
    for at_once in [1, 10] {
        let reply = || {
            let pairs = Vec::from_iter((0..at_once).map(open));
            let started = ringway.while_stopped(|| {
                for (_, server) in &pairs {
                    server.send("head");
                    server.send("body");
                }
                Instant::now()
            });
            for (client, _) in &pairs {
                client.expect("headbody");
            }
            started.elapsed()
        };
        let is_prompt = (0..200).any(|_| reply() < millis(30));
        assert!(is_prompt, "no reply was prompt, with {at_once} at once");
    }
}

/// The bytes of a long transfer gather below a low-water mark, which its last ones never reach.
#[apply(both_engines)]
fn the_end_of_a_long_transfer_arrives_without_a_fin(lab: &Lab) {
    Relay::start(lab, "").each_way_in_turn(|sender, receiver| {
        sender.stream_to(&receiver, 40 * MIB + 1);
        sender.stream_to(&receiver, 1);
        receiver.stream_to(&sender, 1);
        sender.stream_to(&receiver, 1);
    });
}

#[apply(both_engines)]
fn a_slow_reader_holds_the_sender_back_and_gets_every_byte(lab: &Lab) {
    let relay = Relay::start(lab, "");
    relay.every_way(|sender, receiver| sender.stream_to(&receiver, 4 * MIB));
    let before = relay.ringway.resident_bytes();
    relay.every_way(|sender, receiver| {
        let backlog = sender.fill();
        let growth = relay.ringway.resident_bytes().saturating_sub(before);
        assert!(growth < 16 * MIB, "memory grew by {growth} bytes");
        thread::scope(|scope| {
            scope.spawn(move || sender.send_stream(4 * MIB));
            receiver.expect_stream(backlog);
            for _ in 0..64 {
                receiver.expect_stream(64 * KIB);
                thread::sleep(millis(5));
            }
        });
        receiver.expect_eof();
    });
    relay.ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn thousands_of_stalled_receivers_leave_their_neighbours_alone(lab: &Lab) {
    lab.needs_descriptors(12_000);
    // With small socket buffers, a stall costs the machine kilobytes instead of megabytes.
    for key in ["net.ipv4.tcp_rmem", "net.ipv4.tcp_wmem"] {
        lab.host().sysctl(key, "4096 32768 32768");
    }
    let backend = Backend::new();
    let ringway = lab.launch(Service::tcp([&backend])).workers(1).start();
    let (old_client, old_server) = backend.connect(FRONT);

    let mut stalled: Vec<_> = (0..1000)
        .flat_map(|_| {
            let ((client, server), (other_client, other_server)) =
                (backend.connect(FRONT), backend.connect(FRONT6));
            [(client, server, 0), (other_server, other_client, 0)]
        })
        .collect();
    within(TIMEOUT * 3, "no sender can send more", || {
        thread::sleep(millis(300));
        let offer = |(sender, _, sent): &mut (Conn, Conn, usize)| {
            let taken = sender.offer().unwrap();
            *sent += taken;
            taken
        };
        stalled.iter_mut().map(offer).sum::<usize>() == 0
    });

    ringway.expect_no_spin();
    for (client, server) in [(old_client, old_server), backend.connect(FRONT)] {
        for _ in 0..200 {
            client.stream_to(&server, 100);
            server.stream_to(&client, 100);
        }
        server.stream_to(&client, 2 * MIB);
    }
    for (_, receiver, sent) in &stalled {
        receiver.expect_stream(*sent);
    }
}

#[apply(both_engines)]
fn a_bulk_stream_and_a_udp_flood_do_not_starve_their_worker(lab: &Lab) {
    let backend = Server::echo();
    let _sink = Udp::at(backend.addr);
    let _ringway = lab
        .launch(Service::tcp_and_udp([&backend]))
        .workers(1)
        .start();
    let bulk = Conn::open(FRONT);
    let flood = Udp::client(FRONT.ip());
    thread::scope(|scope| {
        let neighbours = scope.spawn(|| (0..20).for_each(|_| Conn::open(FRONT).ping()));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !neighbours.is_finished() {
                    flood.send_segmented(FRONT, noise(0, 6400), 100);
                }
            });
            while !neighbours.is_finished() {
                bulk.stream_to(&bulk, 16 * MIB);
            }
        });
    });
}
