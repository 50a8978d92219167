//! The list behind `ringway connections`. Its JSON field names are a stable interface.

use std::time::Duration;

use ringway_lb::stats::Direction;
use ringway_lb::{Phase, Session};
use serde::{Deserialize, Serialize};

use super::filter::{Matcher, WORKER_TIMEOUT};
use crate::error::CommandError;
use crate::protocol::admin::{ConnectionsQuery, MAX_LIMIT};
use crate::state::ProcessState;

#[derive(Deserialize, Serialize)]
pub(crate) struct Connections {
    /// The connections and UDP flows, oldest first.
    pub(crate) connections: Vec<Connection>,
    /// Whether rows may be missing: there are more than the limit, or a worker is stalled.
    pub(crate) truncated: bool,
    /// How many workers did not answer in time.
    #[serde(default)]
    pub(crate) workers_stalled: usize,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Connection {
    pub(crate) listener: String,
    pub(crate) protocol: String,
    pub(crate) client: String,
    pub(crate) destination: String,
    pub(crate) peer: String,
    pub(crate) pool: Option<String>,
    pub(crate) backend: Option<String>,
    pub(crate) backend_address: Option<String>,
    pub(crate) state: String,
    /// Whether the kernel carries it.
    #[serde(default)]
    pub(crate) offloaded: bool,
    pub(crate) age_seconds: f64,
    pub(crate) idle_seconds: f64,
    pub(crate) bytes_to_backend: u64,
    pub(crate) bytes_to_client: u64,
}

pub(crate) fn list(
    process: &ProcessState,
    query: ConnectionsQuery,
) -> Result<Connections, CommandError> {
    let limit = query.limit.min(MAX_LIMIT) as usize;
    let matcher = Matcher::new(process, query.filter);
    let plane = &process.plane;
    let (sessions, workers_stalled) =
        plane.list_sessions(matcher.test(), limit + 1, WORKER_TIMEOUT);
    // The names are not checked while a worker is stalled: it may have the only sessions with them.
    if workers_stalled == 0 {
        matcher.check_names()?;
    }
    Ok(Connections {
        connections: sessions.iter().take(limit).map(describe).collect(),
        truncated: sessions.len() > limit || workers_stalled > 0,
        workers_stalled,
    })
}

fn describe(session: &Session) -> Connection {
    let seconds = |duration: Duration| duration.as_millis() as f64 / 1e3;
    let state = match session.phase {
        Phase::Handshake => "handshake",
        Phase::Queued => "queued",
        Phase::Connecting => "connecting",
        Phase::Open => "open",
        Phase::HalfClosed => "half_closed",
        Phase::Closing => "closing",
    };
    let backend = session.backend.as_ref();
    Connection {
        listener: session.listener.name.clone(),
        protocol: session.protocol.to_string(),
        client: session.client.to_string(),
        destination: session.destination.to_string(),
        peer: session.peer.to_string(),
        pool: backend.map(|(pool, ..)| pool.name.clone()),
        backend: backend.map(|(_, backend, _)| backend.name.clone()),
        backend_address: backend.map(|(_, backend, address)| backend.describe(address)),
        state: state.to_owned(),
        offloaded: session.is_offloaded,
        age_seconds: seconds(session.age),
        idle_seconds: seconds(session.idle),
        bytes_to_backend: session.bytes[Direction::ToBackend],
        bytes_to_client: session.bytes[Direction::ToClient],
    }
}
