//! `[defaults.listener]` and `[defaults.pool]`: the keys that every listener or pool inherits, as
//! far as they can apply to it.

use std::cell::Cell;

use ringway_lb::{Balance, Protocol};

use crate::keys::parse::keyword;
use crate::keys::section::refuse_unknown;
use crate::keys::{Data, Error, Key, Mistakes, Origin, Section, Table, Tag, Value};
use crate::schema::{Backend, Listen, Listener, Mode, Pool};

/// The keys that say where traffic comes from and goes to, which cannot be shared.
const OWN_KEYS: [&str; 7] = [
    "listen",
    "to",
    "pool",
    "sni",
    "first_bytes",
    "on_silence",
    "backends",
];

/// The valid defaults for one kind of section.
pub(super) struct Defaults<S> {
    kind: &'static str,
    entries: Vec<Entry<S>>,
}

struct Entry<S> {
    key: &'static Key,
    value: Value,
    /// A section that has this key alone.
    parsed: S,
    /// Whether the key could apply to some section, even if that has a value of its own.
    has_applied: Cell<bool>,
}

/// Takes the `[defaults]` tables out of the file. Each mistake is reported here, once, and the key
/// is then left out.
pub(super) fn take(
    file: &mut Table,
    mistakes: &mut Mistakes,
) -> (Defaults<Listener>, Defaults<Pool>) {
    const FORM: &str = "write its keys under [defaults.listener] or [defaults.pool]";
    let [mut listener, mut pool] = <[Table; 2]>::default();
    for group in file.take("defaults") {
        let Data::Table(group) = group.data else {
            mistakes.add(group.error(FORM).within("defaults"));
            continue;
        };
        for (kind, value) in group.entries {
            match (kind.to_ascii_lowercase().as_str(), value.data) {
                ("listener", Data::Table(table)) => listener.entries.extend(table.entries),
                ("pool", Data::Table(table)) => pool.entries.extend(table.entries),
                _ => mistakes.add(
                    Error::new(&value.origin, FORM)
                        .within(&kind)
                        .within("defaults"),
                ),
            }
        }
    }
    (
        Defaults::new::<Pool>(listener, ["listener", "pool"], "listen", mistakes),
        Defaults::new::<Listener>(pool, ["pool", "listener"], "backends", mistakes),
    )
}

impl<S: Section> Defaults<S> {
    /// `Other` is the other kind of section, and `required` the key that `S` cannot do without.
    fn new<Other: Section>(
        mut table: Table,
        [kind, other_kind]: [&'static str; 2],
        required: &str,
        mistakes: &mut Mistakes,
    ) -> Self {
        let mut refuse = |error: Error| mistakes.add(error.within(kind).within("defaults"));
        table.entries.retain(|(name, value)| {
            let cause = if OWN_KEYS.iter().any(|own| own.eq_ignore_ascii_case(name)) {
                "cannot be a default; write it in each table".to_owned()
            } else if !S::has_key(name) && Other::has_key(name) {
                format!("belongs in [defaults.{other_kind}]")
            } else {
                return true;
            };
            refuse(value.error(cause).within(name));
            false
        });
        let names = Vec::from_iter(S::KEYS.iter().map(|key| key.name));
        refuse_unknown(&table, &names).unwrap_or_else(&mut refuse);
        let entries = S::KEYS.iter().filter_map(|key| {
            let mut value = table.get(key.name)?.clone();
            let mut alone = Table::default();
            alone.set(required, Value::of(Data::List(Vec::new()), Origin::Default));
            alone.set(key.name, value.clone());
            let parsed = S::parse(&alone).map_err(&mut refuse).ok()?;
            value.is_inherited = true;
            Some(Entry {
                key,
                value,
                parsed,
                has_applied: Cell::new(false),
            })
        });
        Self {
            kind,
            entries: entries.collect(),
        }
    }

    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        let entry = self.entries.iter().find(|entry| entry.key.name == key);
        entry.map(|entry| &entry.value)
    }

    /// Warns of each default that no section could have.
    pub(super) fn unused(&self) -> impl Iterator<Item = Error> {
        let unused = self.entries.iter().filter(|it| !it.has_applied.get());
        unused.map(|Entry { key, value, .. }| {
            let warning = value.error(format!("has no effect, since it suits no {}", self.kind));
            warning
                .within(key.name)
                .within(self.kind)
                .within("defaults")
        })
    }

    fn give(&self, table: &mut Table, applies: impl Fn(&Entry<S>, &Table) -> bool) {
        for entry in &self.entries {
            if applies(entry, table) {
                entry.has_applied.set(true);
                if !table.has(entry.key.name) {
                    table.set(entry.key.name, entry.value.clone());
                }
            }
        }
    }
}

impl Defaults<Listener> {
    pub(super) fn apply(&self, table: &mut Table) {
        if self.entries.is_empty() {
            return;
        }
        let listen = table.get("listen").map(|value| value.list(Listen::parse));
        let listen = listen.and_then(Result::ok).unwrap_or_default();
        let mode = table.get("mode").or(self.get("mode"));
        let is_direct = mode.is_some_and(|mode| matches!(keyword(mode), Ok(Mode::DirectReturn)));
        let serves = |protocol| listen.iter().any(|listen| listen.protocol == protocol);
        self.give(table, |Entry { key, .. }, _| {
            suits(key, serves, is_direct)
                && (key.name != "announce" || listen.iter().all(Listen::is_routable))
        });
    }
}

impl Defaults<Pool> {
    /// `users` are the listeners of the pool, each with its table.
    pub(super) fn apply(&self, table: &mut Table, users: &[(&Listener, &Table)]) {
        let listeners = || users.iter().map(|&(listener, _)| listener);
        let serves = |protocol| users.is_empty() || listeners().any(|it| it.serves(protocol));
        let is_direct = listeners().any(|listener| listener.mode == Mode::DirectReturn);
        self.give(table, |Entry { key, parsed, .. }, table| {
            suits(key, serves, is_direct)
                && match key.name {
                    "encapsulation" => is_direct,
                    "balance" if is_direct => {
                        matches!(parsed.balance, Balance::Maglev | Balance::ClientIp)
                    }
                    // A pool's header overrides its listeners', which a mere default must not do.
                    "send_proxy" => users
                        .iter()
                        .all(|(_, user)| user.get("send_proxy").is_none_or(|own| own.is_inherited)),
                    "health" => parsed.health.as_deref().is_none_or(|check| {
                        check.names_port()
                            || check.kind.protocol().is_none_or(serves)
                                && (users.is_empty() || has_ports(table, listeners()))
                    }),
                    _ => true,
                }
        });
    }
}

/// Whether a key can apply to traffic of the protocols that are served, and to the mode.
fn suits(key: &Key, serves: impl Fn(Protocol) -> bool, is_direct: bool) -> bool {
    let is_for_tcp = key.tags.contains(&Tag::Tcp) || ["tls", "send_proxy"].contains(&key.name);
    (!is_for_tcp || serves(Protocol::Tcp))
        && (!key.tags.contains(&Tag::Udp) || serves(Protocol::Udp))
        && (!is_direct || key.tags.contains(&Tag::Direct))
}

/// Whether each backend of a pool has a port to probe.
fn has_ports<'a>(pool: &Table, users: impl Iterator<Item = &'a Listener>) -> bool {
    let has_port = |it: &Backend| !it.address.lacks_port() || it.health_port.is_some();
    let backends = || pool.get("backends")?.list(Backend::read).ok();
    common_port(users).is_some() || backends().is_none_or(|all| all.iter().all(has_port))
}

/// Returns the port of these listeners, if they all have the same one and no other.
pub(super) fn common_port<'a>(users: impl Iterator<Item = &'a Listener>) -> Option<u16> {
    let addresses = users.flat_map(|user| &user.listen);
    let mut ports = addresses.flat_map(|listen| listen.ports.clone());
    let first = ports.next()?;
    ports.all(|port| port == first).then_some(first)
}
