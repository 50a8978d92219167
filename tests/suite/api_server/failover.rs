//! The API server's address moves, and the connections to it fall silent.

use std::time::Instant;

use ringway_tests::site::*;
use ringway_tests::*;

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/ringway/leases/ringway-edge";

/// The bound is the subject here. Ringway takes about 22 s, and each timeout that followed another
/// would add 20.
#[apply(one_engine)]
fn watches_writes_and_the_lease_go_on_after_one_timeout(lab: &Lab) {
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    let edge = site.start_edge(0, "--address-pool 198.51.100.0/24,2001:db8:2::/64");
    let (first, _) = straight_to_the_pod(site, api);
    let host = &site.balancers[0].host;
    let connections = host.run("ss", "-Htn state established dport 6443");
    let local = |line: &str| Some(addr(line.split_whitespace().nth(2)?).port());
    let ports: Vec<_> = connections.lines().filter_map(local).collect();
    assert!(ports.len() > 3, "{connections}");
    for port in ports {
        host.drop_packets(&format!("tcp sport 6443 tcp dport {port}"));
    }

    let began = Instant::now();
    first.set_endpoints(&[]);
    let second = balanced(
        api,
        json!({"spec": {"allocateLoadBalancerNodePorts": false}}),
    );
    let left = || secs(38).saturating_sub(began.elapsed());
    within(left(), "the slice is followed", || {
        site.edge_metric(0, "ringway_pool_backends_available") == 0
    });
    lab.figure(format_args!(
        "endpoints were stale for {:.1?}",
        began.elapsed()
    ));
    within(left(), "the status is written", || {
        addresses(api, &second).len() == 2
    });
    lab.figure(format_args!("an address took {:.1?}", began.elapsed()));
    let renewed = || api.get(LEASE)["spec"]["renewTime"].take();
    let before = renewed();
    eventually("the Lease is renewed", || renewed() != before);
    edge.expect_log(&["nodes", "answers again"]);
}
