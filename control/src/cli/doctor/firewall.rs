//! Finds the firewall rules that would drop asymmetric or untracked traffic.

use std::collections::BTreeSet;

use ringway_host::{Capability, Error, nftables};

use super::{Finding, abbreviate};

/// The names of the firewall's chains, grouped by how they treat such traffic.
#[derive(Default)]
pub(super) struct Firewall {
    drop_invalid: BTreeSet<String>,
    drop_by_default: BTreeSet<String>,
    accept_untracked: BTreeSet<String>,
    pub(super) has_kube_proxy: bool,
}

impl Firewall {
    pub(super) fn read() -> Result<Self, Error> {
        Capability::NetAdmin.require()?;
        let mut firewall = Self::default();
        firewall.add_nftables(&nftables::run("nft", &["--terse", "list", "ruleset"], "")?);
        // `nft` does not list iptables-legacy tables, nor every match in iptables-nft ones.
        for (program, family) in [
            ("iptables-nft-save", "ip"),
            ("ip6tables-nft-save", "ip6"),
            ("iptables-legacy-save", "ip"),
            ("ip6tables-legacy-save", "ip6"),
        ] {
            if let Ok(rules) = nftables::run(program, &[], "") {
                firewall.add_iptables(family, &rules);
            }
        }
        Ok(firewall)
    }

    fn add_nftables(&mut self, ruleset: &str) {
        let mut table = String::new();
        let mut chain = String::new();
        let mut is_hooked = false;
        for line in ruleset.lines() {
            let line = line.split(" comment \"").next().unwrap_or(line);
            let words: Vec<&str> = line
                .split([' ', '\t', ',', ';'])
                .filter(|w| !w.is_empty())
                .collect();
            let has = |word| words.contains(&word);
            let drops = has("drop") || has("reject");
            // In a verdict map, each state has a verdict of its own.
            let sends = |state, verdict| {
                if has("vmap") {
                    return words.windows(3).any(|three| three == [state, ":", verdict]);
                }
                has(state) && has(verdict) && !has("!=")
            };
            match words[..] {
                ["table", family, name, ..] => {
                    table = format!("{family} {name}");
                    self.has_kube_proxy |= name == "kube-proxy";
                }
                _ if table.contains(" ringway-") => {}
                ["chain", name, ..] => {
                    chain = format!("{table} {name}");
                    is_hooked = false;
                    self.has_kube_proxy |= name == "KUBE-SERVICES";
                }
                ["type", ..] => {
                    is_hooked = true;
                    if drops {
                        self.drop_by_default.insert(chain.clone());
                    }
                }
                ["drop" | "reject", ..] | ["counter", _, _, _, _, "drop" | "reject", ..]
                    if is_hooked =>
                {
                    self.drop_by_default.insert(chain.clone());
                }
                _ if has("ct") => {
                    let drops_invalid = sends("invalid", "drop") || sends("invalid", "reject");
                    self.note(&chain, drops_invalid, sends("untracked", "accept"));
                }
                _ => {}
            }
        }
    }

    fn add_iptables(&mut self, family: &str, rules: &str) {
        let mut table = "";
        for line in rules.lines() {
            let words: Vec<&str> = line.split([' ', ',']).collect();
            let has = |word| words.contains(&word);
            match words[..] {
                [name] if name.starts_with('*') => table = &name[1..],
                [name, policy, ..] if name.starts_with(':') => {
                    self.has_kube_proxy |= name == ":KUBE-SERVICES";
                    if policy == "DROP" {
                        let chain = format!("{family} {table} {}", &name[1..]);
                        self.drop_by_default.insert(chain);
                    }
                }
                ["-A", chain, ..] => self.note(
                    &format!("{family} {table} {chain}"),
                    has("INVALID") && (has("DROP") || has("REJECT")),
                    has("UNTRACKED") && has("ACCEPT"),
                ),
                _ => {}
            }
        }
    }

    fn note(&mut self, chain: &str, drops_invalid: bool, accepts_untracked: bool) {
        if drops_invalid {
            self.drop_invalid.insert(chain.to_owned());
        }
        if accepts_untracked {
            self.accept_untracked.insert(chain.to_owned());
        }
    }
}

pub(super) fn findings(firewall: &Result<Firewall, Error>) -> Vec<Finding> {
    let firewall = match firewall {
        Ok(firewall) => firewall,
        Err(error) => {
            return vec![Finding::new("firewall", "not examined").fix(format!("that {error}"))];
        }
    };
    let invalid = Vec::from_iter(firewall.drop_invalid.iter().cloned());
    let closed = firewall
        .drop_by_default
        .difference(&firewall.accept_untracked);
    let closed = Vec::from_iter(closed.cloned());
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
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iptables_rules_are_understood() {
        let mut firewall = Firewall::default();
        firewall.add_iptables(
            "ip",
            "*filter\n:INPUT DROP [0:0]\n:FORWARD DROP [0:0]\n:KUBE-SERVICES - [0:0]\n\
             -A INPUT -m conntrack --ctstate ESTABLISHED,UNTRACKED -j ACCEPT\n\
             -A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP\nCOMMIT\n",
        );
        assert!(firewall.has_kube_proxy);
        let findings = findings(&Ok(firewall));
        assert!(findings[0].fact.ends_with("in ip filter KUBE-FORWARD"));
        assert!(findings[1].fact.contains("in ip filter FORWARD,"));
    }
}
