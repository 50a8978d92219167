//! Notes on what was not carried over exactly.

use std::fmt::{self, Display};

use ringway_config::keys::Origin;
use ringway_config::text::printable;

/// What became of a directive that was not carried over exactly.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Class {
    NotNeeded,
    Approximated,
    /// Left out, with no effect on traffic.
    LeftOutHarmlessly,
    LeftOut,
}

impl Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotNeeded => "not needed",
            Self::Approximated => "approximated",
            Self::LeftOutHarmlessly | Self::LeftOut => "left out",
        })
    }
}

/// Where a directive stands in the original.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Place {
    pub(crate) origin: Origin,
    /// Its position among the directives of all files, from 1.
    pub(crate) order: usize,
    /// The `order` of the section that it opens or belongs to, or 0 outside any.
    pub(crate) section: usize,
}

/// One line of the report. It displays with no control character.
#[derive(Debug)]
pub struct Note {
    pub class: Class,
    pub(crate) place: Place,
    /// The directive's keyword. Its arguments are left off, since they may hold a password.
    pub(crate) subject: String,
    pub(crate) reason: String,
}

impl Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            class,
            place,
            subject,
            reason,
        } = self;
        let line = format!("{}: {class}: {subject}: {reason}", place.origin);
        f.write_str(&printable(&line))
    }
}

/// Says that a listener must be commented out, because of the directive at this origin.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Refused(pub(crate) Origin);

/// Rows of keywords, separated by commas, with what becomes of them. A keyword that ends
/// in `*` is a prefix.
pub(crate) type Reasons = [(&'static str, Class, &'static str)];

/// Finds the first row that lists `keyword`.
pub(crate) fn reason_for(keyword: &str, rows: &Reasons) -> Option<(Class, &'static str)> {
    let row = rows.iter().find(|(list, ..)| is_listed(keyword, list))?;
    Some((row.1, row.2))
}

/// Whether `keyword` is in a list as [`Reasons`] has them. A final comma lists the empty word.
pub(crate) fn is_listed(keyword: &str, list: &str) -> bool {
    let mut entries = list.split(',').map(str::trim);
    entries.any(|entry| match entry.strip_suffix('*') {
        Some(prefix) => keyword.starts_with(prefix),
        None => keyword == entry,
    })
}
