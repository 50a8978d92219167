//! Results: their stored form, and the text, HTML and SVG made from it.

pub(crate) mod figures;
pub(crate) mod format;
mod html;
mod plot;
mod table;
mod text;
mod verdict;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use self::format::{Body, Document};
use crate::Usage;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The JSON that `load`, `compare` or `soak` wrote, in this or any earlier release
    file: PathBuf,
    /// Write a comparison as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a comparison's summary plot
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub(crate) fn command(args: Args) -> Result<()> {
    let read = || Document::parse(&fs::read_to_string(&args.file)?);
    let name = args.file.display();
    let document = read().with_context(|| format!("cannot read {name}"))?;
    for output in args.html.iter().chain(&args.svg) {
        if !matches!(document.body, Body::Compare(_)) {
            bail!(Usage(format!(
                "{name} is not from `compare`; only comparisons have plots"
            )));
        }
        if output.canonicalize().ok() == args.file.canonicalize().ok() {
            bail!(Usage(format!(
                "that would overwrite {name}; name another output"
            )));
        }
    }
    Outputs::new(None, args.html, args.svg)?.write(&document)
}

#[derive(clap::Args)]
pub(crate) struct JsonArg {
    /// Write the results as JSON to FILE; with no FILE, to stdout in place of the table
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    pub(crate) json: Option<PathBuf>,
}

/// Where results go.
pub(crate) struct Outputs {
    json_to_stdout: bool,
    files: Vec<(PathBuf, Render)>,
}

impl Outputs {
    /// Checks that the paths are writable now, so that a long run is not lost to a typing mistake.
    pub(crate) fn new(
        json: Option<PathBuf>,
        html: Option<PathBuf>,
        svg: Option<PathBuf>,
    ) -> Result<Self> {
        let json_to_stdout = json.as_deref() == Some(Path::new("-"));
        let wanted: [(_, Render); 3] = [
            (json.filter(|_| !json_to_stdout), render_json),
            (html, html::page),
            (svg, plot::summary),
        ];
        let mut files: Vec<(PathBuf, Render)> = Vec::new();
        for (path, render) in wanted {
            let Some(path) = path else { continue };
            if files.iter().any(|(other, _)| *other == path) {
                bail!(Usage(format!(
                    "{} is named for two outputs",
                    path.display()
                )));
            }
            check_writable(&path).with_context(|| format!("cannot write {}", path.display()))?;
            files.push((path, render));
        }
        Ok(Self {
            json_to_stdout,
            files,
        })
    }

    /// Writes every output that it can before it reports one that failed.
    pub(crate) fn write(&self, document: &Document) -> Result<()> {
        let printed = if self.json_to_stdout {
            render_json(document)?
        } else {
            text::render(document)
        };
        let mut result = match io::stdout().write_all(printed.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            other => other.context("cannot write to stdout"),
        };
        for (path, render) in &self.files {
            let written = render(document).and_then(|content| Ok(fs::write(path, content)?));
            if written.is_ok() {
                eprintln!("wrote {}", path.display());
            }
            result =
                result.and(written.with_context(|| format!("cannot write {}", path.display())));
        }
        result
    }
}

type Render = fn(&Document) -> Result<String>;

fn render_json(document: &Document) -> Result<String> {
    Ok(serde_json::to_string_pretty(document)? + "\n")
}

/// Checks that `path` can be written, without changing an existing file or leaving a new one.
fn check_writable(path: &Path) -> io::Result<()> {
    match fs::File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::File::options().append(true).open(path).map(drop)
        }
        Err(error) => Err(error),
    }
}
