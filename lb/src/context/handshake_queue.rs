//! The TLS handshakes that wait for the worker's time.
//!
//! One step of a handshake costs as much as forwarding a hundred messages. So steps are taken only
//! after a turn's other work, and only for [`BUDGET`].

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

/// The CPU time in one turn after which no further step is begun.
pub(crate) const BUDGET: Duration = Duration::from_millis(1);

/// The slots of the connections that wait for a handshake step. A slot may have been freed or
/// reused since it was queued, which is harmless.
#[derive(Default)]
pub(crate) struct HandshakeQueue {
    /// One queue for each [`Progress`]. They are served alternately, so that a flood of new
    /// ClientHellos cannot make half-finished handshakes time out.
    queues: [VecDeque<u32>; 2],
    last: usize,
    current: Option<u32>,
}

#[derive(Clone, Copy)]
pub(crate) enum Progress {
    New,
    Begun,
}

/// Records whether a handshake is queued, so that it is not queued twice.
#[derive(Default)]
pub(crate) struct QueueEntry {
    pub(crate) is_waiting: bool,
}

impl HandshakeQueue {
    pub(crate) fn is_empty(&self) -> bool {
        self.queues.iter().all(VecDeque::is_empty)
    }

    /// Returns whether the handshake may take a step now, and queues it if not. Ask again at each
    /// advance.
    pub(crate) fn take_turn(
        &mut self,
        slot: u32,
        queue_entry: &mut QueueEntry,
        progress: Progress,
    ) -> bool {
        let is_current = self.current.take_if(|current| *current == slot).is_some();
        if !mem::replace(&mut queue_entry.is_waiting, !is_current) && !is_current {
            self.queues[progress as usize].push_back(slot);
        }
        is_current
    }

    /// Returns the connection to advance next, whose `take_turn` will succeed.
    pub(crate) fn pop_next(&mut self) -> Option<u32> {
        self.last ^= 1;
        let other = self.last ^ 1;
        self.current = self.queues[self.last]
            .pop_front()
            .or_else(|| self.queues[other].pop_front());
        self.current
    }

    pub(crate) fn end_turn(&mut self) {
        self.current = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn begun_handshakes_do_not_wait_behind_a_flood() {
        let mut handshake_queue = HandshakeQueue::default();
        for slot in 0..100 {
            assert!(!handshake_queue.take_turn(slot, &mut QueueEntry::default(), Progress::New));
        }
        let queue_entry = &mut QueueEntry::default();
        for _ in 0..2 {
            assert!(!handshake_queue.take_turn(100, queue_entry, Progress::Begun));
        }
        assert_eq!(handshake_queue.pop_next(), Some(100));
        assert!(handshake_queue.take_turn(100, queue_entry, Progress::Begun));
        let rest = std::iter::from_fn(|| handshake_queue.pop_next());
        assert!(rest.eq(0..100));
    }
}
