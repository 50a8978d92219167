//! What a replica learns from the Service proxy of the node that it runs on.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use ringway_host::blocking::BlockingPool;
use ringway_host::process::LocalAddresses;
use ringway_host::{Transport, conntrack};
use ringway_kube::NODE_HEALTH_PORT;
use ringway_kube::edge::objects::EdgeNode;
use ringway_kube::edge::plan::HealthPort;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

const READY_POLL_INTERVAL: Duration = Duration::from_millis(25);
const HEALTH_PORT_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A restart of the Service proxy, which leaves its rules in place, fails fewer polls than this.
const MAX_FAILED_POLLS: u8 = 4;
/// The time that the workers get to close a port.
const CLOSE_TIME: Duration = Duration::from_millis(200);

static DELETIONS: BlockingPool = BlockingPool::new("conntrack", 1);

/// Finds this host's Node: by its name, or else by one of its addresses.
pub(super) fn find(nodes: &BTreeMap<String, EdgeNode>, name: &str) -> Option<String> {
    if nodes.contains_key(name) {
        return Some(name.to_owned());
    }
    let local = LocalAddresses::now();
    let mut nodes = nodes.values().map(|it| &it.node);
    let own = nodes.find(|node| node.primary_addresses.iter().any(|&ip| local.contains(ip)));
    own.map(|node| node.name.clone())
}

/// A port of this node which shows that the Service proxy has a Service.
#[derive(Clone, Copy)]
pub(super) enum Probe {
    /// The `healthCheckNodePort`, which passes once the Service proxy has a pod here.
    HealthCheck(SocketAddr),
    /// A TCP NodePort, for a Service proxy that has no health port.
    NodePort(SocketAddr),
}

pub(super) async fn until_ready(probe: Probe) {
    let is_ready = async || match probe {
        Probe::HealthCheck(address) => passes(address).await.unwrap_or(false),
        Probe::NodePort(address) => {
            let connected = timeout(HEALTH_PORT_POLL_INTERVAL, TcpStream::connect(address));
            matches!(connected.await, Ok(Ok(_)))
        }
    };
    let began = Instant::now();
    while !is_ready().await {
        // A Service proxy that takes long is asked less often.
        sleep((began.elapsed() / 16).clamp(READY_POLL_INTERVAL, HEALTH_PORT_POLL_INTERVAL)).await;
    }
}

/// Keeps reporting where the Service proxy's health port is, and whether it passes.
pub(super) async fn watch_health_port(node_ip: IpAddr, report: watch::Sender<HealthPort>) {
    let ask = async |ip: IpAddr| passes((ip, NODE_HEALTH_PORT).into()).await.ok();
    let mut found = HealthPort::default();
    let mut failures = 0_u8;
    loop {
        // While the Service proxy restarts, neither answers, and the port's last place stands.
        let mut answer = ask(node_ip).await;
        if answer.is_some() {
            found.is_on_loopback = false;
        } else {
            answer = ask(Ipv4Addr::LOCALHOST.into()).await;
            found.is_on_loopback |= answer.is_some();
        }
        found.has_passed |= answer == Some(true);
        failures = if answer == Some(true) {
            0
        } else {
            failures.saturating_add(1)
        };
        found.is_overdue = failures >= MAX_FAILED_POLLS;
        found.is_silent = found.is_overdue || !found.has_passed;
        report.send_if_modified(|known| std::mem::replace(known, found) != found);
        sleep(HEALTH_PORT_POLL_INTERVAL).await;
    }
}

/// Asks for `/healthz`. Fails if there is no answer.
async fn passes(address: SocketAddr) -> io::Result<bool> {
    let ask = async {
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await?;
        let mut start = [0; b"HTTP/1.0 200".len()];
        stream.read_exact(&mut start).await?;
        Ok(start.ends_with(b" 200"))
    };
    timeout(HEALTH_PORT_POLL_INTERVAL, ask).await?
}

/// Deletes the conntrack entries of the UDP flows that we proxied on these addresses. A flow that
/// keeps sending would otherwise never be translated by the Service proxy.
pub(super) async fn release_flows(addresses: Vec<IpAddr>) {
    sleep(CLOSE_TIME).await;
    let is_ours = move |entry: &conntrack::Entry| {
        entry.server == entry.destination && addresses.contains(&entry.destination.ip())
    };
    let deleted = DELETIONS.run(move || conntrack::delete(Transport::Udp, is_ours));
    if let Ok(Err(error)) = deleted.await {
        warn!("UDP flows that were proxied get no answer until they pause: {error}");
    }
}
