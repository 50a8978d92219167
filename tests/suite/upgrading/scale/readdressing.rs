//! A listener changes its address, and still covers the one that its clients use.

use std::net::SocketAddr;

use ringway_tests::*;

/// Each entry is a listener's old host, its new host, and an address that both cover.
const CHANGES: [(&str, &str, SocketAddr); 7] = [
    ("", "127.0.0.1", FRONT),
    ("127.0.0.1", "", FRONT),
    ("", "[::1]", FRONT6),
    ("[::1]", "", FRONT6),
    ("0.0.0.0", "127.0.0.1", FRONT),
    ("", "0.0.0.0", FRONT),
    ("", "[::]", FRONT6),
];

/// Forty flows and a connection.
struct Sessions {
    front: SocketAddr,
    backend: Backend,
    udp_backend: Udp,
    flows: Vec<(Udp, SocketAddr)>,
    connection: Option<(Conn, Conn)>,
}

impl Sessions {
    fn new(front: SocketAddr) -> Self {
        let backend = Backend::new();
        Self {
            front,
            udp_backend: Udp::at(backend.addr),
            backend,
            flows: Vec::new(),
            connection: None,
        }
    }

    fn on(&self, host: &str) -> Service {
        Service::tcp_and_udp([&self.backend]).on(format!("{host}:{PORT}"))
    }

    fn open(&mut self) {
        for _ in 0..40 {
            let client = Udp::client(self.front.ip());
            let source = client.reach(self.front, &self.udp_backend);
            self.flows.push((client, source));
        }
        self.connection = Some(self.backend.connect(self.front));
    }

    #[track_caller]
    fn expect_kept(&self, ringway: &Ringway) {
        for (client, source) in &self.flows {
            assert_eq!(self.udp_backend.reach(*source, client), self.front);
            // A burst must stay in order while its flow changes workers.
            for number in 0..3 {
                client.send(self.front, [number]);
            }
            for number in 0..3 {
                assert_eq!(self.udp_backend.expect([number]), *source);
            }
            assert_eq!(self.udp_backend.reach(*source, client), self.front);
        }
        ringway.expect_metric("ringway_udp_flows_active", self.flows.len());
        let (client, server) = self.connection.as_ref().unwrap();
        client.stream_to(server, KIB);
    }
}

#[apply(both_engines)]
fn a_reload_keeps_every_flow(lab: &Lab) {
    for (before, after, front) in CHANGES {
        let mut sessions = Sessions::new(front);
        let mut ringway = lab.start(sessions.on(before));
        sessions.open();
        ringway.reload(sessions.on(after));
        sessions.expect_kept(&ringway);
        ringway.kill();
    }
}

#[apply(both_engines)]
fn a_reload_keeps_the_flows_of_a_worker_that_has_no_shard_any_more(lab: &Lab) {
    let mut sessions = Sessions::new(FRONT);
    let ringway = lab.start(sessions.on(""));
    sessions.open();
    ringway.reload(sessions.on("127.0.0.1").listener("shards = 1"));
    sessions.expect_kept(&ringway);
}

#[apply(both_engines)]
fn an_upgrade_keeps_every_flow_with_another_number_of_workers(lab: &Lab) {
    for (before, after, front) in CHANGES {
        let mut sessions = Sessions::new(front);
        let mut old = lab.start(sessions.on(before));
        sessions.open();
        lab.write("ringway.toml", sessions.on(after).to_string());
        let mut new = lab.take_over(&mut old);
        old.expect_log(&["handed over 1 connection and 40 UDP flows"]);
        sessions.expect_kept(&new);
        new.kill();
    }
}

#[apply(both_engines)]
fn flows_that_stay_quiet_after_the_change_survive_a_second_upgrade(lab: &Lab) {
    let mut sessions = Sessions::new(FRONT);
    let mut ringway = lab.start(sessions.on(""));
    sessions.open();
    lab.write("ringway.toml", sessions.on("127.0.0.1").to_string());
    for _ in 0..2 {
        ringway = lab.take_over(&mut ringway);
    }
    sessions.expect_kept(&ringway);
}

#[apply(both_engines)]
fn a_queued_client_keeps_waiting_when_an_upgrade_narrows_its_listener(lab: &Lab) {
    let backend = Server::named("only");
    let service = Service::tcp([backend.with("max_connections = 1")]).pool("queue_timeout = '1m'");
    let mut old = lab.start(service.clone().on(format!(":{PORT}")));
    let holder = greeted(FRONT).1;
    let queued = Conn::open(FRONT);
    old.expect_metric("ringway_connections_active", 2);
    lab.write("ringway.toml", service.on(FRONT).to_string());
    let _new = lab.take_over(&mut old);
    drop(holder);
    assert_eq!(queued.read_line(), "only");
}

#[apply(one_engine)]
fn flows_that_no_listener_takes_are_not_counted_as_moved(lab: &Lab) {
    let backend = Udp::backend();
    let service = Service::udp([&backend]);
    let ringway = lab.start(service.clone().on(format!(":{PORT}")));
    for front in [FRONT, FRONT, FRONT, FRONT6, FRONT6] {
        Udp::client(front.ip()).reach(front, &backend);
    }
    lab.write("ringway.toml", service.on(FRONT).to_string());
    let said = ringway.admin("upgrade").success();
    assert!(said.contains("3 UDP flows (2 more ended"), "{said}");
    ringway.expect_log(&["took over 0 connections and 3 UDP flows"]);
    ringway.expect_metric("ringway_udp_flows_active", 3);
}
