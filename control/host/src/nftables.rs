//! nftables. Changes go through the `nft` program. What is read often comes from the kernel, since
//! `nft` fetches every element of every set before it lists anything.

use std::collections::HashMap;
use std::io;

use netlink_packet_core::{NLM_F_DUMP, NlasIterator};

use crate::netlink::Netlink;
pub use crate::program::{find, run};
use crate::{Error, Family};

const GET_TABLES: u16 = 10 << 8 | 1;
const GET_CHAINS: u16 = 10 << 8 | 4;
const GET_SETS: u16 = 10 << 8 | 10;
const GET_OBJECTS: u16 = 10 << 8 | 19;
const FAMILIES: [(u8, Family); 3] = [(1, Family::Inet), (5, Family::Netdev), (7, Family::Bridge)];

/// The names of what a table has.
pub struct Contents {
    pub sets: Vec<String>,
    pub chains: Vec<String>,
    pub counters: Vec<String>,
}

/// Runs a script as one transaction.
pub fn apply(script: &str) -> Result<(), Error> {
    if script.is_empty() {
        return Ok(());
    }
    run("nft", &["-f", "-"], script).map(drop)
}

/// The host's tables, in the families that we use.
pub fn tables() -> Result<Vec<(Family, String)>, Error> {
    let tables = dump(GET_TABLES)?.into_iter().filter_map(|(family, table)| {
        let &(_, family) = FAMILIES.iter().find(|(number, _)| *number == family)?;
        Some((family, text(attribute(&table, 1)?)))
    });
    Ok(tables.collect())
}

/// The names of the host's chains in all families, each after that of its table.
pub fn chains() -> Result<Vec<(String, String)>, Error> {
    let names = |(_, chain): (u8, Vec<u8>)| {
        Some((text(attribute(&chain, 1)?), text(attribute(&chain, 3)?)))
    };
    Ok(dump(GET_CHAINS)?.into_iter().filter_map(names).collect())
}

/// Leaves out the names that we could not have given, such as those of anonymous sets.
pub fn contents(family: Family, table: &str) -> Result<Contents, Error> {
    let names = |kind, name_attribute| {
        let name = |(number, object): (u8, Vec<u8>)| {
            let is_ours =
                FAMILIES.contains(&(number, family)) && text(attribute(&object, 1)?) == table;
            let name = text(attribute(&object, name_attribute)?);
            let is_plain = name.starts_with(|first: char| first.is_ascii_lowercase())
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            (is_ours && is_plain).then_some(name)
        };
        Ok::<_, Error>(dump(kind)?.into_iter().filter_map(name).collect())
    };
    Ok(Contents {
        sets: names(GET_SETS, 2)?,
        chains: names(GET_CHAINS, 3)?,
        counters: names(GET_OBJECTS, 2)?,
    })
}

/// The packets and bytes of each counter of a table, by name.
pub fn counters(table: &str) -> Result<HashMap<String, (u64, u64)>, Error> {
    let counters = dump(GET_OBJECTS)?.into_iter().filter_map(|(_, object)| {
        let data = attribute(&object, 4)
            .filter(|_| attribute(&object, 1).map(text).as_deref() == Some(table))?;
        let count = |kind| Some(u64::from_be_bytes(attribute(data, kind)?.try_into().ok()?));
        Some((text(attribute(&object, 2)?), (count(2)?, count(1)?)))
    });
    Ok(counters.collect())
}

/// Each object's family and attributes.
fn dump(kind: u16) -> Result<Vec<(u8, Vec<u8>)>, Error> {
    let request = || -> io::Result<_> {
        Netlink::open(netlink_sys::protocols::NETLINK_NETFILTER)?.request(kind, NLM_F_DUMP, &[0; 4])
    };
    let replies = request().map_err(|error| Error::system("read nftables", error))?;
    let split = |(_, body): (u16, Vec<u8>)| Some((*body.first()?, body.get(4..)?.to_vec()));
    Ok(replies.into_iter().filter_map(split).collect())
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut all = NlasIterator::new(attributes).map_while(Result::ok);
    let found = all.find(|attribute| attribute.kind() == kind)?;
    let len = usize::from(found.length());
    found.into_inner().get(4..len)
}

fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.strip_suffix(b"\0").unwrap_or(value)).into_owned()
}
