//! Verifies the certificates of clients (mutual TLS).

use std::sync::Arc;

use ringway_lb::tls::invalid_name;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, SignatureScheme};

use super::files::{Error, File, PROVIDER};
use super::trust::{NO_CA, accept_pinned, roots};

#[derive(Clone, Debug)]
pub(super) struct ClientVerifier {
    chains: Arc<dyn ClientCertVerifier>,
    certificates: Arc<[CertificateDer<'static>]>,
    is_required: bool,
    /// Whether [`invalid_name::swap`] has changed the ClientHello, to hide its server name from
    /// rustls.
    hello_is_swapped: bool,
}

impl ClientVerifier {
    pub(super) fn new(ca: &File, is_required: bool) -> Result<Self, Error> {
        let certificates = ca.certificates()?;
        let roots = roots(&certificates).into();
        let chains = WebPkiClientVerifier::builder_with_provider(roots, PROVIDER.clone()).build();
        Ok(Self {
            chains: chains.map_err(|_| ca.error(NO_CA))?,
            certificates: certificates.into(),
            is_required,
            hello_is_swapped: false,
        })
    }

    pub(super) fn for_invalid_names(&self) -> Self {
        Self {
            hello_is_swapped: true,
            ..self.clone()
        }
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.is_required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chains.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        if let Err(error) = self.chains.verify_client_cert(leaf, intermediates, now) {
            accept_pinned(error, leaf, &self.certificates)?;
        }
        Ok(ClientCertVerified::assertion())
    }

    /// A TLS 1.2 client signs the handshake messages as it sent them. So a change to the
    /// ClientHello is undone before the signature is verified.
    fn verify_tls12_signature(
        &self,
        transcript: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let mut signed = transcript.to_vec();
        if self.hello_is_swapped {
            invalid_name::swap(&mut signed);
        }
        self.chains
            .verify_tls12_signature(&signed, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
