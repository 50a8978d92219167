//! Every release takes over from every earlier one.
//!
//! A sample holds the offers of a real process of that release, and must never be edited. The
//! descriptors and the unsent bytes that came with them are made anew here.

mod recording;

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};

use ringway_tests::handover::{Frame, Wire};
use ringway_tests::*;
use rustix::event::{EventfdFlags, eventfd};
use socket2::SockRef;

const VERSION_1: &str = include_str!("../../samples/handover-v1.jsonl");
const VERSION_1_OF_A_NODE: &str = include_str!("../../samples/handover-v1-node.jsonl");

const CONFIG: &str = "
[listener.main]
listen = ['tcp://127.0.0.1:18000', 'udp://127.0.0.1:18000']
pool = 'main'
accept_proxy_from = '127.0.0.2/32'
handshake_timeout = '1m'
idle_timeout = '1h'
max_connections_per_client = 100
[pool.main]
backends = ['app.test:17991', '127.0.0.1:17992', '127.0.0.1:17993']
slow_start = '1m'

[listener.checked]
listen = 'tcp://127.0.0.1:18001'
pool = 'checked'
[pool.checked]
backends = ['127.0.0.1:17994']
health = { kind = 'tcp', interval = '1h' }

[listener.named]
listen = 'tcp://127.0.0.1:18002'
sni = { 'app.test' = 'limited', 'other.test' = 'found' }
[listener.queue]
listen = 'tcp://127.0.0.1:18003'
pool = 'limited'
[pool.limited]
backends = ['127.0.0.1:17995', { address = '127.0.0.1:17991', max_connections = 1 }]
balance = 'first'
failback = false
queue_timeout = '1m'
passive_health = { fall = 1, duration = '1h' }
[pool.found]
backends = ['srv://_app._tcp.test']
";
const BACKEND: &str = "127.0.0.1:17991";
const CHECKED: &str = "127.0.0.1:17994";

/// The clients of the standalone sample. The first has a PROXY header, and is owed bytes both ways.
const CLAIMED: &str = "127.0.0.2:17980";
const HALF_CLOSED: &str = "127.0.0.1:17981";
/// The client whose backend has reset it, behind bytes that are still owed.
const RESET: &str = "127.0.0.1:17982";
const NAMED: &str = "127.0.0.1:17983";
const QUEUED: &str = "127.0.0.1:17984";
/// The client whose PROXY header comes after the commit.
const LATE: &str = "127.0.0.2:17985";
const UDP_CLIENT: &str = "127.0.0.1:17986";

#[apply(both_engines)]
fn it_takes_over_from_version_1(lab: &Lab) {
    peers::own_resolver(lab);
    let backend = Backend::at(addr(BACKEND));
    let (udp_backend, udp_client) = (Udp::at(backend.addr), Udp::at(addr(UDP_CLIENT)));
    let _checked = Server::echo_at(addr(CHECKED));
    let (ringway, mut peers) = replay(lab, CONFIG, VERSION_1);
    ringway.expect_log(&["took over 6 connections and 1 UDP flow"]);
    let mut take = |client: &str| peers.connections.remove(client).unwrap();

    let listed = ringway.admin_json("connections --client 198.51.100.7");
    let expected = json!({"destination": "203.0.113.10:443", "backend_address": BACKEND});
    assert_fields(&listed["connections"], json!([expected]));
    let claimed = take(CLAIMED);
    assert!(claimed.owed.iter().all(|bytes| !bytes.is_empty()));
    claimed.expect_owed();
    claimed.client.stream_to(&claimed.server, MIB);

    let half = take(HALF_CLOSED);
    half.server.expect_eof();
    half.server.stream_to(&half.client, KIB);
    half.server.finish();
    half.client.expect_eof();

    let reset = take(RESET);
    reset.expect_owed();
    reset.server.reset();
    reset.client.expect_reset();

    let late = take(LATE);
    late.client.stream_to(&late.server, KIB);

    let (named, queued) = (take(NAMED), take(QUEUED));
    named.server.stream_to(&named.client, KIB);
    assert!(!backend.was_dialled());
    named.client.reset();
    queued.client.send("my turn");
    backend.accept().expect("my turn");

    assert_eq!(udp_client.reach(FRONT, &udp_backend), peers.flow_sources[0]);
    assert_eq!(udp_backend.reach(peers.flow_sources[0], &udp_client), FRONT);

    let states = Vec::from_iter(
        ringway
            .backends()
            .iter()
            .map(|found| found["state"].clone()),
    );
    assert_eq!(
        states,
        [
            "down", "draining", "ejected", "up", "up", "draining", "draining"
        ]
    );
    let (client, server) = backend.connect(FRONT);
    client.stream_to(&server, KIB);
}

/// The successor here has no cluster, so this shows that a node's offers are read, and no more.
#[apply(one_engine)]
fn it_reads_version_1_of_a_node(lab: &Lab) {
    lab.host();
    let backend = Server::echo();
    let (ringway, _) = replay(
        lab,
        &format!("instance = 'node'\n{}", Service::tcp([&backend])),
        VERSION_1_OF_A_NODE,
    );
    ringway.expect_log(&["took over"]);
    Conn::open(FRONT).ping();
}

/// The far ends of the sessions that a replay has handed over.
#[derive(Default)]
struct Peers {
    /// The connections, by the client's address in the sample.
    connections: HashMap<String, Ends>,
    flow_sources: Vec<SocketAddr>,
}

struct Ends {
    client: Conn,
    server: Conn,
    /// The bytes still owed to the client, and to the server.
    owed: [Vec<u8>; 2],
}

/// Replays `sample` to a new process with this configuration, acting as its predecessor.
fn replay<'lab>(lab: &'lab Lab, config: &str, sample: &str) -> (Ringway<'lab>, Peers) {
    let admin = UnixListener::bind(lab.path("admin.sock")).unwrap();
    let ringway = lab.launch(config).args("--takeover").spawn();
    let wire = Wire::accept(&admin);
    let formats = wire.receive_line()["takeover"]["formats"].clone();
    assert!(formats.as_array().unwrap().contains(&json!(1)));
    wire.send_line(&json!({"Ok": null}));
    let mut peers = Peers::default();
    for message in offers(sample) {
        let mut frame = Frame {
            message,
            descriptors: Vec::new(),
            bytes: Vec::new(),
        };
        let step = frame.step().to_owned();
        match &*step {
            "terms" => {
                // A namespace, like a descriptor, does not outlive the run that was recorded.
                let namespace = std::fs::metadata("/proc/self/ns/net").unwrap().ino();
                frame.message["terms"]["network_namespace"] = namespace.into();
                frame.descriptors.push(any_descriptor());
            }
            "sockets" => {
                let roles = frame.message["sockets"].as_array().unwrap().iter();
                frame
                    .descriptors
                    .extend(roles.map(|role| socket_for(role, &admin)));
            }
            "connections" | "flows" => {
                for session in frame.message["sessions"].as_array().unwrap() {
                    peers.add(session, &mut frame.descriptors, &mut frame.bytes);
                }
            }
            _ => {}
        }
        wire.send(&frame).unwrap();
        match &*step {
            "terms" | "sockets" => {}
            "memory" => assert_eq!(wire.answer(), "ready"),
            _ => assert_eq!(wire.answer(), "taken"),
        }
    }
    (ringway, peers)
}

impl Peers {
    /// Makes the sockets and the unsent bytes that go with a session's record.
    fn add(&mut self, session: &Value, descriptors: &mut Vec<OwnedFd>, bytes: &mut Vec<u8>) {
        let record = &session["record"];
        if record["kind"]["flow"].is_object() {
            let flow = UdpSocket::bind("127.0.0.1:0").unwrap();
            flow.connect(record["backend"]["address"].as_str().unwrap())
                .unwrap();
            self.flow_sources.push(flow.local_addr().unwrap());
            return descriptors.push(nonblocking(flow));
        }
        let middle = Backend::new();
        let [client, server] = ["client", "backend"].map(|side| {
            let (far, near) = middle.connect(middle.addr);
            let state = &record["kind"]["connection"][side];
            if state["has_ended"] == true && state["aborted"] == false {
                far.finish();
            }
            if state["output"] == "shut" {
                near.finish();
            }
            if side == "client" || !record["backend"].is_null() {
                descriptors.push(nonblocking(near.io().try_clone().unwrap()));
            }
            far
        });
        client.pair_with(&server);
        let owed = [0, 1].map(|side| {
            let len = session["unsent"][side].as_u64().unwrap() as usize;
            Vec::from_iter(noise(side, 64 * KIB - 1).iter().copied().cycle().take(len))
        });
        bytes.extend(owed.concat());
        let peer = record["peer"].as_str().unwrap().to_owned();
        self.connections.insert(
            peer,
            Ends {
                client,
                server,
                owed,
            },
        );
    }
}

impl Ends {
    #[track_caller]
    fn expect_owed(&self) {
        for (end, owed) in [&self.client, &self.server].into_iter().zip(&self.owed) {
            assert!(end.read(owed.len()) == *owed);
        }
    }
}

fn offers(sample: &str) -> Vec<Value> {
    sample
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// The socket that the old process would have for this role.
fn socket_for(role: &Value, admin: &UnixListener) -> OwnedFd {
    if let Some(port) = role["listener"]["port"].as_u64() {
        let address = SocketAddr::new(FRONT.ip(), port as u16);
        if role["listener"]["protocol"] == "tcp" {
            return nonblocking(TcpListener::bind(address).unwrap());
        }
        return nonblocking(UdpSocket::bind(address).unwrap());
    }
    match role["http"]["address"].as_str() {
        Some(address) => nonblocking(TcpListener::bind(address).unwrap()),
        None if role == "admin" => nonblocking(admin.try_clone().unwrap()),
        None if role == "rival" => UnixStream::pair().unwrap().0.into(),
        None => any_descriptor(),
    }
}

fn nonblocking(socket: impl Into<OwnedFd>) -> OwnedFd {
    let socket = socket.into();
    SockRef::from(&socket).set_nonblocking(true).unwrap();
    socket
}

fn any_descriptor() -> OwnedFd {
    eventfd(0, EventfdFlags::CLOEXEC).unwrap()
}
