//! The commands for an incident: `kill`, `drain --wait`, `weight` and `top`.

use std::net::SocketAddr;
use std::thread;

use ringway_tests::*;

const OTHER: SocketAddr = SocketAddr::new(FRONT.ip(), PORT + 1);

fn echoed(from: &str, front: SocketAddr) -> Conn {
    let client = Conn::open_from(ip(from), front);
    client.ping();
    client
}

#[apply(both_engines)]
fn kill_ends_what_matches_every_filter_and_nothing_else(lab: &Lab) {
    let [a, b] = [Server::echo(), Server::echo()];
    let _datagrams = UdpServer::echo_at(a.addr);
    let other = Service::tcp([b.with("name = 'b'")])
        .named("other")
        .on(OTHER);
    let ringway = lab.start(format!(
        "access_log = 'access.log'\n{}{other}",
        Service::tcp_and_udp([&a])
    ));
    let [near, far, on_other] = [
        ("127.0.1.1", FRONT),
        ("127.0.2.1", FRONT),
        ("127.0.1.1", OTHER),
    ]
    .map(|(from, to)| echoed(from, to));
    let flow = Udp::client(ip("127.0.1.2"));
    flow.ping(FRONT);
    let listed = |filters| {
        ringway.admin_json(&format!("connections {filters}"))["connections"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(listed("--client 127.0.1.0/24"), 3);
    assert_eq!(listed("--pool other"), 1);

    let killed = ringway
        .admin("kill --client 127.0.1.0/24 --pool main")
        .success();
    assert_eq!(killed, "killed 1 connection and 1 UDP flow\n");
    near.expect_reset();
    far.ping();
    on_other.ping();
    ringway.admin("kill --backend b").success();
    on_other.expect_reset();
    ringway.admin("kill --listener main").success();
    far.expect_reset();
    ringway.expect_errors("killed", 3);
    eventually_eq(
        "the killed in the log",
        || {
            lab.read("access.log")
                .matches("closed_by=ringway reason=killed")
                .count()
        },
        4,
    );
    ringway.expect_log(&["killed 1 connection and 1 UDP flow", "127.0.1.0/24"]);
    assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
    flow.ping(FRONT);
}

#[apply(one_engine)]
fn a_pool_s_queued_clients_are_killed_with_it(lab: &Lab) {
    let backend = Server::echo();
    let service = Service::tcp([backend.with("max_connections = 1")]);
    let ringway = lab.start(service.pool("queue_timeout = '1m'"));
    let clients = [echoed("127.0.0.1", FRONT), Conn::open(FRONT)];
    ringway.expect_metric("ringway_connections_active", 2);
    ringway.admin("kill --pool main").success();
    clients.iter().for_each(Conn::expect_reset);
    ringway.expect_errors("killed", 2);
}

#[apply(one_engine)]
fn mistakes_kill_nothing(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab.start(Service::tcp([&backend]));
    let client = echoed("127.0.0.1", FRONT);
    for (command, cause) in [
        ("kill", "--listener"),
        ("kill --pool mian", "did you mean `main`"),
        (
            "kill --listener main --backend nothing",
            "there is no backend",
        ),
        ("kill --client 10.0.0.0/33", "is not a network"),
        ("top --interval 100ms --pool mian", "there is no pool"),
        ("drain --wait", "<BACKEND>"),
        ("drain main 127.0.0.1 --wait --close", "--timeout"),
        ("drain main 127.0.0.1 --wait --timeout 5", "needs a unit"),
        ("weight main 127.0.0.1 65536", "0 to 65535"),
        ("weight main nothing 1", "has no backend"),
    ] {
        ringway.admin(command).failure(2, &[cause]);
    }
    client.ping();
    assert_eq!(ringway.metric("ringway_backend_draining"), 0);
}

#[apply(both_engines)]
fn a_drain_waits_until_the_backend_is_empty_also_over_an_upgrade(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let mut old =
        lab.start(Service::tcp([a.with("name = 'a'"), b.to_string()]).pool("balance = 'first'"));
    let clients = [greeted(FRONT).1, greeted(FRONT).1];
    let mut waiting = lab.ringway("drain main a --wait").spawn();
    waiting.expect_log(&["2 left"]);
    let (name, _elsewhere) = greeted(FRONT);
    assert_eq!(name, "b");
    let _new = lab.take_over(&mut old);
    let [first, second] = clients;
    drop(first);
    waiting.expect_log(&["1 left"]);
    assert!(waiting.is_running());
    drop(second);
    assert_eq!(waiting.finish().success(), "a in pool main is empty\n");
}

#[apply(one_engine)]
fn a_drain_fails_at_its_timeout_or_closes_what_is_left(lab: &Lab) {
    let backend = Server::echo();
    let named = format!(
        "{{ address = 'localhost:{}', name = 'a' }}",
        backend.addr.port()
    );
    let ringway = lab.start(Service::tcp([named]));
    let client = echoed("127.0.0.1", FRONT);
    ringway
        .admin("drain main localhost --wait --timeout 200ms")
        .failure(1, &["1 left", "--close"]);
    client.ping();

    let mut waiting = lab.ringway("drain main a --wait").spawn();
    waiting.expect_log(&["1 left"]);
    ringway.admin("resume main a").success();
    waiting.finish().failure(1, &["resumed"]);

    let output = ringway
        .admin("drain main localhost --wait --timeout 0 --close")
        .success();
    assert!(
        output.starts_with("killed 1 connection") && output.ends_with("is empty\n"),
        "{output}"
    );
    client.expect_reset();
}

#[apply(one_engine)]
fn a_weight_lasts_until_it_is_reset(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let service = |keys| Service::tcp([a.with(keys), b.to_string()]);
    let mut old = lab.start(service("name = 'a'"));
    old.admin("weight main a 3").success();
    assert_eq!(tally(greetings(FRONT, 8)), "a=6 b=2");
    old.reload(service("name = 'renamed', weight = 7"));
    let new = lab.take_over(&mut old);
    assert_eq!(tally(greetings(FRONT, 8)), "a=6 b=2");
    assert_fields(
        &new.backends()[0],
        json!({ "weight": 3, "configured_weight": 7 }),
    );
    assert!(new.admin("status").success().contains("3 (configured 7)"));
    assert_eq!(new.metric("ringway_backend_weight{backend=renamed}"), 3);

    new.admin("weight main renamed 0").success();
    assert_eq!(tally(greetings(FRONT, 4)), "b=4");
    new.admin("weight main renamed reset").success();
    assert_eq!(tally(greetings(FRONT, 8)), "a=7 b=1");
}

#[apply(both_engines)]
fn top_counts_what_happens_within_its_interval(lab: &Lab) {
    let backend = Server::echo();
    let _ringway = lab.start(Service::tcp([&backend]).listener("deny = '127.0.0.4'"));
    let idle = [(); 2].map(|()| echoed("127.0.0.2", FRONT));
    idle[0].stream_to(&idle[0], MIB);
    let measure = |flags: &str| {
        thread::scope(|scope| {
            let top = scope.spawn(|| {
                lab.ringway(&format!("top --interval 500ms {flags}"))
                    .finish()
                    .success()
            });
            while !top.is_finished() {
                echoed("127.0.0.3", FRONT);
                for _ in 0..3 {
                    Conn::expect_turned_away(Some(addr("127.0.0.4:0")), FRONT);
                }
                thread::sleep(millis(5));
            }
            top.join().unwrap()
        })
    };
    let top: Value = serde_json::from_str(&measure("--json")).unwrap();
    let quiet = json!({ "client": "127.0.0.2", "open": 2, "new": 0, "bytes_to_backend": 0 });
    assert_fields(
        &top["clients"],
        json!([{ "client": "127.0.0.3" }, { "client": "127.0.0.4", "bytes_to_client": 0 }, quiet]),
    );
    let bytes = &top["clients"][0]["bytes_to_backend"];
    assert_fields(
        &top["backends"],
        json!([{ "pool": "main", "bytes_to_backend": bytes }]),
    );

    let table = measure("--sort open --limit 1");
    assert!(
        table.contains("127.0.0.2")
            && !table.contains("127.0.0.3")
            && table.contains(&backend.to_string()),
        "{table}"
    );
}
