//! Why offload is not available, and why one flow cannot have it.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "it needs CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON; run as root, or grant them (systemd: \
         the drop-in offload.conf)"
    )]
    NoCapability,
    #[error("it needs Linux 6.1 or later")]
    OldKernel,
    #[error(
        "{0} is not on a BPF file system; mount one (`mount -t bpf bpf /sys/fs/bpf`), or change \
         `offload_pins`"
    )]
    NoBpffs(PathBuf),
    #[error("cannot use {0}: {1}; see `offload_pins`")]
    Pins(PathBuf, io::Error),
    #[error("the kernel refused the BPF programs: {0}")]
    Load(String),
    #[error("cannot write to a BPF map: {0}")]
    Map(String),
    #[error("the self-test failed: {0}")]
    SelfTest(#[from] io::Error),
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("one leg is IPv4 and the other IPv6")]
    Family,
    #[error("an address is link-local, or another flow has it")]
    Path,
    #[error("only one leg has TCP timestamps")]
    Timestamps,
    #[error("only one leg has SACK")]
    Sack,
    #[error("only one leg has ECN")]
    Ecn,
    #[error("one peer may send segments that are too big for the other")]
    Mss,
    #[error("the peers are too far apart")]
    Distance,
    #[error("a connection is closing")]
    Closing,
    #[error("the maps are full")]
    Full,
}

impl Error {
    pub(crate) fn load(error: impl std::error::Error) -> Self {
        Self::Load(root_cause(&error))
    }

    pub(crate) fn map(error: impl std::error::Error) -> Self {
        Self::Map(root_cause(&error))
    }
}

/// Describes an error of aya's by its root cause, since the others may hold a verifier's log.
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
