//! Warning Events on Services, which `kubectl describe` shows.
//!
//! An Event is named after what it says, so the API server itself refuses a repeat, be it from
//! another node or from this one after a restart.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::{Method, StatusCode};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::client::{Api, ApiError};
use crate::objects::{Id, Service};
use crate::sync_status::SyncStatus;

/// The API server drops an Event after an hour, so one that still holds is offered again.
const RENEW_INTERVAL: Duration = Duration::from_mins(10);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const SEND_GAP: Duration = Duration::from_millis(20);
const MAX_PER_SERVICE: usize = 20;
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Warning {
    /// One word in camel case, which people filter by.
    pub reason: &'static str,
    pub message: String,
}

/// Keeps each Service's standing warnings on record, in the log and in the cluster.
#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    active: Mutex<BTreeMap<Id, ActiveWarnings>>,
    wake: Notify,
    sync_status: Arc<SyncStatus>,
}

struct ActiveWarnings {
    uid: String,
    /// Each with the time when it is next to be sent.
    warnings: BTreeMap<Warning, Instant>,
}

impl Warning {
    pub fn new(reason: &'static str, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { reason, message }
    }
}

impl Recorder {
    /// Sends from a task of the calling runtime. `host` is shown as the Events' source.
    pub fn start(api: Api, host: String, sync_status: Arc<SyncStatus>) -> Self {
        let recorder = Self(Arc::new(Shared {
            active: Mutex::default(),
            wake: Notify::new(),
            sync_status,
        }));
        tokio::spawn(recorder.clone().send_forever(api, host));
        recorder
    }

    /// Says all that is wrong with a Service now. Only what is new is recorded.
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
                warn!(service = %service.id, reason = warning.reason, "{}", warning.message);
            }
            active.insert(warning, due.copied().unwrap_or_else(Instant::now));
        }
        if !active.is_empty() {
            self.0.sync_status.lock().warnings += active.len();
            let (uid, warnings) = (service.uid.clone(), active);
            (self.active()).insert(service.id.clone(), ActiveWarnings { uid, warnings });
            self.0.wake.notify_one();
        }
    }

    pub fn forget(&self, service: &Id) {
        self.remove(service);
    }

    fn remove(&self, service: &Id) -> Option<ActiveWarnings> {
        let old = self.active().remove(service)?;
        self.0.sync_status.lock().warnings -= old.warnings.len();
        Some(old)
    }

    async fn send_forever(self, api: Api, host: String) {
        let mut last_refusal = None;
        loop {
            for (id, uid, warning) in self.due() {
                match create(&api, &host, &id, &uid, &warning).await {
                    Ok(()) => {}
                    Err(error) if error.is(StatusCode::CONFLICT) => {}
                    // Such as for want of a right, which asking again at once will not change.
                    Err(
                        error @ ApiError::Refused {
                            code: 400 | 403 | 404 | 422,
                            ..
                        },
                    ) => {
                        self.0.sync_status.note_api_error();
                        let cause = error.to_string();
                        if last_refusal.replace(cause.clone()).as_ref() != Some(&cause) {
                            warn!(service = %id, cause, "cannot record an Event");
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
        let (now, mut all) = (Instant::now(), Vec::new());
        for (id, active) in self.active().iter() {
            let due = active.warnings.iter().filter(|&(_, &due)| due <= now);
            all.extend(due.map(|(warning, _)| (id.clone(), active.uid.clone(), warning.clone())));
        }
        all
    }

    fn postpone(&self, id: &Id, warning: &Warning) {
        let mut active = self.active();
        let found = active.get_mut(id);
        if let Some(due) = found.and_then(|found| found.warnings.get_mut(warning)) {
            *due = Instant::now() + RENEW_INTERVAL;
        }
    }

    fn active(&self) -> MutexGuard<'_, BTreeMap<Id, ActiveWarnings>> {
        (self.0.active.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

async fn create(
    api: &Api,
    host: &str,
    service: &Id,
    uid: &str,
    Warning { reason, message }: &Warning,
) -> Result<(), ApiError> {
    let (namespace, name) = service.parts();
    let now = format!("{:.0}", jiff::Timestamp::now());
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": format!("{name}.{:016x}", digest([uid, reason, message]))},
        "involvedObject": {
            "apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid,
        },
        "type": "Warning",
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

/// FNV-1a, since the standard hasher may differ between the releases that run in one cluster.
fn digest(parts: [&str; 3]) -> u64 {
    let bytes = parts.iter().flat_map(|part| part.bytes().chain([0]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}
