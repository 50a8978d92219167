//! Writes a plan as TOML, in the order of the original, with each note above its section's table.

use std::collections::{BTreeMap, HashMap};

use ringway_config::keys::show;
use ringway_config::text::printable;

use crate::plan::{Address, Listener, Names, Plan, Table};
use crate::report::Note;
use crate::value::{Entry, Keys, Scope, Value};

/// A longer list or table is written with an item on each line.
const MAX_WIDTH: usize = 100;

pub(crate) fn toml(mut plan: Plan, notes: &[Note]) -> String {
    let mut tables = defaults(&mut plan);
    tables.append(&mut plan.tables);
    tables.extend(listeners_and_pools(&plan));

    let mut sections: BTreeMap<usize, (String, Vec<String>)> = BTreeMap::new();
    for note in notes {
        sections.entry(note.place.section).or_default().0 += &format!("# {note}\n");
    }
    // Settings come first wherever the original has them, since TOML needs that.
    let first_table = tables.iter().map(|table| table.section).min();
    let before_tables = sections.range(..first_table.unwrap_or(usize::MAX));
    let settings_section = before_tables.map(|(&section, _)| section).next();
    let settings = &mut sections.entry(settings_section.unwrap_or(0)).or_default().1;
    settings.extend(Some(lines(&plan.settings)).filter(|text| !text.is_empty()));
    for table in &tables {
        let mut text = format!("[{}]\n{}", table.header, lines(&table.keys));
        if table.is_commented_out {
            text = comment(text.lines());
        }
        sections.entry(table.section).or_default().1.push(text);
    }
    let paragraphs = sections.into_values();
    let paragraphs = paragraphs.map(|(notes, tables)| notes + &tables.join("\n"));
    let paragraphs = paragraphs.chain([comment(plan.appendix.iter().map(String::as_str))]);
    Vec::from_iter(paragraphs.filter(|text| !text.is_empty())).join("\n")
}

fn comment<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    lines.map(|it| format!("# {}\n", printable(it))).collect()
}

fn lines(keys: &Keys) -> String {
    keys.0.iter().map(|it| pair(it.key, &it.value)).collect()
}

fn pair(key: &str, value: &Value) -> String {
    let line = format!("{key} = {value}\n");
    let is_long = line.len() > MAX_WIDTH;
    let has_tables = |items: &[Value]| items.iter().any(|it| matches!(it, Value::Table(_)));
    match value {
        Value::List(items) if is_long || items.len() > 1 && has_tables(items) => {
            let items = String::from_iter(items.iter().map(|item| format!("  {item},\n")));
            format!("{key} = [\n{items}]\n")
        }
        Value::Table(pairs) if is_long => {
            let dotted = |name: &str| format!("{key}.{}", show::key(name));
            pairs
                .iter()
                .map(|(name, it)| pair(&dotted(name), it))
                .collect()
        }
        _ => line,
    }
}

fn listeners_and_pools(plan: &Plan) -> Vec<Table> {
    let mut users = vec![Vec::new(); plan.pools.len()];
    let (mut listener_names, mut pool_names) = (Names::default(), Names::default());
    let unique = |listener: &Listener| listener_names.unique(&listener.name);
    let listener_names = Vec::from_iter(plan.listeners.iter().map(unique));
    for (index, listener) in plan.listeners.iter().enumerate() {
        for &pool in listener.routes.destinations() {
            users[pool].push(index);
        }
    }
    // The pools that have a name choose first.
    let names = plan.pools.iter().map(|pool| pool.name.as_deref());
    let names = Vec::from_iter(names.map(|name| name.map(|name| pool_names.unique(name))));
    let name = |(name, users): (Option<String>, &Vec<usize>)| {
        let of_listener = users.first().map_or("pool", |&it| &listener_names[it]);
        name.unwrap_or_else(|| pool_names.unique(of_listener))
    };
    let names = Vec::from_iter(names.into_iter().zip(&users).map(name));
    // A pool that has only backends and its listener's name is what `to` stands for.
    let is_inline = |index: usize| {
        matches!(users[index][..], [only] if listener_names[only] == names[index]
            && plan.listeners[only].routes.fallback == Some(index)
            && plan.listeners[only].place.section == plan.pools[index].section
            && plan.pools[index].keys.0.is_empty())
    };

    let mut tables = Vec::new();
    for (listener, name) in plan.listeners.iter().zip(&listener_names) {
        let mut keys = Keys::default();
        let listen = listener.listen.iter().map(Address::value);
        keys.set("listen", Value::one_or_list(listen));
        let by_name = listener.routes.by_name.iter();
        let sni = by_name.map(|(name, pool)| (name.as_str().into(), Value::text(&names[*pool])));
        let sni = Vec::from_iter(sni);
        keys.set_some("sni", (!sni.is_empty()).then_some(Value::Table(sni)));
        let by_bytes = listener.routes.by_bytes.iter();
        let by_bytes = by_bytes.map(|(bytes, pool)| (bytes.clone(), Value::text(&names[*pool])));
        let by_bytes = Vec::from_iter(by_bytes);
        keys.set_some(
            "first_bytes",
            (!by_bytes.is_empty()).then_some(Value::Table(by_bytes)),
        );
        keys.set_some(
            "on_silence",
            listener.routes.on_silence.map(|pool| &*names[pool]),
        );
        match listener.routes.fallback {
            Some(pool) if is_inline(pool) => {
                keys.set("to", Value::List(plan.pools[pool].backends.clone()));
            }
            pool => keys.set_some("pool", pool.map(|pool| &*names[pool])),
        }
        keys.extend(listener.keys.clone());
        tables.push(Table {
            header: format!("listener.{}", show::key(name)),
            section: listener.place.section,
            keys,
            is_commented_out: listener.refused.is_some(),
        });
    }
    let pools = plan.pools.iter().enumerate();
    for (index, pool) in pools.filter(|&(index, _)| !is_inline(index)) {
        let mut keys = pool.keys.clone();
        keys.set("backends", Value::List(pool.backends.clone()));
        let mut users = users[index].iter().map(|&user| &plan.listeners[user]);
        tables.push(Table {
            header: format!("pool.{}", show::key(&names[index])),
            section: pool.section,
            keys,
            is_commented_out: users.all(|user| user.refused.is_some()),
        });
    }
    tables
}

/// Moves the keys that the original's sections share into `[defaults]`.
fn defaults(plan: &mut Plan) -> Vec<Table> {
    let is_serving = plan.listeners.iter().any(|it| it.refused.is_none());
    let listeners = plan.listeners.iter_mut().map(|listener| {
        let serves = |udp| listener.listen.iter().any(|it| it.is_udp() == udp);
        let protocols = (serves(false), serves(true));
        (&mut listener.keys, protocols)
    });
    let pools = plan.pools.iter_mut().map(|it| (&mut it.keys, (true, true)));
    let shared = [
        ("listener", shared_keys(listeners.collect())),
        ("pool", shared_keys(pools.collect())),
    ];
    let first = plan.listeners.iter().map(|it| it.place.section);
    let first = first.chain(plan.pools.iter().map(|it| it.section)).min();
    let shared = shared.into_iter().filter(|(_, keys)| !keys.0.is_empty());
    let table = |(kind, keys)| Table {
        header: format!("defaults.{kind}"),
        section: match plan.defaults_section {
            0 => first.unwrap_or(0).saturating_sub(1),
            section => section,
        },
        keys,
        is_commented_out: !is_serving,
    };
    shared.map(table).collect()
}

/// Takes out the keys that can be defaults. Each table comes with whether it serves TCP and UDP.
///
/// A key can be one only if every table has it, so that none gains a value that it did not have.
fn shared_keys(mut tables: Vec<(&mut Keys, (bool, bool))>) -> Keys {
    let mut candidates = Vec::new();
    for entry in tables.iter().flat_map(|(keys, _)| &keys.0) {
        if entry.scope != Scope::Own && !candidates.contains(&entry.key) {
            candidates.push(entry.key);
        }
    }
    let mut entries = tables.iter().flat_map(|(keys, _)| &keys.0);
    let had_defaults = entries.any(|entry| entry.scope == Scope::Inherited);
    let mut shared = Keys::default();
    for key in candidates {
        // Ringway skips a default where it cannot apply.
        let applies = |&(tcp, udp): &(bool, bool)| match key {
            "idle_timeout" | "half_close_timeout" => tcp,
            _ => udp || !key.starts_with("udp_"),
        };
        let concerned = tables.iter().filter(|(_, protocols)| applies(protocols));
        let entries: Option<Vec<_>> = concerned.map(|(keys, _)| keys.get(key)).collect();
        let entries = entries.unwrap_or_default();
        let mut counts: HashMap<&Value, usize> = HashMap::new();
        for entry in entries.iter().filter(|entry| entry.scope != Scope::Own) {
            *counts.entry(&entry.value).or_default() += 1;
        }
        let count = |entry: &&&Entry| counts.get(&entry.value).copied().unwrap_or(0);
        let is_worth_it = |entry: &&&Entry| count(entry) > usize::from(!had_defaults);
        let commonest = entries.iter().rev().filter(is_worth_it).max_by_key(count);
        let Some(value) = commonest.map(|entry| entry.value.clone()) else {
            continue;
        };
        for (keys, _) in &mut tables {
            keys.0.retain(|it| it.key != key || it.value != value);
        }
        shared.set(key, value);
    }
    shared
}
