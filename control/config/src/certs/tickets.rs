//! Session tickets whose keys can pass to a successor. rustls's own keep their keys to themselves.
//!
//! A ticket is a random nonce and the session under AES-256-GCM-SIV. The whole process shares the
//! keys, and a digest of the configuration is authenticated with each ticket.

use std::fmt;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::{digest, rand};
use parking_lot::RwLock;
use ringway_lb::handover::Secret;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::ProducesTickets;
use serde::{Deserialize, Serialize};

/// For how many seconds a key makes tickets. It opens them for as long again.
const ROTATION: u64 = 6 * 60 * 60;

/// The keys, newest first. The first is made with the first ticket.
static KEYS: RwLock<Vec<(TicketKey, RandomizedNonceKey)>> = RwLock::new(Vec::new());

/// A key as it is handed over.
#[derive(Clone, Deserialize, Serialize)]
pub struct TicketKey {
    secret: Secret,
    /// When it was made, in Unix time. That clock is the same in every container.
    created: u64,
}

/// Returns the keys, for a successor.
pub fn keys() -> Vec<TicketKey> {
    KEYS.read().iter().map(|(key, _)| key.clone()).collect()
}

/// Takes a predecessor's keys. Call it before the first handshake.
pub fn inherit(keys: Vec<TicketKey>) {
    let usable = keys.into_iter().filter_map(TicketKey::with_cipher);
    *KEYS.write() = usable.take(2).collect();
}

/// Makes and opens the tickets of one configuration.
pub(super) struct Ticketer(digest::Digest);

impl Ticketer {
    /// The digest is of contents alone, so that every release computes the same one.
    pub(super) fn new(
        chain: &[CertificateDer<'_>],
        client_ca: Option<(&[u8], bool)>,
        alpn: &[String],
        suites: &[u16],
    ) -> Self {
        // A key that is first made during a handover would not reach the successor.
        rotate();
        let chain = Vec::from_iter(chain.iter().map(hex::encode));
        let client_ca = client_ca.map(|(file, is_required)| (hex::encode(file), is_required));
        let parts = serde_json::json!([chain, client_ca, alpn, suites]).to_string();
        Self(digest::digest(&digest::SHA256, parts.as_bytes()))
    }
}

impl ProducesTickets for Ticketer {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        2 * ROTATION as u32
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        rotate()?;
        let mut sealed = session.to_vec();
        let keys = KEYS.read();
        let (_, cipher) = keys.first()?;
        let nonce = cipher.seal_in_place_append_tag(Aad::from(&self.0), &mut sealed);
        Some([&nonce.ok()?.as_ref()[..], &sealed].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let (nonce, sealed) = ticket.split_first_chunk::<NONCE_LEN>()?;
        let keys = KEYS.read();
        let mut valid = keys.iter().filter(|(key, _)| key.age() < 2 * ROTATION);
        valid.find_map(|(_, cipher)| {
            let mut sealed = sealed.to_vec();
            let opened = cipher.open_in_place(Nonce::from(nonce), Aad::from(&self.0), &mut sealed);
            Some(opened.ok()?.to_vec())
        })
    }
}

impl fmt::Debug for Ticketer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Ticketer")
    }
}

impl TicketKey {
    fn generate() -> Option<Self> {
        let mut secret = vec![0; AES_256_GCM_SIV.key_len()];
        rand::fill(&mut secret).ok()?;
        Some(Self {
            secret: secret.into(),
            created: UnixTime::now().as_secs(),
        })
    }

    fn with_cipher(self) -> Option<(Self, RandomizedNonceKey)> {
        let cipher = RandomizedNonceKey::new(&AES_256_GCM_SIV, &self.secret).ok()?;
        Some((self, cipher))
    }

    /// A clock that is set back ages a key too, so that none lasts for ever.
    fn age(&self) -> u64 {
        UnixTime::now().as_secs().abs_diff(self.created)
    }
}

/// Makes a new key if one is due, and forgets those that have expired.
fn rotate() -> Option<()> {
    let is_due =
        |keys: &[(TicketKey, _)]| keys.first().is_none_or(|(key, _)| key.age() >= ROTATION);
    if is_due(&KEYS.read()) {
        let mut keys = KEYS.write();
        if is_due(&keys) {
            keys.retain(|(key, _)| key.age() < 2 * ROTATION);
            keys.insert(0, TicketKey::generate()?.with_cipher()?);
            keys.truncate(2);
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_makes_tickets_for_six_hours_and_opens_them_for_twelve() {
        let pass_hours = |hours: u64| {
            let mut keys = keys();
            keys.iter_mut().for_each(|key| key.created -= hours * 3600);
            inherit(keys);
        };
        let ticketer = Ticketer::new(&[], None, &[], &[]);
        let first = ticketer.encrypt(b"first").unwrap();
        let guarded = Ticketer::new(&[], Some((b"ca", true)), &[], &[]);
        assert_eq!(guarded.decrypt(&first), None);

        pass_hours(7);
        let second = ticketer.encrypt(b"second").unwrap();
        assert_eq!(ticketer.decrypt(&first).unwrap(), b"first");
        pass_hours(7);
        assert_eq!(ticketer.decrypt(&first), None);
        assert_eq!(ticketer.decrypt(&second).unwrap(), b"second");
        ticketer.encrypt(b"third").unwrap();
        assert_eq!(keys().len(), 2);
    }
}
