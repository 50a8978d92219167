//! Decides whether a Service's status is this edge's to write, or another load balancer's.

use std::net::IpAddr;

use ringway_config::schema::AddressPools;

use super::objects::LbFields;
use super::roster::OtherEdge;
use crate::warning::{EventReason, Warning};

/// This edge, and what it knows of the others.
pub(super) struct Owner<'a> {
    /// The namespace and the instance, which tell this edge from most others in the cluster.
    pub(super) name: &'a str,
    pub(super) pools: &'a AddressPools,
    /// The edges that share our Lease, and so may have our name.
    pub(super) others: &'a [OtherEdge],
    /// Whether this edge ran the first release, whose claims name no edge.
    pub(super) follows_first_release: bool,
}

impl Owner<'_> {
    /// Whether the Service's addresses, if any, are from our pools, or we gave them.
    pub(super) fn manages(&self, fields: &LbFields) -> bool {
        self.outside_pools(fields).next().is_none()
            || self.has_claimed(fields)
                && fields
                    .named_claim()
                    .is_none_or(|it| it.covers(&fields.addresses))
    }

    /// Whether the Service's claim is ours.
    pub(super) fn has_claimed(&self, fields: &LbFields) -> bool {
        let is_in_pools = self.outside_pools(fields).next().is_none();
        let has_our_name = match fields.named_claim() {
            Some(claim) => claim.edge == self.name,
            None => fields.claim().is_some() && (is_in_pools || self.follows_first_release),
        };
        has_our_name
            && self
                .outside_pools(fields)
                .all(|ip| self.other_with(ip).is_none())
    }

    /// Whether a Service that another load balancer has asks to move to our pools.
    pub(super) fn is_asked_for(&self, fields: &LbFields) -> bool {
        let pinned = fields.request.pins();
        if !pinned.is_empty() {
            return pinned.iter().all(|&ip| self.pools.contains(ip))
                && pinned.iter().any(|ip| !fields.addresses.contains(ip));
        }
        // Both edges may have a pool of that name, and then the Service stays.
        let asked = fields.request.pool.as_ref().zip(fields.named_claim());
        asked.is_some_and(|((_, name), claim)| {
            !claim.is_from(name) && self.pools.iter().any(|(ours, _)| ours == name)
        })
    }

    /// Warns of the addresses that we leave alone, and that no other edge is known to serve.
    pub(super) fn unserved(&self, fields: &LbFields) -> Vec<Warning> {
        let is_claimed = fields.claim().is_some() && !self.has_claimed(fields);
        let is_served = |&ip: &IpAddr| self.other_with(ip).map_or(is_claimed, |it| it.is_running);
        let warning = |ip| {
            let message = format!(
                "{ip} is in no address pool of the edge {}, which leaves it alone; add it to a \
                 pool, or empty the Service's status to get another",
                self.name
            );
            Warning::new(EventReason::AddressNotServed, message)
        };
        let unserved = self.outside_pools(fields).filter(|ip| !is_served(ip));
        unserved.map(warning).collect()
    }

    fn outside_pools(&self, fields: &LbFields) -> impl Iterator<Item = IpAddr> {
        let addresses = fields.addresses.iter().copied();
        addresses.filter(|&ip| !self.pools.contains(ip))
    }

    fn other_with(&self, ip: IpAddr) -> Option<&OtherEdge> {
        self.others.iter().find(|edge| edge.ranges.contains(ip))
    }
}
