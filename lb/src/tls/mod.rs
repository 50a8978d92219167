//! TLS: reading a ClientHello, choosing a certificate, and encrypting with rustls.
//!
//! The control plane reads the files and makes rustls's configurations. Nothing here does I/O.

mod codec;
mod error;
mod hello;
mod info;
pub mod invalid_name;
mod keys;
mod names;
mod record_layer;
mod routes;
pub mod secrets;
pub mod x509;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::ServerConfig;
use rustls::sign::CertifiedKey;

pub(crate) use self::codec::{Codec, Decrypted, Scratch};
pub(crate) use self::error::Error;
pub use self::error::explain;
pub(crate) use self::hello::{Hello, HelloReader, Invalid};
pub use self::info::{Negotiated, TlsInfo};
#[cfg(fuzzing)]
pub(crate) use self::keys::Sealer;
pub use self::names::Names;
pub use self::routes::Routes;
pub(crate) use self::routes::Start;
pub use crate::tls_client::{BackendTlsConfig, ClientConfigs};

/// The certificates that a listener terminates TLS with.
pub struct Termination {
    first: Arc<Identity>,
    by_name: Names<Vec<Arc<Identity>>>,
    /// A digest of each certificate's names and its rules for clients.
    pub(crate) client_rules: u64,
}

/// One certificate, and the rules for the clients that are given it.
pub struct Identity {
    /// The certificate's names, in lower case.
    pub names: Vec<String>,
    pub key: Arc<CertifiedKey>,
    pub validity: RangeInclusive<SystemTime>,
    /// A digest of the rules for client certificates, versions and ciphers. Identities that differ in it are not
    /// interchangeable.
    pub client_rule: u64,
    pub config: Arc<ServerConfig>,
    /// `config` with the provider of [`invalid_name`], and without resumption.
    pub config_for_invalid_names: Arc<ServerConfig>,
}

impl Termination {
    /// Indexes the identities by name. The first is the default. Returns `None` if there are none.
    pub fn new(identities: &[Arc<Identity>]) -> Option<Self> {
        let mut by_name = Names::<Vec<_>>::default();
        let mut rules = DefaultHasher::new();
        for identity in identities {
            (&identity.names, identity.client_rule).hash(&mut rules);
            for name in &identity.names {
                by_name.entry(name).push(identity.clone());
            }
        }
        let first = identities.first()?.clone();
        Some(Self {
            first,
            by_name,
            client_rules: rules.finish(),
        })
    }

    /// Chooses the certificate for a hello. Of several for one name, it takes the first that is
    /// valid now and whose kind of key the client can use.
    pub(crate) fn choose(&self, hello: &Hello) -> &Identity {
        let asked = hello.name.as_deref();
        let known = asked.filter(|name| self.by_name.get(name).is_some());
        let Some(name) = known.or(self.first.names.first().map(String::as_str)) else {
            return &self.first;
        };
        let mut matching = self.by_name.matching(name);
        let now = SystemTime::now();
        let is_valid = |identity: &Identity| identity.validity.contains(&now);
        let (closest, first) = match matching.next().map(Vec::as_slice) {
            Some([only]) if is_valid(only) => return only,
            Some(closest @ [first, ..]) => (closest, first),
            _ => return &self.first,
        };
        // A wildcard certificate may replace an expired one only if both have the same rules for
        // client certificates. Otherwise a client could bypass `client_ca`.
        let wider = matching.flatten();
        let wider = wider.filter(|identity| identity.client_rule == first.client_rule);
        let mut candidates = closest.iter().chain(wider);
        candidates
            .find(|identity| is_valid(identity) && identity.suits(hello))
            .or_else(|| closest.iter().find(|identity| identity.suits(hello)))
            .unwrap_or(first)
    }
}

impl Identity {
    fn suits(&self, hello: &Hello) -> bool {
        let key = &self.key.key;
        let schemes = Vec::from_iter(hello.signature_schemes.iter().map(|&id| id.into()));
        let mut suites = self.config.crypto_provider().cipher_suites.iter();
        key.choose_scheme(&schemes).is_some()
            && suites.any(|suite| {
                hello.cipher_suites.contains(&suite.suite().into())
                    && suite.usable_for_signature_algorithm(key.algorithm())
            })
    }
}
