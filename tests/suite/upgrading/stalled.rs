//! What the old process maintains while a successor hangs, and what it repairs after one has
//! failed.

use std::net::SocketAddr;
use std::time::Instant;

use ringway_tests::handover::Tap;
use ringway_tests::site::{ADDRESS_LIFETIME, ON_THE_LINK, Site, straight_to_the_pod};
use ringway_tests::*;

const SERVES_ON: &str = "the old one serves on";

#[apply(one_engine)]
fn an_l2_address_is_renewed_while_a_successor_hangs(lab: &Lab) {
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    let old = site.start_edge(0, &format!("{ON_THE_LINK} --admin-socket admin.sock"));
    let (_service, fronts) = straight_to_the_pod(site, api);
    for front in fronts {
        site.expect_holder(front, 0);
    }
    let clients = fronts.map(|front| site.open(front));

    let successor = site.launch_edge(0, &format!("{ON_THE_LINK} --takeover"));
    let (mut tap, _hanging) = site.balancers[0].host.enter(|| Tap::start(lab, successor));
    // The old process has stopped taking clients, and the new one has not begun to announce.
    let _commit = tap.hold_at("commit");
    let held_since = Instant::now();
    eventually("the old process gives up", || {
        for front in fronts {
            assert_eq!(site.holders(front.ip()), [0], "{front} has expired");
        }
        old.log().contains(SERVES_ON)
    });
    assert!(
        held_since.elapsed() > ADDRESS_LIFETIME,
        "no renewal was needed"
    );
    for conn in &clients {
        conn.ping();
    }
}

#[apply(both_engines)]
fn listeners_get_their_mark_back_after_a_successor_without_notrack_has_failed(lab: &Lab) {
    let host = lab.host();
    let (clients, link) = host.add_neighbour();
    // A rule that asks for a packet's state switches conntrack on.
    host.nft("table inet firewall { chain input { type filter hook input priority 0; ct state new counter; }; }");
    let backend = Server::echo();
    let front = SocketAddr::new(link.near[0], PORT);
    let service = |front| Service::tcp_and_udp([&backend]).on(front);
    let old = lab.start(format!("notrack = true\n{}", service(front)));
    let is_marked = |protocol: &str| {
        let listing = format!("--listening --extended --{protocol} src {front}");
        host.run("ss", &listing).contains("fwmark:")
    };
    let marks = || ["tcp", "udp"].map(is_marked);
    assert_eq!(marks(), [true; 2]);

    lab.write("ringway.toml", service(front).to_string());
    let (mut tap, mut failing) = Tap::start(lab, lab.successor());
    drop(tap.hold_at("end"));
    eventually_eq("the listeners' marks", marks, [false; 2]);
    failing.kill();
    drop(tap);
    old.expect_log(&[SERVES_ON]);
    assert_eq!(marks(), [true; 2]);

    // Once its port has gone, only the mark that a connection inherited keeps it out of conntrack.
    let client = clients.enter(|| Conn::open(front));
    client.ping();
    old.reload(format!("notrack = true\n{}", service(unused())));
    client.ping();
    let entries = host.run("conntrack", "--dump");
    assert!(!entries.contains(&format!("port={PORT} ")), "{entries}");
}

#[apply(both_engines)]
fn a_worker_that_stalls_midway_ends_the_handover_and_keeps_its_sessions(lab: &Lab) {
    let backend = Server::echo();
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let service = Service::tcp_and_udp([&backend]);
    let launch = lab.launch(format!("drain_timeout = '1s'\n{service}"));
    let mut old = launch.workers(1).start();
    let (client, flow) = (Conn::open(FRONT), Udp::client(FRONT.ip()));
    client.ping();
    flow.ping(FRONT);
    let stall_midway = |old: &Ringway<'_>, failures: usize, also: &dyn Fn()| {
        let (mut tap, _new) = Tap::start(lab, lab.successor());
        let host = tap.hold_at("host");
        old.while_thread_stopped("worker-0", || {
            tap.pass(host);
            also();
            let logged = || old.log().matches("is stalled; restart it").count();
            eventually_eq("the failed takeovers", logged, failures);
        });
    };

    stall_midway(&old, 1, &|| {});
    old.expect_log(&["worker runs again"]);
    old.reload(format!("drain_timeout = '2s'\n{service}"));
    client.ping();
    flow.ping(FRONT);
    Conn::open(FRONT).ping();

    stall_midway(&old, 2, &|| {
        old.signal(Signal::TERM);
        old.expect_log(&["draining"]);
    });
    old.finish().success();
}
