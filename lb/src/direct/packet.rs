//! Reads as much of an IP packet as choosing a backend takes. Any bytes may be given.

use std::net::IpAddr;

use crate::addr::Protocol;

const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMP_V6: u8 = 58;

#[derive(Debug, Eq, PartialEq)]
pub(super) struct Packet {
    pub(super) client: IpAddr,
    /// The address that the client asked for.
    pub(super) vip: IpAddr,
    pub(super) kind: Kind,
}

#[derive(Debug, Eq, PartialEq)]
pub(super) enum Kind {
    /// A packet of a flow, or an ICMP error about one of its replies.
    Flow {
        protocol: Protocol,
        client_port: u16,
        port: u16,
    },
    /// An IP fragment. Only the first fragment of a datagram has a port.
    Fragment {
        protocol: Protocol,
        id: u32,
        port: Option<u16>,
    },
    Ping,
    Other,
}

/// Parses a packet's headers. Returns `None` if it is truncated or is not IP.
pub(super) fn parse(bytes: &[u8]) -> Option<Packet> {
    let ip = Ip::parse(bytes)?;
    let icmp = if ip.source.is_ipv4() { ICMP } else { ICMP_V6 };
    let kind = match (ip.transport(), ip.fragment) {
        (Some(protocol), None) => {
            let (client_port, port) = ip.ports()?;
            Kind::Flow {
                protocol,
                client_port,
                port,
            }
        }
        (Some(protocol), Some(Fragment { id, is_first })) => {
            let port = if is_first { Some(ip.ports()?.1) } else { None };
            Kind::Fragment { protocol, id, port }
        }
        _ if ip.protocol != icmp => Kind::Other,
        // No ICMP error is large enough to be fragmented, so this is part of a ping.
        (_, Some(fragment)) if !fragment.is_first => Kind::Ping,
        _ => match (icmp, *ip.payload.first()?) {
            (ICMP, 8) | (ICMP_V6, 128) => Kind::Ping,
            (ICMP, 3 | 11 | 12) | (ICMP_V6, 1..=4) => return quoted_flow(&ip),
            _ => Kind::Other,
        },
    };
    Some(Packet {
        client: ip.source,
        vip: ip.destination,
        kind,
    })
}

/// Finds the flow that an ICMP error is about. The error quotes a backend's reply, so the flow is
/// the quoted packet's with source and destination swapped.
fn quoted_flow(error: &Ip<'_>) -> Option<Packet> {
    let reply = Ip::parse(error.payload.get(8..)?)?;
    let has_ports = reply.fragment.is_none_or(|fragment| fragment.is_first);
    let kind = match reply.transport() {
        Some(protocol) if has_ports && reply.source == error.destination => {
            let (port, client_port) = reply.ports()?;
            Kind::Flow {
                protocol,
                client_port,
                port,
            }
        }
        _ => Kind::Other,
    };
    Some(Packet {
        client: reply.destination,
        vip: error.destination,
        kind,
    })
}

struct Ip<'a> {
    source: IpAddr,
    destination: IpAddr,
    protocol: u8,
    fragment: Option<Fragment>,
    payload: &'a [u8],
}

#[derive(Clone, Copy)]
struct Fragment {
    id: u32,
    is_first: bool,
}

// The length fields are not looked at: a quoted packet is shorter than they say.
impl<'a> Ip<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        match bytes.first()? >> 4 {
            4 => Self::v4(bytes),
            6 => Self::v6(bytes),
            _ => None,
        }
    }

    fn v4(bytes: &'a [u8]) -> Option<Self> {
        let header_len = Some(usize::from(bytes.first()? & 0xf) * 4).filter(|&len| len >= 20)?;
        let flags_and_offset = u16::from_be_bytes(field(bytes, 6)?);
        let fragment = Fragment {
            id: u16::from_be_bytes(field(bytes, 4)?).into(),
            is_first: flags_and_offset & 0x1fff == 0,
        };
        Some(Self {
            source: field::<4>(bytes, 12)?.into(),
            destination: field::<4>(bytes, 16)?.into(),
            protocol: *bytes.get(9)?,
            fragment: (flags_and_offset & 0x3fff != 0).then_some(fragment),
            payload: bytes.get(header_len..)?,
        })
    }

    fn v6(bytes: &'a [u8]) -> Option<Self> {
        const HOP_BY_HOP: u8 = 0;
        const ROUTING: u8 = 43;
        const FRAGMENT: u8 = 44;
        const OPTIONS: u8 = 60;
        let mut ip = Self {
            source: field::<16>(bytes, 8)?.into(),
            destination: field::<16>(bytes, 24)?.into(),
            protocol: *bytes.get(6)?,
            fragment: None,
            payload: bytes.get(40..)?,
        };
        // Parse extension headers only up to the Fragment header of a non-first fragment, since
        // what follows that is payload.
        while ip.fragment.is_none_or(|fragment| fragment.is_first) {
            let len = match ip.protocol {
                HOP_BY_HOP | ROUTING | OPTIONS => 8 + 8 * usize::from(*ip.payload.get(1)?),
                FRAGMENT => {
                    let flags_and_offset = u16::from_be_bytes(field(ip.payload, 2)?);
                    let fragment = Fragment {
                        id: u32::from_be_bytes(field(ip.payload, 4)?),
                        is_first: flags_and_offset & 0xfff8 == 0,
                    };
                    ip.fragment = (flags_and_offset & 0xfff9 != 0).then_some(fragment);
                    8
                }
                _ => break,
            };
            (ip.protocol, ip.payload) = (*ip.payload.first()?, ip.payload.get(len..)?);
        }
        Some(ip)
    }

    fn transport(&self) -> Option<Protocol> {
        match self.protocol {
            TCP => Some(Protocol::Tcp),
            UDP => Some(Protocol::Udp),
            _ => None,
        }
    }

    /// Returns the source port and the destination port.
    fn ports(&self) -> Option<(u16, u16)> {
        let port = |at| field(self.payload, at).map(u16::from_be_bytes);
        port(0).zip(port(2))
    }
}

fn field<const LEN: usize>(bytes: &[u8], at: usize) -> Option<[u8; LEN]> {
    bytes.get(at..)?.first_chunk().copied()
}
