//! Which other backends there are, and which of them answer. Time is counted in rounds of probes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ringway_offload::backend::Heard;
use tracing::{info, warn};

/// A peer that has missed this many probes is offered no packets, since it would swallow them.
const SKIP_AFTER: u64 = 4;
/// Until a peer has missed this many, it may only be restarting, so no connection is reset that it
/// might have. The same time is given to the peers that have yet to find a new process.
const DOWN_AFTER: u64 = 20;
/// A silent peer that `--peers` does not name is probed for an hour. It may come back from a reboot
/// without knowing of us.
const FORGET_AFTER: u64 = 14_400;

#[derive(Default)]
pub(super) struct Peers {
    all: BTreeMap<IpAddr, Peer>,
    round: u64,
    /// The peer that has come up last.
    newest: Option<IpAddr>,
}

struct Peer {
    /// Its place in the order of a search.
    slot: u8,
    /// The rounds since its last answer, or since we learnt of it.
    silence: u64,
    has_answered: bool,
}

impl Peers {
    /// Ends a round, with what was heard in it. Returns a new peer that found no slot, if any.
    pub(super) fn advance(
        &mut self,
        named: &BTreeSet<IpAddr>,
        heard: Vec<(IpAddr, Heard)>,
    ) -> Option<IpAddr> {
        self.round += 1;
        for peer in self.all.values_mut() {
            peer.silence += 1;
        }
        // A probe shows only that the peer reaches us, so it must answer ours before it counts.
        for (ip, _) in heard.iter().filter(|(_, heard)| *heard == Heard::Answer) {
            if let Some(peer) = self.all.get_mut(ip) {
                if !peer.has_answered || peer.silence > DOWN_AFTER {
                    info!(peer = %ip, "peer is up");
                    self.newest = Some(*ip);
                }
                (peer.silence, peer.has_answered) = (0, true);
            }
        }
        for (ip, _) in self.all.iter().filter(|(_, it)| it.silence == DOWN_AFTER) {
            warn!(peer = %ip, "peer does not answer; it must run `ringway backend` and allow us, and both firewalls must admit UDP to --peer-port");
        }
        self.all
            .retain(|ip, peer| peer.silence < FORGET_AFTER || named.contains(ip));

        let mut seen = heard.iter().map(|(ip, _)| ip).chain(named).copied();
        seen.find(|&ip| !self.add(ip, named))
    }

    /// Lists every peer, to be probed.
    pub(super) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.all.keys().copied()
    }

    /// Returns the peers to offer packets to, by their slots.
    pub(super) fn answering(&self) -> BTreeMap<u8, IpAddr> {
        let answering = self.all.iter().filter(|(_, peer)| peer.is_answering());
        answering.map(|(&ip, peer)| (peer.slot, ip)).collect()
    }

    /// Chooses the peers that this round's probes tell of: the newest, and each of the others in turn.
    pub(super) fn introductions(&self) -> [Option<IpAddr>; 2] {
        let answering = Vec::from_iter(self.answering().into_values());
        let newest = self.newest.filter(|ip| answering.contains(ip));
        let turn = (self.round as usize).checked_rem(answering.len());
        [newest, turn.map(|turn| answering[turn])]
    }

    /// Whether some peer neither answers nor has been given up.
    pub(super) fn is_in_doubt(&self) -> bool {
        let mut all = self.all.values();
        all.any(|peer| !peer.is_answering() && peer.silence < DOWN_AFTER)
    }

    /// Whether a backend that is not among the [answering](Self::answering) may have connections.
    pub(super) fn is_incomplete(&self) -> bool {
        self.round < DOWN_AFTER || self.is_in_doubt()
    }

    /// Gives a peer a slot unless it has one. Returns false if there is none to give.
    fn add(&mut self, ip: IpAddr, named: &BTreeSet<IpAddr>) -> bool {
        if self.all.contains_key(&ip) {
            return true;
        }
        let taken = BTreeSet::from_iter(self.all.values().map(|peer| peer.slot));
        let free = (0..=u8::MAX).find(|slot| !taken.contains(slot));
        let Some(slot) = free.or_else(|| self.forget_one(named)) else {
            return false;
        };
        let peer = Peer {
            slot,
            silence: 0,
            has_answered: false,
        };
        self.all.insert(ip, peer);
        true
    }

    /// Forgets the unnamed peer that has been down for longest, and returns its slot.
    fn forget_one(&mut self, named: &BTreeSet<IpAddr>) -> Option<u8> {
        let all = self.all.iter();
        let down = all.filter(|(ip, peer)| peer.silence >= DOWN_AFTER && !named.contains(ip));
        let (&ip, _) = down.max_by_key(|(_, peer)| peer.silence)?;
        Some(self.all.remove(&ip)?.slot)
    }
}

impl Peer {
    fn is_answering(&self) -> bool {
        self.has_answered && self.silence < SKIP_AFTER
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(number: u16) -> IpAddr {
        [0xfd00, 0, 0, 0, 0, 0, 0, number].into()
    }

    fn repeat(peers: &mut Peers, rounds: u64, heard: &[(IpAddr, Heard)]) {
        for _ in 0..rounds {
            assert_eq!(peers.advance(&BTreeSet::new(), heard.to_vec()), None);
        }
    }

    #[test]
    fn a_silent_peer_is_skipped_at_first_and_given_up_later() {
        let mut peers = Peers::default();
        let both = [1, 2].map(|number| (host(number), Heard::Answer));
        repeat(&mut peers, DOWN_AFTER, &both);
        let before = peers.answering();
        assert!(before.len() == 2 && !peers.is_incomplete());

        repeat(&mut peers, SKIP_AFTER, &both[1..]);
        assert_eq!(peers.answering(), [(1, host(2))].into());
        assert!(peers.is_incomplete());
        repeat(&mut peers, DOWN_AFTER - SKIP_AFTER, &both[1..]);
        assert!(!peers.is_incomplete());
        repeat(&mut peers, 1, &both);
        assert_eq!(peers.answering(), before);
        repeat(&mut peers, FORGET_AFTER, &both[1..]);
        assert_eq!(Vec::from_iter(peers.addresses()), [host(2)]);
    }

    #[test]
    fn a_peer_that_we_cannot_reach_gets_no_packets_and_holds_up_no_reset() {
        let mut peers = Peers::default();
        repeat(&mut peers, 2 * DOWN_AFTER, &[(host(1), Heard::Probe)]);
        assert!(peers.answering().is_empty() && !peers.is_incomplete());
    }

    #[test]
    fn only_a_peer_that_is_down_gives_up_its_slot() {
        let mut peers = Peers::default();
        let all = Vec::from_iter((0..256).map(|number| (host(number), Heard::Answer)));
        repeat(&mut peers, 2, &all);
        let late = [host(256)].into();
        assert_eq!(peers.advance(&late, all.clone()), Some(host(256)));
        repeat(&mut peers, DOWN_AFTER, &all[1..]);
        assert_eq!(peers.advance(&late, all[1..].to_vec()), None);
        assert_eq!(peers.all[&host(256)].slot, 0);
    }
}
