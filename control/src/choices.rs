//! What has been decided about a pool's backends at run time, and is in no configuration.
//!
//! The state file and the handover both store these types, so every later release must read them.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Deserialize, Hash, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct PoolChoices {
    pub(crate) drained: Overrides<bool>,
    pub(crate) weights: Overrides<Option<u16>>,
    /// The backend that `first` without failback stays on.
    pub(crate) active_backend: Option<BackendKey>,
}

/// One address of an entry of a pool's `backends`, which is known by its label.
#[derive(Clone, Deserialize, Hash, PartialEq, Serialize)]
pub(crate) struct BackendKey {
    pub(crate) entry: String,
    pub(crate) address: SocketAddr,
}

/// An operator's values for whole entries, and for single addresses of them. `T::default()` stands
/// for no override.
///
/// An entry's value also holds for the addresses that its DNS name gains later. An address keeps its
/// value if it leaves DNS and comes back.
#[derive(Clone, Default, Deserialize, Hash, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Overrides<T> {
    entries: BTreeMap<String, T>,
    addresses: BTreeMap<String, BTreeMap<SocketAddr, T>>,
}

impl<T: Copy + Default + PartialEq> Overrides<T> {
    pub(crate) fn get(&self, entry: &str, address: SocketAddr) -> T {
        let own = self.addresses.get(entry).and_then(|it| it.get(&address));
        own.copied().unwrap_or_else(|| self.of_entry(entry))
    }

    pub(crate) fn set_entry(&mut self, entry: &str, value: T) {
        self.addresses.remove(entry);
        self.entries.remove(entry);
        if value != T::default() {
            self.entries.insert(entry.to_owned(), value);
        }
    }

    pub(crate) fn set_address(&mut self, entry: &str, address: SocketAddr, value: T) {
        if value != self.of_entry(entry) {
            let addresses = self.addresses.entry(entry.to_owned()).or_default();
            addresses.insert(address, value);
        } else if let Some(addresses) = self.addresses.get_mut(entry) {
            addresses.remove(&address);
            self.addresses.retain(|_, addresses| !addresses.is_empty());
        }
    }

    /// Lists the entries that have a value.
    pub(crate) fn entries(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Lists the addresses whose value is not that of their entry.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = (&str, SocketAddr, T)> {
        self.addresses.iter().flat_map(|(entry, addresses)| {
            let addresses = addresses.iter();
            addresses.map(move |(&address, &value)| (entry.as_str(), address, value))
        })
    }

    pub(crate) fn retain_entries(&mut self, stays: impl Fn(&str) -> bool) {
        self.entries.retain(|entry, _| stays(entry));
        self.addresses.retain(|entry, _| stays(entry));
    }

    fn of_entry(&self, entry: &str) -> T {
        self.entries.get(entry).copied().unwrap_or_default()
    }
}
