//! One pool's backends over time: their counters, health and drains outlive every change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::schema::{self, Name, matches_selector};
use ringway_config::text::{quote, split_port, suggest};
use ringway_lb::{Backend, Key, Pool, PoolState, Snapshot, Status, Time};
use tokio::time::Instant;
use tracing::{info, warn};

use super::context::PoolContext;
use super::member::Member;
use super::resolve::{self, ResolvedBackend};
use crate::protocol::handover::SavedPool;
use crate::views::PoolView;

/// In a pool with no backend in use yet, how long those that have passed their first probe wait for
/// the others. Otherwise the quickest would get the first clients, even if it is only a backup.
const FIRST_ROUND_TIMEOUT: Duration = Duration::from_secs(1);

/// Why a drain or a resume selected nothing.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DrainError {
    #[error("there is no pool {}; {hint}", quote(.pool))]
    NoPool { pool: Name, hint: String },
    #[error("pool {} has no backend {}; {hint}", quote(.pool), quote(.backend))]
    NoBackend {
        pool: Name,
        backend: String,
        hint: String,
    },
}

/// A configured pool, with what has been learnt of its backends.
pub(super) struct LivePool {
    pub(super) key: Key<Pool>,
    name: Name,
    spec: Arc<schema::Pool>,
    state: Arc<PoolState>,
    members: Vec<Member>,
    /// Labels of drained entries, so that the new addresses of a drained name are drained too.
    drained_entries: HashSet<String>,
    /// Addresses that were drained one by one. Each stays drained if it leaves DNS and comes back.
    drained_addresses: HashSet<(String, SocketAddr)>,
    /// When [`FIRST_ROUND_TIMEOUT`] expires, while it runs.
    first_round_ends: Option<Instant>,
    /// Counts the changes of `spec`.
    revision: u64,
    /// Whether the pool had a backend for new clients at the last check. `None` until it first has
    /// one.
    was_serving: Option<bool>,
}

impl LivePool {
    pub(super) fn new(
        name: &Name,
        spec: Arc<schema::Pool>,
        state: Arc<PoolState>,
        snapshot: &mut Snapshot,
        context: &mut PoolContext,
    ) -> Self {
        let empty = Pool::new(state.clone(), spec.settings(true), Vec::new());
        let mut pool = Self {
            key: snapshot.pools.insert(empty),
            name: name.clone(),
            spec: spec.clone(),
            state,
            members: Vec::new(),
            drained_entries: HashSet::new(),
            drained_addresses: HashSet::new(),
            first_round_ends: None,
            revision: 0,
            was_serving: None,
        };
        if let Some(saved) = context.inherited_pools.get(&**name) {
            pool.drained_entries = saved.drained_entries.iter().cloned().collect();
            pool.drained_addresses = saved.drained_addresses.iter().cloned().collect();
        }
        pool.change(spec, context);
        pool
    }

    pub(super) fn save(&self) -> SavedPool {
        let mut backends: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for member in &self.members {
            let address = member.serving.backend.address;
            backends.entry(address).or_default().push(member.save());
        }
        SavedPool {
            drained_entries: self.drained_entries.iter().cloned().collect(),
            drained_addresses: self.drained_addresses.iter().cloned().collect(),
            backends,
        }
    }

    pub(super) fn change(&mut self, spec: Arc<schema::Pool>, context: &mut PoolContext) {
        self.release_names(context);
        for backend in &spec.backends {
            context.dns.follow(&backend.address, &self.name);
        }
        let stays = |label: &String| spec.backends.iter().any(|entry| entry.label() == *label);
        self.drained_entries.retain(stays);
        self.drained_addresses.retain(|(label, _)| stays(label));
        self.spec = spec;
        self.revision += 1;
        self.find_members(context);
    }

    pub(super) fn remove(self, snapshot: &mut Snapshot, context: &mut PoolContext) {
        self.release_names(context);
        snapshot.pools.remove(self.key);
        for member in self.members {
            self.state.removed.insert(member.serving.backend);
        }
    }

    /// Updates the members after a change of the configuration or of a DNS answer.
    pub(super) fn find_members(&mut self, context: &mut PoolContext) {
        let identify = |member: Member| {
            let backend = &member.serving.backend;
            ((backend.name.clone(), backend.address), member)
        };
        let mut old: HashMap<_, _> = self.members.drain(..).map(identify).collect();
        let resolved = resolve::backends(&self.spec, &context.dns);
        let same = |resolved: &ResolvedBackend<'_>| {
            old.remove(&(resolved.label.clone(), resolved.address))
        };
        let known: Vec<_> = resolved.iter().map(same).collect();
        // A backend that only has a new name has not left the pool.
        let mut unclaimed: HashMap<SocketAddr, Vec<Member>> = HashMap::new();
        for ((_, address), member) in old {
            unclaimed.entry(address).or_default().push(member);
        }
        self.state.removed.prune();
        for (resolved, known) in resolved.iter().zip(known) {
            let renamed = || {
                let member = unclaimed.get_mut(&resolved.address)?.pop()?;
                Some(member.renamed(resolved, context.workers))
            };
            let known = known.or_else(renamed);
            let mut member = known.unwrap_or_else(|| self.new_member(resolved, context));
            member.configure(resolved, &self.name, &self.spec, context);
            self.members.push(member);
        }
        for member in unclaimed.into_values().flatten() {
            self.state.removed.insert(member.serving.backend);
        }
    }

    /// Drains or resumes backends, and returns their names.
    ///
    /// `selector` is a backend's name or address, or a DNS name for all its addresses.
    pub(super) fn drain(
        &mut self,
        selector: &str,
        drained: bool,
    ) -> Result<Vec<String>, DrainError> {
        let is_selected = |entry: &&schema::Backend| {
            let address = entry.address.to_string();
            entry.label() == selector || address == selector || split_port(&address).0 == selector
        };
        let selected = self.spec.backends.iter().filter(is_selected);
        let entries: HashSet<_> = selected.map(schema::Backend::label).collect();
        let mut names = Vec::new();
        for member in &mut self.members {
            let backend = &member.serving.backend;
            let by_entry = entries.contains(&member.entry_label);
            if by_entry || matches_selector(&backend.name, backend.address, selector) {
                if drained && !by_entry {
                    self.drained_addresses
                        .insert((member.entry_label.clone(), backend.address));
                }
                member.drained = drained;
                names.push(backend.name.clone());
            }
        }
        let remembered = self.drained_addresses.len();
        self.drained_addresses.retain(|(entry, address)| {
            drained
                || !(entries.contains(entry)
                    || matches_selector(&format!("{entry}/{address}"), *address, selector))
        });
        if names.is_empty() && entries.is_empty() && self.drained_addresses.len() == remembered {
            let known = self.members.iter().map(|it| &*it.serving.backend.name);
            return Err(DrainError::NoBackend {
                pool: self.name.clone(),
                backend: selector.to_owned(),
                hint: suggest(selector, known),
            });
        }
        if names.is_empty() {
            names.push(selector.to_owned());
        }
        if drained {
            self.drained_entries.extend(entries);
        } else {
            self.drained_entries.retain(|it| !entries.contains(it));
        }
        Ok(names)
    }

    /// Turns each member's health and drain into its status. Returns whether some member still
    /// waits for its first probe.
    fn update_statuses(&mut self, context: &PoolContext) -> bool {
        for member in &mut self.members {
            member.read_health(&self.name);
        }
        let is_probing = self.members.iter().any(|member| member.up.is_none());
        let serves = |it: &Member| it.serving.status == Status::Up && it.up == Some(true);
        let is_serving = self.members.iter().any(serves);
        let now = Instant::now();
        if is_serving || !is_probing {
            self.first_round_ends = None;
        } else if self.first_round_ends.is_none() {
            let end = *self.first_round_ends.insert(now + FIRST_ROUND_TIMEOUT);
            context.wake_at(end, Some(self.name.clone()));
        }
        let is_held = self.first_round_ends.is_some_and(|end| now < end);
        for member in &mut self.members {
            let status = match member.up {
                Some(true) if member.is_drained() || is_held => Status::Draining,
                Some(true) => Status::Up,
                // A backend that returns keeps its connections until a probe has failed.
                None => Status::Draining,
                Some(false) => Status::Down,
            };
            if status == Status::Up && member.serving.status != Status::Up {
                // Slow start applies only if other backends can carry the load meanwhile.
                member.serving.up_since = is_serving.then(Time::now);
            }
            member.serving.status = status;
        }
        is_probing
    }

    /// Puts the pool as it now stands into the snapshot, and returns its view.
    pub(super) fn build(&mut self, snapshot: &mut Snapshot, context: &PoolContext) -> PoolView {
        let mut starting = self.update_statuses(context);
        let mut unresolved = Vec::new();
        for entry in &self.spec.backends {
            if let Some(watch) = context.dns.get(&entry.address) {
                starting |= watch.is_pending();
                if let Some(error) = &watch.error {
                    unresolved.push((entry.address.to_string(), error.clone()));
                }
            }
        }
        let members = self.members.iter().map(Member::for_workers);
        let settings = self.spec.settings(starting);
        let pool = Pool::new(self.state.clone(), settings, members.collect());
        let serving = Arc::new(pool.with_revision(self.revision));
        snapshot.pools.replace(self.key, serving.clone());
        self.log_availability(starting);
        PoolView {
            spec: self.spec.clone(),
            serving,
            backends: self.members.iter().map(Member::view).collect(),
            unresolved,
        }
    }

    /// Logs when the pool loses its last backend, and when it has one again.
    fn log_availability(&mut self, starting: bool) {
        let takes_clients =
            |it: &Member| it.serving.status == Status::Up && it.for_workers().weight > 0;
        let is_serving = self.members.iter().any(takes_clients);
        let pool = &*self.name;
        match (self.was_serving, is_serving) {
            (Some(true), false) if !starting => {
                let down = self.members.iter().filter(|it| it.up == Some(false));
                let down = down.count();
                let backends = self.members.len();
                warn!(pool, backends, down, "pool has no backend available");
            }
            (Some(false), true) => info!(pool, "pool has a backend available again"),
            (None, true) => {}
            _ => return,
        }
        self.was_serving = Some(is_serving);
    }

    /// Makes the member for an address that joins the pool, or returns to it.
    fn new_member(&self, resolved: &ResolvedBackend<'_>, context: &PoolContext) -> Member {
        let ResolvedBackend { label, address, .. } = resolved;
        let backend = match self.state.removed.take(label, *address) {
            Some(returning) if returning.name == *label => returning,
            Some(returning) => returning.renamed(label, context.workers),
            None => Backend::new(label, *address, context.workers),
        };
        let entry = resolved.entry.label();
        let drained = self.drained_entries.contains(&entry)
            || self.drained_addresses.contains(&(entry.clone(), *address));
        let mut member = Member::new(backend, entry, drained);
        if let Some(pool) = context.inherited_pools.get(&*self.name)
            && let Some(all) = pool.backends.get(address)
            && let Some(saved) = all.iter().find(|one| one.name == *label).or(all.first())
        {
            member.restore(saved);
        }
        member
    }

    fn release_names(&self, context: &mut PoolContext) {
        for backend in &self.spec.backends {
            context.dns.release(&backend.address, &self.name);
        }
    }
}
