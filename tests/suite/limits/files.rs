//! Limits on the configuration, and on the files that it names.

use std::fs;
use std::time::Instant;

use ringway_tests::*;

fn service() -> Service {
    Service::tcp(["127.0.0.1:18001"])
}

#[apply(one_engine)]
fn a_file_may_have_16_mib(lab: &Lab) {
    let service = service().to_string();
    let padded = |len: usize| format!("{service}#{}", " ".repeat(len - service.len() - 1));
    lab.check(padded(16 * MIB)).success();
    lab.check(padded(16 * MIB + 1))
        .failure(2, &["ringway.toml", "limit of 16 MiB"]);
}

#[apply(one_engine)]
fn an_endless_file_is_refused(lab: &Lab) {
    let config = lab.ringway("check --config /dev/zero").finish();
    let certified = service().listener("tls = { cert = '/dev/zero' }");
    for outcome in [config, lab.check(certified.to_string())] {
        outcome.failure(2, &["/dev/zero", "limit of 16 MiB"]);
    }
}

#[apply(one_engine)]
fn nesting_ends_at_80_levels(lab: &Lab) {
    let lists = |depth| format!("workers = {}{}", "[".repeat(depth), "]".repeat(depth));
    lab.check(format!("{}\n{}", lists(80), service()))
        .failure(2, &["found a list"]);
    for deep in [
        lists(81),
        lists(100_000),
        format!("workers = {}", "{ a = ".repeat(100_000)),
        format!("[listener{}]", ".a".repeat(100_000)),
    ] {
        lab.check(deep)
            .failure(2, &["ringway.toml:1", "limit is 80 levels"]);
    }
}

#[apply(one_engine)]
fn every_kind_of_nesting_counts_towards_one_limit(lab: &Lab) {
    let key = |parts: usize| vec!["a"; parts].join(".");
    let tables = |count: usize, parts| {
        format!(
            "{}1{}",
            format!("{{ {} = ", key(parts)).repeat(count),
            " }".repeat(count)
        )
    };
    let ringway = lab.start(service());
    for deep in [
        format!("x = {}", tables(78, 79)),
        format!("x = {0}\nx = {0}", tables(78, 79)),
        format!("x = {}", tables(2, 40)),
        format!("[{}]\n{} = 1", key(40), key(41)),
        format!("[[{}]]\nx = {}{}", key(40), "[".repeat(40), "]".repeat(40)),
    ] {
        let said = ringway.try_reload(deep).failure(2, &[]);
        assert!(said.contains("limit is 80 levels"), "{said}");
    }
    lab.check(format!("[{}]\n{} = 1", key(40), key(40)))
        .failure(2, &["unknown key"]);
    lab.ringway("check --listen :80 --to 192.0.2.1")
        .env("RINGWAY_HEALTH", tables(78, 79))
        .finish()
        .failure(2, &["RINGWAY_HEALTH", "limit is 80 levels"]);

    // Each YAML alias nests all that came before it.
    let open = "[".repeat(50);
    let close = "]".repeat(50);
    let aliases = (1..60).map(|n| format!("a{n}: &a{n} {open}*a{}{close}\n", n - 1));
    let aliases = format!("a0: &a0 1\n{}", aliases.collect::<String>());
    for deep in [aliases, format!("a: {}", "[".repeat(100_000))] {
        lab.write("deep.yaml", format!("kind: KubeProxyConfiguration\n{deep}"));
        lab.ringway("check --kubernetes node --replace-kube-proxy --config deep.yaml")
            .finish()
            .failure(2, &["not valid YAML"]);
    }
}

#[apply(one_engine)]
fn a_value_may_reach_its_limit_and_not_pass_it(lab: &Lab) {
    fn text(len: usize) -> String {
        "n".repeat(len)
    }
    fn step(len: usize, key: &str) -> String {
        let keys = format!("steps = [{{ {key} = '{}' }}]", text(len));
        service().checked(&keys).to_string()
    }
    type File = fn(usize) -> String;
    let cases: [(usize, &str, File); 9] = [
        (255, "255 bytes", |len| {
            service().named(&text(len)).to_string()
        }),
        (255, "255 bytes", |len| {
            format!("{}[pool.{}]\nbackends = 'a:1'", service(), text(len))
        }),
        (255, "255 bytes", |len| {
            Service::tcp([format!("{{ address = 'a:1', name = '{}' }}", text(len))]).to_string()
        }),
        (30 * 86_400, "30 days", |seconds| {
            format!("drain_timeout = '{seconds}s'\n{}", service())
        }),
        (1024, "to 1024", |count| {
            format!("workers = {count}\n{}", service())
        }),
        (1024, "to 1024", |count| {
            service().listener(&format!("shards = {count}")).to_string()
        }),
        (16 * KIB, "16 KiB", |len| step(len, "send")),
        (16 * KIB, "16 KiB", |len| step(len, "expect")),
        (4096, "4096", |len| {
            let keys = format!("kind = 'http', path = '/{}'", text(len - 1));
            service().checked(&keys).to_string()
        }),
    ];
    for (limit, words, file) in cases {
        lab.check(file(limit)).success();
        lab.check(file(limit + 1))
            .failure(2, &["ringway.toml:", words]);
    }
}

#[apply(one_engine)]
fn ranges_may_not_make_over_a_million_ports(lab: &Lab) {
    let mut ranges = Vec::from_iter((1..=16).map(|host| format!("127.0.0.{host}:1-65535")));
    ranges.push("127.0.0.17:1-17".into());
    lab.check(format!("[listener.a]\nlisten = {ranges:?}\nto = 'a:1'"))
        .failure(2, &["ringway.toml:2", "over 1048576 ports"]);
}

#[apply(one_engine)]
fn a_reload_gives_up_on_a_file_that_does_not_answer(lab: &Lab) {
    let backend = Server::echo();
    let ringway = lab.start(Service::tcp([&backend]));
    fs::remove_file(lab.path("ringway.toml")).unwrap();
    lab.run("mkfifo", "ringway.toml").success();
    let started = Instant::now();
    let mut reload = lab.ringway("reload").spawn();
    Conn::open(FRONT).ping();
    reload
        .finish_within(secs(10) + TIMEOUT)
        .failure(2, &["ringway.toml", "does not answer"]);
    assert!(started.elapsed() >= secs(10));
    assert_eq!(ringway.probe("/healthz"), 200);
}
