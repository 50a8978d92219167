//! Warns of what this host lacks for a change: socket buffers and addresses.

use std::collections::HashSet;
use std::sync::Once;

use ringway_config::schema::Change;
use ringway_config::text::quote;
use ringway_host::process;
use ringway_lb::{Protocol, SmallBuffers};
use tracing::warn;

/// Warns if the kernel limits socket buffers too tightly. Checks once, at the first UDP listener.
pub(super) fn warn_of_small_buffers(change: &Change) {
    static CHECKED: Once = Once::new();
    let listeners = change.listeners.iter().flat_map(|(_, listener)| listener);
    let mut sockets = listeners.flat_map(|listener| listener.sockets());
    if sockets.any(|listen| listen.protocol == Protocol::Udp) {
        CHECKED.call_once(|| {
            if let Some(small) = SmallBuffers::detect() {
                warn!("{small}; {}", small.advice());
            }
        });
    }
}

/// Returns a note for each listen or source address that this host does not have.
///
/// These may be typing mistakes, but they are not errors: a standby balancer names addresses that
/// it does not hold yet.
pub(super) fn absent_addresses(change: &Change) -> Vec<String> {
    let local = std::cell::LazyCell::new(process::LocalAddresses::now);
    let mut seen = HashSet::new();
    let mut notes = Vec::new();
    let mut note = |kind: &str, name: &str, ip, effect: &str| {
        if seen.insert((kind.to_owned(), ip)) && !local.contains(ip) {
            notes.push(format!(
                "{kind} {}: {ip} is not an address of this host; {effect} until it is",
                quote(name)
            ));
        }
    };
    for (name, listener) in &change.listeners {
        // The announcer adds an announced address itself.
        let unannounced = listener.iter().filter(|spec| spec.announce.is_none());
        for listen in unannounced.flat_map(|listener| listener.sockets()) {
            if let ringway_lb::Host::Ip(ip) = listen.host {
                note("listener", name, ip, "it gets no clients");
            }
        }
    }
    for (name, pool) in &change.pools {
        let sources = pool.iter().flat_map(|pool| pool.source_addresses());
        // `LocalAddresses` lists no link-local address.
        for source in sources.filter(|source| !source.has_zone()) {
            let ip = source.ip();
            note("pool", name, ip, "nothing can connect from it");
        }
    }
    notes
}
