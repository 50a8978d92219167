//! Works out which addresses a pool's backends stand for, and how each is probed.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ringway_config::keys::ScopedIp;
use ringway_config::schema::{Backend, Kind, Pool, Target};
use ringway_lb::Protocol;

use super::dns_watches::DnsWatches;
use crate::dns::Record;
use crate::health::{AgentQuestion, Endpoint, Probe};

/// One address that the pool should have.
pub(super) struct ResolvedBackend<'a> {
    pub(super) entry: &'a Backend,
    /// The entry's label; for a DNS name, followed by `/` and the address.
    pub(super) label: String,
    /// The backend's address. Port 0 means the port that the client connected to.
    pub(super) address: SocketAddr,
    pub(super) weight: u32,
    pub(super) backup: bool,
    /// The DNS name that has this address.
    pub(super) host: Option<Arc<str>>,
}

/// Expands a pool's entries with the current DNS answers. In SRV, every priority but the best is a
/// backup.
pub(super) fn backends<'a>(pool: &'a Pool, dns: &DnsWatches) -> Vec<ResolvedBackend<'a>> {
    let mut all = Vec::new();
    for entry in &pool.backends {
        let label = entry.label();
        let Backend { weight, backup, .. } = *entry;
        if let Some(address) = entry.address.fixed_address() {
            all.push(ResolvedBackend {
                entry,
                label,
                address,
                weight,
                backup,
                host: None,
            });
            continue;
        }
        let port = entry.address.port();
        let watch = dns.get(&entry.address);
        let mut records: Vec<_> = watch.iter().flat_map(|watch| &watch.records).collect();
        let priority = |record: &Record| record.service.map(|service| service.priority);
        records.sort_by_key(|record| priority(record));
        let best = records.first().and_then(|record| priority(record));
        all.extend(records.into_iter().map(|record| {
            let service = record.service;
            let port = service.map(|service| service.port).or(port);
            let address = record.address(port.unwrap_or(0));
            ResolvedBackend {
                entry,
                label: format!("{label}/{}", Target::from(address)),
                address,
                // An SRV target of weight 0 is chosen rarely, but is still chosen (RFC 2782).
                weight: service.map_or(weight, |service| service.weight.max(1).into()),
                backup: backup || priority(record) != best,
                host: Some(record.host.clone()),
            }
        }));
    }
    let mut labels = HashSet::new();
    all.retain(|resolved| labels.insert(resolved.label.clone()));
    all
}

impl ResolvedBackend<'_> {
    /// Returns the probe for this backend, or `None` without a check or a port to check.
    pub(super) fn probe(&self, pool: &Pool, mark: u32) -> Option<Probe> {
        let check = pool.health.clone()?;
        let socket_path = self.entry.address.socket_path();
        let own_port = match socket_path {
            Some(_) => Some(0),
            None => Some(self.address.port())
                .filter(|&port| port != 0)
                .or(check.traffic_port),
        };
        let port = self.entry.health_port.or(check.port.0).or(own_port);
        // A command may have no use for a port.
        let port = port.or((check.kind == Kind::Command).then_some(0))?;
        let ip = self.entry.health_address.or(check.address.0);
        let endpoint = self.endpoint(pool, ip, port, mark);
        // Only the backend's own port is known to expect what the pool's traffic has.
        let is_own = endpoint.socket_path.is_some()
            || Some(port) == own_port && endpoint.address.ip() == self.address.ip();
        let inherited = check.traffic_header.filter(|_| is_own);
        let pool_tls = pool.tls.as_ref().filter(|_| {
            if check.asks_for_tls() {
                return !check.has_own_trust();
            }
            is_own && check.tls.0.is_none() && check.kind.protocol() == Some(Protocol::Tcp)
        });
        Some(Probe {
            endpoint: Endpoint {
                header: check.send_proxy.0.unwrap_or(inherited),
                ..endpoint
            },
            name: self.host.clone(),
            tls: pool_tls.map_or(&check.trust, |tls| &tls.loaded).clone(),
            server_name: pool_tls.and_then(|tls| tls.server_name.0.clone()),
            starttls: match check.kind {
                Kind::Postgresql => pool_tls.is_none_or(|tls| tls.starttls),
                Kind::Tcp => is_own && pool_tls.is_some_and(|tls| tls.starttls),
                _ => false,
            },
            check,
        })
    }

    /// Returns the question for this backend's agent, if the pool has one.
    pub(super) fn agent_question(&self, pool: &Pool, mark: u32) -> Option<AgentQuestion> {
        let agent = pool.agent.clone()?;
        let endpoint = self.endpoint(pool, agent.address.0, agent.port, mark);
        Some(AgentQuestion { agent, endpoint })
    }

    /// Another port of a backend on a Unix socket is one of this host's. Port 0 is the socket.
    fn endpoint(&self, pool: &Pool, ip: Option<ScopedIp>, port: u16, mark: u32) -> Endpoint {
        let socket_path = self.entry.address.socket_path();
        let own_ip = socket_path.map_or(self.address.into(), |_| {
            IpAddr::V4(Ipv4Addr::LOCALHOST).into()
        });
        let address = ip.unwrap_or(own_ip).with_port(port);
        Endpoint {
            address,
            socket_path: socket_path.filter(|_| port == 0).cloned(),
            source: pool.source_for(address).map(Into::into),
            mark,
            header: None,
        }
    }
}
