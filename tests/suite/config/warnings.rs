//! What `ringway check` says of a file that is valid, and would not do what its author meant.

use ringway_tests::*;

const BACKEND: &str = "127.0.0.1:18001";

#[apply(one_engine)]
fn a_key_that_can_have_no_effect_draws_one_warning(lab: &Lab) {
    let tcp = || Service::tcp([BACKEND]);
    let udp = || Service::udp([BACKEND]);
    let backend = |keys: &str| tcp().to([format!("{{ address = '{BACKEND}', {keys} }}")]);
    for (service, words) in [
        (
            tcp().pool("udp_on_backend_removed = 'drain'"),
            "udp:// listener",
        ),
        (
            tcp().pool("queue_timeout = '1s'"),
            "`max_connections` on a backend",
        ),
        (tcp().listener("handshake_timeout = '1s'"), "`sni` or `tls`"),
        (udp().listener("handshake_timeout = '1s'"), "tcp:// address"),
        (
            tcp().listener("offload_max_rtt = '2ms'"),
            "offload = \"auto\"",
        ),
        (
            tcp()
                .on(FRONT)
                .listener("offload = 'auto'\nmode = 'transparent'"),
            "mode = \"proxy\"",
        ),
        (udp().pool("connect_timeout = '1s'"), "tcp:// listener"),
        (udp().pool("queue_timeout = '1s'"), "tcp:// listener"),
        (
            backend("weight = 2").pool("balance = 'first'"),
            "goes by the order",
        ),
        (backend("weight = 0"), "every `weight` is 0"),
    ] {
        expect_warning(lab, &service.to_string(), words);
    }
    for service in [
        Service::tcp_and_udp([BACKEND])
            .pool("udp_on_backend_removed = 'drain'\nconnect_timeout = '1s'"),
        backend("max_connections = 1").pool("queue_timeout = '1s'"),
        tcp().listener("handshake_timeout = '1s'\naccept_proxy_from = '127.0.0.1'"),
    ] {
        expect_silence(lab, &service.to_string());
    }
}

#[apply(one_engine)]
fn a_bare_ipv6_address_that_seems_to_end_in_a_port_draws_a_warning(lab: &Lab) {
    let to = |backend| Service::tcp([backend]).to_string();
    for file in [
        to("2001:db8::1:8080"),
        to("{ address = '2001:db8::1:8080' }"),
        format!("metrics_bind_address = '2001:db8::1:8080'\n{}", to(BACKEND)),
    ] {
        expect_warning(lab, &file, "[2001:db8::1]:8080");
    }
    for backend in [
        "[2001:db8::1:8080]",
        "2001:db8::8080",
        "2001:db8::1:2",
        "2001:db8::1:beef",
    ] {
        expect_silence(lab, &to(backend));
    }
}

#[apply(one_engine)]
fn an_http_port_that_a_listener_takes_is_caught(lab: &Lab) {
    let file = |bind: &str, listen: &str| {
        format!("{bind}\n[listener.web]\nlisten = '{listen}'\nto = '{BACKEND}'")
    };
    for (bind, listen) in [
        ("metrics_bind_address = '127.0.0.1:9000'", ":9000"),
        ("metrics_bind_address = ':9000'", "[::1]:8990-9010"),
        ("healthz_bind_address = '127.0.0.0/8:9000'", "0.0.0.0:9000"),
    ] {
        let words = [
            "ringway.toml:1",
            "taken by listener \"web\" (ringway.toml:3)",
        ];
        lab.check(file(bind, listen)).failure(2, &words);
    }
    for listen in ["udp://:9000", "127.0.0.2:9000", "[::]:9000"] {
        expect_silence(
            lab,
            &file("metrics_bind_address = '127.0.0.1:9000'", listen),
        );
    }
    expect_warning(lab, &file("", ":7256"), "will not be served");
}

#[apply(one_engine)]
fn an_access_log_needs_its_folder(lab: &Lab) {
    let file = |path: &str| format!("access_log = '{path}'\n{}", Service::tcp([BACKEND]));
    lab.check(file("logs/access"))
        .failure(2, &["ringway.toml:1", "no folder logs"]);
    lab.write("logs/other", "");
    lab.check(file("logs")).failure(2, &["is a folder"]);
    expect_silence(lab, &file("logs/access"));
    expect_silence(lab, &file("access"));
    assert!(!lab.path("access").exists());
}

#[apply(one_engine)]
fn a_dash_for_the_access_log_is_stdout(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab
        .launch(Service::tcp([&backend]))
        .args("--access-log -")
        .start();
    Conn::open(FRONT).ping();
    eventually("it is logged", || {
        ringway.stdout().contains("listener=main")
    });
    assert!(!lab.path("-").exists());
}

#[apply(one_engine)]
fn an_error_mentions_off_where_that_would_do(lab: &Lab) {
    let tcp = || Service::tcp([BACKEND]);
    for (service, accepts_off) in [
        (tcp().listener("keepalive = 'never'"), true),
        (tcp().listener("send_proxy = 'no'"), true),
        (tcp().listener("max_connections = 0"), true),
        (tcp().listener("deny = 'nobody'"), true),
        (tcp().pool("passive_health = 'no'"), true),
        (tcp().pool("health = { port = 0 }"), false),
        (tcp().pool("connect_timeout = 'never'"), false),
        (tcp().listener("allow = 'nobody'"), false),
    ] {
        let error = lab.check(service.to_string()).failure(2, &[]);
        assert_eq!(
            error.matches("\"off\"").count(),
            usize::from(accepts_off),
            "{error}"
        );
    }
}

#[apply(one_engine)]
fn a_dotted_name_is_told_to_take_quotes(lab: &Lab) {
    let listener = |name: &str| format!("[listener.{name}]\nlisten = ':9000'\nto = '{BACKEND}'\n");
    for (file, hint) in [
        (listener("a.b"), "[listener.\"a.b\"]"),
        (
            listener("a") + &listener("a.example.com"),
            "[listener.\"a.example.com\"]",
        ),
        (
            listener("a") + "[pool.db.tls]\nbackends = 'a:1'",
            "[pool.\"db.tls\"]",
        ),
    ] {
        lab.check(file).failure(2, &[hint]);
    }
    let mistyped = format!("{}[pool.main.helth]\nport = 1", Service::tcp([BACKEND]));
    lab.check(mistyped).failure(2, &["did you mean `health`"]);
    expect_silence(lab, &listener("\"a.b\""));
}

#[track_caller]
pub(super) fn expect_warning(lab: &Lab, file: &str, words: &str) {
    let warnings = lab.check(file).failure(0, &[words]);
    assert_eq!(warnings.lines().count(), 1, "{warnings}");
}

#[track_caller]
pub(super) fn expect_silence(lab: &Lab, file: &str) {
    assert_eq!(lab.check(file).failure(0, &[]), "", "for {file}");
}
