//! Connections that stay in an old process count against the new one's limits.

use std::io::Read;

use ringway_tests::handover::Tap;
use ringway_tests::tls::{self, Ca, Tls};
use ringway_tests::*;

use crate::upgrading::tls::authority;

fn terminating(service: Service) -> String {
    let service = service.listener(&format!("tls = {{ {} }}", tls::pair("site")));
    format!("drain_timeout = '1m'\n{service}")
}

/// Starts a successor that claims the last revision without TLS, so that those connections stay.
fn leave_behind<'lab>(lab: &'lab Lab, old: &Ringway) -> Ringway<'lab> {
    let (mut tap, new) =
        Tap::start_with(lab, lab.successor(), |hello| hello["revision"] = 3.into());
    tap.finish();
    old.expect_log(&["handed over"]);
    new.expect_log(&["took over"]);
    new
}

fn connect(ca: &Ca) -> Option<Tls> {
    let config = ca.client(&rustls::version::TLS13, None);
    Tls::connect(Conn::try_open(None, FRONT).ok()?, &config, "site.test").ok()
}

/// A connection that a [`Server::named`] has greeted, or `None` if it is turned away.
fn try_open(ca: &Ca) -> Option<Tls> {
    let mut client = connect(ca)?;
    client.read_exact(&mut [0]).ok().map(|()| client)
}

/// Opens `count` connections as room comes free, and asserts that there is none for another.
#[track_caller]
fn fill(ca: &Ca, count: usize) -> Vec<Tls> {
    let mut clients = Vec::new();
    eventually("there is room", || {
        clients.extend(try_open(ca));
        clients.len() == count
    });
    assert!(try_open(ca).is_none(), "the limit was passed");
    clients
}

fn holds_through_two_upgrades(lab: &Lab, service: Service) {
    let ca = authority(lab);
    let mut first = lab.start(terminating(service));
    let mut in_first = fill(&ca, 5);
    let mut second = leave_behind(lab, &first);
    assert!(try_open(&ca).is_none(), "the limit was passed");
    in_first.truncate(3);
    let in_second = fill(&ca, 2);
    let _third = leave_behind(lab, &second);
    assert!(try_open(&ca).is_none(), "the limit was passed");

    // The first process still counts when the one between has gone.
    drop(in_second);
    second.finish().success();
    let _in_third = fill(&ca, 2);
    first.kill();
    fill(&ca, 3);
}

#[apply(both_engines)]
fn a_listeners_limit_holds(lab: &Lab) {
    let backend = Server::named("only");
    let service = Service::tcp([&backend]).listener("max_connections = 5");
    holds_through_two_upgrades(lab, service);
}

#[apply(both_engines)]
fn a_clients_limit_holds(lab: &Lab) {
    let backend = Server::named("only");
    let service = Service::tcp([&backend]).listener("max_connections_per_client = 5");
    holds_through_two_upgrades(lab, service);
}

#[apply(both_engines)]
fn a_backends_limit_holds(lab: &Lab) {
    let backend = Server::named("only");
    let service = Service::tcp([backend.with("max_connections = 5")]);
    holds_through_two_upgrades(lab, service.pool("queue_timeout = '100ms'"));
}

#[apply(both_engines)]
fn a_queued_client_gets_the_place_that_is_freed_in_the_old_process(lab: &Lab) {
    let ca = authority(lab);
    let backend = Server::named("only");
    let service = Service::tcp([backend.with("max_connections = 1")]);
    let old = lab.start(terminating(service.pool("queue_timeout = '1m'")));
    let holder = try_open(&ca).unwrap();
    let new = leave_behind(lab, &old);
    let mut queued = connect(&ca).unwrap();
    eventually("it waits", || {
        new.admin("connections").success().contains("queued")
    });
    drop(holder);
    queued.expect("only\n");
}

#[apply(both_engines)]
fn a_connection_in_its_handshake_counts_once_before_and_after_it_moves(lab: &Lab) {
    const HEADER: &str = "PROXY UNKNOWN\r\n";
    let backend = Server::echo();
    let keys =
        "accept_proxy_from = ['127.0.0.1/32']\nhandshake_timeout = '1m'\nmax_connections = 2";
    let mut old = lab.start(Service::tcp([&backend]).listener(keys));
    let open = || {
        let client = Conn::open(FRONT);
        client.send(HEADER);
        client.ping();
        client
    };
    let slow = Conn::open(FRONT);
    old.expect_metric("ringway_connections_active", 1);
    let first = old.status()["pid"].clone();
    let new = lab.successor().spawn();
    eventually("the new process serves", || old.status()["pid"] != first);
    let prompt = open();
    Conn::expect_turned_away(None, FRONT);

    slow.send(HEADER);
    old.finish().success();
    drop(prompt);
    new.expect_metric("ringway_connections_active", 1);
    let _again = open();
    Conn::expect_turned_away(None, FRONT);
}

#[apply(one_engine)]
fn an_upgrade_says_how_many_connections_stay_behind_and_until_when(lab: &Lab) {
    let ca = authority(lab);
    let backend = Server::named("only");
    let ringway = lab.start(terminating(Service::tcp([&backend])));
    let pid = ringway.status()["pid"].clone();
    let _clients = [(); 3].map(|()| try_open(&ca).unwrap());
    let clause = format!("3 connections stay behind in the old process, pid {pid}, until 2");
    let _new = leave_behind(lab, &ringway);
    ringway.expect_log(&["handed over", &clause, "drain_timeout = 1m"]);
}
