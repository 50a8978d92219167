//! Plain system calls, shared by both engines.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::time::Duration;
use std::{io, mem};

use libc::c_int;
use rustix::net::{self, SendFlags, Shutdown, SocketFlags, sockopt};
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};
use socket2::{Domain, SockFilter, SockRef, Socket, TcpKeepalive, Type};

use super::{
    Errno, Fd, KeepaliveConfig, Pipe, Result, SendQueueInfo, Source, Syscalls, Transmit, message,
};
use crate::Protocol;
use crate::listen::canonical;

/// Without CAP_NET_ADMIN the kernel lowers these to net.core.rmem_max and wmem_max.
const UDP_LISTENER_BUFFER: c_int = 8 << 20;
const UDP_FLOW_BUFFER: c_int = 1 << 20;

/// The sizes to try; an unprivileged user has a budget for all of their pipes.
const PIPE_SIZES: [usize; 3] = [1 << 20, 256 << 10, 64 << 10];

/// The descriptor table is grown to this at start: 8 bytes of kernel memory each.
const PREALLOCATED_DESCRIPTORS: u64 = 1 << 17;

/// The kernel gives a UDP listener smaller buffers than we ask for.
#[derive(Debug, thiserror::Error)]
#[error(
    "UDP listeners get {} KiB to receive and {} KiB to send, not the {} KiB that we ask for, so \
     bursts may be dropped",
    receive >> 10,
    send >> 10,
    UDP_LISTENER_BUFFER >> 10
)]
pub struct SmallBuffers {
    receive: usize,
    send: usize,
}

impl SmallBuffers {
    /// Asks as a listener does, and returns what the kernel gave if that is less.
    pub fn detect() -> Option<Self> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
        size_buffers(&socket, UDP_LISTENER_BUFFER);
        // The kernel reports twice what it granted, to allow for its own overhead.
        let receive = socket.recv_buffer_size().ok()? / 2;
        let send = socket.send_buffer_size().ok()? / 2;
        (receive.min(send) < UDP_LISTENER_BUFFER as usize).then_some(Self { receive, send })
    }

    pub fn advice(&self) -> String {
        let size = UDP_LISTENER_BUFFER;
        format!("sysctl -w net.core.rmem_max={size} net.core.wmem_max={size}")
    }
}

/// The real kernel.
pub(crate) struct Kernel;

impl Syscalls for Kernel {
    fn dial(&mut self, protocol: Protocol, from: Source, to: SocketAddr) -> Result<Fd> {
        let kind = match protocol {
            Protocol::Tcp => Type::STREAM,
            Protocol::Udp => Type::DGRAM,
        };
        let socket =
            Socket::new(Domain::for_address(to), kind.nonblocking(), None).map_err(errno)?;
        match protocol {
            Protocol::Tcp => {
                sockopt::set_tcp_nodelay(&socket, true)?;
                // The handshake's last ACK then rides on the client's first bytes.
                sockopt::set_tcp_quickack(&socket, false)?;
            }
            Protocol::Udp => {
                size_buffers(&socket, UDP_FLOW_BUFFER);
                // Otherwise we would hear of a closed port, but not of a dead host.
                match to {
                    SocketAddr::V4(_) => set_option(&socket, libc::SOL_IP, libc::IP_RECVERR, 1)?,
                    SocketAddr::V6(_) => {
                        set_option(&socket, libc::SOL_IPV6, libc::IPV6_RECVERR, 1)?
                    }
                }
            }
        }
        if from.mark != 0 {
            socket.set_mark(from.mark).map_err(errno)?;
        }
        if from.transparent {
            // Serves both families.
            socket.set_ip_transparent_v4(true).map_err(errno)?;
        }
        if let Some(from) = from.address {
            // Left to `connect`, one port can serve once for each backend.
            set_option(&socket, libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
            net::bind(&socket, &from).map_err(no_address_is_no_route)?;
        }
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(Fd(socket.into_raw_fd())),
            // Only for TCP does it mean that the ports have run out.
            Err(error) if protocol == Protocol::Udp => Err(no_address_is_no_route(error)),
            Err(error) => Err(error),
        }
    }

    fn accept_now(&mut self, listener: Fd) -> Result<(Fd, SocketAddr)> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let (socket, peer) = net::acceptfrom_with(listener, flags)?;
        let peer = SocketAddr::try_from(peer.ok_or(Errno::CONNABORTED)?)?;
        Ok((Fd(socket.into_raw_fd()), canonical(peer)))
    }

    fn local_address(&mut self, fd: Fd) -> Result<SocketAddr> {
        Ok(canonical(net::getsockname(fd)?.try_into()?))
    }

    fn take_error(&mut self, fd: Fd) -> Result<()> {
        sockopt::socket_error(fd)?
    }

    fn quickack(&mut self, fd: Fd) {
        let _ = sockopt::set_tcp_quickack(fd, true);
    }

    fn enable_keepalive(&mut self, fd: Fd, config: KeepaliveConfig) {
        let keepalive = TcpKeepalive::new()
            .with_time(config.quiet)
            .with_interval(config.interval)
            .with_retries(KeepaliveConfig::COUNT.into());
        let _ = SockRef::from(&fd).set_tcp_keepalive(&keepalive);
    }

    fn send_queue(&mut self, fd: Fd) -> SendQueueInfo {
        const TCP_CLOSE: u8 = 7;
        // SAFETY: `tcp_info` is all integers.
        let info: libc::tcp_info = unsafe { get_option(fd, libc::SOL_TCP, libc::TCP_INFO) };
        SendQueueInfo {
            pending: send_queue_len(fd) > 0 && info.tcpi_state != TCP_CLOSE,
            since_last_sent: Duration::from_millis(info.tcpi_last_data_sent.into()),
            unanswered_for: match info.tcpi_retransmits.max(info.tcpi_probes) {
                ..KeepaliveConfig::COUNT => Duration::ZERO,
                _ => Duration::from_millis(info.tcpi_last_ack_recv.into()),
            },
        }
    }

    fn has_unacknowledged(&mut self, fd: Fd) -> bool {
        send_queue_len(fd) > 0 && self.send_queue(fd).pending
    }

    fn is_local(&mut self, mut address: SocketAddr) -> bool {
        address.set_port(0);
        let Ok(socket) = Socket::new(Domain::for_address(address), Type::DGRAM, None) else {
            return true;
        };
        // With `ip_nonlocal_bind` any address binds, but IPv4 then finds no route from it.
        let result = net::bind(&socket, &address).and_then(|()| net::connect(&socket, &address));
        !matches!(
            result,
            Err(Errno::ADDRNOTAVAIL | Errno::NETUNREACH | Errno::INVAL | Errno::NODEV)
        )
    }

    fn write(&mut self, fd: Fd, bytes: &[u8], fin_follows: bool) -> Result<usize> {
        let more = if fin_follows {
            SendFlags::MORE
        } else {
            SendFlags::empty()
        };
        net::send(fd, bytes, SendFlags::NOSIGNAL | more)
    }

    fn send_fin(&mut self, fd: Fd) {
        // It fails only if the connection is gone, which the next read or write will tell.
        let _ = net::shutdown(fd, Shutdown::Write);
    }

    fn reset_on_close(&mut self, fd: Fd) {
        let _ = sockopt::set_socket_linger(fd, Some(Duration::ZERO));
    }

    fn open_pipe(&mut self) -> Result<Pipe> {
        let (read, write) = pipe::pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC)?;
        let resized = |&size: &usize| pipe::fcntl_setpipe_size(&write, size).is_ok();
        if !PIPE_SIZES.iter().any(resized) {
            return Err(Errno::NOMEM);
        }
        Ok(Pipe {
            read: Fd(read.into_raw_fd()),
            write: Fd(write.into_raw_fd()),
        })
    }

    fn close_pipe(&mut self, pipe: Pipe) {
        close(pipe.read);
        close(pipe.write);
    }

    fn splice_in(&mut self, from: Fd, pipe: &Pipe, limit: usize) -> Result<usize> {
        pipe::splice(from, None, pipe.write, None, limit, SpliceFlags::NONBLOCK)
    }

    fn splice_out(&mut self, pipe: &Pipe, to: Fd, len: usize) -> Result<usize> {
        pipe::splice(pipe.read, None, to, None, len, SpliceFlags::NONBLOCK)
    }

    fn read_pipe(&mut self, pipe: &Pipe, bytes: &mut [u8]) {
        let read = rustix::io::read(pipe.read, &mut *bytes);
        assert_eq!(read, Ok(bytes.len()), "a pipe lost bytes that we put in it");
    }

    fn send_datagrams(&mut self, fd: Fd, transmit: &Transmit<'_>) -> Result<()> {
        message::send(fd, transmit)
    }

    fn send_on_new_socket(
        &mut self,
        listener: Fd,
        port: u16,
        transmit: &Transmit<'_>,
    ) -> Result<()> {
        // The socket must receive nothing, so it binds an address that no packet is sent to: the
        // dummy of RFC 7600, or one in the discard prefix of RFC 6666. The message names the source.
        let (nowhere, level, report_errors) = match transmit.from.ok_or(Errno::INVAL)? {
            IpAddr::V4(_) => (IpAddr::from([192, 0, 0, 8]), libc::SOL_IP, libc::IP_RECVERR),
            IpAddr::V6(_) => {
                let discard = IpAddr::from([0x100, 0, 0, 0, 0, 0, 0, 1]);
                (discard, libc::SOL_IPV6, libc::IPV6_RECVERR)
            }
        };
        let nowhere = SocketAddr::new(nowhere, port);
        let kind = Type::DGRAM.nonblocking();
        let socket = Socket::new(Domain::for_address(nowhere), kind, None).map_err(errno)?;
        socket.set_freebind_v4(true).map_err(errno)?;
        socket.set_reuse_port(true).map_err(errno)?;
        // Without this, a drop by the device's queue would look like success.
        set_option(&socket, level, report_errors, 1)?;
        if let Ok(mark @ 1..) = SockRef::from(&listener).mark() {
            socket.set_mark(mark).map_err(errno)?;
        }
        net::bind(&socket, &nowhere)?;
        message::send(Fd(socket.as_raw_fd()), transmit)
    }

    fn clear_errors(&mut self, fd: Fd) -> bool {
        let errors = std::iter::from_fn(|| message::receive_error(fd));
        let about_one_datagram = errors.map(|error| is_about_one_datagram(&error));
        about_one_datagram.reduce(|all, next| all && next) == Some(true)
    }

    fn enable_gro(&mut self, fd: Fd) {
        let _ = set_option(&fd, libc::SOL_UDP, libc::UDP_GRO, 1);
    }

    fn datagrams_dropped(&mut self, fd: Fd) -> u32 {
        // SAFETY: an array of integers.
        let info: [u32; 9] = unsafe { get_option(fd, libc::SOL_SOCKET, libc::SO_MEMINFO) };
        info[libc::SK_MEMINFO_DROPS as usize]
    }

    fn shutdown_shared(&mut self, fd: Fd, with_reset: bool) {
        match with_reset {
            true => drop(net::connect_unspec(fd)),
            false => self.send_fin(fd),
        }
    }

    fn release_port(&mut self, fd: Fd) {
        let _ = net::connect_unspec(fd);
    }

    fn cpu_time(&mut self) -> Duration {
        clock_gettime(ClockId::ThreadCPUTime)
            .try_into()
            .unwrap_or_default()
    }

    fn clear_wake(&mut self, fd: Fd) {
        let _ = rustix::io::read(fd, &mut [0; 8]);
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: an `Fd` is used only until its owner closes it, which the simulator checks.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

pub(super) fn close(fd: Fd) {
    // SAFETY: the caller owns the descriptor, and does not use it again.
    unsafe { rustix::io::close(fd.0) };
}

/// Does now what would otherwise stall the workers later.
pub(crate) fn prepare_process() {
    // Each doubling of the descriptor table stops a threaded process for milliseconds.
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let last = limit.min(PREALLOCATED_DESCRIPTORS).saturating_sub(1);
    if let Ok((read, _)) = pipe::pipe_with(PipeFlags::CLOEXEC) {
        let _ = rustix::io::fcntl_dupfd_cloexec(read, last as _);
    }
    // Left alone, glibc raises this as it goes, and then keeps what a burst took.
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointers are involved.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 * 1024)
    };
}

/// For a descriptor that its worker has given up, in place of closing it.
pub(crate) fn own(fd: Fd) -> OwnedFd {
    // SAFETY: it is open, and the worker that owned it has forgotten it.
    unsafe { OwnedFd::from_raw_fd(fd.0) }
}

/// Hands freed heap pages back to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointers are involved.
    unsafe {
        libc::malloc_trim(0)
    };
}

pub(crate) fn prepare_udp_listener(socket: &Socket, local: SocketAddr) -> io::Result<()> {
    size_buffers(socket, UDP_LISTENER_BUFFER);
    Kernel.enable_gro(Fd(socket.as_raw_fd()));
    if local.ip().is_unspecified() {
        // A dual-stack socket needs both.
        set_option(socket, libc::SOL_IP, libc::IP_PKTINFO, 1)?;
        if local.is_ipv6() {
            set_option(socket, libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        }
    }
    Ok(())
}

/// Has each datagram come with the address and port that it was sent to.
pub(crate) fn report_destinations(socket: &Socket, local: SocketAddr) -> Result<()> {
    match local {
        SocketAddr::V4(_) => set_option(socket, libc::SOL_IP, libc::IP_RECVORIGDSTADDR, 1),
        SocketAddr::V6(_) => set_option(socket, libc::SOL_IPV6, libc::IPV6_RECVORIGDSTADDR, 1),
    }
}

/// A raw UDP socket that only sends. A UDP socket would have to bind each port that it answers
/// from, and so clash with any daemon on a wildcard address.
pub(crate) fn open_raw_reply_socket(local: IpAddr) -> io::Result<Socket> {
    let local = SocketAddr::new(local, 0);
    let (kind, protocol) = (Type::RAW.nonblocking(), socket2::Protocol::UDP);
    let socket = Socket::new(Domain::for_address(local), kind, Some(protocol))?;
    // It would get a copy of every datagram: bound, of few; with the filter, of none.
    socket.attach_filter(&[SockFilter::new(
        (libc::BPF_RET | libc::BPF_K) as u16,
        0,
        0,
        0,
    )])?;
    socket.bind(&local.into())?;
    size_buffers(&socket, UDP_LISTENER_BUFFER);
    if local.is_ipv4() {
        // It would never hear "fragmentation needed".
        set_option(
            &socket,
            libc::SOL_IP,
            libc::IP_MTU_DISCOVER,
            libc::IP_PMTUDISC_DONT,
        )?;
    }
    Ok(socket)
}

pub(super) fn last_error() -> Errno {
    errno(io::Error::last_os_error())
}

pub(super) fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// The bytes that a TCP socket has yet to send or to have acknowledged.
fn send_queue_len(fd: Fd) -> c_int {
    let mut len: c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(fd.0, libc::TIOCOUTQ, &raw mut len) };
    len
}

/// Whether an error leaves open that the next datagram arrives: one was too big, was malformed, or
/// lost a fragment.
fn is_about_one_datagram(error: &libc::sock_extended_err) -> bool {
    const ICMP_TIME_EXCEEDED: u8 = 11;
    const ICMP6_TIME_EXCEEDED: u8 = 3;
    const IN_REASSEMBLY: u8 = 1;
    matches!(error.ee_errno as c_int, libc::EMSGSIZE | libc::EPROTO)
        || matches!(
            (error.ee_origin, error.ee_type, error.ee_code),
            (libc::SO_EE_ORIGIN_ICMP, ICMP_TIME_EXCEEDED, IN_REASSEMBLY)
                | (libc::SO_EE_ORIGIN_ICMP6, ICMP6_TIME_EXCEEDED, IN_REASSEMBLY)
        )
}

fn no_address_is_no_route(error: Errno) -> Errno {
    if error == Errno::ADDRNOTAVAIL {
        Errno::NETUNREACH
    } else {
        error
    }
}

/// Makes room for bursts. The socket works without, so failures do not matter.
fn size_buffers(socket: &Socket, buffer: c_int) {
    for (forced, capped) in [
        (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
        (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
    ] {
        let _ = set_option(socket, libc::SOL_SOCKET, forced, buffer)
            .or_else(|_| set_option(socket, libc::SOL_SOCKET, capped, buffer));
    }
}

fn set_option(socket: &impl AsFd, level: c_int, name: c_int, value: c_int) -> Result<()> {
    let len = size_of::<c_int>() as _;
    // SAFETY: the pointer comes with its length, and is only read during the call.
    let status = unsafe {
        libc::setsockopt(
            socket.as_fd().as_raw_fd(),
            level,
            name,
            (&raw const value).cast(),
            len,
        )
    };
    if status < 0 {
        Err(last_error())
    } else {
        Ok(())
    }
}

/// Whatever the kernel does not fill in is zero.
///
/// # Safety
/// Any bytes must make a valid `T`.
unsafe fn get_option<T>(fd: Fd, level: c_int, name: c_int) -> T {
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, and the caller vouches for the rest.
    unsafe {
        let mut value: T = mem::zeroed();
        libc::getsockopt(fd.0, level, name, (&raw mut value).cast(), &raw mut len);
        value
    }
}
