//! Backends that have left their pool and may still have connections.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::Backend;

/// The backends that a pool has lost.
///
/// A backend that returns is taken from here, so that its earlier connections still count towards
/// its limit and still follow its health. The list is bounded by the connections.
#[derive(Default)]
pub struct RemovedBackends(Mutex<ByAddress>);

/// Backends by address. Each value is a list, since several backends of a pool can share an
/// address.
type ByAddress = BTreeMap<SocketAddr, Vec<Arc<Backend>>>;

impl RemovedBackends {
    pub fn insert(&self, backend: Arc<Backend>) {
        backend.is_removed.store(true, Relaxed);
        let mut all = self.0.lock();
        all.entry(backend.address).or_default().push(backend);
    }

    /// Takes out a backend with this address, by preference the one with this name.
    pub fn take(&self, name: &str, address: SocketAddr) -> Option<Arc<Backend>> {
        let mut all = self.0.lock();
        let at_address = all.get_mut(&address).filter(|found| !found.is_empty())?;
        let namesake = at_address.iter().position(|found| found.name == name);
        let backend = at_address.remove(namesake.unwrap_or(0));
        backend.is_removed.store(false, Relaxed);
        Some(backend)
    }

    /// The backends that have connections or flows now.
    pub fn in_use(&self) -> Vec<Arc<Backend>> {
        let all = self.0.lock();
        let backends = all.values().flatten();
        backends.filter(|found| is_active(found)).cloned().collect()
    }

    /// Forgets the backends that have no connection and can get none, since no snapshot has them.
    /// Returns whether any are left.
    pub fn prune(&self) -> bool {
        let mut all = self.0.lock();
        all.retain(|_, at_address| {
            at_address.retain(|backend| is_active(backend) || Arc::strong_count(backend) > 1);
            !at_address.is_empty()
        });
        !all.is_empty()
    }
}

fn is_active(backend: &Backend) -> bool {
    backend.stats.active.get() > 0
}
