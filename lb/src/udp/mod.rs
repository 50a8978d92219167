//! A worker's UDP flows.
//!
//! Each flow has a connected socket of its own to its backend. Datagrams are received through the
//! engine and sent at the end of the same turn by calls that return at once, a burst in one. So
//! none is ever queued, and a send that fails can be repeated, split or given to another backend in
//! order.

mod batch;
mod flow;
mod handover;
mod header;
mod held;
mod lifecycle;
mod offered;
mod offload;
mod overflow;
mod quic;
mod source;
mod table;
mod turn_buffer;

use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashSet;

use self::batch::SendBatch;
use self::flow::{Flow, FlowKey, ReturnPath};
use self::handover::FlowHandover;
pub(crate) use self::handover::PortView;
use self::held::Held;
pub(crate) use self::overflow::OverflowMeter;
use self::source::SourceCheck;
use self::table::{FlowTable, Slot};
use self::turn_buffer::{Payload, TurnBuffer};
use crate::addr::Protocol;
use crate::balance::Step;
use crate::context::{Context, PortShard, TimerKey};
use crate::io::{Datagrams, Errno, Io, Op, Syscalls, Token, is_transient};
use crate::proxy_header::{self, Decoded, Invalid, Tlvs, Version};
use crate::quic::is_version_negotiation;
use crate::report::{CloseReason, Session};
use crate::snapshot::{Exceeded, Listener};
use crate::stats::{Direction, DropReason};
use crate::time::Time;

#[derive(Default)]
pub(crate) struct Flows {
    table: FlowTable,
    turn_buffer: TurnBuffer,
    /// The flows that have datagrams to send at the end of this turn.
    touched: Vec<u32>,
    batch: SendBatch,
    held: Held,
    handover: FlowHandover,
    sources: SourceCheck,
    /// The flows that have been offered to the kernel. Some may have ended since.
    offloaded: HashSet<u32>,
}

impl Flows {
    pub(crate) fn handle_requests<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        shard: &PortShard,
        datagrams: Datagrams,
    ) {
        let (meta, payloads) = self.turn_buffer.hold(datagrams);
        let local = meta.local(shard.port.socket.address().local());
        let listener = shard.port.listener_for(meta.from.ip(), local);
        let key = FlowKey {
            peer: meta.from,
            local,
            proxied: None,
            index: 0,
        };
        for payload in payloads {
            let outcome = if listener.quic {
                self.handle_quic_request(cx, shard, listener, key, payload)
            } else {
                self.handle_request(cx, shard, listener, key, payload)
            };
            if let Err(cause) = outcome {
                listener.traffic(cx.worker).drops[cause].add(1);
            }
        }
    }

    pub(crate) fn handle_replies<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        token: Token,
        result: Result<Datagrams, Errno>,
        more: bool,
    ) {
        let slot = token.slot;
        let flow = match &mut self.table.slots[slot as usize] {
            Slot::Live(flow, _) => flow,
            Slot::Cancelling { timer, .. } => {
                if let Ok(late) = result {
                    cx.io.buffers().release(late.buffer);
                }
                if !more {
                    cx.timers.clear(TimerKey::Flow(slot), timer);
                    self.table.slots.remove(slot as usize);
                }
                return;
            }
        };
        if !more {
            flow.receiving = None;
            cx.park(Token::new(Op::Replies, slot));
        }
        let is_harmless = result.as_ref().is_err_and(|&error| !is_transient(error))
            && cx.io.syscalls().clear_errors(flow.fd);
        match result {
            Ok(datagrams) => {
                if let Some(at) = flow.overflow.note(&datagrams, cx.now) {
                    cx.timers.arm(TimerKey::Flow(slot), &mut flow.timer, at);
                }
                let backend = &flow.permit.backend;
                let port = flow.path.key.local.port();
                backend.record_success(Protocol::Udp, port, Step::Answer, cx.now);
                flow.source_checked = cx.now;
                if mem::take(&mut flow.awaits_reply) {
                    cx.reply_times.add(cx.now.since(flow.last_active));
                }
                if let Some(port) = &mut flow.backend_port {
                    *port = datagrams.meta.from.port();
                }
                let mut is_turned_away = false;
                for payload in self.turn_buffer.hold(datagrams).1 {
                    if let Some(ids) = &mut flow.quic {
                        let reply = self.turn_buffer.bytes(cx.io.buffers(), &payload);
                        ids.read_reply(reply);
                        is_turned_away = is_version_negotiation(reply)
                            && ids.is_empty()
                            && flow.bytes[Direction::ToClient] == 0;
                    }
                    self.turn_buffer
                        .push(&mut flow.pending[Direction::ToClient], payload);
                    flow.replies_owed = flow.replies_owed.saturating_sub(1);
                }
                // The client will begin again in another version, and this flow has no part in that.
                if is_turned_away {
                    self.table.supersede(slot);
                }
                self.touch(slot, cx.now);
            }
            // "Fragmentation needed" only teaches the kernel the path's MTU.
            Err(error) if is_harmless || is_transient(error) || error == Errno::MSGSIZE => {}
            Err(error) => {
                if let Some(replacement) = self.fail_over(cx, slot, error, &mut Vec::new()) {
                    self.touch(replacement, cx.now);
                }
            }
        }
    }

    pub(crate) fn handle_timeout<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let Some(flow) = self.table.get(slot) else {
            return self.cancel_receive(cx, slot);
        };
        flow.count_offloaded(cx.now);
        let expiry = flow.expiry();
        if cx.now >= expiry {
            return self.end(cx, slot, CloseReason::Expired);
        }
        flow.overflow
            .count(cx.io.syscalls(), flow.fd, &flow.traffic);
        cx.timers.clear(TimerKey::Flow(slot), &mut flow.timer);
        cx.timers.arm(TimerKey::Flow(slot), &mut flow.timer, expiry);
    }

    /// Starts a flow's receive. The slot may have been freed or reused since, which does no harm.
    pub(crate) fn unpark<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let may_start = |flow: &&mut Flow| flow.receiving.is_none();
        let Some(flow) = self.table.get(slot).filter(may_start) else {
            return;
        };
        // Only a receive for GRO reports the sender's port.
        let op = if flow.gro_enabled || flow.backend_port.is_some() {
            cx.io.syscalls().enable_gro(flow.fd);
            Op::GroReplies
        } else {
            Op::Replies
        };
        flow.receiving = Some(op);
        cx.io.receive_datagrams(Token::new(op, slot), flow.fd);
    }

    /// Sends everything that this turn received.
    pub(crate) fn advance<I: Io>(&mut self, cx: &mut Context<I>) {
        if self.touched.len() >= I::MIN_SEND_BATCH {
            self.send_lone_datagrams(cx);
        }
        let mut touched = mem::take(&mut self.touched);
        for slot in touched.drain(..) {
            let Some(flow) = self.table.get(slot).filter(|flow| flow.touched) else {
                continue;
            };
            flow.touched = false;
            let has_sent = flow.batched_request.take_if(|sent| sent.is_ok()).is_some();
            let has_unsent = !flow.pending[Direction::ToBackend].is_empty();
            let has_requests = has_sent || has_unsent;
            let slot = if has_unsent {
                self.send_requests(cx, slot)
            } else {
                slot
            };
            let flow = self.table.flow(slot);
            // A flush returns an error only towards the backend.
            let _ = flow.flush(cx, &self.turn_buffer, Direction::ToClient);
            if flow.gro_enabled && flow.receiving == Some(Op::Replies) {
                cx.io.cancel(Token::new(Op::Replies, slot), flow.fd);
            }
            if flow.path.listener.udp_replies.is_some()
                && flow.replies_owed == 0
                && flow.requests > 0
            {
                self.end_answered(cx, slot);
            } else if !has_requests && !flow.may_stay(cx) {
                // A flow that has just sent requests stays for a reply. Its backend was still
                // usable when they were received, earlier in this turn.
                self.end(cx, slot, CloseReason::Moved);
            } else if flow.path.listener.offload_max_rtt.is_some() {
                self.consider_offload(cx, slot);
            }
        }
        self.touched = touched;
        self.turn_buffer.clear(cx.io.buffers());
    }

    pub(crate) fn sessions(&self, now: Time) -> impl Iterator<Item = Session> {
        self.table.iter().map(move |(_, flow)| flow.session(now))
    }

    /// Returns the number of flows, including those that are still closing.
    pub(crate) fn len(&self) -> usize {
        self.table.slots.len()
    }

    pub(crate) fn shrink(&mut self) {
        self.table.shrink();
    }

    fn handle_request<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        shard: &PortShard,
        listener: &Arc<Listener>,
        mut key: FlowKey,
        mut payload: Payload,
    ) -> Result<(), DropReason> {
        let mut new_tlvs = None;
        let found = if listener.accept_proxy_from.contains(key.peer.ip()) {
            let header = decode_header(self.turn_buffer.bytes(cx.io.buffers(), &payload))?;
            key.proxied = header.addresses;
            let found = self.table.find(&key);
            let same = |slot| {
                let flow = self.table.flow(slot);
                flow.tlvs.matches(header.tlvs) && flow.checked_version == cx.snapshot_version
            };
            new_tlvs = (!found.is_some_and(same)).then(|| Tlvs::copy_of(header.tlvs));
            payload.skip(header.len);
            found
        } else {
            self.table.find(&key)
        };

        if found.is_none() && self.forward_for_successor(cx, &key, &payload) {
            return Ok(());
        }
        let mut slot = match found.filter(|&slot| self.keep(cx, slot, shard, listener)) {
            Some(slot) => slot,
            None => {
                admit(
                    listener,
                    key.addresses().source.ip(),
                    found.is_none(),
                    cx.now,
                )?;
                self.begin(cx, ReturnPath::at(shard, key), None)?
            }
        };
        if let Some(tlvs) = new_tlvs {
            slot = self.send_requests(cx, slot);
            self.table.flow(slot).set_tlvs(tlvs);
        }
        self.queue_request(cx.now, slot, listener, payload);
        Ok(())
    }

    /// Adds a request to those that a flow sends at the end of the turn.
    #[inline]
    fn queue_request(&mut self, now: Time, slot: u32, listener: &Listener, payload: Payload) {
        let flow = self.table.flow(slot);
        self.turn_buffer
            .push(&mut flow.pending[Direction::ToBackend], payload);
        flow.requests = flow.requests.saturating_add(1);
        flow.awaits_reply = true;
        let replies = listener.udp_replies.unwrap_or(0);
        flow.replies_owed = flow.replies_owed.saturating_add(replies.into());
        let limit = listener.udp_requests;
        if limit.is_some_and(|limit| flow.requests >= limit.get()) {
            self.table.supersede(slot);
        }
        self.touch(slot, now);
    }

    /// Returns whether a flow can take its client's next request, and ends it if not.
    fn keep<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        slot: u32,
        shard: &PortShard,
        listener: &Arc<Listener>,
    ) -> bool {
        let path = &self.table.flow(slot).path;
        if path.shard != shard.fd || !Arc::ptr_eq(&path.listener, listener) {
            if !path.is_allowed_on(&shard.port) {
                self.end(cx, slot, CloseReason::Stopped);
                return false;
            }
            self.rebind(cx, slot, shard);
        }
        let stays = self.table.flow(slot).may_stay(cx);
        if !stays {
            self.end(cx, slot, CloseReason::Moved);
        }
        stays
    }

    /// Sends a flow's pending requests. Returns its slot, which is a new one if it had to move.
    fn send_requests<I: Io>(&mut self, cx: &mut Context<I>, mut slot: u32) -> u32 {
        let mut tried = Vec::new();
        let mut has_no_fallback = false;
        if self.table.flow(slot).should_check_source(cx.now) && self.has_lost_source(cx, slot) {
            slot = self.reopen(cx, slot).unwrap_or(slot);
        }
        let mut has_reopened = false;
        loop {
            let flow = self.table.flow(slot);
            let Err(error) = flow.flush(cx, &self.turn_buffer, Direction::ToBackend) else {
                break;
            };
            if has_no_fallback {
                flow.discard_requests(&self.turn_buffer, DropReason::Unreachable);
                break;
            }
            let replacement = if !mem::replace(&mut has_reopened, true)
                && error != Errno::CONNREFUSED
                && self.has_lost_source(cx, slot)
            {
                self.reopen(cx, slot)
            } else {
                self.fail_over(cx, slot, error, &mut tried)
            };
            match replacement {
                Some(replacement) => slot = replacement,
                // No other backend is left, so try this one once more. The error came from an
                // earlier datagram, and the backend may have recovered.
                None => has_no_fallback = true,
            }
        }
        slot
    }

    fn end_answered<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let flow = self.table.flow(slot);
        // A flow that expects no reply closes before a remote ICMP error can arrive. An error from
        // this host is already pending, so check for that.
        if flow.path.listener.udp_replies == Some(0)
            && let Err(error) = cx.io.syscalls().take_error(flow.fd)
        {
            flow.record_failure(cx, error);
        }
        self.end(cx, slot, CloseReason::Answered);
    }

    fn touch(&mut self, slot: u32, now: Time) {
        let flow: &mut Flow = self.table.flow(slot);
        flow.last_active = now;
        if !mem::replace(&mut flow.touched, true) {
            self.touched.push(slot);
        }
    }
}

/// Lets a client begin a flow. One whose flow only moves is not new to the rate limits.
fn admit(listener: &Listener, client: IpAddr, is_new: bool, now: Time) -> Result<(), DropReason> {
    if !listener.permits(client) {
        return Err(DropReason::Denied);
    }
    if !is_new {
        return Ok(());
    }
    listener
        .admit_at_rate(client, now)
        .map_err(|limit| match limit {
            Exceeded::All => DropReason::RateLimit,
            Exceeded::PerClient => DropReason::ClientRateLimit,
        })
}

fn decode_header(datagram: &[u8]) -> Result<Decoded<'_>, DropReason> {
    match proxy_header::decode(datagram) {
        Ok(Some(header)) if header.version == Version::V2 => Ok(header),
        Ok(None) if datagram.is_empty() => Err(DropReason::ProxyMissing),
        Ok(_) | Err(Invalid::Malformed) => Err(DropReason::ProxyMalformed),
        Err(Invalid::Missing) => Err(DropReason::ProxyMissing),
        Err(Invalid::TooLong) => Err(DropReason::ProxyTooLong),
        Err(Invalid::Checksum) => Err(DropReason::ProxyChecksum),
    }
}
