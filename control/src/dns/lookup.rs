//! Puts one name's backends together from the answers that the C library has given so far.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::rr::{RData, RecordType};
use tokio::sync::Notify;
use tracing::warn;

use super::calls::Calls;
use super::sources::{Source, Sources};
use super::system::{Address, GetAddrInfo, LookupError, ReadSources, RecordSet, Search};
use super::{MAX_RECORDS, MAX_RETRY_DELAY, MAX_TTL, Query, Record, Service};

/// The TTL given to an answer that has none, such as one from `/etc/hosts`.
const DEFAULT_TTL: Duration = Duration::from_secs(5);

pub(super) struct Answer<T> {
    pub(super) records: Vec<T>,
    pub(super) ttl: Duration,
}

/// The calls that are made to resolve one name.
pub(super) struct Lookup {
    sources: Calls<ReadSources>,
    hosts: Calls<GetAddrInfo>,
    searches: Calls<Search>,
    /// SRV targets whose failure has been logged.
    failing_targets: HashSet<Arc<str>>,
}

/// What DNS says of a host's A records, and of its AAAA records.
type Families = [Result<Arc<RecordSet>, LookupError>; 2];

impl Lookup {
    /// `progress` is notified whenever [`Self::resolve`] may have more to tell.
    pub(super) fn new(progress: &Arc<Notify>) -> Self {
        Self {
            sources: Calls::new(progress.clone()),
            hosts: Calls::new(progress.clone()),
            searches: Calls::new(progress.clone()),
            failing_targets: HashSet::new(),
        }
    }

    /// Builds the answer from the replies so far, without waiting. If some look-ups have failed or
    /// not ended, their part is taken from `known`, the last good answer.
    pub(super) fn resolve(
        &mut self,
        query: &Query,
        known: &[Record],
    ) -> Result<Answer<Record>, LookupError> {
        let sources = self.sources.get(ReadSources)?;
        match query {
            Query::Srv(name) => self.resolve_srv(&sources, name, known),
            Query::Host(host) => {
                let known: Vec<_> = known.iter().map(address_of).collect();
                let answer = self.resolve_host(&sources, host, &known)?;
                Ok(Answer {
                    records: records(host, &answer.records, &[None]).collect(),
                    ttl: answer.ttl,
                })
            }
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.sources.is_waiting() || self.hosts.is_waiting() || self.searches.is_waiting()
    }

    pub(super) fn questions(&self) -> usize {
        self.hosts.len() + self.searches.len()
    }

    /// See [`Calls::end_round`].
    pub(super) fn end_round(&mut self, restart: bool) {
        self.sources.end_round(restart);
        self.hosts.end_round(restart);
        self.searches.end_round(restart);
    }

    fn resolve_srv(
        &mut self,
        sources: &Sources,
        name: &Arc<str>,
        known: &[Record],
    ) -> Result<Answer<Record>, LookupError> {
        let set = self.search(name, RecordType::SRV)?;
        let mut known_by_host: HashMap<&str, HashSet<Address>> = HashMap::new();
        for record in known {
            let addresses = known_by_host.entry(&record.host).or_default();
            addresses.insert(address_of(record));
        }
        let failed_before = std::mem::take(&mut self.failing_targets);
        let mut all = Answer {
            records: Vec::new(),
            ttl: set.ttl,
        };
        for (host, services) in targets(&set) {
            let known = Vec::from_iter(known_by_host.remove(&*host).unwrap_or_default());
            // A final dot bypasses the search list, but matches no line of `/etc/hosts`.
            let bare = host.trim_end_matches('.');
            let asked = if sources.lists(bare) { bare } else { &host };
            let part = self.resolve_host(sources, &asked.into(), &known);
            let part = part.unwrap_or_else(|reason| {
                let was_logged = failed_before.contains(&host);
                let has_failed = reason != LookupError::Pending;
                if has_failed && !was_logged {
                    warn!(name = &**name, host = &*host, %reason, "SRV target does not resolve");
                }
                if has_failed || was_logged {
                    self.failing_targets.insert(host.clone());
                }
                Answer {
                    records: known,
                    ttl: MAX_RETRY_DELAY,
                }
            });
            let room = MAX_RECORDS + 1 - all.records.len();
            let found = records(&host, &part.records, &services);
            all.records.extend(found.take(room));
            all.ttl = all.ttl.min(part.ttl);
        }
        if all.records.is_empty() {
            return Err(LookupError::NoTarget);
        }
        Ok(all)
    }

    fn resolve_host(
        &mut self,
        sources: &Sources,
        host: &Arc<str>,
        known: &[Address],
    ) -> Result<Answer<Address>, LookupError> {
        let mut answer = match sources.of(host) {
            // RFC 6761 lets `localhost` resolve on a host that has no line for it.
            _ if is_localhost(host) && !sources.lists(host) => Answer {
                records: vec![IpAddr::from(Ipv4Addr::LOCALHOST).into()],
                ttl: DEFAULT_TTL,
            },
            Source::Dns => self.ask_dns(host, known)?,
            source => self.ask_getaddrinfo(host, source, known)?,
        };
        answer.records.retain(|found| !found.ip.is_unspecified());
        if answer.records.is_empty() {
            return Err(LookupError::NoRecords);
        }
        drop_unusable_family(&mut answer.records);
        Ok(answer)
    }

    /// Resolves `host` with the A and AAAA queries that `getaddrinfo` would make. Making them here
    /// yields the TTL without further queries.
    fn ask_dns(
        &mut self,
        host: &Arc<str>,
        known: &[Address],
    ) -> Result<Answer<Address>, LookupError> {
        let families = self.both_families(host);
        let needs_getaddrinfo = match &families {
            // A and AAAA were found under different search domains. Only the first domain counts.
            [Ok(v4), Ok(v6)] => v4.full_name != v6.full_name,
            [Err(LookupError::Malformed), _] | [_, Err(LookupError::Malformed)] => true,
            [Err(LookupError::NoRecords), Err(error)] | [Err(error), Err(_)] => {
                return Err(error.clone());
            }
            _ => false,
        };
        if needs_getaddrinfo {
            return self.ask_getaddrinfo(host, Source::Any, known);
        }
        let addresses = families.iter().flatten().flat_map(|set| set.addresses());
        Ok(complete(addresses.collect(), &families, known))
    }

    /// Resolves `host` through every name service. If DNS may have answered, asks it for the TTL.
    fn ask_getaddrinfo(
        &mut self,
        host: &Arc<str>,
        source: Source,
        known: &[Address],
    ) -> Result<Answer<Address>, LookupError> {
        let addresses = self.hosts.get(GetAddrInfo {
            host: host.clone(),
            is_in_hosts_file: source == Source::HostsFile,
        })?;
        let mut ttl = DEFAULT_TTL;
        if source == Source::Any {
            let families = self.both_families(host);
            let found: HashSet<_> = addresses.iter().collect();
            for set in families.iter().flatten() {
                // An address that is in both answers shows that `getaddrinfo` used DNS.
                if set.addresses().any(|address| found.contains(&address)) {
                    return Ok(complete(addresses.to_vec(), &families, known));
                }
                ttl = ttl.min(set.ttl);
            }
        }
        Ok(Answer {
            records: addresses.to_vec(),
            ttl,
        })
    }

    fn both_families(&mut self, host: &Arc<str>) -> Families {
        [RecordType::A, RecordType::AAAA].map(|record_type| self.search(host, record_type))
    }

    fn search(
        &mut self,
        name: &Arc<str>,
        record_type: RecordType,
    ) -> Result<Arc<RecordSet>, LookupError> {
        let name = name.clone();
        self.searches.get(Search { name, record_type })
    }
}

/// Makes an answer from addresses that came from DNS, with their TTL. If the A or the AAAA query
/// failed, the `known` addresses of that family are kept.
fn complete(mut records: Vec<Address>, families: &Families, known: &[Address]) -> Answer<Address> {
    let mut ttl = MAX_TTL;
    for (is_ipv4, family) in [true, false].into_iter().zip(families) {
        let is_of_family = |address: &&Address| address.ip.is_ipv4() == is_ipv4;
        match family {
            Ok(set) => ttl = ttl.min(set.ttl),
            Err(LookupError::NoRecords) => {}
            Err(_) => {
                if !records.iter().any(|address| is_of_family(&address)) {
                    records.extend(known.iter().filter(is_of_family));
                }
                if records.iter().any(|address| is_of_family(&address)) {
                    ttl = ttl.min(MAX_RETRY_DELAY);
                }
            }
        }
    }
    Answer { records, ttl }
}

/// Groups SRV records by target. The targets are sorted, so that the same ones are left out each
/// time if there are too many.
fn targets(set: &RecordSet) -> BTreeMap<Arc<str>, Vec<Option<Service>>> {
    let mut targets = BTreeMap::<_, Vec<_>>::new();
    for data in set.records.iter().take(MAX_RECORDS) {
        if let RData::SRV(srv) = data
            && !srv.target.is_root()
            && srv.port != 0
        {
            let host = srv.target.to_lowercase().to_ascii().into();
            targets.entry(host).or_default().push(Some(Service {
                port: srv.port,
                priority: srv.priority,
                weight: srv.weight,
            }));
        }
    }
    targets
}

fn is_localhost(host: &str) -> bool {
    host.trim_end_matches('.').eq_ignore_ascii_case("localhost")
}

/// Reduces a dual-stack answer to one family if this host cannot reach the other. It also drops the
/// `::1` of `localhost`, where few services listen.
fn drop_unusable_family(addresses: &mut Vec<Address>) {
    let (v4, v6): (Vec<Address>, Vec<_>) = addresses.iter().partition(|one| one.ip.is_ipv4());
    if v4.is_empty() || v6.is_empty() {
        return;
    }
    if addresses.iter().all(|one| one.ip.is_loopback()) || !v6.iter().any(Address::is_routed) {
        *addresses = v4;
    } else if !v4.iter().any(Address::is_routed) {
        *addresses = v6;
    }
}

fn address_of(record: &Record) -> Address {
    Address {
        ip: record.ip,
        zone: record.zone,
    }
}

/// Makes a record for each pair of an address and a service.
fn records(
    host: &Arc<str>,
    addresses: &[Address],
    services: &[Option<Service>],
) -> impl Iterator<Item = Record> {
    let mut addresses = addresses.to_vec();
    addresses.sort_by_key(|address| (address.ip, address.zone));
    addresses.dedup();
    let of = move |Address { ip, zone }| {
        services.iter().map(move |&service| Record {
            ip,
            zone,
            host: host.clone(),
            service,
        })
    };
    // One record over the limit tells the caller that some are left out.
    addresses.into_iter().flat_map(of).take(MAX_RECORDS + 1)
}
