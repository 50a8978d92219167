//! Whatever fails, only one process goes on with a connection's keys. A peer would find a sequence
//! number that is used twice, since it could not decrypt the second record.

use ringway_tests::handover::{Frame, Wire};

use super::*;

const SERVES_ON: &str = "the old one serves on";

/// Acts as a successor of this revision, up to the first offer of `step`.
fn offers_until(lab: &Lab, revision: u32, step: &str) -> (Wire, Vec<Frame>) {
    let wire = Wire::to_ringway(lab);
    wire.send_line(&json!({"takeover": {"formats": [1], "revision": revision, "release": "0"}}));
    assert_eq!(wire.receive_line(), json!({"Ok": null}));
    let mut offers = Vec::new();
    loop {
        let offer = wire.receive().expect("no such step came");
        let this = offer.step().to_owned();
        offers.push(offer);
        match &*this {
            _ if this == step => return (wire, offers),
            "terms" | "sockets" => {}
            "memory" => wire.say("ready"),
            _ => wire.say("taken"),
        }
    }
}

#[apply(both_engines)]
fn the_old_process_goes_on_with_the_keys_that_were_not_acknowledged(lab: &Lab) {
    let (legs, mut old) = Legs::start(lab);
    let mut pairs = each_way(&legs);
    for round in 1..=2 {
        let [client, server] = &mut pairs[2];
        client.update_keys();
        client.send("an update is owed");
        server.expect("an update is owed");
        drop(offers_until(lab, 4, "connections"));
        eventually_eq(
            "the failures",
            || old.log().matches(SERVES_ON).count(),
            round,
        );
        pairs.iter_mut().for_each(chat);
    }
    let _new = lab.take_over(&mut old);
    pairs.iter_mut().for_each(chat);
}

#[apply(one_engine)]
fn a_new_process_that_wakes_too_late_writes_nothing(lab: &Lab) {
    let (legs, old) = Legs::start(lab);
    let mut ends = legs.connect(&TLS13);
    let (mut tap, mut new) = Tap::start(lab, lab.successor());
    let batch = tap.hold_at("connections");
    new.while_stopped(|| {
        tap.pass(batch);
        old.expect_log(&[SERVES_ON]);
        chat(&mut ends);
    });
    while new.is_running() {
        chat(&mut ends);
    }
    new.finish().failure(1, &["it has given up on us"]);
    chat(&mut ends);
}

#[apply(both_engines)]
fn keys_that_were_acknowledged_stay_with_the_new_process(lab: &Lab) {
    let (legs, old) = Legs::start(lab);
    let mut ends = legs.connect(&TLS12);
    let (mut tap, mut new) = Tap::start(lab, lab.successor());
    let next = tap.hold_at("habits");
    chat(&mut ends);
    new.kill();
    drop((next, tap));
    old.expect_log(&[SERVES_ON, "without the 1 connection"]);
    for end in &mut ends {
        assert!(std::io::Read::read(end, &mut [0]).is_err());
    }
    legs.connect(&TLS12);
}

#[apply(one_engine)]
fn after_an_answer_that_cannot_be_read_the_old_process_leaves_the_keys_alone(lab: &Lab) {
    let (legs, old) = Legs::start(lab);
    let _ends = legs.connect(&TLS13);
    let (wire, _offers) = offers_until(lab, 4, "connections");
    wire.say("perhaps");
    old.expect_log(&[SERVES_ON, "without the 1 connection"]);
    old.expect_metric("ringway_connections_active", 0);
}

#[apply(one_engine)]
fn a_successor_that_cannot_use_the_keys_refuses_them(lab: &Lab) {
    let (legs, old) = Legs::start(lab);
    let mut ends = legs.connect(&TLS13);
    let (mut tap, mut new) = Tap::start(lab, lab.successor());
    let mut batch = tap.hold_at("connections");
    let tls = &mut batch.message["sessions"][0]["record"]["kind"]["connection"]["tls"];
    tls["legs"][1]["layer"]["cipher_suite"] = 0x1305.into();
    tap.pass(batch);
    new.finish().failure(1, &["TLS keys of an unknown kind"]);
    old.expect_log(&[SERVES_ON]);
    chat(&mut ends);
}

#[apply(one_engine)]
fn an_older_release_is_sent_no_keys_and_the_connections_drain(lab: &Lab) {
    let (legs, mut first) = Legs::start(lab);
    let moved = legs.connect(&TLS13);
    let mut second = lab.take_over(&mut first);
    let fresh = legs.connect(&TLS12);
    let (wire, offers) = offers_until(lab, 3, "end");
    wire.say("taken");
    for offer in offers {
        assert!(!matches!(offer.step(), "connections" | "counts"));
        assert!(!offer.message.to_string().contains("secret"));
    }
    second.expect_log(&["draining what cannot move", "connections=2"]);
    for mut ends in [moved, fresh] {
        chat(&mut ends);
    }
    second.finish().success();
}
