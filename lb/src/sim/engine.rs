//! The simulated engine. Its operations complete late, out of order and in spite of cancels.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::kernel::{Kernel, Object, SimSyscalls};
use crate::io::{
    BatchWait, Buffer, Buffers, Completion, Datagrams, Errno, Event, Fd, Io, Op, RECEIVE_LIMIT,
    Token,
};
use crate::side::Side;
use crate::time::Time;

pub(super) struct SimIo {
    syscalls: SimSyscalls,
    buffers: Buffers,
    multishot: bool,
    operations: Vec<Operation>,
    /// Completions that have happened, but have not been reported yet.
    undelivered: Vec<Completion>,
    /// The stream of each connection slot's client.
    clients: BTreeMap<u32, usize>,
}

struct Operation {
    token: Token,
    /// The operation's socket, or `None` once it has been closed under the operation.
    fd: Option<Fd>,
    submitted: bool,
    cancelled: bool,
    buffer: Option<Buffer>,
    received: usize,
}

impl SimIo {
    pub(super) fn new(kernel: &Rc<RefCell<Kernel>>) -> Self {
        let rng = &mut kernel.borrow_mut().rng;
        Self {
            syscalls: SimSyscalls(kernel.clone()),
            buffers: Buffers::new([1, 3, 64][rng.usize(..3)]).unwrap(),
            multishot: rng.bool(),
            operations: Vec::new(),
            undelivered: Vec::new(),
            clients: BTreeMap::new(),
        }
    }

    /// Checks that the worker holds no buffer between turns.
    pub(super) fn check_buffers(&self) {
        let sending = self
            .operations
            .iter()
            .filter(|op| op.buffer.is_some())
            .count();
        let has_buffer = |completion: &&Completion| {
            matches!(
                completion.event,
                Event::Sent { .. }
                    | Event::Received {
                        result: Ok(Some(_)),
                        ..
                    }
                    | Event::Datagrams { result: Ok(_), .. }
            )
        };
        let undelivered = self.undelivered.iter().filter(has_buffer).count();
        assert_eq!(
            self.buffers.in_use(),
            sending + undelivered,
            "a buffer was kept or lost"
        );
    }

    /// Records a slot's client. Other clients become known when they are read, but an adopted
    /// connection may never read.
    pub(super) fn note_client(&mut self, slot: u32, fd: Fd) {
        if let Object::Stream(index) = self.syscalls.0.borrow().objects[&fd] {
            self.clients.insert(slot, index);
        }
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.undelivered.is_empty() && self.operations.iter().all(|op| op.token.op == Op::Wake)
    }

    fn start(&mut self, token: Token, fd: Fd, buffer: Option<Buffer>) {
        let in_flight = self.operations.iter().map(|op| op.token);
        let mut tokens = in_flight.chain(self.undelivered.iter().map(|done| done.token));
        assert!(
            !tokens.any(|other| other == token),
            "{token:?} is in flight twice"
        );
        self.operations.push(Operation {
            token,
            fd: Some(fd),
            submitted: false,
            cancelled: false,
            buffer,
            received: 0,
        });
    }

    /// The next completion of an operation, if it has one now.
    fn perform(&mut self, kernel: &mut Kernel, operation: &mut Operation) -> Option<Event> {
        let op = operation.token.op;
        // A cancelled operation may still succeed first.
        let Some(fd) = operation
            .fd
            .filter(|_| !operation.cancelled || kernel.rng.bool())
        else {
            return operation
                .cancelled
                .then(|| Event::failed(op, Errno::CANCELED));
        };
        match op {
            Op::Wake => {
                let mut wake = [PollFd::new(&fd, PollFlags::IN)];
                let ready = poll(&mut wake, Some(&Timespec::default())) == Ok(1);
                ready.then_some(Event::Ready { failed: false })
            }
            Op::Accept if kernel.inject("out of descriptors") => {
                Some(Event::failed(op, Errno::MFILE))
            }
            Op::Accept => kernel
                .accept(fd)
                .ok()
                .map(|client| Event::Accepted(Ok(client))),
            Op::Send => {
                // The send consumes the socket's error, so a read in flight sees what looks like a
                // FIN.
                if kernel.rng.u8(..4) == 0 && kernel.inject("reset during a send") {
                    kernel.stream(fd).reset();
                }
                let buffer = operation.buffer.take().unwrap();
                let result = kernel.write(fd, self.buffers.bytes(&buffer));
                Some(Event::Sent { buffer, result })
            }
            Op::Readable => {
                let is_readable = match kernel.object(fd) {
                    Object::Listener(queue) => !queue.is_empty(),
                    _ => kernel.stream(fd).is_readable(),
                };
                is_readable.then_some(Event::Ready { failed: false })
            }
            Op::Connect | Op::Writable => {
                let stream = kernel.stream(fd);
                stream.is_writable().then_some(Event::Ready {
                    failed: stream.has_trouble(),
                })
            }
            _ if self.buffers.available() == 0 => {
                kernel.seen.insert("empty buffer ring");
                Some(Event::failed(op, Errno::NOBUFS))
            }
            Op::Receive => {
                let limit = if kernel.inject("short read") {
                    kernel.rng.usize(1..100)
                } else {
                    Buffers::CAPACITY
                };
                let result = match kernel.stream(fd).take(limit) {
                    Err(Errno::AGAIN) => return None,
                    result => {
                        result.map(|bytes| (!bytes.is_empty()).then(|| self.buffer_of(&bytes)))
                    }
                };
                let len = result.iter().flatten().map(Buffer::len).sum::<usize>();
                operation.received += len;
                let more = self.multishot && len > 0 && operation.received < RECEIVE_LIMIT;
                Some(Event::Received { result, more })
            }
            Op::Requests | Op::Replies | Op::GroReplies => {
                let socket = kernel.datagram_socket(fd);
                if let Some(error) = socket.error.take() {
                    return Some(Event::failed(op, error));
                }
                assert!(
                    op != Op::Replies || !socket.gro_enabled,
                    "joined datagrams would be merged"
                );
                let (meta, bytes) = socket.queue.pop_front()?;
                let result = Ok(Datagrams {
                    buffer: self.buffer_of(&bytes),
                    meta,
                });
                Some(Event::Datagrams {
                    result,
                    more: !kernel.inject("multishot ended"),
                })
            }
        }
    }

    fn buffer_of(&mut self, bytes: &[u8]) -> Buffer {
        let copy = |space: &mut [u8]| {
            space[..bytes.len()].copy_from_slice(bytes);
            Ok(bytes.len())
        };
        self.buffers.fill(copy).unwrap().unwrap()
    }
}

impl Io for SimIo {
    type Syscalls = SimSyscalls;

    /// This is low so that the few connections of a run exercise both batched and direct sends.
    const MIN_SEND_BATCH: usize = 2;

    fn wait(
        &mut self,
        _deadline: Time,
        _gather: Option<BatchWait>,
        completions: &mut Vec<Completion>,
    ) -> Time {
        let kernel = self.syscalls.0.clone();
        let kernel = &mut *kernel.borrow_mut();
        let mut operations = std::mem::take(&mut self.operations);
        kernel.rng.shuffle(&mut operations);
        operations.retain_mut(|operation| {
            if let (Op::Connect, Some(fd), false) =
                (operation.token.op, operation.fd, operation.submitted)
            {
                kernel.stream(fd).partner = Some(self.clients[&{ operation.token.slot }]);
            }
            operation.submitted = true;
            while kernel.rng.u8(..4) > 0
                && let Some(event) = self.perform(kernel, operation)
            {
                let more = matches!(
                    event,
                    Event::Received { more: true, .. } | Event::Datagrams { more: true, .. }
                );
                self.undelivered.push(Completion {
                    token: operation.token,
                    event,
                });
                if !more {
                    return false;
                }
            }
            true
        });
        self.operations = operations;

        // Only the completions of one token keep their order.
        let mut held = Vec::new();
        for completion in std::mem::take(&mut self.undelivered) {
            if held.contains(&completion.token) || kernel.inject("late completion") {
                held.push(completion.token);
                self.undelivered.push(completion);
            } else {
                kernel.trace = kernel.trace.rotate_left(7) ^ u64::from(completion.token.slot);
                completions.push(completion);
            }
        }
        kernel.now
    }

    fn accept(&mut self, token: Token, listener: Fd, _shared: bool) {
        self.start(token, listener, None);
    }

    fn receive(&mut self, token: Token, fd: Fd) {
        let kernel = self.syscalls.0.clone();
        let index = kernel.borrow_mut().stream_index(fd);
        let low_water = kernel.borrow().streams[index].low_water;
        assert_eq!(low_water, 1, "a receive would wait for the low-water mark");
        if token.side() == Side::Client {
            self.clients.insert(token.slot, index);
        } else {
            // A receive shows that the worker has chosen this backend for good, so pair the client
            // with it.
            let streams = &mut kernel.borrow_mut().streams;
            let client = streams[index].partner.expect("it was dialled for a client");
            streams[client].partner = Some(index);
        }
        self.start(token, fd, None);
    }

    fn receive_datagrams(&mut self, token: Token, fd: Fd) {
        self.start(token, fd, None);
    }

    fn send(&mut self, token: Token, fd: Fd, buffer: Buffer, _fin_follows: bool) {
        self.start(token, fd, Some(buffer));
    }

    fn watch(&mut self, token: Token, fd: Fd) {
        self.start(token, fd, None);
    }

    fn cancel(&mut self, token: Token, _fd: Fd) {
        assert_ne!(token.op, Op::Send, "sends never wait");
        if let Some(operation) = self.operations.iter_mut().find(|op| op.token == token) {
            operation.cancelled |= !self.syscalls.0.borrow_mut().inject("missed cancel");
        }
    }

    fn forget(&mut self, fd: Fd) {
        let in_use = |op: &Operation| op.fd == Some(fd) && op.token.op != Op::Wake;
        assert!(
            !self.operations.iter().any(in_use),
            "a socket was let go while in use"
        );
    }

    fn close(&mut self, socket: OwnedFd) {
        let fd = Fd::of(&socket);
        let kernel = &mut *self.syscalls.0.borrow_mut();
        for operation in &mut self.operations {
            if operation.fd == Some(fd) && operation.token.op != Op::Wake {
                assert!(
                    operation.submitted,
                    "{:?} would land on a reused descriptor",
                    operation.token
                );
                assert!(
                    matches!(kernel.object(fd), Object::Datagram(_)),
                    "the peer would see no close"
                );
                operation.fd = None;
            }
        }
        kernel.close(fd);
    }

    fn trim(&mut self) {}

    fn buffers(&mut self) -> &mut Buffers {
        &mut self.buffers
    }

    fn parts(&mut self) -> (&mut SimSyscalls, &Buffers) {
        (&mut self.syscalls, &self.buffers)
    }
}
