//! `[defaults.listener]` and `[defaults.pool]`.

use ringway_tests::*;

/// The line for `key` in one table of what `check` prints, or nothing.
fn line<'a>(report: &'a str, table: &str, key: &str) -> &'a str {
    let (_, rest) = report.split_once(&format!("[{table}]\n")).unwrap();
    let mut lines = rest.lines().take_while(|line| !line.is_empty());
    lines
        .find(|line| line.starts_with(&format!("{key} = ")))
        .unwrap_or_default()
}

#[apply(one_engine)]
fn a_flag_beats_an_own_key_which_beats_a_default(lab: &Lab) {
    lab.write(
        "ringway.toml",
        "[defaults.listener]\nidle_timeout = '1h'\n[defaults.pool]\nretries = 7\n\
         [listener.a]\nlisten = ':81'\nto = 'a:1'\n\
         [listener.b]\nlisten = ':82'\npool = 'b'\nidle_timeout = 'off'\n\
         [pool.b]\nbackends = 'b:1'\nretries = 1",
    );
    let check = |flags| {
        lab.ringway(&format!("check -c ringway.toml {flags}"))
            .finish()
            .success()
    };
    let report = check("");
    for (table, key, value, number) in [
        ("listener.a", "idle_timeout", "\"1h\"", 2),
        ("listener.b", "idle_timeout", "\"off\"", 11),
        ("pool.a", "retries", "= 7", 4),
        ("pool.b", "retries", "= 1", 14),
    ] {
        let line = line(&report, table, key);
        assert!(
            line.contains(value) && line.ends_with(&format!("ringway.toml:{number}")),
            "{line}"
        );
    }
    assert!(line(&check("--retries 3"), "pool.a", "retries").contains("= 3"));
}

#[apply(one_engine)]
fn a_default_is_skipped_where_it_cannot_apply(lab: &Lab) {
    let outcome = lab.check(
        "[defaults.listener]\nsend_proxy = 'v2'\nsend_proxy_udp = 'first'\nidle_timeout = '1h'\n\
         handshake_timeout = '1s'\nannounce = 'route'\ndeny = '192.0.2.9'\n\
         [defaults.pool]\nbalance = 'first'\nfailback = false\nencapsulation = 'vxlan'\n\
         tls = { verify = false }\nhealth = 'tcp'\nconnect_timeout = '1s'\non_backend_down = 'close'\n\
         [listener.tcp]\nlisten = ':81'\nto = 'a:1'\n\
         [listener.udp]\nlisten = 'udp://:81'\nto = 'a:1'\n\
         [listener.range]\nlisten = ':90-99'\nto = '203.0.113.1'\n\
         [listener.direct]\nlisten = '192.0.2.1:80'\nto = '203.0.113.1'\nmode = 'direct_return'",
    );
    assert_eq!(outcome.stderr, "");
    let report = outcome.success();
    for (table, key, is_inherited) in [
        ("listener.tcp", "send_proxy", true),
        ("listener.tcp", "announce", false),
        ("listener.udp", "send_proxy_udp", true),
        ("listener.direct", "deny", true),
        ("listener.direct", "announce", true),
        ("pool.tcp", "health", true),
        ("pool.tcp", "tls", true),
        ("pool.udp", "health", false),
        ("pool.udp", "tls", false),
        ("pool.range", "health", false),
        ("pool.direct", "balance", false),
        ("pool.direct", "encapsulation", true),
    ] {
        let line = line(&report, table, key);
        assert_eq!(line.contains("# file"), is_inherited, "{table}: {line}");
    }
}

#[apply(both_engines)]
fn a_default_acts_on_traffic_and_follows_a_reload(lab: &Lab) {
    let backend = Server::named("a");
    let file = |deny| {
        format!(
            "[defaults.listener]\ndeny = '{deny}'\n{}",
            Service::tcp([&backend])
        )
    };
    let ringway = lab.start(file("127.0.0.0/8"));
    Conn::expect_turned_away(None, FRONT);
    ringway.reload(file("none"));
    assert_eq!(greeted(FRONT).0, "a");
}

#[apply(one_engine)]
fn a_misplaced_or_useless_default_is_named(lab: &Lab) {
    for (defaults, status, words) in [
        ("[defaults]\nretries = 1", 2, "[defaults.pool]"),
        (
            "[defaults.listener]\nretries = 1",
            2,
            "belongs in [defaults.pool]",
        ),
        (
            "[defaults.listener]\nlisten = ':1'",
            2,
            "cannot be a default",
        ),
        ("[defaults.pool]\nretrys = 1", 2, "did you mean `retries`"),
        (
            "[defaults.listener]\nudp_replies = 'x'",
            2,
            "defaults.listener.udp_replies",
        ),
        (
            "[defaults.listener]\nudp_replies = 1",
            0,
            "suits no listener",
        ),
    ] {
        lab.check(format!("{defaults}\n{}", Service::tcp(["a:1"])))
            .failure(status, &["ringway.toml:2", words]);
    }
}
