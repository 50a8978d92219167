//! Requests to the API server. kube-rs handles credentials and TLS, and we parse the JSON
//! ourselves.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderValue, USER_AGENT};
use hyper::{Method, Request, StatusCode, Uri};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::Deserialize;
use tokio::time::timeout;

/// The timeout for a response's headers, and again for its body unless it is a watch.
const TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// etcd keeps an object to 1.5 MiB, and a page is 500 objects that are far smaller in practice.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    pub server: Uri,
    /// The namespace of our pod, or of the kubeconfig's context.
    pub namespace: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("{message} (HTTP {code})")]
    Refused { code: u16, message: String },
    #[error("{0}")]
    Unreachable(String),
    #[error("it does not answer")]
    Timeout,
    #[error("it sent an object of over {0} bytes")]
    ObjectTooLarge(u64),
    #[error("the answer cannot be read: {0}")]
    InvalidJson(#[from] serde_json::Error),
}

/// The `Status` object with which the API server explains a refusal.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    code: u16,
    message: String,
}

impl Api {
    /// Reads the credentials from `kubeconfig`, or else from the pod's service account, without
    /// connecting. `server` overrides their address. Requests run on the calling runtime.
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
            namespace: config.default_namespace.clone(),
            client: kube::Client::try_from(config)
                .map_err(|error| format!("cannot use the credentials: {}", error_chain(&error)))?,
        })
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Bytes, ApiError> {
        read_body(self.open(path).await?).await
    }

    /// Sends `object` and returns the response's body. A `PATCH` is a JSON merge patch.
    pub(crate) async fn send(
        &self,
        method: Method,
        path: &str,
        object: &serde_json::Value,
    ) -> Result<Bytes, ApiError> {
        let body = object.to_string().into();
        read_body(self.request(method, path, body).await?).await
    }

    /// Starts a `GET` and returns its body as a stream.
    pub(crate) async fn open(&self, path: &str) -> Result<Body, ApiError> {
        self.request(Method::GET, path, Vec::new()).await
    }

    async fn request(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Body, ApiError> {
        let content_type = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, content_type)
            .body(Body::from(body))
            .map_err(|error| ApiError::unreachable(&error))?;
        let response = timeout(TIMEOUT, self.client.send(request))
            .await
            .map_err(|_| ApiError::Timeout)?
            .map_err(|error| ApiError::unreachable(&error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let body = read_body(response.into_body()).await?;
        let mut refusal: Status = serde_json::from_slice(&body).unwrap_or_default();
        refusal.code = status.as_u16();
        Err(refusal.into())
    }
}

impl ApiError {
    pub(crate) fn is(&self, status: StatusCode) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == status.as_u16())
    }

    pub(crate) fn unreachable(error: &dyn Error) -> Self {
        Self::Unreachable(error_chain(error))
    }
}

impl From<Status> for ApiError {
    fn from(Status { code, mut message }: Status) -> Self {
        const MAX_BYTES: usize = 500;
        message.truncate(message.floor_char_boundary(MAX_BYTES));
        Self::Refused { code, message }
    }
}

async fn read_body(body: Body) -> Result<Bytes, ApiError> {
    match timeout(TIMEOUT, Limited::new(body, MAX_RESPONSE_BYTES).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) => Err(ApiError::unreachable(&*error)),
        Err(_) => Err(ApiError::Timeout),
    }
}

/// Formats an error and its sources, without repeats. Each is cut to its first line, because a YAML
/// error goes on to quote the file, which may hold a token.
fn error_chain(error: &dyn Error) -> String {
    let mut text = String::new();
    let mut next = Some(error);
    while let Some(error) = next {
        let message = error.to_string();
        let line = message.lines().next().unwrap_or_default();
        if !text.contains(line) {
            text += if text.is_empty() { "" } else { ": " };
            text += line;
        }
        next = error.source();
    }
    text
}
