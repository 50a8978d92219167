//! The two calls that read a host's filters, and that no crate wraps.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::IpVersion;

/// Gets a socket option of legacy iptables. `buffer` holds the request, and then the answer.
pub(super) fn iptables_option(version: IpVersion, name: i32, buffer: &mut [u8]) -> io::Result<()> {
    let family = version.pick(AddressFamily::INET, AddressFamily::INET6);
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let level = version.pick(libc::IPPROTO_IP, libc::IPPROTO_IPV6);
    let mut len = buffer.len() as libc::socklen_t;
    let value = buffer.as_mut_ptr().cast();
    // SAFETY: the kernel reads and writes at most `len` bytes of `buffer`, during the call only.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value, &mut len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether a BPF program is attached to a device's tcx hooks. The answer is no if the kernel is
/// older than 6.6, or if a seccomp filter refuses `bpf`.
pub(super) fn has_tcx_program(device: u32) -> bool {
    const BPF_PROG_QUERY: libc::c_long = 16;
    const BPF_TCX_INGRESS: u32 = 46;
    const BPF_TCX_EGRESS: u32 = 47;
    const COUNT: usize = 6;
    [BPF_TCX_INGRESS, BPF_TCX_EGRESS].into_iter().any(|hook| {
        // This is the `query` member of `union bpf_attr`.
        let mut query = [0u32; 16];
        query[..2].copy_from_slice(&[device, hook]);
        let len = size_of_val(&query);
        // SAFETY: the kernel writes only into `query`, since all the pointers in it are null.
        let status = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_QUERY, &raw mut query, len) };
        status == 0 && query[COUNT] > 0
    })
}
