//! Real clients, servers and proxies on either side of Ringway.

use std::fs;
use std::net::SocketAddr;

use ringway_tests::peers::{dnsmasq, haproxy, nginx_http, nginx_stream};
use ringway_tests::*;

#[apply(both_engines)]
fn curl_fetches_a_large_file_intact_from_nginx(lab: &Lab) {
    let file: Vec<u8> = (0..1024)
        .map(|block| noise(block * 101, 64 * KIB))
        .collect::<Vec<_>>()
        .concat();
    lab.write("www/large", &file);
    let web = unused();
    let _nginx = nginx_http(
        lab,
        web,
        &format!("server {{ listen {web}; root www; sendfile on; }}"),
    );
    let ringway = lab.start(Service::tcp([web]));

    for front in [FRONT, FRONT6] {
        lab.run(
            "curl",
            &format!("--silent --show-error --fail --output fetched http://{front}/large"),
        )
        .success();
        assert!(fs::read(lab.path("fetched")).unwrap() == file);
    }
    ringway.expect_clean_ends();
    assert!(
        ringway.metric("ringway_spliced_bytes_total") > file.len(),
        "most of a download should be spliced"
    );
}

#[apply(both_engines)]
fn dig_is_answered_by_dnsmasq_over_udp_and_tcp(lab: &Lab) {
    let dns = unused();
    let _dnsmasq = dnsmasq(lab, dns, "--host-record=web.test,192.0.2.80");
    let ringway = lab.start(Service::tcp_and_udp([dns]).listener("udp_replies = 1"));
    for server in [FRONT.ip(), FRONT6.ip()] {
        for transport in ["+notcp", "+tcp"] {
            let answer = lab.run(
                "dig",
                &format!("@{server} -p {PORT} {transport} +short +tries=1 +time=15 web.test"),
            );
            assert_eq!(answer.success().trim(), "192.0.2.80");
        }
    }
    ringway.expect_metric("ringway_udp_flows_total", 2);
    ringway.expect_metric("ringway_connections_total", 2);
}

#[apply(both_engines)]
fn the_clients_address_survives_haproxy_on_both_sides(lab: &Lab) {
    let outer = unused();
    let outer6 = unused6();
    let inner = unused();
    let report = format!(
        "frontend inner\n mode http\n bind {inner} accept-proxy\n \
        http-request return status 200 content-type text/plain lf-string '%[src] %[src_port] %[dst] %[dst_port]'"
    );
    let _inner = haproxy(lab, inner, &report);

    for outer_sends in [
        "send-proxy",
        "send-proxy-v2",
        "send-proxy-v2 proxy-v2-options crc32c",
    ] {
        let _outer = haproxy(
            lab,
            outer,
            &format!(
                "listen outer\n bind {outer}\n bind {outer6}\n server ringway {FRONT} {outer_sends}"
            ),
        );
        for version in ["v1", "v2"] {
            let keys = format!("accept_proxy_from = ['127.0.0.1/32']\nsend_proxy = '{version}'");
            let _ringway = lab.start(Service::tcp([inner]).listener(&keys));
            expect_addresses_reported("127.0.0.7", outer);
            expect_addresses_reported("::1", outer6);
        }
    }
}

#[apply(both_engines)]
fn haproxy_reads_the_tlv_that_another_haproxy_wrote(lab: &Lab) {
    let (outer, inner) = (unused(), unused());
    let _inner = haproxy(
        lab,
        inner,
        &format!(
            "frontend inner\n mode http\n bind {inner} accept-proxy\n \
        http-request return status 200 content-type text/plain lf-string '%[fc_pp_unique_id]'"
        ),
    );
    let _outer = haproxy(
        lab,
        outer,
        &format!(
            "listen outer\n bind {outer}\n unique-id-format request-42\n \
        server ringway {FRONT} send-proxy-v2 proxy-v2-options crc32c,unique-id"
        ),
    );
    let _ringway = lab.start(
        Service::tcp([inner]).listener("accept_proxy_from = ['127.0.0.1/32']\nsend_proxy = 'v2'"),
    );
    assert_eq!(http::get(outer, "/").ok(), "request-42");
}

#[apply(both_engines)]
fn the_clients_address_reaches_nginx(lab: &Lab) {
    let web = unused();
    let report = "$proxy_protocol_addr $proxy_protocol_port $proxy_protocol_server_addr $proxy_protocol_server_port";
    let _nginx = nginx_http(
        lab,
        web,
        &format!("server {{ listen {web} proxy_protocol; return 200 '{report}'; }}"),
    );
    for version in ["v1", "v2"] {
        let _ringway =
            lab.start(Service::tcp([web]).listener(&format!("send_proxy = '{version}'")));
        expect_addresses_reported("127.0.0.7", FRONT);
        expect_addresses_reported("::1", FRONT6);
    }
}

#[apply(both_engines)]
fn a_header_from_nginx_is_understood(lab: &Lab) {
    let outer = unused();
    let backend = Backend::new();
    let _nginx = nginx_stream(
        lab,
        outer,
        &format!("server {{ listen {outer}; proxy_pass {FRONT}; proxy_protocol on; }}"),
    );
    let keys = "accept_proxy_from = ['127.0.0.1/32']\nallow = ['127.0.0.7/32']\nsend_proxy = 'v2'";
    let _ringway = lab.start(Service::tcp([&backend]).listener(keys));
    let client = Conn::open_from(ip("127.0.0.7"), outer);
    backend.accept().expect(header::v2(client.local(), outer));
}

/// Asks the web server behind `front` which addresses it believes the connection has.
#[track_caller]
fn expect_addresses_reported(from: &str, front: SocketAddr) {
    let client = Conn::open_from(ip(from), front);
    client.send("GET / HTTP/1.0\r\n\r\n");
    while !client.read_line().is_empty() {}
    client.expect(format!(
        "{from} {} {} {}",
        client.local().port(),
        front.ip(),
        front.port()
    ));
}
