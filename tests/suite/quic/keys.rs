//! What `ringway check` says of `quic` beside other keys.

use ringway_tests::*;

#[apply(one_engine)]
fn a_key_that_cannot_work_is_refused_or_draws_a_warning(lab: &Lab) {
    let backend = ["127.0.0.1:18001"];
    let named = |service: Service| service.listener("sni = { 'a.test' = 'main' }");
    let quic = |keys| {
        named(Service::udp(backend))
            .listener("quic = true")
            .listener(keys)
    };
    for (service, code, words) in [
        (
            Service::udp(backend).listener("quic = true"),
            0,
            "without `sni`",
        ),
        (
            named(Service::tcp(backend)).listener("quic = true"),
            0,
            "udp:// address",
        ),
        (named(Service::tcp_and_udp(backend)), 0, "set `quic = true`"),
        (quic("offload = 'auto'"), 0, "`quic` reads every datagram"),
        (named(Service::udp(backend)), 2, "set `quic = true`"),
        (quic("udp_replies = 1"), 2, "udp_replies"),
        (quic("udp_requests = 1"), 2, "udp_requests"),
        (quic("udp_reply_ports = 'any'"), 2, "udp_reply_ports"),
        (
            quic("mode = 'direct_return'").on("192.0.2.1:18001"),
            2,
            "only passes packets on",
        ),
    ] {
        lab.check(service.to_string()).failure(code, &[words]);
    }
    let sound = quic("handshake_timeout = '1s'").to_string();
    assert_eq!(lab.check(sound).failure(0, &[]), "");
    let circular = super::config("", &[FRONT], addr(backend[0]));
    lab.check(circular).failure(2, &["loop"]);
}
