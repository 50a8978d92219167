//! Listening sockets.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use crate::io::{Fd, sys};

/// A bound address: one socket, or several that the kernel spreads clients over.
///
/// The address is released when the last `Arc` goes, which the workers hold until they have
/// [settled](crate::DataPlane::is_settled) on a snapshot without it.
pub struct ListenSocket {
    address: ListenAddress,
    sockets: Vec<Socket>,
    pub(crate) shards: Vec<Fd>,
    is_tproxy: bool,
    /// For captured UDP, a raw socket beside each shard.
    raw_reply_sockets: Vec<Socket>,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct ListenAddress {
    pub protocol: Protocol,
    pub host: Host,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Host {
    /// Every address of both families, or of IPv4 on a host without IPv6.
    Any,
    /// One address, which need not be on this host yet. `0.0.0.0` and `::` each cover one family.
    Ip(IpAddr),
    /// A link-local address, and the index of its interface.
    Scoped(Ipv6Addr, u32),
}

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    /// After a `kill -9` this can last some milliseconds, so try again briefly at start.
    #[error("{0} is in use; stop its owner or choose another address")]
    InUse(ListenAddress),
    #[error("{0} needs privilege; grant CAP_NET_BIND_SERVICE or choose a port from 1024 up")]
    Privileged(ListenAddress),
    #[error("{0} needs IPv6, which this host lacks; use an IPv4 address, or `:port` for any")]
    NoIpv6(ListenAddress),
    #[error("no descriptor is left for {0}; raise the limit (ulimit -n, or LimitNOFILE)")]
    NoDescriptors(ListenAddress),
    #[error("{0} is link-local, and needs the zone of an interface here, as in [fe80::1%eth0]")]
    NoZone(ListenAddress),
    #[error("cannot bind {0}: {1}")]
    Other(ListenAddress, io::Error),
}

impl ListenSocket {
    /// Binds `shards` sockets, refusing to share the address with another process.
    ///
    /// Set `reuse_port` only if a `ListenSocket` of this process [overlaps](ListenAddress::overlaps)
    /// the address. The two then live side by side, and the more specific one gets the clients.
    pub fn bind(
        address: ListenAddress,
        shards: NonZeroUsize,
        reuse_port: bool,
    ) -> Result<Self, BindError> {
        let mut bound = Self {
            address,
            sockets: Vec::new(),
            shards: Vec::new(),
            is_tproxy: false,
            raw_reply_sockets: Vec::new(),
        };
        for shard in 0..shards.get() {
            let explain = |error| BindError::new(address, error);
            let socket = open(bound.address, reuse_port || shard > 0).map_err(explain)?;
            let local = socket.local_addr().map_err(explain)?.as_socket();
            bound.address.port = local.map_or(address.port, |local| local.port());
            bound.shards.push(Fd(socket.as_raw_fd()));
            bound.sockets.push(socket);
        }
        Ok(bound)
    }

    /// Takes over the [`descriptors`](Self::descriptors) of another process's socket, in their order.
    pub fn inherit(mut address: ListenAddress, shards: Vec<OwnedFd>) -> io::Result<Self> {
        let sockets: Vec<Socket> = shards.into_iter().map(Socket::from).collect();
        let first = sockets.first().ok_or(io::ErrorKind::InvalidInput)?;
        let local = first.local_addr()?.as_socket();
        address.port = local.ok_or(io::ErrorKind::InvalidInput)?.port();
        Ok(Self {
            address,
            shards: sockets.iter().map(|found| Fd(found.as_raw_fd())).collect(),
            sockets,
            is_tproxy: false,
            raw_reply_sockets: Vec::new(),
        })
    }

    /// With the port that the kernel chose, if 0 was asked for.
    pub fn address(&self) -> ListenAddress {
        self.address
    }

    pub fn descriptors(&self) -> impl ExactSizeIterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(AsFd::as_fd)
    }

    /// Sets `SO_MARK`, which accepted connections inherit. Needs CAP_NET_ADMIN.
    pub fn set_mark(&self, mark: u32) -> io::Result<()> {
        (self.sockets.iter()).try_for_each(|socket| socket.set_mark(mark))
    }

    /// Lets `tproxy` hand it the clients of any address and port, who are then served by their
    /// [`Port::destinations`](crate::Port). All that it sends bears `mark`. It must be bound to one
    /// address, and needs CAP_NET_ADMIN; for UDP, CAP_NET_RAW too.
    pub fn capture(mut self, mark: u32) -> io::Result<Self> {
        let local = self.address.local();
        if self.address.protocol == Protocol::Udp {
            for socket in &self.sockets {
                sys::report_destinations(socket, local)?;
                self.raw_reply_sockets
                    .push(sys::open_raw_reply_socket(local.ip())?);
            }
        }
        for socket in self.sockets.iter().chain(&self.raw_reply_sockets) {
            match local {
                SocketAddr::V4(_) => socket.set_ip_transparent_v4(true)?,
                SocketAddr::V6(_) => socket.set_ip_transparent_v6(true)?,
            }
            socket.set_mark(mark)?;
        }
        self.is_tproxy = true;
        Ok(self)
    }

    pub(crate) fn is_tproxy(&self) -> bool {
        self.is_tproxy
    }

    /// The raw socket that answers for a shard.
    pub(crate) fn raw_reply(&self, shard: Fd) -> Option<Fd> {
        let mut pairs = self.raw_reply_sockets.iter().zip(&self.shards);
        pairs.find_map(|(raw_reply, &fd)| (fd == shard).then(|| Fd(raw_reply.as_raw_fd())))
    }

    #[cfg(test)]
    pub(crate) fn simulated(address: ListenAddress, fd: Fd) -> Self {
        Self {
            address,
            sockets: Vec::new(),
            shards: vec![fd],
            is_tproxy: false,
            raw_reply_sockets: Vec::new(),
        }
    }

    /// A worker that serves this shard, and the shard's descriptor.
    pub(crate) fn reader_of(&self, shard: usize, workers: usize) -> Option<(usize, Fd)> {
        let fd = *self.shards.get(shard)?;
        match self.is_shared_by(workers) {
            true => Some((shard, fd)),
            false => Some((self.owner_of(shard, workers), fd)),
        }
    }

    /// The shards that a worker serves, each with whether other workers serve it too.
    pub(crate) fn shards_of(&self, worker: usize, workers: usize) -> Vec<(Fd, bool)> {
        if self.is_shared_by(workers) {
            return vec![(self.shards[worker % self.shards.len()], true)];
        }
        let shards = self.shards.iter().enumerate();
        let ours = shards.filter(|&(shard, _)| self.owner_of(shard, workers) == worker);
        ours.map(|(_, &fd)| (fd, false)).collect()
    }

    fn is_shared_by(&self, workers: usize) -> bool {
        self.address.protocol == Protocol::Tcp && self.shards.len() < workers
    }

    /// A flow's datagrams must all meet one worker. Starting from the port spreads a range.
    fn owner_of(&self, shard: usize, workers: usize) -> usize {
        (usize::from(self.address.port) + shard) % workers
    }
}

impl ListenAddress {
    /// Whether every client of `other` would reach this address too.
    pub fn covers(self, other: Self) -> bool {
        self.host.covers(other.host) && self.protocol == other.protocol && self.port == other.port
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.covers(other) || other.covers(self)
    }

    /// The address that clients ask for; its IP is unspecified if there can be several.
    pub fn local(self) -> SocketAddr {
        match self.host {
            Host::Any => (Ipv6Addr::UNSPECIFIED, self.port).into(),
            Host::Ip(ip) => (ip, self.port).into(),
            Host::Scoped(ip, scope_id) => SocketAddrV6::new(ip, self.port, 0, scope_id).into(),
        }
    }
}

impl Host {
    /// `None` for every address.
    pub fn ip(self) -> Option<IpAddr> {
        match self {
            Self::Any => None,
            Self::Ip(ip) => Some(ip),
            Self::Scoped(ip, _) => Some(ip.into()),
        }
    }

    /// The interface of a link-local address, or 0.
    pub fn scope_id(self) -> u32 {
        match self {
            Self::Scoped(_, scope_id) => scope_id,
            Self::Any | Self::Ip(_) => 0,
        }
    }

    /// `scope_id` counts only for a link-local address.
    pub fn new(ip: IpAddr, scope_id: u32) -> Self {
        match ip {
            IpAddr::V6(ip) if scope_id != 0 && ip.is_unicast_link_local() => {
                Self::Scoped(ip, scope_id)
            }
            _ => Self::Ip(ip),
        }
    }

    /// Whether every client of `other` would reach this host too.
    pub fn covers(self, other: Self) -> bool {
        match (self.ip(), other.ip()) {
            (None, _) => true,
            (Some(ours), Some(theirs)) if ours.is_unspecified() => {
                ours.is_ipv4() == theirs.is_ipv4()
            }
            _ => self == other,
        }
    }

    /// The address that `peer` reached at `local`. A wildcard UDP socket reports `local` without a
    /// zone, so a link-local peer's zone stands in.
    pub fn reached(local: SocketAddr, peer: SocketAddr) -> Self {
        match scope_id(local) {
            0 => Self::new(local.ip(), scope_id(peer)),
            own => Self::new(local.ip(), own),
        }
    }
}

impl BindError {
    fn new(address: ListenAddress, error: io::Error) -> Self {
        let is_link_local =
            matches!(address.host.ip(), Some(IpAddr::V6(ip)) if ip.is_unicast_link_local());
        match error.raw_os_error() {
            Some(libc::EINVAL | libc::ENODEV) if is_link_local => Self::NoZone(address),
            Some(libc::EADDRINUSE) => Self::InUse(address),
            Some(libc::EACCES) => Self::Privileged(address),
            Some(libc::EAFNOSUPPORT) => Self::NoIpv6(address),
            Some(libc::EMFILE | libc::ENFILE) => Self::NoDescriptors(address),
            _ => Self::Other(address, error),
        }
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host {
            Host::Any => write!(f, "{}://:{}", self.protocol, self.port),
            Host::Ip(_) | Host::Scoped(..) => write!(f, "{}://{}", self.protocol, self.local()),
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        })
    }
}

/// Turns an IPv4-mapped address into the IPv4 address that it stands for.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => (ip, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}

/// The interface of a link-local address, or 0.
pub(crate) fn scope_id(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

fn open(address: ListenAddress, join: bool) -> io::Result<Socket> {
    let kind = match address.protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Udp => Type::DGRAM,
    };
    let local = address.local();
    let socket = match Socket::new(Domain::for_address(local), kind.nonblocking(), None) {
        Err(error)
            if address.host == Host::Any && error.raw_os_error() == Some(libc::EAFNOSUPPORT) =>
        {
            let host = Host::Ip(Ipv4Addr::UNSPECIFIED.into());
            return open(ListenAddress { host, ..address }, join);
        }
        socket => socket?,
    };
    if local.is_ipv6() {
        socket.set_only_v6(address.host != Host::Any)?;
    }
    // A standby must be able to bind an address that it does not hold yet. Serves both families.
    socket.set_freebind_v4(true)?;
    match address.protocol {
        Protocol::Tcp => {
            socket.set_reuse_address(true)?;
            // Accepted sockets inherit this.
            socket.set_tcp_nodelay(true)?;
        }
        Protocol::Udp => sys::prepare_udp_listener(&socket, local)?,
    }
    socket.set_reuse_port(join)?;
    socket.bind(&local.into())?;
    if address.protocol == Protocol::Tcp {
        // The kernel lowers this to net.core.somaxconn.
        socket.listen(i32::MAX)?;
    }
    // Set only now, it admits our own siblings, while a second instance's first bind still fails.
    socket.set_reuse_port(true)?;
    Ok(socket)
}
