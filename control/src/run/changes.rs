//! Says what a reload changes, a line for each difference.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringway_config::keys::Section;
use ringway_config::keys::show::Show;
use ringway_config::schema::{Backend, Change, Desired, Listener, Name, Pool, Settings};

/// A longer value is not shown, since a list of networks can fill pages.
const MAX_VALUE_LEN: usize = 200;

pub(super) fn describe(
    [old_settings, settings]: [&Settings; 2],
    old: &Desired,
    change: &Change,
) -> Vec<String> {
    let follows_host =
        |key| old_settings.from_host.contains(&key) && settings.from_host.contains(&key);
    let mut lines = keys(old_settings, settings, follows_host);
    lines.extend(sections(
        "listener",
        &old.listeners,
        &change.listeners,
        listener,
    ));
    lines.extend(sections("pool", &old.pools, &change.pools, pool));
    lines
}

/// Describes the changed listeners or pools. `details` is given `None` for a new one.
fn sections<T>(
    kind: &str,
    old: &BTreeMap<Name, Arc<T>>,
    changes: &[(Name, Option<Arc<T>>)],
    details: fn(Option<&T>, &T) -> Vec<String>,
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

fn listener(old: Option<&Listener>, new: &Listener) -> Vec<String> {
    match old {
        Some(old) => keys(old, new, |_| false),
        None => vec![added("listen", &new.listen)],
    }
}

fn pool(old: Option<&Pool>, new: &Pool) -> Vec<String> {
    let Some(old) = old else {
        return vec![added("backends", &new.backends)];
    };
    let mut lines = keys(old, new, |key| key == "backends");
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
        let changed = keys(before, backend, |_| false);
        lines.extend(changed.iter().map(|it| format!("backend {label}: {it}")));
    }
    lines.extend(left.keys().map(|label| format!("backend {label} removed")));
    if !old_places.is_sorted() {
        lines.push("backends reordered".to_owned());
    }
    lines
}

fn added(key: &str, value: &impl Show) -> String {
    match value.show() {
        long if long.len() > MAX_VALUE_LEN => "added".to_owned(),
        value => format!("added, with {key} = {value}"),
    }
}

/// Describes the keys that differ. A table is not shown, since a check may hold a secret.
fn keys<S: Section>(old: &S, new: &S, is_left_out: impl Fn(&'static str) -> bool) -> Vec<String> {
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
        if before == after || !is_plain(&before) || !is_plain(&after) {
            format!("{key} changed")
        } else {
            format!("{key} changed from {before} to {after}")
        }
    };
    changed.map(describe).collect()
}
