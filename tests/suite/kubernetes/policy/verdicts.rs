//! Who reaches a Service under each filter. The real kube-proxy must give the same results.

use std::fs;
use std::net::SocketAddr;
use std::thread;

use ringway_tests::kube::*;
use ringway_tests::*;

use super::filter::Filter;
use super::iptables::Backend::{Legacy, Nft};
use super::node::{Node, REPLACE, Services, expect_path, labelled};

const FILTERS: [Filter; 5] = [
    Filter::Calico(Nft),
    Filter::KubeRouter(Legacy),
    Filter::KubeNetworkPolicies,
    Filter::Ufw,
    Filter::UfwRoutingForPods,
];

/// The programs that serve the Services: a name, whether kube-proxy runs, and Ringway's arguments if
/// it runs.
const PROXIES: [(&str, bool, Option<&str>); 5] = [
    ("kube_proxy", true, None),
    ("auto", false, Some("")),
    ("kernel", false, Some("--service-path kernel")),
    ("auto_beside_kube_proxy", true, Some("")),
    (
        "kernel_beside_kube_proxy",
        true,
        Some("--service-path kernel"),
    ),
];

#[apply(one_engine)]
#[scenarios(scenario_names)]
fn a_filter_decides_as_with_kube_proxy(lab: &Lab) {
    Node::with(lab, |node| {
        let (plain, labelled) = (node.services(json!({})), node.services(labelled()));
        for filter in FILTERS {
            for (proxy, has_kube_proxy, arguments) in PROXIES {
                node.scenario(&name(filter, proxy), || {
                    filter.install(node);
                    let _kube_proxy = has_kube_proxy.then(|| node.start_kube_proxy("nftables"));
                    let Some(arguments) = arguments else {
                        return expect_verdicts(node, filter, &plain);
                    };
                    let (role, services) = if has_kube_proxy {
                        ("", &labelled)
                    } else {
                        (REPLACE, &plain)
                    };
                    let ringway = node.cluster.ringway(role).args(arguments).start();
                    expect_verdicts(node, filter, services);
                    expect_path(&ringway, &services[0].private, "kernel");
                    node.stop(ringway);
                });
            }
        }
    });
}

fn scenario_names() -> Vec<String> {
    let names = |filter| PROXIES.map(|(proxy, ..)| name(filter, proxy));
    FILTERS.into_iter().flat_map(names).collect()
}

fn name(filter: Filter, proxy: &str) -> String {
    format!("{}::{proxy}", filter.name())
}

/// A caller with its name.
pub(super) type Caller<'a> = (&'static str, &'a Host);

/// Calls to one address of a Service, and the result of [`call`] that they must have.
pub(super) type Case<'a> = (Caller<'a>, Fronts, &'static str);

/// Checks every case of `filter`, over TCP and UDP in both families.
pub(super) fn expect_verdicts(node: &Node<'_>, filter: Filter, services: &[Services<'_>]) {
    let guarded = services.iter().filter(|it| filter.guards(it.pods.plugin));
    let cases = guarded.flat_map(|services| match filter {
        Filter::Ufw => firewall_cases(node, services, None),
        Filter::UfwRoutingForPods => firewall_cases(node, services, Some(filter.denial())),
        _ => policy_cases(node, services, filter.denial()),
    });
    expect_cases(node, cases.collect());
}

fn policy_cases<'a>(
    node: &Node<'a>,
    services: &Services<'a>,
    denied: &'static str,
) -> Vec<Case<'a>> {
    let Services {
        pods,
        private,
        private_local,
        public,
        remote,
    } = services;
    let [frontend, other, isolated, itself] =
        [&pods.frontend, &pods.other, &pods.isolated, &pods.public]
            .map(|pod| (pod.name, &pod.host));
    let (client, control) = (("client", &node.net.client), ("control", &node.net.control));
    let port = |service| node.node_port(service);
    vec![
        // The endpoint has an ingress policy.
        (frontend, private.cluster_ip(), "private:caller"),
        (frontend, port(private), "private:node"),
        (control, port(private), "private:node"),
        (control, private.load_balancer_ip(), "private:node"),
        (control, port(private_local), "private:caller"),
        (
            ("node", node.net.node),
            private.cluster_ip(),
            "private:node",
        ),
        (other, private.cluster_ip(), denied),
        (other, port(private), denied),
        (other, port(private_local), denied),
        (client, port(private), denied),
        (client, private.load_balancer_ip(), denied),
        (client, port(private_local), denied),
        // The caller has an egress policy.
        (frontend, remote.cluster_ip(), "r:caller"),
        (frontend, port(remote), "r:node"),
        (frontend, public.cluster_ip(), denied),
        (isolated, public.cluster_ip(), denied),
        (isolated, port(public), denied),
        (isolated, remote.cluster_ip(), denied),
        (isolated, port(remote), denied),
        // Neither has a policy.
        (other, public.cluster_ip(), "public:caller"),
        (client, port(public), "public:node"),
        (itself, public.cluster_ip(), "public:node"),
    ]
}

/// A firewall sees a Service's packets as routed, so its rules for incoming ones do not apply.
/// `outside` is the result for outside clients, if it denies them.
fn firewall_cases<'a>(
    node: &Node<'a>,
    services: &Services<'a>,
    outside: Option<&'static str>,
) -> Vec<Case<'a>> {
    let Services {
        pods,
        public,
        remote,
        ..
    } = services;
    let (pod, client) = (("other", &pods.other.host), ("client", &node.net.client));
    let outside = outside.unwrap_or("public:node");
    vec![
        (pod, public.cluster_ip(), "public:caller"),
        (pod, node.node_port(public), "public:node"),
        (pod, public.load_balancer_ip(), "public:node"),
        (pod, remote.cluster_ip(), "r:caller"),
        (
            ("public", &pods.public.host),
            public.cluster_ip(),
            "public:node",
        ),
        (("node", node.net.node), public.cluster_ip(), "public:node"),
        (client, node.node_port(public), outside),
        (client, public.load_balancer_ip(), outside),
    ]
}

/// Waits for each case's result. The denied calls come between two rounds of allowed ones to the
/// same addresses, so they do not fail for want of a Service. No endpoint may hear of them.
pub(super) fn expect_cases(node: &Node<'_>, cases: Vec<Case<'_>>) {
    let (allowed, denied): (Vec<_>, Vec<_>) = cases
        .into_iter()
        .partition(|(.., result)| result.contains(':'));
    expect_results(&allowed, |_| true);
    if denied.is_empty() {
        return;
    }
    for (_, fronts, _) in &denied {
        let is_served = allowed.iter().any(|(_, served, _)| served == fronts);
        assert!(is_served, "no case shows that {fronts:?} is served");
    }
    let before = arrivals(node);
    expect_results(&denied, |result| !result.contains(':'));
    assert_eq!(arrivals(node), before, "a denied call reached an endpoint");
    expect_results(&allowed, |_| true);
}

/// Makes all calls at once. Each is repeated until it has its result, while `may_retry` its last one.
fn expect_results(cases: &[Case<'_>], may_retry: fn(&str) -> bool) {
    let check = |(name, from): Caller<'_>, protocol, to: SocketAddr, expected: &str| {
        let what = format!("{protocol:?} from {name} to {to}");
        let attempt = || {
            let result = call(from, protocol, to);
            assert!(may_retry(&result), "{what} got in: {result}");
            result
        };
        eventually_eq(&what, attempt, expected);
    };
    thread::scope(|scope| {
        for &(from, fronts, expected) in cases {
            for protocol in Protocol::BOTH {
                for to in fronts {
                    scope.spawn(move || check(from, protocol, to, expected));
                }
            }
        }
    });
}

/// Counts the connections and datagrams that each endpoint has got. A call whose answer is dropped
/// looks denied to its caller, and shows only here.
fn arrivals(node: &Node<'_>) -> [u64; 5] {
    let (routed, bridged) = (&node.routed, &node.bridged);
    let pods: [&Pod; 5] = [
        &routed.private,
        &routed.public,
        &bridged.private,
        &bridged.public,
        &node.net.remote,
    ];
    pods.map(|pod| {
        let read = |file| {
            let path = format!("/proc/thread-self/net/{file}");
            pod.host.enter(|| fs::read_to_string(path)).unwrap()
        };
        // `snmp` has a line of names and a line of values for each protocol, and `snmp6` has pairs.
        let (v4, v6) = (read("snmp"), read("snmp6"));
        let lines = Vec::from_iter(v4.lines().map(|line| line.split(' ')));
        let v4 = lines
            .chunks(2)
            .flat_map(|it| it[0].clone().zip(it[1].clone()));
        let v6 = v6.lines().filter_map(|line| line.split_once('\t'));
        let counted = ["PassiveOpens", "InDatagrams", "Udp6InDatagrams"];
        v4.chain(v6)
            .filter(|(name, _)| counted.contains(&name.trim()))
            .map(|(_, count)| count.parse::<u64>().unwrap())
            .sum()
    })
}
