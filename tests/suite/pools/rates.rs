//! Limits on how many connections and flows may begin in a span of time.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;

use ringway_tests::*;

use super::limits::served_of_a_burst;

#[apply(both_engines)]
fn both_limits_are_exact_over_all_workers(lab: &Lab) {
    let backend = Server::named("hello");
    let keys = "rate_limit = '12/1h'\nrate_limit_per_client = '5/1h'";
    let ringway = lab
        .launch(Service::tcp([&backend]).listener(keys))
        .workers(4)
        .start();
    let served = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
        .map(|from| served_of_a_burst(&ringway, from, 40).len());
    assert_eq!(served, [5, 5, 2]);
    ringway.expect_errors("client_rate_limit", 70);
    ringway.expect_errors("rate_limit", 38);
    assert_eq!(backend.accepted(), 12);
}

#[apply(one_engine)]
fn a_client_is_let_in_again_after_the_span_and_no_sooner(lab: &Lab) {
    let backend = Server::named("hello");
    let ringway = lab.start(Service::tcp([&backend]).listener("rate_limit_per_client = '1/500ms'"));
    let is_served = || Conn::try_open(None, FRONT).is_ok_and(|it| it.try_read_line().is_ok());
    let began = Instant::now();
    assert!(is_served());
    eventually("the client is served again", is_served);
    assert!(began.elapsed() >= millis(500));
    ringway.expect_metric("ringway_rate_limit_clients", 1);
}

#[apply(one_engine)]
fn ipv6_clients_count_by_their_64(lab: &Lab) {
    let backend = Server::named("hello");
    let keys = "rate_limit_per_client = '1/h'\naccept_proxy_from = ['127.0.0.1/32']";
    let _ringway = lab.start(Service::tcp([&backend]).listener(keys));
    for (source, is_served) in [
        ("[2001:db8:0:1::1]:1", true),
        ("[2001:db8:0:1:ffff::2]:1", false),
        ("[2001:db8:0:2::1]:1", true),
        ("192.0.2.1:1", true),
        ("192.0.2.2:1", true),
        ("[::ffff:192.0.2.2]:2", false),
    ] {
        let client = Conn::open(FRONT);
        client.send(header::v2(addr(source), addr(source)));
        assert_eq!(client.try_read_line().is_ok(), is_served, "{source}");
    }
}

#[apply(both_engines)]
fn new_flows_are_limited_and_open_ones_are_not(lab: &Lab) {
    let backend = UdpServer::echo();
    let ringway = lab.start(Service::udp([&backend]).listener("rate_limit_per_client = '2/1h'"));
    let [first, second, third] = [(); 3].map(|()| Udp::client(ip("127.0.0.2")));
    first.ping(FRONT);
    second.ping(FRONT);
    third.send(FRONT, "too many");
    ringway.expect_drops("client_rate_limit", 1);
    for _ in 0..5 {
        first.ping(FRONT);
    }
    Udp::client(ip("127.0.0.3")).ping(FRONT);
    third.expect_silence();
}

#[apply(both_engines)]
fn the_counts_pass_through_a_reload_and_an_upgrade(lab: &Lab) {
    let backend = Server::named("hello");
    let service =
        Service::tcp([&backend]).listener("rate_limit = '3/1h'\nrate_limit_per_client = '2/1h'");
    let mut old = lab.start(&service);
    greetings(FRONT, 1);
    old.reload(service.listener("idle_timeout = '1h'"));
    greetings(FRONT, 1);
    let new = lab.take_over(&mut old);
    Conn::expect_turned_away(None, FRONT);
    new.expect_errors("client_rate_limit", 1);
    greetings(FRONT6, 1);
    Conn::expect_turned_away(None, FRONT6);
    new.expect_errors("rate_limit", 1);
}

#[apply(one_engine)]
fn a_flood_of_sources_takes_the_stated_memory_and_spares_other_clients(lab: &Lab) {
    const SOURCES: u32 = 100_000;
    const BATCH: u32 = 2000;
    Udp::needs_large_buffers();
    let server = Server::named("hello");
    let _sink = Udp::at(server.addr);
    let keys = "rate_limit_per_client = '100/1h'\nudp_replies = 0";
    let ringway = lab.start(Service::tcp_and_udp([&server]).listener(keys));
    assert_eq!(served_of_a_burst(&ringway, "127.0.0.2", 101).len(), 100);
    let mut before = None;

    for number in 0..SOURCES {
        let source = Ipv4Addr::from_bits(0x7f10_0000 + number);
        Udp::client(IpAddr::V4(source)).send(FRONT, "x");
        // The flood waits now and then, so that the kernel drops none of it.
        if number % BATCH == BATCH - 1 {
            ringway.expect_metric("ringway_udp_flows_total", number as usize + 1);
            assert_eq!(greeted(FRONT).0, "hello");
            // The first batch has made the workers touch their receive buffers.
            before.get_or_insert_with(|| ringway.resident_bytes());
        }
    }
    ringway.expect_metric("ringway_rate_limit_clients", SOURCES as usize + 2);
    Conn::expect_turned_away(Some(SocketAddr::new(ip("127.0.0.2"), 0)), FRONT);
    let growth = ringway.resident_bytes() - before.unwrap();
    lab.figure(format!(
        "{} bytes for each source",
        growth / SOURCES as usize
    ));
    assert!(growth < 20 * MIB, "{growth}");
}

#[apply(one_engine)]
fn a_bad_rate_is_explained(lab: &Lab) {
    for (rate, cause) in [
        ("10", "10/3s"),
        ("0/s", "from 1"),
        ("10/3", "needs a unit"),
        ("10/", "not a duration"),
        ("10/0s", "too short"),
    ] {
        let service = Service::tcp([unused()]).listener(&format!("rate_limit = '{rate}'"));
        lab.check(service.to_string())
            .failure(2, &["rate_limit", cause]);
    }
}
