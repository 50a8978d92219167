//! Packets pass through to backends that hold the address, and replies go straight back.

mod backend_command;
mod changes;
mod repair;
mod site;

use self::site::{Node, Site};
use super::*;

const FRONTS: [&str; 2] = ["192.0.2.1", "2001:db8::1"];
const FAST: &str = "ringway_direct_packets_total{path=fast}";
const TUN: &str = "ringway_direct_packets_total{path=tun}";

fn front(family: usize, port: u16) -> SocketAddr {
    at(ip(FRONTS[family]), port)
}

fn received_bytes(host: &Host) -> u64 {
    let links: serde_json::Value = serde_json::from_str(&host.ip("-json -stats link")).unwrap();
    let links = links
        .as_array()
        .unwrap()
        .iter()
        .filter(|link| link["ifname"].as_str().unwrap().starts_with("veth"));
    links
        .map(|link| link["stats64"]["rx"]["bytes"].as_u64().unwrap())
        .sum()
}

#[apply(one_engine)]
fn both_paths_choose_alike_and_the_backend_sees_the_client(lab: &Lab) {
    let site = Site::new(lab, 3);
    drop_invalid(lab.host());
    for pool in ["", "balance = \"client_ip\""] {
        let config = site.config(site.on_link(), "", pool);
        let mut ringway = lab.start(&config);
        let slow_at_start = ringway.metric(TUN);
        let conns = [0, 1]
            .repeat(30)
            .into_iter()
            .map(|family| site.open(family));
        let conns: Vec<_> = conns.collect();
        let flows = [0, 1]
            .repeat(30)
            .into_iter()
            .map(|f| (site.udp_client(f), front(f, 80)));
        let flows: Vec<_> = flows.collect();
        let ask_all = || {
            flows
                .iter()
                .map(|(udp, to)| udp.ask(*to))
                .collect::<Vec<_>>()
        };
        let chosen = ask_all();
        let used = tally(chosen.clone()).split(' ').count();
        assert!(
            if pool.is_empty() {
                used == 3
            } else {
                used <= 2
            },
            "{chosen:?}"
        );
        eventually("the fast path has counted", || ringway.metric(FAST) >= 180);
        assert_eq!(ringway.metric(TUN), slow_at_start);
        assert!(ringway.metric("ringway_backend_bytes_total{direction=to_backend}") > 180 * 28);

        // The fast path outlives its process.
        ringway.kill();
        for (conn, _) in &conns {
            conn.ping();
        }
        let ringway = lab.launch(&config).args("--fast-path=false").start();
        for (conn, _) in &conns {
            conn.ping();
        }
        assert_eq!(ask_all(), chosen);
        eventually("the TUN path has counted", || ringway.metric(TUN) >= 120);
        assert_eq!(ringway.metric(FAST), 0);
        assert_eq!(tracked(lab.host()), [""; 0]);
    }
}

#[apply(one_engine)]
fn a_download_skips_the_balancer_and_an_upload_passes_with_offloads(lab: &Lab) {
    let site = Site::new(lab, 1);
    let node = &site.backends[0];
    for server in &node.tcp {
        server.stop();
    }
    let backends = node
        .host
        .enter(|| FAMILIES.map(|family| Backend::at(front(family, 80))));
    for flag in ["--fast-path=true", "--fast-path=false"] {
        let _ringway = lab
            .launch(site.config(site.on_link(), "", ""))
            .args(flag)
            .start();
        for backend in &backends {
            let (client, server) = site.clients.enter(|| backend.connect(backend.addr));
            let before = received_bytes(lab.host());
            server.stream_to(&client, 32 * MIB);
            let passed = received_bytes(lab.host()) - before;
            assert!(passed < MIB as u64, "{passed} bytes");
            client.stream_to(&server, 32 * MIB);
        }
    }
}

#[apply(one_engine)]
fn an_upload_survives_a_narrow_link_or_a_tunnel_without_offloads(lab: &Lab) {
    let host = lab.host();
    let site = Site::new(lab, 2);
    site.switch_offloads_off(host);
    drop_invalid(host);
    let tunnelled = site.config(site.through_tunnels(), "", "encapsulation = \"vxlan\"");
    for node in &site.backends {
        host.ip(&format!("link set {} mtu 1400", node.direct.device));
    }
    // Not even a fragment of an outer packet gets through.
    site.router.nft("table inet t { chain c { type filter hook forward priority 0; ip frag-off & 0x3fff != 0 drop; exthdr frag exists drop; }; }");
    for config in [tunnelled, site.config(site.on_link(), "", "")] {
        let mut ringway = lab.start(config);
        for (family, backend) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let mut conns = (0..100).map(|_| site.open(family));
            let (client, _) = conns.find(|(_, reached)| *reached == backend).unwrap();
            client.stream_to(&client, 2 * MIB);
        }
        eventually("the fast path has counted", || ringway.metric(FAST) > 0);
        assert!(!tracked(host).concat().contains("4789"));
        ringway.kill();
        site.clients.ip("-4 route flush cache");
        site.clients.ip("-6 route flush cache");
    }
}

#[apply(one_engine)]
fn offloads_cross_a_tunnel(lab: &Lab) {
    let site = Site::new(lab, 2);
    let _ringway = lab.start(site.config(site.through_tunnels(), "", "encapsulation = \"vxlan\""));
    for family in [0, 1].repeat(4) {
        let (client, _) = site.open(family);
        client.stream_to(&client, 4 * MIB);
    }
}

#[apply(one_engine)]
fn an_icmp_error_reaches_the_backend_whose_reply_was_too_big(lab: &Lab) {
    let site = Site::new(lab, 3);
    site.switch_offloads_off(lab.host());
    site.router.ip(&format!(
        "route add {} dev {} mtu lock 1280",
        site.access.far[0], site.access.device
    ));
    site.router.ip(&format!(
        "route add {} dev {} mtu lock 1280",
        site.access.far[1], site.access.device
    ));
    let ringway = lab.start(site.config(site.on_link(), "", ""));
    for family in [0, 1].repeat(5) {
        let (client, backend) = site.open(family);
        client.stream_to(&client, 256 * KIB);
        let forget = format!("-{} route flush cache", [4, 6][family]);
        site.backends[backend].host.ip(&forget);
    }
    assert!(ringway.metric(TUN) >= 10);
}

#[apply(one_engine)]
fn the_fragments_of_a_datagram_reach_one_backend(lab: &Lab) {
    let site = Site::new(lab, 3);
    let _ringway = lab.start(site.config(site.on_link(), "", ""));
    // With conntrack in use, the balancer reassembles the fragments and cuts them up again.
    for with_conntrack in [false, true] {
        if with_conntrack {
            drop_invalid(lab.host());
        }
        for family in FAMILIES {
            let ask = |_| {
                let client = site.udp_client(family);
                client.send(front(family, 80), noise(0, 6000));
                String::from_utf8(client.receive().0).unwrap()
            };
            assert!(tally((0..10).map(ask)).ends_with("=10"));
        }
    }
}

#[apply(one_engine)]
fn losing_one_of_two_balancers_behind_ecmp_breaks_no_connection(lab: &Lab) {
    let site = Site::new(lab, 3);
    let (second, link) = site.add_balancer();
    let mut backends = site.through_tunnels();
    let config =
        |backends: &[IpAddr]| site.config(backends.to_vec(), "", "encapsulation = \"vxlan\"");
    let mut first = lab.start(config(&backends));
    backends.reverse();
    let other = second.enter(|| {
        lab.launch(config(&backends))
            .args("--admin-socket off")
            .start()
    });

    let conns: Vec<_> = (0..200).map(|n| site.open(n % 2).0).collect();
    eventually("each balancer has its share", || {
        first.metric(FAST) > 100 && second.enter(|| other.metric(FAST)) > 100
    });
    route(&site.router, FRONTS.map(ip), link.far);
    first.signal(Signal::TERM);
    first.finish().success();
    for conn in &conns {
        conn.ping();
    }
}

#[apply(one_engine)]
fn checks_weights_and_reloads_move_only_the_flows_that_they_must(lab: &Lab) {
    let site = Site::new(lab, 4);
    let addresses: Vec<_> = site.on_link().collect();
    let checked = |(node, &ip): (&Node, _)| node.host.enter(|| Server::echo_at(at(ip, 81)));
    let checked: Vec<_> = site.backends.iter().zip(&addresses).map(checked).collect();
    let health = "health = { kind = \"tcp\", port = 81, interval = \"100ms\", fall = 1 }";
    let config = |count| site.config(addresses[..count].to_vec(), "", health);
    let ringway = lab.start(config(3));
    let flows: Vec<_> = (0..400)
        .map(|n| (site.udp_client(n % 2), front(n % 2, 80)))
        .collect();
    let ask_all = || {
        flows
            .iter()
            .map(|(udp, to)| udp.ask(*to))
            .collect::<Vec<_>>()
    };
    let count = |answers: &[String], name| answers.iter().filter(|a| *a == name).count();
    let three = ask_all();

    ringway.reload(config(4));
    eventually("the new backend is used", || count(&ask_all(), "3") > 0);
    let four = ask_all();
    let needless = three
        .iter()
        .zip(&four)
        .filter(|(old, new)| old != new && *new != "3");
    assert!(needless.count() < 8 && (60..140).contains(&count(&four, "3")));

    checked[3].stop();
    eventually_eq("the choices", ask_all, three);
    ringway
        .admin(&format!("drain web {}", addresses[0]))
        .success();
    assert_eq!(count(&ask_all(), "0"), 0);

    let plain = format!("\"{}\"", addresses[1]);
    ringway.reload(config(3).replace(&plain, &format!("{{ address = {plain}, weight = 4 }}")));
    assert!((280..360).contains(&count(&ask_all(), "1")));
}

#[apply(one_engine)]
fn a_backend_is_followed_to_a_new_ethernet_address(lab: &Lab) {
    let host = lab.host();
    let site = Site::new(lab, 1);
    let Node {
        host: backend,
        direct,
        ..
    } = &site.backends[0];
    for (key, value) in [
        ("base_reachable_time_ms", "200"),
        ("delay_first_probe_time", "0"),
        ("retrans_time_ms", "100"),
    ] {
        host.sysctl(&format!("net.ipv4.neigh.{}.{key}", direct.device), value);
    }
    let _ringway = lab.start(site.config(site.on_link(), "", ""));
    let client = site.udp_client(0);
    assert_eq!(client.ask(front(0, 80)), "0");
    backend.ip(&format!(
        "link set {} address 02:00:00:00:00:07",
        direct.device
    ));
    eventually("it answers again", || {
        client.try_ask(front(0, 80), millis(100)).is_some()
    });
}

#[apply(one_engine)]
fn what_is_not_forwarded_is_counted(lab: &Lab) {
    let site = Site::new(lab, 1);
    let rules = format!(
        "allow = [\"10.0.0.0/8\", \"10.0.0.0/16\", \"fd00::/8\"]\ndeny = \"{}\"",
        site.access.far[1]
    );
    let ringway = lab.start(site.config(site.on_link(), &rules, ""));
    let [allowed, denied] = FAMILIES.map(|family| site.udp_client(family));
    assert_eq!(allowed.ask(front(0, 80)), "0");
    denied.send(front(1, 80), "?");
    ringway.expect_drops("denied", 1);
    allowed.send(front(0, 81), "?");
    ringway.expect_metric("ringway_direct_packets_dropped_total{cause=no_listener}", 1);

    ringway.reload(site.config(site.on_link(), "allow = \"fd00::/8\"", ""));
    assert_eq!(denied.ask(front(1, 80)), "0");
    allowed.send(front(0, 80), "?");
    ringway.expect_drops("denied", 2);

    ringway.reload(site.config([site.backends[0].routed.far[0]], "", ""));
    ringway.expect_log(&["WARN", "encapsulation"]);
    allowed.send(front(0, 80), "?");
    ringway.expect_drops("unreachable", 1);
    ringway
        .admin(&format!("drain web {}", site.backends[0].routed.far[0]))
        .success();
    allowed.send(front(0, 80), "?");
    ringway.expect_drops("no_backend", 1);
}

#[apply(one_engine)]
fn its_devices_and_routes_are_adopted_and_removed(lab: &Lab) {
    let host = lab.host();
    let site = Site::new(lab, 2);
    let before = host_state(host);
    let config = site.config(site.through_tunnels(), "", "encapsulation = \"vxlan\"");
    let mut ringway = lab.start(&config);
    let lines = || host_state(host).lines().count();
    let running = lines();
    ringway.kill();
    ringway = lab.start(&config);
    assert_eq!(lines(), running);
    host.nft("flush ruleset");
    eventually_eq("the lines of host state", lines, running);
    site.open(0);
    ringway.kill();
    ringway.admin("cleanup").success();
    assert_eq!(host_state(host), before);

    ringway = lab.start(&config);
    ringway.reload(Service::tcp([unused()]));
    assert!(!host_state(host).contains(FRONTS[0]) && !host_state(host).contains("rw4"));
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    assert_eq!(host_state(host), before);
}

#[apply(one_engine)]
fn what_it_lacks_or_cannot_do_is_named(lab: &Lab) {
    let host = lab.host();
    let service = || {
        Service::tcp(["10.0.0.9"])
            .on(front(0, 80))
            .listener("mode = \"direct_return\"")
    };
    for (config, word) in [
        (service().listener("send_proxy = \"v2\""), "send_proxy"),
        (service().listener("max_connections = 5"), "max_connections"),
        (service().pool("balance = \"least_connections\""), "maglev"),
        (service().pool("slow_start = \"5s\""), "slow_start"),
        (service().to(["10.0.0.9:8080"]), "port"),
        (service().on(":80"), "address"),
        (
            Service::tcp([unused()]).pool("encapsulation = \"vxlan\""),
            "encapsulation",
        ),
    ] {
        lab.check(config.to_string())
            .failure(2, &["direct_return", word]);
    }
    assert!(
        lab.check(service().to_string())
            .success()
            .contains("\"maglev\"")
    );

    let start = || lab.launch(service()).finish();
    host.sysctl("net.ipv4.ip_forward", "0");
    start().failure(1, &["net.ipv4.ip_forward=1"]);
    forward(host);
    without_capabilities(start).failure(1, &["CAP_NET_ADMIN"]);
    rustix::thread::remove_capability_from_bounding_set(rustix::thread::CapabilitySet::NET_RAW)
        .unwrap();
    start().failure(1, &["CAP_NET_RAW"]);
    host.add_address(FRONTS[0]);
    start().failure(1, &["an address of this host"]);
}

#[apply(one_engine)]
fn takeovers_lose_no_packet_on_either_path(lab: &Lab) {
    let site = Site::new(lab, 2);
    drop_invalid(lab.host());
    let before = host_state(lab.host());
    let mut ringway = lab.start(site.config(site.on_link(), "", ""));
    let conns = FAMILIES.map(|family| site.open(family).0);
    let flows = FAMILIES.map(|family| (site.udp_client(family), front(family, 80)));
    let ask_all = || flows.each_ref().map(|(udp, to)| udp.ask(*to));
    let chosen = ask_all();

    for (fast_path, workers) in [(true, 3), (false, 2), (false, 1), (true, 4)] {
        let successor = lab.successor().workers(workers);
        let new = successor.args(&format!("--fast-path={fast_path}")).spawn();
        while ringway.is_running() {
            assert_eq!(ask_all(), chosen);
            for conn in &conns {
                conn.ping();
            }
            std::thread::sleep(millis(1));
        }
        ringway.finish().success();
        ringway = new;
        let count = || ringway.metric(if fast_path { FAST } else { TUN });
        let inherited = count();
        eventually("the new path has counted", || {
            ask_all() == chosen && count() > inherited
        });
    }
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    assert_eq!(host_state(lab.host()), before);
}

#[apply(one_engine)]
fn a_successor_with_fewer_workers_reads_every_queue_of_the_device(lab: &Lab) {
    let site = Site::new(lab, 1);
    let config = site.config(site.on_link(), "", "");
    let mut ringway = lab.start(format!("fast_path = false\n{config}"));
    // So many flows reach every queue, and fit in any one.
    let flows = Vec::from_iter((0..64).map(|_| site.udp_client(0)));
    let ask_all = || {
        flows.iter().for_each(|udp| udp.send(front(0, 80), "who?"));
        flows.iter().for_each(|udp| _ = udp.expect("0"));
    };
    flows[0].ask(front(0, 80));

    for workers in [1, 2, 1] {
        let new = lab.successor().workers(workers).spawn();
        while ringway.is_running() {
            ask_all();
        }
        ringway.finish().success();
        ringway = new;
        ask_all();
        let devices = lab.host().ip("-details link show type tun");
        assert!(devices.contains("numqueues 2 "), "{devices}");
    }
}
