//! The same clients must fare alike with the real HAProxy or nginx, and with Ringway on the import.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ringway_tests::tls::{Ca, Tls, hello};
use ringway_tests::*;

const REFUSED: &str = "refused";

/// Runs `clients` against the peer with this configuration, and then against Ringway.
fn with_both(lab: &Lab, format: &str, config: &str, clients: impl Fn()) {
    // The wait for the peer's start is a connection, which must not count in the test's listener.
    let (ready, nowhere) = (unused(), unused());
    let (mut peer, file) = if format == "haproxy" {
        let config = format!("listen ready\n bind {ready}\n server s {nowhere}\n{config}");
        (peers::haproxy(lab, ready, &config), "cfg")
    } else {
        let config = format!("{config} server {{ listen {ready}; proxy_pass {nowhere}; }}");
        (peers::nginx_stream(lab, ready, &config), "conf")
    };
    println!("with {format}");
    clients();
    peer.kill();

    let import = format!("import {format} {format}-{}.{file}", ready.port());
    let _ringway = lab.start(lab.ringway(&import).finish().success());
    println!("with Ringway");
    clients();
}

/// Connects from 127.0.`host` and sends `bytes`. Returns the first line of the answer.
fn answer_from(host: &str, bytes: &[u8]) -> String {
    let from = SocketAddr::new(ip(&format!("127.0.{host}")), 0);
    let line = Conn::try_open(Some(from), FRONT).and_then(|client| {
        client.io().write_all(bytes)?;
        client.try_read_line()
    });
    line.unwrap_or_else(|_| REFUSED.to_owned())
}

fn answers(count: usize) -> String {
    tally((0..count).map(|_| answer_from("0.1", b"")))
}

/// A server that answers with the first line that it gets.
fn line_echo() -> Server {
    Server::serve(unused(), |conn| {
        writeln!(conn.io(), "{}", conn.try_read_line()?)
    })
}

#[apply(both_engines)]
fn weights_share_clients_alike(lab: &Lab) {
    let [a, b, c] = ["a", "b", "c"].map(Server::named);
    let haproxy = format!(
        "listen l\n bind {FRONT}\n default-server weight 3\n\
         server a {a}\n server b {b} weight 1\n server c {c} disabled"
    );
    let nginx = format!(
        "upstream u {{ server {a} weight=3; server {b}; server {c} down; }}
         server {{ listen {FRONT}; proxy_pass u; }}"
    );
    for (format, config) in [("haproxy", haproxy), ("nginx", nginx)] {
        with_both(lab, format, &config, || {
            assert_eq!(answers(40), "a=30 b=10")
        });
    }
}

#[apply(one_engine)]
fn ordered_rules_refuse_the_same_addresses(lab: &Lab) {
    let a = Server::named("a");
    let haproxy = format!(
        "frontend f\n bind {FRONT}\n acl lab src 127.0.1.0/24\n acl lab src 127.0.2.0/24\n\
         tcp-request connection accept if {{ src 127.0.1.9 }} || {{ src 127.0.3.1 }}\n\
         tcp-request connection reject if lab {{ src 127.0.1.8/29 }}\n\
         tcp-request connection reject unless lab\n default_backend b\n\
         backend b\n tcp-request content reject if {{ src 127.0.2.2 }}\n server a {a}"
    );
    let nginx = format!(
        "deny all; server {{ listen {FRONT}; proxy_pass {a};
         allow 127.0.1.9; deny 127.0.1.8/29; deny 127.0.2.2; allow 127.0.1.0/24;
         allow 127.0.2.0/24; allow 127.0.3.1; deny 127.0.1.1; deny all; }}"
    );
    for (format, config) in [("haproxy", haproxy), ("nginx", nginx)] {
        with_both(lab, format, &config, || {
            for host in ["1.1", "1.7", "1.9", "1.16", "2.1", "3.1"] {
                assert_eq!(answer_from(host, b""), "a", "{host}");
            }
            for host in ["0.1", "1.8", "1.10", "1.15", "2.2", "3.2"] {
                assert_eq!(answer_from(host, b""), REFUSED, "{host}");
            }
        });
    }
}

#[apply(one_engine)]
fn server_names_reach_the_same_backends(lab: &Lab) {
    let [api, web, rest] = ["api", "web", "rest"].map(Server::named);
    // In HAProxy the first rule wins, so `late.example.test` never reaches `api`.
    let haproxy = format!(
        "frontend f\n bind {FRONT}\n tcp-request inspect-delay 20s\n\
         tcp-request content accept if {{ req.ssl_hello_type 1 }} || {{ req.payload(0,3) -m str SSH }}\n\
         use_backend api if {{ req.ssl_sni -i api.example.test }}\n\
         use_backend web if {{ req.ssl_sni -i -m end .example.test }}\n\
         use_backend api if {{ req.ssl_sni -i late.example.test }}\n default_backend rest\n\
         backend api\n server s {api}\nbackend web\n server s {web}\nbackend rest\n server s {rest}"
    );
    // In nginx an exact name wins, and a wildcard beats a regular expression.
    let nginx = format!(
        "map $ssl_preread_server_name $to {{ hostnames; ~*^late\\.example\\.test$ api;
         *.example.test {web}; api.example.test api; default {rest}; }}
         upstream api {{ server {api}; }}
         server {{ listen {FRONT}; ssl_preread on; proxy_pass $to; }}"
    );
    for (format, config) in [("haproxy", haproxy), ("nginx", nginx)] {
        with_both(lab, format, &config, || {
            for (name, backend) in [
                ("api.example.test", "api"),
                ("late.example.test", "web"),
                ("a.b.example.test", "web"),
                ("example.test", "rest"),
                ("notexample.test", "rest"),
                ("127.0.0.1", "rest"),
            ] {
                assert_eq!(answer_from("0.1", &hello(name)), backend, "{name}");
            }
            assert_eq!(answer_from("0.1", b"SSH-2.0-client\r\n"), "rest");
        });
    }
}

#[apply(one_engine)]
fn a_shared_port_sorts_its_clients_alike(lab: &Lab) {
    let [web, ssh, rest] = ["web", "ssh", "rest"].map(Server::named);
    let haproxy = format!(
        "frontend f\n bind {FRONT}\n tcp-request inspect-delay 1s\n\
         tcp-request content accept if {{ req.len gt 0 }}\n\
         use_backend web if {{ req.ssl_hello_type 1 }}\n\
         use_backend ssh if {{ payload(0,7) -m bin 5353482d322e30 }} || {{ req.len 0 }}\n\
         default_backend rest\n\
         backend web\n server s {web}\nbackend ssh\n server s {ssh}\nbackend rest\n server s {rest}"
    );
    let nginx = format!(
        "map $ssl_preread_protocol $to {{ '' {ssh}; default {web}; }}
         server {{ listen {FRONT}; ssl_preread on; preread_timeout 1s; proxy_pass $to; }}"
    );
    for (format, config, other, silent) in [
        ("haproxy", haproxy, "rest", "ssh"),
        ("nginx", nginx, "ssh", REFUSED),
    ] {
        with_both(lab, format, &config, || {
            assert_eq!(answer_from("0.1", &hello("a.test")), "web");
            assert_eq!(answer_from("0.1", b"SSH-2.0-client\r\n"), "ssh");
            assert_eq!(answer_from("0.1", b"GET / HTTP/1.0\r\n"), other);
            assert_eq!(answer_from("0.1", b""), silent);
        });
    }
}

#[apply(one_engine)]
fn backends_get_the_same_proxy_header(lab: &Lab) {
    let echo = line_echo();
    let haproxy = format!(
        "listen l\n bind {FRONT} accept-proxy\n\
         tcp-request content reject if {{ src 192.0.2.66 }}\n server s {echo} send-proxy"
    );
    let nginx = format!(
        "server {{ listen {FRONT} proxy_protocol; set_real_ip_from 127.0.0.0/8;
         deny 192.0.2.66; proxy_protocol on; proxy_pass {echo}; }}"
    );
    for (format, config) in [("haproxy", haproxy), ("nginx", nginx)] {
        with_both(lab, format, &config, || {
            let via = |client| answer_from("0.1", &header::v2(addr(client), FRONT));
            let expected = format!("PROXY TCP4 192.0.2.7 127.0.0.1 4000 {PORT}");
            assert_eq!(via("192.0.2.7:4000"), expected);
            assert_eq!(via("192.0.2.66:4000"), REFUSED);
            assert_eq!(
                answer_from("0.1", b"no header, and a long line\r\n"),
                REFUSED
            );
        });
    }
}

#[apply(one_engine)]
fn the_same_client_certificates_are_let_in(lab: &Lab) {
    let (ca, stranger) = (Ca::new(lab, "ca"), Ca::new(lab, "stranger"));
    ca.issue("front", &["front.test"]);
    ca.issue("known", &["known.test"]);
    stranger.issue("unknown", &["unknown.test"]);
    lab.write("both.pem", lab.read("front.pem") + &lab.read("front.key"));
    let a = Server::named("a");
    let haproxy = format!(
        "listen l\n bind {FRONT} ssl crt both.pem ca-file ca.pem verify required\n server a {a}"
    );
    let nginx = format!(
        "server {{ listen {FRONT} ssl; ssl_certificate front.pem; ssl_certificate_key front.key;
         ssl_client_certificate ca.pem; ssl_verify_client on; proxy_pass {a}; }}"
    );
    for (format, config) in [("haproxy", haproxy), ("nginx", nginx)] {
        with_both(lab, format, &config, || {
            let is_served = |own| {
                let client = ca.client(&rustls::version::TLS12, own);
                let tls = Tls::connect(Conn::open(FRONT), &client, "front.test");
                tls.and_then(|mut tls| std::io::Read::read_exact(&mut tls, &mut [0; 2]))
                    .is_ok()
            };
            let served = [Some("known"), Some("unknown"), None].map(is_served);
            assert_eq!(served, [true, false, false]);
        });
    }
}

#[apply(both_engines)]
fn haproxy_fails_over_to_one_backup_at_a_time(lab: &Lab) {
    let servers = ["a", "b", "c"].map(|name| {
        let is_master = Arc::new(AtomicBool::new(true));
        let role = is_master.clone();
        let probed = Server::serve(unused(), move |conn| {
            let is_master = conn.try_read_line()? == "ROLE now" && role.load(Relaxed);
            writeln!(
                conn.io(),
                "{}",
                if is_master { "master" } else { "replica" }
            )
        });
        (Server::named(name), probed, is_master)
    });
    let line = |(at, (server, probed, _)): (usize, &(Server, Server, _))| {
        let backup = if at > 0 { "backup" } else { "" };
        format!(
            "server s{at} {server} check port {} {backup}\n",
            probed.addr.port()
        )
    };
    let config = format!(
        "listen l\n bind {FRONT}\n option tcp-check\n tcp-check send ROLE\\ now\\r\\n\n\
         tcp-check expect string master\n timeout check 20s\n\
         default-server inter 50 rise 1 fall 1\n{}",
        String::from_iter(servers.iter().enumerate().map(line))
    );
    with_both(lab, "haproxy", &config, || {
        for (masters, expected) in [
            ([true, true, true], "a=4"),
            ([false, true, true], "b=4"),
            ([false, false, true], "c=4"),
            ([false, false, false], "refused=4"),
            ([true, true, true], "a=4"),
        ] {
            for ((_, _, role), is_master) in servers.iter().zip(masters) {
                role.store(is_master, Relaxed);
            }
            eventually_eq(expected, || answers(4), expected);
        }
    });
}

#[apply(one_engine)]
fn haproxys_http_check_takes_the_same_server_out(lab: &Lab) {
    let http = |status: u16| {
        Server::serve(unused(), move |conn| {
            let is_right = conn.try_read_line()?.starts_with("OPTIONS /up ");
            while !conn.try_read_line()?.is_empty() {}
            let status = if is_right { status } else { 500 };
            write!(
                conn.io(),
                "HTTP/1.0 {status} X\r\nContent-Length: 0\r\n\r\n"
            )
        })
    };
    let ([a, b], [passes, fails]) = (["a", "b"].map(Server::named), [404, 200].map(http));
    let config = format!(
        "listen l\n bind {FRONT}\n option httpchk /up\n http-check expect rstatus ^4\n\
         timeout check 20s\n default-server check inter 50 rise 1 fall 1\n\
         server a {a} port {}\n server b {b} port {}",
        passes.addr.port(),
        fails.addr.port()
    );
    with_both(lab, "haproxy", &config, || {
        eventually_eq("b is out", || answers(4), "a=4")
    });
}

#[apply(one_engine)]
fn a_dead_server_without_a_check_costs_the_same_clients(lab: &Lab) {
    let ([a, spare], dead) = (["a", "spare"].map(Server::named), unused());
    let servers = format!("server a {a}\n server dead {dead}\n server spare {spare} backup");
    let haproxy = |options| format!("listen l\n bind {FRONT}\n{options}\n{servers}");
    let nginx = |servers, options| {
        format!("upstream u {{ {servers} }} server {{ listen {FRONT}; proxy_pass u; {options} }}")
    };
    let never_ejected = format!("server {a} max_fails=0; server {dead} max_fails=0;");
    let ejected = format!("server {a} fail_timeout=1h; server {dead} fail_timeout=1h;");
    for (format, config, expected) in [
        ("haproxy", haproxy("retries 0"), "a=5 refused=5"),
        ("haproxy", haproxy("option redispatch"), "a=10"),
        (
            "nginx",
            nginx(&never_ejected, "proxy_next_upstream off;"),
            "a=5 refused=5",
        ),
        (
            "nginx",
            nginx(&ejected, "proxy_next_upstream off;"),
            "a=9 refused=1",
        ),
        (
            "nginx",
            nginx(&format!("server {dead}; server {spare} backup;"), ""),
            "spare=10",
        ),
    ] {
        with_both(lab, format, &config, || assert_eq!(answers(10), expected));
    }
}

#[apply(one_engine)]
fn haproxys_stick_tables_limit_and_keep_the_same_clients(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let track = "tcp-request connection track-sc0 src";
    let reject = |test| format!("tcp-request connection reject if {{ {test} }}");
    for rules in [
        format!("{track}\n{}", reject("sc0_conn_rate gt 3")),
        format!("{}\n{track}", reject("src_conn_rate ge 3")),
    ] {
        let config = format!(
            "frontend f\n bind {FRONT}\n stick-table type ip size 9 store conn_rate(1h)\n{rules}\n\
             default_backend b\nbackend b\n stick-table type ip size 9 expire 1h\n stick on src\n\
             server a {a}\n server b {b}"
        );
        with_both(lab, "haproxy", &config, || {
            let of = |host| tally((0..5).map(|_| answer_from(host, b"")));
            let mut each = ["0.2", "0.3"].map(of);
            each.sort();
            assert_eq!(each, ["a=3 refused=2", "b=3 refused=2"]);
        });
    }
}

#[apply(both_engines)]
fn nginxs_udp_flows_end_after_the_same_replies(lab: &Lab) {
    let [a, b] = ["a", "b"].map(UdpServer::named);
    for (option, backends) in [("", 1), ("proxy_responses 1;", 2)] {
        let config = format!(
            "upstream u {{ server {a}; server {b}; }}
             server {{ listen {FRONT} udp; proxy_pass u; {option} }}"
        );
        with_both(lab, "nginx", &config, || {
            let client = Udp::client(FRONT.ip());
            let answers = tally((0..20).map(|_| client.ask(FRONT)));
            assert_eq!(answers.split(' ').count(), backends, "{answers}");
        });
    }
}
