//! Datagrams arrive whole, in order and from the right address, or are counted as dropped.

use std::net::SocketAddr;

use ringway_tests::*;

const LARGEST: usize = 65_507;
const LARGEST6: usize = 65_527;

#[apply(both_engines)]
fn every_size_arrives_whole(lab: &Lab) {
    let near_powers = (1..16).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let sizes: Vec<_> = near_powers.chain([0, 1472, 1473, LARGEST]).collect();
    for backend in [unused(), unused6()].map(UdpServer::echo_at) {
        let _ringway = lab.start(Service::udp([&backend]));
        for front in [FRONT, FRONT6] {
            let client = Udp::client(front.ip());
            for &size in &sizes {
                client.send(front, noise(size, size));
                assert_eq!(client.expect(noise(size, size)), front);
            }
        }
    }
}

#[apply(both_engines)]
fn an_empty_datagram_opens_a_flow(lab: &Lab) {
    let backend = UdpServer::echo();
    let _ringway = lab.start(Service::udp([&backend]));
    let client = Udp::client(FRONT.ip());
    client.send(FRONT, "");
    client.expect("");
    client.ping(FRONT);
}

#[apply(both_engines)]
fn ipv6s_largest_datagram_fits_ipv6_and_is_counted_when_it_cannot_fit_ipv4(lab: &Lab) {
    let four = UdpServer::echo();
    let six = UdpServer::echo_at(unused6());
    let to_four = unused6();
    let ringway = lab.start(format!(
        "{}{}",
        Service::udp([&six]),
        Service::udp([&four]).named("four").on(to_four)
    ));
    let client = Udp::client(FRONT6.ip());
    client.send(FRONT6, noise(0, LARGEST6));
    client.expect(noise(0, LARGEST6));

    client.send(to_four, noise(0, LARGEST + 1));
    client.ping(to_four);
    ringway.expect_drops("too_big", 1);
}

#[apply(both_engines)]
fn a_burst_keeps_its_order_and_boundaries(lab: &Lab) {
    Udp::needs_large_buffers();
    let bursts = [
        vec![1200; 16],
        vec![100; 150],
        vec![1400; 60],
        vec![1200, 1200, 700, 1200, 1200, 1201, 1200],
        vec![0, 0, 0, 500, 500, 0, 500, 1, 1, 0],
        vec![30_000, 30_000, 30_000, 5, LARGEST, 5],
        (1..40).collect(),
        (1..40).rev().collect(),
    ];
    for (front, backend) in [(FRONT, Udp::backend()), (FRONT6, Udp::at(unused6()))] {
        let ringway = lab.start(Service::udp([&backend]));
        for sizes in &bursts {
            exchange_burst(&ringway, &Udp::client(front.ip()), front, &backend, sizes);
        }
        assert_eq!(ringway.metric("ringway_datagrams_dropped_total"), 0);
        assert!(
            ringway.metric("ringway_segmented_datagrams_total") > 0,
            "no burst was sent as one"
        );
    }
}

#[apply(both_engines)]
fn bursts_of_several_clients_are_not_mixed_up(lab: &Lab) {
    let backend = UdpServer::echo();
    let ringway = lab.launch(Service::udp([&backend])).workers(1).start();
    let clients = [(); 8].map(|()| Udp::client(FRONT.ip()));
    let datagrams = || (0..128).map(|index| (&clients[index / 2 % 8], noise(index, 600)));
    ringway.while_stopped(|| datagrams().for_each(|(client, bytes)| client.send(FRONT, bytes)));
    for (client, bytes) in datagrams() {
        client.expect(bytes);
    }
    clients[0].expect_silence();
}

#[apply(both_engines)]
fn lone_datagrams_of_many_clients_each_meet_their_own_fate(lab: &Lab) {
    Udp::needs_large_buffers();
    for listen in [format!(":{PORT}"), FRONT6.to_string()] {
        let backend = Udp::backend();
        let service = Service::udp([&backend]).on(listen);
        let ringway = lab.launch(service).workers(1).start();
        let flows = [(); 30].map(|()| {
            let client = Udp::client(FRONT6.ip());
            (client.reach(FRONT6, &backend), client)
        });
        // The first is empty, and the fifth does not fit IPv4.
        let datagram = |index| noise(index, index * 7);
        ringway.while_stopped(|| {
            for (index, (_, client)) in flows.iter().enumerate() {
                let too_big = (index == 4).then(|| noise(0, LARGEST + 1));
                client.send(FRONT6, too_big.unwrap_or(datagram(index)));
            }
        });
        for (index, (source, _)) in flows.iter().enumerate().filter(|&(index, _)| index != 4) {
            assert_eq!(backend.expect(datagram(index)), *source);
        }
        ringway.while_stopped(|| {
            for (index, (source, _)) in flows.iter().enumerate() {
                backend.send(*source, datagram(index));
            }
        });
        for (index, (_, client)) in flows.iter().enumerate() {
            assert_eq!(client.expect(datagram(index)), FRONT6);
        }
        backend.expect_silence();
        ringway.expect_drops("too_big", 1);
    }
}

#[apply(both_engines)]
fn a_senders_own_batches_keep_their_boundaries(lab: &Lab) {
    let client = Udp::client(FRONT.ip());
    let backend = Udp::backend();
    let _ringway = lab.start(Service::udp([&backend]));
    let flow = client.reach(FRONT, &backend);
    let batch = noise(0, 20 * 1200 + 7);
    for (sender, via, receiver) in [(&client, FRONT, &backend), (&backend, flow, &client)] {
        sender.send_segmented(via, batch, 1200);
        for datagram in batch.chunks(1200) {
            receiver.expect(datagram);
        }
    }
}

/// The kernel fragments a single datagram above the MTU, but refuses a batch of them.
#[apply(both_engines)]
fn a_burst_above_the_paths_mtu_still_arrives(lab: &Lab) {
    let (clients, client_link) = lab.host().add_neighbour();
    let (backends, backend_link) = lab.host().add_neighbour();
    for family in 0..2 {
        let client = clients.enter(|| Udp::client(client_link.far[family]));
        let backend = backends.enter(|| Udp::at(SocketAddr::new(backend_link.far[family], 53)));
        let front = SocketAddr::new(client_link.near[family], PORT);
        let ringway = lab.start(Service::udp([&backend]).on(front));
        // Neighbour discovery would otherwise queue only the first few datagrams.
        backend.reach(client.reach(front, &backend), &client);
        for size in [1200, 1453, 1473, 4000, 1200] {
            exchange_burst(&ringway, &client, front, &backend, &[size; 12]);
        }
        assert_eq!(ringway.metric("ringway_datagrams_dropped_total"), 0);
    }
}

/// The "too big" error that comes back is about the path, not about the backend.
#[apply(both_engines)]
fn a_narrow_link_further_on_ends_no_flow(lab: &Lab) {
    let (router, near_link) = lab.host().add_neighbour();
    let (backends, far_link) = router.add_neighbour();
    router.sysctl("net.ipv4.ip_forward", "1");
    router.sysctl("net.ipv6.conf.all.forwarding", "1");
    for host in [&router, &backends] {
        host.ip(&format!("link set {} mtu 1280", far_link.device));
    }
    for family in 0..2 {
        lab.host()
            .ip(&format!("route add default via {}", near_link.far[family]));
        let backend = backends.enter(|| Udp::at(SocketAddr::new(far_link.far[family], 53)));
        let ringway = lab.start(Service::udp([&backend]));
        let client = Udp::client(FRONT.ip());
        let flow = client.reach(FRONT, &backend);

        eventually("the path's MTU is learnt", || {
            client.send(FRONT, noise(0, 1400));
            backend.receive_within(millis(500)).is_some()
        });
        exchange_burst(&ringway, &client, FRONT, &backend, &[1400; 12]);
        assert_eq!(client.reach(FRONT, &backend), flow);
        assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
    }
}

#[apply(both_engines)]
fn in_overload_each_datagram_is_delivered_or_counted(lab: &Lab) {
    const FLOOD: usize = 4000;
    let client = Udp::client(FRONT.ip());
    let backend = Udp::backend();
    let ringway = lab.start(Service::udp([&backend]));
    let flow = client.reach(FRONT, &backend);
    backend.reach(flow, &client);

    for (sender, via, direction) in [
        (&client, FRONT, "to_backend"),
        (&backend, flow, "to_client"),
    ] {
        let dropped_before = ringway.metric("ringway_datagrams_dropped_total");
        ringway.while_stopped(|| (0..FLOOD).for_each(|_| sender.send(via, noise(0, 30_000))));
        ringway.expect_no_spin();
        // The kernel reports its drops along with the next datagram that it queues.
        sender.send(via, "last");
        let accounted = || {
            let metrics = ringway.metrics();
            let forwarded =
                metrics.sum(&format!("ringway_datagrams_total{{direction={direction}}}"));
            forwarded + metrics.sum("ringway_datagrams_dropped_total") - dropped_before
        };
        eventually_eq(direction, accounted, 1 + FLOOD + 1);
    }
    assert!(ringway.metric("ringway_datagrams_dropped_total{cause=receive_overflow}") > 0);
}

#[apply(both_engines)]
fn a_wildcard_listener_replies_from_the_address_that_was_asked(lab: &Lab) {
    let (clients, link) = lab.host().add_neighbour();
    let extra = ["10.9.0.1", "fd00:9::1"].map(|address| lab.host().add_address(address));
    let backend = UdpServer::echo();
    for (wildcard, families) in [("", 0..2), ("0.0.0.0", 0..1), ("[::]", 1..2)] {
        let ringway = lab.start(Service::udp([&backend]).on(format!("{wildcard}:{PORT}")));
        for family in families {
            let client = clients.enter(|| Udp::client(link.far[family]));
            let fronts =
                [link.near[family], extra[family]].map(|address| SocketAddr::new(address, PORT));
            for &front in &fronts {
                client.ping(front);
            }

            ringway.while_stopped(|| {
                (0..20).for_each(|index| client.send(fronts[index % 2], [index as u8; 100]))
            });
            for _ in 0..20 {
                let (bytes, from) = client.receive();
                assert_eq!(from, fronts[usize::from(bytes[0]) % 2]);
            }
        }
    }
}

#[apply(both_engines)]
fn a_link_local_client_is_answered_on_its_own_link(lab: &Lab) {
    let backend = UdpServer::echo();
    let neighbours = [(); 2].map(|()| lab.host().add_neighbour());
    let _ringway = lab.start(Service::udp([&backend]).on(format!(":{PORT}")));
    // Both links have the same addresses and ports, so only the interface tells the clients apart.
    let clients = neighbours.each_ref().map(|(host, link)| {
        lab.host()
            .ip(&format!("address add fe80::1/64 dev {} nodad", link.device));
        host.ip(&format!("address add fe80::2/64 dev {} nodad", link.device));
        let index = host
            .ip(&format!("link show {}", link.device))
            .split(':')
            .next()
            .unwrap()
            .to_owned();
        (
            host.enter(|| Udp::at(addr(&format!("[fe80::2%{index}]:5000")))),
            addr(&format!("[fe80::1%{index}]:{PORT}")),
        )
    });
    for (client, front) in clients.iter().chain(&clients) {
        client.ping(*front);
    }
}

/// Makes Ringway find a whole burst waiting, first from the client and then from the backend.
#[track_caller]
fn exchange_burst(
    ringway: &Ringway,
    client: &Udp,
    front: SocketAddr,
    backend: &Udp,
    sizes: &[usize],
) {
    let burst = || {
        sizes
            .iter()
            .enumerate()
            .map(|(index, &size)| noise(index, size))
    };
    let mut flow = front;
    ringway.while_stopped(|| burst().for_each(|bytes| client.send(front, bytes)));
    for bytes in burst() {
        flow = backend.expect(bytes);
    }
    ringway.while_stopped(|| burst().for_each(|bytes| backend.send(flow, bytes)));
    for bytes in burst() {
        assert_eq!(client.expect(bytes), front);
    }
    // A repeated datagram would come before these.
    backend.reach(client.reach(front, backend), client);
}
