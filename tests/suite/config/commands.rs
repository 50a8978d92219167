//! The command line.

use std::net::SocketAddr;

use ringway_tests::*;

#[apply(both_engines)]
fn run_needs_no_file(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let _udp = [UdpServer::echo_at(a.addr), UdpServer::echo_at(b.addr)];
    let arguments = format!("run --listen tcp://{FRONT} --listen udp://{FRONT6} --to {a},{b}");
    let ringway = lab.ringway(&arguments).on_engine().workers(1).start();
    assert_eq!(tally(greetings(FRONT, 4)), "a=2 b=2");
    Udp::client(FRONT6.ip()).ping(FRONT6);
    ringway.expect_metric("ringway_connections_total{listener=default}", 4);
}

#[apply(one_engine)]
fn simple_listener_and_pool_keys_are_flags(lab: &Lab) {
    let backend = Backend::new();
    let keys = "--send-proxy v1 --idle-timeout 1s --deny 127.0.0.2/32 --balance first --source-address 127.0.0.7";
    let _ringway = lab
        .ringway(&format!("run --listen tcp://{FRONT} --to {backend} {keys}"))
        .start();
    Conn::expect_turned_away(Some(addr("127.0.0.2:0")), FRONT);
    let (client, server) = backend.connect(FRONT);
    assert_eq!(server.peer().ip(), ip("127.0.0.7"));
    server.expect(header::v1(client.local(), FRONT));
    client.expect_reset();
}

#[apply(one_engine)]
fn bad_usage_exits_2_and_says_what_is_missing(lab: &Lab) {
    for (arguments, word) in [
        ("", "Usage"),
        ("chekc", "check"),
        ("run", "--listen"),
        ("run --listen tcp://127.0.0.1:18000", "--to"),
        ("run --to 127.0.0.1:18001", "--listen"),
        (
            "run --listen http://127.0.0.1:18000 --to 127.0.0.1:18001",
            "tcp, udp",
        ),
        ("run --drain-timout 1s", "--drain-timeout"),
        ("completions csh", "bash"),
    ] {
        let outcome = lab.ringway(arguments).finish();
        assert_eq!(outcome.stdout, "", "for {arguments:?}");
        outcome.failure(2, &[word]);
    }
}

#[apply(one_engine)]
fn check_binds_and_creates_nothing(lab: &Lab) {
    let _taken = [FRONT, HEALTH].map(Backend::at);
    lab.check(format!(
        "healthz_bind_address = '{HEALTH}'\naccess_log = 'access'\n{}",
        Service::tcp([unused()])
    ))
    .success();
    assert!(!lab.path("admin.sock").exists() && !lab.path("access").exists());
}

#[apply(one_engine)]
fn the_version_goes_to_stdout(lab: &Lab) {
    assert!(
        lab.ringway("--version")
            .finish()
            .success()
            .contains(env!("CARGO_PKG_VERSION"))
    );
}

#[apply(one_engine)]
fn output_into_a_closed_pipe_is_no_panic(lab: &Lab) {
    for arguments in [
        "completions bash",
        "check --listen tcp://:1 --to 127.0.0.1:2",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let outcome = lab.ringway(arguments).stdout(writer).finish();
        assert_eq!(outcome.stderr, "");
    }
}

#[apply(one_engine)]
fn completions_know_the_flags(lab: &Lab) {
    for shell in ["zsh", "fish", "bash"] {
        let script = lab
            .ringway(&format!("completions {shell}"))
            .finish()
            .success();
        assert!(script.contains("healthz-bind-address"), "for {shell}");
        lab.write("completions", script);
    }
    lab.run("bash", "-n completions").success();
}

#[apply(both_engines)]
fn the_demo_carries_its_own_traffic_on_loopback_alone(lab: &Lab) {
    let host = lab.host();
    let mut demo = lab.ringway("demo").on_engine().spawn();
    eventually("the demo prints its page's address", || {
        demo.stdout().contains(&format!("http://{METRICS}"))
    });
    for counter in [
        "ringway_bytes_total",
        "ringway_connections_total",
        "ringway_datagrams_total{direction=to_client}",
    ] {
        eventually(counter, || demo.metric(counter) > 0);
    }
    for socket in host.run("ss", "-Hltun").lines() {
        let local: SocketAddr = socket
            .split_whitespace()
            .nth(4)
            .unwrap()
            .parse()
            .expect(socket);
        assert!(local.ip().is_loopback(), "{socket}");
    }
    demo.signal(Signal::INT);
    demo.finish().success();
}
