//! Sleeping outside the ring, on kernels that count a wait in it as iowait.
//!
//! Before `IORING_ENTER_NO_IOWAIT` (Linux 6.15), an idle worker would show as a core that is stuck
//! on a disk, in `top` and in `/proc/pressure/io`. A wait in `ppoll` does not.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use io_uring::IoUring;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::io::Fd;

pub(super) struct Sleeper {
    /// An eventfd that the kernel signals when it defers work to the ring's thread.
    signal: OwnedFd,
    /// The eventfd that wakes the worker for commands. It is polled directly, because through the
    /// ring the kernel would delay `signal` by an RCU grace period.
    pub(super) wake: Option<Fd>,
}

impl Sleeper {
    pub(super) fn new(ring: &mut IoUring) -> io::Result<Self> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        ring.submitter().register_eventfd(signal.as_raw_fd())?;
        ring.completion().disable_eventfd();
        Ok(Self { signal, wake: None })
    }

    /// Returns once the ring has work to run or completions, or after `timeout`.
    pub(super) fn sleep(&self, ring: &mut IoUring, timeout: Duration) {
        ring.completion().enable_eventfd();
        // Polling the ring finds the work that came before the signal was enabled.
        let ring_fd = Fd(ring.as_raw_fd());
        let wake = self.wake.unwrap_or(ring_fd);
        let mut watched = [self.signal.as_fd(), ring_fd.as_fd(), wake.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        // After an error or a signal the caller finds no completion, and waits again.
        let _ = poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
        ring.completion().disable_eventfd();
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(&self.signal, &mut [0; 8]);
        }
    }
}
