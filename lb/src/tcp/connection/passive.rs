//! What an established connection tells passive health.
//!
//! The kernel completes a handshake for a server that then resets every client, and a TLS 1.3
//! server refuses our certificate only after our side of the handshake has ended. So a backend has
//! not served a client until it has sent a byte.

use std::sync::Arc;
use std::time::Duration;

use super::Connection;
use crate::addr::Protocol;
use crate::balance::{Pool, Step};
use crate::context::Context;
use crate::io::Io;
use crate::report::CloseReason;
use crate::side::Side;
use crate::stats::{BackendError, Direction, TcpError};
use crate::time::Time;

/// A backend that keeps a connection open this long counts as serving it, since some protocols have
/// no replies.
const ANSWER_WINDOW: Duration = Duration::from_secs(10);

/// A connection that its backend has accepted, and on which the backend has sent nothing yet.
pub(super) struct Unanswered {
    pool: Arc<Pool>,
    /// A reset after this time is not held against the backend.
    until: Time,
}

impl Unanswered {
    pub(super) fn new(pool: Arc<Pool>, now: Time) -> Self {
        let until = now + ANSWER_WINDOW;
        Self { pool, until }
    }
}

impl Connection {
    pub(super) fn answer_deadline(&self) -> Time {
        self.unanswered.as_ref().map_or(Time::NEVER, |it| it.until)
    }

    pub(super) fn check_answer(&mut self, now: Time) {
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
        // Many servers reset a client that leaves without a request, as another balancer's probe
        // does.
        let was_probe = self.relay.first_fin == Some(Side::Client)
            && self.relay.bytes[Direction::ToBackend] == 0;
        let Some(unanswered) = self.unanswered.as_ref().filter(|_| !was_probe) else {
            return permit.backend.stats.errors[cause].add(1);
        };
        let port = self.local.port();
        if let Some(error) = self.relay.tls_error() {
            cx.report_tls_failure(permit, port, &error);
        }
        cx.record_failure(&unanswered.pool, permit, port, Step::Answer, cause);
    }

    fn record_answer(&mut self, now: Time) {
        if let Some(permit) = &self.permit
            && self.unanswered.take().is_some()
        {
            let backend = &permit.backend;
            backend.record_success(Protocol::Tcp, self.local.port(), Step::Answer, now);
        }
    }
}
