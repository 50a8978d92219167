//! Looks for kube-proxy on this host. Its rules outlive it, and would fight with ours.

use std::fs;

use tracing::warn;

use crate::{Capability, nftables};

/// Every mode but nftables has this chain in the `nat` table.
const SERVICES_CHAIN: &str = "KUBE-SERVICES";

/// What there is of kube-proxy, with the way to remove it.
pub fn find() -> Option<String> {
    const CLEANUP: &str = "run `kube-proxy --cleanup` on this node, or reboot it";
    if let Some(pid) = process() {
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

/// A pod sees it only with `hostPID`.
fn process() -> Option<u32> {
    let network_of = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let ours = network_of("self")?;
    let names = fs::read_dir("/proc")
        .ok()?
        .flatten()
        .map(|entry| entry.file_name());
    let mut others = names
        .filter_map(|name| name.to_str()?.parse().ok())
        .filter(|&pid| pid != std::process::id());
    others.find(|pid: &u32| {
        fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"kube-proxy\n")
            && network_of(&pid.to_string()).as_ref() == Some(&ours)
    })
}

fn rules() -> Option<String> {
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
        let saved = nftables::run(program, &["-t", "nat"], "");
        let saved = saved
            .inspect_err(|error| {
                warn!("cannot look for kube-proxy among the legacy iptables rules: {error}")
            })
            .ok()?;
        (saved.contains(SERVICES_CHAIN))
            .then(|| format!("the legacy iptables chain {SERVICES_CHAIN}"))
    })
}
