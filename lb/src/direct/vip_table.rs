//! Looking up the listener and the backend of a DSR packet.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;

use super::packet::{self, Kind, Packet};
use crate::addr::Protocol;
use crate::balance::{Backend, Balance, Pool, client_slot, flow_slot};
use crate::snapshot::Listener;
use crate::stats::{DropReason, UnmatchedPacket};

/// The DSR listeners at one moment, by VIP.
#[derive(Default)]
pub struct VipTable(HashMap<IpAddr, Vec<PortEntry>>);

pub struct Service {
    /// The listener. Of its rules, only `allow` and `deny` apply.
    pub listener: Arc<Listener>,
    pub pool: Arc<Pool>,
    /// One entry for each of the pool's members, in their order.
    pub backends: Vec<DsrBackend>,
}

pub struct DsrBackend {
    pub backend: Arc<Backend>,
    /// The next hop, or `None` while this host cannot reach the backend. Its packets are then
    /// dropped and not given to another backend, since the other balancers would disagree.
    pub next_hop: Option<L2NextHop>,
}

/// The interface and Ethernet addresses that lead to a backend.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct L2NextHop {
    /// The interface's index.
    pub device: u32,
    pub source: [u8; 6],
    pub destination: [u8; 6],
}

struct PortEntry {
    protocol: Protocol,
    ports: RangeInclusive<u16>,
    service: Arc<Service>,
}

pub(super) enum Lookup<'a> {
    Found(&'a Service, Result<Target<'a>, DropReason>),
    Unmatched(UnmatchedPacket),
    /// Multicast that the kernel itself sends on the device, which is not counted.
    Ignore,
}

pub(super) struct Target<'a> {
    pub(super) backend: &'a DsrBackend,
    pub(super) next_hop: &'a L2NextHop,
}

/// The ports of the latest fragmented datagrams. They matter only where listeners share an address
/// and a protocol; a newer datagram may take an older one's place.
pub(super) struct Fragments(Box<[Option<(Datagram, u16)>]>);

/// A fragmented datagram's source, destination and IP identifier.
type Datagram = (IpAddr, IpAddr, u32);

impl VipTable {
    pub fn add(
        &mut self,
        address: IpAddr,
        protocol: Protocol,
        ports: RangeInclusive<u16>,
        service: Arc<Service>,
    ) {
        let entries = self.0.entry(address).or_default();
        let key = (protocol, *ports.start());
        let place = entries.partition_point(|entry| (entry.protocol, *entry.ports.start()) < key);
        let entry = PortEntry {
            protocol,
            ports,
            service,
        };
        entries.insert(place, entry);
    }

    pub(super) fn lookup(&self, bytes: &[u8], fragments: &mut Fragments) -> Lookup<'_> {
        let Some(packet) = packet::parse(bytes) else {
            return Lookup::Unmatched(UnmatchedPacket::Malformed);
        };
        let service = match self.service(&packet, fragments) {
            Ok(service) => service,
            Err(_) if packet.vip.is_multicast() => return Lookup::Ignore,
            Err(cause) => return Lookup::Unmatched(cause),
        };
        Lookup::Found(service, service.choose(&packet))
    }

    fn service(
        &self,
        packet: &Packet,
        fragments: &mut Fragments,
    ) -> Result<&Service, UnmatchedPacket> {
        let entries = self.0.get(&packet.vip).ok_or(UnmatchedPacket::NoListener)?;
        let at = |protocol, port| {
            let key = (protocol, port);
            let after = entries.partition_point(|f| (f.protocol, *f.ports.start()) <= key);
            let last = entries[..after].last();
            last.filter(|f| f.protocol == protocol && f.ports.contains(&port))
        };
        let entry = match packet.kind {
            Kind::Flow { protocol, port, .. } => at(protocol, port),
            Kind::Fragment { protocol, id, port } => {
                let datagram = (packet.client, packet.vip, id);
                let mut candidates = entries.iter().filter(|entry| entry.protocol == protocol);
                match (fragments.port(datagram, port), candidates.next()) {
                    (Some(port), _) => at(protocol, port),
                    (None, Some(one))
                        if candidates.any(|f| !Arc::ptr_eq(&f.service, &one.service)) =>
                    {
                        return Err(UnmatchedPacket::Fragment);
                    }
                    (None, only) => only,
                }
            }
            Kind::Ping => entries.first(),
            Kind::Other => None,
        };
        Ok(&entry.ok_or(UnmatchedPacket::NoListener)?.service)
    }
}

impl Service {
    fn choose(&self, packet: &Packet) -> Result<Target<'_>, DropReason> {
        if !self.listener.permits(packet.client) {
            return Err(DropReason::Denied);
        }
        let slot = match packet.kind {
            Kind::Flow {
                client_port, port, ..
            } if self.pool.settings.balance != Balance::ClientIp => {
                flow_slot(SocketAddr::new(packet.client, client_port), port)
            }
            // Hash only the client's address. First fragments do so too, although they have ports,
            // so that all fragments of a datagram reach one backend.
            _ => client_slot(packet.client),
        };
        let owner = self.pool.maglev_owner(slot);
        let backend = owner.and_then(|owner| self.backends.get(owner as usize));
        let backend = backend.ok_or(DropReason::NoBackend)?;
        let next_hop = backend.next_hop.as_ref().ok_or(DropReason::Unreachable)?;
        Ok(Target { backend, next_hop })
    }
}

impl Fragments {
    /// Notes the port that a first fragment has, or recalls it for a later one.
    fn port(&mut self, datagram: Datagram, port: Option<u16>) -> Option<u16> {
        let place = client_slot(datagram.0).wrapping_add(datagram.2 as usize) % self.0.len();
        let entry = &mut self.0[place];
        if let Some(port) = port {
            *entry = Some((datagram, port));
        }
        entry.and_then(|(known, port)| (known == datagram).then_some(port))
    }
}

impl Default for Fragments {
    fn default() -> Self {
        Self(vec![None; 1021].into())
    }
}
