//! Decides which VIPs each of our Services should have, without I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::AddressPool;
use ringway_config::text::{bare_ip, quote};

use super::objects::LbService;
use crate::objects::Id;
use crate::warning::{EventReason, Warning};

/// The VIPs that a leader, present or past, may be about to write to a Service's status, by
/// [`reservation_key`].
pub(super) type Reservations = BTreeMap<String, BTreeSet<IpAddr>>;

pub struct Allocator {
    pub pool: AddressPool,
    pub claim_classless: bool,
    pub defaults: Defaults,
}

/// The addresses that one Service should have.
pub(super) struct Allocation<'a> {
    pub(super) lb_service: &'a LbService,
    /// The VIPs, in the order of the Service's families.
    pub(super) addresses: Vec<IpAddr>,
    pub(super) warnings: Vec<Warning>,
}

/// Returns the Service's UID and `resourceVersion` as a key. A status write succeeds only on the
/// version that was read, so a reservation is void once the Service has a newer version.
pub(super) fn reservation_key(lb_service: &LbService) -> String {
    format!("{}@{}", lb_service.service.uid, lb_service.fields.version)
}

impl Allocator {
    /// Allocates for our Services, oldest first. `lb_services` must hold every Service of the
    /// cluster. An address in `node_addresses` is never newly given out.
    pub(super) fn allocate<'a>(
        &self,
        lb_services: &'a [LbService],
        reservations: &Reservations,
        node_addresses: &HashSet<IpAddr>,
    ) -> Vec<Allocation<'a>> {
        let is_ours = |lb_service: &&LbService| lb_service.fields.is_ours(self.claim_classless);
        let mut ours: Vec<&LbService> = lb_services.iter().filter(is_ours).collect();
        ours.sort_by_key(|lb_service| (lb_service.service.created, &lb_service.service.id));

        // An address that is being given up stays taken until a later list shows it free.
        let mut owners: HashMap<IpAddr, &Id> = HashMap::new();
        let statuses = ours
            .iter()
            .copied()
            .chain(lb_services)
            .flat_map(|lb_service| {
                lb_service
                    .fields
                    .addresses
                    .iter()
                    .map(move |ip| (ip, lb_service))
            });
        let others = lb_services.iter().flat_map(|lb_service| {
            let reserved = reservations
                .get(&reservation_key(lb_service))
                .into_iter()
                .flatten();
            reserved
                .chain(&lb_service.service.external_ips)
                .map(move |ip| (ip, lb_service))
        });
        for (&ip, lb_service) in statuses.chain(others) {
            owners.entry(ip).or_insert(&lb_service.service.id);
        }

        let requests = ours
            .iter()
            .filter_map(|lb_service| bare_ip(lb_service.fields.request.as_ref()?));
        let mut usage = PoolUsage {
            pool: &self.pool,
            owners,
            node_addresses,
            requested: requests.collect(),
        };
        ours.into_iter()
            .map(|lb_service| usage.allocate(lb_service, &self.defaults))
            .collect()
    }
}

/// Which addresses of the pool are in use, during one allocation.
struct PoolUsage<'a, 'b> {
    pool: &'b AddressPool,
    owners: HashMap<IpAddr, &'a Id>,
    node_addresses: &'b HashSet<IpAddr>,
    requested: HashSet<IpAddr>,
}

impl<'a> PoolUsage<'a, '_> {
    /// Allocates for one Service. A misconfigured Service gets no first address, but keeps an
    /// address that it already has.
    fn allocate(&mut self, lb_service: &'a LbService, defaults: &Defaults) -> Allocation<'a> {
        let LbService { service, fields } = lb_service;
        let is_kept = |ip: &IpAddr| self.pool.contains(*ip) && self.owners[ip] == &service.id;
        let kept: Vec<IpAddr> = fields.addresses.iter().copied().filter(is_kept).collect();
        let mut warnings = Vec::new();
        if kept.is_empty() {
            warnings.extend(lb_service.allocation_blocker(defaults));
        }
        let request = self.request(lb_service, &kept).unwrap_or_else(|warning| {
            warnings.push(warning);
            None
        });

        let may_grow = warnings.is_empty();
        let mut addresses = Vec::new();
        for is_ipv6 in service.cluster_ips.iter().map(IpAddr::is_ipv6) {
            let mut known = request.iter().filter(|_| may_grow).chain(&kept).copied();
            let found = match known.find(|ip| ip.is_ipv6() == is_ipv6) {
                Some(ip) => Ok(ip),
                None if may_grow => self.first_free(&service.id, is_ipv6),
                None => continue,
            };
            match found {
                Ok(ip) => {
                    self.owners.insert(ip, &service.id);
                    addresses.push(ip);
                }
                Err(warning) => warnings.push(warning),
            }
        }
        Allocation {
            lb_service,
            addresses,
            warnings,
        }
    }

    /// Validates the Service's `loadBalancerIP`.
    fn request(&self, lb_service: &LbService, kept: &[IpAddr]) -> Result<Option<IpAddr>, Warning> {
        let Some(text) = &lb_service.fields.request else {
            return Ok(None);
        };
        let refuse = |cause: &str| {
            let message = format!(
                "loadBalancerIP {} {cause}; ask for another, or remove it",
                quote(text)
            );
            Err(Warning::new(EventReason::AddressUnavailable, message))
        };
        let Some(ip) = bare_ip(text) else {
            return refuse("is not an IP address");
        };
        let service = &lb_service.service;
        let has_family = |own: &IpAddr| own.is_ipv6() == ip.is_ipv6();
        match self.owners.get(&ip) {
            _ if !self.pool.contains(ip) => refuse("is outside the address pool"),
            _ if !service.cluster_ips.iter().any(has_family) => {
                refuse("is of a family that the Service does not have")
            }
            Some(&owner) if *owner != service.id => {
                refuse(&format!("belongs to the Service {owner}"))
            }
            _ if self.node_addresses.contains(&ip) && !kept.contains(&ip) => {
                refuse("belongs to a Node")
            }
            _ => Ok(Some(ip)),
        }
    }

    fn first_free(&self, service: &Id, is_ipv6: bool) -> Result<IpAddr, Warning> {
        let is_free = |ip: &IpAddr| {
            self.owners.get(ip).is_none_or(|&owner| owner == service)
                && !self.requested.contains(ip)
                && !self.node_addresses.contains(ip)
        };
        self.pool.addresses(is_ipv6).find(is_free).ok_or_else(|| {
            let family = if is_ipv6 { "IPv6" } else { "IPv4" };
            let message = match self.pool.addresses(is_ipv6).next() {
                Some(_) => format!("the address pool is full: it has no free {family} address; free one, or widen --address-pool"),
                None => format!("the address pool has no {family} address; add some to --address-pool"),
            };
            Warning::new(EventReason::AddressPoolExhausted, message)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use ringway_config::keys::{Origin, Value};
    use ringway_config::load::Overrides;

    /// Services as `(name, request, address)`, where a number is the last byte and 0 is none.
    fn allocate(services: &[(&str, u8, u8)], reserved: &[(&str, u8)]) -> Vec<String> {
        let ip = |last: u8| (last > 0).then(|| IpAddr::from([192, 0, 2, last]));
        let lb_service = |&(name, request, address): &(&str, u8, u8)| {
            let object = json!({
                "metadata": {"name": name, "uid": name, "resourceVersion": "7"},
                "spec": {
                    "type": "LoadBalancer", "clusterIPs": ["10.96.0.9"], "ports": [{"port": 80}],
                    "loadBalancerIP": ip(request),
                },
                "status": {"loadBalancer": {"ingress": Vec::from_iter(ip(address).map(|ip| json!({"ip": ip})))}},
            });
            from_value(object).unwrap()
        };
        let lb_services: Vec<LbService> = services.iter().map(lb_service).collect();
        let reservations = reserved
            .iter()
            .map(|&(key, last)| (key.to_owned(), ip(last).into_iter().collect()));
        let allocator = Allocator {
            pool: AddressPool::parse(&Value::new("192.0.2.1-192.0.2.3", Origin::Default)).unwrap(),
            claim_classless: true,
            defaults: Defaults::new(&Overrides::default()).unwrap(),
        };
        let describe = |allocation: &Allocation<'_>| {
            let addresses = allocation
                .addresses
                .iter()
                .map(|ip| ip.to_string().replace("192.0.2.", ""));
            let reasons = allocation
                .warnings
                .iter()
                .map(|warning| format!("{:?}", warning.reason));
            addresses.chain(reasons).collect::<Vec<_>>().join(" ")
        };
        let allocations =
            allocator.allocate(&lb_services, &reservations.collect(), &HashSet::new());
        allocations.iter().map(describe).collect()
    }

    #[test]
    fn statuses_and_requests_come_before_older_services() {
        let services = [("a", 0, 0), ("b", 0, 0), ("c", 0, 1), ("d", 2, 0)];
        assert_eq!(
            allocate(&services, &[]),
            ["3", "AddressPoolExhausted", "1", "2"]
        );
    }

    #[test]
    fn another_writers_reservation_holds_until_its_service_changes() {
        let services = [("a", 0, 0), ("b", 0, 0)];
        assert_eq!(allocate(&services, &[("b@7", 1)]), ["2", "1"]);
        assert_eq!(allocate(&services, &[("b@6", 1)]), ["1", "2"]);
    }

    #[test]
    fn a_bad_request_costs_no_address_and_a_left_one_is_not_reused_at_once() {
        let services = [("a", 9, 1), ("b", 3, 2), ("c", 2, 0)];
        assert_eq!(
            allocate(&services, &[]),
            ["1 AddressUnavailable", "3", "AddressUnavailable"]
        );
    }

    #[test]
    fn a_copied_or_foreign_address_is_replaced() {
        assert_eq!(
            allocate(&[("a", 0, 1), ("b", 0, 1), ("c", 0, 9)], &[]),
            ["1", "2", "3"]
        );
    }
}
