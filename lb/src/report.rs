//! What the workers tell the control plane, besides counters.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::addr::Protocol;
use crate::balance::{Backend, PoolState};
use crate::proxy_header::Tlvs;
use crate::side::Side;
use crate::snapshot::ListenerState;
use crate::stats::{BackendError, Direction, Resource, TcpError};
use crate::tls::TlsInfo;

/// Receives the workers' events. It runs on their threads, so it must never block: pass each event
/// to a bounded queue.
pub trait Observer: Send + Sync {
    fn notice(&self, notice: WorkerEvent);

    /// Reports a finished session, while [`Snapshot::report_sessions`](crate::Snapshot) is set.
    fn session_ended(&self, session: Session, reason: CloseReason);

    /// Says that a worker has [settled](crate::DataPlane::is_settled) on a snapshot or, after
    /// [`watch_for_idle`](crate::DataPlane::watch_for_idle), that the last connection has gone.
    /// Check the condition again on each call.
    fn progressed(&self) {}
}

pub enum WorkerEvent {
    /// Passive health has taken a backend out of use.
    Ejected {
        pool: Arc<PoolState>,
        backend: Arc<Backend>,
        cause: BackendError,
        duration: Duration,
    },
    /// A TLS handshake with a backend failed. Of consecutive failures, only the first is reported.
    HandshakeFailed {
        pool: Arc<PoolState>,
        backend: Arc<Backend>,
        reason: String,
    },
    /// Descriptors, ports or memory ran out. Each is reported at most every ten seconds.
    Exhausted(Resource),
}

/// Selects sessions. It runs on the workers.
pub(crate) type Filter = Arc<dyn Fn(&Session) -> bool + Send + Sync>;

/// How many sessions have been ended on request.
#[derive(Clone, Copy, Default)]
pub struct Killed {
    pub connections: usize,
    pub flows: usize,
}

/// A TCP connection or a UDP flow.
pub struct Session {
    pub protocol: Protocol,
    pub listener: Arc<ListenerState>,
    /// The client's address, from its PROXY header if there was one.
    pub client: SocketAddr,
    /// The address that the client asked for, from its PROXY header if there was one.
    pub destination: SocketAddr,
    /// The address that the packets really came from.
    pub peer: SocketAddr,
    pub tlvs: Tlvs,
    pub tls: Option<Box<TlsInfo>>,
    /// The last backend that was tried, with its pool and the address that was dialled.
    pub backend: Option<(Arc<PoolState>, Arc<Backend>, SocketAddr)>,
    /// The pool in whose queue the client waits.
    pub queue: Option<Arc<PoolState>>,
    pub phase: Phase,
    /// Whether the kernel carries the session, or did so at its end.
    pub is_offloaded: bool,
    pub age: Duration,
    pub idle: Duration,
    pub bytes: [u64; Direction::COUNT],
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Phase {
    /// Waiting for a PROXY header, a TLS hello or the end of a TLS handshake.
    Handshake,
    /// Waiting for a backend to have room.
    Queued,
    Connecting,
    Open,
    HalfClosed,
    Closing,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CloseReason {
    /// TCP: an orderly close, begun by this side.
    Closed(Side),
    /// The connection failed, or the flow was killed. [`TcpError::side`] says which peer caused it.
    Failed(TcpError),
    /// UDP: quiet for `udp_idle_timeout`.
    Expired,
    /// UDP: every request has received the number of replies set in `udp_replies`.
    Answered,
    /// UDP: room was needed for a newer flow.
    Evicted,
    /// UDP: its backend was removed, unhealthy or unreachable. The client gets a new flow.
    Moved,
    /// UDP: its listener was removed, changed or shut down.
    Stopped,
}

impl Session {
    /// Returns the `limit` oldest sessions, oldest first. It holds about twice `limit` at most.
    pub(crate) fn oldest(sessions: impl Iterator<Item = Self>, limit: usize) -> Vec<Self> {
        let cut = |kept: &mut Vec<Self>| {
            kept.sort_by_key(|session| std::cmp::Reverse(session.age));
            kept.truncate(limit);
        };
        let mut kept = Vec::new();
        for session in sessions {
            kept.push(session);
            if kept.len() / 2 > limit {
                cut(&mut kept);
            }
        }
        cut(&mut kept);
        kept
    }
}
