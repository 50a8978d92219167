//! The questions that we put to the C library. Each one blocks until it has its answer.

use std::ffi::CString;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use dns_lookup::{AddrInfoHints, LookupErrorKind, getaddrinfo};
use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, RecordType};
use rustix::io::Errno;

use super::sources::Sources;
use super::sys::{self, SearchError};
use super::{has_route, socket_address};

#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub(super) enum LookupError {
    #[error("no such name")]
    NoRecords,
    #[error("no SRV target has an address")]
    NoTarget,
    #[error("the look-up has not ended")]
    Pending,
    #[error("the DNS server does not answer")]
    Timeout,
    #[error("the DNS server does not answer, or answers with an error")]
    Temporary,
    #[error("/etc/resolv.conf names no nameserver, and none answers on this host; add one")]
    NoServer,
    #[error("the DNS server answers with an error: {0}")]
    Response(ResponseCode),
    #[error("the DNS server's answer is malformed")]
    Malformed,
    #[error("{0}")]
    Other(String),
}

/// A blocking call into the C library. Equal questions share one call within a round.
pub(super) trait Question: Clone + Eq + std::hash::Hash + Send + Sync + 'static {
    type Answer: Clone + Send + 'static;

    /// How many DNS queries the call may have in flight.
    fn queries(&self) -> u32;

    fn ask(&self) -> Result<Self::Answer, LookupError>;
}

/// Reads the host's current name service (NSS) configuration.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) struct ReadSources;

impl Question for ReadSources {
    type Answer = Arc<Sources>;

    fn queries(&self) -> u32 {
        0
    }

    fn ask(&self) -> Result<Self::Answer, LookupError> {
        Ok(Sources::current())
    }
}

/// Asks every name service for a host's addresses, as `getent ahosts` does.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) struct GetAddrInfo {
    pub(super) host: Arc<str>,
    pub(super) is_in_hosts_file: bool,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Address {
    pub(super) ip: IpAddr,
    /// The interface index of a link-local address, or 0.
    pub(super) zone: u32,
}

impl Address {
    pub(super) fn is_routed(&self) -> bool {
        const ANY_PORT: u16 = 9;
        has_route(socket_address(self.ip, self.zone, ANY_PORT))
    }
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        SocketAddr::new(ip, 0).into()
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let zone = match address {
            SocketAddr::V6(address) if address.ip().is_unicast_link_local() => address.scope_id(),
            _ => 0,
        };
        let ip = address.ip().to_canonical();
        Self { ip, zone }
    }
}

impl Question for GetAddrInfo {
    type Answer = Arc<[Address]>;

    fn queries(&self) -> u32 {
        if self.is_in_hosts_file { 0 } else { 2 }
    }

    fn ask(&self) -> Result<Self::Answer, LookupError> {
        let all = self.call(0)?;
        if self.is_in_hosts_file || all.iter().any(Address::is_routed) {
            return Ok(all);
        }
        // With `AI_ADDRCONFIG`, as in `getent`, the search continues until it finds an address
        // family that this host has. We try without the flag first, because it does not count
        // loopback addresses as configured.
        Ok(self.call(libc::AI_ADDRCONFIG).unwrap_or(all))
    }
}

impl GetAddrInfo {
    fn call(&self, flags: i32) -> Result<Arc<[Address]>, LookupError> {
        let hints = AddrInfoHints {
            flags,
            socktype: libc::SOCK_STREAM,
            ..AddrInfoHints::default()
        };
        let entries = getaddrinfo(Some(&self.host), None, Some(hints));
        let entries = entries.map_err(|error| match error.kind() {
            LookupErrorKind::NoName | LookupErrorKind::NoData => LookupError::NoRecords,
            LookupErrorKind::Again => unless_no_server(LookupError::Temporary),
            _ => LookupError::Other(error.to_string()),
        })?;
        let entries = entries.filter_map(Result::ok);
        Ok(entries.map(|entry| entry.sockaddr.into()).collect())
    }
}

/// Asks DNS for records of one type. Unlike `getaddrinfo`, this tells their TTL.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) struct Search {
    pub(super) name: Arc<str>,
    pub(super) record_type: RecordType,
}

pub(super) struct RecordSet {
    /// The name that had the records, with the search domain if one was added.
    pub(super) full_name: Name,
    pub(super) records: Vec<RData>,
    /// The shortest TTL among the records and the CNAMEs that led to them.
    pub(super) ttl: Duration,
}

impl Question for Search {
    type Answer = Arc<RecordSet>;

    fn queries(&self) -> u32 {
        1
    }

    fn ask(&self) -> Result<Self::Answer, LookupError> {
        let name = CString::new(&*self.name).map_err(|_| LookupError::NoRecords)?;
        let message = sys::search(&name, self.record_type.into()).map_err(|error| match error {
            SearchError::NotFound => LookupError::NoRecords,
            SearchError::Response(code) => LookupError::Response(ResponseCode::from_low(code)),
            SearchError::Io(error) => classify(&error),
        })?;
        let set = RecordSet::parse(&message, self.record_type).ok_or(LookupError::Malformed)?;
        if set.records.is_empty() {
            return Err(LookupError::NoRecords);
        }
        Ok(Arc::new(set))
    }
}

impl RecordSet {
    /// Parses a DNS response. Follows CNAMEs in the order given, and leaves out the records of any
    /// other name.
    fn parse(message: &[u8], record_type: RecordType) -> Option<Self> {
        let message = Message::from_vec(message).ok()?;
        let full_name = message.queries.first()?.name().clone();
        let mut owner = &full_name;
        let mut records = Vec::new();
        let mut ttl = u32::MAX;
        for record in &message.answers {
            if record.dns_class != DNSClass::IN || record.name != *owner {
                continue;
            }
            match &record.data {
                RData::CNAME(alias) => owner = &alias.0,
                data if data.record_type() == record_type => records.push(data.clone()),
                _ => continue,
            }
            ttl = ttl.min(record.ttl);
        }
        Some(Self {
            full_name,
            records,
            ttl: Duration::from_secs(ttl.into()),
        })
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = Address> {
        let ips = self.records.iter().filter_map(RData::ip_addr);
        ips.map(Address::from)
    }
}

fn classify(error: &io::Error) -> LookupError {
    match Errno::from_io_error(error) {
        None | Some(Errno::TIMEDOUT) => unless_no_server(LookupError::Timeout),
        Some(Errno::CONNREFUSED) => unless_no_server(LookupError::Other(
            "no DNS server of /etc/resolv.conf can be reached".into(),
        )),
        Some(_) => LookupError::Other(format!("cannot ask the DNS server: {error}")),
    }
}

/// Replaces `error` if `resolv.conf` names no server, in which case the C library asked 127.0.0.1.
fn unless_no_server(error: LookupError) -> LookupError {
    if Sources::current().lacks_nameserver {
        return LookupError::NoServer;
    }
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_local_answer_keeps_its_zone() {
        let question = GetAddrInfo {
            host: "fe80::1%lo".into(),
            is_in_hosts_file: false,
        };
        let address = question.ask().unwrap()[0];
        let kept = socket_address(address.ip, address.zone, 80);
        assert_eq!(kept.to_string(), "[fe80::1%1]:80");
    }
}
