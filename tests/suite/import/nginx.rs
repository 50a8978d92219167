//! What nginx's directives become.

use ringway_tests::*;

use super::{expect_commented_out, expect_keys, import};

/// Imports a fragment whose server has `lines` as the file's second line.
fn server(lab: &Lab, lines: &str, beside: &str) -> Outcome {
    let upstream = "upstream u { server 203.0.113.1:1; server 203.0.113.2:1; }";
    let text = format!("server {{ listen 1; proxy_pass u;\n{lines}\n}} {upstream} {beside}");
    import(lab, "nginx", text)
}

#[apply(one_engine)]
fn directives_keep_their_meaning(lab: &Lab) {
    let defaults = [
        "listen = \"tcp://0.0.0.0:1\"",
        "idle_timeout = \"10m\"",
        "connect_timeout = \"1m\"",
        "passive_health = { fall = 1, duration = \"10s\" }",
    ];
    for (lines, beside, keys) in [
        ("", "", &defaults[..]),
        (
            "proxy_timeout 1h30m;",
            "proxy_timeout 5;",
            &["\nidle_timeout = \"1h 30m\""],
        ),
        ("proxy_next_upstream off;", "", &["retries = 0"]),
        ("proxy_next_upstream Off;", "", &["retries = 0"]),
        ("proxy_protocol OFF;", "", &["pool = \"u\"\nidle_timeout"]),
        (
            "listen [::]:2 ipv6only=off; deny ::/0;",
            "",
            &["\"tcp://:2\"\npool = \"u\"\nallow = \"none\""],
        ),
        ("proxy_next_upstream_tries 2;", "", &["retries = 1"]),
        ("", "deny 10.0.0.0/8;", &["deny = \"10.0.0.0/8\""]),
        ("allow all;", "deny all;", &["pool = \"u\"\nidle_timeout"]),
        (
            "limit_conn each 3;",
            "limit_conn_zone $binary_remote_addr zone=each:1m;",
            &["max_connections_per_client = 3"],
        ),
        (
            "listen 2 proxy_protocol; set_real_ip_from 10.0.0.0/8;",
            "",
            &["[listener.u-2]", "accept_proxy_from = \"10.0.0.0/8\""],
        ),
        (
            "listen 2 ssl; ssl_certificate /a.pem; ssl_certificate_key /a.key;
             ssl_verify_client on; ssl_client_certificate /ca.pem;",
            "",
            &["tls = { cert = \"/a.pem\", key = \"/a.key\", client_ca = \"/ca.pem\" }"],
        ),
        ("proxy_ssl on;", "", &["tls = { verify = false }"]),
        (
            "set $to db.test; proxy_pass $to:5;",
            "",
            &["backends = [\"db.test:5\"]"],
        ),
        (
            "ssl_preread on; proxy_pass $to;",
            "map $ssl_preread_server_name $to { ~*\\.a\\.test$ u; }",
            &["sni = { \"*.a.test\" = \"u\" }\nidle"],
        ),
        (
            "proxy_pass $to;",
            "map $ssl_preread_server_name $to { a.test b.test:1; default u; }",
            &["tcp://0.0.0.0:1\"\npool = \"u\""],
        ),
    ] {
        expect_keys(&server(lab, lines, beside), 0, keys);
    }
}

#[apply(one_engine)]
fn a_rule_that_cannot_be_expressed_comments_its_listener_out(lab: &Lab) {
    let names = |entries| format!("map $ssl_preread_server_name $to {{ {entries} }}");
    for (lines, beside, line) in [
        ("js_access judge;", "", 2),
        ("allow office.test;", "", 2),
        ("include absent/*.conf;", "", 2),
        ("include *.acl;", "", 2),
        (
            "ssl_preread on; proxy_pass $to;",
            &names("include absent/*; default u;"),
            3,
        ),
        ("", "server { listen 127.0.0.2:1; deny all; return ''; }", 1),
        ("", "server { listen admin.test:1; proxy_pass u; }", 1),
        ("listen 1 udp; proxy_pass unix:/a;", "", 1),
        (
            "proxy_ssl on; proxy_ssl_verify on; proxy_ssl_verify_depth 0;",
            "",
            2,
        ),
        ("proxy_pass $to;", "map $remote_addr $to { default u; }", 3),
        (
            "ssl_preread on; proxy_pass $ssl_preread_server_name:443;",
            "",
            2,
        ),
        ("ssl_preread on; proxy_pass $to;", &names("~^a u;"), 3),
        (
            "ssl_preread on; proxy_pass $to;",
            &names("a.test ''; default u;"),
            2,
        ),
        (
            "ssl_preread on; proxy_pass $to;",
            &names("'' a.test:1; default u;"),
            2,
        ),
        (
            "",
            "server { listen 1; server_name a.test; proxy_pass u; }",
            3,
        ),
    ] {
        expect_commented_out(server(lab, lines, beside), line);
    }
    for lines in [
        "listen 1 ssl; ssl_verify_client optional_no_ca;",
        "listen 1 ssl; ssl_verify_client on; ssl_client_certificate /c; ssl_crl /crl;",
        "listen 1 ssl; ssl_verify_client on; ssl_client_certificate /c; ssl_verify_depth 0;",
        "listen 1 proxy_protocol; allow 10.0.0.1; deny all;",
    ] {
        let text = format!("server {{ {lines} ssl_certificate /a; proxy_pass a.test:1; }}");
        expect_commented_out(import(lab, "nginx", text), 1);
    }
}

#[apply(one_engine)]
fn what_differs_is_reported(lab: &Lab) {
    lab.write("empty/README", "");
    for (lines, beside, status, note) in [
        ("include empty/*.conf;", "", 0, "2: not needed: include"),
        ("", "include absent/*.conf;", 1, "3: left out: include"),
        (
            "listen 2 ssl; ssl_certificate /a; ssl_verify_client ON; ssl_client_certificate /c;",
            "",
            0,
            "2: approximated: ssl_verify_client: a chain",
        ),
        (
            "ssl_preread on; proxy_pass $to;",
            "map $ssl_preread_server_name $to { 192.0.2.1 a.test:1; default u; }",
            0,
            "3: approximated: 192.0.2.1",
        ),
    ] {
        let outcome = server(lab, lines, beside);
        expect_keys(&outcome, status, &["[listener.u]"]);
        assert!(outcome.stderr.contains(note), "{}", outcome.stderr);
    }
}

#[apply(one_engine)]
fn a_fragments_includes_may_start_one_folder_up(lab: &Lab) {
    lab.write("etc/acl/a.conf", "deny 10.0.0.1;");
    lab.write(
        "etc/stream.d/a.conf",
        "server { listen 1; include acl/*.conf; proxy_pass a:1; }",
    );
    let outcome = lab.ringway("import nginx etc/stream.d/a.conf").finish();
    expect_keys(&outcome, 0, &["deny = \"10.0.0.1\""]);
}

#[apply(one_engine)]
fn includes_start_at_the_main_files_folder_and_http_is_left_out(lab: &Lab) {
    let main = "include absent/*.conf; http {\n include absent/mime.types;\n server { listen 80; location / {\n\
        content_by_lua_block { say('}') } } }\n}\nstream { include stream.d/*.conf; }";
    lab.write("etc/nginx.conf", main);
    lab.write(
        "etc/stream.d/a.conf",
        "server { listen 1; include rules; proxy_pass a:1; }",
    );
    lab.write("etc/stream.d/.hidden.conf", "broken {");
    lab.write("etc/rules", "deny 10.0.0.1;\nproxy_upload_rate 1k;");
    let outcome = lab.ringway("import nginx etc/nginx.conf").finish();
    expect_keys(&outcome, 1, &["deny = \"10.0.0.1\""]);
    let notes = [
        "etc/nginx.conf:1: not needed: include",
        "etc/nginx.conf:3: left out: server",
        "etc/rules:2: left out: proxy_upload_rate",
    ];
    outcome.failure(1, &notes);
}
