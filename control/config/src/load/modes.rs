//! Checks that a listener's other keys, and its pool, suit its forwarding mode.

use ringway_lb::{Balance, Protocol};

use crate::keys::{Result, Section, Table, Tag};
use crate::schema::{Backend, Check, Listen, Listener, Mode, Pool, Target};

const NEEDS_STATE: &str =
    "needs connections, and `direct_return` only passes packets on; remove it";

pub(super) fn check_listener(listener: &Listener, table: &Table) -> Result<()> {
    if listener.mode != Mode::DirectReturn {
        return Ok(());
    }
    if let Some(listen) = listener.listen.iter().find(|listen| !listen.is_routable()) {
        let cause = format!(
            "{listen} will not do for `direct_return`; name the address that the backends hold"
        );
        return Err(table.error("listen", cause));
    }
    refuse_stateful_keys::<Listener>(table)
}

pub(super) fn check_pool(
    pool: &mut Pool,
    table: &Table,
    users: &[&Listener],
    has_udp: bool,
) -> Result<()> {
    check_unix_sockets(pool, table, users, has_udp)?;
    for user in users.iter().filter(|user| user.mode == Mode::Transparent) {
        check_families(pool, table, user)?;
    }
    let direct = users.iter().filter(|user| user.mode == Mode::DirectReturn);
    match direct.count() {
        0 if table.has("encapsulation") && !users.is_empty() => Err(table.error(
            "encapsulation",
            "is for `direct_return`; set that `mode`, or remove it",
        )),
        0 => Ok(()),
        direct if direct < users.len() => Err(table.error(
            "backends",
            "serve `direct_return` and another mode; give each a pool of its own",
        )),
        _ => check_direct(pool, table, users),
    }
}

/// Refuses a Unix socket where packets need an IP address, or TLS needs a name.
fn check_unix_sockets(
    pool: &Pool,
    table: &Table,
    users: &[&Listener],
    has_udp: bool,
) -> Result<()> {
    let mut targets = pool.backends.iter().map(|backend| &backend.address);
    let Some(socket) = targets.find(|target| target.socket_path().is_some()) else {
        return Ok(());
    };
    let needs_port = |check: &Check| {
        let is_by_ip =
            check.kind.protocol() == Some(Protocol::Udp) || check.address.get().is_some();
        is_by_ip && !check.names_port()
    };
    let cause = if has_udp {
        "takes no datagrams; give the udp:// addresses a listener and a pool of their own"
    } else if users.iter().any(|user| user.mode != Mode::Proxy) {
        "needs mode = \"proxy\"; tell it the client's address with `send_proxy`"
    } else if pool
        .tls
        .as_ref()
        .is_some_and(|tls| tls.verify && tls.server_name.get().is_none())
    {
        "has no name to look for in its certificate; set `server_name` in `tls`"
    } else if pool.health.as_deref().is_some_and(needs_port) {
        "has no port for this check; set `port` in `health`"
    } else {
        return Ok(());
    };
    Err(table.error("backends", format!("{socket} {cause}")))
}

/// Refuses a transparent listener that has no backend of its own address family.
fn check_families(pool: &Pool, table: &Table, user: &Listener) -> Result<()> {
    let lacks_family = |listen: &&Listen| {
        let Some(vip) = listen.host.ip() else {
            return false;
        };
        let differs = |b: &Backend| matches!(b.address, Target::Ip(address) if address.is_ipv4() != vip.is_ipv4());
        pool.backends.iter().all(differs) && user.accept_proxy_from.is_empty()
    };
    match user.listen.iter().find(lacks_family) {
        Some(listen) => Err(table.error(
            "backends",
            format!("has none of the family of {listen}, and `transparent` cannot change a client's; add one"),
        )),
        None => Ok(()),
    }
}

/// Checks a pool for direct return, and makes Maglev its default.
fn check_direct(pool: &mut Pool, table: &Table, users: &[&Listener]) -> Result<()> {
    refuse_stateful_keys::<Pool>(table)?;
    match pool.balance {
        Balance::Maglev | Balance::ClientIp => {}
        _ if !table.has("balance") => pool.balance = Balance::Maglev,
        _ => {
            let cause = "must be maglev or client_ip, since `direct_return` remembers no choice";
            return Err(table.error("balance", cause));
        }
    }
    let keeps = |port| {
        let mut addresses = users.iter().flat_map(|user| &user.listen);
        addresses.all(|listen| listen.ports == (port..=port))
    };
    for backend in &pool.backends {
        let cause = match backend.address {
            _ if backend.max_connections.is_some() => format!("`max_connections` {NEEDS_STATE}"),
            _ if backend.address.has_zone() => format!(
                "{} is link-local, and `direct_return` finds backends by their routes; name another of its addresses",
                backend.address
            ),
            Target::Ip(_) | Target::Name(..) if backend.address.port().is_none_or(keeps) => {
                continue;
            }
            _ => format!(
                "{} names a port, and `direct_return` cannot change the client's; leave it out",
                backend.address
            ),
        };
        return Err(table.error("backends", cause));
    }
    Ok(())
}

/// Refuses the first key of `table` that direct return cannot honour.
fn refuse_stateful_keys<S: Section>(table: &Table) -> Result<()> {
    let mut given = table.entries.iter().map(|(key, _)| key);
    match given.find(|given| !S::keys_with(Tag::Direct).any(|key| key.eq_ignore_ascii_case(given)))
    {
        Some(key) => Err(table.error(key, NEEDS_STATE)),
        None => Ok(()),
    }
}
