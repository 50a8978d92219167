//! One thread's connections or flows, and which of them are free.

use std::collections::VecDeque;
use std::net::SocketAddr;

use mio::event::Event;
use mio::{Registry, Token};

use super::tally::{Failure, Tally};
use super::{Nanos, Plan, RunState};
use crate::report::format::Traffic;
use crate::sys::Batch;
use crate::tls::Connector;

/// A connection or flow, with at most one operation in flight. A new protocol implements this.
pub(super) trait Client {
    /// Makes an unconnected client. `id` is unique within the run.
    fn new(traffic: &Traffic, target: SocketAddr, token: Token, id: u64) -> Self;
    /// Starts an operation that was due at `intended`, connecting first if need be.
    fn begin(&mut self, cx: &mut Context<'_>, intended: Nanos) -> Result<(), Failure>;
    /// Handles a readiness event, which may also come between operations.
    fn handle(&mut self, cx: &mut Context<'_>, event: &Event) -> Result<Status, Failure>;
    /// Abandons an operation that has taken too long.
    fn time_out(&mut self, cx: &mut Context<'_>) -> Result<(), Failure>;
    /// Ends the connection without leaving it in TIME_WAIT.
    fn reset(self);
}

pub(super) enum Status {
    Waiting,
    Done,
}

/// What a thread's clients share.
pub(super) struct Context<'a> {
    pub(super) shared: &'a RunState,
    pub(super) tls: Option<&'a Connector>,
    pub(super) registry: Registry,
    pub(super) tally: Tally,
    pub(super) buffer: Vec<u8>,
    pub(super) batch: Batch,
}

pub(super) struct Clients<C> {
    slots: Vec<Slot<C>>,
    free: VecDeque<usize>,
    pub(super) in_flight: usize,
    pub(super) timeout: Nanos,
}

impl<C: Client> Clients<C> {
    /// This thread's share of the plan's clients, all free and none connected.
    pub(super) fn new(plan: &Plan<'_>, thread: usize) -> Self {
        let ids = (thread..plan.traffic.connections).step_by(plan.threads.len());
        let slot = |(index, id): (usize, usize)| {
            let target = plan.targets[id % plan.targets.len()];
            Slot {
                client: C::new(plan.traffic, target, Token(index), id as u64),
                target,
                state: State::Free,
                has_failed: false,
            }
        };
        let slots: Vec<_> = ids.enumerate().map(slot).collect();
        Self {
            free: (0..slots.len()).collect(),
            slots,
            in_flight: 0,
            timeout: plan.timeout.as_nanos() as Nanos,
        }
    }

    pub(super) fn free(&self) -> usize {
        self.free.len()
    }

    /// Takes the clients that have failed out of use.
    pub(super) fn retire_failed(&mut self) {
        self.free.retain(|&index| !self.slots[index].has_failed);
    }

    /// Starts an operation on the client that has been free the longest, if any is.
    pub(super) fn begin(&mut self, cx: &mut Context<'_>, intended: Nanos, now: Nanos) {
        let Some(index) = self.free.pop_front() else {
            return;
        };
        self.in_flight += 1;
        self.slots[index].state = State::Busy {
            deadline: now + self.timeout,
        };
        if let Err(failure) = self.slots[index].client.begin(cx, intended) {
            self.finish(cx, index, Err(failure));
        }
    }

    pub(super) fn handle(&mut self, cx: &mut Context<'_>, event: &Event) {
        let index = event.token().0;
        match self.slots[index].client.handle(cx, event) {
            Ok(Status::Waiting) => {}
            Ok(Status::Done) => self.finish(cx, index, Ok(())),
            Err(failure) => self.finish(cx, index, Err(failure)),
        }
    }

    /// Times out the overdue operations, and frees the clients whose back-off has ended.
    pub(super) fn expire(&mut self, cx: &mut Context<'_>, now: Nanos) {
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            match slot.state {
                State::Busy { deadline } if deadline <= now => {
                    let result = slot.client.time_out(cx);
                    self.finish(cx, index, result);
                }
                State::Backoff { until } if until <= now => {
                    slot.state = State::Free;
                    self.free.push_back(index);
                }
                _ => {}
            }
        }
    }

    pub(super) fn reset(self) {
        for slot in self.slots {
            slot.client.reset();
        }
    }

    fn finish(&mut self, cx: &mut Context<'_>, index: usize, result: Result<(), Failure>) {
        let slot = &mut self.slots[index];
        if let Err(failure) = &result {
            cx.tally.failed(slot.target, failure);
            slot.has_failed = true;
        }
        if let State::Busy { .. } = slot.state {
            self.in_flight -= 1;
            if result.is_ok() {
                slot.state = State::Free;
                self.free.push_back(index);
            } else {
                slot.state = State::Backoff {
                    until: cx.shared.now() + BACKOFF,
                };
            }
        }
    }
}

/// The pause after a failure, so that a dead target is not hammered.
const BACKOFF: Nanos = 20_000_000;

struct Slot<C> {
    client: C,
    target: SocketAddr,
    state: State,
    has_failed: bool,
}

enum State {
    Free,
    Busy { deadline: Nanos },
    Backoff { until: Nanos },
}
