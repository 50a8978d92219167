//! Netlink attributes, for the families that no crate describes: nftables and conntrack.

use netlink_packet_core::NlasIterator;

const HEADER_LEN: usize = 4;

/// A list of attributes, or the payload of one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes<'a>(pub(crate) &'a [u8]);

impl<'a> Attributes<'a> {
    /// Lists the type and the payload of each attribute.
    pub(crate) fn iter(self) -> impl Iterator<Item = (u16, Self)> {
        let all = NlasIterator::new(self.0).map_while(Result::ok);
        all.filter_map(|attribute| {
            let (kind, len) = (attribute.kind(), usize::from(attribute.length()));
            Some((kind, Self(attribute.into_inner().get(HEADER_LEN..len)?)))
        })
    }

    /// Returns the payload of the first attribute of type `kind`.
    pub(crate) fn get(self, kind: u16) -> Option<Self> {
        let mut all = self.iter();
        all.find_map(|(found, payload)| (found == kind).then_some(payload))
    }

    pub(crate) fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.0.try_into().ok()
    }

    /// Reads a number in network byte order, as netfilter writes them.
    pub(crate) fn number(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    pub(crate) fn text(self, kind: u16) -> Option<String> {
        let text = self.get(kind)?.0.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }
}

/// Appends an attribute to a message.
pub(crate) fn push_attribute(message: &mut Vec<u8>, kind: u16, payload: &[u8]) {
    message.extend(((HEADER_LEN + payload.len()) as u16).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(payload);
    message.resize(message.len().next_multiple_of(4), 0);
}
