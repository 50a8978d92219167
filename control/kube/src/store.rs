//! The watched objects in the form that the state file keeps: the API server's JSON, cut down to the
//! fields that we read.
//!
//! The watches keep it up to date on their own thread, so a change costs the planner nothing.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::objects::{Id, Kind, Reduced, Service, decode};

/// The objects of one kind.
pub(crate) type Objects = HashMap<Id, Reduced>;

pub struct Store(Mutex<State>);

/// The state file's section for the cluster. Later releases must read it.
#[derive(Deserialize, Serialize)]
pub struct StoredCluster<Json = Box<RawValue>> {
    /// When the last change was heard, in seconds of Unix time.
    heard_at: u64,
    /// The objects of each resource, such as `services`.
    lists: BTreeMap<String, Vec<Json>>,
}

struct State {
    /// Each watched resource, with its objects once the API server has listed them.
    lists: BTreeMap<&'static str, Option<Objects>>,
    /// What an earlier process stored. It stands in for `lists` until all of them have come.
    earlier: Option<Arc<StoredCluster>>,
    revision: u64,
    heard_at: SystemTime,
}

impl Store {
    pub fn new(earlier: Option<StoredCluster>) -> Self {
        Self(Mutex::new(State {
            lists: BTreeMap::new(),
            earlier: earlier.map(Arc::new),
            revision: 0,
            heard_at: SystemTime::now(),
        }))
    }

    /// Declares a kind that will be watched. The earlier objects are kept until it has been listed.
    pub fn expect<T: Kind>(&self) {
        self.0.lock().lists.insert(T::resource(), None);
    }

    /// A number that changes whenever [`write`](Self::write) would write something else.
    pub fn revision(&self) -> u64 {
        self.0.lock().revision
    }

    /// Writes a [`StoredCluster`]. Call it only after the first sync, when there is a complete one.
    pub fn write(&self, out: &mut dyn io::Write) -> serde_json::Result<()> {
        let state = self.0.lock();
        if let Some(earlier) = state.earlier.clone() {
            drop(state);
            return serde_json::to_writer(out, &*earlier);
        }
        // Only pointers are copied under the lock, which holds up the watches.
        let copy = |(&resource, objects): (&&'static str, &Option<Objects>)| {
            let objects = objects.iter().flat_map(HashMap::values);
            let objects = objects.filter(|object| state.is_needed(object));
            (resource, Vec::from_iter(objects.map(|it| it.json.clone())))
        };
        let lists = Vec::from_iter(state.lists.iter().map(copy));
        let heard_at = state.heard_at.duration_since(SystemTime::UNIX_EPOCH);
        drop(state);

        let mut stored = StoredCluster {
            heard_at: heard_at.unwrap_or_default().as_secs(),
            lists: BTreeMap::new(),
        };
        for (resource, objects) in &lists {
            let objects = objects.iter().map(|json| &**json).collect();
            stored.lists.insert((*resource).to_owned(), objects);
        }
        serde_json::to_writer(out, &stored)
    }

    /// Returns the objects of a kind that an earlier process stored, and when it heard of them.
    pub(crate) fn earlier<T: Kind>(&self) -> Option<(Vec<T>, SystemTime)> {
        let earlier = self.0.lock().earlier.clone()?;
        let objects = earlier.lists.get(T::resource())?.iter();
        let objects = objects.filter_map(|json| decode::object(json)).collect();
        let heard_at = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(earlier.heard_at))?;
        Some((objects, heard_at))
    }

    pub(crate) fn replace<T: Kind>(&self, objects: Objects) {
        let mut state = self.0.lock();
        let list = state.lists.entry(T::resource()).or_default();
        if list.as_ref() != Some(&objects) {
            *list = Some(objects);
            if state.lists.values().all(Option::is_some) {
                state.earlier = None;
            }
            state.note_change();
        }
    }

    /// Adds, changes or with `None` removes an object.
    pub(crate) fn set<T: Kind>(&self, id: Id, new: Option<Reduced>) {
        let mut state = self.0.lock();
        let Some(Some(objects)) = state.lists.get_mut(T::resource()) else {
            return;
        };
        let old = match new.clone() {
            Some(new) => objects.insert(id, new),
            None => objects.remove(&id),
        };
        if old != new && old.iter().chain(&new).any(|it| state.is_needed(it)) {
            state.note_change();
        }
    }
}

impl State {
    /// A slice is not written without its Service. Beside kube-proxy, that leaves out most slices.
    fn is_needed(&self, object: &Reduced) -> bool {
        let services = self.lists.get(Service::resource()).and_then(Option::as_ref);
        let is_known = |id| services.is_some_and(|services| services.contains_key(id));
        object.service.as_ref().is_none_or(is_known)
    }

    fn note_change(&mut self) {
        if self.earlier.is_none() {
            self.revision += 1;
            self.heard_at = SystemTime::now();
        }
    }
}
