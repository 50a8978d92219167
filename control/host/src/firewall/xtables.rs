//! The match and target extensions of iptables, which its legacy and its nftables back end share.
//! The offsets are those of the structs in linux/netfilter/xt_*.h.

use super::rule::{Field, Match, STATE_DNAT, UNTRACKED, Values, Verdict};

/// Returns the verdict of a target, or `None` if packets go on to the next rule.
pub(super) fn verdict(target: &str) -> Option<Verdict> {
    matches!(target, "REJECT" | "NFQUEUE").then_some(Verdict::Drop)
}

/// Returns the conditions of a match, whose options are in `info`.
pub(super) fn matches(name: &str, revision: u32, info: &[u8]) -> Vec<Match> {
    let info = Info(info);
    let known = match (name, revision) {
        ("comment" | "nfacct", _) => Some(Vec::new()),
        ("conntrack", 2..) => info.conntrack(),
        ("state", _) => info
            .u32(0)
            .map(|states| vec![in_states(states.into(), false)]),
        ("mark", 1) => info.mark(),
        ("tcp", _) => info.tcp(),
        ("udp", _) => info.u8(8).and_then(|inverted| info.ports(inverted)),
        ("multiport", 1) => info.multiport(),
        ("rt" | "hbh" | "frag" | "ipv6header" | "rpfilter", _) => Some(vec![Match::NEVER]),
        _ => None,
    };
    known.unwrap_or_else(|| vec![Match::UNKNOWN])
}

/// A C struct in the host's byte order.
#[derive(Clone, Copy)]
pub(super) struct Info<'a>(pub(super) &'a [u8]);

impl Info<'_> {
    pub(super) fn u8(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    pub(super) fn u16(self, offset: usize) -> Option<u16> {
        Some(u16::from_ne_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    pub(super) fn u32(self, offset: usize) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    /// Reads `struct xt_conntrack_mtinfo3`.
    fn conntrack(self) -> Option<Vec<Match>> {
        const XT_CONNTRACK_STATE: u16 = 1;
        const XT_CONNTRACK_STATE_DNAT: u16 = 1 << 7;
        const XT_CONNTRACK_STATE_UNTRACKED: u16 = 1 << 8;
        let (tested, inverted, states) = (self.u16(146)?, self.u16(148)?, self.u16(150)?);
        let mut matches = Vec::new();
        if tested & XT_CONNTRACK_STATE != 0 {
            // The four lowest bits are those of `ct state`.
            let mut bits = u128::from(states & 0xf);
            if states & XT_CONNTRACK_STATE_DNAT != 0 {
                bits |= STATE_DNAT;
            }
            if states & XT_CONNTRACK_STATE_UNTRACKED != 0 {
                bits |= UNTRACKED;
            }
            matches.push(in_states(bits, inverted & XT_CONNTRACK_STATE != 0));
        }
        if tested & !XT_CONNTRACK_STATE != 0 {
            matches.push(Match::UNKNOWN);
        }
        Some(matches)
    }

    /// Reads `struct xt_mark_mtinfo1`.
    fn mark(self) -> Option<Vec<Match>> {
        let (mark, mask, is_negated) = (self.u32(0)?, self.u32(4)?, self.u8(8)? != 0);
        let test = Match::masked(Field::Mark, mask.into(), mark.into(), is_negated);
        Some(vec![test])
    }

    /// Reads `struct xt_tcp`.
    fn tcp(self) -> Option<Vec<Match>> {
        const XT_TCP_INV_FLAGS: u8 = 4;
        let (mask, flags, inverted) = (self.u8(9)?, self.u8(10)?, self.u8(11)?);
        let is_negated = inverted & XT_TCP_INV_FLAGS != 0;
        let mut matches = self.ports(inverted)?;
        if mask != 0 {
            let test = Match::masked(Field::TcpFlags, mask.into(), flags.into(), is_negated);
            matches.push(test);
        }
        Some(matches)
    }

    /// Reads the ranges of source and destination ports that begin `struct xt_tcp` and `xt_udp`.
    fn ports(self, inverted: u8) -> Option<Vec<Match>> {
        const XT_TCP_INV_DSTPT: u8 = 2;
        let range = |offset| Some(u128::from(self.u16(offset)?)..=self.u16(offset + 2)?.into());
        let (source, destination) = (range(0)?, range(4)?);
        let all = 0..=u16::MAX.into();
        let mut matches = Vec::new();
        if source != all {
            matches.push(Match::UNKNOWN);
        }
        if destination != all {
            let is_negated = inverted & XT_TCP_INV_DSTPT != 0;
            let ports = vec![destination];
            matches.push(Match::within(Field::DestinationPort, ports, is_negated));
        }
        Some(matches)
    }

    /// Reads `struct xt_multiport_v1`.
    fn multiport(self) -> Option<Vec<Match>> {
        const XT_MULTIPORT_SOURCE: u8 = 0;
        if self.u8(0)? == XT_MULTIPORT_SOURCE {
            return None;
        }
        let port = |index: usize| self.u16(2 + 2 * index).map(u128::from);
        let mut ports = Values::new();
        let mut indices = 0..usize::from(self.u8(1)?);
        while let Some(first) = indices.next() {
            let begins_range = self.u8(32 + first)? != 0;
            let last = if begins_range { indices.next()? } else { first };
            ports.push(port(first)?..=port(last)?);
        }
        let test = Match::within(Field::DestinationPort, ports, self.u8(47)? != 0);
        Some(vec![test])
    }
}

fn in_states(states: u128, is_negated: bool) -> Match {
    Match::masked(Field::CtState, states, 0, !is_negated)
}
