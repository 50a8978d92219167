//! Turns what a `proxy_pass` names into a pool. The server gives the pool some of its keys.

use std::collections::HashSet;
use std::time::Duration;

use ringway_config::text::{bare_ip, quote, split_port};

use super::stream::{self, Server};
use crate::directive::{Directive, LIMIT};
use crate::plan::{self, Pool, unknown_option};
use crate::report::{Refused, is_listed};
use crate::tls;
use crate::value::{Keys, Scope, Value};

/// Ringway's default for `retries`.
const RETRIES: u32 = 2;

pub(super) fn pool(server: Server<'_>, pass: &Directive, destination: &str, has_tcp: bool) -> Pool {
    let upstreams = &server.stream.upstreams;
    let upstream = upstreams.get(&destination.to_ascii_lowercase()).copied();
    let mut pool = Pool {
        name: upstream.map(|it| it.arg(0).to_owned()),
        section: upstream.unwrap_or(server.block).place.section,
        ..Pool::default()
    };
    match upstream {
        Some(upstream) => backends(server, upstream.take(), has_tcp, &mut pool),
        None => {
            let address = address(pass, destination, &mut pool);
            pool.backends.extend(address);
        }
    }
    let (time, scope) = server.timeout("proxy_connect_timeout", 60);
    if has_tcp {
        pool.keys.set_in(scope, "connect_timeout", time);
    }
    if let Some(bind) = server.last("proxy_bind").filter(|it| it.arg(0) != "off") {
        match bare_ip(bind.arg(0)) {
            Some(ip) if bind.args.len() == 1 => pool.keys.set("source_address", Value::text(ip)),
            _ if is_transparent(server) => {}
            _ => pool.refused = Some(bind.refuse("`source_address` takes only an address")),
        }
    }
    if has_tcp && server.is_on("proxy_ssl") {
        match encryption(server, upstream) {
            Ok(tls) => pool.keys.set("tls", tls),
            Err(refused) => pool.refused = Some(refused),
        }
    }
    pool
}

/// Whether backends see the client's address.
pub(super) fn is_transparent(server: Server<'_>) -> bool {
    server.last("proxy_bind").is_some_and(|bind| {
        let is_client = is_listed(bind.arg(0), "$remote_addr, $remote_addr:$remote_port");
        let is_transparent = is_client && bind.arg(1) == "transparent";
        if is_transparent {
            bind.approximated("mode = \"transparent\" adds its own nftables rules and routes");
        }
        is_transparent
    })
}

fn backends(server: Server<'_>, upstream: &Directive, has_tcp: bool, pool: &mut Pool) {
    balance(upstream, &mut pool.keys);
    if let Some(script) = upstream
        .children()
        .iter()
        .find(|it| it.name.contains("_by_lua"))
    {
        pool.refused = Some(script.refuse("it chooses the backend, and Ringway cannot follow it"));
    }
    let lines = upstream.all("server");
    let mut passive = None;
    let mut seen = HashSet::new();
    for (index, line) in lines.iter().enumerate() {
        let Some(address) = address(line, line.arg(0), pool) else {
            continue;
        };
        let mut entry = Keys::default();
        entry.set("address", address.clone());
        if !seen.insert(address.clone()) {
            entry.set("name", Value::text(format!("server-{}", index + 1)));
        }
        let own = options(line, &mut entry);
        if *passive.get_or_insert(own) != own {
            line.approximated("all of a pool have the first's `max_fails` and `fail_timeout`");
        }
        // nginx has no queue.
        if entry.has("max_connections") && has_tcp {
            pool.keys.set("queue_timeout", Duration::ZERO);
        }
        let is_bare = entry.0.len() == 1;
        pool.backends
            .push(if is_bare { address } else { entry.into() });
    }

    let tries = server.last("proxy_next_upstream_tries");
    let tries = tries.and_then(|it| it.number(it.arg(0), 0..=u32::MAX));
    let others = lines.len().saturating_sub(1).min(100) as u32;
    let next = server.last("proxy_next_upstream");
    let retries = match tries.filter(|&tries| tries > 0) {
        _ if next.is_some_and(|it| it.arg(0) == "off") => 0,
        Some(tries) => (tries - 1).min(100),
        None => others.max(RETRIES),
    };
    pool.keys
        .set_some("retries", Some(retries).filter(|&it| it != RETRIES));
    // A lone server is never ejected, by either program.
    if let Some((fall, duration)) = passive.filter(|_| lines.len() > 1) {
        if fall > 1 {
            upstream.approximated("`max_fails` counts failures in a row, however far apart");
        }
        let mut table = Keys::default();
        table.set("fall", fall);
        table.set("duration", duration);
        let value = if fall == 0 {
            "off".into()
        } else {
            Value::from(table)
        };
        pool.keys.set_in(Scope::Implied, "passive_health", value);
    }
}

/// Sets a backend's keys, and returns its `max_fails` and `fail_timeout`.
fn options(line: &Directive, entry: &mut Keys) -> (u32, Duration) {
    let (mut fall, mut duration) = (1, Duration::from_secs(10));
    for option in line.args.iter().skip(1) {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        match name {
            "weight" => {
                entry.set_some("weight", line.number(value, 1..=65535).filter(|&it| it > 1))
            }
            "backup" => entry.set("backup", true),
            "max_conns" if value != "0" => {
                entry.set_some("max_connections", line.number(value, LIMIT))
            }
            "max_fails" => fall = line.number(value, 0..=1_000_000).unwrap_or(fall),
            "fail_timeout" if is_listed(value, "0, 0s") => duration = Duration::ZERO,
            "fail_timeout" => duration = stream::time(line, value).unwrap_or(duration),
            "max_conns" | "down" | "resolve" => {}
            _ => line.left_out(unknown_option(name)),
        }
    }
    if line.args.iter().any(|option| **option == *"down") {
        entry.set("weight", 0);
    }
    (if duration.is_zero() { 0 } else { fall }, duration)
}

fn address(line: &Directive, text: &str, pool: &mut Pool) -> Option<Value> {
    if text.starts_with("unix:/") {
        pool.has_unix_socket = true;
        return Some(text.into());
    }
    let (host, Some(port)) = split_port(text) else {
        line.left_out(format!("{} is no upstream, and has no port", quote(text)));
        return None;
    };
    // The kernel takes a connection to the wildcard for one to this host.
    let host = match host {
        "0.0.0.0" => "127.0.0.1",
        "[::]" => "[::1]",
        _ => host,
    };
    let target = plan::target(&format!("{host}:{port}"), line)?;
    pool.addresses.extend(target.socket_address());
    Some(Value::text(target))
}

fn balance(upstream: &Directive, keys: &mut Keys) {
    let is_method = |it: &&Directive| is_listed(&it.name, "least_conn, least_time, random, hash");
    let Some(line) = upstream.children().iter().rfind(is_method) else {
        return;
    };
    let key = line
        .arg(0)
        .replace(['{', '}', ':', ' '], "")
        .replace("binary_", "");
    let (balance, how) = match (&*line.take().name, &*key) {
        ("least_conn", _) => return keys.set("balance", "least_connections"),
        ("least_time", _) | ("random", "two") => (
            "least_connections",
            "the backend with the fewest connections is chosen",
        ),
        ("random", _) => return line.approximated("backends take turns"),
        (_, "$remote_addr") => (
            "client_ip",
            "the hash function differs, so clients change backends once",
        ),
        (_, "$remote_addr$remote_port") => ("maglev", "the hash is of both ends of the flow"),
        _ => return line.left_out("Ringway cannot hash on that, so round robin is used"),
    };
    line.approximated(how);
    keys.set("balance", balance);
}

fn encryption(server: Server<'_>, upstream: Option<&Directive>) -> Result<Value, Refused> {
    let mut keys = Keys::default();
    let verify = server
        .last("proxy_ssl_verify")
        .filter(|it| it.arg(0) == "on");
    if let Some(verify) = verify {
        verify_depth(server, verify, "proxy_ssl_verify_depth")?;
        keys.set_some("ca", file(server, "proxy_ssl_trusted_certificate")?);
        if let Some(crl) = server.last("proxy_ssl_crl") {
            return Err(crl.refuse("Ringway does not check revocation"));
        }
    } else {
        keys.set("verify", false);
    }
    // nginx asks for, and verifies, what `proxy_pass` names.
    if let Some(line) = server.last("proxy_ssl_name").or(upstream)
        && (server.is_on("proxy_ssl_server_name") || verify.is_some())
    {
        tls::server_name(line, line.arg(0), &mut keys);
    }
    keys.set_some("cert", file(server, "proxy_ssl_certificate")?);
    if keys.has("cert") {
        keys.set_some("key", file(server, "proxy_ssl_certificate_key")?);
    }
    tls_choices(server, "proxy_ssl", &mut keys);
    Ok(keys.or(true))
}

/// Reports the limit on a chain of certificates, which is fixed in Ringway. A depth that is written
/// out, and is no more than nginx's default, is there to refuse longer chains.
pub(super) fn verify_depth(
    server: Server<'_>,
    verify: &Directive,
    name: &str,
) -> Result<(), Refused> {
    let ours = "a chain to one of the CAs may have up to six intermediates";
    match server.last(name) {
        None => verify.approximated(format!("{ours}, where nginx's default is one")),
        Some(line) if line.arg(0).parse().is_ok_and(|depth: u32| depth > 1) => {
            line.approximated(ours)
        }
        Some(line) => return Err(line.refuse(format!("{ours}; remove the line if that will do"))),
    }
    Ok(())
}

/// Returns the file that a directive names.
pub(super) fn file(server: Server<'_>, name: &str) -> Result<Option<Value>, Refused> {
    server.last(name).map(path).transpose()
}

pub(super) fn path(line: &Directive) -> Result<Value, Refused> {
    match line.args.first() {
        Some(word) if !word.contains('$') && !is_listed(word, "data:*, engine:*, store:*,") => {
            Ok(line.path(word))
        }
        _ => Err(line.refuse("Ringway needs a fixed file there")),
    }
}

/// Sets the versions and ciphers, from the directives that start with `prefix`.
pub(super) fn tls_choices(server: Server<'_>, prefix: &str, keys: &mut Keys) {
    if let Some(line) = server.last(&format!("{prefix}_protocols")) {
        let has = |list: &str| {
            let list = list.to_ascii_lowercase();
            line.args
                .iter()
                .any(|it| is_listed(&it.to_ascii_lowercase(), &list))
        };
        if has("SSLv2, SSLv3, TLSv1, TLSv1.1") {
            line.approximated(tls::NO_OLD_VERSIONS);
        }
        if !has("TLSv1.3") {
            line.approximated("TLS 1.3 is spoken too");
        } else if !has("TLSv1.2") {
            keys.set("min_version", "1.3");
        }
    }
    let ciphers = server.last(&format!("{prefix}_ciphers"));
    tls::ciphers(ciphers.map(|line| (line, line.arg(0))), None, keys);
}
