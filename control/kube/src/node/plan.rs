//! The node role's planner: translates one Service into listeners, pools and what its path needs in
//! nftables, without I/O.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use ringway_config::keys::parse::Auto;
use ringway_config::load::service_defaults::{Defaults, Rules};
use ringway_config::schema::KubernetesRole::Node;
use ringway_config::schema::{Listener, Mode, Name, Pool, SourceOverride};
use ringway_host::{IpVersion, Transport};
use ringway_lb::Networks;

use super::capture::{LOOPED_TIMEOUT, SetEntry};
use super::dnat::{self, Access, Masquerade};
use super::frontends::{Claims, Frontend, FrontendKind};
use super::info::NodeInfo;
use super::path::Path;
use crate::annotations::annotate;
use crate::endpoints::{Endpoints, Locality, Scope};
use crate::objects::{Endpoint, Port, Service, Slice};
use crate::translate::{self, Resources, restrict, source_ranges};
use crate::warning::{EventReason, Warning};

/// Everything that the node needs to serve one Service.
#[derive(Default)]
pub struct Plan {
    pub path: Path,
    pub resources: Resources,
    /// What the proxy path needs in nftables.
    pub set_entries: BTreeSet<SetEntry>,
    /// What the kernel path needs there.
    pub dnat: dnat::ServicePlan,
    /// The ready endpoints on this node, which the health-check port counts.
    pub local_ready_ips: BTreeSet<IpAddr>,
    pub warnings: Vec<Warning>,
}

pub struct Planner<'a> {
    pub node: &'a NodeInfo,
    pub defaults: &'a Defaults,
    pub claims: &'a Claims,
}

impl Planner<'_> {
    /// Plans a Service. If it `was_proxied` and now takes the kernel path, the workers keep its
    /// listeners, since they get its clients until the host has the new rules.
    pub fn plan(&self, service: &Service, slices: &[Slice], was_proxied: bool) -> Plan {
        let mut plan = Plan::default();
        let mut rules = annotate(self.defaults, service, slices, Node, &mut plan.warnings);
        let paths = &self.node.paths;
        plan.path = paths.choose(self.defaults, service, &rules, &mut plan.warnings);
        let source_ranges = source_ranges(service, &mut plan.warnings);
        let cluster_ips = service.cluster_ips.iter().copied();
        match plan.path {
            Path::Proxy => plan
                .set_entries
                .extend(cluster_ips.map(SetEntry::ClusterIp)),
            Path::Kernel => {
                plan.dnat.cluster_ips.extend(cluster_ips);
                let for_kernel = rules.into_iter().map(|it| self.defaults.for_kernel(it));
                rules = for_kernel.collect();
            }
        }
        let has_workers = plan.path == Path::Proxy || was_proxied;
        let locality = Locality {
            node: &self.node.name,
            zone: self.node.zone.as_deref(),
        };
        for (port, rules) in service.ports.iter().zip(&rules) {
            if plan.path == Path::Proxy && translate::protocol(port, &mut plan.warnings).is_none() {
                continue;
            }
            let protocol = port.transport();
            for &cluster_ip in &service.cluster_ips {
                let mut endpoints =
                    Endpoints::of(port, IpVersion::of(cluster_ip), slices, locality);
                // The kernel translates a connection only once, so it cannot loop.
                let leads_back =
                    |address| has_workers && self.is_bound(Frontend { protocol, address });
                for address in endpoints.remove(leads_back) {
                    let message = format!(
                        "the endpoint {address} is left out on {}, where it is itself a Service's port",
                        self.node.name
                    );
                    plan.warnings
                        .push(Warning::new(EventReason::EndpointLoop, message));
                }
                let local_ready = endpoints
                    .iter()
                    .filter(|it| it.ready && it.is_on(locality.node));
                plan.local_ready_ips.extend(local_ready.map(|it| it.ip));
                if plan.path == Path::Kernel {
                    let may_be_here = endpoints
                        .iter()
                        .filter(|it| it.node.is_none() || it.is_on(locality.node));
                    plan.dnat.hairpin.extend(may_be_here.map(|it| it.ip));
                }
                let service_port = ServicePort {
                    has_workers,
                    node: self.node,
                    service,
                    port,
                    protocol,
                    cluster_ip,
                    rules,
                    endpoints,
                };
                for kind in FrontendKind::ALL {
                    let frontends = self.frontends(&service_port, kind, &mut plan);
                    let ranges = source_ranges
                        .as_deref()
                        .filter(|_| kind == FrontendKind::LoadBalancer);
                    service_port.serve(kind, &frontends, ranges, &mut plan);
                }
            }
        }
        plan
    }

    /// Whether we have bound this address ourselves, so that dialling it could loop.
    fn is_bound(&self, frontend: Frontend) -> bool {
        let can_capture = self.node.privileges.can_tproxy(frontend.protocol);
        let winner = self.claims.winner(frontend);
        self.node.host.contains(frontend.address.ip())
            && winner.is_some_and(|claim| claim.kind == FrontendKind::NodePort || !can_capture)
    }

    /// Returns the port's frontends of this kind that can be served, and warns of the others.
    fn frontends(
        &self,
        service_port: &ServicePort<'_>,
        kind: FrontendKind,
        plan: &mut Plan,
    ) -> Vec<Frontend> {
        let mut frontends = Vec::new();
        for frontend in kind.frontends(service_port.service, service_port.port, self.node) {
            if frontend.address.is_ipv4() != service_port.cluster_ip.is_ipv4() {
                continue;
            }
            let Some(winner) = self.claims.winner(frontend) else {
                continue;
            };
            let can_bind =
                kind == FrontendKind::NodePort || self.node.host.contains(frontend.address.ip());
            let proxied = frontend
                .protocol
                .protocol()
                .filter(|_| plan.path == Path::Proxy);
            let missing = proxied.and_then(|it| self.node.privileges.missing_for_tproxy(it));
            if winner.service != service_port.service.id {
                let message = format!(
                    "{frontend} is not served, since the Service {} has it",
                    winner.service
                );
                plan.warnings
                    .push(Warning::new(EventReason::PortUnavailable, message));
            } else if let Some(missing) = missing.filter(|_| !can_bind) {
                let which = if self.node.privileges.has_rules() {
                    "UDP"
                } else {
                    "this Service"
                };
                let message = format!(
                    "Ringway lacks {missing}, so it serves {which} only on NodePorts and a node's own \
                     addresses, and not on the ClusterIP"
                );
                plan.warnings
                    .push(Warning::new(EventReason::AddressNotServed, message));
            } else if winner.kind == kind {
                frontends.push(frontend);
            }
        }
        frontends
    }
}

/// One port of a Service in one family.
struct ServicePort<'a> {
    node: &'a NodeInfo,
    service: &'a Service,
    port: &'a Port,
    protocol: Transport,
    cluster_ip: IpAddr,
    /// Whether the workers serve the port, as they do on the proxy path and while it is being left.
    has_workers: bool,
    rules: &'a Rules,
    endpoints: Endpoints<'a>,
}

/// Which endpoints a kind of client reaches, and with which source address.
#[derive(Clone, Copy, PartialEq)]
struct Route {
    scope: Scope,
    source: SourceIp,
}

/// Whether the pod sees the client's address, or the node's (SNAT).
#[derive(Clone, Copy, PartialEq)]
enum SourceIp {
    Preserve,
    Masquerade,
}

impl ServicePort<'_> {
    fn serve(
        &self,
        kind: FrontendKind,
        frontends: &[Frontend],
        ranges: Option<&[IpNet]>,
        plan: &mut Plan,
    ) {
        if frontends.is_empty() {
            return;
        }
        let mut listener = self.rules.listener.clone();
        let addresses = frontends.iter().map(|frontend| frontend.address);
        match self.protocol.protocol() {
            Some(protocol) => {
                listener.listen = addresses
                    .map(|it| translate::listen(protocol, it))
                    .collect();
            }
            None => listener.sctp = addresses.collect(),
        }
        let is_node_port = kind == FrontendKind::NodePort;
        listener.captured =
            self.has_workers && !is_node_port && self.node.privileges.can_tproxy(self.protocol);
        let keeps_socket = listener.captured || self.has_workers && is_node_port;
        listener.in_kernel = plan.path == Path::Kernel && !keeps_socket;
        // Use one socket for each port, and not one for each worker, to save descriptors.
        listener.shards = Auto(Some(1));
        restrict(&mut listener, ranges);

        let widest = self.route(kind, &mut listener, plan);
        match plan.path {
            Path::Proxy => self.capture(frontends, &listener, &widest, plan),
            Path::Kernel => self.translate(kind, frontends, &listener, widest, plan),
        }
        let name = self.name(kind.suffix());
        plan.resources.listeners.insert(name, listener);
    }

    /// Adds the set entries that bring a listener's clients to the workers.
    fn capture(&self, frontends: &[Frontend], listener: &Listener, widest: &Name, plan: &mut Plan) {
        let backends = &plan.resources.pools[widest].backends;
        let is_open = !self.rules.is_closed() && backends.iter().any(|backend| backend.weight > 0);
        for &frontend in frontends {
            if !is_open {
                plan.set_entries.insert(SetEntry::Closed(frontend));
            }
            if !listener.captured {
                plan.set_entries.insert(SetEntry::Bound(frontend));
            } else if is_open {
                plan.set_entries.insert(SetEntry::Captured(frontend));
            }
        }
    }

    /// Adds the DNAT of a listener.
    fn translate(
        &self,
        kind: FrontendKind,
        frontends: &[Frontend],
        listener: &Listener,
        widest: Name,
        plan: &mut Plan,
    ) {
        if listener.captured {
            let leaving = frontends.iter().copied().map(SetEntry::Leaving);
            plan.set_entries.extend(leaving);
        }
        let (external, pods) = self.routes(kind);
        let is_split = external.scope != pods.scope;
        let is_remote = |endpoint: &Endpoint| !endpoint.is_on(&self.node.name);
        plan.dnat.listeners.push(dnat::ListenerPlan {
            frontends: frontends.to_vec(),
            access: Access {
                allow: listener
                    .allow
                    .0
                    .as_ref()
                    .map(|it| it.iter().copied().collect()),
                deny: listener.deny.iter().copied().collect(),
            },
            is_closed: self.rules.is_closed(),
            pool: widest,
            external_pool: is_split.then(|| listener.pool.as_str().into()),
            has_endpoints_elsewhere: external.scope == Scope::Local
                && self.endpoints.iter().any(is_remote),
            masquerade: match (external.source, pods.source) {
                (_, SourceIp::Masquerade) => Some(Masquerade::All),
                (SourceIp::Masquerade, _) => Some(Masquerade::AllButPods),
                _ => is_split.then_some(Masquerade::ThisHost),
            },
        });
    }

    /// Chooses the routes of external clients and of pods.
    fn routes(&self, kind: FrontendKind) -> (Route, Route) {
        let route = |is_local, preserves_source| Route {
            scope: if is_local { Scope::Local } else { Scope::All },
            source: if preserves_source {
                SourceIp::Preserve
            } else {
                SourceIp::Masquerade
            },
        };
        if kind == FrontendKind::ClusterIp {
            let is_local = self.service.internal_is_local;
            let for_pods = self.may_keep_sources() && !self.node.masquerade_all;
            // External clients are masqueraded, if they can be told from pods: a pod on another
            // node would not send its reply to them through this node.
            let for_external = for_pods && !self.node.knows_pod_cidr(self.cluster_ip);
            return (route(is_local, for_external), route(is_local, for_pods));
        }
        // The external traffic policy does not confine pods to this node.
        let is_local = self.service.external_is_local;
        let preserves = is_local && self.may_keep_sources();
        (route(is_local, preserves), route(false, preserves))
    }

    /// Sets the listener's pool and mode for external clients, and overrides them for this host and
    /// for pods where those differ. Returns the pool with the most endpoints.
    fn route(&self, kind: FrontendKind, listener: &mut Listener, plan: &mut Plan) -> Name {
        let node = self.node;
        let (external, pods) = self.routes(kind);
        let widest = self.pool(pods.scope, plan);
        let mut add_override = |peers: Arc<Networks>,
                                source: SourceIp,
                                neighbours: Option<IpNet>| {
            listener.source_overrides.push(SourceOverride {
                peers,
                pool: widest.clone(),
                mode: source.mode(),
                masquerade_backends: self.masquerade_backends(source).chain(neighbours).collect(),
            });
        };
        if pods.scope != external.scope {
            add_override(node.host.clone(), SourceIp::Masquerade, None);
        }
        if pods.source == SourceIp::Preserve {
            // On a bridge without `br_netfilter`, a backend would reply straight to a client on the
            // same bridge, and our rules would miss the reply.
            let has_family = |net: &&IpNet| net.addr().is_ipv4() == self.cluster_ip.is_ipv4();
            let holds_pods = |net: &&IpNet| pods == external || node.pods.contains(net.addr());
            for &subnet in node
                .unfiltered_subnets
                .iter()
                .filter(has_family)
                .filter(holds_pods)
            {
                let peers = Arc::new(Networks::from_iter([subnet]));
                add_override(peers, SourceIp::Preserve, Some(subnet));
            }
        }
        if pods != external {
            add_override(node.pods.clone(), pods.source, None);
        }
        listener.source_overrides.shrink_to_fit();
        listener.pool = self.pool(external.scope, plan).to_string();
        listener.mode = external.source.mode();
        listener.masquerade_backends = self.masquerade_backends(external.source).collect();
        widest
    }

    /// Whether clients' addresses can be preserved. With `accept_proxy_from` they cannot, since the
    /// sender of a PROXY header could make us dial from any address.
    fn may_keep_sources(&self) -> bool {
        self.node.privileges.has_rules() && self.rules.listener.accept_proxy_from.is_empty()
    }

    /// Lists the endpoints that need SNAT to the node's address, because their replies to the
    /// client's address would not reach us.
    fn masquerade_backends(&self, source: SourceIp) -> impl Iterator<Item = IpNet> {
        let listener = &self.rules.listener;
        let longest_silence = match self.protocol {
            Transport::Tcp | Transport::Sctp => listener.keepalive.unwrap_or(Duration::MAX),
            Transport::Udp => listener.udp_idle_timeout,
        };
        // The `looped` sets could forget a silent flow to a host-network pod.
        let may_expire = longest_silence > LOOPED_TIMEOUT / 2;
        let endpoints = self.endpoints.iter().filter(move |endpoint| {
            source == SourceIp::Preserve
                && (self.node.is_outside_pod_network(endpoint)
                    || may_expire && self.node.host.contains(endpoint.ip))
        });
        endpoints.map(|endpoint| endpoint.ip.into())
    }

    fn pool(&self, scope: Scope, plan: &mut Plan) -> Name {
        let name = self.name(match scope {
            Scope::All => "",
            Scope::Local => "/local",
        });
        let pools = &mut plan.resources.pools;
        pools.entry(name.clone()).or_insert_with(|| Pool {
            backends: self.endpoints.backends(scope),
            sticky: self.service.affinity,
            in_kernel: plan.path == Path::Kernel,
            // On the kernel path, probes are tracked like the traffic, or a firewall would drop them.
            untracked: self.has_workers && self.node.privileges.has_rules(),
            ..self.rules.pool.clone()
        });
        name
    }

    fn name(&self, suffix: &str) -> Name {
        let version = IpVersion::of(self.cluster_ip);
        translate::name(self.service, self.port, suffix, version)
    }
}

impl SourceIp {
    fn mode(self) -> Mode {
        match self {
            Self::Preserve => Mode::Transparent,
            Self::Masquerade => Mode::Proxy,
        }
    }
}
