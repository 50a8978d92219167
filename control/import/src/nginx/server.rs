//! Turns a `server` block into listeners.

use std::collections::HashMap;
use std::time::Duration;

use ringway_config::text::{quote, split_port};

use super::routing::{self, Entrance};
use super::stream::Server;
use super::upstream;
use crate::directive::{Directive, LIMIT};
use crate::names::Routes;
use crate::networks::{self, Networks};
use crate::plan::{Address, Listener, Plan, unknown_option};
use crate::report::{Refused, is_listed};
use crate::value::{Keys, Scope, Value};

/// The addresses of a server that are served alike.
struct Group {
    listen: Vec<Address>,
    routes: Result<Routes<String>, Refused>,
    terminates_tls: bool,
    accepts_proxy: bool,
    /// Whether it is for UDP alone, if that must be apart from TCP.
    is_udp_apart: bool,
    /// Whether the rules for IPv6 judge its IPv4 clients too, by their mapped addresses.
    maps_ipv4: bool,
}

pub(super) fn import(server: Server<'_>, plan: &mut Plan) {
    let block = server.block.take();
    let Some(pass) = block.last("proxy_pass") else {
        let reason = "it has no `proxy_pass`, and Ringway only passes clients on";
        reserve(block, plan);
        return block.take_whole().left_out(reason);
    };
    for group in groups(server, pass, plan) {
        let has_tcp = group.listen.iter().any(|address| !address.is_udp());
        let destinations = group.routes.clone().unwrap_or(Routes::to(None));
        let mut pools = HashMap::new();
        let routes = destinations.map(|to| {
            let add = || {
                let mut pool = upstream::pool(server, pass, to, has_tcp);
                if destinations.waits() {
                    pool.name.get_or_insert_with(|| to.replace(['[', ']'], ""));
                }
                plan.add_pool(pool)
            };
            *pools.entry(to.clone()).or_insert_with(add)
        });
        let mut keys = Keys::default();
        let refusals = [
            group.routes.clone().map(drop),
            guards(server),
            termination(server, &group, &mut keys),
            access(server, &group, &mut keys),
            limits(server, &group, &mut keys),
            proxy_protocol(server, &group, &mut keys),
        ];
        timeouts(server, &group, routes.waits(), &mut keys);
        keys.set_some(
            "mode",
            upstream::is_transparent(server).then_some("transparent"),
        );

        let only_pool = routes.fallback.filter(|_| !routes.waits());
        let name = only_pool.and_then(|pool| plan.pools[pool].name.clone());
        let protocol = if has_tcp { "tcp" } else { "udp" };
        let port = group.listen.first().and_then(Address::port);
        let by_port = port.map_or(protocol.to_owned(), |port| format!("{protocol}-{port}"));
        plan.listeners.push(Listener {
            name: name.unwrap_or(by_port),
            place: block.place.clone(),
            subject: "server".to_owned(),
            listen: group.listen,
            routes,
            keys,
            refused: refusals.into_iter().find_map(Result::err),
        });
    }
}

/// Reserves the addresses of a server that is not imported.
pub(super) fn reserve(block: &Directive, plan: &mut Plan) {
    for line in block.all("listen") {
        if let Some(address) = in_our_form(line) {
            plan.reserve(address, line);
        }
    }
}

fn groups(server: Server<'_>, pass: &Directive, plan: &mut Plan) -> Vec<Group> {
    let rules = server.all(&["allow", "deny"]);
    let has_only_v6_rules = !rules.is_empty() && rules.iter().all(|it| it.arg(0).contains(':'));
    let differs_by_protocol = server.is_on("proxy_protocol") || server.is_on("proxy_ssl");
    let mut groups: Vec<Group> = Vec::new();
    for line in server.block.all("listen") {
        let has = |option: &str| has_option(line, option);
        let text = in_our_form(line);
        if text.is_none() {
            line.left_out("Ringway listens on TCP and UDP addresses only");
        }
        let address = text.and_then(|text| plan.address(text, line));
        let entrance = Entrance {
            port: address.as_ref().and_then(Address::port),
            is_udp: has("udp"),
            terminates_tls: has("ssl"),
        };
        let mut routes = routing::routes(server, pass, entrance);
        for option in line.args.iter().skip(1) {
            let name = option.split('=').next().unwrap_or_default();
            if is_listed(name, "so_keepalive") {
                line.approximated("keepalive probes start after 60 s, or as `keepalive` says");
            } else if is_listed(
                name,
                "backlog, rcvbuf, sndbuf, bind, reuseport, fastopen, deferred",
            ) || is_listed(name, "default_server, setfib, accept_filter")
            {
                line.not_needed(format!("`{name}` is tuning"));
            } else if !is_listed(name, "udp, ssl, proxy_protocol, ipv6only") {
                routes = Err(line.refuse(unknown_option(name)));
            }
        }
        let new = Group {
            listen: Vec::from_iter(address),
            routes,
            terminates_tls: has("ssl"),
            accepts_proxy: has("proxy_protocol"),
            is_udp_apart: has("udp") && differs_by_protocol,
            maps_ipv4: has("ipv6only=off") && has_only_v6_rules,
        };
        let flags = |it: &Group| {
            (
                it.terminates_tls,
                it.accepts_proxy,
                it.is_udp_apart,
                it.maps_ipv4,
            )
        };
        let is_alike = |it: &&mut Group| flags(it) == flags(&new) && it.routes == new.routes;
        match groups.iter_mut().find(is_alike) {
            Some(group) => group.listen.extend(new.listen),
            None => groups.push(new),
        }
    }
    if groups.is_empty() {
        server.block.take_whole().left_out("it has no `listen`");
    }
    groups
}

fn has_option(listen: &Directive, options: &str) -> bool {
    listen.args.iter().skip(1).any(|it| is_listed(it, options))
}

/// Rewrites the address of a `listen`. A Unix socket gives `None`.
fn in_our_form(line: &Directive) -> Option<String> {
    let (host, ports) = match split_port(line.arg(0)) {
        (ports, None) => ("*", ports),
        (host, Some(ports)) => (host, ports),
    };
    let host = match host {
        "*" => "0.0.0.0",
        "[::]" if has_option(line, "ipv6only=off") => "",
        "localhost" => "127.0.0.1",
        "unix" => return None,
        _ => host,
    };
    let is_udp = has_option(line, "udp, quic");
    let protocol = if is_udp { "udp" } else { "tcp" };
    Some(format!("{protocol}://{host}:{ports}"))
}

fn guards(server: Server<'_>) -> Result<(), Refused> {
    let includes = server.block.all("include");
    includes.into_iter().try_for_each(Directive::refusal)?;
    let refuse =
        |it: &Directive| it.refuse("it decides who is served, and Ringway cannot follow it");
    let refusals = Vec::from_iter(server.guards().map(refuse));
    refusals.into_iter().next().map_or(Ok(()), Err)
}

fn termination(server: Server<'_>, group: &Group, keys: &mut Keys) -> Result<(), Refused> {
    if !group.terminates_tls {
        return Ok(());
    }
    let mut shared = Keys::default();
    if let Some(alpn) = server.last("ssl_alpn") {
        shared.set(
            "alpn",
            Value::List(alpn.args.iter().map(|it| it.value()).collect()),
        );
    }
    if let Some(verify) = server
        .last("ssl_verify_client")
        .filter(|it| it.arg(0) != "off")
    {
        let is_on = |it: &&Directive| it.arg(0) != "off";
        if let Some(line) = server
            .all(&["ssl_crl"])
            .into_iter()
            .chain(server.last("ssl_ocsp"))
            .find(is_on)
        {
            return Err(line.refuse("Ringway does not check revocation"));
        }
        let ca = upstream::file(server, "ssl_client_certificate")?;
        let ca = ca.filter(|_| is_listed(verify.arg(0), "on, optional"));
        let refuse = || verify.refuse("`client_ca` checks against `ssl_client_certificate` alone");
        shared.set("client_ca", ca.ok_or_else(refuse)?);
        shared.set_some(
            "client_auth",
            (verify.arg(0) == "optional").then_some("optional"),
        );
        if let Some(line) = server.last("ssl_trusted_certificate") {
            line.left_out("`client_ca` is one file; add these CAs to it");
        }
        upstream::verify_depth(server, verify, "ssl_verify_depth")?;
    }
    upstream::tls_choices(server, "ssl", &mut shared);
    let mut private_keys = server.all(&["ssl_certificate_key"]).into_iter();
    let mut tables = Vec::new();
    for certificate in server.all(&["ssl_certificate"]) {
        let mut table = Keys::default();
        table.set("cert", upstream::path(certificate)?);
        table.set_some("key", private_keys.next().map(upstream::path).transpose()?);
        table.extend(shared.clone());
        tables.push(table.into());
    }
    if tables.is_empty() {
        return Err(server
            .block
            .refuse("it has `ssl`, and no `ssl_certificate`"));
    }
    keys.set("tls", Value::one_or_list(tables));
    Ok(())
}

/// Sets `allow` and `deny`. In nginx the first rule that matches decides, and no match lets in.
fn access(server: Server<'_>, group: &Group, keys: &mut Keys) -> Result<(), Refused> {
    let rules = server.all(&["allow", "deny"]);
    let mut written = Vec::new();
    let mut admitted = Networks::all();
    // From the last to the first, each run of rules overrules those after it.
    for run in rules.chunk_by(|a, b| a.name == b.name).rev() {
        let (start, mut has_all) = (written.len(), false);
        for rule in run {
            match (rule.arg(0), networks::parse(rule.arg(0))) {
                _ if rule.args.len() != 1 => return Err(rule.refuse("it takes one network")),
                (_, Some(network)) => {
                    written.push(network);
                    written.extend(networks::mapped(network).filter(|_| group.maps_ipv4));
                }
                ("all", _) => has_all = true,
                ("unix:", _) => rule.not_needed("no listener is a Unix socket"),
                (text, _) => return Err(rule.refuse(format!("{} is no network", quote(text)))),
            }
        }
        let matched = Networks::all_if(has_all).union(&written[start..].iter().copied().collect());
        admitted = match &*run[0].name {
            "allow" => admitted.union(&matched),
            _ => admitted.without(&matched),
        };
    }
    admitted.admit(&written, keys);
    Ok(())
}

fn limits(server: Server<'_>, group: &Group, keys: &mut Keys) -> Result<(), Refused> {
    for line in server.all(&["limit_conn"]) {
        if server.is_on("limit_conn_dry_run") {
            line.not_needed("it is a dry run");
            continue;
        }
        let prefix = format!("zone={}:", line.arg(0));
        let mut zones = server.stream.all("limit_conn_zone").iter();
        let zone = zones.find(|zone| zone.args.iter().any(|word| word.starts_with(&prefix)));
        let key = match zone.map(|zone| zone.take().arg(0)) {
            Some("$binary_remote_addr" | "$remote_addr") => "max_connections_per_client",
            Some("$server_port" | "$server_addr") => "max_connections",
            Some(constant) if !constant.contains('$') => "max_connections",
            _ => return Err(line.refuse("Ringway counts for each client, or for the listener")),
        };
        let limit = line.number(line.arg(1), LIMIT);
        if group.listen.iter().any(Address::is_udp) || limit.is_none() || keys.has(key) {
            return Err(line.refuse(format!("`{key}` is one limit, for TCP")));
        }
        line.approximated("connections are counted on this listener alone");
        keys.set_some(key, limit);
    }
    Ok(())
}

fn proxy_protocol(server: Server<'_>, group: &Group, keys: &mut Keys) -> Result<(), Refused> {
    if let Some(line) = server
        .last("proxy_protocol")
        .filter(|it| it.arg(0) != "off")
    {
        if group.is_udp_apart {
            return Err(line.refuse("for UDP, Ringway has only version 2: `send_proxy_udp`"));
        }
        let version = if line.arg(0) == "v2" { "v2" } else { "v1" };
        keys.set("send_proxy", version);
    }
    if !group.accepts_proxy {
        return Ok(());
    }
    let lines = server.all(&["set_real_ip_from"]);
    let mut peers = Vec::new();
    for line in lines.iter().filter(|line| line.arg(0) != "unix:") {
        let network = networks::parse(line.arg(0));
        peers.push(network.ok_or_else(|| line.refuse("`accept_proxy_from` takes networks"))?);
    }
    let mut peers = Networks::from_iter(peers);
    if peers.is_empty() {
        // nginx reads every header, and goes on judging the peer that sent it.
        if ["allow", "deny", "max_connections_per_client"]
            .iter()
            .any(|key| keys.has(key))
        {
            return Err(server.block.refuse(
                "without `set_real_ip_from`, its rules judge the peer that sends the PROXY header, \
                 and Ringway's the client named in it",
            ));
        }
        let how = "`proxy_protocol`: the address in the header is taken for the client's";
        server.block.approximated(how);
        peers = Networks::all();
    } else if peers != Networks::all() {
        lines[0].approximated("any other peer is served as a client that sends no PROXY header");
    }
    keys.set("accept_proxy_from", peers.value());
    Ok(())
}

fn timeouts(server: Server<'_>, group: &Group, waits: bool, keys: &mut Keys) {
    let (idle, scope) = server.timeout("proxy_timeout", 600);
    if group.listen.iter().any(|address| !address.is_udp()) {
        keys.set_in(scope, "idle_timeout", idle);
        if server.is_on("proxy_half_close") {
            keys.set("half_close_timeout", idle);
        }
    }
    if group.listen.iter().any(Address::is_udp) {
        keys.set_in(scope, "udp_idle_timeout", idle);
        let number = |name| {
            let line: &Directive = server.last(name)?;
            line.number(line.arg(0), 0..=1_000_000)
        };
        keys.set_some("udp_replies", number("proxy_responses"));
        keys.set_some(
            "udp_requests",
            number("proxy_requests").filter(|&it| it > 0),
        );
    }
    let stages = [
        (group.accepts_proxy, "proxy_protocol_timeout", 30),
        (group.terminates_tls, "ssl_handshake_timeout", 60),
        (waits && !group.terminates_tls, "preread_timeout", 30),
    ];
    let stages = stages.into_iter().filter(|stage| stage.0);
    let total: Duration = stages
        .map(|(_, name, secs)| server.timeout(name, secs).0)
        .sum();
    if !total.is_zero() {
        keys.set_in(Scope::Implied, "handshake_timeout", total);
    }
}
