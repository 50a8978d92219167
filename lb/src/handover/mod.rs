//! Connections and flows on their way to another process.
//!
//! A worker cancels what a session has in flight, waits for the completions, and gives it up as a
//! [`DetachedSession`]. The same [`adopt`](crate::DataPlane::adopt) serves a successor and, if that
//! fails, the process that packed it.

mod limit;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

pub use self::limit::Limit;
use crate::balance::{Backend, BackendPermit, PoolState};
use crate::io::Fd;
pub use crate::record::{
    Address, AffinityEntry, BackendRecord, BalancerState, Kind, RatesRecord, Record, Secret,
};
use crate::side::Side;
use crate::snapshot::{Admission, ListenerState};
use crate::tls::Codec;

/// The most sockets in one [`Batch`]. Linux passes 253 in a message.
pub const MAX_SOCKETS: usize = 250;

/// How often a cancel is repeated. A cancel can miss its operation, which would delay the handover
/// of the session or port.
pub(crate) const CANCEL_INTERVAL: Duration = Duration::from_millis(5);

/// A connection or flow in transit between workers, with its sockets. The socket type `S` is
/// generic so that the control plane's decoder can be fuzzed without real sockets.
pub struct DetachedSession<S = OwnedFd> {
    pub record: Record,
    /// The client's socket and then the backend's, as far as the session has them.
    pub sockets: Vec<S>,
    /// What has yet to be written to the client, and to the backend. With TLS, each may end with the
    /// start of a record from the other.
    pub unsent: [Vec<u8>; 2],
    pub binding: Binding,
    pub held_slots: HeldSlots,
}

/// The listener and backend that the names in a [`Record`] stand for in this process.
#[derive(Clone)]
pub struct Binding {
    pub listener: Arc<ListenerState>,
    pub backend: Option<(Arc<PoolState>, Arc<Backend>)>,
}

/// Keeps a detached session counted against the limits of its listener and backend.
#[derive(Default)]
pub struct HeldSlots {
    pub(crate) _admission: Option<Admission>,
    pub(crate) _permit: Option<BackendPermit>,
    pub(crate) is_forwarded: bool,
}

/// Which of a worker's connections a [`Batch`] may have, beside plain ones that have a backend.
#[derive(Clone, Copy)]
pub struct ConnectionSelection {
    /// Clients that wait in a queue. Only a process that accepts clients can take them.
    pub with_queued: bool,
    /// Connections on which we speak TLS.
    pub with_tls: bool,
}

/// Which of a worker's flows a [`Batch`] is taken from.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum FlowSelection {
    /// All flows. The worker [forwards](DetachedSession::is_forwarded) requests for those whose
    /// port it still reads.
    Any,
    /// The flows on ports that the worker has stopped reading.
    Held,
    /// The detached flows whose requests the worker still forwards. It stops forwarding, and
    /// reports each flow's count as [`Kind::Requests`].
    Forwarded,
}

/// The next few of a worker's connections or flows.
pub struct Batch {
    pub detached_sessions: Vec<DetachedSession>,
    /// Whether the worker has now scanned all its sessions. The next batch starts from the first
    /// again.
    pub is_last: bool,
    /// How many connections were skipped that can be detached later, such as after a handshake.
    pub unready: usize,
}

/// A session for one worker to adopt, with the listening socket that its record names.
pub(crate) struct Incoming {
    pub(crate) detached: DetachedSession,
    pub(crate) shard: Option<Fd>,
    /// The flow's next datagram may reach another worker.
    pub(crate) is_unplaced: bool,
}

impl DetachedSession {
    /// Whether a worker still sends on this flow's socket. If so, the socket must stay open until
    /// the session is adopted again, or the last [`FlowSelection::Forwarded`] batch has been taken.
    pub fn is_forwarded(&self) -> bool {
        self.held_slots.is_forwarded
    }
}

impl<S> DetachedSession<S> {
    /// Whether this release can go on with the session's TLS, if it has any.
    pub fn has_usable_tls(&self) -> bool {
        Side::BOTH.into_iter().all(|side| {
            let onward = &self.unsent[side.other() as usize];
            let leg = self
                .record
                .tls()
                .and_then(|tls| tls.legs[side as usize].as_ref());
            leg.is_none_or(|leg| Codec::can_unpack(side, leg, onward))
        })
    }
}

impl Binding {
    pub(crate) fn of(listener: &Arc<ListenerState>, permit: Option<&BackendPermit>) -> Self {
        Self {
            listener: listener.clone(),
            backend: permit.map(|permit| (permit.pool.clone(), permit.backend.clone())),
        }
    }

    pub(crate) fn backend_record(&self) -> Option<BackendRecord> {
        self.backend.as_ref().map(|(pool, backend)| BackendRecord {
            pool: pool.name.clone(),
            name: backend.name.clone(),
            address: backend.address,
        })
    }
}
