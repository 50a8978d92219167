//! The admin socket, and the commands that use it.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::thread;

use ringway_tests::http::Endpoint;
use ringway_tests::*;
use rustix::process::Uid;

#[apply(both_engines)]
fn status_tells_of_listeners_backends_and_the_last_failure(lab: &Lab) {
    let (well, sick) = (Endpoint::at(unused(), 200), Endpoint::at(unused(), 503));
    let backends = [
        well.server.with("name = 'well', weight = 2"),
        sick.server.with("name = 'sick'"),
    ];
    let ringway = lab.start(Service::tcp(backends).checked("kind = 'http', timeout = '10s'"));
    let client = Conn::open(FRONT);
    client.send("GET");
    ringway.expect_metric("ringway_bytes_total", 3);
    eventually("both are probed", || {
        !ringway.status().to_string().contains("checking")
    });

    for status in [ringway.admin_json("status"), ringway.status()] {
        assert_fields(
            &status,
            json!({
                "state": "serving",
                "engine": lab.engine.name(),
                "workers": 2,
                "listeners": [{ "name": "main", "pool": "main", "connections_active": 1, "bytes_to_backend": 3 }],
                "pools": [{ "name": "main", "backends_available": 1, "backends": [
                    { "name": "well", "state": "up", "weight": 2, "connections_active": 1, "last_failure": null },
                    { "name": "sick", "state": "down", "address": sick.server.to_string() },
                ] }],
            }),
        );
        assert!(
            status["pools"][0]["backends"][1]["last_failure"]["reason"]
                .to_string()
                .contains("503")
        );
    }

    let table = ringway.admin("status").success();
    for words in [
        ["main", &FRONT.to_string(), "tcp"],
        ["sick", "down", "503"],
        ["well", "up", "main"],
    ] {
        assert!(
            table
                .lines()
                .any(|line| words.iter().all(|word| line.contains(word))),
            "no {words:?} in:\n{table}"
        );
    }
}

#[apply(both_engines)]
fn connections_lists_what_is_live_on_every_worker(lab: &Lab) {
    let backend = Backend::new();
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let ringway = lab
        .launch(Service::tcp_and_udp([&backend]))
        .workers(4)
        .start();
    assert_fields(
        &ringway.admin_json("connections"),
        json!({ "connections": [], "truncated": false }),
    );

    let _crowd = [(); 40].map(|()| backend.connect(FRONT));
    let client = Conn::open_from(ip("127.0.0.2"), FRONT);
    let server = backend.accept();
    client.pair_with(&server);
    client.stream_to(&server, 10);
    server.stream_to(&client, MIB);
    client.finish();
    server.expect_eof();
    let udp_client = Udp::client(ip("127.0.0.3"));
    udp_client.ping(FRONT);

    assert_eq!(
        ringway.admin_json("connections")["connections"]
            .as_array()
            .unwrap()
            .len(),
        42
    );
    assert_fields(
        &ringway.admin_json("connections --client 127.0.0.2"),
        json!({ "connections": [{
        "listener": "main",
        "protocol": "tcp",
        "client": client.local(),
        "destination": FRONT,
        "backend_address": backend.addr,
        "bytes_to_backend": 10,
        "bytes_to_client": MIB,
        "state": "half_closed",
    }] }),
    );
    let flows = ringway.admin_json("connections --client 127.0.0.3");
    assert_fields(
        &flows,
        json!({ "connections": [{ "protocol": "udp", "client": udp_client.addr }] }),
    );
    assert_fields(
        &ringway.admin_json("connections --limit 2"),
        json!({ "connections": [{}, {}], "truncated": true }),
    );
    assert!(
        ringway
            .admin("connections")
            .success()
            .contains(&client.local().to_string())
    );
}

#[apply(both_engines)]
fn a_wedged_worker_hangs_no_command(lab: &Lab) {
    let service = Service::tcp([unused()]);
    let ringway = lab.start(&service);
    ringway.while_thread_stopped("worker-0", || {
        eventually_eq(
            "the state",
            || ringway.admin_json("status")["state"].clone(),
            "stalled",
        );
        ringway.admin("connections");
        ringway.try_reload(service.clone().pool("retries = 1"));
    });
    ringway.reload(service);
}

#[apply(both_engines)]
fn a_drained_backend_keeps_its_clients_and_gets_no_more_until_resumed(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let _udp = [
        UdpServer::named_at("a", a.addr),
        UdpServer::named_at("b", b.addr),
    ];
    let service = Service::tcp_and_udp([a.with("name = 'alpha'"), b.to_string()])
        .pool("balance = 'first'\non_backend_down = 'close'");
    let ringway = lab.start(&service);
    let ((_, connection), flow) = (greeted(FRONT), Udp::client(FRONT.ip()));
    assert_eq!(flow.ask(FRONT), "a");

    ringway.admin("drain main alpha").success();
    assert_eq!(tally(greetings(FRONT, 6)), "b=6");
    assert_eq!(Udp::client(FRONT.ip()).ask(FRONT), "b");
    ringway.reload(service.pool("retries = 1"));
    assert_eq!(tally(greetings(FRONT, 6)), "b=6");
    connection.ping();
    assert_eq!(flow.ask(FRONT), "a");
    assert_eq!(
        ringway.status()["pools"][0]["backends"][0]["state"],
        "draining"
    );

    ringway.admin(&format!("resume main {a}")).success();
    assert_eq!(tally(greetings(FRONT, 6)), "a=6");
}

#[apply(both_engines)]
fn a_drained_backend_is_no_last_resort(lab: &Lab) {
    let drained = Server::echo();
    let ringway = lab.start(Service::tcp([unused(), drained.addr]).pool("on_all_down = 'try'"));
    ringway.admin(&format!("drain main {drained}")).success();
    for _ in 0..6 {
        Conn::expect_turned_away(None, FRONT);
    }
    assert_eq!(drained.accepted(), 0);
}

#[apply(one_engine)]
fn draining_the_process_fails_healthz_and_serves_on(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab.start(Service::tcp([&backend]));
    ringway.admin("drain").success();
    assert_eq!(
        [ringway.probe("/healthz"), ringway.probe("/livez")],
        [503, 200]
    );
    Conn::open(FRONT).ping();
    ringway.admin("resume").success();
    assert_eq!(ringway.probe("/healthz"), 200);
}

#[apply(one_engine)]
fn a_command_that_cannot_be_done_says_why(lab: &Lab) {
    lab.ringway("status").finish().failure(1, &["admin.sock"]);
    let ringway = lab.start(Service::tcp([unused()]));
    for (command, word) in [
        ("drain mian 127.0.0.1:1", "mian"),
        ("drain main 127.0.0.1:1", "127.0.0.1:1"),
        ("drain main", "BACKEND"),
    ] {
        let outcome = ringway.admin(command);
        assert!(
            !outcome.status.success() && outcome.stderr.contains(word),
            "{outcome:?}"
        );
    }
    assert_eq!(ringway.probe("/healthz"), 200);
}

#[apply(one_engine)]
fn the_socket_is_for_its_owner_only_whatever_the_umask(lab: &Lab) {
    fs::set_permissions(lab.path(""), Permissions::from_mode(0o755)).unwrap();
    rustix::process::umask(rustix::fs::Mode::empty());
    let _ringway = lab.start(Service::tcp([unused()]));
    let socket = lab.path("admin.sock");
    assert_eq!(
        fs::metadata(&socket).unwrap().permissions().mode() & 0o077,
        0
    );

    // Only real root, unlike that of a user namespace, can also try the socket as another user.
    let as_nobody = move || {
        rustix::thread::set_thread_uid(Uid::from_raw(65_534)).ok()?;
        Some(
            UnixStream::connect(socket)
                .map(drop)
                .map_err(|error| error.kind()),
        )
    };
    if let Some(result) = thread::spawn(as_nobody).join().unwrap() {
        assert_eq!(result, Err(ErrorKind::PermissionDenied));
    }
}

#[apply(one_engine)]
fn silent_and_confused_clients_do_not_block_a_command(lab: &Lab) {
    let ringway = lab.start(Service::tcp([unused()]));
    let _clients = [b"".as_slice(), b"{", b"nonsense\n", noise(0, 100 * KIB)].map(|bytes| {
        let mut client = UnixStream::connect(lab.path("admin.sock")).unwrap();
        let _ = client.write_all(bytes);
        client
    });
    ringway.admin("status").success();
}

#[apply(one_engine)]
fn a_dead_processs_socket_is_replaced_and_a_live_ones_is_not(lab: &Lab) {
    lab.start(Service::tcp([unused()])).kill();
    let first = lab.start(Service::tcp([unused()]).named("first"));

    let second = || lab.launch(Service::tcp([unused()]).on(unused()));
    second()
        .args("--admin-socket admin.sock")
        .finish()
        .failure(1, &["admin.sock"]);
    let mut warned = second().start();
    warned.expect_log(&["WARN", "admin.sock"]);
    warned.signal(Signal::TERM);
    warned.finish().success();
    assert_eq!(first.admin_json("status")["listeners"][0]["name"], "first");
}

#[apply(one_engine)]
fn a_file_in_the_sockets_place_is_left_alone(lab: &Lab) {
    lab.write("notes", "precious");
    lab.launch(Service::tcp([unused()]))
        .args("--admin-socket notes")
        .finish()
        .failure(1, &["notes"]);
    assert_eq!(lab.read("notes"), "precious");
}

#[apply(one_engine)]
fn commands_find_the_socket_by_flag_variable_or_file(lab: &Lab) {
    let ringway = lab.start(format!(
        "admin_socket = 'other.sock'\n{}",
        Service::tcp([unused()])
    ));
    ringway.admin("status").failure(1, &["admin.sock"]);
    ringway.admin("status --admin-socket other.sock").success();
    ringway.admin("status --config ringway.toml").success();
    lab.ringway("status")
        .env("RINGWAY_ADMIN_SOCKET", "other.sock")
        .finish()
        .success();
}

#[apply(both_engines)]
fn a_backend_that_is_given_a_name_keeps_its_drain_and_its_connections(lab: &Lab) {
    let (a, b) = (Server::named("a"), Server::named("b"));
    let service = Service::tcp([&a, &b]).pool("on_backend_removed = 'close'");
    let ringway = lab.start(&service);
    ringway.admin(&format!("drain main {a}")).success();
    let (_, held) = greeted(FRONT);

    ringway.reload(service.to([a.with("name = 'one'"), b.with("name = 'two'")]));
    assert_eq!(tally(greetings(FRONT, 4)), "b=4");
    held.ping();
}

#[apply(both_engines)]
fn a_limited_list_of_connections_has_the_oldest(lab: &Lab) {
    let backend = Server::named("a");
    let ringway = lab.start(Service::tcp([&backend]));
    let open = |count| Vec::from_iter((0..count).map(|_| greeted(FRONT).1));
    let (gone, old) = (open(6), open(6));
    drop(gone);
    ringway.expect_metric("ringway_connections_active", 6);
    let _new = open(6);

    let listed = ringway.admin_json("connections --limit 6");
    for client in old {
        assert!(
            listed.to_string().contains(&client.local().to_string()),
            "{listed}"
        );
    }
}

#[apply(both_engines)]
fn a_password_in_a_refused_file_is_not_published(lab: &Lab) {
    let ringway = lab.start(Service::tcp([unused()]));
    ringway.try_reload(Service::tcp(["postgres://app:hunter2@db:5432/x"]));
    let status = ringway.status();
    assert_eq!(status["config"]["reloads_refused"], 1);
    assert!(!format!("{status}{}", ringway.log()).contains("hunter2"));
}
