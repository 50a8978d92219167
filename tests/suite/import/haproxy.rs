//! What HAProxy's directives become.

use ringway_tests::*;

use super::{expect_commented_out, expect_keys, import, without_comments};

/// Imports a `listen` section whose third line is the first of `lines`.
fn listen(lab: &Lab, lines: &str) -> Outcome {
    let other = "backend other\n server o 203.0.113.9:1\n";
    let text = format!("listen a\n bind :1\n{lines}\n server s 203.0.113.1:1\n{other}");
    import(lab, "haproxy", text)
}

#[apply(one_engine)]
fn directives_keep_their_meaning(lab: &Lab) {
    for (lines, keys) in [
        (
            "",
            &[
                "listen = \"tcp://0.0.0.0:1\"",
                "retries = 0",
                "passive_health = \"off\"",
            ][..],
        ),
        ("timeout connect 1500", &["connect_timeout = \"1s 500ms\""]),
        (
            "clitimeout 9s\ntimeout server 1h",
            &["idle_timeout = \"9s\""],
        ),
        (
            "timeout client 9s\ntimeout tunnel 1h",
            &["idle_timeout = \"1h\""],
        ),
        ("option redispatch", &["retries = 3"]),
        (
            "default-server send-proxy-v2 send-proxy",
            &["send_proxy = \"v2\""],
        ),
        (
            "default-server send-proxy-v2 no-send-proxy",
            &["send_proxy = \"v2\""],
        ),
        (
            "default-server send-proxy send-proxy-v2 no-send-proxy-v2",
            &["send_proxy = \"v1\""],
        ),
        (
            "bind :2,:3 maxconn 1",
            &[
                ":2\"\npool = \"a\"\nmax_connections = 1",
                ":3\"\npool = \"a\"\nmax_connections = 1",
            ],
        ),
        (
            "default-server backup\nserver t a:1",
            &["\"a:1\" },", "\"203.0.113.1:1\", backup = true"],
        ),
        (
            "balance first\ndefault-server weight 3",
            &["\"203.0.113.1:1\" }"],
        ),
        (
            "default-server rise \"$R\" check\nserver t a:1 rise \"$R\"",
            &["rise = \"${R}\""],
        ),
        ("maxconn 5", &["max_connections = 5", "on_limit = \"wait\""]),
        (
            "bind ::1:2,[::]:3-4 v6only",
            &["\"tcp://[::1]:2\", \"tcp://[::]:3-4\""],
        ),
        ("server u unix@/run/a.sock", &["\"unix:/run/a.sock\""]),
        (
            "server-template t 3 _a._tcp.test",
            &["\"srv://_a._tcp.test\""],
        ),
        ("server v ${H}:${P-80}", &["\"${H}:${P:-80}\""]),
        (
            "default-server weight 3\nserver t a:1 disabled",
            &["weight = 0", "weight = 3"],
        ),
        (
            "stick-table type ip size 1\nstick on dst",
            &["\"first\"", "failback = false"],
        ),
        (
            "source 0.0.0.0 usesrc clientip",
            &["mode = \"transparent\""],
        ),
        ("tcp-request connection reject", &["allow = \"none\""]),
        (
            "tcp-request connection expect-proxy layer4 if { src 10.0.0.0/255.0.0.0 }",
            &["accept_proxy_from = \"10.0.0.0/8\""],
        ),
        (
            "bind :2\nuse_backend other if { dst_port 2 }",
            &["[listener.a-2]\nlisten = \"tcp://0.0.0.0:2\"\npool = \"other\""],
        ),
        (
            "server t a:1\nuse-server t if { req.ssl_sni -i -m reg ^(.*\\.)?a\\.test$ }",
            &["\"a.test\" = \"a-t\", \"*.a.test\" = \"a-t\""],
        ),
        (
            "bind :2 ssl crt /a.pem verify optional ca-file /ca.pem ssl-min-ver TLSv1.3",
            &["client_ca = \"/ca.pem\", client_auth = \"optional\", min_version = \"1.3\""],
        ),
        (
            "default-server ssl ca-file /ca.pem verifyhost db.test",
            &["tls = { ca = \"/ca.pem\", server_name = \"db.test\" }"],
        ),
        (
            "default-server agent-check agent-port 9",
            &["agent = { port = 9 }"],
        ),
    ] {
        expect_keys(&listen(lab, lines), 0, keys);
    }
}

#[apply(one_engine)]
fn checks_keep_their_meaning(lab: &Lab) {
    for (lines, keys) in [
        ("", "{ kind = \"tcp\", timeout = \"2s\" }"),
        ("option httpchk", "kind = \"http\", method = \"OPTIONS\""),
        (
            r"option httpchk GET /a HTTP/1.1\r\nHost:\ b",
            "path = \"/a\", host = \"b\"",
        ),
        (
            "option httpchk GET /\nhttp-check expect ! rstatus ^5",
            "status = \"200-499\"",
        ),
        (
            "option httpchk GET /\nhttp-check expect string ok",
            "\"200-599\", expect = \"ok\"",
        ),
        (
            "option httpchk\nhttp-check connect ssl port 2",
            "kind = \"https\"",
        ),
        (
            "option httpchk\nhttp-check send meth GET hdr A b",
            r"GET / HTTP/1.0\r\nA: b\r\n\r\n",
        ),
        (
            "option tcp-check\ntcp-check send \\xff\ntcp-check expect binary 00",
            "\"ff\", expect_hex",
        ),
        (
            "option mysql-check user h post-41",
            "kind = \"mysql\", user = \"h\"",
        ),
        (
            "option pgsql-check user h",
            "kind = \"postgresql\", user = \"h\"",
        ),
        (
            "option smtpchk EHLO a.test",
            "kind = \"smtp\", helo = \"a.test\"",
        ),
        (
            "option external-check\nexternal-check command /up",
            "\"/up\",\n  \"NOT_USED\"",
        ),
        ("server t a:1 port 2", "health_port = 2"),
        (
            "option tcp-check\ntcp-check connect\ndefault-server ssl verify none check-ssl",
            "kind = \"tcp\", tls = false",
        ),
        (
            "default-server ssl verify none port 1",
            "kind = \"tcp\", tls = false",
        ),
        (
            "option httpchk\nhttp-check connect\ndefault-server send-proxy check-send-proxy",
            "send_proxy = \"off\"",
        ),
        (
            "option httpchk GET /\nhttp-check connect default port 2\ndefault-server send-proxy",
            "port = 2, timeout = \"2s\", send_proxy = \"v1\"",
        ),
        (
            "option httpchk\nhttp-check connect default port 2\ndefault-server ssl verify none",
            "kind = \"https\"",
        ),
        (
            "default-server fastinter 100 downinter 9s",
            "\"100ms\", interval_down = \"9s\"",
        ),
    ] {
        let outcome = listen(lab, &format!("default-server check\n{lines}"));
        expect_keys(&outcome, 0, &[keys]);
        lab.check(&outcome.stdout).success();
    }
    let negated = "default-server check\noption tcp-check\ntcp-check expect ! string busy";
    listen(lab, negated).failure(1, &["original:5: left out: tcp-check expect"]);

    for (kind, line, keys) in [
        (
            "httpchk GET /own",
            "http-check send uri /other",
            "path = \"/own\"",
        ),
        (
            "tcp-check",
            "tcp-check send inherited",
            "send = \"inherited\"",
        ),
    ] {
        let own = format!("listen a\n bind :1\n option {kind}\n server s a:1 check");
        let text = format!("defaults\n option {kind}\n {line}\n{own}");
        expect_keys(&import(lab, "haproxy", text), 0, &[keys]);
    }
}

#[apply(one_engine)]
fn what_differs_is_reported(lab: &Lab) {
    let replaced = "is replaced by its present value";
    for (lines, status, note) in [
        ("", 0, "without `timeout connect`"),
        ("default-server maxconn 1", 0, "without `timeout queue`"),
        ("default-server ssl verify \"${V-none}\"", 0, replaced),
        ("default-server ssl verifyhost \"${V-a.test}\"", 0, replaced),
        (
            "default-server ssl ssl-min-ver \"$V\"",
            1,
            "must be set for the import",
        ),
        ("default-server weight \"${V-1}\"", 0, replaced),
        ("default-server \"${V[*]-backup check}\"", 0, replaced),
        ("option \"${V-redispatch}\"", 0, replaced),
        ("balance \"${V-first}\"", 0, replaced),
        (
            "default-server ssl\nserver t a:1\nglobal\nssl-server-verify \"${V-none}\"\nbackend b",
            0,
            replaced,
        ),
        (
            "balance source\nserver t a:1 maxconn 1",
            0,
            "goes to another",
        ),
        (
            "default-server ssl verify none check\noption httpchk\nhttp-check connect",
            1,
            "its probe has no TLS",
        ),
    ] {
        let outcome = listen(lab, lines);
        expect_keys(&outcome, status, &["[listener.a]"]);
        assert!(outcome.stderr.contains(note), "{lines}: {}", outcome.stderr);
    }
    let one_writer = listen(
        lab,
        "server t a:1 maxconn 2\nstick-table type ip size 1\nstick on dst",
    );
    assert!(!without_comments(&one_writer.stdout).contains("max_connections"));
    one_writer.failure(1, &["original:3: left out: server t: `maxconn`"]);
}

#[apply(one_engine)]
fn a_backend_that_its_listener_cannot_use_comments_it_out(lab: &Lab) {
    for lines in [
        "source 0.0.0.0 usesrc clientip\nserver s /run/a.sock",
        "source 0.0.0.0 usesrc clientip\nserver s [2001:db8::1]:1",
        "server s /run/a.sock ssl ca-file /ca.pem",
    ] {
        let text = format!("listen a\n bind :1\n{lines}");
        expect_commented_out(import(lab, "haproxy", text), 1);
    }
}

#[apply(one_engine)]
fn a_rule_that_cannot_be_expressed_comments_its_listener_out(lab: &Lab) {
    let counted = "\nstick-table type ip size 1 store conn_rate(1s)";
    for lines in [
        "tcp-request connection reject if { src_port 1:1023 }",
        "tcp-request connection reject unless { src office.test }",
        "tcp-request connection reject unless { src -f absent.lst }",
        "tcp-request connection reject if undefined",
        "tcp-request content lua.judge",
        "tcp-request content reject if { req.ssl_sni -i bad.test }",
        "tcp-request content reject unless { req.ssl_hello_type 1 }",
        "use_backend other if { src 10.0.0.0/8 }",
        "use_backend other if { req.ssl_sni -m beg a }",
        "use_backend other if { req.payload(1,3) -m bin 535348 }",
        "use_backend other if { req.payload(0,2) -m bin ff00 }",
        "use_backend other if { req.len gt 9 }",
        "tcp-request content reject if { req.payload(0,3) -m str GET }",
        "use_backend %[req.ssl_sni]",
        "use_backend other if { req.ssl_sni -i \"$UNSET\" }",
        "use_backend absent if { req.ssl_sni -i a.test }",
        "filter spoe config a.conf",
        "tcp-request content reject if { req.ssl_sni \"${UNSET[*]}\" }",
        "use_backend other if { dst_port 2 }\ntcp-request connection expect-proxy layer4",
        &format!(
            "tcp-request connection accept if {{ src 10.0.0.1 }}\n\
             tcp-request connection track-sc0 src\n\
             tcp-request content reject if {{ sc0_conn_rate gt 1 }}{counted}"
        ),
        &format!(
            "tcp-request connection reject if {{ src_conn_rate gt 1 }} !{{ src 10.0.0.1 }}\n\
             tcp-request connection track-sc0 src{counted}"
        ),
    ] {
        expect_commented_out(listen(lab, lines), 3);
    }
    for options in [
        "ssl crt /a.pem verify required ca-file /ca.pem crl-file /crl.pem",
        "ssl crt-list /list",
        "ssl crt /a.pem strict-sni",
        "interface eth1",
        "ssl crt /a.pem ca-file /ca.pem verify \"${UNSET-none}\"",
    ] {
        let text = format!("listen a\n bind :1 {options}\n server s a:1");
        expect_commented_out(import(lab, "haproxy", text), 2);
    }
    for rule in [
        "connection reject unless { src 10.0.0.1 }",
        "content reject if { dst_port 22 }",
    ] {
        let text = format!("listen a\n bind :1 accept-proxy\n tcp-request {rule}\n server s a:1");
        expect_commented_out(import(lab, "haproxy", text), 3);
    }
}

#[apply(one_engine)]
fn a_wildcard_does_not_take_over_an_address_that_is_not_imported(lab: &Lab) {
    let beside = |lines| {
        let open = "listen open\n bind :1\n server s a:1";
        import(
            lab,
            "haproxy",
            format!("{open}\nlisten other\n {lines}\n server s b:1"),
        )
    };
    for lines in [
        "bind 127.0.0.1:1 interface lo",
        "bind 127.0.0.2:1\n mode http",
        "bind \"${UNSET}:1\" interface lo",
        "bind \"${UNSET-127.0.0.2:1}\" interface lo",
        "bind admin.test:1",
        "bind 127.0.0.2:2\n mode http\n server s b:1\nlisten third\n bind :2,127.0.0.2:1",
    ] {
        expect_commented_out(beside(lines), 1);
    }
    for (lines, status) in [
        ("bind 127.0.0.2:2\n mode http", 1),
        ("bind ::1:1\n mode http", 1),
        ("bind 127.0.0.2:1\n disabled", 0),
    ] {
        expect_keys(&beside(lines), status, &["[listener.open]"]);
    }
}

#[apply(one_engine)]
fn http_sections_are_left_out_and_named(lab: &Lab) {
    let text = "defaults\n mode http\nfrontend web\n bind :80\n default_backend app\n\
        backend app\n server s a:1\n\
        frontend metrics\n bind :81\n http-request use-service prometheus-exporter\n\
        listen db\n mode tcp\n bind :1\n server s a:1\n";
    let outcome = import(lab, "haproxy", text);
    assert_eq!(
        without_comments(&outcome.stdout)
            .matches("listen =")
            .count(),
        1
    );
    let notes = [
        "3: left out: frontend web",
        "6: left out: backend app",
        "8: not needed",
    ];
    outcome.failure(1, &notes);
    let answers = "defaults\n mode http\n stats enable\n\
        frontend a\n bind :1\n http-request return status 200";
    import(lab, "haproxy", answers).failure(1, &["4: left out: frontend a"]);
    let upgraded = "frontend a\n bind :1\n default_backend b\nbackend b\n mode http\n server s a:1";
    expect_commented_out(import(lab, "haproxy", upgraded), 3);
}

#[apply(one_engine)]
fn each_section_has_the_defaults_that_it_names_or_follows(lab: &Lab) {
    lab.write(
        "conf/1.cfg",
        "defaults slow\n timeout client 9s\n balance first\n",
    );
    lab.write(
        "conf/2.cfg",
        "defaults\n balance leastconn\nlisten a\n bind :1\n server s a:1\n",
    );
    lab.write("b.cfg", "listen b from slow\n bind :2\n server s a:1\n");
    let outcome = lab.ringway("import haproxy conf b.cfg").finish();
    expect_keys(
        &outcome,
        0,
        &[
            "address = \"a:1\" }]\n\n[listener.b]",
            "pool = \"b\"\nidle_timeout = \"9s\"",
        ],
    );
    expect_keys(
        &outcome,
        0,
        &["\"least_connections\"", "[pool.b]\nbalance = \"first\""],
    );
}

#[apply(one_engine)]
fn lists_maps_and_conditions_are_followed(lab: &Lab) {
    lab.write("office.lst", "# Ours\r\n10.0.0.0/8\r\n\r\n::1\r\n");
    lab.write("names.map", "a.test other\n");
    let lines = "tcp-request content reject unless { src -f office.lst }\n\
        use_backend %[req.ssl_sni,lower,map(names.map)]\n\
        .if defined(ABSENT)\n balance first\n.else\n balance leastconn\n.endif";
    let keys = [
        "[\"10.0.0.0/8\", \"::1\"]",
        "{ \"a.test\" = \"other\" }",
        "least_connections",
    ];
    expect_keys(&listen(lab, lines), 0, &keys);
}

#[apply(one_engine)]
fn only_what_affects_traffic_makes_the_status_1(lab: &Lab) {
    let mail = listen(lab, "email-alert to ops@example.com");
    assert!(mail.stderr.contains("original:3: left out: email-alert"));
    mail.success();
    listen(lab, "novelty on").failure(1, &["original:3: left out: novelty"]);
    listen(lab, "default-server novelty").failure(1, &["original:3: left out", "novelty"]);
    import(lab, "haproxy", "global\n daemon").failure(1, &["no TCP or UDP listener"]);
}
