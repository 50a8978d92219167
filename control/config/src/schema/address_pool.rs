//! The addresses that the edge role may give to Services.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};

use crate::keys::parse::OFF;
use crate::keys::show::{Show, string};
use crate::keys::{Result, Value};
use crate::text::{bare_ip, cidr};

/// The networks where no Service can be reached by unicast. IPv4 loopback is allowed, for a trial
/// on one host.
const UNUSABLE: [&str; 6] = [
    "0.0.0.0/8",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::/64",
    "fe80::/10",
    "ff00::/8",
];

/// Ranges that do not overlap, in the order in which they are used.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressPool(Vec<RangeInclusive<IpAddr>>);

impl AddressPool {
    pub fn parse(value: &Value) -> Result<Self> {
        if value.is(OFF) {
            return Ok(Self::default());
        }
        let mut ranges = Vec::new();
        for (range, item) in value.list(|item| Ok((range(item)?, item.clone())))? {
            if ranges.iter().any(|other| overlap(other, &range)) {
                return Err(
                    item.invalid("overlaps an earlier part of the pool; list each address once")
                );
            }
            ranges.push(range);
        }
        Ok(Self(ranges))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn has_loopback(&self) -> bool {
        let loopback = [127, 0, 0, 0].into()..=[127, 255, 255, 255].into();
        self.0.iter().any(|range| overlap(range, &loopback))
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|range| range.contains(&ip))
    }

    /// Lists the pool's addresses of one family.
    pub fn addresses(&self, is_ipv6: bool) -> impl Iterator<Item = IpAddr> {
        let walk = move |range: &RangeInclusive<IpAddr>| match (*range.start(), *range.end()) {
            (IpAddr::V4(first), IpAddr::V4(last)) if !is_ipv6 => {
                Some(IpAddrRange::from(Ipv4AddrRange::new(first, last)))
            }
            (IpAddr::V6(first), IpAddr::V6(last)) if is_ipv6 => {
                Some(Ipv6AddrRange::new(first, last).into())
            }
            _ => None,
        };
        self.0.iter().filter_map(walk).flatten()
    }
}

impl Show for AddressPool {
    fn show(&self) -> String {
        if self.is_empty() {
            return string("none");
        }
        let show = |range: &RangeInclusive<_>| format!("{}-{}", range.start(), range.end());
        string(Vec::from_iter(self.0.iter().map(show)).join(","))
    }
}

fn range(item: &Value) -> Result<RangeInclusive<IpAddr>> {
    let text = item.text()?;
    let range = match text.split_once('-') {
        Some((first, last)) => {
            let ends = bare_ip(first.trim()).zip(bare_ip(last.trim()));
            ends.map(|(first, last)| first..=last)
        }
        None => bare_ip(text).map(|ip| ip..=ip).or(cidr(text).map(hosts)),
    };
    let range = range.ok_or_else(|| {
        item.invalid("is not a CIDR such as 192.0.2.0/28, or a range such as 192.0.2.10-192.0.2.20")
    })?;
    if range.start().is_ipv4() != range.end().is_ipv4() {
        return Err(item.invalid("mixes IPv4 and IPv6; give a range for each"));
    }
    if range.is_empty() {
        return Err(item.invalid("ends before it starts; put the lower address first"));
    }
    let mut unusable = UNUSABLE.into_iter().filter_map(cidr);
    match unusable.find(|net| overlap(&(net.network()..=net.broadcast()), &range)) {
        Some(net) => Err(item.invalid(format_args!(
            "reaches into {net}, where no client can reach a Service"
        ))),
        None => Ok(range),
    }
}

/// Returns the usable addresses of a CIDR. A pool is often part of a wider subnet, so its first and
/// last addresses are usually usable. They are left out only if that subnet probably reserves them:
/// `.0`, `.255`, and the first address of a /64.
fn hosts(network: IpNet) -> RangeInclusive<IpAddr> {
    match network {
        _ if network.max_prefix_len() - network.prefix_len() < 2 => {
            network.network()..=network.broadcast()
        }
        IpNet::V4(network) => {
            let first = network.network().to_bits();
            let last = network.broadcast().to_bits();
            let first = first + u32::from(first as u8 == 0);
            let last = last - u32::from(last as u8 == 255);
            first.to_be_bytes().into()..=last.to_be_bytes().into()
        }
        IpNet::V6(network) => {
            let first = network.network().to_bits();
            (first + u128::from(first as u64 == 0)).to_be_bytes().into()
                ..=network.broadcast().into()
        }
    }
}

fn overlap(a: &RangeInclusive<IpAddr>, b: &RangeInclusive<IpAddr>) -> bool {
    a.start() <= b.end() && b.start() <= a.end()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::Origin;

    #[test]
    fn a_cidr_loses_only_the_ends_that_a_subnet_needs() {
        for (text, shown) in [
            ("192.0.2.0/24", "192.0.2.1-192.0.2.254"),
            ("192.0.2.16/30", "192.0.2.16-192.0.2.19"),
            ("192.0.2.0", "192.0.2.0-192.0.2.0"),
            ("2001:db8::/120", "2001:db8::1-2001:db8::ff"),
        ] {
            let pool = AddressPool::parse(&Value::new(text, Origin::Default));
            assert_eq!(pool.unwrap().show(), string(shown));
        }
    }
}
