//! The pool of connections to the API server, and the credentials that go with them.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::HeaderValue;
use ringway_host::files;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::credentials::{Credentials, Source, THREADS};
use super::error::error_chain;

const MAX_CA_BYTES: u64 = 16 << 20;

pub(super) struct Transport {
    config: kube::Config,
    source: Option<Source>,
    credentials: Option<Credentials>,
    client: Option<kube::Client>,
    /// Whether the next request needs a new client, and so new connections.
    is_stale: bool,
}

impl Transport {
    pub(super) fn new(mut config: kube::Config) -> Self {
        Self {
            source: Source::take_from(&mut config.auth_info),
            config,
            credentials: None,
            client: None,
            is_stale: true,
        }
    }

    /// Returns the client and the `Authorization` header for a request, renewed if that is due.
    pub(super) async fn prepare(&mut self) -> Result<(kube::Client, Option<HeaderValue>), String> {
        let is_due = |credentials: &Credentials| Instant::now() >= credentials.renew_at;
        if let Some(source) = &self.source
            && self.credentials.as_ref().is_none_or(is_due)
        {
            source.renew(&mut self.credentials).await?;
            self.is_stale |= self.identity().is_some();
        }
        let client = match self.client.clone() {
            Some(client) if !self.is_stale => client,
            // The old client will do if a file is missing, as during a certificate's rotation.
            old => self.build().await.or_else(|cause| old.ok_or(cause))?,
        };
        self.client = Some(client.clone());
        self.is_stale = false;
        let credentials = self.credentials.as_ref();
        Ok((client, credentials.and_then(|it| it.authorization.clone())))
    }

    /// Gives up the idle connections. If one has failed, the others lead to the same dead server.
    pub(super) fn reconnect(&mut self) {
        self.is_stale = true;
    }

    /// Has the credentials read again, after the API server has refused them.
    pub(super) fn reauthenticate(&mut self) {
        self.is_stale = true;
        if let Some(credentials) = &mut self.credentials {
            credentials.renew_at = Instant::now();
        }
    }

    fn identity(&self) -> Option<&(String, String)> {
        self.credentials.as_ref()?.identity.as_ref()
    }

    /// Builds a client on another thread, since that reads the certificate files.
    async fn build(&self) -> Result<kube::Client, String> {
        let mut config = self.config.clone();
        if let Some((certificate, key)) = self.identity() {
            config.auth_info.client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
            config.auth_info.client_key_data = Some(BASE64_STANDARD.encode(key).into());
        }
        let runtime = Handle::current();
        let build = move || {
            // kube-rs would read a pod's CA file during handshakes, on the thread of the watches.
            let ca_file = config.root_cert_file.take();
            config.root_cert = ca_file.as_deref().and_then(read_ca).or(config.root_cert);
            let _entered = runtime.enter();
            kube::Client::try_from(config).map_err(|error| error_chain(&error))
        };
        let built = THREADS.run_within(2 * files::TIMEOUT, build).await;
        let built = built.unwrap_or_else(|error| Err(error.to_string()));
        built.map_err(|cause| format!("cannot use the credentials: {cause}"))
    }
}

fn read_ca(path: &Path) -> Option<Vec<Vec<u8>>> {
    let pem = files::read(path, MAX_CA_BYTES).ok()?;
    let certificates = CertificateDer::pem_slice_iter(&pem).map(|it| Some(it.ok()?.to_vec()));
    let certificates: Vec<_> = certificates.collect::<Option<_>>()?;
    (!certificates.is_empty()).then_some(certificates)
}
