//! Reads PEM certificates and private keys, and tolerates common formatting mistakes. No error
//! quotes a file's contents.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use ringway_lb::tls::secrets;
use ringway_lb::tls::x509::{self, Certificate};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SigningKey};

use crate::text::{decode, read_bounded};

/// The cryptography behind every key, verifier and handshake.
pub(super) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let provider = secrets::provider(aws_lc_rs::default_provider());
    // aws-lc gathers entropy at its first use, which would stall a worker in the first handshake.
    let _ = provider.secure_random.fill(&mut [0]);
    Arc::new(provider)
});

/// Why a certificate or a key cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    /// The configuration key, such as `cert` or `ca`, that names the faulty file.
    pub key: &'static str,
    pub cause: String,
}

/// The paths of a certificate and its private key.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub cert: &'a Path,
    /// The key's file, or `None` if the key is in the certificate's.
    pub key: Option<&'a Path>,
}

/// The contents of a [`Pair`]'s files.
#[derive(Hash)]
pub(super) struct PairFiles {
    cert: File,
    key: Option<File>,
}

/// A certificate chain and its private key, with the leaf certificate's names and validity.
pub(super) struct Certified {
    pub key: Arc<CertifiedKey>,
    pub names: Vec<String>,
    pub validity: Validity,
}

/// The validity period of the leaf certificate in a file.
pub struct Validity {
    pub path: PathBuf,
    pub begins: Timestamp,
    pub ends: Timestamp,
}

/// A file that has been read, with what its errors need to name it.
#[derive(Hash)]
pub(super) struct File {
    /// The key of the configuration that names it.
    key: &'static str,
    path: PathBuf,
    bytes: Vec<u8>,
}

impl PairFiles {
    pub(super) fn read(Pair { cert, key }: Pair<'_>) -> Result<Self, Error> {
        Ok(Self {
            cert: File::read("cert", cert)?,
            key: key.map(|key| File::read("key", key)).transpose()?,
        })
    }

    pub(super) fn parse(&self) -> Result<Certified, Error> {
        let mut chain = self.cert.certificates()?;
        let key_file = self.key.as_ref().unwrap_or(&self.cert);
        let key = key_file.private_key()?;
        let is_ours = |der: &CertificateDer<'_>| {
            let pair = Certificate::parse(der).zip(key.public_key());
            pair.is_some_and(|(certificate, ours)| *certificate.public_key == *ours)
        };
        // A file may hold both an old certificate and its renewal, for the same private key. Prefer
        // one that is valid now.
        let now = Timestamp::now();
        let is_valid = |der: &CertificateDer<'_>| dates(der).is_some_and(|all| all.contains(&now));
        if chain.iter().any(|der| is_ours(der) && is_valid(der)) {
            chain.retain(|der| !is_ours(der) || is_valid(der));
        }
        let Some(own) = chain.iter().position(is_ours) else {
            return Err(key_file.error(&format!(
                "holds a key that does not match the certificate in {}; use the pair that was issued together",
                self.cert.path.display()
            )));
        };
        // Some tools write the chain from the root down.
        chain[..=own].reverse();
        let parsed = Certificate::parse(&chain[0]).zip(dates(&chain[0]));
        let (leaf, valid) =
            parsed.ok_or_else(|| self.cert.error("holds a certificate with unreadable dates"))?;
        let names = leaf.names();
        let (begins, ends) = valid.into_inner();
        let path = self.cert.path.clone();
        Ok(Certified {
            key: Arc::new(CertifiedKey::new(chain, key)),
            names,
            validity: Validity { path, begins, ends },
        })
    }
}

impl Validity {
    /// Returns a warning if the certificate is not valid now.
    pub fn warning(&self) -> Option<String> {
        let now = Timestamp::now();
        let path = self.path.display();
        if now > self.ends {
            Some(format!(
                "the certificate in {path} expired at {}; renew it",
                self.ends
            ))
        } else if now < self.begins {
            Some(format!(
                "the certificate in {path} is not valid before {}; check the clock",
                self.begins
            ))
        } else {
            None
        }
    }
}

impl File {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn read(key: &'static str, path: &Path) -> Result<Self, Error> {
        match read_bounded(path) {
            Ok(bytes) => Ok(Self {
                key,
                path: path.into(),
                bytes,
            }),
            Err(error) => Err(Error {
                key,
                cause: format!("cannot read {}: {error}", path.display()),
            }),
        }
    }

    /// Returns the file's certificates, at least one. Those whose trust settings rule out this
    /// file's use are left out.
    pub(super) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let text = self.text()?;
        let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
        let mut all = all.map_err(|error| self.damaged(&error))?;
        if all.iter().any(|der| Certificate::parse(der).is_none()) {
            return Err(self.error("holds a damaged certificate"));
        }
        if all.is_empty() && Certificate::parse(&self.bytes).is_some() {
            all.push(self.bytes.clone().into());
        }
        if all.is_empty() {
            let hint = self.other_format(&text).map(|hint| format!("; {hint}"));
            let hint = hint.unwrap_or_default();
            return Err(self.error(&format!("holds no PEM certificate{hint}")));
        }
        let purpose = match self.key {
            "ca" => Some(x509::SERVER_AUTH_OID),
            "client_ca" => Some(x509::CLIENT_AUTH_OID),
            _ => None,
        };
        all.retain(|der| purpose.is_none_or(|purpose| x509::trust_settings_allow(der, purpose)));
        if all.is_empty() {
            return Err(self.error(
                "holds only certificates whose trust settings rule out this use; \
                 `openssl x509 -in FILE` writes one without them",
            ));
        }
        let bare = all.iter().map(|der| x509::without_trust_settings(der));
        Ok(bare.map(|der| der.to_vec().into()).collect())
    }

    /// Guesses the format of a file that is not usable PEM, and returns advice on converting it.
    fn other_format(&self, text: &str) -> Option<&'static str> {
        const PKCS7_OID: &[u8] = &[6, 9, 42, 134, 72, 134, 247, 13, 1, 7];
        let content_type = memchr::memmem::find(&self.bytes, PKCS7_OID)
            .and_then(|at| self.bytes.get(at + PKCS7_OID.len()));
        Some(match content_type {
            Some(1) => "convert PKCS#12 with `openssl pkcs12 -nodes -in FILE`",
            Some(2) => "convert PKCS#7 with `openssl pkcs7 -print_certs -inform DER -in FILE`",
            _ if text.contains("BEGIN PKCS7") => {
                "convert PKCS#7 with `openssl pkcs7 -print_certs -in FILE`"
            }
            _ if text.contains("CERTIFICATE REQUEST-----") => {
                "it is a signing request, so name the certificate that was issued for it"
            }
            _ => return None,
        })
    }

    pub(super) fn error(&self, problem: &str) -> Error {
        Error {
            key: self.key,
            cause: format!("{} {problem}", self.path.display()),
        }
    }

    fn private_key(&self) -> Result<Arc<dyn SigningKey>, Error> {
        let der = match PrivateKeyDer::from_pem_slice(self.text()?.as_bytes()) {
            Ok(der) => der,
            Err(pem::Error::NoItemsFound) => {
                PrivateKeyDer::try_from(self.bytes.clone()).map_err(|_| {
                    self.error("holds no private key; name the file that does in `key`")
                })?
            }
            Err(error) => return Err(self.damaged(&error)),
        };
        PROVIDER.key_provider.load_private_key(der).map_err(|_| {
            self.error("holds a key that is damaged or of an unsupported kind; use RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519")
        })
    }

    /// Returns the PEM text, with the damage from editors, YAML indentation and `cat` repaired.
    /// Every certificate gets the label `CERTIFICATE`.
    fn text(&self) -> Result<String, Error> {
        let text = decode(&self.bytes)
            .replace("-----BEGIN", "\n-----BEGIN")
            .replace(" TRUSTED CERTIFICATE-----", " CERTIFICATE-----")
            .replace(" X509 CERTIFICATE-----", " CERTIFICATE-----");
        let is_padding = |c: char| c.is_whitespace() || c == '\u{feff}';
        let lines: Vec<&str> = text
            .lines()
            .map(|line| line.trim_matches(is_padding))
            .collect();
        let is_encrypted = |line: &&str| {
            matches!(
                *line,
                "-----BEGIN ENCRYPTED PRIVATE KEY-----" | "Proc-Type: 4,ENCRYPTED"
            )
        };
        if lines.iter().any(is_encrypted) {
            return Err(self.error("holds an encrypted key; decrypt it with `openssl pkey`"));
        }
        Ok(lines.join("\n") + "\n")
    }

    fn damaged(&self, error: &pem::Error) -> Error {
        self.error(match error {
            pem::Error::MissingSectionEnd { .. } | pem::Error::IllegalSectionStart { .. } => {
                "is not PEM: a block is cut short; is the file half written?"
            }
            _ => "is not PEM: a block is damaged",
        })
    }
}

/// Returns the period in which the certificate at the start of `der` is valid.
pub(super) fn dates(der: &[u8]) -> Option<RangeInclusive<Timestamp>> {
    let [begins, ends] = Certificate::parse(der)?.validity()?;
    Some(timestamp(&begins)?..=timestamp(&ends)?)
}

/// Parses a certificate's date. RFC 5280's date for "no expiry", 9999-12-31, is too late for a
/// `Timestamp`, and becomes `Timestamp::MAX`.
fn timestamp(text: &str) -> Option<Timestamp> {
    let time = DateTime::strptime("%Y%m%d%H%M%SZ", text).ok()?;
    Some(TimeZone::UTC.to_timestamp(time).unwrap_or(Timestamp::MAX))
}
