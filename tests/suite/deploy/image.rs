//! The container image, under Podman.

use ringway_tests::*;

use super::podman::Podman;
use super::shipped;

const IMAGE: &str = concat!("localhost/ringway:", env!("CARGO_PKG_VERSION"));

#[apply(one_engine)]
fn it_forwards_on_epoll_by_default_and_on_io_uring_with_our_profile(lab: &Lab) {
    let podman = build(lab);
    let backend = Server::echo();
    let _datagrams = UdpServer::echo_at(backend.addr);
    let by_name = format!("localhost:{}", backend.addr.port());
    let config = lab.write("ringway.toml", Service::tcp_and_udp([by_name]).to_string());

    let ours = our_profile();
    for (engine, options) in [
        ("epoll", ""),
        ("io_uring", &ours),
        (
            "io_uring",
            &format!("{ours} --read-only --cap-drop=all --security-opt=no-new-privileges"),
        ),
    ] {
        let volume = format!("--volume={}:/etc/ringway/ringway.toml:ro", config.display());
        podman.start("ringway", &format!("{volume} {options} {IMAGE}"));
        eventually("it serves", || http::serves(HEALTH, "/healthz"));
        let conn = Conn::open(FRONT);
        conn.ping();
        conn.stream_to(&conn, 8 * MIB);
        Udp::client(FRONT6.ip()).ping(FRONT6);
        drop(conn);

        podman.call("exec ringway ringway reload").success();
        let status = podman.call("exec ringway ringway status --json").success();
        let status: Value = serde_json::from_str(&status).unwrap();
        assert_eq!(status["engine"], engine);
        let log = podman.call("logs ringway").stderr;
        for text in [&log, &status["engine_fallback_reason"].to_string()] {
            assert_eq!(text.contains("seccomp"), engine == "epoll", "{text}");
        }
        let pid = podman
            .call("inspect --format={{.State.Pid}} ringway")
            .success();
        let process = lab.read(&format!("/proc/{}/status", pid.trim()));
        assert!(process.contains("Uid:\t65532") && process.contains("Seccomp:\t2"));

        podman.call("stop ringway").success();
        assert_eq!(podman.call("wait ringway").success(), "0\n");
        podman.call("rm ringway").success();
    }
}

#[apply(one_engine)]
fn a_new_container_takes_the_connections_of_the_old(lab: &Lab) {
    let podman = build(lab);
    let backend = Server::echo();
    let run = format!(
        "--volume=admin:/run/ringway {} {IMAGE} run --takeover --listen {FRONT} --to {}",
        our_profile(),
        backend.addr
    );
    podman.start("old", &run);
    eventually("it serves", || http::serves(HEALTH, "/healthz"));
    let conn = Conn::open(FRONT);
    conn.stream_to(&conn, 8 * MIB);
    podman
        .call("exec old ringway upgrade")
        .failure(1, &["--takeover"]);

    podman.start("new", &run);
    assert_eq!(podman.call("wait old").success(), "0\n");
    conn.stream_to(&conn, 8 * MIB);
    Conn::open(FRONT).ping();
    podman.call("exec new ringway status").success();
}

#[apply(one_engine)]
fn an_offloaded_connection_outlives_its_container(lab: &Lab) {
    lab.needs_offload();
    let podman = build(lab);
    let backend = Server::echo();
    let run = format!(
        "--user=0 --cap-drop=all --cap-add=BPF,NET_ADMIN,PERFMON --volume=/sys/fs/bpf:/sys/fs/bpf \
         {} {IMAGE} run --listen {FRONT} --to {backend} --offload auto",
        our_profile()
    );
    let start = |name| {
        podman.start(name, &run);
        eventually("it serves", || http::serves(HEALTH, "/healthz"));
    };
    let expect_offloaded = |conn: &Conn| {
        eventually("the connection is offloaded", || {
            conn.ping();
            Metrics::parse(&http::get(METRICS, "/metrics").ok()).sum("ringway_offloaded_active")
                == 1
        });
    };
    start("old");
    let conn = Conn::open(FRONT);
    expect_offloaded(&conn);
    podman.call("kill old").success();
    podman.call("wait old").success();
    conn.stream_to(&conn, 8 * MIB);
    start("new");
    expect_offloaded(&conn);
    drop(conn);
    podman.call("stop new").success();
    assert_eq!(lab.run("ls", "/sys/fs/bpf/ringway").status.code(), Some(2));
}

/// Returns a Podman that has the image.
fn build(lab: &Lab) -> Podman<'_> {
    lab.needs_io_uring();
    let podman = Podman::new(lab);
    let mut build = podman.command(shipped("container/build"));
    lab.spawn(build.arg(binary("ringway")))
        .finish_within(secs(90))
        .success();
    podman
}

fn our_profile() -> String {
    let path = shipped("container/seccomp.json");
    format!("--security-opt=seccomp={}", path.display())
}
