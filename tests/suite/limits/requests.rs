//! Limits on requests over HTTP and on the admin socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Instant;

use ringway_tests::*;

const STATUS: &[u8] = b"\"status\"\n";

#[apply(one_engine)]
fn an_http_request_past_a_limit_gets_its_status(lab: &Lab) {
    let _ringway = lab.start(Service::tcp([unused()]));
    let cookie = |len| format!("Cookie: {}\r\n", "c".repeat(len));
    for (headers, status) in [
        (cookie(60 * KIB), "200"),
        (cookie(64 * KIB), "431"),
        (cookie(100_000), "431"),
        (cookie(200 * KIB), "431"),
        ("A: b\r\n".repeat(100), "200"),
        ("A: b\r\n".repeat(101), "431"),
    ] {
        let client = Conn::open(HEALTH);
        // The refusal may come before all is sent.
        let _ = client
            .io()
            .write_all(format!("GET /livez HTTP/1.1\r\n{headers}\r\n").as_bytes());
        client.expect(format!("HTTP/1.1 {status}"));
    }
    let client = Conn::open(HEALTH);
    client.send("POST /livez HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n");
    client.expect("HTTP/1.1 405");
}

#[apply(one_engine)]
fn slow_clients_are_dropped_at_their_time(lab: &Lab) {
    let _ringway = lab.start(Service::tcp([unused()]));
    let started = Instant::now();
    let silent = Vec::from_iter((0..16).map(|_| admin_client(lab)));
    let mut next = admin_client(lab);
    next.write_all(STATUS).unwrap();
    let http = Conn::open(METRICS);
    http.send("GET /metrics HTTP/1.1\r\nSlow: ");
    thread::scope(|scope| {
        scope.spawn(|| {
            assert!(verdict(next).contains("Ok"));
            assert!(started.elapsed() >= secs(5), "a 17th did not wait");
        });
        eventually("a trickle is cut off", || {
            http.io().write_all(b"z").is_err()
        });
        assert!(started.elapsed() >= secs(5));
    });
    for client in silent {
        assert!(verdict(client).contains("within 5s"));
    }
}

#[apply(one_engine)]
fn no_client_stays_for_much_over_30_seconds(lab: &Lab) {
    // The status of this many backends is far larger than a socket buffer.
    let backends = (1..=3000).map(|port| format!("127.0.0.9:{port}"));
    let _ringway = lab.start(Service::tcp(backends));
    let started = Instant::now();
    let mut deaf = admin_client(lab);
    let busy = Conn::open(HEALTH);
    deaf.write_all(STATUS).unwrap();
    let timeout = secs(30) + TIMEOUT;
    thread::scope(|scope| {
        scope.spawn(|| {
            within(timeout, "an answer that is not read is dropped", || {
                deaf.write(&[]).is_err()
            });
            assert!(started.elapsed() >= secs(30));
        });
        within(timeout, "a busy connection is closed", || {
            let mut stream = busy.io();
            let asked = stream.write_all(b"HEAD /livez HTTP/1.1\r\n\r\n");
            !matches!(asked.and_then(|()| stream.read(&mut [0; KIB])), Ok(1..))
        });
        assert!(started.elapsed() >= secs(30));
    });
}

#[apply(one_engine)]
fn one_http_client_too_many_pushes_out_the_oldest(lab: &Lab) {
    let ringway = lab.start(Service::tcp([unused()]));
    let crowd: Vec<_> = (0..300).map(|_| Conn::open(HEALTH)).collect();
    assert_eq!(ringway.probe("/healthz"), 200);
    // They were all accepted before the probe was, so those pushed out are closed by now.
    let is_open = |client: &&Conn| {
        client.io().set_nonblocking(true).unwrap();
        client.io().read(&mut [0]).is_err()
    };
    assert!(crowd.iter().filter(is_open).count() <= 64);
}

#[apply(one_engine)]
fn an_admin_request_past_the_limit_is_told_so(lab: &Lab) {
    let ringway = lab.start(Service::tcp([unused()]));
    for (len, words) in [(16 * KIB, "Ok"), (16 * KIB + 1, "limit of 16 KiB")] {
        let mut client = admin_client(lab);
        let padding = vec![b' '; len - STATUS.len()];
        client.write_all(&[&padding, STATUS].concat()).unwrap();
        assert!(verdict(client).contains(words), "at {len}");
    }
    ringway.admin("connections --limit 100000").success();
    ringway
        .admin("connections --limit 100001")
        .failure(2, &["100000"]);
}

fn admin_client(lab: &Lab) -> UnixStream {
    let client = UnixStream::connect(lab.path("admin.sock")).unwrap();
    client.set_read_timeout(Some(TIMEOUT)).unwrap();
    client
}

fn verdict(client: UnixStream) -> String {
    let mut line = String::new();
    BufReader::new(client).read_line(&mut line).unwrap();
    line
}
