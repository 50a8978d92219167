//! Counting the datagrams that the kernel dropped before we could read them.

use std::time::Duration;

use crate::io::{Datagrams, Fd, Syscalls};
use crate::stats::{DropReason, ListenerTraffic};
use crate::time::Time;

/// How many received bytes make it worth asking the kernel for a socket's drops. It is less than
/// any socket buffer holds, counting the kernel's overhead for each datagram.
const SUSPICIOUS_VOLUME: usize = 32 * 1024;
const DATAGRAM_OVERHEAD: usize = 512;
const DELAY: Duration = Duration::from_secs(1);

/// Counts a socket's drops. It asks the kernel only once the socket has received enough to have
/// been full.
#[derive(Default)]
pub(crate) struct OverflowMeter {
    counted: u32,
    volume: usize,
}

impl OverflowMeter {
    pub(crate) fn starting_at(counted: u32) -> Self {
        Self { counted, volume: 0 }
    }

    /// Records received datagrams. Returns when to call [`count`](Self::count), if that is now
    /// needed.
    pub(crate) fn note(&mut self, datagrams: &Datagrams, now: Time) -> Option<Time> {
        let size = datagrams.buffer.len() + DATAGRAM_OVERHEAD;
        self.volume = self.volume.saturating_add(size);
        (self.volume >= SUSPICIOUS_VOLUME).then(|| now + DELAY)
    }

    pub(crate) fn count(
        &mut self,
        syscalls: &mut impl Syscalls,
        fd: Fd,
        traffic: &ListenerTraffic,
    ) {
        if self.volume < SUSPICIOUS_VOLUME {
            return;
        }
        let dropped = syscalls.datagrams_dropped(fd);
        traffic.drops[DropReason::ReceiveOverflow].add(dropped.wrapping_sub(self.counted).into());
        *self = Self::starting_at(dropped);
    }
}
