//! The little that we keep of Services, EndpointSlices and Nodes.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use ringway_lb::Protocol;
use serde::Deserialize;

use crate::json;
use crate::watch::Kind;

/// The label that gives a Service to another proxy than the cluster's own, and our value of it.
pub const PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub const PROXY_NAME: &str = "ringway";

/// A label selector.
pub const NOT_HEADLESS: &str = "!service.kubernetes.io/headless";

/// The condition that is true on a Service whose annotations the edge role applies.
pub const EDGE_CONDITION: &str = "ringway/EdgeClaimed";

/// `namespace/name`.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Id(Arc<str>);

#[derive(Debug, Deserialize, PartialEq)]
#[serde(from = "json::Service")]
pub struct Service {
    pub id: Id,
    pub uid: String,
    /// In Unix time.
    pub created: i64,
    /// The value of [`PROXY_LABEL`].
    pub proxy_name: Option<String>,
    /// Only those that are addressed to us.
    pub annotations: Vec<(String, String)>,
    pub is_edge_claimed: bool,
    /// Empty for a headless or ExternalName Service.
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    /// Those that packets still bear when they reach a node: not the ones with `ipMode: Proxy`.
    pub load_balancer_ips: Vec<IpAddr>,
    /// As written, but for padding.
    pub source_ranges: Vec<String>,
    pub ports: Vec<Port>,
    pub internal_is_local: bool,
    pub external_is_local: bool,
    pub health_check_port: Option<u16>,
    pub affinity: Option<Duration>,
}

/// A port of a Service or of a slice.
#[derive(Debug, PartialEq)]
pub struct Port {
    pub name: Box<str>,
    /// `None` is SCTP.
    pub protocol: Option<Protocol>,
    pub number: u16,
    pub node_port: Option<u16>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(from = "json::Slice")]
pub struct Slice {
    pub id: Id,
    pub service: Option<Id>,
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Debug, PartialEq)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub node: Option<Box<str>>,
    pub hints: Option<Box<Hints>>,
}

/// Whose traffic an endpoint is meant for.
#[derive(Debug, PartialEq)]
pub struct Hints {
    pub nodes: Vec<String>,
    pub zones: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(from = "json::Node")]
pub struct Node {
    pub name: String,
    pub zone: Option<String>,
    pub pod_networks: Vec<IpNet>,
    /// At most one of each family: the first InternalIP, or else the first ExternalIP.
    pub primary_addresses: Vec<IpAddr>,
    /// It is being deleted, or the cluster autoscaler is about to delete it.
    pub is_leaving: bool,
}

impl Kind for Service {
    const PATH: &str = "/api/v1/services";
}

impl Kind for Slice {
    const PATH: &str = "/apis/discovery.k8s.io/v1/endpointslices";
}

impl Kind for Node {
    const PATH: &str = "/api/v1/nodes";
}

impl Id {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    /// The namespace and the name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }
}

impl Port {
    /// What listeners and pools call it: its name, which only a lone port may lack.
    pub fn label(&self) -> String {
        match &*self.name {
            "" => self.number.to_string(),
            name => name.to_owned(),
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// As kubectl shows it: `443/UDP`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = match self.protocol {
            Some(Protocol::Tcp) => "TCP",
            Some(Protocol::Udp) => "UDP",
            None => "SCTP",
        };
        write!(f, "{}/{protocol}", self.number)
    }
}
