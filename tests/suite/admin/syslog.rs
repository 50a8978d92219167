//! `log_to`, and both logs through rsyslog.

use ringway_tests::peers::rsyslog;
use ringway_tests::*;

#[track_caller]
fn expect_line(lab: &Lab, file: &str, words: &[&str]) {
    let has_all = |line: &str| words.iter().all(|word| line.contains(word));
    eventually(&format!("{file} has {words:?}"), || {
        lab.read(file).lines().any(has_all)
    });
}

#[apply(one_engine)]
fn rsyslog_gets_both_logs_over_its_socket_and_over_udp(lab: &Lab) {
    let (at, backend) = (unused(), Server::named("a"));
    let _rsyslog = rsyslog(lab, at);
    let local = format!("syslog://{}", lab.path("log.sock").display());
    let config = |place: &str, facility: &str, name: &str| {
        let service = Service::tcp([&backend]).named(name);
        format!(
            "log_to = '{place}'\naccess_log = '{place}?facility={facility}'\n{service}[pool.{name}-spare]\nbackends = 'a:1'"
        )
    };
    let ringway = lab.launch(config(&local, "local0", "near")).spawn();
    expect_line(lab, "syslog.txt", &["daemon.info ringway ", "starting"]);
    expect_line(lab, "syslog.txt", &["daemon.info ringway ", "ready"]);
    expect_line(
        lab,
        "syslog.txt",
        &["daemon.warning ringway ", "near-spare"],
    );
    greeted(FRONT);
    expect_line(
        lab,
        "syslog.txt",
        &["local0.info ringway ", "listener=near"],
    );

    ringway.reload(config(&format!("syslog://{at}"), "local7", "far"));
    expect_line(lab, "syslog.txt", &["daemon.warning ringway ", "far-spare"]);
    greeted(FRONT);
    expect_line(lab, "syslog.txt", &["local7.info ringway ", "listener=far"]);
    assert_eq!(ringway.log(), "");
}

#[apply(both_engines)]
fn a_daemon_that_is_absent_or_stopped_holds_up_no_client(lab: &Lab) {
    let (at, backend) = (unused(), Server::named("a"));
    let place = format!("syslog://{}", lab.path("log.sock").display());
    // Without the daemon, the process log goes to stderr.
    let ringway = lab.start(format!(
        "log_to = '{place}'\naccess_log = '{place}'\n{}",
        Service::tcp([&backend])
    ));
    greeted(FRONT);
    ringway.expect_log(&["cannot write the access log"]);

    let daemon = rsyslog(lab, at);
    daemon.while_stopped(|| assert_eq!(tally(greetings(FRONT, 100)), "a=100"));
    eventually_eq(
        "the lines",
        || lab.read("syslog.txt").matches("listener=main").count(),
        100,
    );
}

#[apply(one_engine)]
fn the_process_log_can_be_a_file_that_is_rotated(lab: &Lab) {
    let config = format!(
        "log_to = 'process.txt'\n{}",
        Service::tcp(["127.0.0.1:18001"])
    );
    let ringway = lab.launch(&config).spawn();
    expect_line(lab, "process.txt", &["ready"]);
    std::fs::rename(lab.path("process.txt"), lab.path("old.txt")).unwrap();
    ringway.try_reload("broken").failure(2, &[]);
    assert!(lab.path("process.txt").exists());
    ringway.reload(&config);
    expect_line(lab, "process.txt", &["reloaded"]);

    // Whoever starts a process that fails must see why.
    lab.launch(&config).finish().failure(1, &["in use"]);
    expect_line(lab, "process.txt", &["in use"]);
}

#[apply(one_engine)]
fn a_mistyped_destination_is_refused(lab: &Lab) {
    for (place, words) in [
        ("syslog://dev/log", "three slashes"),
        ("syslog://", "syslog://HOST:PORT"),
        ("syslog://a:0", "syslog://HOST:PORT"),
        ("syslog:///dev/log?facility=local8", "unknown facility"),
        ("missing/log", "no folder"),
    ] {
        for key in ["log_to", "access_log"] {
            lab.check(format!("{key} = '{place}'\n{}", Service::tcp(["a:1"])))
                .failure(2, &[key, words]);
        }
    }
}
