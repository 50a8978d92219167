//! Opening sockets, the socket options that `rustix` and `socket2` lack, and `errno`.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, mem};

use libc::c_int;
use socket2::{Domain, Socket, Type};

use super::{Errno, Fd, Result};
use crate::addr::Protocol;

/// Opens a non-blocking socket in the family of `address`.
pub(crate) fn open_socket(protocol: Protocol, address: SocketAddr) -> io::Result<Socket> {
    let kind = match protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Udp => Type::DGRAM,
    };
    Socket::new(Domain::for_address(address), kind.nonblocking(), None)
}

/// Enlarges a socket's buffers for bursts. It works with small ones too, so failures are ignored.
pub(crate) fn size_buffers(socket: &Socket, buffer: c_int) {
    for (forced, capped) in [
        (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
        (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
    ] {
        let _ = set_option(socket, libc::SOL_SOCKET, forced, buffer)
            .or_else(|_| set_option(socket, libc::SOL_SOCKET, capped, buffer));
    }
}

#[expect(unsafe_code)]
pub(crate) fn set_option(
    socket: &impl AsFd,
    level: c_int,
    name: c_int,
    value: c_int,
) -> Result<()> {
    let fd = socket.as_fd().as_raw_fd();
    let len = size_of::<c_int>() as _;
    // SAFETY: the pointer comes with its length, and is only read during the call.
    match unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) } {
        0 => Ok(()),
        _ => Err(last_error()),
    }
}

/// Reads a socket option. Whatever the kernel does not fill in is zero.
///
/// # Safety
/// Any bytes must make a valid `T`.
#[expect(unsafe_code)]
pub(super) unsafe fn get_option<T>(fd: Fd, level: c_int, name: c_int) -> T {
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, and the caller vouches for the rest.
    unsafe {
        let mut value: T = mem::zeroed();
        libc::getsockopt(fd.0, level, name, (&raw mut value).cast(), &raw mut len);
        value
    }
}

pub(crate) fn last_error() -> Errno {
    errno(io::Error::last_os_error())
}

pub(super) fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
