//! The listening sockets that one worker serves.

mod handover;
mod throttle;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use slab::Slab;

use self::handover::Rearm;
use self::throttle::AcceptThrottle;
use crate::addr::{ListenAddress, Protocol};
use crate::context::{Context, PortShard, RETRY_DELAY, Retirement, TimerHandle, TimerKey};
use crate::handover::CANCEL_INTERVAL;
use crate::io::{Datagrams, Errno, Fd, Io, Op, Result, Syscalls, Token};
use crate::snapshot::{Port, Snapshot};
use crate::tcp::Connections;
use crate::time::Time;
use crate::udp::{Flows, OverflowMeter};

/// The most clients that one socket accepts in a turn.
const MAX_ACCEPTS_PER_TURN: usize = 32;

/// The most clients accepted from a removed port's queue, which new clients keep refilling.
const MAX_LAST_ACCEPTS: usize = 65_536;

/// The longest that a new UDP socket stays unread while other workers apply the snapshot. It
/// applies only to a socket that takes over clients from a wildcard socket.
const REHASH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Ports {
    slots: Slab<Acceptor>,
    by_fd: HashMap<Fd, u32>,
    touched: Vec<u32>,
    retiring: usize,
    throttle: AcceptThrottle,
    /// For each [`Protocol`], whether new sockets start out held for another process.
    held: [bool; 2],
    /// Whether this worker leaves all TCP accepts to another process.
    is_standby: bool,
    /// The held sockets that may have operations in flight.
    stopping: Vec<u32>,
    /// Reply channels of hold commands. Dropping them tells the control plane that no held socket
    /// has an operation in flight.
    awaiting_quiet: Vec<mpsc::Sender<()>>,
    rearm: Option<Rearm>,
}

/// This worker's accept, or its receive, on one listening socket.
struct Acceptor {
    shard: PortShard,
    shared: bool,
    /// Whether the accept or the receive is in flight.
    in_flight: bool,
    /// Whether a poll for readability is in flight, which replaces accepts during throttling.
    is_watched: bool,
    /// A client is waiting, and the socket is queued for its turn or for room under a limit.
    is_readable: bool,
    /// Whether a limit has been reached since the backlog was last empty.
    was_full: bool,
    /// Whether reading has stopped, so that another process can read the socket.
    is_held: bool,
    /// The socket is not read until all workers have this snapshot version, or until this time.
    starts_after: Option<(u64, Time)>,
    accepted_this_turn: bool,
    /// The socket waits for its timer or for a buffer.
    paused: bool,
    touched: bool,
    timer: TimerHandle,
    overflow: OverflowMeter,
}

impl Ports {
    /// Applies the changes of ports between `old` and the current snapshot.
    pub(super) fn apply<I: Io>(&mut self, cx: &mut Context<I>, old: &Snapshot, flows: &mut Flows) {
        let new = cx.snapshot.clone();
        let worker = cx.worker;
        let workers = cx.workers();
        let changes = new.ports.changes_since(&old.ports);
        // A socket that merely changed its listener is retired and at once reinstated.
        let mut lost_udp = false;
        for port in changes.iter().filter_map(|change| change.old) {
            lost_udp |= port.socket.address().protocol == Protocol::Udp;
            for (fd, _) in port.socket.shards_of(worker, workers) {
                self.retire(self.by_fd[&fd], old);
            }
        }
        for change in &changes {
            let Some(port) = change.new else { continue };
            for (fd, shared) in port.socket.shards_of(worker, workers) {
                self.serve(cx, PortShard::new(change.key, port, fd), shared);
            }
        }
        let added = changes.iter().filter(|change| change.old.is_none());
        let added = added.filter_map(|change| change.new);
        self.expect_rehash(cx, old, added, flows);
        if lost_udp {
            // This worker may hold an unplaced flow of a port whose shards it does not read.
            // Include such ports, so that the flow is not ended.
            let ports = new.ports.iter().filter(|_| flows.has_unplaced());
            let unread = ports
                .filter(|(_, port)| port.socket.shards_of(worker, workers).is_empty())
                .map(|(key, port)| PortShard::new(key, port, port.socket.shards[0]));
            let unread = Vec::from_iter(unread);
            let shards = self.live().chain(&unread);
            flows.follow_ports(cx, shards.filter(|shard| shard.protocol() == Protocol::Udp));
        }
    }

    pub(super) fn retire_all(&mut self, snapshot: &Snapshot) {
        let slots: Vec<u32> = self.slots.iter().map(|(slot, _)| slot as u32).collect();
        for slot in slots {
            self.retire(slot, snapshot);
        }
    }

    pub(super) fn has_retiring(&self) -> bool {
        self.retiring > 0
    }

    pub(super) fn has_work(&self) -> bool {
        !self.touched.is_empty() || self.throttle.has_room_again
    }

    pub(super) fn handle_accepted<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        token: Token,
        result: Result<(OwnedFd, SocketAddr)>,
        connections: &mut Connections,
    ) {
        let acceptor = self.touch(token.slot);
        acceptor.in_flight = false;
        match result {
            Ok((socket, peer)) => {
                acceptor.accepted_this_turn = true;
                connections.open(cx, &acceptor.shard, socket, peer, None);
            }
            Err(error) => acceptor.handle_accept_error(cx, token.slot, error),
        }
    }

    pub(super) fn handle_requests<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        token: Token,
        result: Result<Datagrams>,
        more: bool,
        flows: &mut Flows,
    ) {
        let acceptor = &mut self.slots[token.slot as usize];
        match result {
            Ok(datagrams) if acceptor.is_retired() => cx.io.buffers().release(datagrams.buffer),
            Ok(datagrams) => {
                if let Some(at) = acceptor.overflow.note(&datagrams, cx.now) {
                    cx.timers
                        .arm(TimerKey::Port(token.slot), &mut acceptor.timer, at);
                }
                if let Some(datagrams) = flows.claim_flow(cx, &acceptor.shard, datagrams) {
                    flows.handle_requests(cx, &acceptor.shard, datagrams);
                }
            }
            Err(Errno::NOBUFS) => {
                acceptor.paused = true;
                cx.park(token);
            }
            Err(_) if more => {}
            Err(_) => acceptor.pause(cx, token.slot),
        }
        if !more {
            self.touch(token.slot).in_flight = false;
        }
    }

    pub(super) fn handle_timeout<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        let acceptor = self.touch(slot);
        cx.timers.clear(TimerKey::Port(slot), &mut acceptor.timer);
        acceptor.paused = false;
        if !acceptor.is_tcp() {
            let PortShard { port, fd, .. } = &acceptor.shard;
            let traffic = port.listener.traffic(cx.worker);
            acceptor.overflow.count(cx.io.syscalls(), *fd, traffic);
        }
    }

    pub(super) fn unpark(&mut self, slot: u32) {
        if self.slots.contains(slot as usize) {
            self.touch(slot).paused = false;
        }
    }

    /// Starts or cancels operations on the ports that this turn touched.
    pub(super) fn advance<I: Io>(&mut self, cx: &mut Context<I>, connections: &mut Connections) {
        self.advance_rearm(cx);
        self.throttle_accepts(cx, connections);
        for slot in self.touched.drain(..) {
            let acceptor = &mut self.slots[slot as usize];
            acceptor.touched = false;
            if !acceptor.is_retired() && acceptor.is_held {
                acceptor.quiesce(cx, slot);
            } else if acceptor.is_accepting() && (self.throttle.is_on || acceptor.waits_for_room())
            {
                acceptor.watch(cx, slot);
            } else if !acceptor.is_retired() {
                acceptor.listen(cx, slot, connections);
            } else if acceptor.quiesce(cx, slot) {
                if acceptor.is_tcp() && !acceptor.is_held {
                    acceptor.drain_accept_queue(cx, connections);
                }
                self.by_fd.remove(&acceptor.shard.fd);
                self.slots.remove(slot as usize);
                self.retiring -= 1;
            }
        }
    }

    /// Prepares for new UDP sockets that take over clients from a wildcard socket on the same port
    /// in `old`.
    fn expect_rehash<'a, I: Io>(
        &mut self,
        cx: &Context<I>,
        old: &Snapshot,
        added: impl Iterator<Item = &'a Arc<Port>>,
        flows: &mut Flows,
    ) {
        let is_udp = |address: &ListenAddress| address.protocol == Protocol::Udp;
        let mut added = Vec::from_iter(added.filter(|port| is_udp(&port.socket.address())));
        if added.is_empty() {
            return;
        }
        let addresses = old.ports.iter().map(|(_, port)| port.socket.address());
        let wildcards: HashSet<u16> = addresses
            .filter(is_udp)
            .filter(|address| address.local().ip().is_unspecified())
            .map(|address| address.port)
            .collect();
        added.retain(|port| wildcards.contains(&port.socket.address().port));
        if added.is_empty() {
            return;
        }
        let addresses = added.iter().map(|port| port.socket.address());
        flows.expect_rehash(cx, &addresses.collect());
        // Do not read the new sockets until every worker has marked its flows as unplaced.
        // Otherwise a worker could open a second flow for a client that already has one.
        let shards = added.iter().flat_map(|port| &port.socket.shards);
        for &slot in shards.filter_map(|fd| self.by_fd.get(fd)) {
            let starts_after = (cx.snapshot_version, cx.now + REHASH_TIMEOUT);
            self.slots[slot as usize].starts_after = Some(starts_after);
        }
    }

    fn touch_all(&mut self) {
        for (slot, acceptor) in &mut self.slots {
            if !std::mem::replace(&mut acceptor.touched, true) {
                self.touched.push(slot as u32);
            }
        }
    }

    fn live(&self) -> impl Iterator<Item = &PortShard> {
        let shards = self.slots.iter().map(|(_, acceptor)| &acceptor.shard);
        shards.filter(|shard| shard.retirement.is_none())
    }

    fn serve<I: Io>(&mut self, cx: &mut Context<I>, shard: PortShard, shared: bool) {
        if let Some(&slot) = self.by_fd.get(&shard.fd) {
            let old = std::mem::replace(&mut self.touch(slot).shard, shard);
            self.retiring -= usize::from(old.retirement.is_some());
            return;
        }
        let fd = shard.fd;
        let slot = self.slots.insert(Acceptor {
            is_held: self.held[shard.protocol() as usize],
            overflow: OverflowMeter::starting_at(cx.io.syscalls().datagrams_dropped(fd)),
            ..Acceptor::new(shard, shared)
        }) as u32;
        self.by_fd.insert(fd, slot);
        self.touch(slot);
    }

    fn retire(&mut self, slot: u32, snapshot: &Snapshot) {
        let acceptor = self.touch(slot);
        if !acceptor.is_retired() {
            let key = acceptor.shard.port.listener.pool;
            let pool = snapshot.pools.get(key).cloned();
            acceptor.shard.retirement = Some(Retirement { pool });
            self.retiring += 1;
        }
    }

    fn touch(&mut self, slot: u32) -> &mut Acceptor {
        let acceptor = &mut self.slots[slot as usize];
        if !std::mem::replace(&mut acceptor.touched, true) {
            self.touched.push(slot);
        }
        acceptor
    }
}

impl Acceptor {
    fn new(shard: PortShard, shared: bool) -> Self {
        Self {
            shard,
            shared,
            in_flight: false,
            is_watched: false,
            is_readable: false,
            was_full: false,
            is_held: false,
            starts_after: None,
            accepted_this_turn: false,
            paused: false,
            touched: false,
            timer: TimerHandle::default(),
            overflow: OverflowMeter::default(),
        }
    }

    fn is_accepting(&self) -> bool {
        self.is_tcp() && !self.is_held && !self.is_retired()
    }

    fn is_retired(&self) -> bool {
        self.shard.retirement.is_some()
    }

    fn has_operations(&self) -> bool {
        self.in_flight || self.is_watched
    }

    fn is_tcp(&self) -> bool {
        self.shard.protocol() == Protocol::Tcp
    }

    fn is_pool_starting(&self, snapshot: &Snapshot) -> bool {
        let pool = self.shard.pool(snapshot, self.shard.port.listener.pool);
        pool.is_some_and(|pool| pool.is_starting())
    }

    fn listen<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, connections: &mut Connections) {
        if std::mem::take(&mut self.accepted_this_turn) {
            self.accept_waiting(cx, slot, connections);
        }
        if self.paused || self.has_operations() {
            return;
        }
        self.starts_after.take_if(|&mut (version, deadline)| {
            cx.shared.have_all_applied(version) || cx.now >= deadline
        });
        if self.starts_after.is_some() {
            return self.pause_for(cx, slot, Duration::from_millis(1));
        }
        match self.shard.protocol() {
            Protocol::Tcp => {
                self.in_flight = true;
                cx.io
                    .accept(Token::new(Op::Accept, slot), self.shard.fd, self.shared);
            }
            // Do not read while the pool is starting. The datagrams wait in the receive buffer.
            Protocol::Udp if self.is_pool_starting(&cx.snapshot) => self.pause(cx, slot),
            Protocol::Udp => {
                self.in_flight = true;
                cx.io
                    .receive_datagrams(Token::new(Op::Requests, slot), self.shard.fd);
            }
        }
    }

    /// Accepts the clients that wait behind the one just accepted. It asks how many there are, since
    /// an accept that finds none has already made a socket, and must destroy it.
    fn accept_waiting<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        slot: u32,
        connections: &mut Connections,
    ) {
        let waiting = cx.io.syscalls().accept_queue_len(self.shard.fd);
        let share = waiting / if self.shared { cx.workers() } else { 1 };
        let allowed = cx.shared.budget.accepts_allowed_at_once(cx.workers());
        // The engine's accept counts towards both limits.
        for _ in 0..share.min(allowed.min(MAX_ACCEPTS_PER_TURN) - 1) {
            match cx.io.syscalls().accept_now(self.shard.fd) {
                Ok((socket, peer)) => connections.open(cx, &self.shard, socket, peer, None),
                Err(error) => return self.handle_accept_error(cx, slot, error),
            }
        }
    }

    /// Cancels the socket's operations. Returns true once none is in flight, and the socket no
    /// longer wakes this worker.
    fn quiesce<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> bool {
        if self.has_operations() {
            self.cancel_in_flight(cx, slot);
            self.cancel_watch(cx, slot);
            self.pause_for(cx, slot, CANCEL_INTERVAL);
            return false;
        }
        cx.timers.clear(TimerKey::Port(slot), &mut self.timer);
        self.paused = false;
        cx.io.forget(self.shard.fd);
        true
    }

    /// Accepts the clients that are queued on a removed port. They think that they are connected,
    /// and closing would reset them.
    fn drain_accept_queue<I: Io>(&self, cx: &mut Context<I>, connections: &mut Connections) {
        for _ in 0..MAX_LAST_ACCEPTS {
            match cx.io.syscalls().accept_now(self.shard.fd) {
                Ok((socket, peer)) => connections.open(cx, &self.shard, socket, peer, None),
                Err(Errno::CONNABORTED) => {}
                Err(_) => break,
            }
        }
    }

    fn cancel_in_flight<I: Io>(&self, cx: &mut Context<I>, slot: u32) {
        let op = match self.shard.protocol() {
            Protocol::Tcp => Op::Accept,
            Protocol::Udp => Op::Requests,
        };
        if self.in_flight {
            cx.io.cancel(Token::new(op, slot), self.shard.fd);
        }
    }

    fn pause<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) {
        self.pause_for(cx, slot, RETRY_DELAY);
    }

    fn pause_for<I: Io>(&mut self, cx: &mut Context<I>, slot: u32, delay: Duration) {
        self.paused = true;
        cx.timers
            .arm(TimerKey::Port(slot), &mut self.timer, cx.now + delay);
    }
}
