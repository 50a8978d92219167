//! Listening sockets.

mod udp;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use socket2::Socket;

pub use self::udp::SmallBuffers;
use crate::addr::{Host, ListenAddress, Protocol};
use crate::io::Fd;
use crate::io::sockopt::open_socket;

/// A bound address: one socket, or several that the kernel spreads clients over.
///
/// The address is released when the last `Arc` goes, which the workers hold until they have
/// [settled](crate::DataPlane::is_settled) on a snapshot without it.
pub struct ListenSocket {
    address: ListenAddress,
    sockets: Vec<Socket>,
    pub(crate) shards: Vec<Fd>,
    is_tproxy: bool,
    /// For UDP under TPROXY, the raw socket that sends each shard's replies.
    raw_reply_sockets: Vec<Socket>,
}

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    /// Another socket has the address. After a `kill -9` this can last some milliseconds, so try
    /// again briefly at start.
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
    /// Set `reuse_port` only if a `ListenSocket` of this process
    /// [overlaps](ListenAddress::overlaps) the address. The two then live side by side, and the
    /// more specific one gets the clients.
    pub fn bind(
        mut address: ListenAddress,
        shards: NonZeroUsize,
        reuse_port: bool,
    ) -> Result<Self, BindError> {
        let requested = address;
        let explain = |error| BindError::new(requested, error);
        let mut sockets = Vec::new();
        for shard in 0..shards.get() {
            let socket = open(address, reuse_port || shard > 0).map_err(explain)?;
            let local = socket.local_addr().map_err(explain)?.as_socket();
            address.port = local.map_or(requested.port, |local| local.port());
            sockets.push(socket);
        }
        Ok(Self::new(address, sockets))
    }

    /// Takes over the [`descriptors`](Self::descriptors) of another process's socket, in their
    /// order.
    pub fn inherit(mut address: ListenAddress, shards: Vec<OwnedFd>) -> io::Result<Self> {
        let sockets: Vec<Socket> = shards.into_iter().map(Socket::from).collect();
        let first = sockets.first().ok_or(io::ErrorKind::InvalidInput)?;
        let local = first.local_addr()?.as_socket();
        address.port = local.ok_or(io::ErrorKind::InvalidInput)?.port();
        Ok(Self::new(address, sockets))
    }

    pub(crate) fn new(address: ListenAddress, sockets: Vec<Socket>) -> Self {
        Self {
            address,
            shards: sockets.iter().map(Fd::of).collect(),
            sockets,
            is_tproxy: false,
            raw_reply_sockets: Vec::new(),
        }
    }

    /// Returns the bound address, with the port that the kernel chose if 0 was asked for.
    pub fn address(&self) -> ListenAddress {
        self.address
    }

    pub fn descriptors(&self) -> impl ExactSizeIterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(AsFd::as_fd)
    }

    /// Sets `SO_MARK`, which accepted connections inherit. Needs CAP_NET_ADMIN.
    pub fn set_mark(&self, mark: u32) -> io::Result<()> {
        self.sockets.iter().try_for_each(|it| it.set_mark(mark))
    }

    /// Makes this a TPROXY socket, which gets clients of any address and port and serves them by
    /// [`Port::destinations`](crate::Port). All that it sends bears `mark`. It must be bound to one
    /// address, and needs CAP_NET_ADMIN; for UDP, CAP_NET_RAW too.
    pub fn capture(mut self, mark: u32) -> io::Result<Self> {
        let local = self.address.local();
        if self.address.protocol == Protocol::Udp {
            for socket in &self.sockets {
                udp::report_destinations(socket, local)?;
                self.raw_reply_sockets
                    .push(udp::open_raw_reply_socket(local.ip())?);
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

    /// The raw socket that sends the UDP replies of a shard.
    pub(crate) fn raw_reply(&self, shard: Fd) -> Option<Fd> {
        let mut pairs = self.raw_reply_sockets.iter().zip(&self.shards);
        pairs.find_map(|(raw_reply, &fd)| (fd == shard).then(|| Fd::of(raw_reply)))
    }

    /// Returns a worker that reads this shard, and the shard's descriptor.
    pub(crate) fn reader_of(&self, shard: usize, workers: usize) -> Option<(usize, Fd)> {
        let fd = *self.shards.get(shard)?;
        if self.is_shared_by(workers) {
            return Some((shard, fd));
        }
        Some((self.owner_of(shard, workers), fd))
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

    /// Returns the only worker that reads a shard, since a flow's datagrams must all reach one
    /// worker. Adding the port spreads a range of ports over the workers.
    fn owner_of(&self, shard: usize, workers: usize) -> usize {
        (usize::from(self.address.port) + shard) % workers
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

fn open(address: ListenAddress, join: bool) -> io::Result<Socket> {
    let local = address.local();
    let socket = match open_socket(address.protocol, local) {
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
    // A standby must be able to bind a VIP that it does not hold yet. `IP_FREEBIND` applies to IPv6
    // sockets too.
    socket.set_freebind_v4(true)?;
    match address.protocol {
        Protocol::Tcp => {
            socket.set_reuse_address(true)?;
            // Accepted sockets inherit this.
            socket.set_tcp_nodelay(true)?;
        }
        Protocol::Udp => udp::prepare(&socket, local)?,
    }
    socket.set_reuse_port(join)?;
    socket.bind(&local.into())?;
    if address.protocol == Protocol::Tcp {
        // The kernel lowers this to net.core.somaxconn.
        socket.listen(i32::MAX)?;
    }
    // Set `SO_REUSEPORT` only after the bind. Our other shards can then join, while the first bind
    // of a second Ringway still fails.
    socket.set_reuse_port(true)?;
    Ok(socket)
}
