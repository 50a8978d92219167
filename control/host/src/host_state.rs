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
use crate::sync::Keeper;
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
    orders: Mutex<Orders>,
    ordered: Condvar,
    progress: watch::Sender<Progress>,
}

#[derive(Clone, Default)]
struct Orders {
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
    heritage: Option<Arc<Lock>>,
    probation: Option<Probation>,
}

/// Tells whether the predecessor has taken the host back.
type Probation = Arc<dyn Fn() -> bool + Send + Sync>;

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
            orders: Mutex::default(),
            ordered: Condvar::new(),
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
        self.order(|orders| orders.sweep = true);
    }

    /// Puts back now what someone has removed, and not only at the next regular audit.
    pub fn audit(&self) {
        self.order(|orders| orders.audit = true);
    }

    /// Waits until the host has caught up with every order so far, as far as it can.
    pub async fn caught_up(&self) {
        let version = self.0.orders().version;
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
        self.order(|orders| orders.is_suspended = true);
    }

    pub fn is_suspended(&self) -> bool {
        self.0.orders().is_suspended
    }

    /// Applies every part anew. With a predecessor's lock, all that it has made becomes ours.
    pub fn resume(&self, heritage: Option<Lock>) {
        let mut orders = self.0.orders();
        (orders.is_suspended, orders.heritage) = (false, heritage.map(Arc::new));
        if orders.version > 0 || orders.heritage.is_some() {
            self.announce(orders);
        }
    }

    /// Until [`confirm`](Self::confirm) nothing is swept or withdrawn, and once `is_revoked` nothing
    /// is touched at all.
    pub fn set_provisional(&self, is_revoked: impl Fn() -> bool + Send + Sync + 'static) {
        self.0.orders().probation = Some(Arc::new(is_revoked));
    }

    pub fn confirm(&self) {
        self.order(|orders| orders.probation = None);
    }

    /// Removes everything that is ours alone, and lets go for good.
    pub async fn withdraw(&self) {
        self.order(|orders| orders.withdraw = true);
        self.caught_up().await;
    }

    /// For what does not by itself need the thread.
    fn order(&self, change: impl FnOnce(&mut Orders)) {
        let mut orders = self.0.orders();
        change(&mut orders);
        if orders.version > 0 {
            self.announce(orders);
        }
    }

    fn announce(&self, mut orders: MutexGuard<'_, Orders>) {
        orders.version += 1;
        if !orders.has_thread {
            let shared = self.0.clone();
            let thread = std::thread::Builder::new().name("host-state".into());
            match thread.spawn(move || shared.serve()) {
                Ok(_) => orders.has_thread = true,
                // The next order tries again.
                Err(error) => {
                    let error = Error::system("start a thread", error);
                    let failures = orders.features.keys().map(|&name| (name, error.clone()));
                    self.0.progress.send_replace(Progress {
                        version: orders.version,
                        failures: failures.collect(),
                        lock: Weak::new(),
                    });
                }
            }
        }
        self.0.ordered.notify_one();
    }
}

impl Feature {
    /// Changes what is wanted. The host follows soon, by the difference.
    pub fn edit(&self, change: impl FnOnce(&mut Ruleset)) {
        let mut orders = self.host_state.0.orders();
        if !orders.withdraw {
            change(Arc::make_mut(orders.features.entry(self.name).or_default()));
            self.host_state.announce(orders);
        }
    }

    /// Takes back a part that was declared in vain. Without parts, the lock is released too.
    pub fn remove(&self) {
        self.host_state
            .order(|orders| drop(orders.features.remove(self.name)));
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
        let mut keeper = Keeper::new(self.instance.clone());
        let (mut version, mut next_audit) = (0, Instant::now() + AUDIT_INTERVAL);
        loop {
            let patience = next_audit.saturating_duration_since(Instant::now());
            let waited = (self.ordered)
                .wait_timeout_while(self.orders(), patience, |orders| orders.version == version);
            let mut latest = waited.unwrap_or_else(PoisonError::into_inner).0;
            let (heritage, orders) = (latest.heritage.take(), latest.clone());
            latest.audit = false;
            drop(latest);
            keeper.inherit(heritage);
            let is_confirmed = orders.probation.is_none();
            if orders.withdraw {
                match is_confirmed && !orders.is_suspended {
                    true => keeper.withdraw(),
                    false => drop(keeper),
                }
                return self.finish();
            }
            let audit = orders.audit || Instant::now() >= next_audit;
            if orders.is_suspended || orders.probation.is_some_and(|is_revoked| is_revoked()) {
                keeper.forget();
            } else {
                keeper.keep(&orders.features, audit, orders.sweep && is_confirmed);
            }
            // After a program has hung, an order must get its turn before the next attempt.
            if audit || keeper.has_timed_out() {
                next_audit = Instant::now() + AUDIT_INTERVAL;
            }
            version = orders.version;
            self.progress.send_replace(Progress {
                version,
                failures: keeper.failures(),
                lock: keeper.lock(),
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

    fn orders(&self) -> MutexGuard<'_, Orders> {
        self.orders.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
