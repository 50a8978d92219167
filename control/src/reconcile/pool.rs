//! One pool's backends over time: their counters, health and drains outlive every change.

mod choices;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::schema::{self, Name};
use ringway_lb::{Backend, Key, Pool, PoolState, Snapshot, Status, Time};
use tokio::time::Instant;
use tracing::{info, warn};

pub(crate) use self::choices::{Override, SelectError};
use super::context::PoolContext;
use super::event::Event;
use super::member::Member;
use super::resolve::{self, ResolvedBackend};
use crate::choices::PoolChoices;
use crate::protocol::handover::SavedPool;
use crate::views::PoolView;

/// In a pool with no backend in use yet, how long those that have passed their first probe wait for
/// the others. Otherwise the quickest would get the first clients, even if it is only a backup.
const FIRST_ROUND_TIMEOUT: Duration = Duration::from_secs(1);

/// A configured pool, with what has been learnt of its backends.
pub(super) struct LivePool {
    pub(super) key: Key<Pool>,
    name: Name,
    spec: Arc<schema::Pool>,
    state: Arc<PoolState>,
    members: Vec<Member>,
    choices: PoolChoices,
    /// Whether `choices` has an active backend that has not been up in this process, or at its new
    /// address.
    awaits_active_backend: bool,
    /// When the pool stops waiting for it. This is set while clients are kept from other backends.
    gives_up_at: Option<Instant>,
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
        let inherited = context.inherited_pools.get(&**name).map(SavedPool::choices);
        let choices = inherited.or_else(|| context.stored_choices.remove(&**name));
        let choices = choices.unwrap_or_default();
        let (events, pool_name) = (context.events.clone(), name.clone());
        let notify = move || drop(events.send(Event::Failover(pool_name.clone())));
        state.on_failover.get_or_init(|| Box::new(notify));
        let mut pool = Self {
            key: snapshot.pools.insert(empty),
            name: name.clone(),
            spec: spec.clone(),
            state,
            members: Vec::new(),
            awaits_active_backend: choices.active_backend.is_some(),
            gives_up_at: None,
            choices,
            first_round_ends: None,
            revision: 0,
            was_serving: None,
        };
        pool.change(spec, context);
        pool
    }

    pub(super) fn save(&self) -> SavedPool {
        let mut backends: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for member in &self.members {
            let address = member.serving.backend.address;
            backends.entry(address).or_default().push(member.save());
        }
        SavedPool::new(self.choices.clone(), backends)
    }

    pub(super) fn change(&mut self, spec: Arc<schema::Pool>, context: &mut PoolContext) {
        self.release_names(context);
        for backend in &spec.backends {
            context.dns.follow(&backend.address, &self.name);
        }
        let stays = |label: &str| spec.backends.iter().any(|entry| entry.label() == label);
        self.choices.drained.retain_entries(stays);
        self.choices.weights.retain_entries(stays);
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
            member.record(&mut self.choices);
            self.members.push(member);
        }
        for member in unclaimed.into_values().flatten() {
            self.state.removed.insert(member.serving.backend);
        }
        self.follow_active_backend();
    }

    /// Turns each member's health and drain into its status. Returns whether clients should wait,
    /// for a first probe or for the active backend.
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
        self.restore_active_backend(context);
        let is_held =
            self.awaits_active_backend || self.first_round_ends.is_some_and(|end| now < end);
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
        is_probing || self.awaits_active_backend && self.gives_up_at.is_some()
    }

    /// Puts the pool as it now stands into the snapshot, and returns its view.
    pub(super) fn build(&mut self, snapshot: &mut Snapshot, context: &PoolContext) -> PoolView {
        let mut unresolved = Vec::new();
        for entry in &self.spec.backends {
            if let Some(error) = context
                .dns
                .get(&entry.address)
                .and_then(|it| it.error.as_ref())
            {
                unresolved.push((entry.address.to_string(), error.clone()));
            }
        }
        let starting = self.update_statuses(context) || self.is_resolving(context);
        let members = self.members.iter().map(Member::for_workers);
        let settings = self.spec.settings(starting);
        let pool = Pool::new(self.state.clone(), settings, members.collect());
        let serving = Arc::new(pool.with_revision(self.revision));
        snapshot.pools.replace(self.key, serving.clone());
        self.log_availability(starting);
        self.note_active_backend(&serving);
        PoolView {
            spec: self.spec.clone(),
            serving,
            backends: self.members.iter().map(Member::view).collect(),
            unresolved,
            choices: (self.choices != PoolChoices::default()).then(|| self.choices.clone().into()),
        }
    }

    /// Whether a first look-up is still running, so that some backends are not yet known.
    pub(super) fn is_resolving(&self, context: &PoolContext) -> bool {
        let entries = self.spec.backends.iter();
        let mut watches = entries.filter_map(|entry| context.dns.get(&entry.address));
        watches.any(|watch| watch.is_pending())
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
            None => {
                let path = resolved.entry.address.socket_path().cloned();
                Backend::with_socket_path(label, *address, path, context.workers)
            }
        };
        let mut member = Member::new(backend, resolved.entry.label());
        member.follow(&self.choices);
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
