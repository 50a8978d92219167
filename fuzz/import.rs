//! The importers' targets. Built as a module of `ringway-import`.

use std::io;
use std::path::{Path, PathBuf};

use ringway_config::load::{Document, Sources};

use crate::{Format, Surroundings, import};

pub fn haproxy(data: &[u8]) {
    run(Format::Haproxy, data);
}

pub fn nginx(data: &[u8]) {
    run(Format::Nginx, data);
}

pub fn metallb(data: &[u8]) {
    run(Format::Metallb, data);
}

/// A host on which every file has the input, except two lists.
struct Files<'a>(&'a [u8]);

impl Surroundings for Files<'_> {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(match path.extension().and_then(|it| it.to_str()) {
            Some("lst") => b"10.0.0.0/8\n::1\n".to_vec(),
            Some("map") => b"a.test web\n.b.test db\n".to_vec(),
            _ => self.0.to_vec(),
        })
    }

    fn matching(&self, _: &str, _: usize) -> Vec<PathBuf> {
        Vec::new()
    }

    fn file_type(&self, _: &Path) -> Option<std::fs::FileType> {
        None
    }

    fn variable(&self, name: &str) -> Option<String> {
        (name.len() == 1).then(|| "1 \"\n[x]".to_owned())
    }
}

/// No text of the input breaks out of its string, its comment or its line of the report.
fn run(format: Format, data: &[u8]) {
    let import = match import(format, &["input".into()], &Files(data)) {
        Ok(import) => import,
        Err(error) => return assert_plain(&error.to_string()),
    };
    for note in &import.notes {
        assert_plain(&note.to_string());
    }
    import.toml.split('\n').for_each(assert_plain);
    let sources = Sources {
        document: Document::BuiltIn(import.toml.clone()),
        ..Sources::default()
    };
    // This parses the whole file, and judges only a key that no importer writes.
    if let Err(error) = sources.admin_socket() {
        panic!("{error}\n{}", import.toml);
    }
}

fn assert_plain(line: &str) {
    assert!(!line.contains(char::is_control), "{line:?}");
}
