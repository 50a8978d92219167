//! Client affinity: the backend that each client address had last, shared by all workers.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use dashmap::{DashMap, Entry};

use super::BackendId;
use crate::stats::Counter;
use crate::time::Time;

/// The most clients that a pool remembers. Further clients are served without affinity.
pub(super) const MAX_CLIENTS: usize = 65_536;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub struct Affinity {
    /// Counts the picks for clients that did not fit in the table.
    pub overflows: Counter,
    clients: DashMap<IpAddr, AffinityEntry>,
    /// The number of entries. Asking the map would lock every shard.
    len: AtomicUsize,
    next_sweep: AtomicU64,
}

struct AffinityEntry {
    backend: BackendId,
    until: Time,
}

impl Affinity {
    /// Returns the number of entries, including expired ones that have not been swept yet.
    pub fn clients(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Calls `choose` with the client's last backend, and remembers its choice for `timeout`. The
    /// client's entry is locked meanwhile, so that two workers cannot choose differently.
    pub(super) fn pick<T, E>(
        &self,
        client: IpAddr,
        now: Time,
        timeout: Duration,
        choose: impl FnOnce(Option<BackendId>) -> Result<(BackendId, T), E>,
    ) -> Result<T, E> {
        self.sweep(now);
        let entry = self.clients.entry(client);
        let last = match &entry {
            Entry::Occupied(found) if now < found.get().until => Some(found.get().backend),
            _ => None,
        };
        let (backend, choice) = choose(last)?;
        self.fill(entry, backend, now + timeout);
        Ok(choice)
    }

    pub(super) fn remember(&self, client: IpAddr, backend: BackendId, until: Time) {
        self.fill(self.clients.entry(client), backend, until);
    }

    /// Visits each client that has not expired, with its backend and its expiry time.
    pub(super) fn for_each(&self, now: Time, mut visit: impl FnMut(IpAddr, BackendId, Time)) {
        for found in self.clients.iter().filter(|found| now < found.until) {
            visit(*found.key(), found.backend, found.until);
        }
    }

    fn fill(&self, entry: Entry<'_, IpAddr, AffinityEntry>, backend: BackendId, until: Time) {
        let grow = |len| (len < MAX_CLIENTS).then_some(len + 1);
        if matches!(entry, Entry::Vacant(_))
            && self.len.fetch_update(Relaxed, Relaxed, grow).is_err()
        {
            return self.overflows.add(1);
        }
        entry.insert(AffinityEntry { backend, until });
    }

    fn sweep(&self, now: Time) {
        let due = |next| (Time(next) <= now).then_some((now + SWEEP_INTERVAL).0);
        if self.next_sweep.fetch_update(Relaxed, Relaxed, due).is_err() {
            return;
        }
        let mut expired = 0;
        self.clients.retain(|_, found| {
            expired += usize::from(found.until <= now);
            now < found.until
        });
        self.len.fetch_sub(expired, Relaxed);
    }
}

impl Default for Affinity {
    fn default() -> Self {
        Self {
            overflows: Counter::default(),
            clients: DashMap::with_shard_amount(8),
            len: AtomicUsize::new(0),
            next_sweep: AtomicU64::new(0),
        }
    }
}
