//! The ring through which the kernel takes receive buffers.
#![allow(unsafe_code)]

use std::io;

use io_uring::IoUring;
use io_uring::types::BufRingEntry;

use crate::io::Buffers;
use crate::io::buffers::Mapping;

pub(super) const GROUP: u16 = 0;

const MIN_STOCK: usize = 32;
const ENTRIES: u16 = Buffers::COUNT;

/// A ring of provided buffers.
///
/// The kernel goes round the ring in order, so every buffer in it is soon touched. It is therefore
/// stocked only as deep as the load needs, which keeps the buffers in cache.
pub(super) struct BufferRing {
    entries: Mapping,
    tail: u16,
    stock: usize,
    was_exhausted: bool,
    peak_demand: usize,
}

impl BufferRing {
    /// Registers an empty buffer ring.
    ///
    /// # Safety
    /// The result, and the buffers that it is stocked with, must outlive `ring`.
    pub(super) unsafe fn register(ring: &IoUring) -> io::Result<Self> {
        let entries = Mapping::new(usize::from(ENTRIES) * size_of::<BufRingEntry>())?;
        let address = entries.start() as u64;
        // SAFETY: the memory is page-aligned, large enough and, the caller says, lives long enough.
        unsafe {
            ring.submitter()
                .register_buf_ring_with_flags(address, ENTRIES, GROUP, 0)
        }?;
        Ok(Self {
            entries,
            tail: 0,
            stock: MIN_STOCK,
            was_exhausted: false,
            peak_demand: 0,
        })
    }

    pub(super) fn restock(&mut self, buffers: &mut Buffers) {
        if std::mem::take(&mut self.was_exhausted) {
            self.stock = (self.stock * 2).min(ENTRIES.into());
        }
        let demand = self.stock.saturating_sub(buffers.offered());
        self.peak_demand = self.peak_demand.max(demand);
        let entries = self.entries.start().cast::<BufRingEntry>();
        for (id, start) in std::iter::from_fn(|| buffers.offer()).take(demand) {
            // SAFETY: the index is in bounds. There are no more buffers than entries, so the kernel
            // is done with this entry.
            let entry = unsafe { &mut *entries.add(usize::from(self.tail % ENTRIES)) };
            entry.set_addr(start as u64);
            entry.set_len(Buffers::CAPACITY as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
        }
        // SAFETY: `entries` is the registered ring, and all of it up to the tail is filled in.
        unsafe { BufRingEntry::publish_tail(entries, self.tail) };
    }

    pub(super) fn note_exhausted(&mut self) {
        self.was_exhausted = true;
    }

    /// Lowers the stock to twice the recent peak demand. Call it once a second.
    pub(super) fn shrink_to_demand(&mut self) {
        let wanted = (std::mem::take(&mut self.peak_demand) * 2).max(MIN_STOCK);
        self.stock = self.stock.min(wanted);
    }
}
