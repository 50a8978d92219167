//! Sets of CIDRs.

use std::net::IpAddr;

use ipnet::IpNet;

/// A set of networks, searched in logarithmic time so that block lists may be long.
///
/// An IPv4-mapped address or network counts as IPv4. `::/0` holds no IPv4 address.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Networks {
    /// The networks, sorted and disjoint.
    networks: Vec<IpNet>,
}

impl Networks {
    pub fn contains(&self, address: IpAddr) -> bool {
        if self.networks.is_empty() {
            return false;
        }
        let address = address.to_canonical();
        let after = self.networks.partition_point(|it| it.network() <= address);
        after > 0 && self.networks[after - 1].contains(&address)
    }

    /// Lists the networks in order. None overlaps another.
    pub fn iter(&self) -> impl Iterator<Item = IpNet> {
        self.networks.iter().copied()
    }
}

impl FromIterator<IpNet> for Networks {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        let mut networks: Vec<IpNet> = networks.into_iter().map(canonical).collect();
        networks.sort_unstable_by_key(|network| (network.network(), network.prefix_len()));
        // Two networks are disjoint or nested, and the outer one sorts first.
        networks.dedup_by(|inner, outer| outer.contains(&*inner));
        Self { networks }
    }
}

fn canonical(network: IpNet) -> IpNet {
    let network = network.trunc();
    match (network, network.addr().to_canonical()) {
        (IpNet::V6(_), mapped @ IpAddr::V4(_)) => {
            IpNet::new_assert(mapped, network.prefix_len() - 96)
        }
        _ => network,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_mapped_and_mixed_networks() {
        let set: Networks = [
            "10.1.0.0/16",
            "10.0.0.7/8",
            "::ffff:192.0.2.0/120",
            "fd00::/8",
        ]
        .iter()
        .map(|text| text.parse::<IpNet>().unwrap())
        .collect();
        for inside in ["10.200.0.1", "::ffff:10.1.2.3", "192.0.2.255", "fd12::1"] {
            assert!(set.contains(inside.parse().unwrap()), "{inside}");
        }
        for outside in ["9.255.255.255", "11.0.0.0", "192.0.3.0", "::1", "fe00::"] {
            assert!(!set.contains(outside.parse().unwrap()), "{outside}");
        }
    }

    #[test]
    fn all_of_ipv6_holds_no_ipv4_client() {
        let set: Networks = ["::/0".parse::<IpNet>().unwrap()].into_iter().collect();
        assert!(set.contains("2001:db8::1".parse().unwrap()));
        assert!(!set.contains("::ffff:10.0.0.1".parse().unwrap()));
    }
}
