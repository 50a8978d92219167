//! Finds the firewall rules that would drop asymmetric or untracked traffic.

use ringway_host::Error;
use ringway_host::firewall::Firewall;

use super::{Finding, abbreviate};

pub(super) fn findings() -> Vec<Finding> {
    examine().unwrap_or_else(|error| {
        vec![Finding::new("firewall", "not examined").fix(format!("that {error}"))]
    })
}

fn examine() -> Result<Vec<Finding>, Error> {
    let mut firewall = Firewall::read()?;
    let invalid = Vec::from_iter(firewall.chains_dropping_invalid()?);
    let closed = Vec::from_iter(firewall.chains_dropping_untracked()?);
    let mut findings = Vec::new();
    if !invalid.is_empty() {
        let fact = format!("invalid packets are dropped in {}", abbreviate(&invalid));
        findings.push(Finding::new("firewall", fact).fix(
            "set notrack = true; what is only routed through this host on an asymmetric path \
             needs a `notrack` rule of its own",
        ));
    }
    if !closed.is_empty() {
        let fact = format!(
            "the default is to drop in {}, untracked replies too",
            abbreviate(&closed)
        );
        findings.push(Finding::new("firewall", fact).fix(
            "for notrack or direct_return, add `ct state untracked accept` there \
             (iptables: -m conntrack --ctstate UNTRACKED -j ACCEPT)",
        ));
    }
    if findings.is_empty() {
        findings.push(Finding::new(
            "firewall",
            "drops neither invalid nor untracked packets",
        ));
    }
    Ok(findings)
}
