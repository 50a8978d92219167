//! A pool's settings for TLS towards its backends.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;

/// The rustls configuration and the server name to use with a pool's backends.
#[derive(Clone)]
pub struct BackendTlsConfig {
    pub configs: Arc<dyn ClientConfigs>,
    /// The name to expect. With `None` it is each backend's own DNS name, or else its address.
    pub server_name: Option<ServerName<'static>>,
    /// Whether PostgreSQL's SSLRequest comes before the handshake.
    pub starttls: bool,
}

/// Gives each handshake with a backend its configuration, which holds the sessions to resume.
pub trait ClientConfigs: Send + Sync {
    fn current(&self) -> Arc<ClientConfig>;
}

impl BackendTlsConfig {
    /// The name that a backend's certificate must have.
    pub(crate) fn name_of(&self, host: Option<&str>, ip: IpAddr) -> ServerName<'static> {
        let of_host = || ServerName::try_from(host?.trim_end_matches('.').to_owned()).ok();
        let name = self.server_name.clone().or_else(of_host);
        name.unwrap_or_else(|| ip.into())
    }
}

impl PartialEq for BackendTlsConfig {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.configs, &other.configs)
            && self.server_name == other.server_name
            && self.starttls == other.starttls
    }
}

impl fmt::Debug for BackendTlsConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BackendTlsConfig({:?})", self.server_name)
    }
}

impl Eq for BackendTlsConfig {}
