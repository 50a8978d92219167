//! One end of a TCP connection, and the streams that it can verify.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, SockRef, Socket, Type};

use crate::{TIMEOUT, eventually, millis, sys};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

/// The period of [`noise`]. It is prime, so no buffer's size divides it, and a lost or repeated
/// block always shows.
const PERIOD: usize = 262_139;
const CHUNK: usize = 256 * KIB;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut state = 1_u64;
    let next = |_| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 56) as u8
    };
    (0..PERIOD).map(next).collect::<Vec<_>>().repeat(2)
});

/// Up to 255 KiB of an endless, fixed, random-looking stream.
pub fn noise(position: usize, len: usize) -> &'static [u8] {
    &NOISE[position % PERIOD..][..len]
}

/// One end of a TCP connection. Each sends its own stretch of [`noise`], so a byte from another
/// connection is noticed.
pub struct Conn {
    stream: TcpStream,
    sent: AtomicUsize,
    received: AtomicUsize,
}

impl Conn {
    #[track_caller]
    pub fn open(to: SocketAddr) -> Self {
        Self::try_open(None, to).expect("cannot connect")
    }

    #[track_caller]
    pub fn open_from(from: IpAddr, to: SocketAddr) -> Self {
        Self::try_open(Some(SocketAddr::new(from, 0)), to).expect("cannot connect")
    }

    pub fn try_open(from: Option<SocketAddr>, to: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        if let Some(from) = from {
            socket.set_reuse_address(true)?;
            socket.bind(&from.into())?;
        }
        socket.set_write_timeout(Some(TIMEOUT))?;
        socket.connect(&to.into())?;
        Ok(Self::new(socket.into()))
    }

    /// Asserts that a new client is reset, without a byte. That may be before `connect` returns.
    #[track_caller]
    pub fn expect_turned_away(from: Option<SocketAddr>, to: SocketAddr) {
        match Self::try_open(from, to) {
            Ok(client) => client.expect_reset(),
            Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
        }
    }

    pub fn is_refused(to: SocketAddr) -> bool {
        Self::try_open(None, to).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    }

    pub(crate) fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        let start = fresh_position();
        Self {
            stream,
            sent: start.into(),
            received: start.into(),
        }
    }

    /// Tells each end which stream the other sends. Until then, an end expects its own, echoed.
    pub fn pair_with(&self, other: &Self) {
        self.received.store(other.sent.load(Relaxed), Relaxed);
        other.received.store(self.sent.load(Relaxed), Relaxed);
    }

    /// Makes this end's streams match those of a [`Tls`](crate::tls::Tls) at the other end.
    pub fn paired_with_tls(self) -> Self {
        self.sent.store(0, Relaxed);
        self.received.store(0, Relaxed);
        self
    }

    pub fn local(&self) -> SocketAddr {
        self.stream.local_addr().unwrap()
    }

    pub fn peer(&self) -> SocketAddr {
        self.stream.peer_addr().unwrap()
    }

    pub fn socket(&self) -> SockRef<'_> {
        SockRef::from(&self.stream)
    }

    pub fn io(&self) -> &TcpStream {
        &self.stream
    }

    #[track_caller]
    pub fn send(&self, bytes: impl AsRef<[u8]>) {
        self.io().write_all(bytes.as_ref()).expect("cannot send");
    }

    #[track_caller]
    pub fn read(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.io().read_exact(&mut bytes).expect("cannot read");
        bytes
    }

    /// Reads up to a newline, and returns what came before it.
    #[track_caller]
    pub fn read_line(&self) -> String {
        self.try_read_line().expect("cannot read a line")
    }

    pub fn try_read_line(&self) -> io::Result<String> {
        let mut line = Vec::new();
        let mut byte = [0];
        while byte != *b"\n" {
            self.io().read_exact(&mut byte)?;
            line.push(byte[0]);
        }
        Ok(String::from_utf8_lossy(&line).trim_end().to_owned())
    }

    #[track_caller]
    pub fn expect(&self, bytes: impl AsRef<[u8]>) {
        let expected = bytes.as_ref();
        assert_eq!(
            self.read(expected.len()).escape_ascii().to_string(),
            expected.escape_ascii().to_string()
        );
    }

    /// Sends the next `len` bytes of this end's stream.
    #[track_caller]
    pub fn send_stream(&self, len: usize) {
        for done in (0..len).step_by(CHUNK / 2) {
            let len = (len - done).min(CHUNK / 2);
            self.send(noise(self.sent.fetch_add(len, Relaxed), len));
        }
    }

    /// Reads and verifies the next `len` bytes of the other end's stream.
    #[track_caller]
    pub fn expect_stream(&self, len: usize) {
        let (count, end) = self.verify(len);
        assert!(count == len, "got {count} of {len} bytes, then {end:?}");
    }

    /// Sends `len` bytes while `receiver` verifies them. With an echoing backend, that is `self`.
    #[track_caller]
    pub fn stream_to(&self, receiver: &Self, len: usize) {
        if len <= KIB {
            self.send_stream(len);
            return receiver.expect_stream(len);
        }
        thread::scope(|scope| {
            scope.spawn(|| self.send_stream(len));
            receiver.expect_stream(len);
        });
    }

    /// One small round trip to an echoing backend.
    #[track_caller]
    pub fn ping(&self) {
        self.stream_to(self, 16);
    }

    /// Sends until the socket takes no more, and returns how many bytes it took.
    #[track_caller]
    pub fn fill(&self) -> usize {
        let mut total = 0;
        loop {
            total += self.offer().expect("cannot send");
            assert!(total < 1024 * MIB, "nothing holds the sender back");
            if !self.is_ready(PollFlags::OUT, millis(300)) {
                return total;
            }
        }
    }

    /// Sends as much of the stream as the socket takes at once.
    pub fn offer(&self) -> io::Result<usize> {
        let bytes = noise(self.sent.load(Relaxed), CHUNK / 2);
        match self
            .socket()
            .send_with_flags(bytes, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
        {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            result => {
                let len = result?;
                self.sent.fetch_add(len, Relaxed);
                Ok(len)
            }
        }
    }

    /// Bytes sent that the next hop has not acknowledged.
    pub fn unacknowledged(&self) -> usize {
        sys::unacknowledged(&self.stream)
    }

    /// Sends a FIN, and keeps reading.
    #[track_caller]
    pub fn finish(&self) {
        self.stream.shutdown(Shutdown::Write).unwrap();
    }

    pub fn reset(self) {
        self.socket().set_linger(Some(Duration::ZERO)).unwrap();
    }

    #[track_caller]
    pub fn expect_eof(&self) {
        assert_eq!(self.next_event(), Ok(0), "expected a clean end");
    }

    #[track_caller]
    pub fn expect_reset(&self) {
        assert_eq!(
            self.next_event(),
            Err(ErrorKind::ConnectionReset),
            "expected a reset"
        );
    }

    /// Verifies the stream up to a reset, and returns how many bytes came.
    #[track_caller]
    pub fn expect_stream_until_reset(&self) -> usize {
        let (count, end) = self.verify(usize::MAX);
        assert_eq!(end, Err(ErrorKind::ConnectionReset), "after {count} bytes");
        count
    }

    /// Verifies the stream up to its FIN, and returns how many bytes came.
    #[track_caller]
    pub fn expect_stream_to_end(&self) -> usize {
        let (count, end) = self.verify(usize::MAX);
        assert_eq!(end, Ok(0), "after {count} bytes");
        count
    }

    /// Keeps sending until that fails. An end that has read a FIN can learn of a reset in no other
    /// way.
    #[track_caller]
    pub fn expect_broken(&self) {
        eventually("sending fails", || self.offer().is_err());
    }

    /// Asserts that nothing arrives for a time: no byte, no FIN and no reset.
    #[track_caller]
    pub fn expect_silence(&self, time: Duration) {
        assert!(
            !self.is_ready(PollFlags::IN, time),
            "expected silence, got {:?}",
            self.next_event()
        );
    }

    fn is_ready(&self, flags: PollFlags, within: Duration) -> bool {
        is_ready(&self.stream, flags, within)
    }

    fn next_event(&self) -> Result<usize, ErrorKind> {
        self.io().read(&mut [0; 64]).map_err(|error| error.kind())
    }

    /// Verifies up to `len` bytes. Returns how many came, and the last read's result.
    #[track_caller]
    fn verify(&self, len: usize) -> (usize, Result<usize, ErrorKind>) {
        let mut buffer = vec![0; len.min(CHUNK / 2)];
        let mut count = 0;
        let mut last = Ok(0);
        while count < len {
            let room = buffer.len().min(len - count);
            last = self
                .io()
                .read(&mut buffer[..room])
                .map_err(|error| error.kind());
            let Ok(got @ 1..) = last else { break };
            let expected = noise(self.received.fetch_add(got, Relaxed), got);
            assert!(
                buffer[..got] == *expected,
                "wrong bytes in the {got} after byte {count}"
            );
            count += got;
        }
        (count, last)
    }
}

pub(crate) fn is_ready(socket: impl std::os::fd::AsFd, flags: PollFlags, within: Duration) -> bool {
    poll(
        &mut [PollFd::new(&socket, flags)],
        Some(&within.try_into().unwrap()),
    )
    .unwrap()
        > 0
}

pub(crate) fn fresh_position() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NEXT.fetch_add(7919, Relaxed)
}
