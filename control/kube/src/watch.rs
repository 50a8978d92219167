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

const PAGE: &str = "500";
/// The server ends each watch after this long, so one that outlives it has lost its server.
const WATCH_LIFE: Duration = Duration::from_secs(45);
const WATCH_GRACE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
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
    let mut link = Link {
        api,
        sync_status: sync_status.clone(),
        path: T::PATH,
        selector,
        pause: FIRST_PAUSE,
        trouble: None,
    };
    let deliver = |update| {
        sync_status.note_received();
        updates.send(wrap(update))
    };
    loop {
        let began = Instant::now();
        let Err(error) = link.list_and_watch(deliver).await;
        link.recover(error, began).await;
    }
}

/// Everything of a kind, with every write that has been acknowledged.
pub async fn list<T: Kind>(api: &Api) -> Result<Vec<T>, ApiError> {
    Ok(pages(api, &Selector::All).await?.0)
}

struct Link {
    api: Api,
    sync_status: Arc<SyncStatus>,
    path: &'static str,
    selector: Selector,
    pause: Duration,
    /// As last logged, until a watch works again.
    trouble: Option<String>,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: Position,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

/// What every line of a watch is read as first.
#[derive(Deserialize)]
struct Heading {
    r#type: String,
    object: Positioned,
}

#[derive(Deserialize)]
struct Positioned {
    #[serde(default)]
    metadata: Position,
}

#[derive(Deserialize)]
struct Line<T> {
    object: T,
}

impl Link {
    async fn list_and_watch<T: Kind, F: Future>(
        &mut self,
        deliver: impl Fn(Update<T>) -> F,
    ) -> Result<std::convert::Infallible, ApiError> {
        let (all, mut version) = pages(&self.api, &self.selector).await?;
        deliver(Update::Listed(all)).await;

        loop {
            let earliest_next = Instant::now() + Duration::from_secs(1);
            let mut lines = self.watch(&version).await?;
            while let Some(line) = lines.next().await? {
                let heading: Heading = serde_json::from_slice(&line)?;
                let object = || serde_json::from_slice(&line).map(|line: Line<T>| line.object);
                let update = match heading.r#type.as_str() {
                    "ADDED" | "MODIFIED" => Some(Update::Changed(object()?)),
                    "DELETED" => Some(Update::Deleted(object()?)),
                    "ERROR" => {
                        return Err(serde_json::from_slice::<Line<Status>>(&line)?.object.into());
                    }
                    _ => None,
                };
                if let Some(update) = update {
                    deliver(update).await;
                }
                version = heading.object.metadata.resource_version;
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
                ("timeoutSeconds", &WATCH_LIFE.as_secs().to_string()),
            ],
        );
        let body = self.api.open(&url).await?;
        if self.trouble.take().is_some() {
            self.sync_status.note_watch(true);
            info!(resource = self.resource(), "the API server answers again");
        }
        Ok(Lines {
            body,
            deadline: Instant::now() + WATCH_LIFE + WATCH_GRACE,
            buffer: Vec::new(),
            searched: 0,
        })
    }

    /// Waits before the next attempt: longer after each quick failure, and unlike other nodes.
    async fn recover(&mut self, error: ApiError, began: Instant) {
        // The server has merely forgotten the version that we had reached.
        if !error.is(StatusCode::GONE) {
            self.sync_status.note_api_error();
            let cause = error.to_string();
            if self.trouble.is_none() {
                self.sync_status.note_watch(false);
            }
            if self.trouble.as_ref() != Some(&cause) {
                let (resource, server) = (self.resource(), &self.api.server);
                warn!(resource, %server, cause, "cannot follow the API server; trying on");
            }
            self.trouble = Some(cause);
        }
        if began.elapsed() > WATCH_LIFE {
            self.pause = FIRST_PAUSE;
        }
        let chance = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        sleep(self.pause.mul_f64(0.5 + chance / 2.0)).await;
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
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
async fn pages<T: Kind>(api: &Api, selector: &Selector) -> Result<(Vec<T>, String), ApiError> {
    let (mut all, mut position) = (Vec::new(), Position::default());
    loop {
        let url = selector.url(
            T::PATH,
            &[("limit", PAGE), ("continue", &position.r#continue)],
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
