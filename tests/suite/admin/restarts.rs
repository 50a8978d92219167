//! What the state file keeps of a process that is configured by a file.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ringway_tests::peers::{Reply, dns_server, own_resolver, redis};
use ringway_tests::*;

const FIRST: &str = "balance = 'first'\nfailback = false";

fn with_state_file(service: &Service) -> String {
    format!("state_file = 'state.json'\n{service}")
}

/// Waits until the state file has this active backend, and then kills Ringway.
fn crash_once_on(lab: &Lab, mut ringway: Ringway, backend: impl ToString) {
    let stored = format!(r#""active_backend":{{"entry":"{}""#, backend.to_string());
    eventually("the failover is stored", || {
        lab.read("state.json").contains(&stored)
    });
    ringway.kill();
}

#[apply(one_engine)]
fn drains_and_weights_outlive_a_crash_and_a_bare_drain_does_not(lab: &Lab) {
    let [a, b, c] = ["a", "b", "c"].map(Server::named);
    let service = Service::tcp([&a, &b, &c]);
    let start = || {
        lab.launch(&service)
            .env("STATE_DIRECTORY", lab.path(""))
            .start()
    };
    let mut ringway = start();
    ringway.admin("drain").success();
    ringway.admin(&format!("drain main {a}")).success();
    ringway.admin(&format!("weight main {b} 3")).success();
    ringway.kill();

    let mut ringway = start();
    assert_eq!(tally(greetings(FRONT, 8)), "b=6 c=2");
    assert_eq!(ringway.probe("/healthz"), 200);
    ringway.admin(&format!("resume main {a}")).success();
    ringway.admin(&format!("weight main {b} reset")).success();
    ringway.kill();

    let _ringway = start();
    assert_eq!(tally(greetings(FRONT, 6)), "a=2 b=2 c=2");
}

#[apply(one_engine)]
fn a_successor_goes_on_writing(lab: &Lab) {
    let [a, b, c] = ["a", "b", "c"].map(Server::named);
    let config = with_state_file(&Service::tcp([&a, &b, &c]));
    let mut old = lab.start(&config);
    old.admin(&format!("drain main {a}")).success();
    let mut new = lab.take_over(&mut old);
    new.admin(&format!("drain main {b}")).success();
    new.kill();
    let _ringway = lab.start(&config);
    assert_eq!(tally(greetings(FRONT, 4)), "c=4");
}

#[apply(both_engines)]
fn a_master_that_comes_back_empty_gets_no_client_after_a_restart(lab: &Lab) {
    let [first, second] = [unused(), unused()];
    let [mut old_master, _new_master] = [first, second].map(|at| redis(lab, at, ""));
    let check = "kind = 'redis', role = 'master'";
    let config = with_state_file(&Service::tcp([first, second]).pool(FIRST).checked(check));
    let count = || {
        let session = Conn::open(FRONT);
        session.send("INCR visits\r\n");
        session.read_line()
    };
    let ringway = lab.start(&config);
    ringway.expect_count_up(2);
    assert_eq!(
        ringway.status()["pools"][0]["active_backend"],
        first.to_string()
    );
    old_master.kill();
    ringway.expect_log(&["pool has failed over", &second.to_string()]);
    assert_eq!([count(), count()], [":1", ":2"]);
    crash_once_on(lab, ringway, second);

    let _empty = redis(lab, first, "");
    let ringway = lab.start(&config);
    assert_eq!(count(), ":3");
    ringway.expect_count_up(2);
    assert_eq!(count(), ":4");
    assert_eq!(
        ringway.metric(&format!("ringway_pool_active_backend{{backend={second}}}")),
        1
    );
    assert!(ringway.admin("status").success().contains("up, active"));
}

#[apply(one_engine)]
fn clients_wait_for_a_stored_backend_whose_first_probe_is_slow(lab: &Lab) {
    let a = Server::named("a");
    let answers = Arc::new(AtomicBool::new(true));
    let may_answer = answers.clone();
    let b = Server::serve(unused(), move |conn| {
        while !may_answer.load(SeqCst) {
            thread::sleep(millis(5));
        }
        std::io::Write::write_all(&mut conn.io(), b"b\n")
    });
    let check = r#"health = { timeout = '1m', steps = [{ expect = "\n" }] }"#;
    let config = with_state_file(&Service::tcp([&a, &b]).pool(FIRST).pool(check));
    crash_once_on(lab, start_and_leave(lab, &config, &a), &b);

    answers.store(false, SeqCst);
    let _ringway = lab.start(&config);
    let client = Conn::open(FRONT);
    // This is longer than a pool otherwise waits for the rest of its first probes.
    client.expect_silence(millis(1500));
    answers.store(true, SeqCst);
    assert_eq!(client.read_line(), "b");
}

/// Starts Ringway, and has it leave `old` for the pool's other backend.
fn start_and_leave<'lab>(lab: &'lab Lab, config: &str, old: &Server) -> Ringway<'lab> {
    let ringway = lab.start(config);
    ringway.expect_count_up(2);
    ringway.admin(&format!("drain main {old}")).success();
    ringway.admin(&format!("resume main {old}")).success();
    ringway
}

#[apply(one_engine)]
fn a_stored_backend_that_is_down_at_the_start_gets_time_to_return(lab: &Lab) {
    let [old, new] = ["old", "new"].map(Server::named);
    let service = Service::tcp([&old, &new]).pool(FIRST);
    let check = |fall| format!("health = {{ interval = '100ms', rise = 1, fall = {fall} }}");
    let patient = with_state_file(&service.clone().pool(&check(60)));
    crash_once_on(lab, start_and_leave(lab, &patient, &old), &new);

    new.stop();
    let ringway = lab.start(&patient);
    ringway.expect_down(&new);
    let client = Conn::open(FRONT);
    client.expect_silence(millis(100));
    let new = Server::named_at("new", new.addr);
    assert_eq!(client.read_line(), "new");
    crash_once_on(lab, ringway, &new);

    new.stop();
    let _ringway = lab.start(with_state_file(&service.pool(&check(1))));
    assert_eq!(greeted(FRONT).0, "old");
}

#[apply(one_engine)]
fn a_stored_backend_outlasts_a_resolver_that_is_down_at_the_start(lab: &Lab) {
    let resolver = own_resolver(lab);
    let answers = Arc::new(AtomicBool::new(true));
    let may_answer = answers.clone();
    let _dns = dns_server(resolver, move |_, record_type| match record_type {
        _ if !may_answer.load(SeqCst) => Reply::SERVFAIL,
        1 => Reply::address([127, 0, 0, 1]),
        _ => Reply::Code(0),
    });
    let [old, new] = ["old", "new"].map(Server::named);
    let names = [&old, &new].map(|it| format!("db.test:{}", it.addr.port()));
    let config = with_state_file(&Service::tcp(&names).pool(FIRST).checked("kind = 'tcp'"));
    crash_once_on(lab, start_and_leave(lab, &config, &old), &names[1]);

    answers.store(false, SeqCst);
    let ringway = lab.start(&config);
    eventually("the look-up fails", || {
        ringway.status()["pools"][0]["unresolved"]
            .get(&names[1])
            .is_some()
    });
    answers.store(true, SeqCst);
    ringway.expect_count_up(2);
    assert_eq!(greeted(FRONT).0, "new");
}

#[apply(one_engine)]
fn all_clients_follow_the_active_backend_to_a_new_address(lab: &Lab) {
    let [old, new, moved] = ["old", "new", "moved"].map(Server::named);
    let config = |active: &Server| {
        let service = Service::tcp([old.to_string(), active.with("name = 'new'")]);
        service
            .pool(FIRST)
            .pool("sticky = '1h'")
            .checked("kind = 'tcp'")
    };
    let ringway = lab.start(config(&new));
    ringway.expect_count_up(2);
    assert_eq!(greeted(FRONT).0, "old");
    ringway.admin(&format!("drain main {old}")).success();
    ringway.admin(&format!("resume main {old}")).success();
    assert_eq!(greeted(FRONT).0, "new");
    ringway.reload(config(&moved));
    assert_eq!(greeted(FRONT).0, "moved");
}

#[apply(both_engines)]
fn a_failover_by_passive_health_is_stored_too(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let config = with_state_file(&Service::tcp([&a, &b]).pool(FIRST));
    let ringway = lab.start(&config);
    a.stop();
    assert_eq!(tally(greetings(FRONT, 5)), "b=5");
    crash_once_on(lab, ringway, &b);
    let _back = Server::named_at("a", a.addr);
    let _ringway = lab.start(&config);
    assert_eq!(tally(greetings(FRONT, 3)), "b=3");
}

#[apply(one_engine)]
fn a_file_that_cannot_be_read_or_written_draws_a_warning(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    lab.write("state/state.json", "{");
    let ringway = lab.start(format!(
        "state_file = 'state/state.json'\n{}",
        Service::tcp([&a, &b])
    ));
    ringway.expect_log(&["ignoring the state file", "damaged"]);
    assert_eq!(lab.read("state/state.json.ignored"), "{");
    std::fs::remove_dir_all(lab.path("state")).unwrap();
    let outcome = ringway.admin(&format!("drain main {a}"));
    assert!(
        outcome.stderr.contains("a restart would undo it"),
        "{}",
        outcome.stderr
    );
    assert_eq!(tally(greetings(FRONT, 2)), "b=2");
}
