//! A flag beats a variable, which beats the file, which beats the default.

use ringway_tests::*;

/// Each setting, with values for the file, the variable and the flag.
const SETTINGS: &[(&str, [&str; 3])] = &[
    ("workers", ["11", "12", "13"]),
    ("io", ["epoll", "io_uring", "auto"]),
    (
        "healthz_bind_address",
        ["127.0.0.1:1001", "127.0.0.1:1002", "127.0.0.1:1003"],
    ),
    (
        "metrics_bind_address",
        ["127.0.0.1:2001", "127.0.0.1:2002", "127.0.0.1:2003"],
    ),
    ("admin_socket", ["file.sock", "variable.sock", "off"]),
    ("drain_delay", ["11s", "12s", "0s"]),
    ("drain_timeout", ["11s", "12s", "25s"]),
    ("watch_config", ["true", "false", "true"]),
    ("log_format", ["json", "text", "json"]),
    ("log_level", ["debug", "warn", "info"]),
    ("access_log", ["file.access", "stdout", "off"]),
];

#[apply(one_engine)]
fn check_shows_each_setting_from_its_strongest_source(lab: &Lab) {
    for &(key, [in_file, in_variable, in_flag]) in SETTINGS {
        let (variable, flag) = (
            format!("RINGWAY_{}", key.to_uppercase()),
            format!("--{}", key.replace('_', "-")),
        );
        let check = || lab.ringway("check --config ringway.toml");
        let expect = |launch: Launch, words: &[&str]| {
            let output = launch.finish().success();
            let line = output
                .lines()
                .find(|line| line.trim_start().starts_with(key))
                .expect(key);
            assert!(
                words.iter().all(|word| line.contains(word)),
                "no {words:?} in: {line}"
            );
        };
        let service = Service::tcp([unused()]);
        lab.write("ringway.toml", service.to_string());
        expect(check(), &["default"]);

        let is_bare = matches!(key, "workers" | "watch_config");
        let value = if is_bare {
            in_file.to_owned()
        } else {
            format!("'{in_file}'")
        };
        lab.write("ringway.toml", format!("{key} = {value}\n{service}"));
        expect(check(), &[in_file, "ringway.toml"]);
        expect(
            check().env(&variable, in_variable),
            &[in_variable, &variable],
        );
        expect(
            check()
                .env(&variable, in_variable)
                .args(&format!("{flag}={in_flag}")),
            &[in_flag, &flag],
        );
    }
}

#[apply(one_engine)]
fn a_running_process_takes_each_setting_from_its_own_strongest_source(lab: &Lab) {
    let [in_file, in_variable, in_flag] = [(); 3].map(|()| unused());
    let settings = format!("workers = 3\nio = 'io_uring'\nhealthz_bind_address = '{in_file}'");
    lab.write(
        "ringway.toml",
        format!("{settings}\n{}", Service::tcp([unused()])),
    );
    let ringway = lab
        .ringway(&format!(
            "run --config ringway.toml --healthz-bind-address={in_flag}"
        ))
        .env("RINGWAY_HEALTHZ_BIND_ADDRESS", in_variable.to_string())
        .env("RINGWAY_IO", "epoll")
        .start();

    assert!(http::serves(in_flag, "/healthz"));
    assert!(
        [in_file, in_variable, HEALTH]
            .into_iter()
            .all(Conn::is_refused)
    );
    ringway.expect_metric("ringway_engine_info{engine=epoll}", 1);
    ringway.expect_metric("ringway_workers", 3);
}

#[apply(one_engine)]
fn nodes_that_share_a_file_each_give_their_own_addresses(lab: &Lab) {
    let backend = Server::echo();
    let settings = "healthz_bind_address = '127.0.0.1:10256'\nmetrics_bind_address = '${HOST_IP}:7249'\nadmin_socket = 'off'";
    let config = format!(
        "{settings}\n{}",
        Service::tcp([&backend]).on(format!("${{HOST_IP}}:{PORT}"))
    );
    let nodes = [
        ("127.0.0.2", "127.0.0.2"),
        ("127.0.0.3", "127.0.0.3"),
        ("::1", "[::1]"),
    ];
    let _running = nodes.map(|(host_ip, host)| {
        lab.launch(&config)
            .env("HOST_IP", host_ip)
            .args(&format!("--healthz-bind-address={host}:10256"))
            .start()
    });
    for (_, host) in nodes {
        assert!(http::serves(addr(&format!("{host}:10256")), "/healthz"));
        assert!(http::serves(addr(&format!("{host}:7249")), "/metrics"));
        Conn::open(addr(&format!("{host}:{PORT}"))).ping();
    }
    assert!(Conn::is_refused(addr("127.0.0.1:10256")));
}

/// Kubernetes sets these variables for a Service that is named `ringway`.
#[apply(one_engine)]
fn unknown_variables_are_ignored(lab: &Lab) {
    let launch = lab
        .launch(Service::tcp([unused()]))
        .env("RINGWAY_PORT", "tcp://10.96.0.9:80")
        .env("RINGWAY_SERVICE_HOST", "10.96.0.9");
    assert_eq!(launch.start().probe("/healthz"), 200);
}

#[apply(one_engine)]
fn a_bad_value_is_blamed_on_its_source(lab: &Lab) {
    let launch = || lab.launch(Service::tcp([unused()]));
    launch()
        .env("RINGWAY_DRAIN_TIMEOUT", "soon")
        .finish()
        .failure(2, &["RINGWAY_DRAIN_TIMEOUT", "soon"]);
    launch()
        .args("--drain-timeout soon")
        .finish()
        .failure(2, &["--drain-timeout", "soon"]);
    launch()
        .args("--workers 0")
        .finish()
        .failure(2, &["--workers"]);
    launch()
        .args("--io kqueue")
        .finish()
        .failure(2, &["kqueue", "epoll"]);
}

#[apply(one_engine)]
fn the_log_has_the_format_and_level_asked_for(lab: &Lab) {
    {
        let ringway = lab
            .launch(Service::tcp([unused()]))
            .args("--log-format json")
            .start();
        for line in ringway.log().lines() {
            assert!(
                serde_json::from_str::<Value>(line).is_ok_and(|entry| entry.is_object()),
                "{line}"
            );
        }
        assert_eq!(ringway.stdout(), "");
    }
    let mut ringway = lab
        .launch(Service::tcp([unused()]))
        .args("--log-level error")
        .spawn();
    eventually("Ringway is healthy", || http::serves(HEALTH, "/healthz"));
    ringway.signal(Signal::TERM);
    assert_eq!(ringway.finish().stderr, "");
}
