//! Makes one probe of one backend, of whichever kind.

use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::certs::{Client, Loaded};
use ringway_config::keys::parse::Keyword;
use ringway_config::schema::{Check, Kind, Step};
use ringway_lb::proxy_header::encode_local;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};

use super::endpoint::Endpoint;
use super::io::{Dialogue, ProbeError, close_gracefully, missing_text, read_more, receive};
use super::{command, dns, http, mysql, postgresql, redis, smtp, tls};

/// Everything that determines how one backend is probed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Probe {
    pub(crate) check: Arc<Check>,
    pub(crate) endpoint: Endpoint,
    /// The DNS name that led to the backend.
    pub(crate) name: Option<Arc<str>>,
    pub(crate) tls: Option<Loaded<Client>>,
    /// The pool's TLS server name, for a probe that uses the pool's TLS settings.
    pub(crate) server_name: Option<String>,
    /// Whether PostgreSQL's SSLRequest comes before the TLS handshake.
    pub(crate) starttls: bool,
}

/// Leaves out the check's `traffic_*` fields, so that probes that can be shared hash alike.
impl Hash for Probe {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let check = &*self.check;
        (
            self.endpoint.address,
            self.endpoint.source,
            self.endpoint.mark,
        )
            .hash(state);
        (&self.name, &self.server_name, &self.endpoint.socket_path).hash(state);
        (check.kind, check.interval, check.timeout).hash(state);
        (check.rise, check.fall).hash(state);
        (&check.method, &check.path, &check.host.0, &check.status).hash(state);
        (&check.expect, &check.steps, &check.ca).hash(state);
        (&check.expect_regex, &check.query, &check.command).hash(state);
        (&check.user, &check.database).hash(state);
        self.tls.as_deref().map(std::ptr::from_ref).hash(state);
    }
}

impl Probe {
    pub(super) async fn run(&self) -> Result<(), ProbeError> {
        let deadline = Deadline {
            at: Instant::now() + self.check.timeout,
            timeout: self.check.timeout,
        };
        match self.check.kind {
            Kind::Udp => return self.over_udp(deadline).await,
            Kind::Dns => {
                let query = dns::query(&self.check, &self.endpoint);
                return deadline.limit("the DNS answer", query).await;
            }
            Kind::Command => {
                let run = command::run(&self.check, &self.endpoint);
                return deadline.limit("the command", run).await;
            }
            _ => {}
        }
        let mut stream = deadline
            .limit("the connection", self.endpoint.connect())
            .await?;
        let host = self.host();
        let Some(client) = &self.tls else {
            return self.exchange(deadline, &host, &mut stream).await;
        };
        if self.starttls {
            let request = postgresql::request_tls(Dialogue::new(&self.check, &mut stream));
            deadline
                .limit("the answer to the SSLRequest", request)
                .await?;
        }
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
        self.check.kind != Kind::Tcp || steps.any(Step::expects_reply)
    }

    async fn exchange(
        &self,
        deadline: Deadline,
        host: &str,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<(), ProbeError> {
        match self.check.kind {
            Kind::Tcp => {}
            Kind::Http | Kind::Https => return self.over_http(deadline, host, stream).await,
            _ => return self.converse(deadline, stream).await,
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
            _ if self.endpoint.socket_path.is_some() => "localhost".to_owned(),
            (None, Some(name)) => format!(
                "{}:{}",
                name.trim_end_matches('.'),
                self.endpoint.address.port()
            ),
            // The zone is left out, since it means nothing to the backend.
            (None, None) => {
                SocketAddr::new(self.endpoint.address.ip(), self.endpoint.address.port())
                    .to_string()
            }
        }
    }

    /// Speaks the protocol of a database or a mail server.
    async fn converse(
        &self,
        deadline: Deadline,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<(), ProbeError> {
        let mut dialogue = Dialogue::new(&self.check, stream);
        let exchange = async {
            match self.check.kind {
                Kind::Mysql => mysql::log_in(&mut dialogue).await,
                Kind::Postgresql => postgresql::start_up(&mut dialogue).await,
                Kind::Redis => redis::ask(&mut dialogue).await,
                Kind::Smtp => smtp::greet(&mut dialogue).await,
                kind => unreachable!("{kind:?} has no dialogue"),
            }
        };
        let result = deadline.run(exchange).await.unwrap_or_else(|| {
            let awaited = format!("an answer in the {} protocol", self.check.kind.word());
            let failure = deadline.timed_out_waiting_for(&awaited);
            Err(failure.with_reply(&self.check, dialogue.unread()))
        });
        close_gracefully(stream).await;
        result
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
        let socket = self.endpoint.connect_udp().await?;
        let header = &self.endpoint.header.map(encode_local).unwrap_or_default()[..];
        if self.check.steps.is_empty() {
            socket.send(header).await?;
        }
        for (step, number) in self.check.steps.iter().zip(1..) {
            if !step.send.is_empty() {
                socket.send(&[header, &step.send].concat()).await?;
            }
            if !step.expects_reply() {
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
        if last_step.is_some_and(Step::expects_reply) {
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
