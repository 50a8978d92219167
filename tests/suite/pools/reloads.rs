//! A connection sees one configuration, and a backend keeps its identity through reloads.

use ringway_tests::http::Endpoint;
use ringway_tests::tls::hello;
use ringway_tests::*;
use serde_json::json;

const SNI: &str = "sni = { 'a.test' = 'main' }";

/// Sends the first half of `bytes`, reloads, and sends the rest.
fn across_reload(ringway: &Ringway, bytes: &[u8], config: Service) -> Conn {
    let (client, (first, rest)) = (Conn::open(FRONT), bytes.split_at(bytes.len() / 2));
    client.send(first);
    ringway.expect_metric("ringway_connections_active", 1);
    ringway.reload(config);
    client.send(rest);
    client
}

fn slow_greeter(backend: &Backend) -> Service {
    Service::tcp([backend]).listener("handshake_timeout = '1h'")
}

#[apply(both_engines)]
fn a_client_in_its_hello_gets_the_new_backend_with_the_new_header(lab: &Lab) {
    let old = Backend::new();
    let new = Backend::new();
    let hello = hello("a.test");
    let ringway = lab.start(
        slow_greeter(&old)
            .listener(SNI)
            .listener("send_proxy = 'v2'"),
    );
    let _client = across_reload(&ringway, &hello, slow_greeter(&new).listener(SNI));
    new.accept().expect(&hello);
}

#[apply(both_engines)]
fn a_client_whom_the_new_rules_deny_gets_the_old_backend_with_the_old_header(lab: &Lab) {
    let old = Backend::new();
    let new = Backend::new();
    let hello = hello("a.test");
    let ringway = lab.start(
        slow_greeter(&old)
            .listener(SNI)
            .listener("send_proxy = 'v2'"),
    );
    let strict = slow_greeter(&new)
        .listener(SNI)
        .listener("allow = '192.0.2.0/24'");
    let _client = across_reload(&ringway, &hello, strict);
    let server = old.accept();
    header::read_v2(&server);
    server.expect(&hello);
    assert!(!new.was_dialled());
}

#[apply(both_engines)]
fn a_header_that_the_new_rules_would_not_believe_reaches_no_new_backend(lab: &Lab) {
    let (old, new) = (Backend::new(), Backend::new());
    let trusting = slow_greeter(&old).listener("accept_proxy_from = '127.0.0.1'");
    let ringway = lab.start(trusting);
    let header = header::v1(addr("192.0.2.1:1"), FRONT);
    let client = across_reload(
        &ringway,
        &header,
        slow_greeter(&new).listener("send_proxy = 'v1'"),
    );
    client.send("hello");
    old.accept().expect("hello");
}

#[apply(both_engines)]
fn a_queued_client_gets_the_new_backend_with_the_new_header(lab: &Lab) {
    let (old, new) = (Backend::new(), Backend::new());
    let full = Service::tcp([format!("{{ address = '{old}', max_connections = 1 }}")]);
    let ringway = lab.start(full.pool("queue_timeout = '1h'"));
    let _first = old.connect(FRONT);
    let _queued = Conn::open(FRONT);
    eventually("it waits", || {
        ringway.status()["pools"][0]["connections_queued"] == 1
    });
    ringway.reload(Service::tcp([&new]).listener("send_proxy = 'v2'"));
    header::read_v2(&new.accept());
}

#[apply(both_engines)]
fn a_flow_that_stays_on_a_removed_backend_keeps_its_header(lab: &Lab) {
    let old = Udp::backend();
    let new = Udp::backend();
    let client = Udp::client(FRONT.ip());
    let service = Service::udp([&old]).pool("udp_on_backend_removed = 'drain'");
    let ringway = lab.start(&service);
    client.reach(FRONT, &old);
    ringway.reload(service.to([&new]).listener("send_proxy_udp = 'every'"));
    client.reach(FRONT, &old);
}

/// A backend limited to two clients and checked on another port, and a second to replace it.
struct Limited {
    server: Server,
    health: Endpoint,
    spare: Server,
}

impl Limited {
    fn new() -> Self {
        Self {
            server: Server::named("limited"),
            health: Endpoint::at(unused(), 200),
            spare: Server::named("spare"),
        }
    }

    fn named(&self, name: &str) -> Service {
        let port = self.health.server.addr.port();
        let keys = format!("name = '{name}', max_connections = 2, health_port = {port}");
        Service::tcp([self.server.with(&keys)])
            .checked("kind = 'http', timeout = '10s'")
            .pool("on_backend_down = 'close'\nqueue_timeout = '100ms'")
    }

    /// Starts with two clients, and returns them.
    fn fill<'a>(&self, lab: &'a Lab) -> (Ringway<'a>, [Conn; 2]) {
        let ringway = lab.start(self.named("a"));
        ringway.expect_up("a");
        (ringway, [(); 2].map(|()| greeted(FRONT).1))
    }

    #[track_caller]
    fn expect_full_until_down(&self, ringway: &Ringway, name: &str, held: &[Conn]) {
        ringway.expect_up(name);
        Conn::expect_turned_away(None, FRONT);
        for conn in held {
            conn.ping();
        }
        assert_eq!(ringway.backends()[0]["connections_active"], 2);
        self.health.answer(503, "");
        for conn in held {
            conn.expect_reset();
        }
    }
}

#[apply(both_engines)]
fn a_backend_that_leaves_and_returns_keeps_its_connections(lab: &Lab) {
    let limited = Limited::new();
    let (ringway, held) = limited.fill(lab);
    ringway.reload(Service::tcp([&limited.spare]));
    assert_fields(
        &ringway.backends()[1],
        json!({"name": "a", "state": "removed", "connections_active": 2}),
    );
    ringway.reload(limited.named("a"));
    limited.expect_full_until_down(&ringway, "a", &held);
}

#[apply(both_engines)]
fn a_backend_that_returns_down_loses_its_connections(lab: &Lab) {
    let limited = Limited::new();
    let (ringway, held) = limited.fill(lab);
    ringway.reload(Service::tcp([&limited.spare]));
    limited.health.answer(503, "");
    ringway.reload(limited.named("a"));
    for conn in &held {
        conn.expect_reset();
    }
}

#[apply(one_engine)]
fn a_removed_backend_leaves_the_status_with_its_last_connection(lab: &Lab) {
    let limited = Limited::new();
    let (ringway, held) = limited.fill(lab);
    ringway.reload(Service::tcp([&limited.spare]));
    assert_eq!(ringway.backends().len(), 2);
    drop(held);
    eventually_eq("the backends", || ringway.backends().len(), 1);
}

#[apply(both_engines)]
fn a_renamed_backend_keeps_its_connections(lab: &Lab) {
    let limited = Limited::new();
    let (ringway, held) = limited.fill(lab);
    ringway.reload(limited.named("b"));
    limited.expect_full_until_down(&ringway, "b", &held);
}

#[apply(both_engines)]
fn a_pool_that_leaves_and_returns_keeps_its_connections(lab: &Lab) {
    let limited = Limited::new();
    let (ringway, held) = limited.fill(lab);
    ringway.reload(Service::tcp([&limited.spare]).named("other"));
    ringway.reload(limited.named("a"));
    assert_eq!(ringway.metric("ringway_connections_active"), 2);
    limited.expect_full_until_down(&ringway, "a", &held);
}

#[apply(both_engines)]
fn a_backend_that_leaves_in_an_upgrade_and_returns_keeps_its_connections(lab: &Lab) {
    let limited = Limited::new();
    let (mut old, held) = limited.fill(lab);
    lab.write("ringway.toml", Service::tcp([&limited.spare]).to_string());
    let ringway = lab.take_over(&mut old);
    assert_eq!(ringway.backends()[1]["state"], "removed");
    ringway.reload(limited.named("a"));
    limited.expect_full_until_down(&ringway, "a", &held);
}
