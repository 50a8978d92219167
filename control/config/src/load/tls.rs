//! The rules that tie `sni`, `quic` and `tls` to other keys.

use ringway_lb::{Protocol, ReplyPorts};

use crate::certs::NO_SYSTEM_TRUST;
use crate::keys::{Error, Result, Table};
use crate::schema::{Check, Credentials, Listener, Pool};

const NO_TCP: &str = "is for TCP, and there is only UDP here";
const USE_QUIC: &str = "; to route QUIC by name, set `quic = true`";

pub(super) fn check_listener(
    listener: &Listener,
    table: &Table,
    warn: &mut dyn FnMut(Error),
) -> Result<()> {
    let has_udp = listener.serves(Protocol::Udp);
    let reads_quic = listener.reads_quic();
    for (key, is_set, advice) in [
        ("sni", !listener.sni.0.is_empty() && !reads_quic, USE_QUIC),
        ("tls", !listener.tls.is_empty(), ""),
    ] {
        if is_set && !listener.serves(Protocol::Tcp) {
            return Err(table.error(key, format!("{NO_TCP}{advice}")));
        }
        if is_set && has_udp {
            let cause = format!("applies to TCP only; datagrams go on as they are{advice}");
            warn(table.error(key, cause));
        }
    }
    if reads_quic {
        check_quic(listener, table)?;
    } else if has_udp && listener.fallback().is_none() {
        let cause = format!("cannot route UDP; add a `pool` for it{USE_QUIC}");
        return Err(table.error("sni", cause));
    }
    warn_of(&listener.tls, table, warn);
    Ok(())
}

/// Refuses the keys that would end a flow, or redirect it, in the middle of a QUIC connection.
fn check_quic(listener: &Listener, table: &Table) -> Result<()> {
    let (key, default) = if listener.udp_replies.is_some() {
        ("udp_replies", "none")
    } else if listener.udp_requests.is_some() {
        ("udp_requests", "none")
    } else if listener.udp_reply_ports == ReplyPorts::Any {
        ("udp_reply_ports", "same")
    } else {
        return Ok(());
    };
    let cause = format!("would break the connections of `quic`; set it to \"{default}\"");
    Err(table.error(key, cause))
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
