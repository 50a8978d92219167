//! What `ringway check` prints of listeners and pools: each key that can have an effect.

use std::collections::HashSet;
use std::fmt::Write;

use ringway_lb::Protocol;

use super::merge::Layers;
use super::modes::{DIRECT_LISTENER_KEYS, DIRECT_POOL_KEYS};
use crate::keys::{Section, show};
use crate::schema::{Desired, Listener, Mode, Pool};

pub(super) fn explain(desired: &Desired, layers: &Layers, report: &mut String) {
    let mut direct_pools = HashSet::new();
    for (name, listener) in &desired.listeners {
        let absent = [Protocol::Tcp, Protocol::Udp]
            .into_iter()
            .filter(|&protocol| !listener.serves(protocol));
        let mut omit: Vec<&str> = absent
            .flat_map(Listener::keys_of)
            .copied()
            .chain(["to"])
            .chain(listener.fallback().is_none().then_some("pool"))
            .collect();
        if listener.mode == Mode::DirectReturn {
            omit.extend(all_but::<Listener>(DIRECT_LISTENER_KEYS));
            direct_pools.insert(listener.pool.as_str());
        }
        let _ = writeln!(report, "\n[listener.{}]", table_name(name));
        listener.explain(&layers.listeners[&**name], &omit, report);
    }
    for (name, pool) in &desired.pools {
        let mut omit: Vec<&str> = pool
            .ineffective_keys()
            .into_iter()
            .map(|(key, _)| key)
            .collect();
        if direct_pools.contains(&**name) {
            omit.extend(all_but::<Pool>(DIRECT_POOL_KEYS));
        } else {
            omit.push("encapsulation");
        }
        let _ = writeln!(report, "\n[pool.{}]", table_name(name));
        pool.explain(&layers.pools[&**name], &omit, report);
    }
}

fn all_but<S: Section>(keys: &[&str]) -> impl Iterator<Item = &'static str> {
    let all = S::KEYS.iter().map(|key| key.name);
    all.filter(|name| !keys.contains(name))
}

fn table_name(name: &str) -> String {
    let is_bare = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if is_bare {
        name.to_owned()
    } else {
        show::string(name)
    }
}
