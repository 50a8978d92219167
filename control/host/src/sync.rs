//! Makes the kernel match the declared rulesets. All of this runs on the `host-state` thread.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use tracing::{error, info, warn};

use crate::lock::{self, Lock};
use crate::nftables::{self, Script};
use crate::orphans::TaggedObjects;
use crate::ruleset::Features;
use crate::{Capability, Error, Family, Instance, Route, Rtnetlink, Ruleset};

/// Applies rulesets, and remembers what it has applied so that it sends only differences.
pub(crate) struct Syncer {
    instance: Instance,
    /// The instance's lock and a netlink socket. They are opened for the first non-empty ruleset.
    locked: Option<(Arc<Lock>, Rtnetlink)>,
    /// The abstract socket that earlier builds use as their lock, if we could bind it.
    legacy_lock: Option<Arc<OwnedFd>>,
    /// The ruleset that the kernel has for each feature. Without an entry, that is unknown.
    applied: Features,
    /// The ruleset that each failing feature was last tried with, and the error.
    failures: BTreeMap<&'static str, (Arc<Ruleset>, Error)>,
    /// How often each feature's tables have been written whole, and not as a difference.
    rewrites: BTreeMap<&'static str, u64>,
    /// Whether the kernel may have objects of ours that no feature wants.
    may_have_orphans: bool,
}

impl Syncer {
    pub(crate) fn new(instance: Instance) -> Self {
        Self {
            instance,
            locked: None,
            legacy_lock: None,
            applied: Features::new(),
            failures: BTreeMap::new(),
            rewrites: BTreeMap::new(),
            may_have_orphans: true,
        }
    }

    /// Adopts the lock that the old process has handed over.
    pub(crate) fn inherit(&mut self, mut lock: Arc<Lock>) {
        let Ok(rtnetlink) = Rtnetlink::open() else {
            return;
        };
        if let Some(upgraded) = lock::upgrade_legacy(&self.instance, &lock) {
            self.legacy_lock = Some(std::mem::replace(&mut lock, Arc::new(upgraded)));
        }
        self.locked = Some((lock, rtnetlink));
    }

    pub(crate) fn lock(&self) -> Weak<Lock> {
        let locked = self.locked.as_ref();
        locked.map_or_else(Weak::new, |(lock, _)| Arc::downgrade(lock))
    }

    /// Forgets what was applied, because another process may have changed any of it.
    pub(crate) fn forget(&mut self) {
        self.applied.clear();
        self.may_have_orphans = true;
    }

    /// Returns the error of each feature that is not in place.
    pub(crate) fn failures(&self) -> BTreeMap<&'static str, Error> {
        let failures = self.failures.iter();
        failures.map(|(&name, (_, e))| (name, e.clone())).collect()
    }

    pub(crate) fn rewrites(&self) -> BTreeMap<&'static str, u64> {
        self.rewrites.clone()
    }

    pub(crate) fn has_timed_out(&self) -> bool {
        let mut failures = self.failures.values();
        failures.any(|(_, error)| matches!(error, Error::TimedOut(..)))
    }

    /// Applies the features that have changed. An `audit` checks the others against the kernel too,
    /// and a `sweep` removes what no feature wants.
    pub(crate) fn sync(&mut self, features: &Features, audit: bool, sweep: bool) {
        if audit && self.locked.is_some() {
            self.forget_missing_tables();
        }
        let has_removed_features = self.forget_removed(features);
        // An `nft` that hangs costs one timeout in a pass, not one for each feature.
        let mut hang = None;
        for (&name, state) in features {
            let failed = self.failures.get(name).map(|(state, _)| state);
            let tried = failed.or(self.applied.get(name));
            if !audit && tried.is_some_and(|tried| Arc::ptr_eq(tried, state)) {
                continue;
            }
            let is_in_place = self.applied.get(name).is_some_and(|old| old == state);
            let result = match hang.clone().filter(|_| !is_in_place) {
                Some(error) => Err(error),
                None => self.apply(name, state, audit),
            };
            if let Err(error @ Error::TimedOut(..)) = &result {
                hang = Some(error.clone());
            }
            // At start-up the caller reports a failure. After the first sweep no caller does, so
            // log it here.
            match (&result, self.failures.remove(name)) {
                (Err(error), None) if sweep => error!(feature = name, "host state: {error}"),
                (Ok(()), Some(_)) => info!(feature = name, "host state is in place again"),
                _ => {}
            }
            if let Err(error) = result {
                self.failures.insert(name, (state.clone(), error));
            }
        }
        if sweep && self.locked.is_some() && std::mem::take(&mut self.may_have_orphans) {
            self.remove_all_but(features);
        }
        if has_removed_features && features.is_empty() && sweep {
            self.release();
        }
        if self.locked.is_some() && self.legacy_lock.is_none() {
            self.legacy_lock = lock::bind_legacy(&self.instance).map(Arc::new);
        }
    }

    /// Removes all of this instance's state, and releases the lock.
    pub(crate) fn withdraw(mut self) {
        if self.locked.is_some() {
            self.remove_all_but(&Features::new());
            // Release the lock first. If two instances exit together, the later one then sees no
            // other lock, and removes the shared routing rules.
            self.release();
            if let Err(error) = TaggedObjects::remove_unused_rules() {
                warn!("routing rules are left behind: {error}; run `ringway cleanup`");
            }
        }
    }

    fn release(&mut self) {
        self.legacy_lock = None;
        self.locked = None;
    }

    /// Forgets the features that are no longer declared, so that the sweep removes their objects.
    /// Returns whether there were any.
    fn forget_removed(&mut self, features: &Features) -> bool {
        let known = self.applied.len() + self.failures.len();
        self.applied.retain(|name, _| features.contains_key(name));
        self.failures.retain(|name, _| features.contains_key(name));
        let has_any = self.applied.len() + self.failures.len() < known;
        self.may_have_orphans |= has_any;
        has_any
    }

    fn apply(&mut self, name: &'static str, new: &Arc<Ruleset>, audit: bool) -> Result<(), Error> {
        let (_, rtnetlink) = match &mut self.locked {
            Some(locked) => locked,
            None if **new == Ruleset::default() => return Ok(()),
            None => self.locked.insert(acquire_lock(&self.instance)?),
        };
        let old = self.applied.remove(name);
        let metric = self.instance.metric();
        let nothing = Ruleset::default();
        let before = old.as_deref().unwrap_or(&nothing);
        let present = if audit { &nothing } else { before };

        // Tunnels, routes and rules are added before the tables that rely on them, and removed
        // after.
        let mut has_lost_hooks = false;
        for (device, tunnel) in &new.tunnels {
            // The kernel may remove a chain together with the device that it is hooked to.
            has_lost_hooks |=
                audit && before.tunnels.contains_key(device) && rtnetlink.link(device)?.is_none();
            if present.tunnels.get(device) != Some(tunnel) {
                rtnetlink.set_tunnel(device, tunnel, before.tunnels.get(device))?;
            }
        }
        for route in new.routes.difference(&present.routes) {
            rtnetlink.add_route(route, metric)?;
        }
        for rule in new.rules.difference(&present.rules) {
            rtnetlink.add_rule(rule)?;
        }
        let table = self.instance.table(name);
        let incremental = match old.as_ref().filter(|_| !has_lost_hooks) {
            Some(old) => Ok(Script::between(&table, Some(old), new)),
            None => Script::renewing(&table, new),
        };
        let is_rewritten = match incremental.and_then(Script::apply) {
            Ok(()) => old.is_none() || has_lost_hooks,
            Err(error @ Error::TimedOut(..)) => return Err(error),
            // An incremental update fails if someone has changed the table, so replace all of it.
            Err(_) => {
                Script::between(&table, None, new).apply()?;
                true
            }
        };
        *self.rewrites.entry(name).or_default() += u64::from(is_rewritten);
        for route in before.routes.difference(&new.routes) {
            let key = |route: &Route| (route.table, route.destination);
            rtnetlink.remove_route(route, metric)?;
            if let Some(replacement) = new.routes.iter().find(|other| key(other) == key(route)) {
                rtnetlink.add_route(replacement, metric)?;
            }
        }
        self.may_have_orphans |= old.is_none()
            || !before.rules.is_subset(&new.rules)
            || before.tunnels.keys().any(|d| !new.tunnels.contains_key(d));
        self.applied.insert(name, new.clone());
        Ok(())
    }

    fn forget_missing_tables(&mut self) {
        let Ok(tables) = nftables::tables() else {
            return;
        };
        let tables = BTreeSet::from_iter(tables);
        self.applied.retain(|&name, state| {
            let table = self.instance.table(name);
            let is_there = |&family: &Family| tables.contains(&(family, table.clone()));
            let is_whole = state.tables.keys().all(is_there);
            if !is_whole {
                warn!(table, "someone removed our nftables table; putting it back");
            }
            is_whole
        });
    }

    fn remove_all_but(&self, features: &Features) {
        let removed = TaggedObjects::find().and_then(|mut found| {
            found.keep_only(&self.instance);
            found.exclude_wanted(&self.instance, features)?;
            found.remove()
        });
        if let Err(error) = removed {
            warn!("host state is left behind: {error}; run `ringway cleanup`");
        }
    }
}

fn acquire_lock(instance: &Instance) -> Result<(Arc<Lock>, Rtnetlink), Error> {
    Capability::NetAdmin.require()?;
    Ok((Arc::new(lock::acquire(instance)?), Rtnetlink::open()?))
}
