//! Health answers in the forms that kube-proxy gives them, which cloud load balancers expect.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use hyper::{Response, StatusCode};
use jiff::Timestamp;
use ringway_kube::sync_status::SyncSnapshot;
use serde_json::{Value, json};

use super::body::Body;
use super::response::ok;
use crate::state::ProcessState;

/// The state that a Service's `healthCheckNodePort` reports.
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

/// Why `/healthz` fails, if the cluster gives a reason.
pub(super) fn readiness_failure(sync: &SyncSnapshot) -> Option<&'static str> {
    let is_waiting = sync.last_updated.is_none();
    liveness_failure(sync)
        .or(is_waiting.then_some("waiting for the API server"))
        .or(sync.node_is_leaving.then_some("the node is being deleted"))
}

/// The answer of `/healthz` or `/livez` in a Kubernetes role. It fails if there is a `reason`.
pub(super) fn process_health(
    sync: &SyncSnapshot,
    is_healthz: bool,
    reason: Option<&str>,
) -> Response<Body> {
    const GO_ZERO_TIME: &str = "0001-01-01T00:00:00Z";
    let time = |time: SystemTime| Timestamp::try_from(time).unwrap_or_default().to_string();
    let updated = sync.last_updated.map_or(GO_ZERO_TIME.to_owned(), time);
    let family = json!({"lastUpdated": updated, "healthy": !sync.is_stale()});
    let mut body = family.clone();
    body["currentTime"] = time(SystemTime::now()).into();
    body["status"] = json!({"IPv4": family, "IPv6": family});
    if sync.is_from_state_file {
        body["fromStateFile"] = true.into();
    }
    if is_healthz {
        body["nodeEligible"] = (!sync.node_is_leaving).into();
    }
    if let Some(reason) = reason {
        body["reason"] = reason.into();
    }
    answer(reason.is_none(), &body)
}

/// The answer of a Service's health-check port. It passes only with a local endpoint.
pub(super) fn service_health(service: &ServiceHealth, process: &ProcessState) -> Response<Body> {
    let cluster = process.cluster.as_ref();
    let is_stale = cluster.is_some_and(|cluster| cluster.read().is_stale());
    let now = process.lifecycle.now();
    // With `externalTrafficPolicy: Local` a load balancer probes only this port, so a drain must
    // show here.
    let is_healthy = !is_stale && now.is_live() && !now.is_draining();
    let count = service.local_endpoints.load(Relaxed);
    let body = json!({
        "service": {"namespace": service.namespace, "name": service.name},
        "localEndpoints": count,
        "serviceProxyHealthy": is_healthy,
    });
    let mut response = answer(is_healthy && count > 0, &body);
    let headers = response.headers_mut();
    headers.insert("x-load-balancing-endpoint-weight", count.into());
    response
}

fn answer(is_healthy: bool, body: &Value) -> Response<Body> {
    let mut response = ok("application/json", Body::whole(format!("{body}\n")));
    if !is_healthy {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    }
    response
}
