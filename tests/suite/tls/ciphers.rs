//! `min_version` and `ciphers`, against OpenSSL.

use std::process::Stdio;

use ringway_tests::peers::nginx_http;
use ringway_tests::tls::{Ca, pair};
use ringway_tests::*;

const AES_128: &str = "ECDHE-ECDSA-AES128-GCM-SHA256";
const CHACHA: &str = "ECDHE-ECDSA-CHACHA20-POLY1305";

#[apply(one_engine)]
fn a_client_gets_only_the_versions_and_suites_that_are_named(lab: &Lab) {
    Ca::new(lab, "ca").issue("web", &["web.test"]);
    let backend = Server::echo();
    let file = |keys: &str| {
        Service::tcp([&backend]).listener(&format!("tls = {{ {}, {keys} }}", pair("web")))
    };
    let ringway = lab.start(file("min_version = 1.2"));
    let agreed = |options: &str| {
        let mut command = lab.command("openssl");
        command.args(format!("s_client -connect {FRONT} {options}").split(' '));
        let said = lab.spawn(command.stdin(Stdio::null())).finish().stdout;
        let (_, rest) = said.split_once("Cipher is ").unwrap();
        rest.lines().next().unwrap().to_owned()
    };
    let ordered = format!("ciphers = '{CHACHA}:DHE-RSA-AES128-GCM-SHA256:{AES_128}'");
    let iana = "ciphers = ['TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256', 'tls_aes_128_gcm_sha256']";
    for (keys, options, cipher) in [
        ("min_version = 'TLSv1.3'", "-tls1_2", "(NONE)"),
        (
            "min_version = 1.3",
            "-tls1_2 -servername a.test:1",
            "(NONE)",
        ),
        ("min_version = '1.3'", "-tls1_3", "TLS_AES_256_GCM_SHA384"),
        (&ordered, "-tls1_2", CHACHA),
        (
            &ordered,
            "-tls1_2 -cipher ECDHE-ECDSA-AES256-GCM-SHA384",
            "(NONE)",
        ),
        (&ordered, "-tls1_3", "TLS_AES_256_GCM_SHA384"),
        (iana, "-tls1_2", AES_128),
        (iana, "-tls1_3", "TLS_AES_128_GCM_SHA256"),
        ("ciphers = 'TLS_AES_128_GCM_SHA256'", "-tls1_2", "(NONE)"),
    ] {
        ringway.reload(file(keys));
        assert_eq!(agreed(options), cipher, "{keys}, {options}");
    }
    ringway.expect_log(&["WARN", "DHE-RSA-AES128-GCM-SHA256"]);
    for (keys, words) in [
        ("min_version = 1.0", "older than"),
        ("ciphers = 'HIGH:!aNULL'", "name each one"),
        ("ciphers = 'AES128-SHA'", "names no suite"),
        ("ciphers = 'ECDHE-RSA-AES128-GMC-SHA256'", "did you mean"),
        (
            &format!("min_version = 1.3, ciphers = '{CHACHA}'"),
            "rules out",
        ),
    ] {
        ringway.try_reload(file(keys)).failure(2, &[words]);
    }
}

#[apply(one_engine)]
fn a_backend_is_held_to_them_too(lab: &Lab) {
    Ca::new(lab, "ca").issue("web", &["web.test"]);
    let web = unused();
    let _nginx = nginx_http(
        lab,
        web,
        &format!(
            "server {{ listen {web} ssl; ssl_protocols TLSv1.2; ssl_certificate web.pem; \
         ssl_certificate_key web.key; return 200 $ssl_cipher; }}"
        ),
    );
    let file =
        |keys: &str| Service::tcp([web]).pool(&format!("tls = {{ verify = false, {keys} }}"));
    let ringway = lab.start(file(&format!("ciphers = '{CHACHA}'")));
    assert_eq!(http::get(FRONT, "/").ok(), CHACHA);
    ringway.reload(file("min_version = '1.3'"));
    Conn::expect_turned_away(None, FRONT);
    ringway.expect_metric("ringway_backend_errors_total{cause=tls}", 1);
}
