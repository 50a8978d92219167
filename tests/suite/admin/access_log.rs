//! The access log: one line for each finished connection or flow.

use std::fs;

use ringway_tests::*;

const FILE: &str = "access.log";

fn start(lab: &Lab, service: Service) -> Ringway<'_> {
    lab.launch(service)
        .args(&format!("--access-log {FILE} --log-format json"))
        .start()
}

/// Waits for the line about this client.
#[track_caller]
fn entry_for(lab: &Lab, client: impl ToString) -> Value {
    let client = client.to_string();
    let find = || {
        let text = lab.read(FILE);
        let whole_lines = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        whole_lines
            .map(|line| serde_json::from_str::<Value>(line).expect(line))
            .find(|entry| entry["client"] == client)
    };
    eventually(&format!("{client} is logged"), || find().is_some());
    find().unwrap()
}

#[apply(both_engines)]
fn a_connection_is_logged_with_its_ends_bytes_and_duration(lab: &Lab) {
    lab.host();
    let backend = Backend::new();
    let _ringway = start(
        lab,
        Service::tcp([unused(), backend.addr]).on(format!(":{PORT}")),
    );
    for front in [FRONT, FRONT6] {
        let (client, server) = backend.connect(front);
        let source = client.local();
        client.stream_to(&server, 123);
        server.stream_to(&client, 5 * MIB);
        client.expect_silence(millis(300));
        drop((client, server));

        let entry = entry_for(lab, source);
        assert_fields(
            &entry,
            json!({
                "listener": "main",
                "protocol": "tcp",
                "destination": front,
                "peer": null,
                "backend_address": backend.addr,
                "bytes_to_backend": 123,
                "bytes_to_client": 5 * MIB,
            }),
        );
        assert!(
            (0.25..TIMEOUT.as_secs_f64()).contains(&entry["duration_seconds"].as_f64().unwrap()),
            "{entry}"
        );
    }
}

#[apply(both_engines)]
fn the_log_says_who_closed_and_why(lab: &Lab) {
    fn close(first: Conn, second: Conn) {
        drop(first);
        second.expect_eof();
    }
    fn reset(first: Conn, second: Conn) {
        first.reset();
        second.expect_reset();
    }

    let backend = Backend::new();
    let _ringway = start(
        lab,
        Service::tcp([&backend]).listener("idle_timeout = '2s'\ndeny = ['127.0.0.2/32']"),
    );
    let expect = |closed_by: &str, reason: &str, ending: fn(Conn, Conn)| {
        let (client, server) = backend.connect(FRONT);
        client.stream_to(&server, 1);
        let source = client.local();
        ending(client, server);
        assert_fields(
            &entry_for(lab, source),
            json!({ "closed_by": closed_by, "reason": reason }),
        );
    };
    expect("client", "closed", close);
    expect("backend", "closed", |client, server| close(server, client));
    expect("client", "client_reset", reset);
    expect("backend", "backend_reset", |client, server| {
        reset(server, client)
    });
    expect("ringway", "idle_timeout", |client, _server| {
        client.expect_reset()
    });

    let denied = (ip("127.0.0.2"), unused().port()).into();
    Conn::expect_turned_away(Some(denied), FRONT);
    assert_fields(
        &entry_for(lab, denied),
        json!({ "closed_by": "ringway", "reason": "denied", "backend": null }),
    );
}

#[apply(both_engines)]
fn a_flow_is_logged_when_it_ends(lab: &Lab) {
    let backend = UdpServer::named("answer");
    for (key, reason) in [
        ("udp_replies = 1", "answered"),
        ("udp_idle_timeout = '1s'", "idle_timeout"),
    ] {
        let _ringway = start(lab, Service::udp([&backend]).listener(key));
        let client = Udp::client(FRONT.ip());
        client.ask(FRONT);
        let expected = json!({ "protocol": "udp", "bytes_to_backend": 4, "bytes_to_client": 6, "reason": reason });
        assert_fields(&entry_for(lab, client.addr), expected);
    }
}

#[apply(both_engines)]
fn a_claimed_client_is_logged_with_its_peer_and_its_tlvs_reversibly(lab: &Lab) {
    let backend = Server::echo();
    let _ringway = start(
        lab,
        Service::tcp([&backend]).listener("accept_proxy_from = ['127.0.0.1/32']"),
    );
    let client = Conn::open(FRONT);
    let peer = client.local();
    let claim = header::v2(addr("[::ffff:192.0.2.1]:1"), addr("[::ffff:192.0.2.2]:2"));
    client.send(header::with_tlv(
        &header::with_tlv(&claim, 0xEE, b"\x01\x00\xFF\"\n"),
        0x02,
        b"\x1b[",
    ));
    client.ping();
    drop(client);
    let expected =
        json!({ "peer": peer, "destination": "192.0.2.2:2", "tlvs": "ee:0100ff220a,02:1b5b" });
    assert_fields(&entry_for(lab, "192.0.2.1:1"), expected);
}

#[apply(one_engine)]
fn the_text_form_is_one_line_whatever_the_names(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab
        .launch(Service::tcp([&backend]).named("a b\" reason=forged"))
        .args("--access-log stdout")
        .start();
    let client = Conn::open(FRONT);
    client.ping();
    let source = client.local();
    drop(client);

    eventually("it is logged", || ringway.stdout().ends_with('\n'));
    let line = ringway.stdout();
    assert_eq!(line.lines().count(), 1);
    for field in [
        r#"listener="a b\" reason=forged""#,
        &format!("client={source}"),
        "bytes_to_client=16",
        "closed_by=client",
    ] {
        assert!(line.contains(field), "no {field} in: {line}");
    }
}

#[apply(both_engines)]
fn no_line_is_lost_to_rotation_or_exit(lab: &Lab) {
    let backend = Server::echo();
    let mut ringway = lab
        .launch(Service::tcp([&backend]))
        .args(&format!("--access-log {FILE} --drain-timeout 1s"))
        .start();
    let visit = || (0..500).for_each(|_| Conn::open(FRONT).ping());
    visit();
    fs::rename(lab.path(FILE), lab.path("rotated")).unwrap();
    ringway.signal(Signal::HUP);
    // The new file exists a moment before the reload puts it to use.
    ringway.expect_log(&["reloaded"]);
    visit();

    let lingering = Conn::open(FRONT);
    lingering.ping();
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    let (rotated, current) = (lab.read("rotated"), lab.read(FILE));
    assert_eq!(rotated.lines().count() + current.lines().count(), 1001);
    assert!(current.lines().count() > 500 && current.contains("reason=shutdown"));
}

#[apply(both_engines)]
fn a_blocked_log_drops_and_counts_lines_and_holds_up_no_traffic(lab: &Lab) {
    let (backend, (_unread, stdout)) = (Server::echo(), blocked_pipe());
    // Long TLVs make long lines, which soon fill the queue.
    let claim = header::with_tlv(
        &header::v2(addr("192.0.2.1:1"), addr("192.0.2.2:2")),
        0xE0,
        noise(0, 15_000),
    );
    let service = Service::tcp([&backend]).listener("accept_proxy_from = ['127.0.0.1/32']");
    let ringway = lab
        .launch(service)
        .args("--access-log stdout")
        .stdout(stdout)
        .start();
    let before = ringway.resident_bytes();
    for _ in 0..3000 {
        let client = Conn::open(FRONT);
        client.send(&claim);
        client.ping();
    }
    eventually("drops are counted", || {
        ringway.metric("ringway_access_log_lines_dropped_total") > 0
    });
    assert!(ringway.resident_bytes() < before + 40 * MIB);
    ringway.expect_clean_ends();
}

#[apply(one_engine)]
fn a_path_that_cannot_be_written_is_an_error_at_start(lab: &Lab) {
    let outcome = lab
        .launch(Service::tcp([unused()]))
        .args("--access-log absent/access")
        .finish();
    assert!(
        !outcome.status.success() && outcome.stderr.contains("absent/access"),
        "{outcome:?}"
    );
}
