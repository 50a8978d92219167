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

/// Called on the workers' threads, so it must never block: hand the news to a bounded queue.
pub trait Observer: Send + Sync {
    fn notice(&self, notice: WorkerEvent);

    /// Called only while [`Snapshot::report_sessions`](crate::Snapshot) is set.
    fn session_ended(&self, session: Session, reason: CloseReason);
}

pub enum WorkerEvent {
    /// Passive health has taken a backend out of use.
    Ejected {
        pool: Arc<PoolState>,
        backend: Arc<Backend>,
        cause: BackendError,
        duration: Duration,
    },
    /// TLS with a backend failed, where the last attempt had not.
    HandshakeFailed {
        pool: Arc<PoolState>,
        backend: Arc<Backend>,
        reason: String,
    },
    /// Descriptors, ports or memory ran out. Each is reported at most every ten seconds.
    Exhausted(Resource),
}

/// A TCP connection or a UDP flow.
pub struct Session {
    pub protocol: Protocol,
    pub listener: Arc<ListenerState>,
    /// As claimed by a PROXY header, if there was one.
    pub client: SocketAddr,
    /// The address that the client asked for; likewise.
    pub destination: SocketAddr,
    /// Who really sent us the packets.
    pub peer: SocketAddr,
    pub tlvs: Tlvs,
    pub tls: Option<Box<TlsInfo>>,
    /// The last one that was tried, and the address that it was dialled at.
    pub backend: Option<(Arc<PoolState>, Arc<Backend>, SocketAddr)>,
    pub phase: Phase,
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
    /// TCP: see [`TcpError::side`] for who did it.
    Failed(TcpError),
    /// UDP: quiet for `udp_idle_timeout`.
    Expired,
    /// UDP: every request has had its `udp_replies`.
    Answered,
    /// UDP: room was needed for a newer flow.
    Evicted,
    /// UDP: its backend was removed, unhealthy or unreachable. The client gets a new flow.
    Moved,
    /// UDP: its listener was removed, changed or shut down.
    Stopped,
}

impl Session {
    /// Oldest first. It never holds more than twice `limit`.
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
