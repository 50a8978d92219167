//! What the edge role reads of Services and Nodes, beyond what the node role does.

use std::net::IpAddr;

use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::KubernetesRole::Edge;
use ringway_config::schema::Settings;
use ringway_config::text::bare_ip;
use ringway_lb::Protocol;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::claim::Claim;
use super::request::Request;
use crate::annotations::{OPENSTACK_PROXY, annotate};
use crate::objects::{EDGE_CONDITION, Id, Kind, Node, Reduced, Service};
use crate::warning::{EventReason, Warning};

pub(super) const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const SEND_PROXY: &str = "ringway/send-proxy";

/// A Service of any type, with the fields that only a load balancer reads.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct LbService {
    pub(super) service: Service,
    pub(super) fields: LbFields,
}

/// What a Service asks of a load balancer, and what it has been given.
#[derive(Debug, PartialEq)]
pub struct LbFields {
    /// The Service's `resourceVersion`.
    pub(super) version: String,
    /// `loadBalancerClass`: `None` unless the type is LoadBalancer, and empty if no class is named.
    class: Option<String>,
    pub(super) request: Request,
    /// Whether its source ranges come from an annotation, which Service proxies do not read.
    pub(super) has_annotated_ranges: bool,
    /// The VIPs in the status.
    pub addresses: Vec<IpAddr>,
    pub(super) status: Value,
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(try_from = "Value")]
pub struct EdgeNode {
    pub node: Node,
    /// Whether a label excludes the Node from external load balancers.
    pub(super) is_excluded: bool,
}

impl Kind for LbService {
    const PATH: &str = Service::PATH;

    fn id(&self) -> Id {
        self.service.id()
    }

    fn reduce(json: &RawValue) -> Option<Reduced> {
        let is_balanced = |reduced: &Reduced| {
            let object = serde_json::from_str(reduced.json.get());
            object.is_ok_and(|object: Value| object["spec"]["type"] == "LoadBalancer")
        };
        Service::reduce(json).filter(is_balanced)
    }
}

impl Kind for EdgeNode {
    const PATH: &str = Node::PATH;

    fn id(&self) -> Id {
        self.node.id()
    }

    fn reduce(json: &RawValue) -> Option<Reduced> {
        Node::reduce(json)
    }
}

impl LbFields {
    pub(super) fn is_ours(&self, settings: &Settings) -> bool {
        self.class.as_ref().is_some_and(|class| {
            *class == settings.load_balancer_class || class.is_empty() && settings.claim_classless
        })
    }

    /// Returns the `resourceVersion` as a number, which is higher for a Service that was changed
    /// later.
    pub fn revision(&self) -> u64 {
        self.version.parse().unwrap_or_default()
    }

    /// Returns what the [`claim`](Self::claim) says, unless it is of the first release.
    pub(super) fn named_claim(&self) -> Option<Claim<'_>> {
        Claim::parse(self.claim()?["message"].as_str()?)
    }

    pub(super) fn has_unnamed_claim(&self) -> bool {
        self.claim().is_some() && self.named_claim().is_none()
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = &Value> {
        self.status["conditions"].as_array().into_iter().flatten()
    }

    /// Returns the status condition that marks the Service as claimed by the edge role, if any.
    pub(super) fn claim(&self) -> Option<&Value> {
        self.conditions()
            .find(|condition| condition["type"] == EDGE_CONDITION)
    }
}

impl LbService {
    /// Whether a change to this Service can affect the allocation of addresses.
    pub(super) fn concerns_addresses(&self) -> bool {
        let Self { service, fields } = self;
        fields.class.is_some() || fields.claim().is_some() || !service.external_ips.is_empty()
    }

    /// The reason why the Service should not be given its first address, if there is one.
    pub(super) fn allocation_blocker(&self, defaults: &Defaults) -> Option<Warning> {
        let ports = &self.service.ports;
        if ports.iter().all(|port| port.protocol.is_none()) {
            let message = "no address is given, since it has no TCP or UDP port".to_owned();
            return Some(Warning::new(EventReason::UnsupportedProtocol, message));
        }
        let mut warnings = Vec::new();
        let rules = annotate(defaults, &self.service, &[], Edge, &mut warnings);
        let can_take_header = ports.iter().zip(&rules).any(|(port, rules)| {
            port.protocol == Some(Protocol::Tcp) || rules.listener.send_proxy_udp.is_some()
        });
        let Warning { reason, message } = warnings
            .into_iter()
            .find(|warning| warning.reason == EventReason::ProxyProtocolUnusable)?;
        let message = format!("no address is given: {message}");
        (!can_take_header).then(|| Warning::new(reason, message))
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
        let metadata = &object["metadata"];
        let spec = &object["spec"];
        let text = |value: &Value| value.as_str().unwrap_or_default().trim().to_owned();

        let ranges = text(&metadata["annotations"][RANGES_ANNOTATION]);
        let has_annotated_ranges = service.source_ranges.is_empty() && !ranges.is_empty();
        if has_annotated_ranges {
            service.source_ranges = ranges
                .split(',')
                .map(|range| range.trim().to_owned())
                .collect();
        }
        let openstack = text(&metadata["annotations"][OPENSTACK_PROXY]).to_ascii_lowercase();
        if !openstack.is_empty() && !service.annotations.iter().any(|(key, _)| key == SEND_PROXY) {
            let version = if openstack == "true" {
                "v1"
            } else {
                &openstack
            };
            service
                .annotations
                .push((OPENSTACK_PROXY.to_owned(), version.to_owned()));
        }

        let ingress = status["loadBalancer"]["ingress"].as_array();
        let fields = LbFields {
            version: text(&metadata["resourceVersion"]),
            class: (spec["type"] == "LoadBalancer").then(|| text(&spec["loadBalancerClass"])),
            request: Request::read(metadata, spec),
            has_annotated_ranges,
            addresses: ingress
                .into_iter()
                .flatten()
                .filter_map(|entry| bare_ip(entry["ip"].as_str()?))
                .collect(),
            status,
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
