//! Translates one Service into listeners and pools. It reads nothing but its arguments.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use ringway_config::keys::parse::Auto;
use ringway_config::load::service_defaults::{Defaults, Rules};
use ringway_config::schema::{Listen, Listener, Mode, Name, Pool, SourceOverride};
use ringway_host::IpVersion;
use ringway_lb::{Host, Networks, Protocol};

use super::capture::LOOPED_TIMEOUT;
use super::endpoints::{Endpoints, Scope};
use super::frontends::{Claims, Frontend, FrontendKind};
use super::info::NodeInfo;
use crate::events::Warning;
use crate::objects::{Port, Service, Slice};
use crate::tenancy::Backends;
use crate::translate::{self, Resources, restrict, source_ranges};

/// All that serving one Service takes.
#[derive(Default)]
pub struct Plan {
    pub resources: Resources,
    pub set_entries: BTreeSet<SetEntry>,
    /// This node's ready addresses, for the health-check port.
    pub local_ready_ips: BTreeSet<IpAddr>,
    pub warnings: Vec<Warning>,
}

/// What the host's rules must know of an address.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum SetEntry {
    /// Whatever no listener takes is refused.
    ClusterIp(IpAddr),
    Captured(Frontend),
    Bound(Frontend),
    /// New clients are refused before their handshake.
    Closed(Frontend),
}

pub struct Planner<'a> {
    pub node: &'a NodeInfo,
    pub defaults: &'a Defaults,
    pub claims: &'a Claims,
}

impl Planner<'_> {
    pub fn plan(&self, service: &Service, slices: &[Slice]) -> Plan {
        let mut plan = Plan::default();
        let annotations = match service.is_edge_claimed {
            true => &[],
            false => &service.annotations[..],
        };
        let backends = Backends {
            slices,
            uses_node_ports: false,
        };
        let rules = crate::annotations::annotate(
            self.defaults,
            service,
            annotations,
            backends,
            &mut plan.warnings,
        );
        let source_ranges = source_ranges(service, &mut plan.warnings);
        (plan.set_entries).extend(service.cluster_ips.iter().copied().map(SetEntry::ClusterIp));
        for (port, rules) in service.ports.iter().zip(&rules) {
            let Some(protocol) = translate::protocol(port, &mut plan.warnings) else {
                continue;
            };
            for &cluster_ip in &service.cluster_ips {
                let mut endpoints =
                    Endpoints::of(port, IpVersion::of(cluster_ip), slices, self.node);
                for address in
                    endpoints.remove(|address| self.is_bound(Frontend { protocol, address }))
                {
                    let message = format!(
                        "the endpoint {address} is left out on {}, where it is itself a Service's port",
                        self.node.name
                    );
                    plan.warnings.push(Warning::new("EndpointLoop", message));
                }
                let service_port = ServicePort {
                    node: self.node,
                    service,
                    port,
                    protocol,
                    cluster_ip,
                    rules,
                    endpoints,
                };
                plan.local_ready_ips
                    .extend(service_port.endpoints.local_ready_ips());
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

    /// Whether dialling this would lead back to us, and so perhaps round and round.
    fn is_bound(&self, frontend: Frontend) -> bool {
        let can_capture = self
            .node
            .privileges
            .missing_for_tproxy(frontend.protocol)
            .is_none();
        self.node.host.contains(frontend.address.ip())
            && (self.claims.winner(frontend))
                .is_some_and(|claim| claim.kind == FrontendKind::NodePort || !can_capture)
    }

    /// The addresses that the lane can have. For each of the others there is a warning.
    fn frontends(
        &self,
        service_port: &ServicePort<'_>,
        kind: FrontendKind,
        plan: &mut Plan,
    ) -> Vec<Frontend> {
        let mut frontends = Vec::new();
        for frontend in kind.frontends(service_port.service, service_port.port, self.node) {
            let winner = self.claims.winner(frontend);
            let Some(winner) =
                winner.filter(|_| frontend.address.is_ipv4() == service_port.cluster_ip.is_ipv4())
            else {
                continue;
            };
            let can_bind =
                kind == FrontendKind::NodePort || self.node.host.contains(frontend.address.ip());
            let missing = self.node.privileges.missing_for_tproxy(frontend.protocol);
            if winner.service != service_port.service.id {
                let message = format!(
                    "{frontend} is not served, since the Service {} has it",
                    winner.service
                );
                plan.warnings.push(Warning::new("PortUnavailable", message));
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
                    .push(Warning::new("AddressNotServed", message));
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
    protocol: Protocol,
    cluster_ip: IpAddr,
    rules: &'a Rules,
    endpoints: Endpoints<'a>,
}

/// Whose address the pod sees.
#[derive(Clone, Copy, PartialEq)]
enum SourceIp {
    Caller,
    Node,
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
        listener.listen = frontends.iter().map(|&frontend| frontend.into()).collect();
        listener.captured = kind != FrontendKind::NodePort
            && self
                .node
                .privileges
                .missing_for_tproxy(self.protocol)
                .is_none();
        // One worker owns each UDP port, which spares descriptors.
        listener.shards = Auto(Some(1));
        restrict(&mut listener, ranges);

        let widest = self.route(kind, &mut listener, plan);
        let is_open = !self.rules.is_closed()
            && (plan.resources.pools[&widest].backends.iter()).any(|backend| backend.weight > 0);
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
        (plan.resources.listeners).insert(self.name(kind.suffix()), listener);
    }

    /// Gives each kind of caller its endpoints and source. Returns the pool with the most endpoints.
    fn route(&self, kind: FrontendKind, listener: &mut Listener, plan: &mut Plan) -> Name {
        let (node, service) = (self.node, self.service);
        let kept = if self.may_keep_sources() {
            SourceIp::Preserve
        } else {
            SourceIp::Masquerade
        };
        // The choices for strangers, and the choices for pods.
        let (outside, inside) = match kind {
            FrontendKind::ClusterIp => {
                let scope = if service.internal_is_local {
                    Scope::Local
                } else {
                    Scope::All
                };
                let pods = if node.masquerade_all {
                    SourceIp::Masquerade
                } else {
                    kept
                };
                // A remote pod's reply to a stranger would not pass this node.
                let external = if node.knows_pod_cidr(self.cluster_ip) {
                    SourceIp::Masquerade
                } else {
                    pods
                };
                ((scope, external), (scope, pods))
            }
            _ if service.external_is_local => ((Scope::Local, kept), (Scope::All, kept)),
            _ => (
                (Scope::All, SourceIp::Masquerade),
                (Scope::All, SourceIp::Masquerade),
            ),
        };
        let widest = self.pool(inside.0, plan);
        let mut except = |peers: Arc<Networks>, source, neighbours: Option<IpNet>| {
            listener.source_overrides.push(SourceOverride {
                peers,
                pool: widest.clone(),
                mode: mode(source),
                masquerade_backends: self.masquerade_backends(source).chain(neighbours).collect(),
            });
        };
        if inside.0 != outside.0 {
            except(node.host.clone(), SourceIp::Masquerade, None);
        }
        if inside.1 == SourceIp::Preserve {
            // A neighbour on such a link would answer the caller directly.
            let is_ours = |link: &&IpNet| link.addr().is_ipv4() == self.cluster_ip.is_ipv4();
            let holds_pods = |link: &&IpNet| inside == outside || node.pods.contains(link.addr());
            for &link in node
                .unfiltered_subnets
                .iter()
                .filter(is_ours)
                .filter(holds_pods)
            {
                except(
                    Arc::new([link].into_iter().collect()),
                    SourceIp::Preserve,
                    Some(link),
                );
            }
        }
        if inside != outside {
            except(node.pods.clone(), inside.1, None);
        }
        listener.source_overrides.shrink_to_fit();
        listener.pool = self.pool(outside.0, plan).to_string();
        listener.mode = mode(outside.1);
        listener.masquerade_backends = self.masquerade_backends(outside.1).collect();
        widest
    }

    /// Whoever may send a PROXY header could otherwise have us dial from any address at all.
    fn may_keep_sources(&self) -> bool {
        self.node.privileges.has_rules() && self.rules.listener.accept_proxy_from.is_empty()
    }

    /// The endpoints whose reply to a caller's address would not find us.
    fn masquerade_backends(&self, source: SourceIp) -> impl Iterator<Item = IpNet> {
        let listener = &self.rules.listener;
        let longest_silence = match self.protocol {
            Protocol::Tcp => listener.keepalive.unwrap_or(Duration::MAX),
            Protocol::Udp => listener.udp_idle_timeout,
        };
        let forgotten =
            (self.endpoints.on_the_host()).filter(move |_| longest_silence > LOOPED_TIMEOUT / 2);
        let all = self.endpoints.outside_the_cluster().chain(forgotten);
        all.filter(move |_| source == SourceIp::Preserve)
            .map(IpNet::from)
    }

    fn pool(&self, scope: Scope, plan: &mut Plan) -> Name {
        let name = self.name(match scope {
            Scope::All => "",
            Scope::Local => "/local",
        });
        plan.resources
            .pools
            .entry(name.clone())
            .or_insert_with(|| Pool {
                backends: self.endpoints.backends(scope),
                affinity: self.service.affinity,
                untracked: self.node.privileges.has_rules(),
                ..self.rules.pool.clone()
            });
        name
    }

    fn name(&self, suffix: &str) -> Name {
        translate::name(
            self.service,
            self.port,
            suffix,
            IpVersion::of(self.cluster_ip),
        )
    }
}

impl From<Frontend> for Listen {
    fn from(Frontend { protocol, address }: Frontend) -> Self {
        Self {
            protocol,
            host: Host::Ip(address.ip()),
            ports: address.port()..=address.port(),
        }
    }
}

fn mode(source: SourceIp) -> Mode {
    match source {
        SourceIp::Preserve => Mode::Transparent,
        SourceIp::Masquerade => Mode::Proxy,
    }
}
