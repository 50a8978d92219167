//! Says what a reload changes, a line for each difference.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ringway_config::keys::Section;
use ringway_config::keys::show::Show;
use ringway_config::schema::{Backend, Change, Desired, Listener, Name, Pool, Settings};

/// A longer value is not shown, since a list of networks can fill pages.
const MAX_VALUE_LEN: usize = 200;

/// The keys whose values are not shown, since they are or were secrets.
type Secret = BTreeSet<String>;

pub(super) fn describe(
    [old_settings, settings]: [&Settings; 2],
    old: &Desired,
    change: &Change,
    secret: &Secret,
) -> Vec<String> {
    let follows_host =
        |key| old_settings.from_host.contains(&key) && settings.from_host.contains(&key);
    let mut lines = keys(old_settings, settings, secret, follows_host);
    lines.extend(sections(
        "listener",
        &old.listeners,
        &change.listeners,
        |old, new| listener(old, new, secret),
    ));
    lines.extend(sections("pool", &old.pools, &change.pools, |old, new| {
        pool(old, new, secret)
    }));
    lines
}

/// Describes the changed listeners or pools. `details` is given `None` for a new one.
fn sections<T>(
    kind: &str,
    old: &BTreeMap<Name, Arc<T>>,
    changes: &[(Name, Option<Arc<T>>)],
    details: impl Fn(Option<&T>, &T) -> Vec<String>,
) -> Vec<String> {
    let mut lines = Vec::new();
    for (name, new) in changes {
        let details = match new {
            Some(new) => details(old.get(name).map(Arc::as_ref), new),
            None => vec!["removed".to_owned()],
        };
        lines.extend(details.iter().map(|it| format!("{kind} {name}: {it}")));
    }
    lines
}

fn listener(old: Option<&Listener>, new: &Listener, secret: &Secret) -> Vec<String> {
    match old {
        Some(old) => keys(old, new, secret, |_| false),
        None => vec![added("listen", &new.listen, secret)],
    }
}

fn pool(old: Option<&Pool>, new: &Pool, secret: &Secret) -> Vec<String> {
    let Some(old) = old else {
        return vec![added("backends", &new.backends, secret)];
    };
    let mut lines = keys(old, new, secret, |key| key == "backends");
    let [old_labels, new_labels] =
        [old, new].map(|pool| Vec::from_iter(pool.backends.iter().map(Backend::label)));
    let mut left = BTreeMap::from_iter(old_labels.iter().zip(old.backends.iter().enumerate()));
    let mut old_places = Vec::new();
    for (label, backend) in new_labels.iter().zip(&new.backends) {
        let Some((place, before)) = left.remove(label) else {
            lines.push(format!("backend {label} added"));
            continue;
        };
        old_places.push(place);
        let changed = keys(before, backend, secret, |_| false);
        lines.extend(changed.iter().map(|it| format!("backend {label}: {it}")));
    }
    lines.extend(left.keys().map(|label| format!("backend {label} removed")));
    if !old_places.is_sorted() {
        lines.push("backends reordered".to_owned());
    }
    lines
}

fn added(key: &str, value: &impl Show, secret: &Secret) -> String {
    match value.show() {
        long if long.len() > MAX_VALUE_LEN || secret.contains(key) => "added".to_owned(),
        value => format!("added, with {key} = {value}"),
    }
}

/// Describes the keys that differ. A table is not shown, since a check may hold a secret.
fn keys<S: Section>(
    old: &S,
    new: &S,
    secret: &Secret,
    is_left_out: impl Fn(&'static str) -> bool,
) -> Vec<String> {
    if !S::KEYS
        .iter()
        .any(|key| old.differs_in(new, key.name) && !is_left_out(key.name))
    {
        return Vec::new();
    }
    let pairs = old.show_keys().into_iter().zip(new.show_keys());
    let changed = pairs.filter(|((key, _), _)| old.differs_in(new, key) && !is_left_out(key));
    let describe = |((key, before), (_, after)): ((&str, String), (&str, String))| {
        let is_plain = |value: &str| value.len() <= MAX_VALUE_LEN && !value.contains('{');
        if before == after || secret.contains(key) || !is_plain(&before) || !is_plain(&after) {
            format!("{key} changed")
        } else {
            format!("{key} changed from {before} to {after}")
        }
    };
    changed.map(describe).collect()
}
