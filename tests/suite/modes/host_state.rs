//! Adopting, repairing, sharing and removing what we add to the host.

use super::*;

fn config(port: u16) -> String {
    let service = Service::tcp([unused()]).on(format!(":{port}"));
    format!(
        "notrack = true\n{}",
        service.listener("mode = \"transparent\"")
    )
}

/// Adds another program's rules and routes, in the same places as ours and under nearly our names.
fn add_foreign_state(host: &Host) {
    host.nft("table inet ringway { chain c { type filter hook input priority 0; accept; }; }");
    host.ip("rule add pref 101 fwmark 0x20/0x20 lookup 212");
    host.ip("route add local default dev lo table 212");
    host.ip("link add rw4-default type vxlan id 7 dstport 4789");
}

#[apply(one_engine)]
fn a_restart_adopts_and_cleanup_removes_exactly_ours(lab: &Lab) {
    let host = lab.host();
    add_foreign_state(host);
    let before = host_state(host);
    let config = config(80);
    let mut ringway = lab.start(&config);
    let running = host_state(host);
    assert_ne!(running, before);
    assert!(!running.contains("drop"), "{running}");
    for _ in 0..2 {
        ringway.kill();
        assert_eq!(host_state(host), running);
        ringway = lab.start(&config);
        assert_eq!(host_state(host), running);
    }
    assert!(ringway.admin("cleanup").success().contains("running"));
    ringway
        .admin("cleanup --instance default")
        .failure(1, &["running"]);
    assert_eq!(host_state(host), running);

    ringway.kill();
    assert!(
        ringway
            .admin("cleanup")
            .success()
            .contains("ringway-default-notrack")
    );
    assert_eq!(host_state(host), before);
    assert_eq!(ringway.admin("cleanup").success(), "nothing to remove\n");
}

#[apply(one_engine)]
fn a_restart_drops_what_is_no_longer_wanted_and_a_clean_exit_the_rest(lab: &Lab) {
    let host = lab.host();
    add_foreign_state(host);
    let before = host_state(host);
    lab.launch(config(80))
        .args("--route-table 7 --mark-bits 0x700")
        .start()
        .kill();
    assert!(host_state(host).contains("fwmark 0x200/0x200 lookup 7"));
    let mut ringway = lab.launch(config(80)).args("--notrack=false").start();
    let state = host_state(host);
    for stale in ["lookup 7", "table 7", "notrack"] {
        assert!(!state.contains(stale), "{state}");
    }
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    assert_eq!(host_state(host), before);
}

#[apply(one_engine)]
fn what_someone_removes_is_put_back(lab: &Lab) {
    let host = lab.host();
    let ringway = lab.start(config(80));
    let running = host_state(host);
    host.nft("flush ruleset");
    host.ip("rule del pref 101");
    host.ip("route flush table 212");
    eventually_eq("the host's state", || host_state(host), running);
    ringway.expect_log(&["WARN", "ringway-default-notrack"]);

    // With its table gone, Ringway cannot apply a diff, and must write everything again.
    host.nft("delete table inet ringway-default-notrack");
    ringway.reload(config(81));
    assert!(host_state(host).contains(". 81"));
}

#[apply(one_engine)]
fn two_instances_leave_each_other_alone(lab: &Lab) {
    let host = lab.host();
    let before = host_state(host);
    let other = || lab.launch(config(81)).args("--admin-socket off");
    let mut first = lab.start(config(80));
    let alone = host_state(host);
    other()
        .finish()
        .failure(1, &["another Ringway", "`instance`"]);
    assert_eq!(host_state(host), alone);

    let mut second = other().args("--instance edge").start();
    assert!(host_state(host).contains("ringway-edge-transparent"));
    second.signal(Signal::TERM);
    second.finish().success();
    assert_eq!(host_state(host), alone);

    other().args("--instance edge").start().kill();
    first.admin("cleanup").success();
    assert_eq!(host_state(host), alone);
    first.signal(Signal::TERM);
    first.finish().success();
    assert_eq!(host_state(host), before);
}

#[apply(one_engine)]
fn a_missing_capability_is_named(lab: &Lab) {
    let before = host_state(lab.host());
    let backend = Server::echo();
    let service = Service::tcp([&backend]).on(FRONT);
    without_capabilities(|| {
        for flag in [
            "--notrack",
            "--mode transparent",
            "--conntrack-tcp-be-liberal",
        ] {
            lab.launch(&service)
                .args(flag)
                .finish()
                .failure(1, &["CAP_NET_ADMIN"]);
        }
        lab.ringway("cleanup")
            .finish()
            .failure(1, &["CAP_NET_ADMIN"]);
        let ringway = lab.start(&service);
        let refused = ringway.try_reload(config(PORT));
        refused.failure(1, &["mode", "CAP_NET_ADMIN"]);
        Conn::open(FRONT).ping();
    });
    assert_eq!(host_state(lab.host()), before);
}

#[apply(one_engine)]
fn a_takeover_adopts_it_and_one_that_fails_puts_it_back(lab: &Lab) {
    let host = lab.host();
    add_foreign_state(host);
    let before = host_state(host);
    let mut old = lab.start(config(80));
    let running = host_state(host);

    lab.write("ringway.toml", config(81));
    let (mut tap, mut failing) = handover::Tap::start(lab, lab.successor());
    let step = tap.hold_at("host");
    assert_eq!(host_state(host), running);
    tap.pass(step);
    drop(tap.hold_at("commit"));
    assert!(host_state(host).contains(". 81"));
    failing.kill();
    drop(tap);
    eventually_eq("the host's state", || host_state(host), running.clone());

    for flag in ["--instance other", "--mark-bits 0x700", "--route-table 7"] {
        lab.successor()
            .args(flag)
            .finish()
            .failure(1, &["needs a restart"]);
    }
    lab.write("ringway.toml", config(80));
    let mut new = lab.take_over(&mut old);
    assert_eq!(host_state(host), running);
    new.admin("cleanup --instance default")
        .failure(1, &["running"]);

    lab.write("ringway.toml", Service::tcp([unused()]).to_string());
    let mut plain = lab.take_over(&mut new);
    eventually("notrack is gone", || !host_state(host).contains("notrack"));
    plain.signal(Signal::TERM);
    plain.finish().success();
    assert_eq!(host_state(host), before);
}
