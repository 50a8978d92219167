//! nftables DNAT with conntrack, as kube-proxy uses it: the baseline for direct return.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::{Case, Proxy, Setup, Tuning, output_of};

pub(crate) struct Dnat {
    nft: PathBuf,
    version: String,
}

impl Dnat {
    pub(crate) fn new(nft: &Path) -> Result<Self> {
        Ok(Self {
            version: output_of(nft, "--version")?.trim().into(),
            nft: nft.into(),
        })
    }
}

impl Proxy for Dnat {
    fn version(&self) -> Option<&str> {
        Some(&self.version)
    }

    fn is_peer(&self) -> bool {
        true
    }

    fn tunings(&self, _: &Case) -> Vec<Tuning> {
        vec![Tuning::default()]
    }

    fn command(&self, setup: &Setup<'_>, _: &Tuning) -> Result<Command> {
        let front = setup.listen[0].ip();
        let backend = setup.backend.ip();
        let rules = format!(
            "table ip bench {{\n chain dnat_to {{\n type nat hook prerouting priority dstnat\n \
             ip daddr {front} dnat to {backend}\n }}\n}}\n"
        );
        // The kernel forwards. The process only loads the rules, and gives the run something to
        // stop.
        let mut command = Command::new("sh");
        command.args(["-c", r#""$0" -f "$1" && echo ready && exec sleep 1000000"#]);
        command.arg(&self.nft).arg(setup.write("dnat.nft", &rules)?);
        Ok(command)
    }
}
