//! The API server's JSON, and its conversion to our objects.
//!
//! A field may be absent, and a value that we cannot use is left out. `decode` deals with nulls
//! and with values of the wrong type.
//!
//! The state file keeps just the fields that are declared here, in the same form.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ringway_config::text::{bare_ip, cidr};
use ringway_lb::Protocol;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::objects::decode::without_nulls;
use crate::objects::{self, ANNOTATION_PREFIX, EDGE_CONDITION, Id, PROXY_LABEL, Reduced};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
const DEFAULT_AFFINITY_SECONDS: u64 = 10_800;
/// The prefixes of the annotations that either role reads.
const STORED_ANNOTATIONS: [&str; 3] = [
    ANNOTATION_PREFIX,
    "service.beta.kubernetes.io/",
    "loadbalancer.openstack.org/",
];

type List<T> = Option<Vec<T>>;

/// Declares structs whose fields may all be absent, and are camel case in JSON.
macro_rules! api_structs {
    ($($name:ident { $($(#[$meta:meta])* $field:ident: $type:ty),+ $(,)? })+) => {$(
        #[derive(Default, Deserialize, PartialEq, Serialize)]
        #[serde(default, rename_all = "camelCase")]
        pub(super) struct $name {
            $($(#[$meta])* #[serde(skip_serializing_if = "is_default")] $field: $type,)+
        }
    )+};
}

api_structs! {
    Metadata {
        namespace: String,
        name: String,
        uid: String,
        creation_timestamp: Option<String>,
        deletion_timestamp: Option<String>,
        labels: BTreeMap<String, String>,
        annotations: BTreeMap<String, String>,
    }

    Service { metadata: Metadata, spec: ServiceSpec, status: ServiceStatus }
    ServiceSpec {
        r#type: String,
        #[serde(rename = "clusterIPs")]
        cluster_ips: List<String>,
        #[serde(rename = "externalIPs")]
        external_ips: List<String>,
        ports: List<Port>,
        internal_traffic_policy: String,
        external_traffic_policy: String,
        health_check_node_port: Option<i64>,
        load_balancer_class: String,
        load_balancer_source_ranges: List<String>,
        session_affinity: String,
        session_affinity_config: AffinityConfig,
    }
    AffinityConfig {
        #[serde(rename = "clientIP")]
        client_ip: ClientIp,
    }
    ClientIp { timeout_seconds: Option<i64> }
    ServiceStatus { load_balancer: LoadBalancer, conditions: List<Condition> }
    LoadBalancer { ingress: List<Ingress> }
    Ingress { ip: String, ip_mode: String }
    Condition { r#type: String, status: String }
    Port {
        name: Option<String>,
        protocol: Option<String>,
        port: Option<i64>,
        node_port: Option<i64>,
    }

    Slice { metadata: Metadata, address_type: String, ports: List<Port>, endpoints: List<Endpoint> }
    Endpoint {
        addresses: List<String>,
        conditions: Conditions,
        node_name: Option<String>,
        hints: Option<Hints>,
    }
    Conditions { ready: Option<bool>, serving: Option<bool>, terminating: Option<bool> }
    Hints { for_nodes: List<Named>, for_zones: List<Named> }
    Named { name: String }

    Node { metadata: Metadata, spec: NodeSpec, status: NodeStatus }
    NodeSpec {
        #[serde(rename = "podCIDRs")]
        pod_cidrs: List<String>,
        taints: List<Taint>,
    }
    Taint { key: String }
    NodeStatus { addresses: List<NodeAddress> }
    NodeAddress { r#type: String, address: String }
}

impl From<Service> for objects::Service {
    fn from(service: Service) -> Self {
        let Service {
            mut metadata,
            spec,
            status,
        } = service;
        let is_balanced = spec.r#type == "LoadBalancer";
        let ingress = each(status.load_balancer.ingress)
            .filter(|ingress| is_balanced && ingress.ip_mode != "Proxy");
        let created = metadata.creation_timestamp.unwrap_or_default();
        let affinity = spec.session_affinity_config.client_ip.timeout_seconds;
        let affinity = affinity.and_then(|seconds| seconds.try_into().ok());
        let external_is_local = spec.external_traffic_policy == "Local";
        Self {
            id: Id::new(&metadata.namespace, &metadata.name),
            uid: metadata.uid,
            created: created.parse().map_or(0, jiff::Timestamp::as_second),
            proxy_name: metadata.labels.remove(PROXY_LABEL),
            annotations: metadata
                .annotations
                .into_iter()
                .filter(|(key, _)| key.starts_with(ANNOTATION_PREFIX))
                .collect(),
            is_edge_claimed: is_balanced
                && each(status.conditions)
                    .any(|found| found.r#type == EDGE_CONDITION && found.status == "True"),
            cluster_ips: ips(each(spec.cluster_ips)),
            external_ips: ips(each(spec.external_ips)),
            load_balancer_ips: ips(ingress.map(|ingress| ingress.ip)),
            source_ranges: each(spec.load_balancer_source_ranges)
                .map(|range| range.trim().to_owned())
                .collect(),
            ports: ports(spec.ports),
            internal_is_local: spec.internal_traffic_policy == "Local",
            external_is_local,
            health_check_port: port_number(spec.health_check_node_port)
                .filter(|_| external_is_local),
            affinity: (spec.session_affinity == "ClientIP")
                .then(|| Duration::from_secs(affinity.unwrap_or(DEFAULT_AFFINITY_SECONDS))),
        }
    }
}

impl From<Slice> for objects::Slice {
    fn from(slice: Slice) -> Self {
        let Metadata {
            namespace,
            name,
            labels,
            ..
        } = &slice.metadata;
        let endpoints = slice.endpoints.filter(|_| slice.address_type != "FQDN");
        Self {
            id: Id::new(namespace, name),
            service: labels
                .get(SERVICE_LABEL)
                .map(|service| Id::new(namespace, service)),
            ports: ports(slice.ports),
            endpoints: exact_vec(each(endpoints).filter_map(endpoint)),
        }
    }
}

impl From<Node> for objects::Node {
    fn from(node: Node) -> Self {
        let Node {
            mut metadata,
            spec,
            status,
        } = node;
        let addresses = status.addresses.unwrap_or_default();
        let of_type = |wanted| addresses.iter().filter(move |found| found.r#type == wanted);
        let in_order = of_type("InternalIP").chain(of_type("ExternalIP"));
        let in_order = ips(in_order.map(|found| found.address.clone()));
        let first = |is_ipv4| in_order.iter().copied().find(|ip| ip.is_ipv4() == is_ipv4);
        Self {
            name: metadata.name,
            zone: metadata.labels.remove(ZONE_LABEL),
            pod_networks: each(spec.pod_cidrs)
                .filter_map(|text| cidr(&text))
                .collect(),
            primary_addresses: [true, false].into_iter().filter_map(first).collect(),
            is_leaving: metadata.deletion_timestamp.is_some()
                || each(spec.taints).any(|taint| taint.key == AUTOSCALER_TAINT),
        }
    }
}

pub(super) fn reduce_service(json: &RawValue) -> Option<Reduced> {
    let mut service: Service = without_nulls(json.get().as_bytes()).ok()?;
    service.metadata.drop_unread();
    reduced(&service, None)
}

pub(super) fn reduce_slice(json: &RawValue) -> Option<Reduced> {
    let mut slice: Slice = without_nulls(json.get().as_bytes()).ok()?;
    let metadata = &mut slice.metadata;
    metadata.drop_unread();
    let service = Id::new(&metadata.namespace, metadata.labels.get(SERVICE_LABEL)?);
    reduced(&slice, Some(service))
}

pub(super) fn reduce_node(json: &RawValue) -> Option<Reduced> {
    let mut node: Node = without_nulls(json.get().as_bytes()).ok()?;
    node.metadata.drop_unread();
    reduced(&node, None)
}

impl Metadata {
    /// Drops the labels and annotations that no role reads. They can be large, secret or ever
    /// changing.
    fn drop_unread(&mut self) {
        let is_read = |key: &str| key.contains("kubernetes.io/") && !key.starts_with("app.");
        self.labels.retain(|key, _| is_read(key));
        let is_read = |key: &str| STORED_ANNOTATIONS.iter().any(|it| key.starts_with(it));
        self.annotations.retain(|key, _| is_read(key));
    }
}

fn reduced(object: &impl Serialize, service: Option<Id>) -> Option<Reduced> {
    let json = to_raw_value(object).ok()?.into();
    Some(Reduced { json, service })
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn endpoint(endpoint: Endpoint) -> Option<objects::Endpoint> {
    let names = |list| exact_vec(each(list).map(|named: Named| named.name));
    Some(objects::Endpoint {
        ip: bare_ip(&each(endpoint.addresses).next()?)?,
        ready: endpoint.conditions.ready.unwrap_or(true),
        serving: endpoint.conditions.serving.unwrap_or(true),
        terminating: endpoint.conditions.terminating.unwrap_or(false),
        node: endpoint.node_name.map(Into::into),
        hints: endpoint.hints.map(|hints| {
            Box::new(objects::Hints {
                nodes: names(hints.for_nodes),
                zones: names(hints.for_zones),
            })
        }),
    })
}

fn ports(ports: List<Port>) -> Vec<objects::Port> {
    exact_vec(each(ports).filter_map(|port| {
        Some(objects::Port {
            name: port.name.unwrap_or_default().into(),
            protocol: match port.protocol.as_deref() {
                None | Some("TCP") => Some(Protocol::Tcp),
                Some("UDP") => Some(Protocol::Udp),
                Some(_) => None,
            },
            number: port_number(port.port)?,
            node_port: port_number(port.node_port),
        })
    }))
}

fn port_number(number: Option<i64>) -> Option<u16> {
    number?.try_into().ok().filter(|&number| number != 0)
}

/// Parses addresses, and drops wildcard, loopback and multicast ones: in a Service, they would take
/// the traffic of the node's own daemons.
fn ips(texts: impl Iterator<Item = String>) -> Vec<IpAddr> {
    let parsed = texts.filter_map(|text| bare_ip(&text));
    exact_vec(parsed.filter(|ip| !ip.is_unspecified() && !ip.is_loopback() && !ip.is_multicast()))
}

fn each<T>(list: List<T>) -> impl Iterator<Item = T> {
    list.into_iter().flatten()
}

/// Collects without spare capacity, since thousands of these lists are kept.
fn exact_vec<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<Box<[T]>>().into()
}
