//! Reopening the access log without a reload.

use std::fs;

use ringway_tests::*;

fn start<'lab>(lab: &'lab Lab, backend: &Server) -> Ringway<'lab> {
    fs::create_dir(lab.path("logs")).unwrap();
    let ringway = lab.start(format!(
        "access_log = 'logs/access.log'\n{}",
        Service::tcp([backend])
    ));
    // Rotation must neither apply nor refuse a file that is being edited.
    lab.write("ringway.toml", "[half");
    ringway
}

fn expect_lines(lab: &Lab, file: &str, count: usize) {
    greetings(FRONT, 1);
    eventually_eq(file, || lab.read(file).lines().count(), count);
}

#[apply(one_engine)]
fn the_command_and_the_signal_reopen_the_log(lab: &Lab) {
    let backend = Server::named("hello");
    let ringway = start(lab, &backend);
    let rename = |from, to| fs::rename(lab.path(from), lab.path(to)).unwrap();
    expect_lines(lab, "logs/access.log", 1);
    rename("logs/access.log", "logs/first");
    ringway.signal(Signal::USR1);
    ringway.expect_log(&["reopened"]);
    expect_lines(lab, "logs/access.log", 1);
    rename("logs/access.log", "logs/second");
    ringway.admin("reopen-logs").success();
    expect_lines(lab, "logs/access.log", 1);

    rename("logs", "moved");
    ringway.admin("reopen-logs").failure(1, &["cannot reopen"]);
    expect_lines(lab, "moved/access.log", 2);
    assert_eq!(ringway.metric("ringway_config_reloads_total"), 0);
}

#[apply(one_engine)]
fn logrotate_runs_the_file_of_the_package(lab: &Lab) {
    lab.needs_root();
    let backend = Server::named("hello");
    let _ringway = start(lab, &backend);
    expect_lines(lab, "logs/access.log", 1);
    let rules = include_str!("../../../deploy/logrotate/ringway")
        .replace("/var/log/ringway", lab.path("logs").to_str().unwrap())
        .replace(
            "/run/ringway/admin.sock",
            lab.path("admin.sock").to_str().unwrap(),
        )
        .replace("su ringway ringway", "su root root")
        .replace(
            "ringway reopen-logs",
            &format!("{} reopen-logs", binary("ringway").display()),
        );
    lab.write("rules", rules);
    lab.run("logrotate", "--force --state rotated rules")
        .success();
    expect_lines(lab, "logs/access.log", 1);
    assert_eq!(lab.read("logs/access.log.1").lines().count(), 1);
}
