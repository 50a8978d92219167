//! When the kernel carries a flow.
//!
//! The flow's sockets stay in use for whatever the programs leave to them. So a flow can return to
//! the relay at any time, and does so whenever something may have changed for it.

use std::os::fd::AsFd;

use ringway_offload::{Endpoints, Entry, Offer, State};

use super::Flows;
use super::flow::Flow;
use super::offered::{MIN_REQUESTS, Offload};
use crate::addr::Protocol;
use crate::balance::Step;
use crate::context::Context;
use crate::io::{Io, Syscalls};
use crate::offload::{Counted, note_of, time_of};
use crate::report::Session;
use crate::side::Side;
use crate::stats::{Direction, NotOffloaded};
use crate::time::Time;

/// The `offload_after` of a flow that stays in the relay.
const NEVER: u32 = u32::MAX;

impl Flows {
    /// Counts what the kernel has forwarded, and takes back the flows that it may not keep. Call it
    /// once a second, and after each change of the snapshot.
    pub(crate) fn check_offloaded<I: Io>(&mut self, cx: &Context<I>) {
        let table = &mut self.table;
        self.offloaded
            .retain(|&slot| table.get(slot).is_some_and(|flow| flow.check_offload(cx)));
    }

    /// Offers a flow to the kernel, if it has earned that.
    pub(super) fn consider_offload<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let flow = self.table.flow(slot);
        let is_due = flow.offload_after != NEVER && flow.requests >= flow.offload_after;
        if !is_due || flow.offload.is_some() || flow.bytes[Direction::ToClient] == 0 {
            return;
        }
        match flow.offer(cx) {
            Ok(entry) => self.follow_offload(cx, slot, entry, false),
            Err(cause) => flow.stay_in_relay(cause),
        }
    }

    pub(super) fn follow_offload<I>(
        &mut self,
        cx: &Context<I>,
        slot: u32,
        entry: Entry,
        was_carried: bool,
    ) {
        let flow = self.table.flow(slot);
        let mut offload = Offload::new(entry, flow.bytes, cx.now);
        offload.counted = was_carried.then(|| Counted::new(&flow.path.listener.state, true));
        flow.offload = Some(Box::new(offload));
        self.offloaded.insert(slot);
    }
}

impl Flow {
    /// Adds what the kernel has forwarded to the flow's counts.
    pub(super) fn count_offloaded(&mut self, now: Time) {
        let Some(offload) = &mut self.offload else {
            return;
        };
        let counts = Side::BOTH.map(|side| offload.entry.take_counts(side as usize));
        if offload.entry.state() == State::Carried {
            let count = || Counted::new(&self.path.listener.state, false);
            offload.counted.get_or_insert_with(count);
            self.last_active = self.last_active.max(time_of(offload.entry.last_active()));
        }
        for (side, (datagrams, bytes)) in Side::BOTH.into_iter().zip(counts) {
            self.bytes[side.outward()] += bytes;
            self.traffic.offloaded_bytes.add(bytes);
            for traffic in [&self.traffic.forwarded, &*self.backend_traffic] {
                traffic.datagrams[side.outward()].add(datagrams);
                traffic.bytes[side.outward()].add(bytes);
            }
            if side == Side::Backend && datagrams > 0 {
                let port = self.path.key.local.port();
                let backend = &self.permit.backend;
                backend.record_success(Protocol::Udp, port, Step::Answer, now);
            }
        }
    }

    /// Takes the flow from the programs, and counts the last that they forwarded.
    pub(super) fn end_offload(&mut self, now: Time) {
        self.count_offloaded(now);
        if let Some(offload) = &self.offload {
            offload.entry.withdraw();
            self.count_offloaded(now);
        }
    }

    /// Leaves the flow's entry to whoever adopts the flow, and returns its index and whether the
    /// flow has been counted as offloaded.
    pub(super) fn detach_offload(&mut self, now: Time) -> (Option<u32>, bool) {
        self.count_offloaded(now);
        let offload = self.offload.take();
        let was_carried = offload.as_ref().is_some_and(|it| it.counted.is_some());
        (offload.map(|it| it.entry.detach()), was_carried)
    }

    /// Adds to a session what has happened in the kernel since the last check.
    pub(super) fn with_offload(&self, now: Time, mut session: Session) -> Session {
        if let Some(Offload { entry, counted, .. }) = self.offload.as_deref()
            && (counted.is_some() || entry.state() == State::Carried)
        {
            session.is_offloaded = true;
            session.idle = session.idle.min(now.since(time_of(entry.last_active())));
            for side in Side::BOTH {
                session.bytes[side.outward()] += entry.uncounted_bytes(side as usize);
            }
        }
        session
    }

    /// Returns whether the flow is still offered or carried.
    fn check_offload<I: Io>(&mut self, cx: &Context<I>) -> bool {
        self.count_offloaded(cx.now);
        let is_allowed = self.path.listener.offload_max_rtt.is_some()
            && self.check_rules().is_ok()
            && self.may_stay(cx);
        let Some(offload) = &mut self.offload else {
            return false;
        };
        let is_outdated = offload.is_outdated();
        let has_no_path = !is_outdated && offload.has_no_path(cx.now, self.bytes);
        if is_allowed && !has_no_path && !is_outdated {
            return true;
        }
        self.end_offload(cx.now);
        self.offload = None;
        self.offload_after = self.requests.saturating_add(MIN_REQUESTS);
        if has_no_path {
            self.stay_in_relay(NotOffloaded::Path);
        }
        false
    }

    fn check_rules(&self) -> Result<(), NotOffloaded> {
        let listener = &self.path.listener;
        if listener.transparent || self.path.raw_reply.is_some() {
            return Err(NotOffloaded::Mode);
        }
        let has_headers = self.header_mode.is_some()
            || listener.accept_proxy_from.contains(self.path.key.peer.ip());
        let is_counted = listener.udp_replies.is_some() || listener.udp_requests.is_some();
        let is_read = has_headers || listener.quic;
        if is_read || is_counted || self.backend_port.is_some() || !self.current {
            return Err(NotOffloaded::PerDatagram);
        }
        Ok(())
    }

    fn offer<I: Io>(&self, cx: &mut Context<I>) -> Result<Entry, NotOffloaded> {
        self.check_rules()?;
        let table = cx.shared.offload.get().ok_or(NotOffloaded::Unavailable)?;
        let key = &self.path.key;
        let local = cx.io.syscalls().local_address(self.fd);
        let client = Endpoints {
            local: key.local,
            remote: key.peer,
        };
        let backend = Endpoints {
            local: local.or(Err(NotOffloaded::Path))?,
            remote: self.permit.backend.target(key.local.port()),
        };
        let record = self.record_for_recovery(cx.now);
        let offer = Offer {
            sockets: [self.path.shard.as_fd(), self.fd.as_fd()],
            endpoints: [client, backend],
            // The programs send no events for UDP.
            owner: 0,
            note: &note_of(record),
        };
        Ok(Entry::offer_udp(table, &offer)?)
    }

    fn stay_in_relay(&mut self, cause: NotOffloaded) {
        self.path.listener.state.stats.not_offloaded[cause].add(1);
        self.offload_after = NEVER;
    }
}
