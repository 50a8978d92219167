//! Sets of client addresses, which turn ordered rules into `allow` and `deny`.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};
use ringway_config::text::{bare_ip, cidr};

use crate::value::{Keys, Value};

/// A set of addresses of both families.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Networks {
    v4: Ranges,
    v6: Ranges,
}

impl Networks {
    pub(crate) fn all() -> Self {
        Self::default().complement()
    }

    /// Every address, or none.
    pub(crate) fn all_if(condition: bool) -> Self {
        if condition {
            Self::all()
        } else {
            Self::default()
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ranges() == 0
    }

    /// Counts its ranges, which is what an operation on it costs.
    pub(crate) fn ranges(&self) -> usize {
        self.v4.0.len() + self.v6.0.len()
    }

    pub(crate) fn complement(&self) -> Self {
        Self {
            v4: self.v4.complement(u32::MAX.into()),
            v6: self.v6.complement(u128::MAX),
        }
    }

    pub(crate) fn union(&self, other: &Self) -> Self {
        Self {
            v4: Ranges::new([&*self.v4.0, &other.v4.0].concat()),
            v6: Ranges::new([&*self.v6.0, &other.v6.0].concat()),
        }
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        self.complement().union(other).complement()
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        self.without(&other.complement())
    }

    /// Writes the fewest CIDRs that make up the set. A single address has no prefix length.
    pub(crate) fn value(&self) -> Value {
        Value::one_or_list(self.cidrs().iter().map(|network| {
            if network.prefix_len() == network.max_prefix_len() {
                Value::text(network.addr())
            } else {
                Value::text(network)
            }
        }))
    }

    /// Sets `allow` and `deny` so that just these clients are let in. `written` has the networks
    /// that the original names, so that a network with holes is written as that.
    pub(crate) fn admit(&self, written: &[IpNet], keys: &mut Keys) {
        if self.is_empty() {
            return keys.set("allow", "none");
        }
        let is_partly_in = |network: &&IpNet| network.prefix_len() > 0 && self.overlaps(network);
        let cover = self.union(&written.iter().filter(is_partly_in).copied().collect());
        let length = |allow: &Self| {
            let own = if *allow == Self::all() {
                0
            } else {
                allow.cidrs().len()
            };
            own + allow.without(self).cidrs().len()
        };
        let choices = [self.clone(), Self::all(), cover];
        let allow = choices.iter().min_by_key(|it| length(it)).unwrap_or(self);
        if *allow != Self::all() {
            keys.set("allow", allow.value());
        }
        let deny = allow.without(self);
        if !deny.is_empty() {
            keys.set("deny", deny.value());
        }
    }

    fn overlaps(&self, network: &IpNet) -> bool {
        let (first, last) = ends(network);
        let Ranges(ranges) = match network {
            IpNet::V4(_) => &self.v4,
            IpNet::V6(_) => &self.v6,
        };
        let next = ranges.get(ranges.partition_point(|range| range.1 < first));
        next.is_some_and(|range| range.0 <= last)
    }

    fn cidrs(&self) -> Vec<IpNet> {
        let v4 = self.v4.0.iter().flat_map(|&(first, last)| {
            let [first, last] = [first, last].map(|bits| Ipv4Addr::from(bits as u32));
            Ipv4Subnets::new(first, last, 0).map(IpNet::V4)
        });
        let v6 = self.v6.0.iter().flat_map(|&(first, last)| {
            let [first, last] = [first, last].map(Ipv6Addr::from);
            Ipv6Subnets::new(first, last, 0).map(IpNet::V6)
        });
        v4.chain(v6).collect()
    }
}

impl FromIterator<IpNet> for Networks {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        let (v4, v6): (Vec<_>, Vec<_>) = networks.into_iter().partition(|it| it.addr().is_ipv4());
        let [v4, v6] = [v4, v6].map(|family| Ranges::new(family.iter().map(ends).collect()));
        Self { v4, v6 }
    }
}

/// Parses an address, a CIDR, or an IPv4 network with a dotted mask.
pub(crate) fn parse(text: &str) -> Option<IpNet> {
    let with_mask = || {
        let (address, mask) = text.split_once('/')?;
        let network = IpNet::with_netmask(address.parse().ok()?, mask.parse().ok()?);
        Some(network.ok()?.trunc())
    };
    let single = bare_ip(text).map(IpNet::from);
    single.or_else(|| cidr(text)).or_else(with_mask)
}

/// Returns all of IPv4 if `network` has the IPv4-mapped addresses.
pub(crate) fn mapped(network: IpNet) -> Option<IpNet> {
    let first = Ipv4Addr::UNSPECIFIED.to_ipv6_mapped();
    matches!(network, IpNet::V6(network) if network.contains(&first)).then(IpNet::default)
}

fn ends(network: &IpNet) -> (u128, u128) {
    match network {
        IpNet::V4(it) => (
            it.network().to_bits().into(),
            it.broadcast().to_bits().into(),
        ),
        IpNet::V6(it) => (it.network().into(), it.broadcast().into()),
    }
}

/// Inclusive ranges in ascending order, of which no two touch.
#[derive(Clone, Debug, Default, PartialEq)]
struct Ranges(Vec<(u128, u128)>);

impl Ranges {
    fn new(mut ranges: Vec<(u128, u128)>) -> Self {
        ranges.sort();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }

    fn complement(&self, max: u128) -> Self {
        let mut gaps = Vec::new();
        let mut next = Some(0);
        for &(first, last) in &self.0 {
            gaps.extend(next.filter(|&next| next < first).map(|it| (it, first - 1)));
            next = (last < max).then(|| last + 1);
        }
        gaps.extend(next.map(|next| (next, max)));
        Self(gaps)
    }
}
