//! The type-length-value block of a version 2 header.

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(super) const CRC32C: u8 = 0x03;

/// A well-formed TLV block, kept byte for byte, except that a checksum's value is zero.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "Vec<u8>")]
pub struct Tlvs(Box<[u8]>);

impl Tlvs {
    /// Each type with its value. A checksum is left out: it only concerns one hop.
    pub fn iter(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let fields = fields(&self.0).flatten().filter(|f| f.kind != CRC32C);
        fields.map(|field| (field.kind, &self.0[field.value]))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Copies the block of a header that `decode` has checked.
    pub(crate) fn copy_of(block: &[u8]) -> Self {
        let mut copy: Box<[u8]> = block.into();
        if let Some(checksum) = checksum_range(block) {
            copy[checksum].fill(0);
        }
        Self(copy)
    }

    /// Whether `copy_of(block)` would equal this, found without allocating.
    pub(crate) fn matches(&self, block: &[u8]) -> bool {
        let skip = checksum_range(&self.0).unwrap_or_default();
        self.0.len() == block.len()
            && self.0[..skip.start] == block[..skip.start]
            && self.0[skip.end..] == block[skip.end..]
    }

    /// Returns a copy in which each of these types has the given value, or is left out. Each value
    /// must fit a 16-bit length.
    pub(crate) fn replacing(&self, own: &[(u8, Option<&[u8]>)]) -> Self {
        let kept = fields(&self.0)
            .flatten()
            .filter(|field| own.iter().all(|&(kind, _)| kind != field.kind))
            .map(|field| (field.kind, &self.0[field.value]));
        let added = own.iter().filter_map(|&(kind, value)| Some((kind, value?)));
        let mut block = Vec::new();
        for (kind, value) in kept.chain(added) {
            block.push(kind);
            block.extend((value.len() as u16).to_be_bytes());
            block.extend(value);
        }
        Self(block.into())
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl TryFrom<Vec<u8>> for Tlvs {
    type Error = &'static str;

    fn try_from(block: Vec<u8>) -> Result<Self, Self::Error> {
        let is_sound = |field: Field| field.kind != CRC32C || field.value.len() == 4;
        let is_whole = fields(&block).all(|field| field.is_some_and(is_sound));
        (is_whole && block.len() <= super::MAX_LEN)
            .then(|| Self::copy_of(&block))
            .ok_or("not a block of TLVs")
    }
}

pub(super) struct Field {
    pub(super) kind: u8,
    pub(super) value: Range<usize>,
}

/// Iterates over a block's fields. It yields `None`, and then ends, where one runs past the block.
pub(super) fn fields(block: &[u8]) -> impl Iterator<Item = Option<Field>> {
    let mut position = 0;
    std::iter::from_fn(move || {
        let field = match block[position..] {
            [] => return None,
            [kind, high, low, ref rest @ ..] => {
                let len = usize::from(u16::from_be_bytes([high, low]));
                let value = position + 3..position + 3 + len;
                (len <= rest.len()).then_some(Field { kind, value })
            }
            _ => None,
        };
        position = field.as_ref().map_or(block.len(), |field| field.value.end);
        Some(field)
    })
}

pub(super) fn checksum_range(block: &[u8]) -> Option<Range<usize>> {
    let checksum = fields(block).flatten().find(|field| field.kind == CRC32C);
    checksum.map(|field| field.value)
}
