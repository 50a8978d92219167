//! Follows a collection: lists it, watches it, and lists it again after any break.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::{info, warn};

use crate::client::{Api, ApiError, Status};
use crate::sync_status::SyncStatus;

const PAGE_SIZE: &str = "500";
/// The server ends each watch after this long, so one that outlives it has lost its server.
const WATCH_TIMEOUT: Duration = Duration::from_secs(45);
const WATCH_GRACE: Duration = Duration::from_secs(10);
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
const MAX_LINE_BYTES: usize = 16 << 20;

/// A kind of object, of which only the fields that we use are read.
pub trait Kind: DeserializeOwned + Send + 'static {
    /// The path of the collection, over all namespaces.
    const PATH: &str;
}

pub enum Update<T> {
    /// Everything that there is. What came before holds until this arrives, so there is no gap.
    Listed(Vec<T>),
    Changed(T),
    Deleted(T),
}

/// Which objects of a kind to follow.
pub enum Selector {
    All,
    Labels(String),
    Name(String),
}

pub async fn follow<T: Kind, M>(
    api: Api,
    sync_status: Arc<SyncStatus>,
    selector: Selector,
    updates: &mpsc::Sender<M>,
    wrap: fn(Update<T>) -> M,
) -> ! {
    let mut link = Watcher {
        api,
        sync_status: sync_status.clone(),
        path: T::PATH,
        selector,
        backoff: MIN_BACKOFF,
        last_error: None,
    };
    let deliver = |update| {
        sync_status.note_received();
        updates.send(wrap(update))
    };
    loop {
        let began = Instant::now();
        let Err(error) = link.list_and_watch(deliver).await;
        link.back_off(error, began).await;
    }
}

/// Everything of a kind, with every write that has been acknowledged.
pub async fn list<T: Kind>(api: &Api) -> Result<Vec<T>, ApiError> {
    Ok(list_pages(api, &Selector::All).await?.0)
}

struct Watcher {
    api: Api,
    sync_status: Arc<SyncStatus>,
    path: &'static str,
    selector: Selector,
    backoff: Duration,
    /// As last logged, until a watch works again.
    last_error: Option<String>,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListMeta {
    resource_version: String,
    r#continue: String,
}

/// What every line of a watch is read as first.
#[derive(Deserialize)]
struct EventHeader {
    r#type: String,
    object: ObjectVersion,
}

#[derive(Deserialize)]
struct ObjectVersion {
    #[serde(default)]
    metadata: ListMeta,
}

#[derive(Deserialize)]
struct Event<T> {
    object: T,
}

impl Watcher {
    async fn list_and_watch<T: Kind, F: Future>(
        &mut self,
        deliver: impl Fn(Update<T>) -> F,
    ) -> Result<std::convert::Infallible, ApiError> {
        let (all, mut version) = list_pages(&self.api, &self.selector).await?;
        deliver(Update::Listed(all)).await;

        loop {
            let earliest_next = Instant::now() + Duration::from_secs(1);
            let mut lines = self.watch(&version).await?;
            while let Some(line) = lines.next().await? {
                let header: EventHeader = serde_json::from_slice(&line)?;
                let object = || serde_json::from_slice(&line).map(|line: Event<T>| line.object);
                let update = match header.r#type.as_str() {
                    "ADDED" | "MODIFIED" => Some(Update::Changed(object()?)),
                    "DELETED" => Some(Update::Deleted(object()?)),
                    "ERROR" => {
                        return Err(serde_json::from_slice::<Event<Status>>(&line)?
                            .object
                            .into());
                    }
                    _ => None,
                };
                if let Some(update) = update {
                    deliver(update).await;
                }
                version = header.object.metadata.resource_version;
            }
            sleep_until(earliest_next).await;
        }
    }

    async fn watch(&mut self, version: &str) -> Result<Lines, ApiError> {
        let url = self.selector.url(
            self.path,
            &[
                ("watch", "true"),
                ("allowWatchBookmarks", "true"),
                ("resourceVersion", version),
                ("timeoutSeconds", &WATCH_TIMEOUT.as_secs().to_string()),
            ],
        );
        let body = self.api.open(&url).await?;
        if self.last_error.take().is_some() {
            self.sync_status.note_watch(true);
            info!(resource = self.resource(), "the API server answers again");
        }
        Ok(Lines {
            body,
            deadline: Instant::now() + WATCH_TIMEOUT + WATCH_GRACE,
            buffer: Vec::new(),
            searched: 0,
        })
    }

    /// Waits before the next attempt: longer after each quick failure, and unlike other nodes.
    async fn back_off(&mut self, error: ApiError, began: Instant) {
        // The server has merely forgotten the version that we had reached.
        if !error.is(StatusCode::GONE) {
            self.sync_status.note_api_error();
            let cause = error.to_string();
            if self.last_error.is_none() {
                self.sync_status.note_watch(false);
            }
            if self.last_error.as_ref() != Some(&cause) {
                let (resource, server) = (self.resource(), &self.api.server);
                warn!(resource, %server, cause, "cannot follow the API server; trying on");
            }
            self.last_error = Some(cause);
        }
        if began.elapsed() > WATCH_TIMEOUT {
            self.backoff = MIN_BACKOFF;
        }
        let chance = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        sleep(self.backoff.mul_f64(0.5 + chance / 2.0)).await;
        self.backoff = (2 * self.backoff).min(MAX_BACKOFF);
    }

    fn resource(&self) -> &'static str {
        self.path.rsplit('/').next().unwrap_or(self.path)
    }
}

impl Selector {
    fn url(&self, path: &str, parameters: &[(&str, &str)]) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        match self {
            Selector::All => &mut query,
            Selector::Labels(labels) => query.append_pair("labelSelector", labels),
            Selector::Name(name) => {
                query.append_pair("fieldSelector", &format!("metadata.name={name}"))
            }
        };
        query.extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty()));
        format!("{path}?{}", query.finish())
    }
}

/// The objects of one moment, and its version.
async fn list_pages<T: Kind>(api: &Api, selector: &Selector) -> Result<(Vec<T>, String), ApiError> {
    let (mut all, mut position) = (Vec::new(), ListMeta::default());
    loop {
        let url = selector.url(
            T::PATH,
            &[("limit", PAGE_SIZE), ("continue", &position.r#continue)],
        );
        let page: Page<T> = serde_json::from_slice(&api.get(&url).await?)?;
        all.extend(page.items.into_iter().flatten());
        position = page.metadata;
        if position.r#continue.is_empty() {
            return Ok((all, position.resource_version));
        }
    }
}

/// The lines of one watch.
struct Lines {
    body: kube::client::Body,
    deadline: Instant,
    buffer: Vec<u8>,
    /// This much of the buffer has no end of line.
    searched: usize,
}

impl Lines {
    async fn next(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.buffer[self.searched..]) {
                let len = std::mem::take(&mut self.searched) + end + 1;
                return Ok(Some(self.buffer.drain(..len).collect()));
            }
            self.searched = self.buffer.len();
            if self.searched > MAX_LINE_BYTES {
                let cause = format!("it sent an object of over {MAX_LINE_BYTES} bytes");
                return Err(ApiError::Unreachable(cause));
            }
            match timeout_at(self.deadline, self.body.frame()).await {
                Ok(Some(Ok(frame))) => self
                    .buffer
                    .extend_from_slice(&frame.into_data().unwrap_or_default()),
                Ok(Some(Err(error))) => return Err(ApiError::unreachable(&error)),
                Ok(None) => return Ok(None),
                Err(_) => return Err(ApiError::silence()),
            }
        }
    }
}
