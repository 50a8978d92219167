//! UDP clients and backends.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::net::sockopt;

use crate::tcp::{fresh_position, is_ready};
use crate::{KIB, MIB, TIMEOUT, millis, noise, skip, sys, unused};

const BUFFER: usize = 4 * MIB;

/// An unconnected UDP socket, which sees where each datagram came from. It displays as its address.
pub struct Udp {
    pub addr: SocketAddr,
    socket: UdpSocket,
}

impl Udp {
    /// Makes a backend that the test drives itself.
    pub fn backend() -> Self {
        Self::at(unused())
    }

    /// A client on this address. No two clients of a test get the same port.
    pub fn client(from: IpAddr) -> Self {
        Self::at(SocketAddr::new(from, unused().port()))
    }

    pub fn at(addr: SocketAddr) -> Self {
        let socket =
            UdpSocket::bind(addr).unwrap_or_else(|error| panic!("cannot bind {addr}: {error}"));
        sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER))
            .unwrap();
        Self { addr, socket }
    }

    /// Skips the test unless socket buffers can be large enough for a long burst.
    pub fn needs_large_buffers() {
        if sockopt::socket_recv_buffer_size(Self::backend().socket).unwrap() < BUFFER {
            skip(&format!(
                "needs large socket buffers: run as root, or set net.core.rmem_max={BUFFER}"
            ));
        }
    }

    #[track_caller]
    pub fn send(&self, to: SocketAddr, bytes: impl AsRef<[u8]>) {
        self.socket
            .send_to(bytes.as_ref(), to)
            .expect("cannot send");
    }

    /// Sends `bytes` in one call, as datagrams of `size` bytes, the way that QUIC stacks do.
    pub fn send_segmented(&self, to: SocketAddr, bytes: &[u8], size: u16) {
        sys::set_udp_segment(&self.socket, size.into());
        self.send(to, bytes);
        sys::set_udp_segment(&self.socket, 0);
    }

    #[track_caller]
    pub fn receive(&self) -> (Vec<u8>, SocketAddr) {
        self.receive_within(TIMEOUT).expect("no datagram came")
    }

    pub fn receive_within(&self, time: Duration) -> Option<(Vec<u8>, SocketAddr)> {
        is_ready(&self.socket, PollFlags::IN, time).then(|| {
            let mut buffer = vec![0; 64 * KIB];
            let (len, from) = self.socket.recv_from(&mut buffer).unwrap();
            (buffer[..len].to_vec(), from)
        })
    }

    /// Asserts what the next datagram holds, and returns its sender.
    #[track_caller]
    pub fn expect(&self, bytes: impl AsRef<[u8]>) -> SocketAddr {
        let ((got, from), expected) = (self.receive(), bytes.as_ref());
        let show = |bytes: &[u8]| {
            format!(
                "{} bytes \"{}\"",
                bytes.len(),
                bytes[..bytes.len().min(60)].escape_ascii()
            )
        };
        assert!(
            got == expected,
            "got {}, not {}",
            show(&got),
            show(expected)
        );
        from
    }

    #[track_caller]
    pub fn expect_silence(&self) {
        assert_eq!(
            self.receive_within(millis(200))
                .map(|(bytes, from)| (bytes.len(), from)),
            None
        );
    }

    /// Sends a datagram through `via`, and returns where `receiver` saw it come from.
    #[track_caller]
    pub fn reach(&self, via: SocketAddr, receiver: &Self) -> SocketAddr {
        let bytes = noise(fresh_position(), 32);
        self.send(via, bytes);
        receiver.expect(bytes)
    }

    /// One round trip to an echoing backend, whose reply must come from the address asked.
    #[track_caller]
    pub fn ping(&self, front: SocketAddr) {
        assert_eq!(self.reach(front, self), front);
    }

    /// The name of the [`UdpServer::named`] that answers.
    #[track_caller]
    pub fn ask(&self, front: SocketAddr) -> String {
        self.try_ask(front, TIMEOUT).expect("no answer came")
    }

    pub fn try_ask(&self, front: SocketAddr, within: Duration) -> Option<String> {
        self.send(front, "who?");
        self.receive_within(within)
            .map(|(name, _)| String::from_utf8(name).unwrap())
    }
}

impl Display for Udp {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.addr.fmt(out)
    }
}

/// A UDP server that answers from a thread. Dropping it closes its port. It displays as its
/// address.
pub struct UdpServer {
    pub addr: SocketAddr,
    stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl UdpServer {
    pub fn echo() -> Self {
        Self::echo_at(unused())
    }

    pub fn echo_at(addr: SocketAddr) -> Self {
        Self::serve(addr, Some)
    }

    /// Starts a server that answers each datagram with its name.
    pub fn named(name: &str) -> Self {
        Self::named_at(name, unused())
    }

    pub fn named_at(name: &str, addr: SocketAddr) -> Self {
        let name = name.as_bytes().to_vec();
        Self::serve(addr, move |_| Some(name.clone()))
    }

    pub fn serve(
        addr: SocketAddr,
        answer: impl Fn(Vec<u8>) -> Option<Vec<u8>> + Send + 'static,
    ) -> Self {
        let udp = Udp::at(addr);
        let stopped = Arc::<AtomicBool>::default();
        let stop = stopped.clone();
        let thread = thread::spawn(move || {
            while !stop.load(Relaxed) {
                if let Some((request, from)) = udp.receive_within(millis(50))
                    && let Some(reply) = answer(request)
                {
                    udp.send(from, reply);
                }
            }
        });
        Self {
            addr,
            stopped,
            thread: Some(thread),
        }
    }
}

impl Display for UdpServer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.addr.fmt(out)
    }
}

impl Drop for UdpServer {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
