//! Offloaded UDP flows, and what stays with their sockets.

use ringway_tests::*;

use super::network::*;

#[apply(both_engines)]
fn every_size_passes_without_the_process_and_is_counted(lab: &Lab) {
    let (network, _wires) = Network::on_wires(lab);
    let ringway = lab.start(network.config(""));
    let (mut datagrams, mut bytes) = (0, 0);
    for (family, largest) in [(0, 1472), (1, 1452)] {
        let pair = UdpPair::new(&network, family);
        let pings = pair.ping_until_offloaded(&ringway);
        let sizes = [0, 1, 2, 3, 101, largest];
        ringway.while_stopped(|| sizes.map(|len| pair.ping(len)));
        // Fragments go through the sockets.
        pair.ping(9000);
        datagrams += pings + sizes.len() + 1;
        bytes += 100 * pings + sizes.iter().sum::<usize>() + 9000;
    }
    for direction in ["to_backend", "to_client"] {
        let selector = |name| format!("ringway_{name}_total{{direction={direction}}}");
        ringway.expect_metric(&selector("datagrams"), datagrams);
        ringway.expect_metric(&selector("bytes"), bytes);
    }
    network.expect_sound_packets();
}

#[apply(one_engine)]
fn a_senders_batch_keeps_its_boundaries(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    let mut requests = 0;
    for family in FAMILIES {
        let pair = UdpPair::new(&network, family);
        requests += pair.ping_until_offloaded(&ringway) + 10;
        let batch = noise(0, 11_000);
        ringway.while_stopped(|| {
            pair.client.send_segmented(pair.front, batch, 1200);
            for datagram in batch.chunks(1200) {
                pair.server.expect(datagram);
            }
        });
    }
    ringway.expect_metric("ringway_datagrams_total{direction=to_backend}", requests);
}

#[apply(one_engine)]
fn a_datagram_above_a_lowered_mtu_goes_through_the_relay(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    let pairs = FAMILIES.map(|family| UdpPair::offloaded(&network, &ringway, family));
    for host in [lab.host(), &network.server] {
        host.ip(&format!("link set {} mtu 1300", network.back.device));
    }
    for pair in pairs {
        pair.ping(1400);
    }
}

#[apply(one_engine)]
fn a_datagram_above_the_routes_mtu_is_fragmented(lab: &Lab) {
    let network = Network::on_veth(lab);
    for client in network.front.far {
        let device = &network.front.device;
        lab.host()
            .ip(&format!("route add {client} dev {device} mtu 1300"));
    }
    let ringway = lab.start(network.config(""));
    for (family, counter) in [(0, "IpReasmOKs"), (1, "Ip6ReasmOKs")] {
        UdpPair::offloaded(&network, &ringway, family).ping(1400);
        assert_eq!(network.client.counter(counter), 1);
    }
}

#[apply(both_engines)]
fn a_flow_lasts_while_it_is_used_and_then_expires(lab: &Lab) {
    let network = Network::on_veth(lab);
    let config = network.config("udp_idle_timeout = '1500ms'");
    let ringway = lab.start(format!("access_log = 'access.log'\n{config}"));
    let pair = UdpPair::new(&network, 1);
    let mut pings = pair.ping_until_offloaded(&ringway) + 1;
    let source = pair.ping(100);
    throughout(secs(2), || {
        assert_eq!(pair.ping(100), source);
        pings += 1;
    });
    let bytes = 100 * pings;
    assert_fields(
        &ringway.admin_json("connections")["connections"],
        json!([{ "offloaded": true, "bytes_to_backend": bytes, "bytes_to_client": bytes }]),
    );
    ringway.expect_metric(ACTIVE, 0);
    eventually("the flow is logged", || !lab.read("access.log").is_empty());
    let line = lab.read("access.log");
    for field in [
        "offloaded=true".to_owned(),
        format!("bytes_to_client={bytes}"),
    ] {
        assert!(line.contains(&field), "{line}");
    }
    pair.server.send(source, "late");
    pair.client.expect_silence();
}

#[apply(both_engines)]
fn a_flow_moves_when_its_backend_closes_or_is_removed(lab: &Lab) {
    let network = Network::on_veth(lab);
    let address = |port| (network.back.far[0], port).into();
    let start = |name, port| {
        network
            .server
            .enter(|| UdpServer::named_at(name, address(port)))
    };
    let service = |ports: &[u16]| {
        let service = Service::udp(ports.iter().map(|&port| address(port)));
        service.on(network.front(0)).listener("offload = 'auto'")
    };
    let [a, _b, _c] = [start("a", 1), start("b", 2), start("c", 3)];
    let ringway = lab.start(service(&[1]));
    let client = network.client.enter(|| Udp::client(network.client_ip(0)));
    let ask_until_offloaded = |name: &str, count| {
        eventually(&format!("the flow to {name} is offloaded"), || {
            let answer = client.try_ask(network.front(0), millis(200));
            answer.as_deref() == Some(name) && ringway.metric(OFFLOADED) == count
        });
    };
    ask_until_offloaded("a", 1);
    ringway.reload(service(&[1, 2]));
    drop(a);
    ask_until_offloaded("b", 2);
    ringway.reload(service(&[3]));
    assert_eq!(client.ask(network.front(0)), "c");
}

#[apply(one_engine)]
fn a_reload_that_denies_the_client_or_ends_offload_takes_the_flow_back(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    let [denied, kept] = FAMILIES.map(|family| UdpPair::offloaded(&network, &ringway, family));
    let source = kept.ping(100);
    let config = network.config("deny = ['10.0.0.0/8']");
    ringway.reload(&config);
    denied.client.send(denied.front, "denied");
    ringway.expect_drops("denied", 1);

    ringway.reload(config.replace("'auto'", "'off'"));
    assert_eq!(ringway.metric(ACTIVE), 0);
    assert_eq!(kept.ping(100), source);
}
