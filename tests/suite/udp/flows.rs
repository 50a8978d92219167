//! How long a flow lives, and which backend it has.

use std::net::SocketAddr;
use std::time::Instant;

use ringway_tests::*;
use rustix::process::Resource;

fn client() -> Udp {
    Udp::client(FRONT.ip())
}

#[apply(both_engines)]
fn flows_take_turns_and_each_keeps_its_backend(lab: &Lab) {
    let backends = ["a", "b", "c"].map(UdpServer::named);
    let ringway = lab.launch(Service::udp(&backends)).workers(1).start();
    let clients = [(); 9].map(|()| client());
    let ask_all = || clients.each_ref().map(|client| client.ask(FRONT));
    let first = ask_all();
    assert_eq!(tally(first.clone()), "a=3 b=3 c=3");
    assert_eq!(ask_all(), first);
    ringway.expect_metric("ringway_udp_flows_total", 9);
}

#[apply(both_engines)]
fn only_the_backend_can_answer_on_a_flow(lab: &Lab) {
    let (client, backend, stranger) = (client(), Udp::backend(), client());
    let _ringway = lab.start(Service::udp([&backend]));
    let flow = client.reach(FRONT, &backend);
    stranger.send(flow, "not from the backend");
    backend.reach(flow, &client);
}

#[apply(both_engines)]
fn a_range_forwards_each_port_to_the_same_port(lab: &Lab) {
    let ports = PORT..=PORT + 20;
    let at = |host: &str, port| SocketAddr::new(ip(host), port);
    let backends: Vec<_> = ports
        .clone()
        .map(|port| Udp::at(at("127.0.0.2", port)))
        .collect();
    let _ringway =
        lab.start(Service::udp(["127.0.0.2"]).on(format!("127.0.0.1:{PORT}-{}", ports.end())));
    let client = client();
    for (port, backend) in ports.zip(&backends) {
        let front = at("127.0.0.1", port);
        assert_eq!(backend.reach(client.reach(front, backend), &client), front);
    }
}

#[apply(both_engines)]
fn only_allowed_clients_are_served_and_deny_wins(lab: &Lab) {
    lab.host();
    let backend = Udp::backend();
    let rules = "allow = ['127.0.1.0/24']\ndeny = ['127.0.1.128/25']";
    let ringway = lab.start(
        Service::udp([&backend])
            .on(format!(":{PORT}"))
            .listener(rules),
    );
    for (from, front) in [
        ("127.0.1.128", FRONT),
        ("127.0.2.1", FRONT),
        ("::1", FRONT6),
    ] {
        Udp::client(ip(from)).send(front, "denied");
    }
    ringway.expect_drops("denied", 3);
    Udp::client(ip("127.0.1.127")).reach(FRONT, &backend);
}

#[apply(both_engines)]
fn backends_see_the_chosen_source_address(lab: &Lab) {
    let backend = Udp::backend();
    let _ringway = lab.start(Service::udp([&backend]).pool("source_address = '127.0.0.7'"));
    assert_eq!(client().reach(FRONT, &backend).ip(), ip("127.0.0.7"));
}

#[apply(both_engines)]
fn an_idle_flow_expires(lab: &Lab) {
    let client = client();
    let backend = Udp::backend();
    let ringway = lab.start(Service::udp([&backend]).listener("udp_idle_timeout = '1s'"));
    let started = Instant::now();
    let flow = client.reach(FRONT, &backend);
    ringway.expect_metric("ringway_udp_flows_total", 1);
    ringway.expect_metric("ringway_udp_flows_active", 0);
    assert!(
        started.elapsed() > millis(900),
        "after {:?}",
        started.elapsed()
    );

    backend.send(flow, "too late");
    backend.reach(client.reach(FRONT, &backend), &client);
    ringway.expect_metric("ringway_udp_flows_total", 2);
}

#[apply(both_engines)]
fn datagrams_in_one_direction_are_not_idleness(lab: &Lab) {
    let talker = client();
    let listener = client();
    let backend = Udp::backend();
    let _ringway = lab.start(Service::udp([&backend]).listener("udp_idle_timeout = '2s'"));
    let talkers_flow = talker.reach(FRONT, &backend);
    let listeners_flow = listener.reach(FRONT, &backend);
    throughout(secs(5), || {
        assert_eq!(talker.reach(FRONT, &backend), talkers_flow);
        backend.reach(listeners_flow, &listener);
    });
}

#[apply(both_engines)]
fn a_flow_moves_when_its_backends_port_closes_and_others_stay(lab: &Lab) {
    for unused in [unused, unused6] {
        let [doomed, b, c] = ["a", "b", "c"].map(|name| UdpServer::named_at(name, unused()));
        let ringway = lab.start(Service::udp([&doomed, &b, &c]));
        let flows = [(); 12]
            .map(|()| client())
            .map(|client| (client.ask(FRONT), client));
        drop(doomed);

        for (before, client) in &flows {
            if before == "a" {
                // The datagram that draws the error may be lost. The next must not be.
                let answer = client
                    .try_ask(FRONT, secs(1))
                    .unwrap_or_else(|| client.ask(FRONT));
                assert_ne!(answer, "a");
            }
        }
        for (before, client) in flows.iter().filter(|(before, _)| before != "a") {
            assert_eq!(&client.ask(FRONT), before);
        }
        assert!(ringway.metric("ringway_backend_errors_total") > 0);
    }
}

#[apply(both_engines)]
fn a_lone_backend_that_comes_back_serves_its_old_clients(lab: &Lab) {
    let client = client();
    let backend = unused();
    let ringway = lab.start(Service::udp([backend]));
    throughout(millis(500), || client.send(FRONT, "anyone?"));
    ringway.expect_no_spin();
    let _backend = UdpServer::echo_at(backend);
    client.ping(FRONT);
}

#[apply(both_engines)]
fn at_the_bound_the_oldest_idle_flow_is_evicted(lab: &Lab) {
    let busy = client();
    let backend = Udp::backend();
    let ringway = lab
        .launch(Service::udp([&backend]).listener("udp_max_flows = 50"))
        .workers(1)
        .start();
    let busy_flow = busy.reach(FRONT, &backend);
    let mut one_shots = Vec::new();
    for _ in 0..200 {
        let client = client();
        one_shots.push((client.reach(FRONT, &backend), client));
        assert_eq!(busy.reach(FRONT, &backend), busy_flow);
    }
    ringway.expect_metric("ringway_udp_flows_active", 50);
    ringway.expect_metric("ringway_udp_flows_evicted_total", 151);
    for (flow, client) in &one_shots[151..] {
        backend.reach(*flow, client);
    }
}

#[apply(both_engines)]
fn the_bound_holds_over_all_workers(lab: &Lab) {
    let backend = UdpServer::echo();
    let ringway = lab
        .launch(Service::udp([&backend]).listener("udp_max_flows = 50"))
        .workers(4)
        .start();
    let before = ringway.descriptors();
    for _ in 0..1000 {
        client().ping(FRONT);
    }
    ringway.expect_metric("ringway_udp_flows_total", 1000);
    eventually("at most 50 flows are left", || {
        ringway.metric("ringway_udp_flows_active") <= 50
    });
    eventually("their sockets are all that is left", || {
        ringway.descriptors() <= before + 50
    });
}

#[apply(both_engines)]
fn without_descriptors_old_flows_make_room(lab: &Lab) {
    let backend = UdpServer::echo();
    let ringway = lab
        .launch(Service::udp([&backend]))
        .limit(Resource::Nofile, 256, 256)
        .start();
    for _ in 0..1000 {
        client().ping(FRONT);
    }
    assert!(ringway.metric("ringway_udp_flows_evicted_total") > 0);
    assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
}

#[apply(both_engines)]
fn without_ports_old_flows_make_room(lab: &Lab) {
    lab.host()
        .sysctl("net.ipv4.ip_local_port_range", "40000 40099");
    let backend = UdpServer::echo();
    let ringway = lab.start(Service::udp([&backend]));
    for _ in 0..500 {
        client().ping(FRONT);
    }
    assert!(ringway.metric("ringway_udp_flows_evicted_total") > 0);
    assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
}

/// A resolver sends its A and AAAA queries from one port, without waiting between them.
#[apply(both_engines)]
fn a_flow_can_end_once_each_request_has_had_its_replies(lab: &Lab) {
    let client = client();
    let backend = Udp::backend();
    for replies in [1, 3] {
        let ringway =
            lab.start(Service::udp([&backend]).listener(&format!("udp_replies = {replies}")));
        let flow = client.reach(FRONT, &backend);
        assert_eq!(client.reach(FRONT, &backend), flow);
        for _ in 0..2 * replies {
            ringway.expect_metric("ringway_udp_flows_active", 1);
            backend.reach(flow, &client);
        }
        ringway.expect_metric("ringway_udp_flows_active", 0);
    }
}

#[apply(both_engines)]
fn a_flow_that_expects_no_reply_ends_once_it_is_sent(lab: &Lab) {
    let client = client();
    let backend = Udp::backend();
    let ringway = lab.start(Service::udp([&backend]).listener("udp_replies = 0"));
    ringway.while_stopped(|| (0..100).for_each(|index| client.send(FRONT, noise(index, 200))));
    for index in 0..100 {
        backend.expect(noise(index, 200));
    }
    ringway.expect_metric("ringway_datagrams_total", 100);
    ringway.expect_metric("ringway_udp_flows_active", 0);
}

#[apply(both_engines)]
fn a_flow_can_choose_anew_after_some_requests(lab: &Lab) {
    let client = client();
    let backends = ["a", "b"].map(UdpServer::named);
    let _ringway = lab.start(Service::udp(&backends).listener("udp_requests = 3"));
    let answers: String = (0..9).map(|_| client.ask(FRONT)).collect();
    assert!(
        answers == "aaabbbaaa" || answers == "bbbaaabbb",
        "{answers}"
    );
}

#[apply(both_engines)]
fn choosing_anew_loses_no_reply_that_is_still_to_come(lab: &Lab) {
    let client = client();
    let backend = Udp::backend();
    let _ringway =
        lab.start(Service::udp([&backend]).listener("udp_requests = 1\nudp_replies = 1"));
    let flows = [(); 3].map(|()| client.reach(FRONT, &backend));
    for flow in flows {
        backend.reach(flow, &client);
    }
}

#[apply(both_engines)]
fn a_backend_that_cannot_be_reached_is_passed_over(lab: &Lab) {
    let ((router, link), live) = (lab.host().add_neighbour(), UdpServer::named("live"));
    router.sysctl("net.ipv4.ip_forward", "1");
    router.ip("route add unreachable 10.8.0.0/16");
    lab.host()
        .ip(&format!("route add 10.8.0.0/16 via {}", link.far[0]));
    // This host has no route to the first; to the second, the router has none.
    for dead in ["10.9.0.1:53", "10.8.0.1:53"] {
        let _ringway = lab.start(Service::udp([addr(dead), live.addr]).pool("balance = 'first'"));
        let client = client();
        eventually(&format!("the flow leaves {dead}"), || {
            client.try_ask(FRONT, millis(200)).is_some()
        });
    }
}

#[apply(both_engines)]
fn a_client_whose_port_has_closed_harms_no_other(lab: &Lab) {
    let staying = client();
    let backend = Udp::backend();
    let ringway = lab.launch(Service::udp([&backend])).workers(1).start();
    let gone_flow = client().reach(FRONT, &backend);
    let flow = staying.reach(FRONT, &backend);
    for _ in 0..20 {
        backend.send(gone_flow, "to nobody");
        backend.reach(flow, &staying);
        assert_eq!(staying.reach(FRONT, &backend), flow);
    }
    assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
}

#[apply(both_engines)]
fn a_pool_that_cannot_dial_evicts_nobody(lab: &Lab) {
    lab.host();
    let backend = UdpServer::echo();
    let other = unused();
    let broken = Service::udp([&backend])
        .named("broken")
        .on(other)
        .pool("source_address = '192.0.2.99'");
    let ringway = lab
        .launch(format!("{}{broken}", Service::udp([&backend])))
        .workers(1)
        .start();
    client().ping(FRONT);
    client().send(other, "lost");
    ringway.expect_drops("unreachable", 1);
    assert_eq!(ringway.metric("ringway_udp_flows_active"), 1);
}

#[apply(both_engines)]
fn a_worker_without_flows_gets_ports_from_the_others(lab: &Lab) {
    lab.host()
        .sysctl("net.ipv4.ip_local_port_range", "40000 40019");
    let backend = UdpServer::named("here");
    let ports = Service::udp([&backend]).on(format!("127.0.0.1:{PORT}-{}", PORT + 1));
    let _ringway = lab.launch(ports).workers(2).start();
    let crowd = [(); 20].map(|()| Udp::at(unused()));
    for client in &crowd {
        assert_eq!(client.ask(FRONT), "here");
    }

    let latecomer = Udp::at(unused());
    let other_worker = (FRONT.ip(), PORT + 1).into();
    eventually("an answer", || {
        latecomer.try_ask(other_worker, millis(100)).is_some()
    });
}

#[apply(both_engines)]
fn a_flow_that_chose_anew_does_not_fill_its_backend(lab: &Lab) {
    let backend = UdpServer::echo();
    let limited = format!("{{ address = '{backend}', max_connections = 1 }}");
    let _ringway = lab.start(Service::udp([limited]).listener("udp_requests = 1"));
    let client = client();
    for _ in 0..10 {
        client.ping(FRONT);
    }
}

#[apply(both_engines)]
fn a_flow_obeys_the_listener_that_takes_over_its_address(lab: &Lab) {
    let client = client();
    let backend = UdpServer::echo();
    let wildcard = Service::udp([&backend]).on(format!(":{PORT}"));
    let ringway = lab.start(&wildcard);
    client.ping(FRONT);
    let closed = Service::udp([&backend])
        .named("closed")
        .on(FRONT)
        .listener("allow = 'none'");
    ringway.reload(format!("{wildcard}{closed}"));
    client.send(FRONT, "let me in");
    ringway.expect_drops("denied", 1);
}

#[apply(both_engines)]
fn a_backend_that_comes_back_gets_the_first_header_again(lab: &Lab) {
    let client = client();
    let address = unused();
    let ringway = lab.start(Service::udp([address]).listener("send_proxy_udp = 'first'"));
    client.send(FRONT, "lost");
    ringway.expect_metric("ringway_backend_errors_total{cause=refused}", 1);
    let backend = Udp::at(address);
    client.send(FRONT, "found");
    let (datagram, _) = backend.receive();
    assert!(datagram.starts_with(b"\r\n\r\n\0") && datagram.ends_with(b"found"));
}
