//! The rules that tie `sni` and `tls` to other keys.

use ringway_lb::Protocol;

use crate::certs::NO_SYSTEM_TRUST;
use crate::keys::{Error, Result, Table};
use crate::schema::{Check, Credentials, Listener, Pool};

const NO_TCP: &str = "is for TCP, and there is only UDP here";

pub(super) fn check_listener(
    listener: &Listener,
    table: &Table,
    warn: &mut dyn FnMut(Error),
) -> Result<()> {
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
    warn_of(&listener.tls, table, warn);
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
    let lacks_trust = |check: &Check| check.asks_for_tls() && check.trust.is_none();
    if pool.tls.is_none() && pool.health.as_deref().is_some_and(lacks_trust) {
        return Err(table.error("health", format!("ca: {NO_SYSTEM_TRUST}")));
    }
    warn_of(pool.tls.as_slice(), table, warn);
    Ok(())
}

fn warn_of(all: &[impl Credentials], table: &Table, warn: &mut dyn FnMut(Error)) {
    let dates = all.iter().filter_map(|one| one.validity()?.warning());
    for warning in dates.chain(all.iter().filter_map(|one| one.ciphers().warning())) {
        warn(table.error("tls", warning));
    }
}
