//! A relay's part in a handover.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{Input, Relay, WriteState};
use crate::context::Context;
use crate::io::{Io, Syscalls};
use crate::record::{EndRecord, Output};
use crate::side::Side;
use crate::stats::Traffic;
use crate::tcp::unsent::Unsent;

impl Relay {
    /// Whether the relay can be handed over. The keys of a TLS session cannot leave the process.
    pub(in crate::tcp) fn can_detach(&self) -> bool {
        self.codecs.is_none()
    }

    pub(in crate::tcp) fn unsent_len(&self) -> usize {
        self.ends.iter().map(|end| end.unsent.len()).sum()
    }

    /// Cancels what is in flight, in place of `advance`. Returns true once nothing is.
    pub(in crate::tcp) fn freeze<I: Io>(&mut self, cx: &mut Context<I>) -> bool {
        for end in &mut self.ends {
            if matches!(end.unsent, Unsent::Fresh(_)) {
                end.unsent.store(cx);
            }
        }
        self.cancel(cx)
    }

    /// Returns the state and the unsent bytes of one side of a frozen relay.
    pub(in crate::tcp) fn pack<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        side: Side,
        has_keepalive: bool,
    ) -> (EndRecord, Vec<u8>) {
        self.set_low_water(cx, side, false);
        let end = self.end_mut(side);
        if let Some(fd) = end.fd() {
            if end.delays_acks {
                cx.io.syscalls().quickack(fd);
            }
            cx.io.forget(fd);
        }
        let record = EndRecord {
            has_ended: end.input != Input::Open,
            aborted: end.aborted,
            output: match end.output {
                WriteState::Open => Output::Open,
                WriteState::Shut => Output::Shut,
                WriteState::Broken => Output::Broken,
            },
            has_keepalive,
        };
        (record, end.unsent.take_bytes(cx))
    }

    pub(in crate::tcp) fn unpack(&mut self, side: Side, record: &EndRecord, unsent: Vec<u8>) {
        let end = self.end_mut(side);
        if record.has_ended {
            end.input = Input::Ended;
        }
        end.output = match record.output {
            Output::Open => WriteState::Open,
            Output::Shut => WriteState::Shut,
            Output::Broken => WriteState::Broken,
        };
        end.aborted = record.aborted;
        end.unsent = unsent.into();
    }

    /// Adds the socket of a backend that another process connected.
    pub(in crate::tcp) fn resume_backend(&mut self, socket: OwnedFd, traffic: Arc<Traffic>) {
        self.end_mut(Side::Backend).socket = Some(socket);
        self.backend_traffic = Some(traffic);
    }
}
