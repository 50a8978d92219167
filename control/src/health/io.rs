//! What every kind of probe shares: its error, and bounded reads of a backend's reply.

use std::io;
use std::time::Duration;

use ringway_config::schema::Check;
use ringway_lb::tls::explain;
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::excerpt::excerpt;

/// The most that is read while waiting for one answer.
pub(super) const MAX_ANSWER_BYTES: usize = 64 << 10;

/// Why a probe did not pass.
#[derive(Debug, thiserror::Error)]
pub(super) enum ProbeError {
    /// We lack ports, descriptors or memory, which says nothing about the backend.
    #[error("cannot probe: this host is short of {0}: {1}")]
    Shortage(&'static str, io::Error),
    /// This host is not set up to reach the backend, so clients could not reach it either.
    #[error("cannot probe: {0}")]
    Local(io::Error),
    /// The backend failed the probe, for this reason.
    #[error("{0}")]
    Backend(String),
}

impl From<io::Error> for ProbeError {
    fn from(error: io::Error) -> Self {
        if let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref()) {
            return Self::Backend(format!("TLS: {}", explain(cause)));
        }
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE) => Self::Shortage("descriptors", error),
            Some(Errno::NOMEM | Errno::NOBUFS) => Self::Shortage("memory or buffers", error),
            Some(Errno::NOSPC) => Self::Shortage("epoll watches", error),
            // With no port left, `bind` fails with `EADDRINUSE` and a UDP `connect` with `EAGAIN`.
            Some(Errno::ADDRINUSE | Errno::AGAIN) => Self::Shortage("ports", error),
            Some(Errno::ADDRNOTAVAIL) => Self::Local(error),
            Some(_) => Self::Backend(error.kind().to_string()),
            None => Self::Backend(error.to_string()),
        }
    }
}

impl ProbeError {
    /// Adds the start of what the backend has sent, if anything.
    pub(super) fn with_reply(self, check: &Check, reply: &[u8]) -> Self {
        match (self, excerpt(check, reply)) {
            (Self::Backend(reason), Some(text)) => {
                Self::Backend(format!("{reason}; the reply starts {text}"))
            }
            (failure, _) => failure,
        }
    }
}

/// A stream to a server, read by lines or by lengths. It reads [`MAX_ANSWER_BYTES`] at most in all.
pub(super) struct Dialogue<'a, S> {
    pub(super) check: &'a Check,
    stream: &'a mut S,
    received: Vec<u8>,
    /// How much of `received` has been returned.
    taken: usize,
}

/// The bound on the stream of a [`Dialogue`].
pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

/// A TCP connection or a Unix one.
pub(super) type Connection = Box<dyn Stream + Send>;

impl<'a, S: Stream> Dialogue<'a, S> {
    pub(super) fn new(check: &'a Check, stream: &'a mut S) -> Self {
        Self {
            check,
            stream,
            received: Vec::new(),
            taken: 0,
        }
    }

    pub(super) async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    /// Reads a line, and returns it without its end.
    pub(super) async fn line(&mut self) -> Result<Vec<u8>, ProbeError> {
        loop {
            if let Some(len) = end_of(b"\n", self.unread()) {
                return Ok(self.take(len).await?.trim_ascii_end().to_vec());
            }
            self.fill().await?;
        }
    }

    /// Waits for `N` bytes, and leaves them unread.
    pub(super) async fn peek<const N: usize>(&mut self) -> Result<[u8; N], ProbeError> {
        loop {
            if let Some(bytes) = self.unread().first_chunk() {
                return Ok(*bytes);
            }
            self.fill().await?;
        }
    }

    pub(super) async fn take(&mut self, len: usize) -> Result<Vec<u8>, ProbeError> {
        while self.unread().len() < len {
            self.fill().await?;
        }
        let bytes = self.unread()[..len].to_vec();
        self.taken += len;
        Ok(bytes)
    }

    pub(super) fn unread(&self) -> &[u8] {
        &self.received[self.taken..]
    }

    /// Makes a failure that quotes the start of `reply`.
    pub(super) fn failure(&self, reason: impl Into<String>, reply: &[u8]) -> ProbeError {
        ProbeError::Backend(reason.into()).with_reply(self.check, reply)
    }

    async fn fill(&mut self) -> Result<(), ProbeError> {
        if read_more(self.stream, &mut self.received).await? {
            return Ok(());
        }
        let reason = match self.received.len() {
            0 => "closed without an answer",
            MAX_ANSWER_BYTES.. => "the answer is over 64 KiB",
            _ => "closed before its answer was complete",
        };
        Err(self.failure(reason, self.unread()))
    }
}

/// Describes a reply of `len` bytes that lacks the expected text, as opposed to no reply at all.
pub(super) fn missing_text(len: usize, awaited: &str) -> String {
    format!("got {len} bytes without {awaited}")
}

/// Appends to `received`. Returns false at the end of the stream, or at [`MAX_ANSWER_BYTES`].
pub(super) async fn read_more(
    stream: &mut (impl AsyncRead + Unpin),
    received: &mut Vec<u8>,
) -> io::Result<bool> {
    let room = MAX_ANSWER_BYTES.saturating_sub(received.len());
    received.reserve(room.min(2048));
    match stream.take(room as u64).read_buf(received).await {
        // Many TLS servers close without close_notify.
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        read => Ok(read? > 0),
    }
}

/// The offset just past the first `needle` in `haystack`.
pub(super) fn end_of(needle: &[u8], haystack: &[u8]) -> Option<usize> {
    memchr::memmem::find(haystack, needle).map(|start| start + needle.len())
}

/// Shuts down our side and reads on for a moment. Closing with unread bytes would send a reset,
/// which backends log.
pub(super) async fn close_gracefully(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    let finish = async {
        stream.shutdown().await?;
        let mut rest = Vec::new();
        while read_more(stream, &mut rest).await? {}
        io::Result::Ok(())
    };
    let _ = timeout(Duration::from_millis(20), finish).await;
}

/// Waits for a datagram, or for an ICMP error on the socket.
pub(super) async fn receive(socket: &UdpSocket) -> Result<Vec<u8>, ProbeError> {
    loop {
        socket.ready(Interest::READABLE | Interest::ERROR).await?;
        if let Some(error) = socket.take_error()? {
            return Err(error.into());
        }
        let mut datagram = Vec::with_capacity(MAX_ANSWER_BYTES);
        match socket.try_recv_buf(&mut datagram) {
            Ok(_) => return Ok(datagram),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::task::yield_now().await
            }
            Err(error) => return Err(error.into()),
        }
    }
}
