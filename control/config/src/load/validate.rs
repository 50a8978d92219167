//! Parses listeners and pools, and checks the rules that span several keys.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ringway_lb::{Host, Protocol};

use super::defaults::common_port;
use super::merge::Layers;
use super::{lint, loops, modes, overlaps, tls, unused};
use crate::keys::parse::OFF;
use crate::keys::{Data, Error, Mistakes, Result, ScopedIp, Section, Table, Value};
use crate::schema::{AnnounceMethod, Desired, Listen, Listener, Mode, Pool, Settings};

const NO_TCP: &str = "is for TCP, and there is only UDP here; use `send_proxy_udp` on the listener";

/// Gives each pool its defaults, which depend on its listeners, and parses everything.
pub(super) fn build(
    layers: &mut Layers,
    settings: &Settings,
    warnings: &mut Vec<Error>,
) -> Result<Desired> {
    let mut desired = Desired::default();
    let mut mistakes = Mistakes::default();
    // The pools that have a listener with a mistake, so that not all of their users are known.
    let mut in_doubt = HashSet::new();
    for (name, table) in &layers.listeners {
        if mistakes.is_full() {
            break;
        }
        let place = |error: Error| error.within(name).within("listener");
        for (key, pool) in named_pools(table) {
            mistakes.note(layers.require_pool(pool, table, key).map_err(place));
        }
        let listener = listener(table, layers, settings, &mut |warning| {
            warnings.push(place(warning))
        });
        match mistakes.note(listener.map_err(place)) {
            Some(listener) => drop(
                desired
                    .listeners
                    .insert(name.as_str().into(), listener.into()),
            ),
            None => in_doubt.extend(named_pools(table).map(|(_, pool)| pool)),
        }
    }
    let mut users: HashMap<&str, Vec<(&Listener, &Table)>> = HashMap::new();
    for (name, listener) in &desired.listeners {
        for pool in listener.pools() {
            let user = (&**listener, &layers.listeners[&**name]);
            users.entry(pool).or_default().push(user);
        }
    }
    for (name, table) in &mut layers.pools {
        if mistakes.is_full() {
            break;
        }
        let namesake = layers.listeners.get(name);
        let is_from_to = namesake.is_some_and(|listener| listener.has("to"));
        let place = |error: Error| {
            if !is_from_to {
                return error.within(name).within("pool");
            }
            let error = error.renamed("backends", "to");
            error.within(name).within("listener")
        };
        if in_doubt.contains(name.as_str()) {
            mistakes.note(Pool::parse(table).map_err(place));
            continue;
        }
        let users = users.remove(name.as_str()).unwrap_or_default();
        layers.pool_defaults.apply(table, &users);
        let users = Vec::from_iter(users.iter().map(|&(listener, _)| listener));
        let pool = pool(name, table, &users, settings, &mut |warning| {
            warnings.push(place(warning))
        });
        if let Some(pool) = mistakes.note(pool.map_err(place)) {
            desired.pools.insert(name.as_str().into(), pool.into());
        }
    }
    warnings.extend(layers.listener_defaults.unused());
    warnings.extend(layers.pool_defaults.unused());
    mistakes.note(check_one_method(&desired, layers));
    let owners = mistakes.note(overlaps::assign(&desired, layers));
    let owners = mistakes.or(owners)?;
    // Without all files, a listener may lack its pool.
    if layers.is_whole {
        loops::check(&desired, &owners, layers)?;
    }
    Ok(desired)
}

/// Lists the pools that a listener names, each with its key. It works whatever else is wrong.
fn named_pools(listener: &Table) -> impl Iterator<Item = (&'static str, &str)> {
    let single = ["pool", "on_silence"].into_iter();
    let single = single.filter_map(|key| Some((key, listener.get(key)?)));
    let single = single.filter(|(key, pool)| *key == "pool" || !pool.is(OFF));
    let routes = ["sni", "first_bytes"].into_iter().flat_map(|key| {
        let routes = listener.get(key).and_then(|routes| routes.table().ok());
        let routes = routes.into_iter().flat_map(|routes| &routes.entries);
        routes.map(move |(_, pool)| (key, pool))
    });
    let all = single.chain(routes);
    all.filter_map(|(key, pool)| Some((key, pool.text().ok()?)))
}

fn listener(
    table: &Table,
    layers: &Layers,
    settings: &Settings,
    warn: &mut dyn FnMut(Error),
) -> Result<Listener> {
    let listener = Listener::parse(without_own_zone(table).as_ref().unwrap_or(table))?;
    if listener.listen.is_empty() {
        return Err(table.error("listen", "names no address; write one such as tcp://:80"));
    }
    modes::check_listener(&listener, table)?;
    if !table.has("pool") && !listener.has_routes() {
        let cause = "has no destination; add `to`, `pool` or `sni`";
        return Err(Error::new(&table.origin, cause));
    }
    tls::check_listener(&listener, table, warn)?;
    check_announce(&listener).map_err(|cause| table.error("announce", cause))?;
    if listener.send_proxy.is_some() && !listener.serves(Protocol::Tcp) {
        return Err(table.error("send_proxy", NO_TCP));
    }
    if listener.send_proxy_udp.is_some() && !listener.serves(Protocol::Udp) {
        let cause = "is for UDP, and there is only TCP here; use `send_proxy`";
        return Err(table.error("send_proxy_udp", cause));
    }
    unused::listener(&listener, table, layers, settings, warn);
    lint::of_listener(&listener, table, warn);
    Ok(listener)
}

/// If all of a listener's addresses have the same IPv6 zone, returns its table with that zone
/// removed from its CIDRs. All its clients come from that zone, so the zone is redundant there.
fn without_own_zone(table: &Table) -> Option<Table> {
    let listen = table.get("listen")?.list(Listen::parse).ok()?;
    let mut zones = listen.iter().map(|listen| listen.host.scope_id());
    let zone = zones
        .next()
        .filter(|&first| first != 0 && zones.all(|zone| zone == first))?;
    let strip = |item: &Value| {
        let text = item.text()?;
        let (address, length) = text.split_at(text.find('/').unwrap_or(text.len()));
        Ok(match ScopedIp::read(address, item)? {
            Some(ip) if Host::from(ip).scope_id() == zone => {
                Value::new(format!("{}{length}", ip.ip()), item.origin.clone())
            }
            _ => item.clone(),
        })
    };
    let mut stripped = table.clone();
    for (key, value) in &mut stripped.entries {
        let has_networks = ["allow", "deny", "accept_proxy_from"]
            .iter()
            .any(|name| name.eq_ignore_ascii_case(key));
        if has_networks
            && !value.is(OFF)
            && !value.is(&["all"])
            && let Ok(items) = value.list(strip)
        {
            value.data = Data::List(items);
        }
    }
    Some(stripped)
}

fn check_announce(listener: &Listener) -> Result<(), String> {
    let unroutable = listener.listen.iter().find(|listen| !listen.is_routable());
    match (listener.announce, unroutable) {
        (Some(AnnounceMethod::L2), _) if listener.mode == Mode::DirectReturn => Err(
            "l2 puts the address on this host, which `direct_return` must not have; use \"route\""
                .to_owned(),
        ),
        (Some(_), Some(listen)) => Err(format!(
            "{listen} has no address to publish; listen on one such as 192.0.2.10"
        )),
        _ => Ok(()),
    }
}

/// Refuses a file that announces by both methods.
fn check_one_method(desired: &Desired, layers: &Layers) -> Result<()> {
    let listeners = desired.listeners.iter();
    let mut methods = listeners.filter_map(|(name, it)| Some((name, it.announce?)));
    let first = methods.next().map(|(_, method)| method);
    let Some((name, _)) = methods.find(|&(_, method)| Some(method) != first) else {
        return Ok(());
    };
    let cause = "differs from another listener's; announce all by l2, or all by route";
    let error = layers.listeners[&**name].error("announce", cause);
    Err(error.within(name).within("listener"))
}

fn pool(
    name: &str,
    table: &Table,
    users: &[&Listener],
    settings: &Settings,
    warn: &mut dyn FnMut(Error),
) -> Result<Pool> {
    let mut pool = Pool::parse(table)?;
    if pool.backends.is_empty() {
        let cause = "names no backend; write one such as 10.0.0.1:80";
        return Err(table.error("backends", cause));
    }
    let has_udp = users.iter().any(|user| user.sends_datagrams_to(name));
    modes::check_pool(&mut pool, table, users, has_udp)?;
    tls::check_pool(&pool, table, users, has_udp, warn)?;
    unused::pool(&pool, table, users, settings, warn);
    lint::of_pool(&pool, table, warn);
    let tcp_users = || users.iter().filter(|user| user.serves(Protocol::Tcp));
    let own_header = pool.send_proxy.value();
    if own_header.flatten().is_some() && !users.is_empty() && tcp_users().next().is_none() {
        return Err(table.error("send_proxy", NO_TCP));
    }
    let header_of = |user: &Listener| own_header.unwrap_or(user.send_proxy);
    let leaves_udp_bare =
        |user: &&&Listener| user.sends_datagrams_to(name) && user.send_proxy_udp.is_none();
    if tcp_users()
        .filter(leaves_udp_bare)
        .any(|user| header_of(user).is_some())
    {
        let cause =
            "`send_proxy` applies to TCP only; UDP gets no header unless `send_proxy_udp` is set";
        warn(Error::new(table.origin_of("send_proxy"), cause));
    }
    complete_check(&mut pool, table, users)?;
    tls::with_starttls(pool, name, table, users)
}

/// Gives the pool's health check the PROXY header and the port of the pool's traffic, and refuses a
/// backend that is left with no port to probe.
fn complete_check(pool: &mut Pool, table: &Table, users: &[&Listener]) -> Result<()> {
    let Some(check) = pool.health.as_mut().map(Arc::make_mut) else {
        return Ok(());
    };
    let tcp = users.iter().find_map(|user| user.send_proxy);
    let udp = users.iter().find_map(|user| user.send_proxy_udp);
    check.set_traffic_header(pool.send_proxy.value().unwrap_or(tcp), udp);
    check.traffic_port = common_port(users.iter().copied());
    let has_port = check.names_port() || check.traffic_port.is_some();
    for backend in &pool.backends {
        if !has_port && backend.address.lacks_port() && backend.health_port.is_none() {
            let cause = format!("has no port to probe on {}; set `port`", backend.address);
            return Err(table.error("health", cause));
        }
    }
    Ok(())
}
