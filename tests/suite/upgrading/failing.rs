//! Whatever goes wrong, the old process serves on with all that it has not handed over.

use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use ringway_tests::handover::{Tap, Wire};
use ringway_tests::*;
use rustix::process::Resource;

const STEPS: [&str; 11] = [
    "terms",
    "sockets",
    "memory",
    "host",
    "connections",
    "habits",
    "flows",
    "counts",
    "commit",
    "wait",
    "end",
];
const SERVES_ON: &str = "the old one serves on";

/// A process with something for every step to hand over.
struct Fixture<'lab> {
    old: Ringway<'lab>,
    pid: Value,
    backend: Backend,
    udp_backend: Udp,
    /// A listener whose clients stay in their handshake.
    stalling: SocketAddr,
}

impl<'lab> Fixture<'lab> {
    fn new(lab: &'lab Lab) -> Self {
        let backend = Backend::new();
        let stalling = unused();
        let udp_backend = Udp::at(backend.addr);
        let stall = Service::tcp([&backend])
            .named("stall")
            .on(stalling)
            .listener("accept_proxy_from = ['127.0.0.1/32']\nhandshake_timeout = '1m'");
        let old = lab.start(format!("{}{stall}", Service::tcp_and_udp([&backend])));
        Self {
            pid: old.status()["pid"].clone(),
            old,
            backend,
            udp_backend,
            stalling,
        }
    }

    /// Opens a client that holds the handover at `wait`, if that is the step.
    fn stall_for(&self, step: &str) -> Option<Conn> {
        (step == "wait").then(|| {
            let client = Conn::open(self.stalling);
            self.old
                .expect_metric("ringway_connections_active{listener=stall}", 1);
            client
        })
    }

    #[track_caller]
    fn expect_old_to_serve(&self, failures: usize) {
        let logged = || self.old.log().matches(SERVES_ON).count();
        eventually_eq("the number of failed takeovers", logged, failures);
        // A successor may accept one last client, until it hears that the handover was abandoned.
        eventually_eq(
            "the pid",
            || self.old.status()["pid"].clone(),
            self.pid.clone(),
        );
        assert_eq!(self.old.admin_json("status")["pid"], self.pid);
        for front in [FRONT, FRONT6] {
            let (client, server) = self.backend.connect(front);
            client.stream_to(&server, KIB);
            Udp::client(front.ip()).reach(front, &self.udp_backend);
        }
    }
}

#[apply(both_engines)]
fn the_new_process_may_be_killed_at_each_step(lab: &Lab) {
    let fixture = Fixture::new(lab);
    for (round, step) in STEPS.into_iter().enumerate() {
        let pairs = Vec::from_iter((0..6).map(|_| fixture.backend.connect(FRONT)));
        let sent = pairs.iter().map(|(client, server)| {
            client.stream_to(server, 1);
            [client, server].map(|end| (0..8).map(|_| end.offer().unwrap()).sum::<usize>())
        });
        let sent = Vec::from_iter(sent);
        let udp = Udp::client(FRONT.ip());
        let source = udp.reach(FRONT, &fixture.udp_backend);
        let _stalled = fixture.stall_for(step);

        let (mut tap, mut new) = Tap::start(lab, lab.successor());
        drop(tap.hold_at(step));
        new.kill();
        let kept = Vec::from_iter(
            pairs
                .iter()
                .map(|(client, _)| !tap.has_passed(client.local())),
        );
        let has_kept_flow = !tap.has_passed(udp.addr);
        drop(tap);

        fixture.expect_old_to_serve(round + 1);
        assert_eq!(kept, [round <= 4; 6], "at {step}");
        for ((client, server), [up, down]) in pairs.iter().zip(sent).filter(|_| kept[0]) {
            server.expect_stream(up);
            client.expect_stream(down);
            client.stream_to(server, KIB);
        }
        assert_eq!(has_kept_flow, round <= 6, "at {step}");
        assert_eq!(
            udp.reach(FRONT, &fixture.udp_backend) == source,
            has_kept_flow
        );
    }
    let (client, server) = fixture.backend.connect(FRONT);
    let mut old = fixture.old;
    let _new = lab.take_over(&mut old);
    client.stream_to(&server, MIB);
}

#[apply(both_engines)]
fn a_new_process_that_hangs_is_given_up_and_takes_nothing_when_it_wakes(lab: &Lab) {
    let fixture = Fixture::new(lab);
    let [kept, closed, reset] = [(); 3].map(|()| fixture.backend.connect(FRONT));
    let (mut tap, mut new) = Tap::start(lab, lab.successor());
    let batch = tap.hold_at("connections");
    new.while_stopped(|| {
        // The successor now has copies of the sockets, which must not keep a close from reaching
        // the peers.
        tap.pass(batch);
        fixture.expect_old_to_serve(1);
        kept.0.stream_to(&kept.1, MIB);
        closed.0.finish();
        closed.1.expect_eof();
        closed.1.finish();
        closed.0.expect_eof();
        reset.0.reset();
        reset.1.expect_reset();
    });
    new.finish().failure(1, &["it has given up on us"]);
    kept.1.stream_to(&kept.0, MIB);
    fixture.expect_old_to_serve(1);
}

#[apply(both_engines)]
fn one_that_hangs_after_the_commit_serves_out_its_connections_when_it_wakes(lab: &Lab) {
    let fixture = Fixture::new(lab);
    let (client, server) = fixture.backend.connect(FRONT);
    client.stream_to(&server, KIB);
    let _stalled = fixture.stall_for("wait");
    let (mut tap, mut new) = Tap::start(lab, lab.successor());
    let wait = tap.hold_at("wait");
    eventually("it serves", || fixture.old.status()["pid"] != fixture.pid);
    new.while_stopped(|| {
        tap.pass(wait);
        fixture
            .old
            .expect_log(&[SERVES_ON, "without the 1 connection"]);
        fixture.expect_old_to_serve(1);
    });

    new.expect_log(&["serving the connections that have come"]);
    client.stream_to(&server, MIB);
    fixture.expect_old_to_serve(1);
    drop((client, server));
    new.finish().failure(1, &["it has given up on us"]);
    fixture.expect_old_to_serve(1);
}

#[apply(both_engines)]
fn one_that_hangs_does_not_keep_clients_from_a_later_successor(lab: &Lab) {
    let mut fixture = Fixture::new(lab);
    let stalled = fixture.stall_for("wait");
    let (mut tap, hung) = Tap::start(lab, lab.successor());
    let wait = tap.hold_at("wait");
    eventually("it serves", || fixture.old.status()["pid"] != fixture.pid);
    hung.while_stopped(|| {
        tap.pass(wait);
        fixture.old.expect_log(&[SERVES_ON]);
        drop(stalled);
        let _new = lab.take_over(&mut fixture.old);
        for _ in 0..3 {
            let (client, server) = fixture.backend.connect(FRONT);
            client.stream_to(&server, KIB);
        }
    });
}

#[apply(one_engine)]
fn a_hangup_during_the_hand_over_reaches_the_new_process(lab: &Lab) {
    let fixture = Fixture::new(lab);
    let stalled = fixture.stall_for("wait");
    let new = lab.successor().spawn();
    eventually("it serves", || fixture.old.status()["pid"] != fixture.pid);
    fixture.old.signal(Signal::HUP);
    drop(stalled);
    new.expect_log(&["reloaded"]);
}

#[apply(one_engine)]
fn an_old_process_that_is_made_to_stop_midway_leaves_the_admin_socket(lab: &Lab) {
    let mut fixture = Fixture::new(lab);
    let _stalled = fixture.stall_for("wait");
    let new = lab.successor().spawn();
    eventually("it serves", || fixture.old.status()["pid"] != fixture.pid);
    eventually("the old process has ended", || {
        fixture.old.signal(Signal::INT);
        !fixture.old.is_running()
    });
    new.expect_log(&["ready"]);
    new.admin("status").success();
}

#[apply(one_engine)]
fn the_new_process_carries_on_if_the_old_one_dies_at_any_step(lab: &Lab) {
    for step in STEPS {
        let mut fixture = Fixture::new(lab);
        let (client, server) = fixture.backend.connect(FRONT);
        client.stream_to(&server, KIB);
        Udp::client(FRONT.ip()).reach(FRONT, &fixture.udp_backend);
        let _stalled = fixture.stall_for(step);
        let (mut tap, new) = Tap::start(lab, lab.successor());
        drop(tap.hold_at(step));
        fixture.old.kill();
        let has_moved = tap.has_passed(client.local());
        drop(tap);

        new.expect_log(&["ready"]);
        if has_moved {
            client.stream_to(&server, KIB);
        }
        let (client, server) = fixture.backend.connect(FRONT);
        client.stream_to(&server, KIB);
        Udp::client(FRONT.ip()).reach(FRONT, &fixture.udp_backend);
    }
}

#[apply(both_engines)]
fn a_new_process_that_cannot_serve_says_why_and_takes_nothing(lab: &Lab) {
    let fixture = Fixture::new(lab);
    let pairs = Vec::from_iter((0..40).map(|_| fixture.backend.connect(FRONT)));
    let good = lab.read("ringway.toml");

    lab.write("ringway.toml", format!("wrokers = 2\n{good}"));
    lab.successor().finish().failure(2, &["wrokers"]);
    fixture.expect_old_to_serve(0);

    let taken = Service::tcp([unused()])
        .named("taken")
        .on(fixture.backend.addr);
    lab.write("ringway.toml", format!("{good}{taken}"));
    lab.successor().finish().failure(1, &["is in use"]);
    fixture.old.expect_log(&[SERVES_ON, "is in use"]);
    fixture.expect_old_to_serve(1);

    lab.write("ringway.toml", good);
    let cramped = lab.successor().limit(Resource::Nofile, 90, 90);
    cramped.finish().failure(1, &["descriptors", "ulimit -n"]);
    fixture.expect_old_to_serve(2);
    for (client, server) in pairs {
        client.stream_to(&server, KIB);
    }
}

#[apply(one_engine)]
fn a_process_in_another_network_namespace_is_refused(lab: &Lab) {
    let fixture = Fixture::new(lab);
    lab.host();
    let elsewhere = Host::alone().enter(|| lab.successor().finish());
    elsewhere.failure(1, &["another network namespace"]);
    fixture.expect_old_to_serve(1);
}

#[apply(one_engine)]
fn an_unknown_format_or_nonsense_changes_nothing(lab: &Lab) {
    let fixture = Fixture::new(lab);
    let (client, server) = fixture.backend.connect(FRONT);
    let hello = |formats: Value| {
        let wire = Wire::to_ringway(lab);
        wire.send_line(&json!({"takeover": {"formats": formats, "release": "9.0.0"}}));
        (wire.receive_line(), wire)
    };
    let refusal = hello(json!([2, 3])).0["Err"]["running"].to_string();
    assert!(
        refusal.contains("format 1") && refusal.contains("[2, 3]"),
        "{refusal}"
    );

    let (verdict, wire) = hello(json!([1, 2]));
    assert_eq!(verdict, json!({"Ok": null}));
    wire.send_line(&json!("this is no frame"));
    fixture.expect_old_to_serve(1);
    client.stream_to(&server, KIB);
}

#[apply(one_engine)]
fn only_the_sockets_owner_may_take_over(lab: &Lab) {
    const NOBODY: u32 = 65_534;
    let fixture = Fixture::new(lab);
    if std::os::unix::fs::chown(lab.write("probe", ""), Some(NOBODY), None).is_err() {
        skip("needs a second user: run as root");
    }
    std::fs::copy(binary("ringway"), lab.path("ringway")).unwrap();
    for open in ["", "admin.sock"] {
        std::fs::set_permissions(lab.path(open), PermissionsExt::from_mode(0o777)).unwrap();
    }
    let mut stranger = lab.command(lab.path("ringway"));
    let arguments = "run --config ringway.toml --takeover --admin-socket admin.sock";
    stranger.args(arguments.split(' ')).uid(NOBODY);
    lab.spawn(&mut stranger)
        .finish()
        .failure(1, &["only the socket's owner"]);

    // This successor speaks the protocol directly, without Ringway's own check of its user.
    let verdict = std::thread::scope(|scope| {
        let call = scope.spawn(|| {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(NOBODY)).unwrap();
            let wire = Wire::to_ringway(lab);
            wire.send_line(&json!({"takeover": {"formats": [1], "release": "0"}}));
            wire.receive_line()
        });
        call.join().unwrap()
    });
    assert!(
        verdict["Err"].to_string().contains("permission denied"),
        "{verdict}"
    );
    fixture.expect_old_to_serve(0);
}
