//! Encoding PROXY headers.

use std::net::{SocketAddr, SocketAddrV6};

use proxy_protocol::ProxyHeader;
use proxy_protocol::version1::ProxyAddresses as V1;
use proxy_protocol::version2::{ProxyAddresses as V2, ProxyCommand, ProxyTransportProtocol};

use super::{Addresses, Tlvs, V2_FIXED_LEN, Version, tlv};
use crate::addr::Protocol;

/// The header for a client. Version 1 has no room for `tlvs`, and is for TCP only.
pub fn encode(version: Version, protocol: Protocol, addresses: Addresses, tlvs: &Tlvs) -> Vec<u8> {
    let (v1, v2) = match (addresses.source, addresses.destination) {
        (SocketAddr::V4(source), SocketAddr::V4(destination)) => (
            V1::Ipv4 {
                source,
                destination,
            },
            V2::Ipv4 {
                source,
                destination,
            },
        ),
        (source, destination) => {
            let [source, destination] = [source, destination].map(as_ipv6);
            (
                V1::Ipv6 {
                    source,
                    destination,
                },
                V2::Ipv6 {
                    source,
                    destination,
                },
            )
        }
    };
    if version == Version::V1 {
        return write(ProxyHeader::Version1 { addresses: v1 });
    }
    let mut header = write(ProxyHeader::Version2 {
        command: ProxyCommand::Proxy,
        transport_protocol: match protocol {
            Protocol::Tcp => ProxyTransportProtocol::Stream,
            Protocol::Udp => ProxyTransportProtocol::Datagram,
        },
        addresses: v2,
    });
    append_tlvs(&mut header, tlvs.as_bytes());
    header
}

/// The header for a connection of our own, such as a health check.
pub fn encode_local(version: Version) -> Vec<u8> {
    write(match version {
        Version::V1 => ProxyHeader::Version1 {
            addresses: V1::Unknown,
        },
        Version::V2 => ProxyHeader::Version2 {
            command: ProxyCommand::Local,
            transport_protocol: ProxyTransportProtocol::Unspec,
            addresses: V2::Unspec,
        },
    })
}

fn write(header: ProxyHeader) -> Vec<u8> {
    let encoded = proxy_protocol::encode(header);
    encoded.expect("writing to memory cannot fail").into()
}

fn append_tlvs(header: &mut Vec<u8>, block: &[u8]) {
    let start = header.len();
    header.extend_from_slice(block);
    // The block came from a header of at most `MAX_LEN`, so the length fits.
    let len = (header.len() - V2_FIXED_LEN) as u16;
    header[V2_FIXED_LEN - 2..V2_FIXED_LEN].copy_from_slice(&len.to_be_bytes());
    if let Some(field) = tlv::checksum_range(block) {
        let checksum = crc32c::crc32c(header);
        header[start..][field].copy_from_slice(&checksum.to_be_bytes());
    }
}

/// Maps an IPv4 address to IPv6, since a header cannot mix families.
fn as_ipv6(address: SocketAddr) -> SocketAddrV6 {
    match address {
        SocketAddr::V4(v4) => SocketAddrV6::new(v4.ip().to_ipv6_mapped(), v4.port(), 0, 0),
        SocketAddr::V6(v6) => v6,
    }
}
