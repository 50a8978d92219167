//! Watches certificate files, and loads each renewed certificate without a reload.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::schema::{BackendTls, Certificate, Change, Credentials, Listener, Name, Pool};
use ringway_host::blocking::BlockingPool;
use ringway_host::files;
use tokio::time::sleep;
use tracing::{info, warn};

use super::Process;

/// How often the files are checked. A changed file is read only after a whole interval without a
/// further change, because a half-written certificate chain can still parse.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The threads that touch the files. A folder on a hung mount holds one until it answers again.
static FILE_THREADS: BlockingPool = BlockingPool::new("renewal", 4);

/// Polls the files for as long as the process serves.
pub(super) async fn watch(process: &Process) {
    let mut watcher = Watcher::default();
    loop {
        sleep(POLL_INTERVAL).await;
        let (listeners, pools) = {
            let reconciler = process.reconciler.borrow();
            let desired = reconciler.desired();
            (with_tls(&desired.listeners), with_tls(&desired.pools))
        };
        if listeners.is_empty() && pools.is_empty() {
            continue;
        }
        let sets = file_sets(&listeners).chain(file_sets(&pools)).collect();
        let stamps = match FILE_THREADS
            .run_within(files::TIMEOUT, || stamps(sets))
            .await
        {
            Ok(stamps) => stamps,
            Err(error) => {
                warn!("cannot look for renewed certificates: {error}");
                continue;
            }
        };
        let settled = watcher.just_settled(stamps);
        if settled.is_empty() {
            continue;
        }
        // This job needs no timeout, because each file read in it has one.
        let read = move || (renew(listeners, &settled), renew(pools, &settled));
        let Ok((listeners, pools)) = FILE_THREADS.run(read).await else {
            watcher.last.clear();
            continue;
        };

        let mut reconciler = process.reconciler.borrow_mut();
        let desired = reconciler.desired();
        let change = Change {
            listeners: still_current(listeners, &desired.listeners, &mut watcher),
            pools: still_current(pools, &desired.pools, &mut watcher),
        };
        let is_empty = change.listeners.is_empty() && change.pools.is_empty();
        // No address changes, so there is nothing to bind that could fail.
        if !is_empty
            && !process.state.lifecycle.now().is_stopping
            && let Ok(bound) = reconciler.bind(&change)
        {
            let report_sessions = process.settings.borrow().access_log.is_some();
            reconciler.commit(change, bound, report_sessions);
        }
    }
}

/// A listener or a pool: something with TLS files that can be read again.
trait HasCerts: Clone + PartialEq {
    const KIND: &str;
    type Credentials: Credentials;

    fn credentials(&self) -> &[Self::Credentials];
    fn credentials_mut(&mut self) -> &mut [Self::Credentials];
}

/// A listener or a pool, before and after its files were read again.
struct Renewed<T> {
    name: Name,
    old: Arc<T>,
    new: Arc<T>,
}

/// The files of one certificate, or of one pool's TLS settings.
type FileSet = Vec<PathBuf>;

/// How each set of files looked at the last poll.
#[derive(Default)]
struct Watcher {
    last: HashMap<FileSet, FileStamp>,
}

#[derive(Clone, Copy)]
struct FileStamp {
    /// A hash of the files' metadata.
    hash: u64,
    /// For how many polls before this one the files have looked the same.
    age: u32,
}

impl Watcher {
    /// Records a poll, and returns the files that changed at the previous one and not since.
    ///
    /// It also returns, once, the files that are new to us: they may have changed since their load.
    fn just_settled(&mut self, stamps: Vec<(u64, FileSet)>) -> HashSet<FileSet> {
        let stamp = |(hash, files)| {
            let before = self.last.get(&files).filter(|last| last.hash == hash);
            let age = before.map_or(0, |before| before.age.saturating_add(1));
            (files, FileStamp { hash, age })
        };
        self.last = stamps.into_iter().map(stamp).collect();
        let settled = self.last.iter().filter(|(_, stamp)| stamp.age == 1);
        settled.map(|(files, _)| files.clone()).collect()
    }
}

/// Reads the `settled` files again, and returns the listeners or pools that they change.
fn renew<T: HasCerts>(specs: Vec<(Name, Arc<T>)>, settled: &HashSet<FileSet>) -> Vec<Renewed<T>> {
    let mut renewed = Vec::new();
    for (name, old) in specs {
        let mut new = old.clone();
        for (index, credentials) in old.credentials().iter().enumerate() {
            if settled.contains(&file_set(credentials))
                && let Some(fresh) = reread(credentials, T::KIND, &name)
            {
                Arc::make_mut(&mut new).credentials_mut()[index] = fresh;
            }
        }
        if !Arc::ptr_eq(&old, &new) {
            renewed.push(Renewed { name, old, new });
        }
    }
    renewed
}

fn file_sets<T: HasCerts>(specs: &[(Name, Arc<T>)]) -> impl Iterator<Item = FileSet> {
    let credentials = specs.iter().flat_map(|(_, spec)| spec.credentials());
    credentials.map(file_set)
}

fn file_set(credentials: &impl Credentials) -> FileSet {
    credentials.files().map(PathBuf::from).collect()
}

/// Hashes the metadata of each set of files. Sets on a hung mount are skipped, so that the others
/// are still renewed.
fn stamps(sets: HashSet<FileSet>) -> Vec<(u64, FileSet)> {
    let answers = |set: &FileSet| !set.iter().any(|file| files::is_hung(file));
    let stamped = |set: FileSet| (stamp(&set), set);
    sets.into_iter().filter(answers).map(stamped).collect()
}

/// Reads the files again. Returns the credentials if they are valid and have changed.
fn reread<T: Credentials>(credentials: &T, kind: &str, name: &str) -> Option<T> {
    let mut fresh = credentials.clone();
    if let Err(error) = fresh.load() {
        warn!(kind, name, "the old certificates stay in use: {error}");
        return None;
    }
    if fresh == *credentials {
        return None;
    }
    info!(kind, name, "certificates renewed");
    if let Some(warning) = fresh.validity().and_then(|validity| validity.warning()) {
        warn!(kind, name, "{warning}");
    }
    Some(fresh)
}

/// Hashes the files' metadata. It follows symbolic links, which certbot and Kubernetes swap.
fn stamp(files: &[PathBuf]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for file in files {
        files::metadata(file)
            .ok()
            .map(files::stamp)
            .hash(&mut hasher);
    }
    hasher.finish()
}

fn with_tls<T: HasCerts>(all: &BTreeMap<Name, Arc<T>>) -> Vec<(Name, Arc<T>)> {
    all.iter()
        .filter(|(_, spec)| !spec.credentials().is_empty())
        .map(|(name, spec)| (name.clone(), spec.clone()))
        .collect()
}

/// Drops the renewals of listeners and pools that a reload has changed meanwhile. If there are any,
/// it resets the watcher, so that the files are read again.
fn still_current<T>(
    renewed: Vec<Renewed<T>>,
    current: &BTreeMap<Name, Arc<T>>,
    watcher: &mut Watcher,
) -> Vec<(Name, Option<Arc<T>>)> {
    let mut changes = Vec::new();
    for Renewed { name, old, new } in renewed {
        if current.get(&name).is_some_and(|it| Arc::ptr_eq(it, &old)) {
            changes.push((name, Some(new)));
        } else {
            watcher.last.clear();
        }
    }
    changes
}

impl HasCerts for Listener {
    const KIND: &str = "listener";
    type Credentials = Certificate;

    fn credentials(&self) -> &[Self::Credentials] {
        &self.tls
    }

    fn credentials_mut(&mut self) -> &mut [Self::Credentials] {
        &mut self.tls
    }
}

impl HasCerts for Pool {
    const KIND: &str = "pool";
    type Credentials = BackendTls;

    fn credentials(&self) -> &[Self::Credentials] {
        self.tls.as_slice()
    }

    fn credentials_mut(&mut self) -> &mut [Self::Credentials] {
        self.tls.as_mut_slice()
    }
}
