//! The part of a relay that has TLS on one side or both.
//!
//! Bytes are decrypted and encrypted as they are received, and written at once while they are in
//! cache. So what waits in `unsent` is always ready for the wire, and the rest of the relay need
//! not know of TLS.

use std::mem;

use super::{Input, Reading, Relay, WriteState, Writing};
use crate::context::Context;
use crate::io::{Buffer, Io, Syscalls};
use crate::side::Side;
use crate::stats::{Direction, TcpError};
use crate::tcp::backend_tls::BackendTls;
use crate::tls::{self, Codec};

#[derive(Default)]
pub(super) struct Codecs {
    pub(super) by_side: [Option<Box<Codec>>; 2],
    /// The first TLS error on either side.
    pub(super) error: Option<Box<str>>,
}

impl Relay {
    pub(in crate::tcp) fn slot(&self) -> u32 {
        self.slot
    }

    pub(in crate::tcp) fn tls_error(&self) -> Option<&str> {
        self.codecs.as_ref()?.error.as_deref()
    }

    pub(in crate::tcp) fn take_early_bytes<I: Io>(&mut self, cx: &mut Context<I>) -> Vec<u8> {
        self.bytes[Direction::ToBackend] = 0;
        self.end_mut(Side::Backend).unsent.take_bytes(cx)
    }

    /// Starts relaying TLS on one side. `plain` and `result` come from the records that followed
    /// its handshake.
    pub(in crate::tcp) fn start_tls<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        side: Side,
        codec: Box<Codec>,
        plain: &[u8],
        result: Result<(), tls::Error>,
    ) {
        self.codecs.get_or_insert_default().by_side[side as usize] = Some(codec);
        self.forward(cx, side, plain);
        self.handle_decrypted(cx, side, result);
        if self.has_ended(side) {
            self.check_truncation(side);
        }
    }

    /// Starts relaying TLS with a backend that has just been attached, from the state that its
    /// handshake left.
    pub(in crate::tcp) fn start_backend_tls<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        done: BackendTls,
    ) {
        let backend = self.end_mut(Side::Backend);
        backend.delays_acks = false;
        if done.is_receiving {
            backend.reading = Reading::Receiving;
        }
        if done.is_watching {
            backend.writing = Writing::Watching;
        }
        let Some(codec) = done.codec else {
            return;
        };
        let early = backend.unsent.take_bytes(cx);
        // Our last flight and the client's first bytes leave together.
        backend.unsent = done.decrypted.reply.into();
        let result = done.late_error.map_or(Ok(()), Err);
        self.start_tls(cx, Side::Backend, codec, &done.decrypted.plain, result);
        self.send_payload(cx, Side::Backend, &early);
        if let Some(error) = done.socket_error {
            self.handle_error(Side::Backend, error);
        }
    }

    /// Sends finished TLS records, if this side can still be written to.
    pub(in crate::tcp) fn send_records<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        to: Side,
        wire: &[u8],
    ) {
        if self.end(to).output == WriteState::Open {
            self.send_now(cx, to, wire);
        }
    }

    pub(super) fn receive_tls<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        from: Side,
        mut buffer: Buffer,
    ) {
        if self.end(from).input != Input::Open {
            return cx.io.buffers().release(buffer);
        }
        let mut decrypted = mem::take(&mut cx.scratch.decrypted);
        let bytes = cx.io.buffers().bytes_mut(&mut buffer);
        match self.codec(from) {
            Some(codec) => {
                let result = codec.open(bytes, &mut decrypted);
                self.send_records(cx, from, &decrypted.reply);
                self.forward(cx, from, &decrypted.plain);
                self.handle_decrypted(cx, from, result);
            }
            None => {
                self.note_read(from, buffer.len(), cx.now);
                self.send_sealed(cx, from.other(), |codec, io, room| {
                    let plain = io.buffers().bytes(&buffer);
                    codec.seal(plain, room).map(<[u8]>::len)
                });
            }
        }
        cx.io.buffers().release(buffer);
        decrypted.plain.clear();
        decrypted.reply.clear();
        cx.scratch.decrypted = decrypted;
    }

    /// Aborts a side whose TCP stream has ended without a close_notify, since anyone on the path
    /// could have sent that FIN.
    pub(super) fn check_truncation(&mut self, side: Side) {
        if self.codec(side).is_some() && !self.has_notified_close(side) {
            let errors = [TcpError::ClientTruncated, TcpError::BackendTruncated];
            self.abort_side(side, errors);
        }
    }

    pub(super) fn has_notified_close(&mut self, side: Side) -> bool {
        self.codec(side)
            .is_some_and(|codec| codec.peer_has_closed())
    }

    /// Sends a close_notify where one is due. Returns true once a FIN may follow.
    pub(super) fn notify_close<I: Io>(&mut self, cx: &mut Context<I>, to: Side) -> bool {
        if self.codec(to).is_some() {
            self.send_sealed(cx, to, |codec, _, room| codec.close(room).map(<[u8]>::len));
            self.flush(cx, to);
        }
        !self.has_unsent(to) && !self.is_broken(to)
    }

    fn forward<I: Io>(&mut self, cx: &mut Context<I>, from: Side, plain: &[u8]) {
        self.note_read(from, plain.len(), cx.now);
        self.send_payload(cx, from.other(), plain);
    }

    /// Handles the error or the close_notify that decrypting has found, if any.
    fn handle_decrypted<I: Io>(
        &mut self,
        cx: &Context<I>,
        side: Side,
        result: Result<(), tls::Error>,
    ) {
        match result {
            Err(error) => self.handle_tls_error(side, error),
            Ok(()) if self.has_notified_close(side) => {
                self.last_active = cx.now;
                self.first_fin.get_or_insert(side);
                let end = self.end_mut(side);
                end.input = Input::Ended;
                end.aborted = false;
            }
            Ok(()) => {}
        }
    }

    fn send_payload<I: Io>(&mut self, cx: &mut Context<I>, to: Side, plain: &[u8]) {
        match self.codec(to) {
            _ if plain.is_empty() => {}
            Some(_) => self.send_sealed(cx, to, |codec, _, room| {
                codec.seal(plain, room).map(<[u8]>::len)
            }),
            None => self.send_now(cx, to, plain),
        }
    }

    /// Encrypts with `seal` and sends the records. `seal` returns how many bytes of the buffer it
    /// filled.
    fn send_sealed<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        to: Side,
        seal: impl FnOnce(&mut Codec, &mut I, &mut Vec<u8>) -> Result<usize, tls::Error>,
    ) {
        if self.is_broken(to) {
            self.discarded_bytes = true;
            return;
        }
        let mut room = mem::take(&mut cx.scratch.sealed);
        let codec = self.codec(to).expect("only a side with TLS is sealed for");
        match seal(codec, &mut cx.io, &mut room) {
            Ok(len) => self.send_now(cx, to, &room[..len]),
            Err(error) => self.handle_tls_error(to, error),
        }
        cx.scratch.sealed = room;
    }

    /// Writes what the socket takes, unless earlier bytes wait, and stores the rest.
    fn send_now<I: Io>(&mut self, cx: &mut Context<I>, to: Side, mut wire: &[u8]) {
        let is_ready = !self.has_unsent(to) && self.end(to).output == WriteState::Open;
        if let Some(fd) = self.fd(to).filter(|_| is_ready && !wire.is_empty()) {
            let result = cx.io.syscalls().write(fd, wire, false);
            wire = &wire[self.written(to, result)..];
        }
        if !wire.is_empty() {
            let unsent = &mut self.end_mut(to).unsent;
            let mut bytes = unsent.take_bytes(cx);
            bytes.extend_from_slice(wire);
            *unsent = bytes.into();
        }
    }

    pub(super) fn handle_tls_error(&mut self, side: Side, error: tls::Error) {
        let errors = match error {
            tls::Error::RecordLimit => [TcpError::TlsRecordLimit; 2],
            tls::Error::Protocol(_) => [TcpError::ClientTlsError, TcpError::BackendTlsError],
        };
        let codecs = self.codecs.get_or_insert_default();
        codecs.error.get_or_insert_with(|| error.to_string().into());
        self.abort_side(side, errors);
    }

    /// Treats a side as if it had been reset. `errors` has the error for each [`Side`].
    fn abort_side(&mut self, side: Side, errors: [TcpError; 2]) {
        self.fault.get_or_insert(errors[side as usize]);
        let end = self.end_mut(side);
        end.input = Input::Ended;
        end.output = WriteState::Broken;
        end.aborted = true;
    }

    fn codec(&mut self, side: Side) -> Option<&mut Codec> {
        self.codecs.as_mut()?.by_side[side as usize].as_deref_mut()
    }
}
