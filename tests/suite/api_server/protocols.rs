//! The kernel path for each protocol, SCTP included. The API server is the fake, so that
//! `tests/kernels` can run this on each kernel. That script sets `LAB_SCTP`, since its kernels have
//! SCTP sockets and many others do not.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::{env, thread};

use ringway_tests::kube::*;
use ringway_tests::*;
use socket2::{Domain, Socket, Type};

use super::fake::{NODES, Node, SERVICES, SLICES};

const CLUSTER_IPS: [&str; 2] = ["10.96.0.7", "fd00:96::7"];
const NODE_PORT: u16 = 30_007;
const SCTP_TARGET: u16 = 3868;

fn scenarios() -> Vec<String> {
    let sctp = env::var_os("LAB_SCTP").map(|_| "sctp");
    let names = ["tcp_and_udp"].into_iter().chain(sctp);
    names.map(String::from).collect()
}

#[apply(one_engine)]
#[scenarios(scenarios)]
fn a_firewalled_node_carries(lab: &Lab) {
    let fake = Node::build(lab);
    let node = lab.host();
    node.sysctl("net.ipv6.conf.all.forwarding", "1");
    let (client, front) = node.add_neighbour();
    let (pod, back) = node.add_neighbour();
    node.nft(
        "table inet wall { chain input { type filter hook input priority 0; policy drop; \
         ct state established,related accept; iif lo accept; meta l4proto 58 accept; }; }",
    );
    put_objects(&fake, front.near, back.far);
    let ringway = fake.ringway().start();
    let fronts = |port| {
        let cluster_ips = CLUSTER_IPS.map(|text| SocketAddr::new(ip(text), port));
        [
            cluster_ips,
            front.near.map(|ip| SocketAddr::new(ip, NODE_PORT)),
        ]
        .concat()
    };

    lab.scenario("tcp_and_udp", || {
        let _servers = back
            .far
            .map(|ip| serve_as_pod(&pod, "a".into(), SocketAddr::new(ip, 8080)));
        for protocol in Protocol::BOTH {
            for front in fronts(80) {
                eventually_eq("the pod", || call(&client, protocol, front), "a:node");
            }
            for &front in &fronts(81)[..2] {
                eventually_eq("no port", || call(&client, protocol, front), "refused");
            }
        }
        assert!(ringway.metric("ringway_bytes_total{listener=default/all:udp}") > 0);
    });
    lab.scenario("sctp", || {
        for ip in back.far {
            echo_sctp(&pod, SocketAddr::new(ip, SCTP_TARGET));
        }
        for front in fronts(80) {
            let mut socket = client.enter(|| sctp_socket(front));
            socket.connect(&front.into()).unwrap();
            socket.write_all(b"hello").unwrap();
            let mut answer = [0; 5];
            socket.read_exact(&mut answer).unwrap();
            assert_eq!(&answer, b"hello");
        }
        assert_eq!(
            ringway.metric("ringway_connections_total{listener=default/all:sctp}"),
            1
        );
        assert!(
            ringway
                .admin("status")
                .success()
                .contains("sctp://10.96.0.7:80")
        );
    });
}

/// Makes the Node, and a Service with a port of each protocol.
fn put_objects(fake: &Node<'_>, node_ips: [IpAddr; 2], pod_ips: [IpAddr; 2]) {
    let ports = |numbers: [u16; 3]| {
        let ports = ["TCP", "UDP", "SCTP"].into_iter().zip(numbers);
        Value::from_iter(ports.map(|(protocol, port)| {
            json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": port, "nodePort": NODE_PORT})
        }))
    };
    let service = json!({
        "metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "ringway"}},
        "spec": {"type": "NodePort", "clusterIPs": CLUSTER_IPS, "ports": ports([80; 3])},
    });
    fake.put(SERVICES, "all", service);
    for (kind, ip) in ["IPv4", "IPv6"].into_iter().zip(pod_ips) {
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "all"}},
            "addressType": kind,
            "ports": ports([8080, 8080, SCTP_TARGET]),
            "endpoints": [{"addresses": [ip], "nodeName": NODE}],
        });
        fake.put(SLICES, kind, slice);
    }
    let node = json!({
        "spec": {"podCIDRs": Network::POD_NETWORKS},
        "status": {"addresses": node_ips.map(|ip| json!({"type": "InternalIP", "address": ip}))},
    });
    fake.put(NODES, NODE, node);
}

fn sctp_socket(address: SocketAddr) -> Socket {
    let domain = Domain::for_address(address);
    let socket = Socket::new(domain, Type::STREAM, Some(socket2::Protocol::SCTP)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.set_write_timeout(Some(TIMEOUT)).unwrap();
    socket
}

fn echo_sctp(host: &Host, address: SocketAddr) {
    let listener = host.enter(|| sctp_socket(address));
    listener.bind(&address.into()).unwrap();
    listener.listen(8).unwrap();
    thread::spawn(move || {
        while let Ok((socket, _)) = listener.accept() {
            _ = std::io::copy(&mut &socket, &mut &socket);
        }
    });
}
