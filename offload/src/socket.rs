//! Our sockets, before and after the programs take their connections.
//!
//! A carried connection keeps both sockets, although they see none of its packets. They reserve its
//! ports, and send the probes and resets that the egress program renumbers.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::{self, AddressFamily, sockopt};
use socket2::{Domain, SockFilter, SockRef, Socket, Type};

use crate::error::Refusal;
use crate::layout::Endpoints;
use crate::sys;

// These are from linux/tcp.h and net/tcp_states.h.
const TCP_ESTABLISHED: u8 = 1;
pub(crate) const TCPI_OPT_TIMESTAMPS: u8 = 1;
pub(crate) const TCPI_OPT_SACK: u8 = 2;
const TCPI_OPT_ECN: u8 = 8;
const TCP_REPAIR_ON: i32 = 1;
const TCP_REPAIR_OFF: i32 = 0;
const TCP_REPAIR_OFF_NO_WP: i32 = -1;

/// The room that timestamps take in each segment.
const TIMESTAMPS_LEN: u32 = 12;
/// The lengths of an IP header and a TCP header together.
const IPV4_HEADERS_LEN: u32 = 40;
const IPV6_HEADERS_LEN: u32 = 60;

#[derive(Clone, Copy)]
pub(crate) struct WindowScales {
    pub(crate) peer: u8,
    pub(crate) ours: u8,
}

/// Puts a TCP socket to rest, once the programs carry its connection.
pub fn silence(socket: BorrowedFd<'_>) {
    let socket = SockRef::from(&socket);
    // A segment that got past the programs must not be acknowledged here, or it would be lost.
    let drop_all = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    let _ = socket.attach_filter(&[drop_all]);
    // The socket may never hear that its last bytes were acknowledged. It must not give up for that.
    let _ = socket.set_keepalive(false);
    let _ = sockopt::set_tcp_user_timeout(&*socket, i32::MAX as u32);
    // It must not outlive the process either, since the next one needs its ports.
    let _ = socket.set_linger(Some(Duration::ZERO));
}

/// Makes a socket for a carried TCP connection whose own was lost with its process.
pub fn replace_tcp(endpoints: Endpoints) -> io::Result<OwnedFd> {
    let domain = Domain::for_address(endpoints.local);
    let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
    silence(socket.as_fd());
    // If there is no route now, each probe tries again.
    let _ = reconnect(socket.as_fd(), endpoints);
    Ok(socket.into())
}

/// Binds a socket to an address, so that the kernel gives its port to no new socket.
pub(crate) fn reserve(local: SocketAddr, protocol: i32) -> io::Result<OwnedFd> {
    let is_tcp = protocol == libc::IPPROTO_TCP;
    let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::for_address(local), kind, None)?;
    // Connections to different backends may share a port.
    socket.set_reuse_address(is_tcp)?;
    socket.bind(&local.into())?;
    Ok(socket.into())
}

/// Asks the kernel for the MTU of its route to a peer. The programs know only that of the device.
pub(crate) fn path_mtu(Endpoints { local, remote }: Endpoints) -> io::Result<u32> {
    let socket = UdpSocket::bind((local.ip(), 0))?;
    socket.connect(remote)?;
    Ok(match remote {
        SocketAddr::V4(_) => sockopt::ip_mtu(socket)?,
        SocketAddr::V6(_) => sockopt::ipv6_mtu(socket)?,
    })
}

/// Connects a socket without a handshake, unless it is still connected.
pub(crate) fn reconnect(socket: BorrowedFd<'_>, endpoints: Endpoints) -> io::Result<()> {
    if sys::tcp_info(socket)?.tcpi_state == TCP_ESTABLISHED {
        return Ok(());
    }
    let is_ipv6 = sockopt::socket_domain(socket)? == AddressFamily::INET6;
    let [local, remote] = [endpoints.local, endpoints.remote].map(|address| match address {
        SocketAddr::V4(v4) if is_ipv6 => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        other => other,
    });
    in_repair_mode(socket, TCP_REPAIR_OFF_NO_WP, || {
        net::connect_unspec(socket)?;
        match net::bind(socket, &local) {
            // `EINVAL` says that the socket has kept its port.
            Ok(()) | Err(rustix::io::Errno::INVAL) => Ok(net::connect(socket, &remote)?),
            Err(error) => Err(error.into()),
        }
    })
}

/// Has a socket send an empty segment, as it does when it leaves repair mode.
pub(crate) fn send_probe(socket: BorrowedFd<'_>) -> io::Result<()> {
    in_repair_mode(socket, TCP_REPAIR_OFF, || Ok(()))
}

/// Checks that the peers of two connections can talk to each other directly.
pub(crate) fn compare(
    sockets: [BorrowedFd<'_>; 2],
    max_rtt: Duration,
) -> Result<[WindowScales; 2], Refusal> {
    let [client, backend] = sockets.map(|socket| {
        let info = sys::tcp_info(socket).ok();
        let info = info.filter(|info| info.tcpi_state == TCP_ESTABLISHED);
        info.ok_or(Refusal::Closing)
    });
    let (client, backend) = (client?, backend?);
    let rtt = u64::from(client.tcpi_min_rtt) + u64::from(backend.tcpi_min_rtt);
    if Duration::from_micros(rtt) >= max_rtt {
        return Err(Refusal::Distance);
    }
    for (option, refusal) in [
        (TCPI_OPT_TIMESTAMPS, Refusal::Timestamps),
        (TCPI_OPT_SACK, Refusal::Sack),
        (TCPI_OPT_ECN, Refusal::Ecn),
    ] {
        if (client.tcpi_options ^ backend.tcpi_options) & option != 0 {
            return Err(refusal);
        }
    }
    // A peer's segments are no bigger than our socket's MSS, nor than its own.
    let [to_client, to_backend] = [(sockets[0], &client), (sockets[1], &backend)].map(peer_mss);
    if client.tcpi_advmss.min(to_client) > to_backend
        || backend.tcpi_advmss.min(to_backend) > to_client
    {
        return Err(Refusal::Mss);
    }
    Ok([client, backend].map(|info| WindowScales {
        peer: info.tcpi_snd_rcv_wscale & 0xf,
        ours: info.tcpi_snd_rcv_wscale >> 4,
    }))
}

/// The room that options take in each of a connection's segments.
pub(crate) fn options_len(info: &libc::tcp_info) -> u32 {
    u32::from(info.tcpi_options & TCPI_OPT_TIMESTAMPS != 0) * TIMESTAMPS_LEN
}

/// The most payload that a segment to a socket's peer may have.
fn peer_mss((socket, info): (BorrowedFd<'_>, &libc::tcp_info)) -> u32 {
    if info.tcpi_snd_mss >= info.tcpi_advmss {
        return info.tcpi_snd_mss;
    }
    // `tcpi_snd_mss` is capped at half the peer's window. Only repair mode shows the peer's own MSS.
    let read = || SockRef::from(&socket).tcp_mss();
    let Ok(announced) = in_repair_mode(socket, TCP_REPAIR_OFF_NO_WP, read) else {
        return info.tcpi_snd_mss;
    };
    let peer = SockRef::from(&socket).peer_addr().ok();
    let headers_len = match peer.and_then(|peer| peer.as_socket()) {
        Some(peer) if peer.ip().to_canonical().is_ipv4() => IPV4_HEADERS_LEN,
        _ => IPV6_HEADERS_LEN,
    };
    let of_path = info.tcpi_pmtu.saturating_sub(headers_len);
    announced.min(of_path).saturating_sub(options_len(info))
}

/// Runs `action` in repair mode, and leaves that mode with the value `off`.
fn in_repair_mode<T>(
    socket: BorrowedFd<'_>,
    off: i32,
    action: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    sys::set_tcp_repair(socket, TCP_REPAIR_ON)?;
    let result = action();
    sys::set_tcp_repair(socket, off)?;
    // Leaving the mode clears this option, without which the listener could not be bound again.
    sockopt::set_socket_reuseaddr(socket, true)?;
    result
}
