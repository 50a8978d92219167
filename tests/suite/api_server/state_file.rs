//! When the state file is written, read and ignored.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::thread;

use ringway_tests::kube::NODE;
use ringway_tests::*;

use super::fake::{NODES, Node, SERVICES, SLICES};

const ALL: &[&str] = &[SERVICES, SLICES, NODES];
const FILE: &str = "state.json";

fn launch<'a>(node: &Node<'a>) -> Launch<'a> {
    node.ringway().args("--state-file state.json")
}

fn stop(mut ringway: Ringway<'_>) {
    ringway.signal(Signal::TERM);
    ringway.finish().success();
}

#[track_caller]
fn expect_stored(lab: &Lab, text: &str) {
    eventually(text, || lab.read(FILE).contains(text));
}

fn affinity(seconds: u64) -> Value {
    let config = json!({"clientIP": {"timeoutSeconds": seconds}});
    json!({"spec": {"sessionAffinity": "ClientIP", "sessionAffinityConfig": config}})
}

#[apply(both_engines)]
fn a_crash_keeps_the_changes_and_only_complete_lists_replace_them(lab: &Lab) {
    let node = Node::build(lab);
    node.serve(10, &["a"]);
    node.api().refuse(&[SLICES]);
    let mut ringway = launch(&node).spawn();
    ringway.expect_log(&["cannot follow", SLICES]);
    throughout(secs(1), || assert!(!lab.path(FILE).exists()));
    node.api().refuse(&[]);
    expect_stored(lab, "service-10");
    assert_eq!(lab.path(FILE).metadata().unwrap().mode() & 0o777, 0o600);
    node.put_slice(11, &["b"], json!({}));
    node.put_service(11, json!({}));
    expect_stored(lab, "service-11");
    ringway.kill();

    node.api().refuse(ALL);
    node.delete_service(10);
    let ringway = launch(&node).start();
    assert_eq!([node.call(10), node.call(11)], ["a", "b"]);
    let health: Value = serde_json::from_str(&http::get(HEALTH, "/healthz").ok()).unwrap();
    assert_eq!(health["fromStateFile"], true);
    let stored = json!({"synced": false, "from_state_file": true});
    assert_fields(&ringway.status()["kubernetes"], stored);
    assert!(ringway.admin("status").success().contains("not synced"));
    ringway.expect_log(&["WARN", "serving from the state file"]);

    node.api().refuse(&[SLICES]);
    node.expect(10, "nobody");
    assert_eq!(node.call(11), "b");
    assert_eq!(ringway.metric("ringway_kubernetes_synced"), 0);
    stop(ringway);
    assert!(lab.read(FILE).contains("10.96.0.10"));

    let ringway = launch(&node).start();
    node.api().refuse(&[]);
    ringway.expect_metric("ringway_kubernetes_synced", 1);
    assert!(!http::get(HEALTH, "/healthz").ok().contains("fromStateFile"));
    eventually("the deletion is stored", || {
        !lab.read(FILE).contains("service-10")
    });
}

#[apply(one_engine)]
fn what_we_do_not_read_causes_no_write(lab: &Lab) {
    let node = Node::build(lab);
    node.serve(10, &["a"]);
    let _ringway = launch(&node).start();
    expect_stored(lab, "service-10");
    let written = || lab.path(FILE).metadata().unwrap().modified().unwrap();
    let before = written();
    node.put_slice(99, &["a"], json!({}));
    let noise = json!({"resourceVersion": "2", "annotations": {"example.org/note": "new"}});
    node.put_service(10, json!({"metadata": noise}));
    node.api().refuse(&[]);
    throughout(secs(2), || assert_eq!(written(), before));
}

#[apply(one_engine)]
fn a_silent_api_server_and_failing_credentials_are_not_waited_for(lab: &Lab) {
    let node = Node::build(lab);
    node.serve(10, &["a"]);
    stop(launch(&node).start());
    lab.host()
        .drop_packets(&format!("tcp dport {}", node.server.addr.port()));
    let ringway = launch(&node).start();
    assert_eq!(node.call(10), "a");
    stop(ringway);
    node.write_kubeconfig(json!({"tokenFile": "/nowhere"}));
    let ringway = launch(&node).start();
    assert_eq!(node.call(10), "a");
    ringway.expect_log(&["cannot follow", "/nowhere"]);
}

#[apply(both_engines)]
fn affinity_outlives_a_restart_for_the_time_that_it_has_left(lab: &Lab) {
    let node = Node::build(lab);
    for (number, seconds) in [(10, 3600), (11, 3)] {
        node.put_service(number, affinity(seconds));
        node.put_slice(number, &["b"], json!({}));
    }
    let mut ringway = launch(&node).start();
    assert_eq!([node.call(10), node.call(11)], ["b", "b"]);
    // Round robin would start with `a` from now on.
    node.put_slice(10, &["a", "b"], json!({}));
    node.put_slice(11, &["a", "b"], json!({}));
    node.serve(12, &["a"]);
    eventually("the slices and the client are stored", || {
        let text = lab.read(FILE);
        text.contains("\"default/service-10:80\"") && text.matches("service-12").count() == 3
    });
    ringway.kill();
    thread::sleep(secs(3));

    for unavailable in [ALL, &[]] {
        node.api().refuse(unavailable);
        let ringway = launch(&node).start();
        assert_eq!([node.call(10), node.call(11)], ["b", "a"]);
        stop(ringway);
    }
}

#[apply(one_engine)]
fn a_damaged_or_foreign_file_is_ignored_and_replaced(lab: &Lab) {
    let node = Node::build(lab);
    node.serve(10, &["a"]);
    stop(launch(&node).start());
    let good = lab.read(FILE);
    node.api().refuse(ALL);
    let edge =
        "--kubernetes edge --address-pool 192.0.2.16/28 --healthz-bind-address 127.0.0.1:7256";
    for (text, arguments, cause) in [
        ("", "", "damaged"),
        (&good[..good.len() / 2], "", "damaged"),
        (&good.replace("10.96.0.10", "10.96.0.11"), "", "damaged"),
        ("root:x:0:0:hunter2", "", "no state file"),
        (&"[".repeat(100_000), "", "no state file"),
        (r#"{"version": 2, "state": []}"#, "", "format version 2"),
        (&good, "--node-name other", "another node"),
        (&good, "--api-server http://127.0.0.1:1", "another cluster"),
        (&good, edge, "another role"),
    ] {
        lab.write(FILE, text);
        let ringway = launch(&node).args(arguments).spawn();
        ringway.expect_log(&["WARN", "ignoring the state file", cause]);
        ringway.expect_log(&["cannot follow"]);
        eventually("/livez passes", || http::serves(HEALTH, "/livez"));
        throughout(millis(200), || assert_eq!(ringway.probe("/healthz"), 503));
        assert!(!ringway.log().contains("hunter2"));
        stop(ringway);
        assert_eq!(lab.read(FILE), text);
    }
    lab.write(FILE, "damaged");
    node.api().refuse(&[]);
    let _ringway = launch(&node).start();
    expect_stored(lab, "service-10");
}

#[apply(one_engine)]
fn a_place_that_cannot_be_written_is_a_warning(lab: &Lab) {
    let node = Node::build(lab);
    node.serve(10, &["a"]);
    lab.run("mkfifo", "fifo").success();
    let ringway = node.ringway().args("--state-file fifo").start();
    ringway.expect_log(&["cannot write the state file", "not a regular file"]);
    stop(ringway);
    assert!(lab.path("fifo").metadata().unwrap().file_type().is_fifo());

    let ringway = node.ringway().args("--state-file later/file").start();
    eventually("it has tried again", || {
        ringway.metric("ringway_state_file_write_errors_total") > 1
    });
    assert_eq!(ringway.log().matches("cannot write the state").count(), 1);
    assert_eq!(node.call(10), "a");
    fs::create_dir(lab.path("later")).unwrap();
    ringway.expect_log(&["written again"]);
    assert!(lab.read("later/file").contains("service-10"));
}

#[apply(one_engine)]
fn a_successor_does_not_read_the_file_and_alone_writes_it(lab: &Lab) {
    let node = Node::build(lab);
    node.serve(10, &["a"]);
    let mut old = launch(&node).args("--after-takeover wait").start();
    expect_stored(lab, "service-10");
    let stale = lab.read(FILE);
    node.serve(11, &["b"]);
    node.expect(11, "b");
    eventually("all is stored", || {
        lab.read(FILE).matches("service-11").count() == 3
    });
    lab.write(FILE, &stale);

    node.api().refuse(ALL);
    let new = launch(&node).args("--takeover").spawn();
    new.expect_log(&["cannot follow"]);
    throughout(secs(1), || assert_eq!(node.call(11), "b"));
    assert!(!new.log().contains("took over"));
    node.api().refuse(&[]);
    old.expect_log(&["waiting for SIGTERM"]);
    node.serve(12, &["a"]);
    eventually("all is stored", || {
        lab.read(FILE).matches("service-12").count() == 3
    });
    let newest = lab.read(FILE);
    old.signal(Signal::TERM);
    old.finish().success();
    assert_eq!(lab.read(FILE), newest);
    assert!(!(old.log() + &new.log()).contains("state file"));
}

#[apply(one_engine)]
fn auto_is_a_file_in_the_first_state_directory(lab: &Lab) {
    let role = format!("check --kubernetes node --node-name {NODE}");
    let check = |arguments, folders: Option<&str>| {
        let launch = lab.ringway(&role).args(arguments);
        let launch = launch.with(|it| it.envs(folders.map(|it| ("STATE_DIRECTORY", it))));
        let report = launch.finish().success();
        let line = report.lines().find(|line| line.starts_with("state_file"));
        line.unwrap().split('"').nth(1).unwrap().to_owned()
    };
    let edge = "--kubernetes edge --address-pool 192.0.2.16/28";
    assert_eq!(check("", None), "off");
    assert_eq!(check("", Some("")), "off");
    assert_eq!(check("", Some("/one:/two")), "/one/node.json");
    assert_eq!(check(edge, Some("/one")), "/one/edge.json");
    assert_eq!(check("--state-file off", Some("/one")), "off");
    assert_eq!(check("--state-file /own", Some("/one")), "/own");
}
