//! Reads the names of nftables objects, and the values of counters, over netlink.

use std::collections::HashMap;

use libc::{NFT_MSG_GETCHAIN, NFT_MSG_GETOBJ, NFT_MSG_GETSET, NFT_MSG_GETTABLE, c_int};
use netlink_packet_core::{NLM_F_DUMP, NlasIterator};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::netlink::Netlink;
use crate::{Error, Family};

// Attribute types from linux/netfilter/nf_tables.h, which libc lacks.
/// The table's name. `NFTA_CHAIN_TABLE`, `NFTA_SET_TABLE` and `NFTA_OBJ_TABLE` have the same value.
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_SET_NAME: u16 = 2;
const NFTA_OBJ_NAME: u16 = 2;
const NFTA_OBJ_DATA: u16 = 4;
const NFTA_COUNTER_BYTES: u16 = 1;
const NFTA_COUNTER_PACKETS: u16 = 2;
/// The size of `struct nfgenmsg`, which begins each message. Its first byte is the family.
const NFGENMSG_LEN: usize = 4;

/// A table, chain, set or counter in a dump.
struct Object {
    /// `None` for a family that we do not use.
    family: Option<Family>,
    table: String,
    name: String,
    attributes: Vec<u8>,
}

/// Lists the host's tables, in the families that we use.
pub(crate) fn tables() -> Result<Vec<(Family, String)>, Error> {
    let tables = dump(NFT_MSG_GETTABLE, NFTA_TABLE_NAME)?;
    Ok(tables
        .filter_map(|table| Some((table.family?, table.name)))
        .collect())
}

/// Lists the host's chains in all families, as pairs of table name and chain name.
pub(crate) fn chains() -> Result<Vec<(String, String)>, Error> {
    let chains = dump(NFT_MSG_GETCHAIN, NFTA_CHAIN_NAME)?;
    Ok(chains.map(|chain| (chain.table, chain.name)).collect())
}

/// Lists a table's sets, chains and counters, in that order, as pairs of `nft` keyword and name.
/// It leaves out names that we could not have given, such as those of anonymous sets.
pub(super) fn contents(family: Family, table: &str) -> Result<Vec<(&'static str, String)>, Error> {
    let mut contents = Vec::new();
    for (keyword, request, name_attribute) in [
        ("set", NFT_MSG_GETSET, NFTA_SET_NAME),
        ("chain", NFT_MSG_GETCHAIN, NFTA_CHAIN_NAME),
        ("counter", NFT_MSG_GETOBJ, NFTA_OBJ_NAME),
    ] {
        for object in dump(request, name_attribute)? {
            let name = object.name;
            let is_plain = name.starts_with(|first: char| first.is_ascii_lowercase())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if object.family == Some(family) && object.table == table && is_plain {
                contents.push((keyword, name));
            }
        }
    }
    Ok(contents)
}

/// Reads the packets and bytes of each counter of a table, by name.
pub fn counters(table: &str) -> Result<HashMap<String, (u64, u64)>, Error> {
    let read = |object: Object| {
        let data = attribute(&object.attributes, NFTA_OBJ_DATA)?;
        let count = |kind| Some(u64::from_be_bytes(attribute(data, kind)?.try_into().ok()?));
        let counts = (count(NFTA_COUNTER_PACKETS)?, count(NFTA_COUNTER_BYTES)?);
        (object.table == table).then_some((object.name, counts))
    };
    let objects = dump(NFT_MSG_GETOBJ, NFTA_OBJ_NAME)?;
    Ok(objects.filter_map(read).collect())
}

/// Lists all objects of the kind that `request` asks for.
fn dump(request: c_int, name_attribute: u16) -> Result<impl Iterator<Item = Object>, Error> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | request) as u16;
    let replies = Netlink::open(NETLINK_NETFILTER)
        .and_then(|socket| socket.request(kind, NLM_F_DUMP, &[0; NFGENMSG_LEN]))
        .map_err(|error| Error::system("read nftables", error))?;
    Ok(replies.into_iter().filter_map(move |(_, body)| {
        let attributes = body.get(NFGENMSG_LEN..)?;
        Some(Object {
            family: match body[0].into() {
                libc::NFPROTO_INET => Some(Family::Inet),
                libc::NFPROTO_NETDEV => Some(Family::Netdev),
                libc::NFPROTO_BRIDGE => Some(Family::Bridge),
                _ => None,
            },
            table: text(attribute(attributes, NFTA_TABLE_NAME)?),
            name: text(attribute(attributes, name_attribute)?),
            attributes: attributes.to_vec(),
        })
    }))
}

/// Returns the payload of the first attribute of type `kind`.
fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut all = NlasIterator::new(attributes).map_while(Result::ok);
    let found = all.find(|attribute| attribute.kind() == kind)?;
    let len = usize::from(found.length());
    found.into_inner().get(4..len)
}

fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.strip_suffix(b"\0").unwrap_or(value)).into_owned()
}
