//! The policy engines and firewalls that a scenario can put on the node.

use ringway_tests::kube::Plugin;

use super::iptables::Backend;
use super::node::Node;
use super::{engines, queue, ufw};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Filter {
    /// It guards only the routed pods.
    Calico(Backend),
    KubeRouter(Backend),
    KubeNetworkPolicies,
    /// It denies incoming packets, and allows routed ones.
    Ufw,
    /// It also denies routed packets, unless a pod sends them.
    UfwRoutingForPods,
}

impl Filter {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Calico(Backend::Nft) => "calico_nft",
            Self::Calico(Backend::Legacy) => "calico_legacy",
            Self::KubeRouter(Backend::Nft) => "kube_router_nft",
            Self::KubeRouter(Backend::Legacy) => "kube_router_legacy",
            Self::KubeNetworkPolicies => "kube_network_policies",
            Self::Ufw => "ufw",
            Self::UfwRoutingForPods => "ufw_routing_for_pods",
        }
    }

    pub(super) fn install(self, node: &Node<'_>) {
        let lab = node.lab;
        match self {
            Self::Calico(backend) => {
                engines::install_calico(lab, backend, &node.policies(&node.routed));
            }
            Self::KubeRouter(backend) => {
                engines::install_kube_router(lab, backend, &node.all_policies());
            }
            Self::KubeNetworkPolicies => {
                queue::install_kube_network_policies(lab, node.all_policies());
            }
            Self::Ufw => ufw::enable(lab, &["default allow routed"]),
            Self::UfwRoutingForPods => {
                let bridged = format!("route allow in on {}", Plugin::BRIDGE);
                ufw::enable(lab, &["route allow in on cali+", &bridged]);
            }
        }
    }

    pub(super) fn remove(self, node: &Node<'_>) {
        match self {
            Self::Calico(backend) | Self::KubeRouter(backend) => backend.clear(node.lab),
            Self::KubeNetworkPolicies => node.remove_tables(|table| table == queue::TABLE),
            Self::Ufw | Self::UfwRoutingForPods => ufw::disable(node.lab),
        }
    }

    pub(super) fn guards(self, plugin: Plugin) -> bool {
        plugin == Plugin::Ptp || !matches!(self, Self::Calico(_))
    }

    /// Returns the result of a call that this filter denies.
    pub(super) fn denial(self) -> &'static str {
        match self {
            Self::KubeRouter(_) => "refused",
            _ => "silent",
        }
    }
}
