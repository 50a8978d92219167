//! The hosts of a test of direct return.

use std::io::Write;

use super::*;

/// The test's host is a balancer. A router joins it to the clients and to the backends, each of
/// which also has a link to it.
pub(super) struct Site {
    pub(super) router: Host,
    /// The link from the balancer to the router.
    pub(super) uplink: Link,
    pub(super) clients: Host,
    /// The link from the router to the clients.
    pub(super) access: Link,
    pub(super) backends: Vec<Node>,
}

pub(super) struct Node {
    pub(super) host: Host,
    /// The links to this backend: from the balancer, and from the router.
    pub(super) direct: Link,
    pub(super) routed: Link,
    pub(super) tcp: [Server; 2],
    _udp: [UdpServer; 2],
}

impl Site {
    /// Makes a site whose backends are set up by hand.
    pub(super) fn new(lab: &Lab, backends: usize) -> Self {
        let site = Self::bare(lab, backends);
        site.backends.iter().for_each(Node::set_up_by_hand);
        site
    }

    /// Makes a site whose backends serve, but do not hold the VIPs yet.
    pub(super) fn bare(lab: &Lab, backends: usize) -> Self {
        lab.needs_tun();
        let balancer = lab.host();
        let (router, uplink) = balancer.add_neighbour();
        let (clients, access) = router.add_neighbour();
        forward(balancer);
        forward(&router);
        for gateway in uplink.far {
            balancer.ip(&format!("route add default via {gateway}"));
        }
        route(&router, FRONTS.map(ip), uplink.near);
        let backends = (0..backends)
            .map(|n| Node::new(n, balancer, &router))
            .collect();
        Self {
            router,
            uplink,
            clients,
            access,
            backends,
        }
    }

    /// Adds a host over which, and the test's own, the router spreads the VIPs by ECMP.
    pub(super) fn add_balancer(&self) -> (Host, Link) {
        let (second, link) = self.router.add_neighbour();
        forward(&second);
        self.router
            .sysctl("net.ipv4.fib_multipath_hash_policy", "1");
        self.router
            .sysctl("net.ipv6.fib_multipath_hash_policy", "1");
        for family in FAMILIES {
            let to = FRONTS[family];
            let one = self.uplink.near[family];
            let other = link.far[family];
            self.router.ip(&format!(
                "route replace {to} nexthop via {one} nexthop via {other}"
            ));
        }
        (second, link)
    }

    /// TCP 80 and UDP 80 on both addresses, with these lines for the listener and the pool.
    pub(super) fn config(
        &self,
        backends: impl IntoIterator<Item = IpAddr>,
        listener: &str,
        pool: &str,
    ) -> String {
        let listen = ["tcp", "udp"].map(|p| FAMILIES.map(|f| format!("{p}://{}", front(f, 80))));
        let backends: Vec<String> = backends.into_iter().map(|ip| ip.to_string()).collect();
        format!(
            "[listener.web]\nlisten = {:?}\nmode = \"direct_return\"\npool = \"web\"\n{listener}\n\
             [pool.web]\nbackends = {backends:?}\n{pool}\n",
            listen.concat()
        )
    }

    /// The backends' addresses on the balancer's links, of alternating families.
    pub(super) fn on_link(&self) -> impl Iterator<Item = IpAddr> {
        self.backends
            .iter()
            .enumerate()
            .map(|(n, node)| node.direct.far[n % 2])
    }

    /// Sets the backends up as the manual says, and returns their addresses beyond the router.
    pub(super) fn through_tunnels(&self) -> Vec<IpAddr> {
        let set_up = |(n, node): (usize, &Node)| {
            let own = node.routed.far[n % 2];
            let tail = match own {
                IpAddr::V4(ip) => ip.octets(),
                IpAddr::V6(ip) => {
                    std::array::from_fn(|i| ip.octets().chunks(4).fold(0, |all, q| all ^ q[i]))
                }
            };
            let tail = tail.map(|byte| format!("{byte:02x}")).join(":");
            let host = &node.host;
            host.ip(&format!("link add lb address 02:52:{tail} type vxlan id 1 dstport 4789 local {own} nolearning"));
            host.ip(&format!("address add {}/32 dev lb", FRONTS[0]));
            host.sysctl("net.ipv4.conf.lb.rp_filter", "2");
            host.ip("link set lb up");
            own
        };
        self.backends.iter().enumerate().map(set_up).collect()
    }

    /// The backends' addresses beyond the router, of alternating families.
    pub(super) fn routed(&self) -> Vec<IpAddr> {
        let nodes = self.backends.iter().enumerate();
        nodes.map(|(n, node)| node.routed.far[n % 2]).collect()
    }

    /// Prepares `ringway backend` for both VIPs, with peers from anywhere in the site.
    pub(super) fn backend_command<'a>(lab: &'a Lab, peers: &[IpAddr]) -> Launch<'a> {
        let peers = Vec::from_iter(peers.iter().map(IpAddr::to_string)).join(",");
        let vips = FRONTS.join(",");
        lab.ringway(&format!(
            "backend --vip {vips} --peers {peers} --allow-peers 10.0.0.0/16,fd00::/16"
        ))
    }

    /// Starts `ringway backend` on as many backends as there are `peers`, which are their addresses.
    pub(super) fn start_backends<'a>(
        &self,
        lab: &'a Lab,
        peers: &[IpAddr],
        flags: &str,
    ) -> Vec<Ringway<'a>> {
        lab.needs_offload();
        let spawn = |node: &Node| {
            node.host
                .enter(|| Self::backend_command(lab, peers).args(flags).spawn())
        };
        let all = Vec::from_iter(self.backends[..peers.len()].iter().map(spawn));
        for backend in &all {
            backend.expect_log(&["ready"]);
            eventually("it has found the others", || {
                backend.log().matches("peer is up").count() >= peers.len() - 1
            });
        }
        all
    }

    /// Returns the connection and the backend's number, having checked whom the backend sees.
    #[track_caller]
    pub(super) fn open(&self, family: usize) -> (Conn, usize) {
        let client = self.clients.enter(|| Conn::open(front(family, 80)));
        let greeting = client.read_line();
        let (number, peer) = greeting.split_once(' ').unwrap();
        assert_eq!(addr(peer), client.local());
        (client, number.parse().unwrap())
    }

    pub(super) fn udp_client(&self, family: usize) -> Udp {
        self.clients.enter(|| Udp::client(self.access.far[family]))
    }

    pub(super) fn switch_offloads_off(&self, balancer: &Host) {
        let off =
            |host: &Host, link: &Link| host.run("ethtool", &format!("-K {} tx off", link.device));
        off(&self.clients, &self.access);
        off(balancer, &self.uplink);
        for node in &self.backends {
            off(balancer, &node.direct);
            off(&node.host, &node.routed);
        }
    }
}

impl Node {
    /// Starts a backend that answers with its number and the client's address; over TCP it then
    /// echoes.
    fn new(number: usize, balancer: &Host, router: &Host) -> Self {
        let (host, routed) = router.add_neighbour();
        let direct = balancer.link_to(&host);
        host.sysctl("net.ipv4.ip_nonlocal_bind", "1");
        host.sysctl("net.ipv6.ip_nonlocal_bind", "1");
        let greet = move |conn: &Conn| {
            conn.io()
                .write_all(format!("{number} {}\n", conn.peer()).as_bytes())?;
            std::io::copy(&mut conn.io(), &mut conn.io()).map(drop)
        };
        let (tcp, _udp) = host.enter(|| {
            let udp = |family| UdpServer::named_at(&number.to_string(), front(family, 80));
            (
                FAMILIES.map(|family| Server::serve(front(family, 80), greet)),
                FAMILIES.map(udp),
            )
        });
        Self {
            host,
            direct,
            routed,
            tcp,
            _udp,
        }
    }

    pub(super) fn set_up_by_hand(&self) {
        let host = &self.host;
        host.sysctl("net.ipv4.conf.all.arp_ignore", "1");
        host.sysctl("net.ipv4.conf.all.arp_announce", "2");
        host.sysctl("net.ipv4.conf.all.rp_filter", "2");
        for front in &FRONTS {
            host.add_address(front);
        }
    }
}
