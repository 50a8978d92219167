//! One pool's backends over time: their counters, health and drains outlive every change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ringway_config::schema::{self, Name, matches_selector};
use ringway_config::text::{quote, split_port, suggest};
use ringway_lb::{Backend, Key, PoolState, Snapshot, Status, Time};
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::resolve::{self, ResolvedBackend};
use super::{Event, PoolContext};
use crate::health::{Health, Subscription};
use crate::protocol::handover::{SavedBackend, SavedPool};
use crate::views::{BackendView, PoolView};

/// While nothing serves yet, backends that have passed wait this long for the other first probes.
/// Otherwise the quickest would get the first clients, even if it is only a backup.
const FIRST_ROUND_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct LivePool {
    pub(super) key: Key<ringway_lb::Pool>,
    name: Name,
    spec: Arc<schema::Pool>,
    state: Arc<PoolState>,
    members: Vec<Member>,
    /// Labels of drained entries, so that the new addresses of a drained name are drained too.
    drained_entries: HashSet<String>,
    /// Single addresses of an entry, which stay drained while their record comes and goes.
    drained_addresses: HashSet<(String, SocketAddr)>,
    first_round_ends: Option<Instant>,
    /// Counts the changes of `spec`.
    revision: u64,
    /// Whether a backend took new clients when that was last known. `None` until one ever has.
    was_serving: Option<bool>,
}

struct Member {
    /// As last published.
    serving: ringway_lb::Member,
    entry_label: String,
    /// As last seen. `None` until the first probe has ended.
    up: Option<bool>,
    drained: bool,
    check: Option<ActiveCheck>,
}

struct ActiveCheck {
    health: Arc<Health>,
    watch: Subscription,
}

impl LivePool {
    pub(super) fn new(
        name: &Name,
        spec: Arc<schema::Pool>,
        state: Arc<PoolState>,
        snapshot: &mut Snapshot,
        context: &mut PoolContext,
    ) -> Self {
        let empty = ringway_lb::Pool::new(state.clone(), spec.settings(true), Vec::new());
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

    /// Follows a change of the backends or of a DNS answer.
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
        let members = resolved.iter().zip(known).map(|(resolved, known)| {
            let known = known.or_else(|| {
                Some(
                    unclaimed
                        .get_mut(&resolved.address)?
                        .pop()?
                        .renamed(resolved, context.workers),
                )
            });
            self.member(resolved, known, context)
        });
        self.members = members.collect();
        for member in unclaimed.into_values().flatten() {
            self.state.removed.insert(member.serving.backend);
        }
    }

    /// `selector` is a backend's name or address, or a DNS name for all its addresses.
    pub(super) fn drain(&mut self, selector: &str, drained: bool) -> Result<Vec<String>, String> {
        let is_entry = |entry: &&schema::Backend| {
            let address = entry.address.to_string();
            entry.label() == selector || address == selector || split_port(&address).0 == selector
        };
        let entries: HashSet<String> = self
            .spec
            .backends
            .iter()
            .filter(is_entry)
            .map(schema::Backend::label)
            .collect();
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
            let hint = suggest(
                selector,
                self.members
                    .iter()
                    .map(|member| member.serving.backend.name.as_str()),
            );
            return Err(format!(
                "pool {} has no backend {}; {hint}",
                quote(&self.name),
                quote(selector)
            ));
        }
        if names.is_empty() {
            names.push(selector.to_owned());
        }
        self.drained_entries
            .retain(|label| !entries.contains(label));
        self.drained_entries
            .extend(entries.into_iter().filter(|_| drained));
        Ok(names)
    }

    /// Puts the pool as it now stands into the snapshot.
    pub(super) fn build(&mut self, snapshot: &mut Snapshot, context: &PoolContext) -> PoolView {
        for member in &mut self.members {
            member.read_health(&self.name);
        }
        let is_probing = self.members.iter().any(|member| member.up.is_none());
        let is_serving = self
            .members
            .iter()
            .any(|m| m.serving.status == Status::Up && m.up == Some(true));
        if is_serving || !is_probing {
            self.first_round_ends = None;
        } else if self.first_round_ends.is_none() {
            let end = *self
                .first_round_ends
                .insert(Instant::now() + FIRST_ROUND_TIMEOUT);
            context.wake_at(end, Some(self.name.clone()));
        }
        let is_held = self
            .first_round_ends
            .is_some_and(|end| Instant::now() < end);
        for member in &mut self.members {
            let status = match member.up {
                Some(true) if member.drained || is_held => Status::Draining,
                Some(true) => Status::Up,
                // A backend that returns keeps its connections until a probe has failed.
                None => Status::Draining,
                Some(false) => Status::Down,
            };
            if status == Status::Up && member.serving.status != Status::Up {
                // A ramp only makes sense beside backends that carry the load meanwhile.
                member.serving.up_since = is_serving.then(Time::now);
            }
            member.serving.status = status;
        }

        let names = || {
            self.spec
                .backends
                .iter()
                .filter_map(|entry| Some((entry, context.dns.get(&entry.address)?)))
        };
        let starting = is_probing || names().any(|(_, name)| name.is_pending());
        let members = self.members.iter().map(|member| {
            // Without weight, not even `on_all_down = "try"` uses it.
            let is_barred = member.drained && member.serving.status == Status::Down;
            ringway_lb::Member {
                weight: if is_barred { 0 } else { member.serving.weight },
                ..member.serving.clone()
            }
        });
        let serving = Arc::new(
            ringway_lb::Pool::new(
                self.state.clone(),
                self.spec.settings(starting),
                members.collect(),
            )
            .with_revision(self.revision),
        );
        snapshot.pools.replace(self.key, serving.clone());
        let failed = names()
            .filter_map(|(entry, name)| Some((entry.address.to_string(), name.error.clone()?)));
        let unresolved = failed.collect();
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
        let takes_clients = |it: &Member| it.serving.status == Status::Up && it.serving.weight > 0;
        let is_serving = self.members.iter().any(takes_clients);
        let pool = &*self.name;
        match (self.was_serving, is_serving) {
            (Some(true), false) if !starting => {
                let down = self.members.iter().filter(|it| it.up == Some(false));
                let (backends, down) = (self.members.len(), down.count());
                warn!(pool, backends, down, "pool has no backend available");
            }
            (Some(false), true) => info!(pool, "pool has a backend available again"),
            (None, true) => {}
            _ => return,
        }
        self.was_serving = Some(is_serving);
    }

    fn member(
        &self,
        resolved: &ResolvedBackend<'_>,
        known: Option<Member>,
        context: &mut PoolContext,
    ) -> Member {
        let saved = (context.inherited_pools.get(&*self.name))
            .filter(|_| known.is_none())
            .and_then(|pool| pool.backends.get(&resolved.address))
            .and_then(|all| {
                all.iter()
                    .find(|one| one.name == resolved.label)
                    .or(all.first())
            });
        let last_failure = saved.and_then(|saved| {
            let (age, reason) = saved.last_failure.clone()?;
            Some((
                SystemTime::now().checked_sub(Duration::from_micros(age))?,
                reason,
            ))
        });
        let mut member = known.unwrap_or_else(|| {
            let backend = match self.state.removed.take(&resolved.label, resolved.address) {
                Some(returning) if returning.name == resolved.label => returning,
                Some(returning) => returning.renamed(&resolved.label, context.workers),
                None => Backend::new(&resolved.label, resolved.address, context.workers),
            };
            let entry_label = resolved.entry.label();
            let is_drained = self.drained_entries.contains(&entry_label)
                || (self.drained_addresses).contains(&(entry_label.clone(), resolved.address));
            Member {
                serving: ringway_lb::Member {
                    status: match saved {
                        Some(saved) if saved.up == Some(true) => Status::Up,
                        _ => Status::Down,
                    },
                    up_since: (saved.and_then(|saved| saved.ramp_us))
                        .map(|ramp| Time::now().before(Duration::from_micros(ramp))),
                    ..ringway_lb::Member::new(backend)
                },
                up: saved.and_then(|saved| saved.up),
                drained: saved.map_or(is_drained, |saved| saved.drained),
                entry_label,
                check: None,
            }
        });
        member.serving.weight = resolved.weight;
        member.serving.backup = resolved.backup;
        member.serving.host = resolved.host.clone();
        member.serving.max_connections = resolved.entry.max_connections;
        member.serving.mark = context
            .modes
            .backend_mark(&self.spec, resolved.address.ip());
        let probe = resolved.probe(&self.spec, member.serving.mark);
        member.check = match (probe, member.check.take()) {
            (None, _) => None,
            (Some(probe), Some(running)) if running.watch.is_of(&probe) => Some(running),
            (Some(probe), old) => {
                let fresh = || {
                    let health = Health::starting_at(member.up);
                    health.state().last_failure = last_failure;
                    Arc::new(health)
                };
                let health = old.map_or_else(fresh, |old| old.health);
                let (events, name) = (context.events.clone(), self.name.clone());
                let changed = move || drop(events.send(Event::Checked(name.clone())));
                let watch = context.checker.watch(probe, health.clone(), changed);
                Some(ActiveCheck { health, watch })
            }
        };
        member
    }

    fn release_names(&self, context: &mut PoolContext) {
        for backend in &self.spec.backends {
            context.dns.release(&backend.address, &self.name);
        }
    }
}

impl Member {
    fn renamed(mut self, resolved: &ResolvedBackend<'_>, workers: usize) -> Self {
        self.serving.backend = self.serving.backend.renamed(&resolved.label, workers);
        self.entry_label = resolved.entry.label();
        self
    }

    fn read_health(&mut self, pool: &str) {
        let Some(check) = &self.check else {
            self.up = Some(true);
            return;
        };
        let state = check.health.state();
        let backend = self.serving.backend.name.as_str();
        match (self.up, state.up, &state.last_failure) {
            (old, new, _) if old == new => {}
            (_, Some(false), Some((_, reason))) => warn!(pool, backend, reason, "backend is down"),
            (Some(false), ..) => info!(pool, backend, "backend is up"),
            _ => debug!(pool, backend, "backend passed its first check"),
        }
        self.up = state.up;
    }

    fn save(&self) -> SavedBackend {
        let micros = |span: Duration| span.as_micros() as u64;
        let failure =
            (self.check.as_ref()).and_then(|check| check.health.state().last_failure.clone());
        SavedBackend {
            name: self.serving.backend.name.clone(),
            up: self.up,
            drained: self.drained,
            ramp_us: (self.serving.up_since).map(|since| micros(Time::now().since(since))),
            last_failure: failure.map(|(at, reason)| (at.elapsed().map_or(0, micros), reason)),
        }
    }

    fn view(&self) -> BackendView {
        let health = self.check.as_ref().map(|check| check.health.clone());
        BackendView {
            health,
            up: self.up,
            weight: self.serving.weight,
            drained: self.drained,
        }
    }
}
