//! The PROXY protocol, versions 1 and 2.
//!
//! The `proxy-protocol` crate encodes and decodes the addresses. It panics on some incomplete
//! input and knows nothing of TLVs, so framing, strictness, TLVs and the checksum are ours, and it
//! only ever sees a whole header.

mod decode;
mod encode;
mod tlv;

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub use self::decode::{Decoded, Invalid, MAX_LEN, decode};
pub use self::encode::{encode, encode_local};
pub use self::tlv::Tlvs;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Version {
    V1,
    V2,
}

/// The two ends of a client's connection. IPv4 addresses are never in their mapped form.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct Addresses {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

const V2_SIGNATURE: &[u8; 12] = b"\r\n\r\n\0\r\nQUIT\n";
/// The length of the signature, version and command, family and transport, and length field.
const V2_FIXED_LEN: usize = 16;

#[cfg(test)]
mod tests;
