//! Translates the configurations of HAProxy, nginx and MetalLB into Ringway's, and reports what
//! differs. Only `ringway import` calls it. The crate is internal and has no stable API.
//!
//! An importer parses its files into directives, and takes from them what it can put in a plan.
//! Every directive that it did not take is reported, so nothing is dropped in silence.
//!
//! Each module imports only those before it: `value`, `report`, `directive`, `placeholder`,
//! `source`, `networks`, `names`, `tls`, `plan`, `render`, and the three importers.

mod directive;
#[cfg(fuzzing)]
#[path = "../../../fuzz/import.rs"]
pub mod fuzz;
mod haproxy;
mod metallb;
mod names;
mod networks;
mod nginx;
mod placeholder;
mod plan;
mod render;
mod report;
mod source;
mod tls;
mod value;

use std::path::PathBuf;

use ringway_config::keys::Result;

pub use crate::report::{Class, Note};
use crate::source::Reader;
pub use crate::source::{Host, Surroundings};

/// A program whose configuration can be imported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Haproxy,
    Nginx,
    Metallb,
}

/// The result of an import.
#[derive(Debug)]
pub struct Import {
    /// Ringway's configuration, with the notes as comments.
    pub toml: String,
    /// What was not carried over exactly, in the order of the original.
    pub notes: Vec<Note>,
}

impl Import {
    /// Whether nothing that affects traffic was left out.
    pub fn is_complete(&self) -> bool {
        self.notes.iter().all(|note| note.class != Class::LeftOut)
    }
}

/// Translates these files, which together are one configuration. It fails only if they cannot be
/// read or parsed.
pub fn import(format: Format, paths: &[PathBuf], host: &dyn Surroundings) -> Result<Import> {
    let reader = &mut Reader::new(host);
    let (plan, mut notes) = match format {
        Format::Haproxy => haproxy::import(paths, reader)?,
        Format::Nginx => nginx::import(paths, reader)?,
        Format::Metallb => metallb::import(paths, reader)?,
    };
    notes.sort_by_key(|note| note.place.order);
    let toml = render::toml(plan, &notes);
    Ok(Import { toml, notes })
}
