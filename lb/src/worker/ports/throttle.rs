//! Throttling accepts near the descriptor budget, and for listeners whose clients wait at a limit.
//!
//! An accept in flight would take a client even when there is no room for it. So the ports are
//! polled for readability instead, and the readable ones accept in turn while there is room. An
//! idle port costs nothing.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Acceptor, Ports};
use crate::context::{Context, TimerHandle, TimerKey};
use crate::io::{Errno, Io, Op, Syscalls, Token};
use crate::snapshot::OnLimit;
use crate::stats::Resource;
use crate::tcp::Connections;

/// How often the budget and the limits are read again, since other workers free room too.
const INTERVAL: Duration = Duration::from_millis(10);
const ACCEPTS_PER_TURN: usize = 64;
/// The lane that marks an [`Op::Readable`] as a listening socket's. Connections use lanes 0 and 1,
/// for their two sides.
const WATCH_LANE: u8 = 2;

#[derive(Default)]
pub(super) struct AcceptThrottle {
    pub(super) is_on: bool,
    timer: TimerHandle,
    /// The ports that have clients waiting.
    readable: VecDeque<u32>,
    /// The ports whose waiting clients would exceed a limit on connections.
    full: Vec<u32>,
    /// Whether a connection has ended since those ports were last tried.
    pub(super) has_room_again: bool,
}

impl Ports {
    pub(in crate::worker) fn is_watch(token: Token) -> bool {
        token == watch_token(token.slot)
    }

    pub(in crate::worker) fn handle_readable<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let is_throttling = self.throttle.is_on;
        let acceptor = self.touch(slot);
        acceptor.is_watched = false;
        // epoll must register the socket anew for an accept.
        cx.io.forget(acceptor.shard.fd);
        let must_queue = is_throttling || acceptor.waits_for_room();
        if must_queue && !std::mem::replace(&mut acceptor.is_readable, true) {
            self.throttle.readable.push_back(slot);
        }
    }

    /// Has the next turn accept the clients that wait for room under a limit.
    pub(in crate::worker) fn retry_full(&mut self) {
        self.throttle.has_room_again = !self.throttle.full.is_empty();
    }

    pub(in crate::worker) fn handle_throttle_timeout<I: Io>(&mut self, cx: &mut Context<I>) {
        cx.timers
            .clear(TimerKey::Throttle, &mut self.throttle.timer);
        self.retry_full();
        if !self.throttle.is_on {
            return;
        }
        if self.must_throttle(cx) {
            if cx.shared.budget.room_for_connections() == 0 {
                cx.exhausted(Resource::Descriptors);
            }
            return;
        }
        // A quiet port goes on waiting to be readable, and accepts as usual once it is.
        self.throttle.is_on = false;
        while let Some(slot) = self.throttle.readable.pop_front() {
            if self.slots.contains(slot as usize) {
                self.touch(slot).is_readable = false;
            }
        }
    }

    /// Starts throttling if it is due, and accepts as many waiting clients as there is room for.
    pub(super) fn throttle_accepts<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        connections: &mut Connections,
    ) {
        let is_accepting = |&slot: &u32| self.slots[slot as usize].is_accepting();
        if !self.throttle.is_on && self.touched.iter().any(is_accepting) && self.must_throttle(cx) {
            self.throttle.is_on = true;
            cx.shared.budget.has_throttled.store(true, Relaxed);
            self.touch_all();
        }
        let throttle = &mut self.throttle;
        if std::mem::take(&mut throttle.has_room_again) {
            throttle.readable.extend(throttle.full.drain(..));
        }
        if !throttle.is_on && throttle.readable.is_empty() {
            return;
        }
        for _ in 0..ACCEPTS_PER_TURN {
            let has_room = cx.shared.budget.room_for_connections() > 0;
            let Some(slot) = self.throttle.readable.pop_front_if(|_| has_room) else {
                break;
            };
            self.accept_one(cx, slot, connections);
        }
        let has_room = cx.shared.budget.room_for_connections() > 0;
        let mut next = cx.now;
        if !has_room || self.throttle.readable.is_empty() {
            next = next + INTERVAL;
        }
        cx.timers
            .arm(TimerKey::Throttle, &mut self.throttle.timer, next);
    }

    fn accept_one<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, connections: &mut Connections) {
        // The slot may have been freed or reused since it was queued.
        let acceptor = self.slots.get(slot as usize);
        if !acceptor.is_some_and(|acceptor| acceptor.is_readable) {
            return;
        }
        let acceptor = self.touch(slot);
        if !acceptor.is_accepting() {
            acceptor.is_readable = false;
            return;
        }
        let listener = &acceptor.shard.port.listener;
        let Ok(reserved) = acceptor
            .waits_for_room()
            .then(|| cx.admit(listener))
            .transpose()
        else {
            acceptor.was_full = true;
            return self.throttle.full.push(slot);
        };
        match cx.io.syscalls().accept_now(acceptor.shard.fd) {
            Ok((socket, peer)) => {
                let delayed = &listener.state.stats.connections_delayed;
                delayed.add(acceptor.was_full.into());
                connections.open(cx, &acceptor.shard, socket, peer, reserved);
                self.throttle.readable.push_back(slot);
            }
            Err(error) => {
                if let Some(unused) = reserved {
                    cx.uncount(&unused);
                }
                acceptor.is_readable = false;
                acceptor.was_full = false;
                acceptor.handle_accept_error(cx, slot, error);
            }
        }
    }

    fn must_throttle<I: Io>(&self, cx: &Context<I>) -> bool {
        let budget = &cx.shared.budget;
        !self.is_standby && budget.must_throttle_accepts(self.slots.len(), cx.workers())
    }
}

impl Acceptor {
    /// Whether a client is accepted only once there is room for it under the limits.
    pub(super) fn waits_for_room(&self) -> bool {
        self.shard.port.listener.on_limit == OnLimit::Wait
    }

    /// Replaces the accept in flight with a poll for readability.
    pub(super) fn watch<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let must_wait = self.is_watched || self.is_readable || (self.paused && !self.in_flight);
        if !must_wait && self.quiesce(cx, slot) {
            self.is_watched = true;
            cx.io.watch(watch_token(slot), self.shard.fd);
        }
    }

    pub(super) fn cancel_watch<I: Io>(&self, cx: &mut Context<I>, slot: u32) {
        if self.is_watched {
            cx.io.cancel(watch_token(slot), self.shard.fd);
        }
    }

    pub(super) fn handle_accept_error<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        slot: u32,
        error: Errno,
    ) {
        match error {
            Errno::CANCELED | Errno::CONNABORTED | Errno::AGAIN | Errno::INTR => return,
            Errno::MFILE | Errno::NFILE => cx.exhausted(Resource::Descriptors),
            Errno::NOMEM | Errno::NOBUFS => cx.exhausted(Resource::Memory),
            // The error probably concerns one client, but pause anyway so that a lasting one cannot
            // spin.
            _ => {}
        }
        self.pause(cx, slot);
    }
}

fn watch_token(slot: u32) -> Token {
    Token {
        op: Op::Readable,
        lane: WATCH_LANE,
        slot,
    }
}
