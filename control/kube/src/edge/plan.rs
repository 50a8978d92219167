//! The edge role's planner: translates one Service into listeners and pools, without I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock};

use ringway_config::keys::parse::Auto;
use ringway_config::keys::{Section, Table};
use ringway_config::load::service_defaults::{Defaults, Rules};
use ringway_config::schema::KubernetesRole::Edge;
use ringway_config::schema::{Backend, Check, Kind, Listener, Pool, Settings, Target};
use ringway_host::IpVersion;

use super::objects::EdgeNode;
use crate::annotations::annotate;
use crate::endpoints::{Endpoints, Locality, Scope};
use crate::objects::{Node, Port, Service, Slice};
use crate::tenancy::NODE_HEALTH_PORT;
use crate::translate::{self, Resources, restrict, source_ranges};
use crate::warning::Warning;

/// The health check of Nodes, for a Service that has no `health` annotation.
static NODE_CHECK: LazyLock<Check> = LazyLock::new(|| Check {
    kind: Kind::Http,
    path: "/healthz".to_owned(),
    rise: 1,
    fall: 2,
    ..Check::parse(&Table::default()).expect("every key of a check has a default")
});

#[derive(Default)]
pub struct Plan {
    pub resources: Resources,
    pub warnings: Vec<Warning>,
}

pub struct Planner<'a> {
    pub settings: &'a Settings,
    pub defaults: &'a Defaults,
    pub nodes: &'a BTreeMap<String, EdgeNode>,
}

impl Planner<'_> {
    /// Plans a Service on its VIPs. `addresses` has at most one of each family.
    pub fn plan(&self, service: &Service, slices: &[Slice], addresses: &[IpAddr]) -> Plan {
        let mut plan = Plan::default();
        if addresses.is_empty() {
            return plan;
        }
        let rules = annotate(self.defaults, service, slices, Edge, &mut plan.warnings);
        let ranges = source_ranges(service, &mut plan.warnings);
        for (port, rules) in service.ports.iter().zip(&rules) {
            let Some(protocol) = translate::protocol(port, &mut plan.warnings) else {
                continue;
            };
            for &ip in addresses {
                let version = IpVersion::of(ip);
                let name = translate::name(service, port, "", version);
                let mut listener = Listener {
                    listen: vec![translate::listen(protocol, (ip, port.number).into())],
                    pool: name.to_string(),
                    announce: self.settings.announce,
                    ..rules.listener.clone()
                };
                restrict(&mut listener, ranges.as_deref());
                let pool = self.pool(service, port, version, rules, slices);
                plan.resources.pools.insert(name.clone(), pool);
                plan.resources.listeners.insert(name, listener);
            }
        }
        plan
    }

    /// Builds a port's pool: of the Nodes if it has a NodePort, and otherwise of its pods.
    fn pool(
        &self,
        service: &Service,
        port: &Port,
        version: IpVersion,
        rules: &Rules,
        slices: &[Slice],
    ) -> Pool {
        let mut pool = Pool {
            sticky: service.affinity,
            ..rules.pool.clone()
        };
        let Some(node_port) = port.node_port else {
            // An endpoint in the address pool would loop back to us.
            let leads_back = |backend: &Backend| match backend.address {
                Target::Ip(address) => self.settings.address_pool.contains(address.ip()),
                _ => false,
            };
            let endpoints = Endpoints::of(port, version, slices, Locality::default());
            pool.backends = endpoints.backends(Scope::All);
            pool.backends.retain(|backend| !leads_back(backend));
            return pool;
        };

        let ready = ready_by_node(version, slices);
        let weight = |node: &Node| {
            if node.is_leaving {
                0
            } else if service.external_is_local && !ready.is_empty() {
                let pods = ready.get(&*node.name).map_or(0, BTreeSet::len);
                pods.min(u16::MAX.into()) as u32
            } else {
                1
            }
        };
        let usable = self.nodes.values().filter(|node| !node.is_excluded);
        let backends = usable.filter_map(|EdgeNode { node, .. }| {
            let mut ips = node.primary_addresses.iter().copied();
            let ip = ips.find(|&ip| IpVersion::of(ip) == version)?;
            Some(Backend {
                name: Auto(Some(node.name.clone())),
                weight: weight(node),
                ..Backend::at(SocketAddr::new(ip, node_port).into())
            })
        });
        pool.backends = backends.collect();
        pool.health.get_or_insert_with(|| {
            Arc::new(Check {
                port: Auto(Some(service.health_check_port.unwrap_or(NODE_HEALTH_PORT))),
                ..NODE_CHECK.clone()
            })
        });
        pool
    }
}

/// Returns the ready endpoints on each Node. Their count is the Node's weight. The Node's
/// `healthCheckNodePort` reports the same count, but the EndpointSlices have it sooner.
fn ready_by_node(version: IpVersion, slices: &[Slice]) -> HashMap<&str, BTreeSet<IpAddr>> {
    let mut found: HashMap<&str, BTreeSet<IpAddr>> = HashMap::new();
    for endpoint in slices.iter().flat_map(|slice| &slice.endpoints) {
        if let Some(node) = endpoint.node.as_deref()
            && endpoint.ready
            && IpVersion::of(endpoint.ip) == version
        {
            found.entry(node).or_default().insert(endpoint.ip);
        }
    }
    found
}
