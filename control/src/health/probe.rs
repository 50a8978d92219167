//! Makes one probe of one backend, over TCP, TLS, HTTP or UDP.

use std::hash::{Hash, Hasher};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::certs::{Client, Loaded};
use ringway_config::schema::{Check, Kind};
use ringway_lb::Protocol;
use ringway_lb::proxy_header::{Addresses, Tlvs, Version, encode, encode_local};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::time::{Instant, timeout, timeout_at};

use super::io::{MAX_ANSWER_BYTES, ProbeError, close_gracefully, missing_text, read_more};
use super::{http, sys, tls};
use crate::dns::has_route;

/// Everything that determines how one backend is probed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Probe {
    pub(crate) check: Arc<Check>,
    pub(crate) address: SocketAddr,
    /// The DNS name that led to `address`.
    pub(crate) name: Option<Arc<str>>,
    /// The source address to bind, with port 0.
    pub(crate) source: Option<SocketAddr>,
    /// The `SO_MARK` that client traffic uses, so that probes bypass conntrack too. Otherwise a
    /// full table would fail probes to a working backend.
    pub(crate) mark: u32,
    /// The version of the PROXY header to send first.
    pub(crate) header: Option<Version>,
    pub(crate) tls: Option<Loaded<Client>>,
    /// The pool's TLS server name, for a probe that uses the pool's TLS settings.
    pub(crate) server_name: Option<String>,
}

/// Leaves out the check's `traffic_*` fields, so that probes that can be shared hash alike.
impl Hash for Probe {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let check = &*self.check;
        (self.address, self.source, self.mark).hash(state);
        (&self.name, &self.server_name).hash(state);
        (check.kind, check.interval, check.timeout).hash(state);
        (check.rise, check.fall).hash(state);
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

    /// The value of the `Host` header, which also gives the TLS server name.
    fn host(&self) -> String {
        let configured = self.check.host.0.as_ref().or(self.server_name.as_ref());
        match (configured, &self.name) {
            (Some(host), _) => host.clone(),
            (None, Some(name)) => format!("{}:{}", name.trim_end_matches('.'), self.address.port()),
            // The zone is left out, since it means nothing to the backend.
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

    /// Connects, and sends the PROXY header if there is one.
    async fn connect(&self) -> Result<TcpStream, ProbeError> {
        let socket = TcpSocket::from_std_stream(self.socket(Type::STREAM)?.into());
        let mut stream = socket.connect(self.address).await.map_err(|error| {
            // `EADDRNOTAVAIL` means either that no port is left, or that this host has no address
            // to send from.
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
            // PROXY protocol v1 has no LOCAL command, and not every server accepts UNKNOWN.
            Some(Version::V1) => encode(Version::V1, Protocol::Tcp, addresses, &Tlvs::default()),
        };
        stream.write_all(&header).await?;
        Ok(stream)
    }

    /// Fails if the socket is connected to itself. That happens now and then in probing a closed
    /// local port in the ephemeral range.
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
        let last_step = self.check.steps.last();
        if last_step.is_some_and(|step| !step.expect.is_empty()) {
            return Ok(());
        }
        // The check expects no reply, so only an ICMP error can fail the probe.
        timeout(deadline.timeout / 2, receive(&socket))
            .await
            .map_or(Ok(()), |answer| answer.map(drop))
    }
}

/// When a probe times out, and the configured timeout to quote in its error.
#[derive(Clone, Copy)]
struct Deadline {
    at: Instant,
    timeout: Duration,
}

impl Deadline {
    /// Runs `work`, and fails with an error that names `awaited` if the time runs out.
    async fn limit<T>(
        self,
        awaited: &str,
        work: impl Future<Output = Result<T, ProbeError>>,
    ) -> Result<T, ProbeError> {
        let result = self.run(work).await;
        result.unwrap_or_else(|| Err(self.timed_out_waiting_for(awaited)))
    }

    /// Runs `work`. Returns `None` if the time runs out.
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

/// Waits for a datagram, or for an ICMP error on the socket.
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
