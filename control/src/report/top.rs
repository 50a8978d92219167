//! The lists behind `ringway top`. Their JSON field names are a stable interface.

use std::cmp::Reverse;

use ringway_lb::Activity;
use ringway_lb::stats::Direction;
use serde::{Deserialize, Serialize};

use super::filter::{Matcher, WORKER_TIMEOUT};
use crate::error::CommandError;
use crate::protocol::admin::{MAX_INTERVAL, MAX_LIMIT, SortBy, TopQuery};
use crate::state::ProcessState;

#[derive(Deserialize, Serialize)]
pub(crate) struct Top {
    pub(crate) interval_seconds: f64,
    pub(crate) clients: Vec<Client>,
    pub(crate) backends: Vec<Backend>,
    /// Whether there were more clients than a worker tells apart.
    pub(crate) truncated: bool,
    pub(crate) workers_stalled: usize,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Client {
    pub(crate) client: String,
    #[serde(flatten)]
    pub(crate) counts: Counts,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Backend {
    pub(crate) pool: String,
    pub(crate) backend: String,
    #[serde(flatten)]
    pub(crate) counts: Counts,
}

/// The connections and flows that were open at the end of the interval, and what happened within it.
#[derive(Deserialize, Serialize)]
pub(crate) struct Counts {
    pub(crate) open: u64,
    pub(crate) new: u64,
    pub(crate) bytes_to_backend: u64,
    pub(crate) bytes_to_client: u64,
}

/// Watches the traffic for the query's interval. It blocks meanwhile.
pub(crate) fn measure(process: &ProcessState, query: TopQuery) -> Result<Top, CommandError> {
    let interval = query.interval.min(MAX_INTERVAL);
    let matcher = Matcher::new(process, query.filter);
    let (usage, workers_stalled) = process
        .plane
        .measure(matcher.test(), interval, WORKER_TIMEOUT);
    if workers_stalled == 0 {
        matcher.check_names()?;
    }
    let limit = query.limit.min(MAX_LIMIT) as usize;
    let clients = busiest(usage.clients(), query.sort).take(limit);
    let backends = usage.backends();
    let backends = backends.map(|(pool, backend, it)| ((&pool.name, &backend.name), it));
    let backends = busiest(backends, query.sort).take(limit);
    Ok(Top {
        interval_seconds: interval.as_secs_f64(),
        clients: Vec::from_iter(clients.map(|(ip, counts)| Client {
            client: ip.to_string(),
            counts,
        })),
        backends: Vec::from_iter(backends.map(|((pool, backend), counts)| Backend {
            pool: pool.clone(),
            backend: backend.clone(),
            counts,
        })),
        truncated: usage.is_truncated,
        workers_stalled,
    })
}

fn busiest<K: Copy + Ord>(
    all: impl Iterator<Item = (K, Activity)>,
    sort: SortBy,
) -> impl Iterator<Item = (K, Counts)> {
    let mut rows = Vec::from_iter(all.map(|(key, activity)| (key, Counts::of(activity))));
    rows.sort_unstable_by_key(|(key, counts)| {
        let bytes = counts.bytes_to_backend + counts.bytes_to_client;
        let first = match sort {
            SortBy::Bytes => bytes,
            SortBy::New => counts.new,
            SortBy::Open => counts.open,
        };
        (Reverse([first, bytes, counts.new, counts.open]), *key)
    });
    rows.into_iter()
}

impl Counts {
    fn of(activity: Activity) -> Self {
        Self {
            open: activity.open,
            new: activity.begun,
            bytes_to_backend: activity.bytes(Direction::ToBackend),
            bytes_to_client: activity.bytes(Direction::ToClient),
        }
    }
}
