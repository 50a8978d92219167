//! Maps each HTTP request to its response.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use ringway_host::blocking::BlockingError;

use super::body::Body;
use super::cluster::{self, ServiceHealth};
use super::response::{ok, plain};
use crate::report::metrics;
use crate::report::status::{self, Selection};
use crate::state::ProcessState;

const PAGE: &str = concat!(
    include_str!("page/index.html"),
    "<style>\n",
    include_str!("page/style.css"),
    "</style>\n<script type=\"module\">\n",
    include_str!("page/dom.js"),
    include_str!("page/script.js"),
    "</script>\n"
);

/// What an HTTP server is for.
#[derive(Clone)]
pub(super) enum ServerKind {
    /// The process's own health or metrics address.
    Process(RouteSet),
    /// A Service's health-check port, which gives one answer on every path.
    Service(Arc<ServiceHealth>),
}

/// Which routes an address has. One address may have both kinds.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct RouteSet {
    pub(super) health: bool,
    pub(super) metrics: bool,
}

impl RouteSet {
    pub(super) const HEALTH: Self = Self {
        health: true,
        metrics: false,
    };
    pub(super) const METRICS: Self = Self {
        health: false,
        metrics: true,
    };

    pub(super) fn with(self, other: Self) -> Self {
        Self {
            health: self.health || other.health,
            metrics: self.metrics || other.metrics,
        }
    }
}

pub(super) async fn respond(
    request: &Request<Incoming>,
    kind: &ServerKind,
    process: Arc<ProcessState>,
) -> Response<Body> {
    // HAProxy probes with OPTIONS unless told otherwise.
    if ![Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method()) {
        let mut response = plain(StatusCode::METHOD_NOT_ALLOWED, "these routes are read-only");
        let allowed = HeaderValue::from_static("GET, HEAD, OPTIONS");
        response.headers_mut().insert(header::ALLOW, allowed);
        return response;
    }
    let routes = match kind {
        ServerKind::Process(routes) => routes,
        ServerKind::Service(service) => return cluster::service_health(service, &process),
    };
    match request.uri().path() {
        path @ ("/healthz" | "/livez") if routes.health => health(&process, path == "/healthz"),
        _ if !routes.metrics => plain(StatusCode::NOT_FOUND, "not found; try /healthz or /livez"),
        "/metrics" => {
            let body = Body::written_by(|out| metrics::write(process, out));
            written(metrics::CONTENT_TYPE, body.await)
        }
        "/status.json" => match selection(request.uri().query().unwrap_or_default()) {
            Ok(selection) => {
                let body =
                    Body::written_by(move |out| Ok(status::write(&process, &selection, out)?));
                written("application/json", body.await)
            }
            Err(cause) => plain(StatusCode::BAD_REQUEST, cause),
        },
        "/" => ok("text/html; charset=utf-8", Body::whole(PAGE)),
        _ => plain(
            StatusCode::NOT_FOUND,
            "not found; try /, /metrics or /status.json",
        ),
    }
}

/// Answers `/healthz` or `/livez`, and counts the answer.
fn health(process: &ProcessState, is_healthz: bool) -> Response<Body> {
    let sync = process.cluster.as_ref().map(|cluster| cluster.read());
    let now = process.lifecycle.now();
    let stalled = (!now.is_live()).then_some("a worker is stalled");
    let (counters, reason) = if is_healthz {
        let draining = now.is_draining().then_some("draining");
        let not_ready = sync.as_ref().and_then(cluster::readiness_failure);
        (&process.healthz, stalled.or(draining).or(not_ready))
    } else {
        let not_live = sync.as_ref().and_then(cluster::liveness_failure);
        (&process.livez, stalled.or(not_live))
    };
    let (count, status) = match reason {
        None => (&counters.ok, StatusCode::OK),
        Some(_) => (&counters.unavailable, StatusCode::SERVICE_UNAVAILABLE),
    };
    count.fetch_add(1, Relaxed);
    match sync {
        Some(sync) => cluster::process_health(&sync, is_healthz, reason),
        None => plain(status, reason.unwrap_or("ok")),
    }
}

/// Parses the query string of `/status.json`.
fn selection(query: &str) -> Result<Selection, &'static str> {
    let mut selection = Selection::default();
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        let number = || value.parse().or(Err("offset and limit are whole numbers"));
        match &*key {
            "match" => selection.text = value.trim().to_lowercase(),
            "problems" => {
                selection.problems = value.parse().or(Err("problems is true or false"))?
            }
            "offset" => selection.offset = number()?,
            "limit" => selection.limit = Some(number()?),
            _ => {}
        }
    }
    Ok(selection)
}

/// Responds with a streamed body, or with 503 if no thread was free to write it.
fn written(content_type: &'static str, body: Result<Body, BlockingError>) -> Response<Body> {
    match body {
        Ok(body) => ok(content_type, body),
        Err(error) => plain(StatusCode::SERVICE_UNAVAILABLE, &error.to_string()),
    }
}
