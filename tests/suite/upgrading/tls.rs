//! Connections on which Ringway speaks TLS move in an upgrade, whatever state they are in.

mod failing;
mod openssl;

use std::thread;

use ringway_tests::handover::Tap;
use ringway_tests::tls::{Ca, TLS12, TLS13, Tls, pair};
use ringway_tests::*;
use rustls::SupportedProtocolVersion;

const TO_BACKEND: &str = "tls = { ca = 'ca.pem', server_name = 'site.test' }";

/// A client, Ringway and a backend, with TLS on both legs.
struct Legs<'lab> {
    ca: Ca<'lab>,
    backend: Backend,
}

impl<'lab> Legs<'lab> {
    fn start(lab: &'lab Lab) -> (Self, Ringway<'lab>) {
        let (ca, backend) = (authority(lab), Backend::new());
        let service = terminating(Service::tcp([&backend]), "").pool(TO_BACKEND);
        let ringway = lab.start(format!("state_file = 'state'\n{service}"));
        (Self { ca, backend }, ringway)
    }

    /// Returns the client and the server, once each has heard from the other.
    fn connect(&self, version: &'static SupportedProtocolVersion) -> [Tls; 2] {
        let client = Tls::open(FRONT, &self.ca.client(version, None), "site.test");
        let config = self.ca.server(version, "site", false);
        let mut ends = [client, Tls::accept(self.backend.accept(), &config).unwrap()];
        chat(&mut ends);
        ends
    }
}

pub(super) fn authority(lab: &Lab) -> Ca<'_> {
    let ca = Ca::new(lab, "ca");
    ca.issue("site", &["site.test"]);
    ca
}

fn terminating(service: Service, keys: &str) -> Service {
    service.listener(&format!("tls = {{ {}{keys} }}", pair("site")))
}

#[track_caller]
fn chat([client, server]: &mut [Tls; 2]) {
    client.send("question");
    server.expect("question");
    server.send("answer");
    client.expect("answer");
}

/// Connects with each version of TLS, and with each end as the first of the pair.
fn each_way(legs: &Legs) -> [[Tls; 2]; 4] {
    [(&TLS12, 0), (&TLS12, 1), (&TLS13, 0), (&TLS13, 1)].map(|(version, first)| {
        let mut ends = legs.connect(version);
        ends.swap(0, first);
        ends
    })
}

#[apply(both_engines)]
fn a_record_may_be_cut_anywhere(lab: &Lab) {
    let (legs, mut ringway) = Legs::start(lab);
    let mut pairs = each_way(&legs);
    let text = noise(0, 16 * KIB);
    let records = pairs.each_mut().map(|[from, _]| from.seal(text));
    for part in [0..3, 3..5, 5..9000] {
        for ([from, to], record) in pairs.iter_mut().zip(&records) {
            from.tcp.send(&record[part.clone()]);
            to.send("meanwhile");
            from.expect("meanwhile");
        }
        ringway = lab.take_over(&mut ringway);
    }
    for ([from, to], record) in pairs.iter_mut().zip(&records) {
        from.tcp.send(&record[9000..]);
        to.expect(text);
    }
    ringway.expect_metric("ringway_connections_active", 4);
}

#[apply(both_engines)]
fn records_that_wait_for_a_slow_reader_move_with_the_end_behind_them(lab: &Lab) {
    let ca = authority(lab);
    let backend = Backend::new();
    let mut ringway = lab.start(terminating(Service::tcp([&backend]), ""));
    let mut client = Tls::open(FRONT, &ca.client(&TLS13, None), "site.test");
    let server = backend.accept().paired_with_tls();
    let owed = server.fill();
    server.finish();
    thread::scope(|scope| {
        let sending = scope.spawn(|| client.send_stream(12 * MIB));
        eventually("the backend's socket has bytes", || {
            ringway.metric("ringway_bytes_total{direction=to_backend}") > 0
        });
        for _ in 0..2 {
            ringway = lab.take_over(&mut ringway);
        }
        server.expect_stream(12 * MIB);
        sending.join().unwrap();
    });
    client.expect_stream(owed);
    client.expect_close_notify();
    client.finish();
    server.expect_eof();
    ringway.expect_clean_ends();
}

#[apply(both_engines)]
fn keys_may_be_updated_before_and_after_each_move(lab: &Lab) {
    let (legs, mut ringway) = Legs::start(lab);
    let mut pairs = [0, 1].map(|first| {
        let mut ends = legs.connect(&TLS13);
        ends.swap(0, first);
        ends
    });
    for _ in 0..3 {
        for ends in &mut pairs {
            for _ in 0..3 {
                ends.iter_mut().for_each(Tls::update_keys);
                chat(ends);
                chat(ends);
            }
            // Ringway has nothing to send to this end, so it still owes its own update.
            let [from, to] = ends;
            from.update_keys();
            from.send("under the new key");
            to.expect("under the new key");
        }
        ringway = lab.take_over(&mut ringway);
    }
    pairs.iter_mut().for_each(chat);
}

#[apply(both_engines)]
fn a_connection_ends_as_it_would_have(lab: &Lab) {
    let (legs, mut old) = Legs::start(lab);
    let [mut half_closed, mut open, truncated, forged] = [(); 4].map(|()| each_way(&legs));
    for [from, to] in &mut half_closed {
        from.finish();
        to.expect_close_notify();
    }
    let new = lab.take_over(&mut old);
    for [from, to] in &mut open {
        from.finish();
        to.expect_close_notify();
    }
    for [mut from, mut to] in half_closed.into_iter().chain(open) {
        from.tcp.finish();
        to.send("the rest");
        to.finish();
        from.expect("the rest");
        from.expect_close_notify();
    }
    new.expect_metric("ringway_connections_active", 8);
    assert_eq!(new.metric("ringway_connection_errors_total"), 0);

    for [from, mut to] in truncated {
        from.tcp.finish();
        to.expect_abort();
    }
    for [mut from, mut to] in forged {
        let mut record = from.seal("changed on the way");
        record[20] ^= 1;
        from.tcp.send(record);
        let alert = std::io::Read::read(&mut from, &mut [0]).unwrap_err();
        assert!(alert.to_string().contains("BadRecordMac"), "{alert}");
        to.expect_abort();
    }
    for side in ["client", "backend"] {
        new.expect_errors(&format!("{side}_truncated"), 2);
        new.expect_errors(&format!("{side}_tls_error"), 2);
    }
}

#[apply(both_engines)]
fn handshakes_finish_in_the_old_process_and_a_backends_tickets_come_after(lab: &Lab) {
    let (legs, mut old) = Legs::start(lab);
    let tcp = Conn::open(FRONT);
    old.expect_metric("ringway_connections_active", 1);
    let first = old.status()["pid"].clone();
    let new = lab.successor().spawn();
    eventually("the new process serves", || old.status()["pid"] != first);

    let client = Tls::connect(tcp, &legs.ca.client(&TLS13, None), "site.test").unwrap();
    let tcp = legs.backend.accept();
    let config = legs.ca.server(&TLS13, "site", false);
    let mut state = rustls::ServerConnection::new(config.into()).unwrap();
    while state.is_handshaking() {
        while state.wants_write() {
            state.write_tls(&mut tcp.io()).unwrap();
        }
        state.read_tls(&mut tcp.io()).unwrap();
        state.process_new_packets().unwrap();
    }
    assert!(state.wants_write(), "the tickets have been sent already");
    old.finish().success();
    let state = state.into();
    chat(&mut [client, Tls { tcp, state }]);
    new.expect_metric("ringway_tls_handshakes_total", 1);
}

#[apply(both_engines)]
fn a_queued_client_keeps_its_session_unless_the_rules_have_changed(lab: &Lab) {
    let ca = authority(lab);
    ca.issue("alice", &[]);
    let backend = Backend::new();
    let config = |keys: &str| {
        let limited = format!("{{ address = '{backend}', max_connections = 1 }}");
        let service = terminating(Service::tcp([limited]), keys).listener("send_proxy = 'v2'");
        service.pool("queue_timeout = '1m'").to_string()
    };
    let mut ringway = lab.start(config(", client_ca = 'ca.pem', client_auth = 'optional'"));
    let queue = |ringway: &Ringway, own| {
        let mut client = Tls::open(FRONT, &ca.client(&TLS12, own), "site.test");
        client.send("early\n");
        ringway.expect_metric("ringway_pool_connections_queued", 1);
        client
    };
    let _holder = Tls::open(FRONT, &ca.client(&TLS13, None), "site.test");
    let held = backend.accept();
    let mut queued = queue(&ringway, Some("alice"));
    ringway = lab.take_over(&mut ringway);
    held.reset();
    let server = backend.accept();
    let rest = header::read_v2(&server).split_off(16);
    for word in ["site.test", "TLSv1.2", "ECDHE-ECDSA-", "alice"] {
        assert!(String::from_utf8_lossy(&rest).contains(word), "{word}");
    }
    server.expect("early\n");
    server.send("at last");
    queued.expect("at last");

    let mut anonymous = queue(&ringway, None);
    lab.write("ringway.toml", config(", client_ca = 'ca.pem'"));
    let _strict = lab.take_over(&mut ringway);
    anonymous.expect_abort();
    server.send("still here");
    queued.expect("still here");
}

#[apply(one_engine)]
fn a_ticket_resumes_after_upgrades_unless_the_rules_have_changed(lab: &Lab) {
    let ca = authority(lab);
    let backend = Server::named("only");
    let config = |keys| terminating(Service::tcp([&backend]), keys).to_string();
    let mut ringway = lab.start(config(""));
    let clients = [&TLS12, &TLS13].map(|version| ca.client(version, None));
    let resumes = || {
        clients.each_ref().map(|config| {
            let mut client = Tls::open(FRONT, config, "site.test");
            client.expect("only\n");
            client.was_resumed()
        })
    };
    assert_eq!(resumes(), [false; 2]);
    for _ in 0..2 {
        ringway = lab.take_over(&mut ringway);
    }
    assert_eq!(resumes(), [true; 2]);
    let optional = ", client_ca = 'ca.pem', client_auth = 'optional'";
    lab.write("ringway.toml", config(optional));
    ringway = lab.take_over(&mut ringway);
    assert_eq!(resumes(), [false; 2]);
    ringway.expect_metric("ringway_tls_handshakes_total{kind=full}", 4);
    ringway.expect_metric("ringway_tls_handshakes_total{kind=resumed}", 2);
}

#[apply(one_engine)]
fn keys_are_in_no_file(lab: &Lab) {
    let (legs, mut old) = Legs::start(lab);
    let _ends = legs.connect(&TLS13);
    let (mut tap, mut new) = Tap::start(lab, lab.successor());
    let state = tap.hold_at("memory");
    let mut keys = vec![state.message["memory"]["ticket_keys"][0]["secret"].clone()];
    tap.pass(state);
    let batch = tap.hold_at("connections");
    let tls = &batch.message["sessions"][0]["record"]["kind"]["connection"]["tls"];
    for (leg, way) in [(0, "send"), (0, "receive"), (1, "send"), (1, "receive")] {
        keys.push(tls["legs"][leg]["layer"][way]["secret"].clone());
    }
    tap.pass(batch);
    tap.finish();
    old.finish().success();
    new.kill();
    let text = [old.log(), new.log(), lab.read("state")].concat();
    for key in keys {
        let bytes: Vec<u8> = serde_json::from_value(key).unwrap();
        let [a, b, c, d, ..] = bytes[..] else {
            panic!("the key is too short")
        };
        for form in [
            format!("{a},{b},{c},{d}"),
            format!("{a}, {b}, {c}, {d}"),
            format!("{a:02x}{b:02x}{c:02x}{d:02x}"),
        ] {
            assert!(!text.contains(&form));
        }
    }
}
