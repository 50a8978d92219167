//! How well we keep up with the cluster, for the health routes and the metrics.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

/// As in kube-proxy with its default sync period.
const STALE_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct SyncStatus {
    snapshot: Mutex<SyncSnapshot>,
    first_sync: tokio::sync::SetOnce<()>,
}

#[derive(Clone, Default)]
pub struct SyncSnapshot {
    /// When a change was last put into effect; `None` before the first sync.
    pub last_updated: Option<SystemTime>,
    /// The cluster is about to remove our Node, or has.
    pub node_is_leaving: bool,
    /// Only in the edge role: whether this replica gives out addresses.
    pub is_leader: Option<bool>,
    pub services: usize,
    pub warnings: usize,
    pub watches_failing: usize,
    pub api_errors: u64,
    unapplied: usize,
    waiting_since: Option<Instant>,
}

impl SyncStatus {
    /// Waits until the cluster's first lists are in effect.
    pub async fn wait_first_sync(&self) {
        self.first_sync.wait().await;
    }

    pub fn read(&self) -> SyncSnapshot {
        self.lock().clone()
    }

    /// Says that this many of the updates received are now in effect.
    pub fn note_applied(&self, updates: usize) {
        let mut readings = self.lock();
        readings.unapplied -= updates;
        readings.waiting_since = (readings.unapplied > 0).then(Instant::now);
        readings.last_updated = Some(SystemTime::now());
        let _ = self.first_sync.set(());
    }

    pub fn note_received(&self) {
        let mut readings = self.lock();
        readings.unapplied += 1;
        readings.waiting_since.get_or_insert_with(Instant::now);
    }

    pub fn note_api_error(&self) {
        self.lock().api_errors += 1;
    }

    /// Says that a watch has begun to fail, or works again.
    pub fn note_watch(&self, works: bool) {
        let failing = &mut self.lock().watches_failing;
        *failing = if works { *failing - 1 } else { *failing + 1 };
    }

    pub fn lock(&self) -> MutexGuard<'_, SyncSnapshot> {
        self.snapshot.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SyncSnapshot {
    /// Whether a change has waited too long. Before the first sync we wait for the API server,
    /// which a restart would not mend.
    pub fn is_stale(&self) -> bool {
        let is_late = |since: Instant| since.elapsed() >= STALE_AFTER;
        self.last_updated.is_some() && self.waiting_since.is_some_and(is_late)
    }
}
