//! The ports' part in a handover, when two processes have them.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::{Acceptor, Ports};
use crate::addr::Protocol;
use crate::context::{Context, PortShard};
use crate::io::{Fd, Io};
use crate::listen::ListenSocket;
use crate::time::Time;
use crate::udp::PortView;

/// Accepts are rearmed a few ports at a time, so that thousands of ports hold up no connection. A
/// ring may deliver as few as 20 completions in a turn, and traffic would queue behind more.
const REARMS_PER_STEP: usize = 16;
const REARM_STEP: Duration = Duration::from_millis(1);

/// A pass over the TCP ports that cancels their accepts.
pub(super) struct Rearm {
    next_slot: usize,
    due: Time,
}

impl Ports {
    pub(in crate::worker) fn hold(&mut self, protocol: Protocol, reply: mpsc::Sender<()>) {
        self.held[protocol as usize] = true;
        self.is_standby |= protocol == Protocol::Tcp;
        self.awaiting_quiet.push(reply);
        let slots =
            self.slots_where(|acceptor| acceptor.shard.protocol() == protocol && !acceptor.is_held);
        self.set_held(slots, true);
    }

    pub(in crate::worker) fn hold_sockets(
        &mut self,
        sockets: &[Arc<ListenSocket>],
        is_held: bool,
        reply: mpsc::Sender<()>,
    ) {
        self.awaiting_quiet.push(reply);
        self.is_standby &= is_held;
        self.set_held(self.slots_of(sockets), is_held);
    }

    pub(in crate::worker) fn resume(&mut self) {
        self.held = [false; 2];
        self.is_standby = false;
        self.set_held(self.slots_where(|acceptor| acceptor.is_held), false);
    }

    /// Whether another process may read some UDP port.
    pub(in crate::worker) fn holds_udp(&self) -> bool {
        self.held[Protocol::Udp as usize]
    }

    /// Begins to cancel and resubmit the accepts. A suspended process that shares the socket may
    /// have swallowed a wake-up, and a new accept checks the accept queue again.
    pub(in crate::worker) fn rearm_accepts(&mut self, now: Time) {
        self.rearm.get_or_insert(Rearm {
            next_slot: 0,
            due: now,
        });
    }

    /// When [`advance`](Self::advance) has more to do, if no completion comes first.
    pub(in crate::worker) fn deadline(&self) -> Time {
        self.rearm.as_ref().map_or(Time::NEVER, |rearm| rearm.due)
    }

    /// Replies to the hold commands, once no held socket has an operation in flight.
    pub(in crate::worker) fn report_quiet(&mut self) {
        let is_quiet = |slot: &mut u32| {
            let acceptor = self.slots.get(*slot as usize);
            !acceptor.is_some_and(|acceptor| acceptor.is_held && acceptor.has_operations())
        };
        while self.stopping.pop_if(is_quiet).is_some() {}
        if self.stopping.is_empty() {
            self.awaiting_quiet.clear();
        }
    }

    pub(super) fn advance_rearm<I: Io>(&mut self, cx: &mut Context<I>) {
        let Some(rearm) = self.rearm.take_if(|rearm| rearm.due <= cx.now) else {
            return;
        };
        let next_slot = rearm.next_slot + REARMS_PER_STEP;
        for slot in rearm.next_slot..next_slot {
            if let Some(acceptor) = self.slots.get(slot).filter(|acceptor| acceptor.is_tcp()) {
                acceptor.cancel_in_flight(cx, slot as u32);
            }
        }
        self.rearm = (next_slot < self.slots.capacity()).then_some(Rearm {
            next_slot,
            due: cx.now + REARM_STEP,
        });
    }

    fn set_held(&mut self, slots: Vec<u32>, is_held: bool) {
        for &slot in &slots {
            self.touch(slot).is_held = is_held;
        }
        if is_held {
            self.stopping.extend(slots);
        }
    }

    fn slots_where(&self, test: impl Fn(&Acceptor) -> bool) -> Vec<u32> {
        let acceptors = self.slots.iter().filter(|(_, acceptor)| test(acceptor));
        acceptors.map(|(slot, _)| slot as u32).collect()
    }

    fn slots_of(&self, sockets: &[Arc<ListenSocket>]) -> Vec<u32> {
        let shards = sockets.iter().flat_map(|socket| &socket.shards);
        let slots = shards.filter_map(|fd| self.by_fd.get(fd));
        slots.copied().collect()
    }
}

impl PortView for Ports {
    fn shard(&self, fd: Fd) -> Option<&PortShard> {
        let acceptor = &self.slots[*self.by_fd.get(&fd)? as usize];
        (!acceptor.is_retired()).then_some(&acceptor.shard)
    }

    fn is_held(&self, fd: Fd) -> bool {
        let acceptor = self.by_fd.get(&fd).map(|&slot| &self.slots[slot as usize]);
        let live = acceptor.filter(|acceptor| !acceptor.is_retired());
        live.map_or(self.holds_udp(), |acceptor| acceptor.is_held)
    }
}
