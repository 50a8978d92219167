//! What an established connection tells passive health.
//!
//! The kernel completes a handshake for a server that then resets every client, and a TLS 1.3
//! server refuses our certificate only after our side of the handshake has ended. So a backend has
//! not served a client until it has sent a byte.

use std::sync::Arc;
use std::time::Duration;

use super::Connection;
use crate::balance::{Step, Unanswered};
use crate::io::Io;
use crate::stats::{BackendError, Direction, TcpError};
use crate::worker::Context;
use crate::{CloseReason, Pool, Protocol, Side, Time};

/// A backend that keeps a connection this long has served it. Some protocols have no replies.
const ANSWER_WINDOW: Duration = Duration::from_secs(10);

impl Connection {
    pub(super) fn await_answer(&mut self, pool: Arc<Pool>, now: Time) {
        if let Some(permit) = &mut self.permit {
            let until = now + ANSWER_WINDOW;
            permit.unanswered = Some(Unanswered { pool, until });
        }
    }

    pub(super) fn answer_deadline(&self) -> Time {
        let unanswered = self.permit.as_ref().and_then(|it| it.unanswered.as_ref());
        unanswered.map_or(Time::NEVER, |unanswered| unanswered.until)
    }

    pub(super) fn note_answer(&mut self, now: Time) {
        if self.relay.bytes[Direction::ToClient] > 0 || now >= self.answer_deadline() {
            self.record_answer(now);
        }
    }

    /// Counts how the connection ended, for or against its backend.
    pub(super) fn record_outcome<I: Io>(&mut self, cx: &Context<I>, reason: CloseReason) {
        let cause = match reason {
            CloseReason::Closed(_) => return self.record_answer(cx.now),
            CloseReason::Failed(TcpError::BackendReset) => BackendError::Reset,
            CloseReason::Failed(TcpError::BackendTlsError) => BackendError::Tls,
            _ => return,
        };
        let Some(permit) = &self.permit else { return };
        // Many servers reset a client that leaves without a request, as another balancer's probe does.
        let was_probe = self.relay.first_fin == Some(Side::Client)
            && self.relay.bytes[Direction::ToBackend] == 0;
        let Some(unanswered) = permit.unanswered.as_ref().filter(|_| !was_probe) else {
            return permit.backend.stats.errors[cause].add(1);
        };
        let port = self.local.port();
        if let Some(error) = self.relay.tls_error() {
            cx.report_tls_failure(permit, port, error);
        }
        cx.record_failure(&unanswered.pool, permit, port, Step::Answer, cause);
    }

    fn record_answer(&mut self, now: Time) {
        if let Some(permit) = &mut self.permit
            && permit.unanswered.take().is_some()
        {
            let backend = &permit.backend;
            backend.record_success(Protocol::Tcp, self.local.port(), Step::Answer, now);
        }
    }
}
