//! Detaching a worker's flows, and adopting another process's.
//!
//! Flows leave in batches while their ports are still read, and `forwarding` sends their requests
//! meanwhile. So a port is held only for the few flows that began since the last batch.

mod forwarding;
mod handshakes;
mod rehashing;

use std::sync::mpsc;

use foldhash::HashMap;
use ringway_offload::Entry;

use self::forwarding::Forwarded;
use self::rehashing::Rehashing;
use super::flow::{Flow, FlowKey, ReturnPath};
use super::table::Slot;
use super::{Flows, OverflowMeter};
use crate::addr::Protocol;
use crate::balance::BackendPermit;
use crate::context::{Context, PortShard, RETRY_DELAY, TimerKey};
use crate::handover::{
    Batch, Binding, CANCEL_INTERVAL, DetachedSession, FlowSelection, HeldSlots, MAX_SOCKETS,
};
use crate::io::{Fd, Io, Syscalls, Token};
use crate::quic::FlowIds;
use crate::record::{FlowRecord, Kind, ProxyInfo, Record, ShardRecord};
use crate::time::Time;

/// What a handover of flows needs to know of the worker's listening sockets.
pub(crate) trait PortView {
    /// The socket with this descriptor, if the worker still serves it.
    fn shard(&self, fd: Fd) -> Option<&PortShard>;
    /// Whether the worker has stopped reading the socket for a handover.
    fn is_held(&self, fd: Fd) -> bool;
}

/// The flows that are on their way to another process or worker.
#[derive(Default)]
pub(super) struct FlowHandover {
    detach: Option<PendingDetach>,
    forwarded: HashMap<FlowKey, Box<Forwarded>>,
    rehashing: Rehashing,
    next_cancel: Time,
}

/// A batch that waits for its flows' receives to end.
struct PendingDetach {
    selection: FlowSelection,
    slots: Vec<u32>,
    /// Whether `slots` had all the selected flows.
    is_all: bool,
    detached_sessions: Vec<DetachedSession>,
    reply: mpsc::Sender<Batch>,
}

impl FlowHandover {
    pub(super) fn forwarded_flow(&mut self, key: &FlowKey) -> Option<&mut Flow> {
        Some(&mut self.forwarded.get_mut(key)?.flow)
    }
}

impl Flows {
    /// Begins to pack the next batch of flows. The previous batch must have been answered.
    pub(crate) fn release<I: Io>(
        &mut self,
        cx: &Context<I>,
        ports: &impl PortView,
        selection: FlowSelection,
        reply: mpsc::Sender<Batch>,
    ) {
        if selection == FlowSelection::Forwarded {
            let _ = reply.send(self.end_forwarding(cx));
            return;
        }
        let slots = Vec::from_iter(self.select(ports, selection).take(MAX_SOCKETS));
        self.handover.next_cancel = cx.now;
        self.handover.detach = Some(PendingDetach {
            selection,
            is_all: slots.len() < MAX_SOCKETS,
            detached_sessions: Vec::with_capacity(slots.len()),
            slots,
            reply,
        });
    }

    /// When [`try_detach`](Self::try_detach) has more to do, if no completion comes first.
    pub(crate) fn deadline(&self) -> Time {
        if self.handover.detach.is_some() || self.handover.rehashing.has_transfers() {
            self.handover.next_cancel
        } else {
            Time::NEVER
        }
    }

    /// Packs the selected flows whose receives have ended. Call it after
    /// [`advance`](Self::advance), when no flow has a datagram to send, and before receives are
    /// started again.
    pub(crate) fn try_detach<I: Io>(&mut self, cx: &mut Context<I>, ports: &impl PortView) {
        if self.deadline() == Time::NEVER {
            return;
        }
        let must_cancel = cx.now >= self.handover.next_cancel;
        if must_cancel {
            self.handover.next_cancel = cx.now + CANCEL_INTERVAL;
        }
        self.advance_transfers(cx, must_cancel);
        let Some(mut detach) = self.handover.detach.take() else {
            return;
        };
        detach.slots.retain(|&slot| {
            let Some(shard) = self.table.get(slot).map(|flow| flow.path.shard) else {
                return false;
            };
            let is_held = ports.is_held(shard);
            // The slot may have gone to a flow of another port.
            if detach.selection == FlowSelection::Held && !is_held {
                return false;
            }
            if !self.stop_receiving(cx, slot, must_cancel) {
                return true;
            }
            let record = ports.shard(shard).and_then(PortShard::record);
            detach
                .detached_sessions
                .push(self.pack(cx, slot, record, !is_held));
            false
        });
        if !detach.slots.is_empty() {
            self.handover.detach = Some(detach);
            return;
        }
        let is_last = match detach.selection {
            // A flow that changed its backend meanwhile has a new slot.
            FlowSelection::Held => {
                let handshakes = self.pack_handshakes(cx, ports);
                let has_all = handshakes.len() < MAX_SOCKETS;
                detach.detached_sessions.extend(handshakes);
                has_all && self.select(ports, FlowSelection::Held).next().is_none()
            }
            FlowSelection::Any | FlowSelection::Forwarded => detach.is_all,
        };
        // The send cannot fail, since the receiver is kept until the batch has come.
        let _ = detach.reply.send(Batch {
            detached_sessions: detach.detached_sessions,
            is_last,
            unready: 0,
        });
    }

    /// Defers a flow's timer while a predecessor may forward requests, since a flow that looks idle
    /// here may not be.
    pub(crate) fn postpone_timeout<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let Some(flow) = self.table.get(slot) else {
            return self.handle_timeout(cx, slot);
        };
        cx.timers.clear(TimerKey::Flow(slot), &mut flow.timer);
        let at = cx.now + 10 * RETRY_DELAY;
        cx.timers.arm(TimerKey::Flow(slot), &mut flow.timer, at);
    }

    /// Takes in a detached flow, or closes it if its client can no longer reach it.
    pub(crate) fn adopt<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        mut detached: DetachedSession,
        shard: Option<&PortShard>,
        is_unplaced: bool,
    ) {
        if let Kind::Datagrams(lengths) = &detached.record.kind {
            if let Some(shard) = shard {
                self.adopt_handshake(cx, &detached, lengths, shard);
            }
            return;
        }
        let record = detached.record;
        drop(detached.held_slots);
        let key = key_of(&record);
        if let Kind::Requests(count) = record.kind {
            return self.add_requests(cx.now, &key, &record, count);
        }
        let entry = match &record.kind {
            Kind::Flow(state) => state.offload_index.zip(cx.shared.offload.get()),
            _ => None,
        };
        let entry = entry.and_then(|(index, table)| Entry::resume(table, index, 0));
        let socket = detached.sockets.pop().expect("a flow has a socket");
        let fd = Fd::of(&socket);
        self.stop_forwarding(cx, &key, fd);
        if is_unplaced {
            self.handover.rehashing.add(key);
        }
        let path = shard.map(|shard| (ReturnPath::at(shard, key), &shard.port));
        let path = path.filter(|(path, port)| path.is_allowed_on(port));
        let (Some((path, _)), Some((pool, backend)), Kind::Flow(state)) =
            (path, detached.binding.backend, record.kind)
        else {
            return cx.io.close(socket);
        };
        let permit = BackendPermit::resumed(pool, backend, Protocol::Udp);
        let mut flow = Flow::new(cx, path, fd, permit);
        flow.set_tlvs(record.proxied.map(|it| it.tlvs).unwrap_or_default());
        if state.has_sent_header {
            flow.note_header_sent();
        }
        // The predecessor may have opened a second flow for a client after handing over the first.
        // The newer flow replaces the older.
        if let Some(earlier) = self.table.find(&key).filter(|_| state.is_current) {
            self.table.supersede(earlier);
        }
        flow.current = state.is_current;
        if !flow.current {
            flow.permit.release();
        }
        flow.quic = state.quic.filter(|_| flow.path.listener.quic).map(|quic| {
            let table = flow.path.listener.state.quic_ids().clone();
            Box::new(FlowIds::resumed(table, &quic, &flow.permit))
        });
        flow.gro_enabled = state.gro_enabled;
        flow.backend_port = state.backend_port;
        flow.bytes = record.bytes;
        flow.requests = state.requests;
        flow.replies_owed = state.replies_owed;
        flow.opened = cx.now.minus_micros(record.age_us);
        flow.last_active = cx.now.minus_micros(record.idle_us);
        flow.lru_time = flow.last_active;
        flow.checked_version = 0;
        flow.overflow = OverflowMeter::starting_at(cx.io.syscalls().datagrams_dropped(fd));
        let listener = flow.path.listener.clone();
        let slot = self.install(cx, flow, socket);
        if let Some(entry) = entry {
            self.follow_offload(cx, slot, entry, state.was_carried);
        }
        if listener.state.stats.flows_active.get() > listener.udp_max_flows.get() {
            self.shed(cx);
        }
    }

    fn select(&self, ports: &impl PortView, selection: FlowSelection) -> impl Iterator<Item = u32> {
        let is_selected = move |&(_, flow): &(u32, &Flow)| {
            selection == FlowSelection::Any || ports.is_held(flow.path.shard)
        };
        let slots = self.table.slots_by_age();
        let flows = slots.filter_map(|slot| match &self.table.slots[slot as usize] {
            Slot::Live(flow, _) => Some((slot, flow)),
            Slot::Cancelling { .. } => None,
        });
        flows.filter(is_selected).map(|(slot, _)| slot)
    }

    /// Cancels the flow's receive if `must_cancel`. Returns true once none is in flight.
    fn stop_receiving<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, must_cancel: bool) -> bool {
        let flow = self.table.flow(slot);
        if let Some(op) = flow.receiving.filter(|_| must_cancel) {
            cx.io.cancel(Token::new(op, slot), flow.fd);
        }
        flow.receiving.is_none()
    }

    /// Detaches a flow. `reads_port` says that requests for it may still come to this worker.
    fn pack<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        slot: u32,
        shard: Option<ShardRecord>,
        reads_port: bool,
    ) -> DetachedSession {
        let is_current = self.table.flow(slot).current;
        let is_forwarded = reads_port && Self::can_forward(self.table.flow(slot));
        let (mut flow, socket) = self.table.remove(slot);
        flow.overflow
            .count(cx.io.syscalls(), flow.fd, &flow.traffic);
        cx.timers.clear(TimerKey::Flow(slot), &mut flow.timer);
        cx.io.forget(flow.fd);
        cx.shared.budget.flows.lower();
        let (offload_index, was_carried) = flow.detach_offload(cx.now);
        let state = FlowRecord {
            is_current,
            gro_enabled: flow.gro_enabled,
            has_sent_header: flow.has_sent_header(),
            requests: flow.requests,
            replies_owed: flow.replies_owed,
            is_unplaced: self.handover.rehashing.is_unplaced(&flow.path.key),
            offload_index,
            was_carried,
            backend_port: flow.backend_port,
            quic: flow.quic.as_deref().map(FlowIds::record),
        };
        let binding = Binding::of(&flow.path.listener.state, Some(&flow.permit));
        // Removing the flow released its permit, so take another to keep it counted in transit.
        let backend = binding.backend.clone().filter(|_| is_current);
        let permit =
            backend.map(|(pool, backend)| BackendPermit::resumed(pool, backend, Protocol::Udp));
        let detached = DetachedSession {
            record: record_of(&flow, &binding, shard, Kind::Flow(state), cx.now),
            sockets: vec![socket],
            unsent: Default::default(),
            binding,
            held_slots: HeldSlots {
                _admission: None,
                _permit: permit,
                is_forwarded,
            },
        };
        if is_forwarded {
            self.start_forwarding(cx, flow, shard);
        }
        detached
    }
}

impl Flow {
    /// Describes an offloaded flow for a process that has new listening sockets.
    pub(super) fn record_for_recovery(&self, now: Time) -> Record {
        let state = FlowRecord {
            is_current: true,
            gro_enabled: false,
            has_sent_header: false,
            requests: self.requests,
            replies_owed: 0,
            is_unplaced: true,
            offload_index: None,
            was_carried: false,
            backend_port: None,
            quic: None,
        };
        let binding = Binding::of(&self.path.listener.state, Some(&self.permit));
        record_of(self, &binding, None, Kind::Flow(state), now)
    }
}

fn record_of(
    flow: &Flow,
    binding: &Binding,
    shard: Option<ShardRecord>,
    kind: Kind,
    now: Time,
) -> Record {
    let key = flow.path.key;
    let is_proxied = key.proxied.is_some() || !flow.tlvs.is_empty();
    Record {
        listener: binding.listener.name.clone(),
        backend: binding.backend_record(),
        shard,
        peer: key.peer,
        local: key.local,
        flow_index: key.index,
        proxied: is_proxied.then(|| ProxyInfo {
            addresses: key.proxied,
            tlvs: flow.tlvs.clone(),
        }),
        age_us: now.micros_since(flow.opened),
        idle_us: now.micros_since(flow.last_active),
        bytes: flow.bytes,
        kind,
    }
}

fn key_of(record: &Record) -> FlowKey {
    FlowKey {
        peer: record.peer,
        local: record.local,
        proxied: record.proxied_addresses(),
        index: record.flow_index,
    }
}
