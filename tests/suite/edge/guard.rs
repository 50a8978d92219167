//! The guard of an address that a file announces. `on_nodes` has it in Kubernetes.

use ringway_tests::kube::serve_as_pod;
use ringway_tests::*;

use super::cluster::{scan, wildcard_daemon};

const VIPS: [&str; 2] = ["203.0.113.10", "2001:db8:1::10"];

#[apply(one_engine)]
fn it_is_opt_in_and_outlasts_a_crash(lab: &Lab) {
    let host = lab.host();
    let (client, link) = host.add_neighbour();
    let backend = serve_as_pod(host, "pod".into(), unused());
    let _sshd = wildcard_daemon(host, 22);
    let file = |settings: &str| {
        format!(
            "announce = 'l2'\nannounce_interface = '{}'\n{settings}
             [listener.web]
             listen = ['{}:80', '[{}]:80']
             to = '{}'",
            link.device, VIPS[0], VIPS[1], backend.addr
        )
    };
    let expect = |expected: &[&str]| {
        for vip in VIPS {
            eventually_eq(vip, || scan(&client, ip(vip), &[22, 80]), expected);
        }
    };
    let everything = ["Tcp/22 host", "Tcp/80 pod"];
    let mut ringway = lab.start(file(""));
    expect(&everything);
    ringway.kill();

    let mut ringway = lab.start(file("announce_guard = true"));
    expect(&["Tcp/80 pod"]);
    ringway.kill();
    // The address is made to stay, so that only the guard can close its ports.
    host.add_address(VIPS[0]);
    let mut usurper = None;
    eventually("the port is free", || {
        usurper = std::net::TcpListener::bind("[::]:80").ok();
        usurper.is_some()
    });
    for port in [22, 80] {
        let front = std::net::SocketAddr::new(ip(VIPS[0]), port);
        let connected = client.enter(|| std::net::TcpStream::connect_timeout(&front, millis(300)));
        assert!(connected.is_err(), "{front}");
    }
    drop(usurper);
    host.ip(&format!("address delete {} dev lo", VIPS[0]));

    let mut ringway = lab.start(file("announce_guard = true"));
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    assert_eq!(host.nft("list tables"), "");

    let broken = lab.write(
        "broken/nft",
        "#!/bin/sh\necho 'no nftables here' >&2\nexit 1\n",
    );
    lab.run("chmod", "+x broken/nft").success();
    let launch = lab.launch(file("announce_guard = true"));
    let ringway = launch.env("PATH", broken.parent().unwrap()).start();
    ringway.expect_log(&["cannot filter", "no nftables here"]);
    expect(&everything);
}

#[apply(one_engine)]
fn the_hosts_own_address_is_never_filtered(lab: &Lab) {
    let host = lab.host();
    let (client, link) = host.add_neighbour();
    let backend = serve_as_pod(host, "pod".into(), unused());
    let _sshd = wildcard_daemon(host, 22);
    let own = link.near[0];
    for announce in [
        format!("announce = 'l2'\nannounce_interface = '{}'", link.device),
        "announce = 'route'".to_owned(),
    ] {
        let mut ringway = lab.start(format!(
            "{announce}
             announce_guard = true
             [listener.web]
             listen = ['{own}:80', '{}:80']
             to = '{}'",
            VIPS[0], backend.addr
        ));
        ringway.expect_log(&["other ports stay open"]);
        let ports = |ip| scan(&client, ip, &[22, 80]);
        eventually_eq("the VIP", || ports(ip(VIPS[0])), ["Tcp/80 pod"]);
        assert_eq!(ports(own), ["Tcp/22 host", "Udp/22 host", "Tcp/80 pod"]);
        ringway.kill();
        assert_eq!(ports(own), ["Tcp/22 host", "Udp/22 host"]);
    }
}
