//! Forwarding requests for flows that were handed over, while this process still reads their port.
//!
//! Both processes have such a flow's socket. The successor reads the replies, and this process
//! sends the requests, so the backend sees one source port throughout.

use std::sync::Arc;

use crate::context::Context;
use crate::handover::{Batch, Binding, DetachedSession, HeldSlots, MAX_SOCKETS};
use crate::io::{Fd, Io};
use crate::record::{Kind, Record, ShardRecord};
use crate::stats::Direction;
use crate::time::Time;
use crate::udp::Flows;
use crate::udp::flow::{Flow, FlowKey};
use crate::udp::turn_buffer::Payload;

/// A flow that has been packed. Its counts start from zero, and its detached session owns its
/// socket.
pub(super) struct Forwarded {
    pub(super) flow: Flow,
    shard: Option<ShardRecord>,
}

impl Flows {
    /// Sends a request on the socket of a flow that has left. Returns false if the request needs
    /// a new flow.
    pub(in crate::udp) fn forward_for_successor<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        key: &FlowKey,
        payload: &Payload,
    ) -> bool {
        let Some(forwarded) = self.handover.forwarded.get_mut(key) else {
            return false;
        };
        let flow = &mut forwarded.flow;
        self.turn_buffer
            .push(&mut flow.pending[Direction::ToBackend], payload.clone());
        let sent = flow.flush(cx, &self.turn_buffer, Direction::ToBackend);
        if sent.is_err() {
            // The backend is gone, or the successor has ended the flow.
            let fd = flow.fd;
            self.stop_forwarding(cx, key, fd);
            return false;
        }
        flow.requests = flow.requests.saturating_add(1);
        flow.last_active = cx.now;
        true
    }

    /// Whether two processes can serve the flow at once. They cannot if its requests or replies are
    /// limited, since neither could count them all, or if a reply says where requests go.
    pub(super) fn can_forward(flow: &Flow) -> bool {
        let listener = &flow.path.listener;
        let is_counted = listener.udp_replies.is_some() || listener.udp_requests.is_some();
        flow.current && !is_counted && flow.backend_port.is_none()
    }

    pub(super) fn start_forwarding<I: Io>(
        &mut self,
        cx: &Context<I>,
        mut flow: Flow,
        shard: Option<ShardRecord>,
    ) {
        flow.requests = 0;
        flow.bytes = [0; Direction::COUNT];
        let key = flow.path.key;
        let forwarded = Box::new(Forwarded { flow, shard });
        // The flow's descriptor stays open, so it still counts against the budget.
        if self.handover.forwarded.insert(key, forwarded).is_none() {
            cx.shared.budget.flows.raise();
        }
    }

    pub(super) fn stop_forwarding<I: Io>(&mut self, cx: &Context<I>, key: &FlowKey, fd: Fd) {
        let forwarded = &mut self.handover.forwarded;
        if forwarded.get(key).is_some_and(|found| found.flow.fd == fd) {
            forwarded.remove(key);
            cx.shared.budget.flows.lower();
        }
    }

    /// Stops forwarding for the next few flows, and returns what was sent on them.
    pub(super) fn end_forwarding<I: Io>(&mut self, cx: &Context<I>) -> Batch {
        let mut detached_sessions = Vec::new();
        let ended = self.handover.forwarded.extract_if(|_, _| true);
        for (_, forwarded) in ended.take(MAX_SOCKETS) {
            cx.shared.budget.flows.lower();
            if forwarded.flow.requests > 0 {
                detached_sessions.push(forwarded.report(cx.now));
            }
        }
        let is_last = self.handover.forwarded.is_empty();
        if is_last {
            self.handover.forwarded.shrink_to_fit();
        }
        Batch {
            detached_sessions,
            is_last,
            unready: 0,
        }
    }

    /// Adds to a flow's counters the requests that the predecessor forwarded after detaching it.
    pub(super) fn add_requests(&mut self, now: Time, key: &FlowKey, record: &Record, count: u32) {
        let Some(slot) = self.table.find(key) else {
            return;
        };
        let flow = self.table.flow(slot);
        flow.requests = flow.requests.saturating_add(count);
        let bytes = &mut flow.bytes[Direction::ToBackend];
        *bytes = bytes.saturating_add(record.bytes[Direction::ToBackend]);
        flow.last_active = flow.last_active.max(now.minus_micros(record.idle_us));
    }
}

impl Forwarded {
    fn report(self: Box<Self>, now: Time) -> DetachedSession {
        let Self { flow, shard } = *self;
        let binding = Binding {
            listener: Arc::clone(&flow.path.listener.state),
            backend: None,
        };
        let kind = Kind::Requests(flow.requests);
        DetachedSession {
            record: super::record_of(&flow, &binding, shard, kind, now),
            sockets: Vec::new(),
            unsent: Default::default(),
            binding,
            held_slots: HeldSlots::default(),
        }
    }
}
