//! Turns one of MetalLB's pools into `[address_pools.NAME]`.

use std::net::{IpAddr, Ipv4Addr};

use ringway_config::keys::{self, Origin};
use ringway_config::schema::AddressRanges;
use ringway_config::text::{bare_ip, cidr, quote};

use super::object::Object;
use super::selector::Selector;
use super::yaml::{field, items, texts};
use crate::directive::Directive;
use crate::report::Refused;
use crate::value::{Keys, Value};

/// The most ranges that leaving out `.0` and `.255` may make of one.
const MAX_PARTS: u32 = 256;

pub(super) type Range = (IpAddr, IpAddr);

/// Returns the pool's keys, and whether it must be commented out. `taken` has the ranges of the
/// pools so far.
pub(super) fn import(pool: &Object<'_>, taken: &mut Vec<Range>) -> (Keys, bool) {
    let spec = pool.spec;
    let flag = |new, old| pool.field(new, old).map(|it| it.arg(0));
    let avoids_ends = flag("avoidBuggyIPs", "avoid-buggy-ips") == Some("true");
    let mut addresses = Vec::new();
    for item in items(spec, "addresses") {
        addresses.extend(
            ranges(item, avoids_ends, taken)
                .into_iter()
                .map(Value::text),
        );
    }
    let mut keys = Keys::default();
    let is_empty = addresses.is_empty();
    if is_empty {
        spec.left_out("the pool is left with no address");
    }
    keys.set("addresses", Value::List(addresses));
    if flag("autoAssign", "auto-assign") == Some("false") {
        keys.set("auto_assign", false);
    }
    let allocation = field(spec, "serviceAllocation");
    let is_refused = allocation.is_some_and(|it| restrict(it, &mut keys).is_err());
    (keys, is_empty || is_refused)
}

/// Writes an entry of `addresses` so that Ringway gives out just what MetalLB does.
fn ranges(item: &Directive, avoids_ends: bool, taken: &mut Vec<Range>) -> Vec<String> {
    let text = item.arg(0).trim();
    let range = match text.split_once('-') {
        Some((first, last)) => bare_ip(first.trim()).zip(bare_ip(last.trim())),
        None => cidr(text).map(|network| (network.network(), network.broadcast())),
    };
    let is_usable = |&(first, last): &Range| {
        let written = keys::Value::new(format!("{first}-{last}"), Origin::Default);
        !first.is_loopback() && AddressRanges::parse(&written).is_ok()
    };
    let Some((first, last)) = range.filter(is_usable) else {
        item.left_out(format!(
            "{} is no CIDR or range that clients can reach",
            quote(text)
        ));
        return Vec::new();
    };
    if taken
        .iter()
        .any(|other| other.0 <= last && first <= other.1)
    {
        item.left_out(format!("{} overlaps an earlier range", quote(text)));
        return Vec::new();
    }
    taken.push((first, last));
    let whole = vec![format!("{first}-{last}")];
    let (IpAddr::V4(first), IpAddr::V4(last)) = (first, last) else {
        // Ringway would keep back the first address of a /64.
        let starts_subnet = matches!(first, IpAddr::V6(ip) if ip.to_bits() as u64 == 0);
        return cidr(text)
            .filter(|_| !starts_subnet)
            .map_or(whole, |it| vec![it.to_string()]);
    };
    let (first, last) = (first.to_bits(), last.to_bits());
    let has_ends = first as u8 == 0 || last as u8 == 255;
    let blocks = first >> 8..=last >> 8;
    // Ringway keeps back the `.0` that starts a CIDR of four or more, and the `.255` that ends it.
    let is_same = match (avoids_ends, last - first >= 3) {
        (true, is_trimmed) => blocks.clone().count() == 1 && (is_trimmed || !has_ends),
        (false, is_trimmed) => !is_trimmed || !has_ends,
    };
    match cidr(text) {
        Some(network) if is_same => return vec![network.to_string()],
        _ if !avoids_ends => return whole,
        _ if blocks.end() - blocks.start() >= MAX_PARTS => {
            item.left_out("`avoidBuggyIPs`: the range is too large to list without .0 and .255");
            return whole;
        }
        _ => {}
    }
    let part = |block: u32| {
        let ends = [first.max(block << 8 | 1), last.min(block << 8 | 254)];
        let [first, last] = ends.map(Ipv4Addr::from);
        (first <= last).then(|| format!("{first}-{last}"))
    };
    blocks.filter_map(part).collect()
}

/// Sets the keys that say which Services may have the pool's addresses.
fn restrict(allocation: &Directive, keys: &mut Keys) -> Result<(), Refused> {
    let priority = field(allocation, "priority").filter(|it| it.arg(0) != "0");
    let priority = priority.and_then(|it| it.number(it.arg(0), 1..=u32::MAX));
    let mut namespaces = texts(allocation, "namespaces");
    let services = Selector::list(allocation, "serviceSelectors");
    let selectors = Selector::list(allocation, "namespaceSelectors")?;
    for selector in &selectors {
        let refuse = || {
            let selectors = field(allocation, "namespaceSelectors").unwrap_or(allocation);
            selectors.refuse("`namespaces` takes names, not labels, so the pool is commented out")
        };
        namespaces.extend(selector.namespaces().ok_or_else(refuse)?);
    }
    let is_name = |name: &&str| {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        (1..=63).contains(&name.len()) && name.chars().all(is_allowed)
    };
    if !namespaces.iter().all(is_name) {
        return Err(
            allocation.refuse("a namespace has no valid name, so the pool is commented out")
        );
    }
    if !namespaces.is_empty() {
        keys.set(
            "namespaces",
            Value::List(namespaces.into_iter().map(Value::from).collect()),
        );
    }
    let services = services?;
    if !services.is_empty() && !services.iter().any(Selector::matches_all) {
        let selectors = services.iter().map(|selector| Value::text(selector.text()));
        keys.set("service_selector", Value::List(selectors.collect()));
    }
    keys.set_some("priority", priority);
    Ok(())
}
