//! Settings that are accepted and are not what was meant, and habits from other programs.

use ringway_tests::*;

use super::warnings::{expect_silence, expect_warning};

const BACKEND: &str = "127.0.0.1:18001";

fn tcp() -> Service {
    Service::tcp([BACKEND])
}

#[apply(one_engine)]
fn a_repeated_flag_keeps_its_last_value_and_draws_a_warning(lab: &Lab) {
    lab.write("a.toml", tcp().named("former").to_string());
    lab.write("b.toml", tcp().named("second").to_string());
    let check = |arguments: &str| lab.ringway(&format!("check {arguments}")).finish();
    let both = check("-c a.toml --config b.toml");
    assert!(both.stdout.contains("second") && !both.stdout.contains("former"));
    both.failure(0, &["--config: is given 2 times", "join them"]);
    check("-c a.toml --balance maglev --balance first").failure(0, &["--balance", "keep one"]);
    check("-c a.toml --notrack --notrack=false").failure(0, &["--notrack", "keep one"]);
    let harmless = check("-c a.toml -c a.toml --allow 10.0.0.0/8 --allow ::1");
    assert_eq!(harmless.failure(0, &[]), "");

    let ringway = lab.ringway("run -c a.toml -c b.toml").start();
    ringway.expect_log(&["WARN", "--config: is given 2 times"]);
    ringway
        .admin("connections --limit 1 --limit 2")
        .failure(0, &["--limit", "only the last"]);
}

#[apply(one_engine)]
fn a_deny_that_overrules_allow_draws_a_warning(lab: &Lab) {
    let file = |allow: &str, deny: &str| {
        let keys = format!("allow = '{allow}'\ndeny = '{deny}'");
        tcp().listener(&keys).to_string()
    };
    for (allow, deny) in [
        ("10.0.0.0/8", "0.0.0.0/0"),
        ("10.0.0.0/8, ::1", "0.0.0.0/0"),
        ("10.0.0.0/8, ::1", "::/0"),
        ("10.1.0.0/16", "10.0.0.0/8, 192.0.2.1"),
        ("10.0.0.0/8", "0.0.0.0/1, 128.0.0.0/1"),
    ] {
        expect_warning(lab, &file(allow, deny), "`allow` alone");
    }
    for (allow, deny) in [
        ("10.0.0.0/8", "10.1.0.0/16"),
        ("10.0.0.1, 10.0.0.2", "10.0.0.1"),
        ("::1", "0.0.0.0/0"),
        ("all", "0.0.0.0/0"),
    ] {
        expect_silence(lab, &file(allow, deny));
    }
}

#[apply(one_engine)]
fn a_word_that_is_read_as_a_file_name_draws_a_warning(lab: &Lab) {
    let file = |key: &str, text: &str| format!("{key} = '{text}'\n{}", tcp());
    for word in [
        "syslog",
        "Journald",
        "no",
        "local0",
        "10.0.0.1:514",
        "|logger",
    ] {
        expect_warning(lab, &file("access_log", word), "write stdout");
    }
    expect_warning(
        lab,
        &file("admin_socket", "127.0.0.1:9000"),
        "name of a file",
    );
    for path in ["./syslog", "syslog.log", "stdout", "off"] {
        expect_silence(lab, &file("access_log", path));
    }
}

#[apply(one_engine)]
fn an_escape_in_single_quotes_draws_a_warning(lab: &Lab) {
    let file = |keys: &str| tcp().checked(keys).to_string();
    for keys in [
        r"steps = [{ send = 'AUTH hunter2\r\n' }]",
        r"steps = { send = 'a', expect = '+PONG\n' }",
        r"kind = 'http', expect = 'ok\n'",
    ] {
        expect_warning(lab, &file(keys), "use double quotes");
        assert!(!lab.check(file(keys)).stderr.contains("hunter2"));
    }
    for text in [r#""PING\r\n""#, r#""C:\\new""#, "'PING'"] {
        expect_silence(lab, &file(&format!("steps = [{{ send = {text} }}]")));
    }
}

#[apply(one_engine)]
fn default_in_sni_draws_a_warning(lab: &Lab) {
    let file = |name: &str| {
        tcp()
            .listener(&format!("sni = {{ {name} = 'main' }}"))
            .to_string()
    };
    for name in ["default", "Fallback", "_"] {
        expect_warning(lab, &file(name), "write pool = \"main\"");
    }
    expect_silence(lab, &file("localhost"));
}

#[apply(one_engine)]
fn a_key_that_no_feature_reads_draws_a_warning(lab: &Lab) {
    let routable = || Service::tcp(["192.0.2.2"]).on("192.0.2.1:80");
    let transparent = routable().listener("mode = 'transparent'").to_string();
    let direct = routable().listener("mode = 'direct_return'");
    let vxlan = direct.clone().pool("encapsulation = 'vxlan'").to_string();
    let announced = routable().listener("announce = 'route'").to_string();
    let untracked = format!("notrack = true\n{}", tcp());
    for (line, user) in [
        ("vxlan_id = 7", &vxlan),
        ("vxlan_port = 7", &vxlan),
        ("fast_path = false", &direct.to_string()),
        ("route_table = 7", &transparent),
        ("mark_bits = '0x7'", &transparent),
        ("mark_bits = '0x7'", &untracked),
        ("announce_table = 7", &announced),
        ("instance = 'b'", &untracked),
    ] {
        let key = line.split(' ').next().unwrap();
        let words = format!("{key}: has no effect without");
        expect_warning(lab, &format!("{line}\n{}", tcp()), &words);
        expect_silence(lab, &format!("{line}\n{user}"));
    }
    let tracked = tcp().pool("conntrack = true");
    expect_silence(lab, &format!("notrack = true\n{tracked}"));
    let backup = format!("{{ address = '{BACKEND}', backup = true }}");
    let two_headers = tcp()
        .listener("send_proxy = 'v1'")
        .pool("send_proxy = 'v2'");
    for (file, words) in [
        (tracked.to_string(), "without `notrack`"),
        (format!("vxlan_id = 7\n{direct}"), "encapsulation"),
        (
            direct.pool("source_address = '192.0.2.3'").to_string(),
            "`health`",
        ),
        (
            format!("admin_socket = 'off'\nafter_takeover = 'wait'\n{}", tcp()),
            "`admin_socket`",
        ),
        (tcp().to([backup]).to_string(), "`backup` has no effect"),
        (two_headers.to_string(), "of its own"),
    ] {
        expect_warning(lab, &file, words);
    }
    let node = |flags: &str| {
        lab.ringway(&format!("check --kubernetes node {flags}"))
            .finish()
    };
    assert_eq!(
        node("--route-table 7 --mark-bits 7 --instance b").failure(0, &[]),
        ""
    );
    node("--queue-timeout 1s").failure(0, &["--queue-timeout: has no effect"]);
}

#[apply(one_engine)]
fn an_address_in_another_programs_form_gets_ours(lab: &Lab) {
    for (listen, hint) in [
        (":::80", "[::]:80"),
        ("udp://:::53", "udp://:53"),
        ("::1:80", "[::1]:80"),
        ("80", "write :80"),
        ("localhost:81", "127.0.0.1:81"),
        ("53/udp", "udp://:53"),
        ("127.0.0.1:53 udp", "udp://127.0.0.1:53"),
        ("ipv4@:80", "tcp://:80"),
    ] {
        lab.check(format!(
            "[listener.a]\nlisten = '{listen}'\nto = '{BACKEND}'"
        ))
        .failure(2, &[hint]);
    }
    lab.check(tcp().to(["fd00::1:10250"]).to_string())
        .failure(2, &["[fd00::1]:10250"]);
}

#[apply(one_engine)]
fn the_file_of_another_proxy_is_named(lab: &Lab) {
    for (text, program) in [
        ("# Ours\nglobal\n  maxconn 10\n", "HAProxy"),
        ("frontend web\n  bind :80\n", "HAProxy"),
        ("listen db\n  bind :5432\n", "HAProxy"),
        ("user www-data;\nworker_processes auto;\n", "nginx"),
        ("stream{\n  server {\n    listen 80;\n  }\n}\n", "nginx"),
        ("upstream db { server 10.0.0.1:5432; }\n", "nginx"),
        ("server\n{\n  listen 80;\n}\n", "nginx"),
        ("vrrp_instance one {\n}\n", "keepalived"),
        ("static_resources:\n  listeners: []\n", "Envoy"),
    ] {
        lab.check(text).failure(2, &[program, "migrating.md"]);
    }
    lab.check("- name: web\n").failure(2, &["YAML"]);
    for slip in ["[listener.a]\nlisten :80\n", "listen :80\n"] {
        assert!(!lab.check(slip).failure(2, &[]).contains("HAProxy"));
    }
}

#[apply(one_engine)]
fn a_new_host_name_or_cpu_count_needs_no_restart(lab: &Lab) {
    lab.host();
    let file = format!("admin_socket = 'own.sock'\n{}", tcp());
    lab.write("ringway.toml", &file);
    // Change the host name only in a new UTS namespace for Ringway.
    let mut unshared = lab.command("unshare");
    unshared.arg("--uts").arg(binary("ringway"));
    let process = lab.spawn(unshared.args(["run", "--config", "ringway.toml"]));
    let reload = || lab.ringway("reload --admin-socket own.sock").finish();
    eventually("it runs", || reload().status.success());
    let pid = process.threads()[0].0.as_raw_nonzero();
    let rename = format!("--target {pid} --uts hostname renamed");
    lab.run("nsenter", &rename).success();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let cpus = status.split("Cpus_allowed_list:").nth(1).unwrap();
    let cpu = cpus.trim().split(['-', ',', '\n']).next().unwrap();
    lab.run("taskset", &format!("-a -p -c {cpu} {pid}"))
        .success();
    let said = || {
        let outcome = reload();
        outcome.stderr.clone() + &outcome.success()
    };
    assert!(!said().contains("restart"));

    lab.write("ringway.toml", format!("workers = 77\n{file}"));
    assert!(said().contains("workers: this change needs a restart"));
}
