//! The node role, against a real API server and with the rights of `system:node-proxier`.
//!
//! An API server takes seconds to start, so many scenarios share one. Each is still selected and
//! reported as a test of its own. Those of `traffic`, `endpoints` and `node` also run against the real
//! kube-proxy; where the results differ, the scenario says so with `Fixture::either` or `by_path`, and
//! so does docs/kubernetes.md.

mod endpoints;
mod events;
mod fixture;
mod kernel;
mod node;
mod operation;
mod policy;
mod rollout;
mod takeover;
mod tenants;
mod traffic;

use ringway_tests::kube::NODE;
use ringway_tests::*;

use self::fixture::{Cluster, Layout, Placed, Proxy};

const TAKEOVER: &str = "a_takeover_goes_unnoticed";
const CLEAN_LOG: &str = "no_error_is_logged";

#[apply(both_engines)]
#[scenarios(|| scenario_names(Proxy::Ringway))]
fn ringway_serves_services(lab: &Lab) {
    serve_services(lab, Proxy::Ringway);
}

#[apply(one_engine)]
#[scenarios(|| scenario_names(Proxy::RingwayKernel))]
fn the_kernel_path_serves_them_alike(lab: &Lab) {
    serve_services(lab, Proxy::RingwayKernel);
}

fn serve_services(lab: &Lab, proxy: Proxy) {
    Cluster::with(lab, |cluster| {
        let _controller = cluster.api.start_slice_controller();
        let mut ringway = cluster.ringway(proxy.arguments()).start();
        cluster.run_concurrently(proxy, &service_scenarios(proxy));
        lab.scenario(TAKEOVER, || takeover::run(cluster, proxy, &mut ringway));
        cluster.run_in_turn(proxy, node::ALL);
        lab.scenario(CLEAN_LOG, || {
            assert!(!ringway.log().contains("ERROR"), "an error was logged");
        });
    });
}

#[apply(one_engine)]
#[scenarios(|| scenario_names(Proxy::KubeProxy))]
fn kube_proxy_serves_them_alike(lab: &Lab) {
    Cluster::with(lab, |cluster| {
        let _proxy = cluster
            .api
            .start_kube_proxy(NODE, "--iptables-min-sync-period=0");
        cluster.fixture(Proxy::KubeProxy).catch_up();
        cluster.run_concurrently(Proxy::KubeProxy, &service_scenarios(Proxy::KubeProxy));
        cluster.run_in_turn(Proxy::KubeProxy, node::ALL);
    });
}

/// Lists the scenarios that touch only their own Services, and so can run at the same time.
fn service_scenarios(proxy: Proxy) -> Vec<Placed> {
    let mut bridged = [traffic::ALL, endpoints::ALL].concat();
    let mut routed = bridged.clone();
    if proxy != Proxy::KubeProxy {
        routed.extend(events::ALL);
    }
    // Only the proxy can try another endpoint, which the rolling update relies on.
    if proxy == Proxy::Ringway {
        bridged.extend(rollout::ALL);
        routed.extend([rollout::ALL, events::PROXIED].concat());
    }
    let routed = routed.into_iter().map(|it| Placed::new(it, Layout::Routed));
    let bridged = bridged
        .into_iter()
        .map(|it| Placed::new(it, Layout::Bridged));
    routed.chain(bridged).collect()
}

fn scenario_names(proxy: Proxy) -> Vec<String> {
    let mut names = Vec::from_iter(service_scenarios(proxy).into_iter().map(|it| it.name));
    names.extend(node::ALL.iter().map(|&(name, _)| name.into()));
    if proxy != Proxy::KubeProxy {
        names.extend([TAKEOVER, CLEAN_LOG].map(String::from));
    }
    names
}
