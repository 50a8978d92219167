//! The TLS handshake of a probe, and the check that the server accepted our client certificate.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use ringway_config::certs::Client;
use ringway_config::text::split_port;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::ServerName;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ProtocolVersion, SignatureScheme};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::io::{Connection, ProbeError};

/// How long we wait for a sign that the server has accepted our certificate, before we close.
const ACCEPTANCE_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) struct Session {
    pub(super) stream: TlsStream<Connection>,
    was_asked_for_certificate: bool,
}

/// Makes the handshake, with `host` as the server name. A port in `host` is ignored.
pub(super) async fn connect(
    client: &Client,
    host: &str,
    stream: Connection,
) -> Result<Session, ProbeError> {
    let name = split_port(host).0.trim_matches(['[', ']']).to_owned();
    let name = ServerName::try_from(name);
    let name = name.map_err(|error| ProbeError::Backend(format!("TLS: {error}")))?;
    let mut config = ClientConfig::clone(&client.for_probes);
    let resolver = Arc::new(RecordingResolver {
        inner: config.client_auth_cert_resolver,
        was_asked: AtomicBool::new(false),
    });
    config.client_auth_cert_resolver = resolver.clone();
    let connector = TlsConnector::from(Arc::new(config));
    let stream = connector.connect(name, stream).await;
    let stream = stream.map_err(|error| {
        let is_from_tls = is_from_tls(&error);
        match ProbeError::from(error) {
            ProbeError::Backend(cause) if !is_from_tls => {
                ProbeError::Backend(format!("TLS: {cause}"))
            }
            failure => failure,
        }
    })?;
    Ok(Session {
        stream,
        was_asked_for_certificate: resolver.was_asked.load(Relaxed),
    })
}

impl Session {
    /// Whether the server may still reject our certificate. In TLS 1.3, our side of the handshake
    /// ends before the server has seen it.
    pub(super) fn may_yet_be_refused(&self) -> bool {
        let version = self.stream.get_ref().1.protocol_version();
        self.was_asked_for_certificate && version == Some(ProtocolVersion::TLSv1_3)
    }

    /// Finds out whether the server accepts our certificate, and closes. A server that stays silent
    /// until `deadline` passes the probe. With `has_sent`, so does one that hangs up, because the
    /// check may have sent a command such as QUIT.
    pub(super) async fn confirm(
        mut self,
        deadline: Instant,
        has_sent: bool,
    ) -> Result<(), ProbeError> {
        let sign = timeout_at(
            deadline.min(Instant::now() + ACCEPTANCE_TIMEOUT),
            self.sign_of_acceptance(),
        );
        let grace = match sign.await {
            Ok(Ok(())) => Duration::from_millis(20),
            Ok(Err(error)) if is_from_tls(&error) => return Err(error.into()),
            Ok(Err(_)) if has_sent => return Ok(()),
            Ok(Err(error)) => {
                return Err(match error.into() {
                    ProbeError::Backend(_) => ProbeError::Backend(
                        "TLS: the peer asked for a client certificate, then hung up; \
                         check `cert` and `key`"
                            .into(),
                    ),
                    failure => failure,
                });
            }
            Err(_) => deadline.saturating_duration_since(Instant::now()),
        };
        // The server reads our certificate before our close_notify, so an alert precedes its close.
        let close = async {
            let _ = self.stream.shutdown().await;
            self.stream.read(&mut [0; 512]).await
        };
        match timeout(grace, close).await {
            Ok(Err(error)) if is_from_tls(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Waits for data, a close_notify or a session ticket.
    async fn sign_of_acceptance(&mut self) -> io::Result<()> {
        poll_fn(|context| {
            let mut room = [0; 512];
            let read = Pin::new(&mut self.stream).poll_read(context, &mut ReadBuf::new(&mut room));
            let has_ticket = self.stream.get_ref().1.tls13_tickets_received() > 0;
            match read {
                Poll::Ready(Err(error)) if is_from_tls(&error) => Poll::Ready(Err(error)),
                _ if has_ticket => Poll::Ready(Ok(())),
                read => read,
            }
        })
        .await
    }
}

fn is_from_tls(error: &io::Error) -> bool {
    error
        .get_ref()
        .is_some_and(|cause| cause.is::<rustls::Error>())
}

/// Notes whether the server asks for our certificate, which rustls tells in no other way.
#[derive(Debug)]
struct RecordingResolver {
    inner: Arc<dyn ResolvesClientCert>,
    was_asked: AtomicBool,
}

impl ResolvesClientCert for RecordingResolver {
    fn resolve(&self, issuers: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.was_asked.store(true, Relaxed);
        self.inner.resolve(issuers, schemes)
    }

    fn has_certs(&self) -> bool {
        self.inner.has_certs()
    }
}
