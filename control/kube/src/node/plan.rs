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

use super::capture::LOOPED_LIFE;
use super::endpoints::{Endpoints, Scope};
use super::frontends::{Claims, Frontend, FrontendKind};
use super::info::NodeInfo;
use crate::events::Warning;
use crate::objects::{Port, Service, Slice};
use crate::tenancy::Backends;
use crate::translate::{self, Parts, restrict, source_ranges};

/// All that serving one Service takes.
#[derive(Default)]
pub struct Plan {
    pub parts: Parts,
    pub marks: BTreeSet<SetEntry>,
    /// This node's ready addresses, for the health-check port.
    pub ready_here: BTreeSet<IpAddr>,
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
    pub site: &'a NodeInfo,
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
        (plan.marks).extend(service.cluster_ips.iter().copied().map(SetEntry::ClusterIp));
        for (port, rules) in service.ports.iter().zip(&rules) {
            let Some(protocol) = translate::protocol(port, &mut plan.warnings) else {
                continue;
            };
            for &cluster_ip in &service.cluster_ips {
                let mut endpoints =
                    Endpoints::of(port, IpVersion::of(cluster_ip), slices, self.site);
                for address in
                    endpoints.remove(|address| self.is_bound(Frontend { protocol, address }))
                {
                    let message = format!(
                        "the endpoint {address} is left out on {}, where it is itself a Service's port",
                        self.site.name
                    );
                    plan.warnings.push(Warning::new("EndpointLoop", message));
                }
                let lane = Lane {
                    site: self.site,
                    service,
                    port,
                    protocol,
                    cluster_ip,
                    rules,
                    endpoints,
                };
                plan.ready_here.extend(lane.endpoints.ready_here());
                for way in FrontendKind::ALL {
                    let fronts = self.fronts(&lane, way, &mut plan);
                    let ranges = source_ranges
                        .as_deref()
                        .filter(|_| way == FrontendKind::LoadBalancer);
                    lane.serve(way, &fronts, ranges, &mut plan);
                }
            }
        }
        plan
    }

    /// Whether dialling this would lead back to us, and so perhaps round and round.
    fn is_bound(&self, front: Frontend) -> bool {
        let can_capture = self
            .site
            .privileges
            .missing_for_tproxy(front.protocol)
            .is_none();
        self.site.host.contains(front.address.ip())
            && (self.claims.winner(front))
                .is_some_and(|claim| claim.way == FrontendKind::NodePort || !can_capture)
    }

    /// The addresses that the lane can have. For each of the others there is a warning.
    fn fronts(&self, lane: &Lane<'_>, way: FrontendKind, plan: &mut Plan) -> Vec<Frontend> {
        let mut fronts = Vec::new();
        for front in way.fronts(lane.service, lane.port, self.site) {
            let winner = self.claims.winner(front);
            let Some(winner) =
                winner.filter(|_| front.address.is_ipv4() == lane.cluster_ip.is_ipv4())
            else {
                continue;
            };
            let can_bind =
                way == FrontendKind::NodePort || self.site.host.contains(front.address.ip());
            let lack = self.site.privileges.missing_for_tproxy(front.protocol);
            if winner.service != lane.service.id {
                let message = format!(
                    "{front} is not served, since the Service {} has it",
                    winner.service
                );
                plan.warnings.push(Warning::new("PortUnavailable", message));
            } else if let Some(lack) = lack.filter(|_| !can_bind) {
                let which = if self.site.privileges.has_rules() {
                    "UDP"
                } else {
                    "this Service"
                };
                let message = format!(
                    "Ringway lacks {lack}, so it serves {which} only on NodePorts and a node's own \
                     addresses, and not on the ClusterIP"
                );
                plan.warnings
                    .push(Warning::new("AddressNotServed", message));
            } else if winner.way == way {
                fronts.push(front);
            }
        }
        fronts
    }
}

/// One port of a Service in one family.
struct Lane<'a> {
    site: &'a NodeInfo,
    service: &'a Service,
    port: &'a Port,
    protocol: Protocol,
    cluster_ip: IpAddr,
    rules: &'a Rules,
    endpoints: Endpoints<'a>,
}

/// Whose address the pod sees.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Caller,
    Node,
}

impl Lane<'_> {
    fn serve(
        &self,
        way: FrontendKind,
        fronts: &[Frontend],
        ranges: Option<&[IpNet]>,
        plan: &mut Plan,
    ) {
        if fronts.is_empty() {
            return;
        }
        let mut listener = self.rules.listener.clone();
        listener.listen = fronts.iter().map(|&front| front.into()).collect();
        listener.captured = way != FrontendKind::NodePort
            && self
                .site
                .privileges
                .missing_for_tproxy(self.protocol)
                .is_none();
        // One worker owns each UDP port, which spares descriptors.
        listener.shards = Auto(Some(1));
        restrict(&mut listener, ranges);

        let widest = self.route(way, &mut listener, plan);
        let is_open = !self.rules.is_closed()
            && (plan.parts.pools[&widest].backends.iter()).any(|backend| backend.weight > 0);
        for &front in fronts {
            if !is_open {
                plan.marks.insert(SetEntry::Closed(front));
            }
            if !listener.captured {
                plan.marks.insert(SetEntry::Bound(front));
            } else if is_open {
                plan.marks.insert(SetEntry::Captured(front));
            }
        }
        (plan.parts.listeners).insert(self.name(way.suffix()), listener);
    }

    /// Gives each kind of caller its endpoints and source. Returns the pool with the most endpoints.
    fn route(&self, way: FrontendKind, listener: &mut Listener, plan: &mut Plan) -> Name {
        let (site, service) = (self.site, self.service);
        let kept = if self.may_keep_sources() {
            Source::Caller
        } else {
            Source::Node
        };
        // The choices for strangers, and the choices for pods.
        let (outside, inside) = match way {
            FrontendKind::ClusterIp => {
                let scope = if service.internal_is_local {
                    Scope::Local
                } else {
                    Scope::All
                };
                let pods = if site.masquerade_all {
                    Source::Node
                } else {
                    kept
                };
                // A remote pod's reply to a stranger would not pass this node.
                let strangers = if site.knows_pods_like(self.cluster_ip) {
                    Source::Node
                } else {
                    pods
                };
                ((scope, strangers), (scope, pods))
            }
            _ if service.external_is_local => ((Scope::Local, kept), (Scope::All, kept)),
            _ => ((Scope::All, Source::Node), (Scope::All, Source::Node)),
        };
        let widest = self.pool(inside.0, plan);
        let mut except = |peers: Arc<Networks>, source, neighbours: Option<IpNet>| {
            listener.source_overrides.push(SourceOverride {
                peers,
                pool: widest.clone(),
                mode: mode(source),
                masquerade_backends: self.opaque(source).chain(neighbours).collect(),
            });
        };
        if inside.0 != outside.0 {
            except(site.host.clone(), Source::Node, None);
        }
        if inside.1 == Source::Caller {
            // A neighbour on such a link would answer the caller directly.
            let is_ours = |link: &&IpNet| link.addr().is_ipv4() == self.cluster_ip.is_ipv4();
            let holds_pods = |link: &&IpNet| inside == outside || site.pods.contains(link.addr());
            for &link in site.blind_links.iter().filter(is_ours).filter(holds_pods) {
                except(
                    Arc::new([link].into_iter().collect()),
                    Source::Caller,
                    Some(link),
                );
            }
        }
        if inside != outside {
            except(site.pods.clone(), inside.1, None);
        }
        listener.source_overrides.shrink_to_fit();
        listener.pool = self.pool(outside.0, plan).to_string();
        listener.mode = mode(outside.1);
        listener.masquerade_backends = self.opaque(outside.1).collect();
        widest
    }

    /// Whoever may send a PROXY header could otherwise have us dial from any address at all.
    fn may_keep_sources(&self) -> bool {
        self.site.privileges.has_rules() && self.rules.listener.accept_proxy_from.is_empty()
    }

    /// The endpoints whose reply to a caller's address would not find us.
    fn opaque(&self, source: Source) -> impl Iterator<Item = IpNet> {
        let listener = &self.rules.listener;
        let longest_silence = match self.protocol {
            Protocol::Tcp => listener.keepalive.unwrap_or(Duration::MAX),
            Protocol::Udp => listener.udp_idle_timeout,
        };
        let forgotten =
            (self.endpoints.on_the_host()).filter(move |_| longest_silence > LOOPED_LIFE / 2);
        let all = self.endpoints.outside_the_cluster().chain(forgotten);
        all.filter(move |_| source == Source::Caller)
            .map(IpNet::from)
    }

    fn pool(&self, scope: Scope, plan: &mut Plan) -> Name {
        let name = self.name(match scope {
            Scope::All => "",
            Scope::Local => "/local",
        });
        plan.parts
            .pools
            .entry(name.clone())
            .or_insert_with(|| Pool {
                backends: self.endpoints.backends(scope),
                affinity: self.service.affinity,
                untracked: self.site.privileges.has_rules(),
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

fn mode(source: Source) -> Mode {
    match source {
        Source::Caller => Mode::Transparent,
        Source::Node => Mode::Proxy,
    }
}
