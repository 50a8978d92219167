//! PROXY headers that Ringway sends to backends.

use std::net::SocketAddr;

use ringway_tests::header::{v1, v2};
use ringway_tests::*;

type Encoder = fn(SocketAddr, SocketAddr) -> Vec<u8>;
const VERSIONS: [(&str, Encoder); 2] = [("send_proxy = 'v1'", v1), ("send_proxy = 'v2'", v2)];

#[apply(both_engines)]
fn the_header_is_sent_unprompted_so_a_server_may_speak_first(lab: &Lab) {
    let backend = Backend::new();
    for (key, encode) in VERSIONS {
        let _ringway = lab.start(Service::tcp([&backend]).listener(key));
        for front in [FRONT, FRONT6] {
            let (client, server) = backend.connect(front);
            server.expect(encode(client.local(), front));
            server.stream_to(&client, 10);
            client.stream_to(&server, 4 * MIB);
        }
    }
}

#[apply(both_engines)]
fn a_wildcard_listener_names_the_address_asked_and_keeps_ipv4_as_ipv4(lab: &Lab) {
    lab.host();
    let backend = Backend::at(unused6());
    let front = SocketAddr::new(ip("127.0.0.9"), PORT);
    for (key, encode) in VERSIONS {
        let _ringway = lab.start(
            Service::tcp([&backend])
                .on(format!(":{PORT}"))
                .listener(key),
        );
        let (client, server) = backend.connect(front);
        server.expect(encode(client.local(), front));
    }
}

#[apply(both_engines)]
fn after_a_retry_the_header_still_comes_once_and_first(lab: &Lab) {
    let backend = Backend::new();
    let service = Service::tcp([unused(), backend.addr]).listener("send_proxy = 'v2'");
    let ringway = lab.start(service);
    for _ in 0..6 {
        let client = Conn::open(FRONT);
        client.send("early");
        client.finish();
        let server = backend.accept();
        server.expect(v2(client.local(), FRONT));
        server.expect("early");
        server.expect_eof();
    }
    assert!(ringway.metric("ringway_backend_errors_total") > 0);
    ringway.expect_metric(
        "ringway_bytes_total{direction=to_backend}",
        6 * "early".len(),
    );
}

#[apply(both_engines)]
fn a_pool_overrides_its_listener(lab: &Lab) {
    let backend = Backend::new();
    let service = Service::tcp([&backend]).listener("send_proxy = 'v2'");
    {
        let _ringway = lab.start(service.clone().pool("send_proxy = 'v1'"));
        let (client, server) = backend.connect(FRONT);
        server.expect(v1(client.local(), FRONT));
    }
    let _ringway = lab.start(service.pool("send_proxy = 'off'"));
    let (client, server) = backend.connect(FRONT);
    client.stream_to(&server, 10);
}

#[apply(both_engines)]
fn on_a_listener_with_tcp_and_udp_only_tcp_gets_the_header(lab: &Lab) {
    let backend = Backend::new();
    let udp_backend = Udp::at(backend.addr);
    let ringway = lab.start(Service::tcp_and_udp([&backend]).listener("send_proxy = 'v2'"));
    ringway.expect_log(&["send_proxy", "TCP"]);

    let (client, server) = backend.connect(FRONT);
    server.expect(v2(client.local(), FRONT));
    Udp::client(FRONT.ip()).reach(FRONT, &udp_backend);
}

#[apply(one_engine)]
fn on_a_listener_with_only_udp_send_proxy_points_to_the_right_key(lab: &Lab) {
    let config = Service::udp([unused()]).listener("send_proxy = 'v2'");
    lab.launch(config).finish().failure(2, &["send_proxy_udp"]);
}
