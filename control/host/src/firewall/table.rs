//! A table of nftables or iptables, and the way of a class of packets through its chains.

use std::collections::HashMap;
use std::rc::Rc;

use super::rule::{Packets, Rule, Truth, Verdict};
use crate::{Error, IpVersion};

/// The chains in which kube-proxy turns clients away from its own Services, in iptables and IPVS
/// mode. It rewrites them at each sync, so they hold nothing else.
const KUBE_PROXY_CHAINS: [&str; 5] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-PROXY-FIREWALL",
    "KUBE-SOURCE-RANGES-FIREWALL",
    "KUBE-IPVS-FILTER",
];

/// nftables allows 16 levels of jumps. Legacy iptables has no limit.
const MAX_DEPTH: usize = 64;

/// A table, as it applies to one IP version.
pub(super) struct Table {
    /// The family as `nft` writes it.
    pub(super) family: &'static str,
    pub(super) name: String,
    pub(super) version: IpVersion,
    pub(super) chains: Vec<String>,
    pub(super) base_chains: Vec<BaseChain>,
    /// The rules of the chains that have been read so far.
    pub(super) rules: HashMap<String, Rc<[Rule]>>,
    /// Reads a chain when it is first reached, since a table can have many thousands.
    pub(super) read: ReadChain,
}

pub(super) type ReadChain = Box<dyn Fn(&str) -> Result<Vec<Rule>, Error>>;

#[derive(Clone)]
pub(super) struct BaseChain {
    pub(super) name: String,
    pub(super) hook: Hook,
    /// Whether the policy is `drop`.
    pub(super) drops: bool,
}

/// Which packets a base chain sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Hook {
    Input,
    Output,
    /// Forwarded packets after DNAT: the forward and postrouting hooks, and the end of prerouting.
    Forward,
}

/// What a chain does to a class of packets.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    /// Whether a rule picks some of them, and drops those.
    pub(super) drops_some: bool,
    /// What becomes of a packet that no rule picks.
    pub(super) default: End,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Accepts,
    Drops,
    /// Packets go on in the calling chain.
    Returns,
}

struct Walk<'a> {
    table: &'a mut Table,
    packets: &'a Packets,
    outcomes: HashMap<String, Outcome>,
}

impl Table {
    /// Says what a base chain and its policy do to these packets.
    pub(super) fn judge(&mut self, chain: &BaseChain, packets: &Packets) -> Result<Outcome, Error> {
        // Docker sets the policy of FORWARD to DROP, for the sake of its own containers.
        let is_dockers =
            chain.name == "FORWARD" && self.chains.iter().any(|name| name.starts_with("DOCKER"));
        let mut walk = Walk {
            table: self,
            packets,
            outcomes: HashMap::new(),
        };
        let mut outcome = walk.enter(&chain.name, 0)?;
        if outcome.default == End::Returns && chain.drops && !is_dockers {
            outcome.default = End::Drops;
        }
        Ok(outcome)
    }

    pub(super) fn rules(&mut self, chain: &str) -> Result<Rc<[Rule]>, Error> {
        if !self.rules.contains_key(chain) {
            self.rules.insert(chain.into(), (self.read)(chain)?.into());
        }
        Ok(self.rules[chain].clone())
    }

    /// Names a chain as `nft list chain` wants it.
    pub(super) fn label(&self, chain: &str) -> String {
        format!("{} {} {chain}", self.family, self.name)
    }
}

impl Walk<'_> {
    fn enter(&mut self, chain: &str, depth: usize) -> Result<Outcome, Error> {
        if depth > MAX_DEPTH || KUBE_PROXY_CHAINS.contains(&chain) {
            return Ok(End::Returns.into());
        }
        if let Some(&outcome) = self.outcomes.get(chain) {
            return Ok(outcome);
        }
        let outcome = self.follow(chain, depth)?;
        self.outcomes.insert(chain.into(), outcome);
        Ok(outcome)
    }

    fn follow(&mut self, chain: &str, depth: usize) -> Result<Outcome, Error> {
        let mut drops_some = false;
        let mut some_returned = false;
        for rule in self.table.rules(chain)?.iter() {
            let truth = rule.applies_to(self.packets);
            let outcome = match &rule.verdict {
                _ if truth == Truth::Never => continue,
                Verdict::Accept => End::Accepts.into(),
                Verdict::Drop => End::Drops.into(),
                Verdict::Return => End::Returns.into(),
                Verdict::Goto(target) | Verdict::Jump(target) => self.enter(target, depth + 1)?,
            };
            drops_some |= outcome.drops_some;
            let default = match (truth, outcome.default) {
                (_, End::Returns) if matches!(rule.verdict, Verdict::Jump(_)) => continue,
                // The packets that have returned may still meet a drop in the calling chain.
                (Truth::Always, End::Accepts) if some_returned => End::Returns,
                (Truth::Always, end) => end,
                (_, end) => {
                    drops_some |= end == End::Drops;
                    some_returned |= end == End::Returns;
                    continue;
                }
            };
            return Ok(Outcome {
                drops_some,
                default,
            });
        }
        Ok(Outcome {
            drops_some,
            default: End::Returns,
        })
    }
}

impl From<End> for Outcome {
    fn from(default: End) -> Self {
        Self {
            drops_some: false,
            default,
        }
    }
}
