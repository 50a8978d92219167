//! Giving up a worker's flows, and taking in another process's.
//!
//! Flows leave in batches while their ports are still read, and `forwarding` sends their requests
//! meanwhile. So a port is held only for the few flows that began since the last batch.

mod forwarding;
mod rehashing;

use std::sync::mpsc;

use foldhash::HashMap;

use self::forwarding::Forwarded;
use self::rehashing::Rehashing;
use super::flow::{Flow, FlowKey, ReturnPath};
use super::table::Slot;
use super::{Flows, OverflowMeter};
use crate::balance::BackendPermit;
use crate::handover::{
    Batch, Binding, CANCEL_INTERVAL, DetachedSession, FlowRecord, FlowSelection, HeldSlots, Kind,
    MAX_SOCKETS, ProxyRecord, Record, ShardRecord,
};
use crate::io::{Fd, Io, Syscalls, Token};
use crate::worker::{Context, PortShard, Ports, RETRY_DELAY, TimerKey};
use crate::{Port, Protocol, Time};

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
    parcels: Vec<DetachedSession<Fd>>,
    reply: mpsc::Sender<Batch<Fd>>,
}

impl Flows {
    /// Begins to pack the next batch. One must have been answered before another is asked for.
    pub(crate) fn release<I: Io>(
        &mut self,
        cx: &Context<I>,
        ports: &Ports,
        selection: FlowSelection,
        reply: mpsc::Sender<Batch<Fd>>,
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
            parcels: Vec::with_capacity(slots.len()),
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

    /// Call after [`advance`](Self::advance), when no flow has a datagram to send, and before
    /// receives are started again.
    pub(crate) fn try_detach<I: Io>(&mut self, cx: &mut Context<I>, ports: &Ports) {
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
            let parcel = self.pack(cx, slot, ports.name(shard), !is_held);
            detach.parcels.push(parcel);
            false
        });
        if !detach.slots.is_empty() {
            self.handover.detach = Some(detach);
            return;
        }
        let is_last = match detach.selection {
            // A flow that changed its backend meanwhile has a new slot.
            FlowSelection::Held => self.select(ports, FlowSelection::Held).next().is_none(),
            FlowSelection::Any | FlowSelection::Forwarded => detach.is_all,
        };
        // The receiver waits for as long as it takes.
        let _ = detach.reply.send(Batch {
            parcels: detach.parcels,
            is_last,
            unready: 0,
        });
    }

    /// In place of [`handle_timeout`](Self::handle_timeout) while a predecessor may forward requests,
    /// since a flow that looks idle here may not be.
    pub(crate) fn postpone_timeout<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let Some(flow) = self.table.get(slot) else {
            return self.handle_timeout(cx, slot);
        };
        cx.timers.clear(TimerKey::Flow(slot), &mut flow.timer);
        (cx.timers).arm(
            TimerKey::Flow(slot),
            &mut flow.timer,
            cx.now + 10 * RETRY_DELAY,
        );
    }

    /// Whether a port would take the client of a flow's record.
    pub(crate) fn is_welcome(record: &Record, port: &Port) -> bool {
        let key = key_of(record);
        let path = ReturnPath {
            key,
            listener: port.listener.clone(),
            shard: port.socket.shards[0],
            wildcard: false,
            raw_reply: None,
        };
        path.is_allowed_on(port)
    }

    /// A flow whose client can no longer reach it ends here.
    pub(crate) fn adopt<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        parcel: DetachedSession<Fd>,
        shard: Option<&PortShard>,
        is_unplaced: bool,
    ) {
        let record = parcel.record;
        drop(parcel.places);
        let key = key_of(&record);
        if let Kind::Requests(count) = record.kind {
            return self.add_requests(cx.now, &key, &record, count);
        }
        let fd = parcel.sockets[0];
        self.stop_forwarding(cx, &key, fd);
        if is_unplaced {
            self.handover.rehashing.add(key);
        }
        let path = shard.map(|shard| (ReturnPath::at(shard, key), &shard.port));
        let path = path.filter(|(path, port)| path.is_allowed_on(port));
        let (Some((path, _)), Some((pool, backend)), Kind::Flow(state)) =
            (path, parcel.home.backend, record.kind)
        else {
            return cx.io.close(fd);
        };
        let permit = BackendPermit::resumed(pool, backend, Protocol::Udp);
        let mut flow = Flow::new(cx, path, fd, permit);
        flow.set_tlvs(
            record
                .proxied
                .map(|proxied| proxied.tlvs)
                .unwrap_or_default(),
        );
        if state.has_sent_header {
            flow.note_header_sent();
        }
        // The predecessor may have begun another flow for a client whose first had left.
        if let Some(earlier) = self.table.find(&key).filter(|_| state.is_current) {
            self.table.supersede(earlier);
        }
        flow.current = state.is_current;
        if !flow.current {
            flow.permit.release();
        }
        (flow.gro_enabled, flow.bytes) = (state.gro_enabled, record.bytes);
        (flow.requests, flow.replies_owed) = (state.requests, state.replies_owed);
        flow.opened = cx.now.minus_micros(record.age_us);
        flow.last_active = cx.now.minus_micros(record.idle_us);
        (flow.lru_time, flow.checked_version) = (flow.last_active, 0);
        flow.overflow = OverflowMeter::starting_at(cx.io.syscalls().datagrams_dropped(fd));
        let listener = flow.path.listener.clone();
        self.install(cx, flow);
        if listener.state.stats.flows_active.get() > listener.udp_max_flows.get() {
            self.shed(cx);
        }
    }

    fn select(&self, ports: &Ports, selection: FlowSelection) -> impl Iterator<Item = u32> {
        let is_selected = move |&(_, flow): &(u32, &Flow)| {
            selection == FlowSelection::Any || ports.is_held(flow.path.shard)
        };
        let slots = self.table.slots_by_age();
        let flows = slots.filter_map(|slot| match &self.table.slots[slot as usize] {
            Slot::Live(flow) => Some((slot, flow)),
            Slot::Cancelling { .. } => None,
        });
        flows.filter(is_selected).map(|(slot, _)| slot)
    }

    /// Returns true once the flow has no receive in flight.
    fn stop_receiving<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, must_cancel: bool) -> bool {
        let flow = self.table.flow(slot);
        if let Some(op) = flow.receiving.filter(|_| must_cancel) {
            cx.io.cancel(Token::new(op, slot), flow.fd);
        }
        flow.receiving.is_none()
    }

    /// `reads_port` says that requests for the flow may still come to this worker.
    fn pack<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        slot: u32,
        shard: Option<ShardRecord>,
        reads_port: bool,
    ) -> DetachedSession<Fd> {
        let is_current = self.table.flow(slot).current;
        let is_forwarded = reads_port && Self::can_forward(self.table.flow(slot));
        let mut flow = self.table.remove(slot);
        flow.overflow
            .count(cx.io.syscalls(), flow.fd, &flow.traffic);
        cx.timers.clear(TimerKey::Flow(slot), &mut flow.timer);
        cx.io.forget(flow.fd);
        cx.shared.flows.lower();
        let state = FlowRecord {
            is_current,
            gro_enabled: flow.gro_enabled,
            has_sent_header: flow.has_sent_header(),
            requests: flow.requests,
            replies_owed: flow.replies_owed,
            is_unplaced: self.handover.rehashing.is_unplaced(&flow.path.key),
        };
        let home = Binding::of(&flow.path.listener.state, Some(&flow.permit));
        // Leaving the table has freed its place.
        let permit = (home.backend.clone().filter(|_| is_current))
            .map(|(pool, backend)| BackendPermit::resumed(pool, backend, Protocol::Udp));
        let parcel = DetachedSession {
            record: record_of(&flow, &home, shard, Kind::Flow(state), cx.now),
            sockets: vec![flow.fd],
            unsent: Default::default(),
            home,
            places: HeldSlots {
                _admission: None,
                _permit: permit,
                is_forwarded,
            },
        };
        if is_forwarded {
            self.start_forwarding(cx, flow, shard);
        }
        parcel
    }
}

fn record_of(
    flow: &Flow,
    home: &Binding,
    shard: Option<ShardRecord>,
    kind: Kind,
    now: Time,
) -> Record {
    let key = flow.path.key;
    let is_proxied = key.proxied.is_some() || !flow.tlvs.is_empty();
    Record {
        listener: home.listener.name.clone(),
        backend: home.backend_record(),
        shard,
        peer: key.peer,
        local: key.local,
        proxied: is_proxied.then(|| ProxyRecord {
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
        proxied: record
            .proxied
            .as_ref()
            .and_then(|proxied| proxied.addresses),
    }
}
