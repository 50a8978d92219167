//! Socket options for UDP listeners, and the raw socket that answers for TPROXY.

use std::io;
use std::net::{IpAddr, SocketAddr};

use libc::c_int;
use socket2::{Domain, SockFilter, Socket, Type};

use crate::io::Result;
use crate::io::sockopt::{set_option, size_buffers};

/// The buffer size to ask for. Without CAP_NET_ADMIN the kernel lowers it to net.core.rmem_max and
/// wmem_max.
const UDP_LISTENER_BUFFER: c_int = 8 << 20;

/// The kernel gives a UDP listener smaller buffers than we ask for.
#[derive(Debug, thiserror::Error)]
#[error(
    "UDP listeners get {} KiB to receive and {} KiB to send, not the {} KiB that we ask for, so \
     bursts may be dropped",
    receive >> 10,
    send >> 10,
    UDP_LISTENER_BUFFER >> 10
)]
pub struct SmallBuffers {
    receive: usize,
    send: usize,
}

impl SmallBuffers {
    /// Sizes a test socket as a listener's, and returns what the kernel gave if that is less.
    pub fn detect() -> Option<Self> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
        size_buffers(&socket, UDP_LISTENER_BUFFER);
        // The kernel reports twice what it granted, to allow for its own overhead.
        let receive = socket.recv_buffer_size().ok()? / 2;
        let send = socket.send_buffer_size().ok()? / 2;
        (receive.min(send) < UDP_LISTENER_BUFFER as usize).then_some(Self { receive, send })
    }

    pub fn advice(&self) -> String {
        let size = UDP_LISTENER_BUFFER;
        format!("sysctl -w net.core.rmem_max={size} net.core.wmem_max={size}")
    }
}

pub(super) fn prepare(socket: &Socket, local: SocketAddr) -> io::Result<()> {
    size_buffers(socket, UDP_LISTENER_BUFFER);
    let _ = set_option(socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    if local.ip().is_unspecified() {
        // A dual-stack socket needs the option of each family.
        set_option(socket, libc::SOL_IP, libc::IP_PKTINFO, 1)?;
        if local.is_ipv6() {
            set_option(socket, libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        }
    }
    Ok(())
}

/// Asks for the original destination address and port with each datagram.
pub(super) fn report_destinations(socket: &Socket, local: SocketAddr) -> Result<()> {
    match local {
        SocketAddr::V4(_) => set_option(socket, libc::SOL_IP, libc::IP_RECVORIGDSTADDR, 1),
        SocketAddr::V6(_) => set_option(socket, libc::SOL_IPV6, libc::IPV6_RECVORIGDSTADDR, 1),
    }
}

/// Opens a raw UDP socket that only sends. An ordinary UDP socket would have to bind each port that
/// it answers from, and so clash with any daemon on a wildcard address.
pub(super) fn open_raw_reply_socket(local: IpAddr) -> io::Result<Socket> {
    let local = SocketAddr::new(local, 0);
    let udp = Some(socket2::Protocol::UDP);
    let socket = Socket::new(Domain::for_address(local), Type::RAW.nonblocking(), udp)?;
    // A raw socket gets a copy of every UDP datagram. Binding it excludes most of them, and this
    // filter drops the rest.
    let drop_all = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    socket.attach_filter(&[drop_all])?;
    socket.bind(&local.into())?;
    size_buffers(&socket, UDP_LISTENER_BUFFER);
    if local.is_ipv4() {
        // Do not set DF, since this socket would never hear "fragmentation needed".
        let may_fragment = libc::IP_PMTUDISC_DONT;
        set_option(&socket, libc::SOL_IP, libc::IP_MTU_DISCOVER, may_fragment)?;
    }
    Ok(socket)
}
