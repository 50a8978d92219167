//! The certificate that a proxy terminates TLS with, and the client that talks to it.

use std::io;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme};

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

pub(crate) fn client() -> io::Result<ClientConnection> {
    let name = ServerName::try_from("localhost").expect("a DNS name");
    ClientConnection::new(CONFIG.clone(), name).map_err(io::Error::other)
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

/// The client's settings. They offer one version, suite and group, so every proxy does the same
/// work or fails.
static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    let provider = CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        ..aws_lc_rs::default_provider()
    };
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("the suite is one of TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(NoVerifier))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.into()
});

/// Accepts any certificate. Verifying would only slow the generator, which has just started the
/// proxy itself.
#[derive(Debug)]
struct NoVerifier;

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
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }
}
