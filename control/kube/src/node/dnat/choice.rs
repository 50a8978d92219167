//! The rules that choose one of a pool's endpoints, and translate a connection's destination to it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use ringway_host::{NftExpr, nft};
use ringway_lb::{Member, Pool, Status, Time};

use super::affinity;
use super::hooks::endpoints_map;
use crate::node::frontends::Frontend;

/// Slow start raises an endpoint's weight in this many steps.
const RAMP_STEPS: u64 = 10;
const MIN_RAMP_STEP: Duration = Duration::from_millis(100);

/// The endpoints of a pool that get new connections now.
pub(super) struct Choice {
    /// Each endpoint with its weight, which is never 0.
    weighted: Vec<(SocketAddr, u64)>,
    affinity: Option<Duration>,
    /// The time until a weight changes, while an endpoint is in slow start.
    pub(super) next_step: Option<Duration>,
}

impl Choice {
    pub(super) fn of(pool: &Pool, now: Time) -> Self {
        let span = pool.settings().slow_start;
        let steps_earned = |member: &Member| {
            let age = member.up_since.map(|since| now.since(since));
            age.filter(|&age| age < span).map_or(RAMP_STEPS, |age| {
                1 + (age.div_duration_f64(span) * (RAMP_STEPS - 1) as f64) as u64
            })
        };
        let mut members = Vec::from_iter(pool.candidates());
        if pool.is_starting() {
            // The kernel cannot hold a client until the first probes have ended. After a restart,
            // refusing it would also interrupt a Service that works.
            let may_be_up = |member: &&Member| member.status != Status::Down && member.weight > 0;
            members.extend(pool.members().iter().filter(may_be_up));
        }
        let is_ramping = members.iter().any(|&it| steps_earned(it) < RAMP_STEPS);
        let weight = |member: &Member| u64::from(member.weight) * steps_earned(member);
        let weighted = members
            .into_iter()
            .map(|it| (it.backend.address, weight(it)));
        Self {
            weighted: weighted.collect(),
            affinity: pool.settings().affinity,
            next_step: is_ramping.then(|| MIN_RAMP_STEP.max(span / RAMP_STEPS as u32)),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.weighted.is_empty()
    }

    /// Whether every endpoint is as likely as any other, for every client.
    pub(super) fn is_uniform(&self) -> bool {
        let mut pairs = self.weighted.windows(2);
        self.affinity.is_none() && pairs.all(|pair| pair[0].1 == pair[1].1)
    }

    /// Numbers the endpoints. Those in `old` keep their numbers as far as possible, so that one
    /// endpoint more or less changes at most two elements of a map.
    pub(super) fn slots(&self, old: &[SocketAddr]) -> Vec<SocketAddr> {
        let now = BTreeSet::from_iter(self.weighted.iter().map(|&(address, _)| address));
        let known = BTreeSet::from_iter(old.iter().copied());
        let mut added = now.difference(&known).copied();
        let mut slots = old.to_vec();
        let mut index = 0;
        while let Some(address) = slots.get(index) {
            if now.contains(address) {
                index += 1;
            } else if let Some(new) = added.next() {
                slots[index] = new;
            } else {
                slots.swap_remove(index);
            }
        }
        slots.extend(added);
        slots
    }

    /// Returns the rules that look a random slot up in the map of endpoints. They depend only on
    /// the number of endpoints, so many Services share them.
    pub(super) fn rules_by_map(&self, like: Frontend, first_slot: u32) -> Vec<NftExpr> {
        let (version, transport) = (like.version(), like.protocol);
        let rule = |count: usize| {
            let slot = nft!("numgen random mod {} offset {}", count, first_slot);
            let key = nft!("{} daddr . {} dport . {}", version, transport, slot);
            let map = endpoints_map(version, transport);
            nft!("dnat {} to {} map @{}", version, key, map)
        };
        // A packet that is under way while a transaction shrinks the pool may draw a slot that is
        // gone. It takes the first.
        vec![rule(self.weighted.len()), rule(1), nft!("drop")]
    }

    /// Lists the endpoints that need a set for affinity.
    pub(super) fn with_affinity(&self) -> impl Iterator<Item = SocketAddr> {
        let weighted = self.weighted.iter().filter(|_| self.affinity.is_some());
        weighted.map(|&(endpoint, _)| endpoint)
    }

    /// Returns rules that name each endpoint.
    pub(super) fn rules_in_turn(&self, like: Frontend, pool: &str) -> Vec<NftExpr> {
        let version = like.version();
        let protocol = like.protocol.number();
        let dnat = |endpoint| nft!("meta l4proto {} dnat {} to {}", protocol, version, endpoint);
        let mut rules = Vec::new();
        if let Some(timeout) = self.affinity {
            let set = |endpoint| affinity::set_name(pool, endpoint);
            let client = nft!("{} saddr timeout {}s", version, timeout.as_secs().max(1));
            let remember = |it| nft!("update @{} {{ {} }} {}", set(it), client, dnat(it));
            let recall = |it| nft!("{} saddr @{} {}", version, set(it), remember(it));
            rules.extend(self.with_affinity().map(recall));
            rules.extend(self.draw(remember));
        }
        // With affinity, these serve the clients for which a full set has no room.
        rules.extend(self.draw(dnat));
        rules
    }

    /// Returns a rule for each endpoint, which takes its share of what the earlier rules have left.
    fn draw(&self, action: impl Fn(SocketAddr) -> NftExpr) -> Vec<NftExpr> {
        let mut left: u64 = self.weighted.iter().map(|&(_, weight)| weight).sum();
        // `numgen` draws 32 bits.
        let scale = left.div_ceil(u32::MAX.into());
        let rule = |&(endpoint, weight): &(SocketAddr, u64)| {
            let (share, whole) = (weight.div_ceil(scale), left.div_ceil(scale));
            left -= weight;
            if left == 0 {
                return action(endpoint);
            }
            nft!(
                "numgen random mod {} < {} {}",
                whole,
                share,
                action(endpoint)
            )
        };
        self.weighted.iter().map(rule).collect()
    }
}

#[cfg(test)]
mod tests {
    use ringway_host::Transport;

    use super::*;

    fn endpoint(number: u8) -> SocketAddr {
        ([10, 0, 0, number], 80).into()
    }

    fn choice(weighted: &[(u8, u64)]) -> Choice {
        let weighted = weighted
            .iter()
            .map(|&(number, weight)| (endpoint(number), weight));
        Choice {
            weighted: weighted.collect(),
            affinity: None,
            next_step: None,
        }
    }

    #[test]
    fn endpoints_keep_their_slots() {
        let old = [1, 2, 3, 4].map(endpoint);
        let slots =
            |numbers: &[u8]| choice(&Vec::from_iter(numbers.iter().map(|&it| (it, 1)))).slots(&old);
        assert_eq!(slots(&[2, 3, 4]), [4, 2, 3].map(endpoint));
        assert_eq!(slots(&[0, 1, 2, 3, 4]), [1, 2, 3, 4, 0].map(endpoint));
        assert_eq!(slots(&[1, 3, 9]), [1, 9, 3].map(endpoint));
        assert_eq!(slots(&[]), []);
    }

    #[test]
    fn each_endpoint_gets_its_share_of_what_is_left() {
        let port = Frontend {
            protocol: Transport::Sctp,
            address: endpoint(9),
        };
        let rules = choice(&[(1, 10), (2, 3), (3, 10)]).rules_in_turn(port, "");
        assert_eq!(
            Vec::from_iter(rules.iter().map(NftExpr::to_string)),
            [
                "numgen random mod 23 < 10 meta l4proto 132 dnat ip to 10.0.0.1:80",
                "numgen random mod 13 < 3 meta l4proto 132 dnat ip to 10.0.0.2:80",
                "meta l4proto 132 dnat ip to 10.0.0.3:80",
            ]
        );
    }
}
