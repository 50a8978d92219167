//! Warnings about values that are valid but are probably mistakes.

use std::net::Ipv6Addr;

use ipnet::IpNet;
use ringway_lb::Balance;

use crate::keys::parse::port_number;
use crate::keys::{Data, Error, ScopedIp, Table, Value};
use crate::schema::{Listener, Pool, Target};
use crate::text::quote;

/// Words that other proxies use for the default route, which matches any other server name.
const CATCH_ALL_NAMES: &str = "default default_backend fallback else other any all _";

pub(crate) fn of_settings(table: &Table, warn: &mut dyn FnMut(Error)) {
    for key in ["healthz_bind_address", "metrics_bind_address"] {
        ports_without_brackets(table, key, warn);
    }
    for (key, hint) in [
        (
            "access_log",
            "write stdout, syslog:///dev/log, syslog://HOST:PORT or off",
        ),
        (
            "log_to",
            "write stderr, syslog:///dev/log or syslog://HOST:PORT",
        ),
        ("admin_socket", "write auto or off"),
    ] {
        let text = table.get(key).and_then(|value| value.text().ok());
        if let Some(text) = text.filter(|text| is_no_path(text)) {
            let cause = format!(
                "{} is read as the name of a file; {hint}, or {} for that file",
                quote(text),
                quote(&format!("./{text}"))
            );
            warn(table.error(key, cause));
        }
    }
}

/// Whether `text` looks like another program's log option, such as `syslog`, `json` or `no`, and
/// not like a path.
fn is_no_path(text: &str) -> bool {
    const WORDS: &str = "0 1 no disable disabled null nil default enable enabled true on yes \
                         syslog rsyslog journal journald systemd console daemon json text";
    let text = text.to_ascii_lowercase();
    let is_facility = text.len() == 6 && text.strip_prefix("local").and_then(port_number).is_some();
    let has_port = text
        .rsplit_once(':')
        .is_some_and(|(_, port)| port_number(port).is_some());
    let starts = [
        "syslog:", "unix:", "udp:", "tcp:", "file:", "stdout ", "|", "@", "~",
    ];
    let is_named = WORDS.split(' ').any(|word| word == text)
        || is_facility
        || has_port && !text.contains('/')
        || starts.iter().any(|start| text.starts_with(start));
    is_named && !text.starts_with("syslog://")
}

pub(crate) fn of_listener(listener: &Listener, table: &Table, warn: &mut dyn FnMut(Error)) {
    let unscoped = listener
        .sockets()
        .iter()
        .filter(|listen| listen.host.scope_id() == 0);
    let unscoped = unscoped.filter_map(|listen| listen.host.ip());
    missing_zone(unscoped.map(ScopedIp::from), table, "listen", warn);
    if let Some(cause) = overruled_allow(listener) {
        warn(table.error("deny", cause));
    }
    for name in CATCH_ALL_NAMES.split(' ') {
        if let Some(pool) = listener.sni.0.get(name) {
            let cause = format!(
                "{} matches only the server name {name}; for every other name write pool = {}",
                quote(name),
                quote(pool)
            );
            warn(table.error("sni", cause));
        }
    }
}

/// Returns a warning if `deny` cancels `allow`. Here `deny` always wins, which surprises someone
/// used to ordered rules that end in `deny all`.
pub fn overruled_allow(listener: &Listener) -> Option<String> {
    let allowed = listener.allow.0.as_ref()?;
    let denied = IpNet::aggregate(&listener.deny);
    // Aggregated networks are sorted and disjoint, so only one can hold `network`.
    let denier = |network: &IpNet| {
        let before = denied.partition_point(|denied| denied.network() <= network.network());
        denied[..before]
            .last()
            .filter(|denied| denied.contains(network))
    };
    let closes_all = allowed.iter().all(|network| denier(network).is_some());
    let (network, denier) = allowed.iter().find_map(|network| {
        let denier = denier(network).filter(|denier| closes_all || denier.prefix_len() == 0)?;
        Some((network, denier))
    })?;
    Some(format!(
        "{denier} also refuses {network}, since `deny` beats `allow`; remove it, as `allow` alone \
         refuses everyone else"
    ))
}

/// Returns a warning if a health check has a single-quoted string with a sequence such as `\n`,
/// which TOML does not unescape. The warning omits the string, which may be a password.
pub fn literal_escape(check: &Value) -> Option<String> {
    let check = check.table().ok()?;
    let steps = match check.get("steps") {
        Some(Value {
            data: Data::List(steps),
            ..
        }) => steps,
        Some(step) => std::slice::from_ref(step),
        None => &[],
    };
    let mut tables = steps
        .iter()
        .filter_map(|step| step.table().ok())
        .chain([check]);
    let key = tables.find_map(|table| {
        let has_escape = |key: &&str| table.get(key).is_some_and(|text| text.has_literal_escape);
        ["send", "expect"].into_iter().find(has_escape)
    })?;
    Some(format!(
        "`{key}` is in single quotes, where a backslash is no escape; use double quotes, as in \
         \"PING\\r\\n\", and there \\\\ for a backslash"
    ))
}

pub fn of_pool(pool: &Pool, table: &Table, warn: &mut dyn FnMut(Error)) {
    for key in ["health", "agent"] {
        if let Some(cause) = table.get(key).and_then(literal_escape) {
            warn(table.error(key, cause));
        }
    }
    let backends = || pool.backends.iter();
    if pool.health.is_none() && backends().any(|backend| backend.health_address.is_some()) {
        warn(table.error(
            "backends",
            "`health_address` has no effect without `health`",
        ));
    }
    if pool.health.is_none() && backends().any(|backend| backend.health_port.is_some()) {
        warn(table.error("backends", "`health_port` has no effect without `health`"));
    }
    if matches!(pool.balance, Balance::First { .. }) && backends().any(|backend| backend.weight > 1)
    {
        let cause =
            "a `weight` above 1 has no effect with balance = \"first\", which goes by the order";
        warn(table.error("backends", cause));
    }
    if backends().all(|backend| backend.weight == 0) {
        warn(table.error(
            "backends",
            "every `weight` is 0, so no client will be served",
        ));
    }
    if backends().all(|backend| backend.backup) {
        warn(table.error(
            "backends",
            "`backup` has no effect without a backend that is not one",
        ));
    }
    for source in pool.source_addresses() {
        let differs = |target: &Target| match *target {
            Target::Ip(address) => !source.can_reach(address),
            Target::Unix(_) => true,
            Target::Name(..) | Target::Srv(_) => false,
        };
        if backends().all(|backend| differs(&backend.address)) {
            let zone = if source.has_zone() { " and zone" } else { "" };
            let cause = format!("{source} has no effect: no backend is of its family{zone}");
            warn(table.error("source_address", cause));
        }
    }
    let addresses = backends().filter_map(|backend| backend.address.socket_address());
    missing_zone(addresses.map(ScopedIp::from), table, "backends", warn);
    missing_zone(pool.source_addresses(), table, "source_address", warn);
    ports_without_brackets(table, "backends", warn);
}

fn missing_zone(
    mut addresses: impl Iterator<Item = ScopedIp>,
    table: &Table,
    key: &str,
    warn: &mut dyn FnMut(Error),
) {
    if let Some(ip) = addresses.find(|ip| ip.lacks_zone()) {
        let cause =
            format!("{ip} is link-local, and needs its interface as a zone, as in {ip}%eth0");
        warn(table.error(key, cause));
    }
}

/// Warns of an address such as `2001:db8::1:8080`. It is a valid IPv6 address, but its author
/// probably meant `[2001:db8::1]:8080`.
fn ports_without_brackets(table: &Table, key: &str, warn: &mut dyn FnMut(Error)) {
    let warning = |item: &Value| {
        let address = item
            .table()
            .map_or(Some(item), |table| table.get("address"))?;
        let text = address.text().ok()?;
        let (host, port) = text.rsplit_once(':')?;
        let is_ipv6 = |text: &str| text.parse::<Ipv6Addr>().is_ok();
        let is_port = port_number(port).is_some_and(|port| port >= 10);
        (is_ipv6(text) && is_ipv6(host) && is_port).then(|| {
            address.error(format!(
                "{} is read as an address with no port; write [{host}]:{port} for a port, or else [{text}]",
                quote(text)
            ))
        })
    };
    let warnings = table
        .get(key)
        .and_then(|list| list.list(|item| Ok(warning(item))).ok());
    for warning in warnings.into_iter().flatten().flatten() {
        warn(warning.within(key));
    }
}
