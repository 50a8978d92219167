//! Limits on the servers that Ringway asks: backends, DNS and the API server.

use std::collections::HashSet;
use std::io::Write;

use ringway_tests::peers::{dnsmasq, own_resolver};
use ringway_tests::*;
use rustix::process::Resource;

#[apply(one_engine)]
fn a_probes_answer_may_have_64_kib_and_128_headers(lab: &Lab) {
    const STATUS: &str = "HTTP/1.1 200 OK\r\n";
    let with_headers = |count| format!("{STATUS}{}\r\nready", "A: b\r\n".repeat(count));
    let of_len = |len: usize| format!("{:<1$}ready", format!("{STATUS}\r\n"), len - 5);
    let [fitting @ .., long, crowded] = [
        of_len(64 * KIB),
        with_headers(128),
        of_len(64 * KIB + 1),
        with_headers(129),
    ]
    .map(|answer| Server::named(&answer));
    let backends = fitting.iter().chain([&long, &crowded]);
    let keys = "kind = 'http', expect = 'ready', timeout = '1m'";
    let ringway = lab.start(Service::tcp(backends).checked(keys));
    for backend in &fitting {
        ringway.expect_up(backend);
    }
    ringway.expect_log(&[&long.to_string(), "first 64 KiB"]);
    ringway.expect_log(&[&crowded.to_string(), "over 128 HTTP headers"]);
}

#[apply(one_engine)]
fn probes_take_a_quarter_of_the_descriptors_and_the_rest_wait(lab: &Lab) {
    lab.host();
    let backend = Backend::at(addr("0.0.0.0:18080"));
    let address = |n| format!("127.0.1.{n}:18080");
    let check = "health = { interval = '1h', timeout = '1h', steps = [{ expect = 'up' }] }";
    let ringway = lab
        .launch(Service::tcp((1..=65).map(address)).pool(check))
        .limit(Resource::Nofile, 256, 256)
        .start();
    let probes = Vec::from_iter((0..64).map(|_| backend.accept()));
    throughout(millis(300), || assert!(!backend.was_dialled()));
    for probe in &probes {
        probe.send("up");
    }
    let last = backend.accept();
    last.send("up");
    ringway.expect_count_up(65);
}

#[apply(one_engine)]
fn no_more_than_128_dns_queries_are_out_at_once(lab: &Lab) {
    let silent = Udp::at(own_resolver(lab));
    let nameserver = silent.addr.ip();
    lab.write(
        "resolv.conf",
        format!("nameserver {nameserver}\noptions timeout:30"),
    );
    let _ringway = lab.start(Service::tcp(
        (0..200).map(|n| format!("srv://_s{n}._tcp.test.")),
    ));
    // A query that is sent again differs at most in its id.
    let mut questions = HashSet::new();
    let mut listen = || {
        while let Some((query, _)) = silent.receive_within(millis(20)) {
            questions.insert(query[2..].to_vec());
        }
        questions.len()
    };
    eventually_eq("the number of questions", &mut listen, 128);
    throughout(millis(300), || assert_eq!(listen(), 128));
}

#[apply(one_engine)]
fn a_name_stands_for_4096_addresses_and_the_log_tells_of_more(lab: &Lab) {
    let both = |n| {
        format!("--srv-host=_many._tcp.test,node.test,{n} --host-record=node.test,127.0.1.{n} ")
    };
    let _dns = dnsmasq(
        lab,
        own_resolver(lab),
        &String::from_iter((1..=65).map(both)),
    );
    let ringway = lab.start(Service::tcp(["srv://_many._tcp.test"]));
    ringway.expect_log(&["WARN", "_many._tcp.test", "over 4096 addresses"]);
    ringway.expect_metric("ringway_pool_backends_available", 4096);
}

#[apply(one_engine)]
fn an_endless_answer_of_the_api_server_is_given_up(lab: &Lab) {
    const EMPTY_LIST: &str = r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#;
    for (is_watch, words) in [(true, "over 16777216 bytes"), (false, "limit")] {
        let api = Server::serve(unused(), move |conn| {
            let request = conn.try_read_line()?;
            while !conn.try_read_line()?.is_empty() {}
            let mut conn = conn.io();
            conn.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")?;
            while request.contains("/services?") && request.contains("watch=") == is_watch {
                conn.write_all(&[b' '; 256 * KIB])?;
            }
            conn.write_all(EMPTY_LIST.as_bytes())
        });
        let ringway = kube::spawn_edge(lab, api.addr);
        ringway.expect_log(&["services", words]);
    }
}
