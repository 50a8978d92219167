//! Writes iptables rules on the node, with either backend.

use ringway_tests::Lab;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Backend {
    Nft,
    Legacy,
}

/// The indexes of IPv4 and IPv6 in a pair of addresses.
pub(super) const FAMILIES: [usize; 2] = [0, 1];

impl Backend {
    /// Adds `rules` to a table of one family, all at once. They are lines of `iptables-save`, and the
    /// chains that they add to or jump to need no declaration.
    #[track_caller]
    pub(super) fn add(self, lab: &Lab, family: usize, table: &str, rules: &str) {
        let rules = Vec::from_iter(rules.lines().map(str::trim));
        let mut chains = Vec::new();
        for rule in &rules {
            let words = Vec::from_iter(rule.split(' '));
            let named = words.windows(2).filter_map(|pair| match *pair {
                ["-A" | "-I" | "-j" | "-g", name] if !is_built_in(name) => Some(name),
                _ => None,
            });
            chains.extend(named.map(|name| format!(":{name} - [0:0]\n")));
        }
        chains.sort();
        chains.dedup();
        let (chains, rules) = (chains.concat(), rules.join("\n"));
        let text = format!("*{table}\n{chains}{rules}\nCOMMIT\n");
        self.restore(lab, family, "--noflush", &text);
    }

    /// Adds the same rules in both families.
    #[track_caller]
    pub(super) fn add_to_both(self, lab: &Lab, table: &str, rules: &str) {
        for family in FAMILIES {
            self.add(lab, family, table, rules);
        }
    }

    /// Empties the filter table of both families.
    #[track_caller]
    pub(super) fn clear(self, lab: &Lab) {
        let text = "*filter\n:INPUT ACCEPT\n:FORWARD ACCEPT\n:OUTPUT ACCEPT\nCOMMIT\n";
        for family in FAMILIES {
            self.restore(lab, family, "", text);
        }
    }

    #[track_caller]
    fn restore(self, lab: &Lab, family: usize, option: &str, text: &str) {
        let backend = match self {
            Self::Nft => "nft",
            Self::Legacy => "legacy",
        };
        let program = format!("{}-{backend}-restore", ["iptables", "ip6tables"][family]);
        let file = lab.write("iptables.rules", text);
        let arguments = format!("{option} {}", file.display());
        lab.host().run(&program, &arguments);
    }
}

/// Whether this is a built-in chain or a target.
fn is_built_in(name: &str) -> bool {
    const NAMES: &str = "PREROUTING INPUT FORWARD OUTPUT POSTROUTING \
                         ACCEPT DNAT DROP MARK MASQUERADE NFLOG NFQUEUE REJECT RETURN";
    NAMES.split(' ').any(|known| known == name)
}
