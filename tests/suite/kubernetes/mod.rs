//! The node role, against a real API server and with the rights of `system:node-proxier`.
//!
//! An API server takes seconds to start, so each test here runs many scenarios on one. Those of
//! `traffic`, `endpoints` and `node` are run against the real kube-proxy too; where the two differ,
//! the scenario says so with `Fixture::either`, and so does docs/kubernetes.md.

mod endpoints;
mod events;
mod fixture;
mod node;
mod operation;
mod rollout;
mod takeover;
mod tenants;
mod traffic;

use ringway_tests::kube::NODE;
use ringway_tests::*;

use self::fixture::{Cluster, Proxy};

#[apply(both_engines)]
fn ringway_serves_services(lab: &Lab) {
    Cluster::with(lab, |cluster| {
        let _controller = cluster.api.start_slice_controller();
        let ringway = cluster.ringway("--replace-kube-proxy").start();
        cluster.play(
            Proxy::Ringway,
            &[traffic::ALL, endpoints::ALL, rollout::ALL].concat(),
            events::ALL,
        );
        let ringway = takeover::play(cluster, ringway);
        node::play(&cluster.fixture(Proxy::Ringway));
        assert!(!ringway.log().contains("ERROR"), "an error was logged");
    });
}

#[apply(one_engine)]
fn kube_proxy_serves_them_alike(lab: &Lab) {
    Cluster::with(lab, |cluster| {
        let _proxy = cluster
            .api
            .start_kube_proxy(NODE, "--iptables-min-sync-period=0");
        cluster.play(
            Proxy::KubeProxy,
            &[traffic::ALL, endpoints::ALL].concat(),
            &[],
        );
        node::play(&cluster.fixture(Proxy::KubeProxy));
    });
}
