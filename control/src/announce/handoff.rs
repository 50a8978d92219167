//! Keeps TCP connections open when we take a VIP from a balancer that still runs.
//!
//! That happens when a Service's pod moves to our node. The old holder has the state of the open
//! connections, and its pod finishes their requests. So for a while, nftables notes each connection
//! that begins here, and passes the frames of all others on to the old holder. That one answers the
//! clients directly.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use ringway_host::{Chain, Device, Family, Feature, IpVersion, Mac, Ruleset, nft};

/// A pod's default time to terminate.
const DURATION: Duration = Duration::from_secs(30);

pub(super) struct Handoffs {
    feature: Feature,
    /// Each VIP's handoff, and when it ends.
    active: BTreeMap<IpAddr, (Handoff, Instant)>,
    has_changed: bool,
    /// The VIPs that the host has the rules for, or has failed to get them for.
    settled: BTreeSet<IpAddr>,
}

#[derive(PartialEq)]
pub(super) struct Handoff {
    pub(super) device: Device,
    pub(super) own: Mac,
    pub(super) old_holder: Mac,
}

impl Handoffs {
    pub(super) fn new(feature: Feature) -> Self {
        Self {
            feature,
            active: BTreeMap::new(),
            has_changed: false,
            settled: BTreeSet::new(),
        }
    }

    /// Asks for a handoff. Returns whether the VIP may be claimed now.
    pub(super) fn prepare(&mut self, ip: IpAddr, handoff: Handoff, now: Instant) -> bool {
        if self
            .active
            .get(&ip)
            .is_none_or(|(known, _)| *known != handoff)
        {
            self.active.insert(ip, (handoff, now + DURATION));
            self.settled.remove(&ip);
            self.has_changed = true;
        }
        self.settled.contains(&ip)
    }

    /// Ends the handoffs that are over or not `is_needed`, and declares the rules of the others. It
    /// does not wait for the host.
    pub(super) fn update(&mut self, is_needed: impl Fn(IpAddr) -> bool, now: Instant) {
        let is_over =
            |&ip: &IpAddr, &mut (_, ends): &mut (Handoff, Instant)| now >= ends || !is_needed(ip);
        self.has_changed |= self.active.extract_if(.., is_over).count() > 0;
        if std::mem::take(&mut self.has_changed) {
            self.settled.retain(|ip| self.active.contains_key(ip));
            let state = self.ruleset();
            self.feature.edit(|old| *old = state);
        } else if self.settled.len() < self.active.len()
            && self.feature.applied().now_or_never().is_some()
        {
            self.settled = self.active.keys().copied().collect();
        }
    }

    fn ruleset(&self) -> Ruleset {
        let mut state = Ruleset::default();
        for (
            &ip,
            (
                Handoff {
                    device,
                    own,
                    old_holder,
                },
                _,
            ),
        ) in &self.active
        {
            let version = IpVersion::of(ip);
            let table = state.table(Family::Netdev);
            // A set and a chain for each VIP go with its handoff, and leave the others alone.
            let name = match ip {
                IpAddr::V4(ip) => nft!("ip_{}", ip.to_bits()),
                IpAddr::V6(ip) => nft!(
                    "ip6_{}_{}",
                    (ip.to_bits() >> 64) as u64,
                    ip.to_bits() as u64
                ),
            };
            let address = version.pick("ipv4_addr", "ipv6_addr");
            let definition = nft!(
                "type {} . inet_service . inet_service; flags dynamic; size 1048576",
                address
            );
            table.dynamic_set(name.clone(), definition);
            let to_vip = nft!("{} daddr {} meta l4proto 6", version, ip);
            let connection = nft!("{} saddr . tcp sport . tcp dport", version);
            let rules = vec![
                nft!(
                    "{} tcp flags & (syn | ack) == syn add @{} {{ {} }} accept",
                    to_vip,
                    name,
                    connection
                ),
                // A frame that the old holder has passed back stays here.
                nft!(
                    "ether saddr != {} {} {} != @{} ether saddr set {} ether daddr set {} fwd to {}",
                    *old_holder,
                    to_vip,
                    connection,
                    name,
                    *own,
                    *old_holder,
                    *device
                ),
            ];
            let hook = nft!("type filter hook ingress device {} priority 0", *device);
            table.chains.insert(name, Chain::hooked(hook, rules));
        }
        state
    }
}
