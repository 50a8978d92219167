//! The state file: what a restart must not forget.
//!
//! The file has named sections. Each [`Section`] has a source of its own, which the thread
//! `state-file` polls for changes, so no other thread does any work for it.

mod affinity;
mod disk;
mod format;
mod owner;
mod writer;

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use ringway_host::Instance;
use ringway_kube::node::rules;
use ringway_kube::store::{Store, StoredCluster};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::warn;

use self::affinity::AffinitySection;
pub(crate) use self::affinity::StoredAffinity;
use self::format::{Section, Unusable};
pub(crate) use self::owner::Owner;
use self::writer::Writer;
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
    affinity: Mutex<Option<StoredAffinity>>,
    /// The writer, from when the file is opened until its thread starts.
    writer: Mutex<Option<Writer>>,
    requests: OnceLock<mpsc::Sender<oneshot::Sender<()>>>,
    write_errors: Arc<AtomicU64>,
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
            affinity: Mutex::default(),
            writer: Mutex::default(),
            requests: OnceLock::new(),
            write_errors: Arc::default(),
        }
    }

    /// Reads the file for a Kubernetes role, unless the setting is off. Nothing is written until
    /// [`start_writing`](Self::start_writing).
    pub(crate) fn open(&self, owner: Owner) -> Option<OpenedCluster> {
        let path = self.path.clone()?;
        // A successor does not read the file, which may lag behind what its predecessor serves.
        let is_successor = self.lifecycle.now().phase == Phase::TakingOver;
        let read = || {
            let bytes = disk::read(&path)?;
            let sections = format::read(&bytes, &owner)?;
            let cluster: Option<StoredCluster> = sections.get(CLUSTER)?;
            Ok((cluster, sections.get(affinity::NAME)?))
        };
        let (cluster, affinity) = match (!is_successor).then(read) {
            Some(Ok(sections)) => sections,
            Some(Err(Unusable::Absent)) | None => (None, None),
            Some(Err(cause)) => {
                warn!(path = %path.display(), %cause, "ignoring the state file");
                (None, None)
            }
        };
        *self.affinity.lock() = affinity.map(StoredAffinity::new);
        let has_earlier = cluster.is_some();
        let store = Arc::new(Store::new(cluster));
        *self.writer.lock() = Some(Writer {
            path,
            owner,
            sections: vec![store.clone(), self.affinity_section.clone()],
            lifecycle: self.lifecycle.clone(),
            errors: self.write_errors.clone(),
        });
        Some(OpenedCluster { store, has_earlier })
    }

    pub(crate) fn take_affinity(&self) -> Option<StoredAffinity> {
        self.affinity.lock().take()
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
        self.save().await;
    }

    /// Waits until every change so far is on the disk, or has failed to get there.
    pub(crate) async fn save(&self) {
        let (reply, done) = oneshot::channel();
        let is_asked = self.requests.get().is_some_and(|it| it.send(reply).is_ok());
        if is_asked && timeout(SAVE_TIMEOUT, done).await.is_err() {
            warn!(
                "the state file is not written after {SAVE_TIMEOUT:?}; its disk is slow or hangs"
            );
        }
    }

    pub(crate) fn write_errors(&self) -> u64 {
        self.write_errors.load(Relaxed)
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
