//! The facts about this node that a Service's plan depends on.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use ringway_config::schema::Settings;
use ringway_host::Transport;
use ringway_lb::{Networks, Protocol};
use tracing::{info, warn};

use super::host_scan::HostScan;
use super::path::PathChoice;
use crate::objects::{Endpoint, Node};

#[derive(Default, PartialEq)]
pub struct NodeInfo {
    pub name: String,
    pub(super) zone: Option<String>,
    pub node_port_addresses: Vec<IpAddr>,
    /// This host's addresses.
    pub(super) host: Arc<Networks>,
    /// The Node's `podCIDRs` and `cluster_cidr` together.
    pub pods: Arc<Networks>,
    node_networks: Vec<IpNet>,
    cluster_networks: Vec<IpNet>,
    overlay_networks: Vec<IpNet>,
    /// The subnets of bridges without `br_netfilter`, where our rules miss frames between pods.
    pub(super) unfiltered_subnets: Vec<IpNet>,
    pub(super) masquerade_all: bool,
    pub(super) privileges: Privileges,
    pub paths: PathChoice,
}

/// What the process's privileges allow.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Privileges {
    #[default]
    All,
    /// `CAP_NET_RAW` is missing. A UDP reply from an address that we have not bound needs a raw
    /// socket.
    NoRawSockets,
    /// We can bind ports but cannot use TPROXY, because the named capability or program is missing.
    BindOnly(&'static str),
}

impl NodeInfo {
    pub fn new(
        settings: &Settings,
        node: &Node,
        scan: &HostScan,
        privileges: Privileges,
        paths: PathChoice,
    ) -> Self {
        let wanted = &settings.nodeport_addresses;
        let mut node_port_addresses = scan.addresses.clone();
        node_port_addresses.retain(|ip| wanted.networks.iter().any(|net| net.contains(ip)));
        if wanted.primary {
            node_port_addresses.extend(&node.primary_addresses);
        }
        node_port_addresses.retain(|ip| !ip.is_loopback());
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
            overlay_networks: scan.overlay_networks.clone(),
            unfiltered_subnets: scan.unfiltered_subnets.clone(),
            masquerade_all: settings.masquerade_all,
            privileges,
            paths,
        }
    }

    pub fn log_change_from(&self, old: &Self) {
        if self.name == old.name && self.node_port_addresses == old.node_port_addresses {
            return;
        }
        let addresses = self.node_port_addresses.iter();
        let addresses: Vec<String> = addresses.map(IpAddr::to_string).collect();
        if addresses.is_empty() {
            warn!(
                "there is no address for NodePorts; see the Node's status, or set --nodeport-addresses"
            );
        } else {
            info!(on = addresses.join(","), "serving NodePorts");
        }
    }

    /// Whether pods of this address's family can be told from other clients.
    pub(super) fn knows_pod_cidr(&self, ip: IpAddr) -> bool {
        has_family_of(&self.node_networks, ip) || has_family_of(&self.cluster_networks, ip)
    }

    /// Whether an endpoint is known to be outside the pod network, as one on another node's own
    /// address is. It may have no route back to a client pod, or one that fails its reverse path
    /// check. The CNI plug-in would normally masquerade such traffic, but ours bypasses conntrack,
    /// which NAT needs.
    pub(super) fn is_outside_pod_network(&self, endpoint: &Endpoint) -> bool {
        let ip = endpoint.ip;
        let misses_overlay = has_family_of(&self.overlay_networks, ip)
            && !self.overlay_networks.iter().any(|it| it.contains(&ip));
        let can_tell = has_family_of(&self.cluster_networks, ip)
            || misses_overlay
            || endpoint.node.is_none() && self.knows_pod_cidr(ip);
        let is_here = endpoint.is_on(&self.name) || self.host.contains(ip);
        can_tell && !is_here && !self.pods.contains(ip)
    }
}

impl Privileges {
    /// Names what is missing to serve this protocol through TPROXY, on an address that is not the
    /// host's.
    pub fn missing_for_tproxy(&self, protocol: Protocol) -> Option<&'static str> {
        match (self, protocol) {
            (Self::BindOnly(lack), _) => Some(lack),
            (Self::NoRawSockets, Protocol::Udp) => Some("the capability NET_RAW"),
            (Self::NoRawSockets | Self::All, _) => None,
        }
    }

    pub(super) fn can_tproxy(&self, transport: Transport) -> bool {
        let protocol = transport.protocol();
        protocol.is_some_and(|protocol| self.missing_for_tproxy(protocol).is_none())
    }

    /// Whether our nftables rules are on the host. Preserving a client's address needs them.
    pub fn has_rules(&self) -> bool {
        !matches!(self, Self::BindOnly(_))
    }
}

fn has_family_of(networks: &[IpNet], ip: IpAddr) -> bool {
    networks
        .iter()
        .any(|network| network.addr().is_ipv4() == ip.is_ipv4())
}
