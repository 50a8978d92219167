//! TLS with a client, up to where a backend can be chosen: its first bytes, its hello, and if we
//! terminate, the whole handshake.
//!
//! Until then the relay gathers what the client sends as early bytes, untouched.

use super::relay::Relay;
use crate::context::Context;
use crate::context::handshake_queue::{Progress, QueueEntry};
use crate::io::Io;
use crate::opening::{ACCEPTED, DECLINED, GSSENC_REQUEST, Opening, SSL_REQUEST};
use crate::report::CloseReason;
use crate::side::Side;
use crate::snapshot::Listener;
use crate::stats::{Handshake, TcpError};
use crate::tls::{self, Codec, Decrypted, Hello, HelloReader, Invalid, Start, TlsInfo};

/// A fatal `unrecognized_name` alert.
const UNKNOWN_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];

#[derive(Default)]
pub(super) struct ClientTls {
    pub(super) info: TlsInfo,
    pub(super) queue_entry: QueueEntry,
    /// Whether we have declined GSSAPI, in an exchange that the backend does not see.
    pub(super) has_declined_gssapi: bool,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Opening,
    Hello(HelloReader),
    Handshake(Box<Codec>, Progress),
    Done,
}

impl ClientTls {
    /// Makes the finished state, for a client whose hello another process has read.
    pub(super) fn done(info: TlsInfo) -> Self {
        Self {
            info,
            state: State::Done,
            ..Self::default()
        }
    }

    /// Reads the hello and advances the handshake. Returns true once a backend can be chosen.
    /// With `is_late`, the client's time is up.
    pub(super) fn advance<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        relay: &mut Relay,
        listener: &Listener,
        is_late: bool,
    ) -> Result<bool, CloseReason> {
        let has_sent = relay.has_unsent(Side::Backend);
        let is_early = matches!(self.state, State::Opening | State::Hello(_));
        if is_early && !has_sent && relay.has_ended(Side::Client) {
            // A client that closes without a byte is a port scan or a health check, and not an
            // error.
            return Err(CloseReason::Closed(Side::Client));
        }
        self.read_opening(cx, relay, listener, is_late)
            .and_then(|()| self.read_hello(cx, relay, listener))
            .and_then(|()| self.advance_handshake(cx, relay, listener))
            .map_err(CloseReason::Failed)?;
        Ok(matches!(self.state, State::Done))
    }

    /// Reads what comes ahead of a hello or in place of one, and answers PostgreSQL's requests.
    fn read_opening<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        relay: &mut Relay,
        listener: &Listener,
        is_late: bool,
    ) -> Result<(), TcpError> {
        let is_final = is_late || relay.has_ended(Side::Client);
        while matches!(self.state, State::Opening) {
            let mut start = Start::Known(Opening::Usual);
            if let Some(routes) = &listener.sni {
                relay.consume_early_bytes(cx, |bytes| {
                    start = routes.recognise(bytes, is_final);
                    match start {
                        Start::Known(Opening::SslRequest) => SSL_REQUEST.len(),
                        Start::GssEncRequest => GSSENC_REQUEST.len(),
                        Start::Known(_) | Start::Incomplete => 0,
                    }
                });
            }
            match start {
                Start::Incomplete => break,
                Start::GssEncRequest if self.has_declined_gssapi => {
                    return Err(TcpError::TlsMissing);
                }
                Start::GssEncRequest => {
                    self.has_declined_gssapi = true;
                    relay.send_records(cx, Side::Client, &[DECLINED]);
                }
                Start::Known(Opening::Silence) if self.has_declined_gssapi => break,
                Start::Known(opening) => {
                    if opening == Opening::SslRequest {
                        relay.send_records(cx, Side::Client, &[ACCEPTED]);
                    }
                    self.state = if opening.skips_tls() {
                        State::Done
                    } else {
                        State::Hello(HelloReader::default())
                    };
                    self.info.opening = opening;
                }
            }
        }
        Ok(())
    }

    fn read_hello<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        relay: &mut Relay,
        listener: &Listener,
    ) -> Result<(), TcpError> {
        let State::Hello(reader) = &mut self.state else {
            return Ok(());
        };
        let mut outcome = Ok(None);
        relay.consume_early_bytes(cx, |bytes| {
            outcome = reader.read(bytes);
            0
        });
        let routes = listener.sni.as_ref();
        let takes = |name| routes.is_none_or(|routes| routes.get(name).is_some());
        let may_be_plain = listener.tls.is_none() && self.info.opening.is_usual();
        let hello = match outcome {
            Ok(Some(hello)) => hello,
            Ok(None) if !relay.has_ended(Side::Client) => return Ok(()),
            Err(Invalid::NotTls) if may_be_plain && takes(None) => Hello::default(),
            Err(Invalid::NotTls) => return Err(TcpError::TlsMissing),
            Ok(None) | Err(Invalid::Malformed) => return Err(TcpError::TlsMalformed),
            Err(Invalid::TooLong) => return Err(TcpError::TlsTooLong),
        };
        self.info.server_name.clone_from(&hello.name);
        if !takes(hello.name.as_deref()) {
            relay.send_records(cx, Side::Client, &UNKNOWN_NAME);
            return Err(TcpError::TlsUnknownName);
        }
        self.state = match &listener.tls {
            Some(termination) => {
                let codec = Codec::server(termination.choose(&hello), &hello);
                State::Handshake(codec.map_err(|error| self.fail(&error))?, Progress::New)
            }
            None => State::Done,
        };
        Ok(())
    }

    fn advance_handshake<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        relay: &mut Relay,
        listener: &Listener,
    ) -> Result<(), TcpError> {
        let State::Handshake(codec, progress) = &mut self.state else {
            return Ok(());
        };
        let has_input = relay.has_unsent(Side::Backend);
        // A client that left before our first flight is not worth the cost of a signature.
        if relay.has_ended(Side::Client) && (!has_input || matches!(progress, Progress::New)) {
            return Err(relay.fault.unwrap_or(TcpError::TlsHandshake));
        }
        let queue = &mut cx.handshake_queue;
        if !has_input || !queue.take_turn(relay.slot(), &mut self.queue_entry, *progress) {
            return Ok(());
        }
        *progress = Progress::Begun;
        let mut decrypted = Decrypted::default();
        let result = codec.open(&mut relay.take_early_bytes(cx), &mut decrypted);
        relay.send_records(cx, Side::Client, &decrypted.reply);
        if codec.is_handshaking() {
            let has_left = codec.peer_has_closed() || relay.has_ended(Side::Client);
            result.map_err(|error| self.fail(&error))?;
            if has_left {
                return Err(TcpError::TlsHandshake);
            }
            return Ok(());
        }
        let negotiated = self.info.negotiated.insert(codec.negotiated());
        let kind = if negotiated.resumed {
            Handshake::Resumed
        } else {
            Handshake::Full
        };
        listener.state.stats.handshakes[kind].add(1);
        if let State::Handshake(codec, _) = std::mem::replace(&mut self.state, State::Done) {
            relay.start_tls(cx, Side::Client, codec, &decrypted.plain, result);
        }
        Ok(())
    }

    fn fail(&mut self, error: &tls::Error) -> TcpError {
        self.info.error = Some(error.to_string().into());
        if error.concerns_certificate() {
            TcpError::TlsClientCertificate
        } else {
            TcpError::TlsHandshake
        }
    }
}
