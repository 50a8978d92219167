//! The one owner of this process's host state.
//!
//! Each feature declares a [`Feature`]. A thread, started with the first of them, makes the host match,
//! and puts back what someone else removes, as a reload of the firewall does. In a hand-over two
//! processes share the instance's lock, and the owner of one of them is suspended.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::lock::Lock;
use crate::sync::Syncer;
use crate::{Error, Instance, Ruleset};

const AUDIT_INTERVAL: Duration = Duration::from_secs(2);

/// No method blocks.
#[derive(Clone)]
pub struct HostState(Arc<Shared>);

/// One feature's share of the host state. Its tables are named `ringway-INSTANCE-PART`.
#[derive(Clone)]
pub struct Feature {
    host_state: HostState,
    name: &'static str,
}

pub(crate) type Features = BTreeMap<&'static str, Arc<Ruleset>>;

struct Shared {
    instance: Instance,
    pending: Mutex<PendingState>,
    changed: Condvar,
    progress: watch::Sender<Progress>,
}

#[derive(Clone, Default)]
struct PendingState {
    /// Grows with each order; 0 until the thread is needed.
    version: u64,
    has_thread: bool,
    features: Features,
    /// Has the next pass check everything against the kernel.
    audit: bool,
    sweep: bool,
    withdraw: bool,
    is_suspended: bool,
    /// A predecessor's lock, until the thread has picked it up.
    inherited_lock: Option<Arc<Lock>>,
    provisional: Option<IsRevoked>,
}

/// Tells whether the predecessor has taken the host back.
type IsRevoked = Arc<dyn Fn() -> bool + Send + Sync>;

#[derive(Default)]
struct Progress {
    version: u64,
    failures: BTreeMap<&'static str, Error>,
    lock: Weak<Lock>,
}

impl HostState {
    pub fn new(instance: Instance) -> Self {
        Self(Arc::new(Shared {
            instance,
            pending: Mutex::default(),
            changed: Condvar::new(),
            progress: watch::Sender::default(),
        }))
    }

    pub fn instance(&self) -> &Instance {
        &self.0.instance
    }

    /// `name` has the form of an instance's.
    pub fn feature(&self, name: &'static str) -> Feature {
        debug_assert!(Instance::new(name).is_some());
        Feature {
            host_state: self.clone(),
            name,
        }
    }

    /// Removes what a predecessor left and no part has declared. Until then all of that stays, so
    /// that a restart opens no gap. A process that declares nothing touches nothing.
    pub fn sweep(&self) {
        self.request(|pending| pending.sweep = true);
    }

    /// Puts back now what someone has removed, and not only at the next regular audit.
    pub fn audit(&self) {
        self.request(|pending| pending.audit = true);
    }

    /// Waits until the host has caught up with every order so far, as far as it can.
    pub async fn caught_up(&self) {
        let version = self.0.pending().version;
        let mut progress = self.0.progress.subscribe();
        let _ = progress.wait_for(|done| done.version >= version).await;
    }

    /// Why the parts that are not in place are not.
    pub fn failures(&self) -> BTreeMap<&'static str, Error> {
        self.0.progress.borrow().failures.clone()
    }

    /// `None` while there is no host state.
    pub fn lock(&self) -> Option<Arc<Lock>> {
        self.0.progress.borrow().lock.upgrade()
    }

    /// Leaves the host to another process. Edits are kept for later, and count as applied.
    pub fn suspend(&self) {
        self.request(|pending| pending.is_suspended = true);
    }

    pub fn is_suspended(&self) -> bool {
        self.0.pending().is_suspended
    }

    /// Applies every part anew. With a predecessor's lock, all that it has made becomes ours.
    pub fn resume(&self, inherited_lock: Option<Lock>) {
        let mut pending = self.0.pending();
        (pending.is_suspended, pending.inherited_lock) = (false, inherited_lock.map(Arc::new));
        if pending.version > 0 || pending.inherited_lock.is_some() {
            self.wake_thread(pending);
        }
    }

    /// Until [`confirm`](Self::confirm) nothing is swept or withdrawn, and once `is_revoked` nothing
    /// is touched at all.
    pub fn set_provisional(&self, is_revoked: impl Fn() -> bool + Send + Sync + 'static) {
        self.0.pending().provisional = Some(Arc::new(is_revoked));
    }

    pub fn confirm(&self) {
        self.request(|pending| pending.provisional = None);
    }

    /// Removes everything that is ours alone, and lets go for good.
    pub async fn withdraw(&self) {
        self.request(|pending| pending.withdraw = true);
        self.caught_up().await;
    }

    /// For what does not by itself need the thread.
    fn request(&self, change: impl FnOnce(&mut PendingState)) {
        let mut pending = self.0.pending();
        change(&mut pending);
        if pending.version > 0 {
            self.wake_thread(pending);
        }
    }

    fn wake_thread(&self, mut pending: MutexGuard<'_, PendingState>) {
        pending.version += 1;
        if !pending.has_thread {
            let shared = self.0.clone();
            let thread = std::thread::Builder::new().name("host-state".into());
            match thread.spawn(move || shared.serve()) {
                Ok(_) => pending.has_thread = true,
                // The next order tries again.
                Err(error) => {
                    let error = Error::system("start a thread", error);
                    let failures = pending.features.keys().map(|&name| (name, error.clone()));
                    self.0.progress.send_replace(Progress {
                        version: pending.version,
                        failures: failures.collect(),
                        lock: Weak::new(),
                    });
                }
            }
        }
        self.0.changed.notify_one();
    }
}

impl Feature {
    /// Changes what is wanted. The host follows soon, by the difference.
    pub fn edit(&self, change: impl FnOnce(&mut Ruleset)) {
        let mut pending = self.host_state.0.pending();
        if !pending.withdraw {
            change(Arc::make_mut(
                pending.features.entry(self.name).or_default(),
            ));
            self.host_state.wake_thread(pending);
        }
    }

    /// Takes back a part that was declared in vain. Without parts, the lock is released too.
    pub fn remove(&self) {
        self.host_state
            .request(|pending| drop(pending.features.remove(self.name)));
    }

    /// Waits for the edits so far. After an error, the owner keeps trying.
    pub async fn applied(&self) -> Result<(), Error> {
        self.host_state.caught_up().await;
        let progress = self.host_state.0.progress.borrow();
        (progress.failures.get(self.name).cloned()).map_or(Ok(()), Err)
    }
}

impl Shared {
    fn serve(&self) {
        let mut syncer = Syncer::new(self.instance.clone());
        let (mut version, mut next_audit) = (0, Instant::now() + AUDIT_INTERVAL);
        loop {
            let timeout = next_audit.saturating_duration_since(Instant::now());
            let waited = (self.changed).wait_timeout_while(self.pending(), timeout, |pending| {
                pending.version == version
            });
            let mut latest = waited.unwrap_or_else(PoisonError::into_inner).0;
            let (inherited_lock, pending) = (latest.inherited_lock.take(), latest.clone());
            latest.audit = false;
            drop(latest);
            syncer.inherit(inherited_lock);
            let is_confirmed = pending.provisional.is_none();
            if pending.withdraw {
                match is_confirmed && !pending.is_suspended {
                    true => syncer.withdraw(),
                    false => drop(syncer),
                }
                return self.finish();
            }
            let audit = pending.audit || Instant::now() >= next_audit;
            if pending.is_suspended || pending.provisional.is_some_and(|is_revoked| is_revoked()) {
                syncer.forget();
            } else {
                syncer.sync(&pending.features, audit, pending.sweep && is_confirmed);
            }
            // After a program has hung, an order must get its turn before the next attempt.
            if audit || syncer.has_timed_out() {
                next_audit = Instant::now() + AUDIT_INTERVAL;
            }
            version = pending.version;
            self.progress.send_replace(Progress {
                version,
                failures: syncer.failures(),
                lock: syncer.lock(),
            });
        }
    }

    /// From now on no one waits.
    fn finish(&self) {
        self.progress.send_replace(Progress {
            version: u64::MAX,
            ..Progress::default()
        });
    }

    fn pending(&self) -> MutexGuard<'_, PendingState> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
