//! The limits that a connection counts against, even while an older process serves it.

use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::balance::{Backend, PoolState};
use crate::snapshot::ListenerState;

/// A connection limit. Two limits are equal if they refer to the same counter.
#[derive(Clone)]
pub enum Limit {
    Listener(Arc<ListenerState>),
    Client(Arc<ListenerState>, IpAddr),
    Backend(Arc<PoolState>, Arc<Backend>),
}

impl Limit {
    /// Changes another process's count against this limit from `before` to `after`, in one step.
    pub(crate) fn recount(&self, before: u32, after: u32) {
        let change = after.wrapping_sub(before);
        match self {
            Self::Listener(listener) => drop(listener.elsewhere.fetch_add(change, SeqCst)),
            Self::Backend(_, backend) => drop(backend.elsewhere.fetch_add(change, SeqCst)),
            Self::Client(listener, client) => {
                let counts = &listener.per_client;
                let mut count = counts.entry(*client).or_insert(0);
                *count = count.wrapping_add(change);
                drop(count);
                counts.remove_if(client, |_, &count| count == 0);
            }
        }
    }

    fn identity(&self) -> (usize, Option<IpAddr>) {
        match self {
            Self::Listener(listener) => (Arc::as_ptr(listener).addr(), None),
            Self::Client(listener, client) => (Arc::as_ptr(listener).addr(), Some(*client)),
            Self::Backend(_, backend) => (Arc::as_ptr(&backend.elsewhere).addr(), None),
        }
    }
}

impl Eq for Limit {}

impl PartialEq for Limit {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Hash for Limit {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
