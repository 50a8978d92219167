//! When a connection is offered to the kernel, and what becomes of the offer.
//!
//! The relay goes on after an offer, and the programs choose the moment at which they take over.

use std::mem;
use std::os::fd::AsFd;
use std::time::Duration;

use ringway_offload::{Endpoints, Entry, Offer, State};

use super::{Connection, Stage};
use crate::context::Context;
use crate::io::{Io, Syscalls};
use crate::offload::{Counted, Owner, note_of};
use crate::record::{EndRecord, OffloadRecord};
use crate::report::{CloseReason, Phase, Session};
use crate::side::Side;
use crate::snapshot::Listener;
use crate::stats::{NotOffloaded, TcpError};
use crate::tcp::carried::Carried;
use crate::tcp::offered::Offered;
use crate::time::{Time, micros};

/// A connection is offered after this many reads, or this many bytes. For a shorter one, the offer
/// would cost more than it saves.
const MIN_READS: u8 = 6;
const MIN_BYTES: u64 = 128 << 10;

/// The state of a connection that the kernel carries, or yet may.
pub(super) struct Offload {
    max_rtt: Duration,
    /// The length of the PROXY header that was taken from the client's stream.
    pub(super) removed: u32,
    /// The length of the one that was put ahead of it.
    pub(super) added: u32,
    /// Whether an earlier process has counted the connection as offloaded.
    was_carried: bool,
    progress: Progress,
}

enum Progress {
    Earning {
        reads: u8,
        /// The relay's count at the last of them.
        bytes: u64,
    },
    Offered(Offered),
    Carried(Carried),
}

impl Offload {
    pub(super) fn for_client_of(listener: &Listener) -> Option<Box<Self>> {
        Some(Box::new(Self {
            max_rtt: listener.offload_max_rtt?,
            removed: 0,
            added: 0,
            was_carried: false,
            progress: Progress::Earning { reads: 0, bytes: 0 },
        }))
    }

    /// Leaves the connection's entry to whoever adopts the record.
    pub(super) fn pack(self) -> OffloadRecord {
        let record = self.record();
        let entry = match self.progress {
            Progress::Earning { .. } => None,
            Progress::Offered(offered) => Some(offered.entry),
            Progress::Carried(carried) => Some(carried.entry),
        };
        OffloadRecord {
            index: entry.map(Entry::detach),
            ..record
        }
    }

    fn record(&self) -> OffloadRecord {
        OffloadRecord {
            max_rtt_us: micros(self.max_rtt),
            removed: self.removed,
            added: self.added,
            index: None,
            was_carried: self.was_carried || matches!(self.progress, Progress::Carried(_)),
        }
    }
}

impl Connection {
    /// Advances the offload of an established connection. Returns true if the kernel carries it,
    /// and the relay must rest.
    pub(super) fn advance_offload<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        slot: u32,
    ) -> Result<bool, CloseReason> {
        self.notice_switch();
        let is_removed = self.has_removed_backend();
        let Some(offload) = &mut self.offload else {
            return Ok(false);
        };
        let Progress::Carried(carried) = &mut offload.progress else {
            if let Err(cause) = self.pursue_offer(cx, slot) {
                self.stay_in_relay(cause);
            }
            return Ok(false);
        };
        // What the relay still holds has not been acknowledged, so its sender will repeat it.
        self.relay.cancel_io(cx);
        let reason = carried.advance(cx.now, &mut self.relay, &self.listener, is_removed);
        self.check_answer(cx.now);
        reason.map_or(Ok(true), Err)
    }

    /// Takes the connection from the programs. Call it before the sockets are closed.
    pub(super) fn end_offload(&mut self) {
        if let Some(Progress::Offered(offered)) = self.progress() {
            offered.entry.withdraw_offer();
        }
        self.notice_switch();
        match self.offload.as_ref().map(|offload| &offload.progress) {
            Some(Progress::Carried(carried)) => carried.end(&mut self.relay),
            Some(Progress::Offered(_)) => self.stay_in_relay(NotOffloaded::Closing),
            Some(Progress::Earning { .. }) | None => {}
        }
    }

    /// Whether the kernel carries the connection, so that its sockets say nothing of it.
    pub(super) fn is_offloaded(&mut self) -> bool {
        self.notice_switch();
        matches!(self.progress(), Some(Progress::Carried(_)))
    }

    /// Returns when the connection must be checked next, given what its relay needs.
    pub(super) fn offload_deadline(&self, of_relay: Time) -> Time {
        match self.progress().filter(|_| self.stage == Stage::Relaying) {
            Some(Progress::Carried(carried)) => carried.deadline(&self.relay, &self.listener),
            Some(Progress::Offered(offered)) => of_relay.min(offered.deadline()),
            Some(Progress::Earning { .. }) | None => of_relay,
        }
    }

    /// Adds to a session what has happened in the kernel since the last check.
    pub(super) fn with_offload(&self, now: Time, mut session: Session) -> Session {
        if let Some(Progress::Carried(carried)) = self.progress() {
            session.is_offloaded = true;
            session.idle = session.idle.min(now.since(carried.last_active()));
            for side in Side::BOTH {
                let bytes = &mut session.bytes[side.outward()];
                *bytes = carried.bytes_from(side).max(*bytes);
            }
            if session.phase == Phase::Open && carried.first_fin().is_some() {
                session.phase = Phase::HalfClosed;
            }
        }
        session
    }

    /// Continues the offload of an adopted connection.
    pub(super) fn resume_offload<I>(&mut self, cx: &Context<I>, slot: u32, record: OffloadRecord) {
        let mut progress = Progress::Earning { reads: 0, bytes: 0 };
        if let Some(index) = record.index {
            let table = cx.shared.offload.get().filter(|_| self.permit.is_some());
            let resume = |table| Entry::resume(table, index, owner(cx, slot));
            let Some(entry) = table.and_then(resume) else {
                // The sockets may be out of date, so the relay cannot go on with them.
                return self.abort(TcpError::OutOfResources);
            };
            progress = Progress::Offered(Offered::new(entry, cx.now, &self.relay));
        }
        self.offload = Some(Box::new(Offload {
            max_rtt: Duration::from_micros(record.max_rtt_us),
            removed: record.removed,
            added: record.added,
            was_carried: record.was_carried,
            progress,
        }));
    }

    fn progress(&self) -> Option<&Progress> {
        self.offload.as_ref().map(|offload| &offload.progress)
    }

    fn notice_switch(&mut self) {
        let is_taken = |offload: &mut Box<Offload>| match &offload.progress {
            Progress::Offered(offered) => {
                matches!(offered.entry.state(), State::Carried | State::Closed)
            }
            Progress::Earning { .. } | Progress::Carried(_) => false,
        };
        let Some(mut offload) = self.offload.take_if(is_taken) else {
            return;
        };
        if let Progress::Offered(Offered { entry, .. }) = offload.progress {
            let counted = Counted::new(&self.listener.state, offload.was_carried);
            let carried = Carried::new(entry, offload.removed, &self.relay, counted);
            offload.progress = Progress::Carried(carried);
        }
        self.offload = Some(offload);
    }

    /// Makes the offer once it is earned, and follows it.
    fn pursue_offer<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> Result<(), NotOffloaded> {
        let offload = self.offload.as_mut().expect("checked by the caller");
        match &mut offload.progress {
            Progress::Earning { .. } if self.relay.is_closing() => self.offload = None,
            Progress::Earning { reads, bytes } => {
                let total = self.relay.bytes.iter().sum();
                *reads += u8::from(mem::replace(bytes, total) != total);
                if *reads >= MIN_READS || total >= MIN_BYTES {
                    self.offer(cx, slot)?;
                }
            }
            Progress::Offered(offered) => offered.advance(cx.now, &self.relay)?,
            Progress::Carried(_) => {}
        }
        Ok(())
    }

    fn offer<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> Result<(), NotOffloaded> {
        if self.has_tls() {
            return Err(NotOffloaded::Tls);
        }
        if self.listener.transparent {
            return Err(NotOffloaded::Mode);
        }
        let table = cx.shared.offload.get().ok_or(NotOffloaded::Unavailable)?;
        let (Some(offload), Some(permit)) = (&self.offload, &self.permit) else {
            unreachable!("the connection is established, and has earned an offer");
        };
        if permit.backend.socket_path().is_some() {
            return Err(NotOffloaded::Family);
        }
        let [client, backend] = self.relay.sockets();
        let mut endpoints = |fd, remote| {
            let local = cx.io.syscalls().local_address(fd);
            let local = local.or(Err(NotOffloaded::Closing))?;
            Ok::<_, NotOffloaded>(Endpoints { local, remote })
        };
        let endpoints = [
            endpoints(client, self.peer)?,
            endpoints(backend, permit.backend.target(self.local.port()))?,
        ];
        let record = self.record(cx.now, [EndRecord::OPEN; 2], Some(offload.record()));
        let offer = Offer {
            sockets: [client.as_fd(), backend.as_fd()],
            endpoints,
            owner: owner(cx, slot),
            note: &note_of(record),
        };
        let growth = offload.added.wrapping_sub(offload.removed).cast_signed();
        let entry = Entry::offer_tcp(table, &offer, growth, offload.max_rtt)?;
        if let Some(offload) = &mut self.offload {
            offload.progress = Progress::Offered(Offered::new(entry, cx.now, &self.relay));
        }
        Ok(())
    }

    pub(super) fn stay_in_relay(&mut self, cause: NotOffloaded) {
        self.listener.state.stats.not_offloaded[cause].add(1);
        self.offload = None;
    }
}

fn owner<I>(cx: &Context<I>, slot: u32) -> u64 {
    let worker = cx.worker;
    Owner { worker, slot }.into()
}
