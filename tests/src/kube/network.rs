//! One node, with its pods and its surroundings.
//!
//! ```text
//!   client ──┐          ┌── routed pods, each on its own veth    10.244.1.0/25
//!   control ─┼── node ──┼── bridged pods, on cni0                10.244.1.128/25
//!   nowhere ─┘          └── another node, with one pod           10.244.2.0/24
//! ```

use std::io::Write;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::thread;

use crate::{Host, KIB, Lab, Server, ip, skip};

pub const NODE: &str = "node-1";
const OTHER_NODE: &str = "node-2";

/// The ports on which each pod answers, over TCP and UDP. On all but the first, its name ends in
/// `#PORT`.
pub const TARGET_PORTS: [u16; 3] = [8080, 8081, 8082];

/// The hosts of the picture above. Each pair of addresses is IPv4, then IPv6.
pub struct Network<'a> {
    /// The test's own host.
    pub node: &'a Host,
    /// The Node's primary addresses, which face the client.
    pub node_ips: [IpAddr; 2],
    /// Addresses of the node that its Node does not list.
    pub secondary_ips: [IpAddr; 2],
    /// A host outside the cluster, whose default route leads to the node.
    pub client: Host,
    /// The host of the control plane.
    pub control: Host,
    pub control_ip: IpAddr,
    pub routed: Pods,
    pub bridged: Pods,
    /// The pod `r`, on the other node. It has routes back only to this node and its pods.
    pub remote: Pod,
    _nowhere: Host,
}

/// Two pods to be endpoints, and one to call them.
pub struct Pods {
    pub a: Pod,
    pub b: Pod,
    pub caller: Pod,
}

/// A pod that greets TCP clients with a line of its name and their address, and then echoes. It
/// answers a datagram with that line followed by the datagram.
pub struct Pod {
    pub name: &'static str,
    pub node: &'static str,
    pub host: Host,
    pub ips: [IpAddr; 2],
    _servers: Vec<Server>,
}

impl<'a> Network<'a> {
    pub const POD_NETWORKS: [&'static str; 2] = ["10.244.1.0/24", "fd00:244:1::/48"];

    pub fn build(lab: &'a Lab) -> Self {
        let node = lab.host();
        for (key, value) in [
            ("ipv4.ip_forward", "1"),
            ("ipv6.conf.all.forwarding", "1"),
            ("ipv4.icmp_ratemask", "0"),
            ("ipv6.icmp.ratelimit", "0"),
            // A redirect would let neighbours on the bridge bypass the node.
            ("ipv4.conf.all.send_redirects", "0"),
            ("ipv4.conf.default.send_redirects", "0"),
        ] {
            node.sysctl(&format!("net.{key}"), value);
        }
        let (client, front) = node.add_neighbour();
        let (control, to_control) = node.add_neighbour();
        // Packets that no proxy takes follow the default route and are lost, as in a real network.
        let (nowhere, uplink) = node.add_neighbour();
        for gateway in uplink.far {
            node.ip(&format!("route add default via {gateway}"));
        }
        // These are Flannel's rules, so conntrack tracks all traffic that does not opt out.
        node.nft(
            "table inet cni { \
               chain postrouting { type nat hook postrouting priority srcnat; \
                 ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 oif != lo masquerade; }; \
               chain forward { type filter hook forward priority filter; ct state invalid drop; }; }",
        );
        let network = Self {
            node,
            node_ips: front.near,
            secondary_ips: to_control.near,
            client,
            control,
            control_ip: to_control.far[0],
            routed: Pods::routed(node),
            bridged: Pods::bridged(node),
            remote: Pod::remote(node),
            _nowhere: nowhere,
        };
        network.filter_bridges(true);
        network
    }

    /// Switches `br_netfilter` on or off for the node.
    pub fn filter_bridges(&self, is_on: bool) {
        if !std::path::Path::new("/proc/sys/net/bridge").exists() {
            skip("needs br_netfilter: run `modprobe br_netfilter`");
        }
        for program in ["iptables", "ip6tables"] {
            let key = format!("net.bridge.bridge-nf-call-{program}");
            self.node.sysctl(&key, if is_on { "1" } else { "0" });
        }
    }

    /// Makes a process on the node itself answer as a pod named `host` would.
    pub fn serve_on_node(&self, port: u16) -> Vec<Server> {
        let serve = |ip| serve_as_pod(self.node, "host".into(), SocketAddr::new(ip, port));
        self.node_ips.map(serve).into()
    }
}

impl Pods {
    /// Makes pods that each have their own veth and route, as Calico does.
    fn routed(node: &Host) -> Self {
        Self::new(|name, number| {
            let (pod, device) = Pod::new(node, name, NODE, pair(1, 0, 0, number));
            for (address, gateway) in pod.ips.into_iter().zip(pair(1, 0, 0, 1)) {
                node.ip(&format!("address add {gateway} dev {device}"));
                node.ip(&format!("route add {address} dev {device}"));
                pod.host.ip(&format!(
                    "route add default via {gateway} dev {device} onlink"
                ));
            }
            pod
        })
    }

    /// Makes pods on one bridge, as Flannel does.
    fn bridged(node: &Host) -> Self {
        let gateways = pair(1, 128, 1, 1);
        node.ip("link add cni0 address 02:00:00:00:00:01 up type bridge");
        let subnets = |ips: [IpAddr; 2]| [format!("{}/25", ips[0]), format!("{}/64", ips[1])];
        for address in subnets(gateways) {
            node.ip(&format!("address add {address} dev cni0"));
        }
        Self::new(|name, number| {
            let (pod, device) = Pod::new(node, name, NODE, pair(1, 128, 1, number));
            node.ip(&format!("link set {device} master cni0"));
            node.ip(&format!("link set {device} type bridge_slave hairpin on"));
            for (subnet, gateway) in ["10.244.1.128/25", "fd00:244:1:1::/64"]
                .iter()
                .zip(gateways)
            {
                pod.host.ip(&format!("route add {subnet} dev {device}"));
                pod.host.ip(&format!("route add default via {gateway}"));
            }
            pod
        })
    }

    fn new(make: impl Fn(&'static str, u8) -> Pod) -> Self {
        Self {
            a: make("a", 2),
            b: make("b", 3),
            caller: make("caller", 4),
        }
    }
}

impl Pod {
    fn new(node: &Host, name: &'static str, on: &'static str, ips: [IpAddr; 2]) -> (Self, String) {
        let host = Host::alone();
        let device = node.cable_to(&host);
        for address in ips {
            host.ip(&format!("address add {address} dev {device}"));
        }
        (Self::on(host, name, on, ips), device)
    }

    fn remote(node: &Host) -> Self {
        let host = Host::alone();
        let ips = pair(2, 0, 0, 2);
        let link = node.link_to(&host);
        for (family, address) in ips.into_iter().enumerate() {
            host.add_address(&address.to_string());
            node.ip(&format!("route add {address} via {}", link.far[family]));
            let pods = Network::POD_NETWORKS[family];
            let gateway = link.near[family];
            host.ip(&format!("route add {pods} via {gateway}"));
        }
        Self::on(host, "r", OTHER_NODE, ips)
    }

    pub(super) fn on(host: Host, name: &'static str, node: &'static str, ips: [IpAddr; 2]) -> Self {
        // An IPv6 address cannot be bound until a moment after it was added.
        host.sysctl("net.ipv6.ip_nonlocal_bind", "1");
        let mut servers = Vec::new();
        for port in TARGET_PORTS {
            let suffix = if port == TARGET_PORTS[0] {
                String::new()
            } else {
                format!("#{port}")
            };
            let serve =
                |ip| serve_as_pod(&host, format!("{name}{suffix}"), SocketAddr::new(ip, port));
            servers.extend(ips.map(serve));
        }
        Self {
            name,
            node,
            host,
            ips,
            _servers: servers,
        }
    }
}

/// The addresses of one pod or gateway on the Nth node.
fn pair(node: u8, offset: u8, subnet: u8, number: u8) -> [IpAddr; 2] {
    [
        ip(&format!("10.244.{node}.{}", offset + number)),
        ip(&format!("fd00:244:{node}:{subnet}::{number}")),
    ]
}

/// Answers at one address as a [`Pod`] of this name does.
pub fn serve_as_pod(host: &Host, name: String, address: SocketAddr) -> Server {
    let greeting = move |peer: SocketAddr| format!("{name} {}\n", peer.ip());
    let socket = host.enter(|| UdpSocket::bind(address)).unwrap();
    let greet = greeting.clone();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 * KIB];
        while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            let _ = socket.send_to(&[greet(peer).as_bytes(), &buffer[..len]].concat(), peer);
        }
    });
    host.enter(|| {
        Server::serve(address, move |conn| {
            conn.io()
                .write_all(greeting(conn.io().peer_addr()?).as_bytes())?;
            std::io::copy(&mut conn.io(), &mut conn.io()).map(drop)
        })
    })
}
