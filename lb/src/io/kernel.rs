//! Plain system calls, shared by both engines.

use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use libc::c_int;
use rustix::net::{
    self, AddressFamily, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use rustix::time::{ClockId, clock_gettime};
use socket2::{SockRef, Socket, TcpKeepalive};

use super::sockopt::{errno, get_option, open_socket, set_option, size_buffers};
use super::{
    Errno, Fd, KeepaliveConfig, Pipe, Result, SendQueueInfo, Source, Syscalls, Transmit, message,
};
use crate::addr::{Protocol, canonical};

const UDP_FLOW_BUFFER: c_int = 1 << 20;

/// The pipe sizes to try. An unprivileged user has a limit on all of their pipes together.
const PIPE_SIZES: [usize; 3] = [1 << 20, 256 << 10, 64 << 10];

/// The real kernel.
pub(crate) struct Kernel;

impl Syscalls for Kernel {
    fn dial(&mut self, protocol: Protocol, from: Source<'_>, to: SocketAddr) -> Result<OwnedFd> {
        let socket = open_socket(protocol, to).map_err(errno)?;
        match protocol {
            Protocol::Tcp => {
                sockopt::set_tcp_nodelay(&socket, true)?;
                // Delay ACKs, so that the handshake's final ACK is sent with the first data.
                sockopt::set_tcp_quickack(&socket, false)?;
                if let Some(mirror) = from.mirror {
                    mirror.apply(socket.as_fd());
                }
            }
            Protocol::Udp => {
                size_buffers(&socket, UDP_FLOW_BUFFER);
                // Without `IP_RECVERR` we would hear of a closed port, but not of a dead host.
                report_errors(&socket, to)?;
            }
        }
        if from.mark != 0 {
            socket.set_mark(from.mark).map_err(errno)?;
        }
        if from.transparent {
            // `IP_TRANSPARENT` applies to IPv6 sockets too.
            socket.set_ip_transparent_v4(true).map_err(errno)?;
        }
        if let Some(from) = from.address {
            // Either option lets one TCP port be used once for each backend: `connect` then checks
            // that the pair is free. For UDP it checks nothing, so the port must be ours alone.
            if from.port() == 0 {
                set_option(&socket, libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
            } else if protocol == Protocol::Tcp {
                sockopt::set_socket_reuseaddr(&socket, true)?;
            }
            net::bind(&socket, &from).map_err(no_address_is_no_route)?;
        }
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
            // Only for TCP does `EADDRNOTAVAIL` mean that ephemeral ports have run out.
            Err(error) if protocol == Protocol::Udp => Err(no_address_is_no_route(error)),
            Err(error) => Err(error),
        }
    }

    fn dial_unix(&mut self, path: &Path) -> Result<OwnedFd> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket)
    }

    fn accept_now(&mut self, listener: Fd) -> Result<(OwnedFd, SocketAddr)> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let (socket, peer) = net::acceptfrom_with(listener, flags)?;
        let peer = SocketAddr::try_from(peer.ok_or(Errno::CONNABORTED)?)?;
        Ok((socket, canonical(peer)))
    }

    fn accept_queue_len(&mut self, listener: Fd) -> usize {
        // A listening socket reports its queue in this field.
        tcp_info(listener).tcpi_unacked as usize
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

    fn set_low_water(&mut self, fd: Fd, len: usize) {
        let _ = set_option(&fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, len as c_int);
    }

    fn send_queue(&mut self, fd: Fd) -> SendQueueInfo {
        const TCP_CLOSE: u8 = 7;
        let info = tcp_info(fd);
        // Every TCP socket has a state.
        if info.tcpi_state == 0 {
            return SendQueueInfo::DELIVERED;
        }
        // A retransmission that finds no route does not count as sent, and nor does a FIN. They
        // show as a silence that outlasts the retransmission timer, which may fire an eighth late.
        let is_unanswered = info.tcpi_last_data_sent < info.tcpi_last_ack_recv
            || info.tcpi_last_ack_recv > info.tcpi_rto / 1000 * 5 / 4;
        SendQueueInfo {
            pending: send_queue_len(fd) > 0 && info.tcpi_state != TCP_CLOSE,
            since_last_sent: Duration::from_millis(info.tcpi_last_data_sent.into()),
            since_last_ack: Duration::from_millis(info.tcpi_last_ack_recv.into()),
            // Window probes can be minutes apart, so the loss of one must not count.
            awaits_answer: info.tcpi_unacked > 0 && is_unanswered || info.tcpi_probes > 1,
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
        let Ok(socket) = open_socket(Protocol::Udp, address) else {
            return true;
        };
        // With `ip_nonlocal_bind` any address binds, but IPv4 then finds no route from it.
        let result = net::bind(&socket, &address).and_then(|()| net::connect(&socket, &address));
        !matches!(
            result,
            Err(Errno::ADDRNOTAVAIL | Errno::NETUNREACH | Errno::INVAL | Errno::NODEV)
        )
    }

    fn reserved_ports(&mut self) -> Option<Vec<RangeInclusive<u16>>> {
        // The kernel gives this list only to a first read, so the buffer must hold all of it.
        let mut list = vec![0; 64 << 10];
        let file = File::open("/proc/sys/net/ipv4/ip_local_reserved_ports");
        let len = file.and_then(|mut file| file.read(&mut list)).ok()?;
        let ranges = str::from_utf8(&list[..len]).ok()?.trim().split(',');
        let parse = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        Some(ranges.filter_map(parse).collect())
    }

    fn write(&mut self, fd: Fd, bytes: &[u8], fin_follows: bool) -> Result<usize> {
        let mut flags = SendFlags::NOSIGNAL;
        flags.set(SendFlags::MORE, fin_follows);
        net::send(fd, bytes, flags)
    }

    fn send_fin(&mut self, fd: Fd) {
        // This fails only if the connection is gone, which the next read or write will report.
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
        Ok(Pipe { read, write })
    }

    fn close_pipe(&mut self, pipe: Pipe) {
        drop(pipe);
    }

    fn splice_in(&mut self, from: Fd, pipe: &Pipe, limit: usize) -> Result<usize> {
        pipe::splice(from, None, &pipe.write, None, limit, SpliceFlags::NONBLOCK)
    }

    fn splice_out(&mut self, pipe: &Pipe, to: Fd, len: usize) -> Result<usize> {
        pipe::splice(&pipe.read, None, to, None, len, SpliceFlags::NONBLOCK)
    }

    fn read_pipe(&mut self, pipe: &Pipe, bytes: &mut [u8]) {
        let read = rustix::io::read(&pipe.read, &mut *bytes);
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
        // dummy of RFC 7600, or one in the discard prefix of RFC 6666. The message names the
        // source.
        let nowhere = match transmit.from.ok_or(Errno::INVAL)? {
            IpAddr::V4(_) => IpAddr::from([192, 0, 0, 8]),
            IpAddr::V6(_) => IpAddr::from([0x100, 0, 0, 0, 0, 0, 0, 1]),
        };
        let nowhere = SocketAddr::new(nowhere, port);
        let socket = open_socket(Protocol::Udp, nowhere).map_err(errno)?;
        socket.set_freebind_v4(true).map_err(errno)?;
        socket.set_reuse_port(true).map_err(errno)?;
        // Without this, a drop by the device's queue would look like success.
        report_errors(&socket, nowhere)?;
        if let Ok(mark @ 1..) = SockRef::from(&listener).mark() {
            socket.set_mark(mark).map_err(errno)?;
        }
        net::bind(&socket, &nowhere)?;
        message::send(Fd::of(&socket), transmit)
    }

    fn clear_errors(&mut self, fd: Fd) -> bool {
        let errors = std::iter::from_fn(|| message::receive_error(fd));
        let about_one_datagram = errors.map(|error| is_about_one_datagram(&error));
        about_one_datagram.reduce(|all, next| all && next) == Some(true)
    }

    fn enable_gro(&mut self, fd: Fd) {
        let _ = set_option(&fd, libc::SOL_UDP, libc::UDP_GRO, 1);
    }

    #[expect(unsafe_code)]
    fn datagrams_dropped(&mut self, fd: Fd) -> u32 {
        // SAFETY: an array of integers.
        let info: [u32; 9] = unsafe { get_option(fd, libc::SOL_SOCKET, libc::SO_MEMINFO) };
        info[libc::SK_MEMINFO_DROPS as usize]
    }

    fn shutdown_shared(&mut self, fd: Fd, with_reset: bool) {
        if !with_reset {
            return self.send_fin(fd);
        }
        // A Unix socket has no reset.
        let _ = net::connect_unspec(fd).or_else(|_| net::shutdown(fd, Shutdown::Both));
    }

    fn release_port(&mut self, fd: Fd) {
        let _ = net::connect_unspec(fd);
    }

    fn cpu_time(&mut self) -> Duration {
        Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
    }

    fn clear_wake(&mut self, fd: Fd) {
        let _ = rustix::io::read(fd, &mut [0; 8]);
    }
}

#[expect(unsafe_code)]
fn tcp_info(fd: Fd) -> libc::tcp_info {
    // SAFETY: `tcp_info` is all integers.
    unsafe { get_option(fd, libc::SOL_TCP, libc::TCP_INFO) }
}

/// The bytes that a TCP socket has yet to send or to have acknowledged.
#[expect(unsafe_code)]
fn send_queue_len(fd: Fd) -> c_int {
    let mut len: c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(fd.0, libc::TIOCOUTQ, &raw mut len) };
    len
}

/// Whether an error concerns one datagram and not the peer: the datagram was too big, was
/// malformed, or lost a fragment.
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

/// Sets `IP_RECVERR` or `IPV6_RECVERR`, for the family of `address`.
fn report_errors(socket: &Socket, address: SocketAddr) -> Result<()> {
    match address {
        SocketAddr::V4(_) => set_option(socket, libc::SOL_IP, libc::IP_RECVERR, 1),
        SocketAddr::V6(_) => set_option(socket, libc::SOL_IPV6, libc::IPV6_RECVERR, 1),
    }
}

fn no_address_is_no_route(error: Errno) -> Errno {
    match error {
        Errno::ADDRNOTAVAIL => Errno::NETUNREACH,
        other => other,
    }
}
