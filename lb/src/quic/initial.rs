//! Reading the ClientHello in a client's Initial packets.
//!
//! Their keys follow from the connection ID (RFC 9001, section 5.2), so anyone can read them.

use std::ops::Range;

use rustls::Side;
use rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256;
use rustls::quic::{DirectionalKeys, Suite};

use super::header::{LongHeader, PacketType};
use crate::tls::{Hello, Invalid};

const PADDING: u64 = 0x00;
const PING: u64 = 0x01;
const ACK: u64 = 0x02;
const ACK_WITH_ECN: u64 = 0x03;
const CRYPTO: u64 = 0x06;
const CONNECTION_CLOSE: u64 = 0x1c;

const MAX_NUMBER_LEN: usize = 4;

/// Joins the CRYPTO frames of one connection, which may come in any order and may overlap. It keeps
/// only what it is given, so the caller bounds its memory by bounding the datagrams.
#[derive(Default)]
pub(crate) struct InitialReader {
    /// The frames' data, in the order of arrival.
    data: Vec<u8>,
    /// Each frame's offset in the hello, and its place in `data`.
    frames: Vec<(u32, Range<u32>)>,
}

/// One of the packets that are coalesced in a datagram.
struct Packet<'a> {
    header: LongHeader<'a>,
    bytes: &'a [u8],
    /// Where the packet number begins in `bytes`.
    number_at: usize,
}

impl InitialReader {
    /// Adds a datagram. Returns `None` while the hello is incomplete.
    ///
    /// [`Invalid::NotTls`] says that the datagram could not be decrypted, and has changed nothing.
    pub(crate) fn read(&mut self, mut datagram: &[u8]) -> Result<Option<Hello>, Invalid> {
        let first = LongHeader::parse(datagram).ok_or(Invalid::NotTls)?;
        let mut keys = None;
        let mut is_readable = first.kind == PacketType::ZeroRtt;
        while let Some(packet) = Packet::split_off(&mut datagram) {
            // A server ignores the packets that follow one of another connection (RFC 9000,
            // section 12.2).
            if packet.header.destination != first.destination {
                break;
            }
            if packet.header.kind != PacketType::Initial {
                continue;
            }
            let derive = || suite().keys(&first.destination, Side::Server, first.version);
            if let Some(payload) = packet.decrypt(&keys.get_or_insert_with(derive).remote) {
                is_readable = true;
                self.read_frames(&payload)?;
            }
        }
        if !is_readable {
            return Err(Invalid::NotTls);
        }
        Hello::from_message(&self.join()?)
    }

    fn read_frames(&mut self, mut payload: &[u8]) -> Result<(), Invalid> {
        while !payload.is_empty() {
            let (offset, data) = split_off_frame(&mut payload).ok_or(Invalid::Malformed)?;
            if data.is_empty() {
                continue;
            }
            let offset = u32::try_from(offset).or(Err(Invalid::TooLong))?;
            let start = self.data.len() as u32;
            self.data.extend_from_slice(data);
            self.frames.push((offset, start..self.data.len() as u32));
        }
        Ok(())
    }

    /// Returns the hello's bytes up to the first gap.
    fn join(&mut self) -> Result<Vec<u8>, Invalid> {
        self.frames.sort_by_key(|&(offset, _)| offset);
        let mut message = Vec::new();
        for (offset, range) in &self.frames {
            let Some(known) = message.get(*offset as usize..) else {
                break;
            };
            let data = &self.data[range.start as usize..range.end as usize];
            let (repeated, new) = data.split_at(data.len().min(known.len()));
            // Refuse frames that disagree, since a backend might believe the one that we did not
            // route by.
            if !known.starts_with(repeated) {
                return Err(Invalid::Malformed);
            }
            message.extend_from_slice(new);
        }
        Ok(message)
    }
}

impl<'a> Packet<'a> {
    fn split_off(datagram: &mut &'a [u8]) -> Option<Self> {
        let header = LongHeader::parse(datagram)?;
        let mut rest = header.rest;
        match header.kind {
            PacketType::Initial => _ = vector(&mut rest)?,
            PacketType::ZeroRtt | PacketType::Handshake => {}
            PacketType::Retry => return None,
        }
        let protected = vector(&mut rest)?;
        let bytes = datagram.split_off(..datagram.len() - rest.len())?;
        Some(Self {
            header,
            bytes,
            number_at: bytes.len() - protected.len(),
        })
    }

    fn decrypt(&self, keys: &DirectionalKeys) -> Option<Vec<u8>> {
        let sample = self.bytes.get(self.number_at + MAX_NUMBER_LEN..)?;
        let sample = sample.get(..keys.header.sample_len())?;
        let mut header = self.bytes[..self.number_at + MAX_NUMBER_LEN].to_vec();
        let (front, number) = header.split_at_mut(self.number_at);
        let first = &mut front[0];
        keys.header.decrypt_in_place(sample, first, number).ok()?;
        let number_len = usize::from(*first & 3) + 1;
        // Nothing has been acknowledged yet, so the client has not shortened the number.
        let number = big_endian(0, &number[..number_len]);
        header.truncate(self.number_at + number_len);

        let mut payload = self.bytes[header.len()..].to_vec();
        let plain = keys.packet.decrypt_in_place(number, &header, &mut payload);
        let len = plain.ok()?.len();
        payload.truncate(len);
        Some(payload)
    }
}

/// The cipher suite of all Initial packets.
pub(super) fn suite() -> Suite {
    let suite = TLS13_AES_128_GCM_SHA256.tls13();
    let suite = suite.and_then(|suite| suite.quic_suite());
    suite.expect("aws-lc-rs has this suite for QUIC")
}

/// Returns the offset and the data of a CRYPTO frame, and no data for the other frames that an
/// Initial packet may have.
fn split_off_frame<'a>(payload: &mut &'a [u8]) -> Option<(u64, &'a [u8])> {
    match varint(payload)? {
        CRYPTO => return Some((varint(payload)?, vector(payload)?)),
        PADDING | PING => {}
        kind @ (ACK | ACK_WITH_ECN) => {
            skip_varints(payload, 2)?;
            let ranges = varint(payload)?;
            let ecn_counts = if kind == ACK { 0 } else { 3 };
            skip_varints(payload, 1 + 2 * ranges + ecn_counts)?;
        }
        CONNECTION_CLOSE => {
            skip_varints(payload, 2)?;
            vector(payload)?;
        }
        _ => return None,
    }
    Some((0, &[]))
}

/// Reads the bytes that follow their length.
fn vector<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = usize::try_from(varint(bytes)?).ok()?;
    bytes.split_off(..len)
}

fn skip_varints(bytes: &mut &[u8], count: u64) -> Option<()> {
    (0..count).try_for_each(|_| varint(bytes).map(drop))
}

/// Reads a variable-length integer (RFC 9000, section 16).
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let first = *bytes.split_off_first()?;
    let rest = bytes.split_off(..(1 << (first >> 6)) - 1)?;
    Some(big_endian(first & 0x3f, rest))
}

fn big_endian(first: u8, rest: &[u8]) -> u64 {
    let append = |number, &byte| number << 8 | u64::from(byte);
    rest.iter().fold(first.into(), append)
}
