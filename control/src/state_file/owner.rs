//! Whose a state file is.

use ringway_config::schema::{KubernetesRole, Settings};
use ringway_kube::client::Api;
use serde::{Deserialize, Serialize};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Owner {
    role: String,
    node_name: String,
    /// Without this setting, the file has only the Services that are labelled for us.
    replace_kube_proxy: bool,
    api_server: String,
    /// The CRC-32C of each certificate that is trusted for the API server.
    authorities: Vec<u32>,
}

impl Owner {
    /// The owner of a process without a role. It names no host, since a container's name changes.
    pub(super) fn without_role() -> Self {
        Self::default()
    }

    pub(crate) fn of_role(settings: &Settings, api: &Api) -> Self {
        let role = match settings.kubernetes {
            Some(KubernetesRole::Node) => "node",
            Some(KubernetesRole::Edge) => "edge",
            None => "",
        };
        let authorities = api.authorities.iter().map(|der| crc32c::crc32c(der));
        Self {
            role: role.to_owned(),
            node_name: settings.node_name.clone(),
            replace_kube_proxy: settings.replace_kube_proxy,
            api_server: api.server.to_string(),
            authorities: authorities.collect(),
        }
    }

    /// Names what sets two owners apart, if anything does.
    pub(super) fn difference(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            (self.role != other.role, "role"),
            (self.node_name != other.node_name, "node"),
            (!self.has_cluster_of(other), "cluster"),
            (
                self.replace_kube_proxy != other.replace_kube_proxy,
                "value of replace_kube_proxy",
            ),
        ];
        let found = differences.into_iter().find(|&(differs, _)| differs);
        found.map(|(_, what)| what)
    }

    /// A cluster is known by its CA where there is one, since one cluster has several addresses and
    /// many clusters have the same. While a CA is rotated, both certificates are trusted.
    fn has_cluster_of(&self, other: &Self) -> bool {
        if self.authorities.is_empty() || other.authorities.is_empty() {
            return self.api_server == other.api_server;
        }
        let mut ours = self.authorities.iter();
        ours.any(|authority| other.authorities.contains(authority))
    }
}
