//! A pool's drains and weights as operators set them, and the backend that `first` stays on.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ringway_config::schema::{self, Name, matches_selector};
use ringway_config::text::{quote, suggest};
use ringway_lb::{Balance, Pool};
use tracing::warn;

use super::LivePool;
use crate::choices::{BackendKey, Overrides};
use crate::reconcile::context::PoolContext;
use crate::reconcile::member::Member;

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

    /// Has `first` stay on the backend of an earlier process, once that has had its first look-up and
    /// probe. Until then the pool serves no one, since another backend may be a former primary.
    pub(super) fn restore_active_backend(&mut self, context: &PoolContext) {
        let stays = || self.spec.settings(false).balance == Balance::First { failback: false };
        let stored = self.choices.active_backend.as_ref();
        let Some(stored) = stored.filter(|_| self.awaits_active_backend && stays()) else {
            self.awaits_active_backend = false;
            return;
        };
        // A name may have another address by now, and an address another name.
        let likeness = |member: &&Member| {
            let has_address = member.serving.backend.address == stored.address;
            (member.entry_label == stored.entry, has_address)
        };
        let alike = self
            .members
            .iter()
            .filter(|it| likeness(it) != (false, false));
        let found = alike.max_by_key(likeness);
        let may_yet_come =
            found.is_none_or(|it| it.entry_label != stored.entry) && self.is_resolving(context);
        self.awaits_active_backend = may_yet_come || found.is_some_and(|it| it.up.is_none());
        if let Some(member) = found.filter(|_| !self.awaits_active_backend) {
            self.state.stay_on(&member.serving.backend);
        }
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
