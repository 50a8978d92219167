//! Leader election. The Lease's holder is the only replica that writes VIPs to Services, and the
//! Lease records the VIPs that it is about to assign.
//!
//! A leader that has lost the Lease without knowing, as after a pause, may still write a status. So
//! each new address is first reserved in the Lease. That update fails if the Lease's
//! `resourceVersion` has changed, and every later leader honours the reservations. This does not
//! depend on any clock.
//!
//! The Lease also carries the list of [`Replicas`], which any replica may write.

use std::collections::BTreeSet;
use std::time::Duration;

use hyper::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::allocate::Reservations;
use super::replicas::Replicas;
use crate::client::{Api, ApiError};

const NAME: &str = "ringway-edge";
const RESERVATIONS_ANNOTATION: &str = "ringway/promised-addresses";
const REPLICAS_ANNOTATION: &str = "ringway/replicas";
/// How often the holder writes before it gives way, while other replicas renew their entries.
const MAX_ATTEMPTS: usize = 4;
/// A gap of this length between two answers is an outage of the API server.
const OUTAGE: Duration = Duration::from_secs(4);
const DURATION: Duration = Duration::from_secs(6);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);

pub struct Lease {
    api: Api,
    identity: String,
    /// The Lease as last read or written.
    object: Value,
    /// When we first saw its spec.
    since: Instant,
    last_answer: Instant,
    replicas: Replicas,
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
            last_answer: Instant::now(),
            replicas: Replicas::default(),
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
                self.hold(None).await?;
            }
            return Ok(());
        }
        self.read().await?;
        let spec = &self.object["spec"];
        let holder = spec["holderIdentity"].as_str().unwrap_or_default();
        let duration = spec["leaseDurationSeconds"]
            .as_u64()
            .map_or(DURATION, Duration::from_secs);
        if holder.is_empty() || holder == self.identity || self.since.elapsed() >= duration {
            self.hold(None).await?;
        }
        Ok(())
    }

    pub(super) async fn read(&mut self) -> Result<(), ApiError> {
        match self.api.get(&format!("{}/{NAME}", self.collection())).await {
            Ok(answer) => self.note(serde_json::from_slice(&answer)?),
            Err(error) if error.is(StatusCode::NOT_FOUND) => self.object = Value::Null,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub(super) fn reservations(&self) -> Reservations {
        self.annotation(RESERVATIONS_ANNOTATION)
    }

    /// Writes the reservations. They count only if the Lease [`is_held`](Self::is_held) afterwards.
    pub(super) async fn reserve(&mut self, reservations: &Reservations) -> Result<(), ApiError> {
        self.hold(Some(reservations)).await
    }

    /// Returns the Nodes that had a replica at the API server's last answer.
    pub(super) fn live_replicas(&self) -> BTreeSet<String> {
        self.replicas.live(self.last_answer)
    }

    /// Adds, renews or removes this replica's entry, if that is due.
    pub(super) async fn list_replica(
        &mut self,
        node: &str,
        is_serving: bool,
    ) -> Result<(), ApiError> {
        for _ in 0..MAX_ATTEMPTS {
            let entries = self.replicas.renewal(node, is_serving, Instant::now());
            let Some(entries) = entries.filter(|_| !self.object.is_null()) else {
                break;
            };
            let mut object = self.object.clone();
            object["metadata"]["annotations"][REPLICAS_ANNOTATION] =
                json!(entries).to_string().into();
            if self.write(object).await? {
                break;
            }
        }
        Ok(())
    }

    /// Takes or renews the Lease, unless its spec has changed since we last saw it.
    async fn hold(&mut self, reservations: Option<&Reservations>) -> Result<(), ApiError> {
        self.is_held = false;
        let known = self.object["spec"].clone();
        for _ in 0..MAX_ATTEMPTS {
            let mut object = self.object.clone();
            if let Some(reservations) = reservations {
                object["metadata"]["annotations"][RESERVATIONS_ANNOTATION] =
                    json!(reservations).to_string().into();
            }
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
            self.is_held = self.write(object).await?;
            if self.is_held || self.object["spec"] != known {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether it was written. If another has written first, this reads that version.
    async fn write(&mut self, object: Value) -> Result<bool, ApiError> {
        let (method, path) = if self.object.is_null() {
            (Method::POST, self.collection())
        } else {
            (Method::PUT, format!("{}/{NAME}", self.collection()))
        };
        match self.api.send(method, &path, &object).await {
            Ok(answer) => self.note(serde_json::from_slice(&answer)?),
            Err(error) if error.is(StatusCode::CONFLICT) => {
                let known = self.object["spec"].clone();
                self.read().await?;
                self.is_held &= self.object["spec"] == known;
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn annotation<T: Default + DeserializeOwned>(&self, name: &str) -> T {
        let text = self.object["metadata"]["annotations"][name].as_str();
        serde_json::from_str(text.unwrap_or_default()).unwrap_or_default()
    }

    fn note(&mut self, object: serde_json::Map<String, Value>) {
        let mut object = Value::Object(object);
        // Setting a field of anything but a map or null would panic.
        for path in ["/metadata", "/metadata/annotations", "/spec"] {
            if let Some(odd) = object.pointer_mut(path).filter(|it| !it.is_object()) {
                odd.take();
            }
        }
        let now = Instant::now();
        if object["spec"] != self.object["spec"] {
            self.since = now;
        }
        self.object = object;
        let last_answer = std::mem::replace(&mut self.last_answer, now);
        if now >= last_answer + OUTAGE {
            self.replicas.excuse(last_answer, now);
        }
        self.replicas
            .note(self.annotation(REPLICAS_ANNOTATION), now);
    }

    fn collection(&self) -> String {
        let namespace = &self.api.namespace;
        format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
    }
}
