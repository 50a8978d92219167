//! The configuration file, as people write and save it.

use ringway_tests::*;

const CLEAN: &str = r#"drain_timeout = "10s"
log_format = "json"

[listener.web]
listen = ["tcp://127.0.0.1:18000", "udp://127.0.0.1:18000"]
pool = "web"
send_proxy = "v2"
allow = ["127.0.0.0/8"]

[pool.web]
backends = ["127.0.0.1:18001", { address = "127.0.0.1:18002", weight = 2 }]
balance = "least_connections"
"#;

#[apply(one_engine)]
fn a_file_saved_or_typed_differently_gives_the_same_result(lab: &Lab) {
    let expected = lab.check(CLEAN).success();
    let variants = [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.trim_end().to_owned(),
        CLEAN
            .replace("json", "JSON")
            .replace("v2", "V2")
            .replace("tcp:", "TCP:")
            .replace("least_conn", "Least_Conn"),
        CLEAN
            .replace("[\"", "[\" ")
            .replace("\"]", "\t\"]")
            .replace("\",", " \","),
    ];
    for variant in variants {
        assert_eq!(lab.check(&variant).success(), expected, "for {variant:?}");
    }
}

#[apply(both_engines)]
fn a_file_saved_on_windows_runs(lab: &Lab) {
    let backend = Server::echo();
    let _ringway = lab.start(format!("\u{feff}{}", Service::tcp([&backend])).replace('\n', "\r\n"));
    Conn::open(FRONT).ping();
}

#[apply(one_engine)]
fn files_in_utf16_are_read(lab: &Lab) {
    let utf16 = |text: &str| {
        let marked = format!("\u{feff}{text}");
        Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes))
    };
    assert_eq!(
        lab.check(utf16(CLEAN)).success(),
        lab.check(CLEAN).success()
    );
    tls::Ca::new(lab, "ca").issue("site", &["site.test"]);
    lab.write(
        "both.pem",
        utf16(&(lab.read("site.pem") + &lab.read("site.key"))),
    );
    let secure = Service::tcp([unused()]).listener("tls = { cert = 'both.pem' }");
    lab.check(secure.to_string()).success();
}

#[apply(one_engine)]
fn a_mistake_is_reported_with_its_file_line_and_cause(lab: &Lab) {
    let mistakes = [
        ("drain_timeout", "drain_timout", 1, "drain_timeout"),
        ("send_proxy", "send_proxi", 7, "send_proxy"),
        ("send_proxy", "send-proxy", 7, "send_proxy"),
        ("balance", "ballance", 12, "balance"),
        ("weight", "wieght", 11, "weight"),
        ("[listener.web]", "[listeners.web]", 4, "`listener`"),
        (
            "least_connections",
            "least_conections",
            12,
            "least_connections",
        ),
        ("pool = \"web\"", "pool = \"wbe\"", 6, "web"),
        ("\"10s\"", "\"ten\"", 1, "duration"),
        ("\"10s\"", "\"-10s\"", 1, "-10s"),
        ("\"v2\"", "\"v3\"", 7, "v1"),
        ("\"v2\"", "\"v2", 7, "string"),
        ("tcp://", "sctp://", 5, "udp"),
        (":18001", ":80000", 11, "port"),
        ("18000\",", "18009-18000\",", 5, "range"),
        ("udp://", "tcp://", 5, "127.0.0.1:18000"),
        ("/8", "/33", 8, "127.0.0.0/33"),
        ("weight = 2", "weight = -2", 11, "weight"),
        ("127.0.0.0/8", "${NOT_SET}", 8, "NOT_SET"),
    ];
    for (right, wrong, line, cause) in mistakes {
        let text = CLEAN.replace(right, wrong);
        for text in [format!("\u{feff}{}", text.replace('\n', "\r\n")), text] {
            lab.check(text)
                .failure(2, &[&format!("ringway.toml:{line}"), cause]);
        }
    }
}

#[apply(one_engine)]
fn a_habit_from_another_format_is_named(lab: &Lab) {
    let with = |right, wrong| CLEAN.replace(right, wrong);
    for (text, cause) in [
        (format!("```toml\n{CLEAN}```"), "Markdown"),
        (format!("; note\n{CLEAN}"), "starts with #"),
        ("listener:\n  web:".into(), "YAML"),
        ("{\"listener\": {}}".into(), "JSON"),
        ("global\n  maxconn 10".into(), "ringway import haproxy"),
        ("Port 22\nUsePAM no".into(), "`key = value`"),
        ("{\\rtf1\\ansi".into(), "not plain text"),
        ("PK\x03\x04\x14\0".into(), "not plain text"),
        (with("\"10s\"", "10s"), "needs quotes"),
        (with("\"v2\"", "tcp://:80"), "needs quotes"),
        (with("\"127.0.0.0/8\"", "127.0.0.1"), "needs quotes"),
        (with("json", "C:\\logs"), "single quotes"),
        (with("10s", "1,500ms"), "comma in its number"),
        (with("/8", "/8 ::1"), "needs commas"),
        (with(":18001", ":18001; a:1"), "needs commas"),
        (with("t = ", "t \u{ff1d} "), "U+FF1D"),
        (with("json", "js\u{43e}n"), "U+043E"),
        (with("18000\",", "1\u{2013}2\","), "U+2013"),
        (with("= \"web", "= \"web\u{200b}"), "U+200B"),
    ] {
        lab.check(text).failure(2, &["ringway.toml:", cause]);
    }
}

#[apply(one_engine)]
fn an_incomplete_file_is_refused(lab: &Lab) {
    lab.check("").failure(2, &["listener"]);
    lab.check("[listener.web]\nto = ['127.0.0.1:1']")
        .failure(2, &["ringway.toml:1", "listen"]);
    lab.check("[listener.web]\nlisten = 'tcp://:80'")
        .failure(2, &["ringway.toml:1", "pool"]);
    lab.check(noise(0, 4096)).failure(2, &["ringway.toml"]);
    lab.ringway("run --config absent.toml")
        .finish()
        .failure(2, &["absent.toml"]);
    lab.ringway("run --config .")
        .finish()
        .failure(2, &["directory"]);
}

#[apply(one_engine)]
fn two_listeners_cannot_have_the_same_port(lab: &Lab) {
    let (first, second) = (
        Service::tcp([unused()]).named("first"),
        Service::tcp([unused()]).named("second"),
    );
    let range = format!("127.0.0.1:{}-{}", PORT - 1, PORT + 1);
    lab.check(format!("{first}{}", second.on(range)))
        .failure(2, &["first", "second"]);
}

#[apply(one_engine)]
fn variables_fill_in_strings_once_and_as_text(lab: &Lab) {
    let backend = Server::echo();
    let named = |name| format!("{{ address = '127.0.0.1:${{TO}}', name = '{name}' }}");
    for (written, meant) in [
        ("${NAME}", "\"]\\ ${TO}"),
        ("${UNSET:-fallback}", "fallback"),
        ("$${NAME}", "${NAME}"),
    ] {
        let launch = lab.launch(Service::tcp([named(written)]));
        let ringway = launch
            .env("TO", backend.addr.port().to_string())
            .env("NAME", "\"]\\ ${TO}")
            .start();
        Conn::open(FRONT).ping();
        assert_eq!(
            ringway
                .metrics()
                .values_of("backend", "ringway_backend_connections_total"),
            [meant]
        );
    }
}

#[apply(one_engine)]
fn relative_paths_start_at_the_files_folder(lab: &Lab) {
    lab.write(
        "etc/ringway.toml",
        format!(
            "admin_socket = 'my.sock'\naccess_log = 'access'\n{}",
            Service::tcp([unused()])
        ),
    );
    let _ringway = lab.ringway("run --config etc/ringway.toml").start();
    assert!(lab.path("etc/my.sock").exists() && lab.path("etc/access").exists());
}
