//! The list behind `ringway connections`. Its JSON field names are a stable interface.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringway_config::keys::ScopedIp;
use ringway_config::schema::{self, matches_selector};
use ringway_config::text::{quote, split_port, suggest};
use ringway_lb::stats::Direction;
use ringway_lb::{Phase, Session};
use serde::{Deserialize, Serialize};

use crate::error::CommandError;
use crate::protocol::admin::{ConnectionsQuery, MAX_LIMIT};
use crate::state::ProcessState;

const WORKER_TIMEOUT: Duration = Duration::from_secs(3);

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

/// Whether any session has the listener, and the backend, that a query names. Such a name is valid
/// even if it is no longer configured, since sessions outlive a removal.
#[derive(Default)]
struct NamesInUse {
    listener: AtomicBool,
    backend: AtomicBool,
}

impl ConnectionsQuery {
    /// Whether `session` passes the query's filters. Notes in `in_use` which of the names it has.
    fn matches(&self, session: &Session, in_use: &NamesInUse) -> bool {
        let is_backend = |name: &String| {
            let backend = session.backend.as_ref();
            backend.is_some_and(|(_, backend, address)| {
                matches_selector(&backend.name, *address, name)
            })
        };
        let is_listener = |name: &String| *name == session.listener.name;
        let has_listener = self.listener.as_ref().is_none_or(is_listener);
        let has_backend = self.backend.as_ref().is_none_or(is_backend);
        if has_listener {
            in_use.listener.store(true, Relaxed);
        }
        if has_backend {
            in_use.backend.store(true, Relaxed);
        }
        let is_client = |ip: ScopedIp| ip.matches(session.client);
        has_listener && has_backend && self.client.is_none_or(is_client)
    }

    /// Fails if the query names an unknown listener or backend. An empty list for a mistyped name
    /// would read as "drained".
    fn check_names(&self, process: &ProcessState, in_use: &NamesInUse) -> Result<(), CommandError> {
        if let Some(name) = &self.listener
            && !in_use.listener.load(Relaxed)
        {
            check_listener(process, name)?;
        }
        if let Some(name) = &self.backend
            && !in_use.backend.load(Relaxed)
        {
            check_backend(process, name)?;
        }
        Ok(())
    }
}

pub(crate) fn list(
    process: &ProcessState,
    query: ConnectionsQuery,
) -> Result<Connections, CommandError> {
    let limit = query.limit.min(MAX_LIMIT) as usize;
    let in_use = Arc::new(NamesInUse::default());
    let filter = {
        let (query, in_use) = (query.clone(), in_use.clone());
        move |session: &Session| query.matches(session, &in_use)
    };
    let plane = &process.plane;
    let (sessions, workers_stalled) = plane.list_sessions(filter, limit + 1, WORKER_TIMEOUT);
    // The names are not checked while a worker is stalled: it may have the only sessions with them.
    if workers_stalled == 0 {
        query.check_names(process, &in_use)?;
    }
    Ok(Connections {
        connections: sessions.iter().take(limit).map(describe).collect(),
        truncated: sessions.len() > limit || workers_stalled > 0,
        workers_stalled,
    })
}

fn check_listener(process: &ProcessState, name: &str) -> Result<(), CommandError> {
    let (listeners, _) = process.views.lock().list();
    let tproxy = process.views.lock().tproxy.clone();
    let views = listeners.iter().chain(&tproxy);
    let names = views.map(|view| view.state.name.as_str());
    if names.clone().any(|known| known == name) {
        return Ok(());
    }
    Err(unknown("listener", name, names))
}

fn check_backend(process: &ProcessState, name: &str) -> Result<(), CommandError> {
    let (_, pools) = process.views.lock().list();
    let members = pools.iter().flat_map(|pool| pool.serving.members());
    let states = pools.iter().map(|pool| pool.serving.state());
    let removed: Vec<_> = states.flat_map(|state| state.removed.in_use()).collect();
    let backends = members.map(|member| &member.backend).chain(&removed);
    // A DNS name is a backend even while it has no address.
    let mut entries = pools.iter().flat_map(|pool| &pool.spec.backends);
    let is_entry = |entry: &schema::Backend| {
        let address = entry.address.to_string();
        entry.label() == name || address == name || split_port(&address).0 == name
    };
    let mut resolved = backends.clone();
    if resolved.any(|backend| matches_selector(&backend.name, backend.address, name))
        || entries.any(is_entry)
    {
        return Ok(());
    }
    let names = backends.map(|backend| backend.name.as_str());
    Err(unknown("backend", name, names))
}

fn unknown<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> CommandError {
    let hint = suggest(name, BTreeSet::from_iter(known));
    CommandError::Usage(format!("there is no {kind} {}; {hint}", quote(name)))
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
        backend_address: backend.map(|(.., address)| address.to_string()),
        state: state.to_owned(),
        offloaded: session.is_offloaded,
        age_seconds: seconds(session.age),
        idle_seconds: seconds(session.idle),
        bytes_to_backend: session.bytes[Direction::ToBackend],
        bytes_to_client: session.bytes[Direction::ToClient],
    }
}
