//! Which endpoints of a Service port get new clients, and which only keep those that they have.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ringway_config::schema::Backend;
use ringway_host::IpVersion;

use super::info::NodeInfo;
use crate::objects::{Endpoint, Port, Slice};

/// One port's endpoints of one family, each address once.
pub struct Endpoints<'a> {
    node: &'a NodeInfo,
    all: BTreeMap<SocketAddr, &'a Endpoint>,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Scope {
    /// The whole cluster, as far as hints allow.
    All,
    Local,
}

/// For a balancer that is on no node and in no zone.
pub fn backends_anywhere(port: &Port, version: IpVersion, slices: &[Slice]) -> Vec<Backend> {
    Endpoints::of(port, version, slices, &NodeInfo::default()).backends(Scope::All)
}

impl<'a> Endpoints<'a> {
    pub fn of(port: &Port, version: IpVersion, slices: &'a [Slice], node: &'a NodeInfo) -> Self {
        let mut all = BTreeMap::new();
        for slice in slices {
            let is_same = |own: &&Port| own.name == port.name && own.protocol == port.protocol;
            let Some(target) = slice.ports.iter().find(is_same) else {
                continue;
            };
            let usable = (slice.endpoints.iter()).filter(|found| {
                IpVersion::of(found.ip) == version && (found.ready || found.serving)
            });
            for endpoint in usable {
                // While an address passes to a new pod, or to another slice, it is listed twice.
                let merit = |endpoint: &Endpoint| (endpoint.ready, is_local(endpoint, node));
                let kept = all
                    .entry(SocketAddr::new(endpoint.ip, target.number))
                    .or_insert(endpoint);
                if merit(endpoint) > merit(kept) {
                    *kept = endpoint;
                }
            }
        }
        Self { node, all }
    }

    /// Takes out the addresses that pass `test`, and returns them.
    pub fn remove(&mut self, test: impl Fn(SocketAddr) -> bool) -> Vec<SocketAddr> {
        let removed = self.all.extract_if(.., |&address, _| test(address));
        removed.map(|(address, _)| address).collect()
    }

    /// Those that are only serving have weight 0, so that their UDP flows stay.
    pub fn backends(&self, scope: Scope) -> Vec<Backend> {
        let in_scope = |endpoint: &Endpoint| scope == Scope::All || is_local(endpoint, self.node);
        let candidates = || self.all.iter().filter(|(_, endpoint)| in_scope(endpoint));
        let ready = candidates().map(|(_, &endpoint)| endpoint);
        let ready: Vec<&Endpoint> = ready.filter(|endpoint| endpoint.ready).collect();
        let hint = Hint::to_follow(&ready, self.node).filter(|_| scope == Scope::All);
        let is_chosen = |endpoint: &Endpoint| match !ready.is_empty() {
            true => endpoint.ready && hint.is_none_or(|hint| hint.names_us(endpoint)),
            false => endpoint.serving && endpoint.terminating,
        };
        let backends = candidates().map(|(&address, endpoint)| Backend {
            weight: is_chosen(endpoint).into(),
            ..Backend::at(address.into())
        });
        backends.collect::<Box<[_]>>().into()
    }

    /// The addresses of the ready ones on this node.
    pub fn local_ready_ips(&self) -> impl Iterator<Item = IpAddr> {
        let all = self.all.values();
        all.filter(|endpoint| endpoint.ready && is_local(endpoint, self.node))
            .map(|endpoint| endpoint.ip)
    }

    /// Those that are not pods, and may know no way back to one. The network plug-in would have
    /// masqueraded the caller, which it cannot do without conntrack.
    pub fn outside_the_cluster(&self) -> impl Iterator<Item = IpAddr> {
        let node = self.node;
        let is_outside = move |endpoint: &&&Endpoint| {
            let ip = endpoint.ip;
            let should_be_known =
                node.knows_cluster_cidr(ip) || endpoint.node.is_none() && node.knows_pod_cidr(ip);
            let is_here = is_local(endpoint, node) || node.host.contains(ip);
            should_be_known && !is_here && !node.pods.contains(ip)
        };
        self.all.values().filter(is_outside).map(|found| found.ip)
    }

    /// Those that share the host's network.
    pub fn on_the_host(&self) -> impl Iterator<Item = IpAddr> {
        (self.all.keys().map(SocketAddr::ip)).filter(|&ip| self.node.host.contains(ip))
    }
}

/// A way for endpoints to say that they are meant for us.
#[derive(Clone, Copy)]
enum Hint<'a> {
    Node(&'a String),
    Zone(&'a String),
}

impl<'a> Hint<'a> {
    /// The first that every ready endpoint bears, and by which one of them names us.
    fn to_follow(ready: &[&Endpoint], node: &'a NodeInfo) -> Option<Self> {
        let hints = [
            Some(Self::Node(&node.name)),
            node.zone.as_ref().map(Self::Zone),
        ];
        hints.into_iter().flatten().find(|hint| {
            ready
                .iter()
                .all(|endpoint| !hint.names(endpoint).is_empty())
                && ready.iter().any(|endpoint| hint.names_us(endpoint))
        })
    }

    fn names_us(self, endpoint: &Endpoint) -> bool {
        let (Self::Node(ours) | Self::Zone(ours)) = self;
        self.names(endpoint).contains(ours)
    }

    fn names(self, endpoint: &Endpoint) -> &[String] {
        match (&endpoint.hints, self) {
            (Some(hints), Self::Node(_)) => &hints.nodes,
            (Some(hints), Self::Zone(_)) => &hints.zones,
            (None, _) => &[],
        }
    }
}

fn is_local(endpoint: &Endpoint, node: &NodeInfo) -> bool {
    endpoint.node.as_deref() == Some(&node.name)
}
