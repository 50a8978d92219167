//! The addresses that Services claim, and which Service wins when several claim the same one.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ringway_host::{Element, IpVersion, Transport};

use super::info::NodeInfo;
use crate::objects::{Id, Port, Service};

/// A kind of Service address, in order of precedence. The API server allocates ClusterIPs and
/// NodePorts. They rank first, so that nobody can hijack one by writing it into another Service's
/// `externalIPs` or status.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum FrontendKind {
    ClusterIp,
    NodePort,
    LoadBalancer,
    External,
}

/// An address at which clients reach a Service.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Frontend {
    pub protocol: Transport,
    pub address: SocketAddr,
}

/// The frontends that each Service asks for.
#[derive(Default)]
pub struct Claims {
    /// The claims on each frontend, the winner first.
    by_frontend: HashMap<Frontend, Vec<Claim>>,
    by_service: HashMap<Id, Box<[Frontend]>>,
}

/// One Service's claim on a frontend. The order is total, so every node picks the same winner,
/// whichever Service it heard of first.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Claim {
    pub(super) kind: FrontendKind,
    created: i64,
    pub(super) service: Id,
}

impl FrontendKind {
    pub(super) const ALL: [Self; 4] = [
        Self::ClusterIp,
        Self::NodePort,
        Self::LoadBalancer,
        Self::External,
    ];

    /// A port's addresses of this kind, in the families that the Service has.
    pub(super) fn frontends(
        self,
        service: &Service,
        port: &Port,
        node: &NodeInfo,
    ) -> BTreeSet<Frontend> {
        let (ips, number) = match self {
            Self::ClusterIp => (&service.cluster_ips, Some(port.number)),
            Self::NodePort => (&node.node_port_addresses, port.node_port),
            Self::LoadBalancer => (&service.load_balancer_ips, Some(port.number)),
            Self::External => (&service.external_ips, Some(port.number)),
        };
        let has_family = |ip: &&IpAddr| {
            service
                .cluster_ips
                .iter()
                .any(|own| own.is_ipv4() == ip.is_ipv4())
        };
        let frontend = |&ip: &IpAddr| {
            Some(Frontend {
                protocol: port.transport(),
                address: SocketAddr::new(ip, number?),
            })
        };
        ips.iter().filter(has_family).filter_map(frontend).collect()
    }

    /// The suffix after the port in a listener's name.
    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::ClusterIp => "",
            Self::NodePort => "/node-port",
            Self::LoadBalancer => "/load-balancer",
            Self::External => "/external",
        }
    }
}

impl Frontend {
    pub(super) fn version(self) -> IpVersion {
        IpVersion::of(self.address.ip())
    }

    pub(super) fn element(self) -> Element {
        Element::Socket(self.address.ip(), self.protocol, self.address.port())
    }
}

impl Claims {
    /// Lists every frontend that some Service claims.
    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.by_frontend.keys().copied()
    }

    pub(super) fn winner(&self, frontend: Frontend) -> Option<&Claim> {
        self.by_frontend.get(&frontend)?.first()
    }

    /// Replaces a Service's claims. Returns the Services that share an address with it, or did.
    pub fn update_claims(
        &mut self,
        id: &Id,
        service: Option<&Service>,
        node: &NodeInfo,
    ) -> Vec<Id> {
        let mut competitors = Vec::new();
        for frontend in self.by_service.remove(id).unwrap_or_default() {
            let Some(claims) = self.by_frontend.get_mut(&frontend) else {
                continue;
            };
            claims.retain(|claim| claim.service != *id);
            competitors.extend(claims.iter().map(|claim| claim.service.clone()));
            if claims.is_empty() {
                self.by_frontend.remove(&frontend);
            }
        }
        let Some(service) = service else {
            return competitors;
        };
        let mut frontends = Vec::new();
        for kind in FrontendKind::ALL {
            let ports = service.ports.iter();
            for frontend in ports.flat_map(|port| kind.frontends(service, port, node)) {
                let claim = Claim {
                    kind,
                    created: service.created,
                    service: id.clone(),
                };
                let claims = self.by_frontend.entry(frontend).or_default();
                competitors.extend(claims.iter().map(|claim| claim.service.clone()));
                claims.reserve_exact(1);
                claims.insert(claims.partition_point(|other| *other < claim), claim);
                frontends.push(frontend);
            }
        }
        self.by_service.insert(id.clone(), frontends.into());
        competitors
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.protocol, self.address)
    }
}
