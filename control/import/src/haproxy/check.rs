//! Turns a backend's health checks and agents into `health` and `agent`.

use std::time::Duration;

use ringway_config::text::bare_ip;

use super::proxy::{Config, Proxy, Server, Setting};
use super::script::{self, Probe};
use super::words;
use crate::report::is_listed;
use crate::value::{Keys, Value};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(2);
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const PORTS: std::ops::RangeInclusive<u32> = 1..=65535;

/// Sets the pool's keys, and returns each server's own.
pub(super) fn import(
    config: &Config<'_>,
    proxy: &Proxy<'_>,
    servers: &[Server<'_>],
    keys: &mut Keys,
) -> Vec<Keys> {
    let mut own = vec![Keys::default(); servers.len()];
    let checked = with_option(servers, "check", "is probed too");
    if let Some(first) = checked.first() {
        let shared = |name| Server::shared(checked.iter().copied(), name);
        let mut probe = script::probe(config, proxy);
        let mut health = Keys::default();
        let is_redirected = probe.port.is_some() || probe.address.is_some();
        let mut has_own_target = false;
        for (option, key, own_key, scripted) in [
            ("port", "port", "health_port", probe.port.take()),
            ("addr", "address", "health_address", probe.address.take()),
        ] {
            let each = servers.iter().map(|it| target(it.options.last(option)?));
            let each = Vec::from_iter(each);
            has_own_target |= each.iter().all(Option::is_some);
            if scripted.is_some() || each.iter().all(|it| *it == each[0]) {
                health.set_some(key, scripted.or(each[0].clone()));
                continue;
            }
            for (keys, value) in own.iter_mut().zip(each) {
                keys.set_some(own_key, value);
            }
        }
        let lacks_port = |(server, own): &(&Server<'_>, &Keys)| {
            let is_special = server.address.contains(['/', '$']) || server.address.starts_with('_');
            let port = words::split_address(server.address).1;
            is_listed(port, "0,") && !is_special && !own.has("health_port") && !health.has("port")
        };
        if let Some((server, _)) = servers.iter().zip(&own).find(lacks_port) {
            server.line.left_out("`check`: there is no port to probe");
            return vec![Keys::default(); servers.len()];
        }
        timing(proxy, &checked, probe.is_dialogue(), &mut health);
        // HAProxy probes as it connects for traffic, unless the server has `port` or `addr`.
        let is_like_traffic = !has_own_target && !probe.ignores_server;
        let asks = |name| !probe.ignores_server && shared(name).is_some();
        let header = first.proxy_header().map(|(_, version)| version);
        if probe.sends_proxy
            || asks("check-send-proxy")
            || is_like_traffic && is_redirected && header.is_some()
        {
            health.set("send_proxy", header.unwrap_or("v1"));
        } else if !is_like_traffic && header.is_some() {
            health.set("send_proxy", "off");
        }
        let inherits_tls =
            first.options.flag("ssl").is_some() && first.options.last("no-check-ssl").is_none();
        let is_encrypted =
            probe.is_encrypted || asks("check-ssl") || is_like_traffic && inherits_tls;
        let is_elsewhere = has_own_target || is_redirected;
        transport(config, first, is_elsewhere, is_encrypted, &mut probe);
        let mut table = Keys::default();
        table.set("kind", probe.kind);
        table.extend(probe.keys);
        table.extend(health);
        keys.set("health", table);
        if let Some(close) = shared("on-marked-down") {
            keys.set_in(proxy.scope_of(close.line), "on_backend_down", "close");
        }
    }
    if let Some(agent) = agent(&with_option(servers, "agent-check", "is asked too")) {
        keys.set("agent", agent);
    }
    own
}

/// Lists the servers that have an option. If some have it, the others get it too, and a note.
fn with_option<'s, 'a>(servers: &'s [Server<'a>], name: &str, how: &str) -> Vec<&'s Server<'a>> {
    let has = |server: &&Server<'_>| server.options.flag(name).is_some();
    let (with, without): (Vec<_>, Vec<_>) = servers.iter().partition(has);
    for server in without.iter().filter(|_| !with.is_empty()) {
        let how = format!("it has no `{name}`, but {how}, like the others of its pool");
        server.line.approximated(how);
    }
    with
}

/// Reads the port or the address that a probe or an agent's question goes to.
fn target(option: Setting<'_>) -> Option<Value> {
    if option.name.ends_with("port") {
        return option.line.number_value(option.word, PORTS);
    }
    if bare_ip(option.word).is_none() && option.word.template.is_none() {
        let reason = format!("`{}`: Ringway takes only an IP address there", option.name);
        option.line.left_out(reason);
        return None;
    }
    Some(option.word.value())
}

fn timing(proxy: &Proxy<'_>, servers: &[&Server<'_>], is_dialogue: bool, health: &mut Keys) {
    let shared = |name| Server::shared(servers.iter().copied(), name);
    let interval = |name| Some(shared(name)?.time()?.max(MIN_INTERVAL));
    health.set_some("interval", interval("inter"));
    health.set_some("interval_changing", interval("fastinter"));
    health.set_some("interval_down", interval("downinter"));
    // A probe has one interval in all. With `timeout check`, it has that for the answer, after at
    // most the interval for connecting.
    let mut timeout = interval("inter").unwrap_or(DEFAULT_INTERVAL);
    if let Some((for_answer, _)) = proxy.timeout("timeout check") {
        let connect = proxy.timeout("timeout connect");
        timeout = connect.map_or(timeout, |(connect, _)| connect.min(timeout));
        if let Some(line) = proxy.last("timeout check").filter(|_| is_dialogue) {
            line.approximated("it is the time for the whole probe, with connecting");
            timeout = for_answer;
        }
    }
    health.set_some("timeout", Some(timeout).filter(|it| it.as_millis() != 1000));
    for name in ["rise", "fall"] {
        let count = shared(name).and_then(|it| it.line.number_value(it.word, 1..=1000));
        health.set_some(name, count);
    }
}

/// Says whether the probe is encrypted. By default Ringway encrypts it as it does the traffic,
/// unless it goes elsewhere.
fn transport(
    config: &Config<'_>,
    server: &Server<'_>,
    is_elsewhere: bool,
    is_encrypted: bool,
    probe: &mut Probe,
) {
    let pool_has_tls = server.options.flag("ssl").is_some();
    let follows_pool = pool_has_tls && !is_elsewhere;
    if pool_has_tls && !is_encrypted && !probe.keys.has("tls") {
        match probe.kind {
            "tcp" | "redis" | "smtp" => probe.keys.set("tls", false),
            _ if is_elsewhere => {}
            _ => server
                .line
                .left_out("its probe has no TLS, and this kind of probe follows the pool"),
        }
    }
    if let Some(sni) = server.options.last("check-sni").filter(|_| follows_pool) {
        sni.line
            .approximated("`check-sni`: the probe asks for the name that traffic does");
    }
    if !is_encrypted || follows_pool || probe.keys.has("tls") {
        return;
    }
    match probe.kind {
        "http" => probe.kind = "https",
        "tcp" | "redis" | "smtp" => probe.keys.set("tls", true),
        _ => {
            return server
                .line
                .left_out("`check-ssl`: this kind of probe has no TLS");
        }
    }
    if trust(config, server, &mut probe.keys) {
        let how = "`check-ssl`: the certificate must also have the name that is probed";
        server.line.approximated(how);
    }
    match server.options.last("check-sni") {
        Some(sni) if probe.kind == "https" && !probe.keys.has("host") => {
            probe.keys.set("host", sni.word.value());
        }
        Some(sni) => sni
            .line
            .approximated("`check-sni`: the probe asks for its own `host`"),
        None => {}
    }
}

/// Sets `ca` or `verify`, and returns whether the server's certificate is verified.
pub(super) fn trust(config: &Config<'_>, server: &Server<'_>, keys: &mut Keys) -> bool {
    let default = config.global("ssl-server-verify").map(|it| it.arg(0));
    let verify = server.options.last("verify").map(|it| &**it.word);
    let is_verified = verify.or(default) != Some("none");
    let ca = server.options.last("ca-file");
    match ca.filter(|it| **it.word != *"@system-ca") {
        _ if !is_verified => keys.set("verify", false),
        Some(ca) => keys.set("ca", ca.line.path(&config.based("ca-base", ca.word))),
        None => {}
    }
    is_verified
}

fn agent(servers: &[&Server<'_>]) -> Option<Keys> {
    let shared = |name| Server::shared(servers.iter().copied(), name);
    let first = servers.first()?;
    let differs = |name| {
        let word = |server: &Server<'_>| server.options.last(name).map(|it| it.word.clone());
        servers.iter().any(|server| word(server) != word(first))
    };
    let is_uniform = !["agent-port", "agent-addr", "agent-send"]
        .into_iter()
        .any(differs);
    let port = is_uniform.then(|| shared("agent-port")).flatten();
    let Some(port) = port.and_then(target) else {
        let reason = "`agent-check`: a pool's agents have one port, address and question";
        first.line.left_out(reason);
        return None;
    };
    let mut agent = Keys::default();
    agent.set("port", port);
    agent.set_some("address", shared("agent-addr").and_then(target));
    let interval = shared("agent-inter").and_then(|it| it.time());
    agent.set_some("interval", interval.map(|it| it.max(MIN_INTERVAL)));
    agent.set_some("send", shared("agent-send").map(|it| it.word.value()));
    Some(agent)
}
