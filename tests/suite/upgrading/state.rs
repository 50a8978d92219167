//! Health results, drains and other state of the old process apply in the new one from its first
//! client on.

use ringway_tests::*;

#[apply(both_engines)]
fn drains_of_backends_and_of_the_process_hold(lab: &Lab) {
    let (a, b) = (Server::named("a"), Server::named("b"));
    let mut old = lab.start(Service::tcp([&a, &b]));
    old.admin(&format!("drain main {a}")).success();
    old.admin("drain").success();
    let new = lab.take_over(&mut old);

    assert_eq!(tally(greetings(FRONT, 6)), "b=6");
    assert_eq!(new.probe("/healthz"), 503);
    new.admin(&format!("resume main {a}")).success();
    assert_eq!(tally(greetings(FRONT, 6)), "a=3 b=3");
}

#[apply(one_engine)]
fn a_drained_backend_stays_so_under_a_new_name(lab: &Lab) {
    let (a, b) = (Server::named("a"), Server::named("b"));
    let service = |name| Service::tcp([a.with(&format!("name = '{name}'")), b.to_string()]);
    let mut old = lab.start(service("first"));
    old.admin("drain main first").success();
    old.reload(service("second"));
    lab.write("ringway.toml", service("third").to_string());
    let _new = lab.take_over(&mut old);
    assert_eq!(tally(greetings(FRONT, 6)), "b=6");
}

#[apply(both_engines)]
fn health_holds_until_the_new_probes_have_outvoted_it(lab: &Lab) {
    let a = Server::named("a");
    let late = unused();
    let service = Service::tcp([a.addr, late]);
    let mut old = lab.start(service.pool("health = { kind = 'tcp', interval = '1h', rise = 2 }"));
    old.expect_down(late);
    old.expect_up(&a);
    let _late = Server::named_at("late", late);
    let new = lab.take_over(&mut old);

    assert_eq!(tally(greetings(FRONT, 6)), "a=6");
    let reason = &new.backends()[1]["last_failure"]["reason"];
    assert!(reason.as_str().unwrap().contains("refused"), "{reason}");
}

#[apply(both_engines)]
fn the_rotation_and_the_backend_in_office_stay(lab: &Lab) {
    let backends = ["a", "b", "c"].map(Server::named);
    let absent = unused();
    let other = unused();
    let sticky = Service::tcp([absent, backends[1].addr])
        .named("sticky")
        .on(other)
        .pool("balance = 'first'\nfailback = false")
        .checked("kind = 'tcp'");
    let mut old = lab.start(format!("{}{sticky}", Service::tcp(&backends)));
    assert_eq!(greeted(other).0, "b");
    let _back = Server::named_at("back", absent);
    old.expect_up(absent);
    let mut names = greetings(FRONT, 2);
    let _new = lab.take_over(&mut old);

    names.extend(greetings(FRONT, 1));
    assert_eq!(tally(names), "a=1 b=1 c=1");
    assert_eq!(greeted(other).0, "b");
}

#[apply(both_engines)]
fn moved_connections_count_against_limits_and_close_with_their_backend(lab: &Lab) {
    let (a, b) = (Server::named("a"), Server::named("b"));
    let service = Service::tcp([&a])
        .listener("max_connections_per_client = 1")
        .pool("on_backend_removed = 'close'");
    let mut old = lab.start(&service);
    let client = greeted(FRONT).1;
    let new = lab.take_over(&mut old);

    Conn::expect_turned_away(None, FRONT);
    assert_eq!(new.backends()[0]["connections_active"], 1);
    new.reload(service.to([&b]));
    client.expect_reset();
}

#[apply(one_engine)]
fn names_keep_their_addresses_while_dns_is_down(lab: &Lab) {
    let backend = Server::named("a");
    let record = format!("--host-record=app.test,{}", backend.addr.ip());
    let dns = peers::dnsmasq(lab, peers::own_resolver(lab), &record);
    let mut old = lab.start(Service::tcp([format!("app.test:{}", backend.addr.port())]));
    assert_eq!(greeted(FRONT).0, "a");
    drop(dns);
    let _new = lab.take_over(&mut old);
    assert_eq!(greeted(FRONT).0, "a");
}

#[apply(one_engine)]
fn with_no_one_to_take_over_from_it_just_starts(lab: &Lab) {
    let backend = Server::echo();
    let mut first = lab
        .launch(Service::tcp([&backend]))
        .args("--takeover")
        .start();
    first.kill();
    let mut second = lab.successor().start();
    Conn::open(FRONT).ping();

    let mut third = lab.take_over(&mut second);
    third.admin("status").success();
    third.signal(Signal::TERM);
    third.finish().success();
    assert!(!lab.path("admin.sock").exists());
    let without_socket = lab.successor().args("--admin-socket off").finish();
    without_socket.failure(2, &["--admin-socket", "--takeover needs it"]);
}

#[apply(both_engines)]
fn with_wait_the_old_process_holds_nothing_and_stays_until_sigterm(lab: &Lab) {
    let backend = Server::echo();
    let mut old = lab.start(format!(
        "after_takeover = 'wait'\n{}",
        Service::tcp([&backend])
    ));
    let client = Conn::open(FRONT);
    let mut new = lab.successor().start();
    old.expect_log(&["waiting for SIGTERM"]);
    client.ping();

    // If the first process still held a port or the admin socket, this start would fail.
    new.kill();
    let restarted = lab.successor().start();
    assert!(old.is_running());
    old.signal(Signal::TERM);
    old.finish().success();
    Conn::open(FRONT).ping();
    restarted.admin("status").success();
}

#[apply(both_engines)]
fn a_process_that_drains_still_hands_its_connections_over(lab: &Lab) {
    let backend = Server::echo();
    let keys = "drain_timeout = '1m'\nafter_takeover = 'wait'";
    let mut old = lab.start(format!("{keys}\n{}", Service::tcp([&backend])));
    let client = Conn::open(FRONT);
    client.ping();
    old.signal(Signal::TERM);
    eventually("the port is closed", || Conn::is_refused(FRONT));
    let new = lab.take_over(&mut old);

    client.ping();
    Conn::open(FRONT).ping();
    assert_eq!(new.probe("/healthz"), 200);
}
