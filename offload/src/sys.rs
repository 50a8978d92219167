//! The calls that need `unsafe`.

#![expect(unsafe_code)]

use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::{io, mem};

use libc::c_int;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::layout::Flow;

/// The map `flows`, in our memory.
pub(crate) struct MappedFlows(NonNull<[Flow]>);

// SAFETY: the mapping belongs to no thread, and a `Flow` has only atomics.
unsafe impl Send for MappedFlows {}
// SAFETY: as above.
unsafe impl Sync for MappedFlows {}

impl MappedFlows {
    /// Maps the first `len` records. The kernel refuses if the map is smaller.
    pub(crate) fn new(map: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let size = len * size_of::<Flow>();
        // SAFETY: the kernel chooses the address, so nothing of ours is replaced.
        let start = unsafe { mmap(ptr::null_mut(), size, access, MapFlags::SHARED, map, 0) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self(NonNull::slice_from_raw_parts(start, len)))
    }
}

impl Deref for MappedFlows {
    type Target = [Flow];

    fn deref(&self) -> &[Flow] {
        // SAFETY: the mapping is aligned to a page and lasts as long as `self`. Any bytes are a
        // valid `Flow`, and its atomics allow others to write meanwhile.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for MappedFlows {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), size_of_val(&**self)) };
    }
}

pub(crate) fn tcp_info(socket: BorrowedFd<'_>) -> io::Result<libc::tcp_info> {
    // SAFETY: `tcp_info` is all integers.
    unsafe { get_option(socket, libc::SOL_TCP, libc::TCP_INFO) }
}

/// A number that names the socket's network namespace until the next boot.
pub(crate) fn namespace_cookie(socket: BorrowedFd<'_>) -> io::Result<u64> {
    const SO_NETNS_COOKIE: c_int = 71;
    // SAFETY: an integer.
    unsafe { get_option(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE) }
}

pub(crate) fn set_tcp_repair(socket: BorrowedFd<'_>, value: c_int) -> io::Result<()> {
    let (fd, len) = (socket.as_raw_fd(), size_of_val(&value) as _);
    let value = (&raw const value).cast();
    // SAFETY: the pointer comes with its length, and is only read during the call.
    check(unsafe { libc::setsockopt(fd, libc::SOL_TCP, libc::TCP_REPAIR, value, len) })
}

/// # Safety
///
/// Any bytes must be a valid `T`.
unsafe fn get_option<T>(socket: BorrowedFd<'_>, level: c_int, name: c_int) -> io::Result<T> {
    // SAFETY: the caller's promise.
    let mut value: T = unsafe { mem::zeroed() };
    let mut len = size_of::<T>() as libc::socklen_t;
    let buffer = (&raw mut value).cast();
    // SAFETY: the kernel writes at most `len` bytes, during the call.
    check(unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, buffer, &raw mut len) })?;
    Ok(value)
}

fn check(status: c_int) -> io::Result<()> {
    match status {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
