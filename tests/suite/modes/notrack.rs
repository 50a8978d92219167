//! Asymmetric paths, and staying out of conntrack.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;

const NOTRACK: &str = "notrack = true\n";

#[apply(both_engines)]
fn asymmetric_paths_break_dnat_and_not_ringway(lab: &Lab) {
    let host = lab.host();
    let (clients, front) = host.add_neighbour();
    let (backends, back) = host.add_neighbour();
    let vips = [ip("192.0.2.1"), ip("2001:db8::1")];
    let servers = backends.enter(|| back.far.map(|ip| Server::echo_at(at(ip, 80))));
    let _udp = backends.enter(|| back.far.map(|ip| UdpServer::echo_at(at(ip, 80))));
    for host in [host, &clients, &backends] {
        host.sysctl("net.ipv4.conf.all.rp_filter", "2");
    }
    forward(host);
    drop_invalid(host);
    host.nft(&format!(
        "table ip dnat_to {{ chain c {{ type nat hook prerouting priority -100; ip daddr {} dnat to {}; }}; }}",
        vips[0], back.far[0]
    ));
    route(host, vips, back.far);
    let transfers = || {
        let mut stream = TcpStream::connect_timeout(&at(vips[0], 80), secs(1))?;
        stream.set_read_timeout(Some(secs(1)))?;
        stream.write_all(noise(0, 32 * KIB))?;
        stream.read_exact(&mut [0; 32 * KIB])
    };
    clients.enter(transfers).expect("DNAT on a symmetric path");

    // Replies now skip the host. They even have the right source, so only conntrack is to blame.
    let shortcut = backends.link_to(&clients);
    route(&backends, front.far, shortcut.far);
    backends.nft(&format!(
        "table ip undo {{ chain c {{ type filter hook postrouting priority 0; ip daddr {} ip saddr set {}; }}; }}",
        front.far[0], vips[0]
    ));
    clients
        .enter(transfers)
        .expect_err("DNAT on an asymmetric path");
    let invalid = || host.nft("list chain inet firewall forward");
    assert!(!invalid().contains("packets 0"), "{}", invalid());

    // The client's and the backend's connection each leave by one link and come back by another.
    host.nft("delete table ip dnat_to");
    backends.nft("delete table ip undo");
    route(host, front.far, host.link_to(&clients).far);
    route(&backends, back.near, host.link_to(&backends).near);
    for vip in &vips {
        host.add_address(&vip.to_string());
    }
    host.run("conntrack", "-F");
    for family in FAMILIES {
        let vip = at(vips[family], 80);
        let service = Service::tcp_and_udp([&servers[family]]).on(vip);
        let _ringway = lab.start(format!("{NOTRACK}{}", service.pool("health = \"tcp\"")));
        let client = clients.enter(|| Conn::open_from(front.far[family], vip));
        client.stream_to(&client, 8 * MIB);
        clients.enter(|| Udp::client(front.far[family])).ping(vip);
        assert_eq!(tracked(host), [""; 0]);
        client.finish();
        client.expect_eof();
        host.run("conntrack", "-F");
    }
}

#[apply(both_engines)]
fn a_wildcard_is_untracked_for_every_client_and_across_reloads(lab: &Lab) {
    let host = lab.host();
    let (clients, front) = host.add_neighbour();
    let (backends, back) = host.add_neighbour();
    let server = backends.enter(|| Server::echo_at(at(back.far[0], 80)));
    drop_invalid(host);
    let config = |port| {
        format!(
            "{NOTRACK}{}",
            Service::tcp([&server]).on(format!(":{port}"))
        )
    };
    let ringway = lab.start(config(80));
    let mut open = Vec::new();
    for port in [80, 81] {
        ringway.reload(config(port));
        for to in front.near.map(|ip| at(ip, port)) {
            open.push(clients.enter(|| Conn::open(to)));
        }
        // These include the connections of the port that was removed.
        for conn in &open {
            conn.ping();
        }
        for to in front.near.map(|ip| at(ip, port)) {
            let local = Conn::open(to);
            local.ping();
            local.reset();
        }
        assert_eq!(tracked(host), [""; 0]);
    }
    assert!(!host.nft("list ruleset").contains(". 80"));
}

#[apply(one_engine)]
fn what_needs_nat_on_this_host_keeps_it(lab: &Lab) {
    let host = lab.host();
    let (clients, front) = host.add_neighbour();
    let (backends, back) = host.add_neighbour();
    let server = backends.enter(|| Backend::at(at(back.far[0], 80)));
    forward(host);
    drop_invalid(host);
    host.ip(&format!("route add default via {}", back.far[0]));
    let node_port = at(back.near[0], 30080);
    let cluster_ip = addr("10.96.0.1:30080");
    host.nft(&format!(
        "table ip services {{ \
           chain out {{ type nat hook output priority -100; tcp dport 30080 dnat to {server}; }}; \
           chain post {{ type nat hook postrouting priority 100; ip saddr {} masquerade; }}; }}",
        front.far[0]
    ));
    let services = [
        Service::tcp([node_port]).named("a").on(":80"),
        Service::tcp([cluster_ip])
            .named("b")
            .on(":81")
            .pool("conntrack = true"),
        Service::tcp([&server]).named("c").on(":82"),
    ];
    let _ringway = lab.start(format!(
        "{NOTRACK}{}{}{}",
        services[0], services[1], services[2]
    ));
    // The last target is traffic that the host only forwards, on the port of a wildcard listener.
    let targets = [80, 81, 82].map(|port| at(front.near[0], port));
    for to in targets.into_iter().chain([server.addr]) {
        let (client, accepted) = clients.enter(|| server.connect(to));
        accepted.stream_to(&client, MIB);
        assert_eq!(accepted.peer().ip(), back.near[0]);
    }
}

#[apply(one_engine)]
fn a_narrow_path_is_heard_of_in_spite_of_an_invalid_drop_rule(lab: &Lab) {
    let host = lab.host();
    let (router, near) = host.add_neighbour();
    let (clients, far) = router.add_neighbour();
    forward(&router);
    route(host, far.far, near.far);
    drop_invalid(host);
    host.run("ethtool", &format!("-K {} tx off", near.device));
    router.ip(&format!("link set {} mtu 1280", far.device));
    let server = Backend::new();
    let _ringway = lab.start(format!("{NOTRACK}{}", Service::tcp([&server]).on(":80")));
    for ip in near.near {
        let (client, accepted) = clients.enter(|| server.connect(at(ip, 80)));
        accepted.stream_to(&client, MIB);
    }
}

#[apply(one_engine)]
fn the_liberal_sysctl_is_set_only_when_asked(lab: &Lab) {
    drop_invalid(lab.host());
    let liberal = || std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal");
    for (setting, after) in [(false, "0\n"), (true, "1\n"), (false, "1\n")] {
        let flag = format!("--conntrack-tcp-be-liberal={setting}");
        let _ringway = lab.launch(Service::tcp([unused()])).args(&flag).start();
        assert_eq!(liberal().unwrap(), after);
    }
}
