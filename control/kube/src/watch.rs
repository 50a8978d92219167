//! Follows a collection: lists it, watches it, and lists it again after any break.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use kube::client::Body;
use serde::Deserialize;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::io::StreamReader;
use tracing::{info, warn};

use crate::client::{Api, ApiError, Status};
use crate::objects::Kind;
use crate::sync_status::SyncStatus;

const PAGE_SIZE: &str = "500";
/// We ask the API server to end each watch after this long. A watch that lasts much longer has a
/// dead connection.
const WATCH_TIMEOUT: Duration = Duration::from_secs(45);
const WATCH_GRACE: Duration = Duration::from_secs(10);
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
const MAX_LINE_BYTES: u64 = 16 << 20;

pub enum Update<T> {
    /// A complete list, which replaces all earlier updates. The old objects stay in use until it
    /// arrives, so listing again does not interrupt traffic.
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

/// Sends every update of the selected objects to `updates`, and retries after any failure.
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

/// Lists all objects of a kind. The list reflects every write that has been acknowledged.
pub(crate) async fn list<T: Kind>(api: &Api) -> Result<Vec<T>, ApiError> {
    Ok(list_pages(api, &Selector::All).await?.0)
}

struct Watcher {
    api: Api,
    sync_status: Arc<SyncStatus>,
    path: &'static str,
    selector: Selector,
    backoff: Duration,
    /// The failure that was last logged. It is cleared when a watch works again.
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

/// The type and version of a watch event, which are read before its object.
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
    ) -> Result<Infallible, ApiError> {
        let (all, mut version) = list_pages(&self.api, &self.selector).await?;
        deliver(Update::Listed(all)).await;

        loop {
            let earliest_next = Instant::now() + Duration::from_secs(1);
            let body = self.watch(&version).await?.map_err(io::Error::other);
            let mut stream = StreamReader::new(body.into_data_stream());
            let deadline = Instant::now() + WATCH_TIMEOUT + WATCH_GRACE;
            while let Some(line) = read_line(&mut stream, deadline).await? {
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

    async fn watch(&mut self, version: &str) -> Result<Body, ApiError> {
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
        Ok(body)
    }

    /// Logs a failure and waits before the next attempt. The back-off is exponential, with jitter
    /// so that nodes do not retry in step.
    async fn back_off(&mut self, error: ApiError, began: Instant) {
        // 410 Gone is no fault: the server has only compacted away the version that we had reached.
        if !error.is(StatusCode::GONE) {
            self.sync_status.note_api_error();
            let cause = error.to_string();
            if self.last_error.is_none() {
                self.sync_status.note_watch(false);
            }
            if self.last_error.as_ref() != Some(&cause) {
                let resource = self.resource();
                warn!(resource, server = %self.api.server, cause, "cannot follow the API server; trying on");
            }
            self.last_error = Some(cause);
        }
        if began.elapsed() > WATCH_TIMEOUT {
            self.backoff = MIN_BACKOFF;
        }
        sleep(self.backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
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

/// Lists page by page. Returns a consistent snapshot and its `resourceVersion`.
async fn list_pages<T: Kind>(api: &Api, selector: &Selector) -> Result<(Vec<T>, String), ApiError> {
    let mut all = Vec::new();
    let mut position = ListMeta::default();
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

/// Reads one line of a watch. Returns `None` at the stream's end, and drops an unfinished line.
async fn read_line(
    stream: impl AsyncBufRead + Unpin,
    deadline: Instant,
) -> Result<Option<Vec<u8>>, ApiError> {
    let mut stream = stream.take(MAX_LINE_BYTES + 1);
    let mut line = Vec::new();
    match timeout_at(deadline, stream.read_until(b'\n', &mut line)).await {
        Ok(Ok(_)) if line.ends_with(b"\n") => Ok(Some(line)),
        Ok(Ok(_)) if stream.limit() == 0 => Err(ApiError::ObjectTooLarge(MAX_LINE_BYTES)),
        Ok(Ok(_)) => Ok(None),
        Ok(Err(error)) => Err(ApiError::unreachable(&error)),
        Err(_) => Err(ApiError::Timeout),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn lines_are_whole_and_bounded() {
        let deadline = Instant::now() + WATCH_TIMEOUT;
        let mut stream = b"one\ntw".as_slice().chain(&b"o\ncut"[..]);
        for expected in [Some(&b"one\n"[..]), Some(b"two\n"), None] {
            let line = read_line(&mut stream, deadline).await.unwrap();
            assert_eq!(line.as_deref(), expected);
        }
        let endless = tokio::io::BufReader::new(tokio::io::repeat(b'x'));
        let result = read_line(endless, deadline).await;
        assert!(matches!(result, Err(ApiError::ObjectTooLarge(_))));
    }
}
