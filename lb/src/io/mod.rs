//! The one interface between the forwarding logic and the kernel.
//!
//! It has three implementations: [`uring`], [`epoll`] and, for tests, the simulator.

mod buffers;
pub(crate) mod epoll;
mod fd;
pub(crate) mod kernel;
mod message;
pub(crate) mod process;
pub(crate) mod sockopt;
mod token;
pub(crate) mod uring;

use std::io::IoSlice;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use ringway_offload::Mirror;
pub(crate) use rustix::io::{Errno, Result};

pub(crate) use self::buffers::{Buffer, Buffers};
pub(crate) use self::fd::Fd;
pub(crate) use self::token::{Op, Token};
use crate::addr::Protocol;
use crate::time::Time;

/// A [`receive`](Io::receive) ends once it has brought this many bytes. One direction of a relay
/// stores at most this much, plus one buffer, after its receiver stalls.
pub(crate) const RECEIVE_LIMIT: usize = 128 * 1024;

/// An I/O engine, which starts operations that complete later.
///
/// Each operation yields exactly one final [`Completion`], cancelled or not, and its token may not
/// be used again before that. An operation reaches the kernel no later than the next
/// [`wait`](Self::wait); until then its descriptor must stay open. Completions of different tokens
/// come in any order.
pub(crate) trait Io {
    type Syscalls: Syscalls;

    /// The fewest sessions in a turn for which submitting their sends together is faster than a
    /// system call for each.
    const MIN_SEND_BATCH: usize = 8;

    /// Starts what was queued and sleeps until something completes, at most until `deadline`.
    /// Returns the time.
    fn wait(
        &mut self,
        deadline: Time,
        batch_wait: Option<BatchWait>,
        completions: &mut Vec<Completion>,
    ) -> Time;

    /// Accepts one client. `shared` says that other workers accept from this socket too.
    fn accept(&mut self, token: Token, listener: Fd, shared: bool);

    /// Receives stream bytes, in one completion or several.
    fn receive(&mut self, token: Token, fd: Fd);

    /// Receives datagrams, in any number of completions. For [`Op::Replies`] their [`RecvMeta`] may
    /// be blank, which is cheaper.
    fn receive_datagrams(&mut self, token: Token, fd: Fd);

    /// Sends what fits without waiting. With `fin_follows` the kernel may hold the last segment
    /// back for the FIN to ride on.
    fn send(&mut self, token: Token, fd: Fd, buffer: Buffer, fin_follows: bool);

    /// Sends datagrams on any sockets without waiting, in one system call if the engine can. It
    /// appends the result of each before it returns.
    fn send_batch<'a>(
        &mut self,
        datagrams: impl Iterator<Item = Outgoing<'a>>,
        results: &mut Vec<Result<()>>,
    ) {
        let (syscalls, buffers) = self.parts();
        results.extend(datagrams.map(|datagram| {
            let parts = [IoSlice::new(datagram.payload(buffers))];
            syscalls.send_datagrams(datagram.fd, &datagram.transmit(&parts))
        }));
    }

    /// Waits for the readiness that the token's operation names. It may complete spuriously,
    /// except for [`Op::Connect`].
    fn watch(&mut self, token: Token, fd: Fd);

    /// Asks an operation to end soon. It may succeed anyway, or miss the request, so repeat the
    /// call until it has completed.
    fn cancel(&mut self, token: Token, fd: Fd);

    /// Drops whatever the engine remembers of a socket that stays open. Nothing may be in flight on
    /// it.
    fn forget(&mut self, fd: Fd);

    /// Closes a socket, and drops whatever the engine remembers of it.
    fn close(&mut self, socket: OwnedFd);

    /// Gives back memory that a burst took. Call it once a second.
    fn trim(&mut self);

    /// Whether the completion queue has overflowed since the last call.
    fn take_overflow(&mut self) -> bool {
        false
    }

    fn buffers(&mut self) -> &mut Buffers;

    fn syscalls(&mut self) -> &mut Self::Syscalls {
        self.parts().0
    }

    /// Borrows the system calls and the buffers together, for a call that reads from a buffer.
    fn parts(&mut self) -> (&mut Self::Syscalls, &Buffers);
}

/// System calls that return at once.
pub(crate) trait Syscalls {
    /// Opens a socket and begins to connect it.
    fn dial(&mut self, protocol: Protocol, from: Source<'_>, to: SocketAddr) -> Result<OwnedFd>;
    /// Connects to a Unix stream socket, which succeeds or fails at once.
    fn dial_unix(&mut self, path: &Path) -> Result<OwnedFd>;
    fn accept_now(&mut self, listener: Fd) -> Result<(OwnedFd, SocketAddr)>;
    /// How many clients wait to be accepted.
    fn accept_queue_len(&mut self, listener: Fd) -> usize;
    fn local_address(&mut self, fd: Fd) -> Result<SocketAddr>;
    /// Reads and clears the socket's pending error.
    fn take_error(&mut self, fd: Fd) -> Result<()>;
    /// Sets `TCP_QUICKACK`, which sends any ACK that is due. A dialled socket starts with delayed
    /// ACKs.
    fn quickack(&mut self, fd: Fd);
    fn enable_keepalive(&mut self, fd: Fd, config: KeepaliveConfig);
    /// Sets `SO_RCVLOWAT`: the socket is readable only once it holds `len` bytes, has ended or can
    /// take no more. Lowering it ends a watch that is then satisfied.
    fn set_low_water(&mut self, fd: Fd, len: usize);
    fn send_queue(&mut self, fd: Fd) -> SendQueueInfo;
    /// Returns [`SendQueueInfo::pending`] alone, which is cheaper when the answer is no.
    fn has_unacknowledged(&mut self, fd: Fd) -> bool;
    /// Whether this host can still send from an address.
    fn is_local(&mut self, address: SocketAddr) -> bool;
    /// Reads the sysctl `net.ipv4.ip_local_reserved_ports`, which applies to both families.
    fn reserved_ports(&mut self) -> Option<Vec<RangeInclusive<u16>>>;

    /// Writes what fits without waiting. `fin_follows` is as for [`Io::send`].
    fn write(&mut self, fd: Fd, bytes: &[u8], fin_follows: bool) -> Result<usize>;
    fn send_fin(&mut self, fd: Fd);
    /// Makes the next close of the socket send a RST.
    fn reset_on_close(&mut self, fd: Fd);
    /// Sends the FIN or reset that a close would. A close sends neither while another process has
    /// the socket open too.
    fn shutdown_shared(&mut self, fd: Fd, with_reset: bool);

    fn open_pipe(&mut self) -> Result<Pipe>;
    fn close_pipe(&mut self, pipe: Pipe);
    fn splice_in(&mut self, from: Fd, pipe: &Pipe, limit: usize) -> Result<usize>;
    fn splice_out(&mut self, pipe: &Pipe, to: Fd, len: usize) -> Result<usize>;
    /// Fills `bytes` from a pipe that holds at least that many.
    fn read_pipe(&mut self, pipe: &Pipe, bytes: &mut [u8]);

    fn send_datagrams(&mut self, fd: Fd, transmit: &Transmit<'_>) -> Result<()>;
    /// Sends from `port` as `listener` would, but through a new socket with an empty send buffer.
    fn send_on_new_socket(
        &mut self,
        listener: Fd,
        port: u16,
        transmit: &Transmit<'_>,
    ) -> Result<()>;
    /// Empties a UDP socket's queue of errors, which would otherwise crowd out its datagrams.
    /// Returns true if there were some, and each was about one datagram and not about the peer.
    fn clear_errors(&mut self, fd: Fd) -> bool;
    /// Sets `UDP_GRO`. The socket's datagrams must then be received with their [`RecvMeta`].
    fn enable_gro(&mut self, fd: Fd);
    /// How many datagrams the kernel has dropped for want of room on this socket. It wraps.
    fn datagrams_dropped(&mut self, fd: Fd) -> u32;
    /// Frees a UDP socket's port at once, even if an operation still holds the socket.
    fn release_port(&mut self, fd: Fd);

    /// Makes a wake-up descriptor unreadable again.
    fn clear_wake(&mut self, fd: Fd);
    /// How long this thread has run.
    fn cpu_time(&mut self) -> Duration;
}

/// Our end of a connection to a backend.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    /// The address to bind. `None` leaves the choice to the kernel, and port 0 that of the port.
    pub(crate) address: Option<SocketAddr>,
    /// Whether `address` is the client's, which takes `IP_TRANSPARENT` to bind.
    pub(crate) transparent: bool,
    /// The socket's `SO_MARK`, or 0 for none.
    pub(crate) mark: u32,
    /// The TCP options to keep to, for a connection that may be offloaded.
    pub(crate) mirror: Option<&'a Mirror>,
}

#[derive(Debug)]
pub(crate) struct Pipe {
    pub(crate) read: OwnedFd,
    pub(crate) write: OwnedFd,
}

/// Asks a wait to end only once `count` events have arrived, or after `max_delay`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchWait {
    pub(crate) count: usize,
    pub(crate) max_delay: Duration,
}

#[derive(Debug)]
pub(crate) struct Completion {
    pub(crate) token: Token,
    pub(crate) event: Event,
}

/// The outcome of an operation. It is final unless `more` is set.
#[derive(Debug)]
pub(crate) enum Event {
    Accepted(Result<(OwnedFd, SocketAddr)>),
    /// Stream bytes, or `None` at the end of the stream. `NOBUFS` means that no buffer was free.
    Received {
        result: Result<Option<Buffer>>,
        more: bool,
    },
    Datagrams {
        result: Result<Datagrams>,
        more: bool,
    },
    Sent {
        buffer: Buffer,
        result: Result<usize>,
    },
    /// A watch has ended. With `failed`, the socket has an error or has hung up, or the watch was
    /// cancelled.
    Ready {
        failed: bool,
    },
}

/// One datagram, or several from one sender that GRO has joined.
#[derive(Debug)]
pub(crate) struct Datagrams {
    pub(crate) buffer: Buffer,
    pub(crate) meta: RecvMeta,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RecvMeta {
    pub(crate) from: SocketAddr,
    /// The destination address, on a wildcard or TPROXY socket.
    pub(crate) to: Option<IpAddr>,
    /// The destination port, on a TPROXY socket.
    pub(crate) to_port: Option<u16>,
    /// With GRO, the length of each datagram but the last, which may be shorter.
    pub(crate) segment_len: Option<u16>,
}

impl Event {
    /// The final event of an operation that has failed.
    pub(crate) fn failed(op: Op, error: Errno) -> Self {
        match op {
            Op::Accept => Self::Accepted(Err(error)),
            Op::Receive => Self::Received {
                result: Err(error),
                more: false,
            },
            Op::Requests | Op::Replies | Op::GroReplies => Self::Datagrams {
                result: Err(error),
                more: false,
            },
            _ => Self::Ready { failed: true },
        }
    }
}

impl RecvMeta {
    /// The address that the sender asked for, on a socket that is bound to `bound`.
    pub(crate) fn local(&self, bound: SocketAddr) -> SocketAddr {
        let port = self.to_port.unwrap_or(bound.port());
        self.to.map_or(bound, |ip| SocketAddr::new(ip, port))
    }

    pub(crate) const BLANK: Self = Self {
        from: SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0),
        to: None,
        to_port: None,
        segment_len: None,
    };
}

/// One datagram to send, or several for GSO to cut apart.
pub(crate) struct Transmit<'a> {
    pub(crate) parts: &'a [IoSlice<'a>],
    pub(crate) segment_len: Option<u16>,
    /// The destination, or `None` on a connected socket.
    pub(crate) to: Option<SocketAddr>,
    pub(crate) from: Option<IpAddr>,
}

/// One datagram for [`Io::send_batch`], whose payload is a part of a receive buffer.
pub(crate) struct Outgoing<'a> {
    pub(crate) fd: Fd,
    pub(crate) buffer: &'a Buffer,
    pub(crate) range: Range<usize>,
    /// As in [`Transmit`].
    pub(crate) to: Option<SocketAddr>,
    pub(crate) from: Option<IpAddr>,
}

impl Outgoing<'_> {
    fn payload<'a>(&self, buffers: &'a Buffers) -> &'a [u8] {
        &buffers.bytes(self.buffer)[self.range.clone()]
    }

    fn transmit<'a>(&self, parts: &'a [IoSlice<'a>]) -> Transmit<'a> {
        Transmit {
            parts,
            segment_len: None,
            to: self.to,
            from: self.from,
        }
    }
}

/// How far the kernel has got with what we wrote to a stream socket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendQueueInfo {
    /// Whether sent bytes are unacknowledged on a connection that is still alive.
    pub(crate) pending: bool,
    pub(crate) since_last_sent: Duration,
    pub(crate) since_last_ack: Duration,
    /// Whether the peer has yet to answer our latest segment. A peer that only stops reading still
    /// answers.
    pub(crate) awaits_answer: bool,
    /// How long the peer has been silent, if it has ignored several attempts to reach it.
    pub(crate) unanswered_for: Duration,
}

impl SendQueueInfo {
    /// The state of a Unix socket, whose peer has each byte as soon as it is written.
    const DELIVERED: Self = Self {
        pending: false,
        since_last_sent: Duration::MAX,
        since_last_ack: Duration::ZERO,
        awaits_answer: false,
        unanswered_for: Duration::ZERO,
    };
}

/// The timing of TCP keepalive probes, in the whole seconds that the kernel takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeepaliveConfig {
    quiet: Duration,
    interval: Duration,
}

impl KeepaliveConfig {
    const COUNT: u8 = 3;

    pub(crate) fn after(quiet: Duration) -> Self {
        let seconds = |span: Duration| Duration::from_secs(span.as_secs().clamp(1, 32_767));
        Self {
            quiet: seconds(quiet),
            interval: seconds(quiet / Self::COUNT.into()),
        }
    }

    /// The silence after which a peer counts as gone.
    pub(crate) fn total(self) -> Duration {
        self.quiet + self.interval * Self::COUNT.into()
    }
}

/// Whether an operation failed through no fault of its connection, and can be tried again.
pub(crate) fn is_transient(error: Errno) -> bool {
    matches!(
        error,
        Errno::AGAIN | Errno::INTR | Errno::CANCELED | Errno::NOBUFS | Errno::NOMEM
    )
}
