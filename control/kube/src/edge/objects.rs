//! What the edge role reads of Services and Nodes, beyond what the node role does.

use std::net::IpAddr;

use ringway_config::load::service_defaults::{Defaults, Rules};
use ringway_config::text::bare_ip;
use ringway_lb::Protocol;
use serde::Deserialize;
use serde_json::Value;

use crate::events::Warning;
use crate::objects::{EDGE_CONDITION, Node, Service, Slice};
use crate::tenancy::Backends;
use crate::watch::Kind;

const CLASS: &str = "ringway/edge";
const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const OPENSTACK_PROXY: &str = "loadbalancer.openstack.org/proxy-protocol";
const SEND_PROXY: &str = "ringway/send-proxy";

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct LbService {
    pub service: Service,
    pub fields: LbFields,
}

/// What a Service asks of a load balancer, and what it has been given.
#[derive(Debug, PartialEq)]
pub struct LbFields {
    pub version: String,
    /// `None` unless its type is LoadBalancer; empty if it names no class.
    class: Option<String>,
    /// `loadBalancerIP`, as written.
    pub request: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub status: Value,
    /// Its `ringway/send-proxy` stands for OpenStack's annotation.
    proxy_is_borrowed: bool,
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(try_from = "Value")]
pub struct EdgeNode {
    pub node: Node,
    pub is_excluded: bool,
}

impl Kind for LbService {
    const PATH: &str = Service::PATH;
}

impl Kind for EdgeNode {
    const PATH: &str = Node::PATH;
}

impl LbFields {
    pub fn is_ours(&self, claim_classless: bool) -> bool {
        (self.class.as_deref())
            .is_some_and(|class| class == CLASS || class.is_empty() && claim_classless)
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Value> {
        self.status["conditions"].as_array().into_iter().flatten()
    }

    /// The condition that we have put on it.
    pub fn claim(&self) -> Option<&Value> {
        self.conditions()
            .find(|condition| condition["type"] == EDGE_CONDITION)
    }

    /// The rules of each port, with warnings that name annotations as they were written.
    pub fn rules(
        &self,
        service: &Service,
        slices: &[Slice],
        defaults: &Defaults,
    ) -> (Vec<Rules>, Vec<Warning>) {
        let mut warnings = Vec::new();
        let backends = Backends {
            slices,
            uses_node_ports: true,
        };
        let rules = crate::annotations::annotate(
            defaults,
            service,
            &service.annotations,
            backends,
            &mut warnings,
        );
        for Warning { message, .. } in warnings.iter_mut().filter(|_| self.proxy_is_borrowed) {
            for end in [' ', ','] {
                *message = message.replace(
                    &format!("{SEND_PROXY}{end}"),
                    &format!("{OPENSTACK_PROXY}{end}"),
                );
            }
        }
        (rules, warnings)
    }
}

impl LbService {
    /// Whether a change of it can change what the writer must do.
    pub fn concerns_addresses(&self) -> bool {
        let Self { service, fields } = self;
        fields.class.is_some() || fields.claim().is_some() || !service.external_ips.is_empty()
    }

    /// Why it should not be given its first address.
    pub fn allocation_blocker(&self, defaults: &Defaults) -> Option<Warning> {
        let ports = &self.service.ports;
        if ports.iter().all(|port| port.protocol.is_none()) {
            let message = "no address is given, since it has no TCP or UDP port".to_owned();
            return Some(Warning::new("UnsupportedProtocol", message));
        }
        let (rules, warnings) = self.fields.rules(&self.service, &[], defaults);
        let can_take_header = ports.iter().zip(&rules).any(|(port, rules)| {
            port.protocol == Some(Protocol::Tcp) || rules.listener.send_proxy_udp.is_some()
        });
        let Warning { reason, message } = (warnings.into_iter())
            .find(|warning| warning.reason == "ProxyProtocolUnusable" && !can_take_header)?;
        Some(Warning::new(
            reason,
            format!("no address is given: {message}"),
        ))
    }
}

impl TryFrom<Value> for LbService {
    type Error = serde_json::Error;

    fn try_from(mut object: Value) -> Result<Self, Self::Error> {
        let mut service = Service::deserialize(&object)?;
        let status = object
            .get_mut("status")
            .map(Value::take)
            .unwrap_or_default();
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let text = |value: &Value| value.as_str().unwrap_or_default().trim().to_owned();

        let ranges = text(&metadata["annotations"][RANGES_ANNOTATION]);
        if service.source_ranges.is_empty() && !ranges.is_empty() {
            service.source_ranges = ranges
                .split(',')
                .map(|range| range.trim().to_owned())
                .collect();
        }
        let borrowed = text(&metadata["annotations"][OPENSTACK_PROXY]).to_ascii_lowercase();
        let proxy_is_borrowed =
            !borrowed.is_empty() && !service.annotations.iter().any(|(key, _)| key == SEND_PROXY);
        if proxy_is_borrowed {
            let version = if borrowed == "true" {
                "v1".to_owned()
            } else {
                borrowed
            };
            service.annotations.push((SEND_PROXY.to_owned(), version));
        }

        let ingress = status["loadBalancer"]["ingress"]
            .as_array()
            .into_iter()
            .flatten();
        let fields = LbFields {
            version: text(&metadata["resourceVersion"]),
            class: (spec["type"] == "LoadBalancer").then(|| text(&spec["loadBalancerClass"])),
            request: Some(text(&spec["loadBalancerIP"])).filter(|ip| !ip.is_empty()),
            addresses: ingress
                .filter_map(|entry| bare_ip(entry["ip"].as_str()?))
                .collect(),
            status,
            proxy_is_borrowed,
        };
        Ok(Self { service, fields })
    }
}

impl TryFrom<Value> for EdgeNode {
    type Error = serde_json::Error;

    fn try_from(object: Value) -> Result<Self, Self::Error> {
        let label = object["metadata"]["labels"][EXCLUSION_LABEL].as_str();
        Ok(Self {
            node: Node::deserialize(&object)?,
            is_excluded: label.is_some_and(|value| !value.eq_ignore_ascii_case("false")),
        })
    }
}
