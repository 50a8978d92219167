//! The state file's format, which every later release must read. It is one JSON object:
//!
//! ```text
//! {"version": 1, "state": {"owner": {…}, "sections": {"NAME": …}}, "crc32c": N}
//! ```
//!
//! The checksum is of the bytes of `state`. A reader skips the sections and fields that it does not
//! know, so adding one needs no new version.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use crc32c::{Crc32cWriter, crc32c};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::owner::Owner;

const VERSION: u64 = 1;

/// A part of the state, which is read and written on its own.
pub(super) trait Section: Send + Sync {
    fn name(&self) -> &'static str;
    /// A number that changes when the section needs to be written again.
    fn revision(&self) -> u64;
    /// Writes the section as one JSON value.
    fn write(&self, out: &mut dyn Write) -> serde_json::Result<()>;
}

/// Why a file is ignored.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unusable {
    #[error("there is none")]
    Absent,
    #[error("it cannot be read: {0}")]
    Unreadable(io::Error),
    /// The parser's message is left out, since it may quote a file that is not ours.
    #[error("it is damaged, or is no state file")]
    Damaged,
    #[error("it has format version {0}, and this release reads only {VERSION}")]
    Version(u64),
    #[error("it was written for another {0}")]
    Foreign(&'static str),
}

pub(super) struct Sections<'a>(BTreeMap<String, &'a RawValue>);

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    state: &'a RawValue,
    crc32c: u32,
}

#[derive(Deserialize)]
struct State<'a> {
    owner: Owner,
    #[serde(borrow)]
    sections: BTreeMap<String, &'a RawValue>,
}

pub(super) fn read<'a>(bytes: &'a [u8], reader: &Owner) -> Result<Sections<'a>, Unusable> {
    let Versioned { version } = parse(bytes)?;
    if version != VERSION {
        return Err(Unusable::Version(version));
    }
    let envelope: Envelope<'a> = parse(bytes)?;
    let state = envelope.state.get().as_bytes();
    if crc32c(state) != envelope.crc32c {
        return Err(Unusable::Damaged);
    }
    let State { owner, sections } = parse(state)?;
    match owner.difference(reader) {
        Some(what) => Err(Unusable::Foreign(what)),
        None => Ok(Sections(sections)),
    }
}

pub(super) fn write(
    mut out: impl Write,
    owner: &Owner,
    sections: &[Arc<dyn Section>],
) -> io::Result<()> {
    out.write_all(format!(r#"{{"version":{VERSION},"state":"#).as_bytes())?;
    let mut state = BufWriter::with_capacity(64 << 10, Crc32cWriter::new(&mut out));
    state.write_all(br#"{"owner":"#)?;
    serde_json::to_writer(&mut state, owner)?;
    state.write_all(br#","sections":{"#)?;
    for (index, section) in sections.iter().enumerate() {
        let comma = if index == 0 { "" } else { "," };
        write!(state, r#"{comma}"{}":"#, section.name())?;
        section.write(&mut state)?;
    }
    state.write_all(b"}}")?;
    let checksum = state.into_inner().map_err(io::Error::from)?.crc32c();
    out.write_all(format!(",\"crc32c\":{checksum}}}\n").as_bytes())
}

impl Sections<'_> {
    pub(super) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Unusable> {
        let section = self.0.get(name);
        section.map(|json| parse(json.get().as_bytes())).transpose()
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, Unusable> {
    serde_json::from_slice(json).map_err(|_| Unusable::Damaged)
}
