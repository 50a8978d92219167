//! The owner's thread: makes the kernel match what is declared.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use tracing::{error, info, warn};

use crate::host_state::Features;
use crate::lock::{self, Lock};
use crate::orphans::TaggedObjects;
use crate::script::Script;
use crate::{Capability, Error, Family, Instance, Rtnetlink, Ruleset, Set, nftables};

pub(crate) struct Syncer {
    instance: Instance,
    locked: Option<(Arc<Lock>, Rtnetlink)>,
    /// The abstract socket that earlier builds take for the lock, if we could get it.
    legacy_lock: Option<Arc<OwnedFd>>,
    /// What the kernel has of each part. Without an entry that is not known.
    applied: Features,
    failures: BTreeMap<&'static str, (Arc<Ruleset>, Error)>,
    /// Whether the kernel may have something of ours that no part wants.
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
            may_have_orphans: true,
        }
    }

    pub(crate) fn inherit(&mut self, lock: Option<Arc<Lock>>) {
        let Some((mut lock, rtnetlink)) =
            lock.and_then(|lock| Some((lock, Rtnetlink::open().ok()?)))
        else {
            return;
        };
        if let Some(upgraded) = lock::upgrade_legacy(&self.instance, &lock) {
            self.legacy_lock = Some(std::mem::replace(&mut lock, Arc::new(upgraded)));
        }
        self.locked = Some((lock, rtnetlink));
    }

    pub(crate) fn lock(&self) -> Weak<Lock> {
        (self.locked.as_ref()).map_or_else(Weak::new, |(lock, _)| Arc::downgrade(lock))
    }

    /// Says that another process may have changed anything.
    pub(crate) fn forget(&mut self) {
        self.applied.clear();
        self.may_have_orphans = true;
    }

    /// Why the parts that are not in place are not.
    pub(crate) fn failures(&self) -> BTreeMap<&'static str, Error> {
        let failures = self.failures.iter();
        failures.map(|(&name, (_, e))| (name, e.clone())).collect()
    }

    pub(crate) fn has_timed_out(&self) -> bool {
        let mut failures = self.failures.values();
        failures.any(|(_, error)| matches!(error, Error::TimedOut(..)))
    }

    /// Applies the parts that have changed; in an `audit`, looks at the others too.
    pub(crate) fn sync(&mut self, features: &Features, audit: bool, sweep: bool) {
        if audit && self.locked.is_some() {
            self.forget_missing_tables();
        }
        let has_removed_features = self.forget_removed(features);
        // A program that hangs costs one timeout in a pass, not one for each part.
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
            // Whoever makes an edit hears how it went; only the log can tell the rest.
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

    pub(crate) fn withdraw(mut self) {
        if self.locked.is_some() {
            self.remove_all_but(&Features::new());
            // Of two instances that end together, the second to let go sees that it is the last.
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

    /// Leaves the parts that are no longer declared to the sweep. Returns whether there are any.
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
        let (nothing, metric) = (Ruleset::default(), self.instance.metric());
        let before = old.as_deref().unwrap_or(&nothing);
        let present = if audit { &nothing } else { before };

        // What the tables' rules rely on comes before them, and goes after them.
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
            Some(old) => Ok(script(&table, Some(old), new)),
            None => renew_script(&table, new),
        };
        match incremental.and_then(|script| nftables::apply(&script)) {
            Ok(()) => {}
            Err(error @ Error::TimedOut(..)) => return Err(error),
            // That fails if someone has meddled; the whole table then replaces what they left.
            Err(_) => nftables::apply(&script(&table, None, new))?,
        }
        for route in before.routes.difference(&new.routes) {
            let key = |route: &super::Route| (route.table, route.destination);
            rtnetlink.remove_route(route, metric)?;
            if let Some(replacement) = new
                .routes
                .iter()
                .find(|replacement| key(replacement) == key(route))
            {
                rtnetlink.add_route(replacement, metric)?;
            }
        }
        self.may_have_orphans |= old.is_none()
            || !before.rules.is_subset(&new.rules)
            || (before.tunnels.keys()).any(|device| !new.tunnels.contains_key(device));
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

/// Replaces tables whose contents are not known, and keeps what their dynamic sets have learnt.
fn renew_script(name: &str, new: &Ruleset) -> Result<String, Error> {
    let mut script = Script::default();
    for (&family, table) in &new.tables {
        match table.sets.values().any(Set::is_dynamic) {
            true => script.renew(family, name, &nftables::contents(family, name)?, table),
            false => script.change(family, name, None, table),
        }
    }
    Ok(script.0)
}

fn script(name: &str, old: Option<&Ruleset>, new: &Ruleset) -> String {
    let mut script = Script::default();
    for (&family, table) in &new.tables {
        script.change(
            family,
            name,
            old.and_then(|old| old.tables.get(&family)),
            table,
        );
    }
    let old = old.iter().flat_map(|old| old.tables.keys());
    for &family in old.filter(|family| !new.tables.contains_key(family)) {
        script.remove(family, name);
    }
    script.0
}
