//! The rules that tie `sni` and `tls` to other keys.

use ringway_lb::Protocol;

use super::merge::Layers;
use crate::certs::NO_SYSTEM_TRUST;
use crate::keys::{Error, Result, Table};
use crate::schema::{Check, Credentials, Kind, Listener, Pool};

const NO_TCP: &str = "is for TCP, and there is only UDP here";

pub(super) fn check_listener(
    listener: &Listener,
    table: &Table,
    layers: &Layers,
    warn: &mut dyn FnMut(Error),
) -> Result<()> {
    for pool in listener.sni.0.values() {
        layers.require_pool(pool, table, "sni")?;
    }
    let has_udp = listener.serves(Protocol::Udp);
    for (key, is_set) in [
        ("sni", !listener.sni.0.is_empty()),
        ("tls", !listener.tls.is_empty()),
    ] {
        if is_set && !listener.serves(Protocol::Tcp) {
            return Err(table.error(key, NO_TCP));
        }
        if is_set && has_udp {
            warn(table.error(
                key,
                "applies to TCP only; datagrams go to `pool` as they are",
            ));
        }
    }
    if has_udp && listener.fallback().is_none() {
        return Err(table.error("sni", "cannot route UDP; add a `pool` for it"));
    }
    warn_of_dates(&listener.tls, table, warn);
    Ok(())
}

pub(super) fn check_pool(
    pool: &Pool,
    table: &Table,
    users: &[&Listener],
    warn: &mut dyn FnMut(Error),
) -> Result<()> {
    if pool.tls.is_some() && users.iter().any(|user| user.serves(Protocol::Udp)) {
        if !users.iter().any(|user| user.serves(Protocol::Tcp)) {
            return Err(table.error("tls", NO_TCP));
        }
        warn(table.error("tls", "applies to TCP only; datagrams are not encrypted"));
    }
    let lacks_trust = |check: &Check| check.kind == Kind::Https && check.trust.is_none();
    if pool.tls.is_none() && pool.health.as_deref().is_some_and(lacks_trust) {
        return Err(table.error("health", format!("ca: {NO_SYSTEM_TRUST}")));
    }
    warn_of_dates(pool.tls.as_slice(), table, warn);
    Ok(())
}

fn warn_of_dates(all: &[impl Credentials], table: &Table, warn: &mut dyn FnMut(Error)) {
    for warning in all.iter().filter_map(|one| one.validity()?.warning()) {
        warn(table.error("tls", warning));
    }
}
