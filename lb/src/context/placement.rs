//! Which listening socket, and so which worker, gets the packets of a session.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use dashmap::DashMap;
use foldhash::HashMap;

use crate::addr::{Host, ListenAddress, Protocol};
use crate::cow_table::Key;
use crate::record::{Kind, Record};
use crate::snapshot::{Port, Snapshot};

/// A client's address, and the local address that it sends to.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Endpoints {
    peer: SocketAddr,
    host: Host,
    port: u16,
}

/// Maps each unplaced flow to the worker that has it. A UDP flow is unplaced when its listening
/// socket has changed, so that its next datagram may reach any worker.
#[derive(Default)]
pub(crate) struct Unplaced {
    workers: DashMap<Endpoints, usize>,
    /// The number of entries. While it is 0, a datagram skips the map and its locks.
    len: AtomicUsize,
}

/// The ports of one snapshot by address. It keeps no socket open.
#[derive(Default)]
pub(super) struct PortIndex {
    pub(super) version: u64,
    keys: HashMap<ListenAddress, Key<Port>>,
}

/// The listening socket that will serve a session adopted from another process.
pub(super) struct Placement<'a> {
    pub(super) port: &'a Arc<Port>,
    pub(super) shard: usize,
    /// Whether `shard` is only a guess, because the flow began on another listening socket.
    pub(super) is_unplaced: bool,
}

impl Endpoints {
    pub(crate) fn new(peer: SocketAddr, local: SocketAddr) -> Self {
        Self {
            peer,
            host: Host::reached(local, peer),
            port: local.port(),
        }
    }

    /// The addresses whose sockets can get these packets, in the kernel's order of preference.
    pub(crate) fn receivers(self, protocol: Protocol) -> impl Iterator<Item = ListenAddress> {
        let wildcard: IpAddr = match self.peer {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let hosts = [self.host, Host::Ip(wildcard), Host::Any];
        hosts.into_iter().map(move |host| ListenAddress {
            protocol,
            host,
            port: self.port,
        })
    }
}

impl Unplaced {
    pub(crate) fn is_empty(&self) -> bool {
        self.len.load(SeqCst) == 0
    }

    pub(crate) fn insert(&self, endpoints: Endpoints, worker: usize) {
        self.len.fetch_add(1, SeqCst);
        if self.workers.insert(endpoints, worker).is_some() {
            self.len.fetch_sub(1, SeqCst);
        }
    }

    /// Removes the entry if it names `worker`.
    pub(crate) fn remove(&self, endpoints: Endpoints, worker: usize) {
        self.remove_if(endpoints, |owner| owner == worker);
    }

    /// Removes the entry if it names another worker, and returns that one.
    pub(crate) fn take_from_other(&self, endpoints: Endpoints, worker: usize) -> Option<usize> {
        self.remove_if(endpoints, |owner| owner != worker)
    }

    fn remove_if(&self, endpoints: Endpoints, test: impl Fn(usize) -> bool) -> Option<usize> {
        let (_, owner) = self.workers.remove_if(&endpoints, |_, &it| test(it))?;
        self.len.fetch_sub(1, SeqCst);
        Some(owner)
    }
}

impl PortIndex {
    pub(super) fn new(version: u64, snapshot: &Snapshot) -> Self {
        let ports = snapshot.ports.iter();
        let keys = ports.map(|(key, port)| (port.socket.address(), key));
        Self {
            version,
            keys: keys.collect(),
        }
    }

    pub(super) fn get<'a>(
        &self,
        snapshot: &'a Snapshot,
        address: ListenAddress,
    ) -> Option<&'a Arc<Port>> {
        snapshot.ports.get(*self.keys.get(&address)?)
    }

    /// Finds the listening socket for an adopted session. Returns `None` for a connection that
    /// already has a backend, or if no socket would receive the client's packets.
    pub(super) fn place<'a>(
        &self,
        snapshot: &'a Snapshot,
        record: &Record,
    ) -> Option<Placement<'a>> {
        let protocol = match record.kind {
            Kind::Connection(_) if record.backend.is_some() => return None,
            Kind::Connection(_) => Protocol::Tcp,
            Kind::Flow(_) | Kind::Requests(_) | Kind::Datagrams(_) => Protocol::Udp,
        };
        let shard = record.shard.as_ref();
        let recorded = shard.and_then(|shard| self.get(snapshot, shard.address.into()));
        let mut receivers = Endpoints::new(record.peer, record.local).receivers(protocol);
        let port = recorded
            .filter(|port| protocol == Protocol::Tcp || port.socket.is_tproxy())
            .or_else(|| receivers.find_map(|address| self.get(snapshot, address)))
            .or(recorded)?;
        let has_moved = !recorded.is_some_and(|recorded| Arc::ptr_eq(recorded, port));
        Some(Placement {
            port,
            shard: shard.map_or(0, |shard| shard.index) % port.socket.shards.len(),
            is_unplaced: matches!(&record.kind, Kind::Flow(flow) if has_moved || flow.is_unplaced),
        })
    }
}
