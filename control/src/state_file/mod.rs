//! The state file: what a restart must not forget.
//!
//! The file has named sections. Each [`Section`] has a source of its own, which the thread
//! `state-file` polls for changes, so no other thread does any work for it.

mod affinity;
mod disk;
mod format;
mod owner;
mod pools;
mod writer;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use ringway_host::{Instance, files};
use ringway_kube::node::rules;
use ringway_kube::store::{Store, StoredCluster};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::{info, warn};

use self::affinity::AffinitySection;
pub(crate) use self::affinity::StoredAffinity;
use self::format::{Section, Unusable};
pub(crate) use self::owner::Owner;
use self::pools::PoolsSection;
use self::writer::{Request, Writer};
use crate::choices::PoolChoices;
use crate::lifecycle::{Lifecycle, Phase};
use crate::views::SharedViews;

const CLUSTER: &str = "cluster";
/// How long a start or an exit waits for the disk.
const SAVE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct StateFile {
    /// `None` if the setting is off.
    path: Option<PathBuf>,
    lifecycle: Lifecycle,
    affinity_section: Arc<AffinitySection>,
    stored: Mutex<Stored>,
    /// The writer, from when the file is opened until its thread starts.
    writer: Mutex<Option<Writer>>,
    requests: OnceLock<mpsc::Sender<Request>>,
    write_errors: Arc<AtomicU64>,
}

/// What an earlier process has stored for the pools.
#[derive(Default)]
pub(crate) struct Stored {
    pub(crate) affinity: Option<StoredAffinity>,
    pub(crate) choices: BTreeMap<String, PoolChoices>,
}

/// What a role watches, and whether an earlier process has left some of it.
pub(crate) struct OpenedCluster {
    pub(crate) store: Arc<Store>,
    pub(crate) has_earlier: bool,
}

impl StateFile {
    pub(crate) fn new(
        path: Option<PathBuf>,
        lifecycle: Lifecycle,
        views: SharedViews,
        instance: &Instance,
    ) -> Self {
        let table = instance.table(rules::FEATURE);
        Self {
            path,
            lifecycle,
            affinity_section: Arc::new(AffinitySection { views, table }),
            stored: Mutex::default(),
            writer: Mutex::default(),
            requests: OnceLock::new(),
            write_errors: Arc::default(),
        }
    }

    /// Reads the file for a process without a role, unless the setting is off. Nothing is written
    /// until [`start_writing`](Self::start_writing).
    pub(crate) fn open_without_role(&self) {
        let owner = Owner::without_role();
        self.read(&owner);
        self.prepare_writer(owner, None);
    }

    /// Does the same for a Kubernetes role.
    pub(crate) fn open(&self, owner: Owner) -> Option<OpenedCluster> {
        self.path.as_ref()?;
        let cluster = self.read(&owner);
        let has_earlier = cluster.is_some();
        let store = Arc::new(Store::new(cluster));
        self.prepare_writer(owner, Some(store.clone()));
        Some(OpenedCluster { store, has_earlier })
    }

    pub(crate) fn take_stored(&self) -> Stored {
        std::mem::take(&mut self.stored.lock())
    }

    /// Writes the file now, and from then on after each change. Call it at the first sync, so that
    /// no partial state replaces a complete one.
    pub(crate) async fn start_writing(&self) {
        let Some(writer) = self.writer.lock().take() else {
            return;
        };
        let (sender, requests) = mpsc::channel();
        let thread = thread::Builder::new().name("state-file".into());
        match thread.spawn(move || writer.run(&requests)) {
            Ok(_) => drop(self.requests.set(sender)),
            Err(cause) => {
                self.write_errors.fetch_add(1, Relaxed);
                warn!(%cause, "the state file is not kept: cannot start its thread");
            }
        }
        let _ = self.save().await;
    }

    /// Waits until every change so far is on the disk, if there is a file. An error has been logged.
    pub(crate) async fn save(&self) -> Result<(), String> {
        let (reply, done) = oneshot::channel();
        if !self.request(reply) {
            let cause = || "it is first written once the API server has answered".to_owned();
            return self.path.as_ref().map_or(Ok(()), |_| Err(cause()));
        }
        let Ok(result) = timeout(SAVE_TIMEOUT, done).await else {
            let cause = format!(
                "the state file is not written after {SAVE_TIMEOUT:?}; its disk is slow or hangs"
            );
            warn!("{cause}");
            return Err(cause);
        };
        result.unwrap_or(Ok(()))
    }

    /// Has the file written at once, and not at the next poll.
    pub(crate) fn save_soon(&self) {
        self.request(oneshot::channel().0);
    }

    pub(crate) fn write_errors(&self) -> u64 {
        self.write_errors.load(Relaxed)
    }

    pub(crate) fn is_on(&self) -> bool {
        self.path.is_some()
    }

    fn request(&self, reply: Request) -> bool {
        self.requests.get().is_some_and(|it| it.send(reply).is_ok())
    }

    /// Keeps what the file has for the pools, and returns what it has for a role.
    fn read(&self, owner: &Owner) -> Option<StoredCluster> {
        // A successor does not read the file, which may lag behind what its predecessor serves.
        let is_successor = self.lifecycle.now().phase == Phase::TakingOver;
        let path = self.path.as_ref().filter(|_| !is_successor)?;
        let mut bytes = Vec::new();
        let mut read = || {
            bytes = disk::read(path)?;
            let sections = format::read(&bytes, owner)?;
            let cluster = sections.get(CLUSTER)?;
            *self.stored.lock() = Stored {
                affinity: sections.get(affinity::NAME)?.map(StoredAffinity::new),
                choices: sections.get(pools::NAME)?.unwrap_or_default(),
            };
            Ok(cluster)
        };
        read().unwrap_or_else(|cause| {
            if !matches!(cause, Unusable::Absent) {
                warn!(path = %path.display(), %cause, "ignoring the state file");
            }
            // The path may name another program's file by mistake, and we are about to replace it.
            if !bytes.is_empty() {
                let copy = path.with_added_extension("ignored");
                let keep = move |copy: &Path| {
                    disk::replace(copy, |mut file| file.write_all(&bytes), || true)
                };
                match files::access(&copy, keep) {
                    Ok(_) => info!(path = %copy.display(), "a copy of the ignored file is kept"),
                    Err(cause) => warn!(%cause, "cannot keep a copy of the ignored file"),
                }
            }
            None
        })
    }

    fn prepare_writer(&self, owner: Owner, cluster: Option<Arc<dyn Section>>) {
        let pools = PoolsSection(self.affinity_section.views.clone());
        let mut sections = Vec::from_iter(cluster);
        sections.extend([
            self.affinity_section.clone(),
            Arc::new(pools) as Arc<dyn Section>,
        ]);
        *self.writer.lock() = self.path.clone().map(|path| Writer {
            path,
            owner,
            sections,
            lifecycle: self.lifecycle.clone(),
            errors: self.write_errors.clone(),
        });
    }
}

impl Section for Store {
    fn name(&self) -> &'static str {
        CLUSTER
    }

    fn revision(&self) -> u64 {
        self.revision()
    }

    fn write(&self, out: &mut dyn io::Write) -> serde_json::Result<()> {
        self.write(out)
    }
}
