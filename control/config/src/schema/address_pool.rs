//! The addresses that the edge role may give to Services.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};

use super::label_selector::LabelSelector;
use crate::keys::parse::{self, OFF, or_off};
use crate::keys::section::keys;
use crate::keys::show::{Show, string};
use crate::keys::{Data, Result, Section, Table, Value};
use crate::text::{bare_ip, cidr, quote};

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

/// The name of the pool that the setting `address_pool` makes.
const DEFAULT_POOL: &str = "default";

keys! {
    /// One `[address_pools.NAME]` table.
    struct AddressPool {
        /// Its CIDRs, ranges and single addresses
        addresses: AddressRanges => some_ranges,
        /// Whether a Service gets one of them without asking
        auto_assign: bool = "true" => parse::boolean,
        /// The namespaces whose Services may have them
        namespaces: AllOr<String> = "all" => namespaces,
        /// Label selectors, one of which a Service must match
        service_selector: AllOr<LabelSelector> = "all" => selectors,
        /// The pool with the lowest number is tried first
        priority: Option<u32> = "none" => or_off(parse::number(1, u32::MAX)),
    }
}

/// Pools by name. No two of them overlap.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressPools(BTreeMap<String, AddressPool>);

/// Ranges that do not overlap, in the order in which they are used.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressRanges(Vec<Range>);

/// A list that restricts a pool. `None` admits every Service.
#[derive(Clone, Debug, PartialEq)]
pub struct AllOr<T>(Option<Vec<T>>);

#[derive(Clone, Debug, PartialEq)]
struct Range {
    usable: RangeInclusive<IpAddr>,
    /// The same with the ends that [`hosts`] leaves out of a CIDR.
    whole: RangeInclusive<IpAddr>,
}

impl AddressPools {
    pub fn parse(value: &Value) -> Result<Self> {
        let mut pools = Self::default();
        if value.is(OFF) {
            return Ok(pools);
        }
        let unnamed = "each pool needs a name and a table of its own, as in [address_pools.office]";
        for (name, pool) in &value.table().map_err(|_| value.error(unnamed))?.entries {
            let table = pool.table().map_err(|_| pool.error(unnamed))?;
            let name = parse::name(&Value::new(name, pool.origin.clone()))?;
            let added = pools.add(&name, table);
            added.map_err(|error| error.within(&name))?;
        }
        Ok(pools)
    }

    /// Adds the value of `address_pool` as the pool `default`.
    pub(crate) fn add_default(&mut self, addresses: &Value) -> Result<()> {
        let mut table = Table::default();
        table.set("addresses", addresses.clone());
        let added = self.add(DEFAULT_POOL, &table);
        added.map_err(|error| error.renamed("addresses", "address_pool"))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &AddressPool)> {
        self.0.iter().map(|(name, pool)| (&**name, pool))
    }

    /// Finds the pool that has an address. That may be an end of a CIDR which we would not give out,
    /// since another load balancer may have done so.
    pub fn pool_of(&self, ip: IpAddr) -> Option<(&str, &AddressPool)> {
        let usable = self.iter().find(|(_, pool)| pool.addresses.offers(ip));
        usable.or_else(|| {
            let has_it = |range: &Range| range.whole.contains(&ip);
            self.iter()
                .find(|(_, pool)| pool.addresses.0.iter().any(has_it))
        })
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.pool_of(ip).is_some()
    }

    /// Lists the ranges of the addresses that the pools [`contain`](Self::contains).
    pub fn ranges(&self) -> impl Iterator<Item = &RangeInclusive<IpAddr>> {
        let ranges = self.0.values().flat_map(|pool| &pool.addresses.0);
        ranges.map(|range| &range.whole)
    }

    fn add(&mut self, name: &str, table: &Table) -> Result<()> {
        let pool = AddressPool::parse(table)?;
        let refuse = |cause| Err(table.error("addresses", cause));
        if self.0.contains_key(name) {
            return refuse(format!("makes a second pool {}; keep one", quote(name)));
        }
        let ranges = || pool.addresses.0.iter();
        for (other, AddressPool { addresses, .. }) in self.iter() {
            if ranges().any(|range| addresses.overlaps(&range.usable)) {
                let other = quote(other);
                return refuse(format!("overlaps the pool {other}; list each address once"));
            }
        }
        self.0.insert(name.to_owned(), pool);
        Ok(())
    }
}

impl AddressPool {
    /// Whether a Service in this namespace and with these labels may have the pool's addresses.
    pub fn admits(&self, namespace: &str, labels: &BTreeMap<String, String>) -> bool {
        self.namespaces.any(|name| name == namespace)
            && self.service_selector.any(|it| it.matches(labels))
    }

    /// Whether the pool is kept for some Services.
    pub fn is_restricted(&self) -> bool {
        self.namespaces.0.is_some() || self.service_selector.0.is_some()
    }
}

impl AddressRanges {
    pub fn parse(value: &Value) -> Result<Self> {
        let mut ranges = Self::default();
        if value.is(OFF) {
            return Ok(ranges);
        }
        for (range, item) in value.list(|item| Ok((range(item)?, item.clone())))? {
            if ranges.overlaps(&range.usable) {
                return Err(
                    item.invalid("overlaps an earlier part of the pool; list each address once")
                );
            }
            ranges.0.push(range);
        }
        Ok(ranges)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn has_loopback(&self) -> bool {
        self.overlaps(&([127, 0, 0, 0].into()..=[127, 255, 255, 255].into()))
    }

    /// Whether [`usable`](Self::usable) lists the address.
    pub fn offers(&self, ip: IpAddr) -> bool {
        self.overlaps(&(ip..=ip))
    }

    /// Lists the addresses of one family that may be given out.
    pub fn usable(&self, is_ipv6: bool) -> impl Iterator<Item = IpAddr> {
        let walk = move |Range { usable, .. }: &Range| match (*usable.start(), *usable.end()) {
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

    fn overlaps(&self, other: &RangeInclusive<IpAddr>) -> bool {
        self.0.iter().any(|range| overlap(&range.usable, other))
    }
}

impl<T> AllOr<T> {
    fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        self.0.as_ref().is_none_or(|items| items.iter().any(test))
    }

    fn parse(value: &Value, items: impl Fn() -> Result<Vec<T>>) -> Result<Self> {
        if value.is(&["all"]) {
            return Ok(Self(None));
        }
        match items()? {
            // Some would read an empty list as "no rule", and others as "no one".
            none if none.is_empty() => Err(value.error("is empty; write \"all\", or name some")),
            items => Ok(Self(Some(items))),
        }
    }
}

impl Show for AddressPools {
    fn show(&self) -> String {
        if self.0.is_empty() {
            return string("none");
        }
        let show = |(name, pool): (&str, &AddressPool)| {
            format!("{} = {}", string(name), pool.show_inline(&[]))
        };
        format!("{{ {} }}", Vec::from_iter(self.iter().map(show)).join(", "))
    }
}

impl Show for AddressRanges {
    fn show(&self) -> String {
        if self.is_empty() {
            return string("none");
        }
        let show = |Range { usable, .. }: &Range| format!("{}-{}", usable.start(), usable.end());
        string(Vec::from_iter(self.0.iter().map(show)).join(","))
    }
}

impl<T: Show> Show for AllOr<T> {
    fn show(&self) -> String {
        self.0.as_ref().map_or_else(|| string("all"), Show::show)
    }
}

fn some_ranges(value: &Value) -> Result<AddressRanges> {
    let ranges = AddressRanges::parse(value)?;
    if ranges.is_empty() {
        return Err(value.error("names no address; write some, such as 192.0.2.16/28"));
    }
    Ok(ranges)
}

fn namespaces(value: &Value) -> Result<AllOr<String>> {
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    let namespace = |item: &Value| match item.text()? {
        name if name.bytes().all(is_plain) => Ok(name.to_owned()),
        _ => Err(item.invalid("is not a namespace, which has lower-case letters, digits and `-`")),
    };
    AllOr::parse(value, || value.list(namespace))
}

/// Parses one selector or an array of them. A comma belongs to its selector.
fn selectors(value: &Value) -> Result<AllOr<LabelSelector>> {
    let items = match &value.data {
        Data::List(items) => items,
        _ => std::slice::from_ref(value),
    };
    let selector = |item: &Value| match &item.data {
        // This is the form of `matchLabels`.
        Data::Table(labels) => {
            let pair = |(key, value): &(String, Value)| Ok(format!("{key}={}", value.text()?));
            let pairs: Vec<String> = labels.entries.iter().map(pair).collect::<Result<_>>()?;
            LabelSelector::parse(&Value::new(pairs.join(","), item.origin.clone()))
        }
        _ => LabelSelector::parse(item),
    };
    AllOr::parse(value, || items.iter().map(selector).collect())
}

fn range(item: &Value) -> Result<Range> {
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
        None => Ok(Range {
            whole: cidr(text).map_or(range.clone(), |net| net.network()..=net.broadcast()),
            usable: range,
        }),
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
            let pool = AddressRanges::parse(&Value::new(text, Origin::Default));
            assert_eq!(pool.unwrap().show(), string(shown));
        }
    }
}
