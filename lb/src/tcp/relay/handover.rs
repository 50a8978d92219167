//! A relay's part in a hand-over.

use std::sync::Arc;

use super::{End, Input, Relay};
use crate::Side;
use crate::handover::EndRecord;
use crate::io::{Fd, Io, Syscalls};
use crate::stats::Traffic;
use crate::tcp::unsent::Unsent;
use crate::worker::Context;

impl Relay {
    /// The keys of a TLS session cannot leave the process.
    pub(in crate::tcp) fn can_detach(&self) -> bool {
        self.codecs.is_none()
    }

    pub(in crate::tcp) fn unsent_len(&self) -> usize {
        self.ends.iter().map(|end| end.unsent.len()).sum()
    }

    /// In place of `advance`: starts nothing, and cancels what is in flight. Returns true once
    /// nothing is.
    pub(in crate::tcp) fn freeze<I: Io>(&mut self, cx: &mut Context<I>) -> bool {
        for end in &mut self.ends {
            if matches!(end.unsent, Unsent::Fresh(_)) {
                end.unsent.store(cx);
            }
        }
        self.cancel(cx)
    }

    /// Gives up one side of a frozen relay: its state, its socket and what it is owed.
    pub(in crate::tcp) fn pack<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        side: Side,
        has_keepalive: bool,
    ) -> (EndRecord, Option<Fd>, Vec<u8>) {
        let mut end = std::mem::take(self.end_mut(side));
        if let Some(fd) = end.fd {
            if end.delays_acks {
                cx.io.syscalls().quickack(fd);
            }
            cx.io.forget(fd);
        }
        let record = EndRecord {
            has_ended: end.input != Input::Open,
            aborted: end.aborted,
            output: end.output,
            has_keepalive,
        };
        (record, end.fd, end.unsent.take_bytes(cx))
    }

    pub(in crate::tcp) fn unpack(
        &mut self,
        side: Side,
        record: &EndRecord,
        fd: Option<Fd>,
        unsent: Vec<u8>,
    ) {
        *self.end_mut(side) = End {
            fd,
            input: match record.has_ended {
                true => Input::Ended,
                false => Input::Open,
            },
            output: record.output,
            aborted: record.aborted,
            unsent: unsent.into(),
            ..End::default()
        };
    }

    /// For a backend that was connected elsewhere.
    pub(in crate::tcp) fn count_for(&mut self, backend: Arc<Traffic>) {
        self.backend_traffic = Some(backend);
    }
}
