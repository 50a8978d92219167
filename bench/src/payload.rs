//! The payload that clients send and verify.
//!
//! Every payload is a slice of one pseudo-random pattern, so sending needs no preparation and
//! verifying is one `memcmp`. `load` and `serve` of different releases must agree on all of this.

use std::sync::LazyLock;

/// The most that one read or write moves.
pub(crate) const CHUNK: usize = 256 * 1024;

/// A position in the endlessly repeated pattern.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cursor(usize);

impl Cursor {
    /// Derives a position from `key`. Adjacent keys give distant positions, so the bytes of another
    /// connection fail verification.
    pub(crate) fn new(key: u64) -> Self {
        Self((mix(key) % PERIOD as u64) as usize)
    }

    /// The next `len` bytes, or [`CHUNK`] if that is less.
    pub(crate) fn peek(self, len: usize) -> &'static [u8] {
        &PATTERN[self.0..self.0 + len.min(CHUNK)]
    }

    pub(crate) fn advance(&mut self, len: usize) {
        self.0 = (self.0 + len) % PERIOD;
    }

    /// Returns whether `bytes` come next in the pattern, and advances past them.
    pub(crate) fn verify(&mut self, bytes: &[u8]) -> bool {
        let matches = self.peek(bytes.len()) == bytes;
        self.advance(bytes.len());
        matches
    }
}

/// The opening bytes by which a TCP client asks for something other than a plain echo.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Hello {
    /// Echo this many bytes, the hello included, then close.
    EchoAndClose { len: u64 },
    /// Send the pattern from `Cursor::new(key)` until the client leaves.
    Stream { key: u64 },
}

impl Hello {
    pub(crate) const LEN: usize = 16;
    /// The start of a hello. The pattern never holds 0xff, so no plain request can look like one.
    const MAGIC: &[u8; 7] = b"\xffbench1";

    pub(crate) fn encode(self) -> [u8; Self::LEN] {
        let (kind, argument) = match self {
            Self::EchoAndClose { len } => (b'c', len),
            Self::Stream { key } => (b's', key),
        };
        let mut bytes = [kind; Self::LEN];
        bytes[..7].copy_from_slice(Self::MAGIC);
        bytes[8..].copy_from_slice(&argument.to_be_bytes());
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (kind, rest) = bytes.strip_prefix(Self::MAGIC)?.split_first()?;
        let argument = u64::from_be_bytes(*rest.first_chunk()?);
        match kind {
            b'c' => Some(Self::EchoAndClose { len: argument }),
            b's' => Some(Self::Stream { key: argument }),
            _ => None,
        }
    }

    /// Whether `bytes` could be the start of a hello that has not fully arrived.
    pub(crate) fn is_incomplete(bytes: &[u8]) -> bool {
        bytes.len() < Self::LEN && bytes.iter().zip(Self::MAGIC).all(|(a, b)| a == b)
    }
}

/// Writes a datagram: its sequence number, then a slice of the pattern that depends on that number
/// and the flow.
pub(crate) fn fill_datagram(datagram: &mut [u8], flow: u64, sequence: u64) {
    let (header, body) = datagram.split_at_mut(size_of::<u64>());
    header.copy_from_slice(&sequence.to_be_bytes());
    body.copy_from_slice(Cursor::new(mix(flow) ^ sequence).peek(body.len()));
}

/// The sequence number of a datagram, if it is intact and belongs to `flow`.
pub(crate) fn verify_datagram(datagram: &[u8], flow: u64) -> Option<u64> {
    let (header, body) = datagram.split_first_chunk()?;
    let sequence = u64::from_be_bytes(*header);
    let intact = Cursor::new(mix(flow) ^ sequence).verify(body);
    intact.then_some(sequence)
}

/// The pattern's length. It is prime, so that losing or repeating whole buffers never lines the
/// pattern up again, and small enough to stay in the cache.
const PERIOD: usize = 262_147;

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..PERIOD + CHUNK)
        .map(|index| (mix((index % PERIOD) as u64) % 0xff) as u8)
        .collect()
});

/// SplitMix64. A crate's generator may change between versions, and this must not.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_verifies_however_it_is_cut() {
        let (mut sender, mut receiver) = (Cursor::new(7), Cursor::new(7));
        let mut stream = Vec::new();
        for _ in 0..4 {
            stream.extend_from_slice(sender.peek(CHUNK));
            sender.advance(CHUNK);
        }
        assert!(stream.chunks(1021).all(|chunk| receiver.verify(chunk)));
        assert!(!Cursor::new(8).verify(&stream[..16]));
    }

    #[test]
    fn any_changed_byte_or_another_flow_spoils_a_datagram() {
        let mut datagram = [0; 16];
        fill_datagram(&mut datagram, 3, 99);
        assert_eq!(verify_datagram(&datagram, 3), Some(99));
        assert_eq!(verify_datagram(&datagram, 4), None);
        for index in 0..datagram.len() {
            let mut changed = datagram;
            changed[index] ^= 1;
            assert_eq!(verify_datagram(&changed, 3), None);
        }
    }

    #[test]
    fn every_prefix_of_a_hello_is_incomplete() {
        let hello = Hello::Stream { key: 5 };
        let bytes = hello.encode();
        assert!((0..Hello::LEN).all(|len| Hello::is_incomplete(&bytes[..len])));
        assert_eq!(Hello::decode(&bytes), Some(hello));
        assert!(!PATTERN.contains(&bytes[0]));
    }
}
