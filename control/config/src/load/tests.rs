//! Tests of loading, from text and flags to a configuration or an error.

use std::path::Path;
use std::time::Duration;

use super::*;
use crate::keys::parse_argument;

const WEB: &str = "[listener.web]\nlisten = 'tcp://:80'\nto = '203.0.113.1:80'\n";
const POOLED: &str =
    "[listener.web]\nlisten = 'tcp://:80'\npool = 'p'\n[pool.p]\nbackends = '203.0.113.1:80'\n";

/// Each flag goes where the command line would put it.
fn load(document: impl AsRef<[u8]>, flags: &[(&str, &str)]) -> Result<(Config, String)> {
    let mut overrides = Overrides::default();
    for &(key, text) in flags {
        let table = match (
            Settings::has_key(key),
            crate::schema::Listener::has_key(key),
        ) {
            (true, _) => &mut overrides.settings,
            (_, true) => &mut overrides.listener,
            _ => &mut overrides.pool,
        };
        table.set(
            key,
            parse_argument(text, Origin::Flag(format!("--{key}").into())),
        );
    }
    Sources {
        overrides,
        document: Document::File("etc/r.toml".into()),
    }
    .explain(&document.as_ref().into())
}

fn refusal(document: &str) -> String {
    load(document, &[]).unwrap_err().to_string()
}

#[test]
fn a_flag_beats_the_file_key_by_key() {
    let file =
        format!("drain_delay = '1s'\ndrain_timeout = '${{NOT_SET}}'\noffload_pins = 'pins'\n{WEB}");
    let (config, report) = load(file, &[("drain_timeout", "3s")]).unwrap();
    assert_eq!(config.settings.drain_delay, Duration::from_secs(1));
    assert_eq!(config.settings.drain_timeout, Duration::from_secs(3));
    for (value, origin) in [
        ("drain_delay = \"1s\"", "# file etc/r.toml:1"),
        ("drain_timeout = \"3s\"", "# flag --drain_timeout"),
        ("offload_pins = \"etc/pins\"", "# file etc/r.toml:3"),
        ("io = \"auto\"", "# default"),
    ] {
        assert!(
            report
                .lines()
                .any(|line| line.starts_with(value) && line.ends_with(origin)),
            "{report}"
        );
    }
}

#[test]
fn only_a_changed_setting_with_the_tag_needs_a_restart() {
    let settings = |flags| load(WEB, flags).unwrap().0.settings;
    let next = settings(&[("io", "epoll"), ("vxlan_id", "1"), ("drain_delay", "1s")]);
    assert_eq!(settings(&[]).needing_restart(&next), ["io"]);
}

#[test]
fn listener_flags_make_a_listener_or_override_the_files() {
    let own = [
        ("listen", ":81"),
        ("to", "203.0.113.2:80"),
        ("idle_timeout", "1s"),
        ("retries", "7"),
    ];
    let desired = load(WEB, &own).unwrap().0.desired;
    let idle = |desired: &Desired, name: &str| desired.listeners[name].idle_timeout.is_some();
    assert!(idle(&desired, "default") && !idle(&desired, "web"));
    assert_eq!(
        (
            desired.pools["default"].retries,
            desired.pools["web"].retries
        ),
        (7, 2)
    );

    let desired = load(POOLED, &own[1..]).unwrap().0.desired;
    assert!(idle(&desired, "web"));
    assert_eq!(desired.pools["p"].retries, 7);
    assert_eq!(desired.pools["p"].backends[0].label(), "203.0.113.2:80");

    let two = format!("{WEB}[listener.b]\nlisten = ':82'\nto = '203.0.113.1'");
    assert!(
        load(two, &own[..1])
            .unwrap_err()
            .to_string()
            .contains("needs --to")
    );
}

#[test]
fn files_as_editors_save_them_read_alike() {
    let clean = "# caf\u{e9}\n[listener.a]\nlisten = ['tcp://:80']\nto = ['a:1', 'b:1']\nsend_proxy = 'v2'\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let loose = "\n[Listener.a]\nLISTEN = ' TCP://:80 '\nto = 'A:1 , b:1,'\nsend_proxy = 'V2'";
    for variant in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        clean.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        clean
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .chain(*b"\n")
            .collect(),
        clean.chars().map(|c| c as u8).collect(),
        loose.into(),
    ] {
        assert_eq!(load(variant, &[]).unwrap().1, load(clean, &[]).unwrap().1);
    }
}

#[test]
fn mistakes_name_their_line_and_the_way_out() {
    for (document, expected) in [
        (
            format!("{WEB}idle_timout = '1s'"),
            "r.toml:4: listener.web: unknown key \"idle_timout\"; did you mean `idle_timeout`?",
        ),
        (
            format!("{WEB}workers = 2"),
            "r.toml:4: listener.web.workers: belongs at the top",
        ),
        (
            format!("{WEB}balance = 'first'"),
            "r.toml:4: listener.web.balance: belongs in a [pool.NAME]",
        ),
        (format!("{WEB}to = 'a:1'"), "r.toml:4: duplicate key \"to\""),
        (
            format!("{WEB}TO = 'a:1'"),
            "r.toml:4: listener.web: duplicate key",
        ),
        (
            format!("{WEB}allow = []"),
            "r.toml:4: listener.web.allow: names no network",
        ),
        (format!("{WEB}x = "), "r.toml:4: not valid TOML"),
        (
            format!("{POOLED}balance = 'leastconn'"),
            "r.toml:6: pool.p.balance: \"leastconn\" is not known; did you mean `least_connections`?",
        ),
        (
            format!("{POOLED}health = {{ path = '/' }}"),
            "pool.p.health.path: has no meaning for kind = \"tcp\"",
        ),
        (
            POOLED.replace("'p'", "'pp'"),
            "r.toml:3: listener.web.pool: there is no pool \"pp\"",
        ),
        (
            WEB.replace("'203.0.113.1:80'", "[\n'a:1',\n'a:1']"),
            "r.toml:5: listener.web.to: \"a:1\" is listed twice",
        ),
        (
            WEB.replace("listener", "listeners"),
            "r.toml:1: unknown key \"listeners\"; did you mean `listener`?",
        ),
        (
            WEB.replace("tcp", "udp") + "send_proxy = 'v2'",
            "use `send_proxy_udp`",
        ),
        (
            format!("{WEB}{}", WEB.replace("web", "x")),
            "r.toml:5: listener.x.listen: tcp://:80 is taken",
        ),
        (
            "workers =\u{a0}2".into(),
            "r.toml:1: not valid TOML at column 10: U+00A0",
        ),
        ("io = \u{201c}epoll\u{201d}".into(), "U+201C"),
        ("# nothing".into(), "r.toml: the file is empty"),
    ] {
        let error = refusal(&document);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_name_cannot_break_a_message_into_lines() {
    for document in [
        WEB.replace("web", r#""a\nb""#) + "x = 1",
        POOLED.replace("pool.p", r#"pool."a\nb""#),
    ] {
        assert!(refusal(&document).contains(r"a\nb"), "{document}");
    }
}

#[test]
fn a_send_value_is_never_printed() {
    let with = |health: &str| format!("{POOLED}health = {health}");
    let (config, report) = load(with("{ steps = [{ send = 'hunter2' }] }"), &[]).unwrap();
    assert!(!format!("{report}{config:?}").contains("hunter2"));
    for health in [
        "{ steps = [{ send = 'hunter2', expct = 'OK' }] }",
        "{ steps = [{ sned = 'hunter2' }] }",
        "{ steps = [{ send = ['hunter2'] }] }",
        "{ steps = [{ send = hunter2 }] }",
        "{ steps = [{ send = \"hunter2\\q\" }] }",
        "{ steps = [{ send_hex = 'hunter2' }] }",
        "{ steps = ['hunter2'] }",
        "{ send = 'hunter2' }",
    ] {
        assert!(!refusal(&with(health)).contains("hunter2"), "{health}");
    }
}

#[test]
fn loops_are_refused_and_chains_are_not() {
    let hop = |name: &str, listen: &str, to: &str| {
        format!("listener.{name} = {{ listen = '{listen}', to = '{to}' }}\n")
    };
    let chain = hop("a", "tcp://:1", "127.0.0.1:2") + &hop("b", "tcp://127.0.0.1:2", "127.0.0.1:3");
    for legal in [
        chain.clone(),
        chain.clone() + &hop("c", "udp://:3", "127.0.0.1:1"),
        hop("a", "tcp://127.0.0.1:1", "127.0.0.2"),
        hop("a", "tcp://:1", "203.0.113.1:1"),
    ] {
        load(legal, &[]).unwrap();
    }
    for looping in [
        chain + &hop("c", "tcp://0.0.0.0:3", "[::1]:1"),
        hop("a", "udp://:1-9", "127.0.0.2"),
        hop("a", "tcp://203.0.113.1:1", "203.0.113.1:1"),
    ] {
        assert!(refusal(&looping).contains("loop"), "{looping}");
    }
}

#[test]
fn the_examples_load_without_a_warning() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
    let paths: Vec<_> = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(paths.len() >= 6);
    for path in paths {
        let sources = Sources {
            document: Document::File(path),
            ..Sources::default()
        };
        let warnings = sources.load(&sources.read().unwrap()).unwrap().warnings;
        assert!(warnings.is_empty(), "{warnings:?}");
    }
}
