//! `ringway backend` as a process: its host state, its restarts, its peers and its errors.

use super::*;

/// What `ringway backend` may change on a host.
fn backend_state(host: &Host) -> String {
    let sysctls = host.run(
        "grep",
        "-r . /proc/sys/net/ipv4/conf/all --include=arp_* --include=rp_filter",
    );
    format!("{}{}{sysctls}", host_state(host), host.run("tc", "qdisc"))
}

#[apply(one_engine)]
fn a_restart_or_a_crash_breaks_no_connection(lab: &Lab) {
    let site = Site::bare(lab, 2);
    let peers = Vec::from_iter(site.backends.iter().map(|node| node.routed.far[0]));
    let flags = "--encapsulation vxlan";
    let mut backends = site.start_backends(lab, &peers, flags);
    let only = |n: usize| site.config([peers[n]], "", "encapsulation = 'vxlan'");
    let ringway = lab.start(only(0));
    let mut conns = Vec::from(FAMILIES.map(|family| site.open(family).0));
    ringway.reload(only(1));
    conns.extend(FAMILIES.map(|family| site.open(family).0));

    for (n, signal) in [(0, Signal::TERM), (1, Signal::TERM), (1, Signal::KILL)] {
        backends[n].signal(signal);
        backends[n].finish();
        conns.iter().for_each(|conn| conn.send("?"));
        // The second backend names only itself now, and must wait to be found.
        let command = Site::backend_command(lab, &peers[n..]).args(flags);
        backends[n] = site.backends[n].host.enter(|| command.spawn());
        for conn in &conns {
            conn.expect("?");
        }
        while !backends[n].log().contains("peer is up") {
            conns.iter().for_each(Conn::ping);
        }
    }

    // The programs need no process.
    backends[1].expect_log(&["ready"]);
    backends.iter_mut().for_each(|backend| backend.kill());
    conns.iter().for_each(Conn::ping);
    assert_eq!(site.open(0).1, 1);
}

#[apply(one_engine)]
fn its_host_state_is_repaired_adopted_and_removed(lab: &Lab) {
    lab.needs_offload();
    let host = lab.host();
    let _neighbour = host.add_neighbour();
    for (key, value) in [
        ("arp_ignore", "0"),
        ("arp_announce", "1"),
        ("rp_filter", "1"),
    ] {
        host.sysctl(&format!("net.ipv4.conf.all.{key}"), value);
    }
    let before = backend_state(host);
    let start = |flags: &str| lab.ringway("backend").args(flags).start();
    let has = |text: &str| backend_state(host).contains(text);

    let mut backend = start("--vip 192.0.2.1,2001:db8::1 --encapsulation vxlan");
    backend.expect_log(&["WARN", "--peers"]);
    assert!(has("arp_ignore:1") && has("arp_announce:2") && has("rp_filter:1"));
    lab.ringway("backend --vip 192.0.2.1")
        .finish()
        .failure(1, &["another Ringway"]);
    let report = lab.ringway("cleanup").finish().success();
    assert_eq!(report, "left instance \"backend\" alone: it is running\n");
    assert!(!lab.ringway("doctor").finish().success().contains("killed"));
    host.ip("link del rwp-backend");
    eventually("the VIP is back", || has("192.0.2.1 dev rwp-backend"));
    backend.kill();

    // A start that fails leaves what the killed process had.
    let taken = std::net::UdpSocket::bind("0.0.0.0:7300").unwrap();
    let refused = lab.ringway("backend --vip 192.0.2.1 --peer-port 7300");
    refused.finish().failure(1, &["7300 is in use"]);
    assert!(has("192.0.2.1 dev rwp-backend"));
    drop(taken);

    host.ip("address add 192.0.2.2/32 dev lo");
    backend = start("--vip 192.0.2.2");
    backend.expect_log(&["WARN", "192.0.2.2 is also on lo"]);
    host.ip("address del 192.0.2.2/32 dev lo");
    assert!(has("192.0.2.2") && has("rp_filter:2"));
    assert!(!has("192.0.2.1") && !has("2001:db8::1") && !has("rw4"));
    backend.signal(Signal::HUP);
    backend.signal(Signal::TERM);
    backend.finish().success();
    assert_eq!(backend_state(host), before);

    start("--vip 192.0.2.1").kill();
    assert!(
        lab.ringway("doctor")
            .finish()
            .success()
            .contains("rwp-backend")
    );
    lab.ringway("cleanup").finish().success();
    assert_eq!(backend_state(host), before);
}

#[apply(one_engine)]
fn only_a_named_or_allowed_host_is_answered(lab: &Lab) {
    lab.needs_offload();
    let host = lab.host();
    let [(named, to_named), (stranger, to_stranger)] = [(); 2].map(|()| host.add_neighbour());
    lab.write("hosts", format!("{} pool.test\n", to_named.far[0]));
    lab.mount("--bind hosts /etc/hosts");
    let start = |on: &Host, peers: &dyn std::fmt::Display| {
        let command = lab.ringway("backend").env("RINGWAY_VIP", FRONTS[0]);
        on.enter(|| command.args(&format!("--peers {peers}")).spawn())
    };
    let backend = start(host, &"pool.test");
    backend.expect_log(&["set a sysctl"]);
    let welcome = start(&named, &to_named.near[0]);
    let refused = start(&stranger, &to_stranger.near[0]);
    welcome.expect_log(&["peer is up"]);
    backend.expect_log(&["peer is up", &to_named.far[0].to_string()]);
    backend.expect_log(&["WARN", &to_stranger.far[0].to_string(), "--allow-peers"]);
    refused.expect_log(&["ready", "peers=0", "silent=1"]);
    assert_eq!(stranger.counter("UdpInDatagrams"), 0);
}

#[apply(one_engine)]
fn what_it_lacks_or_cannot_do_is_named(lab: &Lab) {
    let run = |flags: &str| lab.ringway("backend").args(flags).finish();
    run("").failure(2, &["--vip"]);
    run("--vip 127.0.0.1").failure(2, &["--vip", "cannot be a VIP"]);
    let with_vip = |flags: &str| run(&format!("--vip 192.0.2.1 {flags}"));
    for (flags, way_out) in [
        ("--peers 10.0.0.0/24", "--allow-peers"),
        ("--peers 10.0.0.1:80", "no port"),
        ("--peers 10.0.0.300", "neither"),
        ("--peers 192.0.2.1", "own address"),
        ("--vxlan-id 7", "--encapsulation vxlan"),
        ("--encapsulation vxlan --peer-port 4789", "choose another"),
    ] {
        with_vip(flags).failure(2, &[way_out]);
    }

    lab.needs_offload();
    let host = lab.host();
    host.ip("link add lb type vxlan id 1 dstport 4789 nolearning");
    let before = backend_state(host);
    without_capabilities(|| with_vip("")).failure(1, &["CAP_BPF", "CAP_NET_ADMIN"]);
    with_vip("--encapsulation vxlan").failure(1, &["another VXLAN device"]);
    let _taken = std::net::UdpSocket::bind("0.0.0.0:7248").unwrap();
    with_vip("").failure(1, &["7248", "--peer-port"]);
    assert_eq!(backend_state(host), before);
}
