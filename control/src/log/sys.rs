//! Duplicates an inherited descriptor by its number, for paths such as `/dev/fd/3`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// Duplicates a descriptor that the process was started with.
///
/// Every descriptor that we open has `FD_CLOEXEC`, and no inherited one does. Without that check,
/// a wrong number would send the log into a client's connection.
pub(super) fn duplicate_inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and fails for a number that is not open.
    let flags = unsafe { libc::fcntl(number, libc::F_GETFD) };
    if flags < 0 || flags & libc::FD_CLOEXEC != 0 {
        let cause = format!("the process was not started with a descriptor {number}");
        return Err(io::Error::new(io::ErrorKind::NotFound, cause));
    }
    // SAFETY: as above. Nothing closes an inherited descriptor, so the number still means it.
    match unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}
