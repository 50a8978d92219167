//! Follows a collection: lists it, watches it, and lists it again after any break.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use kube::client::Body;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_util::io::StreamReader;
use tracing::{info, warn};

use crate::client::{Api, ApiError, Status};
use crate::objects::{Kind, decode};
use crate::store::{Objects, Store};
use crate::sync_status::SyncStatus;

const PAGE_SIZE: &str = "500";
/// We ask the API server to end each watch after this long. One that then stays silent for
/// [`WATCH_GRACE`] has a dead connection. Unlike TCP keepalive, this also finds a dead server
/// behind a live proxy.
const WATCH_TIMEOUT: Duration = Duration::from_secs(15);
const WATCH_GRACE: Duration = Duration::from_secs(5);
/// After two timeouts in a row, the next list waits this long for a server that may just be slow.
const SLOW_LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a start waits for a list before it serves the state file's, which may be out of date.
const FIRST_LIST_WAIT: Duration = Duration::from_secs(3);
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

/// Sends every update of the selected objects to `updates` and to `store`, and retries after any
/// failure. If the first list fails or is late, the store's earlier objects stand in for it.
pub async fn follow<T: Kind, M>(
    api: Api,
    sync_status: Arc<SyncStatus>,
    store: Option<Arc<Store>>,
    selector: Selector,
    updates: &mpsc::Sender<M>,
    wrap: fn(Update<T>) -> M,
) -> ! {
    let mut link = Watcher {
        api,
        sync_status: sync_status.clone(),
        store,
        origin: Origin::Nothing,
        resource: T::resource(),
        selector,
        backoff: MIN_BACKOFF,
        timeouts: 0,
        last_error: None,
    };
    let deliver = |update| {
        sync_status.note_received();
        updates.send(wrap(update))
    };
    loop {
        let began = Instant::now();
        let Err(error) = link.list_and_watch(deliver).await;
        let error = link.api.note_failure(error).await;
        link.back_off(error, began).await;
    }
}

/// Lists all objects of a kind. The list reflects every write that has been acknowledged.
pub(crate) async fn list<T: Kind>(api: &Api) -> Result<Vec<T>, ApiError> {
    Ok(list_pages(api, &Selector::All, |_, _| {}).await?.0)
}

struct Watcher {
    api: Api,
    sync_status: Arc<SyncStatus>,
    store: Option<Arc<Store>>,
    origin: Origin,
    resource: &'static str,
    selector: Selector,
    backoff: Duration,
    /// How many attempts in a row have timed out.
    timeouts: u32,
    /// The failure that was last logged. It is cleared when a watch works again.
    last_error: Option<String>,
}

/// Where the last list that was delivered came from.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Origin {
    Nothing,
    StateFile,
    ApiServer,
}

#[derive(Deserialize)]
struct Page<'a> {
    /// This is required, so that some other answer is not taken for an empty list.
    #[serde(borrow)]
    metadata: &'a RawValue,
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListMeta {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: Option<String>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Versioned {
    metadata: ListMeta,
}

impl Watcher {
    async fn list_and_watch<T: Kind, F: Future>(
        &mut self,
        deliver: impl Fn(Update<T>) -> F,
    ) -> Result<Infallible, ApiError> {
        let mut version = self.list(&deliver).await?;
        loop {
            let earliest_next = Instant::now() + Duration::from_secs(1);
            let body = self.watch::<T>(&version).await?.map_err(io::Error::other);
            let mut stream = StreamReader::new(body.into_data_stream());
            let end = Instant::now() + WATCH_TIMEOUT;
            let deadline = || end.max(Instant::now()) + WATCH_GRACE;
            while let Some(line) = read_line(&mut stream, deadline()).await? {
                let event: Event<'_> = serde_json::from_slice(&line)?;
                let Some(object) = event.object else { continue };
                let json = object.get().as_bytes();
                let update = match event.r#type.as_deref() {
                    Some("ADDED" | "MODIFIED") => decode::object(object).map(Update::Changed),
                    Some("DELETED") => decode::object(object).map(Update::Deleted),
                    Some("ERROR") => return Err(decode::without_nulls::<Status>(json)?.into()),
                    _ => None,
                };
                if let Some(update) = update {
                    self.store_update(&update, object);
                    deliver(update).await;
                }
                if let Ok(Versioned { metadata }) = decode::without_nulls(json)
                    && !metadata.resource_version.is_empty()
                {
                    version = metadata.resource_version;
                }
            }
            sleep_until(earliest_next).await;
        }
    }

    /// Delivers a list from the API server, and returns its `resourceVersion`.
    async fn list<T: Kind, F: Future>(
        &mut self,
        deliver: &impl Fn(Update<T>) -> F,
    ) -> Result<String, ApiError> {
        let api = match self.timeouts % 3 {
            2 => self.api.with_timeout(SLOW_LIST_TIMEOUT),
            _ => self.api.clone(),
        };
        let mut reduced = Objects::new();
        let (all, version) = {
            let reduce = |object: &T, json: &RawValue| {
                let json = self.store.as_ref().and_then(|_| T::reduce(json));
                reduced.extend(json.map(|json| (object.id(), json)));
            };
            let mut listing = pin!(list_pages(&api, &self.selector, reduce));
            let early = timeout(FIRST_LIST_WAIT, &mut listing).await.ok();
            if self.origin == Origin::Nothing
                && !matches!(early, Some(Ok(_)))
                && let Some((stored, heard_at)) = self.store.as_ref().and_then(|it| it.earlier())
            {
                self.origin = Origin::StateFile;
                self.sync_status.note_stored_list(heard_at);
                deliver(Update::Listed(stored)).await;
            }
            match early {
                Some(result) => result?,
                None => listing.await?,
            }
        };
        self.timeouts = 0;
        if let Some(store) = &self.store {
            store.replace::<T>(reduced);
        }
        if std::mem::replace(&mut self.origin, Origin::ApiServer) == Origin::StateFile {
            self.sync_status.note_replacement();
        }
        deliver(Update::Listed(all)).await;
        Ok(version)
    }

    fn store_update<T: Kind>(&self, update: &Update<T>, json: &RawValue) {
        match (&self.store, update) {
            (Some(store), Update::Changed(object)) => store.set::<T>(object.id(), T::reduce(json)),
            (Some(store), Update::Deleted(object)) => store.set::<T>(object.id(), None),
            (None, _) | (_, Update::Listed(_)) => {}
        }
    }

    async fn watch<T: Kind>(&mut self, version: &str) -> Result<Body, ApiError> {
        let url = self.selector.url(
            T::PATH,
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
            info!(resource = self.resource, "the API server answers again");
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
                let resource = self.resource;
                warn!(resource, server = %self.api.server, cause, "cannot follow the API server; trying on");
            }
            self.last_error = Some(cause);
        }
        self.timeouts = match error {
            ApiError::Timeout => self.timeouts.wrapping_add(1),
            _ => 0,
        };
        if began.elapsed() > WATCH_TIMEOUT {
            self.backoff = MIN_BACKOFF;
        }
        sleep(self.backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        self.backoff = (2 * self.backoff).min(MAX_BACKOFF);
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

/// Lists page by page. Returns a consistent snapshot and its `resourceVersion`. `visit` is shown
/// each object with its JSON.
async fn list_pages<T: Kind>(
    api: &Api,
    selector: &Selector,
    mut visit: impl FnMut(&T, &RawValue),
) -> Result<(Vec<T>, String), ApiError> {
    let mut all = Vec::new();
    let mut position = ListMeta::default();
    loop {
        let url = selector.url(
            T::PATH,
            &[("limit", PAGE_SIZE), ("continue", &position.r#continue)],
        );
        let body = api.get(&url).await?;
        let page: Page<'_> = serde_json::from_slice(&body)?;
        for json in page.items.into_iter().flatten() {
            all.extend(decode::object(json).inspect(|object| visit(object, json)));
        }
        position =
            decode::without_nulls::<Option<_>>(page.metadata.get().as_bytes())?.unwrap_or_default();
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
