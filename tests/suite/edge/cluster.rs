//! A cluster whose nodes are the site's two balancers, `a` and `b`, and `node-1`, which has no
//! replica of the edge. Each node has two pods, and its health port on loopback as in k3s.

use std::net::{IpAddr, SocketAddr};
use std::thread;

use ringway_tests::kube::*;
use ringway_tests::site::*;
use ringway_tests::*;

/// What serves the Services on a node.
#[derive(Clone, Copy)]
pub(super) enum ServiceProxy {
    /// The real kube-proxy, in this mode.
    KubeProxy(&'static str),
    /// Ringway's node role, on this path.
    NodeRole(&'static str),
}

pub(super) struct Cluster<'a> {
    pub(super) site: &'a Site<'a>,
    pub(super) api: &'a ControlPlane<'a>,
    /// The pods of `a`, `b` and `node-1`.
    pub(super) pods: [[NodePod; 2]; 3],
    _node_roles: Vec<Ringway<'a>>,
    _kube_proxies: Vec<Process>,
}

/// A pod that answers as a [`Pod`] does, with a name such as `a-1`.
pub(super) struct NodePod {
    pub(super) name: String,
    pub(super) host: Host,
    node: &'static str,
    ips: [IpAddr; 2],
    _servers: [Server; 2],
}

impl<'a> Cluster<'a> {
    /// `node-1` gets the same Service proxy as `a`.
    pub(super) fn build(
        site: &'a Site<'a>,
        api: &'a ControlPlane<'a>,
        [first, second]: [ServiceProxy; 2],
    ) -> Self {
        let nodes = [&site.balancers[0], &site.balancers[1], &site.nodes[0]];
        let networks = |n: usize| [format!("10.244.{n}.0/24"), format!("fd00:244:{n}::/64")];
        let (mut node_roles, mut kube_proxies) = (Vec::new(), Vec::new());
        for (index, (node, proxy)) in nodes.into_iter().zip([first, second, first]).enumerate() {
            let Machine { name, host, .. } = node;
            api.create_node(name, &node.ips, &networks(index).each_ref().map(|it| &**it));
            for key in ["net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"] {
                host.sysctl(key, "1");
            }
            for other in (0..3).filter(|&other| other != index) {
                for (network, gateway) in networks(other).iter().zip(nodes[other].ips) {
                    host.ip(&format!("route add {network} via {gateway}"));
                }
            }
            // As with Flannel, a pod leaves the pod network with its node's address.
            host.nft(
                "table inet cni { chain postrouting { type nat hook postrouting priority srcnat; \
                   ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 oif != lo masquerade; }; }",
            );
            let health = "--healthz-bind-address=127.0.0.1:10256";
            host.enter(|| match proxy {
                ServiceProxy::KubeProxy(mode) => {
                    let arguments =
                        format!("{health} --proxy-mode={mode} --iptables-min-sync-period=0");
                    kube_proxies.push(api.start_kube_proxy(name, &arguments));
                }
                ServiceProxy::NodeRole(path) => {
                    let launch = site.lab.ringway(&format!(
                        "run --kubernetes node --replace-kube-proxy --kubeconfig proxy.kubeconfig \
                         --node-name {name} --service-path {path} --admin-socket off {health}"
                    ));
                    node_roles.push(launch.workers(1).start());
                }
            });
        }
        Self {
            site,
            api,
            pods: [0, 1, 2].map(|index| [1, 2].map(|n| NodePod::new(nodes[index], index, n))),
            _node_roles: node_roles,
            _kube_proxies: kube_proxies,
        }
    }

    /// Waits until the client's calls over TCP and UDP have this result.
    #[track_caller]
    pub(super) fn expect(&self, fronts: Fronts, result: &str) {
        for front in fronts {
            for protocol in Protocol::BOTH {
                let what = format!("{protocol:?} to {front}");
                eventually_eq(&what, || call(&self.site.client, protocol, front), result);
            }
        }
    }

    /// Waits until just this balancer has the addresses.
    #[track_caller]
    pub(super) fn expect_holder(&self, fronts: Fronts, index: usize) {
        for ip in fronts.map(|front| front.ip()) {
            eventually_eq(
                &format!("the holders of {ip}"),
                || self.site.holders(ip),
                [index],
            );
        }
    }
}

impl NodePod {
    fn new(node: &Machine, index: usize, number: u8) -> Self {
        let pair = |last: u8| {
            [
                format!("10.244.{index}.{last}"),
                format!("fd00:244:{index}::{last}"),
            ]
        };
        let host = Host::alone();
        let device = node.host.cable_to(&host);
        for (address, gateway) in pair(number).into_iter().zip(pair(99)) {
            node.host.ip(&format!("address add {gateway} dev {device}"));
            node.host.ip(&format!("route add {address} dev {device}"));
            host.ip(&format!("address add {address} dev {device}"));
            host.ip(&format!(
                "route add default via {gateway} dev {device} onlink"
            ));
        }
        // An IPv6 address cannot be bound until a moment after it was added.
        host.sysctl("net.ipv6.ip_nonlocal_bind", "1");
        let name = format!("{}-{number}", node.name);
        let ips = pair(number).map(|text| ip(&text));
        let serve = |ip| serve_as_pod(&host, name.clone(), SocketAddr::new(ip, TARGET_PORTS[0]));
        Self {
            _servers: ips.map(serve),
            name,
            node: node.name,
            ips,
            host,
        }
    }

    pub(super) fn ready(&self) -> Endpoint {
        Endpoint::at(self.ips).with(json!({"nodeName": self.node}))
    }

    pub(super) fn terminating(&self) -> Endpoint {
        let conditions = json!({"ready": false, "serving": true, "terminating": true});
        self.ready().with(json!({"conditions": conditions}))
    }
}

/// Starts a daemon named `host` on the wildcard address of both families, over TCP and UDP.
pub(super) fn wildcard_daemon(host: &Host, port: u16) -> Server {
    serve_as_pod(host, "host".into(), SocketAddr::new(ip("::"), port))
}

/// Calls these ports of an address at once. Lists those that answer, as in `Tcp/80 a-1`.
pub(super) fn scan(client: &Host, ip: IpAddr, ports: &[u16]) -> Vec<String> {
    thread::scope(|scope| {
        let start = |(port, protocol)| {
            scope.spawn(move || {
                let result = call(client, protocol, SocketAddr::new(ip, port));
                Some(format!("{protocol:?}/{port} {}", result.split_once(':')?.0))
            })
        };
        let calls = ports
            .iter()
            .flat_map(|&port| Protocol::BOTH.map(|it| (port, it)));
        let calls = Vec::from_iter(calls.map(start));
        calls
            .into_iter()
            .filter_map(|call| call.join().unwrap())
            .collect()
    })
}
