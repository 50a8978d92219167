//! Merges flags and environment variables with the file. They take precedence over it.

use std::collections::BTreeMap;

use crate::keys::{Data, Error, Origin, Result, Section, Table, Value, parse};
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
}

type Tables = BTreeMap<String, Table>;

impl Layers {
    pub(super) fn new(mut file: Table, overrides: &Overrides) -> Result<Self> {
        let mut listeners = named_tables(&mut file, "listener")?;
        let pools = named_tables(&mut file, "pool")?;
        refuse_misplaced(&file, &listeners, &pools)?;
        if let Some(default) = file.get("announce") {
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
        };

        let settings = &layers.settings;
        let role = settings.get("kubernetes");
        if role.is_some_and(|role| !role.is(parse::OFF)) {
            if layers.listeners.is_empty() && layers.pools.is_empty() {
                return Ok(layers);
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
        let own_listener = layers.override_listeners(&for_listeners)?;
        if layers.listeners.is_empty() {
            let cause = match layers.settings.origin {
                Origin::Default => "nothing to serve; give --listen and --to, or --config",
                _ => {
                    "the file is empty or has no listener; add a [listener.NAME] with `listen` and `to`"
                }
            };
            return Err(Error::new(&layers.settings.origin, cause));
        }
        layers.create_inline_pools()?;
        for (name, pool) in &mut layers.pools {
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
        Ok(layers)
    }

    /// Fails if there is no pool called `name`. The error points at the listener's `key`.
    pub(super) fn require_pool(&self, name: &str, listener: &Table, key: &str) -> Result<()> {
        if self.pools.contains_key(name) {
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
    fn create_inline_pools(&mut self) -> Result<()> {
        for (name, listener) in &mut self.listeners {
            let Some(to) = listener.get("to").cloned() else {
                continue;
            };
            let refuse =
                |cause: &str| Err(listener.error("to", cause).within(name).within("listener"));
            if listener.has("pool") {
                return refuse("cannot stand beside `pool`; keep one");
            }
            if self.pools.contains_key(name) {
                return refuse(
                    "makes a pool of the listener's name, which is taken; rename one, or use `pool`",
                );
            }
            let origin = to.origin.clone();
            listener.set("pool", Value::new(name, origin.clone()));
            let entries = vec![("backends".into(), to)];
            self.pools.insert(name.clone(), Table { entries, origin });
        }
        Ok(())
    }
}

fn overlay(table: &mut Table, overrides: &Table) {
    for (key, value) in &overrides.entries {
        table.set(key, value.clone());
    }
}

/// Takes the `[kind.NAME]` tables out of the file.
fn named_tables(file: &mut Table, kind: &str) -> Result<Tables> {
    let unnamed = format!("each {kind} needs a name and a table of its own, as in [{kind}.web]");
    let mut tables = Tables::new();
    for group in file.take(kind) {
        let Data::Table(group) = group.data else {
            return Err(group.error(unnamed));
        };
        for (name, value) in group.entries {
            let name = parse::name(&Value::new(name, value.origin.clone()))?;
            let Data::Table(table) = value.data else {
                return Err(value.error(unnamed));
            };
            if let Some((dotted, inner)) = rest_of_dotted_name(&table) {
                let whole = quote(&format!("{name}{dotted}"));
                let cause = format!("a name with a dot needs quotes, as in [{kind}.{whole}]");
                return Err(Error::new(&inner.origin, cause));
            }
            if tables.insert(name.clone(), table).is_some() {
                let cause = format!("duplicate {kind} {}; rename one", quote(&name));
                return Err(Error::new(&value.origin, cause));
            }
        }
    }
    Ok(tables)
}

/// Finds a listener or pool whose name has an unquoted dot. TOML reads `[listener.a.b]` as a table
/// `b` within listener `a`. Such a table is recognised by a key that every listener or pool must
/// have.
fn rest_of_dotted_name(table: &Table) -> Option<(String, &Table)> {
    // The keys of `sni` are server names, and may be anything.
    let mut entries = table
        .entries
        .iter()
        .filter(|(key, _)| !key.eq_ignore_ascii_case("sni"));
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

/// Refuses a known key in the wrong table, and says where it belongs instead of guessing at a
/// spelling.
fn refuse_misplaced(settings: &Table, listeners: &Tables, pools: &Tables) -> Result<()> {
    let home_of = |key: &str| {
        if Settings::has_key(key) {
            Some("at the top of the file, before the first [table]")
        } else if Listener::has_key(key) {
            Some("in a [listener.NAME] table")
        } else if Pool::has_key(key) {
            Some("in a [pool.NAME] table, which a listener names with `pool` in place of `to`")
        } else {
            None
        }
    };
    let check = |table: &Table, is_own: fn(&str) -> bool| {
        let mut foreign_keys = table.entries.iter().filter(|(key, _)| !is_own(key));
        let misplaced = foreign_keys
            .find_map(|(key, _)| Some(table.error(key, format!("belongs {}", home_of(key)?))));
        misplaced.map_or(Ok(()), Err)
    };
    check(settings, Settings::has_key)?;
    let mut entries = settings.entries.iter();
    if let Some((key, value)) = entries.find(|(key, _)| !Settings::has_key(key)) {
        let known = Settings::KEYS.iter().map(|key| key.name);
        let hint = suggest(key, known.chain(["listener", "pool"]));
        return Err(value.error(format!("unknown key {}; {hint}", quote_unknown(key))));
    }
    for (name, listener) in listeners {
        check(listener, Listener::has_key)
            .map_err(|error| error.within(name).within("listener"))?;
    }
    for (name, pool) in pools {
        check(pool, Pool::has_key).map_err(|error| error.within(name).within("pool"))?;
    }
    Ok(())
}
