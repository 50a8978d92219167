//! Reads nftables objects and their counters over netlink.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use libc::{
    NFT_MSG_GETCHAIN, NFT_MSG_GETGEN, NFT_MSG_GETOBJ, NFT_MSG_GETSET, NFT_MSG_GETSETELEM,
    NFT_MSG_GETTABLE, c_int,
};
use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::netlink::{Attributes, Netlink, push_attribute};
use crate::{Error, Family, Transport};

// Attribute types from linux/netfilter/nf_tables.h, which libc lacks.
/// The table's name. It has this type in the messages of chains, rules, sets and objects too.
pub(crate) const NFTA_TABLE_NAME: u16 = 1;
pub(crate) const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
pub(crate) const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_EXPIRATION: u16 = 5;
const NFTA_SET_ELEM_EXPR: u16 = 7;
pub(crate) const NFTA_EXPR_DATA: u16 = 2;
pub(crate) const NFTA_DATA_VALUE: u16 = 1;
const NFTA_OBJ_NAME: u16 = 2;
const NFTA_OBJ_DATA: u16 = 4;
const NFTA_COUNTER_BYTES: u16 = 1;
const NFTA_COUNTER_PACKETS: u16 = 2;
const NFTA_GEN_ID: u16 = 1;
/// The size of `struct nfgenmsg`, which begins each message. Its first byte is the family.
pub(crate) const NFGENMSG_LEN: usize = 4;

/// The value of a counter.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

/// A table, chain, set or counter in a dump.
pub(crate) struct Object {
    /// The family, as an `NFPROTO_` number.
    pub(crate) family: c_int,
    pub(crate) table: String,
    pub(crate) name: String,
    pub(crate) attributes: Vec<u8>,
}

impl Count {
    /// Returns what was counted since `earlier`. A counter starts again from zero when its table is
    /// replaced.
    pub fn since(self, earlier: Self) -> Self {
        if self.packets < earlier.packets || self.bytes < earlier.bytes {
            return self;
        }
        Self {
            packets: self.packets - earlier.packets,
            bytes: self.bytes - earlier.bytes,
        }
    }

    fn read(counter: Attributes<'_>) -> Option<Self> {
        Some(Self {
            packets: u64::from_be_bytes(counter.array(NFTA_COUNTER_PACKETS)?),
            bytes: u64::from_be_bytes(counter.array(NFTA_COUNTER_BYTES)?),
        })
    }
}

/// Lists the host's tables, in the families that we use.
pub(crate) fn tables() -> Result<Vec<(Family, String)>, Error> {
    let tables = dump(NFT_MSG_GETTABLE, NFTA_TABLE_NAME)?.into_iter();
    Ok(tables
        .filter_map(|table| Some((family(table.family)?, table.name)))
        .collect())
}

/// Lists the host's chains in all families, as pairs of table name and chain name.
pub fn chains() -> Result<Vec<(String, String)>, Error> {
    let chains = dump(NFT_MSG_GETCHAIN, NFTA_CHAIN_NAME)?.into_iter();
    Ok(chains.map(|chain| (chain.table, chain.name)).collect())
}

/// Lists a table's sets, chains and counters, in that order, as pairs of `nft` keyword and name.
/// It leaves out names that we could not have given, such as those of anonymous sets.
pub(super) fn contents(ours: Family, table: &str) -> Result<Vec<(&'static str, String)>, Error> {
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
            if family(object.family) == Some(ours) && object.table == table && is_plain {
                contents.push((keyword, name));
            }
        }
    }
    Ok(contents)
}

/// Reads each named counter of a table.
pub fn counters(table: &str) -> Result<HashMap<String, Count>, Error> {
    let read = |object: Object| {
        let count = Count::read(Attributes(&object.attributes).get(NFTA_OBJ_DATA)?)?;
        (object.table == table).then_some((object.name, count))
    };
    let objects = dump(NFT_MSG_GETOBJ, NFTA_OBJ_NAME)?.into_iter();
    Ok(objects.filter_map(read).collect())
}

/// Reads the counters in a set of [`Element::Socket`](crate::Element::Socket)s, in an `inet` table.
/// A dump can skip an element while the set changes.
pub fn socket_counters(
    table: &str,
    set: &str,
) -> Result<Vec<(Transport, SocketAddr, Count)>, Error> {
    let read = |element: Attributes<'_>| {
        let count = Count::read(element.get(NFTA_SET_ELEM_EXPR)?.get(NFTA_EXPR_DATA)?)?;
        // Each part of a key is padded to four bytes.
        let key = element.get(NFTA_SET_ELEM_KEY)?.get(NFTA_DATA_VALUE)?.0;
        let (ip, &[protocol, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
        let address = SocketAddr::new(ip_address(ip)?, u16::from_be_bytes([high, low]));
        Some((Transport::from_number(protocol)?, address, count))
    };
    let mut counters = Vec::new();
    for_each_element(libc::NFPROTO_INET, table, set, |element| {
        counters.extend(read(element));
    })?;
    Ok(counters)
}

/// Reads the addresses in a dynamic set of an `inet` table, each with the time that it has left.
pub fn expiring_addresses(table: &str, set: &str) -> Result<Vec<(IpAddr, Duration)>, Error> {
    let read = |element: Attributes<'_>| {
        let ip = ip_address(element.get(NFTA_SET_ELEM_KEY)?.get(NFTA_DATA_VALUE)?.0)?;
        let millis = u64::from_be_bytes(element.array(NFTA_SET_ELEM_EXPIRATION)?);
        Some((ip, Duration::from_millis(millis)))
    };
    let mut addresses = Vec::new();
    for_each_element(libc::NFPROTO_INET, table, set, |element| {
        addresses.extend(read(element));
    })?;
    Ok(addresses)
}

/// Returns a number that changes with each transaction on any table.
pub(crate) fn generation() -> Result<u32, Error> {
    let mut generation = 0;
    ask(NFT_MSG_GETGEN, 0, &[0; NFGENMSG_LEN], |_, reply| {
        generation = reply.number(NFTA_GEN_ID).unwrap_or_default();
    })?;
    Ok(generation)
}

/// Lists all objects of the kind that `request` asks for.
pub(crate) fn dump(request: c_int, name_attribute: u16) -> Result<Vec<Object>, Error> {
    let read = |family, attributes: Attributes<'_>| {
        Some(Object {
            family,
            table: attributes.text(NFTA_TABLE_NAME)?,
            name: attributes.text(name_attribute)?,
            attributes: attributes.0.to_vec(),
        })
    };
    let mut objects = Vec::new();
    ask(request, NLM_F_DUMP, &[0; NFGENMSG_LEN], |family, reply| {
        objects.extend(read(family, reply));
    })?;
    Ok(objects)
}

pub(crate) fn for_each_element(
    family: c_int,
    table: &str,
    set: &str,
    mut each: impl FnMut(Attributes<'_>),
) -> Result<(), Error> {
    dump_within(NFT_MSG_GETSETELEM, family, table, set, |reply| {
        let elements = reply.get(NFTA_SET_ELEM_LIST_ELEMENTS).unwrap_or_default();
        for (_, element) in elements.iter() {
            each(element);
        }
    })
}

/// Dumps the contents of the chain or the set called `name`.
pub(crate) fn dump_within(
    request: c_int,
    family: c_int,
    table: &str,
    name: &str,
    mut each: impl FnMut(Attributes<'_>),
) -> Result<(), Error> {
    // `NFTA_RULE_CHAIN` and `NFTA_SET_ELEM_LIST_SET` have the same value.
    const NAME: u16 = 2;
    let mut body = vec![family as u8, 0, 0, 0];
    push_attribute(&mut body, NFTA_TABLE_NAME, format!("{table}\0").as_bytes());
    push_attribute(&mut body, NAME, format!("{name}\0").as_bytes());
    ask(request, NLM_F_DUMP, &body, |_, reply| each(reply))
}

/// Reads an IP address of either version from its bytes.
pub(crate) fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// Sends a request, and calls `each` with the family and the attributes of each reply.
fn ask(
    request: c_int,
    flags: u16,
    body: &[u8],
    mut each: impl FnMut(c_int, Attributes<'_>),
) -> Result<(), Error> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | request) as u16;
    let read = |_, reply: &[u8]| {
        if let Some(([family, ..], attributes)) = reply.split_first_chunk::<NFGENMSG_LEN>() {
            each((*family).into(), Attributes(attributes));
        }
    };
    Netlink::open(NETLINK_NETFILTER)
        .and_then(|socket| socket.for_each_reply(kind, flags, body, read))
        .map_err(|error| Error::system("read nftables", error))
}

/// Returns `None` for a family that we do not use.
fn family(number: c_int) -> Option<Family> {
    match number {
        libc::NFPROTO_INET => Some(Family::Inet),
        libc::NFPROTO_NETDEV => Some(Family::Netdev),
        libc::NFPROTO_BRIDGE => Some(Family::Bridge),
        _ => None,
    }
}
