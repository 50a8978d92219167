//! Tests `compare`, in runs too short to say which proxy is faster.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use ringway_tests::{apply, plain};
use serde_json::Value;

use crate::support::{self, BINARY, Finished, needs, number};

/// Runs one comparison at a time, since two would pin the same cores and might pick the same ports.
fn run_in(folder: &Path, arguments: &str) -> Finished {
    let turn = File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join("compare.lock")).unwrap();
    turn.lock().unwrap();
    support::run_in(folder, arguments)
}

fn run(arguments: &str) -> Finished {
    run_in(tempfile::tempdir().unwrap().path(), arguments)
}

/// Returns a `--command` that runs `serve` as the proxy. It answers by itself, and every machine
/// has it.
fn stand_in(name: &str, wrapper: &str) -> String {
    let command = format!(
        "env UNUSED={{backend}} {wrapper} '{BINARY}' serve --listen {{protocol}}://127.0.0.1:{{listen_ports}}"
    );
    format!(
        "--command {}",
        shlex::try_quote(&format!("{name}={command}")).unwrap()
    )
}

fn names(list: &Value) -> Vec<&str> {
    let items = list.as_array().unwrap().iter();
    items.map(|item| item["name"].as_str().unwrap()).collect()
}

#[apply(plain)]
fn haproxy_and_nginx_run_under_every_candidate_setting() {
    needs("haproxy");
    needs("nginx");
    let folder = tempfile::tempdir().unwrap();
    let finished = run_in(
        folder.path(),
        "compare --proxies haproxy,nginx --try-settings --rounds 1 --duration 250ms --warmup 0s \
         --workloads round-trip-16k,connect,bulk,udp-burst --json results.json --svg plot.svg",
    );
    let table = finished.exited(0).stdout;
    assert!(
        table.contains("option splice-response") && table.contains("p99.9"),
        "{table}"
    );

    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let results: Value = serde_json::from_str(&read("results.json")).unwrap();
    assert_eq!(results["format_version"], 1);
    assert_eq!(
        names(&results["workloads"]),
        ["round-trip-16k", "connect", "bulk", "udp-burst"]
    );
    assert!(names(&results["workloads"][2]["proxies"]).contains(&"haproxy"));
    assert!(!names(&results["workloads"][3]["proxies"]).contains(&"haproxy"));
    for plot in [read("ringway-bench.html"), read("plot.svg")] {
        assert!(plot.contains("</svg>") && plot.contains("UDP, bursts of 16"));
    }
    assert_eq!(
        run_in(folder.path(), "report results.json")
            .exited(0)
            .stdout,
        table
    );
}

#[apply(plain)]
fn several_haproxys_are_named_for_their_versions() {
    needs("haproxy");
    let folder = tempfile::tempdir().unwrap();
    let script = "#!/bin/sh\n[ \"$1\" != -v ] || exec echo HAProxy version 9.1.2-3\n\
                  PATH=$PATH:/usr/sbin exec haproxy \"$@\"\n";
    // Another process writes the script. A fork of this one could hold it open, and running it
    // would then fail with ETXTBSY.
    let write = r#"printf %s "$0" >newer && chmod +x newer"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", write, script]).current_dir(&folder);
    assert!(shell.status().unwrap().success());
    let options = "--proxies haproxy --workloads latency --rounds 1 --duration 100ms --json";
    let installed = which::which_in("haproxy", Some("/usr/sbin"), "/").unwrap_or("haproxy".into());
    let arguments = format!("compare --haproxy {installed:?} --haproxy ./newer {options}");
    let results = run_in(folder.path(), &arguments).exited(0).json();
    let names = names(&results["workloads"][0]["proxies"]);
    assert!(names[0].starts_with("haproxy-"), "{names:?}");
    assert_eq!(names[1..], ["haproxy-9.1.2"]);
    run_in(folder.path(), "compare --haproxy ./newer --haproxy ./newer")
        .refused(2, "two proxies are named haproxy-9.1.2");
}

#[apply(plain)]
fn every_proxy_terminates_tls() {
    needs("haproxy");
    needs("nginx");
    needs("ringway");
    let finished = run(
        "compare --proxies ringway-epoll,haproxy,nginx --workloads tls-handshake,tls-bulk \
         --rounds 1 --duration 500ms --warmup 0s --json",
    );
    let results = finished.exited(0).json();
    for workload in [0, 1].map(|index| &results["workloads"][index]) {
        assert_eq!(workload["traffic"]["tls"], true);
        assert_eq!(
            names(&workload["proxies"]),
            ["ringway-epoll", "haproxy", "nginx"]
        );
    }
}

#[apply(plain)]
fn ringway_runs_from_flags_and_from_a_file() {
    needs("ringway");
    // Use epoll, which no container refuses.
    let finished = run(
        "compare --proxies ringway-epoll --workloads connect,udp,scale-listeners \
         --rounds 1 --duration 300ms --warmup 0s --json",
    );
    let workloads = &finished.exited(0).json()["workloads"];
    assert_eq!(names(workloads), ["connect", "udp", "scale-listeners"]);
    assert_eq!(names(&workloads[2]["proxies"]), ["ringway-epoll"]);
}

#[apply(plain)]
fn ratios_are_taken_within_each_round() {
    let (old, new) = (stand_in("old", ""), stand_in("new", ""));
    let arguments = format!(
        "compare --proxies none {new} {old} --baseline old --workloads udp --rounds 3 --duration 200ms --warmup 0s --json"
    );
    let workload = &run(&arguments).exited(0).json()["workloads"][0];
    assert_eq!(workload["baseline"], "old");
    let efficiency = |proxy: usize, round: usize| {
        let round = &workload["proxies"][proxy]["rounds"][round];
        number(round, "/outcome/operations") / number(round, "/usage/cpu_seconds")
    };
    let mut ratios = [0, 1, 2].map(|round| efficiency(0, round) / efficiency(1, round));
    ratios.sort_by(f64::total_cmp);
    for (expected, field) in ratios.into_iter().zip(["/min", "/median", "/max"]) {
        assert!((number(&workload["proxies"][0]["ratio"], field) - expected).abs() < 1e-9);
    }
}

#[apply(plain)]
fn a_proxys_child_processes_are_measured() {
    // The shell stays as the parent, and does none of the work.
    let proxy = stand_in("wrapped", r#"sh -c '"$@"; true' sh"#);
    let arguments = format!(
        "compare --proxies none {proxy} --workloads round-trip --rounds 1 --duration 300ms --json"
    );
    let round = &run(&arguments).exited(0).json()["workloads"][0]["proxies"][0]["rounds"][0];
    let cpu = number(round, "/usage/cpu_seconds");
    let own = cpu - number(round, "/usage/deferred_cpu_seconds");
    // No machine echoes over TCP in 100 ns, and one core gives no more than the window.
    assert!(own > 1e-7 * number(round, "/outcome/operations"), "{round}");
    assert!(cpu < 1.5 * number(round, "/outcome/seconds"), "{round}");
}

#[apply(plain)]
fn the_fixed_rate_and_scaling_workloads_run() {
    let proxy = stand_in("only", "");
    let arguments = format!(
        "compare --proxies none {proxy} --workloads fixed-rate,scale-listeners --rounds 1 --duration 300ms --warmup 0s --json"
    );
    let results = run(&arguments).exited(0).json();
    assert!(number(&results, "/workloads/0/traffic/rate") > 0.0);
    assert_eq!(results["workloads"][1]["listeners"], 1000);
    assert!(
        number(
            &results,
            "/workloads/1/proxies/0/rounds/0/control/outcome/operations"
        ) > 0.0
    );
}

#[apply(plain)]
fn a_proxy_that_fails_is_named_and_the_rest_go_on() {
    let broken = "--command 'broken=sh -c \"echo bad config >&2; exit 3\" {listen} {backend}'";
    let arguments = format!(
        "compare --proxies none {broken} {} --workloads latency --rounds 2 --duration 200ms --json",
        stand_in("good", "")
    );
    let finished = run(&arguments).exited(1);
    assert!(
        finished
            .stderr
            .contains("broken dropped out: it exited with status 3"),
        "{}",
        finished.stderr
    );
    assert!(finished.stderr.contains("bad config"));
    assert_eq!(names(&finished.json()["workloads"][0]["proxies"]), ["good"]);
}

#[apply(plain)]
fn mistakes_are_explained_before_anything_runs() {
    let only = format!("compare --proxies none {}", stand_in("only", ""));
    run("compare --veth --direct-return").refused(2, "cannot be used with");
    run("compare --proxies none").refused(2, "no proxy to run");
    run("compare --proxies haproxy --haproxy ./absent").refused(2, "cannot run ./absent");
    run("compare --command 'x=proxy {listen} {bakend}'").refused(2, "{bakend} is not one of");
    run("compare --proxies none --command 'x=proxy {listen} {backend}' --workloads udp")
        .refused(2, "none of these proxies");
    run(&format!("{only} --baseline other")).refused(2, "not among the proxies");
    run(&format!("{only} --proxy-cpu 99999")).refused(2, "core 99999");
    run(&format!("{only} --html no/such.html")).refused(1, "no/such.html");
}
