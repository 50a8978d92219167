//! `ringway doctor`.

use rustix::process::Resource;

use super::*;

/// Asserts that a warning has all of `words`, in its own line or in the fix that must follow it.
#[track_caller]
fn expect_warning(report: &str, words: &[&str]) {
    let lines: Vec<_> = report.lines().collect();
    let matches = |pair: &[&str]| {
        let text = pair.concat();
        text.starts_with("warn")
            && pair[1].contains("fix: ")
            && words.iter().all(|w| text.contains(w))
    };
    assert!(lines.windows(2).any(matches), "no {words:?} in:\n{report}");
}

#[apply(one_engine)]
fn each_fault_is_found_with_its_fix_and_nothing_is_changed(lab: &Lab) {
    let host = lab.host();
    let (_neighbour, link) = host.add_neighbour();
    host.sysctl("net.ipv4.conf.all.rp_filter", "2");
    let report = lab.ringway("doctor").finish().success();
    for topic in ["ports", "rp_filter", "firewall", "capabilities"] {
        assert!(report.contains(&format!("ok   {topic}")), "{report}");
    }

    lab.launch(Service::tcp([unused()]))
        .args("--notrack")
        .start()
        .kill();
    host.sysctl("net.ipv4.conf.all.rp_filter", "0");
    host.sysctl(&format!("net.ipv4.conf.{}.rp_filter", link.device), "1");
    host.sysctl("net.ipv4.ip_local_port_range", "40000 40999");
    host.nft(
        "table ip kube-proxy { chain guard { ct state vmap { invalid : drop, new : accept }; }; }",
    );
    host.nft(
        "table inet wall { chain shut { type filter hook forward priority 0; policy drop; }; \
         chain ajar { type filter hook input priority 0; ct state established,untracked accept; drop; }; }",
    );
    let before = host_state(host);
    let doctor = lab
        .ringway("doctor")
        .refusing(Refusal::IoUring(libc::EPERM));
    let report = doctor
        .limit(Resource::Nofile, 1024, 1024)
        .finish()
        .success();
    for words in [
        &["io_uring", "seccomp", "io_uring_setup"][..],
        &["descriptors", "1024", "LimitNOFILE"],
        &["ports", "1000", "ip_local_port_range"],
        &["rp_filter", &link.device, "rp_filter=2"],
        &["invalid", "ip kube-proxy guard", "notrack"],
        &["drop in inet wall shut,", "service_path"],
        &["kube-proxy", "--cleanup"],
        &["ringway-default-notrack", "ringway cleanup"],
    ] {
        expect_warning(&report, words);
    }
    assert!(report.contains("entries in use"), "{report}");
    assert_eq!(host_state(host), before);

    let report = without_capabilities(|| lab.ringway("doctor").finish().success());
    expect_warning(&report, &["capabilities", "CAP_NET_ADMIN", "CAP_NET_RAW"]);
    expect_warning(&report, &["firewall", "not examined"]);
}

#[apply(one_engine)]
fn a_kubernetes_node_is_not_told_to_accept_untracked_packets(lab: &Lab) {
    let host = lab.host();
    host.nft(
        "table inet wall { chain shut { type filter hook input priority 0; policy drop; \
         ct state invalid drop; }; }",
    );
    let doctor = || lab.ringway("doctor").finish().success();
    let report = doctor();
    expect_warning(
        &report,
        &["drop in inet wall shut,", "ct state untracked accept"],
    );
    expect_warning(&report, &["invalid", "set notrack = true"]);

    for (table, chain) in [
        ("ip mangle", "KUBE-KUBELET-CANARY"),
        ("ip kube-proxy", "services"),
        ("inet ringway-node-services", "refuse"),
    ] {
        host.nft(&format!("add table {table}; add chain {table} {chain}"));
        let report = doctor();
        expect_warning(&report, &["drop in inet wall shut,", "service_path"]);
        expect_warning(&report, &["invalid", "past NetworkPolicy"]);
        for advice in ["untracked accept", "UNTRACKED"] {
            assert!(!report.contains(advice), "{report}");
        }
        host.nft(&format!("delete table {table}"));
    }
}
