//! Wrappers of system calls. This is the only module with `unsafe` in it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{io, mem, ptr};

use rustix::process::{Signal, set_parent_process_death_signal};

/// Buffers for moving many separate datagrams in one system call.
pub(crate) struct Batch {
    buffers: Vec<u8>,
    peers: Vec<Peer>,
    /// `vectors` and `headers` point into the fields above, and are rewritten for each call.
    vectors: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
}

/// A sender's address as the kernel wrote it.
#[derive(Clone, Copy, Default, Eq, Hash, PartialEq)]
pub(crate) struct Peer {
    bytes: [u8; size_of::<libc::sockaddr_in6>()],
    len: libc::socklen_t,
}

impl Batch {
    pub(crate) const CAPACITY: usize = 65;
    /// The distance between buffers. It fits any datagram, and is no power of two so that the
    /// buffers do not compete for the same cache sets.
    const STRIDE: usize = 65_536 + 1344;

    pub(crate) fn new() -> Self {
        // SAFETY: both are C structures of integers and pointers, for which zero is valid.
        let (vector, header) = unsafe { mem::zeroed() };
        Self {
            buffers: vec![0; Self::CAPACITY * Self::STRIDE],
            peers: vec![Peer::default(); Self::CAPACITY],
            vectors: vec![vector; Self::CAPACITY],
            headers: vec![header; Self::CAPACITY],
        }
    }

    /// Receives up to `limit` datagrams. Fewer means that the socket is drained.
    pub(crate) fn receive(&mut self, socket: impl AsFd, limit: usize) -> io::Result<usize> {
        for index in 0..limit {
            self.peers[index].len = size_of::<libc::sockaddr_in6>() as _;
            self.describe(index, index, 0..Self::STRIDE, true);
        }
        let fd = socket.as_fd().as_raw_fd();
        let headers = self.headers.as_mut_ptr();
        // SAFETY: the first `limit` headers were just pointed at memory that `self` owns, with
        // its true lengths, and the kernel is done with it when the call returns.
        let count = unsafe { libc::recvmmsg(fd, headers, limit as _, 0, ptr::null_mut()) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        for (peer, header) in self.peers.iter_mut().zip(&self.headers[..count]) {
            peer.len = header.msg_hdr.msg_namelen.min(peer.len);
        }
        Ok(count)
    }

    /// Returns a datagram of the last `receive`. It is valid until the next send.
    pub(crate) fn received(&self, index: usize) -> (&[u8], &Peer) {
        let len = self.headers[index].msg_len as usize;
        let datagram = &self.buffers[index * Self::STRIDE..][..len];
        (datagram, &self.peers[index])
    }

    pub(crate) fn buffer(&mut self, index: usize, len: usize) -> &mut [u8] {
        &mut self.buffers[index * Self::STRIDE..][..len]
    }

    /// Sends `len` bytes of each of the first `count` buffers on a connected socket.
    /// Returns how many went.
    pub(crate) fn send(&mut self, fd: impl AsFd, count: usize, len: usize) -> io::Result<usize> {
        for index in 0..count {
            self.describe(index, index, 0..len, false);
        }
        self.send_described(fd, count)
    }

    /// Sends a part of each named buffer back to where it came from. Returns how many went.
    pub(crate) fn reply(
        &mut self,
        socket: impl AsFd,
        parts: &[(usize, Range<usize>)],
    ) -> io::Result<usize> {
        for (position, (index, part)) in parts.iter().enumerate() {
            self.describe(position, *index, part.clone(), true);
        }
        self.send_described(socket, parts.len())
    }

    fn send_described(&mut self, socket: impl AsFd, count: usize) -> io::Result<usize> {
        let fd = socket.as_fd().as_raw_fd();
        let headers = self.headers.as_mut_ptr();
        // SAFETY: both callers have just pointed the first `count` headers at memory that `self`
        // owns, and the kernel is done with it when the call returns.
        let sent = unsafe { libc::sendmmsg(fd, headers, count as _, 0) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Points header `position` at `part` of buffer `index`. Pointers come from `as_mut_ptr`,
    /// which leaves those taken for earlier headers valid.
    fn describe(&mut self, position: usize, index: usize, part: Range<usize>, addressed: bool) {
        assert!(position.max(index) < Self::CAPACITY && part.end <= Self::STRIDE);
        let start = index * Self::STRIDE + part.start;
        let peer = self.peers.as_mut_ptr().wrapping_add(index);
        let vector = self.vectors.as_mut_ptr().wrapping_add(position);
        let header = &mut self.headers[position].msg_hdr;
        // SAFETY: `position` and `index` are within the vectors, as asserted above.
        unsafe {
            (*vector).iov_base = self.buffers.as_mut_ptr().wrapping_add(start).cast();
            (*vector).iov_len = part.len();
            (header.msg_name, header.msg_namelen) = if addressed {
                ((&raw mut (*peer).bytes).cast(), (*peer).len)
            } else {
                (ptr::null_mut(), 0)
            };
        }
        header.msg_iov = vector;
        header.msg_iovlen = 1;
    }
}

/// The scheduler's nanosecond run time of a process: all its threads, living and dead, including
/// those that io_uring starts. `None` once the process is gone.
pub(crate) fn process_cpu_time(pid: i32) -> Option<Duration> {
    let mut clock = 0;
    // SAFETY: zero is a valid `timespec`, and each call writes only to the local it is given.
    let time = unsafe {
        let mut time: libc::timespec = mem::zeroed();
        let found = libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0;
        found.then_some(time)?
    };
    Some(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Makes closing the socket send a reset, which leaves nothing in TIME_WAIT.
pub(crate) fn reset_on_close(socket: impl AsFd) {
    _ = socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO));
}

/// Moves the calling thread into a network namespace that has nothing in it.
pub(crate) fn enter_new_network() -> io::Result<()> {
    // SAFETY: no pointer is involved, and the descriptor table stays shared.
    match unsafe { libc::unshare(libc::CLONE_NEWNET) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Lets the calling thread run only when its core has nothing else to do.
pub(crate) fn use_sched_idle() -> io::Result<()> {
    // SAFETY: zero is a valid `sched_param`, which the call only reads.
    match unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &mem::zeroed()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Gives the calling thread a mount namespace of its own.
pub(crate) fn enter_new_mounts() -> io::Result<()> {
    // SAFETY: no pointer is involved, and the descriptor table stays shared.
    match unsafe { libc::unshare(libc::CLONE_NEWNS) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Has the kernel end the child if this process is killed before it can do so itself.
pub(crate) fn end_with_parent(command: &mut Command) {
    // SAFETY: between fork and exec the closure makes one system call, and neither allocates
    // nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
}
