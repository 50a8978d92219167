//! The connections of a backend that has left its pool. Keepalive alone would take two minutes to
//! find it dead, which is longer than any test waits.

use std::net::SocketAddr;
use std::thread;

use ringway_tests::*;

/// Starts Ringway in front of a backend on another host, which can fall silent.
fn start(lab: &Lab) -> (Ringway<'_>, Backend, Host, Link) {
    let (host, link) = lab.host().add_neighbour();
    let backend = host.enter(|| Backend::at(SocketAddr::new(link.far[0], 80)));
    (lab.start(Service::tcp([&backend])), backend, host, link)
}

#[apply(both_engines)]
fn a_dead_backends_clients_are_reset_after_an_unanswered_write(lab: &Lab) {
    let (ringway, backend, host, _) = start(lab);
    let [pending, later, closing, stalled, idle] = [(); 5].map(|()| backend.connect(FRONT));
    stalled.0.fill();
    host.drop_packets("tcp dport 80");
    pending.0.send("before the removal");
    ringway.reload(Service::tcp([unused()]));
    closing.0.finish();
    // By now the checks that follow the removal have found this connection idle.
    later.0.expect_silence(secs(2));
    later.0.send("after the removal");
    for (client, _) in [&pending, &closing, &later, &stalled] {
        client.expect_reset();
    }
    ringway.expect_errors("backend_vanished", 4);
    idle.0.expect_silence(millis(100));
}

#[apply(both_engines)]
fn a_successor_finds_a_removed_backend_dead_that_has_no_route(lab: &Lab) {
    let (mut old, backend, _host, link) = start(lab);
    let [pending, later] = [(); 2].map(|()| backend.connect(FRONT));
    old.reload(Service::tcp([unused()]));
    lab.host().ip(&format!("link delete {}", link.device));
    pending.0.send("before the takeover");
    let _new = lab.take_over(&mut old);
    later.0.send("after the takeover");
    pending.0.expect_reset();
    later.0.expect_reset();
}

#[apply(both_engines)]
fn a_live_backend_keeps_its_connections_even_if_it_does_not_read(lab: &Lab) {
    let (ringway, backend, host, _) = start(lab);
    let [stalled, busy, idle, lossy] = [(); 4].map(|()| backend.connect(FRONT));
    let backlog = stalled.0.fill();
    ringway.reload(Service::tcp([unused()]));
    throughout(secs(7), || busy.0.stream_to(&busy.1, KIB));
    host.drop_packets(&format!("tcp sport {}", lossy.1.peer().port()));
    lossy.0.send("late");
    thread::sleep(secs(1));
    host.nft("flush ruleset");
    lossy.1.expect("late");
    throughout(secs(5), || busy.0.stream_to(&busy.1, KIB));
    stalled.1.expect_stream(backlog);
    idle.0.stream_to(&idle.1, 1);
}

#[apply(one_engine)]
fn a_backend_that_has_returned_may_be_silent_for_longer(lab: &Lab) {
    let (ringway, backend, host, _) = start(lab);
    let (client, _server) = backend.connect(FRONT);
    ringway.reload(Service::tcp([unused()]));
    ringway.reload(Service::tcp([&backend]));
    host.drop_packets("tcp dport 80");
    client.send("hello");
    client.expect_silence(secs(7));
}
