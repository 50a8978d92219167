//! Clients that wait at a limit, the limit of the whole process, and the bound on a pool's queue.

use std::net::SocketAddr;

use ringway_tests::*;

use super::limits::served_of_a_burst;

const ACTIVE: &str = "ringway_connections_active";
const ACCEPTED: &str = "ringway_connections_total";
const OTHER: SocketAddr = SocketAddr::new(FRONT.ip(), PORT + 1);

/// Lets each served client go in turn, and asserts that it makes room for just one more.
fn serve_in_turn(ringway: &Ringway, clients: Vec<Conn>, limit: usize) {
    let count = clients.len();
    for (done, client) in clients.into_iter().enumerate() {
        client.expect("hello\n");
        ringway.expect_metric(ACCEPTED, count.min(done + limit));
        assert!(ringway.metric(ACTIVE) <= limit);
        drop(client);
    }
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn clients_beyond_the_limit_wait_in_the_backlog(lab: &Lab) {
    let backend = Server::named("hello");
    let service = Service::tcp([&backend]).listener("max_connections = 3\non_limit = 'wait'");
    let ringway = lab.launch(service).workers(4).start();
    let clients = ringway.while_stopped(|| Vec::from_iter((0..20).map(|_| Conn::open(FRONT))));
    ringway.expect_metric(ACTIVE, 3);
    ringway.expect_no_spin();
    serve_in_turn(&ringway, clients, 3);
    assert!((17..=20).contains(&ringway.metric("ringway_connections_delayed_total")));
}

#[apply(both_engines)]
fn waiting_clients_pass_through_an_upgrade_and_follow_a_reload(lab: &Lab) {
    let backend = Server::named("hello");
    let limited = |keys| Service::tcp([&backend]).listener(keys);
    let mut old = lab.start(limited("max_connections = 1"));
    let first = greeted(FRONT).1;
    old.reload(limited("max_connections = 1\non_limit = 'wait'"));
    let [second, third, fourth] = [(); 3].map(|()| Conn::open(FRONT));
    let new = lab.take_over(&mut old);
    second.expect_silence(millis(100));
    drop(first);
    second.expect("hello\n");
    new.reload(limited("max_connections = 2\non_limit = 'wait'"));
    third.expect("hello\n");
    new.reload(limited("max_connections = 2"));
    fourth.expect_reset();
}

#[apply(both_engines)]
fn the_limit_of_the_process_is_exact_over_its_listeners(lab: &Lab) {
    let backend = Server::named("hello");
    let patient = Service::tcp([&backend])
        .named("patient")
        .on(OTHER)
        .listener("on_limit = 'wait'");
    let config = |limit| {
        format!(
            "total_max_connections = {limit}\n{}{patient}",
            Service::tcp([&backend])
        )
    };
    let mut ringway = lab.launch(config(5)).workers(4).start();
    let early = greeted(OTHER).1;
    let served = served_of_a_burst(&ringway, "127.0.0.1", 50);
    assert_eq!(served.len(), 4);
    ringway.expect_errors("total_limit", 46);

    let ringway = lab.take_over(&mut ringway);
    Conn::expect_turned_away(None, FRONT);
    let waiting = Conn::open(OTHER);
    waiting.expect_silence(millis(100));
    drop(early);
    waiting.expect("hello\n");
    ringway.reload(config(6));
    assert_eq!(served_of_a_burst(&ringway, "127.0.0.1", 10).len(), 1);
}

#[apply(both_engines)]
fn a_full_queue_turns_clients_away(lab: &Lab) {
    let backend = Server::named("hello");
    let service = Service::tcp([backend.with("max_connections = 1")]);
    let ringway = lab.start(service.clone().pool("max_queue = 2\nqueue_timeout = '1h'"));
    let first = greeted(FRONT).1;
    let second = Conn::open(FRONT);
    ringway.expect_metric("ringway_pool_connections_queued", 1);
    let third = Conn::open(FRONT);
    ringway.expect_metric("ringway_pool_connections_queued", 2);
    Conn::expect_turned_away(None, FRONT);
    ringway.expect_errors("queue_full", 1);

    // Those that wait already keep their places.
    ringway.reload(service.pool("max_queue = 0\nqueue_timeout = '1h'"));
    Conn::expect_turned_away(None, FRONT);
    drop(first);
    second.expect("hello\n");
    drop(second);
    third.expect("hello\n");
}
