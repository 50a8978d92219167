//! Flows that stay in the relay, and why.

use ringway_tests::tls::{Ca, Tls};
use ringway_tests::*;
use rustix::thread::CapabilitySet;

use super::network::*;

#[apply(one_engine)]
fn a_short_connection_is_not_offered(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    let pair = network.connect(0);
    pair.client.stream_to(&pair.server, 100);
    pair.server.stream_to(&pair.client, 16 * KIB);
    drop(pair);
    ringway.expect_clean_ends();
    assert_eq!(ringway.metric(OFFLOADED), 0);
    assert_eq!(ringway.metric("ringway_not_offloaded_total"), 0);
}

#[apply(one_engine)]
fn peers_that_are_a_millisecond_apart_stay_by_default(lab: &Lab) {
    let (network, wires) = Network::on_wires(lab);
    let config = network.config("");
    let ringway = lab.start(config.replace("offload_max_rtt = '10s'", ""));
    for (family, wire) in wires.iter().enumerate() {
        wire.set(Faults {
            delay: millis(1),
            ..Faults::default()
        });
        network
            .connect(family)
            .chat_until_refused(&ringway, "distance");
        wire.set(Faults::default());
    }
    assert_eq!(ringway.metric(OFFLOADED), 0);
}

#[apply(both_engines)]
fn a_leg_that_this_host_translates_stays(lab: &Lab) {
    let network = Network::on_veth(lab);
    lab.host().nft(&format!(
        "table inet nat {{
            chain in {{ type nat hook prerouting priority -100; meta l4proto {{ tcp, udp }} th dport 81 redirect to :{PORT}; }};
            chain out {{ type nat hook postrouting priority 100; meta l4proto {{ tcp, udp }} ip6 daddr {} masquerade to :900-999; }};
        }}",
        network.back.far[1]
    ));
    let ringway = lab.start(network.config(""));
    let redirected = (network.front.near[0], 81).into();
    let pairs = [
        network.accept(0, network.client.enter(|| Conn::open(redirected))),
        network.connect(1),
    ];
    let flows = [
        UdpPair {
            front: redirected,
            ..UdpPair::new(&network, 0)
        },
        UdpPair::new(&network, 1),
    ];
    eventually("all four have stayed", || {
        pairs.iter().for_each(|pair| pair.exchange(MIB));
        flows.iter().for_each(|flow| _ = flow.ping(100));
        ringway.metric("ringway_not_offloaded_total{cause=path}") == 4
    });
    assert_eq!(ringway.metric(OFFLOADED), 0);
    pairs.into_iter().for_each(Pair::part);
}

#[apply(one_engine)]
fn a_connection_whose_replies_come_by_another_device_stays(lab: &Lab) {
    let network = Network::on_veth(lab);
    let detour = lab.host().link_to(&network.server);
    let (balancer, gateway) = (network.back.near[1], detour.near[1]);
    network
        .server
        .ip(&format!("route add {balancer} via {gateway}"));
    let ringway = lab.start(network.config(""));
    let pair = network.connect(1);
    pair.chat_until_refused(&ringway, "path");
    pair.exchange(MIB);
    pair.part();
}

#[apply(one_engine)]
fn mixed_families_and_rules_for_each_datagram_stay(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config_with(|service| service.to([network.backend(0)])));
    let client = network.client.enter(|| Conn::open(network.front(1)));
    network
        .accept(0, client)
        .chat_until_refused(&ringway, "family");

    let selector = "ringway_not_offloaded_total{cause=per_datagram}";
    for (count, keys) in (1..).zip(["udp_requests = 1000", "udp_replies = 2"]) {
        ringway.reload(network.config(keys));
        let pair = UdpPair::new(&network, 0);
        eventually(selector, || {
            pair.ping(100);
            ringway.metric(selector) == count
        });
    }
    assert_eq!(ringway.metric(OFFLOADED), 0);
}

#[apply(one_engine)]
fn terminated_tls_and_transparent_mode_stay(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ca = Ca::new(lab, "ca");
    ca.issue("db", &["db.example"]);
    let ringway = lab.start(network.config(&format!("tls = {{ {} }}", tls::pair("db"))));
    let client = network.client.enter(|| Conn::open(network.front(0)));
    let mut client = Tls::connect(
        client,
        &ca.client(&rustls::version::TLS13, None),
        "db.example",
    )
    .unwrap();
    let server = network.backend(0).accept();
    eventually("it has stayed", || {
        client.send("request");
        server.expect("request");
        ringway.metric("ringway_not_offloaded_total{cause=tls}") == 1
    });

    ringway.reload(network.config("mode = 'transparent'"));
    network.connect(0).chat_until_refused(&ringway, "mode");
    assert_eq!(ringway.metric(OFFLOADED), 0);
}

#[apply(both_engines)]
fn flows_stay_while_the_maps_are_full(lab: &Lab) {
    let network = Network::on_veth(lab);
    let config = network.config("");
    let ringway = lab.start(format!("offload_max_flows = 2\n{config}"));
    let carried = FAMILIES.map(|family| network.offloaded(&ringway, family));
    let extra = network.connect(0);
    extra.chat_until_refused(&ringway, "full");
    extra.exchange(MIB);
    carried.into_iter().for_each(Pair::part);
    eventually("there is room again", || {
        let pair = network.connect(1);
        (0..3).for_each(|_| pair.chat());
        ringway.metric(OFFLOADED) > 2
    });
}

#[apply(one_engine)]
fn without_its_needs_everything_stays_with_one_warning(lab: &Lab) {
    let network = Network::on_veth(lab);
    let config = network.config("");
    let expect_relay = |launch: Launch<'_>, config: &str, words: &str| {
        let ringway = launch.start();
        ringway.reload(config);
        network
            .connect(0)
            .chat_until_refused(&ringway, "unavailable");
        let log = ringway.log();
        let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("offload")));
        assert!(
            matches!(warnings[..], [line] if line.contains(words)),
            "{log}"
        );
        assert!(!lab.host().run("tc", "qdisc").contains("clsact"));
    };
    for capability in [
        CapabilitySet::BPF,
        CapabilitySet::NET_ADMIN,
        CapabilitySet::PERFMON,
    ] {
        expect_relay(lab.launch(&config).without(capability), &config, "CAP_BPF");
    }
    let elsewhere = format!("offload_pins = '{}'\n{config}", lab.path("").display());
    expect_relay(lab.launch(&elsewhere), &elsewhere, "BPF file system");
    // The self-test's connections are refused.
    lab.host().nft("table inet test { chain in { type filter hook input priority 0; iif lo tcp dport >= 32768 tcp flags == syn reject with tcp reset; }; }");
    expect_relay(lab.launch(&config), &config, "self-test");
}
