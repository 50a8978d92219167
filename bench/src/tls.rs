//! The certificate that a proxy terminates TLS with, and the client that talks to it.

use std::io;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme,
    SupportedProtocolVersion,
};

/// A throw-away ECDSA P-256 key and its self-signed certificate, as PEM.
pub(crate) fn pem() -> Result<&'static str> {
    static PEM: LazyLock<Option<String>> = LazyLock::new(|| {
        let arguments = "req -x509 -nodes -days 2 -subj /CN=localhost -keyout - -newkey ec -pkeyopt ec_paramgen_curve:P-256";
        let output = Command::new("openssl")
            .args(arguments.split(' '))
            .output()
            .ok()?;
        String::from_utf8(output.stdout)
            .ok()
            .filter(|_| output.status.success())
    });
    PEM.as_deref()
        .ok_or_else(|| anyhow!("cannot make a certificate; install openssl"))
}

/// Makes the client's side of connections. Each has a full handshake, and takes any certificate.
pub(crate) struct Connector {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
}

impl Connector {
    /// Offers all that rustls supports, and asks for `name` unless that is an IP address.
    pub(crate) fn new(name: ServerName<'static>) -> Self {
        let config = configure(aws_lc_rs::default_provider(), rustls::ALL_VERSIONS);
        Self { config, name }
    }

    /// Offers one version, suite and group, so that every proxy does the same work or fails.
    pub(crate) fn uniform() -> &'static Self {
        static UNIFORM: LazyLock<Connector> = LazyLock::new(|| {
            let provider = CryptoProvider {
                cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
                kx_groups: vec![aws_lc_rs::kx_group::X25519],
                ..aws_lc_rs::default_provider()
            };
            Connector {
                config: configure(provider, &[&rustls::version::TLS13]),
                name: ServerName::try_from("localhost").expect("a DNS name"),
            }
        });
        &UNIFORM
    }

    pub(crate) fn connect(&self) -> io::Result<ClientConnection> {
        ClientConnection::new(self.config.clone(), self.name.clone()).map_err(io::Error::other)
    }
}

/// Writes the pending TLS records, if any, to a non-blocking socket. Returns whether all were
/// written.
pub(crate) fn flush(
    mut tls: Option<&mut ClientConnection>,
    socket: &mut dyn io::Write,
) -> io::Result<bool> {
    while let Some(tls) = tls.as_mut().filter(|tls| tls.wants_write()) {
        match tls.write_tls(socket) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            written => written?,
        };
    }
    Ok(true)
}

fn configure(
    provider: CryptoProvider,
    versions: &[&'static SupportedProtocolVersion],
) -> Arc<ClientConfig> {
    let schemes = provider
        .signature_verification_algorithms
        .supported_schemes();
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(versions)
        .expect("each version has a suite")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(NoVerifier { schemes }))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.into()
}

/// Accepts any certificate. Verifying would only slow the generator, which sends no secret.
#[derive(Debug)]
struct NoVerifier {
    schemes: Vec<SignatureScheme>,
}

impl ServerCertVerifier for NoVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.schemes.clone()
    }
}
