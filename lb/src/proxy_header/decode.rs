//! Finding and checking a header at the start of untrusted bytes.

use std::net::SocketAddr;

use proxy_protocol::{ProxyHeader, version1, version2};

use super::{Addresses, V2_FIXED_LEN, V2_SIGNATURE, Version, tlv};
use crate::addr::canonical;

/// The longest version 2 header that we take.
pub const MAX_LEN: usize = 16 * 1024;

const V1_SIGNATURE: &[u8] = b"PROXY ";
const V1_MAX_LEN: usize = 107;

#[derive(Debug, Eq, PartialEq)]
pub struct Decoded<'a> {
    pub version: Version,
    /// How many bytes the header takes; the rest is payload.
    pub len: usize,
    /// The addresses in the header. It is `None` where the socket's own apply: for LOCAL, UNKNOWN,
    /// UNSPEC, or a family that is not IP.
    pub addresses: Option<Addresses>,
    pub tlvs: &'a [u8],
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Invalid {
    /// The bytes begin with neither signature.
    Missing,
    Malformed,
    TooLong,
    Checksum,
}

/// Decodes the header that `bytes` begin with. Returns `Ok(None)` while it is incomplete.
pub fn decode(bytes: &[u8]) -> Result<Option<Decoded<'_>>, Invalid> {
    let begins = |signature: &[u8]| bytes.iter().zip(signature).all(|(a, b)| a == b);
    if begins(V2_SIGNATURE) {
        frame_v2(bytes)?.map(decode_v2).transpose()
    } else if begins(V1_SIGNATURE) {
        frame_v1(bytes)?.map(decode_v1).transpose()
    } else {
        Err(Invalid::Missing)
    }
}

fn frame_v1(bytes: &[u8]) -> Result<Option<&[u8]>, Invalid> {
    let mut line = bytes.iter().take(V1_MAX_LEN - 1);
    match line.position(|byte| matches!(byte, b'\r' | b'\n')) {
        Some(end) => match bytes[end..] {
            [b'\r', b'\n', ..] => Ok(Some(&bytes[..end + 2])),
            [b'\r'] => Ok(None),
            _ => Err(Invalid::Malformed),
        },
        None if bytes.len() >= V1_MAX_LEN - 1 => Err(Invalid::TooLong),
        None => Ok(None),
    }
}

fn decode_v1(header: &[u8]) -> Result<Decoded<'_>, Invalid> {
    let line = &header[V1_SIGNATURE.len()..header.len() - 2];
    let words: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let is_number = |word: &[u8]| word.iter().all(u8::is_ascii_digit);
    let addresses = match words[..] {
        [b"UNKNOWN", ..] => None,
        [b"TCP4" | b"TCP6", _, _, from, to] if is_number(from) && is_number(to) => {
            addresses(header)?
        }
        _ => return Err(Invalid::Malformed),
    };
    Ok(Decoded {
        version: Version::V1,
        len: header.len(),
        addresses,
        tlvs: &[],
    })
}

fn frame_v2(bytes: &[u8]) -> Result<Option<&[u8]>, Invalid> {
    let Some(&[.., command, _, high, low]) = bytes.first_chunk::<V2_FIXED_LEN>() else {
        return Ok(None);
    };
    if !matches!(command, 0x20 | 0x21) {
        return Err(Invalid::Malformed);
    }
    let len = V2_FIXED_LEN + usize::from(u16::from_be_bytes([high, low]));
    if len > MAX_LEN {
        return Err(Invalid::TooLong);
    }
    Ok(bytes.get(..len))
}

fn decode_v2(header: &[u8]) -> Result<Decoded<'_>, Invalid> {
    let mut decoded = Decoded {
        version: Version::V2,
        len: header.len(),
        addresses: None,
        tlvs: &[],
    };
    let is_local = header[12] == 0x20;
    if is_local {
        return Ok(decoded);
    }
    // This also checks that the family and transport exist, and that the addresses fit.
    let claimed = addresses(header)?;
    let has_transport = header[13] & 0x0f != 0;
    decoded.addresses = claimed.filter(|_| has_transport);
    let address_len = match header[13] >> 4 {
        1 => 12,
        2 => 36,
        3 => 216,
        // With no family, nobody can tell where addresses end and TLVs begin.
        _ => return Ok(decoded),
    };
    let tlv_start = V2_FIXED_LEN + address_len;
    check_tlvs(header, tlv_start)?;
    decoded.tlvs = &header[tlv_start..];
    Ok(decoded)
}

fn check_tlvs(header: &[u8], start: usize) -> Result<(), Invalid> {
    let mut checksum_at = None;
    for field in tlv::fields(&header[start..]) {
        let field = field.ok_or(Invalid::Malformed)?;
        if field.kind == tlv::CRC32C
            && (field.value.len() != 4 || checksum_at.replace(field.value.start).is_some())
        {
            return Err(Invalid::Malformed);
        }
    }
    let Some(offset) = checksum_at else {
        return Ok(());
    };
    let (before, rest) = header.split_at(start + offset);
    let (claimed, after) = rest.split_at(4);
    let parts = [before, &[0; 4], after];
    let actual = parts.into_iter().fold(0, crc32c::crc32c_append);
    if claimed != actual.to_be_bytes() {
        return Err(Invalid::Checksum);
    }
    Ok(())
}

/// Reads the addresses from a complete header.
fn addresses(mut header: &[u8]) -> Result<Option<Addresses>, Invalid> {
    use {version1::ProxyAddresses as V1, version2::ProxyAddresses as V2};

    let pair = |source: SocketAddr, destination: SocketAddr| {
        Some(Addresses {
            source: canonical(source),
            destination: canonical(destination),
        })
    };
    let parsed = proxy_protocol::parse(&mut header).or(Err(Invalid::Malformed))?;
    Ok(match parsed {
        ProxyHeader::Version1 { addresses } => match addresses {
            V1::Ipv4 {
                source,
                destination,
            } => pair(source.into(), destination.into()),
            V1::Ipv6 {
                source,
                destination,
            } => pair(source.into(), destination.into()),
            V1::Unknown => None,
        },
        ProxyHeader::Version2 { addresses, .. } => match addresses {
            V2::Ipv4 {
                source,
                destination,
            } => pair(source.into(), destination.into()),
            V2::Ipv6 {
                source,
                destination,
            } => pair(source.into(), destination.into()),
            _ => None,
        },
        _ => None,
    })
}
