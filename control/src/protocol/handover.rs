//! The messages of a handover. The records of sessions are in [`ringway_lb::handover`].
//!
//! Every later release must take over from this one. A field may be added with a default. Anything
//! else needs a new [`VERSION`], and the old one must still be read.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ringway_config::certs::tickets::TicketKey;
use ringway_lb::handover::{Address, BackendRecord, BalancerState, RatesRecord, Record};
use ringway_lb::stats::Counts;
use serde::{Deserialize, Serialize};

use crate::choices::PoolChoices;

pub(crate) const VERSION: u32 = 1;
/// The revision of [`VERSION`]. It rises with each addition that an earlier release could not read.
/// A process sends only the additions that its peer's revision has.
///
/// 1. [`SenderMsg::Ports`], [`ReceiverMsg::Unserved`], ledgers, and records of forwarded requests.
/// 2. [`Header::offload_table`], and sessions that the kernel carries.
/// 3. [`SenderMsg::Rates`].
/// 4. Connections with TLS, [`ControlState::ticket_keys`] and [`SenderMsg::Counts`]; the datagrams
///    that wait for the rest of a QUIC hello.
pub(crate) const REVISION: u32 = 4;

/// The successor's request to take over, sent on the admin socket.
#[derive(Deserialize, Serialize)]
pub(crate) struct Hello {
    /// The format versions that the successor can read.
    pub(crate) formats: Vec<u32>,
    #[serde(default)]
    pub(crate) revision: u32,
    pub(crate) release: String,
}

/// The predecessor's messages, in the order in which they first come.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SenderMsg<R = Record> {
    /// The first message. It carries the eventfd that revokes the handover.
    #[serde(rename = "terms")]
    Header(Header),
    /// Carries one descriptor for each entry. The shards of a socket come in their order.
    Sockets(Vec<FdKind>),
    #[serde(rename = "memory")]
    ControlState(ControlState),
    /// Carries the instance's lock, if there is host state. `failing` names the features that the
    /// predecessor could not apply.
    Host {
        failing: Vec<String>,
    },
    /// Carries the sockets of these sessions, and then the unsent bytes of each in turn.
    Sessions(Vec<Session<R>>),
    /// The state of each pool's balancer, by the pool's name.
    #[serde(rename = "habits")]
    BalancerState(BTreeMap<String, BalancerState>),
    /// What counts against one listener's rate limits.
    Rates {
        listener: String,
        rates: RatesRecord,
    },
    /// The predecessor has stopped reading these ports, and has sent all their flows. `connections`
    /// is as in `Commit`.
    Ports {
        addresses: Vec<Address>,
        connections: u32,
    },
    /// What each counter has gained since the last such message, by the counter's owner.
    Counts(BTreeMap<String, Counts>),
    /// The successor serves from here on. Up to `connections` more may still be sent, so it must
    /// keep descriptors free for them.
    Commit {
        connections: u32,
    },
    /// Some connections are still in a handshake.
    Wait,
    End,
}

/// The successor's replies.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReceiverMsg {
    /// Sent each second while the real reply takes time.
    #[serde(rename = "working")]
    Heartbeat,
    Ready,
    /// Sent before `Ack`: this many flows of the batch end, because no listener takes their
    /// clients.
    Unserved {
        flows: usize,
    },
    #[serde(rename = "taken")]
    Ack,
    Refused {
        cause: String,
    },
    /// The successor serves, and will not wait for the remaining connections.
    Finished,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Header {
    pub(crate) format: u32,
    #[serde(default)]
    pub(crate) revision: u32,
    pub(crate) release: String,
    pub(crate) network_namespace: Option<u64>,
    /// About how many descriptors will come.
    pub(crate) descriptors: usize,
    /// This is present only if there is host state.
    pub(crate) host: Option<HostParams>,
    /// The id of the BPF maps that hold offloaded sessions. The successor must have the same maps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) offload_table: Option<u32>,
}

/// The settings that the host state and its live connections depend on. The successor's must match.
#[derive(Deserialize, Serialize)]
pub(crate) struct HostParams {
    pub(crate) instance: String,
    pub(crate) mark_bits: u32,
    pub(crate) route_table: u32,
}

/// What a descriptor is for.
#[derive(Clone, Copy, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FdKind {
    Listener(Address),
    /// A TPROXY socket. Its address has port 0.
    #[serde(rename = "captor")]
    Tproxy(Address),
    /// An HTTP socket, under the address that was configured for it.
    Http {
        address: SocketAddr,
        dual_stack: bool,
    },
    Admin,
    /// A queue of direct return's TUN device.
    DirectQueue,
    /// The TUN device that announced routes lead to.
    AnnouncedRoutes,
    /// The connection to an earlier successor that has failed and not yet exited.
    #[serde(rename = "rival")]
    StaleSuccessor,
    /// The file in which an older process counts its connections.
    Ledger,
    /// For each `Ledger`, in their order: a pipe that hangs up when that process has ended.
    LedgerPipe,
}

/// How many of a process's connections count against a limit. It replaces any earlier line for it.
#[derive(Deserialize, Serialize)]
pub(crate) struct LedgerLine {
    pub(crate) limit: LimitName,
    pub(crate) count: u32,
}

#[derive(Clone, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LimitName {
    Listener(String),
    /// A listener, and one of its clients.
    Client(String, IpAddr),
    Backend(BackendRecord),
}

/// The control plane's state that is not in the configuration, such as health, drains and DNS
/// answers. Times are durations in microseconds.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct ControlState {
    pub(crate) is_drained: bool,
    /// Some connections may need the rules of transparent mode, even if no listener does.
    pub(crate) was_transparent: bool,
    pub(crate) announced: Vec<IpAddr>,
    pub(crate) pools: BTreeMap<String, SavedPool>,
    pub(crate) names: Vec<SavedName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) ticket_keys: Vec<TicketKey>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct SavedPool {
    /// A predecessor without this has the drains in the next two fields alone.
    #[serde(default)]
    pub(crate) choices: Option<PoolChoices>,
    pub(crate) drained_entries: Vec<String>,
    pub(crate) drained_addresses: Vec<(String, SocketAddr)>,
    pub(crate) backends: BTreeMap<SocketAddr, Vec<SavedBackend>>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct SavedBackend {
    pub(crate) name: String,
    /// Its health, or `None` before its first probe has ended.
    pub(crate) up: Option<bool>,
    pub(crate) drained: bool,
    /// How far into its slow start it is.
    pub(crate) ramp_us: Option<u64>,
    /// The age and the reason of its last failed probe.
    pub(crate) last_failure: Option<(u64, String)>,
    /// How long it has been down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) down_us: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) agent: Option<Advice>,
}

/// What a backend's agent has said. Each part holds until a later answer changes it.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Advice {
    /// The share of its weight that the backend has.
    pub(crate) percent: Option<u32>,
    /// The limit in place of its `max_connections`. 0 is no limit.
    pub(crate) max_connections: Option<u32>,
    pub(crate) drained: bool,
    /// Why the backend is down.
    pub(crate) down: Option<String>,
}

/// The last good answer for a DNS name.
#[derive(Deserialize, Serialize)]
pub(crate) struct SavedName {
    pub(crate) name: String,
    pub(crate) is_srv: bool,
    pub(crate) records: Vec<SavedRecord>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct SavedRecord {
    pub(crate) ip: IpAddr,
    /// The interface index of a link-local address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) scope_id: Option<u32>,
    pub(crate) host: String,
    /// The port, priority and weight of an SRV record.
    pub(crate) service: Option<[u16; 3]>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Session<R> {
    pub(crate) record: R,
    /// How many bytes are still to be written to the client, and to the backend.
    pub(crate) unsent: [usize; 2],
}

impl Advice {
    /// Returns the share of its weight that the backend has, which is all until the agent says.
    pub(crate) fn weight_percent(&self) -> u32 {
        self.percent.unwrap_or(100)
    }
}

impl SavedPool {
    pub(crate) fn new(
        choices: PoolChoices,
        backends: BTreeMap<SocketAddr, Vec<SavedBackend>>,
    ) -> Self {
        let addresses = choices.drained.addresses().filter(|&(.., drained)| drained);
        Self {
            drained_entries: choices.drained.entries().map(str::to_owned).collect(),
            drained_addresses: addresses
                .map(|(entry, address, _)| (entry.to_owned(), address))
                .collect(),
            choices: Some(choices),
            backends,
        }
    }

    pub(crate) fn choices(&self) -> PoolChoices {
        self.choices.clone().unwrap_or_else(|| {
            let mut choices = PoolChoices::default();
            for entry in &self.drained_entries {
                choices.drained.set_entry(entry, true);
            }
            for (entry, address) in &self.drained_addresses {
                choices.drained.set_address(entry, *address, true);
            }
            choices
        })
    }
}
