//! Reading a Markdown file.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

pub(super) struct Page {
    /// The sections in order. The first has no heading.
    pub(super) sections: Vec<Section>,
}

#[derive(Default)]
pub(super) struct Section {
    pub(super) heading: String,
    /// Each piece of inline code.
    pub(super) code: Vec<String>,
    pub(super) rows: Vec<Row>,
}

/// A row of a table, which may be its header.
pub(super) type Row = Vec<Cell>;

#[derive(Default)]
pub(super) struct Cell {
    pub(super) text: String,
    pub(super) code: Vec<String>,
}

pub(super) fn root() -> PathBuf {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    tests.parent().unwrap().to_owned()
}

impl Page {
    /// Parses a page. A relative path starts at the top of the repository.
    pub(super) fn read(path: impl AsRef<Path>) -> Self {
        let text = fs::read_to_string(root().join(path)).unwrap();
        let mut sections = vec![Section::default()];
        // The text since the last heading or cell began.
        let mut cell = Cell::default();
        for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
            let section = sections.last_mut().unwrap();
            match event {
                Event::Start(Tag::Heading { .. } | Tag::TableCell) => cell = Cell::default(),
                Event::Start(Tag::TableHead | Tag::TableRow) => section.rows.push(Row::new()),
                Event::Text(text) => cell.text += &text,
                Event::Code(code) => {
                    cell.text += &code;
                    cell.code.push(code.to_string());
                    section.code.push(code.into_string());
                }
                Event::End(TagEnd::TableCell) => {
                    section
                        .rows
                        .last_mut()
                        .unwrap()
                        .push(std::mem::take(&mut cell));
                }
                Event::End(TagEnd::Heading(_)) => sections.push(Section {
                    heading: cell.text.clone(),
                    ..Section::default()
                }),
                _ => {}
            }
        }
        Self { sections }
    }
}
