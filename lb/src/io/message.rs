//! Datagrams' addresses and control messages, in the kernel's layout.
#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::{mem, ptr};

use libc::{c_int, cmsghdr, msghdr};
use socket2::SockAddr;

use super::sockopt::last_error;
use super::{Buffers, Datagrams, Errno, Fd, RecvMeta, Result, Transmit};
use crate::addr::canonical;

/// Room for an IPv6 socket address, rounded up to keep what follows aligned.
pub(super) const NAME_SPACE: usize = 32;
/// Room for both families' packet information and a segment length.
pub(super) const CONTROL_SPACE: usize = 96;
/// The most datagrams that [`receive`] brings at once.
pub(super) const BATCH: usize = 16;

const HEADER_LEN: usize = size_of::<cmsghdr>();

/// Reads a `sockaddr_in` or `sockaddr_in6`.
pub(super) fn address(name: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(field(name, 2)?);
    match c_int::from(u16::from_ne_bytes(field(name, 0)?)) {
        libc::AF_INET => Some((Ipv4Addr::from(field::<4>(name, 4)?), port).into()),
        libc::AF_INET6 => {
            let ip = Ipv6Addr::from(field::<16>(name, 8)?);
            let scope = u32::from_ne_bytes(field(name, 24)?);
            Some(canonical(SocketAddrV6::new(ip, port, 0, scope).into()))
        }
        _ => None,
    }
}

pub(super) fn meta(name: &[u8], mut control: &[u8]) -> Option<RecvMeta> {
    let mut meta = RecvMeta {
        from: address(name)?,
        ..RecvMeta::BLANK
    };
    while control.len() >= HEADER_LEN {
        // SAFETY: a whole header is in bounds, and any bytes make a valid one.
        let header = unsafe { control.as_ptr().cast::<cmsghdr>().read_unaligned() };
        let len: usize = header.cmsg_len as _;
        let data = control.get(HEADER_LEN..len)?;
        match (header.cmsg_level, header.cmsg_type) {
            // Take `ipi_spec_dst`, which is a local address to reply from even for a broadcast.
            (libc::SOL_IP, libc::IP_PKTINFO) => meta.to = Some(field::<4>(data, 4)?.into()),
            (libc::SOL_IPV6, libc::IPV6_PKTINFO) if meta.from.is_ipv6() => {
                let to = IpAddr::from(field::<16>(data, 0)?);
                meta.to = (!to.is_multicast()).then_some(to);
            }
            (libc::SOL_IP, libc::IP_ORIGDSTADDR) | (libc::SOL_IPV6, libc::IPV6_ORIGDSTADDR) => {
                let to = address(data)?;
                meta.to = Some(to.ip());
                meta.to_port = Some(to.port());
            }
            (libc::SOL_UDP, libc::UDP_GRO) => {
                let len = c_int::from_ne_bytes(field(data, 0)?);
                meta.segment_len = u16::try_from(len).ok().filter(|&len| len > 0);
            }
            _ => {}
        }
        control = control.get(aligned(len)..).unwrap_or_default();
    }
    Some(meta)
}

pub(super) fn send(fd: Fd, message: &Transmit<'_>) -> Result<()> {
    let envelope = Envelope::of(message);
    let sent = if let ([part], Some((name, name_len))) = (message.parts, envelope.only_name()) {
        // SAFETY: both pointers come with their lengths, and are only read during the call.
        unsafe { libc::sendto(fd.0, part.as_ptr().cast(), part.len(), 0, name, name_len) }
    } else {
        // An `IoSlice` is laid out as an `iovec`.
        let header = envelope.header(message.parts.as_ptr().cast(), message.parts.len());
        // SAFETY: the header's pointers come with their lengths, and are only read during the call.
        unsafe { libc::sendmsg(fd.0, &header, 0) }
    };
    if sent < 0 { Err(last_error()) } else { Ok(()) }
}

/// Reads up to [`BATCH`] datagrams. Returns whether the socket may hold more.
pub(super) fn receive(
    fd: Fd,
    buffers: &mut Buffers,
    mut deliver: impl FnMut(Datagrams),
) -> Result<bool> {
    struct Slot {
        id: u16,
        data: libc::iovec,
        name: [u8; NAME_SPACE],
        control: [u8; CONTROL_SPACE],
    }

    let mut slots: [Option<Slot>; BATCH] = std::array::from_fn(|_| {
        let (id, start) = buffers.offer()?;
        Some(Slot {
            id,
            data: libc::iovec {
                iov_base: start.cast(),
                iov_len: Buffers::CAPACITY,
            },
            name: [0; NAME_SPACE],
            control: [0; CONTROL_SPACE],
        })
    });
    let mut headers = [libc::mmsghdr {
        msg_hdr: empty_header(),
        msg_len: 0,
    }; BATCH];
    let mut room = 0;
    for (slot, header) in slots.iter_mut().flatten().zip(&mut headers) {
        let header = &mut header.msg_hdr;
        header.msg_name = slot.name.as_mut_ptr().cast();
        header.msg_namelen = NAME_SPACE as _;
        header.msg_iov = &raw mut slot.data;
        header.msg_iovlen = 1;
        header.msg_control = slot.control.as_mut_ptr().cast();
        header.msg_controllen = CONTROL_SPACE as _;
        room += 1;
    }
    if room == 0 {
        return Err(Errno::NOBUFS);
    }
    // SAFETY: the first `room` headers point into `slots` and into offered buffers, all of which
    // outlive the call and are ours alone.
    let count =
        unsafe { libc::recvmmsg(fd.0, headers.as_mut_ptr(), room as _, 0, ptr::null_mut()) };
    let result = usize::try_from(count).map_err(|_| last_error());

    let mut slots = slots.iter().flatten();
    for (header, slot) in headers[..result.unwrap_or(0)].iter().zip(&mut slots) {
        // SAFETY: the buffer was offered above, and `recvmmsg` has returned.
        let buffer = unsafe { buffers.claim(slot.id, header.msg_len as usize) };
        let control_len: usize = header.msg_hdr.msg_controllen as _;
        match meta(&slot.name, &slot.control[..control_len]) {
            Some(meta) => deliver(Datagrams { buffer, meta }),
            None => buffers.release(buffer),
        }
    }
    for slot in slots.rev() {
        // SAFETY: the buffer was offered above, and the call has returned without using it.
        unsafe { buffers.withdraw(slot.id) };
    }
    Ok(result? == room)
}

/// Takes one entry from the error queue of a socket with `IP_RECVERR` or `IPV6_RECVERR`.
pub(super) fn receive_error(fd: Fd) -> Option<libc::sock_extended_err> {
    let mut control = [0_u8; CONTROL_SPACE];
    let mut header = empty_header();
    header.msg_control = control.as_mut_ptr().cast();
    header.msg_controllen = CONTROL_SPACE as _;
    // SAFETY: the header points only to `control`, with its length.
    let status = unsafe { libc::recvmsg(fd.0, &raw mut header, libc::MSG_ERRQUEUE) };
    // The error is the only control message, since such a socket asks for no others.
    let error: *const libc::sock_extended_err = control[HEADER_LEN..].as_ptr().cast();
    // SAFETY: the structure is in bounds, and it is all integers.
    (status >= 0).then(|| unsafe { error.read_unaligned() })
}

pub(super) fn empty_header() -> msghdr {
    // SAFETY: integers and raw pointers may all be zero.
    unsafe { mem::zeroed() }
}

/// The destination and the control messages of a send.
pub(super) struct Envelope {
    to: Option<SockAddr>,
    control: Control,
}

impl Envelope {
    pub(super) fn of(message: &Transmit<'_>) -> Self {
        let mut control = Control {
            bytes: [0; CONTROL_SPACE],
            len: 0,
        };
        if let Some(len) = message.segment_len {
            control.push(libc::SOL_UDP, libc::UDP_SEGMENT, &len.to_ne_bytes());
        }
        // The interface index stays 0 in both families, so that the routing table chooses the way
        // back.
        let mut info = [0; 20];
        match message.from {
            Some(IpAddr::V4(from)) => {
                info[4..8].copy_from_slice(&from.octets());
                control.push(libc::SOL_IP, libc::IP_PKTINFO, &info[..12]);
            }
            Some(IpAddr::V6(from)) => {
                info[..16].copy_from_slice(&from.octets());
                control.push(libc::SOL_IPV6, libc::IPV6_PKTINFO, &info);
            }
            None => {}
        }
        let to = message.to.map(SockAddr::from);
        Self { to, control }
    }

    /// Returns the arguments for `sendto`, unless a control message calls for the slower `sendmsg`.
    pub(super) fn only_name(&self) -> Option<(*const libc::sockaddr, libc::socklen_t)> {
        (self.control.len == 0).then(|| self.name())
    }

    /// Returns a header that points to this envelope and to `count` parts.
    pub(super) fn header(&self, parts: *const libc::iovec, count: usize) -> msghdr {
        let (name, name_len) = self.name();
        let mut header = empty_header();
        header.msg_name = name.cast_mut().cast();
        header.msg_namelen = name_len;
        header.msg_iov = parts.cast_mut();
        header.msg_iovlen = count as _;
        header.msg_control = self.control.bytes.as_ptr().cast_mut().cast();
        header.msg_controllen = self.control.len as _;
        header
    }

    fn name(&self) -> (*const libc::sockaddr, libc::socklen_t) {
        let to = self.to.as_ref();
        to.map_or((ptr::null(), 0), |to| (to.as_ptr().cast(), to.len()))
    }
}

/// Control messages to send.
struct Control {
    bytes: [u8; CONTROL_SPACE],
    len: usize,
}

impl Control {
    fn push(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let len = HEADER_LEN + data.len();
        let space = &mut self.bytes[self.len..][..len];
        space[HEADER_LEN..].copy_from_slice(data);
        // SAFETY: integers may all be zero.
        let mut header: cmsghdr = unsafe { mem::zeroed() };
        header.cmsg_len = len as _;
        header.cmsg_level = level;
        header.cmsg_type = kind;
        // SAFETY: `space` is at least a header long.
        unsafe { space.as_mut_ptr().cast::<cmsghdr>().write_unaligned(header) };
        self.len += aligned(len);
    }
}

fn aligned(len: usize) -> usize {
    len.next_multiple_of(size_of::<usize>())
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
