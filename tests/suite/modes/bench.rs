//! `ringway-bench compare --direct-return`, in a run too short to say who is faster.

use super::*;

#[apply(one_engine)]
fn both_paths_are_measured_beside_dnat(lab: &Lab) {
    lab.needs_tun();
    let before = host_state(lab.host());
    let arguments =
        "compare --direct-return --workloads round-trip,udp --rounds 1 --duration 100ms --json";
    let mut bench = lab.command(binary("ringway-bench"));
    let outcome = lab
        .spawn(bench.args(arguments.split(' ')))
        .finish_within(secs(120));
    let results: serde_json::Value = serde_json::from_str(&outcome.success()).unwrap();
    for workload in [&results["workloads"][0], &results["workloads"][1]] {
        assert_eq!(workload["baseline"], "nftables-dnat");
        for (index, name) in ["ringway-fast-path", "ringway-tun"].into_iter().enumerate() {
            let entrant = &workload["proxies"][index];
            assert_eq!(entrant["name"], name);
            assert!(
                entrant["ratio"]["median"].as_f64().unwrap() > 0.0,
                "{entrant}"
            );
        }
    }
    assert_eq!(host_state(lab.host()), before);
}
