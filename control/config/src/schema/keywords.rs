//! The settings whose value is one word of a few.

use tracing::Level;

use crate::keys::parse::keywords;

/// How a VIP is advertised: by ARP and NDP, or as a route for a BGP daemon.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum AnnounceMethod {
    L2,
    Route,
}

keywords!(AnnounceMethod { "l2" => AnnounceMethod::L2, "route" => AnnounceMethod::Route });

/// How well this balancer suits a VIP, ordered from worst to best.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Preference {
    /// It leaves the VIP to the others.
    Withheld,
    /// It announces the VIP only for want of a better balancer.
    Low,
    #[default]
    Normal,
    /// It takes the VIP from a balancer whose preference is low.
    High,
}

/// Whether the edge role may leave a Service to the nodes' Service proxy.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EdgePath {
    Auto,
    Proxy,
}

keywords!(EdgePath { "auto" => EdgePath::Auto, "proxy" => EdgePath::Proxy });

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum KubernetesRole {
    Node,
    Edge,
}

keywords!(KubernetesRole { "node" => KubernetesRole::Node, "edge" => KubernetesRole::Edge });

/// How the node role carries Services: through our sockets, or by DNAT in nftables.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum ServicePath {
    #[default]
    Auto,
    Proxy,
    Kernel,
}

keywords!(ServicePath {
    "auto" => ServicePath::Auto,
    "proxy" => ServicePath::Proxy,
    "kernel" => ServicePath::Kernel,
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogFormat {
    Text,
    Json,
}

keywords!(LogFormat { "text" => LogFormat::Text, "json" => LogFormat::Json });

keywords!(Level {
    "error" => Level::ERROR,
    "warn" => Level::WARN,
    "info" => Level::INFO,
    "debug" => Level::DEBUG,
    "trace" => Level::TRACE,
});
