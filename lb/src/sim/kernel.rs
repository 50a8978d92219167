//! The simulated kernel: descriptors, and the system calls that return at once.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use rustix::event::{EventfdFlags, eventfd};

use super::datagram::{DatagramLog, DatagramSocket};
use super::stream::{Link, Stream, window};
use crate::addr::Protocol;
use crate::io::{
    Buffers, Errno, Fd, KeepaliveConfig, Pipe, RECEIVE_LIMIT, Result, SendQueueInfo, Source,
    Syscalls, Transmit,
};
use crate::time::Time;

/// The events that must each occur in at least one run, or the test fails.
pub(super) const EVENTS: [&str; 23] = [
    "clean close",
    "client taken by another worker",
    "connect refused",
    "connect unanswered",
    "connection handed over",
    "empty buffer ring",
    "flow handed over",
    "half-close handed over",
    "late completion",
    "low-water mark",
    "missed cancel",
    "out of descriptors",
    "port unreachable",
    "queued client handed over",
    "replies joined",
    "reset handed over",
    "reset passed on",
    "segmentation refused",
    "segmented send",
    "short send",
    "splice",
    "stalled pipe copied out",
    "unsent bytes handed over both ways",
];

pub(super) const PIPE_SIZE: usize = 256 * 1024;

pub(super) struct Kernel {
    pub(super) rng: Rng,
    pub(super) now: Time,
    /// One call in this many fails for want of a resource.
    pub(super) fault_odds: u32,
    pub(super) objects: BTreeMap<Fd, Object>,
    pub(super) streams: Vec<Stream>,
    pub(super) log: DatagramLog,
    pub(super) udp_headers: bool,
    pub(super) dead_backends: Vec<SocketAddr>,
    /// Whether the proxy has been told to cut connections.
    pub(super) may_abort: bool,
    pub(super) seen: BTreeSet<&'static str>,
    /// A digest of every call and completion.
    pub(super) trace: u64,
}

pub(super) enum Object {
    Listener(VecDeque<(usize, SocketAddr)>),
    /// An index into `streams`.
    Stream(usize),
    Datagram(DatagramSocket),
    Pipe(Vec<u8>),
}

/// One worker's handle on the kernel.
pub(super) struct SimSyscalls(pub(super) Rc<RefCell<Kernel>>);

impl Kernel {
    /// Backs the object with a real descriptor, so that it can be owned. Linux gives out the lowest
    /// free number, so a stale descriptor is likely to hit another object.
    pub(super) fn open(&mut self, object: Object) -> OwnedFd {
        let owner = placeholder();
        let earlier = self.objects.insert(Fd::of(&owner), object);
        assert!(
            earlier.is_none(),
            "a descriptor was dropped behind the engine's back"
        );
        owner
    }

    pub(super) fn object(&mut self, fd: Fd) -> &mut Object {
        self.trace = self
            .trace
            .wrapping_mul(31)
            .wrapping_add(self.objects.len() as u64);
        self.objects
            .get_mut(&fd)
            .expect("a closed descriptor was used")
    }

    pub(super) fn stream_index(&mut self, fd: Fd) -> usize {
        match self.object(fd) {
            Object::Stream(index) => *index,
            _ => panic!("{fd:?} is no TCP socket"),
        }
    }

    pub(super) fn stream(&mut self, fd: Fd) -> &mut Stream {
        let index = self.stream_index(fd);
        &mut self.streams[index]
    }

    pub(super) fn datagram_socket(&mut self, fd: Fd) -> &mut DatagramSocket {
        match self.object(fd) {
            Object::Datagram(socket) => socket,
            _ => panic!("{fd:?} is no UDP socket"),
        }
    }

    pub(super) fn inject(&mut self, event: &'static str) -> bool {
        let happens = self.rng.u32(..self.fault_odds) == 0;
        if happens {
            self.seen.insert(event);
        }
        happens
    }

    pub(super) fn accept(&mut self, listener: Fd) -> Result<(OwnedFd, SocketAddr)> {
        let Object::Listener(queue) = self.object(listener) else {
            panic!("{listener:?} is no listener");
        };
        let (index, peer) = queue.pop_front().ok_or(Errno::AGAIN)?;
        Ok((self.open(Object::Stream(index)), peer))
    }

    /// Checks what is written against what the partner sent.
    pub(super) fn write(&mut self, fd: Fd, bytes: &[u8]) -> Result<usize> {
        assert!(!bytes.is_empty(), "an empty write");
        let offered = if self.inject("short send") {
            self.rng.usize(1..=bytes.len())
        } else {
            bytes.len()
        };
        let index = self.stream_index(fd);
        let start = self.streams[index].written;
        let len = self.streams[index].put(offered)?;
        let source = self.partner(index).expect("bytes from nowhere");
        assert!(
            start + len <= source.header_for_backend.len() + source.payload_arrived(),
            "bytes were invented"
        );
        let expected = window(
            &source.header_for_backend,
            source.payload,
            start,
            start + len,
        );
        assert!(
            bytes[..len] == expected,
            "bytes were lost, repeated or reordered after {start}"
        );
        Ok(len)
    }

    pub(super) fn close(&mut self, fd: Fd) {
        if let Object::Stream(index) = *self.object(fd) {
            let stream = &self.streams[index];
            match stream.link {
                Link::Up if stream.resets_on_close => self.check_reset(index),
                Link::Up if !stream.peer_reset => {
                    assert!(
                        stream.delivered == stream.written
                            || stream.written < 2048
                            || self.may_abort,
                        "a socket was closed while its bytes waited for a reader"
                    );
                    self.check_fin(index);
                    self.seen.insert("clean close");
                }
                _ => {}
            }
            self.streams[index].link = Link::Closed;
        }
        self.objects.remove(&fd);
    }

    /// Checks that no direction holds more than a pipe, or the receive limit and a buffer.
    pub(super) fn check_memory(&self) {
        for (index, sink) in self.streams.iter().enumerate() {
            if let Some(source) = self
                .partner(index)
                .filter(|_| sink.link == Link::Up && !sink.peer_reset)
            {
                let read = source.read.saturating_sub(source.preface.len());
                let written = sink.written.saturating_sub(source.header_for_backend.len());
                let held = read.saturating_sub(written);
                assert!(
                    held <= PIPE_SIZE.max(RECEIVE_LIMIT + Buffers::CAPACITY),
                    "{held} bytes are held"
                );
            }
        }
    }

    fn check_fin(&self, index: usize) {
        let stream = &self.streams[index];
        let Some(source) = self.partner(index) else {
            return assert!(
                stream.payload_arrived() == 0,
                "a client without a backend saw a clean end"
            );
        };
        assert!(source.peer_fin, "a FIN was invented, or a reset became one");
        let total = source.header_for_backend.len() + source.payload.len();
        assert_eq!(stream.written, total, "a FIN overtook bytes");
    }

    fn check_reset(&mut self, index: usize) {
        let stream = &self.streams[index];
        // An abandoned backend connection still names its client, so check that the client names it
        // too.
        let is_paired = |source: &&Stream| source.partner == Some(index);
        let owed = !stream.peer_reset && !self.may_abort;
        let Some(source) = self.partner(index).filter(is_paired).filter(|_| owed) else {
            return;
        };
        assert!(source.peer_reset, "a healthy connection was reset");
        let total = source.header_for_backend.len() + source.payload_arrived();
        assert_eq!(stream.delivered, total, "a reset overtook bytes");
        self.seen.insert("reset passed on");
    }

    fn partner(&self, index: usize) -> Option<&Stream> {
        self.streams[index]
            .partner
            .map(|partner| &self.streams[partner])
    }

    fn pipe(&mut self, pipe: &Pipe) -> &mut Vec<u8> {
        match self.object(Fd::of(&pipe.read)) {
            Object::Pipe(bytes) => bytes,
            _ => panic!("{pipe:?} is no pipe"),
        }
    }
}

impl Syscalls for SimSyscalls {
    fn dial_unix(&mut self, _path: &std::path::Path) -> Result<OwnedFd> {
        unreachable!("no scenario has a Unix socket")
    }

    fn dial(&mut self, protocol: Protocol, _from: Source<'_>, to: SocketAddr) -> Result<OwnedFd> {
        let kernel = &mut *self.0.borrow_mut();
        if kernel.inject("out of descriptors") {
            return Err([Errno::MFILE, Errno::ADDRNOTAVAIL][kernel.rng.usize(..2)]);
        }
        if protocol == Protocol::Udp {
            let mut socket = DatagramSocket::default();
            socket.backend = Some(to);
            return Ok(kernel.open(Object::Datagram(socket)));
        }
        let answer = if kernel.dead_backends.contains(&to) || kernel.inject("connect refused") {
            Some(Err(Errno::CONNREFUSED))
        } else {
            (!kernel.inject("connect unanswered")).then_some(Ok(()))
        };
        let mut stream = Stream::new(&mut kernel.rng, Link::Connecting(answer));
        stream.closes_last = kernel.rng.bool();
        kernel.streams.push(stream);
        Ok(kernel.open(Object::Stream(kernel.streams.len() - 1)))
    }

    fn accept_now(&mut self, listener: Fd) -> Result<(OwnedFd, SocketAddr)> {
        self.0.borrow_mut().accept(listener)
    }

    fn accept_queue_len(&mut self, listener: Fd) -> usize {
        let kernel = &mut *self.0.borrow_mut();
        // Another worker may take a client before we do.
        let taken = usize::from(kernel.inject("client taken by another worker"));
        match kernel.object(listener) {
            Object::Listener(queue) => queue.len() + taken,
            _ => panic!("{listener:?} is no listener"),
        }
    }

    fn local_address(&mut self, fd: Fd) -> Result<SocketAddr> {
        self.0.borrow_mut().object(fd);
        Ok(([192, 0, 2, 1], 50_000).into())
    }

    fn take_error(&mut self, fd: Fd) -> Result<()> {
        let kernel = &mut *self.0.borrow_mut();
        match kernel.object(fd) {
            Object::Datagram(socket) => socket.error.take().map_or(Ok(()), Err),
            _ => kernel.stream(fd).take_error(),
        }
    }

    fn quickack(&mut self, fd: Fd) {
        self.0.borrow_mut().stream(fd).delays_acks = false;
    }

    fn enable_keepalive(&mut self, fd: Fd, _probing: KeepaliveConfig) {
        let was_on = std::mem::replace(&mut self.0.borrow_mut().stream(fd).keepalive, true);
        assert!(!was_on, "keepalive was set up twice");
    }

    fn set_low_water(&mut self, fd: Fd, len: usize) {
        let kernel = &mut *self.0.borrow_mut();
        kernel.seen.insert("low-water mark");
        kernel.stream(fd).low_water = len;
    }

    fn send_queue(&mut self, fd: Fd) -> SendQueueInfo {
        let kernel = &mut *self.0.borrow_mut();
        let (now, stream) = (kernel.now, kernel.stream(fd));
        SendQueueInfo {
            pending: stream.delivered < stream.written && !stream.peer_reset,
            since_last_sent: now.since(stream.last_delivery),
            since_last_ack: Duration::ZERO,
            awaits_answer: false,
            unanswered_for: Duration::ZERO,
        }
    }

    fn has_unacknowledged(&mut self, fd: Fd) -> bool {
        self.send_queue(fd).pending
    }

    fn is_local(&mut self, _address: SocketAddr) -> bool {
        !self.0.borrow_mut().inject("source address lost")
    }

    fn reserved_ports(&mut self) -> Option<Vec<RangeInclusive<u16>>> {
        None
    }

    fn write(&mut self, fd: Fd, bytes: &[u8], _fin_follows: bool) -> Result<usize> {
        self.0.borrow_mut().write(fd, bytes)
    }

    fn send_fin(&mut self, fd: Fd) {
        let kernel = &mut *self.0.borrow_mut();
        let index = kernel.stream_index(fd);
        kernel.check_fin(index);
        kernel.streams[index].our_fin = true;
    }

    fn reset_on_close(&mut self, fd: Fd) {
        self.0.borrow_mut().stream(fd).resets_on_close = true;
    }

    fn open_pipe(&mut self) -> Result<Pipe> {
        let kernel = &mut *self.0.borrow_mut();
        // Keep pipes scarce, so that the last pipe gets used.
        if kernel.rng.u8(..3) == 0 {
            return Err(Errno::MFILE);
        }
        Ok(Pipe {
            read: kernel.open(Object::Pipe(Vec::new())),
            write: placeholder(),
        })
    }

    fn close_pipe(&mut self, pipe: Pipe) {
        self.0.borrow_mut().close(Fd::of(&pipe.read));
    }

    fn splice_in(&mut self, from: Fd, pipe: &Pipe, limit: usize) -> Result<usize> {
        let kernel = &mut *self.0.borrow_mut();
        assert!(
            kernel.pipe(pipe).is_empty(),
            "a pipe was reused with bytes in it"
        );
        if kernel.inject("splice stopped at an urgent mark") {
            return Ok(0);
        }
        kernel.seen.insert("splice");
        *kernel.pipe(pipe) = kernel.stream(from).take(limit.min(PIPE_SIZE))?;
        Ok(kernel.pipe(pipe).len())
    }

    fn splice_out(&mut self, pipe: &Pipe, to: Fd, len: usize) -> Result<usize> {
        let kernel = &mut *self.0.borrow_mut();
        let bytes = kernel.pipe(pipe).clone();
        assert_eq!(bytes.len(), len);
        let written = kernel.write(to, &bytes)?;
        kernel.pipe(pipe).drain(..written);
        Ok(written)
    }

    fn read_pipe(&mut self, pipe: &Pipe, bytes: &mut [u8]) {
        let kernel = &mut *self.0.borrow_mut();
        kernel.seen.insert("stalled pipe copied out");
        bytes.copy_from_slice(&std::mem::take(kernel.pipe(pipe)));
    }

    fn send_datagrams(&mut self, fd: Fd, transmit: &Transmit<'_>) -> Result<()> {
        let kernel = &mut *self.0.borrow_mut();
        if let Some(len) = transmit.segment_len {
            let refused = len > 1472;
            kernel.seen.insert(if refused {
                "segmentation refused"
            } else {
                "segmented send"
            });
            if refused {
                return Err(Errno::MSGSIZE);
            }
        }
        let Some(backend) = kernel.datagram_socket(fd).backend else {
            kernel.log.answer(transmit);
            return Ok(());
        };
        if let Some(error) = kernel.datagram_socket(fd).error.take() {
            kernel.seen.insert("port unreachable");
            return Err(error);
        }
        if kernel.inject("send buffer full") {
            return Err(Errno::AGAIN);
        }
        let mut socket = std::mem::take(kernel.datagram_socket(fd));
        let dead = kernel.dead_backends.contains(&backend);
        kernel
            .log
            .forward(&mut socket, transmit, kernel.udp_headers, dead);
        *kernel.datagram_socket(fd) = socket;
        Ok(())
    }

    fn send_on_new_socket(
        &mut self,
        listener: Fd,
        _port: u16,
        transmit: &Transmit<'_>,
    ) -> Result<()> {
        self.send_datagrams(listener, transmit)
    }

    fn clear_errors(&mut self, fd: Fd) -> bool {
        self.0.borrow_mut().datagram_socket(fd).error = None;
        false
    }

    fn enable_gro(&mut self, fd: Fd) {
        let kernel = &mut *self.0.borrow_mut();
        kernel.seen.insert("replies joined");
        kernel.datagram_socket(fd).gro_enabled = true;
    }

    fn datagrams_dropped(&mut self, fd: Fd) -> u32 {
        self.0.borrow_mut().object(fd);
        0
    }

    fn shutdown_shared(&mut self, _: Fd, _: bool) {
        unreachable!("no simulated socket is in two processes");
    }

    fn release_port(&mut self, fd: Fd) {
        self.0.borrow_mut().datagram_socket(fd);
    }

    fn cpu_time(&mut self) -> Duration {
        Duration::ZERO
    }

    fn clear_wake(&mut self, fd: Fd) {
        let _ = rustix::io::read(fd, &mut [0; 8]);
    }
}

fn placeholder() -> OwnedFd {
    eventfd(0, EventfdFlags::CLOEXEC).unwrap()
}
