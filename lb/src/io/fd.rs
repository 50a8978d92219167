//! Borrowed descriptors.
//!
//! Every socket and pipe has one owner, an `OwnedFd`, which [`Io::close`](super::Io::close) or a
//! handover consumes. The compiler therefore rules out a second close, and a close by a borrower.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

/// Names a descriptor that an `OwnedFd` elsewhere keeps open. It can neither close nor adopt it.
///
/// It has no lifetime, because operations in flight and flows refer to sockets across turns of the
/// loop. Each holder is outlived by the owner:
///
/// - A connection closes its sockets only once it has no operation in flight.
/// - A flow shares a slot with its socket. The receive that may outlast them holds the kernel's own
///   reference, and its cancel uses the number only as a look-up key.
/// - A worker keeps a listening socket's `Arc` until it has rebound or ended that socket's flows.
/// - A [forwarded](crate::handover::DetachedSession::is_forwarded) flow's socket is kept open by
///   the control plane until forwarding ends.
///
/// The simulator panics on any use of a closed descriptor.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Fd(pub(super) RawFd);

impl Fd {
    pub(crate) fn of(owner: &impl AsFd) -> Self {
        Self(owner.as_fd().as_raw_fd())
    }
}

impl AsFd for Fd {
    #[expect(unsafe_code)]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number came from an owner that outlives this use; see the list on `Fd`.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}
