//! An edge hands over to its successor, and neither clients nor routers notice.

use ringway_tests::handover::Tap;
use ringway_tests::kube::{ControlPlane, during};
use ringway_tests::site::*;
use ringway_tests::*;

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/ringway/leases/ringway-edge";

#[apply(one_engine)]
fn addresses_connections_and_the_lease_pass_to_a_successor(lab: &Lab) {
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    // The pool is in no subnet of the balancers.
    site.router.ip("route add 198.51.100.0/24 dev lan");
    site.router.ip("route add 2001:db8:2::/64 dev lan");
    let on_the_link =
        "--announce l2 --announce-interface eth0 --address-pool 198.51.100.0/24,2001:db8:2::/64";
    hand_over(site, api, on_the_link);

    let _birds = site.start_bgp();
    hand_over(site, api, BY_ROUTE);
}

fn hand_over(site: &Site<'_>, api: &ControlPlane<'_>, arguments: &str) {
    let host = &site.balancers[0].host;
    let start = |more| site.start_edge(0, &format!("{arguments} --admin-socket admin.sock {more}"));
    let mut old = start("--after-takeover wait");
    let (service, fronts) = straight_to_the_pod(site, api);
    for front in fronts {
        site.expect_holder(front, 0);
    }
    // On L2, this standby would take over an address whose holder fell silent.
    let standby = (arguments != BY_ROUTE).then(|| site.start_edge(1, arguments));
    let conns = fronts.map(|front| site.open(front));
    let flows = site.client.enter(|| site.client_ips.map(Udp::client));
    let is_served = || {
        for conn in &conns {
            conn.ping();
        }
        for (flow, front) in flows.iter().zip(fronts) {
            flow.ping(front);
            site.open(front).ping();
        }
    };
    is_served();
    let office = || {
        let lease = &api.get(LEASE)["spec"];
        json!([lease["holderIdentity"], lease["leaseTransitions"]])
    };
    let before = office();
    let changes = monitor(site.lab, host);

    // A successor that has not started serving must not act on its own pool.
    let misconfigured = site.launch_edge(0, "--address-pool 192.0.2.200 --takeover");
    let (mut tap, mut misconfigured) = host.enter(|| Tap::start(site.lab, misconfigured));
    tap.hold_at("host");
    throughout(secs(1), || assert_eq!(addresses(api, &service).len(), 2));
    misconfigured.kill();
    drop(tap);
    old.expect_log(&["the old one serves on"]);

    let _new = during(is_served, || start("--takeover"));
    old.expect_log(&["waiting for SIGTERM"]);
    let (_, [later, _]) = straight_to_the_pod(site, api);
    site.expect_one_holder(later);
    old.signal(Signal::TERM);
    old.finish().success();
    throughout(ADDRESS_LIFETIME, is_served);

    assert_eq!(office(), before);
    for front in fronts {
        let changes = changes.stdout();
        let ip = front.ip().to_string();
        let names_it = |line: &str| line.split([' ', '/']).any(|word| word == ip);
        let is_removal = |line: &str| line.starts_with("Deleted") && names_it(line);
        assert!(!changes.lines().any(is_removal), "{changes}");
        assert_eq!(site.holders(front.ip()), [0]);
    }
    drop(standby);
}

/// Prints each change of the host's addresses and routes, however brief.
fn monitor(lab: &Lab, host: &Host) -> Process {
    let arguments = ["-oneline", "monitor", "address", "route"];
    let monitor = host.enter(|| lab.spawn(lab.command("ip").args(arguments)));
    eventually("the monitor listens", || {
        host.ip("route add blackhole 198.18.0.1");
        host.ip("route delete blackhole 198.18.0.1");
        monitor.stdout().contains("198.18.0.1")
    });
    monitor
}
