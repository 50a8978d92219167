//! The io_uring engine.
//!
//! With deferred task work, the kernel touches our memory only while this thread is inside
//! `io_uring_enter`. Several of the safety arguments below rest on that.

mod batch;
mod buffer_ring;
mod sleeper;
mod unavailable;

use std::io::{self, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use foldhash::HashMap;
use io_uring::types::{self, RecvMsgOut, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};

use self::batch::Batch;
use self::buffer_ring::{BufferRing, GROUP};
use self::sleeper::Sleeper;
pub use self::unavailable::UringUnavailable;
use super::kernel::Kernel;
use super::message::{self, CONTROL_SPACE, NAME_SPACE};
use super::sockopt::errno;
use super::{
    BatchWait, Buffer, Buffers, Completion, Datagrams, Errno, Event, Fd, Io, Op, Outgoing,
    RECEIVE_LIMIT, RecvMeta, Result, Token,
};
use crate::time::Time;

/// Submission and completion entries; the smaller sizes are for a tight memlock limit.
const RING_SIZES: [[u32; 2]; 2] = [[1024, 8192], [64, 512]];

/// The user data of entries whose completion the worker need not see.
const UNTRACKED: u64 = u64::MAX;

/// `IORING_RECVSEND_POLL_FIRST`: spares a read that would most likely find nothing.
const POLL_FIRST: u16 = 1;

pub(crate) struct Uring {
    // This field is first, so that it is dropped before the memory that its operations point to.
    ring: IoUring,
    kernel: Kernel,
    buffers: Buffers,
    buffer_ring: BufferRing,
    /// The buffers of sends in flight, by id.
    sending: Box<[Option<Buffer>]>,
    batch: Batch,
    /// Completions that were reaped with the results of a batch, and are due at the next wait.
    reaped: Vec<Completion>,
    /// Where each accept in flight writes its peer's address.
    accepting: HashMap<Token, Box<Peer>>,
    /// Tells a multishot `recvmsg` how to divide its buffers.
    datagram_layout: Box<libc::msghdr>,
    /// Whether a multishot receive can be capped, as since Linux 6.17. Without a cap, one fast
    /// sender would take every buffer.
    has_capped_multishot: bool,
    overflowed: bool,
    /// Present only on kernels where a wait in the ring would count as iowait.
    sleeper: Option<Sleeper>,
}

#[repr(C)]
struct Peer {
    name: [u8; NAME_SPACE],
    len: libc::socklen_t,
}

impl Uring {
    #[expect(unsafe_code)]
    pub(crate) fn new() -> std::result::Result<Self, UringUnavailable> {
        let refused = |call: &'static str| move |error| UringUnavailable::new(call, error);
        let mut ring = match open_ring(RING_SIZES[0]) {
            Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => open_ring(RING_SIZES[1]),
            ring => ring,
        }
        .map_err(refused("io_uring_setup"))?;
        let buffers = Buffers::new(Buffers::COUNT).map_err(|e| refused("mmap")(e.into()))?;
        // SAFETY: `buffer_ring` and its buffers are stored in fields declared after `ring`, so they
        // are dropped after it.
        let buffer_ring =
            unsafe { BufferRing::register(&ring) }.map_err(refused("IORING_REGISTER_PBUF_RING"))?;
        let needs_sleeper = !ring.params().is_feature_no_iowait();
        let sleeper = needs_sleeper.then(|| Sleeper::new(&mut ring)).transpose();
        let sleeper = sleeper.map_err(refused("IORING_REGISTER_EVENTFD"))?;
        let mut datagram_layout = Box::new(message::empty_header());
        datagram_layout.msg_namelen = NAME_SPACE as _;
        datagram_layout.msg_controllen = CONTROL_SPACE as _;
        let mut engine = Self {
            ring,
            kernel: Kernel,
            buffers,
            buffer_ring,
            sending: (0..Buffers::COUNT).map(|_| None).collect(),
            batch: Batch::default(),
            reaped: Vec::new(),
            accepting: HashMap::default(),
            datagram_layout,
            has_capped_multishot: true,
            overflowed: false,
            sleeper,
        };
        let probed = engine.try_capped_multishot();
        engine.has_capped_multishot = probed.map_err(refused("io_uring_enter"))?;
        Ok(engine)
    }

    /// Tests whether capped multishot receives work. Vendors backport, so a version number says
    /// little. Some kernels have the cap, but miss an end of stream that directly follows data.
    fn try_capped_multishot(&mut self) -> io::Result<bool> {
        let (socket, mut peer) = UnixStream::pair()?;
        let token = Token::new(Op::Receive, 0);
        self.receive(token, Fd::of(&socket));
        // Submit directly: `enter` would panic under a seccomp filter that forbids the call.
        self.buffer_ring.restock(&mut self.buffers);
        self.ring.submit()?;
        peer.write_all(&[0])?;
        drop(peer);

        let mut completions = Vec::new();
        loop {
            self.enter(1, Duration::from_millis(10));
            self.reap(&mut completions);
            let last = completions.pop().map(|completion| completion.event);
            let Some(Event::Received { result, more }) = last else {
                self.push_cancel(token);
                continue;
            };
            let saw_end = matches!(result, Ok(None));
            for earlier in completions.drain(..) {
                if let Event::Received { result, .. } = earlier.event
                    && let Ok(Some(buffer)) = result
                {
                    self.buffers.release(buffer);
                }
            }
            if let Ok(Some(buffer)) = result {
                self.buffers.release(buffer);
            }
            if !more {
                return Ok(saw_end);
            }
        }
    }

    /// Queues an entry, and submits the queue if it is full.
    ///
    /// # Safety
    /// Whatever `entry` points to stays in place until its final completion.
    #[expect(unsafe_code)]
    unsafe fn push(&mut self, entry: squeue::Entry) {
        // SAFETY: the caller keeps alive whatever the entry points to.
        while unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.enter(0, Duration::ZERO);
        }
    }

    /// Queues an entry that points to no memory.
    #[expect(unsafe_code)]
    fn push_plain(&mut self, entry: squeue::Entry, token: Token) {
        // SAFETY: there is nothing to keep alive but provided buffers, which outlive the ring.
        unsafe { self.push(entry.user_data(token.pack(0))) };
    }

    /// Submits every queued entry, and waits for `wanted` completions or until `timeout`.
    fn enter(&mut self, wanted: usize, timeout: Duration) {
        self.buffer_ring.restock(&mut self.buffers);
        let timeout = Timespec::from(timeout);
        let args = SubmitArgs::new().timespec(&timeout);
        // Without `NO_IOWAIT`, an idle worker shows in `top` as a core stuck in iowait.
        let mut flags = EnterFlags::empty();
        flags.set(EnterFlags::NO_IOWAIT, self.sleeper.is_none());
        loop {
            let submitter = self.ring.submitter();
            let result = submitter.submit_with_args_and_flags(wanted, &args, flags);
            match result.map_err(errno) {
                Ok(_) | Err(Errno::TIME | Errno::INTR | Errno::BUSY) => {}
                // The kernel is out of memory for requests.
                Err(Errno::AGAIN | Errno::NOMEM) => std::thread::sleep(Duration::from_millis(1)),
                Err(error) => panic!("io_uring_enter failed: {error}"),
            }
            if self.ring.submission().is_empty() {
                return;
            }
        }
    }

    fn wait_outside_ring(&mut self, timeout: Duration) {
        self.enter(0, Duration::ZERO);
        if !self.ring.completion().is_empty() {
            return;
        }
        if let Some(sleeper) = &self.sleeper {
            sleeper.sleep(&mut self.ring, timeout);
        }
        // This runs the deferred work, and does not block.
        self.enter(1, Duration::ZERO);
    }

    #[expect(unsafe_code)]
    fn reap(&mut self, completions: &mut Vec<Completion>) {
        self.overflowed |= self.ring.submission().cq_overflow();
        let mut stale_watches = Vec::new();
        for entry in self.ring.completion() {
            let result = usize::try_from(entry.result())
                .map_err(|_| Errno::from_raw_os_error(-entry.result()));
            let Some((token, id)) = Token::unpack(entry.user_data()) else {
                self.batch.note(entry.user_data(), result);
                continue;
            };
            let more = cqueue::more(entry.flags());
            let buffer = cqueue::buffer_select(entry.flags())
                // SAFETY: the kernel says that it has taken this buffer from the ring and filled
                // it.
                .map(|id| unsafe { self.buffers.claim(id, result.unwrap_or(0)) });
            if result == Err(Errno::NOBUFS) {
                self.buffer_ring.note_exhausted();
            }

            let event = match token.op {
                Op::Receive => Event::Received {
                    result: stream_bytes(&mut self.buffers, buffer, result),
                    more,
                },
                Op::Replies => Event::Datagrams {
                    result: stream_bytes(&mut self.buffers, buffer, result).map(bare_datagram),
                    more,
                },
                Op::Requests | Op::GroReplies => Event::Datagrams {
                    result: datagrams(&mut self.buffers, buffer, result, &self.datagram_layout),
                    more,
                },
                Op::Send => {
                    let buffer = self.sending[usize::from(id)].take();
                    let buffer = buffer.expect("a send in flight");
                    Event::Sent { buffer, result }
                }
                Op::Accept => {
                    let peer = self.accepting.remove(&token).expect("an accept in flight");
                    Event::Accepted(result.map(|fd| {
                        // SAFETY: the accept has just made this descriptor, and nothing else knows
                        // it.
                        let socket = unsafe { OwnedFd::from_raw_fd(fd as _) };
                        let peer = message::address(&peer.name).expect("an IP socket's peer");
                        (socket, peer)
                    }))
                }
                Op::Writable if more => {
                    if result != Ok(libc::POLLRDHUP as usize) {
                        stale_watches.push(token);
                    }
                    continue;
                }
                Op::Wake | Op::Connect | Op::Readable | Op::Writable => {
                    let failed = (libc::POLLERR | libc::POLLHUP) as usize;
                    Event::Ready {
                        failed: !result.is_ok_and(|events| events & failed == 0),
                    }
                }
            };
            completions.push(Completion { token, event });
        }
        // Cancel the multishot polls that have fired. The final completion then reports them as
        // ready.
        for token in stale_watches {
            self.push_cancel(token);
        }
    }

    #[expect(unsafe_code)]
    fn push_cancel(&mut self, token: Token) {
        let entry = opcode::AsyncCancel::new(token.pack(0)).build();
        let entry = entry.flags(squeue::Flags::SKIP_SUCCESS);
        // SAFETY: the entry points to nothing.
        unsafe { self.push(entry.user_data(UNTRACKED)) };
    }
}

impl Io for Uring {
    type Syscalls = Kernel;

    fn wait(
        &mut self,
        deadline: Time,
        batch_wait: Option<BatchWait>,
        completions: &mut Vec<Completion>,
    ) -> Time {
        let timeout = deadline.since(Time::now());
        let has_reaped = !self.reaped.is_empty();
        completions.append(&mut self.reaped);
        match batch_wait {
            _ if timeout.is_zero() => self.enter(0, timeout),
            // The kernel runs as many receives as we wait for, so a larger count would make for
            // turns whose sockets do not fit the cache.
            Some(BatchWait { count, max_delay }) => {
                let wanted = count.saturating_sub(completions.len());
                self.enter(wanted, timeout.min(max_delay))
            }
            None if has_reaped => self.enter(0, Duration::ZERO),
            None if self.sleeper.is_some() => self.wait_outside_ring(timeout),
            None => self.enter(1, timeout),
        }
        self.reap(completions);
        Time::now()
    }

    #[expect(unsafe_code)]
    fn accept(&mut self, token: Token, listener: Fd, _shared: bool) {
        let peer = Box::new(Peer {
            name: [0; NAME_SPACE],
            len: NAME_SPACE as _,
        });
        let peer = self.accepting.entry(token).or_insert(peer);
        let (name, len) = (peer.name.as_mut_ptr().cast(), &raw mut peer.len);
        let entry = opcode::Accept::new(types::Fd(listener.0), name, len)
            .flags(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        // SAFETY: the box stays in `accepting` until this token's only completion.
        unsafe { self.push(entry.build().user_data(token.pack(0))) };
    }

    fn receive(&mut self, token: Token, fd: Fd) {
        let fd = types::Fd(fd.0);
        let entry = if self.has_capped_multishot {
            let entry = opcode::RecvMulti::new(fd, GROUP);
            entry.total_len(RECEIVE_LIMIT as u32).build()
        } else {
            let entry = opcode::Recv::new(fd, std::ptr::null_mut(), 0);
            let entry = entry.buf_group(GROUP).ioprio(POLL_FIRST).build();
            entry.flags(squeue::Flags::BUFFER_SELECT)
        };
        self.push_plain(entry, token);
    }

    #[expect(unsafe_code)]
    fn receive_datagrams(&mut self, token: Token, fd: Fd) {
        if token.op == Op::Replies {
            let entry = opcode::RecvMulti::new(types::Fd(fd.0), GROUP);
            return self.push_plain(entry.build(), token);
        }
        let entry = opcode::RecvMsgMulti::new(types::Fd(fd.0), &*self.datagram_layout, GROUP);
        // SAFETY: the layout is boxed, never changes and outlives the ring.
        unsafe { self.push(entry.build().user_data(token.pack(0))) };
    }

    #[expect(unsafe_code)]
    fn send(&mut self, token: Token, fd: Fd, buffer: Buffer, fin_follows: bool) {
        let id = buffer.id();
        let bytes = self.buffers.bytes(&buffer);
        let more = if fin_follows { libc::MSG_MORE } else { 0 };
        let entry = opcode::Send::new(types::Fd(fd.0), bytes.as_ptr(), bytes.len() as u32)
            .flags(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | more);
        self.sending[usize::from(id)] = Some(buffer);
        // SAFETY: `sending` holds the buffer until this entry's only completion.
        unsafe { self.push(entry.build().user_data(token.pack(id))) };
    }

    #[expect(unsafe_code)]
    fn send_batch<'a>(
        &mut self,
        datagrams: impl Iterator<Item = Outgoing<'a>>,
        results: &mut Vec<Result<()>>,
    ) {
        for index in 0..self.batch.fill(datagrams, &self.buffers) {
            let entry = self.batch.entry(index);
            // SAFETY: the batch stays as it is, and its buffers stay borrowed, until every send has
            // completed below.
            unsafe { self.push(entry) };
        }
        // The sends do not wait, so each completes as it is submitted.
        let mut reaped = std::mem::take(&mut self.reaped);
        while !self.batch.is_done() {
            self.enter(1, Duration::from_millis(1));
            self.reap(&mut reaped);
        }
        self.reaped = reaped;
        self.batch.take_results(results);
    }

    fn watch(&mut self, token: Token, fd: Fd) {
        if let (Op::Wake, Some(sleeper)) = (token.op, &mut self.sleeper) {
            sleeper.wake = Some(fd);
        }
        let events = match token.op {
            Op::Connect | Op::Writable => libc::POLLOUT,
            _ => libc::POLLIN,
        };
        // io_uring always reports POLLRDHUP, so on a half-closed socket every single-shot poll for
        // POLLOUT would return at once. A multishot poll reports only changes.
        let entry =
            opcode::PollAdd::new(types::Fd(fd.0), events as u32).multi(token.op == Op::Writable);
        self.push_plain(entry.build(), token);
    }

    fn cancel(&mut self, token: Token, _fd: Fd) {
        self.push_cancel(token);
    }

    fn forget(&mut self, _fd: Fd) {}

    fn close(&mut self, socket: OwnedFd) {
        drop(socket);
    }

    fn trim(&mut self) {
        self.buffer_ring.shrink_to_demand();
        if self.ring.completion().is_empty() && !self.ring.submission().cq_overflow() {
            self.buffers.trim();
        }
    }

    fn take_overflow(&mut self) -> bool {
        std::mem::take(&mut self.overflowed)
    }

    fn buffers(&mut self) -> &mut Buffers {
        &mut self.buffers
    }

    fn parts(&mut self) -> (&mut Kernel, &Buffers) {
        (&mut self.kernel, &self.buffers)
    }
}

fn open_ring([submissions, completions]: [u32; 2]) -> io::Result<IoUring> {
    IoUring::builder()
        .setup_cqsize(completions)
        .setup_submit_all()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_taskrun_flag()
        .build(submissions)
}

fn stream_bytes(
    buffers: &mut Buffers,
    buffer: Option<Buffer>,
    result: Result<usize>,
) -> Result<Option<Buffer>> {
    match (buffer, result) {
        (Some(buffer), Ok(1..)) => Ok(Some(buffer)),
        (unused, result) => {
            if let Some(unused) = unused {
                buffers.release(unused);
            }
            result.map(|_| None)
        }
    }
}

/// Wraps a datagram that was received without metadata. An empty one looks like the end of a
/// stream, and comes without a buffer.
fn bare_datagram(buffer: Option<Buffer>) -> Datagrams {
    Datagrams {
        buffer: buffer.unwrap_or(Buffer::EMPTY),
        meta: RecvMeta::BLANK,
    }
}

/// Parses the result of a multishot `recvmsg`. A buffer fits any datagram, so none is truncated.
fn datagrams(
    buffers: &mut Buffers,
    buffer: Option<Buffer>,
    result: Result<usize>,
    layout: &libc::msghdr,
) -> Result<Datagrams> {
    let mut buffer = stream_bytes(buffers, buffer, result)?.ok_or(Errno::AGAIN)?;
    let parse = |out: RecvMsgOut<'_>| {
        let meta = message::meta(out.name_data(), out.control_data())?;
        Some((meta, out.payload_data().len()))
    };
    let out = RecvMsgOut::parse(buffers.bytes(&buffer), layout);
    let Some((meta, len)) = out.ok().and_then(parse) else {
        buffers.release(buffer);
        return Err(Errno::AGAIN);
    };
    buffer.narrow(buffer.len() - len..buffer.len());
    Ok(Datagrams { buffer, meta })
}
