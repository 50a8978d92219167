//! Counting the datagrams that the kernel dropped before we could read them.

use std::time::Duration;

use crate::io::{Datagrams, Fd, Syscalls};
use crate::stats::{DropReason, ListenerTraffic};
use crate::time::Time;

/// Less than any socket buffer holds, in the kernel's reckoning of a datagram's size.
const SUSPICIOUS_VOLUME: usize = 32 * 1024;
const DATAGRAM_OVERHEAD: usize = 512;
const DELAY: Duration = Duration::from_secs(1);

/// Asks the kernel only about a socket that has brought enough to have been full.
#[derive(Default)]
pub(crate) struct OverflowMeter {
    counted: u32,
    volume: usize,
}

impl OverflowMeter {
    pub(crate) fn starting_at(counted: u32) -> Self {
        Self { counted, volume: 0 }
    }

    /// Returns when to call [`count`](Self::count), if there is now cause to.
    pub(crate) fn note(&mut self, datagrams: &Datagrams, now: Time) -> Option<Time> {
        self.volume = self
            .volume
            .saturating_add(datagrams.buffer.len() + DATAGRAM_OVERHEAD);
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
