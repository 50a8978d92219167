//! `ringway upgrade`, and what systemd is told.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{SocketAddr, UnixDatagram};

use ringway_tests::*;

/// A stand-in for systemd's notification socket.
struct Systemd(UnixDatagram);

impl Systemd {
    fn at(address: &SocketAddr) -> Self {
        let socket = UnixDatagram::bind_addr(address).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(socket)
    }

    fn hear(&self) -> String {
        let mut message = [0; 256];
        let len = self.0.recv(&mut message).expect("no notification came");
        String::from_utf8_lossy(&message[..len])
            .trim_end()
            .replace('\n', " ")
    }
}

/// Starts Ringway through a symlink, which an upgrade resolves again.
fn start_by_link(lab: &Lab, config: &Service) -> Process {
    lab.write("ringway.toml", config.to_string());
    symlink(binary("ringway"), lab.path("installed")).unwrap();
    let mut command = lab.command(lab.path("installed"));
    command.args(["run", "--config", "ringway.toml", "--io", lab.engine.name()]);
    let process = lab.spawn(command.env("RUNTIME_DIRECTORY", lab.path("")));
    process.expect_log(&["ready"]);
    process
}

fn install(lab: &Lab, script: &str) {
    let staged = lab.write("staged", format!("#!/bin/sh\n{script}\n"));
    std::fs::set_permissions(&staged, PermissionsExt::from_mode(0o755)).unwrap();
    std::fs::rename(staged, lab.path("installed")).unwrap();
}

#[apply(both_engines)]
fn it_starts_the_binary_that_is_installed_now_and_reports_the_result(lab: &Lab) {
    let backend = Server::echo();
    let mut old = start_by_link(lab, &Service::tcp([&backend]));
    let client = Conn::open(FRONT);
    client.ping();
    let real = binary("ringway");
    install(
        lab,
        &format!("echo \"$@\" > arguments; exec '{}' \"$@\"", real.display()),
    );

    let said = lab.ringway("upgrade").finish().success();
    old.finish().success();
    let status = lab.ringway("status --json").finish().success();
    let pid = serde_json::from_str::<Value>(&status).unwrap()["pid"].clone();
    assert!(
        said.contains(&format!("pid {pid}, with 1 connection ")),
        "{said}"
    );
    let engine = lab.engine.name();
    assert_eq!(
        lab.read("arguments"),
        format!("run --config ringway.toml --io {engine} --takeover\n")
    );
    client.ping();
}

#[apply(one_engine)]
fn it_fails_with_the_cause_and_leaves_the_old_process_serving(lab: &Lab) {
    let backend = Server::echo();
    let service = Service::tcp([&backend]);
    let mut old = start_by_link(lab, &service);
    let client = Conn::open(FRONT);
    let expect_failure = |code, words: &[&str]| {
        let upgrade = lab.ringway("upgrade").finish();
        upgrade.failure(code, words);
        client.ping();
        Conn::open(FRONT).ping();
    };

    lab.write("ringway.toml", format!("{service}balanse = 'maglev'"));
    expect_failure(2, &["serves on", "ringway.toml:", "balanse", "balance"]);
    let taken = Service::tcp([unused()]).named("taken").on(backend.addr);
    lab.write("ringway.toml", format!("{service}{taken}"));
    expect_failure(1, &["serves on", "is in use"]);
    lab.write("ringway.toml", service.to_string());
    install(lab, "kill -SEGV $$");
    expect_failure(1, &["serves on", "SIGSEGV"]);
    std::fs::remove_file(lab.path("installed")).unwrap();
    expect_failure(1, &["cannot start", "installed", "No such file"]);
    assert!(old.is_running());
}

#[apply(one_engine)]
fn other_orders_are_turned_away_while_the_new_process_starts(lab: &Lab) {
    let backend = Server::echo();
    let _old = start_by_link(lab, &Service::tcp([&backend]));
    let wait = "touch started; until [ -e go ]; do sleep 0.01; done";
    install(
        lab,
        &format!("{wait}; exec '{}' \"$@\"", binary("ringway").display()),
    );
    let mut upgrade = lab.ringway("upgrade").spawn();
    eventually("the script runs", || lab.path("started").exists());

    for order in ["upgrade", "reload", "drain"] {
        lab.ringway(order)
            .finish()
            .failure(1, &["an upgrade is under way"]);
    }
    lab.write("go", "");
    upgrade.finish().success();
}

#[apply(both_engines)]
fn systemd_hears_of_readiness_reloads_a_successor_and_the_end(lab: &Lab) {
    let systemd = Systemd::at(&SocketAddr::from_pathname(lab.path("notify")).unwrap());
    let backend = Server::echo();
    let service = Service::tcp([&backend]);
    let mut ringway = lab
        .launch(&service)
        .env("NOTIFY_SOCKET", lab.path("notify"))
        .spawn();
    assert_eq!(systemd.hear(), "READY=1");
    Conn::open(FRONT).ping();
    assert_eq!(ringway.probe("/healthz"), 200);

    for file in ["nonsense", &service.to_string()] {
        ringway.try_reload(file);
        assert!(systemd.hear().starts_with("RELOADING=1 MONOTONIC_USEC="));
        assert_eq!(systemd.hear(), "READY=1");
    }

    ringway.admin("upgrade").success();
    ringway.finish().success();
    let pid = ringway.status()["pid"].as_i64().unwrap();
    let mut heard = [systemd.hear(), systemd.hear()];
    heard.sort();
    assert_eq!(heard, [format!("MAINPID={pid} READY=1"), "READY=1".into()]);
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    rustix::process::kill_process(pid, Signal::TERM).unwrap();
    assert_eq!(systemd.hear(), "STOPPING=1");
}

#[apply(one_engine)]
fn the_watchdog_is_fed_by_a_successor_too_and_not_while_a_worker_is_stalled(lab: &Lab) {
    lab.host();
    let systemd = Systemd::at(&SocketAddr::from_abstract_name("notify").unwrap());
    lab.write("ringway.toml", Service::tcp([unused()]).to_string());
    let mut command = lab.command("sh");
    let script = "WATCHDOG_PID=$$ exec \"$0\" run --config ringway.toml";
    command.args(["-c", script]).arg(binary("ringway"));
    command.env("RUNTIME_DIRECTORY", lab.path(""));
    let mut old = lab.spawn(
        command
            .env("NOTIFY_SOCKET", "@notify")
            .env("WATCHDOG_USEC", "1500000"),
    );
    let expect_food = || while systemd.hear() != "WATCHDOG=1" {};
    let discard_all = || {
        systemd.0.set_nonblocking(true).unwrap();
        let count = std::iter::from_fn(|| systemd.0.recv(&mut [0; 256]).ok()).count();
        systemd.0.set_nonblocking(false).unwrap();
        count
    };
    expect_food();
    old.expect_log(&["ready"]);

    old.while_thread_stopped("worker-0", || {
        eventually("it is seen", || {
            discard_all();
            old.log().contains("is stalled")
        });
        lab.ringway("run --config ringway.toml --takeover")
            .finish()
            .failure(1, &["stalled"]);
        discard_all();
        throughout(secs(1), || assert_eq!(discard_all(), 0));
    });
    expect_food();
    lab.ringway("upgrade").finish().success();
    old.finish().success();
    discard_all();
    expect_food();
}
