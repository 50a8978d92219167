//! Why TLS failed, in words for an operator.

use rustls::{AlertDescription, CertificateError};

/// A fatal TLS error, after which the codec must not be used again.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{}", explain(.0))]
    Protocol(#[from] rustls::Error),
    /// TLS 1.2 cannot change keys, and AES-GCM is safe for 2^24 records under one.
    #[error("the key has encrypted all the records that it safely can; use TLS 1.3")]
    RecordLimit,
}

impl Error {
    pub(crate) fn general(cause: &str) -> Self {
        rustls::Error::General(cause.to_owned()).into()
    }

    /// Whether the peer's certificate was missing or invalid.
    pub(crate) fn concerns_certificate(&self) -> bool {
        use rustls::Error::{InvalidCertificate, NoCertificatesPresented};
        matches!(
            self,
            Self::Protocol(InvalidCertificate(_) | NoCertificatesPresented)
        )
    }
}

/// Describes an error for an operator. rustls gives some common ones as a bare code.
pub fn explain(error: &rustls::Error) -> String {
    use rustls::Error::{AlertReceived, InvalidCertificate};
    match error {
        InvalidCertificate(CertificateError::UnknownIssuer) => {
            "the certificate has an unknown issuer; name its CA in `ca` or `client_ca`".to_owned()
        }
        AlertReceived(AlertDescription::CertificateRequired) => {
            "the peer requires a client certificate; set `cert` and `key`".to_owned()
        }
        // Cut the text, since some errors quote every name in the peer's certificate.
        error => error.to_string().chars().take(300).collect(),
    }
}
