//! Lists, creates and deletes conntrack entries, over netlink.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{NLA_F_NESTED, NLM_F_CREATE, NLM_F_DUMP};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::netlink::{Attributes, Netlink, push_attribute};
use crate::nftables::query::{NFGENMSG_LEN, ip_address};
use crate::{Error, IpVersion, Transport, sysctl};

// These are from linux/netfilter/nfnetlink_conntrack.h, which libc lacks.
const IPCTNL_MSG_CT_NEW: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
const IPCTNL_MSG_CT_GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const IPCTNL_MSG_CT_DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const CTA_FILTER_FLAG_PROTO_NUM: u32 = 1 << 3;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS_ORIGINAL: u16 = 4;
const CTA_PROTOINFO_TCP_FLAGS_REPLY: u16 = 5;

// These are from linux/netfilter/nf_conntrack_common.h and nf_conntrack_tcp.h.
const IPS_SEEN_REPLY: u32 = 1 << 1;
const IPS_ASSURED: u32 = 1 << 2;
const IPS_CONFIRMED: u32 = 1 << 3;
const IP_CT_TCP_FLAG_BE_LIBERAL: u8 = 8;

/// A state of `enum tcp_conntrack`.
#[derive(Clone, Copy)]
pub enum TcpState {
    Established = 3,
    /// The last packets still pass, and a SYN begins a new entry.
    TimeWait = 7,
}

/// A tracked connection or flow.
pub struct Entry {
    pub client: SocketAddr,
    /// The address that the client asked for.
    pub destination: SocketAddr,
    /// The address that replies. It differs from `destination` after DNAT.
    pub server: SocketAddr,
}

/// Whether some entry of this protocol passes `test`.
pub fn any(transport: Transport, mut test: impl FnMut(&Entry) -> bool) -> Result<bool, Error> {
    let mut is_found = false;
    for_each(transport, |entry, _| is_found |= test(&entry))
        .map_err(|error| Error::system("list conntrack entries", error))?;
    Ok(is_found)
}

/// Deletes the entries of this protocol that pass `test`, and returns their number.
pub fn delete(transport: Transport, test: impl Fn(&Entry) -> bool) -> Result<usize, Error> {
    let failed = |error| Error::system("delete conntrack entries", error);
    let mut requests = Vec::new();
    for_each(transport, |entry, attributes| {
        if test(&entry) {
            requests.push(deletion(IpVersion::of(entry.client.ip()), attributes));
        }
    })
    .map_err(failed)?;
    let socket = Netlink::open(NETLINK_NETFILTER).map_err(failed)?;
    for request in &requests {
        match socket.request(IPCTNL_MSG_CT_DELETE, 0, request) {
            // An entry may expire meanwhile.
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(failed(error)),
            _ => {}
        }
    }
    Ok(requests.len())
}

/// Creates an entry without NAT for each TCP connection from a client to a server, or updates the
/// one that it has. The NAT chains never see its packets, since it counts as answered.
pub fn create(
    state: TcpState,
    connections: impl IntoIterator<Item = (SocketAddr, SocketAddr)>,
) -> Result<(), Error> {
    let failed = |error| Error::system("create conntrack entries", error);
    let (name, default) = match state {
        TcpState::Established => ("established", 432_000),
        TcpState::TimeWait => ("time_wait", 120),
    };
    let seconds = sysctl::read(&format!("net/netfilter/nf_conntrack_tcp_timeout_{name}"));
    let seconds = seconds.map_or(default, |it| it as u32);
    let socket = Netlink::open(NETLINK_NETFILTER).map_err(failed)?;
    for (client, server) in connections {
        let request = creation(client, server, state, seconds);
        match socket.request(IPCTNL_MSG_CT_NEW, NLM_F_CREATE, &request) {
            // A packet may create the entry meanwhile, or a translated one may have the reply's tuple.
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(failed(error));
            }
            _ => {}
        }
    }
    Ok(())
}

fn for_each(transport: Transport, mut each: impl FnMut(Entry, Attributes<'_>)) -> io::Result<()> {
    let socket = Netlink::open(NETLINK_NETFILTER)?;
    for version in sysctl::versions() {
        let read = |_, reply: &[u8]| {
            let attributes = Attributes(reply.get(NFGENMSG_LEN..).unwrap_or_default());
            if let Some(entry) = entry(version, transport, attributes) {
                each(entry, attributes);
            }
        };
        let query = query(version, transport);
        socket.for_each_reply(IPCTNL_MSG_CT_GET, NLM_F_DUMP, &query, read)?;
    }
    Ok(())
}

/// Builds a query for one protocol. The kernel filters the dump, as a table can have a million
/// entries.
fn query(version: IpVersion, transport: Transport) -> Vec<u8> {
    let number = attribute(CTA_PROTO_NUM, &[transport as u8]);
    let protocol = attribute(CTA_TUPLE_PROTO | NLA_F_NESTED, &number);
    let flags = CTA_FILTER_FLAG_PROTO_NUM.to_ne_bytes();
    let flags = attribute(CTA_FILTER_ORIG_FLAGS, &flags);
    let mut query = header(version);
    push_attribute(&mut query, CTA_TUPLE_ORIG | NLA_F_NESTED, &protocol);
    push_attribute(&mut query, CTA_FILTER | NLA_F_NESTED, &flags);
    query
}

/// Builds the request that deletes a listed entry. Its id spares a newer entry for the same flow.
fn deletion(version: IpVersion, entry: Attributes<'_>) -> Vec<u8> {
    let mut request = header(version);
    for (kind, payload) in entry.iter() {
        match kind {
            CTA_TUPLE_ORIG => push_attribute(&mut request, kind | NLA_F_NESTED, payload.0),
            CTA_ID | CTA_ZONE => push_attribute(&mut request, kind, payload.0),
            _ => {}
        }
    }
    request
}

fn creation(client: SocketAddr, server: SocketAddr, state: TcpState, seconds: u32) -> Vec<u8> {
    // Conntrack has missed the handshake with its window scale, so it must not check the windows.
    let flags_and_mask = [IP_CT_TCP_FLAG_BE_LIBERAL; 2];
    let tcp = [
        attribute(CTA_PROTOINFO_TCP_STATE, &[state as u8]),
        attribute(CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, &flags_and_mask),
        attribute(CTA_PROTOINFO_TCP_FLAGS_REPLY, &flags_and_mask),
    ];
    let tcp = attribute(CTA_PROTOINFO_TCP | NLA_F_NESTED, &tcp.concat());
    let status = IPS_SEEN_REPLY | IPS_ASSURED | IPS_CONFIRMED;
    [
        header(IpVersion::of(client.ip())),
        attribute(CTA_TUPLE_ORIG | NLA_F_NESTED, &tcp_tuple(client, server)),
        attribute(CTA_TUPLE_REPLY | NLA_F_NESTED, &tcp_tuple(server, client)),
        attribute(CTA_STATUS, &status.to_be_bytes()),
        attribute(CTA_TIMEOUT, &seconds.to_be_bytes()),
        attribute(CTA_PROTOINFO | NLA_F_NESTED, &tcp),
    ]
    .concat()
}

fn tcp_tuple(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let (source, destination) = address_attributes(IpVersion::of(from.ip()));
    let ip = |kind, ip| match ip {
        IpAddr::V4(ip) => attribute(kind, &ip.octets()),
        IpAddr::V6(ip) => attribute(kind, &ip.octets()),
    };
    let ips = [ip(source, from.ip()), ip(destination, to.ip())];
    let ports = [
        attribute(CTA_PROTO_NUM, &[Transport::Tcp as u8]),
        attribute(CTA_PROTO_SRC_PORT, &from.port().to_be_bytes()),
        attribute(CTA_PROTO_DST_PORT, &to.port().to_be_bytes()),
    ];
    [
        attribute(CTA_TUPLE_IP | NLA_F_NESTED, &ips.concat()),
        attribute(CTA_TUPLE_PROTO | NLA_F_NESTED, &ports.concat()),
    ]
    .concat()
}

fn attribute(kind: u16, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    push_attribute(&mut bytes, kind, payload);
    bytes
}

/// Returns `CTA_IP_V4_SRC` and `_DST`, or `CTA_IP_V6_SRC` and `_DST`.
fn address_attributes(version: IpVersion) -> (u16, u16) {
    version.pick((1, 2), (3, 4))
}

fn header(version: IpVersion) -> Vec<u8> {
    vec![version.pick(libc::AF_INET, libc::AF_INET6) as u8, 0, 0, 0]
}

fn entry(version: IpVersion, transport: Transport, attributes: Attributes<'_>) -> Option<Entry> {
    let (source, destination) = address_attributes(version);
    let address = |tuple, ip, port| {
        let tuple = attributes.get(tuple)?;
        let ports = tuple.get(CTA_TUPLE_PROTO)?;
        let ip = ip_address(tuple.get(CTA_TUPLE_IP)?.get(ip)?.0)?;
        let address = SocketAddr::new(ip, u16::from_be_bytes(ports.array(port)?));
        (ports.array(CTA_PROTO_NUM)? == [transport as u8]).then_some(address)
    };
    Some(Entry {
        client: address(CTA_TUPLE_ORIG, source, CTA_PROTO_SRC_PORT)?,
        destination: address(CTA_TUPLE_ORIG, destination, CTA_PROTO_DST_PORT)?,
        server: address(CTA_TUPLE_REPLY, source, CTA_PROTO_SRC_PORT)?,
    })
}
