//! Services, EndpointSlices and Nodes, reduced to the fields that we use.

pub(crate) mod decode;
mod json;

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use ringway_host::Transport;
use ringway_lb::Protocol;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

/// The label that assigns a Service to a proxy other than the cluster's default, and our value.
pub const PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub const PROXY_NAME: &str = "ringway";

/// The label selector that leaves out the slices of headless Services.
pub const NOT_HEADLESS: &str = "!service.kubernetes.io/headless";

/// The condition that is true on a Service whose annotations the edge role applies.
pub(crate) const EDGE_CONDITION: &str = "ringway/EdgeClaimed";

/// The prefix of the annotations that we read.
pub(crate) const ANNOTATION_PREFIX: &str = "ringway/";

/// A kind of object that can be listed and watched.
pub trait Kind: DeserializeOwned + Send + 'static {
    /// The path of the collection, over all namespaces.
    const PATH: &str;

    fn id(&self) -> Id;

    /// Cuts an object's JSON down to what we read. Returns `None` if it need not be stored.
    fn reduce(json: &RawValue) -> Option<Reduced>;

    /// The collection's name, as in `services`.
    fn resource() -> &'static str {
        Self::PATH.rsplit('/').next().unwrap_or_default()
    }
}

/// An object as the state file keeps it.
#[derive(Clone)]
pub struct Reduced {
    pub(crate) json: Arc<RawValue>,
    /// The Service of an EndpointSlice.
    pub(crate) service: Option<Id>,
}

/// An object's `namespace/name`.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Id(Arc<str>);

#[derive(Debug, Deserialize, PartialEq)]
#[serde(from = "json::Service")]
pub struct Service {
    pub id: Id,
    pub(crate) uid: String,
    /// The creation time, in seconds of Unix time.
    pub created: i64,
    /// The value of [`PROXY_LABEL`].
    pub proxy_name: Option<String>,
    /// The annotations that are addressed to us.
    pub(crate) annotations: Vec<(String, String)>,
    /// Whether [`EDGE_CONDITION`] is true. The node role then ignores the annotations.
    pub(crate) is_edge_claimed: bool,
    /// Empty for a headless or ExternalName Service.
    pub cluster_ips: Vec<IpAddr>,
    pub(crate) external_ips: Vec<IpAddr>,
    /// The VIPs in `status.loadBalancer.ingress`, except those with `ipMode: Proxy`. Packets never
    /// reach a node with one of those as their destination.
    pub(crate) load_balancer_ips: Vec<IpAddr>,
    /// `loadBalancerSourceRanges`, trimmed but not yet parsed.
    pub(crate) source_ranges: Vec<String>,
    pub(crate) ports: Vec<Port>,
    pub(crate) internal_is_local: bool,
    pub(crate) external_is_local: bool,
    pub health_check_port: Option<u16>,
    pub(crate) affinity: Option<Duration>,
}

/// A port of a Service or of a slice.
#[derive(Debug, PartialEq)]
pub(crate) struct Port {
    pub(crate) name: Box<str>,
    /// `None` is SCTP.
    pub(crate) protocol: Option<Protocol>,
    pub(crate) number: u16,
    pub(crate) node_port: Option<u16>,
}

/// An EndpointSlice.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(from = "json::Slice")]
pub struct Slice {
    pub id: Id,
    pub(crate) service: Option<Id>,
    pub(crate) ports: Vec<Port>,
    pub(crate) endpoints: Vec<Endpoint>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) ip: IpAddr,
    pub(crate) ready: bool,
    pub(crate) serving: bool,
    pub(crate) terminating: bool,
    pub(crate) node: Option<Box<str>>,
    pub(crate) hints: Option<Box<Hints>>,
}

/// An endpoint's topology hints: the nodes and zones whose traffic it is meant for.
#[derive(Debug, PartialEq)]
pub(crate) struct Hints {
    pub(crate) nodes: Vec<String>,
    pub(crate) zones: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(from = "json::Node")]
pub struct Node {
    pub name: String,
    pub zone: Option<String>,
    pub pod_networks: Vec<IpNet>,
    /// At most one of each family: the first InternalIP, or else the first ExternalIP.
    pub primary_addresses: Vec<IpAddr>,
    /// Whether the Node is being deleted, or the cluster autoscaler is about to delete it.
    pub is_leaving: bool,
}

impl Kind for Service {
    const PATH: &str = "/api/v1/services";

    fn id(&self) -> Id {
        self.id.clone()
    }

    fn reduce(json: &RawValue) -> Option<Reduced> {
        json::reduce_service(json)
    }
}

impl Kind for Slice {
    const PATH: &str = "/apis/discovery.k8s.io/v1/endpointslices";

    fn id(&self) -> Id {
        self.id.clone()
    }

    fn reduce(json: &RawValue) -> Option<Reduced> {
        json::reduce_slice(json)
    }
}

impl Kind for Node {
    const PATH: &str = "/api/v1/nodes";

    fn id(&self) -> Id {
        Id::new("", &self.name)
    }

    fn reduce(json: &RawValue) -> Option<Reduced> {
        json::reduce_node(json)
    }
}

impl PartialEq for Reduced {
    fn eq(&self, other: &Self) -> bool {
        self.json.get() == other.json.get()
    }
}

impl Id {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    /// Returns the namespace and the name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }
}

impl Port {
    pub(crate) fn transport(&self) -> Transport {
        self.protocol.map_or(Transport::Sctp, Transport::from)
    }

    /// The port's label in the names of listeners and pools: its name, or its number if it has
    /// none. Only a Service's sole port may lack a name.
    pub(crate) fn label(&self) -> String {
        match &*self.name {
            "" => self.number.to_string(),
            name => name.to_owned(),
        }
    }
}

impl Endpoint {
    pub(crate) fn is_on(&self, node: &str) -> bool {
        self.node.as_deref() == Some(node)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Formats the port as kubectl does: `443/UDP`.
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
