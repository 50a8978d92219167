//! Upgrades of a process with many flows or ports. `tests/bench upgrade` has the times.

mod readdressing;
mod staying;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use ringway_tests::handover::{Frame, Tap, Wire};
use ringway_tests::*;

fn clients(count: usize) -> Vec<Udp> {
    Vec::from_iter((0..count).map(|_| Udp::client(FRONT.ip())))
}

/// The source address under which each client reaches the backend.
#[track_caller]
fn sources(clients: &[Udp], front: SocketAddr, backend: &Udp) -> Vec<SocketAddr> {
    Vec::from_iter(clients.iter().map(|client| client.reach(front, backend)))
}

fn finish(tap: &mut Tap, held: Frame) {
    tap.pass(held);
    tap.finish();
}

#[apply(both_engines)]
fn no_port_is_held_while_flows_move(lab: &Lab) {
    lab.needs_descriptors(2_000);
    let backend = Backend::new();
    let udp_backend = Udp::at(backend.addr);
    let clients = clients(800);
    let mut old = lab.start(Service::tcp_and_udp([&backend]));
    let before = sources(&clients, FRONT, &udp_backend);
    let (mut tap, new) = Tap::start(lab, lab.successor());
    let first = tap.hold_at("flows");
    tap.pass(first);

    // Some flows have moved, some are on their way, and some have yet to leave.
    let second = tap.hold_at("flows");
    assert_eq!(sources(&clients, FRONT, &udp_backend), before);
    let (client, server) = backend.connect(FRONT);
    let late = Udp::client(FRONT.ip());
    let late_source = late.reach(FRONT, &udp_backend);
    finish(&mut tap, second);
    old.finish().success();

    new.expect_log(&["took over 1 connection and 801 UDP flows"]);
    let listed = new.admin_json("connections --limit 1000");
    let listed = listed["connections"].as_array().unwrap().iter();
    let with_both_requests = listed.filter(|flow| flow["bytes_to_backend"] == 64);
    assert_eq!(with_both_requests.count(), clients.len());
    assert_eq!(sources(&clients, FRONT, &udp_backend), before);
    assert_eq!(late.reach(FRONT, &udp_backend), late_source);
    client.stream_to(&server, KIB);
}

#[apply(both_engines)]
fn ports_are_held_a_batch_at_a_time(lab: &Lab) {
    lab.needs_descriptors(2_000);
    let echo = Server::echo();
    let backend = Udp::at(echo.addr);
    let client = Udp::client(FRONT.ip());
    let ports = 23_000..23_300;
    let range = format!("127.0.0.1:{}-{}", ports.start, ports.end - 1);
    let mut old = lab.start(Service::tcp_and_udp([&echo]).on(range));
    let front = |port| SocketAddr::new(FRONT.ip(), port);
    let source = |port| client.reach(front(port), &backend);
    let before = Vec::from_iter(ports.clone().map(source));
    let (mut tap, _new) = Tap::start(lab, lab.successor());
    for _ in 0..2 {
        let batch = tap.hold_at("ports");
        tap.pass(batch);
    }

    let batch = tap.hold_at("ports");
    let held = batch.message["ports"]["addresses"].as_array().unwrap();
    assert_eq!(held.len(), 128);
    let is_held = |protocol: &str, port: u16| {
        held.iter()
            .any(|address| address["protocol"] == protocol && address["port"] == port)
    };
    for (port, &before) in ports.clone().zip(&before).step_by(5) {
        if !is_held("tcp", port) {
            Conn::open(front(port)).ping();
        }
        if !is_held("udp", port) {
            assert_eq!(source(port), before);
        }
    }
    finish(&mut tap, batch);
    old.finish().success();
    assert_eq!(Vec::from_iter(ports.map(source)), before);
}

#[apply(both_engines)]
fn busy_flows_lose_no_datagram_and_keep_their_source_ports(lab: &Lab) {
    lab.needs_descriptors(2_000);
    let backend = Udp::backend();
    let clients = clients(1_000);
    let ringway = lab.start(Service::udp([&backend]));
    let before = sources(&clients, FRONT, &backend);
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let upgrades = scope.spawn(|| {
            let outcomes = [(); 3].map(|()| ringway.admin("upgrade"));
            stop.store(true, Relaxed);
            outcomes
        });
        while !stop.load(Relaxed) && !upgrades.is_finished() {
            for (clients, before) in clients.chunks(20).zip(before.chunks(20)) {
                for client in clients {
                    client.send(FRONT, "ask");
                }
                let seen = BTreeSet::from_iter(clients.iter().map(|_| backend.expect("ask")));
                assert_eq!(seen, BTreeSet::from_iter(before.iter().copied()));
                for &source in &seen {
                    backend.send(source, "reply");
                }
                for client in clients {
                    client.expect("reply");
                }
            }
        }
        for outcome in upgrades.join().unwrap() {
            let said = outcome.success();
            assert!(said.contains("and 1000 UDP flows"), "{said}");
        }
    });
}

#[apply(both_engines)]
fn a_flow_does_not_expire_while_the_old_process_sends_its_requests(lab: &Lab) {
    let backend = Udp::backend();
    let client = Udp::client(FRONT.ip());
    let mut old = lab.start(Service::udp([&backend]).listener("udp_idle_timeout = '2s'"));
    let (mut tap, _new) = Tap::start(lab, lab.successor());
    let host = tap.hold_at("host");
    let source = client.reach(FRONT, &backend);
    tap.pass(host);
    let flows = tap.hold_at("flows");
    tap.pass(flows);
    let habits = tap.hold_at("habits");
    throughout(millis(2_500), || {
        assert_eq!(client.reach(FRONT, &backend), source);
    });
    finish(&mut tap, habits);
    old.finish().success();
    assert_eq!(backend.reach(source, &client), FRONT);
}

#[apply(both_engines)]
fn replies_that_are_owed_arrive_while_a_later_request_is_served(lab: &Lab) {
    let backend = Udp::backend();
    let client = Udp::client(FRONT.ip());
    let mut old = lab.start(Service::udp([&backend]).listener("udp_replies = 1"));
    let first = client.reach(FRONT, &backend);
    let (mut tap, new) = Tap::start(lab, lab.successor());
    let flows = tap.hold_at("flows");
    let second = client.reach(FRONT, &backend);
    finish(&mut tap, flows);
    old.finish().success();
    for source in [first, second] {
        assert_eq!(backend.reach(source, &client), FRONT);
    }
    new.expect_metric("ringway_udp_flows_active", 0);
}

#[apply(both_engines)]
fn the_old_process_takes_back_its_ports_from_one_that_dies_between_batches(lab: &Lab) {
    let echo = Server::echo();
    let backend = Udp::at(echo.addr);
    let client = Udp::client(FRONT.ip());
    let old = lab.start(Service::tcp_and_udp([&echo]).on("127.0.0.1:23000-23099"));
    let (mut tap, mut new) = Tap::start(lab, lab.successor());
    let batch = tap.hold_at("ports");
    tap.pass(batch);
    drop(tap.hold_at("ports"));
    new.kill();
    drop(tap);

    old.expect_log(&["the old one serves on"]);
    for port in 23_000..23_100 {
        Conn::open((FRONT.ip(), port).into()).ping();
        client.reach((FRONT.ip(), port).into(), &backend);
    }
}

#[apply(one_engine)]
fn a_successor_without_a_revision_is_sent_only_what_it_can_read(lab: &Lab) {
    let backend = Udp::backend();
    let client = Udp::client(FRONT.ip());
    let mut old = lab.start(Service::udp([&backend]));
    client.reach(FRONT, &backend);
    let wire = Wire::to_ringway(lab);
    wire.send_line(&json!({"takeover": {"formats": [1], "release": "0.1.0"}}));
    assert_eq!(wire.receive_line(), json!({"Ok": null}));
    let mut steps = BTreeSet::new();
    while !steps.contains("end") {
        let frame = wire.receive().unwrap();
        let step = frame.step();
        assert!(!frame.message.to_string().contains("ledger"));
        if step == "flows" {
            client.reach(FRONT, &backend);
        }
        if !matches!(step, "terms" | "sockets") {
            wire.say(if step == "memory" { "ready" } else { "taken" });
        }
        steps.insert(step.to_owned());
    }
    let expected = "commit end flows habits host memory sockets terms";
    assert_eq!(Vec::from_iter(steps).join(" "), expected);
    old.finish().success();
}
