//! How offloaded connections end, and how they are accounted for.

use std::net::SocketAddr;
use std::thread;
use std::time::Instant;

use ringway_tests::*;
use socket2::TcpKeepalive;

use super::network::*;

#[apply(both_engines)]
fn a_connection_is_listed_logged_and_limited(lab: &Lab) {
    let network = Network::on_veth(lab);
    let config = network.config("max_connections = 1\nsend_proxy = 'v2'");
    let ringway = lab.start(format!("access_log = 'access.log'\n{config}"));
    let pair = network.connect(0);
    header::read_v2(&pair.server);
    let chatted = pair.chat_until_offloaded(&ringway);
    pair.client.stream_to(&pair.server, MIB);
    assert_fields(
        &ringway.admin_json("connections")["connections"],
        json!([{
            "state": "open",
            "offloaded": true,
            "bytes_to_backend": chatted + MIB,
            "bytes_to_client": chatted,
        }]),
    );
    assert!(
        ringway
            .admin("connections")
            .success()
            .contains("open,offloaded")
    );
    network
        .client
        .enter(|| Conn::expect_turned_away(None, network.front(0)));

    pair.part();
    eventually("it is logged", || {
        lab.read("access.log").contains("offloaded=true")
    });
    let (up, down) = (chatted + MIB, chatted + 3000);
    let log = lab.read("access.log");
    assert!(
        log.contains(&format!("bytes_to_backend={up} bytes_to_client={down} ")),
        "{log}"
    );
    assert!(
        log.contains("closed_by=client reason=closed offloaded=true"),
        "{log}"
    );
    ringway.expect_metric("ringway_connections_active", 0);
    header::read_v2(&network.connect(0).server);
}

#[apply(both_engines)]
fn a_reset_is_passed_on_and_counted(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    for family in FAMILIES {
        let Pair { client, server } = network.offloaded(&ringway, family);
        client.reset();
        server.expect_reset();
        let Pair { client, server } = network.offloaded(&ringway, family);
        server.reset();
        client.expect_reset();
    }
    ringway.expect_errors("client_reset", 2);
    ringway.expect_errors("backend_reset", 2);
}

#[apply(both_engines)]
fn the_idle_and_half_close_timeouts_reset_both_peers(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config("idle_timeout = '2s'\nhalf_close_timeout = '1s'"));
    let idle = FAMILIES.map(|family| network.offloaded(&ringway, family));
    let half_closed = FAMILIES.map(|family| network.offloaded(&ringway, family));
    for pair in &half_closed {
        pair.client.finish();
        pair.server.expect_eof();
    }
    let mut last_used = Instant::now();
    throughout(millis(2500), || {
        last_used = Instant::now();
        idle.iter().for_each(Pair::chat);
        for pair in &half_closed {
            pair.server.stream_to(&pair.client, 1);
        }
    });
    for pair in &half_closed {
        pair.client.expect_reset();
        assert!(last_used.elapsed() >= secs(1));
        pair.server.expect_broken();
    }
    for pair in &idle {
        pair.client.expect_reset();
        assert!(last_used.elapsed() >= secs(2));
        pair.server.expect_reset();
    }
    ringway.expect_errors("half_close_timeout", 2);
    ringway.expect_errors("idle_timeout", 2);
}

#[apply(one_engine)]
fn keepalive_finds_a_vanished_peer_and_spares_a_quiet_one(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config("keepalive = '1s'"));
    let open = || FAMILIES.map(|family| network.offloaded(&ringway, family));
    let [quiet, without_client, without_backend] = [(); 3].map(|()| open());
    for pair in &without_client {
        let port = pair.client.local().port();
        network.client.drop_packets(&format!("tcp dport {port}"));
    }
    for pair in &without_backend {
        let port = pair.server.peer().port();
        network.server.drop_packets(&format!("tcp sport {port}"));
        pair.client.send("unanswered");
    }
    for family in FAMILIES {
        without_client[family].server.expect_reset();
        without_backend[family].client.expect_reset();
    }
    ringway.expect_errors("client_vanished", 2);
    ringway.expect_errors("backend_vanished", 2);
    for pair in quiet {
        pair.chat();
        pair.part();
    }
}

#[apply(both_engines)]
fn a_backend_that_goes_down_loses_its_connections(lab: &Lab) {
    let network = Network::on_veth(lab);
    let checked = |family: usize| {
        let address = SocketAddr::new(network.back.far[family], 7002);
        network.server.enter(|| Server::echo_at(address))
    };
    let checked = FAMILIES.map(checked);
    let config = |service: Service| {
        service
            .checked("port = 7002")
            .pool("on_backend_down = 'close'")
    };
    let ringway = lab.start(network.config_with(config));
    ringway.expect_count_up(2);
    let pairs = FAMILIES.map(|family| network.offloaded(&ringway, family));
    // Bytes are in flight, and the window is shut.
    pairs[1].server.fill();
    drop(checked);
    for pair in pairs {
        pair.server.expect_reset();
        pair.client.expect_broken();
    }
    ringway.expect_errors("backend_down", 2);
}

#[apply(both_engines)]
fn a_drain_waits_and_then_resets_what_is_left(lab: &Lab) {
    let network = Network::on_veth(lab);
    let config = network.config("");
    let mut ringway = lab.start(format!("drain_delay = '0s'\n{config}"));
    let [ending, staying] = FAMILIES.map(|family| network.offloaded(&ringway, family));
    ringway.signal(Signal::TERM);
    ringway.expect_log(&["draining", "connections=2"]);
    ending.exchange(MIB);
    ending.part();
    staying.exchange(MIB);
    assert!(ringway.is_running());
    ringway.signal(Signal::INT);
    staying.client.expect_reset();
    staying.server.expect_reset();
    ringway.finish().success();
}

#[apply(both_engines)]
fn ports_are_reused_at_once(lab: &Lab) {
    let network = Network::on_veth(lab);
    for host in [&network.client, &network.server] {
        host.sysctl("net.ipv4.tcp_max_tw_buckets", "0");
    }
    let ringway = lab.start(network.config(""));
    lab.host()
        .sysctl("net.ipv4.ip_local_port_range", "41000 41001");
    // A scrape of the metrics would need one of those ports.
    let listed = || ringway.admin_json("connections")["connections"].clone();
    for round in 0..12 {
        let family = round % 2;
        let from = SocketAddr::new(network.client_ip(family), 40_000);
        let connect = || Conn::try_open(Some(from), network.front(family));
        let pair = network.accept(family, network.client.enter(connect).unwrap());
        eventually("the connection is offloaded", || {
            pair.chat();
            listed()[0]["offloaded"] == true
        });
        pair.exchange(100 * KIB);
        if round % 3 == 0 {
            pair.client.reset();
            pair.server.expect_reset();
        } else {
            pair.part();
        }
        eventually("the connection has ended", || listed() == json!([]));
    }
}

#[apply(both_engines)]
fn data_fins_and_resets_may_cross_the_switch(lab: &Lab) {
    let network = Network::on_veth(lab);
    race(lab, &network, 600);
}

#[apply(both_engines)]
fn data_fins_and_resets_may_cross_the_switch_under_loss(lab: &Lab) {
    let (network, wires) = Network::on_wires(lab);
    for wire in &wires {
        wire.set(Faults {
            delay: millis(0),
            lost_percent: 1,
            late_percent: 5,
        });
    }
    race(lab, &network, 120);
}

/// Runs short connections that send both ways in uneven pieces, and end at about the time of the
/// switch. Half of them end with a reset from the client or the backend.
fn race(lab: &Lab, network: &Network, count: usize) {
    const AT_ONCE: usize = 20;
    let ringway = lab.start(network.config("keepalive = '1s'"));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..count / AT_ONCE {
        let pairs = Vec::from_iter((0..AT_ONCE).map(|index| network.connect(index % 2)));
        thread::scope(|scope| {
            for (index, pair) in pairs.into_iter().enumerate() {
                let scripts = [(); 2].map(|()| script(&mut random));
                // This varies how near to the switch a connection is when its scripts begin.
                let round_trips = random.usize(..6);
                scope.spawn(move || {
                    (0..round_trips).for_each(|_| pair.round_trip());
                    match index % 8 {
                        0 | 1 => end_with_reset(pair.client, &pair.server, scripts),
                        2 | 3 => end_with_reset(pair.server, &pair.client, scripts),
                        _ => end_with_fins(&pair, &scripts),
                    }
                });
            }
        });
    }
    ringway.expect_metric("ringway_connections_active", 0);
    let offloaded = ringway.metric(OFFLOADED);
    assert!(
        (1..count).contains(&offloaded),
        "{offloaded} were offloaded"
    );
    network.expect_sound_packets();
}

/// The length of each piece that one peer sends.
fn script(random: &mut fastrand::Rng) -> Vec<usize> {
    let pieces = 0..random.usize(..16);
    pieces
        .map(|_| random.choice([1, 100, 1448, 20_000]).unwrap())
        .collect()
}

fn play(sender: &Conn, script: &[usize]) {
    for &len in script {
        sender.send_stream(len);
        // The pauses make separate reads, with moments between them at which nothing is in flight.
        thread::sleep(millis(len as u64 % 3));
    }
}

fn end_with_fins(pair: &Pair, [up, down]: &[Vec<usize>; 2]) {
    thread::scope(|scope| {
        for (sender, receiver, script) in [
            (&pair.client, &pair.server, up),
            (&pair.server, &pair.client, down),
        ] {
            scope.spawn(move || {
                play(sender, script);
                sender.finish();
            });
            scope.spawn(move || {
                assert_eq!(
                    receiver.expect_stream_to_end(),
                    script.iter().sum::<usize>()
                )
            });
        }
    });
}

fn end_with_reset(sender: Conn, receiver: &Conn, [script, _]: [Vec<usize>; 2]) {
    // A reset is sent once. If it is lost, the receiver must draw another.
    let probes = TcpKeepalive::new()
        .with_time(secs(1))
        .with_interval(secs(1));
    receiver.socket().set_tcp_keepalive(&probes).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| receiver.expect_stream_until_reset());
        play(&sender, &script);
        sender.reset();
    });
}

#[apply(both_engines)]
fn kill_and_top_reach_offloaded_sessions(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    let pair = network.offloaded(&ringway, 0);
    let _flow = UdpPair::offloaded(&network, &ringway, 1);
    let top = thread::scope(|scope| {
        let top = scope.spawn(|| {
            lab.ringway("top --json --interval 500ms")
                .finish()
                .success()
        });
        while !top.is_finished() {
            pair.round_trip();
        }
        serde_json::from_str::<Value>(&top.join().unwrap()).unwrap()
    });
    assert!(
        top["clients"][0]["bytes_to_backend"].as_u64() > Some(0),
        "{top}"
    );

    let killed = ringway
        .admin(&format!("kill --client {}", network.client_ip(0)))
        .success();
    assert_eq!(killed, "killed 1 connection and 0 UDP flows\n");
    pair.client.expect_reset();
    pair.server.expect_reset();
    let killed = ringway.admin("kill --client ::/0").success();
    assert_eq!(killed, "killed 0 connections and 1 UDP flow\n");
    ringway.expect_metric(ACTIVE, 0);
}
