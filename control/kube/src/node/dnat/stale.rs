//! The UDP conntrack entries that a change makes stale. Such an entry lives for as long as its
//! client keeps sending, and would keep that client on an endpoint that is gone.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ringway_host::conntrack::Entry;
use ringway_lb::Networks;

/// The clients that a listener lets in.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::node) struct Access {
    /// `None` admits every client.
    pub(in crate::node) allow: Option<Networks>,
    pub(in crate::node) deny: Networks,
}

/// The flows that a UDP frontend may have. The default is none.
#[derive(Default)]
pub(super) struct ValidFlows {
    pub(super) endpoints: BTreeSet<SocketAddr>,
    pub(super) access: Access,
}

pub(super) type ByFrontend = HashMap<SocketAddr, Arc<ValidFlows>>;

/// The frontends that may have stale entries, each with the flows that are still valid.
#[derive(Clone, Default)]
pub struct StaleFlows(ByFrontend);

impl Access {
    fn admits(&self, client: IpAddr) -> bool {
        !self.deny.contains(client) && self.allow.as_ref().is_none_or(|it| it.contains(client))
    }
}

impl StaleFlows {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, entry: &Entry) -> bool {
        self.0.get(&entry.destination).is_some_and(|valid| {
            !valid.endpoints.contains(&entry.server) || !valid.access.admits(entry.client.ip())
        })
    }

    /// Notes a change from `old` to `new`. A new frontend counts too, since a client that sent to
    /// it early has an entry without DNAT.
    pub(super) fn note(&mut self, mut old: ByFrontend, new: ByFrontend) {
        for (frontend, valid) in new {
            let loses_none = old.remove(&frontend).is_some_and(|old| {
                old.endpoints.is_subset(&valid.endpoints) && old.access == valid.access
            });
            if !loses_none || self.0.contains_key(&frontend) {
                self.0.insert(frontend, valid);
            }
        }
        self.0
            .extend(old.into_keys().map(|gone| (gone, Arc::default())));
    }

    /// Notes all of the `present` frontends, and those that a deletion has `left`. What was valid
    /// for those then may not be so now.
    pub(super) fn note_again(&mut self, left: Self, present: ByFrontend) {
        let left = left
            .0
            .into_keys()
            .map(|frontend| (frontend, Arc::default()));
        self.0.extend(left.chain(present));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(port: u16) -> SocketAddr {
        SocketAddr::from(([192, 0, 2, 1], port))
    }

    fn frontend(port: u16, endpoint: u16) -> (SocketAddr, Arc<ValidFlows>) {
        let valid = ValidFlows {
            endpoints: [address(endpoint)].into(),
            access: Access::default(),
        };
        (address(port), Arc::new(valid))
    }

    #[test]
    fn a_failed_deletion_is_repeated_for_the_endpoints_of_now() {
        let left = StaleFlows([frontend(1, 10), frontend(2, 20)].into());
        let mut stale = StaleFlows::default();
        stale.note_again(left, [frontend(1, 11)].into());
        let is_stale = |destination, server| {
            stale.contains(&Entry {
                client: address(1000),
                destination: address(destination),
                server: address(server),
            })
        };
        assert!(is_stale(1, 10) && is_stale(2, 20));
        assert!(!is_stale(1, 11) && !is_stale(3, 30));
    }
}
