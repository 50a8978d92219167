//! Merges flags and environment variables with the file. They take precedence over it.

use std::collections::BTreeMap;

use super::defaults::{self, Defaults};
use crate::keys::{Data, Error, Mistakes, Origin, Result, Section, Table, Value, parse};
use crate::schema::{Listener, Pool, Settings};
use crate::text::{quote, quote_unknown, suggest};

/// The name of the listener that `--listen` and `--to` make.
const FLAGS_LISTENER: &str = "default";

/// The values from flags and variables. Where a key has both, the flag has already won.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub settings: Table,
    pub listener: Table,
    pub pool: Table,
    /// The flags of kube-proxy that were given, and that we do not use.
    pub kube_proxy_flags: Vec<&'static str>,
    /// A warning for each flag that takes one value and was given several.
    pub repeated_flags: Vec<Error>,
}

/// The merged value of every key. Each listener's `to` has become a pool with the listener's name.
pub(super) struct Layers {
    pub settings: Table,
    pub listeners: Tables,
    pub pools: Tables,
    pub listener_defaults: Defaults<Listener>,
    pub pool_defaults: Defaults<Pool>,
    /// Whether every file and table could be read. If not, a pool that is missing may be in one of
    /// the others.
    pub is_whole: bool,
}

type Tables = BTreeMap<String, Table>;

impl Layers {
    /// Merges what it can, and adds the rest to `mistakes`.
    pub(super) fn new(
        mut file: Table,
        mut is_whole: bool,
        overrides: &Overrides,
        mistakes: &mut Mistakes,
    ) -> Self {
        let has_defaults = file.get("defaults").map(|value| value.origin.clone());
        let (listener_defaults, pool_defaults) = defaults::take(&mut file, mistakes);
        let mut listeners = named_tables(&mut file, "listener", &mut is_whole, mistakes);
        let mut pools = named_tables(&mut file, "pool", &mut is_whole, mistakes);
        is_whole &= !file.entries.iter().any(|(_, it)| it.table().is_ok());
        take_misplaced(&mut file, &mut listeners, &mut pools, mistakes);
        if let Some(default) = file.get("announce")
            && listener_defaults.get("announce").is_none()
        {
            for listener in listeners.values_mut() {
                if !listener.has("announce") {
                    listener.set("announce", default.clone());
                }
            }
        }
        overlay(&mut file, &overrides.settings);
        let mut layers = Self {
            settings: file,
            listeners,
            pools,
            listener_defaults,
            pool_defaults,
            is_whole,
        };
        if let Err(error) = layers.apply_overrides(overrides, has_defaults, mistakes) {
            mistakes.add(error);
            layers.listeners.clear();
            layers.pools.clear();
        }
        for listener in layers.listeners.values_mut() {
            layers.listener_defaults.apply(listener);
        }
        layers
    }

    /// Applies the listener and pool flags. An error leaves no listener or pool worth checking.
    fn apply_overrides(
        &mut self,
        overrides: &Overrides,
        defaults_origin: Option<Origin>,
        mistakes: &mut Mistakes,
    ) -> Result<()> {
        let settings = &self.settings;
        let role = settings.get("kubernetes");
        if role.is_some_and(|role| !role.is(parse::OFF)) {
            if let Some(origin) = defaults_origin {
                let cause =
                    "is for a file's listeners and pools; give Services their defaults as flags";
                return Err(Error::new(&origin, cause).within("defaults"));
            }
            if self.listeners.is_empty() && self.pools.is_empty() {
                return Ok(());
            }
            let cause = "takes its listeners from the cluster; serve those of this file from a second Ringway";
            return Err(settings.error("kubernetes", cause));
        }
        if let Some(Ok(true)) = settings.get("replace_kube_proxy").map(parse::boolean) {
            return Err(settings.error("replace_kube_proxy", "needs --kubernetes node"));
        }
        // `announce` is both a setting and a listener's key.
        let mut for_listeners = overrides.listener.clone();
        if let Some(value) = overrides.settings.get("announce") {
            for_listeners.set("announce", value.clone());
        }
        let own_listener = self.override_listeners(&for_listeners)?;
        if self.listeners.is_empty() && self.is_whole {
            let cause = match self.settings.origin {
                Origin::Default => "nothing to serve; give --listen and --to, or --config",
                _ => {
                    "the file is empty or has no listener; add a [listener.NAME] with `listen` and `to`"
                }
            };
            return Err(Error::new(&self.settings.origin, cause));
        }
        self.create_inline_pools(mistakes);
        for (name, pool) in &mut self.pools {
            if own_listener && name != FLAGS_LISTENER {
                continue;
            }
            overlay(pool, &overrides.pool);
            // A pool's `send_proxy` overrides its listener's. So the flag is applied to the pool
            // too, or the file would override the flag.
            if let Some(value) = overrides.listener.get("send_proxy")
                && pool.has("send_proxy")
            {
                pool.set("send_proxy", value.clone());
            }
        }
        Ok(())
    }

    /// Fails if there is no pool called `name`. The error points at the listener's `key`.
    pub(super) fn require_pool(&self, name: &str, listener: &Table, key: &str) -> Result<()> {
        if self.pools.contains_key(name) || !self.is_whole {
            return Ok(());
        }
        let hint = suggest(name, self.pools.keys().map(String::as_str));
        let cause = format!("there is no pool {}; {hint}", quote_unknown(name));
        Err(listener.error(key, cause))
    }

    /// Applies the listener flags. With both `listen` and `to` they describe a listener of their
    /// own, and this returns true. Otherwise they apply to every listener in the file.
    fn override_listeners(&mut self, overrides: &Table) -> Result<bool> {
        let listen = overrides.get("listen");
        let to = overrides.get("to");
        let own_listener = listen.is_some() && to.is_some();
        if own_listener {
            self.listeners.entry(FLAGS_LISTENER.to_owned()).or_default();
        } else if let Some(alone) = listen.or(to).filter(|_| self.listeners.len() != 1) {
            let missing = if listen.is_some() { "--to" } else { "--listen" };
            return Err(alone.error(format!(
                "needs {missing} too, or a file with exactly one listener"
            )));
        }
        for (name, listener) in &mut self.listeners {
            if own_listener && name != FLAGS_LISTENER {
                continue;
            }
            overlay(listener, overrides);
            if let Some(to) = to {
                // The flag replaces the backends; a pool's other keys stand.
                let pool = listener.get("pool").and_then(|name| name.text().ok());
                if !own_listener && let Some(pool) = pool.and_then(|it| self.pools.get_mut(it)) {
                    pool.set("backends", to.clone());
                    listener.take("to");
                } else {
                    listener.take("pool");
                }
            }
        }
        Ok(own_listener)
    }

    /// Turns each listener's `to` into a pool that bears the listener's name.
    fn create_inline_pools(&mut self, mistakes: &mut Mistakes) {
        for (name, listener) in &mut self.listeners {
            let Some(to) = listener.get("to").cloned() else {
                continue;
            };
            let conflict = if listener.has("pool") {
                Some("cannot stand beside `pool`; keep one".to_owned())
            } else {
                self.pools.get(name).map(|pool| {
                    format!(
                        "makes a pool of the listener's name, which is taken at {}; rename one, or use `pool`",
                        pool.origin
                    )
                })
            };
            if let Some(cause) = conflict {
                mistakes.add(listener.error("to", cause).within(name).within("listener"));
                listener.take("to");
                if !listener.has("pool") {
                    listener.set("pool", Value::new(name, to.origin));
                }
                continue;
            }
            let origin = to.origin.clone();
            listener.set("pool", Value::new(name, origin.clone()));
            let entries = vec![("backends".into(), to)];
            self.pools.insert(name.clone(), Table { entries, origin });
        }
    }
}

fn overlay(table: &mut Table, overrides: &Table) {
    for (key, value) in &overrides.entries {
        table.set(key, value.clone());
    }
}

/// Takes the `[kind.NAME]` tables out of the file. Clears `is_whole` if one cannot be read.
fn named_tables(
    file: &mut Table,
    kind: &str,
    is_whole: &mut bool,
    mistakes: &mut Mistakes,
) -> Tables {
    let unnamed = format!("each {kind} needs a name and a table of its own, as in [{kind}.web]");
    let read = |name: String, value: Value| {
        let name = parse::name(&Value::new(name, value.origin.clone()))?;
        let Data::Table(table) = value.data else {
            return Err(value.error(&unnamed));
        };
        if let Some((dotted, inner)) = rest_of_dotted_name(&table) {
            let whole = quote(&format!("{name}{dotted}"));
            let cause = format!("a name with a dot needs quotes, as in [{kind}.{whole}]");
            return Err(Error::new(&inner.origin, cause));
        }
        Ok((name, table))
    };
    let mut tables = Tables::new();
    for group in file.take(kind) {
        let Data::Table(group) = group.data else {
            mistakes.add(group.error(&unnamed));
            *is_whole = false;
            continue;
        };
        for (name, value) in group.entries {
            let Some((name, table)) = mistakes.note(read(name, value)) else {
                *is_whole = false;
                continue;
            };
            if let Some(first) = tables.get(&name) {
                let (name, first) = (quote(&name), &first.origin);
                let cause = format!("duplicate {kind} {name}, also at {first}; rename one");
                mistakes.add(Error::new(&table.origin, cause));
            } else {
                tables.insert(name, table);
            }
        }
    }
    tables
}

/// Finds a listener or pool whose name has an unquoted dot. TOML reads `[listener.a.b]` as a table
/// `b` within listener `a`. Such a table is recognised by a key that every listener or pool must
/// have.
fn rest_of_dotted_name(table: &Table) -> Option<(String, &Table)> {
    // The keys of `sni` and `first_bytes` may be anything.
    let mut entries = table
        .entries
        .iter()
        .filter(|(key, _)| !matches!(&*key.to_ascii_lowercase(), "sni" | "first_bytes"));
    entries.find_map(|(key, value)| {
        let Data::Table(inner) = &value.data else {
            return None;
        };
        let (rest, found) = match inner.get("listen").or(inner.get("backends")) {
            Some(_) => (String::new(), inner),
            None => rest_of_dotted_name(inner)?,
        };
        Some((format!(".{key}{rest}"), found))
    })
}

/// Takes out each known key that is in the wrong table, and says where it belongs instead of
/// guessing at a spelling. Takes the unknown keys out of the settings too.
fn take_misplaced(
    settings: &mut Table,
    listeners: &mut Tables,
    pools: &mut Tables,
    mistakes: &mut Mistakes,
) {
    let home_of = |key: &str| {
        if Settings::has_key(key) || key.eq_ignore_ascii_case("include") {
            Some("at the top of the file, before the first [table]")
        } else if Listener::has_key(key) {
            Some("in a [listener.NAME] table")
        } else if Pool::has_key(key) {
            Some("in a [pool.NAME] table, which a listener names with `pool` in place of `to`")
        } else {
            None
        }
    };
    let mut take = |table: &mut Table, is_own: fn(&str) -> bool, path: &[&str]| {
        table.entries.retain(|(key, value)| {
            let Some(home) = Some(key)
                .filter(|key| !is_own(key))
                .and_then(|key| home_of(key))
            else {
                return true;
            };
            let error = value.error(format!("belongs {home}")).within(key);
            mistakes.add(path.iter().rfold(error, |error, part| error.within(part)));
            false
        });
    };
    take(settings, Settings::has_key, &[]);
    for (name, listener) in listeners {
        take(listener, Listener::has_key, &["listener", name]);
    }
    for (name, pool) in pools {
        take(pool, Pool::has_key, &["pool", name]);
    }
    for (key, value) in settings
        .entries
        .extract_if(.., |(key, _)| !Settings::has_key(key))
    {
        if !mistakes.is_full() {
            let known = Settings::KEYS.iter().map(|key| key.name);
            let hint = suggest(
                &key,
                known.chain(["listener", "pool", "defaults", "include"]),
            );
            mistakes.add(value.error(format!("unknown key {}; {hint}", quote_unknown(&key))));
        }
    }
}
