//! With `ringway backend`, TCP connections outlive changes of the pool.

use std::time::Instant;

use super::*;

const VXLAN: &str = "encapsulation = \"vxlan\"";
/// Matches what peers send each other, apart from probes and their answers.
const OFFERS: &str = "udp dport 7248 udp length > 62";

fn open_many(site: &Site, count: usize) -> Vec<(Conn, usize)> {
    (0..count).map(|n| site.open(n % 2)).collect()
}

#[track_caller]
fn ping_all(conns: &[(Conn, usize)]) {
    for (conn, _) in conns {
        conn.ping();
    }
}

/// The backends' addresses of one family, beyond the router.
fn peers(site: &Site, family: usize) -> Vec<IpAddr> {
    let nodes = site.backends.iter();
    nodes.map(|node| node.routed.far[family]).collect()
}

/// A pool of one backend, which gets every packet.
fn only(site: &Site, backend: usize) -> String {
    site.config([site.backends[backend].direct.far[0]], "", "")
}

/// Starts to count the packets that a backend offers or returns to its peers.
fn count_offers(node: &Node) -> impl Fn() -> u64 {
    node.host.nft(&format!(
        "table inet offers {{ counter sent {{}}; chain c {{ type filter hook output priority 0; {OFFERS} counter name sent; }}; }}"
    ));
    || {
        let counter = node.host.nft("list counter inet offers sent");
        let mut words = counter.split_whitespace().skip_while(|it| *it != "packets");
        words.nth(1).unwrap().parse().unwrap()
    }
}

#[apply(one_engine)]
fn none_of_200_connections_behind_two_balancers_breaks(lab: &Lab) {
    let site = Site::bare(lab, 4);
    let (second_host, _) = site.add_balancer();
    let all = site.routed();
    let flags = "--encapsulation vxlan";
    let _backends = site.start_backends(lab, &peers(&site, 0)[..3], flags);
    let config = |backends: &[IpAddr]| site.config(backends.to_vec(), "", VXLAN);
    let mut first = lab.start(config(&all[..3]));
    lab.write("second.toml", config(&all[..3]));
    let to_second = |command: &str| lab.ringway(command).args("--admin-socket second.sock");
    let run_second = || to_second("run --config second.toml --fast-path=false").workers(1);
    let mut second = second_host.enter(|| run_second().start());
    let mut conns = open_many(&site, 200);
    eventually("each balancer has its share", || {
        first.metric(FAST) > 100 && second_host.enter(|| second.metric(TUN)) > 100
    });

    // The first three are not told of the fourth, and the balancers learn of it one at a time.
    let command = Site::backend_command(lab, &peers(&site, 0)).args(flags);
    let _fourth = site.backends[3].host.enter(|| command.start());
    let offered = count_offers(&site.backends[3]);
    first.reload(config(&all));
    ping_all(&conns);
    lab.write("second.toml", config(&all));
    to_second("reload").finish().success();
    ping_all(&conns);
    assert!(offered() > 30);
    conns.extend(open_many(&site, 60));
    assert!(conns.iter().any(|(_, backend)| *backend == 3));

    // Neither balancer remembers the pool of three.
    first = lab.take_over(&mut first);
    second.kill();
    let _second = second_host.enter(|| run_second().start());
    for change in [
        format!("drain web {}", all[0]),
        format!("weight web {} 5", all[1]),
        format!("drain web {}", all[3]),
        format!("resume web {}", all[0]),
    ] {
        first.admin(&change).success();
        ping_all(&conns);
        to_second(&change).finish().success();
        ping_all(&conns);
    }
    first.reload(config(&all[2..3]));
    ping_all(&conns);
}

#[apply(one_engine)]
fn a_moved_connection_carries_full_segments_and_hears_of_a_narrow_path(lab: &Lab) {
    let site = Site::bare(lab, 3);
    for node in &site.backends {
        drop_invalid(&node.host);
        node.host.sysctl("net.ipv4.conf.all.rp_filter", "1");
    }
    let ringway = lab.start(only(&site, 2));
    let returned = count_offers(&site.backends[1]);
    let move_and_stream = |peer_family, len| {
        let _backends = site.start_backends(lab, &peers(&site, peer_family), "");
        ringway.reload(only(&site, 2));
        let conns = open_many(&site, 2);
        ringway.reload(only(&site, 0));
        for (conn, _) in &conns {
            conn.stream_to(conn, len);
        }
        // Once the socket is found, the backend in between is asked no more.
        assert!((2..100).contains(&returned()));
    };
    move_and_stream(0, 8 * MIB);

    site.switch_offloads_off(lab.host());
    let device = &site.access.device;
    for client in site.access.far {
        let route = format!("route add {client} dev {device} mtu lock 1280");
        site.router.ip(&route);
    }
    move_and_stream(1, MIB);
    assert!(ringway.metric(TUN) >= 2);
}

#[apply(one_engine)]
fn backends_that_name_only_a_third_find_each_other(lab: &Lab) {
    let site = Site::bare(lab, 3);
    let all = peers(&site, 0);
    let allowed = Vec::from_iter(all.iter().map(IpAddr::to_string)).join(",");
    let flags = format!("--allow-peers {allowed}");
    let backends = Vec::from_iter(site.backends.iter().map(|node| {
        let command = Site::backend_command(lab, &all[..1]).args(&flags);
        node.host.enter(|| command.start())
    }));
    let ringway = lab.start(only(&site, 1));
    let conns = open_many(&site, 2);
    backends[2].expect_log(&["peer is up", &all[1].to_string()]);
    ringway.reload(only(&site, 2));
    ping_all(&conns);
}

#[apply(one_engine)]
fn the_fragments_of_a_segment_follow_the_first(lab: &Lab) {
    let site = Site::bare(lab, 3);
    let _backends = site.start_backends(lab, &peers(&site, 0), "");
    site.switch_offloads_off(lab.host());
    site.clients.sysctl("net.ipv4.ip_no_pmtu_disc", "1");
    let (vip, balancer) = (FRONTS[0], site.uplink.near[0]);
    let route = format!("route replace {vip} via {balancer} mtu lock 1000");
    site.router.ip(&route);
    let ringway = lab.start(only(&site, 2));
    let (conn, _) = site.open(0);
    ringway.reload(only(&site, 0));
    conn.stream_to(&conn, 64 * KIB);
    assert!(site.backends[2].host.counter("IpReasmOKs") > 30);
}

#[apply(one_engine)]
fn a_handshake_ends_where_it_began_with_or_without_a_cookie(lab: &Lab) {
    let site = Site::bare(lab, 2);
    let _backends = site.start_backends(lab, &peers(&site, 0), "");
    let ringway = lab.start(only(&site, 0));
    let old = &site.backends[0].host;
    for (syncookies, cookies) in [("0", 0), ("2", 2)] {
        old.sysctl("net.ipv4.tcp_syncookies", syncookies);
        ringway.reload(only(&site, 0));
        site.router.nft("table inet t { chain c { type filter hook forward priority 0; tcp dport 80 tcp flags & syn == 0 drop; }; }");
        let conns = FAMILIES.map(|family| site.clients.enter(|| Conn::open(front(family, 80))));
        ringway.reload(only(&site, 1));
        site.router.nft("delete table inet t");
        for conn in &conns {
            conn.send("?");
            assert!(conn.read_line().starts_with("0 "));
            conn.expect("?");
        }
        assert_eq!(old.counter("TcpExtSyncookiesRecv"), cookies);
    }

    // A backend knows its own cookies, and asks no peer about them.
    ringway.reload(only(&site, 0));
    site.backends[1].host.drop_packets(OFFERS);
    ping_all(&open_many(&site, 2));
}

#[apply(one_engine)]
fn time_wait_hides_no_live_connection_and_gets_its_last_fin(lab: &Lab) {
    let site = Site::bare(lab, 3);
    let _backends = site.start_backends(lab, &peers(&site, 0), "");
    let listen = |node: &Node| {
        node.tcp[0].stop();
        node.host.enter(|| Backend::at(front(0, 80)))
    };
    let servers = Vec::from_iter(site.backends.iter().map(listen));
    let ringway = lab.start(only(&site, 0));
    let connect = |backend: usize| {
        ringway.reload(only(&site, backend));
        let from = Some(at(site.access.far[0], 20_000));
        let client = site.clients.enter(|| Conn::try_open(from, front(0, 80)));
        (client.unwrap(), servers[backend].accept())
    };
    let expect_state = |host: &Host, state: &str| {
        let sockets = || host.run("ss", "-Htan ( sport = 20000 or dport = 20000 )");
        let first_word = || sockets().split(' ').next().unwrap().to_owned();
        eventually_eq("the socket's state", first_word, state);
    };

    // The server closes, and the client's FIN goes to another backend.
    let (client, server) = connect(0);
    drop(server);
    client.expect_eof();
    expect_state(&site.backends[0].host, "FIN-WAIT-2");
    ringway.reload(only(&site, 2));
    drop(client);
    expect_state(&site.backends[0].host, "TIME-WAIT");
    expect_state(&site.clients, "");

    // The same ports are used again. The old socket is met first on a peer, and then at home.
    let (client, server) = connect(1);
    client.pair_with(&server);
    for backend in [2, 0] {
        ringway.reload(only(&site, backend));
        client.stream_to(&server, KIB);
    }
    client.finish();
    server.expect_eof();
    expect_state(&site.backends[0].host, "TIME-WAIT");
}

#[apply(one_engine)]
fn what_a_client_sends_after_a_close_needs_no_search(lab: &Lab) {
    let site = Site::bare(lab, 2);
    let _backends = site.start_backends(lab, &peers(&site, 0), "");
    let _ringway = lab.start(only(&site, 0));
    site.backends[1].host.drop_packets(OFFERS);
    let node = &site.backends[0];
    for family in FAMILIES {
        node.tcp[family].stop();
        let backend = node.host.enter(|| Backend::at(front(family, 80)));
        let (client, server) = site.clients.enter(|| backend.connect(backend.addr));
        drop(server);
        client.expect_eof();
        eventually("the server's socket is gone", || {
            node.host.run("ss", "-Htn state fin-wait-1").is_empty()
        });
        client.send("goodbye");
        eventually("the client is reset", || {
            client.socket().take_error().unwrap().is_some()
        });
    }
}

#[apply(one_engine)]
fn a_dead_backend_loses_its_own_connections_and_no_others(lab: &Lab) {
    let site = Site::bare(lab, 3);
    let backends = site.start_backends(lab, &peers(&site, 0), "");
    let ringway = lab.start(only(&site, 0));
    let lost = open_many(&site, 2);
    ringway.reload(only(&site, 1));
    let kept = open_many(&site, 2);

    let Node { host, routed, .. } = &site.backends[0];
    host.ip(&format!("link set {} down", routed.device));
    let died = Instant::now();
    ringway.reload(only(&site, 2));
    ping_all(&kept);
    backends[2].expect_log(&["WARN", "does not answer", &routed.far[0].to_string()]);
    assert!(died.elapsed() > secs(4));
    for (conn, _) in &lost {
        conn.send("?");
        conn.expect_reset();
    }
    ping_all(&kept);
}

#[apply(one_engine)]
fn in_a_mixed_pool_only_connections_that_meet_a_plain_backend_break(lab: &Lab) {
    let site = Site::bare(lab, 3);
    let plain = &site.backends[2];
    plain.set_up_by_hand();
    let _backends = site.start_backends(lab, &peers(&site, 0)[..2], "");
    let all = Vec::from_iter(site.on_link());
    let ringway = lab.start(site.config(all.clone(), "", ""));
    let flows = Vec::from_iter((0..30).map(|n| (site.udp_client(n % 2), front(n % 2, 80))));
    let answers = tally(flows.iter().map(|(udp, to)| udp.ask(*to)));
    assert_eq!(answers.split(' ').count(), 3, "{answers}");
    let conns = open_many(&site, 80);
    ping_all(&conns);

    ringway.admin(&format!("drain web {}", all[0])).success();
    let (mut kept, mut reset) = (0, 0);
    for (conn, _) in conns.iter().filter(|(_, backend)| *backend == 0) {
        conn.send("?\n");
        match conn.try_read_line() {
            Ok(_) => kept += 1,
            Err(_) => reset += 1,
        }
    }
    assert!(kept > 0 && reset > 0, "{kept} kept, {reset} reset");
    assert_eq!(plain.host.counter("TcpOutRsts"), reset);
}
