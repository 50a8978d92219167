//! What the condition `ringway/EdgeClaimed` says: which edge gave a Service which addresses.

use std::net::IpAddr;

use ringway_config::schema::AddressPools;

/// The words before the edge, the addresses and the pools, in the condition's message.
const WORDS: [&str; 3] = ["The edge ", " has given this Service ", " from "];

/// The message of a claim. That of the first release has none of this.
pub(super) struct Claim<'a> {
    pub(super) edge: &'a str,
    addresses: &'a str,
    pools: &'a str,
}

impl<'a> Claim<'a> {
    pub(super) fn message(edge: &str, addresses: &[IpAddr], pools: &AddressPools) -> String {
        let [the, given, from] = WORDS;
        let found = addresses.iter().filter_map(|&ip| pools.pool_of(ip));
        let mut names = Vec::from_iter(found.map(|(name, _)| name));
        names.dedup();
        format!(
            "{the}{edge}{given}{}{from}{}",
            list(addresses),
            names.join(", ")
        )
    }

    pub(super) fn parse(message: &'a str) -> Option<Self> {
        let [the, given, from] = WORDS;
        let (edge, rest) = message.strip_prefix(the)?.split_once(given)?;
        let (addresses, pools) = rest.split_once(from)?;
        Some(Self {
            edge,
            addresses,
            pools,
        })
    }

    /// Whether these are the addresses that the edge gave. Another load balancer may have replaced
    /// them, and left the condition in place.
    pub(super) fn covers(&self, addresses: &[IpAddr]) -> bool {
        self.addresses == list(addresses)
    }

    pub(super) fn is_from(&self, pool: &str) -> bool {
        self.pools == pool || self.pools.split(", ").any(|name| name == pool)
    }
}

fn list(addresses: &[IpAddr]) -> String {
    Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(", ")
}
