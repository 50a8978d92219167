//! How well we keep up with the cluster, for the health routes and the metrics.

use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use tracing::info;

/// How long an update may wait before we count as stale, as in kube-proxy with its default sync
/// period.
const STALE_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct SyncStatus {
    snapshot: Mutex<SyncSnapshot>,
    first_sync: tokio::sync::SetOnce<()>,
}

#[derive(Clone, Default)]
pub struct SyncSnapshot {
    /// When a change was last put into effect; `None` before the first sync. The state file's lists
    /// count as a first sync, at their own time.
    pub last_updated: Option<SystemTime>,
    /// Whether some of what is served has come from the state file, and not from the API server.
    pub is_from_state_file: bool,
    /// Whether our Node is being deleted, or has been.
    pub node_is_leaving: bool,
    /// Only in the edge role: whether this replica gives out addresses.
    pub is_leader: Option<bool>,
    pub services: usize,
    /// Only in the node role: how its Services are carried.
    pub paths: Option<PathCounts>,
    pub warnings: usize,
    pub watches_failing: usize,
    pub api_errors: u64,
    /// When the state file's lists were heard, while any of them is in use.
    stored_at: Option<SystemTime>,
    /// The state file's lists that the API server has yet to replace.
    stored_lists: usize,
    /// How many updates must be applied before the last replacement is in effect.
    until_replaced: usize,
    unapplied: usize,
    waiting_since: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
pub struct PathCounts {
    pub proxy: usize,
    pub kernel: usize,
    /// The Services on the proxy path of a host with a policy engine.
    pub bypassing_policy: usize,
}

impl SyncStatus {
    /// Waits until the cluster's first lists are in effect.
    pub async fn wait_first_sync(&self) {
        self.first_sync.wait().await;
    }

    pub fn read(&self) -> SyncSnapshot {
        self.lock().clone()
    }

    /// Counts this many of the received updates as in effect.
    pub fn note_applied(&self, updates: usize) {
        let mut snapshot = self.lock();
        snapshot.unapplied -= updates;
        snapshot.waiting_since = (snapshot.unapplied > 0).then(Instant::now);
        snapshot.until_replaced = snapshot.until_replaced.saturating_sub(updates);
        if snapshot.stored_lists + snapshot.until_replaced == 0 {
            snapshot.stored_at = None;
            if snapshot.is_from_state_file {
                info!("the API server's lists have replaced those of the state file");
            }
        }
        snapshot.is_from_state_file = snapshot.stored_at.is_some();
        snapshot.last_updated = Some(snapshot.stored_at.unwrap_or_else(SystemTime::now));
        let _ = self.first_sync.set(());
    }

    pub(crate) fn note_received(&self) {
        let mut snapshot = self.lock();
        snapshot.unapplied += 1;
        snapshot.waiting_since.get_or_insert_with(Instant::now);
    }

    /// Records that a list from the state file is about to be received.
    pub(crate) fn note_stored_list(&self, heard_at: SystemTime) {
        let mut snapshot = self.lock();
        snapshot.stored_lists += 1;
        snapshot.stored_at = Some(heard_at);
    }

    /// Records that the next update to be received replaces such a list.
    pub(crate) fn note_replacement(&self) {
        let mut snapshot = self.lock();
        snapshot.stored_lists -= 1;
        snapshot.until_replaced = snapshot.unapplied + 1;
    }

    pub(crate) fn note_api_error(&self) {
        self.lock().api_errors += 1;
    }

    /// Records that a watch has begun to fail, or works again.
    pub(crate) fn note_watch(&self, works: bool) {
        let failing = &mut self.lock().watches_failing;
        *failing = if works { *failing - 1 } else { *failing + 1 };
    }

    pub fn lock(&self) -> MutexGuard<'_, SyncSnapshot> {
        self.snapshot.lock()
    }
}

impl SyncSnapshot {
    /// Whether all that is served has come from the API server since this process started.
    pub fn is_synced(&self) -> bool {
        self.last_updated.is_some() && !self.is_from_state_file
    }

    /// Whether an update has waited too long to be applied. It is false before the first sync: we
    /// are then waiting for the API server, and a restart by the liveness probe would not help.
    pub fn is_stale(&self) -> bool {
        let is_late = |since: Instant| since.elapsed() >= STALE_AFTER;
        self.last_updated.is_some() && self.waiting_since.is_some_and(is_late)
    }
}
