//! Chooses which endpoints of a Service port get new clients, and which only keep existing ones.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use ringway_config::schema::Backend;
use ringway_host::IpVersion;

use crate::objects::{Endpoint, Port, Slice};

/// One port's endpoints of one family, each address once.
pub(crate) struct Endpoints<'a> {
    locality: Locality<'a>,
    all: BTreeMap<SocketAddr, &'a Endpoint>,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Scope {
    /// Endpoints in the whole cluster, narrowed by topology hints.
    All,
    /// This node only, for a traffic policy of `Local`.
    Local,
}

/// Where the balancer runs. The default is on no node and in no zone, as at the edge.
#[derive(Clone, Copy, Default)]
pub(crate) struct Locality<'a> {
    pub(crate) node: &'a str,
    pub(crate) zone: Option<&'a str>,
}

impl<'a> Endpoints<'a> {
    pub(crate) fn of(
        port: &Port,
        version: IpVersion,
        slices: &'a [Slice],
        locality: Locality<'a>,
    ) -> Self {
        let mut all = BTreeMap::new();
        for slice in slices {
            let is_same = |own: &&Port| own.name == port.name && own.protocol == port.protocol;
            let Some(target) = slice.ports.iter().find(is_same) else {
                continue;
            };
            let usable = slice.endpoints.iter().filter(|found| {
                IpVersion::of(found.ip) == version && (found.ready || found.serving)
            });
            for endpoint in usable {
                // While an address passes to a new pod, or to another slice, it is listed twice.
                let merit = |endpoint: &Endpoint| (endpoint.ready, endpoint.is_on(locality.node));
                let kept = all
                    .entry(SocketAddr::new(endpoint.ip, target.number))
                    .or_insert(endpoint);
                if merit(endpoint) > merit(kept) {
                    *kept = endpoint;
                }
            }
        }
        Self { locality, all }
    }

    /// Takes out the addresses that pass `test`, and returns them.
    pub(crate) fn remove(&mut self, test: impl Fn(SocketAddr) -> bool) -> Vec<SocketAddr> {
        let removed = self.all.extract_if(.., |&address, _| test(address));
        removed.map(|(address, _)| address).collect()
    }

    /// Returns the backends in `scope`. Ready endpoints get new clients, or terminating ones if
    /// none is ready. The rest have weight 0, so that their UDP flows stay.
    pub(crate) fn backends(&self, scope: Scope) -> Vec<Backend> {
        let in_scope =
            |endpoint: &Endpoint| scope == Scope::All || endpoint.is_on(self.locality.node);
        let candidates = || self.all.iter().filter(|(_, endpoint)| in_scope(endpoint));
        let ready = candidates().map(|(_, &endpoint)| endpoint);
        let ready: Vec<&Endpoint> = ready.filter(|endpoint| endpoint.ready).collect();
        let hint = Hint::to_follow(&ready, self.locality).filter(|_| scope == Scope::All);
        let is_chosen = |endpoint: &Endpoint| {
            if ready.is_empty() {
                endpoint.serving && endpoint.terminating
            } else {
                endpoint.ready && hint.is_none_or(|hint| hint.hints_at_us(endpoint))
            }
        };
        let backends = candidates().map(|(&address, endpoint)| Backend {
            weight: is_chosen(endpoint).into(),
            ..Backend::at(address.into())
        });
        backends.collect::<Box<[_]>>().into()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &'a Endpoint> {
        self.all.values().copied()
    }
}

/// A kind of topology hint, with the name of our node or zone.
#[derive(Clone, Copy)]
enum Hint<'a> {
    Node(&'a str),
    Zone(&'a str),
}

impl<'a> Hint<'a> {
    /// Chooses the kind of hint to follow, node before zone. Every ready endpoint must have a hint
    /// of that kind, and at least one of those hints must name our node or zone.
    fn to_follow(ready: &[&Endpoint], locality: Locality<'a>) -> Option<Self> {
        let hints = [
            Some(Self::Node(locality.node)),
            locality.zone.map(Self::Zone),
        ];
        hints.into_iter().flatten().find(|hint| {
            ready
                .iter()
                .all(|endpoint| !hint.names(endpoint).is_empty())
                && ready.iter().any(|endpoint| hint.hints_at_us(endpoint))
        })
    }

    fn hints_at_us(self, endpoint: &Endpoint) -> bool {
        let (Self::Node(ours) | Self::Zone(ours)) = self;
        self.names(endpoint).iter().any(|name| name == ours)
    }

    fn names(self, endpoint: &Endpoint) -> &[String] {
        match (&endpoint.hints, self) {
            (Some(hints), Self::Node(_)) => &hints.nodes,
            (Some(hints), Self::Zone(_)) => &hints.zones,
            (None, _) => &[],
        }
    }
}
