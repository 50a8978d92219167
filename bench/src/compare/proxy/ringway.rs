//! Ringway: one worker and default settings, on a given engine.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::{Case, Proxy, Setup, Tuning, output_of};
use crate::{host, netns};

const OFFLOAD: &[&str] = &["--offload=auto"];

pub(crate) struct Ringway {
    binary: PathBuf,
    engine: &'static str,
    /// Extra flags for `ringway run`.
    flags: &'static [&'static str],
    version: String,
}

impl Ringway {
    pub(crate) fn new(binary: &Path, engine: &'static str) -> Result<Self> {
        let version = output_of(binary, "--version")?.trim().into();
        Ok(Self {
            binary: binary.into(),
            engine,
            flags: &[],
            version,
        })
    }

    pub(crate) fn offload(binary: &Path) -> Result<Self> {
        Ok(Self {
            flags: OFFLOAD,
            ..Self::new(binary, "auto")?
        })
    }

    pub(crate) fn direct_return(binary: &Path, fast_path: bool) -> Result<Self> {
        let flags: &[&str] = if fast_path {
            &["--mode=direct_return"]
        } else {
            &["--mode=direct_return", "--fast-path=false"]
        };
        Ok(Self {
            flags,
            ..Self::new(binary, "auto")?
        })
    }
}

impl Proxy for Ringway {
    fn version(&self) -> Option<&str> {
        Some(&self.version)
    }

    fn tunings(&self, case: &Case) -> Vec<Tuning> {
        // These cases need a file, and a listener's flag does not apply to one.
        if self.flags == OFFLOAD && (case.traffic.tls || case.listeners > 1) {
            return Vec::new();
        }
        vec![Tuning::default()]
    }

    fn proof(&self) -> Option<&str> {
        (self.flags == OFFLOAD).then_some("offload is on")
    }

    fn settings(&self, _: &Tuning) -> Vec<String> {
        self.flags.iter().map(|&flag| flag.into()).collect()
    }

    fn command(&self, setup: &Setup<'_>, _: &Tuning) -> Result<Command> {
        if self.flags == OFFLOAD {
            netns::mount_own_bpffs()?;
        }
        let mut command = host::ringway_command(&self.binary);
        command
            .env("RINGWAY_ADMIN_SOCKET", "off")
            .args(["run", "--workers", "1", "--io", self.engine])
            .args(self.flags)
            .args([
                "--healthz-bind-address",
                "off",
                "--metrics-bind-address",
                "off",
            ]);
        match setup.listen[..] {
            [address] if !setup.tls => command
                .args(["--listen", &format!("{}://{address}", setup.protocol)])
                .args(["--to", &setup.backend.to_string()]),
            _ => command.arg("--config").arg(write_config(setup)?),
        };
        Ok(command)
    }
}

/// Writes a configuration with the setup's listeners. Each has its own pool, as in the other
/// proxies.
pub(super) fn write_config(setup: &Setup<'_>) -> Result<PathBuf> {
    let Setup {
        protocol, backend, ..
    } = setup;
    let tls = setup.certificate()?.map_or(String::new(), |file| {
        format!("tls = {{ cert = {file:?} }}\n")
    });
    let listener = |(index, address)| {
        format!(
            "[listener.l{index}]\nlisten = \"{protocol}://{address}\"\nto = [\"{backend}\"]\n{tls}"
        )
    };
    let config: String = setup.listen.iter().enumerate().map(listener).collect();
    setup.write("ringway.toml", &config)
}
