//! Health answers in the forms that kube-proxy gives them, which cloud load balancers expect.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use hyper::header::HeaderValue;
use hyper::{Response, StatusCode};
use ringway_kube::sync_status::SyncSnapshot;
use serde_json::{Value, json};

use super::body::Body;
use super::routes::ok;
use crate::state::ProcessState;

/// What a Service's health-check port tells.
pub(crate) struct ServiceHealth {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) local_endpoints: AtomicUsize,
}

/// Why `/livez` fails, if the cluster gives a reason.
pub(super) fn liveness_failure(sync: &SyncSnapshot) -> Option<&'static str> {
    sync.is_stale()
        .then_some("a change has waited over a minute")
}

/// Likewise for `/healthz`.
pub(super) fn readiness_failure(sync: &SyncSnapshot) -> Option<&'static str> {
    liveness_failure(sync)
        .or(sync
            .last_updated
            .is_none()
            .then_some("waiting for the API server"))
        .or(sync.node_is_leaving.then_some("the node is being deleted"))
}

pub(super) fn process_health(
    sync: &SyncSnapshot,
    is_healthz: bool,
    reason: Option<&str>,
) -> Response<Body> {
    let time = |time: SystemTime| {
        jiff::Timestamp::try_from(time)
            .unwrap_or_default()
            .to_string()
    };
    // Go's zero time.
    let updated = (sync.last_updated).map_or_else(|| "0001-01-01T00:00:00Z".to_owned(), time);
    let family = json!({"lastUpdated": updated, "healthy": !sync.is_stale()});
    let mut body = family.clone();
    body["currentTime"] = time(SystemTime::now()).into();
    body["status"] = json!({"IPv4": family, "IPv6": family});
    if is_healthz {
        body["nodeEligible"] = (!sync.node_is_leaving).into();
    }
    if let Some(reason) = reason {
        body["reason"] = reason.into();
    }
    answer(reason.is_none(), &body)
}

pub(super) fn service_health(service: &ServiceHealth, process: &ProcessState) -> Response<Body> {
    let is_stale =
        (process.cluster.as_ref()).is_some_and(|sync_status| sync_status.read().is_stale());
    // Under a local policy a load balancer asks nothing else, so it must hear of a drain here.
    let is_healthy =
        !is_stale && process.lifecycle.now().is_live() && !process.lifecycle.now().is_draining();
    let count = service.local_endpoints.load(Relaxed);
    let body = json!({
        "service": {"namespace": service.namespace, "name": service.name},
        "localEndpoints": count,
        "serviceProxyHealthy": is_healthy,
    });
    let mut response = answer(is_healthy && count > 0, &body);
    (response.headers_mut()).insert("x-load-balancing-endpoint-weight", HeaderValue::from(count));
    response
}

fn answer(is_healthy: bool, body: &Value) -> Response<Body> {
    let mut response = ok("application/json", Body::whole(format!("{body}\n")));
    if !is_healthy {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    }
    response
}
