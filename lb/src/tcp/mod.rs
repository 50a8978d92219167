//! A worker's TCP connections.

mod backend_tls;
mod backoff;
mod bulk_meter;
mod carried;
mod client_tls;
mod close;
mod connection;
mod dialer;
mod handover;
mod keepalive;
mod offered;
mod relay;
mod removed_backend;
mod splice_heuristic;
mod unsent;

use std::mem;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use self::connection::Connection;
use self::handover::PendingDetach;
use crate::balance::{BackendId, OnLoss, Pool, Status};
use crate::context::{Context, PortShard, handshake_queue};
use crate::io::{Event, Io, Syscalls, Token};
use crate::report::{Filter, Session};
use crate::snapshot::{Admission, Snapshot};
use crate::stats::TcpError;

#[derive(Default)]
pub(crate) struct Connections {
    slots: Slab<Connection>,
    /// The connections to advance at the end of this turn.
    touched: Vec<u32>,
    detach: Option<PendingDetach>,
    /// The slot where the search for the next batch begins.
    next_to_detach: usize,
}

impl Connections {
    /// Serves a client that has been accepted. `reserved` is its room under the limits, if that was
    /// taken before the accept.
    pub(crate) fn open<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        shard: &PortShard,
        socket: OwnedFd,
        peer: SocketAddr,
        reserved: Option<Admission>,
    ) {
        cx.shared.budget.connections.raise();
        cx.stats().connections.add(1);
        let slot = self.slots.vacant_key() as u32;
        let connection = Connection::new(cx, slot, shard, socket, peer, reserved);
        self.slots.insert(connection);
        self.touch(slot);
    }

    pub(crate) fn handle<I: Io>(&mut self, cx: &mut Context<I>, token: Token, event: Event) {
        self.touch(token.slot).handle(cx, token, event);
    }

    pub(crate) fn handle_timeout<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        self.touch(slot).handle_timeout(cx, slot);
    }

    /// Lets a parked read start again. The slot may have been freed or reused since, which does no
    /// harm.
    pub(crate) fn unpark(&mut self, token: Token) {
        if self.slots.contains(token.slot as usize) {
            self.touch(token.slot).unpark(token.side());
        }
    }

    pub(crate) fn advance<I: Io>(&mut self, cx: &mut Context<I>) {
        for slot in mem::take(&mut cx.woken_waiters) {
            if self.slots.contains(slot as usize) {
                self.touch(slot);
            }
        }
        cx.batches_sends = self.touched.len() >= I::MIN_SEND_BATCH;
        self.advance_touched(cx);
        if !cx.handshake_queue.is_empty() {
            self.run_handshakes(cx);
        }
        self.finish_batch();
    }

    /// Acts on the pools that have changed since `old`.
    pub(crate) fn follow_pools<I: Io>(&mut self, cx: &mut Context<I>, old: &Snapshot) {
        let new = cx.snapshot.clone();
        let mut lost = HashMap::default();
        let mut removed_one_in_use = false;
        for change in new.pools.changes_since(&old.pools) {
            let old = change.old.map(Arc::as_ref);
            let new = change.new.map(Arc::as_ref);
            if let Some(old) = old {
                cx.wake_waiter(&old.state);
                let mut backends = old.members().iter().map(|member| &member.backend);
                removed_one_in_use |=
                    backends.any(|it| it.is_removed() && it.stats.active.get() > 0);
                lost.extend(removed_backends(old, new).map(|id| (id, TcpError::BackendRemoved)));
            }
            if let Some(new) = new {
                lost.extend(failed_backends(old, new).map(|id| (id, TcpError::BackendDown)));
            }
        }
        if lost.is_empty() && !removed_one_in_use {
            return;
        }
        self.for_each(|connection| {
            let fault = connection.backend().and_then(|id| lost.get(&id));
            let is_lost = fault.map(|&fault| connection.lose_backend(fault)).is_some();
            is_lost || connection.check_removed_backend(cx.now)
        });
    }

    pub(crate) fn abort_all(&mut self, fault: TcpError) {
        self.for_each(|connection| {
            connection.abort(fault);
            true
        });
    }

    /// Resets the connections that pass `filter`, and returns their number.
    pub(crate) fn kill<I: Io>(&mut self, cx: &mut Context<I>, filter: &Filter) -> usize {
        let mut count = 0;
        self.for_each(|connection| {
            let is_chosen = !connection.is_closing() && filter(&connection.session(cx));
            if is_chosen {
                connection.abort(TcpError::Killed);
                count += 1;
            }
            is_chosen
        });
        count
    }

    pub(crate) fn sessions<I: Io>(&self, cx: &mut Context<I>) -> impl Iterator<Item = Session> {
        self.slots.iter().map(|(_, found)| found.session(cx))
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn shrink(&mut self) {
        self.slots.shrink_to_fit();
        self.touched.shrink_to_fit();
    }

    fn advance_touched<I: Io>(&mut self, cx: &mut Context<I>) {
        let mut touched = mem::take(&mut self.touched);
        for slot in touched.drain(..) {
            let connection = &mut self.slots[slot as usize];
            connection.touched = false;
            if connection.is_detaching && self.try_detach(cx, slot) {
                continue;
            }
            if let Some(reason) = self.slots[slot as usize].advance(cx, slot) {
                self.slots.remove(slot as usize).close(cx, reason);
                cx.shared.remove_connection();
            }
        }
        self.touched = touched;
    }

    fn run_handshakes<I: Io>(&mut self, cx: &mut Context<I>) {
        let limit = cx.io.syscalls().cpu_time() + handshake_queue::BUDGET;
        while let Some(slot) = cx.handshake_queue.pop_next() {
            if self.slots.contains(slot as usize) {
                self.touch(slot);
                self.advance_touched(cx);
            }
            if cx.handshake_queue.is_empty() || cx.io.syscalls().cpu_time() >= limit {
                break;
            }
        }
        cx.handshake_queue.end_turn();
    }

    /// Calls `change` on every connection, and touches those for which it returns true.
    fn for_each(&mut self, mut change: impl FnMut(&mut Connection) -> bool) {
        for (slot, connection) in &mut self.slots {
            if change(connection) && !mem::replace(&mut connection.touched, true) {
                self.touched.push(slot as u32);
            }
        }
    }

    fn touch(&mut self, slot: u32) -> &mut Connection {
        let connection = &mut self.slots[slot as usize];
        if !mem::replace(&mut connection.touched, true) {
            self.touched.push(slot);
        }
        connection
    }
}

/// The backends that have left a pool which closes their connections.
fn removed_backends(old: &Pool, new: Option<&Pool>) -> impl Iterator<Item = BackendId> {
    let closes = new.unwrap_or(old).settings.on_backend_removed == OnLoss::Close;
    let ids = old.members().iter().map(|member| member.backend.id);
    ids.filter(move |&id| closes && new.and_then(|new| new.member(id)).is_none())
}

/// The backends that have gone down in a pool which closes their connections. One that returns to
/// the pool may be down from the start, and still have connections from before.
fn failed_backends(old: Option<&Pool>, new: &Pool) -> impl Iterator<Item = BackendId> {
    let closes = new.settings.on_backend_down == OnLoss::Close;
    let members = new.members().iter();
    let down = members.filter(move |member| closes && member.status == Status::Down);
    down.map(|member| member.backend.id).filter(move |&id| {
        let before = old.and_then(|old| old.member(id));
        before.is_none_or(|before| before.status != Status::Down)
    })
}
