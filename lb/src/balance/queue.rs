//! Clients waiting for a backend to have room, in order of arrival over all workers.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

/// A pool's queue. The descriptor budget bounds it, since each waiter is an accepted connection.
#[derive(Default)]
pub(crate) struct Queue {
    /// Whether anyone waits. It saves taking the lock while the queue is empty.
    occupied: AtomicBool,
    waiters: Mutex<BTreeMap<u64, Waiter>>,
}

/// Where to find a waiting connection.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Waiter {
    pub(crate) worker: usize,
    pub(crate) slot: u32,
}

impl Queue {
    pub(crate) fn first(&self) -> Option<Waiter> {
        if !self.occupied.load(SeqCst) {
            return None;
        }
        self.waiters.lock().values().next().copied()
    }

    pub(super) fn len(&self) -> usize {
        self.waiters.lock().len()
    }

    /// Appends a waiter, unless there are `limit` already. Returns the number to remove it by.
    pub(super) fn push(&self, waiter: Waiter, limit: Option<u32>) -> Option<u64> {
        let mut waiters = self.waiters.lock();
        if limit.is_some_and(|limit| waiters.len() >= limit as usize) {
            return None;
        }
        let number = waiters.last_key_value().map_or(0, |(last, _)| last + 1);
        waiters.insert(number, waiter);
        self.occupied.store(true, SeqCst);
        Some(number)
    }

    pub(super) fn remove(&self, number: u64) {
        let mut waiters = self.waiters.lock();
        waiters.remove(&number);
        self.occupied.store(!waiters.is_empty(), SeqCst);
    }
}
