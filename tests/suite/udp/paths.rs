//! Flows on real links: lost fragments, changed addresses and clients that have left.

use std::net::SocketAddr;

use ringway_tests::*;
use rustix::thread::CapabilitySet;

#[apply(both_engines)]
fn a_lost_fragment_moves_no_flow_and_blames_no_backend(lab: &Lab) {
    let (far, link) = lab.host().add_neighbour();
    far.sysctl("net.ipv6.ip6frag_time", "1");
    far.nft(
        "table ip6 test { chain early { type filter hook prerouting priority -500; \
         frag frag-off != 0 drop; }; }",
    );
    let address = |port| SocketAddr::new(link.far[1], port);
    let [first, second] = [53, 54].map(|port| far.enter(|| Udp::at(address(port))));
    let ringway = lab.start(Service::udp([&first, &second]).pool("balance = 'first'"));
    let client = Udp::client(FRONT.ip());
    let source = client.reach(FRONT, &first);

    client.send(FRONT, noise(0, 3000));
    eventually("the backend's host reports the loss", || {
        let counters = lab.host().run("cat", "/proc/net/snmp6");
        let mut lines = counters.lines();
        lines.any(|line| line.starts_with("Icmp6InTimeExcds") && line.ends_with('1'))
    });
    for _ in 0..3 {
        assert_eq!(client.reach(FRONT, &first), source);
    }
    assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
}

#[apply(both_engines)]
fn a_busy_flow_outlives_a_change_of_the_hosts_address(lab: &Lab) {
    let host = lab.host();
    let (far, link) = host.add_neighbour();
    let device = &link.device;
    for (family, new, prefix) in [(0, "10.0.1.9", "24"), (1, "fd00:1::9", "64 nodad")] {
        let address = SocketAddr::new(link.far[family], 53);
        let backend = far.enter(|| UdpServer::named_at("backend", address));
        let ringway = lab.start(Service::udp([&backend]));
        let client = Udp::client(FRONT.ip());
        assert_eq!(client.ask(FRONT), "backend");

        let old = link.near[family];
        let length = &prefix[..2];
        ringway.while_stopped(|| {
            host.ip(&format!("address delete {old}/{length} dev {device}"));
            host.ip(&format!("address add {new}/{prefix} dev {device}"));
        });
        eventually("the flow is answered again", || {
            client.try_ask(FRONT, millis(100)).is_some()
        });
        assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
    }
}

/// Datagrams that wait for ARP count against the listener's send buffer until it gives up.
#[apply(both_engines)]
fn clients_that_have_left_the_link_cost_a_live_one_no_reply(lab: &Lab) {
    let host = lab.host();
    let (far, link) = host.add_neighbour();
    let device = &link.device;
    for (family, prefix, length) in [(0, "10.0.1.", "24"), (1, "fd00:1::", "64 nodad")] {
        // Whatever the machine's limit on a send buffer is, these neighbours can fill it.
        // Linux 5.10 hides the sysctls for this from a user namespace.
        let table = ["arp_cache", "ndisc_cache"][family];
        host.ip(&format!(
            "ntable change name {table} dev {device} queue 8192 retrans 60000"
        ));
        let front = SocketAddr::new(link.near[family], PORT);
        let backend = Udp::backend();
        let service = Service::udp([&backend])
            .on(format!(":{PORT}"))
            .listener("shards = 1");
        let ringway = lab
            .launch(service)
            .without(CapabilitySet::NET_ADMIN)
            .start();
        let live = far.enter(|| Udp::client(link.far[family]));
        let to_live = live.reach(front, &backend);
        let to_gone = [11, 12, 13].map(|n| {
            far.ip(&format!("address add {prefix}{n}/{length} dev {device}"));
            let gone = far.enter(|| Udp::client(ip(&format!("{prefix}{n}"))));
            let flow = gone.reach(front, &backend);
            far.ip(&format!(
                "address delete {prefix}{n}/{} dev {device}",
                &length[..2]
            ));
            host.ip(&format!("neighbour flush to {prefix}{n}"));
            flow
        });

        for _ in 0..150 {
            for flow in to_gone {
                backend.send(flow, noise(0, 40_000));
            }
            assert_eq!(backend.reach(to_live, &live), front);
        }
        assert_eq!(ringway.metric("ringway_backend_errors_total"), 0);
    }
}

#[apply(one_engine)]
fn the_log_and_doctor_say_when_buffers_are_smaller_than_we_asked_for(lab: &Lab) {
    // Older kernels show rmem_max and wmem_max only in the first network namespace, so a socket
    // finds the limits. The kernel reports twice what it granted.
    let socket = socket2::Socket::from(std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
    socket.set_recv_buffer_size(8 * MIB).unwrap();
    socket.set_send_buffer_size(8 * MIB).unwrap();
    let sizes = [socket.recv_buffer_size(), socket.send_buffer_size()];
    let is_small = sizes.into_iter().any(|size| size.unwrap() / 2 < 8 * MIB);
    let launch = lab.launch(Service::udp([unused()]));
    let ringway = launch.without(CapabilitySet::NET_ADMIN).start();
    let doctor = lab.ringway("doctor").without(CapabilitySet::NET_ADMIN);
    for text in [ringway.log(), doctor.finish().success()] {
        assert_eq!(
            text.contains("net.core.wmem_max=8388608"),
            is_small,
            "{text}"
        );
    }
}
