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

    /// Whether it can be the baseline without being named as such.
    fn is_peer(&self) -> bool {
        false
    }

    /// The settings worth trying for a case, the best known first. Empty if it cannot run it.
    fn tunings(&self, case: &Case) -> Vec<Tuning>;

    /// What to print about how it was run.
    fn settings(&self, tuning: &Tuning) -> Vec<String> {
        tuning.lines.iter().map(|&(_, line)| line.into()).collect()
    }

    fn command(&self, setup: &Setup<'_>, tuning: &Tuning) -> Result<Command>;
}

/// A proxy with one choice of settings.
pub(super) struct Candidate<'a> {
    pub(super) name: String,
    pub(super) proxy: &'a dyn Proxy,
    pub(super) tuning: Tuning,
}

impl Candidate<'_> {
    pub(super) fn is_peer(&self) -> bool {
        self.proxy.is_peer()
    }

    pub(super) fn settings(&self) -> Vec<String> {
        self.proxy.settings(&self.tuning)
    }

    pub(super) fn command(&self, setup: &Setup<'_>) -> Result<Command> {
        self.proxy.command(setup, &self.tuning)
    }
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

    /// The lines of one section, each followed by `end`.
    fn section(&self, section: &str, end: &str) -> String {
        let lines = self.lines.iter().filter(|(of, _)| *of == section);
        lines.flat_map(|&(_, line)| [line, end]).collect()
    }
}

/// What a proxy is to do in one run.
pub(super) struct Setup<'a> {
    pub(super) protocol: Protocol,
    /// Consecutive ports, a listener for each.
    pub(super) listen: Vec<SocketAddr>,
    pub(super) backend: SocketAddr,
    pub(super) connections: usize,
    pub(super) tls: bool,
    /// Removed after the run.
    pub(super) folder: &'a Path,
}

impl Setup<'_> {
    pub(super) fn write(&self, name: &str, content: &str) -> Result<PathBuf> {
        let path = self.folder.join(name);
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// A connection limit that is never reached, even while closed connections linger.
    fn connection_limit(&self) -> usize {
        self.connections + 128
    }
}

/// All that `binary` prints when run with `flag`.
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
