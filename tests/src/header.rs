//! Builds PROXY protocol headers with `ppp`, which shares no code with Ringway's encoder.

use std::net::SocketAddr;

use ppp::v2::{Builder, Command, Protocol, Type, Version};

use crate::Conn;

const SIGNATURE: &[u8] = ppp::v2::PROTOCOL_PREFIX;

pub fn v1(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    ppp::v1::Addresses::from((source, destination))
        .to_string()
        .into_bytes()
}

pub fn v2(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    encode(Protocol::Stream, source, destination)
}

pub fn v2_udp(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    encode(Protocol::Datagram, source, destination)
}

/// A v2 header of any command, family and content.
pub fn v2_raw(version_and_command: u8, family: u8, block: &[u8]) -> Vec<u8> {
    let len = u16::try_from(block.len()).unwrap().to_be_bytes();
    [SIGNATURE, &[version_and_command, family], &len, block].concat()
}

/// Appends a TLV to a v2 header.
pub fn with_tlv(header: &[u8], kind: u8, value: &[u8]) -> Vec<u8> {
    let len = u16::try_from(value.len()).unwrap().to_be_bytes();
    v2_raw(
        header[12],
        header[13],
        &[&header[16..], &[kind], &len, value].concat(),
    )
}

/// Appends a correct CRC32C to a v2 header.
pub fn with_checksum(header: &[u8]) -> Vec<u8> {
    let mut header = with_tlv(header, Type::CRC32C.into(), &[0; 4]);
    let checksum = crc32c::crc32c(&header).to_be_bytes();
    *header.last_chunk_mut().unwrap() = checksum;
    header
}

/// Reads one v2 header.
#[track_caller]
pub fn read_v2(conn: &Conn) -> Vec<u8> {
    let start = conn.read(16);
    assert!(
        start.starts_with(SIGNATURE),
        "not a v2 header: {}",
        start.escape_ascii()
    );
    let len = u16::from_be_bytes([start[14], start[15]]);
    [start, conn.read(len.into())].concat()
}

/// Asserts that a v2 header has one CRC32C, which is right, and returns the header without it.
#[track_caller]
pub fn without_checksum(header: &[u8]) -> Vec<u8> {
    let parsed = ppp::v2::Header::try_from(header).unwrap();
    let mut bare = v2_raw(header[12], header[13], parsed.address_bytes());
    let mut zeroed = bare.clone();
    let mut checksums = Vec::new();
    for tlv in parsed.tlvs().map(Result::unwrap) {
        if tlv.kind == u8::from(Type::CRC32C) {
            checksums.push(tlv.value.to_vec());
            zeroed = with_tlv(&zeroed, tlv.kind, &[0; 4]);
        } else {
            bare = with_tlv(&bare, tlv.kind, &tlv.value);
            zeroed = with_tlv(&zeroed, tlv.kind, &tlv.value);
        }
    }
    assert_eq!(checksums, [crc32c::crc32c(&zeroed).to_be_bytes()]);
    bare
}

fn encode(protocol: Protocol, source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    Builder::with_addresses(
        Version::Two | Command::Proxy,
        protocol,
        (source, destination),
    )
    .build()
    .unwrap()
}
