//! Turns a `backend`, or the back half of a `listen`, into a pool.

use std::time::Duration;

use ringway_config::text::{bare_ip, quote};

use super::check;
use super::proxy::{Config, Options, Proxy, Server};
use super::words::{self, bracketed, split_address};
use crate::directive::{Directive, LIMIT, Word};
use crate::plan::{self, Names, Pool, unknown_option};
use crate::report::{Class, Reasons, Refused, is_listed, reason_for};
use crate::tls;
use crate::value::{Keys, MAX_DURATION, Scope, Value};

const WITH_VALUE: &str = "weight, maxconn, maxqueue, minconn, port, addr, inter, fastinter, \
    downinter, rise, fall, slowstart, on-marked-down, on-marked-up, observe, error-limit, on-error, \
    agent-port, agent-addr, agent-inter, agent-send, source, usesrc, interface, namespace, \
    ca-file, crl-file, crt, verify, verifyhost, sni, check-sni, check-alpn, check-proto, alpn, npn, \
    ciphers, ciphersuites, curves, sigalgs, ssl-min-ver, ssl-max-ver, resolvers, resolve-prefer, \
    resolve-net, resolve-opts, init-addr, init-state, id, guid, cookie, redir, track, proto, \
    proxy-v2-options, socks4, tcp-ut, max-reuse, pool-*, hash-key, log-proto, ws, set-proxy-v2-*";

const TRANSLATED: &str = "weight, maxconn, maxqueue, backup, disabled, enabled, check, port, addr, \
    inter, fastinter, downinter, rise, fall, slowstart, on-marked-down, observe, error-limit, \
    agent-*, source, usesrc, ssl, ca-file, crt, verify, verifyhost, sni, check-ssl, check-sni, \
    check-send-proxy, ciphers, ciphersuites, ssl-min-ver, force-tlsv13, no-tlsv12, send-proxy, \
    send-proxy-v2, no-check*, no-backup, no-ssl, no-send-proxy*, no-agent-check, no-verifyhost";

const OTHER_OPTIONS: &Reasons = &[
    (
        "id, guid, cookie, redir, proto, check-proto, max-reuse, pool-*, ws, tfo, no-tfo, npn, \
         no-sslv3, no-tlsv10, no-tlsv11, no-tls-tickets, tls-tickets, ssl-reuse, no-ssl-reuse, \
         allow-0rtt, stick, hash-key",
        Class::NotNeeded,
        "is a label, tuning, or for HTTP",
    ),
    (
        "resolvers, init-addr, resolve-opts, resolve-prefer, resolve-net",
        Class::Approximated,
        "every address that the host's resolver gives for a name is a backend",
    ),
    (
        "send-proxy-v2-ssl, send-proxy-v2-ssl-cn, proxy-v2-options",
        Class::Approximated,
        "after its own TLS handshake, Ringway sends the name, ALPN and SSL fields",
    ),
    (
        "minconn",
        Class::Approximated,
        "the limit is always `maxconn`",
    ),
    (
        "on-error",
        Class::Approximated,
        "a backend that fails clients is ejected for 10 s",
    ),
    (
        "init-state",
        Class::Approximated,
        "the first probe decides a backend's state",
    ),
    (
        "curves, sigalgs, ssl-max-ver, force-tlsv12, no-tlsv13",
        Class::Approximated,
        "Ringway makes its own choice, with TLS 1.2 and 1.3",
    ),
    (
        "on-marked-up",
        Class::LeftOut,
        "connections to a backup stay when another backend returns; `ringway kill` ends them",
    ),
];

/// The options without which traffic would take another way, or trust another server.
const CRITICAL: &str = "crl-file, socks4, namespace, interface";

/// What a backend gives to the listeners that use it.
#[derive(Clone)]
pub(super) struct Backend {
    pub(super) server: Option<(Duration, Scope)>,
    pub(super) server_fin: Option<(Duration, Scope)>,
    pub(super) tunnel: Option<(Duration, Scope)>,
    pub(super) is_transparent: bool,
}

/// Makes a pool of a backend's servers, or of the one that `only` names.
pub(super) fn import<'a>(
    config: &Config<'a>,
    proxy: &Proxy<'a>,
    only: Option<&str>,
) -> (Pool, Backend) {
    let mut servers = servers(config, proxy);
    // If there are only backups, those that HAProxy uses first are ordinary backends.
    if servers.iter().all(|server| server.is_backup) {
        let count = proxy.option("option allbackups").map_or(1, |_| usize::MAX);
        for server in servers.iter_mut().take(count) {
            server.is_backup = false;
        }
    }
    let mut pool = Pool {
        name: Some(proxy.name().to_owned()),
        section: proxy.section.place.section,
        ..Pool::default()
    };
    if let Some(name) = only {
        servers.retain(|server| server.line.arg(0) == name);
        pool.name = Some(format!("{}-{name}", proxy.name()));
        for line in proxy.all("use-server") {
            line.approximated("the server is a pool of its own, so no other stands in for it");
        }
    }
    let keys = &mut pool.keys;
    balance(proxy, keys);
    stick(config, proxy, keys);
    match proxy.timeout("timeout connect") {
        Some((time, scope)) => keys.set_in(scope, "connect_timeout", time),
        None => proxy.layers[0].approximated(
            "without `timeout connect`, HAProxy waits as long as the kernel does, and Ringway 2 s",
        ),
    }
    failover(proxy, &servers, keys);
    let limits = limits(proxy, &servers, keys);
    let goes_by_order = keys
        .get("balance")
        .is_some_and(|it| it.value == "first".into());
    let connection = connection_keys(config, proxy, &servers);
    pool.refused = connection.as_ref().err().cloned();
    let (connection, is_transparent) = connection.unwrap_or_default();
    keys.extend(connection);
    let probes = check::import(config, proxy, &servers, keys);

    let mut names = Names::default();
    for ((server, probe), limit) in servers.iter().zip(probes).zip(limits) {
        for option in server.options.iter() {
            let (name, line) = (option.name, option.line);
            match reason_for(name, OTHER_OPTIONS) {
                Some((class, reason)) => {
                    option.word.take();
                    line.note(class, format!("`{name}`: {reason}"));
                }
                None if is_listed(name, TRANSLATED) => {}
                None if is_listed(name, CRITICAL) => {
                    pool.refused = Some(line.refuse(unknown_option(name)));
                }
                None => line.left_out(unknown_option(name)),
            }
        }
        let Some(address) = address(config, server, &mut pool) else {
            continue;
        };
        let is_srv = address.to_string().starts_with("\"srv:");
        let mut entry = Keys::default();
        entry.set("name", &*names.unique(server.line.arg(0)));
        entry.set("address", address);
        if only.is_none() {
            entry.set_some("weight", weight(server, goes_by_order).filter(|_| !is_srv));
            entry.set_some("backup", server.is_backup.then_some(true));
        } else if server.is_disabled() {
            entry.set("weight", 0);
        }
        entry.set_some("max_connections", limit);
        entry.extend(probe);
        pool.backends.push(entry.into());
    }
    let backend = Backend {
        server: proxy.timeout("timeout server"),
        server_fin: proxy.timeout("timeout server-fin"),
        tunnel: proxy.timeout("timeout tunnel"),
        is_transparent,
    };
    (pool, backend)
}

/// Lists the servers, each with the options of the `default-server` lines before it.
fn servers<'a>(config: &Config<'a>, proxy: &Proxy<'a>) -> Vec<Server<'a>> {
    let mut defaults = Options::default();
    let mut servers = Vec::new();
    for line in proxy.all("default-server, server, server-template") {
        let address_at = match &*line.name {
            "server" => 1,
            "server-template" => 2,
            _ => {
                defaults.read(line, 0, WITH_VALUE);
                continue;
            }
        };
        let mut own = defaults.clone();
        own.read(line, address_at + 1, WITH_VALUE);
        let mut options = Options::default();
        if own.flag("ssl").is_some() {
            for global in config.all_global("ssl-default-server-options") {
                options.read(global, 0, WITH_VALUE);
            }
        }
        options.append(own);
        match line.args.get(address_at) {
            Some(address) => servers.push(Server {
                line,
                address,
                is_backup: options.flag("backup").is_some(),
                options,
            }),
            None => line.left_out("it has no address"),
        }
    }
    servers
}

fn address(config: &Config<'_>, server: &Server<'_>, pool: &mut Pool) -> Option<Value> {
    let (line, template) = (server.line, server.address.as_template());
    let (family, text) = template.split_once('@').unwrap_or(("", &template));
    if is_listed(family, "unix,") && text.starts_with('/') {
        let root = config.global("chroot").and_then(|it| it.args.first());
        let root = root.map(Word::as_template).unwrap_or_default();
        let root = root.trim_end_matches('/');
        pool.has_unix_socket = true;
        return Some(Value::template(&format!("unix:{root}{text}")));
    }
    if !is_listed(family, "ipv4, ipv6, tcp, tcp4, tcp6,") {
        line.left_out("a backend is a TCP address, or a Unix socket with an absolute path");
        return None;
    }
    if line.name == "server-template" {
        line.approximated("every address of the name is a backend, however many there are");
    }
    let (host, port) = split_address(text);
    let text = match port {
        _ if host.starts_with('_') && host.contains("._") => format!("srv://{host}"),
        "" | "0" => bracketed(host),
        _ if port.starts_with(['+', '-']) => {
            line.left_out("a backend has its own port or the client's, with no offset");
            return None;
        }
        _ => format!("{}:{port}", bracketed(host)),
    };
    if server.address.template.is_some() {
        return Some(Value::template(&text));
    }
    let target = plan::target(&text, line)?;
    pool.addresses.extend(target.socket_address());
    Some(Value::text(target))
}

fn weight(server: &Server<'_>, goes_by_order: bool) -> Option<Value> {
    if server.is_disabled() {
        let how = "`disabled` is a weight of 0, which `ringway weight` can raise";
        server.line.approximated(how);
        return Some(0.into());
    }
    let weight = server
        .options
        .last("weight")
        .filter(|it| **it.word != *"1" && (!goes_by_order || **it.word == *"0"))?;
    weight.line.number_value(weight.word, 0..=256)
}

fn balance(proxy: &Proxy<'_>, keys: &mut Keys) {
    let Some(line) = proxy.last("balance") else {
        return;
    };
    let algorithm = line.arg(0).split('(').next().unwrap_or_default();
    let balance = match (algorithm, line.arg(1)) {
        ("" | "roundrobin" | "static-rr", _) => return,
        ("leastconn", _) => "least_connections",
        ("first", _) => "first",
        ("source", _) | ("hash", "src") => {
            line.approximated("the hash function differs, so clients change backends once");
            proxy.all("hash-type");
            "client_ip"
        }
        ("random", _) => {
            line.approximated("the least loaded of all backends is chosen, not of a few");
            "least_connections"
        }
        ("uri" | "url_param" | "hdr", _) => {
            return line.not_needed("in TCP mode, HAProxy uses round robin in its place");
        }
        _ => return line.left_out("Ringway cannot hash on that, so round robin is used"),
    };
    keys.set_in(proxy.scope_of(line), "balance", balance);
}

fn stick(config: &Config<'_>, proxy: &Proxy<'_>, keys: &mut Keys) {
    let lines = proxy.all("stick *");
    let Some(first) = lines.first() else { return };
    let has = |name: &str| lines.iter().any(|line| line.name == name);
    let is_whole = has("stick on") || has("stick match") && has("stick store-request");
    let is_plain = |line: &&Directive| {
        line.args == first.args
            && (line.args.len() == 1 || line.args.len() == 3 && line.arg(1) == "table")
    };
    let owner = Some(first.arg(2)).filter(|name| !name.is_empty());
    let mut owners = config.proxies.iter();
    let owner = owner.map_or(Some(proxy), |name| owners.find(|it| it.name() == name));
    let table = owner.and_then(|owner| owner.section.last("stick-table"));
    let table = table.filter(|_| is_whole && lines.iter().all(is_plain));
    let setting = |name: &str| {
        let mut args = table?.args.iter().skip_while(|word| ***word != *name);
        args.nth(1)
    };
    match (table, first.arg(0)) {
        (Some(table), "src") => {
            if first.args.len() > 1 || setting("peers").is_some() {
                first.approximated("each pool remembers its own clients, on this host alone");
            }
            let expiry = setting("expire").and_then(|word| words::time(table, Some(word)));
            if expiry.is_none() {
                table.approximated("a client is forgotten after 30 days");
            }
            keys.set("sticky", expiry.unwrap_or(MAX_DURATION));
        }
        // With a key that all clients share, they stay on a server until it fails.
        (Some(_), key) if is_listed(key, "dst, dst_port, be_id, fe_id, int(*, always_true") => {
            first.approximated("all clients stay on one backend until it fails");
            keys.set("balance", "first");
            keys.set("failback", false);
        }
        _ => {
            for line in lines {
                line.left_out("`sticky` goes by the client's address, with no condition");
            }
        }
    }
}

/// Sets the keys that say when another backend is used.
fn failover(proxy: &Proxy<'_>, servers: &[Server<'_>], keys: &mut Keys) {
    let backups = servers.iter().filter(|it| it.is_backup).count();
    let line = proxy.last("retries");
    let retries = line.and_then(|line| line.number(line.arg(0), 0..=u32::MAX));
    let redispatch = proxy.option("option redispatch");
    match redispatch.filter(|option| option.arg(0) != "0") {
        Some(option) => {
            option.approximated("each retry goes to another backend, with no pause");
            let mut retries = retries.unwrap_or(3).min(100);
            // HAProxy uses no backup until the checks have taken all other servers down.
            if backups > 0 {
                retries = retries.min((servers.len() - backups).saturating_sub(1) as u32);
            }
            keys.set_in(proxy.scope_of(line.unwrap_or(option)), "retries", retries);
        }
        None => {
            if retries != Some(0) {
                line.unwrap_or(proxy.layers[0]).approximated(
                    "without `option redispatch`, HAProxy retries the same server, and Ringway \
                     does not retry; raise `retries` to try others",
                );
            }
            keys.set_in(Scope::Implied, "retries", 0);
        }
    }
    if proxy.option("option allbackups").is_none() && backups > 1 {
        keys.set("backups", "first");
    }
    let observe = Server::shared(servers.iter(), "observe");
    match observe.filter(|it| **it.word != *"none") {
        Some(observe) => {
            let how = "`observe`: a backend that fails clients is ejected for 10 s";
            observe.line.approximated(how);
            let limit = Server::shared(servers.iter(), "error-limit");
            let limit = limit.and_then(|it| it.line.number(it.word, 1..=1_000_000));
            let mut passive = Keys::default();
            passive.set("fall", limit.unwrap_or(10));
            keys.set("passive_health", passive);
        }
        None => keys.set_in(Scope::Implied, "passive_health", "off"),
    }
    if let Some(slow_start) = Server::shared(servers.iter(), "slowstart")
        && let Some(time) = slow_start.time()
    {
        keys.set_in(proxy.scope_of(slow_start.line), "slow_start", time);
    }
}

/// Returns each server's `max_connections`, and sets the keys of the queue.
fn limits(proxy: &Proxy<'_>, servers: &[Server<'_>], keys: &mut Keys) -> Vec<Option<Value>> {
    let has_choice = servers.len() > 1;
    let is_hashed = keys
        .get("balance")
        .is_some_and(|it| it.value == "client_ip".into());
    let limit = |server: &Server<'_>| {
        let limit = server.limit("maxconn")?;
        if has_choice && keys.has("failback") {
            limit.line.left_out(
                "`maxconn`: at the limit, clients would go to a second backend; set the listener's \
                 `max_connections`",
            );
            return None;
        } else if has_choice && (is_hashed || keys.has("sticky")) {
            let how =
                "`maxconn`: a client whose backend is full goes to another, and does not wait";
            limit.line.approximated(how);
        }
        limit.line.number_value(limit.word, LIMIT)
    };
    let limits = Vec::from_iter(servers.iter().map(limit));
    if limits.iter().all(Option::is_none) {
        return limits;
    }
    match proxy
        .timeout("timeout queue")
        .or(proxy.timeout("timeout connect"))
    {
        Some((time, scope)) => keys.set_in(scope, "queue_timeout", time),
        None => proxy.layers[0].approximated(
            "without `timeout queue`, a client waits for good in HAProxy, and 5 s in Ringway",
        ),
    }
    for limit in servers.iter().filter_map(|it| it.limit("maxqueue")) {
        let how = "`maxqueue`: clients wait in the pool's one queue, which `max_queue` can bound";
        limit.word.take();
        limit.line.approximated(how);
    }
    limits
}

/// Returns the keys that say how the servers are connected to, and whether that is with the client's
/// address. A pool has one way for all.
fn connection_keys(
    config: &Config<'_>,
    proxy: &Proxy<'_>,
    servers: &[Server<'_>],
) -> Result<(Keys, bool), Refused> {
    let mut common = None;
    for server in servers {
        let mut keys = Keys::default();
        if let Some((header, version)) = server.proxy_header() {
            keys.set_in(proxy.scope_of(header.line), "send_proxy", version);
        }
        if server.options.flag("ssl").is_some() {
            keys.set("tls", encryption(config, server));
        }
        let is_transparent = source(proxy, server, &mut keys)?;
        let values = |keys: &Keys| Value::from(keys.clone());
        let (first, is_first_transparent) = common.get_or_insert((keys.clone(), is_transparent));
        if values(first) != values(&keys) || *is_first_transparent != is_transparent {
            return Err(server.line.refuse(
                "its PROXY header, TLS or source address differs from the first server's, and a \
                 pool has one of each",
            ));
        }
    }
    Ok(common.unwrap_or_default())
}

/// Sets `source_address`, and returns whether the server is to see the client's address.
fn source(proxy: &Proxy<'_>, server: &Server<'_>, keys: &mut Keys) -> Result<bool, Refused> {
    let (line, address, usesrc) = match (server.options.last("source"), proxy.last("source")) {
        (Some(own), _) => {
            let usesrc = server.options.last("usesrc").map_or("", |it| it.word);
            (own.line, own.word, usesrc)
        }
        (None, Some(line)) if line.args.len() == 1 => (line, &line.args[0], ""),
        (None, Some(line)) if line.args.len() == 3 && line.arg(1) == "usesrc" => {
            (line, &line.args[0], line.arg(2))
        }
        (None, Some(line)) => return Err(line.refuse("`source_address` takes only an address")),
        (None, None) => return Ok(false),
    };
    if is_listed(usesrc, "client, clientip") {
        line.approximated("mode = \"transparent\" adds its own nftables rules and routes");
        return Ok(true);
    }
    let (host, ports) = split_address(address);
    match bare_ip(host).filter(|_| usesrc.is_empty()) {
        Some(ip) if ip.is_unspecified() => {}
        Some(ip) => keys.set("source_address", Value::text(ip)),
        None => return Err(line.refuse("`source_address` takes only an address")),
    }
    if !is_listed(ports, "0,") {
        line.approximated("the kernel chooses the source port");
    }
    Ok(false)
}

fn encryption(config: &Config<'_>, server: &Server<'_>) -> Value {
    let (line, options) = (server.line, &server.options);
    let mut tls = Keys::default();
    let is_verified = check::trust(config, server, &mut tls);
    let sni = options.last("sni").and_then(|sni| {
        let name = sni
            .word
            .strip_prefix("str(")
            .and_then(|it| it.strip_suffix(')'));
        if name.is_none() {
            let reason = format!("`sni {}`: `server_name` is one fixed name", quote(sni.word));
            sni.line.left_out(reason);
        }
        name
    });
    let verifyhost = options.flag("verifyhost").map(|it| &**it.word);
    match sni.or(verifyhost) {
        Some(name) => tls::server_name(line, name, &mut tls),
        None if is_verified => line.approximated(
            "the certificate must also have the backend's name or address, or a `server_name`",
        ),
        None => {}
    }
    if let Some(crt) = options.last("crt") {
        tls.set("cert", crt.line.path(&config.based("crt-base", crt.word)));
    }
    tls_choices(config, "server", options, &mut tls);
    tls.or(true)
}

/// Sets the versions and ciphers of a `bind` or a `server`, which `side` names.
pub(super) fn tls_choices(config: &Config<'_>, side: &str, options: &Options<'_>, keys: &mut Keys) {
    let least = options.last("ssl-min-ver");
    if let Some(least) = least.filter(|it| !is_listed(it.word, "TLSv1.2, TLSv1.3")) {
        least.line.approximated(tls::NO_OLD_VERSIONS);
    }
    let is_only_13 = least.is_some_and(|it| **it.word == *"TLSv1.3")
        || options.last("force-tlsv13, no-tlsv12").is_some();
    keys.set_some("min_version", is_only_13.then_some("1.3"));
    let list = |name: &str| {
        let global = config.global(&format!("ssl-default-{side}-{name}"));
        let own = options.last(name).map(|it| (it.line, &**it.word));
        own.or(global.map(|line| (line, line.arg(0))))
    };
    tls::ciphers(list("ciphers"), list("ciphersuites"), keys);
}
