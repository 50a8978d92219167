//! The ports from which Ringway dials on a client's behalf.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::*;

const RANGE: &str = "net.ipv4.ip_local_port_range";
const RESERVED: &str = "net.ipv4.ip_local_reserved_ports";

/// A transparent listener on port 80, between a host of clients and one of backends.
struct Site<'a> {
    ringway: Ringway<'a>,
    clients: Host,
    front: Link,
    tcp: [Backend; 2],
    udp: [Udp; 2],
}

impl<'a> Site<'a> {
    fn start(lab: &'a Lab) -> Self {
        let (clients, front) = lab.host().add_neighbour();
        let (backends, back) = lab.host().add_neighbour();
        let tcp = backends.enter(|| back.far.map(|ip| Backend::at(at(ip, 80))));
        let udp = backends.enter(|| back.far.map(|ip| Udp::at(at(ip, 80))));
        let service = Service::tcp_and_udp(&tcp).on(":80");
        let service = service.listener("mode = 'transparent'");
        Self {
            ringway: lab.start(service.pool("connect_timeout = '1s'")),
            clients,
            front,
            tcp,
            udp,
        }
    }

    fn connect(&self, family: usize) -> (Conn, Conn) {
        let to = at(self.front.near[family], 80);
        self.clients.enter(|| self.tcp[family].connect(to))
    }

    /// Opens 50 connections and 50 flows in each family, and returns the ports that backends saw.
    fn ports_seen(&self) -> BTreeSet<u16> {
        let mut ports = BTreeSet::new();
        for family in FAMILIES.repeat(50) {
            let from = self.front.far[family];
            let client = self.clients.enter(|| Udp::at(at(from, 0)));
            let of_flow = client.reach(at(self.front.near[family], 80), &self.udp[family]);
            for seen in [self.connect(family).1.peer(), of_flow] {
                assert_eq!(seen.ip(), from);
                ports.insert(seen.port());
            }
        }
        ports
    }
}

#[apply(both_engines)]
fn no_port_is_taken_from_the_clients_range_or_the_node_ports(lab: &Lab) {
    let ranges: [RangeInclusive<u16>; 3] = [32768..=60999, 49152..=65535, 10000..=40000];
    for range in ranges {
        let site = Site::start(lab);
        let setting = format!("{} {}", range.start(), range.end());
        site.clients.sysctl(RANGE, &setting);
        lab.host().sysctl(RANGE, &setting);
        let ports = site.ports_seen();
        assert!(ports.len() > 150, "{ports:?}");
        for port in ports {
            let is_node_port = (30000..=32767).contains(&port);
            assert!(
                !range.contains(&port) && !is_node_port && port > 1023,
                "{port}"
            );
        }
    }
}

#[apply(both_engines)]
fn a_clients_direct_connections_outlive_those_through_us(lab: &Lab) {
    forward(lab.host());
    let site = Site::start(lab);
    // Equal and narrow ranges make a collision certain, if the host's range is used.
    for host in [lab.host(), &site.clients] {
        host.sysctl(RANGE, "40000 40199");
    }
    for family in FAMILIES {
        let backend = &site.tcp[family];
        let connect = |_| site.clients.enter(|| backend.connect(backend.addr));
        let direct: Vec<_> = (0..50).map(connect).collect();
        for _ in 0..100 {
            let (client, server) = site.connect(family);
            client.stream_to(&server, 1);
        }
        for (client, server) in &direct {
            server.stream_to(client, 1);
        }
    }
    assert_eq!(site.ringway.metric("ringway_backend_errors_total"), 0);
}

#[apply(both_engines)]
fn one_client_holds_more_connections_than_a_range_has_ports_and_over_a_takeover(lab: &Lab) {
    lab.needs_descriptors(16_000);
    let mut site = Site::start(lab);
    let mut open: Vec<_> = (0..4600).map(|_| site.connect(0)).collect();
    site.ringway = lab.take_over(&mut site.ringway);
    open.extend((0..400).map(|_| site.connect(0)));
    let ports: BTreeSet<_> = open.iter().map(|(_, it)| it.peer().port()).collect();
    assert_eq!(ports.len(), open.len());
    assert_eq!(ports.range(30000..61000).next(), None);
    assert_eq!(
        site.ringway
            .metric("ringway_resource_exhausted_total{resource=ports}"),
        0
    );
}

#[apply(both_engines)]
fn a_port_in_time_wait_is_used_again(lab: &Lab) {
    lab.host().sysctl(RESERVED, "1024-61999,62500-65535");
    let site = Site::start(lab);
    site.clients.sysctl(RANGE, "32768 49000");
    for _ in 0..700 {
        let (client, server) = site.connect(0);
        assert!((62000..62500).contains(&server.peer().port()));
        client.finish();
        server.expect_eof();
        server.finish();
        client.expect_eof();
    }
}

#[apply(both_engines)]
fn a_client_without_ports_is_a_shortage(lab: &Lab) {
    lab.host().sysctl(RESERVED, "1024-32767,61000-65535");
    let site = Site::start(lab);
    let to = at(site.front.near[0], 80);
    site.clients.enter(|| Conn::expect_turned_away(None, to));
    site.ringway.expect_errors("out_of_resources", 1);
    let client = site.clients.enter(|| Udp::client(site.front.far[0]));
    client.send(to, "hello");
    site.udp[0].expect_silence();
    assert!(
        site.ringway
            .metric("ringway_resource_exhausted_total{resource=ports}")
            > 1
    );
    assert_eq!(site.ringway.metric("ringway_backend_errors_total"), 0);
    site.ringway.expect_no_spin();
}
