//! Reads the original's files, within bounds.

use std::fs::FileType;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use ringway_config::keys::{Error, Origin, Result};
use ringway_config::text::{decode, printable};

use crate::placeholder;
use crate::report::Place;

const MAX_FILES: usize = 4096;
const MAX_TOTAL_MIB: usize = 16;
const MAX_DIRECTIVES: usize = 200_000;

/// The files and the environment that an import may read.
pub trait Surroundings {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;

    /// Lists up to `max` files that match a shell pattern, in the order of their names.
    fn matching(&self, pattern: &str, max: usize) -> Vec<PathBuf>;

    fn file_type(&self, path: &Path) -> Option<FileType>;

    fn variable(&self, name: &str) -> Option<String>;
}

/// The real file system and environment.
pub struct Host;

impl Surroundings for Host {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        ringway_host::files::read(path, (MAX_TOTAL_MIB as u64) << 20)
    }

    fn matching(&self, pattern: &str, max: usize) -> Vec<PathBuf> {
        let options = glob::MatchOptions {
            require_literal_leading_dot: true,
            ..glob::MatchOptions::new()
        };
        // In a shell, `**` is `*`. The crate would walk the whole tree.
        let mut pattern = pattern.to_owned();
        while pattern.contains("**") {
            pattern = pattern.replace("**", "*");
        }
        let paths = glob::glob_with(&pattern, options).into_iter().flatten();
        // A folder that cannot be listed is returned, so that reading it fails.
        let paths = paths.filter_map(|path| match path {
            Ok(path) => (!path.is_dir()).then_some(path),
            Err(error) => Some(error.path().to_owned()),
        });
        paths.take(max).collect()
    }

    fn file_type(&self, path: &Path) -> Option<FileType> {
        Some(path.metadata().ok()?.file_type())
    }

    fn variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok()
    }
}

/// Reads files and numbers their directives, and fails once there are too many of either.
pub(crate) struct Reader<'a> {
    pub(crate) host: &'a dyn Surroundings,
    files: usize,
    bytes: usize,
    directives: usize,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(host: &'a dyn Surroundings) -> Self {
        Self {
            host,
            files: 0,
            bytes: 0,
            directives: 0,
        }
    }

    /// Reads a file as text. An error names `wanted_at`, the place that asked for the file.
    pub(crate) fn read(&mut self, path: &Path, wanted_at: &Origin) -> Result<String> {
        let fail = |cause: &dyn std::fmt::Display| {
            Error::new(
                wanted_at,
                format!("cannot read {}: {cause}", path.display()),
            )
        };
        self.files += 1;
        if self.files > MAX_FILES {
            return Err(fail(&format!("there are over {MAX_FILES} files in all")));
        }
        let bytes = self.host.read(path).map_err(|error| fail(&error))?;
        self.bytes += bytes.len();
        if self.bytes > MAX_TOTAL_MIB << 20 {
            return Err(fail(&format!("the files have over {MAX_TOTAL_MIB} MiB")));
        }
        let text = decode(&bytes);
        if text.contains('\0') {
            return Err(fail(&"it is not text"));
        }
        for (index, line) in text.lines().enumerate() {
            if line.contains(['{', '<']) {
                placeholder::check_line(line, &origin(path, index + 1))?;
            }
        }
        Ok(text)
    }

    /// Reads a file that another one names. Unlike those of the command line, it may not be a pipe.
    pub(crate) fn read_named(&mut self, path: &Path, wanted_at: &Origin) -> Result<String> {
        if self.host.file_type(path).is_some_and(|it| it.is_fifo()) {
            let cause = format!("cannot read {}: it is a FIFO, not a file", path.display());
            return Err(Error::new(wanted_at, cause));
        }
        self.read(path, wanted_at)
    }

    /// Lists the files in `folder` that match `pattern`. With too many, reading them will fail.
    pub(crate) fn matching(&self, folder: &Path, pattern: &str) -> Vec<PathBuf> {
        let folder = PathBuf::from(glob::Pattern::escape(&folder.to_string_lossy()));
        let pattern = folder.join(pattern);
        self.host
            .matching(&pattern.to_string_lossy(), MAX_FILES + 1)
    }

    pub(crate) fn exists(&self, path: &Path) -> bool {
        self.host.file_type(path).is_some()
    }

    /// Gives the next directive its place. Without a `section`, it opens one.
    pub(crate) fn place(&mut self, origin: Origin, section: Option<usize>) -> Result<Place> {
        self.directives += 1;
        if self.directives > MAX_DIRECTIVES {
            let cause = format!("there are over {MAX_DIRECTIVES} directives; import it in parts");
            return Err(Error::new(&origin, cause));
        }
        Ok(Place {
            origin,
            order: self.directives,
            section: section.unwrap_or(self.directives),
        })
    }
}

/// Names a line for a message. The path may come from an `include`, so it is made printable.
pub(crate) fn origin(path: &Path, line: usize) -> Origin {
    let path = Path::new(&*printable(&path.to_string_lossy())).into();
    Origin::File { path, line }
}
