//! What each client and each backend does within a span of time, for `ringway top`.
//!
//! Nothing is counted as traffic passes. A worker subtracts its sessions' byte counts at the start,
//! and adds them when a session or the span ends.

use std::hash::Hash;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};

use foldhash::HashMap;

use crate::balance::{Backend, BackendId, PoolState};
use crate::report::{Filter, Session};
use crate::stats::Direction;
use crate::time::Time;

/// The most clients that a worker tells apart.
const MAX_CLIENTS: usize = 65_536;

/// The activity of clients and backends in one span of time.
#[derive(Default)]
pub struct Usage {
    clients: HashMap<IpAddr, Activity>,
    backends: HashMap<BackendId, Activity>,
    names: HashMap<BackendId, (Arc<PoolState>, Arc<Backend>)>,
    /// Whether some clients were left out for their number.
    pub is_truncated: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Activity {
    /// The sessions that were open at the end.
    pub open: u64,
    /// The sessions that began, refused connections included.
    pub begun: u64,
    /// This is negative for a session that has left for another worker or process.
    bytes: [i64; Direction::COUNT],
}

/// One worker's measurement, while it runs.
pub(crate) struct Meter {
    pub(crate) ends: Time,
    began: Time,
    filter: Filter,
    usage: Usage,
    reply: mpsc::Sender<Usage>,
}

impl Usage {
    pub fn clients(&self) -> impl Iterator<Item = (IpAddr, Activity)> {
        self.clients.iter().map(|(&ip, &activity)| (ip, activity))
    }

    pub fn backends(&self) -> impl Iterator<Item = (&PoolState, &Backend, Activity)> {
        let names = self.names.iter();
        names.map(|(id, (pool, backend))| (&**pool, &**backend, self.backends[id]))
    }

    pub(crate) fn merged(mut self, other: Self) -> Self {
        merge(&mut self.clients, other.clients);
        merge(&mut self.backends, other.backends);
        self.names.extend(other.names);
        self.is_truncated |= other.is_truncated;
        self
    }
}

impl Activity {
    pub fn bytes(&self, direction: Direction) -> u64 {
        self.bytes[direction].try_into().unwrap_or(0)
    }

    fn add(&mut self, other: Self) {
        self.open += other.open;
        self.begun += other.begun;
        for direction in Direction::ALL {
            self.bytes[direction] = self.bytes[direction].wrapping_add(other.bytes[direction]);
        }
    }
}

impl Meter {
    pub(crate) fn start(
        open: impl Iterator<Item = Session>,
        [began, ends]: [Time; 2],
        filter: Filter,
        reply: mpsc::Sender<Usage>,
    ) -> Self {
        let mut meter = Self {
            ends,
            began,
            filter,
            usage: Usage::default(),
            reply,
        };
        for session in open {
            let bytes = session.bytes.map(|len| len.cast_signed().wrapping_neg());
            let before = Activity {
                bytes,
                ..Activity::default()
            };
            meter.add(&session, before);
        }
        meter
    }

    pub(crate) fn count(&mut self, session: &Session, is_open: bool, now: Time) {
        let activity = Activity {
            open: is_open.into(),
            begun: (now.before(session.age) > self.began).into(),
            bytes: session.bytes.map(u64::cast_signed),
        };
        self.add(session, activity);
    }

    pub(crate) fn finish(mut self, open: impl Iterator<Item = Session>, now: Time) {
        for session in open {
            self.count(&session, true, now);
        }
        let _ = self.reply.send(self.usage);
    }

    fn add(&mut self, session: &Session, activity: Activity) {
        if !(self.filter)(session) {
            return;
        }
        let usage = &mut self.usage;
        let client = session.client.ip();
        if usage.clients.len() < MAX_CLIENTS || usage.clients.contains_key(&client) {
            usage.clients.entry(client).or_default().add(activity);
        } else {
            usage.is_truncated = true;
        }
        if let Some((pool, backend, _)) = &session.backend {
            usage.backends.entry(backend.id).or_default().add(activity);
            let names = || (pool.clone(), backend.clone());
            usage.names.entry(backend.id).or_insert_with(names);
        }
    }
}

fn merge<K: Eq + Hash>(into: &mut HashMap<K, Activity>, from: HashMap<K, Activity>) {
    for (key, activity) in from {
        into.entry(key).or_default().add(activity);
    }
}
