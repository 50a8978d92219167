//! Real TLS clients in front of Ringway, and real servers behind it.

use std::fs;
use std::net::SocketAddr;

use ringway_tests::peers::{chromium_with, haproxy, nginx_http};
use ringway_tests::tls::{Ca, TLS13, Tls, pair};
use ringway_tests::*;

/// Starts nginx, and in front of it a listener that passes TLS through, one that terminates it and
/// one that encrypts again.
fn site(lab: &Lab) -> (Process, Ringway<'_>, [SocketAddr; 3]) {
    Ca::new(lab, "ca").issue("web", &["web.test"]);
    let [plain, secure, through, ending, again] = [(); 5].map(|()| unused());
    let nginx = nginx_http(
        lab,
        secure,
        &format!(
            "server {{ listen {plain}; listen {secure} ssl; root www; add_header Access-Control-Allow-Origin *; \
             ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate web.pem; ssl_certificate_key web.key; }}"
        ),
    );
    let tls = format!("tls = {{ {}, alpn = 'http/1.1' }}", pair("web"));
    let ringway = lab.start(format!(
        "[listener.through]\nlisten = 'tcp://{through}'\nsni = {{ 'web.test' = 'secure' }}\n\
         [listener.ending]\nlisten = 'tcp://{ending}'\nto = '{plain}'\n{tls}\n\
         [listener.again]\nlisten = 'tcp://{again}'\npool = 'encrypted'\n{tls}\n\
         [pool.secure]\nbackends = '{secure}'\n\
         [pool.encrypted]\nbackends = '{secure}'\ntls = {{ ca = 'ca.pem', server_name = 'web.test' }}"
    ));
    (nginx, ringway, [through, ending, again])
}

#[apply(both_engines)]
fn curl_and_openssl_get_through(lab: &Lab) {
    let file: Vec<u8> = (0..64)
        .flat_map(|block| noise(block * 101, 64 * KIB))
        .copied()
        .collect();
    lab.write("www/large", &file);
    lab.write("www/small", "the whole answer");
    let request = lab.write("request", "GET /small HTTP/1.0\r\n\r\n");
    let (_nginx, _ringway, fronts) = site(lab);
    for front in fronts {
        for (for_curl, for_openssl) in [("--tls-max 1.2", "-tls1_2"), ("--tlsv1.3", "-tls1_3")] {
            let options =
                format!("-sS --fail --noproxy * --cacert ca.pem {for_curl} --connect-to ::{front}");
            lab.run(
                "curl",
                &format!("{options} -o fetched https://web.test/large"),
            )
            .success();
            assert!(fs::read(lab.path("fetched")).unwrap() == file);

            // This client fails on a stream that ends without close_notify.
            let options = format!(
                "-quiet -CAfile ca.pem -verify_return_error -servername web.test {for_openssl}"
            );
            let mut command = lab.command("openssl");
            command.args(format!("s_client -connect {front} {options}").split(' '));
            let answer = lab
                .spawn(command.stdin(fs::File::open(&request).unwrap()))
                .finish();
            assert!(answer.success().ends_with("the whole answer"));
        }
    }
}

#[apply(both_engines)]
fn chromium_gets_through(lab: &Lab) {
    let (_nginx, ringway, fronts) = site(lab);
    let scripts = fronts.map(|front| {
        format!(
            "<script src='https://web.test:{}/mark.js'></script>",
            front.port()
        )
    });
    lab.write("www/index.html", format!("<body>{}", scripts.concat()));
    lab.write("www/mark.js", "document.body.append('loaded.')");
    let options = [
        "--ignore-certificate-errors",
        "--no-proxy-server",
        "--host-resolver-rules=MAP web.test 127.0.0.1",
    ];
    let page = chromium_with(
        lab,
        &options,
        &format!("https://web.test:{}/", fronts[1].port()),
        "tls",
    );
    assert_eq!(page.matches("loaded.").count(), 3, "{page}");
    assert!(ringway.metric("ringway_tls_handshakes_total") >= 2);
}

#[apply(both_engines)]
fn haproxy_and_the_access_log_learn_what_was_agreed(lab: &Lab) {
    let ca = Ca::new(lab, "ca");
    ca.issue("web", &["web.test"]);
    ca.issue("alice", &[]);
    let inner = unused();
    let report = format!(
        "frontend inner\n mode http\n bind {inner} accept-proxy\n \
         http-request return status 200 content-type text/plain lf-string '%[src] %[fc_pp_authority]'"
    );
    let _haproxy = haproxy(lab, inner, &report);
    let tls = format!(
        "send_proxy = 'v2'\ntls = {{ {}, client_ca = 'ca.pem', alpn = 'http/1.1' }}",
        pair("web")
    );
    let launch = lab.launch(Service::tcp([inner]).listener(&tls));
    let _ringway = launch
        .args("--access-log access.log --log-format json")
        .start();

    let options = "-sS --noproxy * --cacert ca.pem --cert alice.pem --key alice.key --tls13-ciphers TLS_AES_128_GCM_SHA256";
    let answer = lab.run(
        "curl",
        &format!("{options} --connect-to ::{FRONT} https://web.test/"),
    );
    assert_eq!(answer.success(), "127.0.0.1 web.test");
    eventually("it is logged", || lab.read("access.log").ends_with('\n'));
    assert_fields(
        &serde_json::from_str(&lab.read("access.log")).unwrap(),
        json!({
            "server_name": "web.test",
            "tls_version": "TLSv1.3",
            "tls_cipher": "TLS_AES_128_GCM_SHA256",
            "tls_alpn": "http/1.1",
            "tls_client_name": "alice",
        }),
    );
}

/// HAProxy 2.6 has no way to show the ALPN and SSL TLVs that it has read, but it does write them.
#[apply(both_engines)]
fn our_tlvs_are_those_of_haproxy_and_replace_claimed_ones(lab: &Lab) {
    let ca = Ca::new(lab, "ca");
    ca.issue("web", &["web.test"]);
    ca.issue("alice", &[]);
    lab.write("both.pem", lab.read("web.pem") + &lab.read("web.key"));
    let backend = Backend::new();
    let rival = unused();
    let _haproxy = haproxy(
        lab,
        rival,
        &format!(
            "listen rival\n bind {rival} accept-proxy ssl crt both.pem alpn h2 ca-file ca.pem verify required\n \
             server one {backend} send-proxy-v2-ssl-cn proxy-v2-options authority,ssl-cipher"
        ),
    );
    let tls = "tls = { cert = 'both.pem', alpn = 'h2', client_ca = 'ca.pem' }";
    let _ringway = lab.start(Service::tcp([&backend]).listener(&format!(
        "{tls}\nsend_proxy = 'v2'\naccept_proxy_from = '127.0.0.1'"
    )));

    let bare = header::v2(addr("192.0.2.1:1"), addr("192.0.2.2:443"));
    let pass = |front, claimed: &[u8]| {
        let mut config = ca.client(&TLS13, Some("alice"));
        config.alpn_protocols = vec!["h2".into()];
        let conn = Conn::open(front);
        conn.send(claimed);
        let _client = Tls::connect(conn, &config, "web.test").unwrap();
        header::read_v2(&backend.accept())
    };
    let theirs = pass(rival, &bare);
    assert_eq!(
        pass(FRONT, &bare).escape_ascii().to_string(),
        theirs.escape_ascii().to_string()
    );

    let kept = header::with_tlv(&bare, 0xea, b"cloud id");
    let forged = header::with_tlv(
        &header::with_tlv(&kept, 0x02, b"admin.test"),
        0x20,
        &[7, 0, 0, 0, 0],
    );
    assert_eq!(
        pass(FRONT, &forged)[16..],
        [&kept[16..], &theirs[bare.len()..]].concat()
    );
}
