//! A worker's table of flows, and their LRU order.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::flow::{Flow, FlowKey};
use crate::context::TimerHandle;
use crate::io::{Fd, Op};
use crate::snapshot::ListenerState;
use crate::time::Time;

#[derive(Default)]
pub(super) struct FlowTable {
    pub(super) slots: Slab<Slot>,
    /// The flow that gets each client's next datagram. The hash is randomly seeded, since clients
    /// choose the keys.
    current: HashMap<FlowKey, u32>,
    /// Each listener's flows, by when they were last known to be active. A busy flow is moved up
    /// only when it comes to be evicted, so that datagrams need not touch the list.
    lru: HashMap<ListenerId, BTreeSet<(Time, u32)>>,
    live: usize,
}

#[expect(clippy::large_enum_variant, reason = "nearly every slot is live")]
pub(super) enum Slot {
    /// The flow, and the socket that its `fd` names.
    Live(Flow, OwnedFd),
    /// The flow's socket is closed, but its receive has yet to complete. `fd` only identifies the
    /// receive to the engine.
    Cancelling { op: Op, fd: Fd, timer: TimerHandle },
}

/// Identifies a listener by its state's address, which is unique while any of its flows lives.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct ListenerId(usize);

impl FlowTable {
    pub(super) fn insert(&mut self, flow: Flow, socket: OwnedFd) -> u32 {
        let slot = self.slots.vacant_key() as u32;
        if flow.current {
            self.current.insert(flow.path.key, slot);
        }
        self.slots.insert(Slot::Live(flow, socket));
        self.lru_insert(slot);
        self.live += 1;
        slot
    }

    /// Removes a flow, and returns it with its socket. The slot stays taken while a receive is in
    /// flight.
    pub(super) fn remove(&mut self, slot: u32) -> (Flow, OwnedFd) {
        self.supersede(slot);
        self.lru_remove(slot);
        self.live -= 1;
        let flow = self.flow(slot);
        let removed = if let Some(op) = flow.receiving {
            let cancelling = Slot::Cancelling {
                op,
                fd: flow.fd,
                timer: TimerHandle::default(),
            };
            std::mem::replace(&mut self.slots[slot as usize], cancelling)
        } else {
            self.slots.remove(slot as usize)
        };
        match removed {
            Slot::Live(flow, socket) => (flow, socket),
            Slot::Cancelling { .. } => unreachable!("it was live above"),
        }
    }

    /// Keeps the flow only for its replies, so that the client's next request begins a new one.
    pub(super) fn supersede(&mut self, slot: u32) {
        let flow = self.flow(slot);
        if std::mem::take(&mut flow.current) {
            // Release the permit, which the client's next flow may need if the backend has a limit.
            flow.permit.release();
            let key = flow.path.key;
            self.current.remove(&key);
        }
    }

    pub(super) fn find(&self, key: &FlowKey) -> Option<u32> {
        self.current.get(key).copied()
    }

    pub(super) fn get(&mut self, slot: u32) -> Option<&mut Flow> {
        match self.slots.get_mut(slot as usize)? {
            Slot::Live(flow, _) => Some(flow),
            Slot::Cancelling { .. } => None,
        }
    }

    /// Returns the flow in a slot that is known to be live.
    pub(super) fn flow(&mut self, slot: u32) -> &mut Flow {
        self.get(slot).expect("a live flow")
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Flow)> {
        self.slots.iter().filter_map(|(slot, entry)| match entry {
            Slot::Live(flow, _) => Some((slot as u32, flow)),
            Slot::Cancelling { .. } => None,
        })
    }

    /// The live flows, each listener's oldest first. Unlike `iter`, it passes over no free slots.
    pub(super) fn slots_by_age(&self) -> impl Iterator<Item = u32> {
        self.lru.values().flatten().map(|&(_, slot)| slot)
    }

    pub(super) fn live(&self) -> usize {
        self.live
    }

    pub(super) fn count(&self, listener: ListenerId) -> usize {
        self.lru.get(&listener).map_or(0, BTreeSet::len)
    }

    pub(super) fn listeners(&self) -> impl Iterator<Item = ListenerId> {
        self.lru.keys().copied()
    }

    /// The listener's flow that has been quiet for longest.
    pub(super) fn oldest(&mut self, listener: ListenerId) -> Option<u32> {
        let flows = self.lru.get_mut(&listener)?;
        loop {
            let &(lru_time, slot) = flows.first()?;
            match &mut self.slots[slot as usize] {
                Slot::Live(flow, _) if flow.last_active > lru_time => {
                    flows.pop_first();
                    flow.lru_time = flow.last_active;
                    flows.insert((flow.lru_time, slot));
                }
                _ => return Some(slot),
            }
        }
    }

    /// Returns the oldest flow of the listener with the most flows, so that a flood on one listener
    /// evicts that listener's own flows.
    pub(super) fn eviction_candidate(&mut self) -> Option<u32> {
        let lists = self.lru.iter();
        let sizes = lists.filter_map(|(&id, flows)| Some((flows.len(), *flows.first()?, id)));
        let (.., listener) = sizes.max()?;
        self.oldest(listener)
    }

    /// Adds the flow to its listener's LRU list and active count.
    pub(super) fn lru_insert(&mut self, slot: u32) {
        let flow = self.flow(slot);
        let state = &flow.path.listener.state;
        state.stats.flows_active.raise();
        let listener = ListenerId::of(state);
        let lru_time = flow.lru_time;
        let flows = self.lru.entry(listener).or_default();
        flows.insert((lru_time, slot));
    }

    pub(super) fn lru_remove(&mut self, slot: u32) {
        let flow = self.flow(slot);
        let state = &flow.path.listener.state;
        state.stats.flows_active.lower();
        let listener = ListenerId::of(state);
        let lru_time = flow.lru_time;
        let flows = self.lru.get_mut(&listener).expect("a listed flow");
        flows.remove(&(lru_time, slot));
        if flows.is_empty() {
            self.lru.remove(&listener);
        }
    }

    pub(super) fn shrink(&mut self) {
        self.slots.shrink_to_fit();
        self.current.shrink_to_fit();
    }
}

impl ListenerId {
    pub(super) fn of(state: &Arc<ListenerState>) -> Self {
        Self(Arc::as_ptr(state).addr())
    }
}
