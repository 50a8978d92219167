//! One thread's event loop.
//!
//! A turn first notes every completion in the state of its port, connection or flow, and only then
//! acts on those that it touched. So whatever arrived together leaves together: a burst of
//! datagrams in one send, last bytes with their FIN.

mod coalescing;
mod ports;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use self::coalescing::Coalescing;
use self::ports::Ports;
use crate::context::{Command, Context, Endpoints, Shared, TimerKey};
use crate::handover::Incoming;
use crate::io::{Completion, Event, Io, Op, Syscalls, Token, process};
use crate::report::{CloseReason, Killed, Session};
use crate::stats::{Resource, TcpError};
use crate::tcp::Connections;
use crate::time::Time;
use crate::udp::{Flows, PortView};
use crate::usage::Meter;

const TICK: Duration = Duration::from_secs(1);

/// How long timeouts are put off after the process was suspended, so that data which arrived
/// meanwhile is read first.
const CATCH_UP: Duration = Duration::from_millis(200);

/// The most timers that fire in one turn, so that a mass expiry does not stall traffic.
const TIMERS_PER_TURN: usize = 256;

pub(crate) struct Worker<I> {
    pub(crate) cx: Context<I>,
    ports: Ports,
    connections: Connections,
    flows: Flows,
    completions: Vec<Completion>,
    coalescing: Coalescing,
    next_tick: Time,
    timers_held_until: Time,
    /// The most sessions there have been since memory was last given back.
    peak_sessions: usize,
    unsettled: bool,
    stopping: bool,
}

impl<I: Io> Worker<I> {
    pub(crate) fn new(mut io: I, index: usize, shared: Arc<Shared>) -> Self {
        io.watch(Token::new(Op::Wake, 0), shared.mailboxes[index].wake_fd());
        Self {
            cx: Context::new(io, index, shared),
            ports: Ports::default(),
            connections: Connections::default(),
            flows: Flows::default(),
            completions: Vec::new(),
            coalescing: Coalescing::default(),
            next_tick: Time::default(),
            timers_held_until: Time::default(),
            peak_sessions: 0,
            unsettled: false,
            stopping: false,
        }
    }

    pub(crate) fn run(mut self) {
        while !self.has_stopped() {
            self.turn();
        }
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.stopping && !self.ports.has_retiring() && self.sessions() == 0
    }

    pub(crate) fn turn(&mut self) {
        let deadline = self.deadline();
        let mut completions = mem::take(&mut self.completions);
        let batch_wait = self.coalescing.batch_wait();
        let now = self.cx.io.wait(deadline, batch_wait, &mut completions);
        let cpu_time = || self.cx.io.syscalls().cpu_time();
        self.coalescing
            .record(&completions, &mut self.cx.reply_times, now, cpu_time);
        if now.since(self.cx.now) > TICK + CATCH_UP {
            self.timers_held_until = now + CATCH_UP;
        }
        self.cx.now = now;

        let mut woken = false;
        for completion in completions.drain(..) {
            woken |= completion.token.op == Op::Wake;
            self.dispatch(completion);
        }
        self.completions = completions;
        if woken {
            self.poll_commands();
        }
        if now >= self.timers_held_until {
            self.fire_timers();
        }
        self.peak_sessions = self.peak_sessions.max(self.sessions());
        self.advance();
        self.finish_meters();
        if now >= self.next_tick {
            self.tick();
        }
    }

    #[cfg(test)]
    pub(crate) fn client_fds(&self) -> impl Iterator<Item = (u32, crate::io::Fd)> {
        self.connections.client_fds()
    }

    fn deadline(&self) -> Time {
        if !self.cx.parked.is_empty()
            || !self.cx.handshake_queue.is_empty()
            || !self.cx.woken_waiters.is_empty()
            || self.ports.has_work()
        {
            return self.cx.now;
        }
        let next_timer = self.cx.timers.next().max(self.timers_held_until);
        let meters = self.cx.meters.iter();
        meters
            .fold(next_timer, |next, meter| next.min(meter.ends))
            .min(self.next_tick)
            .min(self.flows.deadline())
            .min(self.ports.deadline())
    }

    fn dispatch(&mut self, Completion { token, event }: Completion) {
        let cx = &mut self.cx;
        let ports = &mut self.ports;
        match event {
            Event::Accepted(result) => {
                ports.handle_accepted(cx, token, result, &mut self.connections)
            }
            Event::Datagrams { result, more } if token.op == Op::Requests => {
                ports.handle_requests(cx, token, result, more, &mut self.flows);
            }
            Event::Datagrams { result, more } => self.flows.handle_replies(cx, token, result, more),
            Event::Ready { .. } if token.op == Op::Wake => {}
            Event::Ready { .. } if Ports::is_watch(token) => ports.handle_readable(cx, token.slot),
            event => self.connections.handle(cx, token, event),
        }
    }

    fn fire_timers(&mut self) {
        let cx = &mut self.cx;
        for _ in 0..TIMERS_PER_TURN {
            match cx.timers.pop_due(cx.now) {
                Some(TimerKey::Connection(slot)) => self.connections.handle_timeout(cx, slot),
                Some(TimerKey::Flow(slot)) if self.ports.holds_udp() => {
                    self.flows.postpone_timeout(cx, slot)
                }
                Some(TimerKey::Flow(slot)) => self.flows.handle_timeout(cx, slot),
                Some(TimerKey::Port(slot)) => self.ports.handle_timeout(cx, slot),
                Some(TimerKey::Throttle) => self.ports.handle_throttle_timeout(cx),
                None => break,
            }
        }
    }

    fn advance(&mut self) {
        let cx = &mut self.cx;
        // Advance UDP flows before starting parked receives. `advance` can close a flow's socket,
        // and an unsubmitted receive would then hit a reused descriptor.
        self.flows.advance(cx);
        self.flows.try_detach(cx, &self.ports);
        let mut starved_ports = Vec::new();
        for _ in 0..cx.parked.len().min(cx.io.buffers().available()) {
            let token = cx.parked.pop_front().expect("counted above");
            match token.op {
                Op::Requests => starved_ports.push(token.slot),
                Op::Replies => self.flows.unpark(cx, token.slot),
                _ => self.connections.unpark(token),
            }
        }
        self.ports.advance(cx, &mut self.connections);
        // A claimed flow is in neither worker's table, so a handover would miss it.
        if !self.flows.has_claims() {
            self.ports.report_quiet();
        }
        // Ports that ran out of buffers wait one turn more. Otherwise a flood could take every
        // buffer on every turn.
        for slot in starved_ports {
            self.ports.unpark(slot);
        }
        if self.stopping {
            self.connections.abort_all(TcpError::Shutdown);
        }
        let open = self.connections.len();
        self.connections.advance(cx);
        if self.connections.len() < open {
            self.ports.retry_full();
        }

        if self.unsettled && !self.ports.has_retiring() {
            self.unsettled = false;
            let mailbox = &cx.shared.mailboxes[cx.worker];
            mailbox.settled.store(cx.snapshot_version, SeqCst);
            cx.shared.observer.progressed();
        }
    }

    fn poll_commands(&mut self) {
        let shared = self.cx.shared.clone();
        let mailbox = &shared.mailboxes[self.cx.worker];
        self.cx.io.syscalls().clear_wake(mailbox.wake_fd());
        self.cx.io.watch(Token::new(Op::Wake, 0), mailbox.wake_fd());

        let latest = shared.latest();
        let cx = &mut self.cx;
        if latest.version != cx.snapshot_version && !self.stopping {
            cx.snapshot_version = latest.version;
            let old = mem::replace(&mut cx.snapshot, latest.snapshot);
            self.ports.apply(cx, &old, &mut self.flows);
            self.connections.follow_pools(cx, &old);
            self.flows.check_offloaded(cx);
            mailbox.applied.store(latest.version, SeqCst);
            self.unsettled = true;
        }
        for command in mailbox.take_commands() {
            self.handle_command(command);
        }
    }

    fn handle_command(&mut self, command: Command) {
        let cx = &mut self.cx;
        match command {
            Command::WakeWaiter(slot) => cx.woken_waiters.push(slot),
            Command::WakeOffloaded(slots) => cx.woken_waiters.extend(slots),
            Command::ShedFlows => self.flows.shed(cx),
            Command::List {
                filter,
                limit,
                reply,
            } => {
                let matching = self.open_sessions().filter(|session| filter(session));
                let _ = reply.send(Session::oldest(matching, limit));
            }
            Command::Kill { filter, reply } => {
                let _ = reply.send(Killed {
                    connections: self.connections.kill(cx, &filter),
                    flows: self.flows.kill(cx, &filter),
                });
            }
            Command::Measure {
                filter,
                until,
                reply,
            } => {
                let span = [cx.now, until];
                let meter = Meter::start(self.open_sessions(), span, filter, reply);
                self.cx.meters.push(meter);
            }
            Command::Hold { protocol, reply } => self.ports.hold(protocol, reply),
            Command::HoldSockets {
                sockets,
                is_held,
                reply,
            } => self.ports.hold_sockets(&sockets, is_held, reply),
            Command::Resume => self.ports.resume(),
            Command::ReleaseConnections { selection, reply } => {
                self.connections.release(cx, selection, reply)
            }
            Command::ReleaseFlows { selection, reply } => {
                self.flows.release(cx, &self.ports, selection, reply)
            }
            Command::ClaimFlows {
                endpoints,
                worker,
                shard,
            } => self.flows.transfer(endpoints, worker, shard),
            Command::EndClaim(endpoints) => self.end_claim(endpoints),
            Command::CountLimits(reply) => drop(reply.send(self.connections.count_limits())),
            Command::Adopt(arrivals) => self.adopt(arrivals),
            Command::Stop => {
                self.stopping = true;
                self.ports.retire_all(&cx.snapshot);
                self.flows.end_all(cx, CloseReason::Stopped);
            }
        }
    }

    fn open_sessions(&mut self) -> impl Iterator<Item = Session> {
        let flows = self.flows.sessions(self.cx.now);
        self.connections.sessions(&mut self.cx).chain(flows)
    }

    fn finish_meters(&mut self) {
        let now = self.cx.now;
        while let Some(due) = self.cx.meters.iter().position(|it| now >= it.ends) {
            let meter = self.cx.meters.swap_remove(due);
            meter.finish(self.open_sessions(), now);
        }
    }

    fn adopt(&mut self, arrivals: Vec<Incoming>) {
        let mut connections = Vec::new();
        for arrival in arrivals {
            let shard = arrival.shard.and_then(|fd| self.ports.shard(fd));
            if arrival.detached.record.is_connection() {
                connections.push((arrival.detached, shard));
            } else {
                self.flows
                    .adopt(&mut self.cx, arrival.detached, shard, arrival.is_unplaced);
            }
        }
        if !connections.is_empty() {
            self.connections
                .adopt(&mut self.cx, connections.into_iter());
        }
        if self.stopping {
            self.flows.end_all(&mut self.cx, CloseReason::Stopped);
        }
    }

    /// Forwards the datagrams that waited for their flow to come from another worker.
    fn end_claim(&mut self, endpoints: Endpoints) {
        let Some((fd, waiting)) = self.flows.end_claim(endpoints) else {
            return;
        };
        for datagrams in waiting {
            match self.ports.shard(fd) {
                Some(shard) => self.flows.handle_requests(&mut self.cx, shard, datagrams),
                None => self.cx.io.buffers().release(datagrams.buffer),
            }
        }
    }

    fn tick(&mut self) {
        let sessions = self.sessions();
        let cx = &mut self.cx;
        self.next_tick = cx.now + TICK;
        cx.stats().heartbeats.add(1);
        if cx.io.take_overflow() {
            cx.exhausted(Resource::Completions);
        }
        if cx.shared.has_fd_sharers() {
            self.ports.rearm_accepts(cx.now);
        }
        self.flows.prune_unplaced(cx);
        self.flows.expire_held(cx);
        self.flows.check_offloaded(cx);
        for endpoints in self.flows.overdue_claims(cx.now) {
            cx.shared.mailboxes[cx.worker].post(Command::EndClaim(endpoints));
        }
        cx.io.trim();
        cx.pipes.trim(cx.io.syscalls());

        // Trim only after a large fall in sessions, since `malloc_trim` walks the whole heap.
        if sessions + 8 < self.peak_sessions / 4 {
            self.connections.shrink();
            self.flows.shrink();
            self.completions = Vec::new();
            process::trim_heap();
            self.peak_sessions = sessions;
        }
    }

    fn sessions(&self) -> usize {
        self.connections.len() + self.flows.len()
    }
}
