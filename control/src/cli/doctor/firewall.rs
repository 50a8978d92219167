//! Finds the firewall rules that would drop asymmetric or untracked traffic.

use ringway_host::firewall::Firewall;
use ringway_host::{Error, Instance, nftables};
use ringway_kube::node::rules::FEATURE;

use super::{Finding, abbreviate};

/// The fixes for chains that drop invalid packets, and for chains that drop by default.
const FIXES: [&str; 2] = [
    "set notrack = true; what is only routed through this host on an asymmetric path needs a \
     `notrack` rule of its own",
    "for notrack or direct_return, add `ct state untracked accept` there \
     (iptables: -m conntrack --ctstate UNTRACKED -j ACCEPT)",
];

/// The same for a Kubernetes node, where each of [`FIXES`] would let traffic past NetworkPolicy.
const FIXES_ON_A_NODE: [&str; 2] = [
    "the node role needs none, and notrack would take its Services past NetworkPolicy; any other \
     Ringway on an asymmetric path needs notrack = true",
    "on this Kubernetes node, keep service_path = \"auto\", which logs the rule that a proxied \
     Service needs; for notrack or direct_return, accept only their own addresses and ports",
];

pub(super) fn findings() -> Vec<Finding> {
    examine().unwrap_or_else(|error| {
        vec![Finding::new("firewall", "not examined").fix(format!("that {error}"))]
    })
}

fn examine() -> Result<Vec<Finding>, Error> {
    let mut firewall = Firewall::read()?;
    let invalid = Vec::from_iter(firewall.chains_dropping_invalid()?);
    let closed = Vec::from_iter(firewall.chains_dropping_untracked()?);
    let is_node = firewall.has_kubernetes_chains() || has_node_role()?;
    let [for_invalid, for_closed] = if is_node { FIXES_ON_A_NODE } else { FIXES };
    let mut findings = Vec::new();
    if !invalid.is_empty() {
        let fact = format!("invalid packets are dropped in {}", abbreviate(&invalid));
        findings.push(Finding::new("firewall", fact).fix(for_invalid));
    }
    if !closed.is_empty() {
        let fact = format!(
            "the default is to drop in {}, untracked replies too",
            abbreviate(&closed)
        );
        findings.push(Finding::new("firewall", fact).fix(for_closed));
    }
    if findings.is_empty() {
        findings.push(Finding::new(
            "firewall",
            "drops neither invalid nor untracked packets",
        ));
    }
    Ok(findings)
}

/// Whether some instance has the node role's table on this host.
fn has_node_role() -> Result<bool, Error> {
    let is_of_role =
        |table: &str| Instance::of_table(table).is_some_and(|it| it.table(FEATURE) == table);
    Ok(nftables::chains()?
        .iter()
        .any(|(table, _)| is_of_role(table)))
}
