//! What a replica learns from the Service proxy of the node that it runs on.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use ringway_host::blocking::BlockingPool;
use ringway_host::process::LocalAddresses;
use ringway_host::{Transport, conntrack};
use ringway_kube::NODE_HEALTH_PORT;
use ringway_kube::edge::objects::EdgeNode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

const READY_POLL_INTERVAL: Duration = Duration::from_millis(25);
const HEALTH_PORT_POLL_INTERVAL: Duration = Duration::from_secs(2);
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

/// Waits until a `healthCheckNodePort` passes, which shows that the Service proxy has the pod.
pub(super) async fn until_ready(health_check: SocketAddr) {
    let passes = async || -> io::Result<bool> {
        let mut stream = TcpStream::connect(health_check).await?;
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await?;
        let mut start = [0; b"HTTP/1.0 200".len()];
        stream.read_exact(&mut start).await?;
        Ok(start.ends_with(b" 200"))
    };
    while !passes().await.unwrap_or(false) {
        sleep(READY_POLL_INTERVAL).await;
    }
}

/// Keeps reporting whether the Service proxy's health port is on loopback, and not on `node_ip`.
pub(super) async fn watch_health_port(node_ip: IpAddr, is_on_loopback: watch::Sender<bool>) {
    let connect = async |ip: IpAddr| {
        let connecting = TcpStream::connect((ip, NODE_HEALTH_PORT));
        let result = timeout(HEALTH_PORT_POLL_INTERVAL, connecting).await.ok()?;
        Some(result.map(drop).map_err(|error| error.kind()))
    };
    loop {
        // While the Service proxy restarts, neither answers, and the last result stands.
        let found = match connect(node_ip).await {
            Some(Ok(())) => Some(false),
            Some(Err(ErrorKind::ConnectionRefused)) => {
                (connect(Ipv4Addr::LOCALHOST.into()).await == Some(Ok(()))).then_some(true)
            }
            _ => None,
        };
        if let Some(found) = found {
            is_on_loopback.send_if_modified(|known| std::mem::replace(known, found) != found);
        }
        sleep(HEALTH_PORT_POLL_INTERVAL).await;
    }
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
