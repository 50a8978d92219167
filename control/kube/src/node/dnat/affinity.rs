//! Session affinity on the kernel path. Each endpoint has a set of its clients, which the rules fill.
//!
//! The pool's own affinity table serves as a copy. The state file is written from it, and it gives
//! the sets their first clients when a Service comes to the kernel path.

use std::net::SocketAddr;

use ringway_host::{Element, IpVersion, NftExpr, Table, nft, nftables};
use ringway_lb::handover::AffinityEntry;
use ringway_lb::{Pool, Time};

use crate::digest::digest;
use crate::node::syntax::address_type;

/// Copies the clients in the kernel's sets into the pool's own table.
pub fn collect_affinity(table: &str, pool: &Pool) {
    for member in pool.candidates() {
        let backend = member.backend.address;
        let set = set_name(&pool.state().name, backend).to_string();
        let clients = nftables::expiring_addresses(table, &set).unwrap_or_default();
        let entries = clients.into_iter().map(|(client, left)| AffinityEntry {
            client,
            backend,
            left_us: left.as_micros() as u64,
        });
        pool.import_affinity(&Vec::from_iter(entries), Time::now());
    }
}

/// Adds an endpoint's set to the table, with those of `clients` that are the endpoint's.
pub(super) fn add_set(
    table: &mut Table,
    name: NftExpr,
    endpoint: SocketAddr,
    clients: &[AffinityEntry],
) {
    let version = IpVersion::of(endpoint.ip());
    let definition = nft!("type {}; flags dynamic, timeout", address_type(version));
    let set = table.dynamic_set(name, definition);
    for entry in clients {
        if entry.backend == endpoint && IpVersion::of(entry.client) == version {
            let seconds = entry.left_us.div_ceil(1_000_000).max(1);
            set.insert(Element::Expiring(entry.client, seconds));
        }
    }
}

/// Names an endpoint's set. The name is the same in every process, so that the set outlives a crash
/// and an upgrade.
pub(super) fn set_name(pool: &str, endpoint: SocketAddr) -> NftExpr {
    let digest = digest([pool, &endpoint.to_string()]);
    nft!("{}_affinity_{}", IpVersion::of(endpoint.ip()), digest)
}
