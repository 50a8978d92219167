//! Packets that the programs must not pass on, or must not believe.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use ringway_tests::*;
use socket2::{Domain, Protocol, Socket, Type};

use super::network::*;

const SYN: u8 = 2;
const RST: u8 = 4;
const ACK: u8 = 16;

#[apply(both_engines)]
fn a_client_that_starts_anew_on_the_same_port_gets_a_new_connection(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config("send_proxy = 'v1'"));
    for family in FAMILIES {
        let from = SocketAddr::new(network.client_ip(family), 40_000);
        let connect = || {
            let client = network
                .client
                .enter(|| Conn::try_open(Some(from), network.front(family)));
            let pair = network.accept(family, client.unwrap());
            pair.server.expect(header::v1(from, network.front(family)));
            pair.chat_until_offloaded(&ringway);
            pair
        };
        let old = connect();
        // The client's host forgets the connection without a word, as in a reboot.
        network.client.nft("table inet mute { chain out { type filter hook output priority 0; meta l4proto tcp drop; }; }");
        old.client.reset();
        network.client.nft("delete table inet mute");
        connect().part();
        old.server.expect_reset();
    }
    assert_eq!(network.server.counter("TcpExtTCPSYNChallenge"), 0);
}

#[apply(one_engine)]
fn a_syn_and_a_blind_reset_end_nothing(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    for family in FAMILIES {
        let pair = network.offloaded(&ringway, family);
        let next = Segment::next_from(&network.client, &pair.client, &pair.server);
        for flags in [SYN, SYN | ACK, SYN | RST] {
            Segment { flags, ..next }.send(&network.client, b"PROXY UNKNOWN\r\n");
        }
        for offset in [1, 1000, 1 << 31] {
            let seq = next.seq.wrapping_add(offset);
            Segment {
                flags: RST,
                seq,
                ..next
            }
            .send(&network.client, b"");
        }
        pair.exchange(MIB);
        pair.part();
    }
    assert_eq!(network.server.counter("TcpExtTCPSYNChallenge"), 0);
    ringway.expect_clean_ends();
}

#[apply(one_engine)]
fn a_client_cannot_speak_as_the_backend(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    // The sockets of a UDP flow are guarded by the host's own reverse path filter.
    lab.host().nft("table inet test { chain in { type filter hook prerouting priority 0; meta l4proto udp fib saddr . iif oif missing drop; }; }");
    for family in FAMILIES {
        let pair = network.offloaded(&ringway, family);
        let flow = UdpPair::offloaded(&network, &ringway, family);
        let balancer = flow.ping(100);
        network
            .client
            .add_address(&network.back.far[family].to_string());

        let next = Segment::next_from(&network.server, &pair.server, &pair.client);
        next.send(&network.client, b"forged");
        Segment { flags: RST, ..next }.send(&network.client, b"");
        pair.client.expect_silence(millis(100));
        // The same segment passes from the backend's own host.
        next.send(&network.server, b"real");
        pair.client.expect("real");

        let forger = network.client.enter(|| Udp::at(flow.server.addr));
        forger.send(balancer, "forged");
        flow.client.expect_silence();
    }
}

#[apply(one_engine)]
fn a_blind_segment_draws_no_answer_from_the_balancer(lab: &Lab) {
    let network = Network::on_veth(lab);
    let ringway = lab.start(network.config(""));
    let pairs = FAMILIES.map(|family| network.offloaded(&ringway, family));
    lab.host()
        .ip(&format!("link set {} mtu 1300", network.back.device));
    for (pair, counter) in pairs
        .iter()
        .zip(["IcmpInDestUnreachs", "Icmp6InPktTooBigs"])
    {
        let next = Segment::next_from(&network.client, &pair.client, &pair.server);
        let seq = next.seq.wrapping_add(1 << 31);
        Segment { seq, ..next }.send(&network.client, &[0; 1400]);
        pair.chat();
        assert_eq!(network.client.counter(counter), 0);
        let next = Segment::next_from(&network.client, &pair.client, &pair.server);
        next.send(&network.client, &[0; 1400]);
        eventually_eq(counter, || network.client.counter(counter), 1);
    }
}

/// A TCP header without options.
#[derive(Clone, Copy)]
struct Segment {
    from: SocketAddr,
    to: SocketAddr,
    seq: u32,
    ack: u32,
    flags: u8,
}

impl Segment {
    /// Returns what `sender` would send next, by watching a byte that it gets from `other`.
    fn next_from(host: &Host, sender: &Conn, other: &Conn) -> Self {
        let (from, to) = (sender.local(), sender.peer());
        let watcher = raw_socket(host, from.ip());
        other.stream_to(sender, 1);
        let mut buffer = [0; 2048];
        loop {
            let len = (&watcher).read(&mut buffer).unwrap();
            // Only IPv4's raw sockets show the IP header.
            let segment = &buffer[if from.is_ipv4() { 20 } else { 0 }..len];
            let number = |at: usize| u32::from_be_bytes(*segment[at..].first_chunk().unwrap());
            let has_the_byte = segment.len() == 4 * usize::from(segment[12] >> 4) + 1;
            if has_the_byte {
                let (seq, ack) = (number(8), number(4).wrapping_add(1));
                return Self {
                    from,
                    to,
                    seq,
                    ack,
                    flags: ACK,
                };
            }
        }
    }

    fn send(self, host: &Host, payload: &[u8]) {
        let mut segment = [
            &self.from.port().to_be_bytes()[..],
            &self.to.port().to_be_bytes(),
            &self.seq.to_be_bytes(),
            &self.ack.to_be_bytes(),
            &[5 << 4, self.flags, 0xff, 0xff, 0, 0, 0, 0],
            payload,
        ]
        .concat();
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let [high, low] = (segment.len() as u16).to_be_bytes();
        let summed = [
            octets(self.from),
            octets(self.to),
            vec![0, 6, high, low],
            segment.clone(),
            vec![0],
        ]
        .concat();
        let words = summed.as_chunks().0.iter();
        let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
        segment[16..18].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
        let to = SocketAddr::new(self.to.ip(), 0);
        raw_socket(host, self.from.ip())
            .send_to(&segment, &to.into())
            .unwrap();
    }
}

fn raw_socket(host: &Host, ip: IpAddr) -> Socket {
    let address = SocketAddr::new(ip, 0);
    let open = || Socket::new(Domain::for_address(address), Type::RAW, Some(Protocol::TCP));
    let socket = host.enter(open).unwrap();
    socket.bind(&address.into()).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}
