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
use super::flow::{Flow, FlowKey, Origin};
use super::table::Slot;
use super::{Flows, OverflowMeter};
use crate::balance::Lease;
use crate::handover::{
    Batch, Binding, CANCEL_INTERVAL, ClaimRecord, DetachedSession, FlowRecord, FlowSelection,
    FrontRecord, HeldSlots, Kind, MAX_SOCKETS, Record,
};
use crate::io::{Calls, Fd, Io, Token};
use crate::worker::{Context, Front, Owner, Ports, RETRY_DELAY};
use crate::{Port, Protocol, Time};

/// The flows that are on their way to another process or worker.
#[derive(Default)]
pub(super) struct Transit {
    departure: Option<Departure>,
    forwarded: HashMap<FlowKey, Box<Forwarded>>,
    rehashing: Rehashing,
    next_cancel: Time,
}

/// A batch that waits for its flows' receives to end.
struct Departure {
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
        self.handover.departure = Some(Departure {
            selection,
            is_all: slots.len() < MAX_SOCKETS,
            parcels: Vec::with_capacity(slots.len()),
            slots,
            reply,
        });
    }

    /// When [`see_off`](Self::see_off) has more to do, if no completion comes first.
    pub(crate) fn deadline(&self) -> Time {
        if self.handover.departure.is_some() || self.handover.rehashing.has_transfers() {
            self.handover.next_cancel
        } else {
            Time::NEVER
        }
    }

    /// Call after [`advance`](Self::advance), when no flow has a datagram to send, and before
    /// receives are started again.
    pub(crate) fn see_off<I: Io>(&mut self, cx: &mut Context<I>, ports: &Ports) {
        if self.deadline() == Time::NEVER {
            return;
        }
        let must_cancel = cx.now >= self.handover.next_cancel;
        if must_cancel {
            self.handover.next_cancel = cx.now + CANCEL_INTERVAL;
        }
        self.advance_transfers(cx, must_cancel);
        let Some(mut departure) = self.handover.departure.take() else {
            return;
        };
        departure.slots.retain(|&slot| {
            let Some(front) = self.table.get(slot).map(|flow| flow.origin.front) else {
                return false;
            };
            let is_held = ports.is_held(front);
            // The slot may have gone to a flow of another port.
            if departure.selection == FlowSelection::Held && !is_held {
                return false;
            }
            if !self.stop_receiving(cx, slot, must_cancel) {
                return true;
            }
            let parcel = self.pack(cx, slot, ports.name(front), !is_held);
            departure.parcels.push(parcel);
            false
        });
        if !departure.slots.is_empty() {
            self.handover.departure = Some(departure);
            return;
        }
        let is_last = match departure.selection {
            // A flow that changed its backend meanwhile has a new slot.
            FlowSelection::Held => self.select(ports, FlowSelection::Held).next().is_none(),
            FlowSelection::Any | FlowSelection::Forwarded => departure.is_all,
        };
        // The receiver waits for as long as it takes.
        let _ = departure.reply.send(Batch {
            parcels: departure.parcels,
            is_last,
            unready: 0,
        });
    }

    /// In place of [`handle_alarm`](Self::handle_alarm) while a predecessor may forward requests,
    /// since a flow that looks idle here may not be.
    pub(crate) fn postpone_alarm<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let Some(flow) = self.table.get(slot) else {
            return self.handle_alarm(cx, slot);
        };
        cx.timers.clear(Owner::Flow(slot), &mut flow.alarm);
        (cx.timers).call_by(
            Owner::Flow(slot),
            &mut flow.alarm,
            cx.now + 10 * RETRY_DELAY,
        );
    }

    /// Whether a port would take the client of a flow's record.
    pub(crate) fn is_welcome(record: &Record, port: &Port) -> bool {
        let key = key_of(record);
        let origin = Origin {
            key,
            listener: port.listener.clone(),
            front: port.socket.shards[0],
            wildcard: false,
            replier: None,
        };
        origin.is_welcome_at(port)
    }

    /// A flow whose client can no longer reach it ends here.
    pub(crate) fn adopt<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        parcel: DetachedSession<Fd>,
        front: Option<&Front>,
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
        let origin = front.map(|front| (Origin::at(front, key), &front.port));
        let origin = origin.filter(|(origin, port)| origin.is_welcome_at(port));
        let (Some((origin, _)), Some((pool, backend)), Kind::Flow(state)) =
            (origin, parcel.home.backend, record.kind)
        else {
            return cx.io.close(fd);
        };
        let lease = Lease::resumed(pool, backend, Protocol::Udp);
        let mut flow = Flow::new(cx, origin, fd, lease);
        flow.set_tlvs(record.claim.map(|claim| claim.tlvs).unwrap_or_default());
        if state.has_sent_header {
            flow.note_header_sent();
        }
        // The predecessor may have begun another flow for a client whose first had left.
        if let Some(earlier) = self.table.find(&key).filter(|_| state.is_current) {
            self.table.supersede(earlier);
        }
        flow.current = state.is_current;
        if !flow.current {
            flow.lease.vacate();
        }
        (flow.bursts, flow.bytes) = (state.bursts, record.bytes);
        (flow.requests, flow.replies_owed) = (state.requests, state.replies_owed);
        flow.opened = cx.now.minus_micros(record.age_us);
        flow.last_active = cx.now.minus_micros(record.idle_us);
        (flow.listed_at, flow.checked_version) = (flow.last_active, 0);
        flow.overflow = OverflowMeter::starting_at(cx.io.calls().datagrams_dropped(fd));
        let listener = flow.origin.listener.clone();
        self.install(cx, flow);
        if listener.state.stats.flows_active.get() > listener.udp_max_flows.get() {
            self.shed(cx);
        }
    }

    fn select(&self, ports: &Ports, selection: FlowSelection) -> impl Iterator<Item = u32> {
        let is_selected = move |&(_, flow): &(u32, &Flow)| {
            selection == FlowSelection::Any || ports.is_held(flow.origin.front)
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
        front: Option<FrontRecord>,
        reads_port: bool,
    ) -> DetachedSession<Fd> {
        let is_current = self.table.flow(slot).current;
        let is_forwarded = reads_port && Self::can_forward(self.table.flow(slot));
        let mut flow = self.table.remove(slot);
        flow.overflow.count(cx.io.calls(), flow.fd, &flow.traffic);
        cx.timers.clear(Owner::Flow(slot), &mut flow.alarm);
        cx.io.forget(flow.fd);
        cx.shared.flows.lower();
        let state = FlowRecord {
            is_current,
            bursts: flow.bursts,
            has_sent_header: flow.has_sent_header(),
            requests: flow.requests,
            replies_owed: flow.replies_owed,
            is_unplaced: self.handover.rehashing.is_unplaced(&flow.origin.key),
        };
        let home = Binding::of(&flow.origin.listener.state, Some(&flow.lease));
        // Leaving the table has freed its place.
        let lease = (home.backend.clone().filter(|_| is_current))
            .map(|(pool, backend)| Lease::resumed(pool, backend, Protocol::Udp));
        let parcel = DetachedSession {
            record: record_of(&flow, &home, front, Kind::Flow(state), cx.now),
            sockets: vec![flow.fd],
            unsent: Default::default(),
            home,
            places: HeldSlots {
                _admission: None,
                _lease: lease,
                is_forwarded,
            },
        };
        if is_forwarded {
            self.start_forwarding(cx, flow, front);
        }
        parcel
    }
}

fn record_of(
    flow: &Flow,
    home: &Binding,
    front: Option<FrontRecord>,
    kind: Kind,
    now: Time,
) -> Record {
    let key = flow.origin.key;
    let has_claim = key.claimed.is_some() || !flow.tlvs.is_empty();
    Record {
        listener: home.listener.name.clone(),
        backend: home.backend_record(),
        front,
        peer: key.peer,
        local: key.local,
        claim: has_claim.then(|| ClaimRecord {
            addresses: key.claimed,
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
        claimed: record.claim.as_ref().and_then(|claim| claim.addresses),
    }
}
