//! Looks for kube-proxy on this host. Its rules remain after it exits, and would conflict with
//! ours.

use std::fs;

use tracing::warn;

use crate::{Capability, nftables};

/// The chain that kube-proxy has in the `nat` table, in every mode but nftables.
const SERVICES_CHAIN: &str = "KUBE-SERVICES";

/// Looks for a kube-proxy process or its rules. Returns what was found, and how to remove it.
pub fn find() -> Option<String> {
    const CLEANUP: &str = "run `kube-proxy --cleanup` on this node, or reboot it";
    // Ringway itself may be installed under that name.
    let other = processes().find(|&(pid, is_certain)| is_certain && pid != std::process::id());
    if let Some((pid, _)) = other {
        return Some(format!(
            "kube-proxy is running here (process {pid}); take this node out of its DaemonSet, or \
             delete that with `kubectl -n kube-system delete daemonset kube-proxy`, then {CLEANUP}"
        ));
    }
    let rules = rules()?;
    Some(format!(
        "kube-proxy's rules are on this host ({rules}); make sure that it has stopped, then {CLEANUP}"
    ))
}

/// Whether a process called `kube-proxy` runs in our network namespace, or in one that we may not
/// inspect.
pub fn is_running() -> bool {
    processes().next().is_some()
}

/// Lists the processes that [`is_running`] counts: the PID of each, and whether its namespace is
/// known to be ours. A pod sees them only with `hostPID`.
fn processes() -> impl Iterator<Item = (u32, bool)> {
    let namespace_of = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let ours = namespace_of("self");
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(move |entry| {
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        if fs::read(entry.path().join("comm")).ok()? != b"kube-proxy\n" {
            return None;
        }
        let theirs = namespace_of(&pid.to_string());
        (theirs.is_none() || theirs == ours).then_some((pid, theirs.is_some()))
    })
}

/// Describes the first of kube-proxy's tables or chains that is found.
pub fn rules() -> Option<String> {
    Capability::NetAdmin.require().ok()?;
    for (table, chain) in nftables::chains().unwrap_or_default() {
        match (table.as_str(), chain.as_str()) {
            ("kube-proxy", _) => return Some("the nftables table kube-proxy".to_owned()),
            ("nat", SERVICES_CHAIN) => return Some(format!("the iptables chain {SERVICES_CHAIN}")),
            _ => {}
        }
    }
    let legacy = [
        ("ip_tables_names", "iptables-legacy-save"),
        ("ip6_tables_names", "ip6tables-legacy-save"),
    ];
    legacy.into_iter().find_map(|(list, program)| {
        let tables = fs::read_to_string(format!("/proc/net/{list}")).ok()?;
        tables.lines().find(|&table| table == "nat")?;
        let saved = nftables::run(program, &["-t", "nat"], "")
            .inspect_err(|error| {
                warn!("cannot look for kube-proxy among the legacy iptables rules: {error}")
            })
            .ok()?;
        saved
            .contains(SERVICES_CHAIN)
            .then(|| format!("the legacy iptables chain {SERVICES_CHAIN}"))
    })
}
