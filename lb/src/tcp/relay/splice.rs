//! Moving a direction's bytes through a pipe, and letting those of a bulk transfer gather.
//!
//! Every splice costs a wake-up and an ACK, whatever its length. So the socket of a bulk transfer
//! gets a low-water mark, which a timer lowers again if the bytes do not come.

use std::time::Duration;

use super::{Reading, Relay, WriteState};
use crate::context::Context;
use crate::io::{Io, RECEIVE_LIMIT, Syscalls, is_transient};
use crate::side::Side;
use crate::stats::Resource;
use crate::tcp::splice_heuristic::SpliceHeuristic;
use crate::tcp::unsent::Unsent;
use crate::time::Time;

/// The length to ask `splice` for, which is enough to fill any of our pipes. It is the raised
/// low-water mark too.
const SPLICE_LIMIT: usize = 1 << 20;

/// The longest that bytes wait below the low-water mark.
const MAX_GATHER: Duration = Duration::from_millis(1);

impl Relay {
    /// Splices from a readable socket. `splice` is false if the connection is closing or detaching,
    /// and only awaits this completion.
    pub(in crate::tcp) fn handle_readable<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        from: Side,
        splice: bool,
    ) {
        self.end_mut(from).reading = Reading::Idle;
        if splice && !self.splice(cx, from) {
            // Go back to plain reads. `splice` stops at both a FIN and TCP urgent data, and only a
            // read can tell them apart.
            self.end_mut(from).splice_heuristic = SpliceHeuristic::default();
        }
    }

    /// Returns when to call [`end_gathering`](Self::end_gathering), if bytes may wait below a
    /// low-water mark. The times are aligned, so that one wake-up serves all transfers.
    pub(in crate::tcp) fn gathering_deadline(&self) -> Option<Time> {
        let mut ends = self.ends.iter();
        ends.any(|end| end.has_low_water && end.reading == Reading::Watching)
            .then(|| self.last_active.next_multiple_of(MAX_GATHER))
    }

    /// Has the next advance lower the low-water mark, if its time is up.
    pub(in crate::tcp) fn end_gathering(&mut self, now: Time) {
        if self.gathering_deadline().is_some_and(|at| now >= at) {
            for end in &mut self.ends {
                end.bulk_meter.pause();
            }
        }
    }

    pub(super) fn should_splice(&self, from: Side) -> bool {
        let sink = self.end(from.other());
        self.end(from).splice_heuristic.streaming
            && self.codecs.is_none()
            && sink.socket.is_some()
            && sink.output == WriteState::Open
    }

    pub(super) fn adjust_low_water<I: Io>(&mut self, cx: &mut Context<I>, from: Side) {
        let end = self.end(from);
        let gathers = end.bulk_meter.is_bulk()
            && end.reading != Reading::Receiving
            && self.should_splice(from);
        self.set_low_water(cx, from, gathers);
    }

    pub(super) fn set_low_water<I: Io>(&mut self, cx: &mut Context<I>, side: Side, raised: bool) {
        let end = self.end_mut(side);
        if std::mem::replace(&mut end.has_low_water, raised) != raised
            && let Some(fd) = end.fd()
        {
            let len = if raised { SPLICE_LIMIT } else { 1 };
            cx.io.syscalls().set_low_water(fd, len);
        }
    }

    /// Moves what `from` has through a pipe. Returns false if nothing moved.
    fn splice<I: Io>(&mut self, cx: &mut Context<I>, from: Side) -> bool {
        let (Some(fd), Some((pipe, is_last))) = (self.fd(from), cx.pipes.take(cx.io.syscalls()))
        else {
            cx.exhausted(Resource::Pipes);
            return false;
        };
        // The last pipe cannot be kept, so what the receiver does not take is copied to the heap.
        // Limit it to the amount that a relay may store.
        let limit = if is_last { RECEIVE_LIMIT } else { SPLICE_LIMIT };
        let len = match cx.io.syscalls().splice_in(fd, &pipe, limit) {
            Ok(len @ 1..) => len,
            result => {
                cx.pipes.put_back(pipe);
                if let Some(error) = result.err().filter(|&error| !is_transient(error)) {
                    self.handle_read_error(from, error);
                }
                return false;
            }
        };
        self.note_read(from, len, cx.now);
        self.listener_traffic.spliced_bytes.add(len as u64);
        let to = from.other();
        debug_assert!(!self.has_unsent(to), "nothing is read while bytes wait");
        self.end_mut(to).unsent = Unsent::Piped { pipe, len };
        self.flush(cx, to);
        if is_last {
            cx.exhausted(Resource::Pipes);
            self.end_mut(to).unsent.store(cx);
        }
        true
    }
}
