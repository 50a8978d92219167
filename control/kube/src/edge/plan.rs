//! The edge role's planner: translates one Service into listeners and pools, without I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock};

use ipnet::IpNet;
use ringway_config::keys::parse::Auto;
use ringway_config::keys::{Section, Table};
use ringway_config::load::service_defaults::Rules;
use ringway_config::schema::KubernetesRole::Edge;
use ringway_config::schema::{
    AnnounceMethod, Backend, Check, Kind, Listener, Name, Pool, Preference, Target,
};
use ringway_host::{IpVersion, Transport};
use ringway_lb::{OnAllDown, Protocol};

use super::objects::{EXCLUSION_LABEL, EdgeNode, LbFields};
use super::path::{Fit, Path, PathState, Policy};
use super::replicas::LiveReplicas;
use crate::annotations::annotate;
use crate::endpoints::{Endpoints, Locality, Scope};
use crate::objects::{Endpoint, Node, Port, Service, Slice};
use crate::tenancy::NODE_HEALTH_PORT;
use crate::translate::{self, Resources, restrict, source_ranges};
use crate::warning::{EventReason, Warning};

/// The health check of Nodes, for a Service that has no `health` annotation.
static NODE_CHECK: LazyLock<Check> = LazyLock::new(|| Check {
    kind: Kind::Http,
    path: "/healthz".to_owned(),
    rise: 1,
    fall: 2,
    ..Check::parse(&Table::default()).expect("every key of a check has a default")
});

/// An address, a protocol and a port of a Service.
pub type Socket = (Transport, SocketAddr);

#[derive(Default)]
pub struct Plan {
    pub resources: Resources,
    pub warnings: Vec<Warning>,
    /// The ports that are captured by TPROXY.
    pub captured: Vec<Socket>,
    /// The pools whose probes count now, each with the warning for when no backend passes.
    pub probed: Vec<(Name, Warning)>,
}

pub struct Planner<'a> {
    pub policy: &'a Policy,
    pub nodes: &'a BTreeMap<String, EdgeNode>,
    /// The Nodes that are known to have a replica.
    pub replicas: &'a LiveReplicas,
    /// The addresses that this host has for itself.
    pub host_addresses: &'a BTreeSet<IpAddr>,
    /// The protocols that TPROXY can bring to us.
    pub capturable: &'a [Protocol],
    pub health_port: HealthPort,
}

/// What the health port of this node's Service proxy shows.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct HealthPort {
    /// Whether it is on loopback alone, as in k3s.
    pub is_on_loopback: bool,
    /// Whether it has ever passed. If not, the Service proxy may have no such port.
    pub has_passed: bool,
    /// Whether it has never passed, or has failed for long.
    pub is_silent: bool,
    /// Whether it has failed for long enough to warn of it.
    pub is_overdue: bool,
}

/// A Service, with what this replica knows of it.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub service: &'a Service,
    pub fields: &'a LbFields,
    pub slices: &'a [Slice],
    /// Whether nothing shows that this node's Service proxy serves it.
    pub is_node_silent: bool,
}

/// How this replica serves a Service now.
pub struct Placement<'a> {
    /// The VIPs, at most one of each family.
    pub addresses: &'a [IpAddr],
    pub path: &'a PathState,
    /// The ports that must be captured: those that another program has bound, and those that have
    /// been captured before. The host's rules lag, so a change back would reset some clients.
    pub captured: &'a HashSet<Socket>,
    /// Whether this replica announces one of the addresses, and has done so for a while.
    pub is_announced: bool,
}

impl Subject<'_> {
    pub fn sockets(&self, ip: IpAddr) -> impl Iterator<Item = Socket> {
        let ports = self.service.ports.iter();
        ports.map(move |port| (port.transport(), (ip, port.number).into()))
    }

    pub fn tcp_node_port(&self) -> Option<u16> {
        let mut ports = self.service.ports.iter();
        ports.find_map(|port| {
            port.node_port
                .filter(|_| port.protocol == Some(Protocol::Tcp))
        })
    }

    /// Whether the status tells the nodes' Service proxies to serve its addresses.
    fn is_vip_mode(&self) -> bool {
        !self.service.load_balancer_ips.is_empty()
    }
}

impl Planner<'_> {
    /// Returns an address of the Node that this replica runs on.
    pub fn own_address(&self) -> Option<IpAddr> {
        let own = self.nodes.get(self.policy.own_node.as_ref()?)?;
        own.node.primary_addresses.first().copied()
    }

    /// Judges how this replica should carry a Service.
    pub fn fit(&self, subject: Subject<'_>) -> Fit {
        let Subject {
            service,
            fields,
            slices,
            is_node_silent,
        } = subject;
        let nodes_with = |test: fn(&Endpoint) -> bool| -> BTreeSet<String> {
            let slices = slices.iter().filter(|_| service.external_is_local);
            let endpoints = slices
                .flat_map(|slice| &slice.endpoints)
                .filter(|it| test(it));
            endpoints
                .filter_map(|it| Some(it.node.as_deref()?.to_owned()))
                .collect()
        };
        let ready_nodes = nodes_with(|endpoint| endpoint.ready);
        let serving_nodes = nodes_with(|endpoint| endpoint.ready || endpoint.serving);
        let best = if ready_nodes.is_empty() {
            &serving_nodes
        } else {
            &ready_nodes
        };
        let fits = |name: &String| {
            let is_usable = self.nodes.get(name).is_some_and(|node| !node.is_excluded);
            is_usable && (best.is_empty() || best.contains(name))
        };
        let own = self.policy.own_node.as_ref();
        let mut protocols = service.ports.iter().filter_map(|port| port.protocol);
        let can_capture = protocols.all(|protocol| self.capturable.contains(&protocol));
        // On L2 the election prefers a fitting replica. A router would use all that announce.
        let is_by_route = self.policy.settings.announce == Some(AnnounceMethod::Route);
        let has_better =
            |(name, answers): (&String, &bool)| *answers && Some(name) != own && fits(name);
        let wanted = if !subject.is_vip_mode() || !self.policy.leaves_to_nodes(service, fields) {
            Path::Proxy
        } else if is_by_route && is_node_silent && self.replicas.iter().any(has_better) {
            Path::Standby
        } else if own.is_some_and(fits) {
            Path::Node
        } else if !can_capture || is_by_route && self.replicas.keys().any(fits) {
            Path::Standby
        } else {
            Path::Fallback
        };
        Fit {
            wanted,
            is_served_here: !service.external_is_local
                || own.is_some_and(|it| serving_nodes.contains(it)),
            can_capture,
            ready_nodes,
        }
    }

    pub fn plan(&self, subject: Subject<'_>, placement: &Placement<'_>) -> Plan {
        let mut plan = Plan::default();
        if placement.addresses.is_empty() {
            return plan;
        }
        let Subject {
            service,
            fields,
            slices,
            is_node_silent,
        } = subject;
        let path = placement.path.current();
        let rules = annotate(
            &self.policy.defaults,
            service,
            slices,
            Edge,
            &mut plan.warnings,
        );
        let ranges = source_ranges(service, &mut plan.warnings);
        // A Service that is on its way to the nodes, or that another replica has, loses nothing here.
        let is_proxied = match path {
            Path::Proxy => !self.policy.leaves_to_nodes(service, fields),
            Path::Fallback => placement.is_announced && !placement.path.awaits_probes(),
            Path::Node | Path::Standby => false,
        };
        if is_proxied {
            let losses = self.losses(service, &rules, ranges.as_deref(), path);
            plan.warnings.extend(losses);
        }
        // With a Local policy and no pod, the Service proxy rightly fails its `healthCheckNodePort`.
        let has_pods = slices
            .iter()
            .flat_map(|it| &it.endpoints)
            .any(|it| it.ready);
        if is_node_silent
            && self.health_port.is_overdue
            && has_pods
            && matches!(path, Path::Node | Path::Standby)
        {
            plan.warnings.push(self.silent_service_proxy());
        }
        let of_hosts = placement
            .addresses
            .iter()
            .filter_map(|&ip| self.address_of_host(ip));
        plan.warnings.extend(of_hosts);
        for (port, rules) in service.ports.iter().zip(&rules) {
            if is_proxied {
                translate::protocol(port, &mut plan.warnings);
            }
            if port.protocol.is_none() && path != Path::Node {
                continue;
            }
            for &ip in placement.addresses {
                let version = IpVersion::of(ip);
                let name = translate::name(service, port, "", version);
                let mut listener = self.listener(subject, placement, port, ip, rules);
                listener.pool = name.to_string();
                restrict(&mut listener, ranges.as_deref());
                let mut pool = self.pool(subject, port, version, rules, path);
                if (is_proxied || path == Path::Fallback)
                    && port.node_port.is_some()
                    && pool.backends.iter().all(|it| it.weight == 0)
                {
                    plan.warnings.push(self.no_nodes(ip, &pool));
                }
                if listener.awaits_probes {
                    // The EndpointSlices are ahead of the probes, so a node with a ready pod is tried.
                    pool.on_all_down = OnAllDown::Try;
                } else if let Some(check) = &pool.health
                    && (is_proxied || path == Path::Fallback)
                    && !placement.path.awaits_probes()
                {
                    plan.probed.push((name.clone(), self.all_down(port, check)));
                }
                if listener.captured {
                    plan.captured
                        .push((port.transport(), (ip, port.number).into()));
                }
                plan.resources.pools.insert(name.clone(), pool);
                plan.resources.listeners.insert(name, listener);
            }
        }
        plan
    }

    fn listener(
        &self,
        subject: Subject<'_>,
        Placement { path, captured, .. }: &Placement<'_>,
        port: &Port,
        ip: IpAddr,
        rules: &Rules,
    ) -> Listener {
        let address = SocketAddr::new(ip, port.number);
        let in_kernel = path.current() == Path::Node;
        // A Service proxy drops the clients of a Local Service that has no pod here, before they
        // reach a bound socket.
        let would_be_dropped = self.policy.own_node.is_some()
            && subject.is_vip_mode()
            && subject.service.external_is_local
            && !path.awaits_node();
        // On the node's path the workers keep the listener, since they get its clients until the
        // host has the new rules.
        let needs_capture = path.current() != Path::Proxy
            || would_be_dropped
            || captured.contains(&(port.transport(), address));
        let is_probed_by_default = port.node_port.is_some() && rules.pool.health.is_none();
        // To announce a Node's address would take it from the Node. Only the guard can capture, and
        // it leaves the host's addresses alone.
        let is_of_node = self.node_with(ip).is_some();
        let is_guarded = !is_of_node && !self.host_addresses.contains(&ip);
        let preference = match path.preference() {
            Preference::High if subject.is_node_silent => Preference::Low,
            other => other,
        };
        Listener {
            listen: Vec::from_iter(port.protocol.map(|it| translate::listen(it, address))),
            sctp: Vec::from_iter(port.protocol.is_none().then_some(address)),
            announce: self.policy.settings.announce.filter(|_| !is_of_node),
            preference,
            awaits_probes: !in_kernel && is_probed_by_default && path.is_moving(),
            captured: needs_capture
                && is_guarded
                && port
                    .protocol
                    .is_some_and(|it| self.capturable.contains(&it)),
            in_kernel,
            ..rules.listener.clone()
        }
    }

    /// Builds a port's pool: of the Nodes if we proxy to its NodePort, and otherwise of its pods.
    fn pool(
        &self,
        Subject {
            service, slices, ..
        }: Subject<'_>,
        port: &Port,
        version: IpVersion,
        rules: &Rules,
        path: Path,
    ) -> Pool {
        let mut pool = Pool {
            sticky: service.affinity,
            ..rules.pool.clone()
        };
        let Some(node_port) = port.node_port.filter(|_| path != Path::Node) else {
            // An endpoint in an address pool would loop back to us.
            let leads_back = |backend: &Backend| match backend.address {
                Target::Ip(address) => self.policy.settings.address_pools.contains(address.ip()),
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
        // Where no Node can be probed, our own is the one that is known to run.
        let cannot_probe =
            self.health_port.is_on_loopback && !service.external_is_local && pool.health.is_none();
        let usable = self
            .nodes
            .values()
            .filter(|it| match &self.policy.own_node {
                Some(own) if cannot_probe => it.node.name == *own,
                _ => !it.is_excluded,
            });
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
        if pool.health.is_none() && !cannot_probe {
            pool.health = Some(Arc::new(Check {
                port: Auto(Some(service.health_check_port.unwrap_or(NODE_HEALTH_PORT))),
                ..NODE_CHECK.clone()
            }));
        }
        pool
    }

    /// Warns of what the Service asks for, and cannot have through a proxy.
    fn losses(
        &self,
        service: &Service,
        rules: &[Rules],
        ranges: Option<&[IpNet]>,
        path: Path,
    ) -> Vec<Warning> {
        let cause = match path {
            Path::Fallback => "no replica of the edge runs on a node that fits the Service",
            _ if self.policy.own_node.is_none() => "the edge runs outside the cluster",
            _ => "an annotation or a setting needs the edge's proxy",
        };
        let mut warnings = Vec::new();
        let mut warn = |reason, loss: &str, advice: &str| {
            warnings.push(Warning::new(
                reason,
                format!("{loss}, since {cause}; {advice}"),
            ));
        };
        let has_header = |Rules { listener, .. }: &Rules| {
            listener.send_proxy.is_some() || listener.send_proxy_udp.is_some()
        };
        if service.external_is_local && !rules.iter().any(has_header) {
            warn(
                EventReason::ClientAddressHidden,
                "pods see the edge's address and not the client's, in spite of externalTrafficPolicy: Local",
                "ringway/send-proxy passes it in a PROXY header",
            );
        }
        if service.affinity.is_some() && service.ports.iter().any(|it| it.node_port.is_some()) {
            warn(
                EventReason::AffinityLimited,
                "sessionAffinity keeps a client on one node, but each node sees only the edge and sends all its clients to one pod",
                "without NodePorts (allocateLoadBalancerNodePorts: false) the edge chooses the pod",
            );
        }
        let mut pods = self.nodes.values().flat_map(|it| &it.node.pod_networks);
        let names_pods = |pods: &IpNet| {
            let mut ranges = ranges
                .into_iter()
                .flatten()
                .filter(|it| it.prefix_len() > 0);
            ranges.any(|range| range.contains(pods) || pods.contains(range))
        };
        if path == Path::Proxy && pods.any(names_pods) {
            warn(
                EventReason::SourceRangeLimited,
                "loadBalancerSourceRanges names the pod network, but a pod whose node masquerades it arrives with that node's address",
                "add the nodes' addresses, or have pods use the ClusterIP",
            );
        }
        warnings
    }

    fn node_with(&self, ip: IpAddr) -> Option<&str> {
        let mut nodes = self.nodes.values().map(|it| &it.node);
        nodes
            .find(|node| node.primary_addresses.contains(&ip))
            .map(|node| &*node.name)
    }

    /// Warns if a VIP is an address that a Node or this host has for itself.
    fn address_of_host(&self, ip: IpAddr) -> Option<Warning> {
        self.policy.settings.announce?;
        let host = &self.policy.settings.node_name;
        let cause = match self.node_with(ip) {
            Some(node) => format!("the Node {node}, so it is neither announced nor filtered"),
            None if self.host_addresses.contains(&ip) => {
                format!("the host {host}, so it is not filtered there")
            }
            None => return None,
        };
        let message =
            format!("{ip} belongs to {cause}; take it out of the address pool to get another");
        Some(Warning::new(EventReason::AddressOfHost, message))
    }

    fn silent_service_proxy(&self) -> Warning {
        let host = &self.policy.settings.node_name;
        let message = format!(
            "on {host}, no Service proxy passes its check on port {NODE_HEALTH_PORT}, so other \
             replicas are preferred; see that kube-proxy, or what replaces it, runs there"
        );
        Warning::new(EventReason::ServiceProxySilent, message)
    }

    /// Says why a pool of Nodes has none that takes clients.
    fn no_nodes(&self, ip: IpAddr, pool: &Pool) -> Warning {
        let family = IpVersion::of(ip).pick("IPv4", "IPv6");
        let cause = if self.nodes.is_empty() {
            "the cluster has no Node".to_owned()
        } else if !pool.backends.is_empty() {
            "each Node that load balancers may use is being removed, or lacks the ready pod that externalTrafficPolicy: Local needs".to_owned()
        } else if self.nodes.values().all(|it| it.is_excluded) {
            format!("every Node has the label {EXCLUSION_LABEL}; remove it from one")
        } else {
            format!("no Node that load balancers may use has an {family} address")
        };
        let host = &self.policy.settings.node_name;
        let message = format!("on {host}, {ip} has no backend and is not announced, since {cause}");
        Warning::new(EventReason::NoHealthyBackend, message)
    }

    fn all_down(&self, port: &Port, check: &Check) -> Warning {
        let advice = match check.port.0 {
            Some(NODE_HEALTH_PORT) => {
                "the nodes' Service proxy must answer on port 10256 of their addresses, or \
                 ringway/health must name another check"
            }
            _ => "see that it has a ready pod, and `ringway status` for each backend's failure",
        };
        let host = &self.policy.settings.node_name;
        let message = format!("on {host}, no backend of {port} passes its probe; {advice}");
        Warning::new(EventReason::NoHealthyBackend, message)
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
