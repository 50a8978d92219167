//! The one owner of this process's host state.
//!
//! Each [`Feature`] declares a [`Ruleset`]. The first declaration starts a thread that applies the
//! rulesets to the kernel. The thread also restores what another program removes, as a firewall
//! reload does. During a handover both processes hold the instance's lock, and one of them is
//! suspended: it makes no changes to the host.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::{Notify, watch};

use crate::lock::Lock;
use crate::ruleset::Features;
use crate::sync::Syncer;
use crate::{Error, Instance, Ruleset};

const AUDIT_INTERVAL: Duration = Duration::from_secs(2);

/// A handle to this process's host state. No method blocks: the work is done on a thread.
#[derive(Clone)]
pub struct HostState(Arc<Shared>);

/// One feature's share of the host state. Its tables are named `ringway-INSTANCE-FEATURE`.
#[derive(Clone)]
pub struct Feature {
    host_state: HostState,
    name: &'static str,
}

struct Shared {
    instance: Instance,
    pending: Mutex<PendingState>,
    /// Wakes the thread when `pending` has a new version.
    changed: Condvar,
    resumed: Notify,
    progress: watch::Sender<Progress>,
}

/// What the handles have asked of the thread.
#[derive(Clone, Default)]
struct PendingState {
    /// Grows with each request; 0 until the thread is needed.
    version: u64,
    has_thread: bool,
    features: Features,
    /// Whether the next pass checks everything against the kernel.
    audit: bool,
    sweep: bool,
    withdraw: bool,
    is_suspended: bool,
    /// The old process's lock, until the thread has picked it up.
    inherited_lock: Option<Arc<Lock>>,
    provisional: Option<IsRevoked>,
}

/// Tells whether the old process has cancelled the handover and taken the host back.
type IsRevoked = Arc<dyn Fn() -> bool + Send + Sync>;

/// The outcome of the thread's last pass.
#[derive(Default)]
struct Progress {
    version: u64,
    failures: BTreeMap<&'static str, Error>,
    rewrites: BTreeMap<&'static str, u64>,
    lock: Weak<Lock>,
}

impl HostState {
    pub fn new(instance: Instance) -> Self {
        Self(Arc::new(Shared {
            instance,
            pending: Mutex::default(),
            changed: Condvar::new(),
            resumed: Notify::new(),
            progress: watch::Sender::default(),
        }))
    }

    pub fn instance(&self) -> &Instance {
        &self.0.instance
    }

    /// Returns the handle of a feature. `name` must have the form of an instance's name.
    pub fn feature(&self, name: &'static str) -> Feature {
        debug_assert!(Instance::new(name).is_some());
        Feature {
            host_state: self.clone(),
            name,
        }
    }

    /// Removes the objects that an earlier process left and that no feature has declared. They stay
    /// until this call, so that the host is never without rules during a restart. A process that
    /// has declared nothing removes nothing.
    pub fn sweep(&self) {
        self.request(|pending| pending.sweep = true);
    }

    /// Restores now what someone has removed, without waiting for the next regular audit.
    pub fn audit(&self) {
        self.request(|pending| pending.audit = true);
    }

    /// Waits until the thread has handled every request so far, successfully or not.
    pub async fn caught_up(&self) {
        let version = self.0.pending.lock().version;
        let mut progress = self.0.progress.subscribe();
        let _ = progress.wait_for(|done| done.version >= version).await;
    }

    /// Returns the error of each feature that is not in place.
    pub fn failures(&self) -> BTreeMap<&'static str, Error> {
        self.0.progress.borrow().failures.clone()
    }

    /// Returns the instance's lock, or `None` while there is no host state.
    pub fn lock(&self) -> Option<Arc<Lock>> {
        self.0.progress.borrow().lock.upgrade()
    }

    /// Stops changing the host, so that another process can. Edits made meanwhile reach the host
    /// only after `resume`, but [`Feature::applied`] does not wait for that.
    pub fn suspend(&self) {
        self.request(|pending| pending.is_suspended = true);
    }

    pub fn is_suspended(&self) -> bool {
        self.0.pending.lock().is_suspended
    }

    /// Waits until the host state is not suspended.
    pub async fn until_resumed(&self) {
        // The future is made before the check, so that it cannot miss a `resume` in between.
        while let resumed = self.0.resumed.notified()
            && self.is_suspended()
        {
            resumed.await;
        }
    }

    /// Ends a suspension and applies every feature again. With `inherited_lock`, this process also
    /// takes ownership of everything that the old process created.
    pub fn resume(&self, inherited_lock: Option<Lock>) {
        let mut pending = self.0.pending.lock();
        pending.is_suspended = false;
        pending.inherited_lock = inherited_lock.map(Arc::new);
        self.0.resumed.notify_waiters();
        if pending.version > 0 || pending.inherited_lock.is_some() {
            self.wake_thread(pending);
        }
    }

    /// Makes our ownership provisional, while a handover can still be cancelled. Until
    /// [`confirm`](Self::confirm), nothing is swept or withdrawn. Once `is_revoked` returns true,
    /// nothing is touched at all.
    pub fn set_provisional(&self, is_revoked: impl Fn() -> bool + Send + Sync + 'static) {
        self.0.pending.lock().provisional = Some(Arc::new(is_revoked));
    }

    /// Makes our ownership final.
    pub fn confirm(&self) {
        self.request(|pending| pending.provisional = None);
    }

    /// Removes all host state that no other instance shares, releases the lock and ends the thread.
    pub async fn withdraw(&self) {
        self.request(|pending| pending.withdraw = true);
        self.caught_up().await;
    }

    /// Records a request, but does not start the thread for it.
    fn request(&self, change: impl FnOnce(&mut PendingState)) {
        let mut pending = self.0.pending.lock();
        change(&mut pending);
        if pending.version > 0 {
            self.wake_thread(pending);
        }
    }

    /// Publishes a new version, and starts the thread if there is none.
    fn wake_thread(&self, mut pending: MutexGuard<'_, PendingState>) {
        pending.version += 1;
        if !pending.has_thread {
            let shared = self.0.clone();
            let thread = std::thread::Builder::new().name("host-state".into());
            match thread.spawn(move || shared.run()) {
                Ok(_) => pending.has_thread = true,
                // The next request tries again.
                Err(error) => {
                    let error = Error::system("start a thread", error);
                    let failures = pending.features.keys().map(|&name| (name, error.clone()));
                    self.0.progress.send_replace(Progress {
                        version: pending.version,
                        failures: failures.collect(),
                        ..Progress::default()
                    });
                }
            }
        }
        self.0.changed.notify_one();
    }
}

impl Feature {
    /// Changes the feature's ruleset. The thread applies the difference soon after.
    pub fn edit(&self, change: impl FnOnce(&mut Ruleset)) {
        let mut pending = self.host_state.0.pending.lock();
        if !pending.withdraw {
            change(Arc::make_mut(
                pending.features.entry(self.name).or_default(),
            ));
            self.host_state.wake_thread(pending);
        }
    }

    /// Removes the feature, as after a refused reload. Removing the last one releases the lock too.
    pub fn remove(&self) {
        self.host_state
            .request(|pending| drop(pending.features.remove(self.name)));
    }

    pub fn is_suspended(&self) -> bool {
        self.host_state.is_suspended()
    }

    /// Returns the name of the feature's tables.
    pub fn table_name(&self) -> String {
        self.host_state.instance().table(self.name)
    }

    /// Waits until the edits so far are applied. After an error, the thread keeps trying.
    pub async fn applied(&self) -> Result<(), Error> {
        self.host_state.caught_up().await;
        let progress = self.host_state.0.progress.borrow();
        let failure = progress.failures.get(self.name).cloned();
        failure.map_or(Ok(()), Err)
    }

    /// Counts the times that the feature's tables were written whole: at the start, after a handover
    /// and in a repair. Before each, the host may have had other rules, or none.
    pub fn rewrites(&self) -> u64 {
        self.host_state.0.progress.borrow().rewrites_of(self.name)
    }

    /// Waits until [`rewrites`](Self::rewrites) exceeds `seen`. It is cancel safe.
    pub async fn until_rewritten(&self, seen: u64) {
        let mut progress = self.host_state.0.progress.subscribe();
        let _ = progress
            .wait_for(|it| it.rewrites_of(self.name) > seen)
            .await;
    }
}

impl Progress {
    fn rewrites_of(&self, feature: &str) -> u64 {
        self.rewrites.get(feature).copied().unwrap_or_default()
    }
}

impl Shared {
    /// The body of the `host-state` thread.
    fn run(&self) {
        let mut syncer = Syncer::new(self.instance.clone());
        let mut version = 0;
        let mut next_audit = Instant::now() + AUDIT_INTERVAL;
        loop {
            let mut latest = self.pending.lock();
            let is_unchanged = |latest: &mut PendingState| latest.version == version;
            self.changed
                .wait_while_until(&mut latest, is_unchanged, next_audit);
            let inherited_lock = latest.inherited_lock.take();
            let pending = latest.clone();
            latest.audit = false;
            drop(latest);
            if let Some(lock) = inherited_lock {
                syncer.inherit(lock);
            }
            let is_confirmed = pending.provisional.is_none();
            if pending.withdraw {
                if is_confirmed && !pending.is_suspended {
                    syncer.withdraw();
                } else {
                    drop(syncer);
                }
                // The thread ends, so release every present and future waiter.
                self.progress.send_replace(Progress {
                    version: u64::MAX,
                    ..Progress::default()
                });
                return;
            }
            let audit = pending.audit || Instant::now() >= next_audit;
            if pending.is_suspended || pending.provisional.is_some_and(|is_revoked| is_revoked()) {
                syncer.forget();
            } else {
                syncer.sync(&pending.features, audit, pending.sweep && is_confirmed);
            }
            // Postpone the next audit after an `nft` timeout too, so that retries do not starve new
            // requests.
            if audit || syncer.has_timed_out() {
                next_audit = Instant::now() + AUDIT_INTERVAL;
            }
            version = pending.version;
            self.progress.send_replace(Progress {
                version,
                failures: syncer.failures(),
                rewrites: syncer.rewrites(),
                lock: syncer.lock(),
            });
        }
    }
}
