//! The rules that tie `sni`, `quic`, `tls` and `starttls` to other keys.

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
        return Err(table.error(routing_key(listener), cause));
    }
    if !listener.tls.is_empty() && listener.fallback().is_none() && listener.sni.0.is_empty() {
        return Err(table.error(
            "tls",
            "has no pool for its clients; add `to`, `pool` or `sni`",
        ));
    }
    warn_of(&listener.tls, table, warn);
    Ok(())
}

/// Returns a key by which a listener with routes has them.
pub(super) fn routing_key(listener: &Listener) -> &'static str {
    if !listener.sni.0.is_empty() {
        "sni"
    } else if !listener.first_bytes.0.is_empty() {
        "first_bytes"
    } else {
        "on_silence"
    }
}

/// Makes a pool's TLS begin with an SSLRequest if its clients' does.
pub(super) fn with_starttls(
    mut pool: Pool,
    name: &str,
    table: &Table,
    users: &[&Listener],
) -> Result<Pool> {
    let Some(tls) = &mut pool.tls else {
        return Ok(pool);
    };
    let starts_tls = |user: &&Listener| {
        user.starts_tls() && (user.pool == name || user.sni.0.values().any(|pool| pool == name))
    };
    tls.starttls = users.iter().any(starts_tls);
    if tls.starttls && !users.iter().all(starts_tls) {
        let cause = "is used by listeners with `starttls` and without; give them a pool each";
        return Err(table.error("tls", cause));
    }
    if tls.starttls && users.iter().any(|user| user.tls.is_empty()) {
        let cause = "would wrap the TLS that a `starttls` listener passes on; remove it, or give \
                     the listener `tls` too";
        return Err(table.error("tls", cause));
    }
    Ok(pool)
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
    has_udp: bool,
    warn: &mut dyn FnMut(Error),
) -> Result<()> {
    if pool.tls.is_some() && has_udp {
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
