//! Keeps a session from outliving the certificates that it was made with.
//!
//! A resumed handshake verifies no certificate and yields a new ticket, so a peer that comes back
//! often enough would never be verified again.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use ringway_lb::tls::ClientConfigs;
use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::server::{ProducesTickets, StoresServerSessions};

use super::files::dates;
use super::trust::Verifier;

/// Wraps a ticketer or a session store, and refuses to resume a session whose client certificate
/// has expired. The client then does a full handshake, and can present a renewed certificate.
#[derive(Debug)]
pub(super) struct Unexpired<T: ?Sized>(pub Arc<T>);

impl ProducesTickets for Unexpired<dyn ProducesTickets> {
    fn enabled(&self) -> bool {
        self.0.enabled()
    }

    fn lifetime(&self) -> u32 {
        self.0.lifetime()
    }

    fn encrypt(&self, plain: &[u8]) -> Option<Vec<u8>> {
        self.0.encrypt(plain)
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.0.decrypt(ticket).and_then(unless_expired)
    }
}

impl StoresServerSessions for Unexpired<dyn StoresServerSessions> {
    fn put(&self, id: Vec<u8>, session: Vec<u8>) -> bool {
        self.0.put(id, session)
    }

    fn get(&self, id: &[u8]) -> Option<Vec<u8>> {
        self.0.get(id).and_then(unless_expired)
    }

    fn take(&self, id: &[u8]) -> Option<Vec<u8>> {
        self.0.take(id).and_then(unless_expired)
    }

    fn can_cache(&self) -> bool {
        self.0.can_cache()
    }
}

/// Drops a session that holds an expired certificate. A session's layout is private to rustls, so
/// this looks for certificates at every offset.
fn unless_expired(session: Vec<u8>) -> Option<Vec<u8>> {
    const SEQUENCE: u8 = 0x30;
    let now = Timestamp::now();
    let has_expired = memchr::memchr_iter(SEQUENCE, &session)
        .filter_map(|at| dates(&session[at..]))
        .any(|valid| *valid.end() < now);
    (!has_expired).then_some(session)
}

/// The TLS client configuration for traffic to backends. It discards its session cache once a
/// backend certificate that it has accepted expires.
pub(super) struct BackendSessions(Mutex<Generation>);

/// A session cache, and the verifier that accepted its sessions.
struct Generation {
    config: Arc<ClientConfig>,
    verifier: Arc<Verifier>,
}

impl BackendSessions {
    pub(super) fn new(config: &ClientConfig, verifier: &Verifier) -> Self {
        Self(Mutex::new(Generation::new(config, verifier)))
    }
}

impl ClientConfigs for BackendSessions {
    fn current(&self) -> Arc<ClientConfig> {
        let mut current = self.0.lock();
        if current.verifier.accepted_has_expired() {
            *current = Generation::new(&current.config, &current.verifier);
        }
        current.config.clone()
    }
}

impl Generation {
    fn new(config: &ClientConfig, verifier: &Verifier) -> Self {
        let verifier = Arc::new(verifier.fresh());
        let mut config = config.clone();
        config.resumption = Resumption::default();
        config.enable_secret_extraction = true;
        config
            .dangerous()
            .set_certificate_verifier(verifier.clone());
        Self {
            config: Arc::new(config),
            verifier,
        }
    }
}
