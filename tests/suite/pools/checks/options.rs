//! The keys that say where, how and how often a backend is probed.

use ringway_tests::http::Endpoint;
use ringway_tests::peers::{certificate, nginx_http};
use ringway_tests::*;

use super::protocols::expect_verdicts;

#[apply(one_engine)]
fn another_address_is_probed(lab: &Lab) {
    let [own, other] = ["127.0.0.1:18001", "127.0.0.2:18001"].map(addr);
    let _server = Server::echo_at(other);
    expect_verdicts(
        lab,
        own,
        &[
            ("kind = 'tcp'", "refused"),
            ("address = '127.0.0.2'", "passes"),
            ("address = '127.0.0.2:18001'", "passes"),
            ("address = '127.0.0.2:18002'", "refused"),
        ],
    );
    let backend = format!("{{ address = '{own}', health_address = '127.0.0.2' }}");
    lab.start(Service::tcp([backend]).checked("address = '127.0.0.3'"))
        .expect_up(own);
}

#[apply(one_engine)]
fn steps_run_inside_tls_and_match_regular_expressions(lab: &Lab) {
    certificate(lab, "DNS:web.test");
    let [plain, secure] = [unused(), unused()];
    let _nginx = nginx_http(
        lab,
        secure,
        &format!(
            "server {{ listen {plain}; listen {secure} ssl; ssl_certificate cert.pem; \
         ssl_certificate_key key.pem; return 200 'lag 12'; }}"
        ),
    );
    let steps = r#"steps = [{ send = "GET / HTTP/1.0\r\n\r\n", expect_regex = '^HTTP/1\.. 2\d\d' }, { expect_regex = 'lag \d+' }]"#;
    expect_verdicts(
        lab,
        secure,
        &[
            (
                &format!("tls = true, ca = 'ca.pem', host = 'web.test', {steps}"),
                "passes",
            ),
            (&format!("tls = true, verify = false, {steps}"), "passes"),
            (
                &format!("tls = true, ca = 'ca.pem', host = 'other.test', {steps}"),
                "TLS",
            ),
            (steps, "400 Bad Request"),
        ],
    );
    expect_verdicts(
        lab,
        plain,
        &[
            (r"kind = 'http', expect_regex = '^lag \d\d$'", "passes"),
            (r"kind = 'http', expect_regex = '^lag \d$'", "lag 12"),
        ],
    );
    let encrypted = Service::tcp([plain]).pool("tls = { verify = false }");
    lab.start(encrypted.checked(&format!("tls = false, timeout = '20s', {steps}")))
        .expect_up(plain);
}

#[apply(one_engine)]
fn the_interval_follows_the_backends_state(lab: &Lab) {
    let at = unused();
    let backend = Endpoint::at(at, 503);
    let file = |keys: &str| {
        Service::tcp([at]).pool(&format!(
            "health = {{ kind = 'http', timeout = '20s', rise = 5, {keys} }}"
        ))
    };
    let ringway = lab.start(file(
        "interval = '1h', interval_down = '10ms', interval_changing = '20ms'",
    ));
    backend.expect_requests(5);
    backend.answer(200, "");
    ringway.expect_up(at);
    let passes = "ringway_backend_checks_total{result=pass}";
    throughout(millis(200), || assert_eq!(ringway.metric(passes), 5));

    backend.answer(503, "");
    ringway.reload(file("interval = '10ms', interval_down = '1h'"));
    ringway.expect_down(at);
    let probes = backend.requests().len();
    throughout(millis(200), || assert_eq!(backend.requests().len(), probes));
}
