//! Lists the host's TCP connections, over netlink.

use std::net::SocketAddr;

use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use crate::netlink::{Attributes, Netlink};
use crate::nftables::query::ip_address;
use crate::{Error, IpVersion, sysctl};

// These are from linux/sock_diag.h, linux/inet_diag.h and net/tcp_states.h, which libc lacks.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_MARK: u16 = 15;
const INET_DIAG_REQ_V2_LEN: usize = 56;
const INET_DIAG_MSG_LEN: usize = 72;
/// `TCP_ESTABLISHED`, `TCP_FIN_WAIT1`, `TCP_FIN_WAIT2` and `TCP_CLOSE_WAIT`.
const OPEN_STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8;
/// `TCP_LAST_ACK` and `TCP_CLOSING`.
const CLOSING_STATES: u32 = 1 << 9 | 1 << 11;

/// A TCP socket that is past its handshake.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Socket {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// Its `SO_MARK`. The kernel tells only a process with `CAP_NET_ADMIN`.
    pub mark: u32,
    /// Whether both ends have finished sending.
    pub is_closing: bool,
}

/// Lists the sockets of every process that pass `test`.
pub fn tcp_sockets(test: impl Fn(&Socket) -> bool) -> Result<Vec<Socket>, Error> {
    let failed = |error| Error::system("list TCP sockets", error);
    let netlink = Netlink::open(NETLINK_SOCK_DIAG).map_err(failed)?;
    let mut sockets = Vec::new();
    for version in sysctl::versions() {
        let family = version.pick(libc::AF_INET, libc::AF_INET6);
        let mut query = vec![family as u8, libc::IPPROTO_TCP as u8, 0, 0];
        query.extend((OPEN_STATES | CLOSING_STATES).to_ne_bytes());
        query.resize(INET_DIAG_REQ_V2_LEN, 0);
        let each = |_, reply: &[u8]| sockets.extend(socket(version, reply).filter(&test));
        netlink
            .for_each_reply(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &query, each)
            .map_err(failed)?;
    }
    Ok(sockets)
}

/// Reads `struct inet_diag_msg` and its attributes.
fn socket(version: IpVersion, reply: &[u8]) -> Option<Socket> {
    let (message, attributes) = reply.split_first_chunk::<INET_DIAG_MSG_LEN>()?;
    let address = |ip_at: usize, port_at: usize| {
        let ip = ip_address(&message[ip_at..][..version.pick(4, 16)])?;
        let port = u16::from_be_bytes([message[port_at], message[port_at + 1]]);
        Some(SocketAddr::new(ip.to_canonical(), port))
    };
    let mark = Attributes(attributes).array(INET_DIAG_MARK);
    Some(Socket {
        local: address(8, 4)?,
        peer: address(24, 6)?,
        mark: mark.map_or(0, u32::from_ne_bytes),
        is_closing: CLOSING_STATES & 1u32.checked_shl(message[1].into())? != 0,
    })
}
