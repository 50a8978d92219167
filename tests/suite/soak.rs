//! `ringway-bench soak`, just long enough to inject every fault.

use ringway_tests::*;

#[apply(both_engines)]
fn every_fault_is_survived(lab: &Lab) {
    soak(lab, &["proxy", "tls"]);
}

#[apply(both_engines)]
fn every_fault_is_survived_in_the_modes_with_host_state(lab: &Lab) {
    lab.host().nft("list tables");
    lab.needs_tun();
    soak(lab, &["transparent", "direct-return"]);
}

#[apply(both_engines)]
fn every_fault_is_survived_with_offload(lab: &Lab) {
    lab.needs_offload();
    soak(lab, &["offload"]);
}

fn soak(lab: &Lab, modes: &[&str]) {
    let arguments = format!(
        "soak --io {} --modes {} --seed 1 --duration 4s --connections 16 --json",
        lab.engine.name(),
        modes.join(",")
    );
    let mut bench = lab.command(binary("ringway-bench"));
    let outcome = lab
        .spawn(bench.args(arguments.split(' ')))
        .finish_within(secs(150));
    // A failed soak names the log, which is shown with the others if it lies beside them.
    if let Some((_, log)) = outcome.stderr.split_once("log is ") {
        std::fs::copy(log.trim(), lab.path("ringway.log")).unwrap();
    }
    assert!(
        outcome.stdout.contains(r#""failures": []"#),
        "{}",
        outcome.stdout
    );
    let results: Value = serde_json::from_str(&outcome.success()).unwrap();
    assert_eq!(results["engine"], lab.engine.name());
    assert_eq!(results["faults"].as_object().unwrap().len(), 6);
    for count in ["connections", "bytes", "datagrams"] {
        assert!(results[count].as_u64().unwrap() > 0, "{results}");
    }
    for mode in modes {
        assert!(
            results["modes"][mode]["bytes"].as_u64() > Some(0),
            "{results}"
        );
    }
}
