//! `ringway-bench` against Ringway, in runs too short to say how fast it is.

use ringway_tests::tls::{Ca, RSA, pair};
use ringway_tests::*;
use serde_json::Value;

fn bench(lab: &Lab, arguments: &str) -> Process {
    lab.spawn(
        lab.command(binary("ringway-bench"))
            .args(arguments.split(' ')),
    )
}

fn results(lab: &Lab, arguments: &str) -> Value {
    let outcome = bench(lab, &format!("{arguments} --warmup 0s --json")).finish_within(secs(120));
    serde_json::from_str(&outcome.success()).unwrap()
}

#[apply(one_engine)]
fn proxies_are_compared_over_veth(lab: &Lab) {
    lab.needs_root();
    let results = results(
        lab,
        "compare --veth --proxies ringway-epoll --rounds 2 --duration 200ms \
         --workloads connect,bulk,udp",
    );
    for index in 0..3 {
        let rounds = &results["workloads"][index]["proxies"][0]["rounds"];
        for round in [&rounds[0], &rounds[1]] {
            assert!(round["outcome"]["bytes"].as_u64() > Some(0), "{round}");
            assert!(round["usage"]["packets"].as_u64() > Some(0), "{round}");
            assert!(round["usage"]["wake_ups"].is_u64(), "{round}");
            let seconds = |field: &str| round["usage"][field].as_f64().unwrap();
            assert!(seconds("cpu_seconds") > 0.0, "{round}");
            assert!(
                seconds("machine_cpu_seconds") >= seconds("cpu_seconds"),
                "{round}"
            );
        }
    }
    // None of it has passed this host's loopback device, whose counters follow its name.
    let devices = lab.spawn(lab.command("cat").arg("/proc/net/dev")).finish();
    let devices = devices.success();
    let loopback = devices.split_once("lo:").unwrap().1;
    assert_eq!(loopback.split_whitespace().next(), Some("0"), "{devices}");
}

#[apply(one_engine)]
fn offload_is_compared_only_over_veth(lab: &Lab) {
    lab.needs_root();
    let arguments = "compare --proxies ringway-offload --rounds 1 --duration 200ms --workloads udp";
    let refusal = bench(lab, arguments).finish();
    assert!(refusal.stderr.contains("runs only with --veth"));
    let results = results(lab, &format!("{arguments} --veth"));
    let proxy = &results["workloads"][0]["proxies"][0];
    assert_eq!(proxy["settings"][0], "--offload=auto");
    assert!(proxy["rounds"][0]["outcome"]["bytes"].as_u64() > Some(0));
}

#[apply(one_engine)]
fn load_speaks_tls_to_the_name_that_it_is_given(lab: &Lab) {
    Ca::new(lab, "ca").issue_with(RSA, "web", &["web.test", "localhost"]);
    let backend = bench(lab, "serve --listen tcp://127.0.0.1:9000");
    backend.expect_log(&["ready"]);
    let config = format!(
        "[listener.front]\nlisten = 'tcp://{FRONT}'\ntls = {{ {} }}\n\
         sni = {{ 'web.test' = 'web', localhost = 'web' }}\n\
         [pool.web]\nbackends = '127.0.0.1:9000'\n",
        pair("web")
    );
    let _ringway = lab.start(config);
    let options = "--tls --connections 2 --duration 300ms --timeout 20s";
    let named = format!("--target {FRONT} --server-name web.test");
    let by_host = format!("--target localhost:{PORT}");
    for (workload, target) in [
        ("round-trip --size 200KiB", &named),
        ("connect", &named),
        ("bulk", &named),
        ("idle", &by_host),
    ] {
        let results = results(lab, &format!("load {workload} {target} {options}"));
        assert_eq!(results["traffic"]["tls"], true);
        assert!(results["outcome"]["bytes"].as_u64() > Some(0), "{results}");
    }
}
