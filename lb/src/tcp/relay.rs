//! Moving bytes, FINs and resets between two sockets.
//!
//! Call the `handle_` methods as completions come, then [`Relay::advance`] once per turn.

mod ack_delay;
mod handover;
mod offload;
mod splice;
mod tls;

use std::mem;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use self::tls::Codecs;
use super::backoff::SenderBackoff;
use super::bulk_meter::BulkMeter;
use super::splice_heuristic::SpliceHeuristic;
use super::unsent::Unsent;
use crate::context::Context;
use crate::io::{Buffer, Errno, Fd, Io, Op, Result, Syscalls, Token, is_transient};
use crate::side::Side;
use crate::stats::{Direction, ListenerTraffic, TcpError, Traffic};
use crate::time::Time;

/// The largest send that is batched. A larger one is sent at once, while it is still in cache.
const MAX_BATCHED_LEN: usize = 4096;

/// This many bytes fit any peer's first receive window, so they never wait for a reader.
const MIN_WINDOW: u64 = 1024;

pub(super) struct Relay {
    slot: u32,
    /// The socket of each [`Side`].
    ends: [End; 2],
    pub(super) bytes: [u64; Direction::COUNT],
    pub(super) last_active: Time,
    backoff: SenderBackoff,
    /// Whether the last read was the client's.
    awaits_reply: bool,
    pub(super) first_fin: Option<Side>,
    /// Whether all data and both FINs have been handed to the kernel, and the sockets stay open
    /// only until they are acknowledged.
    has_lingered: bool,
    /// The first error on either socket.
    pub(super) fault: Option<TcpError>,
    /// Bytes have been thrown away because their receiver was gone.
    pub(super) discarded_bytes: bool,
    listener_traffic: Arc<ListenerTraffic>,
    backend_traffic: Option<Arc<Traffic>>,
    /// The TLS state, once either side uses TLS.
    codecs: Option<Box<Codecs>>,
}

/// One side's socket and its state.
#[derive(Default)]
struct End {
    /// The socket. A backend's is `None` until it is connected.
    socket: Option<OwnedFd>,
    input: Input,
    output: WriteState,
    reading: Reading,
    writing: Writing,
    /// Whether the socket was reset or timed out. Reads then end as if at a FIN, which must not be
    /// passed on.
    aborted: bool,
    /// Whether ACKs are still delayed. A backend's socket starts that way, so that the handshake's
    /// final ACK is sent with our first write.
    delays_acks: bool,
    splice_heuristic: SpliceHeuristic,
    bulk_meter: BulkMeter,
    /// Whether the socket's low-water mark is raised.
    has_low_water: bool,
    /// The bytes that wait to be written to this socket.
    unsent: Unsent,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum Input {
    #[default]
    Open,
    /// A read saw the end of the stream while a send was in flight. It may be a reset and not a
    /// FIN, since the send may have consumed the socket's error.
    EndedDuringSend,
    Ended,
}

/// Whether a socket can still be written to.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum WriteState {
    #[default]
    Open,
    /// Our FIN has been sent, or will be by the close.
    Shut,
    Broken,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum Reading {
    #[default]
    Idle,
    Receiving,
    Watching,
    /// Waiting for a buffer to be free.
    Parked,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum Writing {
    #[default]
    Idle,
    Sending,
    /// The socket is full.
    Watching,
}

impl End {
    fn fd(&self) -> Option<Fd> {
        self.socket.as_ref().map(Fd::of)
    }
}

impl Relay {
    pub(super) fn new(
        slot: u32,
        client: OwnedFd,
        traffic: Arc<ListenerTraffic>,
        now: Time,
    ) -> Self {
        let client = End {
            socket: Some(client),
            ..End::default()
        };
        Self {
            slot,
            ends: [client, End::default()],
            bytes: [0; Direction::COUNT],
            last_active: now,
            backoff: SenderBackoff::new(now),
            awaits_reply: false,
            first_fin: None,
            has_lingered: false,
            fault: None,
            discarded_bytes: false,
            listener_traffic: traffic,
            backend_traffic: None,
            codecs: None,
        }
    }

    /// Adds the backend's socket. The PROXY `header` goes ahead of what the client has sent so far.
    pub(super) fn attach_backend<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        socket: OwnedFd,
        traffic: Arc<Traffic>,
        header: Option<Vec<u8>>,
    ) {
        traffic.bytes[Direction::ToBackend].add(self.bytes[Direction::ToBackend]);
        self.listener_traffic.forwarded.bytes[Direction::ToBackend]
            .add(self.bytes[Direction::ToBackend]);
        self.backend_traffic = Some(traffic);
        self.last_active = cx.now;
        self.backoff.end_stall(cx.now);
        let backend = self.end_mut(Side::Backend);
        backend.socket = Some(socket);
        backend.delays_acks = true;
        if let Some(header) = header {
            backend.unsent.prepend(cx, header);
        }
    }

    /// Lets `consume` look at what the client has sent so far, and drops as many bytes as it says.
    pub(super) fn consume_early_bytes<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        consume: impl FnOnce(&[u8]) -> usize,
    ) {
        let mut bytes = self.end_mut(Side::Backend).unsent.take_bytes(cx);
        bytes.drain(..consume(&bytes));
        self.bytes[Direction::ToBackend] = bytes.len() as u64;
        self.end_mut(Side::Backend).unsent = bytes.into();
    }

    pub(super) fn handle_received<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        from: Side,
        result: Result<Option<Buffer>>,
        more: bool,
    ) {
        if !more {
            self.end_mut(from).reading = Reading::Idle;
        }
        if mem::replace(&mut self.awaits_reply, from == Side::Client) && from == Side::Backend {
            cx.reply_times.add(cx.now.since(self.last_active));
        }
        match result {
            Ok(Some(buffer)) if self.codecs.is_some() => self.receive_tls(cx, from, buffer),
            Ok(Some(buffer)) => {
                self.note_read(from, buffer.len(), cx.now);
                self.end_mut(from.other()).unsent.append(cx, buffer);
            }
            Ok(None) => {
                self.last_active = cx.now;
                self.first_fin.get_or_insert(from);
                let end = self.end_mut(from);
                end.input = match end.writing {
                    Writing::Sending => Input::EndedDuringSend,
                    Writing::Idle | Writing::Watching => Input::Ended,
                };
                self.check_truncation(from);
            }
            Err(Errno::CANCELED) => {}
            Err(error) if is_transient(error) => {
                self.end_mut(from).reading = Reading::Parked;
                cx.park(self.token(Op::Receive, from));
            }
            Err(error) => self.handle_read_error(from, error),
        }
    }

    pub(super) fn handle_sent<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        to: Side,
        buffer: Buffer,
        result: Result<usize>,
    ) {
        let end = self.end_mut(to);
        end.writing = Writing::Idle;
        if end.input == Input::EndedDuringSend {
            end.input = Input::Ended;
        }
        let rest = self.unwritten(cx, to, buffer, result);
        if !rest.is_empty() {
            self.end_mut(to).unsent.prepend(cx, rest);
        }
    }

    pub(super) fn handle_writable(&mut self, side: Side, now: Time) {
        self.end_mut(side).writing = Writing::Idle;
        self.backoff.end_stall(now);
        if self.is_stalled() {
            self.backoff.begin_stall(now);
        }
    }

    pub(super) fn unpark(&mut self, side: Side) {
        let reading = &mut self.end_mut(side).reading;
        if *reading == Reading::Parked {
            *reading = Reading::Idle;
        }
    }

    /// Records a socket error. The bytes that the socket has received can still be read.
    pub(super) fn handle_error(&mut self, side: Side, error: Errno) {
        let is_whole = self.has_notified_close(side);
        let end = self.end_mut(side);
        end.output = WriteState::Broken;
        // EPIPE is a reset that came after a true FIN, or whose error a read has already taken.
        end.aborted |= error != Errno::PIPE && !is_whole;
        let reset = matches!(error, Errno::CONNRESET | Errno::PIPE);
        self.fault.get_or_insert(match (side, reset) {
            (Side::Client, true) => TcpError::ClientReset,
            (Side::Client, false) => TcpError::ClientVanished,
            (Side::Backend, true) => TcpError::BackendReset,
            (Side::Backend, false) => TcpError::BackendVanished,
        });
    }

    /// Checks for errors on sockets with no read in flight, since no completion would report them.
    pub(super) fn check_unread_sockets<I: Io>(&mut self, cx: &mut Context<I>) {
        for side in Side::BOTH {
            let end = self.end(side);
            if let (Some(fd), Reading::Idle) = (end.fd(), end.reading)
                && let Err(error) = cx.io.syscalls().take_error(fd)
            {
                self.handle_error(side, error);
            }
        }
    }

    /// Writes what can be written, and reads where there is room. With `read_ahead` the client is
    /// read although its earlier bytes are still here.
    pub(super) fn advance<I: Io>(&mut self, cx: &mut Context<I>, read_ahead: bool) {
        for to in Side::BOTH {
            self.flush(cx, to);
        }
        for from in Side::BOTH {
            self.pass_on_fin(cx, from);
            self.adjust_low_water(cx, from);
            self.read(cx, from, read_ahead);
        }
        self.advance_ack_delay(cx);
    }

    /// Throws away what is unsent and cancels what is in flight. Returns true once nothing is.
    pub(super) fn cancel_io<I: Io>(&mut self, cx: &mut Context<I>) -> bool {
        for end in &mut self.ends {
            end.unsent.discard(cx);
            // Bytes that still arrive must not be written after the discarded ones.
            end.output = WriteState::Broken;
        }
        self.cancel(cx)
    }

    /// Cancels the reads and watches in flight. Returns true if nothing is in flight.
    fn cancel<I: Io>(&self, cx: &mut Context<I>) -> bool {
        let mut quiet = true;
        for side in Side::BOTH {
            let end = self.end(side);
            let read = match end.reading {
                Reading::Receiving => Some(Op::Receive),
                Reading::Watching => Some(Op::Readable),
                Reading::Idle | Reading::Parked => None,
            };
            let write = (end.writing == Writing::Watching).then_some(Op::Writable);
            for (op, fd) in [read, write].into_iter().filter_map(|op| op.zip(end.fd())) {
                cx.io.cancel(self.token(op, side), fd);
            }
            quiet &= read.is_none() && end.writing == Writing::Idle;
        }
        quiet
    }

    pub(super) fn fd(&self, side: Side) -> Option<Fd> {
        self.end(side).fd()
    }

    pub(super) fn take_socket(&mut self, side: Side) -> Option<OwnedFd> {
        self.end_mut(side).socket.take()
    }

    pub(super) fn has_ended(&self, side: Side) -> bool {
        self.end(side).input == Input::Ended
    }

    pub(super) fn is_broken(&self, side: Side) -> bool {
        self.end(side).output == WriteState::Broken
    }

    pub(super) fn has_unsent(&self, to: Side) -> bool {
        let end = self.end(to);
        !end.unsent.is_empty() || end.writing != Writing::Idle
    }

    /// Whether one socket's send buffer is full, so that the other socket is not being read.
    pub(super) fn is_stalled(&self) -> bool {
        self.ends.iter().any(|end| end.writing == Writing::Watching)
    }

    /// Whether all that this side will ever send has been handed to the kernel.
    pub(super) fn is_drained(&self, from: Side) -> bool {
        self.has_ended(from) && !self.has_unsent(from.other())
    }

    /// Returns when the connection went idle. Time in which a sender may be in retransmission
    /// backoff does not count as idle.
    pub(super) fn silent_since(&self) -> Time {
        match self.fault {
            Some(_) => self.last_active,
            None => self.last_active.max(self.backoff.ends()),
        }
    }

    /// Whether this side's socket has unacknowledged bytes that a slow reader may be holding up.
    pub(super) fn awaits_acknowledgement<I: Io>(&self, cx: &mut Context<I>, to: Side) -> bool {
        let is_pending = |fd| cx.io.syscalls().has_unacknowledged(fd);
        self.bytes[to.other().outward()] > MIN_WINDOW && self.fd(to).is_some_and(is_pending)
    }

    /// Sends both FINs without closing the sockets, which stay open until all data is acknowledged.
    pub(super) fn linger<I: Io>(&mut self, cx: &mut Context<I>) {
        if !mem::replace(&mut self.has_lingered, true) {
            for fd in self.ends.iter().filter_map(End::fd) {
                cx.io.syscalls().send_fin(fd);
            }
        }
    }

    pub(super) fn is_lingering(&self) -> bool {
        self.has_lingered && self.fault.is_none()
    }

    fn flush<I: Io>(&mut self, cx: &mut Context<I>, to: Side) {
        let end = self.end_mut(to);
        match (&end.unsent, end.fd()) {
            (Unsent::Nothing, _) => return,
            (_, Some(fd)) if end.output == WriteState::Open && end.writing == Writing::Idle => {
                self.write(cx, to, fd);
            }
            (Unsent::Fresh(_), _) => end.unsent.store(cx),
            _ => {}
        }
        if self.is_broken(to) {
            self.end_mut(to).unsent.discard(cx);
            self.discarded_bytes = true;
        }
    }

    fn write<I: Io>(&mut self, cx: &mut Context<I>, to: Side, fd: Fd) {
        let from = self.end(to.other());
        let fin_follows = from.input == Input::Ended && !from.aborted;
        let left = match mem::take(&mut self.end_mut(to).unsent) {
            Unsent::Nothing => return,
            Unsent::Fresh(buffer) if cx.batches_sends && buffer.len() <= MAX_BATCHED_LEN => {
                cx.io
                    .send(self.token(Op::Send, to), fd, buffer, fin_follows);
                self.end_mut(to).writing = Writing::Sending;
                return;
            }
            Unsent::Fresh(buffer) => {
                let (syscalls, buffers) = cx.io.parts();
                let result = syscalls.write(fd, buffers.bytes(&buffer), fin_follows);
                self.unwritten(cx, to, buffer, result).into()
            }
            Unsent::Stored(mut bytes) => {
                let result = cx.io.syscalls().write(fd, &bytes, fin_follows);
                bytes.drain(..self.written(to, result));
                bytes.into()
            }
            Unsent::Piped { pipe, len } => {
                let result = cx.io.syscalls().splice_out(&pipe, fd, len);
                match len - self.written(to, result) {
                    0 => return cx.pipes.put_back(pipe),
                    len => Unsent::Piped { pipe, len },
                }
            }
        };
        let token = self.token(Op::Writable, to);
        let end = self.end_mut(to);
        end.unsent = left;
        if !end.unsent.is_empty() && end.output == WriteState::Open {
            cx.io.watch(token, fd);
            end.writing = Writing::Watching;
            self.backoff.begin_stall(cx.now);
            // Stop reading the sender, so that its bytes wait in the kernel and not in our memory.
            let source = self.end(to.other());
            if let (Some(fd), Reading::Receiving) = (source.fd(), source.reading) {
                cx.io.cancel(self.token(Op::Receive, to.other()), fd);
            }
        }
    }

    fn pass_on_fin<I: Io>(&mut self, cx: &mut Context<I>, from: Side) {
        let to = from.other();
        if !self.is_drained(from)
            || self.end(from).aborted
            || self.end(to).output != WriteState::Open
        {
            return;
        }
        let Some(fd) = self.fd(to) else { return };
        if self.codecs.is_some() && !self.notify_close(cx, to) {
            return;
        }
        // When both directions are done, the close sends the FIN.
        if !self.is_drained(to) || self.fault.is_some() {
            cx.io.syscalls().send_fin(fd);
        }
        self.end_mut(to).output = WriteState::Shut;
    }

    /// Starts a read, but only once the last has been written, so that a slow receiver slows the
    /// sender.
    fn read<I: Io>(&mut self, cx: &mut Context<I>, from: Side, read_ahead: bool) {
        let end = self.end(from);
        let (Some(fd), Input::Open, Reading::Idle) = (end.fd(), end.input, end.reading) else {
            return;
        };
        if self.has_unsent(from.other()) && !read_ahead {
            return;
        }
        self.end_mut(from).reading = if self.should_splice(from) {
            cx.io.watch(self.token(Op::Readable, from), fd);
            Reading::Watching
        } else {
            cx.io.receive(self.token(Op::Receive, from), fd);
            Reading::Receiving
        };
    }

    fn handle_read_error(&mut self, side: Side, error: Errno) {
        self.handle_error(side, error);
        let is_whole = self.has_notified_close(side);
        let end = self.end_mut(side);
        end.input = Input::Ended;
        end.aborted = !is_whole;
    }

    /// Releases a buffer, and returns the bytes of it that were not written.
    fn unwritten<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        to: Side,
        buffer: Buffer,
        result: Result<usize>,
    ) -> Vec<u8> {
        let rest = cx.io.buffers().bytes(&buffer)[self.written(to, result)..].to_vec();
        cx.io.buffers().release(buffer);
        rest
    }

    /// Returns how many bytes a write took, and records its error.
    fn written(&mut self, to: Side, result: Result<usize>) -> usize {
        if let Some(error) = result.err().filter(|&error| !is_transient(error)) {
            self.handle_error(to, error);
        }
        result.unwrap_or(0)
    }

    fn note_read(&mut self, from: Side, len: usize, now: Time) {
        let gap = now.since(self.last_active);
        self.end_mut(from).splice_heuristic.record(len);
        self.end_mut(from).bulk_meter.record(len, gap);
        self.end_mut(from.other()).bulk_meter = BulkMeter::default();
        if self.is_broken(from.other()) {
            return;
        }
        let direction = from.outward();
        let len = len as u64;
        self.last_active = now;
        self.bytes[direction] += len;
        // Bytes that come before there is a backend may be a header, so `attach_backend` counts
        // them.
        if let Some(backend_traffic) = &self.backend_traffic {
            backend_traffic.bytes[direction].add(len);
            self.listener_traffic.forwarded.bytes[direction].add(len);
        }
    }

    fn token(&self, op: Op, side: Side) -> Token {
        Token::on(op, self.slot, side)
    }

    fn end(&self, side: Side) -> &End {
        &self.ends[side as usize]
    }

    fn end_mut(&mut self, side: Side) -> &mut End {
        &mut self.ends[side as usize]
    }
}
