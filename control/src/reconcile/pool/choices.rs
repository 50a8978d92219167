//! A pool's drains and weights as operators set them, and the backend that `first` stays on.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use ringway_config::schema::{self, Check, Name, matches_selector};
use ringway_config::text::{quote, suggest};
use ringway_lb::Pool;
use tokio::time::Instant;
use tracing::warn;

use super::LivePool;
use crate::choices::{BackendKey, Overrides};
use crate::reconcile::context::PoolContext;
use crate::reconcile::member::Member;

/// The bounds on the wait for an active backend that is down or has no address.
const MIN_PATIENCE: Duration = Duration::from_secs(2);
const MAX_PATIENCE: Duration = Duration::from_secs(6);

/// What an operator sets for some backends.
#[derive(Clone, Copy)]
pub(crate) enum Override {
    Drained(bool),
    /// `None` returns to the configured weight.
    Weight(Option<u16>),
}

/// Why a command selected no backend.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SelectError {
    #[error("there is no pool {}; {hint}", quote(.pool))]
    NoPool { pool: Name, hint: String },
    #[error("pool {} has no backend {}; {hint}", quote(.pool), quote(.backend))]
    NoBackend {
        pool: Name,
        backend: String,
        hint: String,
    },
}

/// The entries that a selector names as a whole, and the single addresses of other entries.
struct Selection {
    entries: BTreeSet<String>,
    addresses: Vec<(String, SocketAddr)>,
}

impl LivePool {
    /// Sets a drain or a weight, and returns the names of the backends.
    ///
    /// `selector` is a backend's name or address, or a DNS name for all its addresses.
    pub(in crate::reconcile) fn set(
        &mut self,
        selector: &str,
        value: Override,
    ) -> Result<Vec<String>, SelectError> {
        let entries = self.spec.backends.iter().filter(|it| it.is_named(selector));
        let mut selection = Selection {
            entries: entries.map(schema::Backend::label).collect(),
            addresses: Vec::new(),
        };
        let mut names = Vec::new();
        for member in &self.members {
            let backend = &member.serving.backend;
            if selection.entries.contains(&member.entry_label) {
                names.push(backend.name.clone());
            } else if matches_selector(&backend.name, backend.address, selector) {
                names.push(backend.name.clone());
                selection
                    .addresses
                    .push((member.entry_label.clone(), backend.address));
            }
        }
        let is_any = match value {
            Override::Drained(drained) => {
                selection.apply(&mut self.choices.drained, selector, drained)
            }
            Override::Weight(weight) => {
                selection.apply(&mut self.choices.weights, selector, weight)
            }
        };
        if !is_any {
            let known = self.members.iter().map(|it| &*it.serving.backend.name);
            return Err(SelectError::NoBackend {
                pool: self.name.clone(),
                backend: selector.to_owned(),
                hint: suggest(selector, known),
            });
        }
        for member in &mut self.members {
            member.follow(&self.choices);
        }
        if names.is_empty() {
            names.push(selector.to_owned());
        }
        Ok(names)
    }

    /// Starts to wait for the active backend if it has lost its address.
    pub(super) fn follow_active_backend(&mut self) {
        if let Some(active) = &self.choices.active_backend {
            let mut addresses = self.members.iter().map(|it| it.serving.backend.address);
            self.awaits_active_backend |= addresses.all(|it| it != active.address);
        }
    }

    /// Has `first` stay on its active backend after a restart or a change of address. The pool serves
    /// no one until that is up or has had its time, since another backend may be a former primary.
    pub(super) fn restore_active_backend(&mut self, context: &PoolContext) {
        let stored = self.choices.active_backend.as_ref();
        let Some(stored) = stored.filter(|_| self.awaits_active_backend && self.spec.stays())
        else {
            (self.awaits_active_backend, self.gives_up_at) = (false, None);
            return;
        };
        // A name may have another address by now, and an address another name.
        let likeness = |member: &&Member| {
            let has_address = member.serving.backend.address == stored.address;
            (member.entry_label == stored.entry, has_address)
        };
        let alike = self.members.iter().rev();
        let alike = alike.filter(|it| likeness(it) != (false, false));
        let found = alike.max_by_key(|it| (likeness(it), it.up == Some(true)));
        if let Some(member) = found {
            self.state.stay_on(&member.serving.backend);
        }
        let may_yet_come =
            found.is_none_or(|it| it.entry_label != stored.entry) && self.is_resolving(context);
        let is_unknown = may_yet_come || found.is_some_and(|it| it.up.is_none());
        let is_lacking = match found {
            Some(member) => member.up == Some(false),
            None => self
                .spec
                .backends
                .iter()
                .any(|it| it.label() == stored.entry),
        };
        // The time runs only while another backend could take over.
        let now = Instant::now();
        if is_unknown || !is_lacking || self.members.iter().all(|it| it.up != Some(true)) {
            self.gives_up_at = None;
        } else if self.gives_up_at.is_none() {
            let at = *self.gives_up_at.insert(now + self.patience());
            context.wake_at(at, Some(self.name.clone()));
        }
        self.awaits_active_backend =
            is_unknown || is_lacking && self.gives_up_at.is_none_or(|at| now < at);
    }

    /// How long an active backend has to come up: about the time that a running process would have
    /// taken to give it up, or that it needs to rise.
    fn patience(&self) -> Duration {
        let of_check = |check: &Check| {
            let interval = check.interval_down.value().unwrap_or(check.interval);
            interval.saturating_mul(check.fall.max(check.rise + 1))
        };
        let patience = self.spec.health.as_deref().map_or(MAX_PATIENCE, of_check);
        patience.clamp(MIN_PATIENCE, MAX_PATIENCE)
    }

    /// Records the backend that `first` stays on in `serving`, and logs a change.
    pub(super) fn note_active_backend(&mut self, serving: &Pool) {
        if self.awaits_active_backend {
            return;
        }
        let active = serving.stays_on();
        let is_active = |it: &&Member| {
            active.is_some_and(|backend| std::ptr::eq(backend, &*it.serving.backend))
        };
        let key = self
            .members
            .iter()
            .find(is_active)
            .map(|member| BackendKey {
                entry: member.entry_label.clone(),
                address: member.serving.backend.address,
            });
        if let (Some(old), Some(new)) = (&self.choices.active_backend, active)
            && old.address != new.address
        {
            warn!(
                pool = &*self.name,
                backend = new.name,
                "pool has failed over"
            );
        }
        self.choices.active_backend = key;
    }
}

impl Selection {
    /// Sets `value`, also for the selected addresses that have left DNS. Returns false if nothing is
    /// selected.
    fn apply<T: Copy + Default + PartialEq>(
        mut self,
        overrides: &mut Overrides<T>,
        selector: &str,
        value: T,
    ) -> bool {
        for (entry, address, _) in overrides.addresses() {
            if matches_selector(&format!("{entry}/{address}"), address, selector) {
                self.addresses.push((entry.to_owned(), address));
            }
        }
        for entry in &self.entries {
            overrides.set_entry(entry, value);
        }
        for (entry, address) in &self.addresses {
            overrides.set_address(entry, *address, value);
        }
        !(self.entries.is_empty() && self.addresses.is_empty())
    }
}
