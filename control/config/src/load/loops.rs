//! Refuses backends that lead back to their listener.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use ringway_host::process::{LocalAddresses, receivers};
use ringway_lb::{Host, ListenAddress, Protocol};

use super::merge::Layers;
use super::overlaps::Owners;
use crate::keys::{Error, Result, ScopedIp};
use crate::schema::{Desired, Listener};

pub(super) fn check(desired: &Desired, owners: &Owners<'_>, layers: &Layers) -> Result<()> {
    let local = LocalAddresses::now();
    let listened: HashSet<Host> = owners.keys().map(|address| address.host).collect();
    let host_of = |address: SocketAddr| Host::from(ScopedIp::from(address));
    let is_local = |&address: &SocketAddr| {
        local.contains(address.ip()) || listened.contains(&host_of(address))
    };
    let local_backends = desired.pools.iter().map(|(name, pool)| {
        let addresses = pool
            .backends
            .iter()
            .filter_map(|backend| backend.address.socket_address());
        (&**name, addresses.filter(is_local).collect())
    });
    let local_backends: HashMap<&str, Vec<SocketAddr>> = local_backends.collect();

    let next = |from: ListenAddress| {
        let pools = pools_of(&desired.listeners[owners[&from]], from.protocol);
        let backends = pools.flat_map(|pool| &local_backends[pool]);
        let local = &local;
        backends.filter_map(move |&backend| {
            let port = Some(backend.port()).filter(|&port| port != 0);
            let at = |host| ListenAddress {
                host,
                port: port.unwrap_or(from.port),
                ..from
            };
            let reach = if local.contains(backend.ip()) { 3 } else { 1 };
            let mut hosts = receivers(backend.ip());
            hosts[0] = host_of(backend);
            hosts
                .into_iter()
                .take(reach)
                .map(at)
                .find(|address| owners.contains_key(address))
        })
    };
    let starts = desired
        .listeners
        .values()
        .flat_map(|listener| &listener.listen);
    let Some(cycle) = find_cycle(starts.flat_map(|listen| listen.addresses()), next) else {
        return Ok(());
    };
    let name = owners[&cycle[0]];
    let listener = &desired.listeners[name];
    let origin = if !listener.has_routes() {
        layers.pools[&listener.pool].origin_of("backends")
    } else {
        layers.listeners[&**name].origin_of(super::tls::routing_key(listener))
    };
    let hops: Vec<String> = cycle
        .iter()
        .take(8)
        .chain(&cycle[..1])
        .map(ToString::to_string)
        .collect();
    let cause = format!(
        "its backends make a loop ({}); send it to another address",
        hops.join(" -> ")
    );
    Err(Error::new(origin, cause).within(name).within("listener"))
}

fn pools_of(listener: &Listener, protocol: Protocol) -> impl Iterator<Item = &str> {
    let is_by_name = protocol == Protocol::Tcp || listener.reads_quic();
    let is_reached = move |pool: &&str| is_by_name || *pool == listener.pool;
    listener.pools().filter(is_reached)
}

/// Finds a cycle by depth-first search. It does not recurse, since a chain can be thousands of
/// listeners long.
fn find_cycle<I: Iterator<Item = ListenAddress>>(
    starts: impl Iterator<Item = ListenAddress>,
    next: impl Fn(ListenAddress) -> I,
) -> Option<Vec<ListenAddress>> {
    let mut is_on_path = HashMap::new();
    for start in starts {
        let mut path = vec![(start, next(start))];
        is_on_path.insert(start, true);
        while let Some((address, onward)) = path.last_mut() {
            let Some(hop) = onward.next() else {
                is_on_path.insert(*address, false);
                path.pop();
                continue;
            };
            match is_on_path.get(&hop) {
                Some(true) => {
                    let addresses = path.iter().map(|&(address, _)| address);
                    return Some(addresses.skip_while(|&address| address != hop).collect());
                }
                Some(false) => {}
                None => {
                    is_on_path.insert(hop, true);
                    path.push((hop, next(hop)));
                }
            }
        }
    }
    None
}
