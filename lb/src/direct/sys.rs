//! The TUN device and the packet socket.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::{io, mem};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::io::sockopt::{last_error, set_option};

/// Opens one queue of the TUN device. The first creates the device, which lasts until the last is
/// closed.
pub fn open_queue(device: &str, is_first: bool) -> io::Result<OwnedFd> {
    let tun = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    // SAFETY: `ifreq` is integers, and a pointer that may be null.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    let name = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
    for (letter, byte) in name.iter_mut().zip(device.bytes()) {
        *letter = byte as libc::c_char;
    }
    let flags = libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_MULTI_QUEUE;
    let exclusive = if is_first { libc::IFF_TUN_EXCL } else { 0 };
    request.ifr_ifru.ifru_flags = (flags | exclusive) as libc::c_short;
    // With these offloads, 64 KiB of a stream cross as one packet, and no checksum is computed.
    let offloads = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
    let fd = tun.as_raw_fd();
    // SAFETY: the first request reads and writes one `ifreq`, which outlives it; the second takes
    // its argument by value.
    let failed = unsafe {
        libc::ioctl(fd, libc::TUNSETIFF, &raw mut request) < 0
            || libc::ioctl(fd, libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads)) < 0
    };
    if failed {
        return Err(io::Error::last_os_error());
    }
    Ok(tun.into())
}

/// A socket that sends whole frames on any device, and receives nothing.
pub(super) fn open_sender() -> io::Result<OwnedFd> {
    const PACKET_VNET_HDR: libc::c_int = 15;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
    set_option(&socket, libc::SOL_PACKET, PACKET_VNET_HDR, 1)?;
    let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&socket, 8 << 20);
    Ok(socket)
}

pub(super) fn send(
    socket: &OwnedFd,
    device: u32,
    ether_type: u16,
    frame: &[u8],
) -> rustix::io::Result<()> {
    let to = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as _,
        sll_protocol: ether_type.to_be(),
        sll_ifindex: device as _,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (to, to_len) = ((&raw const to).cast(), size_of_val(&to) as _);
    let fd = socket.as_raw_fd();
    // SAFETY: both pointers come with their lengths, and are only read during the call.
    let sent = unsafe { libc::sendto(fd, frame.as_ptr().cast(), frame.len(), 0, to, to_len) };
    if sent < 0 { Err(last_error()) } else { Ok(()) }
}
