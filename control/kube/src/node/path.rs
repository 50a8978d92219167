//! Chooses whether a Service is proxied or left to the kernel's DNAT, and warns of what that costs.

use std::collections::BTreeMap;

use ringway_config::load::service_defaults::{Defaults, Rules};
use ringway_config::schema::ServicePath;
use ringway_host::IpVersion;
use ringway_host::firewall::Traffic;

use crate::objects::{ANNOTATION_PREFIX, Service, Slice};
use crate::warning::{EventReason, Warning};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Path {
    #[default]
    Proxy,
    Kernel,
}

/// The facts about the node that decide a Service's path.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PathChoice {
    pub setting: ServicePath,
    /// Whether something filters pods' forwarded traffic, which the proxy would bypass.
    pub has_policy_engine: bool,
    /// Whether a firewall drops the proxy's untracked packets.
    pub has_firewall: bool,
    /// The settings that need the proxy for every Service.
    pub settings_needing_proxy: Vec<&'static str>,
    /// `mark_bits`, by which a firewall can tell the proxy's packets.
    pub mark_bits: u32,
}

impl PathChoice {
    /// Returns the path of a Service that does not need the proxy.
    pub fn usual(&self) -> Path {
        match self.setting {
            ServicePath::Auto if self.has_policy_engine || self.has_firewall => Path::Kernel,
            ServicePath::Auto | ServicePath::Proxy => Path::Proxy,
            ServicePath::Kernel => Path::Kernel,
        }
    }

    /// Says how to let the proxy's packets through a firewall.
    pub fn firewall_advice(&self) -> String {
        let bits = self.mark_bits;
        format!(
            "add `meta mark & {bits:#x} != 0 accept` at the top of its input and output chains \
             (iptables: `-m mark ! --mark 0/{bits:#x} -j ACCEPT`)"
        )
    }

    /// Chooses the path of a Service whose ports have these `rules`.
    pub(super) fn choose(
        &self,
        defaults: &Defaults,
        service: &Service,
        rules: &[Rules],
        warnings: &mut Vec<Warning>,
    ) -> Path {
        if self.usual() == Path::Proxy {
            return Path::Proxy;
        }
        // Each key is listed once, with whether some port has it from an annotation.
        let mut keys = BTreeMap::<_, bool>::new();
        for (port, rules) in service.ports.iter().zip(rules) {
            for (key, is_annotated) in defaults.needing_proxy(rules, port.protocol) {
                *keys.entry(key.replace('_', "-")).or_default() |= is_annotated;
            }
        }
        if self.setting == ServicePath::Kernel {
            // The flags were reported at the start.
            for (key, _) in keys.iter().filter(|&(_, &is_annotated)| is_annotated) {
                let message = format!(
                    "{ANNOTATION_PREFIX}{key} is not applied: it needs the proxy, which \
                     service_path = \"kernel\" rules out"
                );
                warnings.push(Warning::new(EventReason::ProxyRequired, message));
            }
            return Path::Kernel;
        }

        let spelt = |(key, &is_annotated): (&String, &bool)| {
            format!(
                "{}{key}",
                if is_annotated {
                    ANNOTATION_PREFIX
                } else {
                    "--"
                }
            )
        };
        let settings = self.settings_needing_proxy.iter().map(ToString::to_string);
        let causes = Vec::from_iter(keys.iter().map(spelt).chain(settings)).join(", ");
        if causes.is_empty() {
            return Path::Kernel;
        }
        warnings.splice(..0, self.warnings_for_proxy(&causes));
        Path::Proxy
    }

    fn warnings_for_proxy(&self, causes: &str) -> Vec<Warning> {
        let mut warnings = Vec::new();
        if self.has_policy_engine {
            let message = format!(
                "NetworkPolicy is not enforced for this Service, which is proxied because of \
                 {causes}; do without that, or restrict its clients with {ANNOTATION_PREFIX}allow"
            );
            warnings.push(Warning::new(EventReason::NetworkPolicyNotEnforced, message));
        }
        if self.has_firewall {
            let message = format!(
                "a node's firewall drops the untracked packets of this Service, which is proxied \
                 because of {causes}; {}",
                self.firewall_advice()
            );
            warnings.push(Warning::new(EventReason::BlockedByFirewall, message));
        }
        warnings
    }
}

/// Adds a Service's IP versions and ports to the traffic that the host's rules are judged for.
pub fn add_to_traffic(traffic: &mut Traffic, service: &Service, slices: &[Slice]) {
    let ips = service.cluster_ips.iter().copied();
    traffic.versions.extend(ips.map(IpVersion::of));
    let targets = slices.iter().flat_map(|slice| &slice.ports);
    for port in service.ports.iter().chain(targets) {
        traffic.ports.insert(port.number);
        traffic.ports.extend(port.node_port);
    }
}
