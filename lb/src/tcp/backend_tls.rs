//! A TLS handshake with a backend.
//!
//! It has the socket to itself until it has succeeded. So the client's bytes stay where they are,
//! and after a failure they can go to another backend.

use crate::context::Context;
use crate::context::handshake_queue::{Progress, QueueEntry};
use crate::io::{Errno, Event, Fd, Io, Op, Syscalls, Token, is_transient};
use crate::side::Side;
use crate::tls::{self, Codec, Decrypted};

pub(super) struct BackendTls {
    slot: u32,
    /// The backend's socket. The dialer's attempt owns it, and outlives the handshake.
    fd: Fd,
    pub(super) codec: Box<Codec>,
    pub(super) queue_entry: QueueEntry,
    has_begun: bool,
    received: Vec<u8>,
    /// The plaintext that followed the backend's handshake, and the records that we have yet to
    /// write.
    pub(super) decrypted: Decrypted,
    /// An error in the records that followed the handshake.
    pub(super) late_error: Option<tls::Error>,
    pub(super) socket_error: Option<Errno>,
    has_ended: bool,
    pub(super) is_receiving: bool,
    pub(super) is_watching: bool,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum HandshakeError {
    #[error(transparent)]
    Tls(#[from] tls::Error),
    #[error("it closed the connection during the handshake; does it speak TLS?")]
    Closed,
}

impl BackendTls {
    /// Prepares a handshake. The PROXY `header` is sent ahead of the hello.
    pub(super) fn new(slot: u32, fd: Fd, codec: Box<Codec>, header: Vec<u8>) -> Self {
        Self {
            slot,
            fd,
            codec,
            queue_entry: QueueEntry::default(),
            has_begun: false,
            received: Vec::new(),
            decrypted: Decrypted {
                plain: Vec::new(),
                reply: header,
            },
            late_error: None,
            socket_error: None,
            has_ended: false,
            is_receiving: false,
            is_watching: false,
        }
    }

    pub(super) fn handle<I: Io>(&mut self, cx: &mut Context<I>, event: Event) {
        let Event::Received { result, more } = event else {
            self.is_watching = false;
            return;
        };
        self.is_receiving = more;
        match result {
            Ok(Some(buffer)) => {
                self.received
                    .extend_from_slice(cx.io.buffers().bytes(&buffer));
                cx.io.buffers().release(buffer);
            }
            Ok(None) => self.has_ended = true,
            Err(error) => self.note_error(error),
        }
    }

    /// Advances the handshake, and returns true once it has succeeded. The relay then takes over
    /// what is in flight.
    pub(super) fn advance<I: Io>(&mut self, cx: &mut Context<I>) -> Result<bool, HandshakeError> {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if is_first {
            self.codec.open(&mut [], &mut self.decrypted)?;
        } else if !self.received.is_empty() {
            let queue = &mut cx.handshake_queue;
            if !queue.take_turn(self.slot, &mut self.queue_entry, Progress::Begun) {
                return Ok(false);
            }
            let mut received = std::mem::take(&mut self.received);
            let result = self.codec.open(&mut received, &mut self.decrypted);
            if !self.codec.is_handshaking() {
                self.late_error = result.err();
                return Ok(true);
            }
            if let Err(error) = result {
                // Send the alert that says why.
                self.write(cx);
                return Err(error.into());
            }
        }
        self.write(cx);
        if is_first {
            cx.io.syscalls().quickack(self.fd);
        }
        if self.has_ended || self.codec.peer_has_closed() {
            return Err(HandshakeError::Closed);
        }
        if !self.decrypted.reply.is_empty() && !std::mem::replace(&mut self.is_watching, true) {
            cx.io.watch(self.token(Op::Writable), self.fd);
        }
        if !std::mem::replace(&mut self.is_receiving, true) {
            cx.io.receive(self.token(Op::Receive), self.fd);
        }
        Ok(false)
    }

    /// Cancels what is in flight. Returns true once nothing is.
    pub(super) fn cancel_io<I: Io>(&self, cx: &mut Context<I>) -> bool {
        if self.is_receiving {
            cx.io.cancel(self.token(Op::Receive), self.fd);
        }
        if self.is_watching {
            cx.io.cancel(self.token(Op::Writable), self.fd);
        }
        !self.is_receiving && !self.is_watching
    }

    fn write<I: Io>(&mut self, cx: &mut Context<I>) {
        if self.decrypted.reply.is_empty() || self.is_watching {
            return;
        }
        let reply = &mut self.decrypted.reply;
        match cx.io.syscalls().write(self.fd, reply, false) {
            Ok(len) => drop(reply.drain(..len)),
            Err(error) => self.note_error(error),
        }
    }

    fn note_error(&mut self, error: Errno) {
        if !is_transient(error) {
            self.socket_error = Some(error);
            self.has_ended = true;
        }
    }

    fn token(&self, op: Op) -> Token {
        Token::on(op, self.slot, Side::Backend)
    }
}
