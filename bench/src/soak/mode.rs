//! The ways in which traffic passes through Ringway, and what each needs of the host.

use std::fmt;
use std::fs::File;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use crate::netns::{self, Host};
use crate::{Usage, host, tls};

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub(super) enum Mode {
    /// Plain TCP and UDP, some of it with PROXY headers
    Proxy,
    /// TCP whose TLS Ringway terminates; needs openssl
    Tls,
    /// The backends see the client's address; needs root and nft
    Transparent,
    /// Replies do not pass Ringway; needs root, nft and /dev/net/tun
    DirectReturn,
    /// The kernel carries lasting flows; needs root
    Offload,
}

impl Mode {
    /// Returns the modes to soak. One that cannot run here is an error if it was asked for, and
    /// otherwise a warning.
    pub(super) fn choose(
        asked: &[Self],
        must_stay_on_host: bool,
        starts_earlier: bool,
    ) -> Result<Vec<Self>> {
        let mut modes = Vec::new();
        for &mode in Self::value_variants() {
            if !asked.is_empty() && !asked.contains(&mode) {
                continue;
            }
            match mode.check_host(must_stay_on_host, starts_earlier) {
                Ok(()) => modes.push(mode),
                Err(error) if asked.is_empty() => {
                    eprintln!("warning: {mode} is left out: {error:#}")
                }
                Err(error) => bail!(Usage(format!("cannot soak {mode}: {error:#}"))),
            }
        }
        Ok(modes)
    }

    /// Whether its clients and backends are on other hosts than Ringway.
    pub(super) fn is_routed(self) -> bool {
        matches!(self, Self::Transparent | Self::DirectReturn | Self::Offload)
    }

    /// Whether its backends see the client's address, which takes nftables rules.
    pub(super) fn keeps_source(self) -> bool {
        matches!(self, Self::Transparent | Self::DirectReturn)
    }

    fn check_host(self, must_stay_on_host: bool, starts_earlier: bool) -> Result<()> {
        if self == Self::Tls {
            tls::pem()?;
        }
        if self.is_routed() {
            ensure!(
                !must_stay_on_host,
                "it needs network namespaces, and --address keeps the soak on this host's loopback"
            );
            // Making a host moves the calling thread into it, so try that on another thread.
            thread::spawn(Host::new)
                .join()
                .expect("it does not panic")?;
        }
        if self.keeps_source() {
            host::find("nft", "nftables")?;
        }
        if self == Self::Offload {
            ensure!(!starts_earlier, "an earlier Ringway may not have it");
            thread::spawn(netns::mount_own_bpffs)
                .join()
                .expect("it does not panic")?;
        }
        if self == Self::DirectReturn {
            let device = File::options().write(true).open("/dev/net/tun");
            device.context("cannot open /dev/net/tun; load the tun module")?;
        }
        Ok(())
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("none is skipped");
        f.write_str(value.get_name())
    }
}
