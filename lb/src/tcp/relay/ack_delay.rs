//! Delaying the first ACKs to a backend, so that they leave with data or with a FIN.
//!
//! The delay must end soon, since it holds up a backend that speaks first or uses Nagle's algorithm.

use std::mem;
use std::time::Duration;

use super::{Input, Relay, Writing};
use crate::context::Context;
use crate::io::{Io, Syscalls};
use crate::side::Side;
use crate::stats::Direction;
use crate::time::Time;

/// The longest that a busy worker holds back the ACK of a backend's first reply.
const MAX_ACK_DELAY: Duration = Duration::from_millis(4);

impl Relay {
    /// Returns when to call [`end_ack_delay`](Self::end_ack_delay), if a reply is unacknowledged.
    pub(in crate::tcp) fn ack_deadline(&self) -> Option<Time> {
        let backend = self.end(Side::Backend);
        (backend.delays_acks && backend.input == Input::Open && self.has_reply())
            .then(|| self.last_active + MAX_ACK_DELAY)
    }

    pub(in crate::tcp) fn end_ack_delay<I: Io>(&mut self, cx: &mut Context<I>) {
        let backend = self.end_mut(Side::Backend);
        if let (Some(fd), Input::Open) = (backend.fd(), backend.input)
            && mem::take(&mut backend.delays_acks)
        {
            cx.io.syscalls().quickack(fd);
        }
    }

    /// Ends the delay, unless a request awaits its reply. A busy worker also lets the ACK of that
    /// reply wait for the client's FIN.
    pub(super) fn advance_ack_delay<I: Io>(&mut self, cx: &mut Context<I>) {
        let backend = self.end(Side::Backend);
        if !backend.delays_acks || backend.writing == Writing::Sending {
            return;
        }
        let has_request = self.bytes[Direction::ToBackend] > 0 && self.codecs.is_none();
        if !has_request || self.has_reply() && !cx.batches_sends {
            self.end_ack_delay(cx);
        }
    }

    fn has_reply(&self) -> bool {
        self.bytes[Direction::ToClient] > 0
    }
}
