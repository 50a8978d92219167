//! Backends that fail, and come back.

use std::time::Instant;

use ringway_tests::http::Endpoint;
use ringway_tests::*;

/// A backend on TCP and UDP, with a health endpoint on another port.
struct Checked {
    name: &'static str,
    tcp: Server,
    _udp: UdpServer,
    health: Endpoint,
}

impl Checked {
    fn new(name: &'static str) -> Self {
        let tcp = Server::named(name);
        Self {
            name,
            _udp: UdpServer::named_at(name, tcp.addr),
            tcp,
            health: Endpoint::at(unused(), 200),
        }
    }

    fn table(&self) -> String {
        self.tcp.with(&format!(
            "name = '{}', health_port = {}",
            self.name,
            self.health.server.addr.port()
        ))
    }

    fn fail(&self, ringway: &Ringway) {
        self.health.answer(503, "");
        ringway.expect_down(self.name);
    }
}

fn service<const N: usize>(backends: [&Checked; N]) -> Service {
    Service::tcp_and_udp(backends.map(Checked::table)).checked("kind = 'http', timeout = '10s'")
}

#[apply(both_engines)]
fn a_backend_that_fails_its_check_keeps_its_connections_and_gets_no_new_ones(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Checked::new);
    let ringway = lab.start(service([&a, &b]));
    ringway.expect_count_up(2);
    let held = [(); 8].map(|()| greeted(FRONT));

    a.fail(&ringway);
    assert_eq!(tally(greetings(FRONT, 10)), "b=10");
    for (_, client) in &held {
        client.ping();
    }
    ringway.expect_log(&["down", "503"]);

    a.health.answer(200, "");
    ringway.expect_up("a");
    assert!(greetings(FRONT, 10).contains(&"a".into()));
}

#[apply(both_engines)]
fn on_backend_down_can_close_that_backends_connections(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Checked::new);
    let ringway = lab.start(service([&a, &b]).pool("on_backend_down = 'close'"));
    ringway.expect_count_up(2);
    let (on_a, on_b): (Vec<_>, Vec<_>) = (0..8)
        .map(|_| greeted(FRONT))
        .partition(|(name, _)| name == "a");

    a.fail(&ringway);
    for (_, client) in &on_a {
        client.expect_reset();
    }
    for (_, client) in &on_b {
        client.ping();
    }
    ringway.expect_errors("backend_down", on_a.len());
    assert!(!on_a.is_empty());
}

#[apply(both_engines)]
fn a_flow_leaves_an_unhealthy_backend_at_once_and_others_stay(lab: &Lab) {
    let [a, b, c] = ["a", "b", "c"].map(Checked::new);
    let ringway = lab.start(service([&a, &b, &c]));
    ringway.expect_count_up(3);
    let clients = [(); 12].map(|()| Udp::client(FRONT.ip()));
    let ask_all = || clients.each_ref().map(|client| client.ask(FRONT));
    let before = ask_all();

    a.fail(&ringway);
    let after = ask_all();
    for (before, after) in before.iter().zip(&after) {
        assert!(
            after != "a" && (before == "a" || before == after),
            "{before} became {after}"
        );
    }
    a.health.answer(200, "");
    ringway.expect_up("a");
    assert_eq!(ask_all(), after);
}

#[apply(both_engines)]
fn with_every_backend_down_clients_are_rejected_or_tried_as_asked(lab: &Lab) {
    let a = Checked::new("a");
    {
        let ringway = lab.start(service([&a]));
        ringway.expect_up("a");
        a.fail(&ringway);
        Conn::expect_turned_away(None, FRONT);
        Udp::client(FRONT.ip()).send(FRONT, "anyone?");
        ringway.expect_errors("no_backend", 1);
        ringway.expect_drops("no_backend", 1);
        assert_eq!(a.tcp.accepted(), 0);
        assert_eq!(ringway.probe("/livez"), 200);
    }
    let ringway = lab.start(service([&a]).pool("on_all_down = 'try'"));
    assert_eq!(greeted(FRONT).0, "a");
    assert_eq!(Udp::client(FRONT.ip()).ask(FRONT), "a");
    ringway.expect_down("a");
}

/// The test answers each probe itself. The next probe's arrival shows that the result was counted.
#[apply(one_engine)]
fn rise_and_fall_count_results_in_a_row(lab: &Lab) {
    let backend = Backend::new();
    let check = "health = { interval = '50ms', timeout = '1h', rise = 2, fall = 3, steps = [{ expect = 'up' }] }";
    let ringway = lab.start(Service::tcp([&backend]).pool(check));
    let mut probe = backend.accept();
    for (result, state) in "+--+---+-++".chars().zip("UUUUUUDDDDU".chars()) {
        probe.send(if result == '+' { "up" } else { "no" });
        drop(probe);
        probe = backend.accept();
        if state == 'U' {
            ringway.expect_up(&backend)
        } else {
            ringway.expect_down(&backend)
        }
    }
}

#[apply(both_engines)]
fn at_start_clients_wait_for_the_first_round_of_probes(lab: &Lab) {
    let backend = Server::named("a");
    let health = Backend::new();
    let check = format!(
        "health = {{ port = {}, timeout = '1h', steps = [{{ expect = 'up' }}] }}",
        health.addr.port()
    );
    let _ringway = lab.launch(Service::tcp([&backend]).pool(&check)).spawn();
    let probe = health.accept();
    eventually("the listener is bound", || !Conn::is_refused(FRONT));

    let client = Conn::open(FRONT);
    client.expect_silence(millis(500));
    assert_eq!(backend.accepted(), 0);
    probe.send("up");
    client.expect("a\n");
}

#[apply(both_engines)]
fn a_backend_that_joins_is_probed_at_once_and_waits_for_its_first_pass(lab: &Lab) {
    let ([a, b], health) = (["a", "b"].map(Server::named), Backend::new());
    let old = Service::tcp([&a])
        .pool("health = { interval = '1h', timeout = '1h', steps = [{ expect = \"\\n\" }] }");
    let ringway = lab.start(&old);
    ringway.expect_up(&a);

    ringway.reload(old.to([
        a.to_string(),
        b.with(&format!("health_port = {}", health.addr.port())),
    ]));
    let probe = health.accept();
    assert_eq!(tally(greetings(FRONT, 10)), "a=10");
    probe.send("\n");
    ringway.expect_up(&b);
    assert!(greetings(FRONT, 10).contains(&"b".into()));
}

#[apply(both_engines)]
fn a_failing_backend_is_ejected_for_a_time(lab: &Lab) {
    let a = unused();
    let b = Server::named("b");
    let ringway =
        lab.start(Service::tcp([a, b.addr]).pool("passive_health = { fall = 3, duration = '3s' }"));
    let started = Instant::now();
    assert_eq!(tally(greetings(FRONT, 30)), "b=30");
    ringway.expect_metric(
        &format!("ringway_backend_ejections_total{{backend={a}}}"),
        1,
    );
    ringway.expect_metric("ringway_backend_errors_total{cause=refused}", 3);

    let _a = Server::named_at("a", a);
    eventually("it gets clients again", || greeted(FRONT).0 == "a");
    assert!(
        started.elapsed() > millis(2900),
        "after {:?}",
        started.elapsed()
    );
}

#[apply(both_engines)]
fn only_failures_in_a_row_eject(lab: &Lab) {
    let flaky = unused();
    let spare = Server::named("spare");
    let ringway = lab.start(Service::tcp([flaky, spare.addr]).pool("balance = 'first'"));
    for _ in 0..4 {
        assert_eq!(tally(greetings(FRONT, 2)), "spare=2");
        let _up = Server::named_at("flaky", flaky);
        assert_eq!(greeted(FRONT).0, "flaky");
    }
    assert_eq!(ringway.metric("ringway_backend_ejections_total"), 0);
}

#[apply(both_engines)]
fn passive_health_can_be_turned_off(lab: &Lab) {
    let live = Server::named("live");
    let ringway = lab.start(
        Service::tcp([unused(), live.addr]).pool("balance = 'first'\npassive_health = 'off'"),
    );
    assert_eq!(tally(greetings(FRONT, 20)), "live=20");
    ringway.expect_metric("ringway_backend_errors_total{cause=refused}", 20);
    assert_eq!(ringway.metric("ringway_backend_ejections_total"), 0);
}

#[apply(both_engines)]
fn a_probe_that_gets_no_descriptor_blames_no_backend(lab: &Lab) {
    let a = Checked::new("a");
    let ringway = lab.start(service([&a]).pool("on_backend_down = 'close'"));
    let (_, client) = greeted(FRONT);
    ringway.limit_descriptors(3);
    client.expect_silence(secs(2));
    ringway.limit_descriptors(1024);
    a.health.expect_requests(2);
    client.ping();
}
