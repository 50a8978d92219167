//! Pods that the real CNI plug-ins attach to the node of a [`Network`](super::Network).

use std::fs::File;
use std::net::IpAddr;
use std::ops::Deref;

use serde_json::{Value, json};

use super::{NODE, Pod};
use crate::{Host, Lab, ip};

/// Where Debian's containernetworking-plugins has its programs.
const PLUGINS: &str = "/usr/lib/cni";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Plugin {
    /// Gives each pod a veth and a route, in 10.244.1.32/27.
    Ptp,
    /// Puts the pods on the bridge [`Plugin::BRIDGE`] with hairpin mode on, in 10.244.1.64/27.
    Bridge,
}

/// A pod with an address of each family.
pub struct CniPod {
    pod: Pod,
    /// The node's end of the pod's veth pair.
    pub device: String,
}

impl Plugin {
    pub const BRIDGE: &'static str = "cni1";

    /// Makes the Nth pod of this plug-in's subnets, for N from 2 to 30.
    pub fn attach(self, lab: &Lab, name: &'static str, number: u8) -> CniPod {
        let host = Host::alone();
        let (ips, gateways) = (self.addresses(number), self.addresses(1));
        let program = match self {
            Self::Ptp => "ptp",
            Self::Bridge => "bridge",
        };
        let mut config = json!({
            "cniVersion": "1.0.0",
            "name": program,
            "type": program,
            "ipam": {
                "type": "static",
                "addresses": [
                    {"address": format!("{}/27", ips[0]), "gateway": gateways[0]},
                    {"address": format!("{}/64", ips[1]), "gateway": gateways[1]},
                ],
                "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
            },
        });
        if self == Self::Bridge {
            let bridge = json!({"bridge": Self::BRIDGE, "isGateway": true, "hairpinMode": true});
            super::merge(&mut config, bridge);
        }
        let config = File::open(lab.write("cni.json", config.to_string())).unwrap();
        let mut command = lab.command(format!("{PLUGINS}/{program}"));
        command.stdin(config).envs([
            ("CNI_COMMAND", "ADD"),
            ("CNI_CONTAINERID", name),
            ("CNI_IFNAME", "eth0"),
            ("CNI_NETNS", &host.namespace_path()),
            ("CNI_PATH", PLUGINS),
        ]);
        let result = lab.host().enter(|| lab.spawn(&mut command).finish());
        let result: Value = serde_json::from_str(&result.success()).unwrap();
        // The list ends with the two ends of the veth pair, the node's first.
        let devices = result["interfaces"].as_array().unwrap();
        let device = devices[devices.len() - 2]["name"].as_str().unwrap().into();
        let pod = Pod::on(host, name, NODE, ips);
        CniPod { pod, device }
    }

    fn addresses(self, number: u8) -> [IpAddr; 2] {
        let (offset, subnet) = match self {
            Self::Ptp => (32, 2),
            Self::Bridge => (64, 3),
        };
        [
            ip(&format!("10.244.1.{}", offset + number)),
            ip(&format!("fd00:244:1:{subnet}::{number}")),
        ]
    }
}

impl CniPod {
    /// Renames the device of a pod of [`Plugin::Ptp`].
    pub fn rename_device(&mut self, node: &Host, name: String) {
        // Older kernels rename only a device that is down, which then loses its routes.
        let old = &self.device;
        node.sysctl(&format!("net.ipv6.conf.{old}.keep_addr_on_down"), "1");
        node.ip(&format!("link set {old} down"));
        node.ip(&format!("link set {old} name {name} up"));
        for address in self.ips {
            node.ip(&format!("route replace {address} dev {name}"));
        }
        self.device = name;
    }
}

impl Deref for CniPod {
    type Target = Pod;

    fn deref(&self) -> &Pod {
        &self.pod
    }
}
