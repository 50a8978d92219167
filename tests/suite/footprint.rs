//! What connections cost, and that ended ones cost nothing.

use std::net::SocketAddr;
use std::thread;

use ringway_tests::*;

#[apply(both_engines)]
fn an_idle_connection_costs_under_700_bytes(lab: &Lab) {
    const CONNECTIONS: usize = 9000;
    lab.needs_descriptors(19_000);
    let backend = Backend::new();
    let ringway = lab.start(Service::tcp([&backend]));
    let used_once = || {
        let (client, server) = backend.connect(FRONT);
        client.stream_to(&server, 100);
        server.stream_to(&client, 100);
        (client, server)
    };
    // The first traffic touches code and shared buffers, which no connection owns.
    for _ in 0..2000 {
        drop(used_once());
    }
    ringway.expect_clean_ends();
    let memory = ringway.resident_bytes();
    let descriptors = ringway.descriptors();

    let _idle: Vec<_> = (0..CONNECTIONS).map(|_| used_once()).collect();
    ringway.expect_metric("ringway_connections_active", CONNECTIONS);
    ringway.expect_no_spin();

    let each = ringway.resident_bytes().saturating_sub(memory) / CONNECTIONS;
    lab.figure(format!(
        "{each} bytes resident for each of {CONNECTIONS} idle connections"
    ));
    assert!(each < 700);
    assert!(ringway.descriptors() <= descriptors + 2 * CONNECTIONS);
}

#[apply(both_engines)]
fn a_connection_that_goes_idle_after_a_stream_keeps_no_pipe(lab: &Lab) {
    let backend = Backend::new();
    let ringway = lab.start(Service::tcp([&backend]));
    let before = ringway.descriptors();
    let idle: Vec<_> = (0..200).map(|_| backend.connect(FRONT)).collect();
    for (client, server) in &idle {
        server.stream_to(client, MIB);
    }
    assert!(ringway.metric("ringway_spliced_bytes_total") > 0);
    eventually("no more than a pool of pipes is left", || {
        ringway.descriptors() <= before + 2 * idle.len() + 64
    });
}

#[apply(both_engines)]
fn a_hundred_thousand_mixed_connections_leave_nothing_behind(lab: &Lab) {
    // Ports in TIME_WAIT would trouble whatever else uses the machine's loopback.
    lab.host();
    // Each client waits for its replies, so on a busy machine a few clients would take minutes.
    let lanes: [_; 16] = std::array::from_fn(|n| Lane::new([unused, unused6][n % 2]()));
    let ringway = lab.start(lanes.iter().map(Lane::config).collect::<String>());
    let run = |connections: usize| {
        thread::scope(|scope| {
            for lane in &lanes {
                scope.spawn(|| {
                    (0..connections / lanes.len()).for_each(|turn| lane.one_connection(turn))
                });
            }
        });
        for gauge in [
            "connections_active",
            "backend_connections_active",
            "udp_flows_active",
        ] {
            ringway.expect_metric(&format!("ringway_{gauge}"), 0);
        }
    };

    // Pools of buffers and pipes fill in the first traffic.
    run(8000);
    let memory = ringway.resident_bytes();
    let descriptors = ringway.descriptors();
    run(100_000);

    ringway.expect_metric("ringway_connections_total", 108_000);
    eventually("the descriptors are back", || {
        ringway.descriptors() <= descriptors + 8
    });
    // A worker releases its receive buffers only after an idle second.
    eventually("the receive buffers are given back", || {
        ringway.resident_bytes() < memory + 2 * MIB
    });
    let memory_after = ringway.resident_bytes();
    let descriptors_after = ringway.descriptors();
    lab.figure(format!(
        "over 100,000 connections, {descriptors} descriptors became {descriptors_after}, and {} KiB resident {}",
        memory / KIB,
        memory_after / KIB,
    ));
    // Leaking even the smallest allocation for each connection would take 3 MiB.
    assert!(memory_after < memory + 2 * MIB);
}

/// A listener that takes PROXY headers, and whose pool has a backend that refuses.
struct Lane {
    front: SocketAddr,
    backend: Backend,
    udp_backend: UdpServer,
}

impl Lane {
    fn new(front: SocketAddr) -> Self {
        Self {
            front,
            backend: Backend::new(),
            udp_backend: UdpServer::echo(),
        }
    }

    fn config(&self) -> String {
        let name = self.front.port().to_string();
        let tcp = Service::tcp([self.backend.addr, unused()])
            .named(&name)
            .on(self.front)
            .listener("accept_proxy_from = ['127.0.0.1/32', '::1/128']\ndeny = ['192.0.2.66/32']")
            .pool("passive_health = { fall = 3, duration = '100ms' }");
        let udp = Service::udp([&self.udp_backend])
            .named(&format!("{name}-udp"))
            .on(self.front)
            .listener("udp_replies = 1");
        format!("{tcp}{udp}")
    }

    fn one_connection(&self, turn: usize) {
        let client = Conn::open(self.front);
        let claim = |source| {
            header::with_tlv(
                &header::v2(addr(source), addr("192.0.2.2:2")),
                0xE0,
                noise(0, 100),
            )
        };
        match turn % 20 {
            0 => drop(client),
            1 => Self::be_refused(&client, b"no header"),
            2 => Self::be_refused(&client, &claim("192.0.2.66:1")),
            3 => {
                client.send(&claim("192.0.2.1:1")[..50]);
                client.reset();
                Udp::at(SocketAddr::new(self.front.ip(), 0)).ping(self.front);
            }
            _ => {
                client.send(claim("192.0.2.1:1"));
                let server = self.backend.accept();
                client.pair_with(&server);
                if turn.is_multiple_of(2) {
                    Self::talk(client, server, turn / 2)
                } else {
                    Self::talk(server, client, turn / 2)
                }
            }
        }
    }

    fn be_refused(client: &Conn, bytes: &[u8]) {
        client.send(bytes);
        client.expect_reset();
    }

    fn talk(sender: Conn, receiver: Conn, turn: usize) {
        sender.stream_to(&receiver, if turn.is_multiple_of(97) { MIB } else { 200 });
        match turn % 3 {
            0 => {
                sender.finish();
                receiver.expect_eof();
                receiver.stream_to(&sender, 200);
                drop(receiver);
                sender.expect_eof();
            }
            1 => {
                sender.reset();
                receiver.expect_reset();
            }
            _ => {
                sender.offer().unwrap();
                receiver.reset();
                sender.expect_reset();
            }
        }
    }
}
