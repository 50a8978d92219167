//! A socket option that neither socket2 nor rustix has.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::AsRawFd;

use socket2::Socket;

/// Sets `IP_BIND_ADDRESS_NO_PORT`, so that `connect` chooses the source port and not `bind`.
/// `connect` can reuse a port that connections to other backends have; `bind` needs an unused one.
pub(super) fn defer_port_choice(socket: &Socket) -> io::Result<()> {
    let on: c_int = 1;
    // SAFETY: the pointer comes with its length, and is only read during the call.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_IP,
            libc::IP_BIND_ADDRESS_NO_PORT,
            (&raw const on).cast(),
            size_of::<c_int>() as _,
        )
    };
    if status < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
