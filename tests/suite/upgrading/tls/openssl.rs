//! OpenSSL as the client and as the backend.

use std::fmt::Write as _;
use std::io::{self, PipeWriter, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringway_tests::handover::has_ended;
use ringway_tests::tls::RSA;

use super::*;

const SUITES: [&str; 9] = [
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
    "ECDHE-ECDSA-AES128-GCM-SHA256",
    "ECDHE-ECDSA-AES256-GCM-SHA384",
    "ECDHE-ECDSA-CHACHA20-POLY1305",
    "ECDHE-RSA-AES128-GCM-SHA256",
    "ECDHE-RSA-AES256-GCM-SHA384",
    "ECDHE-RSA-CHACHA20-POLY1305",
];

/// `s_client` or `s_server`, which sends what it is given and prints what it receives.
struct Peer {
    process: Process,
    input: PipeWriter,
    sent: String,
}

impl Peer {
    fn start(lab: &Lab, arguments: &str) -> Self {
        let (stdin, input) = io::pipe().unwrap();
        let mut command = lab.command("openssl");
        let process = lab.spawn(command.args(arguments.split(' ')).stdin(stdin));
        let sent = String::new();
        Self {
            process,
            input,
            sent,
        }
    }

    fn send(&mut self, text: &str) {
        self.input.write_all(text.as_bytes()).unwrap();
        self.sent += text;
    }

    /// Sends lines that each say where they stand in the stream.
    fn send_lines(&mut self, count: usize) {
        let (mut text, filler) = (String::new(), ".".repeat(1000));
        for _ in 0..count {
            writeln!(text, "{}{filler}", self.sent.len() + text.len()).unwrap();
        }
        self.send(&text);
    }

    #[track_caller]
    fn expect_all_of(&self, other: &Self) {
        let received = || self.process.stdout().len();
        eventually_eq("the bytes received", received, other.sent.len());
        assert!(self.process.stdout() == other.sent, "other bytes came");
    }
}

#[apply(both_engines)]
fn twenty_upgrades_under_load_lose_no_byte_in_any_suite(lab: &Lab) {
    authority(lab).issue_with(RSA, "rsa", &["site.test"]);
    let routes = SUITES.map(|suite| {
        let stem = if suite.contains("RSA") { "rsa" } else { "site" };
        let option = if suite.starts_with("TLS") {
            "-tls1_3 -ciphersuites"
        } else {
            "-tls1_2 -cipher"
        };
        (stem, format!("-quiet {option} {suite}"), unused(), unused())
    });
    let mut config = String::new();
    let servers = routes.each_ref().map(|(stem, options, front, back)| {
        let service = Service::tcp([back]).named(&front.port().to_string());
        let service = service.on(front).pool(TO_BACKEND);
        config += &service
            .listener(&format!("tls = {{ {} }}", pair(stem)))
            .to_string();
        let files = format!("-cert {stem}.pem -key {stem}.key");
        Peer::start(lab, &format!("s_server -accept {back} {files} {options}"))
    });
    let ringway = lab.start(config);
    let mut pairs = Vec::new();
    for ((_, options, front, back), server) in routes.iter().zip(servers) {
        eventually("the server listens", || !Conn::is_refused(*back));
        let mut client = Peer::start(lab, &format!("s_client -connect {front} {options}"));
        client.send("hello\n");
        pairs.push([client, server]);
    }
    for [client, server] in &pairs {
        server.expect_all_of(client);
    }

    let is_done = AtomicBool::new(false);
    let slowest = thread::scope(|scope| {
        for peer in pairs.iter_mut().flatten() {
            scope.spawn(|| {
                // The pace leaves a small machine room for the upgrades, and bounds the stream.
                for _ in (0..3000).take_while(|_| !is_done.load(Relaxed)) {
                    peer.send_lines(fastrand::usize(1..24));
                    thread::sleep(millis(20));
                }
            });
        }
        let times = (0..20).map(|_| {
            let (old, began) = (ringway.status()["pid"].clone(), Instant::now());
            let said = ringway.admin("upgrade").success();
            assert!(
                said.contains("with 9 connections") && !said.contains("behind"),
                "{said}"
            );
            within(Duration::from_secs(3), "the old process has gone", || {
                has_ended(&old)
            });
            began.elapsed()
        });
        let slowest = times.max().unwrap();
        is_done.store(true, Relaxed);
        slowest
    });
    for [client, server] in &pairs {
        server.expect_all_of(client);
        client.expect_all_of(server);
    }
    let sent: usize = pairs.iter().flatten().map(|peer| peer.sent.len()).sum();
    ringway.expect_metric("ringway_bytes_total", sent);
    assert_eq!(ringway.metric("ringway_tls_handshakes_total"), 9);
    assert_eq!(ringway.metric("ringway_connection_errors_total"), 0);
    lab.figure(format!(
        "{} MiB; the slowest upgrade took {slowest:.2?} to the old process's exit",
        sent / MIB
    ));
}

#[apply(one_engine)]
fn key_updates_are_followed_and_renegotiation_is_refused(lab: &Lab) {
    authority(lab);
    let backend = Server::echo();
    let mut ringway = lab.start(terminating(Service::tcp([&backend]), ""));
    let echo = |client: &mut Peer| {
        client.send_lines(1);
        client.expect_all_of(client);
    };
    let [mut updating, mut renegotiating] = ["-tls1_3", "-tls1_2"].map(|version| {
        let arguments = format!("s_client -connect {FRONT} -quiet -no_ign_eof {version}");
        let mut client = Peer::start(lab, &arguments);
        echo(&mut client);
        client
    });
    // A line with one of these letters is a command: `K` asks for an update in return.
    for (done, command) in [b"k\n", b"K\n", b"K\n", b"k\n", b"K\n"].iter().enumerate() {
        updating.input.write_all(*command).unwrap();
        let updates = || updating.process.log().matches("KEYUPDATE").count();
        eventually_eq("the key updates", updates, done + 1);
        echo(&mut updating);
        if done % 2 == 1 {
            ringway = lab.take_over(&mut ringway);
        }
    }
    echo(&mut renegotiating);
    renegotiating.input.write_all(b"R\n").unwrap();
    renegotiating.process.expect_log(&["no renegotiation"]);
}
