//! Makes rustls's configurations from certificate files, for listeners, pools and probes.

mod clients;
mod files;
mod sessions;
mod trust;

use std::collections::HashMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use ringway_lb::tls::{ClientConfigs, Identity, invalid_name};
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::{
    NoServerSessionStorage, ProducesTickets, ServerSessionMemoryCache, StoresServerSessions,
};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ServerConfig};

use self::clients::ClientVerifier;
use self::files::{File, PairFiles};
pub use self::files::{Pair, Validity};
use self::sessions::{BackendSessions, Unexpired};
use self::trust::Verifier;
pub use self::trust::{NO_SYSTEM_TRUST, Trust, forget_system_trust};

/// Sessions kept for each certificate, for the TLS 1.2 clients that take no tickets.
const STORED_SESSIONS: usize = 512;

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

static PROVIDER_FOR_INVALID_NAMES: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(invalid_name::provider(&PROVIDER)));

/// What was made of some files. Loading the same contents again gives the same one, so sessions
/// can be resumed across a reload, and two are equal unless a file has changed.
pub struct Loaded<T>(Arc<T>);

/// Our side of a listener's handshakes, for one certificate.
pub struct Server {
    pub identity: Arc<Identity>,
    pub validity: Validity,
}

/// Our side of the handshakes with a backend.
pub struct Client {
    pub for_traffic: Arc<dyn ClientConfigs>,
    pub for_probes: Arc<ClientConfig>,
    /// Of the certificate that we show.
    pub validity: Option<Validity>,
}

/// What a listener asks of its clients' certificates.
pub struct ClientRule<'a> {
    pub ca: &'a Path,
    pub is_required: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    /// The key that names the file at fault.
    pub key: &'static str,
    pub cause: String,
}

impl Server {
    pub fn load(
        pair: Pair<'_>,
        clients: Option<ClientRule<'_>>,
        alpn: &[String],
    ) -> Result<Loaded<Self>, Error> {
        static CACHE: Cache<Server> = Cache::new();
        let pair = PairFiles::read(pair)?;
        let read = |rule: ClientRule<'_>| Ok((File::read("client_ca", rule.ca)?, rule.is_required));
        let clients = clients.map(read).transpose()?;
        CACHE.get_or_make(&(&pair, &clients, alpn), || {
            let certified = pair.parse()?;
            let verifier = clients
                .as_ref()
                .map(|(ca, is_required)| ClientVerifier::new(ca, *is_required))
                .transpose()?;
            let config_for_invalid_names = server_config(
                &PROVIDER_FOR_INVALID_NAMES,
                &certified.key,
                verifier.as_ref().map(ClientVerifier::for_invalid_names),
                alpn,
            );
            let mut config = server_config(&PROVIDER, &certified.key, verifier, alpn);
            enable_resumption(&mut config)?;
            let Validity { begins, ends, .. } = certified.validity;
            Ok(Self {
                identity: Arc::new(Identity {
                    names: certified.names,
                    key: certified.key,
                    validity: begins.into()..=ends.into(),
                    client_rule: digest(&clients),
                    config: Arc::new(config),
                    config_for_invalid_names: Arc::new(config_for_invalid_names),
                }),
                validity: certified.validity,
            })
        })
    }
}

impl Client {
    pub fn load(trust: Trust<'_>, pair: Option<Pair<'_>>) -> Result<Loaded<Self>, Error> {
        static CACHE: Cache<Client> = Cache::new();
        let trust = trust.read()?;
        let pair = pair.map(PairFiles::read).transpose()?;
        CACHE.get_or_make(&(&trust, &pair), || {
            let verifier = Arc::new(Verifier::of(&trust)?);
            let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
                .with_safe_default_protocol_versions()
                .expect("the default provider has the default versions")
                .dangerous()
                .with_custom_certificate_verifier(verifier.clone());
            let certified = pair.as_ref().map(PairFiles::parse).transpose()?;
            let mut for_probes = match &certified {
                Some(certified) => builder.with_client_cert_resolver(Arc::new(
                    SingleCertAndKey::from(certified.key.clone()),
                )),
                None => builder.with_no_client_auth(),
            };
            // A resumed session would hide a certificate that has expired or been replaced.
            for_probes.resumption = Resumption::disabled();
            Ok(Self {
                for_traffic: Arc::new(BackendSessions::new(&for_probes, &verifier)),
                for_probes: Arc::new(for_probes),
                validity: certified.map(|certified| certified.validity),
            })
        })
    }
}

fn server_config(
    provider: &Arc<CryptoProvider>,
    key: &Arc<CertifiedKey>,
    clients: Option<ClientVerifier>,
    alpn: &[String],
) -> ServerConfig {
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .expect("the default provider has the default versions");
    let builder = match clients {
        None => builder.with_no_client_auth(),
        Some(verifier) => builder.with_client_cert_verifier(Arc::new(verifier)),
    };
    let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(key.clone())));
    config.alpn_protocols = alpn.iter().map(|name| name.clone().into()).collect();
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config
}

/// The store and the ticket key are this configuration's own, so no session gets round another's
/// `client_ca`.
fn enable_resumption(config: &mut ServerConfig) -> Result<(), Error> {
    let store: Arc<dyn StoresServerSessions> = ServerSessionMemoryCache::new(STORED_SESSIONS);
    let tickets: Arc<dyn ProducesTickets> = aws_lc_rs::Ticketer::new().map_err(|error| Error {
        key: "cert",
        cause: format!("cannot make a key for session tickets: {error}"),
    })?;
    config.session_storage = Arc::new(Unexpired(store));
    config.ticketer = Arc::new(Unexpired(tickets));
    Ok(())
}

fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// What is in use, by a digest of all that it was made from.
struct Cache<T>(LazyLock<Mutex<HashMap<u64, Weak<T>>>>);

impl<T> Cache<T> {
    const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    fn get_or_make(
        &self,
        sources: &impl Hash,
        make: impl FnOnce() -> Result<T, Error>,
    ) -> Result<Loaded<T>, Error> {
        let digest = digest(sources);
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = entries.get(&digest).and_then(Weak::upgrade) {
            return Ok(Loaded(known));
        }
        let made = Arc::new(make()?);
        entries.retain(|_, entry| entry.strong_count() > 0);
        entries.insert(digest, Arc::downgrade(&made));
        Ok(Loaded(made))
    }
}

impl<T> Deref for Loaded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Clone for Loaded<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> PartialEq for Loaded<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> fmt::Debug for Loaded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Loaded")
    }
}
