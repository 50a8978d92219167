//! Tests `load` and `serve`.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::thread;
use std::time::Duration;

use ringway_tests::{apply, plain};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::faulty;
use crate::support::{Backend, Finished, number, run};

const PROXY_V1: &[u8] = b"PROXY TCP4 192.0.2.1 192.0.2.2 1000 2000\r\n";
const PROXY_V2: &[u8] =
    b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x02\0\x01\0\x02";
const PROXY_V2_UDP: &[u8] =
    b"\r\n\r\n\0\r\nQUIT\n\x21\x12\0\x0c\xc0\0\x02\x01\xc0\0\x02\x02\0\x01\0\x02";

/// A timeout so long that only the injected faults are seen, however busy the machine.
const LONG_TIMEOUT: &str = "--timeout 10s";

fn load(workload: &str, target: SocketAddr) -> Finished {
    let duration = if workload.contains("--duration") {
        ""
    } else {
        "--duration 500ms"
    };
    run(&format!(
        "load {workload} --target {target} --warmup 0s {duration} --json"
    ))
}

fn outcome(finished: Finished, status: i32) -> Value {
    finished.exited(status).json()["outcome"].take()
}

#[apply(plain)]
fn every_workload_runs_clean_on_several_threads() {
    let backend = Backend::start(&["--threads", "2"]);
    for (workload, target) in [
        ("round-trip --size 1", backend.tcp),
        ("round-trip --size 8MiB --connections 2", backend.tcp),
        ("connect --connections 4 --rate 500", backend.tcp),
        ("connect --size 1MiB --connections 2", backend.tcp),
        ("bulk", backend.tcp),
        ("udp --flows 3", backend.udp),
        ("udp --flows 2 --burst 64", backend.udp),
    ] {
        let outcome = outcome(
            load(&format!("{workload} --threads 2 {LONG_TIMEOUT}"), target),
            0,
        );
        assert!(number(&outcome, "/bytes") > 0.0, "{workload}");
        for fault in ["lost", "duplicated"] {
            assert_eq!(outcome["datagrams"][fault], 0, "{workload}");
        }
    }
}

#[apply(plain)]
fn the_table_and_the_file_tell_of_the_same_run() {
    let backend = Backend::start(&[]);
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("run.json").display().to_string();
    let table = run(&format!(
        "load idle --connections 200 --duration 50ms --target {} --json {file}",
        backend.tcp
    ));
    let table = table.exited(0).stdout;
    assert!(table.contains("survived    200 connections"), "{table}");
    assert_eq!(run(&format!("report {file}")).exited(0).stdout, table);
}

/// One connection sees one slow reply in about 1,500, which a closed loop would leave out of the
/// p99. At a fixed rate, the 200 requests that were due during the stall have all waited.
#[apply(plain)]
fn a_stall_of_200_ms_shows_in_the_fixed_rate_tail() {
    let backend = Backend::start(&[]);
    let proxy = faulty::tcp(backend.tcp, b"", |before, _| {
        if before == 500 * 128 {
            thread::sleep(Duration::from_millis(200));
        }
        true
    });
    let outcome = outcome(
        load(
            "round-trip --connections 1 --rate 1000 --duration 1500ms",
            proxy,
        ),
        0,
    );
    assert!(
        number(&outcome, "/latency_us/max") >= 200_000.0,
        "{outcome}"
    );
    assert!(
        number(&outcome, "/latency_us/p99") >= 150_000.0,
        "{outcome}"
    );
}

#[apply(plain)]
fn a_fixed_rate_is_not_exceeded() {
    let backend = Backend::start(&[]);
    let workload = format!("udp --flows 4 --threads 2 --burst 4 --rate 400 {LONG_TIMEOUT}");
    let outcome = outcome(load(&workload, backend.udp), 0);
    // The slack covers each flow's opening burst, and threads that are slow to start or stop.
    let share = number(&outcome, "/datagrams/sent") / (400.0 * number(&outcome, "/seconds"));
    assert!((0.3..1.7).contains(&share), "{outcome}");
}

#[apply(plain)]
fn a_rate_that_cannot_be_kept_is_reported() {
    let backend = Backend::start(&[]);
    let finished = load("udp --flows 1 --rate 100000000 --timeout 1s", backend.udp).exited(0);
    assert!(number(&finished.json(), "/outcome/missed") > 1e7);
    assert!(number(&finished.json(), "/outcome/latency_us/p50") > 1e6);
    assert!(finished.stdout.contains("the rate was not kept"));
}

#[apply(plain)]
fn one_corrupted_byte_is_caught_in_every_tcp_workload() {
    let backend = Backend::start(&[]);
    for workload in [
        "round-trip --connections 2",
        "connect --connections 2 --rate 500",
        "bulk",
        "idle --connections 4",
    ] {
        let victim: usize = if workload == "bulk" { 100_000 } else { 700 };
        let proxy = faulty::tcp(backend.tcp, b"", move |before, piece| {
            if let Some(byte) = victim.checked_sub(before).and_then(|at| piece.get_mut(at)) {
                *byte ^= 1;
            }
            true
        });
        let errors = &outcome(load(workload, proxy), 1)["errors"];
        assert_eq!(
            *errors,
            json!({"connect": 0, "closed": 0, "timeout": 0, "corrupt": 1}),
            "{workload}"
        );
    }
}

#[apply(plain)]
fn a_cut_connection_is_counted_and_replaced() {
    let backend = Backend::start(&[]);
    let proxy = faulty::tcp(backend.tcp, b"", |before, _| before != 3 * 128);
    let outcome = outcome(load("round-trip --connections 1", proxy), 1);
    assert_eq!(outcome["errors"]["closed"], 1);
    assert!(number(&outcome, "/operations") > 3.0);
}

#[apply(plain)]
fn an_idle_connection_that_did_not_survive_is_counted() {
    let backend = Backend::start(&[]);
    let proxy = faulty::tcp(backend.tcp, b"", |before, _| before != 6 * 128);
    let outcome = outcome(load("idle --connections 5", proxy), 1);
    assert_eq!(
        (&outcome["operations"], &outcome["errors"]["closed"]),
        (&json!(4), &json!(1))
    );
}

#[apply(plain)]
fn lost_reordered_repeated_and_corrupted_datagrams_are_counted() {
    let backend = Backend::start(&[]);
    let mut held = Vec::new();
    let proxy = faulty::udp(backend.udp, b"", move |number, mut datagram| match number {
        1 => {
            held = datagram;
            vec![]
        }
        2 => vec![datagram, held.clone()],
        3 => vec![datagram.clone(), datagram],
        4 | 5 => vec![],
        6 => {
            datagram[100] ^= 1;
            vec![datagram]
        }
        _ => vec![datagram],
    });
    let outcome = outcome(load("udp --flows 1 --burst 8 --timeout 2s", proxy), 1);
    let count = |name| number(&outcome["datagrams"], name);
    // The corrupted one never came back intact, so it is lost as well.
    assert_eq!(
        ["/lost", "/reordered", "/duplicated"].map(count),
        [3.0, 1.0, 1.0]
    );
    assert_eq!(outcome["errors"]["corrupt"], 1);
}

#[apply(plain)]
fn a_lost_first_datagram_does_not_make_the_target_unreachable() {
    let backend = Backend::start(&[]);
    let proxy = faulty::udp(backend.udp, b"", |number, datagram| {
        vec![datagram; number.min(1)]
    });
    let outcome = outcome(load("udp --flows 1 --timeout 1s", proxy), 0);
    assert_eq!(outcome["datagrams"]["lost"], 1);
}

#[apply(plain)]
fn an_unreachable_target_is_an_error_and_not_a_table() {
    // Both ports are bound, so that no other test gets them. The TCP socket does not listen, and
    // the UDP socket is connected to itself.
    let unheard = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    unheard
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    let closed = unheard.local_addr().unwrap().as_socket().unwrap();
    let deaf = UdpSocket::bind("127.0.0.1:0").unwrap();
    deaf.connect(deaf.local_addr().unwrap()).unwrap();
    for workload in ["round-trip", "connect", "bulk", "idle"] {
        load(workload, closed).refused(1, &format!("{closed}: Connection refused"));
    }
    load("udp", deaf.local_addr().unwrap()).refused(1, "Connection refused");
}

#[apply(plain)]
fn a_silent_target_is_an_error_and_not_a_table() {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    load("idle --timeout 100ms", tcp.local_addr().unwrap()).refused(1, "no reply");
    load("udp", udp.local_addr().unwrap()).refused(1, "no reply");
}

#[apply(plain)]
fn serve_can_require_proxy_headers() {
    let backend = Backend::start(&["--expect-proxy"]);
    for header in [PROXY_V1, PROXY_V2] {
        let proxy = faulty::tcp(backend.tcp, header, |_, _| true);
        load("connect --connections 2 --rate 200", proxy).exited(0);
    }
    let proxy = faulty::udp(backend.udp, PROXY_V2_UDP, |_, datagram| vec![datagram]);
    let outcome = outcome(load(&format!("udp --flows 1 {LONG_TIMEOUT}"), proxy), 0);
    assert_eq!(outcome["datagrams"]["lost"], 0);

    load("round-trip", backend.tcp).refused(1, "nothing came back intact");
    load("udp --flows 1", backend.udp).refused(1, "nothing came back intact");
}

#[apply(plain)]
fn serve_does_not_share_a_port_with_another() {
    let backend = Backend::start(&["--threads", "2"]);
    for address in [
        format!("tcp://{}", backend.tcp),
        format!("udp://{}", backend.udp),
    ] {
        run(&format!("serve --threads 2 --listen {address}")).refused(1, "in use");
    }
}

#[apply(plain)]
fn mistakes_are_explained_before_anything_runs() {
    let Backend { tcp, udp, .. } = &Backend::start(&[]);
    run(&format!("load bulk --target udp://{udp}")).refused(2, "sends tcp");
    run(&format!("load udp --size 4 --target {udp}")).refused(2, "16 to 65507");
    run(&format!("load bulk --rate 5 --target {tcp}")).refused(2, "--rate");
    run(&format!("load bulk --target {tcp} --json no/such.json")).refused(1, "no/such.json");
}
