//! How flows begin, move and end, within their bounds.

use std::sync::Arc;

use foldhash::HashMap;

use super::Flows;
use super::flow::{Flow, Origin};
use super::table::{ListenerId, Slot};
use crate::balance::{BackendId, Hop, Lease, Request, Step};
use crate::io::{Calls, Errno, Fd, Io, Op, Token};
use crate::stats::{BackendError, Direction, DropReason, Resource};
use crate::worker::{Command, Context, DialError, Front, Owner, RETRY_DELAY};
use crate::{CloseReason, Host, ListenAddress, Listener, Pool, Protocol};

/// How many flows one new client may evict in search of a port or a descriptor.
const MAX_EVICTIONS: usize = 4;

impl Flows {
    /// Rehomes or ends each flow after a change of the UDP ports, of which `fronts` are left.
    pub(crate) fn follow_ports<'a, I: Io>(
        &mut self,
        cx: &mut Context<I>,
        fronts: impl Iterator<Item = &'a Front>,
    ) {
        if self.table.live() == 0 {
            return;
        }
        // A capturing socket has the clients of any port.
        let mut by_port: HashMap<Option<u16>, Vec<&Front>> = HashMap::default();
        for front in fronts {
            let socket = &front.port.socket;
            let port = (!socket.is_capturing()).then_some(socket.address().port);
            by_port.entry(port).or_default().push(front);
        }
        for slot in self.live_slots() {
            let origin = &self.table.flow(slot).origin;
            let local = origin.key.local;
            let asked = ListenAddress {
                protocol: Protocol::Udp,
                host: Host::reached(local, origin.key.peer),
                port: local.port(),
            };
            let port = origin.replier.is_none().then_some(local.port());
            let candidates = by_port.get(&port).into_iter().flatten();
            let home = candidates
                .filter(|front| {
                    front.fd == origin.front || front.port.socket.address().covers(asked)
                })
                .max_by_key(|front| front.fd == origin.front);
            match home {
                Some(front) if origin.is_welcome_at(&front.port) => self.rehome(cx, slot, front),
                _ => self.end(cx, slot, CloseReason::Stopped),
            }
        }
    }

    pub(crate) fn end_all<I: Io>(&mut self, cx: &mut Context<I>, ending: CloseReason) {
        for slot in self.live_slots() {
            self.end(cx, slot, ending);
        }
    }

    /// Evicts whatever this worker has beyond its share of a bound that has been passed.
    pub(crate) fn shed<I: Io>(&mut self, cx: &mut Context<I>) {
        for id in self.table.listeners().collect::<Vec<_>>() {
            while let Some(slot) = self.table.oldest(id) {
                let listener = &self.table.flow(slot).origin.listener;
                let (bound, active) = (
                    listener.udp_max_flows.get(),
                    listener.state.stats.flows_active.get(),
                );
                if active <= bound || self.table.count(id) <= bound as usize / cx.workers() {
                    break;
                }
                self.evict(cx, slot);
            }
        }
        while cx.shared.flow_shortage(0, cx.now).is_some()
            && self.has_share_of_all(cx)
            && self.evict_any(cx)
        {}
    }

    pub(super) fn begin<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        origin: Origin,
    ) -> Result<u32, DropReason> {
        let pool = cx
            .snapshot
            .pools
            .get(origin.listener.pool)
            .ok_or(DropReason::NoBackend)?
            .clone();
        let others_must_shed = self.make_room(cx, &origin.listener);
        let (fd, lease) = self.dial(cx, &pool, &origin)?;
        let slot = self.insert(cx, Flow::new(cx, origin, fd, lease));
        if others_must_shed {
            ask_others_to_shed(cx);
        }
        Ok(slot)
    }

    /// Blames the flow's backend for `error`, and gives the client and its unsent requests to
    /// another, if there is one that is not in `tried`. Returns the new flow's slot.
    pub(super) fn move_on<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        slot: u32,
        error: Errno,
        tried: &mut Vec<BackendId>,
    ) -> Option<u32> {
        let flow = self.table.flow(slot);
        flow.blame_backend(cx, error);
        // If the flow stays, a backend that comes back knows nothing of it.
        flow.write_header();
        let pool = cx.snapshot.pools.get(flow.origin.listener.pool)?.clone();
        tried.push(flow.lease.backend.id);
        let has_requests = !flow.lines[Direction::ToBackend].is_empty();
        if !(flow.current || has_requests) || tried.len() > pool.settings.retries.max(1) as usize {
            return None;
        }
        // Evicts nothing, since that could be this very flow.
        let (fd, lease) = dial_once(cx, &pool, &flow.origin, tried).ok()?;
        let successor = Flow::new(cx, flow.origin.clone(), fd, lease);
        Some(self.replace(cx, slot, successor))
    }

    /// Gives a flow a new socket to the same backend, and blames nobody. Returns the new flow's slot.
    pub(super) fn reopen<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> Option<u32> {
        let flow = self.table.flow(slot);
        let pool = cx.snapshot.pools.get(flow.origin.listener.pool)?.clone();
        let old = &flow.lease;
        let mut lease = Lease::resumed(old.pool.clone(), old.backend.clone(), Protocol::Udp);
        lease.mark = pool.member(old.backend.id).map_or(old.mark, |it| it.mark);
        let fd = connect(cx, &pool, &flow.origin, &mut lease).ok()?;
        let mut successor = Flow::new(cx, flow.origin.clone(), fd, lease);
        successor.header_mode = flow.header_mode;
        successor.write_header();
        Some(self.replace(cx, slot, successor))
    }

    /// Ends a flow, and gives its client and its unsent requests to `successor`.
    fn replace<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, mut successor: Flow) -> u32 {
        let flow = self.table.flow(slot);
        successor.set_tlvs(flow.tlvs.clone());
        let requests = std::mem::take(&mut flow.lines[Direction::ToBackend]);
        successor.lines[Direction::ToBackend] = requests;
        successor.requests = self.outbox.iter(requests).count() as u32;
        let replies = flow.origin.listener.udp_replies.unwrap_or(0);
        successor.replies_owed = u64::from(successor.requests) * u64::from(replies);
        successor.current = flow.current;
        if !successor.current {
            successor.lease.vacate();
        }
        self.end(cx, slot, CloseReason::Moved);
        self.insert(cx, successor)
    }

    pub(super) fn end<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, ending: CloseReason) {
        let mut flow = self.table.remove(slot);
        for direction in Direction::ALL {
            if flow.flush(cx, &self.outbox, direction).is_err() {
                flow.discard_requests(&self.outbox, DropReason::Unreachable);
            }
        }
        flow.overflow.count(cx.io.calls(), flow.fd, &flow.traffic);
        cx.timers.clear(Owner::Flow(slot), &mut flow.alarm);
        if flow.receiving.is_some() {
            // The receive keeps the socket alive, but its port may be needed now.
            cx.io.calls().release_port(flow.fd);
            self.cancel_receive(cx, slot);
        }
        cx.io.close(flow.fd);
        cx.shared.flows.lower();
        cx.report(ending, |cx| flow.session(cx.now));
        cx.release(flow.lease);
    }

    pub(super) fn cancel_receive<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        if let Slot::Cancelling { op, fd, alarm } = &mut self.table.slots[slot as usize] {
            cx.io.cancel(Token::new(*op, slot), *fd);
            cx.timers.clear(Owner::Flow(slot), alarm);
            cx.timers
                .call_by(Owner::Flow(slot), alarm, cx.now + RETRY_DELAY);
        }
    }

    /// Puts a flow under the port that now gets its client's datagrams.
    pub(super) fn rehome<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, front: &Front) {
        self.table.delist(slot);
        let flow = self.table.flow(slot);
        flow.origin = Origin::at(front, flow.origin.key);
        flow.traffic = flow.origin.listener.traffic(cx.worker).clone();
        flow.checked_version = 0;
        let listener = &flow.origin.listener;
        let pool = cx.snapshot.pools.get(listener.pool);
        let is_member = pool.is_some_and(|pool| pool.member(flow.lease.backend.id).is_some());
        if is_member && flow.header_mode != listener.send_proxy_udp {
            flow.header_mode = listener.send_proxy_udp;
            flow.write_header();
        }
        let expiry = flow.expiry();
        cx.timers
            .call_by(Owner::Flow(slot), &mut flow.alarm, expiry);
        self.table.enlist(slot);
    }

    fn insert<I: Io>(&mut self, cx: &mut Context<I>, flow: Flow) -> u32 {
        flow.origin.listener.state.stats.flows.add(1);
        flow.lease.backend.stats.connections.add(1);
        self.install(cx, flow)
    }

    /// Starts serving a flow, without counting it as a new one.
    pub(super) fn install<I: Io>(&mut self, cx: &mut Context<I>, flow: Flow) -> u32 {
        cx.shared.flows.raise();
        let expiry = flow.expiry();
        let slot = self.table.insert(flow);
        cx.timers
            .call_by(Owner::Flow(slot), &mut self.table.flow(slot).alarm, expiry);
        cx.parked.push_back(Token::new(Op::Replies, slot));
        slot
    }

    /// Evicts for a new flow if a bound is reached and this worker has its share. Returns true if it
    /// has not, so that the others must.
    fn make_room<I: Io>(&mut self, cx: &mut Context<I>, listener: &Arc<Listener>) -> bool {
        let (id, bound) = (
            ListenerId::of(&listener.state),
            listener.udp_max_flows.get(),
        );
        let mut others_must_shed = false;
        while listener.state.stats.flows_active.get() >= bound && !others_must_shed {
            let has_share = self.table.count(id) >= bound as usize / cx.workers();
            match self.table.oldest(id).filter(|_| has_share) {
                Some(slot) => self.evict(cx, slot),
                None => others_must_shed = true,
            }
        }
        if let Some(resource) = cx.shared.flow_shortage(1, cx.now) {
            cx.exhausted(resource);
            others_must_shed |= !(self.has_share_of_all(cx) && self.evict_any(cx));
        }
        others_must_shed
    }

    fn dial<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        pool: &Pool,
        origin: &Origin,
    ) -> Result<(Fd, Lease), DropReason> {
        let mut tried = Vec::new();
        for _ in 0..MAX_EVICTIONS {
            match dial_once(cx, pool, origin, &mut tried) {
                Err(DropReason::OutOfResources) if self.evict_any(cx) => self.shed(cx),
                result => return result,
            }
        }
        Err(DropReason::OutOfResources)
    }

    fn has_share_of_all<I: Io>(&self, cx: &Context<I>) -> bool {
        self.table.live() >= cx.shared.flows.get() as usize / cx.workers()
    }

    fn evict_any<I: Io>(&mut self, cx: &mut Context<I>) -> bool {
        self.table
            .most_expendable()
            .map(|slot| self.evict(cx, slot))
            .is_some()
    }

    fn evict<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        self.table
            .flow(slot)
            .origin
            .listener
            .state
            .stats
            .flows_evicted
            .add(1);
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
    origin: &Origin,
    tried: &mut Vec<BackendId>,
) -> Result<(Fd, Lease), DropReason> {
    let (local, addresses) = (origin.key.local, origin.key.addresses());
    let posing_as = origin.listener.poses_as(addresses.source.ip());
    let mut discard = DropReason::NoBackend;
    for _ in 0..=pool.settings.retries {
        let request = Request {
            protocol: Protocol::Udp,
            client: addresses.source,
            posing_as,
            destination_port: addresses.destination.port(),
            local_port: local.port(),
            tried,
            now: cx.now,
        };
        let mut lease = pool.pick(&request).or(Err(discard))?;
        let cause = match connect(cx, pool, origin, &mut lease) {
            Ok(fd) => return Ok((fd, lease)),
            Err(DialError::Backend(cause)) => cause,
            Err(DialError::Exhausted(resource)) => {
                if resource == Resource::Ports {
                    cx.shared.lower_flow_ceiling(cx.now);
                    ask_others_to_shed(cx);
                }
                cx.release(lease);
                return Err(DropReason::OutOfResources);
            }
        };
        discard = if cause == BackendError::Loop {
            DropReason::Loop
        } else {
            DropReason::Unreachable
        };
        tried.push(lease.backend.id);
        cx.blame(pool, &lease, local.port(), Step::Answer, cause);
        cx.release(lease);
    }
    Err(discard)
}

/// Connects a socket to the lease's backend.
fn connect<I: Io>(
    cx: &mut Context<I>,
    pool: &Pool,
    origin: &Origin,
    lease: &mut Lease,
) -> Result<Fd, DialError> {
    let Origin { key, listener, .. } = origin;
    let target = lease.backend.target(key.local.port());
    // What we dial is never captured.
    if target == key.local && origin.replier.is_none() {
        return Err(DialError::Backend(BackendError::Loop));
    }
    let arrival = Hop {
        protocol: Protocol::Udp,
        from: key.peer,
        to_port: key.local.port(),
    };
    let posing_as = listener.poses_as(key.addresses().source.ip());
    let posing_as = posing_as.filter(|_| !listener.masquerade_backends.contains(target.ip()));
    cx.dial(arrival, pool, lease, target, posing_as)
}
