//! The typed configuration: the process's settings, and the listeners and pools to serve. A file
//! and a cluster yield the same types.

mod address;
mod address_pool;
mod agent;
mod backend_settings;
pub(crate) mod bind;
mod check;
mod ciphers;
mod cluster;
mod first_bytes;
mod keywords;
mod label_selector;
mod listener;
mod log;
mod pool;
mod rate;
pub(crate) mod settings;
mod step;
mod tls;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::address::{Listen, Target, matches_selector};
pub use self::address_pool::{AddressPool, AddressPools, AddressRanges};
pub use self::agent::Agent;
pub use self::backend_settings::BackendSettings;
pub use self::bind::{Bind, Hosts};
pub use self::check::{Check, Kind, RedisRole};
pub use self::ciphers::{tls12_suites, tls13_suites};
pub use self::first_bytes::{FirstBytes, StartTls};
pub use self::keywords::{
    AnnounceMethod, EdgePath, KubernetesRole, LogFormat, Preference, ServicePath,
};
pub use self::listener::{Listener, Mode, OffloadMode, SourceOverride};
pub use self::log::{LogDestination, Syslog, SyslogServer};
pub use self::pool::{Backend, Encapsulation, Pool};
pub use self::settings::{AfterTakeover, Settings};
pub use self::step::{Pattern, Step};
pub use self::tls::{BackendTls, Certificate, Credentials, Sni};

/// The name of a listener or a pool.
pub type Name = Arc<str>;

/// The listeners and pools that should be served. Each listener's pools are among `pools`, and no
/// two listeners have the same address.
#[derive(Debug, Default)]
pub struct Desired {
    pub listeners: BTreeMap<Name, Arc<Listener>>,
    pub pools: BTreeMap<Name, Arc<Pool>>,
}

/// The difference between two desired states. An entry with `None` removes that listener or pool.
#[derive(Debug, Default)]
pub struct Change {
    pub listeners: Vec<(Name, Option<Arc<Listener>>)>,
    pub pools: Vec<(Name, Option<Arc<Pool>>)>,
}

impl Desired {
    /// Computes the change to `next`, for a source that knows only whole states, as a file does.
    pub fn change_to(&self, next: &Self) -> Change {
        Change {
            listeners: differences(&self.listeners, &next.listeners),
            pools: differences(&self.pools, &next.pools),
        }
    }

    pub fn apply(&mut self, change: Change) {
        update(&mut self.listeners, change.listeners);
        update(&mut self.pools, change.pools);
    }
}

fn differences<T: Clone + PartialEq>(
    old: &BTreeMap<Name, T>,
    new: &BTreeMap<Name, T>,
) -> Vec<(Name, Option<T>)> {
    let removed = old
        .keys()
        .filter(|name| !new.contains_key(*name))
        .map(|name| (name.clone(), None));
    let changed = new
        .iter()
        .filter(|(name, value)| old.get(*name) != Some(value));
    removed
        .chain(changed.map(|(name, value)| (name.clone(), Some(value.clone()))))
        .collect()
}

/// Inserts or removes each of `changes`.
pub fn update<T>(map: &mut BTreeMap<Name, T>, changes: Vec<(Name, Option<T>)>) {
    for (name, value) in changes {
        match value {
            Some(value) => map.insert(name, value),
            None => map.remove(&name),
        };
    }
}
