//! The backend sees the client's own address.

use super::*;

const TRANSPARENT: &str = "mode = \"transparent\"";

#[apply(both_engines)]
fn the_backend_sees_the_client_in_both_protocols_and_families(lab: &Lab) {
    let host = lab.host();
    let (clients, front) = host.add_neighbour();
    let (backends, back) = host.add_neighbour();
    host.sysctl("net.ipv4.conf.all.src_valid_mark", "1");
    host.sysctl("net.ipv4.conf.all.rp_filter", "1");
    let tcp = backends.enter(|| back.far.map(|ip| Backend::at(at(ip, 80))));
    let udp = backends.enter(|| back.far.map(|ip| Udp::at(at(ip, 80))));
    // One pool of both families, of which each client can use one.
    let service = Service::tcp_and_udp(&tcp).on(":80").listener(TRANSPARENT);
    for notrack in [false, true] {
        let ringway = lab.start(format!("notrack = {notrack}\n{service}"));
        if notrack {
            drop_invalid(host);
        }
        let mut open = Vec::new();
        for family in [0, 0, 1, 1] {
            let to = at(front.near[family], 80);
            let from = front.far[family];
            let (client, server) = clients.enter(|| tcp[family].connect(to));
            assert_eq!(server.peer().ip(), from);
            client.stream_to(&server, MIB);
            server.stream_to(&client, MIB);
            open.push((client, server));

            let client = clients.enter(|| Udp::client(from));
            let seen = client.reach(to, &udp[family]);
            assert_eq!(seen.ip(), from);
            // The second reply is cut into fragments.
            for reply in [noise(0, 100), noise(0, 5000)] {
                udp[family].send(seen, reply);
                assert_eq!(client.expect(reply), to);
            }
        }
        assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
        assert!(!notrack || tracked(host).is_empty(), "{:?}", tracked(host));

        ringway.reload(format!("notrack = {notrack}\n{}", Service::tcp(&tcp)));
        for (client, server) in &open {
            server.stream_to(client, KIB);
        }
    }
}

#[apply(both_engines)]
fn icmp_errors_reach_a_socket_that_poses_as_the_client(lab: &Lab) {
    let host = lab.host();
    let (clients, front) = host.add_neighbour();
    let (router, near) = host.add_neighbour();
    let (backends, far) = router.add_neighbour();
    forward(&router);
    route(host, far.far, near.far);
    host.run("ethtool", &format!("-K {} tx off", near.device));
    router.ip(&format!("link set {} mtu 1280", far.device));
    let servers = backends.enter(|| far.far.map(|ip| Backend::at(at(ip, 80))));
    let _ringway = lab.start(Service::tcp(&servers).on(":80").listener(TRANSPARENT));
    for family in FAMILIES {
        let (client, server) =
            clients.enter(|| servers[family].connect(at(front.near[family], 80)));
        client.stream_to(&server, MIB);
    }
}

#[apply(one_engine)]
fn the_documented_rules_bring_replies_back(lab: &Lab) {
    let host = lab.host();
    let (clients, front) = host.add_neighbour();
    let (backends, back) = host.add_neighbour();
    let shortcut = backends.link_to(&clients);
    route(&backends, front.far, shortcut.far);
    let remote = backends.enter(|| Backend::at(at(back.far[0], 8080)));
    let local = Backend::at(at(back.near[0], 8081));
    let service = |name, port, backend| {
        let service = Service::tcp([backend]).named(name).on(format!(":{port}"));
        service
            .listener(TRANSPARENT)
            .pool("connect_timeout = \"300ms\"")
    };
    let ringway = lab.start(format!(
        "{}{}",
        service("a", 80, &remote),
        service("b", 81, &local)
    ));
    let to = |port| at(front.near[0], port);
    clients.enter(|| Conn::expect_turned_away(None, to(80)));
    ringway.expect_errors("no_backend", 1);

    backends.ip("rule add sport 8080 lookup 100");
    backends.ip(&format!("route add default via {} table 100", back.near[0]));
    host.ip("rule add iif lo sport 8081 lookup 212");
    for (port, backend) in [(80, &remote), (81, &local)] {
        let (client, server) = clients.enter(|| backend.connect(to(port)));
        assert_eq!(server.peer().ip(), front.far[0]);
        server.stream_to(&client, MIB);
    }
}

#[apply(one_engine)]
fn a_client_that_no_reply_could_reach_is_dialled_for_from_our_address(lab: &Lab) {
    let (backends, back) = lab.host().add_neighbour();
    let backend = backends.enter(|| Backend::at(at(back.far[0], 80)));
    let _ringway = lab.start(Service::tcp([&backend]).on(":80").listener(TRANSPARENT));
    let on_loopback = backend.connect(addr("127.0.0.1:80"));
    let on_the_backend = backends.enter(|| backend.connect(at(back.near[0], 80)));
    for (client, server) in [on_loopback, on_the_backend] {
        assert_eq!(server.peer().ip(), back.near[0]);
        server.stream_to(&client, KIB);
    }
}

#[apply(one_engine)]
fn a_pool_of_the_other_family_is_refused(lab: &Lab) {
    let service = Service::tcp([unused6()]).listener(TRANSPARENT);
    lab.check(service.to_string())
        .failure(2, &["family", "transparent"]);
}

#[apply(both_engines)]
fn connections_and_flows_outlive_takeovers_even_by_a_process_without_the_mode(lab: &Lab) {
    let host = lab.host();
    let (clients, front) = host.add_neighbour();
    let (backends, back) = host.add_neighbour();
    let address = at(back.far[0], 80);
    let (tcp, udp) = backends.enter(|| (Backend::at(address), Udp::at(address)));
    let service = Service::tcp_and_udp([address]).on(":80");
    let transparent = service.clone().listener(TRANSPARENT);
    let mut ringway = lab.start(format!("notrack = true\n{transparent}"));
    drop_invalid(host);
    let to = at(front.near[0], 80);
    let ((client, server), flow) = clients.enter(|| (tcp.connect(to), Udp::client(front.far[0])));
    let source = flow.reach(to, &udp);

    for service in [transparent, service] {
        lab.write("ringway.toml", format!("notrack = true\n{service}"));
        ringway = lab.take_over(&mut ringway);
        server.stream_to(&client, MIB);
        assert_eq!(udp.reach(source, &flow), to);
        assert_eq!(tracked(host), [""; 0]);
    }
}
