//! Verifies the certificates of backends, against a CA file or the system's store.

use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::cache::digest;
use super::files::{Error, File, PROVIDER, dates};

pub(crate) const NO_SYSTEM_TRUST: &str = "this system trusts no certificate; name a file here, install ca-certificates, or set verify = false";
pub(super) const NO_CA: &str = "holds no certificate that can be used as a CA";

/// The system's CA certificates, cached from their first use until [`forget_system_trust`].
static SYSTEM: Mutex<Option<Arc<SystemStore>>> = Mutex::new(None);

/// Whose certificates are accepted from a backend.
#[derive(Hash)]
pub(super) enum Trust {
    Anyone,
    System(Arc<SystemStore>),
    Only(File),
}

pub(super) struct SystemStore {
    digest: u64,
    roots: Option<Arc<Roots>>,
}

/// Drops the cached system CA certificates. Their next use reads them again, once for all pools.
pub(crate) fn forget_system_trust() {
    *SYSTEM.lock() = None;
}

impl Trust {
    /// Reads the certificates that the keys `verify` and `ca` ask for.
    pub(super) fn read(verify: bool, ca: Option<&Path>) -> Result<Self, Error> {
        match (verify, ca) {
            (false, Some(_)) => Err(Error {
                key: "ca",
                cause: "has no effect with verify = false; remove one".to_owned(),
            }),
            (false, None) => Ok(Self::Anyone),
            (true, None) => SystemStore::get().map(Self::System),
            (true, Some(path)) => File::read("ca", path).map(Self::Only),
        }
    }
}

impl SystemStore {
    /// Returns the store, and reads it if need be. The lock is not held while reading, since a file
    /// system may hang.
    fn get() -> Result<Arc<Self>, Error> {
        if let Some(store) = SYSTEM.lock().clone() {
            return Ok(store);
        }
        let load = |_: &Path| Ok(rustls_native_certs::load_native_certs().certs);
        let usual_place = Path::new("/etc/ssl/certs");
        let mut certificates =
            ringway_host::files::access(usual_place, load).map_err(|error| Error {
                key: "ca",
                cause: format!("cannot read the system's certificates: {error}"),
            })?;
        certificates.sort_unstable_by(|a, b| a.as_ref().cmp(b.as_ref()));
        let store = Self {
            digest: digest(&certificates),
            roots: Roots::new(certificates),
        };
        Ok(SYSTEM.lock().insert(Arc::new(store)).clone())
    }
}

impl Hash for SystemStore {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}

pub(super) fn roots(certificates: &[CertificateDer<'_>]) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.iter().cloned());
    roots
}

/// Accepts a self-signed certificate that is itself in `trusted`, although webpki gave `error`.
///
/// `openssl req -x509` marks a self-signed certificate as a CA, and webpki refuses a CA certificate
/// as a leaf. webpki checks the dates first, so an expired certificate is still refused.
pub(super) fn accept_pinned(
    error: rustls::Error,
    leaf: &CertificateDer<'_>,
    trusted: &[CertificateDer<'_>],
) -> Result<(), rustls::Error> {
    match error {
        rustls::Error::InvalidCertificate(CertificateError::Other(cause))
            if cause.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) =>
        {
            if !trusted.contains(leaf) {
                return Err(CertificateError::UnknownIssuer.into());
            }
            Ok(())
        }
        error => Err(error),
    }
}

#[derive(Debug)]
pub(super) struct Verifier {
    /// The trusted CAs, or `None` to accept any certificate. With `None` the handshake's signature
    /// is not verified either. It would prove nothing, and parsing the public key would fail on the
    /// X.509 v1 certificates that simple `openssl` commands make.
    roots: Option<Arc<Roots>>,
    /// When the first of the certificates that it has accepted expires, in Unix time.
    first_expiry: AtomicI64,
}

#[derive(Debug)]
struct Roots {
    chains: Arc<WebPkiServerVerifier>,
    certificates: Vec<CertificateDer<'static>>,
}

impl Verifier {
    pub(super) fn of(trust: &Trust) -> Result<Self, Error> {
        let roots = match trust {
            Trust::Anyone => return Ok(Self::new(None)),
            Trust::Only(file) => {
                Roots::new(file.certificates()?).ok_or_else(|| file.error(NO_CA))?
            }
            Trust::System(store) => store.roots.clone().ok_or_else(|| Error {
                key: "ca",
                cause: NO_SYSTEM_TRUST.to_owned(),
            })?,
        };
        Ok(Self::new(Some(roots)))
    }

    /// Makes a verifier with the same trust that has accepted nothing yet.
    pub(super) fn fresh(&self) -> Self {
        Self::new(self.roots.clone())
    }

    pub(super) fn accepted_has_expired(&self) -> bool {
        Timestamp::now().as_second() > self.first_expiry.load(Relaxed)
    }

    fn new(roots: Option<Arc<Roots>>) -> Self {
        Self {
            roots,
            first_expiry: i64::MAX.into(),
        }
    }
}

impl Roots {
    fn new(certificates: Vec<CertificateDer<'static>>) -> Option<Arc<Self>> {
        let builder = WebPkiServerVerifier::builder_with_provider(
            roots(&certificates).into(),
            PROVIDER.clone(),
        );
        Some(Arc::new(Self {
            chains: builder.build().ok()?,
            certificates,
        }))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        let chains = &roots.chains;
        if let Err(error) = chains.verify_server_cert(leaf, intermediates, name, ocsp, now) {
            accept_pinned(error, leaf, &roots.certificates)?;
            verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        }
        // Record the earliest expiry. Skip intermediates that have already expired, since the
        // verified chain cannot have used them.
        let ends = intermediates.iter().chain([leaf]);
        let ends = ends.filter_map(|der| Some(dates(der)?.end().as_second()));
        if let Some(first) = ends.filter(|&end| end >= now.as_secs() as i64).min() {
            self.first_expiry.fetch_min(first, Relaxed);
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.roots.as_deref() {
            None => Ok(HandshakeSignatureValid::assertion()),
            Some(Roots { chains, .. }) => {
                chains.verify_tls12_signature(message, certificate, signature)
            }
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.roots.as_deref() {
            None => Ok(HandshakeSignatureValid::assertion()),
            Some(Roots { chains, .. }) => {
                chains.verify_tls13_signature(message, certificate, signature)
            }
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER
            .signature_verification_algorithms
            .supported_schemes()
    }
}
