//! Real clients and servers of two stacks, each with the other's.

use ringway_tests::quic::Version::{V1, V2};
use ringway_tests::quic::{Nat, aioquic, quinn};
use ringway_tests::tls::Ca;
use ringway_tests::*;

use super::{API, WEB, config};

fn certificates(lab: &Lab) -> Ca<'_> {
    let ca = Ca::new(lab, "ca");
    ca.issue("site", &[API, WEB]);
    ca
}

/// Runs `ask` before and after a rebinding, an upgrade, and another rebinding.
fn through_changes(lab: &Lab, mut old: Ringway<'_>, nats: &[Nat], ask: impl Fn()) {
    let rebind = |to| nats.iter().for_each(|nat| nat.rebind(ip(to)));
    ask();
    rebind("127.0.0.1");
    ask();
    let new = lab.take_over(&mut old);
    ask();
    let before = new.metric("ringway_quic_rebindings_total");
    rebind("127.0.0.2");
    ask();
    assert!(new.metric("ringway_quic_rebindings_total") >= before + nats.len());
}

#[apply(both_engines)]
fn quinn_keeps_three_connections_of_one_socket(lab: &Lab) {
    let ca = certificates(lab);
    let api = ["api-1", "api-2"].map(|name| quinn::serve(&ca, name, false));
    let ringway = lab.start(config("", &api, quinn::serve(&ca, "web", true)));
    let nat = Nat::to(FRONT);
    let client = quinn::Client::new(&ca);
    let conns = [API, WEB, API].map(|name| client.connect(nat.addr, name));
    assert_eq!(quinn::Client::new(&ca).connect(FRONT, API).ask(), "api-2");
    through_changes(lab, ringway, &[nat], || {
        let names = conns.each_ref().map(quinn::Conn::ask);
        assert_eq!(names, ["api-1", "web", "api-1"]);
    });
}

#[apply(both_engines)]
fn aioquic_and_quinn_reach_each_other_in_both_versions(lab: &Lab) {
    let ca = certificates(lab);
    let web = aioquic::Server::start(lab, "web");
    let ringway = lab.start(config("", &[quinn::serve(&ca, "api", false)], web.addr));
    let nats = [(); 3].map(|()| Nat::to(FRONT));
    let to_quinn = aioquic::Conn::open(lab, nats[0].addr, API, V1);
    let in_version_2 = aioquic::Conn::open(lab, nats[1].addr, WEB, V2);
    let from_quinn = quinn::Client::new(&ca).connect(nats[2].addr, WEB);
    through_changes(lab, ringway, &nats, || {
        let names = [to_quinn.ask(), in_version_2.ask(), from_quinn.ask()];
        assert_eq!(names, ["api", "web", "web"]);
    });
}
