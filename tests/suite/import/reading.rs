//! Files as people have them, and files that are hostile.

use ringway_tests::*;

use super::{SAMPLES, expect_keys, import, without_comments};

#[apply(one_engine)]
fn files_from_windows_read_alike(lab: &Lab) {
    for (format, original, expected) in SAMPLES {
        let windows = format!("\u{feff}{}", original.replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(import(lab, format, windows).success(), expected);
        assert_eq!(import(lab, format, utf16).success(), expected);
    }
}

#[apply(one_engine)]
fn a_placeholder_is_refused_by_name(lab: &Lab) {
    for (format, text, placeholder) in [
        ("haproxy", "listen a\n server {{ name }} a:1", "{{ name }}"),
        (
            "haproxy",
            "listen a\n{% for it in all %}",
            "{% for it in all %}",
        ),
        ("haproxy", "listen a\n bind <%= @vip %>:80", "<%= @vip %>"),
        ("haproxy", "listen a\n server a <node-ip>:80", "<node-ip>"),
        ("haproxy", "listen a\n maxconn ${MOST}", "${MOST}"),
        (
            "haproxy",
            "listen a\n bind :1 ssl crt /__SITE__.pem",
            "__SITE__",
        ),
        (
            "haproxy",
            "listen a\n acl a req.ssl_sni __SITE__",
            "__SITE__",
        ),
        (
            "nginx",
            "server {\n ssl_certificate /__SITE__/c.pem; }",
            "__SITE__",
        ),
        ("nginx", "map $a $b {\n __SITE__ u; }", "__SITE__"),
        (
            "metallb",
            "apiVersion: metallb.io/v1beta1\nspec: { interfaces: ['${IFACE}'] }\nkind: L2Advertisement",
            "${IFACE}",
        ),
        (
            "metallb",
            "---\n{ apiVersion: metallb.io/v1beta1, kind: IPAddressPool, metadata: { name: '${POOL}' } }",
            "${POOL}",
        ),
        ("nginx", "server {\n listen __PORT__; }", "__PORT__"),
        ("nginx", "server {\n proxy_pass ${HOST}:80; }", "${HOST}"),
        (
            "metallb",
            "kind: IPAddressPool\nspec: {{ .Values.pool }}",
            "{{ .Values.pool }}",
        ),
    ] {
        let outcome = import(lab, format, text);
        assert_eq!(outcome.stdout, "");
        outcome.failure(2, &["original:2", "placeholder", placeholder]);
    }
    let harmless = "# {{ managed }}\nlisten a\n bind :1\n log-format {%ci}\n server a a:1";
    import(lab, "haproxy", harmless).success();
}

#[apply(one_engine)]
fn what_cannot_be_read_has_status_2(lab: &Lab) {
    lab.write("huge", " ".repeat(17 * MIB));
    lab.run("mkfifo", "pipe").success();
    for (format, text, words) in [
        (
            "haproxy",
            "stream {\n}",
            ["original:1", "outside any section"],
        ),
        ("haproxy", "global\n user 'a", ["original:2", "not closed"]),
        ("haproxy", "global\n.if 1", ["original:2", ".endif"]),
        ("nginx", "\nstream {", ["original:2", "has no }"]),
        ("nginx", "\nuser a", ["original:2", "lacks its ;"]),
        (
            "nginx",
            "\ninclude absent;",
            ["original:2", "cannot read absent"],
        ),
        (
            "nginx",
            "include \x1b;",
            ["original:1", "cannot read \\u{1b}"],
        ),
        (
            "nginx",
            "include original;",
            ["original:1", "include itself"],
        ),
        ("nginx", &"a {".repeat(100_000), ["original:1", "nested"]),
        ("nginx", "include huge;", ["original:1", "cannot read huge"]),
        ("nginx", "include pipe;", ["original:1", "is a FIFO"]),
        ("metallb", "a: b\n c: [", ["original:2", "not valid YAML"]),
        (
            "metallb",
            &"[".repeat(100_000),
            ["original:1", "not valid YAML"],
        ),
        (
            "metallb",
            &"- ".repeat(100_000),
            ["original:1", "not valid YAML"],
        ),
        (
            "metallb",
            "kind: Service",
            ["original", "none of MetalLB's"],
        ),
    ] {
        import(lab, format, text).failure(2, &words);
    }
    let missing = lab.ringway("import haproxy absent.cfg").finish();
    missing.failure(2, &["cannot read absent.cfg"]);
}

#[apply(one_engine)]
fn includes_that_multiply_are_cut_short(lab: &Lab) {
    for level in 0..20 {
        let next = format!("include {}.conf;", level + 1);
        lab.write(&format!("{level}.conf"), next.repeat(4));
    }
    lab.write("20.conf", "");
    import(lab, "nginx", "include 0.conf;").failure(2, &["over 4096 files"]);
}

#[apply(one_engine)]
fn text_stays_inside_its_string_or_comment(lab: &Lab) {
    let haproxy = r#"
        listen "a\"]\n[listener.b"
            bind :1
            odd\nadmin_socket=1\x1b
            option tcp-check
            tcp-check send '"}] ${file:secret} $${A}'\n[listener.c]
            server "s\"\n" 203.0.113.1:1 check
    "#;
    let nginx = r#"
        upstream "a\"]\n[listener.b" { server 203.0.113.1:1; }
        server { listen 1; proxy_pass "a\"]\n[listener.b"; "odd\n[listener.c]" 1; }
    "#;
    for (format, text) in [("haproxy", haproxy), ("nginx", nginx)] {
        let outcome = import(lab, format, text);
        assert!(!outcome.stdout.contains('\x1b') && !outcome.stderr.contains('\x1b'));
        let is_placed = |line: &str| line.starts_with("original:") || line.starts_with("error:");
        assert!(outcome.stderr.lines().all(is_placed), "{}", outcome.stderr);
        let code = without_comments(&outcome.stdout);
        let headers = code.lines().filter(|line| line.starts_with("[listener."));
        assert_eq!(headers.count(), 1, "{code}");
        if format == "haproxy" {
            expect_keys(&outcome, 1, &["$${file:secret} $$${A}"]);
        }
        lab.check(&outcome.stdout).success();
    }
}
