//! Writes a client's Initial packets, for the tests and the fuzz target.

use rustls::Side;
use rustls::quic::Version;

use super::header::{VERSION_1, VERSION_2};
use super::initial::suite;

/// The connection ID of the examples in RFC 9001 and RFC 9369.
pub(crate) const ID: [u8; 8] = 0x8394_c8f0_3e51_5708_u64.to_be_bytes();

pub(crate) fn initial(version: Version, number: u32, frames: &[u8]) -> Vec<u8> {
    let (first, code) = match version {
        Version::V2 => (0xd3, VERSION_2),
        _ => (0xc3, VERSION_1),
    };
    let keys = suite().keys(&ID, Side::Client, version).local;
    let len = varint(4 + frames.len() + keys.packet.tag_len());
    let mut header = [&[first][..], &code.to_be_bytes(), &[8], &ID, &[0, 0], &len].concat();
    let mut number_bytes = number.to_be_bytes();
    let mut payload = frames.to_vec();
    let whole_header = [&header[..], &number_bytes].concat();
    let tag = (keys.packet).encrypt_in_place(number.into(), &whole_header, &mut payload);
    payload.extend(tag.unwrap().as_ref());
    keys.header
        .encrypt_in_place(&payload[..16], &mut header[0], &mut number_bytes)
        .unwrap();
    [&header[..], &number_bytes, &payload].concat()
}

pub(crate) fn crypto_frame(offset: usize, data: &[u8]) -> Vec<u8> {
    [&[6][..], &varint(offset), &varint(data.len()), data].concat()
}

fn varint(number: usize) -> [u8; 4] {
    (number as u32 | 2 << 30).to_be_bytes()
}
