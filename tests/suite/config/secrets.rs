//! `${file:PATH}`.

use ringway_tests::peers::redis;
use ringway_tests::*;

const SECRET: &str = "Hunter2-sesame";

fn expect_hidden(text: &str) {
    let text = text.to_lowercase();
    assert!(
        !text.contains("hunter2") && !text.contains("sesame"),
        "{text}"
    );
}

#[apply(one_engine)]
fn a_password_is_read_as_it_was_saved_and_again_at_each_reload(lab: &Lab) {
    let at = unused();
    let _redis = redis(lab, at, &format!("--requirepass {SECRET}"));
    let config =
        Service::tcp([at]).checked("kind = 'redis', password = '${file:${SECRETS}/redis}'");
    let save = |bytes: &[u8]| lab.write("secrets/redis", bytes);
    save(b"wrong");
    let ringway = lab.launch(&config).env("SECRETS", "secrets").start();
    let utf16 = Vec::from_iter(
        format!("\u{feff}{SECRET}\r\n")
            .encode_utf16()
            .flat_map(u16::to_le_bytes),
    );
    for right in [format!("{SECRET}\n").into(), utf16] {
        ringway.expect_down(at);
        save(&right);
        ringway.reload(&config);
        ringway.expect_up(at);
        // Only the last newline is dropped.
        save(format!("{SECRET}\n\n").as_bytes());
        ringway.reload(&config);
    }
    std::fs::remove_file(lab.path("secrets/redis")).unwrap();
    ringway
        .try_reload(&config)
        .failure(2, &["health.password", "cannot read", "secrets/redis"]);
    expect_hidden(&(ringway.log() + &ringway.status().to_string()));
}

#[apply(one_engine)]
fn check_shows_no_secret_wherever_it_stands(lab: &Lab) {
    lab.write("secret", SECRET);
    for (line, status) in [
        ("health = { kind = 'redis', password = '@' }", 0),
        (
            "health = { kind = 'http', path = '/@', host = '@', expect = '@' }",
            0,
        ),
        ("health = { kind = 'http', method = '@' }", 2),
        ("health = { kind = 'http', expect_regex = '(@' }", 2),
        ("health = { kind = 'command', command = ['x', '@'] }", 0),
        ("health = '@'", 2),
        ("agent = { port = 1, send = '@' }", 0),
        ("tls = { ca = '@' }", 2),
        ("tls = { ciphers = '@' }", 2),
        ("source_address = ['::1', '@']", 2),
        ("connect_timeout = '@'", 2),
        ("[listener.b]\nlisten = ':1'\npool = '@'", 2),
        ("[defaults.pool]\nbalance = '@'", 2),
    ] {
        let line = line.replace('@', "${file:secret}");
        let outcome = lab.check(Service::tcp(["a:1"]).pool(&line).to_string());
        expect_hidden(&outcome.stdout);
        expect_hidden(&outcome.failure(status, &[]));
    }
}

#[apply(one_engine)]
fn a_secret_that_a_backend_echoes_is_hidden(lab: &Lab) {
    lab.write("secret", SECRET);
    let echo = Server::echo();
    let ringway =
        lab.start(Service::tcp([&echo]).checked("kind = 'http', path = '/${file:secret}'"));
    ringway.expect_log(&["backend is down", "GET /(hidden)"]);
    expect_hidden(&(ringway.log() + &ringway.status().to_string()));
}
