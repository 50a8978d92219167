//! What `ringway check` prints of listeners and pools: each key that can have an effect.

use std::collections::HashSet;
use std::fmt::Write;

use ringway_lb::Protocol;

use super::merge::Layers;
use crate::keys::{Section, Tag, show};
use crate::schema::{Desired, Listener, Mode, Pool};

pub(super) fn explain(desired: &Desired, layers: &Layers, report: &mut String) {
    let mut direct_pools = HashSet::new();
    for (name, listener) in &desired.listeners {
        let mut omit = vec!["to"];
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            omit.extend(listener.keys_lacking(protocol));
        }
        if listener.fallback().is_none() {
            omit.push("pool");
        }
        if listener.mode == Mode::DirectReturn {
            omit.extend(stateful_keys::<Listener>());
            direct_pools.insert(listener.pool.as_str());
        }
        let _ = writeln!(report, "\n[listener.{}]", show::key(name));
        listener.explain(&layers.listeners[&**name], &omit, report);
    }
    for (name, pool) in &desired.pools {
        let ineffective = pool.ineffective_keys();
        let mut omit = Vec::from_iter(ineffective.iter().map(|&(key, _)| key));
        if direct_pools.contains(&**name) {
            omit.extend(stateful_keys::<Pool>());
        } else {
            omit.push("encapsulation");
        }
        let _ = writeln!(report, "\n[pool.{}]", show::key(name));
        pool.explain(&layers.pools[&**name], &omit, report);
    }
}

/// Lists the keys that direct return has no use for.
fn stateful_keys<S: Section>() -> impl Iterator<Item = &'static str> {
    let keys = S::KEYS
        .iter()
        .filter(|key| !key.tags.contains(&Tag::Direct));
    keys.map(|key| key.name)
}
