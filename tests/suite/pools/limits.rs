//! Limits on listeners, clients and backends, exact over all workers, and the queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use ringway_tests::*;

use super::balancing::METHODS;

/// Makes four workers find `count` clients at once, and returns those that are served.
pub(super) fn served_of_a_burst(ringway: &Ringway, from: &str, count: usize) -> Vec<Conn> {
    let mut clients: Vec<_> = ringway.while_stopped(|| {
        (0..count)
            .map(|_| Conn::open_from(ip(from), FRONT))
            .collect()
    });
    clients.retain(|client| client.try_read_line().is_ok());
    clients
}

#[apply(both_engines)]
fn a_listeners_limit_is_exact(lab: &Lab) {
    let backend = Server::named("hello");
    let ringway = lab
        .launch(Service::tcp([&backend]).listener("max_connections = 7"))
        .workers(4)
        .start();
    for round in 1..=3 {
        let served = served_of_a_burst(&ringway, "127.0.0.1", 100);
        assert_eq!(served.len(), 7);
        Conn::expect_turned_away(None, FRONT6);
        ringway.expect_errors("listener_limit", 94 * round);
        for conn in served {
            conn.reset();
        }
        ringway.expect_metric("ringway_connections_active", 0);
    }
}

#[apply(both_engines)]
fn a_clients_limit_is_exact_and_spares_other_clients(lab: &Lab) {
    let backend = Server::named("hello");
    let ringway = lab
        .launch(Service::tcp([&backend]).listener("max_connections_per_client = 3"))
        .workers(4)
        .start();
    for round in 1..=3 {
        let served = ["127.0.0.2", "127.0.0.3"].map(|from| served_of_a_burst(&ringway, from, 50));
        assert_eq!(served.map(|clients| clients.len()), [3, 3]);
        ringway.expect_errors("client_limit", 94 * round);
        ringway.expect_metric("ringway_connections_active", 0);
    }
}

#[apply(both_engines)]
fn a_clients_limit_goes_by_the_claimed_address(lab: &Lab) {
    let backend = Server::named("hello");
    let keys = "max_connections_per_client = 1\naccept_proxy_from = ['127.0.0.1/32']";
    let _ringway = lab.start(Service::tcp([&backend]).listener(keys));
    let claiming = |source| {
        let client = Conn::open(FRONT);
        client.send(header::v2(addr(source), addr(source)));
        client
    };
    let served = ["192.0.2.1:1", "192.0.2.2:1"].map(claiming);
    for client in &served {
        client.expect("hello\n");
    }
    claiming("192.0.2.1:2").expect_reset();
    claiming("[::ffff:192.0.2.2]:2").expect_reset();
}

#[apply(both_engines)]
fn failed_connections_give_their_places_back(lab: &Lab) {
    let backend = unused();
    let service = Service::tcp([format!("{{ address = '{backend}', max_connections = 1 }}")]);
    let ringway =
        lab.start(service.listener("max_connections = 1\nmax_connections_per_client = 1"));
    for failures in 1..=5 {
        Conn::expect_turned_away(None, FRONT);
        ringway.expect_errors("no_backend", failures);
        ringway.expect_metric("ringway_connections_active", 0);
    }
    let _backend = Server::echo_at(backend);
    Conn::open(FRONT).ping();
}

#[apply(both_engines)]
fn clients_queue_for_a_full_backend_in_order(lab: &Lab) {
    let backend = Server::echo();
    let service = Service::tcp([backend.with("max_connections = 1")]).pool("queue_timeout = '1h'");
    let ringway = lab.launch(service).workers(4).start();
    let queue: Vec<_> = (1..=8)
        .map(|waiting| {
            let client = Conn::open(FRONT);
            client.send("early");
            ringway.expect_metric("ringway_connections_active", waiting);
            client
        })
        .collect();
    ringway.expect_no_spin();
    assert_eq!(backend.accepted(), 1);
    for client in queue {
        client.expect("early");
    }
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_backends_limit_holds_under_contention_and_everyone_is_served(lab: &Lab) {
    let active = AtomicUsize::new(0);
    let peak = Arc::new(AtomicUsize::new(0));
    let recorded = peak.clone();
    let backend = Server::serve(unused(), move |conn| {
        recorded.fetch_max(active.fetch_add(1, SeqCst) + 1, SeqCst);
        thread::sleep(millis(2));
        active.fetch_sub(1, SeqCst);
        conn.send("served\n");
        Ok(())
    });
    let service = Service::tcp([backend.with("max_connections = 3")]).pool("queue_timeout = '1h'");
    let ringway = lab.launch(service).workers(4).start();
    thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| assert_eq!(tally(greetings(FRONT, 25)), "served=25"));
        }
    });
    assert!(peak.load(SeqCst) <= 3, "{peak:?} at once");
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_full_backend_is_passed_over_by_every_method(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    for balance in METHODS {
        let service = Service::tcp([a.with("max_connections = 2"), b.with("max_connections = 5")]);
        let _ringway = lab.start(service.pool(&format!("balance = '{balance}'")));
        assert_eq!(
            tally([(); 7].map(|()| greeted(FRONT)).map(|(name, _)| name)),
            "a=2 b=5",
            "{balance}"
        );
    }
}

#[apply(both_engines)]
fn a_client_is_reset_at_the_queue_timeout(lab: &Lab) {
    let backend = Server::named("hello");
    let ringway =
        lab.start(Service::tcp([backend.with("max_connections = 1")]).pool("queue_timeout = '1s'"));
    let (_, holder) = greeted(FRONT);
    let started = Instant::now();
    Conn::expect_turned_away(None, FRONT);
    assert!(
        started.elapsed() > millis(900),
        "after {:?}",
        started.elapsed()
    );
    ringway.expect_errors("queue_timeout", 1);
    holder.ping();
}

#[apply(both_engines)]
fn a_client_that_leaves_the_queue_holds_up_nobody(lab: &Lab) {
    let backend = Server::named("hello");
    let ringway =
        lab.start(Service::tcp([backend.with("max_connections = 1")]).pool("queue_timeout = '1h'"));
    let (_, holder) = greeted(FRONT);
    let [resetting, closing, patient] = [(); 3].map(|()| Conn::open(FRONT));
    ringway.expect_metric("ringway_connections_active", 4);
    resetting.reset();
    drop((closing, holder));
    patient.expect("hello\n");
}

#[apply(both_engines)]
fn a_new_backend_serves_those_who_queue(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let service = Service::tcp([a.with("max_connections = 1")]).pool("queue_timeout = '1h'");
    let ringway = lab.start(&service);
    let _holder = greeted(FRONT);
    let queue = [(); 5].map(|()| Conn::open(FRONT));
    ringway.expect_metric("ringway_connections_active", 6);
    ringway.reload(service.to([a.with("max_connections = 1"), b.to_string()]));
    assert_eq!(tally(queue.iter().map(Conn::read_line)), "b=5");
}

#[apply(both_engines)]
fn a_backends_limit_counts_udp_flows(lab: &Lab) {
    let [a, b] = ["a", "b"].map(UdpServer::named);
    let limited = |backend: &UdpServer, limit| {
        format!("{{ address = '{backend}', max_connections = {limit} }}")
    };
    let ringway = lab.start(Service::udp([limited(&a, 1), limited(&b, 4)]));
    assert_eq!(
        tally((0..5).map(|_| Udp::client(FRONT.ip()).ask(FRONT))),
        "a=1 b=4"
    );
    Udp::client(FRONT.ip()).send(FRONT, "one too many");
    ringway.expect_drops("no_backend", 1);
}
