//! Names for operations in flight.

use crate::side::Side;

/// Names an operation in flight. A slot is not reused while any of its operations is in flight, so
/// no generation is needed. It has no padding, because the epoll engine keeps two for each socket.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[repr(Rust, packed(2))]
pub(crate) struct Token {
    pub(crate) op: Op,
    /// Distinguishes operations of the same kind on one slot, such as those on a connection's two
    /// sides.
    pub(crate) lane: u8,
    pub(crate) slot: u32,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Op {
    /// The worker's wake-up descriptor is readable.
    Wake,
    // For these, `slot` indexes the worker's ports.
    Accept,
    Requests,
    // For these, `slot` indexes its flows.
    Replies,
    GroReplies,
    // For these, `slot` indexes its connections.
    Connect,
    Receive,
    Send,
    Readable,
    Writable,
}

impl Op {
    const ALL: [Self; 10] = [
        Self::Wake,
        Self::Accept,
        Self::Requests,
        Self::Replies,
        Self::GroReplies,
        Self::Connect,
        Self::Receive,
        Self::Send,
        Self::Readable,
        Self::Writable,
    ];
}

impl Token {
    pub(crate) fn new(op: Op, slot: u32) -> Self {
        Self { op, lane: 0, slot }
    }

    pub(crate) fn on(op: Op, slot: u32, side: Side) -> Self {
        let lane = side as u8;
        Self { op, lane, slot }
    }

    pub(crate) fn side(self) -> Side {
        Side::BOTH[usize::from(self.lane & 1)]
    }

    /// Packs the token with 16 bits for the engine's own use.
    pub(super) fn pack(self, extra: u16) -> u64 {
        (self.op as u64) << 56
            | u64::from(self.lane) << 48
            | u64::from(extra) << 32
            | u64::from(self.slot)
    }

    /// Reverses `pack`. Returns `None` for bits that it never gives, such as `u64::MAX`.
    pub(super) fn unpack(bits: u64) -> Option<(Self, u16)> {
        let token = Self {
            op: *Op::ALL.get((bits >> 56) as usize)?,
            lane: (bits >> 48) as u8,
            slot: bits as u32,
        };
        Some((token, (bits >> 32) as u16))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operation_survives_packing() {
        for op in Op::ALL {
            let token = Token {
                op,
                lane: 0xfe,
                slot: u32::MAX - 1,
            };
            assert_eq!(Token::unpack(token.pack(0xabcd)), Some((token, 0xabcd)));
        }
        assert_eq!(Token::unpack(u64::MAX), None);
    }
}
