//! The unprotected part of a packet's header, in versions 1 (RFC 9000) and 2 (RFC 9369).

use std::ops::Deref;

use rustls::quic::Version;

pub(super) const MAX_ID_LEN: usize = 20;
pub(super) const VERSION_1: u32 = 1;
pub(super) const VERSION_2: u32 = 0x6b33_43cf;
const LONG_FORM: u8 = 0x80;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct ConnectionId {
    len: u8,
    /// The bytes after `len` are zero.
    bytes: [u8; MAX_ID_LEN],
}

/// The connection that a datagram's first packet is addressed to.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Destination {
    Initial(ConnectionId),
    ZeroRtt(ConnectionId),
    Handshake(ConnectionId),
    /// A short header does not say how long its ID is. These are the bytes that begin with it.
    Short(ConnectionId),
    /// A long header of another version, or a broken one.
    Unknown,
}

pub(super) struct LongHeader<'a> {
    pub(super) version: Version,
    pub(super) kind: PacketType,
    pub(super) destination: ConnectionId,
    pub(super) source: ConnectionId,
    /// The rest of the datagram.
    pub(super) rest: &'a [u8],
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum PacketType {
    Initial,
    ZeroRtt,
    Handshake,
    Retry,
}

impl ConnectionId {
    /// Returns `None` if there are too many bytes.
    pub(crate) fn new(id: &[u8]) -> Option<Self> {
        (id.len() <= MAX_ID_LEN).then(|| Self::prefix_of(id))
    }

    fn prefix_of(all: &[u8]) -> Self {
        let len = all.len().min(MAX_ID_LEN);
        let mut bytes = [0; MAX_ID_LEN];
        bytes[..len].copy_from_slice(&all[..len]);
        let len = len as u8;
        Self { len, bytes }
    }
}

impl Deref for ConnectionId {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl Destination {
    pub(crate) fn of(datagram: &[u8]) -> Self {
        if datagram.first().is_none_or(|first| first & LONG_FORM == 0) {
            let rest = datagram.get(1..).unwrap_or_default();
            return Self::Short(ConnectionId::prefix_of(rest));
        }
        let Some(header) = LongHeader::parse(datagram) else {
            return Self::Unknown;
        };
        match header.kind {
            PacketType::Initial => Self::Initial(header.destination),
            PacketType::ZeroRtt => Self::ZeroRtt(header.destination),
            PacketType::Handshake => Self::Handshake(header.destination),
            // Only servers send these.
            PacketType::Retry => Self::Unknown,
        }
    }

    /// Returns the packet's ID, supposing that it has `len` bytes.
    pub(super) fn id_of_len(&self, len: usize) -> Option<ConnectionId> {
        match self {
            Self::Short(bytes) => bytes.get(..len).map(ConnectionId::prefix_of),
            Self::Initial(id) | Self::ZeroRtt(id) | Self::Handshake(id) => {
                (id.len() == len).then_some(*id)
            }
            Self::Unknown => None,
        }
    }
}

impl<'a> LongHeader<'a> {
    /// The fixed bit is not checked, since peers may agree to vary it (RFC 9287).
    pub(super) fn parse(mut packet: &'a [u8]) -> Option<Self> {
        use PacketType::{Handshake, Initial, Retry, ZeroRtt};
        let first = packet.split_off_first().filter(|&it| it & LONG_FORM != 0)?;
        let (version, mut rest) = packet.split_first_chunk()?;
        let (version, kinds) = match u32::from_be_bytes(*version) {
            VERSION_1 => (Version::V1, [Initial, ZeroRtt, Handshake, Retry]),
            VERSION_2 => (Version::V2, [Retry, Initial, ZeroRtt, Handshake]),
            _ => return None,
        };
        let mut id = || {
            let len = usize::from(*rest.split_off_first()?);
            ConnectionId::new(rest.split_off(..len)?)
        };
        Some(Self {
            version,
            kind: kinds[usize::from(first >> 4 & 3)],
            destination: id()?,
            source: id()?,
            rest,
        })
    }
}

pub(crate) fn is_version_negotiation(datagram: &[u8]) -> bool {
    matches!(datagram, [LONG_FORM..=u8::MAX, 0, 0, 0, 0, ..])
}
