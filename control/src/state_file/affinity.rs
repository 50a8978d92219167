//! The state file's section for session affinity.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ringway_kube::node::dnat;
use ringway_lb::handover::AffinityEntry;
use ringway_lb::{Pool, Time};
use serde::{Deserialize, Serialize};

use super::format::Section;
use crate::views::{PoolView, SharedViews};

pub(super) const NAME: &str = "affinity";

/// Each new connection moves its client's expiry. That alone is written only in steps of a quarter
/// of the timeout, or of this, so a crash shortens an affinity by one step at most.
const MAX_STEP: Duration = Duration::from_secs(60);

/// The clients of each pool, by its name.
type Clients = BTreeMap<String, Vec<Client>>;

#[derive(Deserialize, Serialize)]
pub(super) struct Client {
    client: IpAddr,
    backend: SocketAddr,
    /// In Unix time, since the monotonic clock starts anew with the host.
    expires_ms: u64,
}

pub(super) struct AffinitySection {
    pub(super) views: SharedViews,
    /// The nftables table in which the kernel path has its affinity.
    pub(super) table: String,
}

/// The affinity that an earlier process stored, until its pools exist again.
pub(crate) struct StoredAffinity {
    pools: HashMap<String, Vec<AffinityEntry>>,
    read_at: Time,
}

impl AffinitySection {
    /// Lists the pools with affinity, once their tables are up to date.
    fn pools(&self) -> Vec<Arc<Pool>> {
        let has_affinity = |view: &&Arc<PoolView>| view.spec.sticky.is_some();
        let views = Vec::from_iter(
            self.views
                .lock()
                .pools
                .values()
                .filter(has_affinity)
                .cloned(),
        );
        for view in views.iter().filter(|view| view.spec.in_kernel) {
            dnat::collect_affinity(&self.table, &view.serving);
        }
        views.iter().map(|view| view.serving.clone()).collect()
    }
}

impl Section for AffinitySection {
    fn name(&self) -> &'static str {
        NAME
    }

    /// Sums a hash of each client, so that workers need not count their changes.
    fn revision(&self) -> u64 {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let now = Time::now();
        let now_us = now.since(Time::default()).as_micros();
        let mut sum = 0_u64;
        for pool in self.pools() {
            let timeout = pool.settings().affinity.unwrap_or_default();
            let step_us = (timeout / 4).min(MAX_STEP).as_micros().max(1);
            for entry in pool.export_affinity(now) {
                let step = (now_us + u128::from(entry.left_us)) / step_us;
                let key = (&pool.state().name, entry.client, entry.backend, step);
                sum = sum.wrapping_add(hasher.hash_one(key));
            }
        }
        sum
    }

    fn write(&self, out: &mut dyn io::Write) -> serde_json::Result<()> {
        let (now, now_ms) = (Time::now(), unix_ms());
        let store = |entry: AffinityEntry| Client {
            client: entry.client,
            backend: entry.backend,
            expires_ms: now_ms + entry.left_us / 1000,
        };
        let mut pools = Clients::new();
        for pool in self.pools() {
            let clients = Vec::from_iter(pool.export_affinity(now).into_iter().map(store));
            if !clients.is_empty() {
                pools.insert(pool.state().name.clone(), clients);
            }
        }
        serde_json::to_writer(out, &pools)
    }
}

impl StoredAffinity {
    pub(super) fn new(pools: Clients) -> Self {
        let now_ms = unix_ms();
        let restore = |stored: Client| {
            Some(AffinityEntry {
                client: stored.client,
                backend: stored.backend,
                left_us: stored.expires_ms.checked_sub(now_ms)?.saturating_mul(1000),
            })
        };
        let restore_pool = |(name, clients): (String, Vec<Client>)| {
            (name, clients.into_iter().filter_map(restore).collect())
        };
        Self {
            pools: pools.into_iter().map(restore_pool).collect(),
            read_at: Time::now(),
        }
    }

    /// Gives a pool its stored clients, the first time that it is passed.
    pub(crate) fn restore(&mut self, pool: &Pool) {
        if let Some(entries) = self.pools.remove(&pool.state().name) {
            pool.import_affinity(&entries, self.read_at);
        }
    }
}

fn unix_ms() -> u64 {
    let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
    now.unwrap_or_default().as_millis() as u64
}
