//! The addresses that Services ask for, and who gets one that several ask for.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ringway_lb::Protocol;

use super::info::NodeInfo;
use crate::objects::{Id, Port, Service};

/// A way to reach a Service. The cluster hands out the first two, so they cannot be taken away by
/// whoever writes an address into a Service or its status.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    LoadBalancer,
    External,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Frontend {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

#[derive(Default)]
pub struct Claims {
    /// The best claim first.
    by_front: HashMap<Frontend, Vec<Claim>>,
    by_service: HashMap<Id, Box<[Frontend]>>,
}

/// Ordered so that every node comes to the same result, whatever it heard first.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub struct Claim {
    pub way: FrontendKind,
    created: i64,
    pub service: Id,
}

impl FrontendKind {
    pub const ALL: [Self; 4] = [
        Self::ClusterIp,
        Self::NodePort,
        Self::LoadBalancer,
        Self::External,
    ];

    /// A port's addresses of this kind, in the families that the Service has.
    pub fn fronts(self, service: &Service, port: &Port, site: &NodeInfo) -> BTreeSet<Frontend> {
        let (ips, number) = match self {
            Self::ClusterIp => (&service.cluster_ips, Some(port.number)),
            Self::NodePort => (&site.node_port_addresses, port.node_port),
            Self::LoadBalancer => (&service.load_balancer_ips, Some(port.number)),
            Self::External => (&service.external_ips, Some(port.number)),
        };
        let has_family =
            |ip: &&IpAddr| (service.cluster_ips.iter()).any(|own| own.is_ipv4() == ip.is_ipv4());
        let front = |&ip: &IpAddr| {
            Some(Frontend {
                protocol: port.protocol?,
                address: SocketAddr::new(ip, number?),
            })
        };
        ips.iter().filter(has_family).filter_map(front).collect()
    }

    /// What follows the port in a listener's name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::ClusterIp => "",
            Self::NodePort => "/node-port",
            Self::LoadBalancer => "/load-balancer",
            Self::External => "/external",
        }
    }
}

impl Claims {
    pub fn winner(&self, front: Frontend) -> Option<&Claim> {
        self.by_front.get(&front)?.first()
    }

    /// Replaces a Service's claims. Returns the Services that share an address with it, or did.
    pub fn restate(&mut self, id: &Id, service: Option<&Service>, site: &NodeInfo) -> Vec<Id> {
        let mut stale_successors = Vec::new();
        for front in self.by_service.remove(id).unwrap_or_default() {
            let Some(claims) = self.by_front.get_mut(&front) else {
                continue;
            };
            claims.retain(|claim| claim.service != *id);
            stale_successors.extend(claims.iter().map(|claim| claim.service.clone()));
            if claims.is_empty() {
                self.by_front.remove(&front);
            }
        }
        let Some(service) = service else {
            return stale_successors;
        };
        let mut fronts = Vec::new();
        for (port, way) in
            (service.ports.iter()).flat_map(|port| FrontendKind::ALL.map(|way| (port, way)))
        {
            for front in way.fronts(service, port, site) {
                let claim = Claim {
                    way,
                    created: service.created,
                    service: id.clone(),
                };
                let claims = self.by_front.entry(front).or_default();
                stale_successors.extend(claims.iter().map(|claim| claim.service.clone()));
                claims.reserve_exact(1);
                claims.insert(claims.partition_point(|other| *other < claim), claim);
                fronts.push(front);
            }
        }
        self.by_service.insert(id.clone(), fronts.into());
        stale_successors
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.protocol, self.address)
    }
}
