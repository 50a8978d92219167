//! The state of sessions and pools as plain data.
//!
//! This is part of the handover format, which every later release must read: a field may be added
//! with a default, and none may change its name on the wire or its meaning. Times are spans of
//! microseconds, since two containers need not share a clock.

mod tls;

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

pub use self::tls::Secret;
pub(crate) use self::tls::{
    CodecRecord, KeyRecord, NegotiatedRecord, RecordLayerRecord, TlsRecord,
};
use crate::addr::{Host, ListenAddress, Protocol};
use crate::opening::Opening;
use crate::proxy_header::{Addresses, Tlvs};
use crate::side::Side;

#[derive(Debug, Deserialize, Serialize)]
pub struct Record {
    pub listener: String,
    /// The backend, or `None` for a client that waits in a queue.
    pub backend: Option<BackendRecord>,
    /// The listening socket of a flow, or of a client that waits in a queue.
    #[serde(rename = "front")]
    pub(crate) shard: Option<ShardRecord>,
    pub(crate) peer: SocketAddr,
    pub(crate) local: SocketAddr,
    /// Which of its client's flows this is. Only a listener with `quic` has several.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) flow_index: u8,
    #[serde(rename = "claim")]
    pub(crate) proxied: Option<ProxyInfo>,
    pub(crate) age_us: u64,
    pub(crate) idle_us: u64,
    /// The bytes forwarded to the backend, and to the client.
    pub(crate) bytes: [u64; 2],
    pub(crate) kind: Kind,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct BackendRecord {
    pub pool: String,
    pub name: String,
    pub address: SocketAddr,
}

/// One shard of a listening socket.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct ShardRecord {
    pub(crate) address: Address,
    #[serde(rename = "shard")]
    pub(crate) index: usize,
}

/// The wire form of a [`ListenAddress`].
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct Address {
    protocol: Protocol,
    /// The IP address, or `None` for every address of both families.
    ip: Option<IpAddr>,
    /// The interface of a link-local address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scope_id: Option<u32>,
    port: u16,
}

/// What a PROXY header said.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct ProxyInfo {
    pub(crate) addresses: Option<Addresses>,
    pub(crate) tlvs: Tlvs,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Connection(ConnectionRecord),
    Flow(FlowRecord),
    /// Not a session, but the number of requests that the predecessor has forwarded on a flow since
    /// it detached it. The record's `bytes` count those requests.
    Requests(u32),
    /// Not a session, but the lengths of the datagrams that wait for the rest of a QUIC hello. They
    /// come as the bytes that are still to be written to the backend.
    Datagrams(Vec<u16>),
}

#[derive(Debug, Deserialize, Serialize)]
pub struct ConnectionRecord {
    pub(crate) client: EndRecord,
    pub(crate) backend: EndRecord,
    pub(crate) first_fin: Option<Side>,
    /// The label of the first error on either socket.
    pub(crate) fault: Option<String>,
    #[serde(rename = "spoke_in_vain")]
    pub(crate) discarded_bytes: bool,
    #[serde(rename = "was_greeted")]
    pub(crate) hello_read: bool,
    #[serde(default, skip_serializing_if = "Opening::is_usual")]
    pub(crate) opening: Opening,
    pub(crate) server_name: Option<Box<str>>,
    pub(crate) counts_for_client: bool,
    /// This and the next two fields are the timeouts that the connection was accepted under.
    pub(crate) idle_timeout_us: Option<u64>,
    pub(crate) keepalive_us: Option<u64>,
    pub(crate) half_close_timeout_us: u64,
    /// This is present if the kernel carries the connection, or yet may.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) offload: Option<OffloadRecord>,
    /// This is present if we speak TLS on either leg.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tls: Option<Box<TlsRecord>>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct OffloadRecord {
    pub(crate) max_rtt_us: u64,
    /// The lengths of the PROXY headers that were taken from the client's stream, and put into it.
    pub(crate) removed: u32,
    pub(crate) added: u32,
    /// The connection's place in the offload table, once it has been offered.
    pub(crate) index: Option<u32>,
    /// Whether the connection has been counted as offloaded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) was_carried: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct EndRecord {
    pub(crate) has_ended: bool,
    pub(crate) aborted: bool,
    pub(crate) output: Output,
    pub(crate) has_keepalive: bool,
}

/// Whether a socket can still be written to.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Output {
    Open,
    Shut,
    Broken,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct FlowRecord {
    /// Whether the client's next datagram belongs to this flow.
    pub(crate) is_current: bool,
    /// Whether the flow's socket has `UDP_GRO` set, or is about to.
    #[serde(rename = "bursts")]
    pub(crate) gro_enabled: bool,
    /// Whether the flow sends a PROXY header only once, and has already sent it.
    pub(crate) has_sent_header: bool,
    pub(crate) requests: u32,
    pub(crate) replies_owed: u64,
    /// Whether the flow's next datagram may reach another shard than the record names.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_unplaced: bool,
    /// The flow's place in the offload table, once it has been offered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) offload_index: Option<u32>,
    /// Whether the flow has been counted as offloaded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) was_carried: bool,
    /// Where requests go, if the flow's socket is connected to the backend's host and not to a port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) backend_port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) quic: Option<QuicRecord>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct QuicRecord {
    pub(crate) server_name: Option<Box<str>>,
    /// The flow's connection IDs, oldest first.
    pub(crate) ids: Vec<(Vec<u8>, IdOrigin)>,
}

/// Where a QUIC connection ID was first seen.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum IdOrigin {
    /// The client made it up for its first packets.
    Initial,
    /// The backend sent it in a long header.
    Backend,
    /// The client used it in a short header.
    Client,
}

/// What a pool has learnt from its traffic. Backends are identified by their address.
#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct BalancerState {
    pub(crate) turn: u64,
    /// The backend that `first` without failback stays on.
    #[serde(rename = "incumbent")]
    pub(crate) active_backend: Option<SocketAddr>,
    pub(crate) ejections: Vec<Ejection>,
    pub(crate) affinity: Vec<AffinityEntry>,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Ejection {
    pub(crate) backend: SocketAddr,
    pub(crate) protocol: Protocol,
    pub(crate) failures: u32,
    pub(crate) left_us: u64,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct AffinityEntry {
    pub client: IpAddr,
    pub backend: SocketAddr,
    pub left_us: u64,
}

/// The recent admissions that count against a listener's rate limits.
#[derive(Debug, Deserialize, Serialize)]
pub struct RatesRecord {
    pub(crate) all: WindowRecord,
    /// The clients, least recently seen first. A key is an IPv6 /64, or an IPv4 address below a
    /// first byte of 0xff.
    pub(crate) clients: Vec<(u64, WindowRecord)>,
}

/// Numbers of admissions, oldest first, each with the age of the last of them.
pub(crate) type WindowRecord = Vec<(u32, u64)>;

impl EndRecord {
    pub(crate) const OPEN: Self = Self {
        has_ended: false,
        aborted: false,
        output: Output::Open,
        has_keepalive: false,
    };
}

impl BalancerState {
    /// Leaves out the affinity entries that are in `known`, and adds the rest to it.
    pub fn omit_known(&mut self, known: &mut HashSet<(IpAddr, SocketAddr)>) {
        self.affinity
            .retain(|entry| known.insert((entry.client, entry.backend)));
    }
}

impl Record {
    pub fn is_connection(&self) -> bool {
        matches!(self.kind, Kind::Connection(_))
    }

    pub fn is_flow(&self) -> bool {
        matches!(self.kind, Kind::Flow(_))
    }

    pub fn is_datagrams(&self) -> bool {
        matches!(self.kind, Kind::Datagrams(_))
    }

    pub fn has_tls(&self) -> bool {
        self.tls().is_some()
    }

    pub(crate) fn tls(&self) -> Option<&TlsRecord> {
        match &self.kind {
            Kind::Connection(connection) => connection.tls.as_deref(),
            _ => None,
        }
    }

    /// The addresses that a PROXY header gave, if any.
    pub(crate) fn proxied_addresses(&self) -> Option<Addresses> {
        self.proxied.as_ref()?.addresses
    }

    /// Returns how many sockets come with the record.
    pub fn sockets(&self) -> usize {
        match self.kind {
            Kind::Connection(_) => 1 + usize::from(self.backend.is_some()),
            Kind::Flow(_) => 1,
            Kind::Requests(_) | Kind::Datagrams(_) => 0,
        }
    }
}

fn is_zero(number: &u8) -> bool {
    *number == 0
}

impl From<ListenAddress> for Address {
    fn from(address: ListenAddress) -> Self {
        Self {
            protocol: address.protocol,
            ip: address.host.ip(),
            scope_id: Some(address.host.scope_id()).filter(|&id| id != 0),
            port: address.port,
        }
    }
}

impl From<Address> for ListenAddress {
    fn from(address: Address) -> Self {
        let scope_id = address.scope_id.unwrap_or(0);
        Self {
            protocol: address.protocol,
            host: address.ip.map_or(Host::Any, |ip| Host::new(ip, scope_id)),
            port: address.port,
        }
    }
}
