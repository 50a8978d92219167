//! A client's host and a backend's host, with the test's own host as the balancer between them.

use std::net::{IpAddr, SocketAddr};
use std::thread;

use ringway_tests::*;

pub(super) const BACKEND_PORT: u16 = 7001;
pub(super) const OFFLOADED: &str = "ringway_offloaded_total";
pub(super) const ACTIVE: &str = "ringway_offloaded_active";

/// The index of each family in a [`Link`]'s addresses.
pub(super) const FAMILIES: [usize; 2] = [0, 1];

pub(super) struct Network {
    pub(super) client: Host,
    pub(super) server: Host,
    pub(super) front: Link,
    pub(super) back: Link,
    backends: [Backend; 2],
}

/// The two peers of a connection.
pub(super) struct Pair {
    pub(super) client: Conn,
    pub(super) server: Conn,
}

impl Network {
    pub(super) fn on_veth(lab: &Lab) -> Self {
        lab.needs_offload();
        let [front, back] = [(); 2].map(|()| lab.host().add_neighbour());
        Self::of(front, back)
    }

    pub(super) fn on_wires(lab: &Lab) -> (Self, [Wire; 2]) {
        lab.needs_offload();
        lab.needs_tun();
        let [client, server] = [(); 2].map(|()| Host::alone());
        let (front_wire, front) = Wire::between(lab.host(), &client);
        let (back_wire, back) = Wire::between(lab.host(), &server);
        let network = Self::of((client, front), (server, back));
        (network, [front_wire, back_wire])
    }

    pub(super) fn of((client, front): (Host, Link), (server, back): (Host, Link)) -> Self {
        let listen = |ip| server.enter(|| Backend::at(SocketAddr::new(ip, BACKEND_PORT)));
        Self {
            backends: back.far.map(listen),
            client,
            server,
            front,
            back,
        }
    }

    pub(super) fn config(&self, keys: &str) -> String {
        self.config_with(|service| service.listener(keys))
    }

    /// Has a TCP and UDP service for each family, named `ipv4` and `ipv6`. Any round-trip time will
    /// do for them, since the machine may be busy or emulated.
    pub(super) fn config_with(&self, change: impl Fn(Service) -> Service) -> String {
        let service = |family: usize| {
            let service = Service::tcp_and_udp([self.backend(family)])
                .named(["ipv4", "ipv6"][family])
                .on(self.front(family))
                .listener("offload = 'auto'\noffload_max_rtt = '10s'")
                // A wire may lose several SYNs in a row.
                .pool("connect_timeout = '20s'");
            change(service).to_string()
        };
        FAMILIES.map(service).concat()
    }

    pub(super) fn front(&self, family: usize) -> SocketAddr {
        SocketAddr::new(self.front.near[family], PORT)
    }

    pub(super) fn backend(&self, family: usize) -> &Backend {
        &self.backends[family]
    }

    pub(super) fn client_ip(&self, family: usize) -> IpAddr {
        self.front.far[family]
    }

    pub(super) fn connect(&self, family: usize) -> Pair {
        self.accept(family, self.client.enter(|| Conn::open(self.front(family))))
    }

    /// Accepts the backend's end of a client's connection.
    pub(super) fn accept(&self, family: usize, client: Conn) -> Pair {
        let server = self.backend(family).accept();
        client.pair_with(&server);
        Pair { client, server }
    }

    /// Makes a connection, and uses it until the kernel carries it.
    pub(super) fn offloaded(&self, ringway: &Ringway, family: usize) -> Pair {
        let pair = self.connect(family);
        pair.chat_until_offloaded(ringway);
        pair
    }

    /// Asserts that neither peer has had a packet with a wrong checksum, timestamp or SACK block.
    pub(super) fn expect_sound_packets(&self) {
        for host in [&self.client, &self.server] {
            for name in [
                "TcpInCsumErrors",
                "UdpInCsumErrors",
                "Udp6InCsumErrors",
                "IpInHdrErrors",
            ] {
                assert_eq!(host.counter(name), 0, "{name}");
            }
            // Any late segment may have an old timestamp, and a few have old SACK blocks.
            let segments = host.counter("TcpInSegs");
            for (name, percent) in [("TcpExtPAWSEstab", 10), ("TcpExtTCPSACKDiscard", 2)] {
                let count = host.counter(name);
                assert!(
                    100 * count <= percent * segments,
                    "{name} is {count} of {segments}"
                );
            }
        }
    }
}

impl Pair {
    pub(super) fn round_trip(&self) {
        self.client.stream_to(&self.server, 200);
        self.server.stream_to(&self.client, 200);
    }

    /// Makes a few round trips, which is enough to earn offload.
    pub(super) fn chat(&self) {
        (0..4).for_each(|_| self.round_trip());
    }

    /// Returns how many bytes went each way.
    #[track_caller]
    pub(super) fn chat_until_offloaded(&self, ringway: &Ringway) -> usize {
        let mut bytes = 0;
        let before = ringway.metric(OFFLOADED);
        eventually("the connection is offloaded", || {
            self.chat();
            bytes += 800;
            ringway.metric(OFFLOADED) > before
        });
        bytes
    }

    /// Waits for one more flow to have stayed in the relay for `cause`.
    #[track_caller]
    pub(super) fn chat_until_refused(&self, ringway: &Ringway, cause: &str) {
        let selector = format!("ringway_not_offloaded_total{{cause={cause}}}");
        let before = ringway.metric(&selector);
        eventually(&selector, || {
            self.chat();
            ringway.metric(&selector) > before
        });
    }

    /// Sends `len` bytes each way, both at once.
    pub(super) fn exchange(&self, len: usize) {
        thread::scope(|scope| {
            scope.spawn(|| self.client.stream_to(&self.server, len));
            self.server.stream_to(&self.client, len);
        });
    }

    /// Closes in order, with a last 3,000 bytes to the half-closed client.
    pub(super) fn part(self) {
        self.client.finish();
        self.server.expect_eof();
        self.server.stream_to(&self.client, 3000);
        self.server.finish();
        self.client.expect_eof();
    }
}

/// The two peers of a UDP flow.
pub(super) struct UdpPair {
    pub(super) client: Udp,
    pub(super) server: Udp,
    pub(super) front: SocketAddr,
}

impl UdpPair {
    pub(super) fn new(network: &Network, family: usize) -> Self {
        Self {
            client: network
                .client
                .enter(|| Udp::client(network.client_ip(family))),
            server: network
                .server
                .enter(|| Udp::at(network.backend(family).addr)),
            front: network.front(family),
        }
    }

    pub(super) fn offloaded(network: &Network, ringway: &Ringway, family: usize) -> Self {
        let pair = Self::new(network, family);
        pair.ping_until_offloaded(ringway);
        pair
    }

    /// Makes one round trip, and returns the address from which the balancer sent the request.
    #[track_caller]
    pub(super) fn ping(&self, len: usize) -> SocketAddr {
        let (request, reply) = (noise(len, len), noise(2 * len + 1, len));
        self.client.send(self.front, request);
        let balancer = self.server.expect(request);
        self.server.send(balancer, reply);
        assert_eq!(self.client.expect(reply), self.front);
        balancer
    }

    /// Returns how many round trips of 100 bytes that took.
    #[track_caller]
    pub(super) fn ping_until_offloaded(&self, ringway: &Ringway) -> usize {
        let mut count = 0;
        let before = ringway.metric(OFFLOADED);
        eventually("the flow is offloaded", || {
            self.ping(100);
            count += 1;
            ringway.metric(OFFLOADED) > before
        });
        count
    }
}
