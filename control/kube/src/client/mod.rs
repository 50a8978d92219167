//! Requests to the API server. kube-rs reads the kubeconfig and handles TLS, and we parse the JSON
//! ourselves.

mod credentials;
mod error;
mod transport;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue, USER_AGENT};
use hyper::{Method, Request, StatusCode, Uri};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use self::error::error_chain;
pub(crate) use self::error::{ApiError, Status};
use self::transport::Transport;
use crate::objects::decode;

/// How long the server may be silent in a request. Nothing else shows that its address has failed
/// over and left our connection dead.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The timeout for a whole body, unless it is a watch.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// etcd keeps an object to 1.5 MiB, and a page is 500 objects that are far smaller in practice.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Api {
    transport: Arc<Mutex<Transport>>,
    timeout: Duration,
    pub server: Uri,
    /// The certificates that are trusted for the server, in DER. None if the system's are.
    pub authorities: Arc<[Vec<u8>]>,
    /// The namespace of our pod, or of the kubeconfig's context.
    pub namespace: String,
}

impl Api {
    /// Reads `kubeconfig`, or else the pod's service account, without connecting. `server`
    /// overrides their address. Requests run on the calling runtime.
    pub async fn new(kubeconfig: Option<&Path>, server: Option<Uri>) -> Result<Self, String> {
        let mut config = match kubeconfig {
            Some(path) => {
                let unusable =
                    |error| format!("cannot use {}: {}", path.display(), error_chain(&error));
                let file =
                    ringway_host::files::access(path, |path| Ok(Kubeconfig::read_from(path)))
                        .map_err(|error| format!("cannot read {}: {error}", path.display()))?
                        .map_err(unusable)?;
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                    .await
                    .map_err(unusable)?
            }
            None => kube::Config::incluster().map_err(|error| {
                let cause = error_chain(&error);
                format!("this is no pod with a service account ({cause}); give --kubeconfig")
            })?,
        };
        config.cluster_url = server.unwrap_or(config.cluster_url);
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.default_retry = false;
        let agent = concat!("ringway/", env!("CARGO_PKG_VERSION"));
        config
            .headers
            .push((USER_AGENT, HeaderValue::from_static(agent)));
        Ok(Self {
            server: config.cluster_url.clone(),
            authorities: config.root_cert.clone().unwrap_or_default().into(),
            namespace: config.default_namespace.clone(),
            transport: Arc::new(Mutex::new(Transport::new(config))),
            timeout: TIMEOUT,
        })
    }

    /// Loads the credentials now, which the first request would do otherwise.
    pub async fn load_credentials(&self) -> Result<(), String> {
        self.transport.lock().await.prepare().await.map(drop)
    }

    /// Returns a client that waits this long for the server, in place of [`TIMEOUT`].
    pub(crate) fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            timeout,
            ..self.clone()
        }
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Vec<u8>, ApiError> {
        self.read_body(self.open(path).await?).await
    }

    /// Sends `object` and returns the response's body. A `PATCH` is a JSON merge patch.
    pub(crate) async fn send(
        &self,
        method: Method,
        path: &str,
        object: &serde_json::Value,
    ) -> Result<Vec<u8>, ApiError> {
        let body = object.to_string().into();
        self.read_body(self.request(method, path, body).await?)
            .await
    }

    /// Starts a `GET` and returns its body as a stream. Pass a failure of that stream to
    /// [`note_failure`](Self::note_failure).
    pub(crate) async fn open(&self, path: &str) -> Result<Body, ApiError> {
        self.request(Method::GET, path, Vec::new()).await
    }

    /// Has later requests use new connections or credentials, if the error calls for them.
    pub(crate) async fn note_failure(&self, error: ApiError) -> ApiError {
        if matches!(error, ApiError::Timeout | ApiError::Unreachable(_)) {
            self.transport.lock().await.reconnect();
        } else if error.is(StatusCode::UNAUTHORIZED) {
            self.transport.lock().await.reauthenticate();
        }
        error
    }

    async fn request(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Body, ApiError> {
        let prepared = self.transport.lock().await.prepare().await;
        let (client, authorization) = prepared.map_err(ApiError::Credentials)?;
        let content_type = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let mut request = Request::builder()
            .method(method)
            .uri(path)
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, content_type)
            .body(Body::from(body))
            .map_err(|error| ApiError::unreachable(&error))?;
        let authorization = authorization.map(|value| (AUTHORIZATION, value));
        request.headers_mut().extend(authorization);
        let error = match timeout(self.timeout, client.send(request)).await {
            Ok(Ok(response)) if response.status().is_success() => return Ok(response.into_body()),
            Ok(Ok(response)) => {
                let code = response.status().as_u16();
                let body = self.read_body(response.into_body()).await?;
                let mut refusal: Status = decode::without_nulls(&body).unwrap_or_default();
                refusal.code = code;
                refusal.into()
            }
            Ok(Err(error)) => ApiError::unreachable(&error),
            Err(_) => ApiError::Timeout,
        };
        Err(self.note_failure(error).await)
    }

    async fn read_body(&self, body: Body) -> Result<Vec<u8>, ApiError> {
        let mut body = Limited::new(body, MAX_RESPONSE_BYTES);
        let mut bytes = Vec::new();
        let end = Instant::now() + BODY_TIMEOUT;
        let error = loop {
            match timeout_at(end.min(Instant::now() + self.timeout), body.frame()).await {
                Ok(Some(Ok(frame))) => {
                    bytes.extend_from_slice(frame.data_ref().map_or(&[], |it| it))
                }
                Ok(None) => return Ok(bytes),
                Ok(Some(Err(error))) => break ApiError::unreachable(&*error),
                Err(_) => break ApiError::Timeout,
            }
        };
        Err(self.note_failure(error).await)
    }
}
