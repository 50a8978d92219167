//! The dialer's TLS stage. With TLS, an attempt has succeeded only once its handshake has.

use std::mem;

use super::{Abort, Attempt, Dialer, State};
use crate::context::Context;
use crate::io::{Event, Fd, Io, Syscalls};
use crate::opening::Opening;
use crate::stats::BackendError;
use crate::tcp::backend_tls::BackendTls;
use crate::tls::{Codec, TlsInfo};

pub(super) struct Handshake {
    pub(super) attempt: Attempt,
    tls: BackendTls,
    /// Why the handshake is being given up, if it is.
    pub(super) abort: Option<Abort>,
}

impl Dialer {
    /// Begins the handshake, or returns the attempt if it needs none. The handshake takes `header`,
    /// and offers the backend the application protocol that the `client` is about to speak.
    pub(in crate::tcp) fn start_tls<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        attempt: Attempt,
        header: &mut Option<Vec<u8>>,
        client: Option<&TlsInfo>,
    ) -> Option<Attempt> {
        // A client whose hello is passed on needs the backend to expect one.
        let is_passed_on =
            |info: &TlsInfo| info.opening == Opening::SslRequest && info.negotiated.is_none();
        let (codec, starttls) = match &self.pool.settings.tls {
            None if client.is_some_and(is_passed_on) => (None, true),
            None => return Some(attempt),
            Some(config) => {
                let backend = &attempt.permit.backend;
                let member = self.pool.member(backend.id);
                let host = member.and_then(|member| member.host.as_deref());
                let name = config.name_of(host, backend.address.ip());
                let Ok(codec) = Codec::client(config, name, client.and_then(TlsInfo::alpn)) else {
                    self.close_attempt(cx, attempt, None);
                    return None;
                };
                (Some(codec), config.starttls)
            }
        };
        let (fd, header) = (Fd::of(&attempt.socket), header.take().unwrap_or_default());
        self.state = State::BackendTls(Box::new(Handshake {
            tls: BackendTls::new(self.slot, fd, header, starttls, codec),
            attempt,
            abort: None,
        }));
        None
    }

    pub(in crate::tcp) fn is_handshaking(&self) -> bool {
        matches!(self.state, State::BackendTls(_))
    }

    pub(in crate::tcp) fn handle_handshake<I: Io>(&mut self, cx: &mut Context<I>, event: Event) {
        if let State::BackendTls(handshake) = &mut self.state {
            handshake.tls.handle(cx, event);
        }
    }

    /// Advances the handshake, and returns the attempt once it has succeeded.
    pub(in crate::tcp) fn advance_handshake<I: Io>(
        &mut self,
        cx: &mut Context<I>,
    ) -> Option<(Attempt, BackendTls)> {
        let State::BackendTls(handshake) = &mut self.state else {
            return None;
        };
        let Handshake {
            attempt,
            tls,
            abort,
        } = &mut **handshake;
        if abort.is_none() && cx.now >= attempt.began + self.pool.settings.connect_timeout {
            // The backend is not at fault if its answer is waiting in our handshake queue.
            *abort = Some(if tls.queue_entry.is_waiting {
                Abort::NoFault
            } else {
                Abort::Failed(BackendError::Timeout)
            });
        }
        if abort.is_none() {
            match tls.advance(cx) {
                Ok(false) => return None,
                Ok(true) => {
                    let Handshake { attempt, tls, .. } = *self.take_handshake()?;
                    attempt.record_success(self.local_port, cx.now);
                    return Some((attempt, tls));
                }
                Err(failure) => {
                    cx.report_tls_failure(&attempt.permit, self.local_port, &failure);
                    *abort = Some(Abort::Failed(BackendError::Tls));
                }
            }
        }
        self.end_handshake(cx);
        None
    }

    /// Gives up the handshake under way, if any. Returns true once nothing of it is in flight.
    pub(super) fn end_handshake<I: Io>(&mut self, cx: &mut Context<I>) -> bool {
        let State::BackendTls(handshake) = &self.state else {
            return true;
        };
        let is_quiet = handshake.tls.cancel_io(cx);
        if is_quiet && let Some(handshake) = self.take_handshake() {
            let cause = match handshake.abort {
                Some(Abort::Failed(cause)) => Some(cause),
                Some(Abort::NoFault) | None => None,
            };
            self.close_attempt(cx, handshake.attempt, cause);
        }
        is_quiet
    }

    pub(super) fn close_attempt<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        attempt: Attempt,
        cause: Option<BackendError>,
    ) {
        cx.io.syscalls().reset_on_close(Fd::of(&attempt.socket));
        cx.io.close(attempt.socket);
        self.fail_attempt(cx, attempt.permit, cause);
    }

    fn take_handshake(&mut self) -> Option<Box<Handshake>> {
        match mem::replace(&mut self.state, State::Ready) {
            State::BackendTls(handshake) => Some(handshake),
            _ => None,
        }
    }
}
