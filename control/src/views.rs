//! The listeners and pools that are served now. The reconciler writes them, and the reports, the
//! announcer and the handover read them.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringway_config::schema::{self, Name};
use ringway_lb::{ListenerState, PoolState, Status, Time};

use crate::choices::PoolChoices;
use crate::health::{Health, SharedAgentState};

pub(crate) type SharedViews = Arc<Mutex<Views>>;

#[derive(Default)]
pub(crate) struct Views {
    pub(crate) listeners: BTreeMap<Name, Arc<ListenerView>>,
    pub(crate) pools: BTreeMap<Name, Arc<PoolView>>,
    /// Counts the traffic that the TPROXY sockets drop before it is matched to a listener.
    pub(crate) tproxy: Option<Arc<ListenerView>>,
    pub(crate) states: States,
}

pub(crate) struct ListenerView {
    pub(crate) spec: Arc<schema::Listener>,
    pub(crate) state: Arc<ListenerState>,
}

pub(crate) struct PoolView {
    pub(crate) spec: Arc<schema::Pool>,
    /// The pool as the workers have it.
    pub(crate) serving: Arc<ringway_lb::Pool>,
    /// One for each of `serving`'s members, in the same order.
    pub(crate) backends: Vec<BackendView>,
    /// The names whose last look-up failed, each with the reason.
    pub(crate) unresolved: Vec<(String, String)>,
    /// This is `None` for the usual pool, about which nothing has been decided.
    pub(crate) choices: Option<Box<PoolChoices>>,
}

pub(crate) struct BackendView {
    /// The results of the active check, if there is one.
    pub(crate) health: Option<Arc<Health>>,
    pub(crate) agent: Option<SharedAgentState>,
    pub(crate) down_since: Option<Time>,
    /// Whether the backend is healthy. `None` until the first probe has ended.
    pub(crate) up: Option<bool>,
    /// The weight in force, even while the workers are given 0.
    pub(crate) weight: u32,
    pub(crate) configured_weight: u32,
    /// The label of the entry in `backends` that it comes from.
    pub(crate) entry_label: String,
    pub(crate) drained: bool,
}

/// The counters of listeners and pools by name. A name that is removed and comes back gets its old
/// counters, for as long as any connection refers to them.
#[derive(Default)]
pub(crate) struct States {
    listeners: ByName<ListenerState>,
    pools: ByName<PoolState>,
}

type ByName<T> = Mutex<HashMap<String, Weak<T>>>;

impl Views {
    /// Copies the listeners and pools, in the order of their names, so that the lock is soon free.
    pub(crate) fn list(&self) -> (Vec<Arc<ListenerView>>, Vec<Arc<PoolView>>) {
        let listeners = self.listeners.values().cloned().collect();
        (listeners, self.pools.values().cloned().collect())
    }

    /// Does as [`list`](Self::list), and adds the listener of the TPROXY sockets.
    pub(crate) fn list_with_tproxy(&self) -> (Vec<Arc<ListenerView>>, Vec<Arc<PoolView>>) {
        let (mut listeners, pools) = self.list();
        listeners.extend(self.tproxy.clone());
        (listeners, pools)
    }
}

impl PoolView {
    pub(crate) fn members(&self) -> impl Iterator<Item = (&ringway_lb::Member, &BackendView)> {
        self.serving.members().iter().zip(&self.backends)
    }

    /// How many backends can be given a new client.
    pub(crate) fn available(&self) -> usize {
        let now = Time::now();
        self.serving
            .members()
            .iter()
            .filter(|member| {
                member.status == Status::Up && member.weight > 0 && !member.backend.is_ejected(now)
            })
            .count()
    }
}

impl States {
    pub(crate) fn listener(&self, name: &str, workers: usize) -> Arc<ListenerState> {
        find_or_add(&self.listeners, name, || ListenerState::new(name, workers))
    }

    pub(crate) fn pool(&self, name: &str) -> Arc<PoolState> {
        find_or_add(&self.pools, name, || PoolState::new(name))
    }
}

fn find_or_add<T>(states: &ByName<T>, name: &str, new: impl FnOnce() -> Arc<T>) -> Arc<T> {
    let mut states = states.lock();
    if let Some(state) = states.get(name).and_then(Weak::upgrade) {
        return state;
    }
    if states.len() == states.capacity() {
        states.retain(|_, state| state.strong_count() > 0);
        // Reserve room for as many entries again, so that pruning stays rare.
        let len = states.len();
        states.reserve(len);
    }
    let state = new();
    states.insert(name.to_owned(), Arc::downgrade(&state));
    state
}
