//! A TCP socket of ours, with the peer at its other end.
//!
//! Streams are windows on one random pattern, so a socket's queues need only be counts.

use std::sync::LazyLock;

use fastrand::Rng;

use crate::io::{Errno, Result};
use crate::time::Time;

pub(super) const LONGEST: usize = 600_000;

pub(super) static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    (0..2 * LONGEST).map(|_| rng.u8(..)).collect()
});

pub(super) struct Stream {
    /// What the peer will send: a header, if it owes one, then its payload.
    pub(super) preface: Vec<u8>,
    pub(super) payload: &'static [u8],
    /// The header that a backend must get for this client.
    pub(super) header_for_backend: Vec<u8>,
    /// The peer resets after sending this many bytes. A value past the end puts the reset after its
    /// FIN.
    reset_after: Option<usize>,
    /// The peer sends its FIN only after seeing ours.
    pub(super) closes_last: bool,
    /// How much has reached our socket, and how much of that we have read.
    arrived: usize,
    pub(super) read: usize,
    pub(super) peer_fin: bool,
    pub(super) peer_reset: bool,
    error: Option<Errno>,

    /// How much we have written, and how much of that the peer has taken.
    pub(super) written: usize,
    pub(super) delivered: usize,
    pub(super) last_delivery: Time,
    send_buffer: usize,
    pub(super) our_fin: bool,

    pub(super) link: Link,
    pub(super) resets_on_close: bool,
    pub(super) keepalive: bool,
    /// `SO_RCVLOWAT`. A full window does not override it here, so a mark that stays up hangs the run.
    pub(super) low_water: usize,
    /// Whether the handshake's final ACK is delayed, so that the backend sees the connection only
    /// once we write or acknowledge.
    pub(super) delays_acks: bool,
    /// The stream that this one's bytes must go to.
    pub(super) partner: Option<usize>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Link {
    /// The connect will have this outcome. With `None` it is never answered.
    Connecting(Option<Result<()>>),
    Up,
    Failed,
    Closed,
}

impl Stream {
    pub(super) fn new(rng: &mut Rng, link: Link) -> Self {
        let len = match rng.u8(..6) {
            0 => 0,
            1..=3 => rng.usize(..3000),
            _ => rng.usize(..LONGEST),
        };
        Self {
            preface: Vec::new(),
            payload: &PATTERN[rng.usize(..LONGEST)..][..len],
            header_for_backend: Vec::new(),
            reset_after: (rng.u8(..6) == 0).then(|| rng.usize(..=len + len / 4 + 1)),
            closes_last: false,
            arrived: 0,
            read: 0,
            peer_fin: false,
            peer_reset: false,
            error: None,
            written: 0,
            delivered: 0,
            last_delivery: Time::default(),
            send_buffer: [700, 20_000, 400_000][rng.usize(..3)].max(len / 100),
            our_fin: false,
            link,
            resets_on_close: false,
            keepalive: false,
            low_water: 1,
            delays_acks: link != Link::Up,
            partner: None,
        }
    }

    /// Lets the peer do something.
    pub(super) fn step(&mut self, rng: &mut Rng, now: Time) {
        match self.link {
            Link::Connecting(Some(Ok(()))) => self.link = Link::Up,
            Link::Connecting(Some(Err(error))) => {
                self.link = Link::Failed;
                self.error = Some(error);
            }
            Link::Up if self.peer_reset || self.delays_acks && self.written == 0 => {}
            Link::Up if self.delivered < self.written && rng.bool() => {
                self.last_delivery = now;
                self.delivered = self
                    .written
                    .min(self.delivered + rng.usize(1..=self.send_buffer));
            }
            Link::Up => self.peer_sends(rng),
            _ => {}
        }
    }

    /// How much of the payload had reached our socket.
    pub(super) fn payload_arrived(&self) -> usize {
        self.arrived.saturating_sub(self.preface.len())
    }

    pub(super) fn is_readable(&self) -> bool {
        self.read + self.low_water <= self.arrived || self.peer_fin || self.peer_reset
    }

    pub(super) fn is_writable(&self) -> bool {
        self.has_trouble() || self.link == Link::Up && self.room() > 0
    }

    pub(super) fn has_trouble(&self) -> bool {
        self.peer_reset || self.link == Link::Failed
    }

    /// Reads in Linux's order: queued bytes, then a FIN, then the socket's error. The error is
    /// returned once, and later reads look like a FIN.
    pub(super) fn take(&mut self, limit: usize) -> Result<Vec<u8>> {
        if self.read == self.arrived {
            return match (self.peer_fin, self.peer_reset) {
                (true, _) => Ok(Vec::new()),
                (false, true) => self.take_error().map(|()| Vec::new()),
                (false, false) => Err(Errno::AGAIN),
            };
        }
        let end = self.arrived.min(self.read + limit);
        let bytes = window(&self.preface, self.payload, self.read, end);
        self.read = end;
        Ok(bytes)
    }

    /// How many of `len` bytes the socket takes.
    pub(super) fn put(&mut self, len: usize) -> Result<usize> {
        assert!(
            self.link == Link::Up,
            "a write to a socket that is {:?}",
            self.link
        );
        assert!(!self.our_fin, "a write after our own FIN");
        if self.peer_reset {
            self.take_error()?;
            return Err(Errno::PIPE);
        }
        let len = len.min(self.room());
        self.written += len;
        if len == 0 { Err(Errno::AGAIN) } else { Ok(len) }
    }

    pub(super) fn take_error(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    pub(super) fn reset(&mut self) {
        if !std::mem::replace(&mut self.peer_reset, true) {
            self.error = Some(if self.peer_fin {
                Errno::PIPE
            } else {
                Errno::CONNRESET
            });
        }
    }

    fn room(&self) -> usize {
        self.send_buffer - (self.written - self.delivered)
    }

    fn peer_sends(&mut self, rng: &mut Rng) {
        let total = self.preface.len() + self.payload.len();
        let reset_at = self.reset_after.map(|len| self.preface.len() + len);
        if reset_at.is_some_and(|at| self.arrived >= at || self.peer_fin) {
            self.reset();
        } else if self.arrived < total {
            let burst = if self.arrived < self.preface.len() {
                30
            } else {
                self.payload.len() / 3 + 10
            };
            let window_end = self.read + 300_000;
            self.arrived = (self.arrived + rng.usize(1..=burst))
                .min(total)
                .min(window_end);
        } else if !self.closes_last || self.our_fin {
            self.peer_fin = true;
        }
    }
}

/// Bytes `start..end` of `head` followed by `tail`.
pub(super) fn window(head: &[u8], tail: &[u8], start: usize, end: usize) -> Vec<u8> {
    let split = head.len();
    let in_head = &head[start.min(split)..end.min(split)];
    [
        in_head,
        &tail[start.max(split) - split..end.max(split) - split],
    ]
    .concat()
}
