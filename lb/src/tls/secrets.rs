//! Takes a connection's secrets out of rustls, for another process to go on with.
//!
//! rustls gives up keys and sequence numbers. That is enough for TLS 1.2, but a key update of TLS 1.3
//! starts from the traffic secret, which rustls keeps to itself. It does pass both secrets to the
//! provider's HKDF while it derives the keys that it gives up, so [`provider`] notes them then.

use std::cell::RefCell;

use rustls::crypto::tls13::{Hkdf, HkdfExpander, OkmBlock};
use rustls::crypto::{CipherSuiteCommon, CryptoProvider, hmac};
use rustls::{ConnectionTrafficSecrets, ExtractedSecrets, SupportedCipherSuite, Tls13CipherSuite};

use super::error::Error;
use super::keys::derive;
use crate::record::{KeyRecord, Secret};

thread_local! {
    /// The secrets that HKDF has been given during [`extract`]. It is `None` at all other times.
    static NOTED: RefCell<Option<Vec<OkmBlock>>> = const { RefCell::new(None) };
}

/// Returns `base` with suites whose traffic secrets can be extracted. Call it only once: it leaks
/// the suites, since rustls needs them to be `'static`.
pub fn provider(base: CryptoProvider) -> CryptoProvider {
    let suites = base.cipher_suites.iter().map(|&suite| match suite {
        SupportedCipherSuite::Tls12(_) => suite,
        SupportedCipherSuite::Tls13(base) => {
            SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite {
                common: CipherSuiteCommon { ..base.common },
                hkdf_provider: Box::leak(Box::new(Noting(base.hkdf_provider))),
                ..*base
            })))
        }
    });
    CryptoProvider {
        cipher_suites: suites.collect(),
        ..base
    }
}

/// Returns the keys for sending and for receiving. `give_up` must consume the rustls connection.
pub(super) fn extract(
    suite: SupportedCipherSuite,
    give_up: impl FnOnce() -> Result<ExtractedSecrets, rustls::Error>,
) -> Result<[KeyRecord; 2], Error> {
    NOTED.set(Some(Vec::new()));
    let extracted = give_up();
    let noted = NOTED.take().unwrap_or_default();
    let ExtractedSecrets { tx, rx } = extracted?;
    let record = |(sequence, keys)| {
        let secret = secret_of(suite, keys, &noted);
        let secret = secret.ok_or_else(|| Error::general("rustls has not given up the secrets"))?;
        Ok::<_, Error>(KeyRecord { secret, sequence })
    };
    Ok([record(tx)?, record(rx)?])
}

fn secret_of(
    suite: SupportedCipherSuite,
    keys: ConnectionTrafficSecrets,
    noted: &[OkmBlock],
) -> Option<Secret> {
    use ConnectionTrafficSecrets::{Aes128Gcm, Aes256Gcm, Chacha20Poly1305};
    let (Aes128Gcm { key, iv } | Aes256Gcm { key, iv } | Chacha20Poly1305 { key, iv }) = keys
    else {
        return None;
    };
    let Some(suite) = suite.tls13() else {
        return Some([key.as_ref(), iv.as_ref()].concat().into());
    };
    let secret = noted.iter().find(|secret| {
        let (its_key, its_iv) = derive(suite, secret);
        its_key.as_ref() == key.as_ref() && its_iv.as_ref() == iv.as_ref()
    })?;
    Some(secret.as_ref().to_vec().into())
}

struct Noting(&'static dyn Hkdf);

impl Hkdf for Noting {
    fn expander_for_okm(&self, okm: &OkmBlock) -> Box<dyn HkdfExpander> {
        NOTED.with_borrow_mut(|noted| {
            if let Some(noted) = noted {
                noted.push(okm.clone());
            }
        });
        self.0.expander_for_okm(okm)
    }

    fn extract_from_zero_ikm(&self, salt: Option<&[u8]>) -> Box<dyn HkdfExpander> {
        self.0.extract_from_zero_ikm(salt)
    }

    fn extract_from_secret(&self, salt: Option<&[u8]>, secret: &[u8]) -> Box<dyn HkdfExpander> {
        self.0.extract_from_secret(salt, secret)
    }

    fn hmac_sign(&self, key: &OkmBlock, message: &[u8]) -> hmac::Tag {
        self.0.hmac_sign(key, message)
    }
}
