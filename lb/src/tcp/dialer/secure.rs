//! For a pool with TLS, an attempt has succeeded only once its handshake has.

use std::mem;

use super::{Attempt, Dialer, State};
use crate::io::{Calls, Event, Io};
use crate::stats::BackendError;
use crate::tcp::securing::Securing;
use crate::tls::Codec;
use crate::worker::Context;

pub(super) struct Handshake {
    pub(super) attempt: Attempt,
    securing: Securing,
    /// Set once it is given up, with what its backend is blamed for.
    pub(super) given_up: Option<Option<BackendError>>,
}

impl Dialer {
    /// Gives the attempt back if the pool has no TLS. Otherwise it takes `header`, and offers the
    /// backend the application protocol that the client is about to speak.
    pub(in crate::tcp) fn secure<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        attempt: Attempt,
        header: &mut Option<Vec<u8>>,
        alpn: Option<&[u8]>,
    ) -> Option<Attempt> {
        let Some(encryption) = &self.pool.settings.tls else {
            return Some(attempt);
        };
        let backend = &attempt.lease.backend;
        let host = (self.pool.member(backend.id)).and_then(|member| member.host.as_deref());
        let name = encryption.name_of(host, backend.address.ip());
        match Codec::client(encryption, name, alpn) {
            Ok(codec) => {
                let header = header.take().unwrap_or_default();
                self.state = State::Securing(Box::new(Handshake {
                    securing: Securing::new(self.slot, attempt.fd, codec, header),
                    attempt,
                    given_up: None,
                }));
            }
            Err(_) => self.drop_attempt(cx, attempt, None),
        }
        None
    }

    pub(in crate::tcp) fn is_securing(&self) -> bool {
        matches!(self.state, State::Securing(_))
    }

    pub(in crate::tcp) fn handle_handshake<I: Io>(&mut self, cx: &mut Context<I>, event: Event) {
        if let State::Securing(handshake) = &mut self.state {
            handshake.securing.handle(cx, event);
        }
    }

    /// Returns the attempt once its handshake has succeeded.
    pub(in crate::tcp) fn advance_handshake<I: Io>(
        &mut self,
        cx: &mut Context<I>,
    ) -> Option<(Attempt, Securing)> {
        let State::Securing(handshake) = &mut self.state else {
            return None;
        };
        let Handshake {
            attempt,
            securing,
            given_up,
        } = &mut **handshake;
        if given_up.is_none() && cx.now >= attempt.began + self.pool.settings.connect_timeout {
            // It is not to blame if it has answered, and we have had no time to look.
            *given_up = Some((!securing.place.is_waiting).then_some(BackendError::Timeout));
        }
        if given_up.is_none() {
            match securing.advance(cx) {
                Ok(false) => return None,
                Ok(true) => {
                    let Handshake {
                        attempt, securing, ..
                    } = *self.take_handshake()?;
                    attempt.record_success(self.local_port, cx.now);
                    return Some((attempt, securing));
                }
                Err(failure) => {
                    cx.report_tls_failure(&attempt.lease, self.local_port, &failure);
                    *given_up = Some(Some(BackendError::Tls));
                }
            }
        }
        self.end_handshake(cx);
        None
    }

    /// Gives up the handshake under way, if any. Returns true once nothing of it is in flight.
    pub(super) fn end_handshake<I: Io>(&mut self, cx: &mut Context<I>) -> bool {
        let State::Securing(handshake) = &self.state else {
            return true;
        };
        let is_quiet = handshake.securing.wind_down(cx);
        if is_quiet && let Some(handshake) = self.take_handshake() {
            self.drop_attempt(cx, handshake.attempt, handshake.given_up.flatten());
        }
        is_quiet
    }

    pub(super) fn drop_attempt<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        attempt: Attempt,
        blame: Option<BackendError>,
    ) {
        cx.io.calls().reset_on_close(attempt.fd);
        cx.io.close(attempt.fd);
        self.pass_over(cx, attempt.lease, blame);
    }

    fn take_handshake(&mut self) -> Option<Box<Handshake>> {
        match mem::replace(&mut self.state, State::Ready) {
            State::Securing(handshake) => Some(handshake),
            _ => None,
        }
    }
}
