//! What a client holds while it uses a backend, or waits for one.

use std::sync::Arc;

use super::{Backend, PoolState, Waiter};
use crate::addr::Protocol;
use crate::loop_detect::LoopGuard;

/// Counts one session towards a backend's load and limit, until it is dropped.
pub(crate) struct BackendPermit {
    pub(crate) backend: Arc<Backend>,
    pub(crate) pool: Arc<PoolState>,
    pub(crate) mark: u32,
    pub(crate) protocol: Protocol,
    /// The session's entry in the loop table. It is set once dialled, if the backend is on this
    /// host.
    pub(crate) loop_guard: Option<Box<LoopGuard>>,

    is_counted: bool,
}

/// A place in a pool's queue, given up on drop.
pub(crate) struct Ticket {
    pub(crate) pool: Arc<PoolState>,
    number: u64,
}

impl BackendPermit {
    /// Counts a session that has its backend already, even if that exceeds the backend's limit.
    pub(crate) fn resumed(pool: Arc<PoolState>, backend: Arc<Backend>, protocol: Protocol) -> Self {
        backend.stats.active.raise();
        Self::counted(pool, backend, protocol, 0)
    }

    /// Makes a permit for a session that the caller has already added to the backend's active
    /// count.
    pub(super) fn counted(
        pool: Arc<PoolState>,
        backend: Arc<Backend>,
        protocol: Protocol,
        mark: u32,
    ) -> Self {
        Self {
            backend,
            pool,
            mark,
            protocol,
            loop_guard: None,
            is_counted: true,
        }
    }

    pub(crate) fn is_counted(&self) -> bool {
        self.is_counted
    }

    /// Stops counting towards the backend's load and limit.
    pub(crate) fn release(&mut self) {
        if std::mem::take(&mut self.is_counted) {
            self.backend.stats.active.lower();
        }
    }
}

impl Drop for BackendPermit {
    fn drop(&mut self) {
        self.release();
    }
}

impl Ticket {
    /// Joins the queue, unless `limit` clients wait already.
    pub(crate) fn take(pool: Arc<PoolState>, waiter: Waiter, limit: Option<u32>) -> Option<Self> {
        let number = pool.queue.push(waiter, limit)?;
        Some(Self { pool, number })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.pool.queue.remove(self.number);
    }
}
