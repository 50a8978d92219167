//! Whose certificates are accepted and for how long, and which of ours a client gets.

use std::io::{Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use ringway_tests::tls::{Ca, TLS12, TLS13, Tls, pair};
use ringway_tests::*;

const NAME: &str = "web.site.test";
/// Long enough for a few handshakes on a busy machine.
const LIFETIME: Duration = secs(6);

fn authority(lab: &Lab) -> Ca<'_> {
    let ca = Ca::new(lab, "ca");
    ca.issue("web", &[NAME]);
    ca
}

fn guarded(backend: &Server, client_ca: &str) -> Service {
    let tls = format!("tls = {{ {}, client_ca = '{client_ca}' }}", pair("web"));
    Service::tcp([backend]).listener(&tls)
}

/// Connects, and returns the connection if the backend's greeting came through it.
fn visit(config: &rustls::ClientConfig) -> Option<Tls> {
    let mut client = Tls::connect(Conn::open(FRONT), config, NAME).ok()?;
    client.read_exact(&mut [0]).ok()?;
    Some(client)
}

/// What `openssl s_client` prints until the connection ends.
fn s_client(lab: &Lab, options: &str) -> String {
    let arguments = format!("s_client -connect {FRONT} -ign_eof {options}");
    lab.run("openssl", &arguments).stdout
}

/// Starts a server that sends one word and closes.
fn greeter() -> Server {
    Server::serve(unused(), |conn| conn.io().write_all(b"welcome\n"))
}

fn sleep_past_lifetime(issued: Instant) {
    thread::sleep((LIFETIME + secs(1)).saturating_sub(issued.elapsed()));
}

#[apply(one_engine)]
fn a_client_cannot_resume_once_its_certificate_has_expired(lab: &Lab) {
    let ca = authority(lab);
    let backend = greeter();
    let ringway = lab.start(guarded(&backend, "ca.pem"));
    ca.issue("renewed", &[]);
    ca.issue_until("brief", "client.test", LIFETIME.as_secs() as i64);
    let issued = Instant::now();
    let configs = [&TLS12, &TLS13].map(|version| ca.client(version, Some("brief")));
    for config in &configs {
        assert!(!visit(config).unwrap().was_resumed());
        assert!(visit(config).unwrap().was_resumed());
    }
    let by_id = "-tls1_2 -no_ticket -cert brief.pem -key brief.key";
    assert!(s_client(lab, &format!("{by_id} -sess_out id")).contains("welcome"));
    assert!(s_client(lab, &format!("{by_id} -sess_in id")).contains("Reused"));

    sleep_past_lifetime(issued);
    assert!(configs.iter().all(|config| visit(config).is_none()));
    assert!(!s_client(lab, &format!("{by_id} -sess_in id")).contains("welcome"));
    ringway.expect_errors("tls_client_certificate", 3);
    let renewed = by_id.replace("brief", "renewed");
    assert!(s_client(lab, &format!("{renewed} -sess_in id")).contains("welcome"));
}

#[apply(one_engine)]
fn a_backend_is_verified_again_once_its_certificate_has_expired(lab: &Lab) {
    let ca = authority(lab);
    let backend = Backend::new();
    let tls = format!("tls = {{ ca = 'ca.pem', server_name = '{NAME}' }}");
    let _ringway = lab.start(Service::tcp([&backend]).pool(&tls));
    ca.issue_until("brief", NAME, LIFETIME.as_secs() as i64);
    let issued = Instant::now();
    let expiring = ca.server(&TLS13, "brief", false);
    let was_resumed = |config| {
        let client = Conn::open(FRONT);
        let mut server = Tls::accept(backend.accept(), config).ok()?;
        server.send("tickets come before this");
        client.expect("tickets come before this");
        Some(server.was_resumed())
    };
    assert_eq!(was_resumed(&expiring), Some(false));
    assert_eq!(was_resumed(&expiring), Some(true));

    sleep_past_lifetime(issued);
    assert_eq!(was_resumed(&expiring), None);
    let mut renewed = ca.server(&TLS13, "web", false);
    renewed.session_storage = expiring.session_storage.clone();
    assert_eq!(was_resumed(&renewed), Some(false));
    assert_eq!(was_resumed(&renewed), Some(true));
}

#[apply(one_engine)]
fn client_ca_may_be_the_clients_own_certificate(lab: &Lab) {
    let ca = authority(lab);
    let backend = greeter();
    Ca::new(lab, "pinned").intermediate("its_ca");
    Ca::new(lab, "stranger");
    let ringway = lab.start(guarded(&backend, "pinned.pem"));
    for version in [&TLS12, &TLS13] {
        assert!(visit(&ca.client(version, Some("pinned"))).is_some());
        for other in [Some("stranger"), Some("its_ca"), None] {
            assert!(visit(&ca.client(version, other)).is_none(), "{other:?}");
        }
    }
    ringway.expect_errors("tls_client_certificate", 6);
}

#[apply(one_engine)]
fn a_reload_reads_the_systems_store_again(lab: &Lab) {
    let ca = authority(lab);
    let backend = Backend::new();
    Ca::new(lab, "other");
    let store = lab.write("store.pem", lab.read("other.pem"));
    let service = Service::tcp([&backend]).pool(&format!("tls = {{ server_name = '{NAME}' }}"));
    let ringway = lab.launch(&service).env("SSL_CERT_FILE", store).start();
    let config = ca.server(&TLS13, "web", false);
    let is_trusted = || {
        let _client = Conn::open(FRONT);
        Tls::accept(backend.accept(), &config).is_ok()
    };
    assert!(!is_trusted());
    lab.write("store.pem", lab.read("other.pem") + &lab.read("ca.pem"));
    ringway.reload(&service);
    assert!(is_trusted());
    lab.write("store.pem", lab.read("other.pem"));
    ringway.reload(&service);
    assert!(!is_trusted());
}

#[apply(one_engine)]
fn a_valid_certificate_beats_an_expired_one(lab: &Lab) {
    let ca = authority(lab);
    let backend = greeter();
    ca.issue("wild", &["*.site.test"]);
    ca.issue_until("old", NAME, -3600);
    ca.renew("old", "same_key", NAME);
    lab.write("both.pem", lab.read("old.pem") + &lab.read("same_key.pem"));
    let serving = |entries: &[String]| {
        Service::tcp([&backend]).listener(&format!("tls = [{{ {} }}]", entries.join(" }, { ")))
    };
    let ringway = lab.start(serving(&[pair("web")]));
    for (entries, served) in [
        (vec![pair("old"), pair("web")], "web"),
        (vec![pair("old"), pair("wild")], "wild"),
        (
            vec!["cert = 'both.pem', key = 'old.key'".into()],
            "same_key",
        ),
    ] {
        ringway.reload(serving(&entries));
        let client = visit(&ca.client(&TLS13, None)).expect(served);
        assert_eq!(client.peer_certificate(), ca.chain(served)[0]);
    }
    ringway.reload(serving(&[pair("old"), pair("web")]));
    assert!(s_client(lab, "-noservername").contains("subject=CN = web"));

    // The wildcard entry would admit the clients that the name's own entry refuses.
    let guarded = pair("old") + ", client_ca = 'ca.pem'";
    ringway.reload(serving(&[guarded, pair("wild")]));
    assert!(!s_client(lab, &format!("-servername {NAME}")).contains("welcome"));
}

#[apply(both_engines)]
fn a_server_name_that_is_no_dns_name_gets_the_default_certificate(lab: &Lab) {
    let ca = authority(lab);
    let backend = greeter();
    ca.issue("client", &[]);
    ca.issue("second", &["a.test"]);
    let tls = format!(
        "tls = [{{ {}, client_ca = 'ca.pem' }}, {{ {} }}]",
        pair("web"),
        pair("second")
    );
    let _ringway = lab.start(Service::tcp([&backend]).listener(&tls));
    // With X448 first, the client's key share is of no use, and it must send a second hello.
    let long = format!("-max_send_frag 512 -alpn {0},{0},{0}", "p".repeat(200));
    for options in ["-tls1_2", "-tls1_3", "-groups X448:P-256", &long] {
        for name in ["a.test:7000", "[a.test]", "[::1]:7000", "-a..test", "a.123"] {
            let options = format!("{options} -servername {name}");
            let said = s_client(lab, &format!("{options} -cert client.pem -key client.key"));
            assert!(said.contains("welcome"), "{options}: {said}");
            assert!(said.contains("subject=CN = web"), "{options}: {said}");
        }
        let anonymous = s_client(lab, &format!("{options} -servername a.test:7000"));
        assert!(!anonymous.contains("welcome"));
    }
}

#[apply(one_engine)]
fn trusted_certificate_blocks_are_read_with_their_settings(lab: &Lab) {
    let ca = authority(lab);
    let backend = greeter();
    ca.issue("client", &[]);
    let convert = |settings: &str| {
        let arguments = format!("x509 -in ca.pem -trustout {settings} -out trusted.pem");
        lab.run("openssl", &arguments).success();
    };
    let service = guarded(&backend, "trusted.pem");
    let ringway = lab.start(guarded(&backend, "web.pem"));
    for settings in [
        "",
        "-setalias ours",
        "-addtrust clientAuth -addreject serverAuth",
    ] {
        convert(settings);
        ringway.reload(&service);
        assert!(visit(&ca.client(&TLS13, Some("client"))).is_some());
    }
    for settings in ["-addreject clientAuth", "-addtrust serverAuth"] {
        convert(settings);
        lab.check(service.to_string())
            .failure(2, &["trust settings", "openssl x509"]);
    }
    let dialling = Service::tcp([&backend]).pool("tls = { ca = 'trusted.pem' }");
    lab.check(dialling.to_string()).success();
}

#[apply(one_engine)]
fn a_file_in_another_format_gets_the_command_that_converts_it(lab: &Lab) {
    authority(lab);
    for (command, hint) in [
        (
            "crl2pkcs7 -nocrl -certfile ca.pem",
            "pkcs7 -print_certs -in ",
        ),
        (
            "crl2pkcs7 -nocrl -certfile ca.pem -outform DER",
            "-inform DER",
        ),
        (
            "pkcs12 -export -in web.pem -inkey web.key -passout pass:x",
            "openssl pkcs12",
        ),
        ("req -new -key web.key -subj /CN=web", "signing request"),
    ] {
        lab.run("openssl", &format!("{command} -out other"))
            .success();
        let service = Service::tcp([unused()]).pool("tls = { ca = 'other' }");
        lab.check(service.to_string()).failure(2, &[hint]);
    }
}
