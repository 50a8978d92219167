//! The node that the scenarios share: its pods, their NetworkPolicies and their Services.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ringway_tests::kube::*;
use ringway_tests::*;

use super::super::fixture::{Cluster, local_policy};
use super::iptables::Backend;

/// Replaces kube-proxy, and keeps the status where [`Ringway::status`] looks for it.
pub(super) const REPLACE: &str = "--replace-kube-proxy --metrics-bind-address 127.0.0.1:7249";

/// A cluster with pods of both CNI plug-ins. Between scenarios it has no proxy and no filter.
pub(super) struct Node<'a> {
    pub(super) cluster: Cluster<'a>,
    pub(super) lab: &'a Lab,
    pub(super) net: &'a Network<'a>,
    pub(super) api: &'a ControlPlane<'a>,
    pub(super) routed: Workloads,
    pub(super) bridged: Workloads,
}

/// The pods of one plug-in. Their policies hold while an engine is installed.
pub(super) struct Workloads {
    pub(super) plugin: Plugin,
    /// An endpoint that admits only `frontend` and the control plane's host.
    pub(super) private: CniPod,
    /// An endpoint with no policy.
    pub(super) public: CniPod,
    /// A caller that admits no one, and may call only `private` and the other node's pod.
    pub(super) frontend: CniPod,
    /// A caller with no policy.
    pub(super) other: CniPod,
    /// A caller with no egress allowed.
    pub(super) isolated: CniPod,
}

/// What NetworkPolicies say of one pod. A list names the peers that are allowed, on the endpoints'
/// port. `None` means that no policy selects the pod in that direction.
pub(super) struct Policy {
    pub(super) ips: [IpAddr; 2],
    pub(super) device: String,
    pub(super) ingress: Option<Vec<[IpAddr; 2]>>,
    pub(super) egress: Option<Vec<[IpAddr; 2]>>,
}

/// The Services of one plug-in's pods.
pub(super) struct Services<'a> {
    pub(super) pods: &'a Workloads,
    pub(super) private: KubeService<'a>,
    /// The same endpoint, with `externalTrafficPolicy: Local`.
    pub(super) private_local: KubeService<'a>,
    pub(super) public: KubeService<'a>,
    /// Its endpoint is on the other node.
    pub(super) remote: KubeService<'a>,
}

impl Node<'_> {
    pub(super) fn with(lab: &Lab, test: impl FnOnce(&Node<'_>)) {
        Cluster::with(lab, |cluster| {
            // ufw and legacy iptables keep their locks here.
            lab.mount("-t tmpfs tmpfs /run");
            test(&Node {
                cluster,
                lab: cluster.lab,
                net: cluster.net,
                api: cluster.api,
                routed: Workloads::attach(lab, Plugin::Ptp),
                bridged: Workloads::attach(lab, Plugin::Bridge),
            });
        });
    }

    /// Runs a scenario, and then removes the rules and the conntrack entries that it has left.
    pub(super) fn scenario(&self, name: &str, body: impl FnOnce()) {
        self.lab.scenario(name, || {
            body();
            self.remove_tables(|table| table != "cni");
            Backend::Legacy.clear(self.lab);
            self.net.node.run("conntrack", "-F");
        });
    }

    /// Deletes the nftables tables whose names `is_chosen` picks, in one transaction.
    pub(super) fn remove_tables(&self, is_chosen: impl Fn(&str) -> bool) {
        let tables = self.net.node.nft("list tables");
        let chosen = tables
            .lines()
            .filter(|line| is_chosen(line.rsplit(' ').next().unwrap()));
        let script = String::from_iter(chosen.map(|table| format!("delete {table}; ")));
        if !script.is_empty() {
            self.net.node.nft(&script);
        }
    }

    /// Starts kube-proxy, and waits until it has written its rules for both families.
    pub(super) fn start_kube_proxy(&self, mode: &str) -> Process {
        let arguments = format!("--proxy-mode={mode} -v=2");
        let process = self.api.start_kube_proxy(NODE, &arguments);
        for family in ["IPv4", "IPv6"] {
            process.expect_log(&["SyncProxyRules complete", family]);
        }
        process
    }

    /// Creates the Services of both plug-ins' pods, with `patch` merged into each.
    pub(super) fn services(&self, patch: Value) -> [Services<'_>; 2] {
        let mut local = local_policy();
        merge(&mut local, patch.clone());
        [&self.routed, &self.bridged].map(|pods| Services {
            pods,
            private: self.service(patch.clone(), &pods.private),
            private_local: self.service(local.clone(), &pods.private),
            public: self.service(patch.clone(), &pods.public),
            remote: self.service(patch.clone(), &self.net.remote),
        })
    }

    /// Creates a LoadBalancer Service with one endpoint.
    pub(super) fn service(&self, patch: Value, pod: &Pod) -> KubeService<'_> {
        let service = KubeService::exposed(self.api, patch);
        service.set_endpoints(&[pod.ready()]);
        service
    }

    pub(super) fn node_port(&self, service: &KubeService<'_>) -> Fronts {
        service.node_port(self.net.node_ips)
    }

    pub(super) fn policies(&self, pods: &Workloads) -> [Policy; 5] {
        let policy = |pod: &CniPod, ingress, egress| Policy {
            ips: pod.ips,
            device: pod.device.clone(),
            ingress,
            egress,
        };
        let control = [self.net.control_ip, ip("fd00:2::2")];
        let callers = vec![pods.frontend.ips, control];
        let endpoints = vec![pods.private.ips, self.net.remote.ips];
        [
            policy(&pods.private, Some(callers), None),
            policy(&pods.public, None, None),
            policy(&pods.frontend, Some(vec![]), Some(endpoints)),
            policy(&pods.other, None, None),
            policy(&pods.isolated, None, Some(vec![])),
        ]
    }

    /// Returns the policies of both plug-ins' pods.
    pub(super) fn all_policies(&self) -> Vec<Policy> {
        let both = [&self.routed, &self.bridged].map(|pods| self.policies(pods));
        both.into_iter().flatten().collect()
    }

    /// Stops Ringway, and removes its routing rules too.
    pub(super) fn stop(&self, mut ringway: Ringway<'_>) {
        assert!(!ringway.log().contains("ERROR"), "an error was logged");
        ringway.kill();
        self.lab.ringway("cleanup").finish().success();
    }
}

impl Workloads {
    fn attach(lab: &Lab, plugin: Plugin) -> Self {
        let attach = |name, number| {
            let mut pod = plugin.attach(lab, name, number);
            if plugin == Plugin::Ptp {
                // Calico's rules know a pod's device by this prefix.
                pod.rename_device(lab.host(), format!("cali{number}"));
            }
            pod
        };
        Self {
            plugin,
            private: attach("private", 2),
            public: attach("public", 3),
            frontend: attach("frontend", 4),
            other: attach("other", 5),
            isolated: attach("isolated", 6),
        }
    }
}

/// Returns the patch that gives a Service to a Ringway which runs beside kube-proxy.
pub(super) fn labelled() -> Value {
    json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "ringway"}}})
}

/// Returns the paths that the status gives for a Service's listeners, joined by spaces.
pub(super) fn paths(ringway: &Ringway<'_>, service: &KubeService<'_>) -> String {
    let status = ringway.status();
    let prefix = format!("default/{}:", service.name);
    let listeners = status["listeners"].as_array().unwrap().iter();
    let paths: BTreeSet<_> = listeners
        .filter(|listener| listener["name"].as_str().unwrap().starts_with(&prefix))
        .map(|listener| listener["path"].as_str().unwrap())
        .collect();
    Vec::from_iter(paths).join(" ")
}

#[track_caller]
pub(super) fn expect_path(ringway: &Ringway<'_>, service: &KubeService<'_>, path: &str) {
    eventually_eq("the path", || paths(ringway, service), path);
}
