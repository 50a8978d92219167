//! Offloaded flows pass through reloads and upgrades.

use std::thread;

use ringway_tests::*;

use super::network::*;

#[apply(both_engines)]
fn busy_flows_pass_through_reloads_and_upgrades(lab: &Lab) {
    let network = Network::on_veth(lab);
    let config = format!("access_log = 'access.log'\n{}", network.config(""));
    let mut ringway = lab.start(&config);
    let pairs = FAMILIES.map(|family| network.connect(family));
    let chatted = pairs
        .each_ref()
        .map(|pair| pair.chat_until_offloaded(&ringway));
    let flows = FAMILIES.map(|family| UdpPair::offloaded(&network, &ringway, family));
    let sources = flows.each_ref().map(|flow| flow.ping(100));
    let young = network.connect(0);
    for _ in 0..2 {
        thread::scope(|scope| {
            for pair in &pairs {
                scope.spawn(|| pair.exchange(32 * MIB));
            }
            ringway.reload(&config);
            ringway = lab.take_over(&mut ringway);
        });
        ringway.expect_metric(ACTIVE, 4);
        assert_eq!(ringway.metric(OFFLOADED), 4);
        ringway.while_stopped(|| {
            pairs.iter().for_each(Pair::chat);
            assert_eq!(flows.each_ref().map(|flow| flow.ping(100)), sources);
        });
    }
    young.chat_until_offloaded(&ringway);
    for (pair, chatted) in pairs.into_iter().zip(chatted) {
        pair.part();
        let fields = format!("bytes_to_backend={} ", chatted + 64 * MIB + 1600);
        eventually("it is logged", || lab.read("access.log").contains(&fields));
    }
}

#[apply(one_engine)]
fn a_reload_turns_offload_on_and_off(lab: &Lab) {
    let network = Network::on_veth(lab);
    let on = network.config("");
    let off = on.replace("'auto'", "'off'");
    let has_programs = || lab.host().run("tc", "qdisc").contains("clsact");
    let mut old = lab.start(&off);
    assert!(!has_programs());
    old.reload(&on);
    let pair = network.offloaded(&old, 0);
    old.reload(&off);
    let new = lab.take_over(&mut old);
    new.while_stopped(|| pair.chat());
    pair.part();
    eventually("the programs are detached", || !has_programs());
    new.reload(&on);
    network.offloaded(&new, 1).part();
}

#[apply(one_engine)]
fn a_successor_that_cannot_reach_the_maps_is_refused(lab: &Lab) {
    let network = Network::on_veth(lab);
    let old = lab.start(network.config(""));
    let pair = network.offloaded(&old, 0);
    let successor = lab.successor().without(rustix::thread::CapabilitySet::BPF);
    successor
        .finish()
        .failure(1, &["offloaded flows", "capabilities"]);
    pair.chat();
    network.offloaded(&old, 1).part();
    pair.part();
    old.expect_clean_ends();
}
