//! A TLS handshake with a backend, PostgreSQL's SSLRequest, or the one after the other.
//!
//! It has the socket to itself until it has succeeded. So the client's bytes stay where they are,
//! and after a failure they can go to another backend.

use crate::context::Context;
use crate::context::handshake_queue::{Progress, QueueEntry};
use crate::io::{Errno, Event, Fd, Io, Op, Syscalls, Token, is_transient};
use crate::opening::{ACCEPTED, DECLINED, SSL_REQUEST};
use crate::side::Side;
use crate::tls::{self, Codec, Decrypted};

pub(super) struct BackendTls {
    slot: u32,
    /// The backend's socket. The dialer's attempt owns it, and outlives the handshake.
    fd: Fd,
    /// Whether the answer to an SSLRequest is still to come.
    awaits_answer: bool,
    /// This is `None` if the handshake is the client's own.
    pub(super) codec: Option<Box<Codec>>,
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
    #[error("it declined the SSLRequest; set `ssl = on` in its postgresql.conf")]
    Declined,
    #[error("its answer to the SSLRequest is not PostgreSQL's; is `starttls` meant for it?")]
    NotPostgresql,
}

impl BackendTls {
    /// Prepares a handshake. The PROXY `header` is sent first, and then with `starttls` an
    /// SSLRequest.
    pub(super) fn new(
        slot: u32,
        fd: Fd,
        mut header: Vec<u8>,
        starttls: bool,
        codec: Option<Box<Codec>>,
    ) -> Self {
        if starttls {
            header.extend(SSL_REQUEST);
        }
        Self {
            slot,
            fd,
            awaits_answer: starttls,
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
        let is_answered = self.awaits_answer && self.read_answer()?;
        let mut peer_has_closed = false;
        if !self.awaits_answer {
            let Some(codec) = &mut self.codec else {
                return Ok(true);
            };
            if is_first || is_answered {
                codec.open(&mut [], &mut self.decrypted)?;
            } else if !self.received.is_empty() {
                let queue = &mut cx.handshake_queue;
                if !queue.take_turn(self.slot, &mut self.queue_entry, Progress::Begun) {
                    return Ok(false);
                }
                let mut received = std::mem::take(&mut self.received);
                let result = codec.open(&mut received, &mut self.decrypted);
                if !codec.is_handshaking() {
                    self.late_error = result.err();
                    return Ok(true);
                }
                if let Err(error) = result {
                    // Send the alert that says why.
                    self.write(cx);
                    return Err(error.into());
                }
            }
            peer_has_closed = codec.peer_has_closed();
        }
        self.write(cx);
        if is_first {
            cx.io.syscalls().quickack(self.fd);
        }
        if self.has_ended || peer_has_closed {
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

    /// Returns true if the backend has just accepted the SSLRequest. Nothing may follow its answer,
    /// since anyone on the path could have put it there.
    fn read_answer(&mut self) -> Result<bool, HandshakeError> {
        match std::mem::take(&mut self.received)[..] {
            [] => return Ok(false),
            [ACCEPTED] if self.has_ended => return Err(HandshakeError::Closed),
            [ACCEPTED] if self.decrypted.reply.is_empty() => self.awaits_answer = false,
            [DECLINED] => return Err(HandshakeError::Declined),
            _ => return Err(HandshakeError::NotPostgresql),
        }
        Ok(true)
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
