//! Finds and reads the files that `include` names.

use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use ringway_host::files;

use crate::keys::expand::Environment;
use crate::keys::{Data, Error, Mistakes, Result, Table, Value, file, parse};
use crate::text::{decode, quote, read_bounded};

const KEY: &str = "include";
const MAX_FILES: usize = 4096;
const MAX_MIB_IN_ALL: usize = 64;

/// The bytes of the main file and of those that it includes. Its hash changes whenever one of them
/// changes, appears or goes away.
#[derive(Debug, Default)]
pub struct Files {
    pub(super) main: Vec<u8>,
    included: Vec<(PathBuf, Vec<u8>)>,
    /// The errors of `include` itself, such as a file that cannot be read.
    failures: Vec<Error>,
}

/// A document on its own, whose `include` is not followed.
impl From<&[u8]> for Files {
    fn from(main: &[u8]) -> Self {
        Self {
            main: main.into(),
            ..Self::default()
        }
    }
}

impl Hash for Files {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.main, &self.included, self.failures.len()).hash(state);
    }
}

impl Files {
    /// Reads all that the file at `path` includes, directly or not. Each file is read once, so a
    /// pattern may match the file that it stands in.
    pub(super) fn follow(path: &Path, main: Vec<u8>) -> Self {
        let mut pending = patterns(path, &main);
        let mut room = (MAX_MIB_IN_ALL << 20) - main.len();
        let mut all = Self {
            main,
            ..Self::default()
        };
        if pending.is_empty() {
            return all;
        }
        let identity = |path: &Path| files::access(path, Path::canonicalize);
        let mut seen = HashSet::<PathBuf>::from_iter(identity(path));
        let mut mistakes = Mistakes::default();
        'patterns: while let Some(pattern) = pending.pop() {
            for path in mistakes.note(matches(&pattern)).unwrap_or_default() {
                if identity(&path).is_ok_and(|identity| !seen.insert(identity)) {
                    continue;
                }
                let refuse =
                    |error| pattern.error(format!("cannot read {}: {error}", path.display()));
                let Some(bytes) = mistakes.note(read_bounded(&path).map_err(refuse)) else {
                    if mistakes.is_full() {
                        break 'patterns;
                    }
                    continue;
                };
                if all.included.len() == MAX_FILES || bytes.len() > room {
                    mistakes.add(pattern.error(format!(
                        "makes over {MAX_FILES} files or {MAX_MIB_IN_ALL} MiB in all; narrow it"
                    )));
                    break 'patterns;
                }
                room -= bytes.len();
                pending.extend(patterns(&path, &bytes));
                all.included.push((path, bytes));
            }
        }
        let failure = mistakes.finish().err();
        all.failures.extend(failure.map(|error| error.within(KEY)));
        all
    }

    /// Adds the entries of the included files to the `main` table. After an error, the table has
    /// those of the files that could be read.
    pub(super) fn join(&self, main: &mut Table, env: &Environment) -> Result<()> {
        let mut mistakes = Mistakes::default();
        for failure in &self.failures {
            mistakes.add(failure.clone());
        }
        for (path, bytes) in &self.included {
            let table = mistakes.note(file::parse(path, bytes, env));
            main.entries.extend(table.unwrap_or_default().entries);
        }
        main.take(KEY);
        mistakes.finish()
    }
}

/// Lists the items of a file's `include`, the last one first. A syntax error is left for the load
/// to report.
fn patterns(path: &Path, bytes: &[u8]) -> Vec<Value> {
    // `watch_config` reads the files twice a second, so one without the word is not parsed.
    if !decode(bytes).to_ascii_lowercase().contains(KEY) {
        return Vec::new();
    }
    let mut table = file::parse(path, bytes, &Environment::without_files()).unwrap_or_default();
    let items = table
        .take(KEY)
        .into_iter()
        .flat_map(|value| match value.data {
            Data::List(items) => items,
            _ => vec![value],
        });
    items.rev().collect()
}

/// Lists the files that one item of `include` names, in the order of their names.
fn matches(item: &Value) -> Result<Vec<PathBuf>> {
    let path = parse::path(item)?;
    let text = item.text()?;
    if !text.contains(['*', '?', '[']) {
        return Ok(vec![path]);
    }
    // The name of the including file's folder is no pattern, even if it has a bracket.
    let whole = path.to_string_lossy();
    let folder = whole.strip_suffix(text).unwrap_or_default();
    let pattern = Pattern::escape(folder) + text;
    let fixed = text.split(['*', '?', '[']).next().unwrap_or_default();
    let fixed = format!(
        "{folder}{}.",
        &fixed[..fixed.rfind('/').map_or(0, |at| at + 1)]
    );
    let list = move |_: &Path| {
        // The library takes a folder that it may not reach for one that does not exist.
        Path::new(&fixed).try_exists()?;
        let options = MatchOptions {
            require_literal_leading_dot: true,
            ..MatchOptions::new()
        };
        let found = glob::glob_with(&pattern, options).map_err(|it| io::Error::other(it.msg))?;
        let found = found.filter(|path| !path.as_ref().is_ok_and(|path| path.is_dir()));
        let found = found.map(|path| path.map_err(io::Error::other));
        found.take(MAX_FILES + 1).collect()
    };
    files::access(&path, list)
        .map_err(|error| item.error(format!("cannot list {}: {error}", quote(text))))
}
