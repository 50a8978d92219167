//! Decides which VIPs each of our Services should have, without I/O.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use ringway_config::schema::{AddressPool, AddressPools};
use ringway_config::text::quote;

use super::objects::LbService;
use super::ownership::Owner;
use super::path::Policy;
use crate::objects::Id;
use crate::warning::{EventReason, Warning};

/// The VIPs that a leader, present or past, may be about to write to a Service's status, by
/// [`reservation_key`].
pub(super) type Reservations = BTreeMap<String, BTreeSet<IpAddr>>;

pub(super) struct Allocator<'a> {
    pub(super) policy: &'a Policy,
    pub(super) owner: &'a Owner<'a>,
    /// These are never newly given out.
    pub(super) node_addresses: &'a HashSet<IpAddr>,
}

/// The addresses that one Service should have.
pub(super) struct Allocation<'a> {
    pub(super) lb_service: &'a LbService,
    /// The VIPs, or `None` if the status is another load balancer's to write.
    pub(super) addresses: Option<Vec<IpAddr>>,
    /// Each address of the status that it loses, with the cause.
    pub(super) losses: Vec<String>,
    pub(super) warnings: Vec<Warning>,
    /// Whether another edge may be about to give what we cannot, which would void the warnings.
    pub(super) may_suit_another: bool,
}

/// Returns the Service's UID and `resourceVersion` as a key. A status write succeeds only on the
/// version that was read, so a reservation is void once the Service has a newer version.
pub(super) fn reservation_key(lb_service: &LbService) -> String {
    format!("{}@{}", lb_service.service.uid, lb_service.fields.version)
}

impl Allocator<'_> {
    /// Allocates for the Services of our class. `lb_services` must hold every Service of the cluster.
    pub(super) fn allocate<'a>(
        &self,
        lb_services: &'a [LbService],
        reservations: &Reservations,
    ) -> Vec<Allocation<'a>> {
        let settings = &self.policy.settings;
        let of_class = lb_services.iter().filter(|it| it.fields.is_ours(settings));
        let is_ours =
            |it: &&LbService| self.owner.manages(&it.fields) || self.owner.is_asked_for(&it.fields);
        let (mut ours, foreign): (Vec<_>, Vec<_>) = of_class.partition(is_ours);
        // Of two Services that may no longer share an address, the one that was edited loses it.
        ours.sort_by_key(|it| (it.fields.revision(), it.service.created, &it.service.id));

        let requests = ours.iter().flat_map(|it| pins(it));
        let mut usage = PoolUsage {
            allocator: self,
            pools: &settings.address_pools,
            users: BTreeMap::new(),
            requested: requests.copied().collect(),
            leaving: HashSet::new(),
        };
        let mut all = Vec::from_iter(ours.into_iter().map(|it| usage.keep(it)));
        // An address that is being given up stays taken until a later list shows it free.
        for lb_service in lb_services {
            let reserved = reservations.get(&reservation_key(lb_service));
            let others = reserved.into_iter().flatten();
            let others = others.chain(&lb_service.service.external_ips);
            for &ip in lb_service.fields.addresses.iter().chain(others) {
                usage.add(ip, lb_service);
            }
        }
        let movers = usage.movers(&all);
        // Requests for an address come first, then those for a pool, then the free choices.
        let mut order = Vec::from_iter(&mut all);
        order.sort_by_key(|allocation| {
            let LbService { service, fields } = allocation.lb_service;
            let is_pinned = !pins(allocation.lb_service).is_empty();
            (
                !is_pinned,
                fields.request.pool.is_none(),
                service.created,
                &service.id,
            )
        });
        for allocation in order {
            let LbService { service, fields } = allocation.lb_service;
            let before = allocation.addresses.clone();
            usage.complete(allocation, movers.contains(&service.id));
            let is_unchanged = allocation.addresses == before;
            // A Service stays with another load balancer until we have an address for it.
            if is_unchanged && !self.owner.manages(fields) {
                allocation.addresses = None;
                allocation.losses.clear();
            }
            let is_exhausted = |it: &Warning| it.reason == EventReason::AddressPoolExhausted;
            allocation.may_suit_another = self.asks_beyond_pools(allocation.lb_service)
                || is_unchanged && allocation.warnings.iter().any(is_exhausted);
        }
        all.extend(foreign.into_iter().map(|it| self.leave_alone(it)));
        all
    }

    fn asks_beyond_pools(&self, lb_service: &LbService) -> bool {
        let pools = self.owner.pools;
        let asked = lb_service.fields.request.pool.as_ref();
        pins(lb_service).iter().any(|&ip| !pools.contains(ip))
            || asked.is_some_and(|(_, name)| pools.iter().all(|(known, _)| known != name))
    }

    fn leave_alone<'a>(&self, lb_service: &'a LbService) -> Allocation<'a> {
        Allocation {
            lb_service,
            addresses: None,
            losses: Vec::new(),
            warnings: self.owner.unserved(&lb_service.fields),
            may_suit_another: false,
        }
    }
}

/// Which addresses are in use, during one allocation.
#[derive(Clone)]
struct PoolUsage<'a, 'b> {
    allocator: &'b Allocator<'b>,
    pools: &'b AddressPools,
    users: BTreeMap<IpAddr, Vec<&'a LbService>>,
    requested: HashSet<IpAddr>,
    /// The Services that are taken to have left the addresses that they are not pinned to.
    leaving: HashSet<&'a Id>,
}

type NamedPool<'a> = (&'a str, &'a AddressPool);

impl<'a, 'b> PoolUsage<'a, 'b> {
    /// Starts an allocation with the addresses of the status that the Service may go on using.
    fn keep(&mut self, lb_service: &'a LbService) -> Allocation<'a> {
        let mut kept: Vec<IpAddr> = Vec::new();
        let mut losses = Vec::new();
        for &ip in &lb_service.fields.addresses {
            let cause = if !self.pools.contains(ip) {
                let is_ours = self.allocator.owner.manages(&lb_service.fields);
                Some(
                    if is_ours {
                        "is no longer in an address pool"
                    } else {
                        "is not what the Service asks for"
                    }
                    .to_owned(),
                )
            } else if !has_family(&lb_service.service.cluster_ips, ip) || has_family(&kept, ip) {
                Some("is one more than the Service has families for".to_owned())
            } else {
                self.conflict(ip, lb_service)
            };
            match cause {
                Some(cause) => losses.push(format!("{ip} {cause}")),
                None => {
                    self.add(ip, lb_service);
                    kept.push(ip);
                }
            }
        }
        Allocation {
            lb_service,
            addresses: Some(kept),
            losses,
            warnings: Vec::new(),
            may_suit_another: false,
        }
    }

    /// Finds the Services that can all have their pinned addresses once they have left their old
    /// ones, as when two swap.
    fn movers(&self, all: &[Allocation<'a>]) -> HashSet<&'a Id> {
        let kept = |it: &Allocation<'_>| it.addresses.clone().unwrap_or_default();
        let is_moving =
            |it: &&Allocation<'a>| kept(it).iter().any(|&ip| is_pinned_away(it.lb_service, ip));
        let mut movers = Vec::from_iter(all.iter().filter(is_moving));
        if movers.is_empty() {
            return HashSet::new();
        }
        let mut trial = self.clone();
        for Allocation { lb_service, .. } in all {
            for &ip in pins(lb_service) {
                trial.add(ip, lb_service);
            }
        }
        loop {
            trial.leaving = movers.iter().map(|it| &it.lb_service.service.id).collect();
            movers.retain(|it| trial.requests(it.lb_service, &kept(it)).is_ok());
            if movers.len() == trial.leaving.len() {
                return trial.leaving;
            }
        }
    }

    /// Gives a Service the addresses that it lacks or asks for. If that cannot be done, it keeps
    /// those that it has, unless it is one of the [`movers`](Self::movers) and in another's way.
    fn complete(&mut self, allocation: &mut Allocation<'a>, is_mover: bool) {
        let lb_service = allocation.lb_service;
        let kept = allocation.addresses.get_or_insert_default();
        let mut chosen = match self.requests(lb_service, kept) {
            Ok((pinned, pool)) => {
                self.choose(lb_service, pinned, pool, kept, &mut allocation.warnings)
            }
            // It gets its new address in a later round, so that no two statuses have the same.
            Err(_) if is_mover => {
                let is_wanted = |&mut ip: &mut IpAddr| {
                    is_pinned_away(lb_service, ip) && self.requested.contains(&ip)
                };
                let loss = |ip| {
                    format!(
                        "{ip} makes way, so that each Service gets the address that it asks for"
                    )
                };
                return allocation
                    .losses
                    .extend(kept.extract_if(.., is_wanted).map(loss));
            }
            Err(warning) => return allocation.warnings.push(warning),
        };
        for &ip in &*kept {
            if !has_family(&chosen, ip) {
                chosen.push(ip);
            } else if !chosen.contains(&ip) {
                let cause = "is not what the Service asks for, or its pool is kept for others";
                allocation.losses.push(format!("{ip} {cause}"));
            }
        }
        for &ip in &chosen {
            self.add(ip, lb_service);
        }
        // The status keeps its order, which need not be that of the Service's families.
        if chosen.iter().any(|ip| !kept.contains(ip)) {
            let families = &lb_service.service.cluster_ips;
            chosen.sort_by_key(|ip| families.iter().position(|it| it.is_ipv6() == ip.is_ipv6()));
            *kept = chosen;
        }
    }

    /// Validates the addresses and the pool that the Service asks for.
    fn requests(
        &self,
        lb_service: &LbService,
        kept: &[IpAddr],
    ) -> Result<(Vec<IpAddr>, Option<NamedPool<'b>>), Warning> {
        let policy = self.allocator.policy;
        if kept.is_empty()
            && !policy.leaves_to_nodes(&lb_service.service, &lb_service.fields)
            && let Some(blocker) = lb_service.allocation_blocker(&policy.defaults)
        {
            return Err(blocker);
        }
        let request = &lb_service.fields.request;
        let refuse = |source: &str, cause: &str| {
            let message = format!("{source} {cause}; ask for another, or remove it");
            Warning::new(EventReason::AddressUnavailable, message)
        };
        let find_pool = |(source, name): &(String, String)| {
            let cause = match self.pools.iter().find(|(known, _)| known == name) {
                Some(found) if admits(found.1, lb_service) => return Ok(found),
                Some(_) => "is kept for other namespaces or labels",
                None => "names no address pool",
            };
            Err(refuse(source, &format!("{} {cause}", quote(name))))
        };
        let pool = request.pool.as_ref().map(find_pool).transpose()?;
        let source = &request.addresses_source;
        let pinned = request
            .addresses
            .clone()
            .map_err(|it| refuse(source, &it))?;
        for &ip in &pinned {
            if let Some(cause) = self.obstacle(ip, lb_service, pool, kept.contains(&ip)) {
                return Err(refuse(source, &format!("\"{ip}\" {cause}")));
            }
        }
        Ok((pinned, pool))
    }

    /// Says why a Service cannot be pinned to an address, if it cannot.
    fn obstacle(
        &self,
        ip: IpAddr,
        lb_service: &LbService,
        asked: Option<NamedPool<'_>>,
        has_it: bool,
    ) -> Option<String> {
        let found = self.pools.pool_of(ip);
        let Some((name, pool)) = found.filter(|(_, it)| has_it || it.addresses.offers(ip)) else {
            return Some("is outside the address pools".to_owned());
        };
        if !has_family(&lb_service.service.cluster_ips, ip) {
            Some("is of a family that the Service does not have".to_owned())
        } else if let Some((asked, _)) = asked.filter(|&(asked, _)| asked != name) {
            Some(format!(
                "is not in the pool {}, which it also asks for",
                quote(asked)
            ))
        } else if !admits(pool, lb_service) {
            let name = quote(name);
            Some(format!(
                "is in the pool {name}, which is kept for other namespaces or labels"
            ))
        } else if has_it {
            None
        } else if self.allocator.node_addresses.contains(&ip) {
            Some("belongs to a Node".to_owned())
        } else {
            self.conflict(ip, lb_service)
        }
    }

    /// Chooses an address of each family: the pinned one, a kept one that still suits, or a new one.
    fn choose(
        &self,
        lb_service: &LbService,
        mut chosen: Vec<IpAddr>,
        asked: Option<NamedPool<'b>>,
        kept: &[IpAddr],
        warnings: &mut Vec<Warning>,
    ) -> Vec<IpAddr> {
        for &ip in kept {
            if !has_family(&chosen, ip) && self.obstacle(ip, lb_service, asked, true).is_none() {
                chosen.push(ip);
            }
        }
        let families = lb_service.service.cluster_ips.iter().copied();
        let missing = families.filter(|&it| !has_family(&chosen, it));
        let missing = Vec::from_iter(missing.map(|it| it.is_ipv6()));
        for &is_ipv6 in &missing {
            let mut pools = asked.map_or_else(|| self.automatic_pools(lb_service), |it| vec![it]);
            let is_optional = lb_service.fields.request.prefers_dual_stack;
            // Both addresses come from one pool where they can, as MetalLB insists.
            match chosen.first().and_then(|&ip| self.pools.pool_of(ip)) {
                Some(own) if is_optional => pools = vec![own],
                Some(own) => pools.insert(0, own),
                None => pools.sort_by_cached_key(|pool| {
                    let lacks =
                        |&is_ipv6: &bool| self.find(lb_service, &[*pool], is_ipv6).is_none();
                    missing.len() > 1 && missing.iter().any(lacks)
                }),
            }
            let offers = |pool: &NamedPool<'_>| pool.1.addresses.usable(is_ipv6).next().is_some();
            match self.find(lb_service, &pools, is_ipv6) {
                Some(ip) => chosen.push(ip),
                None if pools.iter().any(offers) => warnings.push(exhausted(is_ipv6, true)),
                None if is_optional && (!chosen.is_empty() || missing.last() != Some(&is_ipv6)) => {
                }
                None => warnings.push(exhausted(is_ipv6, false)),
            }
        }
        chosen
    }

    /// Lists the pools that serve a Service unasked. Those with a priority come first, and then
    /// those that are kept for some Services.
    fn automatic_pools(&self, lb_service: &LbService) -> Vec<NamedPool<'b>> {
        let suits = |(_, pool): &NamedPool<'_>| pool.auto_assign && admits(pool, lb_service);
        let mut pools = Vec::from_iter(self.pools.iter().filter(suits));
        pools.sort_by_key(|(_, pool)| {
            (
                pool.priority.is_none(),
                pool.priority,
                !pool.is_restricted(),
            )
        });
        pools
    }

    /// Finds an address that the Service can share, or else the first free one.
    fn find(
        &self,
        lb_service: &LbService,
        pools: &[NamedPool<'_>],
        is_ipv6: bool,
    ) -> Option<IpAddr> {
        let is_open = |ip: &IpAddr| {
            self.conflict(*ip, lb_service).is_none() && !self.allocator.node_addresses.contains(ip)
        };
        let is_offered = |&ip: &IpAddr| {
            ip.is_ipv6() == is_ipv6 && pools.iter().any(|(_, pool)| pool.addresses.offers(ip))
        };
        let may_share = lb_service.fields.request.sharing_key.is_some();
        let used = self.users.keys().copied().take_while(|_| may_share);
        let all = pools.iter().flat_map(|it| it.1.addresses.usable(is_ipv6));
        let unrequested = all.filter(|ip| !self.requested.contains(ip));
        used.filter(is_offered).chain(unrequested).find(is_open)
    }

    /// Says why a Service cannot join the users of an address, if it cannot.
    fn conflict(&self, ip: IpAddr, LbService { service, fields }: &LbService) -> Option<String> {
        let users = self.users.get(&ip)?.iter();
        users
            .filter(|it| it.service.id != service.id)
            .filter(|it| !(self.leaving.contains(&it.service.id) && is_pinned_away(it, ip)))
            .find_map(|user| {
                let (ours, theirs) = (&fields.request, &user.fields.request);
                let clash = service.ports.iter().find(|port| {
                    let mut others = user.service.ports.iter();
                    others.any(|it| (it.protocol, it.number) == (port.protocol, port.number))
                });
                let is_peer = user.fields.is_ours(&self.allocator.policy.settings);
                let detail = if ours.sharing_key.is_none() || !is_peer {
                    String::new()
                } else if ours.sharing_key != theirs.sharing_key {
                    ", which lacks the same allow-shared-ip".to_owned()
                } else if ours.local_selector != theirs.local_selector {
                    ", and with externalTrafficPolicy: Local both need that and one selector"
                        .to_owned()
                } else {
                    format!(", which has {} too", clash?)
                };
                Some(format!(
                    "belongs to the Service {}{detail}",
                    user.service.id
                ))
            })
    }

    fn add(&mut self, ip: IpAddr, lb_service: &'a LbService) {
        let users = self.users.entry(ip).or_default();
        if !users.iter().any(|user| std::ptr::eq(*user, lb_service)) {
            users.push(lb_service);
        }
    }
}

fn admits(pool: &AddressPool, LbService { service, fields }: &LbService) -> bool {
    pool.admits(service.id.parts().0, &fields.request.labels)
}

fn pins(lb_service: &LbService) -> &[IpAddr] {
    lb_service.fields.request.pins()
}

/// Whether the Service is pinned to another address of this one's family.
fn is_pinned_away(lb_service: &LbService, ip: IpAddr) -> bool {
    has_family(pins(lb_service), ip) && !pins(lb_service).contains(&ip)
}

fn has_family(addresses: &[IpAddr], ip: IpAddr) -> bool {
    addresses.iter().any(|it| it.is_ipv6() == ip.is_ipv6())
}

fn exhausted(is_ipv6: bool, is_full: bool) -> Warning {
    let family = if is_ipv6 { "IPv6" } else { "IPv4" };
    let message = if is_full {
        format!(
            "each address pool that it may use is full: none has a free {family} address; free one, or widen a pool"
        )
    } else {
        format!(
            "no address pool that it may use has an {family} address; add some to --address-pool or to a named pool"
        )
    };
    Warning::new(EventReason::AddressPoolExhausted, message)
}
