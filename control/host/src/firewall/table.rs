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

/// How a chain ends for a class of packets.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    /// Some or all of the packets are dropped.
    Drops(Truth),
    /// All are accepted.
    Accepts,
    /// Some or all go on in the calling chain.
    Returns,
}

struct Walk<'a> {
    table: &'a mut Table,
    packets: &'a Packets,
    outcomes: HashMap<String, Outcome>,
}

impl Table {
    /// Says whether a base chain drops these packets. [`Truth::Always`] is a drop by default, which
    /// only exceptions avoid, and [`Truth::Sometimes`] is a rule that picks some of them.
    pub(super) fn drops(&mut self, chain: &BaseChain, packets: &Packets) -> Result<Truth, Error> {
        // Docker sets the policy of FORWARD to DROP, for the sake of its own containers.
        let is_dockers =
            chain.name == "FORWARD" && self.chains.iter().any(|name| name.starts_with("DOCKER"));
        let mut walk = Walk {
            table: self,
            packets,
            outcomes: HashMap::new(),
        };
        Ok(match walk.enter(&chain.name, 0)? {
            Outcome::Drops(truth) => truth,
            Outcome::Returns if chain.drops && !is_dockers => Truth::Always,
            Outcome::Returns | Outcome::Accepts => Truth::Never,
        })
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
            return Ok(Outcome::Returns);
        }
        if let Some(&outcome) = self.outcomes.get(chain) {
            return Ok(outcome);
        }
        let outcome = self.follow(chain, depth)?;
        self.outcomes.insert(chain.into(), outcome);
        Ok(outcome)
    }

    fn follow(&mut self, chain: &str, depth: usize) -> Result<Outcome, Error> {
        let mut some_returned = false;
        for rule in self.table.rules(chain)?.iter() {
            let truth = rule.applies_to(self.packets);
            let outcome = match &rule.verdict {
                _ if truth == Truth::Never => continue,
                Verdict::Accept => Outcome::Accepts,
                Verdict::Drop => Outcome::Drops(Truth::Always),
                Verdict::Return => Outcome::Returns,
                Verdict::Goto(target) => self.enter(target, depth + 1)?,
                Verdict::Jump(target) => match self.enter(target, depth + 1)? {
                    Outcome::Returns => continue,
                    outcome => outcome,
                },
            };
            match outcome {
                Outcome::Drops(how_many) => return Ok(Outcome::Drops(how_many.min(truth))),
                Outcome::Returns => some_returned = true,
                Outcome::Accepts => {}
            }
            if truth == Truth::Always && !some_returned {
                return Ok(Outcome::Accepts);
            } else if truth == Truth::Always {
                break;
            }
        }
        Ok(Outcome::Returns)
    }
}
