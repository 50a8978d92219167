//! A batch of datagrams on its way through the ring.

use io_uring::{opcode, squeue, types};

use crate::io::message::{self, Envelope};
use crate::io::{Buffers, Fd, Outgoing, Result};

/// The user data of a batch's first send. No token packs to it, or to the values that follow.
const FIRST: u64 = 0xfe << 56;

#[derive(Default)]
pub(super) struct Batch {
    messages: Vec<Message>,
    results: Vec<Result<()>>,
    in_flight: usize,
}

/// What the kernel reads for one send.
struct Message {
    fd: Fd,
    payload: libc::iovec,
    envelope: Envelope,
    header: libc::msghdr,
}

impl Batch {
    /// Begins a batch, and returns its length. The last one must be done.
    pub(super) fn fill<'a>(
        &mut self,
        datagrams: impl Iterator<Item = Outgoing<'a>>,
        buffers: &Buffers,
    ) -> usize {
        assert!(self.is_done());
        self.messages.clear();
        self.messages.extend(datagrams.map(|datagram| {
            let payload = datagram.payload(buffers);
            Message {
                fd: datagram.fd,
                payload: libc::iovec {
                    iov_base: payload.as_ptr().cast_mut().cast(),
                    iov_len: payload.len(),
                },
                envelope: Envelope::of(&datagram.transmit(&[])),
                header: message::empty_header(),
            }
        }));
        self.in_flight = self.messages.len();
        self.results.resize(self.in_flight, Ok(()));
        self.in_flight
    }

    /// Returns the entry of one send. It points into the batch and to the datagram's buffer.
    pub(super) fn entry(&mut self, index: usize) -> squeue::Entry {
        let Message {
            fd,
            payload,
            envelope,
            header,
        } = &mut self.messages[index];
        let fd = types::Fd(fd.0);
        let entry = if let Some((name, name_len)) = envelope.only_name() {
            opcode::Send::new(fd, payload.iov_base.cast(), payload.iov_len as u32)
                .dest_addr(name)
                .dest_addr_len(name_len)
                .flags(libc::MSG_DONTWAIT)
                .build()
        } else {
            *header = envelope.header(payload, 1);
            let entry = opcode::SendMsg::new(fd, header);
            entry.flags(libc::MSG_DONTWAIT as u32).build()
        };
        entry.user_data(FIRST + index as u64)
    }

    /// Records a completion, if it is of one of the batch's sends.
    pub(super) fn note(&mut self, user_data: u64, result: Result<usize>) {
        let index = usize::try_from(user_data.wrapping_sub(FIRST)).ok();
        if let Some(slot) = index.and_then(|index| self.results.get_mut(index)) {
            *slot = result.map(drop);
            self.in_flight -= 1;
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.in_flight == 0
    }

    pub(super) fn take_results(&mut self, results: &mut Vec<Result<()>>) {
        results.append(&mut self.results);
    }
}
