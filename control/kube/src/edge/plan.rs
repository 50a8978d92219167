//! Translates one Service into listeners and pools. It reads nothing but its arguments.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock};

use ringway_config::keys::parse::Auto;
use ringway_config::keys::{Section, Table};
use ringway_config::load::service_defaults::{Defaults, Rules};
use ringway_config::schema::{Backend, Check, Kind, Listen, Listener, Pool, Settings, Target};
use ringway_host::IpVersion;
use ringway_lb::Host;

use super::objects::{EdgeNode, LbFields};
use crate::events::Warning;
use crate::node::endpoints::backends_anywhere;
use crate::objects::{Port, Service, Slice};
use crate::tenancy::NODE_HEALTH_PORT;
use crate::translate::{self, Resources, restrict, source_ranges};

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
    /// `addresses` has at most one of each family.
    pub fn plan(
        &self,
        service: &Service,
        fields: &LbFields,
        slices: &[Slice],
        addresses: &[IpAddr],
    ) -> Plan {
        let mut plan = Plan::default();
        if addresses.is_empty() {
            return plan;
        }
        let rules;
        (rules, plan.warnings) = fields.rules(service, slices, self.defaults);
        let ranges = source_ranges(service, &mut plan.warnings);
        for (port, rules) in service.ports.iter().zip(&rules) {
            let Some(protocol) = translate::protocol(port, &mut plan.warnings) else {
                continue;
            };
            for &ip in addresses {
                let version = IpVersion::of(ip);
                let name = translate::name(service, port, "", version);
                let mut listener = Listener {
                    listen: vec![Listen {
                        protocol,
                        host: Host::Ip(ip),
                        ports: port.number..=port.number,
                    }],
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

    fn pool(
        &self,
        service: &Service,
        port: &Port,
        version: IpVersion,
        rules: &Rules,
        slices: &[Slice],
    ) -> Pool {
        let mut pool = Pool {
            affinity: service.affinity,
            ..rules.pool.clone()
        };
        let Some(node_port) = port.node_port else {
            // An endpoint in the address pool would lead back to us, round and round.
            let leads_back = |backend: &Backend| match backend.address {
                Target::Ip(address) => self.settings.address_pool.contains(address.ip()),
                _ => false,
            };
            pool.backends = backends_anywhere(port, version, slices);
            pool.backends.retain(|backend| !leads_back(backend));
            return pool;
        };

        let shares = Some(ready_by_node(version, slices))
            .filter(|found| service.external_is_local && !found.is_empty());
        let usable = self
            .nodes
            .values()
            .filter(|edge_node| !edge_node.is_excluded);
        let backends = usable.filter_map(|EdgeNode { node, .. }| {
            let ip = (node.primary_addresses.iter()).find(|&&ip| IpVersion::of(ip) == version)?;
            let share = (shares.as_ref())
                .map_or(1, |shares| shares.get(&*node.name).map_or(0, BTreeSet::len));
            Some(Backend {
                name: Auto(Some(node.name.clone())),
                weight: if node.is_leaving {
                    0
                } else {
                    share.min(u16::MAX.into()) as u32
                },
                ..Backend::at(SocketAddr::new(*ip, node_port).into())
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

/// Their count is the weight that each node's health-check port reports; the slices say it sooner.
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
