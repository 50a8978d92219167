//! How flows begin, move and end, within their bounds.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use foldhash::HashMap;

use super::Flows;
use super::flow::{Flow, ReturnPath};
use super::table::{ListenerId, Slot};
use crate::addr::{Host, ListenAddress, Protocol};
use crate::balance::{BackendId, BackendPermit, Pool, Request, Step};
use crate::context::{Command, Context, DialError, PortShard, RETRY_DELAY, TimerKey};
use crate::io::{Errno, Fd, Io, Op, Syscalls, Token};
use crate::loop_detect::LocalSocket;
use crate::report::{CloseReason, Filter};
use crate::snapshot::Listener;
use crate::stats::{BackendError, Direction, DropReason, Resource, TcpError};

/// How many flows one new client may evict in search of a port or a descriptor.
const MAX_EVICTIONS: usize = 4;

impl Flows {
    /// Rebinds or ends each flow after a change of the UDP ports. `shards` are the sockets that
    /// remain.
    pub(crate) fn follow_ports<'a, I: Io>(
        &mut self,
        cx: &mut Context<I>,
        shards: impl Iterator<Item = &'a PortShard>,
    ) {
        if self.table.live() == 0 {
            return;
        }
        // Index the sockets by port. A TPROXY socket is under `None`, since it receives for any
        // port.
        let mut by_port: HashMap<Option<u16>, Vec<&PortShard>> = HashMap::default();
        for shard in shards {
            let socket = &shard.port.socket;
            let port = (!socket.is_tproxy()).then_some(socket.address().port);
            by_port.entry(port).or_default().push(shard);
        }
        for slot in self.live_slots() {
            let path = &self.table.flow(slot).path;
            let local = path.key.local;
            let asked = ListenAddress {
                protocol: Protocol::Udp,
                host: Host::reached(local, path.key.peer),
                port: local.port(),
            };
            let port = path.raw_reply.is_none().then_some(local.port());
            let candidates = by_port.get(&port).into_iter().flatten();
            let new_shard = candidates
                .filter(|shard| shard.fd == path.shard || shard.port.socket.address().covers(asked))
                .max_by_key(|shard| shard.fd == path.shard);
            match new_shard {
                Some(shard) if path.is_allowed_on(&shard.port) => self.rebind(cx, slot, shard),
                _ => self.end(cx, slot, CloseReason::Stopped),
            }
        }
    }

    pub(crate) fn end_all<I: Io>(&mut self, cx: &mut Context<I>, reason: CloseReason) {
        for slot in self.live_slots() {
            self.end(cx, slot, reason);
        }
    }

    /// Ends the flows that pass `filter`, and returns their number.
    pub(crate) fn kill<I: Io>(&mut self, cx: &mut Context<I>, filter: &Filter) -> usize {
        let mut slots = self.live_slots();
        slots.retain(|&slot| filter(&self.table.flow(slot).session(cx.now)));
        for &slot in &slots {
            self.end(cx, slot, CloseReason::Failed(TcpError::Killed));
        }
        slots.len()
    }

    /// Evicts this worker's flows while a limit is exceeded and the worker has more than its share.
    pub(crate) fn shed<I: Io>(&mut self, cx: &mut Context<I>) {
        for id in self.table.listeners().collect::<Vec<_>>() {
            while let Some(slot) = self.table.oldest(id) {
                let listener = &self.table.flow(slot).path.listener;
                let bound = listener.udp_max_flows.get();
                let active = listener.state.stats.flows_active.get();
                if active <= bound || self.table.count(id) <= bound as usize / cx.workers() {
                    break;
                }
                self.evict(cx, slot);
            }
        }
        while cx.shared.budget.flow_shortage(0, cx.now).is_some()
            && self.has_fair_share_of_flows(cx)
            && self.evict_any(cx)
        {}
    }

    pub(super) fn begin<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        path: ReturnPath,
        server_name: Option<&str>,
    ) -> Result<u32, DropReason> {
        let pool = path.listener.udp_pool(server_name);
        let pool = pool.and_then(|key| cx.snapshot.pools.get(key));
        let pool = pool.ok_or(DropReason::NoBackend)?.clone();
        let others_must_shed = self.make_room(cx, &path.listener);
        let (socket, permit) = self.dial(cx, &pool, &path)?;
        let flow = Flow::new(cx, path, Fd::of(&socket), permit);
        let slot = self.insert(cx, flow, socket);
        if others_must_shed {
            ask_others_to_shed(cx);
        }
        Ok(slot)
    }

    /// Begins a flow to the permit's backend, and to no other. At a limit it evicts this worker's
    /// oldest flow, and gives up if that one `must_stay`.
    pub(super) fn begin_on<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        path: ReturnPath,
        pool: &Pool,
        mut permit: BackendPermit,
        must_stay: impl Fn(&Flow) -> bool,
    ) -> Result<u32, DropReason> {
        let listener = &path.listener;
        if listener.state.stats.flows_active.get() >= listener.udp_max_flows.get()
            || cx.shared.budget.flow_shortage(1, cx.now).is_some()
        {
            let oldest = self.table.oldest(ListenerId::of(&listener.state));
            let Some(oldest) = oldest.filter(|&slot| !must_stay(self.table.flow(slot))) else {
                cx.release(permit);
                return Err(DropReason::QuicFlowLimit);
            };
            self.evict(cx, oldest);
        }
        match connect(cx, pool, &path, &mut permit) {
            Ok(socket) => {
                let flow = Flow::new(cx, path, Fd::of(&socket), permit);
                Ok(self.insert(cx, flow, socket))
            }
            Err(error) => {
                cx.release(permit);
                Err(match error {
                    DialError::Exhausted(_) => DropReason::OutOfResources,
                    DialError::Backend(_) => DropReason::Unreachable,
                })
            }
        }
    }

    /// Counts `error` against the flow's backend, and moves the client and its unsent requests to a
    /// backend that is not in `tried`, if there is one. Returns the new flow's slot.
    pub(super) fn fail_over<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        slot: u32,
        error: Errno,
        tried: &mut Vec<BackendId>,
    ) -> Option<u32> {
        let flow = self.table.flow(slot);
        if error == Errno::CONNREFUSED && flow.forget_reply_port() {
            return Some(slot);
        }
        flow.record_failure(cx, error);
        // Send the PROXY header again if the flow stays, since a restarted backend knows nothing of
        // it.
        flow.write_header();
        let pool = flow.pool(&cx.snapshot)?.clone();
        tried.push(flow.permit.backend.id);
        let has_requests = !flow.pending[Direction::ToBackend].is_empty();
        if !(flow.current || has_requests) || tried.len() > pool.settings.retries.max(1) as usize {
            return None;
        }
        // Dial without evicting, since the victim could be this very flow.
        let (socket, permit) = dial_once(cx, &pool, &flow.path, tried).ok()?;
        let replacement = Flow::new(cx, flow.path.clone(), Fd::of(&socket), permit);
        Some(self.replace(cx, slot, replacement, socket))
    }

    /// Gives a flow a new socket to the same backend, without counting a failure. Returns the new
    /// flow's slot.
    pub(super) fn reopen<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> Option<u32> {
        let flow = self.table.flow(slot);
        let pool = flow.pool(&cx.snapshot)?.clone();
        let old = &flow.permit;
        let mut permit =
            BackendPermit::resumed(old.pool.clone(), old.backend.clone(), Protocol::Udp);
        permit.mark = pool.member(old.backend.id).map_or(old.mark, |it| it.mark);
        let socket = connect(cx, &pool, &flow.path, &mut permit).ok()?;
        let mut replacement = Flow::new(cx, flow.path.clone(), Fd::of(&socket), permit);
        replacement.header_mode = flow.header_mode;
        replacement.write_header();
        Some(self.replace(cx, slot, replacement, socket))
    }

    /// Ends a flow, and gives its client and its unsent requests to `replacement`.
    fn replace<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        slot: u32,
        mut replacement: Flow,
        socket: OwnedFd,
    ) -> u32 {
        let flow = self.table.flow(slot);
        replacement.set_tlvs(flow.tlvs.clone());
        replacement.inherit_ids(flow.quic.as_deref());
        let requests = std::mem::take(&mut flow.pending[Direction::ToBackend]);
        replacement.pending[Direction::ToBackend] = requests;
        replacement.requests = self.turn_buffer.iter(requests).count() as u32;
        let replies = flow.path.listener.udp_replies.unwrap_or(0);
        replacement.replies_owed = u64::from(replacement.requests) * u64::from(replies);
        replacement.current = flow.current;
        if !replacement.current {
            replacement.permit.release();
        }
        self.end(cx, slot, CloseReason::Moved);
        self.insert(cx, replacement, socket)
    }

    pub(super) fn end<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, reason: CloseReason) {
        let (mut flow, socket) = self.table.remove(slot);
        flow.end_offload(cx.now);
        for direction in Direction::ALL {
            if flow.flush(cx, &self.turn_buffer, direction).is_err() {
                flow.discard_requests(&self.turn_buffer, DropReason::Unreachable);
            }
        }
        flow.overflow
            .count(cx.io.syscalls(), flow.fd, &flow.traffic);
        cx.timers.clear(TimerKey::Flow(slot), &mut flow.timer);
        if flow.receiving.is_some() {
            // The receive in flight keeps the socket open, so free its port now for other flows.
            cx.io.syscalls().release_port(flow.fd);
            self.cancel_receive(cx, slot);
        }
        cx.io.close(socket);
        cx.shared.budget.flows.lower();
        cx.report(reason, |cx| flow.session(cx.now));
        cx.release(flow.permit);
    }

    pub(super) fn cancel_receive<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        if let Slot::Cancelling { op, fd, timer } = &mut self.table.slots[slot as usize] {
            cx.io.cancel(Token::new(*op, slot), *fd);
            cx.timers.clear(TimerKey::Flow(slot), timer);
            cx.timers
                .arm(TimerKey::Flow(slot), timer, cx.now + RETRY_DELAY);
        }
    }

    /// Moves a flow to the listening socket that now receives its client's datagrams.
    pub(super) fn rebind<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, shard: &PortShard) {
        self.table.lru_remove(slot);
        let flow = self.table.flow(slot);
        flow.path = ReturnPath::at(shard, flow.path.key);
        flow.traffic = flow.path.listener.traffic(cx.worker).clone();
        flow.checked_version = 0;
        let ids = flow.quic.take();
        flow.inherit_ids(ids.as_deref());
        let listener = &flow.path.listener;
        let pool = flow.pool(&cx.snapshot);
        let is_member = pool.is_some_and(|pool| pool.member(flow.permit.backend.id).is_some());
        if is_member && flow.header_mode != listener.send_proxy_udp {
            flow.header_mode = listener.send_proxy_udp;
            flow.write_header();
        }
        let expiry = flow.expiry();
        cx.timers.arm(TimerKey::Flow(slot), &mut flow.timer, expiry);
        self.table.lru_insert(slot);
    }

    fn insert<I: Io>(&mut self, cx: &mut Context<I>, flow: Flow, socket: OwnedFd) -> u32 {
        flow.path.listener.state.stats.flows.add(1);
        flow.permit.backend.stats.connections.add(1);
        self.install(cx, flow, socket)
    }

    /// Starts serving a flow, without counting it as a new one.
    pub(super) fn install<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        flow: Flow,
        socket: OwnedFd,
    ) -> u32 {
        cx.shared.budget.flows.raise();
        let expiry = flow.expiry();
        let slot = self.table.insert(flow, socket);
        let timer = &mut self.table.flow(slot).timer;
        cx.timers.arm(TimerKey::Flow(slot), timer, expiry);
        cx.parked.push_back(Token::new(Op::Replies, slot));
        slot
    }

    /// Evicts flows to make room for a new one, if a limit is reached. A worker with less than its
    /// share of the flows evicts none, and returns true so that the others are asked to.
    fn make_room<I: Io>(&mut self, cx: &mut Context<I>, listener: &Arc<Listener>) -> bool {
        let id = ListenerId::of(&listener.state);
        let bound = listener.udp_max_flows.get();
        let mut others_must_shed = false;
        while listener.state.stats.flows_active.get() >= bound && !others_must_shed {
            let has_share = self.table.count(id) >= bound as usize / cx.workers();
            match self.table.oldest(id).filter(|_| has_share) {
                Some(slot) => self.evict(cx, slot),
                None => others_must_shed = true,
            }
        }
        if let Some(resource) = cx.shared.budget.flow_shortage(1, cx.now) {
            cx.exhausted(resource);
            others_must_shed |= !(self.has_fair_share_of_flows(cx) && self.evict_any(cx));
        }
        others_must_shed
    }

    fn dial<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        pool: &Pool,
        path: &ReturnPath,
    ) -> Result<(OwnedFd, BackendPermit), DropReason> {
        let mut tried = Vec::new();
        for _ in 0..MAX_EVICTIONS {
            match dial_once(cx, pool, path, &mut tried) {
                Err(DropReason::OutOfResources) if self.evict_any(cx) => self.shed(cx),
                result => return result,
            }
        }
        Err(DropReason::OutOfResources)
    }

    fn has_fair_share_of_flows<I: Io>(&self, cx: &Context<I>) -> bool {
        self.table.live() >= cx.shared.budget.flows.get() as usize / cx.workers()
    }

    fn evict_any<I: Io>(&mut self, cx: &mut Context<I>) -> bool {
        let candidate = self.table.eviction_candidate();
        candidate.map(|slot| self.evict(cx, slot)).is_some()
    }

    fn evict<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let listener = &self.table.flow(slot).path.listener;
        listener.state.stats.flows_evicted.add(1);
        self.end(cx, slot, CloseReason::Evicted);
    }

    pub(super) fn live_slots(&self) -> Vec<u32> {
        self.table.iter().map(|(slot, _)| slot).collect()
    }
}

fn ask_others_to_shed<I: Io>(cx: &Context<I>) {
    let mailboxes = cx.shared.mailboxes.iter().enumerate();
    for (_, mailbox) in mailboxes.filter(|&(index, _)| index != cx.worker) {
        mailbox.post(Command::ShedFlows);
    }
}

/// Connects a socket to a backend, going on to another where one cannot be reached.
fn dial_once<I: Io>(
    cx: &mut Context<I>,
    pool: &Pool,
    path: &ReturnPath,
    tried: &mut Vec<BackendId>,
) -> Result<(OwnedFd, BackendPermit), DropReason> {
    let local = path.key.local;
    let addresses = path.key.addresses();
    let transparent_source = path.listener.transparent_source(addresses.source.ip());
    let mut drop_reason = DropReason::NoBackend;
    for _ in 0..=pool.settings.retries {
        let request = Request {
            protocol: Protocol::Udp,
            client: addresses.source,
            transparent_source,
            destination_port: addresses.destination.port(),
            local_port: local.port(),
            tried,
            now: cx.now,
        };
        let mut permit = pool.pick(&request).or(Err(drop_reason))?;
        let cause = match connect(cx, pool, path, &mut permit) {
            Ok(socket) => return Ok((socket, permit)),
            Err(DialError::Backend(cause)) => cause,
            Err(DialError::Exhausted(resource)) => {
                if resource == Resource::Ports {
                    cx.shared.budget.lower_flow_ceiling(cx.now);
                    ask_others_to_shed(cx);
                }
                cx.release(permit);
                return Err(DropReason::OutOfResources);
            }
        };
        drop_reason = match cause {
            BackendError::Loop => DropReason::Loop,
            _ => DropReason::Unreachable,
        };
        tried.push(permit.backend.id);
        cx.record_failure(pool, &permit, local.port(), Step::Answer, cause);
        cx.release(permit);
    }
    Err(drop_reason)
}

/// Connects a socket to the permit's backend.
fn connect<I: Io>(
    cx: &mut Context<I>,
    pool: &Pool,
    path: &ReturnPath,
    permit: &mut BackendPermit,
) -> Result<OwnedFd, DialError> {
    let ReturnPath { key, listener, .. } = path;
    let target = permit.backend.target(key.local.port());
    // Our own datagrams are not redirected by TPROXY, so they cannot loop back to such a port.
    if target == key.local && path.raw_reply.is_none() {
        return Err(DialError::Backend(BackendError::Loop));
    }
    let arrival = LocalSocket::new(Protocol::Udp, key.peer, key.local.port());
    cx.dial(
        arrival,
        key.addresses().source,
        listener,
        pool,
        permit,
        None,
    )
}
