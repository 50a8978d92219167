//! This node, as far as the way that a Service is served depends on it.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use ringway_config::schema::Settings;
use ringway_lb::{Networks, Protocol};
use tracing::{info, warn};

use super::host_scan::HostScan;
use crate::objects::Node;

#[derive(Default, PartialEq)]
pub struct NodeInfo {
    pub name: String,
    pub zone: Option<String>,
    pub node_port_addresses: Vec<IpAddr>,
    /// This host's addresses.
    pub host: Arc<Networks>,
    /// The Node's `podCIDRs` and `cluster_cidr` together.
    pub pods: Arc<Networks>,
    pub node_networks: Vec<IpNet>,
    pub cluster_networks: Vec<IpNet>,
    /// The subnets of the bridges that pass frames between pods unseen by our rules.
    pub unfiltered_subnets: Vec<IpNet>,
    pub masquerade_all: bool,
    pub privileges: Privileges,
}

/// What the process's privileges allow.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Privileges {
    #[default]
    All,
    /// Without raw sockets, nothing can answer UDP from an address that it has not bound.
    NoRawSockets,
    /// It can only bind ports, for want of this.
    BindOnly(&'static str),
}

impl NodeInfo {
    pub fn new(settings: &Settings, node: &Node, scan: &HostScan, privileges: Privileges) -> Self {
        let listed = |ip: &&IpAddr| {
            (settings.nodeport_addresses.networks.iter()).any(|net| net.contains(*ip))
        };
        let primary =
            (node.primary_addresses.iter()).filter(|_| settings.nodeport_addresses.primary);
        let others = scan.addresses.iter().filter(listed);
        let mut node_port_addresses: Vec<IpAddr> = (primary.chain(others).copied())
            .filter(|ip| !ip.is_loopback())
            .collect();
        node_port_addresses.sort_unstable();
        node_port_addresses.dedup();
        let pods = node.pod_networks.iter().chain(&settings.cluster_cidr);
        Self {
            name: settings.node_name.clone(),
            zone: node.zone.clone(),
            node_port_addresses,
            host: Arc::new(scan.addresses.iter().copied().map(IpNet::from).collect()),
            pods: Arc::new(pods.copied().collect()),
            node_networks: node.pod_networks.clone(),
            cluster_networks: settings.cluster_cidr.clone(),
            unfiltered_subnets: scan.unfiltered_subnets.clone(),
            masquerade_all: settings.masquerade_all,
            privileges,
        }
    }

    pub fn log_change_from(&self, old: &Self) {
        if (&self.name, &self.node_port_addresses) == (&old.name, &old.node_port_addresses) {
            return;
        }
        let addresses: Vec<String> = self
            .node_port_addresses
            .iter()
            .map(IpAddr::to_string)
            .collect();
        if addresses.is_empty() {
            warn!(
                "there is no address for NodePorts; see the Node's status, or set --nodeport-addresses"
            );
        } else {
            info!(on = addresses.join(","), "serving NodePorts");
        }
    }

    /// Whether pods of this address's family can be told from other callers.
    pub fn knows_pod_cidr(&self, ip: IpAddr) -> bool {
        has_family_of(&self.node_networks, ip) || self.knows_cluster_cidr(ip)
    }

    /// Whether all of the cluster's pod networks of this address's family are known.
    pub fn knows_cluster_cidr(&self, ip: IpAddr) -> bool {
        has_family_of(&self.cluster_networks, ip)
    }
}

impl Privileges {
    /// What is lacking to serve this protocol on an address that is not the host's.
    pub fn missing_for_tproxy(&self, protocol: Protocol) -> Option<&'static str> {
        match (self, protocol) {
            (Self::BindOnly(lack), _) => Some(lack),
            (Self::NoRawSockets, Protocol::Udp) => Some("the capability NET_RAW"),
            (Self::NoRawSockets | Self::All, _) => None,
        }
    }

    /// Whether our rules are on the host, which dialling from a caller's address needs.
    pub fn has_rules(&self) -> bool {
        !matches!(self, Self::BindOnly(_))
    }
}

fn has_family_of(networks: &[IpNet], ip: IpAddr) -> bool {
    (networks.iter()).any(|network| network.addr().is_ipv4() == ip.is_ipv4())
}
