//! A relay's part in a handover.

use std::mem;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::tls::Codecs;
use super::{Input, Relay, WriteState};
use crate::context::Context;
use crate::io::{Io, Syscalls};
use crate::record::{EndRecord, Output, TlsRecord};
use crate::side::Side;
use crate::stats::Traffic;
use crate::tcp::unsent::Unsent;
use crate::tls::{self, Codec};

impl Relay {
    pub(in crate::tcp) fn has_tls(&self) -> bool {
        self.codecs.is_some()
    }

    /// Whether a peer is in the middle of a TLS handshake message, and its keys cannot move yet.
    pub(in crate::tcp) fn is_in_tls_message(&self) -> bool {
        self.live_codecs().any(Codec::is_in_message)
    }

    pub(in crate::tcp) fn unsent_len(&self) -> usize {
        let unsent = self.ends.iter().map(|end| end.unsent.len());
        unsent
            .chain(self.live_codecs().map(Codec::pending_len))
            .sum()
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

    /// Gives up the keys of a frozen relay, which can then encrypt nothing more. Call it before
    /// [`pack`](Self::pack), since it adds to the unsent bytes.
    pub(in crate::tcp) fn pack_tls<I: Io>(&mut self, cx: &mut Context<I>) -> Option<TlsRecord> {
        let codecs = mem::take(&mut self.codecs.as_mut()?.by_side);
        let mut unsent = self.ends.each_mut().map(|end| end.unsent.take_bytes(cx));
        let mut undecrypted = [Vec::new(), Vec::new()];
        let mut record = TlsRecord::default();
        for (side, codec) in Side::BOTH.into_iter().zip(codecs) {
            let Some(codec) = codec.filter(|_| !self.has_failed(side)) else {
                continue;
            };
            match codec.pack(&mut unsent[side as usize]) {
                Ok((leg, start)) => {
                    record.legs[side as usize] = Some(leg);
                    undecrypted[side.other() as usize] = start;
                }
                Err(error) => self.handle_tls_error(side, error),
            }
        }
        for ((end, mut unsent), start) in self.ends.iter_mut().zip(unsent).zip(undecrypted) {
            unsent.extend(start);
            end.unsent = unsent.into();
        }
        record.error = self.codecs.take().and_then(|codecs| codecs.error);
        Some(record)
    }

    /// Takes in the keys. Call it after [`unpack`](Self::unpack).
    pub(in crate::tcp) fn unpack_tls<I: Io>(&mut self, cx: &mut Context<I>, record: TlsRecord) {
        self.codecs = Some(Box::new(Codecs {
            by_side: [None, None],
            error: record.error,
        }));
        for (side, leg) in Side::BOTH.into_iter().zip(record.legs) {
            let Some(leg) = leg else { continue };
            let mut onward = self.end_mut(side.other()).unsent.take_bytes(cx);
            match Codec::unpack(side, leg, &mut onward) {
                None => self.handle_tls_error(side, tls::Error::general("its keys cannot be used")),
                codec => self.codecs.get_or_insert_default().by_side[side as usize] = codec,
            }
            self.end_mut(side.other()).unsent = onward.into();
        }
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

    fn live_codecs(&self) -> impl Iterator<Item = &Codec> {
        let live = Side::BOTH
            .into_iter()
            .filter(|&side| !self.has_failed(side));
        live.filter_map(|side| self.codecs.as_ref()?.by_side[side as usize].as_deref())
    }

    /// Whether a side will never be read or written again, as after a TLS error.
    fn has_failed(&self, side: Side) -> bool {
        self.has_ended(side) && self.is_broken(side) && self.end(side).aborted
    }
}
