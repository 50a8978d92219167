//! Leader election. The Lease's holder is the only replica that writes VIPs to Services, and the
//! Lease records the VIPs that it is about to assign.
//!
//! A leader that has lost the Lease without knowing, as after a pause, may still write a status. So
//! each new address is first reserved in the Lease. That update fails if the Lease's
//! `resourceVersion` has changed, and every later leader honours the reservations. This does not
//! depend on any clock.

use std::time::Duration;

use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::allocate::Reservations;
use crate::client::{Api, ApiError};

const NAME: &str = "ringway-edge";
const RESERVATIONS_ANNOTATION: &str = "ringway/promised-addresses";
const DURATION: Duration = Duration::from_secs(6);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);

pub struct Lease {
    api: Api,
    identity: String,
    /// The Lease as last read or written.
    object: Value,
    /// When we first saw that version.
    since: Instant,
    is_held: bool,
}

impl Lease {
    /// Creates a candidate. Its identity outlasts a restart, so that the new process need not wait
    /// for its own Lease to expire.
    pub fn new(api: Api, host: &str) -> Self {
        let network = ringway_host::process::network_namespace().unwrap_or(0);
        Self {
            api,
            identity: format!("{host}_{network}"),
            object: Value::Null,
            since: Instant::now(),
            is_held: false,
        }
    }

    pub(super) fn is_held(&self) -> bool {
        self.is_held
    }

    /// Takes the Lease if it is free, and renews it if that is due.
    pub(super) async fn acquire_or_renew(&mut self) -> Result<(), ApiError> {
        if self.is_held {
            if self.since.elapsed() >= RENEW_INTERVAL {
                self.write(self.object.clone()).await?;
            }
            return Ok(());
        }
        match self.api.get(&format!("{}/{NAME}", self.collection())).await {
            Ok(answer) => self.note(serde_json::from_slice(&answer)?),
            Err(error) if error.is(StatusCode::NOT_FOUND) => self.object = Value::Null,
            Err(error) => return Err(error),
        }
        let spec = &self.object["spec"];
        let holder = spec["holderIdentity"].as_str().unwrap_or_default();
        let duration = spec["leaseDurationSeconds"]
            .as_u64()
            .map_or(DURATION, Duration::from_secs);
        if holder.is_empty() || holder == self.identity || self.since.elapsed() >= duration {
            self.write(self.object.clone()).await?;
        }
        Ok(())
    }

    pub(super) fn reservations(&self) -> Reservations {
        let text = self.object["metadata"]["annotations"][RESERVATIONS_ANNOTATION].as_str();
        serde_json::from_str(text.unwrap_or_default()).unwrap_or_default()
    }

    /// Writes the reservations. They count only if the Lease [`is_held`](Self::is_held) afterwards.
    pub(super) async fn reserve(&mut self, reservations: &Reservations) -> Result<(), ApiError> {
        let mut object = self.object.clone();
        object["metadata"]["annotations"][RESERVATIONS_ANNOTATION] =
            json!(reservations).to_string().into();
        self.write(object).await
    }

    async fn write(&mut self, mut object: Value) -> Result<(), ApiError> {
        let (method, path) = if object.is_null() {
            (Method::POST, self.collection())
        } else {
            (Method::PUT, format!("{}/{NAME}", self.collection()))
        };
        let now = format!("{:.6}", jiff::Timestamp::now());
        object["metadata"]["name"] = NAME.into();
        let spec = &mut object["spec"];
        if spec["holderIdentity"] != *self.identity {
            let transitions = spec["leaseTransitions"]
                .as_u64()
                .map_or(0, |count| count.saturating_add(1));
            *spec = json!({"holderIdentity": self.identity, "acquireTime": now, "leaseTransitions": transitions});
        }
        spec["renewTime"] = now.into();
        spec["leaseDurationSeconds"] = DURATION.as_secs().into();

        self.is_held = false;
        match self.api.send(method, &path, &object).await {
            Ok(answer) => self.note(serde_json::from_slice(&answer)?),
            Err(error) if error.is(StatusCode::CONFLICT) => return Ok(()),
            Err(error) => return Err(error),
        }
        self.is_held = true;
        Ok(())
    }

    fn note(&mut self, object: serde_json::Map<String, Value>) {
        let mut object = Value::Object(object);
        // Setting a field of anything but a map or null would panic.
        for path in ["/metadata", "/metadata/annotations", "/spec"] {
            if let Some(odd) = object.pointer_mut(path).filter(|it| !it.is_object()) {
                odd.take();
            }
        }
        if object != self.object {
            self.object = object;
            self.since = Instant::now();
        }
    }

    fn collection(&self) -> String {
        let namespace = &self.api.namespace;
        format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
    }
}
