//! The Lease that chooses the one writer, and records the addresses that it is about to give.
//!
//! A writer that has lost the Lease without knowing, as after a pause, may still send a status.
//! So each new address is first promised in the Lease, which only succeeds over the version last
//! read, and every successor honours the promises. No clock is trusted with this.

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
    /// As last read or written.
    object: Value,
    /// When we first saw that version.
    since: Instant,
    is_held: bool,
}

impl Lease {
    /// The identity outlasts a restart, which then need not wait for its own Lease to run out.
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

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// Takes the Lease if it is free, and renews it if that is due.
    pub async fn acquire_or_renew(&mut self) -> Result<(), ApiError> {
        if self.is_held {
            return match self.since.elapsed() < RENEW_INTERVAL {
                true => Ok(()),
                false => self.write(self.object.clone()).await,
            };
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

    pub fn reservations(&self) -> Reservations {
        let text = self.object["metadata"]["annotations"][RESERVATIONS_ANNOTATION].as_str();
        serde_json::from_str(text.unwrap_or_default()).unwrap_or_default()
    }

    /// They may be acted on if the Lease [`is_held`](Self::is_held) afterwards.
    pub async fn reserve(&mut self, reservations: &Reservations) -> Result<(), ApiError> {
        let mut object = self.object.clone();
        object["metadata"]["annotations"][RESERVATIONS_ANNOTATION] =
            json!(reservations).to_string().into();
        self.write(object).await
    }

    async fn write(&mut self, mut object: Value) -> Result<(), ApiError> {
        let (method, path) = match object.is_null() {
            true => (Method::POST, self.collection()),
            false => (Method::PUT, format!("{}/{NAME}", self.collection())),
        };
        let now = format!("{:.6}", jiff::Timestamp::now());
        object["metadata"]["name"] = NAME.into();
        let spec = &mut object["spec"];
        if spec["holderIdentity"] != *self.identity {
            let transitions = spec["leaseTransitions"]
                .as_u64()
                .map_or(0, |count| count + 1);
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
        let object = Value::Object(object);
        if object != self.object {
            (self.object, self.since) = (object, Instant::now());
        }
    }

    fn collection(&self) -> String {
        format!(
            "/apis/coordination.k8s.io/v1/namespaces/{}/leases",
            self.api.namespace
        )
    }
}
