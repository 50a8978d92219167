//! A worker's receive buffers.
//!
//! They are lent for about one turn of the loop: bytes that cannot go on at once are copied out.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::Result;

/// Address space for many large buffers, of which only the pages in recent use are resident.
///
/// Invariant: a [`Buffer`] is used only with the pool that issued it. Each worker has one pool, and
/// no buffer leaves its thread. Ids are bounds-checked all the same, so a foreign buffer could not
/// reach outside the mapping.
pub(crate) struct Buffers {
    memory: Mapping,
    /// The free ids. As a stack, it yields the buffer that is most likely to be in cache.
    free: Vec<u16>,
    count: usize,
    /// Buffers that the kernel holds, ready to fill.
    offered: usize,
    fills_this_second: usize,
    touched_since_trim: usize,
}

/// Sole ownership of one buffer, and the part of it that holds data.
#[derive(Debug)]
#[must_use = "a buffer that is not released is lost to the pool"]
pub(crate) struct Buffer {
    id: u16,
    start: u32,
    end: u32,
}

/// Anonymous, zeroed, page-aligned memory.
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

impl Buffers {
    /// The size of a buffer: the largest datagram plus the metadata that the kernel puts before it.
    /// It is not a multiple of the page size, so that the buffers start in different cache sets.
    pub(crate) const CAPACITY: usize = 64 * 1024 + 320;
    pub(super) const COUNT: u16 = 1024;

    pub(crate) fn new(count: u16) -> Result<Self> {
        Ok(Self {
            memory: Mapping::new(usize::from(count) * Self::CAPACITY)?,
            free: (0..count).rev().collect(),
            count: count.into(),
            offered: 0,
            fills_this_second: 0,
            touched_since_trim: 0,
        })
    }

    pub(crate) fn bytes(&self, buffer: &Buffer) -> &[u8] {
        if buffer.len() == 0 {
            return &[];
        }
        let start = self.address(buffer.id);
        // SAFETY: the range lies within the buffer, and nobody else has it while `buffer` exists:
        // `fill` and the kernel write only to buffers that have no handle.
        unsafe { slice::from_raw_parts(start.add(buffer.start as usize), buffer.len()) }
    }

    pub(crate) fn bytes_mut(&mut self, buffer: &mut Buffer) -> &mut [u8] {
        if buffer.len() == 0 {
            return &mut [];
        }
        let start = self.address(buffer.id);
        // SAFETY: as for `bytes`. `self` is also borrowed mutably, so no other slice of any buffer
        // exists.
        unsafe { slice::from_raw_parts_mut(start.add(buffer.start as usize), buffer.len()) }
    }

    pub(crate) fn release(&mut self, buffer: Buffer) {
        if buffer.id != Buffer::EMPTY.id {
            assert!(usize::from(buffer.id) < self.count);
            self.free.push(buffer.id);
        }
    }

    /// How many buffers can take data now.
    pub(crate) fn available(&self) -> usize {
        self.free.len() + self.offered
    }

    /// How many buffers hold data.
    pub(crate) fn in_use(&self) -> usize {
        self.count - self.available()
    }

    /// Lets `read` write to a free buffer and return the length. Returns `None` if no buffer is
    /// free.
    pub(crate) fn fill(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Option<Result<Buffer>> {
        let (id, start) = self.offer()?;
        // SAFETY: the buffer was free, so this is the only reference to it.
        let result = read(unsafe { slice::from_raw_parts_mut(start, Self::CAPACITY) });
        // SAFETY: the buffer was offered just above, and `read` has finished with it.
        let buffer = unsafe { self.claim(id, result.unwrap_or(0)) };
        Some(match result {
            Ok(_) => Ok(buffer),
            Err(error) => {
                self.release(buffer);
                Err(error)
            }
        })
    }

    /// Sets a free buffer aside for the kernel to write to, until it is claimed.
    pub(super) fn offer(&mut self) -> Option<(u16, *mut u8)> {
        let id = self.free.pop()?;
        self.offered += 1;
        Some((id, self.address(id)))
    }

    pub(super) fn offered(&self) -> usize {
        self.offered
    }

    /// Takes back an offered buffer that now holds `len` bytes.
    ///
    /// # Safety
    /// `id` is on offer, and the kernel has finished with it.
    pub(super) unsafe fn claim(&mut self, id: u16, len: usize) -> Buffer {
        assert!(usize::from(id) < self.count && len <= Self::CAPACITY);
        self.offered -= 1;
        self.fills_this_second += 1;
        self.touched_since_trim += len + 4096;
        Buffer {
            id,
            start: 0,
            end: len as u32,
        }
    }

    /// Takes back an offered buffer that was not used.
    ///
    /// # Safety
    /// As for [`claim`](Self::claim).
    pub(super) unsafe fn withdraw(&mut self, id: u16) {
        self.offered -= 1;
        self.free.push(id);
    }

    /// Returns to the kernel the pages that a burst touched, after a quiet second. Call it once a
    /// second.
    ///
    /// Claim whatever the kernel has filled first, since unclaimed data is lost.
    pub(super) fn trim(&mut self) {
        let quiet = std::mem::take(&mut self.fills_this_second) < 64;
        if !quiet || self.in_use() > 0 || self.touched_since_trim < 256 * 1024 {
            return;
        }
        self.touched_since_trim = 0;
        let start = self.memory.start().cast();
        // SAFETY: no buffer holds data, so zeroing them all loses nothing.
        let _ = unsafe { mm::madvise(start, self.memory.len, Advice::LinuxDontNeed) };
    }

    fn address(&self, id: u16) -> *mut u8 {
        assert!(usize::from(id) < self.count);
        let offset = usize::from(id) * Self::CAPACITY;
        self.memory.start().wrapping_add(offset)
    }
}

impl Buffer {
    /// An empty buffer that belongs to no pool.
    pub(super) const EMPTY: Self = Self {
        id: u16::MAX,
        start: 0,
        end: 0,
    };

    pub(crate) fn len(&self) -> usize {
        (self.end - self.start) as usize
    }

    /// Keeps only this part of the data.
    pub(crate) fn narrow(&mut self, part: Range<usize>) {
        assert!(part.start <= part.end && part.end <= self.len());
        self.end = self.start + part.end as u32;
        self.start += part.start as u32;
    }

    pub(super) fn id(&self) -> u16 {
        self.id
    }
}

impl Mapping {
    pub(super) fn new(len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) }?;
        // SAFETY: advice about our own mapping. Huge pages would make sparse use resident.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxNoHugepage) };
        let start = NonNull::new(start.cast()).expect("mmap never returns null");
        Ok(Self { start, len })
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every slice of it borrows from its owner.
        let _ = unsafe { mm::munmap(self.start().cast(), self.len) };
    }
}
