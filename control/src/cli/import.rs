//! `ringway import`: another program's configuration as ours.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Subcommand;
use ringway_import::{Format, Host};

use crate::error::CommandError;

#[derive(Subcommand)]
pub(crate) enum Source {
    /// HAProxy's `mode tcp` sections
    Haproxy {
        /// The files or folders, in the order of haproxy's -f
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// nginx's `stream` block
    Nginx {
        /// nginx.conf, or a fragment of the block
        file: PathBuf,
    },
    /// MetalLB's pools, advertisements and peers
    Metallb {
        /// Manifests, or what `kubectl get -o yaml` prints
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

/// Prints the report, and has `print` write the TOML. It fails if traffic would differ.
pub(crate) fn run(
    source: Source,
    print: fn(&str) -> Result<(), CommandError>,
) -> Result<(), CommandError> {
    let (format, files) = match source {
        Source::Haproxy { files } => (Format::Haproxy, files),
        Source::Nginx { file } => (Format::Nginx, vec![file]),
        Source::Metallb { files } => (Format::Metallb, files),
    };
    let import = ringway_import::import(format, &files, &Host)?;
    print(&import.toml)?;
    for note in &import.notes {
        let _ = writeln!(io::stderr(), "{note}");
    }
    if import.is_complete() {
        return Ok(());
    }
    let cause = "something that affects traffic is missing from the result; see the lines above";
    Err(CommandError::Runtime(cause.to_owned()))
}
