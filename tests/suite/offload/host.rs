//! What offload puts on the host, and how it follows the host's changes.

use std::path::Path;

use ringway_tests::*;

use super::network::*;

#[apply(both_engines)]
fn a_clean_exit_and_cleanup_leave_nothing(lab: &Lab) {
    let network = Network::on_veth(lab);
    let config = format!("drain_delay = '0s'\n{}", network.config(""));
    let qdiscs = lab.host().run("tc", "qdisc");
    let expect_nothing = || {
        assert_eq!(lab.host().run("tc", "qdisc"), qdiscs);
        assert!(!Path::new("/sys/fs/bpf/ringway").exists());
    };
    let command = |arguments| lab.ringway(arguments).finish().success();

    let mut ringway = lab.start(&config);
    let pair = network.offloaded(&ringway, 0);
    assert!(command("cleanup").contains("it is running"));
    assert!(command("doctor").contains("pass no firewall"));
    pair.part();
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    expect_nothing();

    let mut ringway = lab.start(&config);
    let pair = network.offloaded(&ringway, 1);
    ringway.kill();
    assert!(command("doctor").contains("was killed"));
    assert!(command("cleanup").contains("offload programs"));
    expect_nothing();
    pair.client.expect_broken();
}

#[apply(one_engine)]
fn new_devices_are_followed_and_removed_filters_come_back(lab: &Lab) {
    lab.needs_offload();
    let service = Service::tcp(["10.0.2.2:7001"]).on(format!(":{PORT}"));
    let ringway = lab.start(service.listener("offload = 'auto'\noffload_max_rtt = '10s'"));
    let [front, back] = [(); 2].map(|()| lab.host().add_neighbour());
    let network = Network::of(front, back);
    let pair = network.offloaded(&ringway, 0);
    lab.host().run(
        "tc",
        &format!("qdisc del dev {} clsact", network.front.device),
    );
    pair.exchange(MIB);
    pair.part();
    ringway.expect_clean_ends();
}

#[apply(one_engine)]
fn a_flow_follows_its_peer_to_another_neighbour_and_device(lab: &Lab) {
    let network = Network::on_veth(lab);
    let host = lab.host();
    let ringway = lab.start(network.config(""));
    let pairs = FAMILIES.map(|family| network.offloaded(&ringway, family));
    let flows = FAMILIES.map(|family| UdpPair::offloaded(&network, &ringway, family));
    let device = &network.back.device;
    network
        .server
        .ip(&format!("link set {device} address 02:00:00:00:00:99"));
    host.ip("neighbour flush all");
    pairs.iter().for_each(|pair| pair.exchange(MIB));

    let detour = host.link_to(&network.server);
    for family in FAMILIES {
        let (near, far) = (network.back.near[family], network.back.far[family]);
        host.ip(&format!("route add {far} via {}", detour.far[family]));
        network
            .server
            .ip(&format!("route add {near} via {}", detour.near[family]));
    }
    network.server.nft(&format!(
        "table inet test {{ chain input {{ type filter hook input priority 0; iif {device} drop; }}; }}"
    ));
    for (pair, flow) in pairs.into_iter().zip(flows) {
        pair.exchange(MIB);
        pair.part();
        eventually("a datagram arrives", || {
            flow.client.send(flow.front, "moved");
            flow.server.receive_within(millis(100)).is_some()
        });
    }
    ringway.expect_clean_ends();
}

#[apply(one_engine)]
fn both_peers_may_be_on_one_bridge(lab: &Lab) {
    lab.needs_offload();
    let host = lab.host();
    host.ip("link add br0 up type bridge mcast_snooping 0");
    let address = |host: &Host, device: &str, number: u8| {
        host.ip(&format!("address add 10.0.0.{number}/24 dev {device}"));
        host.ip(&format!("address add fd00::{number}/64 dev {device} nodad"));
        [
            ip(&format!("10.0.0.{number}")),
            ip(&format!("fd00::{number}")),
        ]
    };
    let near = address(host, "br0", 1);
    let [front, back] = [2, 3].map(|number| {
        let peer = Host::alone();
        let device = host.cable_to(&peer);
        host.ip(&format!("link set {device} master br0"));
        let far = address(&peer, &device, number);
        (peer, Link { device, near, far })
    });
    let network = Network::of(front, back);
    let ringway = lab.start(network.config(""));
    for family in FAMILIES {
        let pair = network.offloaded(&ringway, family);
        let flow = UdpPair::offloaded(&network, &ringway, family);
        ringway.while_stopped(|| {
            pair.exchange(MIB);
            pair.part();
            flow.ping(100);
        });
    }
}

#[apply(one_engine)]
fn other_filters_on_the_hook_go_on_working(lab: &Lab) {
    let network = Network::on_veth(lab);
    let tc = |arguments: &str| lab.host().run("tc", arguments);
    let device = &network.front.device;
    tc(&format!("qdisc add dev {device} clsact"));
    // These classic BPF programs drop the IPv4 packets to one port each: one before ours, one behind.
    for (priority, port) in [(1, 81), (100, 82)] {
        let program = format!("4,40 0 0 36,21 0 1 {port},6 0 0 2,6 0 0 4294967295");
        let add =
            format!("filter add dev {device} ingress prio {priority} protocol ip bpf da bytecode");
        lab.spawn(lab.command("tc").args(add.split(' ')).arg(program))
            .finish()
            .success();
    }
    let filters = tc(&format!("filter show dev {device} ingress"));
    let mut ringway = lab.start(format!("drain_delay = '0s'\n{}", network.config("")));
    network.offloaded(&ringway, 0).part();
    let client = network.client.enter(|| Udp::client(network.client_ip(0)));
    for port in [81, 82, 83] {
        let server = Udp::at((network.front.near[0], port).into());
        client.send(server.addr, "hello");
        assert_eq!(server.receive_within(millis(200)).is_some(), port == 83);
    }
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    assert_eq!(tc(&format!("filter show dev {device} ingress")), filters);
}

#[apply(one_engine)]
fn two_instances_share_the_hooks_and_a_twin_stays_out(lab: &Lab) {
    let network = Network::on_veth(lab);
    let first = lab.start(network.config(""));
    let start = |instance: &str, port: u16| {
        let front = std::net::SocketAddr::new(network.front.near[0], port);
        let arguments = format!(
            "run --listen {front} --to {} --offload auto --offload-max-rtt 10s --instance {instance} \
             --admin-socket {port}.sock --healthz-bind-address off --metrics-bind-address off",
            network.backend(0)
        );
        (lab.ringway(&arguments).start(), front)
    };
    start("default", 81)
        .0
        .expect_log(&["offload cannot start", "another Ringway"]);
    let (second, front) = start("second", 82);
    let pair = network.accept(0, network.client.enter(|| Conn::open(front)));
    (0..3).for_each(|_| pair.chat());
    second.while_stopped(|| pair.chat());
    network.offloaded(&first, 0).part();
}

#[apply(one_engine)]
fn a_stateful_firewall_lets_flows_be_offloaded_and_cannot_stop_them(lab: &Lab) {
    let network = Network::on_veth(lab);
    let host = lab.host();
    host.nft(&format!(
        "table inet firewall {{ chain input {{ type filter hook input priority 0; policy drop;
            iif lo accept; meta l4proto icmpv6 accept; ct state established accept; ct state new tcp dport {PORT} accept; }}; }}"
    ));
    let ringway = lab.start(network.config(""));
    let pairs = FAMILIES.map(|family| network.offloaded(&ringway, family));
    host.drop_packets("iif != lo meta l4proto tcp");
    for pair in pairs {
        pair.exchange(MIB);
        pair.part();
    }
    ringway.expect_clean_ends();
}
