//! The list behind `ringway connections`. Its field names are a promise.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ringway_lb::stats::Direction;
use ringway_lb::{Phase, Session};
use serde::{Deserialize, Serialize};

use crate::CommandError;
use crate::config::parse::split_port;
use crate::config::{ScopedIp, quote, suggest};
use crate::desired::{self, matches_selector};
use crate::inventory::ProcessState;

const MAX_LIMIT: u32 = 100_000;
const WORKER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args, Clone, Deserialize, Serialize)]
pub(crate) struct ConnectionsQuery {
    /// Only those of this listener
    #[arg(long, value_name = "NAME")]
    listener: Option<String>,
    /// Only those to this backend, by its name, address or DNS name
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Only those from this address
    #[arg(long, value_name = "IP")]
    client: Option<ScopedIp>,
    /// The most to list
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_LIMIT)))]
    limit: u32,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Connections {
    /// Oldest first.
    pub(super) connections: Vec<Connection>,
    /// Whether rows may be missing: there are more than the limit, or a worker is stalled.
    pub(super) truncated: bool,
    /// How many workers did not answer in time.
    #[serde(default)]
    pub(super) workers_stalled: usize,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Connection {
    pub(super) listener: String,
    pub(super) protocol: String,
    pub(super) client: String,
    pub(super) destination: String,
    pub(super) peer: String,
    pub(super) pool: Option<String>,
    pub(super) backend: Option<String>,
    pub(super) backend_address: Option<String>,
    pub(super) state: String,
    pub(super) age_seconds: f64,
    pub(super) idle_seconds: f64,
    pub(super) bytes_to_backend: u64,
    pub(super) bytes_to_client: u64,
}

/// Which of a query's names some session has. A session outlives a removed listener or backend.
#[derive(Default)]
struct NamesInUse {
    listener: AtomicBool,
    backend: AtomicBool,
}

impl ConnectionsQuery {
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

    /// An empty list for a mistyped name would read as "drained".
    fn check_names(
        &self,
        inventory: &ProcessState,
        in_use: &NamesInUse,
    ) -> Result<(), CommandError> {
        if let Some(name) = &self.listener
            && !in_use.listener.load(Relaxed)
        {
            check_listener(inventory, name)?;
        }
        if let Some(name) = &self.backend
            && !in_use.backend.load(Relaxed)
        {
            check_backend(inventory, name)?;
        }
        Ok(())
    }
}

pub(super) fn list(
    inventory: &ProcessState,
    query: ConnectionsQuery,
) -> Result<Connections, CommandError> {
    let limit = query.limit.min(MAX_LIMIT) as usize;
    let in_use = Arc::new(NamesInUse::default());
    let filter = {
        let (query, in_use) = (query.clone(), in_use.clone());
        move |session: &Session| query.matches(session, &in_use)
    };
    let (sessions, workers_stalled) =
        inventory
            .plane
            .list_sessions(filter, limit + 1, WORKER_TIMEOUT);
    // A stalled worker may have the only sessions with a name.
    if workers_stalled == 0 {
        query.check_names(inventory, &in_use)?;
    }
    Ok(Connections {
        connections: sessions.iter().take(limit).map(describe).collect(),
        truncated: sessions.len() > limit || workers_stalled > 0,
        workers_stalled,
    })
}

fn check_listener(inventory: &ProcessState, name: &str) -> Result<(), CommandError> {
    let (listeners, _) = inventory.list();
    let views = listeners.iter().chain(inventory.captured.get());
    let names = views.map(|view| view.state.name.as_str());
    if names.clone().any(|known| known == name) {
        return Ok(());
    }
    Err(unknown("listener", name, names))
}

fn check_backend(inventory: &ProcessState, name: &str) -> Result<(), CommandError> {
    let (_, pools) = inventory.list();
    let members = pools.iter().flat_map(|pool| pool.serving.members());
    let removed = pools
        .iter()
        .flat_map(|pool| pool.serving.state().removed.in_use());
    let removed = Vec::from_iter(removed);
    let backends = members.map(|member| &member.backend).chain(&removed);
    // A DNS name is a backend even while it has no address.
    let mut entries = pools.iter().flat_map(|pool| &pool.spec.backends);
    let is_entry = |entry: &desired::Backend| {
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
        age_seconds: seconds(session.age),
        idle_seconds: seconds(session.idle),
        bytes_to_backend: session.bytes[Direction::ToBackend],
        bytes_to_client: session.bytes[Direction::ToClient],
    }
}
