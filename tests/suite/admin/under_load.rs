//! Reloads and a backend's death, as `ringway-bench` sees them.

use ringway_tests::*;

const WORKLOADS: [&str; 3] = [
    "round-trip --connections 32 --rate 2000",
    "connect --connections 8 --rate 500",
    "udp --flows 8 --rate 500",
];

#[apply(both_engines)]
fn a_hundred_reloads_and_a_lost_backend_fail_no_other_connection(lab: &Lab) {
    lab.host();
    let bench = |arguments: String| {
        lab.spawn(
            lab.command(binary("ringway-bench"))
                .args(arguments.split(' ')),
        )
    };
    let ([a, b], doomed) = ([unused(), unused()], Backend::new());
    let servers = bench(format!("serve --listen {a} --listen {b}"));
    servers.expect_log(&["ready"]);

    // The test's own connections fill the doomed backend, so none of the load's is on it.
    let doomed_table = format!("{{ address = '{doomed}', max_connections = 4 }}");
    let ringway = lab.start(Service::tcp([&doomed_table]));
    let connections = [(); 4].map(|()| doomed.connect(FRONT));
    // The reset of a connection without an answer would eject the backend, and spare the load.
    for (client, server) in &connections {
        server.stream_to(client, 1);
    }
    let mut doom = Some((connections, doomed));
    let config = |reloads: usize| {
        let balance = ["round_robin", "least_connections", "maglev"][reloads % 3];
        let change = |service: Service, key: &str| {
            service
                .listener(&format!("{key} = '{}m'", reloads + 1))
                .pool(&format!("balance = '{balance}'"))
        };
        let tcp = Service::tcp([a.to_string(), b.to_string(), doomed_table.clone()]);
        format!(
            "{}{}",
            change(tcp, "idle_timeout"),
            change(Service::udp([a, b]).named("udp"), "udp_idle_timeout")
        )
    };
    ringway.reload(config(0));

    let mut reloads = 0;
    while reloads < 100 {
        let options = format!("--target {FRONT} --duration 4s --warmup 0s --timeout 15s --json");
        let mut loads = WORKLOADS.map(|workload| bench(format!("load {workload} {options}")));
        eventually("the load is on", || {
            ringway.metric("ringway_connections_active") >= 32
        });
        while loads.iter_mut().all(Process::is_running) {
            reloads += 1;
            ringway.reload(config(reloads));
            if let Some((connections, listener)) = doom.take_if(|_| reloads == 50) {
                drop(listener);
                for (client, server) in connections {
                    server.reset();
                    client.expect_reset();
                }
            }
        }
        for load in &mut loads {
            let outcome =
                &serde_json::from_str::<Value>(&load.finish().success()).unwrap()["outcome"];
            assert!(outcome["operations"].as_u64() > Some(0), "{outcome}");
            assert!(
                outcome["first_error"].is_null() && outcome["datagrams"]["lost"] == 0,
                "{outcome}"
            );
        }
    }
    assert!(
        ringway.metric("ringway_backend_errors_total{cause=refused}") > 0,
        "the loss was never met"
    );
    lab.figure(format!(
        "{reloads} reloads under {} connections",
        ringway.metric("ringway_connections_total")
    ));
}
