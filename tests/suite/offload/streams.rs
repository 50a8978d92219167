//! Every byte of an offloaded connection arrives, whatever the links and the peers are like.

use std::thread;

use ringway_tests::*;

use super::network::*;

const BAD: Faults = Faults {
    delay: millis(0),
    lost_percent: 2,
    late_percent: 3,
};

#[apply(both_engines)]
fn a_stream_passes_without_the_process(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    for family in FAMILIES {
        let pair = network.offloaded(&ringway, family);
        ringway.while_stopped(|| {
            pair.exchange(8 * MIB);
            pair.part();
        });
    }
    ringway.expect_clean_ends();
    ringway.expect_metric(ACTIVE, 0);
    assert!(ringway.metric("ringway_offloaded_bytes_total") >= 32 * MIB);
}

#[apply(one_engine)]
fn sequence_numbers_may_wrap(lab: &Lab) {
    const LEN: usize = 4200 * MIB;
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    let pair = network.connect(0);
    let chatted = pair.chat_until_offloaded(&ringway);
    pair.client.stream_to(&pair.server, LEN);
    pair.part();
    ringway.expect_clean_ends();
    ringway.expect_metric("ringway_bytes_total{direction=to_backend}", chatted + LEN);
}

#[apply(both_engines)]
fn loss_and_reordering_are_repaired_and_counted_once(lab: &Lab) {
    let (network, wires) = Network::on_wires(lab);
    let ringway = lab.start(network.config(""));
    let mut sent = 0;
    for family in FAMILIES {
        wires.iter().for_each(|wire| wire.set(Faults::default()));
        let pair = network.connect(family);
        // The switch too is made under loss.
        wires.iter().for_each(|wire| wire.set(BAD));
        sent += pair.chat_until_offloaded(&ringway) + MIB;
        pair.exchange(MIB);
        pair.part();
    }
    ringway.expect_clean_ends();
    ringway.expect_metric("ringway_bytes_total{direction=to_backend}", sent);
    ringway.expect_metric("ringway_bytes_total{direction=to_client}", sent + 6000);
    for host in [&network.client, &network.server] {
        assert!(host.counter("TcpExtTCPSackRecovery") > 0);
    }
    network.expect_sound_packets();
}

#[apply(both_engines)]
fn proxy_headers_and_server_names_shift_no_byte(lab: &Lab) {
    let (network, _wires) = Network::on_wires(lab);
    let keys = "send_proxy = 'v1'\naccept_proxy_from = ['10.0.0.0/8', 'fd00::/16']";
    let (from, to) = (addr("192.0.2.1:1111"), addr("192.0.2.2:2222"));
    let ringway = lab.start(network.config(keys));
    // The header that comes is shorter, and then longer, than the one that goes.
    let short = header::v2(from, to);
    let long = header::with_tlv(&short, 0xe0, &[7; 300]);
    for (family, received) in [(0, &short), (0, &long), (1, &short), (1, &long)] {
        let client = network.client.enter(|| Conn::open(network.front(family)));
        client.send(received);
        let pair = network.accept(family, client);
        pair.server.expect(header::v1(from, to));
        pair.chat_until_offloaded(&ringway);
        pair.exchange(100 * KIB);
        pair.part();
    }

    ringway.reload(network.config("sni = { 'db.example' = 'ipv4' }"));
    let client = network.client.enter(|| Conn::open(network.front(0)));
    let hello = tls::hello("db.example");
    client.send(&hello);
    let pair = network.accept(0, client);
    pair.server.expect(&hello);
    pair.chat_until_offloaded(&ringway);
    pair.exchange(100 * KIB);
    pair.part();

    let keys = "sni = { 'db.example' = 'ipv4' }\nstarttls = 'postgresql'\nsend_proxy = 'v1'";
    ringway.reload(network.config(keys));
    let ssl_request = b"\0\0\0\x08\x04\xd2\x16\x2f";
    let client = network.client.enter(|| Conn::open(network.front(0)));
    client.send(ssl_request);
    client.expect("S");
    client.send(&hello);
    let header = header::v1(client.local(), client.peer());
    let pair = network.accept(0, client);
    pair.server.expect([&header[..], ssl_request].concat());
    pair.server.send("S");
    pair.server.expect(&hello);
    pair.chat_until_offloaded(&ringway);
    pair.exchange(100 * KIB);
    pair.part();
    ringway.expect_clean_ends();
    network.expect_sound_packets();
}

/// Each case sets a key of `net.ipv4` on the client's host, the backend's or both, and says why the
/// connection must then stay in the relay.
#[apply(one_engine)]
fn each_mismatch_of_options_is_bridged_or_refused(lab: &Lab) {
    const RMEM: &str = "4096 131072 6291456";
    let cases = [
        ("tcp_timestamps", ["0", "1"], None),
        ("tcp_timestamps", ["1", "0"], Some("timestamps")),
        ("tcp_timestamps", ["0", "0"], None),
        ("tcp_sack", ["0", "1"], None),
        ("tcp_sack", ["1", "0"], Some("sack")),
        ("tcp_window_scaling", ["0", "1"], None),
        ("tcp_window_scaling", ["1", "0"], None),
        (
            "tcp_rmem",
            ["4096 65536 1000000000", "4096 65536 200000"],
            None,
        ),
        ("tcp_rmem", [RMEM, "4096 4096 4096"], None),
        ("tcp_ecn", ["1", "2"], Some("ecn")),
    ];
    let (network, wires) = Network::on_wires(lab);
    let hosts = [&network.client, &network.server];
    let ringway = lab.start(network.config(""));
    for (key, values, cause) in cases {
        let set = |values: [&str; 2]| {
            for (host, value) in hosts.into_iter().zip(values) {
                host.sysctl(&format!("net.ipv4.{key}"), value);
            }
        };
        set(values);
        for family in FAMILIES {
            println!("{key} = {values:?} in family {family}");
            let pair = network.connect(family);
            match cause {
                None => drop(pair.chat_until_offloaded(&ringway)),
                Some(cause) => pair.chat_until_refused(&ringway, cause),
            }
            wires[family].set(Faults {
                lost_percent: 1,
                ..BAD
            });
            pair.exchange(100 * KIB);
            wires[family].set(Faults::default());
            pair.part();
        }
        set([match key {
            "tcp_rmem" => RMEM,
            "tcp_ecn" => "2",
            _ => "1",
        }; 2]);
    }

    // With ECN on both legs, the marks pass.
    for host in [&network.client, lab.host()] {
        host.sysctl("net.ipv4.tcp_ecn", "1");
    }
    for (family, counter) in [(0, "IpExtInECT0Pkts"), (1, "Ip6InECT0Pkts")] {
        let pair = network.offloaded(&ringway, family);
        let before = network.server.counter(counter);
        pair.exchange(100 * KIB);
        assert!(network.server.counter(counter) > before + 50);
        pair.part();
    }
    ringway.expect_clean_ends();
    network.expect_sound_packets();
}

#[apply(one_engine)]
fn a_clients_mss_is_passed_on_and_a_backends_smaller_one_is_refused(lab: &Lab) {
    let (network, _wires) = Network::on_wires(lab);
    let ringway = lab.start(network.config(""));
    set_mtu(&network.client, &network.front, 1300);
    for family in FAMILIES {
        let pair = network.offloaded(&ringway, family);
        pair.exchange(200 * KIB);
        assert!(pair.server.socket().tcp_mss().unwrap() <= 1260);
        pair.part();
    }
    set_mtu(&network.client, &network.front, 1500);
    set_mtu(&network.server, &network.back, 1300);
    for family in FAMILIES {
        let pair = network.connect(family);
        pair.chat_until_refused(&ringway, "mss");
        pair.exchange(200 * KIB);
        pair.part();
    }
    ringway.expect_clean_ends();
}

#[apply(one_engine)]
fn a_device_whose_mtu_falls_makes_the_sender_use_smaller_segments(lab: &Lab) {
    let (network, _wires) = Network::on_wires(lab);
    let ringway = lab.start(network.config(""));
    for (link, mtu) in [(&network.front, 1400), (&network.back, 1300)] {
        let pairs = FAMILIES.map(|family| network.offloaded(&ringway, family));
        set_mtu(lab.host(), link, mtu);
        for pair in pairs {
            pair.exchange(200 * KIB);
            let sender = if mtu == 1400 {
                &pair.server
            } else {
                &pair.client
            };
            assert!(sender.socket().tcp_mss().unwrap() <= mtu - 40);
            pair.part();
        }
    }
    ringway.expect_clean_ends();
    network.expect_sound_packets();
}

#[apply(one_engine)]
fn a_routers_too_big_reaches_the_sender(lab: &Lab) {
    lab.needs_offload();
    let host = lab.host();
    let (router, uplink) = host.add_neighbour();
    let (client, access) = router.add_neighbour();
    router.sysctl("net.ipv4.ip_forward", "1");
    router.sysctl("net.ipv6.conf.all.forwarding", "1");
    for gateway in uplink.far {
        host.ip(&format!("route add default via {gateway}"));
    }
    let front = Link {
        far: access.far,
        ..uplink
    };
    let network = Network::of((client, front), host.add_neighbour());
    let ringway = lab.start(network.config(""));
    for family in FAMILIES {
        let pair = network.offloaded(&ringway, family);
        let (client, device) = (access.far[family], &access.device);
        router.ip(&format!("route add {client} dev {device} mtu lock 1300"));
        pair.exchange(MIB);
        assert!(pair.server.socket().tcp_mss().unwrap() <= 1260);
        pair.part();
    }
    ringway.expect_clean_ends();
}

#[apply(one_engine)]
fn checksums_hold_with_gro_and_without_offloads(lab: &Lab) {
    let network = Network::on_veth(lab);
    for (peer, link) in [
        (&network.client, &network.front),
        (&network.server, &network.back),
    ] {
        peer.run("ethtool", &format!("-K {} tso off rx off", link.device));
        let features = format!("-K {} gro on tx off", link.device);
        lab.host().run("ethtool", &features);
    }
    let ringway = lab.start(network.config(""));
    for family in FAMILIES {
        let pair = network.offloaded(&ringway, family);
        pair.exchange(4 * MIB);
        pair.part();
    }
    network.expect_sound_packets();
}

#[apply(both_engines)]
fn a_backend_on_the_same_host_is_reached(lab: &Lab) {
    let network = Network::on_veth(lab);
    let backends = [unused(), unused6()].map(Backend::at);
    let mut config = network.config("");
    for family in FAMILIES {
        config = config.replace(
            &network.backend(family).to_string(),
            &backends[family].to_string(),
        );
    }
    let ringway = lab.start(config);
    for family in FAMILIES {
        let (client, server) = network
            .client
            .enter(|| backends[family].connect(network.front(family)));
        let pair = Pair { client, server };
        pair.chat_until_offloaded(&ringway);
        pair.exchange(4 * MIB);
        pair.part();
    }
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_stream_that_never_pauses_is_taken(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    for (family, from_client, from_server) in [(0, true, false), (1, false, true), (0, true, true)]
    {
        let before = ringway.metric(OFFLOADED);
        let pair = network.connect(family);
        thread::scope(|scope| {
            let directions = [
                from_client.then_some((&pair.client, &pair.server)),
                from_server.then_some((&pair.server, &pair.client)),
            ];
            let is_taken = || ringway.metric(OFFLOADED) > before;
            for (sender, receiver) in directions.into_iter().flatten() {
                let len = scope.spawn(move || {
                    let mut len = 0;
                    eventually("the stream is offloaded", || {
                        sender.send_stream(16 * MIB);
                        len += 16 * MIB;
                        is_taken()
                    });
                    sender.finish();
                    len
                });
                scope.spawn(move || {
                    assert_eq!(receiver.expect_stream_to_end(), len.join().unwrap())
                });
            }
        });
    }
    ringway.expect_clean_ends();
}

/// An echoing backend stops reading while its window is held, so holding both would deadlock.
#[apply(both_engines)]
fn a_stream_that_is_echoed_is_taken(lab: &Lab) {
    let network = Network::on_veth(lab);
    let address = (network.back.far[0], 7).into();
    let _echo = network.server.enter(|| Server::echo_at(address));
    let ringway = lab.start(network.config_with(|service| service.to([address])));
    let client = network.client.enter(|| Conn::open(network.front(0)));
    eventually("the stream is offloaded", || {
        client.stream_to(&client, 64 * MIB);
        ringway.metric(OFFLOADED) == 1
    });
    client.stream_to(&client, 64 * MIB);
}

/// The backend writes everything before it reads, so the relay can never run dry.
#[apply(one_engine)]
fn a_stalled_reader_holds_up_nothing(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    let pair = network.connect(0);
    let unread = pair.client.fill();
    pair.server.stream_to(&pair.client, 32 * MIB);
    pair.server.expect_stream(unread);
    pair.part();
    ringway.expect_clean_ends();
}

fn set_mtu(host: &Host, link: &Link, mtu: u32) {
    host.ip(&format!("link set {} mtu {mtu}", link.device));
}
