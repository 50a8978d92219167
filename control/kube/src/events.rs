//! Warning Events on Services, which `kubectl describe` shows.
//!
//! An Event's name is a digest of its content, so the API server itself refuses a duplicate,
//! whether from another node or from this one after a restart.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, StatusCode};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::client::{Api, ApiError};
use crate::digest::digest;
use crate::objects::{Id, Service};
use crate::sync_status::SyncStatus;
use crate::warning::{EventReason, Warning};

/// The API server drops an Event after an hour, so an active warning is sent again this often.
const RENEW_INTERVAL: Duration = Duration::from_mins(10);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const SEND_GAP: Duration = Duration::from_millis(20);
const MAX_PER_SERVICE: usize = 20;

/// Records each Service's active warnings, in the log and as Events.
#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    active: Mutex<BTreeMap<Id, ActiveWarnings>>,
    wake: Notify,
    sync_status: Arc<SyncStatus>,
}

struct ActiveWarnings {
    uid: String,
    /// Each warning, and when it is next due to be sent.
    warnings: BTreeMap<Warning, Instant>,
}

impl Recorder {
    /// Spawns the task that sends Events on the calling runtime. `host` is shown as their source.
    pub fn start(api: Api, host: String, sync_status: Arc<SyncStatus>) -> Self {
        let recorder = Self(Arc::new(Shared {
            active: Mutex::default(),
            wake: Notify::new(),
            sync_status,
        }));
        tokio::spawn(recorder.clone().send_forever(api, host));
        recorder
    }

    /// Replaces a Service's warnings. Only the new ones are logged and sent at once.
    pub fn set(&self, service: &Service, warnings: Vec<Warning>) {
        let old = self.remove(&service.id);
        let old = old.filter(|old| old.uid == service.uid);
        let mut active = BTreeMap::new();
        for warning in warnings {
            if active.len() == MAX_PER_SERVICE || active.contains_key(&warning) {
                continue;
            }
            let due = old.as_ref().and_then(|old| old.warnings.get(&warning));
            if due.is_none() {
                let reason = format!("{:?}", warning.reason);
                warn!(service = %service.id, reason, "{}", warning.message);
            }
            active.insert(warning, due.copied().unwrap_or_else(Instant::now));
        }
        if !active.is_empty() {
            self.0.sync_status.lock().warnings += active.len();
            let active = ActiveWarnings {
                uid: service.uid.clone(),
                warnings: active,
            };
            self.0.active.lock().insert(service.id.clone(), active);
            self.0.wake.notify_one();
        }
    }

    /// Drops the warnings of a Service that is no longer ours.
    pub fn forget(&self, service: &Id) {
        self.remove(service);
    }

    fn remove(&self, service: &Id) -> Option<ActiveWarnings> {
        let old = self.0.active.lock().remove(service)?;
        self.0.sync_status.lock().warnings -= old.warnings.len();
        Some(old)
    }

    async fn send_forever(self, api: Api, host: String) {
        let mut last_refusal = String::new();
        loop {
            for (id, uid, warning) in self.due() {
                match create(&api, &host, &id, &uid, &warning, None).await {
                    Ok(()) => {}
                    Err(error) if error.is(StatusCode::CONFLICT) => {}
                    // A retry would not help here, for example if RBAC forbids the request.
                    Err(
                        error @ ApiError::Refused {
                            code: 400 | 403 | 404 | 422,
                            ..
                        },
                    ) => {
                        self.0.sync_status.note_api_error();
                        let cause = error.to_string();
                        if cause != last_refusal {
                            warn!(service = %id, cause, "cannot record an Event");
                            last_refusal = cause;
                        }
                    }
                    Err(_) => {
                        self.0.sync_status.note_api_error();
                        sleep(RETRY_DELAY).await;
                        break;
                    }
                }
                self.postpone(&id, &warning);
                sleep(SEND_GAP).await;
            }
            let _ = timeout(RETRY_DELAY, self.0.wake.notified()).await;
        }
    }

    fn due(&self) -> Vec<(Id, String, Warning)> {
        let now = Instant::now();
        let mut all = Vec::new();
        for (id, active) in self.0.active.lock().iter() {
            let due = active.warnings.iter().filter(|&(_, &due)| due <= now);
            all.extend(due.map(|(warning, _)| (id.clone(), active.uid.clone(), warning.clone())));
        }
        all
    }

    fn postpone(&self, id: &Id, warning: &Warning) {
        let mut active = self.0.active.lock();
        let found = active.get_mut(id);
        if let Some(due) = found.and_then(|found| found.warnings.get_mut(warning)) {
            *due = Instant::now() + RENEW_INTERVAL;
        }
    }
}

/// Creates an Event. One that reports a change, and not a state, has the `version` of the Service
/// that was changed, so that it is recorded each time.
pub(crate) async fn create(
    api: &Api,
    host: &str,
    service: &Id,
    uid: &str,
    Warning { reason, message }: &Warning,
    version: Option<&str>,
) -> Result<(), ApiError> {
    let (namespace, name) = service.parts();
    let is_normal = *reason == EventReason::AddressAssigned;
    let reason = format!("{reason:?}");
    let subject = format!("{uid}{}", version.unwrap_or_default());
    let now = format!("{:.0}", jiff::Timestamp::now());
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": format!("{name}.{:016x}", digest([&subject, &reason, message]))},
        "involvedObject": {
            "apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid,
        },
        "type": if is_normal { "Normal" } else { "Warning" },
        "reason": reason,
        "message": message,
        "source": {"component": "ringway", "host": host},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    let path = format!("/api/v1/namespaces/{namespace}/events");
    api.send(Method::POST, &path, &event).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_the_same_in_every_release() {
        let Warning { reason, message } = Warning::bind_failed("a", "taken");
        assert_eq!(
            digest(["uid", &format!("{reason:?}"), &message]),
            0x9e2d_c00b_f9ec_4885
        );
    }
}
