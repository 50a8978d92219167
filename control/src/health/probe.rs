//! One probe of one backend.

use std::hash::{Hash, Hasher};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::certs::{Client, Loaded};
use ringway_config::schema::{Check, Kind};
use ringway_lb::Protocol;
use ringway_lb::proxy_header::{Addresses, Tlvs, Version, encode, encode_local};
use ringway_lb::tls::explain;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::time::{Instant, timeout, timeout_at};

use super::excerpt::excerpt;
use super::{http, sys, tls};
use crate::dns::has_route;

/// The most that is read while waiting for one answer.
pub(super) const MAX_ANSWER_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Probe {
    pub(crate) check: Arc<Check>,
    pub(crate) address: SocketAddr,
    /// The DNS name that led to `address`.
    pub(crate) name: Option<Arc<str>>,
    /// With port 0.
    pub(crate) source: Option<SocketAddr>,
    /// That of the traffic, or a full conntrack table would fail a backend that still serves.
    pub(crate) mark: u32,
    pub(crate) header: Option<Version>,
    pub(crate) tls: Option<Loaded<Client>>,
    /// The pool's, for a probe that speaks its TLS.
    pub(crate) server_name: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ProbeError {
    /// We lack ports, descriptors or memory, which says nothing about the backend.
    #[error("cannot probe: this host is short of {0}: {1}")]
    Shortage(&'static str, io::Error),
    /// This host is not set up to reach the backend, so clients could not reach it either.
    #[error("cannot probe: {0}")]
    Local(io::Error),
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
            // With no port left, `bind` gives the first and a UDP `connect` the second.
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

/// Probes that differ only in what the check knows of its pool's traffic hash alike.
impl Hash for Probe {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let check = &*self.check;
        (
            self.address,
            &self.name,
            self.source,
            self.mark,
            &self.server_name,
        )
            .hash(state);
        (
            check.kind,
            check.interval,
            check.timeout,
            check.rise,
            check.fall,
        )
            .hash(state);
        (&check.method, &check.path, &check.host.0, &check.status).hash(state);
        (&check.expect, &check.steps, &check.ca).hash(state);
        self.tls.as_deref().map(std::ptr::from_ref).hash(state);
    }
}

impl Probe {
    pub(super) async fn run(&self) -> Result<(), ProbeError> {
        let deadline = Deadline {
            at: Instant::now() + self.check.timeout,
            timeout: self.check.timeout,
        };
        if self.check.kind == Kind::Udp {
            return self.over_udp(deadline).await;
        }
        let mut stream = deadline.limit("the connection", self.connect()).await?;
        let host = self.host();
        let Some(client) = &self.tls else {
            return self.exchange(deadline, &host, &mut stream).await;
        };
        let handshake = tls::connect(client, &host, stream);
        let mut session = deadline.limit("the TLS handshake", handshake).await?;
        if !self.awaits_reply() && session.may_yet_be_refused() {
            self.over_tcp(deadline, &mut session.stream).await?;
            let has_sent = !self.check.steps.is_empty();
            return session.confirm(deadline.at, has_sent).await;
        }
        self.exchange(deadline, &host, &mut session.stream).await
    }

    fn awaits_reply(&self) -> bool {
        let mut steps = self.check.steps.iter();
        self.check.kind != Kind::Tcp || steps.any(|step| !step.expect.is_empty())
    }

    async fn exchange(
        &self,
        deadline: Deadline,
        host: &str,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<(), ProbeError> {
        if self.check.kind != Kind::Tcp {
            return self.over_http(deadline, host, stream).await;
        }
        self.over_tcp(deadline, stream).await?;
        if !self.check.steps.is_empty() || self.tls.is_some() {
            close_gracefully(stream).await;
        }
        Ok(())
    }

    fn host(&self) -> String {
        match (
            self.check.host.0.as_ref().or(self.server_name.as_ref()),
            &self.name,
        ) {
            (Some(host), _) => host.clone(),
            (None, Some(name)) => format!("{}:{}", name.trim_end_matches('.'), self.address.port()),
            // Without the zone, which means nothing to the backend.
            (None, None) => SocketAddr::new(self.address.ip(), self.address.port()).to_string(),
        }
    }

    fn socket(&self, kind: Type) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(self.address), kind.nonblocking(), None)?;
        if self.mark != 0 {
            socket.set_mark(self.mark)?;
        }
        if let Some(source) = self.source {
            sys::defer_port_choice(&socket)?;
            socket.bind(&source.into())?;
        }
        Ok(socket)
    }

    async fn connect(&self) -> Result<TcpStream, ProbeError> {
        let socket = TcpSocket::from_std_stream(self.socket(Type::STREAM)?.into());
        let mut stream = socket.connect(self.address).await.map_err(|error| {
            // The same error means that this host has no address to send from.
            if error.kind() == io::ErrorKind::AddrNotAvailable
                && (self.source.is_some() || has_route(self.address))
            {
                return ProbeError::Shortage("ports", error);
            }
            error.into()
        })?;
        stream.set_nodelay(true)?;
        let addresses = Addresses {
            source: stream.local_addr()?,
            destination: self.address,
        };
        self.reject_self_connection(addresses.source)?;
        let header = match self.header {
            None => return Ok(stream),
            Some(Version::V2) => encode_local(Version::V2),
            // Version 1 has no LOCAL, and not every server takes UNKNOWN.
            Some(Version::V1) => encode(Version::V1, Protocol::Tcp, addresses, &Tlvs::default()),
        };
        stream.write_all(&header).await?;
        Ok(stream)
    }

    /// A dead local port in the ephemeral range is now and then reached by its own probe.
    fn reject_self_connection(&self, source: SocketAddr) -> io::Result<()> {
        if source == self.address {
            return Err(Errno::CONNREFUSED.into());
        }
        Ok(())
    }

    async fn over_http(
        &self,
        deadline: Deadline,
        host: &str,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<(), ProbeError> {
        let mut answer = Vec::new();
        let exchange = http::exchange(&self.check, host, stream, &mut answer);
        let result = deadline.run(exchange).await.unwrap_or_else(|| {
            Err(match http::verdict_if_cut_short(&self.check, &answer) {
                Some(mismatch) => deadline
                    .timed_out_with(&mismatch.reason)
                    .with_reply(&self.check, &mismatch.reply),
                None => deadline
                    .timed_out_waiting_for("the HTTP answer")
                    .with_reply(&self.check, http::first_line(&answer)),
            })
        });
        close_gracefully(stream).await;
        result
    }

    async fn over_tcp(
        &self,
        deadline: Deadline,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<(), ProbeError> {
        let mut received = Vec::new();
        for (step, number) in self.check.steps.iter().zip(1..) {
            let awaited = format!("the text that step {number} expects");
            let exchange = async {
                stream.write_all(&step.send).await?;
                loop {
                    if let Some(end) = step.end_of_match(&received) {
                        received.drain(..end);
                        return Ok(());
                    }
                    if !read_more(stream, &mut received).await? {
                        return Err(ProbeError::Backend(match received.len() {
                            0 => format!("the answer ended without {awaited}"),
                            len => missing_text(len, &awaited),
                        }));
                    }
                }
            };
            let result = deadline.run(exchange).await.unwrap_or_else(|| {
                Err(match received.len() {
                    0 => deadline.timed_out_waiting_for(&awaited),
                    len => deadline.timed_out_with(&missing_text(len, &awaited)),
                })
            });
            result.map_err(|failure| failure.with_reply(&self.check, &received))?;
        }
        Ok(())
    }

    async fn over_udp(&self, deadline: Deadline) -> Result<(), ProbeError> {
        let socket = UdpSocket::from_std(self.socket(Type::DGRAM)?.into())?;
        socket.connect(self.address).await?;
        self.reject_self_connection(socket.local_addr()?)?;
        let header = &self.header.map(encode_local).unwrap_or_default()[..];
        if self.check.steps.is_empty() {
            socket.send(header).await?;
        }
        for (step, number) in self.check.steps.iter().zip(1..) {
            if !step.send.is_empty() {
                socket.send(&[header, &step.send].concat()).await?;
            }
            if step.expect.is_empty() {
                continue;
            }
            let awaited = format!("the text that step {number} expects");
            let answer = deadline.limit(&awaited, receive(&socket)).await?;
            if step.end_of_match(&answer).is_none() {
                let failure = ProbeError::Backend(missing_text(answer.len(), &awaited));
                return Err(failure.with_reply(&self.check, &answer));
            }
        }
        if self
            .check
            .steps
            .last()
            .is_some_and(|step| !step.expect.is_empty())
        {
            return Ok(());
        }
        // No answer is owed, so only an ICMP error can fail the probe.
        timeout(deadline.timeout / 2, receive(&socket))
            .await
            .map_or(Ok(()), |answer| answer.map(drop))
    }
}

/// The time left of a probe's timeout.
#[derive(Clone, Copy)]
struct Deadline {
    at: Instant,
    timeout: Duration,
}

impl Deadline {
    async fn limit<T>(
        self,
        awaited: &str,
        work: impl Future<Output = Result<T, ProbeError>>,
    ) -> Result<T, ProbeError> {
        let result = self.run(work).await;
        result.unwrap_or_else(|| Err(self.timed_out_waiting_for(awaited)))
    }

    /// `None` if the time runs out.
    async fn run<T>(self, work: impl Future<Output = T>) -> Option<T> {
        timeout_at(self.at, work).await.ok()
    }

    fn timed_out_waiting_for(self, awaited: &str) -> ProbeError {
        ProbeError::Backend(format!(
            "timed out after {:?} waiting for {awaited}",
            self.timeout
        ))
    }

    fn timed_out_with(self, reason: &str) -> ProbeError {
        ProbeError::Backend(format!("{reason}, and timed out after {:?}", self.timeout))
    }
}

/// Tells a backend that gives the wrong answer from one that gives none.
pub(super) fn missing_text(len: usize, awaited: &str) -> String {
    format!("got {len} bytes without {awaited}")
}

/// Appends to `received`. Returns false at the end of the stream, or of what we will read.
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

async fn receive(socket: &UdpSocket) -> Result<Vec<u8>, ProbeError> {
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

/// Closing on unread bytes sends a reset, which backends log. So read on for a moment.
async fn close_gracefully(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    let finish = async {
        stream.shutdown().await?;
        let mut rest = Vec::new();
        while read_more(stream, &mut rest).await? {}
        io::Result::Ok(())
    };
    let _ = timeout(Duration::from_millis(20), finish).await;
}
