//! Makes rustls's configurations from certificate files, for listeners, pools and probes.

mod cache;
mod clients;
mod files;
mod sessions;
pub mod tickets;
mod trust;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use ringway_lb::tls::{ClientConfigs, Identity, invalid_name};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::server::{
    NoServerSessionStorage, ProducesTickets, ServerSessionMemoryCache, StoresServerSessions,
};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CipherSuite, ClientConfig, ServerConfig};

pub use self::cache::Loaded;
use self::cache::{Cache, digest};
use self::clients::ClientVerifier;
pub use self::files::{Error, Pair, Validity};
use self::files::{File, PROVIDER, PairFiles};
use self::sessions::{BackendSessions, Unexpired};
use self::tickets::Ticketer;
pub(crate) use self::trust::{NO_SYSTEM_TRUST, forget_system_trust};
use self::trust::{Trust, Verifier};

/// The size of each certificate's session cache, for TLS 1.2 clients without session tickets.
const STORED_SESSIONS: usize = 512;

static PROVIDER_FOR_INVALID_NAMES: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(invalid_name::provider(&PROVIDER)));

/// A listener's TLS server configuration for one certificate.
pub struct Server {
    pub identity: Arc<Identity>,
    pub validity: Validity,
}

/// The TLS client configurations for connecting to backends.
pub struct Client {
    pub for_traffic: Arc<dyn ClientConfigs>,
    pub for_probes: Arc<ClientConfig>,
    /// The validity of the client certificate that we present.
    pub validity: Option<Validity>,
}

/// What a listener asks of its clients' certificates.
pub struct ClientRule<'a> {
    pub ca: &'a Path,
    pub is_required: bool,
}

impl Server {
    /// `suites` limits and orders the cipher suites, and with them the versions of TLS.
    pub fn load(
        pair: Pair<'_>,
        clients: Option<ClientRule<'_>>,
        alpn: &[String],
        suites: Option<&[CipherSuite]>,
    ) -> Result<Loaded<Self>, Error> {
        static CACHE: Cache<Server> = Cache::new();
        let pair = PairFiles::read(pair)?;
        let read = |rule: ClientRule<'_>| Ok((File::read("client_ca", rule.ca)?, rule.is_required));
        let clients = clients.map(read).transpose()?;
        let rules = digest(&(&clients, numbers(suites)));
        CACHE.get_or_make(&(&pair, rules, alpn), || {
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
                suites,
            );
            let mut config = server_config(&PROVIDER, &certified.key, verifier, alpn, suites);
            let client_ca = clients
                .as_ref()
                .map(|(ca, required)| (ca.bytes(), *required));
            let tickets = Ticketer::new(&certified.key.cert, client_ca, alpn, &numbers(suites));
            enable_resumption(&mut config, tickets);
            let Validity { begins, ends, .. } = certified.validity;
            Ok(Self {
                identity: Arc::new(Identity {
                    names: certified.names,
                    key: certified.key,
                    validity: begins.into()..=ends.into(),
                    client_rule: rules,
                    config: Arc::new(config),
                    config_for_invalid_names: Arc::new(config_for_invalid_names),
                }),
                validity: certified.validity,
            })
        })
    }
}

impl Client {
    pub fn load(
        verify: bool,
        ca: Option<&Path>,
        pair: Option<Pair<'_>>,
        suites: Option<&[CipherSuite]>,
    ) -> Result<Loaded<Self>, Error> {
        static CACHE: Cache<Client> = Cache::new();
        let trust = Trust::read(verify, ca)?;
        let pair = pair.map(PairFiles::read).transpose()?;
        CACHE.get_or_make(&(&trust, &pair, numbers(suites)), || {
            let verifier = Arc::new(Verifier::of(&trust)?);
            let builder = ClientConfig::builder_with_provider(limited(&PROVIDER, suites))
                .with_safe_default_protocol_versions()
                .expect("there is always a suite of TLS 1.3")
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
    suites: Option<&[CipherSuite]>,
) -> ServerConfig {
    let builder = ServerConfig::builder_with_provider(limited(provider, suites))
        .with_safe_default_protocol_versions()
        .expect("there is always a suite of TLS 1.3");
    let builder = match clients {
        None => builder.with_no_client_auth(),
        Some(verifier) => builder.with_client_cert_verifier(Arc::new(verifier)),
    };
    let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(key.clone())));
    config.alpn_protocols = alpn.iter().map(|name| name.clone().into()).collect();
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.ignore_client_order = suites.is_some();
    config.enable_secret_extraction = true;
    config
}

/// Returns `provider` with only these suites. rustls speaks no version for which it has no suite.
fn limited(provider: &Arc<CryptoProvider>, suites: Option<&[CipherSuite]>) -> Arc<CryptoProvider> {
    let Some(suites) = suites else {
        return provider.clone();
    };
    let find = |&id| provider.cipher_suites.iter().find(|it| it.suite() == id);
    Arc::new(CryptoProvider {
        cipher_suites: suites.iter().filter_map(find).copied().collect(),
        ..CryptoProvider::clone(provider)
    })
}

/// Returns the suites in a form that can be hashed.
fn numbers(suites: Option<&[CipherSuite]>) -> Vec<u16> {
    suites.into_iter().flatten().map(|&it| it.into()).collect()
}

/// Enables session resumption. Each configuration has its own session cache and takes only its own
/// tickets, so a client cannot bypass `client_ca` by resuming a session from another configuration.
fn enable_resumption(config: &mut ServerConfig, tickets: Ticketer) {
    let store: Arc<dyn StoresServerSessions> = ServerSessionMemoryCache::new(STORED_SESSIONS);
    let tickets: Arc<dyn ProducesTickets> = Arc::new(tickets);
    config.session_storage = Arc::new(Unexpired(store));
    config.ticketer = Arc::new(Unexpired(tickets));
}
