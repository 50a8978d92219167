//! Backends that reply from another port, as TFTP servers do.

use std::net::SocketAddr;

use ringway_tests::peers::dnsmasq;
use ringway_tests::*;

const ANY: &str = "udp_reply_ports = 'any'";

#[apply(both_engines)]
fn requests_follow_the_last_reply_of_the_backends_host(lab: &Lab) {
    for address in [unused(), unused6()] {
        let backend = Udp::at(address);
        let mut old = lab.start(Service::udp([&backend]).listener(ANY));
        let client = Udp::client(FRONT.ip());
        let flow = client.reach(FRONT, &backend);
        let transfer = Udp::client(address.ip());
        if address.is_ipv4() {
            Udp::client(ip("127.0.0.9")).send(flow, "from another host");
        }
        transfer.send(flow, "data");
        assert_eq!(client.expect("data"), FRONT);
        assert_eq!(client.reach(FRONT, &transfer), flow);

        let new = lab.take_over(&mut old);
        assert_eq!(client.reach(FRONT, &transfer), flow);
        drop(transfer);
        eventually("a request reaches the backend's own port again", || {
            client.send(FRONT, "next");
            backend
                .receive_within(millis(100))
                .is_some_and(|(_, from)| from == flow)
        });
        assert_eq!(new.metric("ringway_backend_errors_total"), 0);
    }
}

#[apply(both_engines)]
fn by_default_only_the_backends_own_port_is_heard(lab: &Lab) {
    let backend = Udp::backend();
    let _ringway = lab.start(Service::udp([&backend]));
    let client = Udp::client(FRONT.ip());
    let flow = client.reach(FRONT, &backend);
    Udp::client(FRONT.ip()).send(flow, "from another port");
    backend.send(flow, "reply");
    client.expect("reply");
}

#[apply(both_engines)]
fn curl_fetches_a_file_from_dnsmasq_by_tftp(lab: &Lab) {
    lab.needs_root();
    lab.host();
    let contents = noise(0, 100 * KIB);
    lab.write("tftp/image", contents);
    let options = format!("--enable-tftp --tftp-root={}", lab.path("tftp").display());
    let _server = dnsmasq(lab, unused(), &options);
    let _ringway = lab.start(Service::udp([SocketAddr::new(FRONT.ip(), 69)]).listener(ANY));
    lab.run(
        "curl",
        &format!("--silent --show-error --output fetched tftp://{FRONT}/image"),
    )
    .success();
    assert!(std::fs::read(lab.path("fetched")).unwrap() == contents);
}
