//! The proxies that `compare` can start.

mod custom;
mod dnat;
mod haproxy;
mod nginx;
mod ringway;

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub(super) use self::custom::Custom;
pub(super) use self::dnat::Dnat;
pub(super) use self::haproxy::Haproxy;
pub(super) use self::nginx::Nginx;
pub(super) use self::ringway::Ringway;
use super::workload::Case;
use crate::endpoint::Protocol;

pub(super) trait Proxy: Sync {
    fn version(&self) -> Option<&str>;

    /// Whether the proxy is a third-party one, which can be the baseline without `--baseline`.
    fn is_peer(&self) -> bool {
        false
    }

    /// Lists the settings worth trying for a case, the best known first. Empty if the proxy cannot
    /// run the case.
    fn tunings(&self, case: &Case) -> Vec<Tuning>;

    /// Describes a tuning for the report.
    fn settings(&self, tuning: &Tuning) -> Vec<String> {
        tuning.lines.iter().map(|&(_, line)| line.into()).collect()
    }

    /// What its log must say by the time that it is ready, if it could fall back to something else.
    fn proof(&self) -> Option<&str> {
        None
    }

    fn command(&self, setup: &Setup<'_>, tuning: &Tuning) -> Result<Command>;
}

/// A proxy with one choice of settings.
pub(super) struct Candidate<'a> {
    pub(super) name: String,
    pub(super) proxy: &'a dyn Proxy,
    pub(super) tuning: Tuning,
}

/// Lines for a proxy's configuration file, each with the section that it belongs in.
#[derive(Clone, Default)]
pub(super) struct Tuning {
    pub(super) name: &'static str,
    lines: Vec<Line>,
}

type Line = (&'static str, &'static str);

impl Tuning {
    fn new(name: &'static str, parts: &[&[Line]]) -> Self {
        Self {
            name,
            lines: parts.concat(),
        }
    }

    /// Joins the lines of one section, each followed by `end`.
    fn section(&self, section: &str, end: &str) -> String {
        let lines = self.lines.iter().filter(|(of, _)| *of == section);
        lines.flat_map(|&(_, line)| [line, end]).collect()
    }
}

/// The addresses and options that a proxy is configured with for one run.
pub(super) struct Setup<'a> {
    pub(super) protocol: Protocol,
    /// The listening addresses, on consecutive ports.
    pub(super) listen: Vec<SocketAddr>,
    pub(super) backend: SocketAddr,
    pub(super) connections: usize,
    pub(super) tls: bool,
    /// A folder for the proxy's files, which is removed after the run.
    pub(super) folder: &'a Path,
}

impl Setup<'_> {
    pub(super) fn write(&self, name: &str, content: &str) -> Result<PathBuf> {
        let path = self.folder.join(name);
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// Writes the key and certificate to one file, if the proxy is to terminate TLS.
    fn certificate(&self) -> Result<Option<PathBuf>> {
        self.tls
            .then(|| self.write("certificate.pem", crate::tls::pem()?))
            .transpose()
    }

    /// A connection limit that is never reached, even while closed connections linger.
    fn connection_limit(&self) -> usize {
        self.connections + 128
    }
}

/// Runs `binary` with `flag`, and returns its stdout and stderr.
fn output_of(binary: &Path, flag: &str) -> Result<String> {
    let name = binary.display();
    let output = Command::new(binary)
        .arg(flag)
        .output()
        .with_context(|| format!("cannot run {name}"))?;
    ensure!(
        output.status.success(),
        "`{name} {flag}` failed ({})",
        output.status
    );
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}
