//! Where health and metrics are served.

use ringway_tests::*;

#[apply(one_engine)]
fn a_bind_address_may_be_an_address_a_port_a_network_or_a_list(lab: &Lab) {
    for address in ["10.9.0.1", "10.9.0.2", "10.8.0.1", "fd00:9::1"] {
        lab.host().add_address(address);
    }
    let hosts = [
        "127.0.0.1",
        "10.9.0.1",
        "10.9.0.2",
        "10.8.0.1",
        "[fd00:9::1]",
    ];
    for (value, expected) in [
        ("10.9.0.1", "10.9.0.1:7256"),
        ("fd00:9::1", "[fd00:9::1]:7256"),
        ("10.9.0.1:9000", "10.9.0.1:9000"),
        (
            ":9000",
            "127.0.0.1:9000 10.9.0.1:9000 10.9.0.2:9000 10.8.0.1:9000 [fd00:9::1]:9000",
        ),
        ("10.9.0.0/24", "10.9.0.1:7256 10.9.0.2:7256"),
        ("10.9.0.0/24:9000", "10.9.0.1:9000 10.9.0.2:9000"),
        ("fd00:9::/64:9000", "[fd00:9::1]:9000"),
        (
            "127.0.0.1, 10.8.0.0/16:9000",
            "127.0.0.1:7256 10.8.0.1:9000",
        ),
        ("10.9.0.1,10.9.0.0/24", "10.9.0.1:7256 10.9.0.2:7256"),
        ("off", ""),
    ] {
        let _ringway = lab
            .launch(Service::tcp([unused()]))
            .env("RINGWAY_HEALTHZ_BIND_ADDRESS", value)
            .start();
        let candidates = hosts
            .iter()
            .flat_map(|host| [7256, 9000].map(|port| format!("{host}:{port}")));
        let serving: Vec<_> = candidates
            .filter(|server| http::serves(addr(server), "/healthz"))
            .collect();
        assert_eq!(serving.join(" "), expected, "for {value}");
    }
}

#[apply(one_engine)]
fn health_and_metrics_may_share_an_address(lab: &Lab) {
    let both = unused();
    let _ringway = lab
        .launch(Service::tcp([unused()]))
        .args(&format!(
            "--healthz-bind-address {both} --metrics-bind-address {both}"
        ))
        .start();
    assert!(http::serves(both, "/healthz") && http::serves(both, "/metrics"));
}

#[apply(one_engine)]
fn a_network_that_holds_none_of_the_hosts_addresses_is_an_error(lab: &Lab) {
    lab.host();
    let outcome = lab
        .launch(Service::tcp([unused()]))
        .args("--metrics-bind-address 10.9.0.0/24")
        .finish();
    assert!(
        !outcome.status.success() && outcome.stderr.contains("10.9.0.0/24"),
        "{outcome:?}"
    );
}

#[apply(one_engine)]
fn a_taken_address_is_a_warning_by_default_and_an_error_when_asked_for(lab: &Lab) {
    let backend = Server::echo();
    for (taken, flag) in [
        (HEALTH, "--healthz-bind-address"),
        (METRICS, "--metrics-bind-address"),
    ] {
        let _squatter = Backend::at(taken);
        let launch = || lab.launch(Service::tcp([&backend]));
        launch()
            .args(&format!("{flag} {taken}"))
            .finish()
            .failure(1, &[&taken.to_string(), "in use"]);
        let ringway = launch().start();
        ringway.expect_log(&["WARN", &taken.to_string()]);
        Conn::open(FRONT).ping();
    }
}
