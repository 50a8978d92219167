//! A VIP follows the balancers that can serve it. benches/failover.rs measures how quickly.

use ringway_tests::site::*;
use ringway_tests::*;

const WORKER: &str = "worker-0";

#[apply(one_engine)]
fn bird_exports_an_address_while_it_can_be_served(lab: &Lab) {
    let site = Site::build(lab);
    let fronts = routed_fronts();
    let _birds = site.start_bgp();
    let file = site.deploy("bird/ringway.toml");
    let start = |index| site.start_balancer(index, &format!("--config {file}"));
    let (mut a, mut b) = (start(0), start(1));
    let expect_only = |index: usize| {
        site.expect_paths(fronts, &[index]);
        let greetings = site
            .nodes
            .each_ref()
            .map(|node| node.greeting_to(&site.balancers[index], 0));
        for front in fronts {
            site.expect_greetings(front, greetings.clone());
        }
    };
    site.expect_paths(fronts, &[0, 1]);

    site.admin(0, "drain");
    expect_only(1);
    site.admin(0, "resume");
    site.expect_paths(fronts, &[0, 1]);

    b.while_thread_stopped(WORKER, || expect_only(0));
    site.expect_paths(fronts, &[0, 1]);

    b.while_stopped(|| expect_only(0));
    site.expect_paths(fronts, &[0, 1]);

    a.kill();
    expect_only(1);
    let _a = start(0);
    site.expect_paths(fronts, &[0, 1]);

    site.balancers[1].host.ip("link delete rwa-default");
    eventually("the device is back", || {
        site.holders(fronts[0].ip()).len() == 2
    });
    site.expect_paths(fronts, &[0, 1]);

    b.signal(Signal::TERM);
    expect_only(0);
    b.finish().success();
    assert_eq!(site.holders(fronts[0].ip()), [0]);

    for server in site.nodes.iter().flat_map(|node| &node.servers) {
        server.stop();
    }
    site.expect_paths(fronts, &[]);
}

#[apply(one_engine)]
fn services_are_announced_on_the_link_and_by_route(lab: &Lab) {
    let site = Site::build(lab);
    let api = site.start_cluster();
    {
        let _birds = site.start_bgp();
        let _edges = [0, 1].map(|n| site.start_edge(n, BY_ROUTE));
        let (_, fronts) = straight_to_the_pod(&site, &api);
        site.expect_paths(fronts, &[0, 1]);
        for (family, front) in fronts.into_iter().enumerate() {
            site.expect_greetings(
                front,
                site.balancers
                    .each_ref()
                    .map(|b| site.pod.greeting_to(b, family)),
            );
        }
    }

    site.start_edge(0, "--announce l2 --address-pool 203.0.113.0/24")
        .expect_log(&["cannot announce", "203.0.113.1", "announce_interface"]);

    let mut edges = [0, 1].map(|n| site.start_edge(n, ON_THE_LINK));
    let (service, fronts) = straight_to_the_pod(&site, &api);
    let expect_holder = |index| fronts.map(|front| site.expect_holder(front, index));
    let [first, _] = fronts.map(|front| site.expect_one_holder(front));
    let second = 1 - first;

    // With no backend left anywhere, only an open connection keeps the address.
    let conn = site.open(fronts[0]);
    let ip = fronts[0].ip();
    service.set_endpoints(&[]);
    eventually_eq("the announcers", || site.announcers(ip), [false; 2]);
    eventually_eq("the holders", || site.holders(fronts[1].ip()), [0; 0]);
    throughout(ADDRESS_LIFETIME, || conn.ping());
    drop(conn);
    eventually_eq("the holders", || site.holders(ip), [0; 0]);
    service.set_endpoints(&[site.pod.endpoint()]);

    site.admin(first, "drain");
    expect_holder(second);
    let expected = [0, 1].map(|n| n == second);
    eventually_eq("the announcers", || site.announcers(ip), expected);
    site.admin(first, "resume");

    // All the rest works without the API server.
    api.kill_server();
    eventually("the outage is seen", || {
        site.edge_metric(second, "ringway_kubernetes_watches_failing") > 0
    });
    for front in fronts {
        assert_eq!(site.expect_one_holder(front), second);
    }
    edges[second].while_thread_stopped(WORKER, || expect_holder(first));
    edges[first].while_stopped(|| expect_holder(second));
    let holder = site.expect_one_holder(fronts[0]);
    edges[holder].kill();
    expect_holder(1 - holder);

    // The last balancer drains before it releases the address.
    let conn = site.open(fronts[0]);
    edges[1 - holder].signal(Signal::TERM);
    eventually_eq("the holders", || site.holders(fronts[1].ip()), [0; 0]);
    conn.ping();
    drop(conn);
    edges[1 - holder].finish().success();
    assert_eq!(site.holders(ip), [0; 0]);
}

#[apply(one_engine)]
fn a_pair_with_a_file_fails_over_by_itself(lab: &Lab) {
    let site = Site::build(lab);
    let front = PAIR_FRONT;
    let file = site.deploy("l2/ringway.toml");
    let start = |index| site.start_balancer(index, &format!("--config {file}"));
    let mut balancers = [0, 1].map(start);
    let first = site.expect_one_holder(front);
    let second = 1 - first;

    // The other has the address before the dead holder's has expired.
    balancers[first].kill();
    eventually_eq("the holders", || site.holders(front.ip()), [0, 1]);
    // A process that restarts does not take back the address that it finds on its device.
    balancers[first] = start(first);
    site.expect_holder(front, second);
    throughout(secs(1), || assert_eq!(site.holders(front.ip()), [second]));

    // Nor does one that was paused.
    balancers[second].while_stopped(|| {
        eventually("the other takes over", || {
            site.holders(front.ip()).contains(&first)
        });
    });
    site.expect_holder(front, first);

    // A holder without heartbeats, as in the first release, has 3.5 s between its claims.
    site.balancers[first].host.nft(
        "table netdev test { chain egress { type filter hook egress device eth0 priority 0; \
           ether type 0x88b5 drop; }; }",
    );
    balancers[second].kill();
    balancers[second] = start(second);
    throughout(secs(4), || assert_eq!(site.holders(front.ip()), [first]));
    site.admin(first, "drain");
    site.expect_holder(front, second);
}

#[apply(one_engine)]
fn the_keepalived_example_fails_over(lab: &Lab) {
    let site = Site::build(lab);
    let front = PAIR_FRONT;
    let file = site.deploy("keepalived/ringway.toml");
    let start = |index| site.start_balancer(index, &format!("--config {file}"));
    let mut balancers = [0, 1].map(start);
    let _keepalived = site.start_keepalived();

    let first = site.expect_one_holder(front);
    balancers[first].kill();
    site.expect_holder(front, 1 - first);
    balancers[first] = start(first);
    site.admin(1 - first, "drain");
    site.expect_holder(front, first);
}
