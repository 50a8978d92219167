//! The messages of the L2 election, which are ordinary ARP and NDP packets.
//!
//! A claim is a gratuitous ARP request, or an unsolicited Neighbor Advertisement with the Override
//! flag. A release is an ARP probe, or an advertisement without that flag, so a release changes no
//! host's neighbour cache.
//!
//! Six bytes that other hosts ignore carry the sender's preference and instance: ARP's target
//! hardware address, or an experimental NDP option. The first release sends and reads neither.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv6Addr, SocketAddrV6};

use ringway_config::schema::Preference;
use ringway_host::{IpVersion, Mac};
use socket2::{Domain, Protocol, SockAddr, Socket, Type};

use super::election::{Kind, Peer};
use super::sys;

/// The header of an ARP request: Ethernet, IPv4, their address lengths, and the operation.
const ARP_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
const ADVERTISEMENT: u8 = 136;
const OVERRIDE: u8 = 0x20;
/// The option that carries the target's MAC address, and its length in units of 8 bytes.
const TARGET_OPTION: [u8; 2] = [2, 1];
/// The first option for experiments of RFC 4727, and its length.
const TAG_OPTION: [u8; 2] = [253, 1];
/// The first byte of a tag, which makes it a locally administered MAC address.
const TAG_MARK: u8 = 0x52;
const PREFERENCES: [Preference; 3] = [Preference::Low, Preference::Normal, Preference::High];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

const BUFFER_BYTES: usize = 4 << 20;
/// The most packets read in one call, so that a flood cannot keep us from renewing our addresses.
const MAX_READS: usize = 8192;

/// A balancer's claim to a VIP, or its release of one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Message {
    pub(super) kind: Kind,
    pub(super) ip: IpAddr,
    pub(super) from: Peer,
    pub(super) preference: Preference,
}

/// An ARP socket or an ICMPv6 socket on one device.
pub(super) struct ArpNdpSocket {
    socket: Socket,
    broadcast: SockAddr,
    version: IpVersion,
}

impl ArpNdpSocket {
    pub(super) fn open(device: u32, version: IpVersion) -> io::Result<Self> {
        let (socket, broadcast) = match version {
            IpVersion::V4 => (
                Socket::new(Domain::PACKET, Type::DGRAM, None)?,
                sys::broadcast(device, libc::ETH_P_ARP as u16),
            ),
            IpVersion::V6 => {
                let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
                socket.set_multicast_hops_v6(255)?;
                socket.set_multicast_loop_v6(false)?;
                (socket, SocketAddrV6::new(ALL_NODES, 0, 0, device).into())
            }
        };
        // Binding to the broadcast or all-nodes address keeps out packets from beyond a router.
        socket.bind(&broadcast)?;
        socket.set_nonblocking(true)?;
        let _ = rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES);
        let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_BYTES);
        Ok(Self {
            socket,
            broadcast,
            version,
        })
    }

    pub(super) fn send(&self, message: Message) -> io::Result<()> {
        self.socket.send_to(&message.encode(), &self.broadcast)?;
        Ok(())
    }

    /// Returns the messages that have arrived since the last call.
    pub(super) fn receive(&self) -> impl Iterator<Item = Message> {
        let mut buffer = [0; 64];
        let read = move || {
            let len = (&self.socket).read(&mut buffer).ok()?;
            Some(Message::decode(self.version, &buffer[..len]))
        };
        std::iter::from_fn(read).take(MAX_READS).flatten()
    }
}

impl Message {
    fn encode(self) -> Vec<u8> {
        let is_claim = self.kind == Kind::Claim;
        let mac = &self.from.mac.0;
        let rank = PREFERENCES.iter().position(|&it| it == self.preference);
        let [a, b, c, d] = self.from.instance.unwrap_or_default().to_be_bytes();
        let tag = [TAG_MARK, rank.unwrap_or_default() as u8, a, b, c, d];
        match self.ip {
            IpAddr::V4(ip) => {
                let sender = if is_claim { ip.octets() } else { [0; 4] };
                [&ARP_REQUEST[..], mac, &sender, &tag, &ip.octets()].concat()
            }
            IpAddr::V6(ip) => {
                // The kernel fills in the checksum.
                let flags = if is_claim { OVERRIDE } else { 0 };
                let head = [ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0];
                [
                    &head[..],
                    &ip.octets(),
                    &TARGET_OPTION,
                    mac,
                    &TAG_OPTION,
                    &tag,
                ]
                .concat()
            }
        }
    }

    fn decode(version: IpVersion, bytes: &[u8]) -> Option<Self> {
        fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
            bytes.get(offset..)?.first_chunk().copied()
        }
        let (kind, ip, mac, tag) = match version {
            IpVersion::V4 => {
                let target: [u8; 4] = at(bytes.strip_prefix(&ARP_REQUEST)?, 16)?;
                let kind = match at(bytes, 14)? {
                    [0, 0, 0, 0] => Kind::Release,
                    sender if sender == target => Kind::Claim,
                    _ => return None,
                };
                (kind, target.into(), at(bytes, 8)?, at(bytes, 18))
            }
            IpVersion::V6 => {
                let [icmp_type, _, _, _, flags] = at(bytes, 0)?;
                if icmp_type != ADVERTISEMENT || at(bytes, 24)? != TARGET_OPTION {
                    return None;
                }
                let kind = match flags & OVERRIDE {
                    0 => Kind::Release,
                    _ => Kind::Claim,
                };
                let tag = at(bytes, 34).filter(|_| at(bytes, 32) == Some(TAG_OPTION));
                (kind, at::<16>(bytes, 8)?.into(), at(bytes, 26)?, tag)
            }
        };
        let (preference, instance) = match tag {
            Some([TAG_MARK, rank, a, b, c, d]) => (
                PREFERENCES.get(usize::from(rank)).copied(),
                Some(u32::from_be_bytes([a, b, c, d])),
            ),
            _ => (None, None),
        };
        let mac = Mac(mac);
        Some(Self {
            kind,
            ip,
            from: Peer { mac, instance },
            preference: preference.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_read_back_only_when_whole() {
        for ip in ["192.0.2.7", "2001:db8::7"] {
            for kind in [Kind::Claim, Kind::Release] {
                let ip = ip.parse().unwrap();
                let from = Peer {
                    mac: Mac([2, 3, 4, 5, 6, 7]),
                    instance: Some(9),
                };
                let message = Message {
                    kind,
                    ip,
                    from,
                    preference: Preference::High,
                };
                let version = IpVersion::of(ip);
                let bytes = message.encode();
                assert_eq!(Message::decode(version, &bytes), Some(message));
                // An advertisement without its tag is that of the first release.
                for len in 0..bytes.len() {
                    let sender = Message::decode(version, &bytes[..len]).map(|it| it.from);
                    let untagged = Peer {
                        instance: None,
                        ..from
                    };
                    assert_eq!(sender, (len >= 32).then_some(untagged));
                }
            }
        }
    }
}
