//! Turns a `frontend`, or the front half of a `listen`, into listeners.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use ringway_config::text::quote;

use super::backend::{self, Backend};
use super::policy::{self, Destination, Entrance, Policy};
use super::proxy::{Config, Options, Proxy};
use super::words::{self, bracketed, split_address};
use crate::directive::{Directive, LIMIT, Word};
use crate::names::Routes;
use crate::plan::{Address, Listener, Plan, unknown_option};
use crate::report::{Class, Reasons, Refused, is_listed, reason_for};
use crate::source::Reader;
use crate::value::{Keys, Scope, Value};

const WITH_VALUE: &str = "crt, crt-list, default-crt, ca-file, ca-verify-file, crl-file, verify, \
    alpn, npn, ciphers, ciphersuites, curves, ecdhe, sigalgs, client-sigalgs, ssl-min-ver, \
    ssl-max-ver, ca-ignore-err, crt-ignore-err, ca-sign-file, ca-sign-pass, tls-ticket-keys, \
    maxconn, backlog, name, id, guid-prefix, label, interface, namespace, mss, nice, process, \
    thread, shards, tcp-ut, proto, mode, user, group, uid, gid, accept-netscaler-cip, nbconn";

const TRANSLATED: &str = "ssl, crt, ca-file, ca-verify-file, verify, alpn, ciphers, ciphersuites, \
    ssl-min-ver, force-tlsv13, no-tlsv12, accept-proxy, v4v6, v6only, maxconn";

const OTHER_OPTIONS: &Reasons = &[
    (
        "name, id, guid-prefix, label, backlog, nice, process, thread, shards, tfo, defer-accept, \
         mode, user, group, uid, gid, no-sslv3, no-tlsv10, no-tlsv11, no-tls-tickets, \
         tls-ticket-keys, prefer-client-ciphers, no-ca-names, allow-0rtt, npn",
        Class::NotNeeded,
        "is a label, tuning, or how Ringway works anyway",
    ),
    (
        "transparent",
        Class::Approximated,
        "Ringway binds an address that the host lacks, and takes no traffic from TPROXY rules",
    ),
    (
        "curves, ecdhe, sigalgs, client-sigalgs, ssl-max-ver, force-tlsv12, no-tlsv13",
        Class::Approximated,
        "Ringway makes its own choice, with TLS 1.2 and 1.3",
    ),
    (
        "mss, tcp-ut, ca-ignore-err, crt-ignore-err, force-sslv3, force-tlsv10, force-tlsv11",
        Class::LeftOut,
        "has no counterpart here",
    ),
];

pub(super) fn has_address(proxy: &Proxy<'_>) -> bool {
    proxy.section.name != "backend" && !bind_lines(proxy).is_empty()
}

/// Lists the `bind` lines, each with the index of its addresses among its arguments. Before 1.6, a
/// section's first line could have an address too.
fn bind_lines<'a>(proxy: &Proxy<'a>) -> Vec<(&'a Directive, usize)> {
    let header = proxy.section.arg(1).contains(':');
    let binds = proxy.section.all("bind").into_iter().map(|line| (line, 0));
    let header = header.then_some((proxy.section, 1));
    header.into_iter().chain(binds).collect()
}

/// Reserves the addresses of a section that is not imported.
pub(super) fn reserve(proxy: &Proxy<'_>, plan: &mut Plan) {
    for (line, at) in bind_lines(proxy) {
        let addresses = line.arg(at).split(',');
        for address in addresses.filter_map(|text| in_our_form(text, false)) {
            plan.reserve(address, line);
        }
    }
}

/// Adds a listener for each set of `bind` addresses that are served alike.
pub(super) fn import<'a>(
    config: &Config<'a>,
    proxy: &Proxy<'a>,
    reader: &mut Reader<'_>,
    plan: &mut Plan,
) {
    let policy = Policy::read(config, proxy, reader);
    let tests_port = policy.as_ref().is_ok_and(Policy::tests_port);
    let mut outcomes = HashMap::new();
    let mut backends: HashMap<Destination, (usize, Backend)> = HashMap::new();
    let mut import_backend = |to: &Destination, plan: &mut Plan| {
        let entry = backends.entry(to.clone()).or_insert_with(|| {
            let proxy = &config.proxies[to.backend];
            let (pool, backend) = backend::import(config, proxy, to.server.as_deref());
            (plan.add_pool(pool), backend)
        });
        entry.clone()
    };
    let whole = |backend| Destination {
        backend,
        server: None,
    };
    let with_servers = |&index: &usize| config.proxies[index].has_servers();
    let new = |listen, routes, keys, refused| Listener {
        name: proxy.name().to_owned(),
        place: proxy.section.place.clone(),
        subject: format!("{} {}", proxy.section.name, proxy.name()),
        listen,
        routes,
        keys,
        refused,
    };

    let mut listeners: Vec<Listener> = Vec::new();
    let mut apart = Vec::new();
    for (line, at) in bind_lines(proxy) {
        let mut options = Options::default();
        for defaults in config.all_global("ssl-default-bind-options") {
            if line.args.iter().any(|word| **word == *"ssl") {
                options.read(defaults, 0, WITH_VALUE);
            }
        }
        options.read(line, at + 1, WITH_VALUE);
        let mut own_keys = Keys::default();
        let own_refusal = bind_keys(config, line, &options, reader, &mut own_keys).err();
        // A `bind` line's `maxconn` is for each of its sockets.
        let has_own_limit = own_keys.has("max_connections");
        for address in addresses(line, at, &options, plan) {
            if has_own_limit && address.port().is_none() {
                line.approximated("`maxconn`: the ports of a range share the limit");
            }
            let entrance = Entrance {
                port: address.port().filter(|_| tests_port),
                terminates_tls: options.flag("ssl").is_some(),
                accepts_proxy: options.flag("accept-proxy").is_some(),
            };
            let outcome = outcomes
                .entry(entrance)
                .or_insert_with(|| policy.as_ref().map_err(Refused::clone)?.at(entrance));
            let refused = own_refusal.clone().or(outcome.clone().err());
            let (routes, mut keys) = outcome.clone().unwrap_or_else(|_| {
                let default = policy::default_backend(config, proxy);
                let is_tcp = |&index: &usize| config.proxies[index].mode() == "tcp";
                let default = default.filter(with_servers).filter(is_tcp);
                (Routes::to(default.map(whole)), Keys::default())
            });
            let mut served_by = Vec::new();
            let routes = routes.map(|to| {
                let (pool, backend) = import_backend(to, plan);
                served_by.push(backend);
                pool
            });
            keys.extend(own_keys.clone());
            let shared = shared_keys(config, proxy, &served_by, routes.waits(), &mut keys);
            let refused = refused.or(shared.err());
            let is_alike = |it: &&mut Listener| {
                it.routes == routes && it.keys == keys && it.refused == refused
            };
            match listeners.iter_mut().find(is_alike) {
                _ if has_own_limit => apart.push(new(vec![address], routes, keys, refused)),
                Some(listener) => listener.listen.push(address),
                None => listeners.push(new(vec![address], routes, keys, refused)),
            }
        }
    }
    listeners.append(&mut apart);
    if listeners.is_empty() {
        listeners.push(new(Vec::new(), Routes::to(None), Keys::default(), None));
    }
    // The pools of a listener that is commented out are there for whoever completes it.
    if listeners.iter().any(|listener| listener.refused.is_some()) {
        let named = policy::named_backends(config, proxy).into_iter();
        for index in named.filter(with_servers) {
            if config.proxies[index].mode() == "tcp" {
                import_backend(&whole(index), plan);
            }
        }
    }
    let is_limit = |it: &Directive| is_listed(&it.name, "maxconn, rate-limit");
    if listeners.len() > 1 && proxy.directives().any(is_limit) {
        let how = "its addresses need several listeners, and each has the whole limit";
        proxy.section.approximated(how);
    }
    plan.listeners.extend(listeners);
}

fn addresses(line: &Directive, at: usize, options: &Options<'_>, plan: &mut Plan) -> Vec<Address> {
    let Some(word) = line.args.get(at) else {
        line.left_out("it has no address");
        return Vec::new();
    };
    let is_v6_only = options.flag("v6only").is_some() && options.flag("v4v6").is_none();
    let address = |(text, present): (&str, &str)| {
        let Some(text) = in_our_form(text, is_v6_only) else {
            line.left_out("Ringway listens on TCP and UDP addresses only");
            return None;
        };
        if word.template.is_none() || !text.contains("${") {
            return plan.address(text, line);
        }
        if text.ends_with(':') {
            line.approximated("the variable's value must be an IP address and a port");
        }
        Some(Address::Template {
            text: text.trim_end_matches(':').to_owned(),
            present: in_our_form(present, is_v6_only).unwrap_or_default(),
        })
    };
    let template = word.as_template();
    let present = word.split(',').chain(std::iter::repeat(""));
    template
        .split(',')
        .zip(present)
        .filter_map(address)
        .collect()
}

/// Rewrites a TCP address of a `bind`. Any other gives `None`.
fn in_our_form(text: &str, is_v6_only: bool) -> Option<String> {
    let (family, text) = text.split_once('@').unwrap_or(("", text));
    if !is_listed(family, "ipv4, ipv6, tcp, tcp4, tcp6,") || text.starts_with('/') {
        return None;
    }
    let (host, ports) = split_address(text);
    let host = match host {
        "" | "*" if !family.ends_with('6') => "0.0.0.0".to_owned(),
        "" | "*" | "::" | "[::]" if is_v6_only => "[::]".to_owned(),
        "" | "*" | "::" | "[::]" => String::new(),
        "localhost" => "127.0.0.1".to_owned(),
        _ => bracketed(host),
    };
    Some(format!("tcp://{host}:{ports}"))
}

/// Sets the keys that come from a `bind` line's options.
fn bind_keys(
    config: &Config<'_>,
    line: &Directive,
    options: &Options<'_>,
    reader: &Reader<'_>,
    keys: &mut Keys,
) -> Result<(), Refused> {
    let mut result = Ok(());
    for option in options.iter().filter(|it| !is_listed(it.name, TRANSLATED)) {
        option.word.take();
        match reason_for(option.name, OTHER_OPTIONS) {
            Some((class, reason)) => option
                .line
                .note(class, format!("`{}`: {reason}", option.name)),
            // Any other option may narrow who is served, as `interface` and `crl-file` do.
            None => result = Err(option.line.refuse(unknown_option(option.name))),
        }
    }
    if let Some(limit) = options.last("maxconn").filter(|it| **it.word != *"0") {
        keys.set_some("max_connections", line.number_value(limit.word, LIMIT));
    }
    if options.flag("ssl").is_some() {
        keys.set("tls", certificates(config, line, options, reader)?);
    }
    result
}

fn certificates(
    config: &Config<'_>,
    line: &Directive,
    options: &Options<'_>,
    reader: &Reader<'_>,
) -> Result<Value, Refused> {
    let mut shared = Keys::default();
    if let Some(alpn) = options.last("alpn") {
        let protocols = alpn.word.split(',').filter(|it| !it.is_empty());
        shared.set("alpn", Value::List(protocols.map(Value::from).collect()));
    }
    let verify = options.last("verify");
    if verify.is_some_and(|it| words::has_unset(it.word, reader.host)) {
        return Err(line.refuse("`verify`: set its variable for the import, as HAProxy has it"));
    }
    let verify = verify.map_or("none", |it| it.word);
    match (
        verify,
        options.last("ca-file"),
        options.last("ca-verify-file"),
    ) {
        ("none", ..) => {}
        ("required" | "optional", Some(ca), None) if !ca.word.starts_with('@') => {
            shared.set("client_ca", line.path(&config.based("ca-base", ca.word)));
            shared.set_some("client_auth", (verify == "optional").then_some(verify));
        }
        _ => return Err(line.refuse("`client_ca` takes the CAs of `verify` as one file")),
    }
    backend::tls_choices(config, "bind", options, &mut shared);

    let mut tables = Vec::new();
    for crt in options.iter().filter(|it| it.name == "crt") {
        let path = config.based("crt-base", crt.word);
        if path.starts_with('@') {
            return Err(line.refuse("its certificate is in a `crt-store`; name the file"));
        }
        let folder = config.folder.join(&*path);
        let mut files = Vec::new();
        for file in reader.matching(&folder, "*") {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            let extension = name.rsplit('.').next().unwrap_or_default();
            if !is_listed(extension, "key, issuer, ocsp, sctl") {
                files.push(Word::from(
                    &*Path::new(&*path).join(&*name).to_string_lossy(),
                ));
            }
        }
        if !files.is_empty() {
            line.approximated(format!("the files now in {} are listed", quote(&path)));
        } else if path.ends_with('/') {
            let path = quote(&path);
            return Err(line.refuse(format!("`tls` names each file, and {path} has none here")));
        } else {
            files.push(path);
        }
        for file in files {
            let mut table = Keys::default();
            table.set("cert", line.path(&file));
            let key = Word::from(".key").with_prefix(&file);
            let has_key = reader.exists(&config.folder.join(&*key));
            table.set_some("key", has_key.then(|| key.value()));
            table.extend(shared.clone());
            tables.push(table.into());
        }
    }
    if tables.is_empty() {
        return Err(line.refuse("`tls` needs a certificate that `crt` names"));
    }
    Ok(Value::one_or_list(tables))
}

/// Sets the keys that come from the section's own lines, and from the backends that it uses.
fn shared_keys(
    config: &Config<'_>,
    proxy: &Proxy<'_>,
    backends: &[Backend],
    waits: bool,
    keys: &mut Keys,
) -> Result<(), Refused> {
    let limit = proxy.last("maxconn").filter(|it| it.arg(0) != "0");
    if let Some((line, word)) = limit.and_then(|line| Some((line, line.args.first()?))) {
        if keys.has("max_connections") {
            line.approximated("a `bind` with its own `maxconn` has just that limit");
        } else if let Some(limit) = line.number_value(word, LIMIT) {
            keys.set_in(proxy.scope_of(line), "max_connections", limit);
        }
    }
    // At either limit, HAProxy leaves clients in the backlog.
    let total = config.global("maxconn").map(|_| Scope::Implied);
    if let Some(scope) = keys.get("max_connections").map(|it| it.scope).or(total) {
        keys.set_in(scope, "on_limit", "wait");
    }
    if let Some(line) = proxy.last("rate-limit").filter(|it| it.arg(1) != "0")
        && let Some(rate) = line.number(line.arg(1), LIMIT)
    {
        line.approximated("a client over the rate is reset, and does not wait");
        keys.set_in(
            proxy.scope_of(line),
            "rate_limit",
            Value::text(format!("{rate}/s")),
        );
    }

    // Either side's timeout ends a connection that is quiet both ways.
    let client = proxy.timeout("timeout client");
    let idle = |it: &Backend| it.tunnel.or(shorter(client, it.server));
    let idle = longest(proxy, backends.iter().map(idle));
    let client_fin = proxy.timeout("timeout client-fin");
    let fin = backends.iter().map(|it| shorter(client_fin, it.server_fin));
    let is_over_default = |&(time, _): &Timeout| time > Duration::from_mins(5);
    let half_close = longest(proxy, fin).or(idle.filter(is_over_default));
    for (key, timeout) in [("idle_timeout", idle), ("half_close_timeout", half_close)] {
        if let Some((time, scope)) = timeout {
            keys.set_in(scope, key, time);
        }
    }

    let inspecting = policy::named_backends(config, proxy).into_iter();
    let inspecting = inspecting.map(|it| &config.proxies[it]).chain([proxy]);
    let delays = Vec::from_iter(inspecting.flat_map(|it| it.all("tcp-request inspect-delay")));
    // A listener that terminates TLS has the name from its own handshake.
    let waits = waits && !keys.has("tls");
    if waits && delays.is_empty() {
        let how = "Ringway waits 5 s for the hello, and HAProxy without `inspect-delay` not at all";
        proxy.section.approximated(how);
    }
    for line in &delays {
        if waits {
            line.approximated("a client whose hello is unfinished after this time is refused");
        } else {
            line.not_needed("no imported rule waits for a client's first bytes");
        }
    }
    let delay = delays
        .last()
        .and_then(|it| words::time(it, it.args.first()));
    let handshake = keys.has("tls").then(|| proxy.timeout("timeout client-hs"));
    let handshake = handshake.flatten().map(|(time, _)| time);
    let handshake = handshake.or(delay.filter(|_| waits));
    keys.set_some(
        "handshake_timeout",
        handshake.filter(|it| it.as_millis() != 5000),
    );

    match backends.iter().filter(|it| it.is_transparent).count() {
        0 => {}
        all if all == backends.len() => keys.set("mode", "transparent"),
        _ => {
            return Err(proxy
                .section
                .refuse("only some of its backends have `usesrc`"));
        }
    }
    Ok(())
}

type Timeout = (Duration, Scope);

fn shorter(a: Option<Timeout>, b: Option<Timeout>) -> Option<Timeout> {
    a.into_iter().chain(b).min_by_key(|(time, _)| *time)
}

/// Chooses among the timeouts that a listener's backends give it. `None` is the longest.
fn longest(proxy: &Proxy<'_>, each: impl Iterator<Item = Option<Timeout>>) -> Option<Timeout> {
    let each = Vec::from_iter(each);
    let time = |timeout: &Option<Timeout>| timeout.map_or(Duration::MAX, |(time, _)| time);
    if each.iter().any(|it| time(it) != time(&each[0])) {
        let how = "its backends' timeouts differ, and the listener has the longest";
        proxy.section.approximated(how);
    }
    each.into_iter().max_by_key(time).flatten()
}
