//! Backends on Unix sockets.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use ringway_tests::*;

struct UnixBackend {
    listener: UnixListener,
    address: String,
}

impl UnixBackend {
    fn new(lab: &Lab) -> Self {
        let path = lab.path("backend.sock");
        Self {
            listener: UnixListener::bind(&path).unwrap(),
            address: format!("unix:{}", path.display()),
        }
    }

    fn connect(&self) -> (Conn, UnixStream) {
        let client = Conn::open(FRONT);
        let server = self.listener.accept().unwrap().0;
        server.set_read_timeout(Some(TIMEOUT)).unwrap();
        (client, server)
    }
}

#[apply(both_engines)]
fn a_stream_passes_whole_and_through_an_upgrade(lab: &Lab) {
    let backend = UnixBackend::new(lab);
    let mut old = lab.start(Service::tcp([&backend.address]));
    let (client, server) = backend.connect();
    thread::scope(|scope| {
        scope.spawn(|| {
            io::copy(&mut &server, &mut &server).unwrap();
            server.shutdown(Shutdown::Write).unwrap();
        });
        client.stream_to(&client, 8 * MIB);
        let new = lab.take_over(&mut old);
        assert_fields(
            &new.admin_json(&format!("connections --backend {}", backend.address))["connections"],
            json!([{ "backend": backend.address, "backend_address": backend.address }]),
        );
        assert_fields(
            &new.backends()[0],
            json!({ "address": backend.address, "connections_active": 1 }),
        );
        client.stream_to(&client, 8 * MIB);
        client.finish();
        client.expect_eof();
        new.expect_clean_ends();
    });
}

#[apply(both_engines)]
fn a_server_that_answers_and_closes_at_once_is_heard(lab: &Lab) {
    let backend = UnixBackend::new(lab);
    let ringway = lab.start(Service::tcp([&backend.address]));
    for _ in 0..100 {
        let (client, mut server) = backend.connect();
        server.write_all(b"busy\n").unwrap();
        drop(server);
        client.expect("busy\n");
        client.expect_eof();
    }
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn a_proxy_header_and_the_idle_timeout_apply(lab: &Lab) {
    let backend = UnixBackend::new(lab);
    let service =
        Service::tcp([&backend.address]).listener("send_proxy = 'v1'\nidle_timeout = '300ms'");
    let ringway = lab.start(service);
    let (client, mut server) = backend.connect();
    let mut received = Vec::new();
    server.read_to_end(&mut received).unwrap();
    assert_eq!(received, header::v1(client.local(), FRONT));
    client.expect_reset();
    ringway.expect_errors("idle_timeout", 1);
}

#[apply(both_engines)]
fn a_missing_socket_counts_as_refused(lab: &Lab) {
    let other = Server::named("other");
    let missing = format!("unix:{}", lab.path("missing.sock").display());
    let ringway = lab.start(Service::tcp([missing, other.to_string()]));
    assert_eq!(tally(greetings(FRONT, 8)), "other=8");
    ringway.expect_metric("ringway_backend_errors_total{cause=refused}", 3);
}

#[apply(one_engine)]
fn a_real_redis_is_checked_through_its_socket(lab: &Lab) {
    let path = lab.path("redis.sock");
    let backend = format!("unix:{}", path.display());
    let ringway = lab.start(Service::tcp([&backend]).checked("kind = 'redis', role = 'master'"));
    ringway.expect_log(&["backend is down", "the socket does not exist"]);
    let mut redis = peers::redis(lab, unused(), &format!("--unixsocket {}", path.display()));
    ringway.expect_up(&backend);
    let client = Conn::open(FRONT);
    client.send("PING\r\n");
    assert_eq!(client.read_line(), "+PONG");
    redis.kill();
    ringway.expect_down(&backend);
}

#[apply(one_engine)]
fn what_cannot_work_is_refused(lab: &Lab) {
    let socket = ["unix:/run/a.sock"];
    for (service, cause) in [
        (Service::udp(socket), "takes no datagrams"),
        (
            Service::tcp(socket).listener("mode = 'transparent'"),
            "send_proxy",
        ),
        (Service::tcp(socket).pool("tls = true"), "server_name"),
        (Service::tcp(["unix:a.sock"]), "absolute path"),
        (Service::tcp(["/run/a.sock"]), "unix:/run/a.sock"),
    ] {
        lab.check(service.to_string()).failure(2, &[cause]);
    }
}
