//! Imports nginx's `stream` block, or a file that is a fragment of one.
//!
//! `syntax` parses the files, and `stream` applies inheritance. `routing` follows `proxy_pass`
//! through its variables. `server` writes the listeners, and `upstream` the pools.

mod routing;
mod server;
mod stream;
mod syntax;
mod upstream;

use std::path::{Path, PathBuf};

use ringway_config::keys::Result;

use self::stream::{Server, Stream};
use crate::directive::Directive;
use crate::plan::{self, Plan};
use crate::report::Class::{Approximated, LeftOut, LeftOutHarmlessly, NotNeeded};
use crate::report::{Note, Reasons, is_listed, reason_for};
use crate::source::{Reader, origin};
use crate::value::{Keys, Value};

/// What becomes of the directives that went into no key.
const LEFTOVERS: &Reasons = &[
    (
        "user, pid, daemon, master_process, load_module, env, lock_file, working_directory, \
         worker_rlimit_*, worker_priority",
        NotNeeded,
        "the service manager sets up the process",
    ),
    (
        "events, worker_*, thread_pool, timer_resolution, pcre_jit, ssl_engine, zone, tcp_nodelay, \
         proxy_buffer_size, preread_buffer_size, proxy_socket_rcvbuf, proxy_socket_sndbuf, \
         variables_hash_*, map_hash_*, server_names_hash_*, ssl_session_*, ssl_dhparam, \
         ssl_prefer_server_ciphers, ssl_certificate_cache, proxy_ssl_session_reuse",
        NotNeeded,
        "it is tuning",
    ),
    (
        "error_log, log_format, open_log_file_cache, limit_conn_log_level",
        NotNeeded,
        "Ringway's logs have their own format; see `log_to`",
    ),
    (
        "include",
        NotNeeded,
        "it matches no file on this host, and is outside `stream`",
    ),
    (
        "proxy_socket_keepalive",
        NotNeeded,
        "TCP keepalive is on by default",
    ),
    (
        "resolver, resolver_timeout",
        Approximated,
        "names are looked up as /etc/resolv.conf says",
    ),
    (
        "proxy_next_upstream_timeout",
        Approximated,
        "each attempt has `connect_timeout`, and `retries` bounds them",
    ),
    (
        "ssl_ecdh_curve",
        Approximated,
        "Ringway makes its own choice",
    ),
    (
        "ssl_stapling*, status_zone",
        LeftOutHarmlessly,
        "it has no counterpart here",
    ),
    (
        "ssl_conf_command, proxy_ssl_conf_command, proxy_ssl_alpn",
        LeftOut,
        "it has no counterpart here",
    ),
    (
        "upstream, map, geo, split_clients, set, server_name, limit_conn*, allow, deny, ssl_*, \
         proxy_ssl*, proxy_protocol*, preread_timeout, set_real_ip_from, proxy_timeout, \
         proxy_connect_timeout, proxy_responses, proxy_requests, proxy_next_upstream*, \
         proxy_half_close, proxy_bind, least_conn, hash, random",
        NotNeeded,
        "no listener that is imported depends on it",
    ),
];

pub(crate) fn import(paths: &[PathBuf], reader: &mut Reader<'_>) -> Result<(Plan, Vec<Note>)> {
    let mut main = Vec::new();
    for path in paths {
        main.extend(syntax::parse(path, reader)?);
    }
    let blocks = Vec::from_iter(main.iter().filter(|it| it.name == "stream"));
    let inside = blocks.iter().flat_map(|block| block.take().children());
    let outside = main.iter().filter(|_| blocks.is_empty());
    let stream = Stream::new(inside.chain(outside));

    let mut plan = Plan {
        defaults_section: blocks.first().map_or(0, |block| block.place.section),
        ..Plan::default()
    };
    let mut logs = stream.all("access_log").to_vec();
    for &block in stream.all("server") {
        if is_for_http(block) {
            skip_http_server(block, &mut plan);
        } else {
            let stream = &stream;
            server::import(Server { block, stream }, &mut plan);
            logs.extend(block.all("access_log"));
        }
    }
    for directive in &main {
        match &*directive.name {
            "http" => skip_http(directive, &mut plan),
            "worker_shutdown_timeout" => {
                let time = stream::time(directive.take(), directive.arg(0));
                plan.settings.set_some("drain_timeout", time);
            }
            _ => {}
        }
    }
    access_log(&logs, &mut plan.settings);

    let mut notes = Vec::new();
    for directive in &main {
        directive.report(&|it| judge(it, blocks.is_empty()), &mut notes);
    }
    let first = paths.first().map_or(Path::new(""), PathBuf::as_path);
    plan.check(&origin(first, 0), &mut notes);
    Ok((plan, notes))
}

fn judge(directive: &Directive, is_fragment: bool) {
    if directive.name == "include" && is_fragment {
        return directive.left_out(syntax::UNSEEN);
    }
    if is_listed(&directive.name, "proxy_upload_rate, proxy_download_rate")
        && directive.arg(0) == "0"
    {
        return directive.not_needed("it sets no limit");
    }
    let unknown = (LeftOut, "it has no counterpart here");
    let (class, reason) = reason_for(&directive.name, LEFTOVERS).unwrap_or(unknown);
    directive.note(class, reason);
}

/// Tells a fragment of `http` from one of `stream`.
fn is_for_http(server: &Directive) -> bool {
    let mut lines = server.children().iter();
    lines.any(|line| {
        is_listed(
            &line.name,
            "location, root, index, rewrite, proxy_set_header",
        )
    })
}

fn skip_http(block: &Directive, plan: &mut Plan) {
    let mut serves = false;
    for directive in block.take_whole().children() {
        if directive.name == "server" {
            skip_http_server(directive, plan);
        } else if directive.name == "include" && !directive.arg(0).ends_with("mime.types") {
            let path = directive.arg(0);
            directive.left_out(format!("{path} is for `http`, and Ringway reads no HTTP"));
        } else {
            continue;
        }
        serves = true;
    }
    if !serves {
        block.not_needed("it has no server");
    }
}

fn skip_http_server(server: &Directive, plan: &mut Plan) {
    server::reserve(server, plan);
    let is_stats = |location: &Directive| {
        let mut lines = location.children().iter();
        lines.any(|it| is_listed(&it.name, "stub_status, api, vhost_traffic_status_display"))
    };
    let locations = server.take_whole().all("location");
    let listen = server.last("listen").map_or("80", |listen| listen.arg(0));
    let name = server.last("server_name").map_or("_", |name| name.arg(0));
    if !locations.is_empty() && locations.into_iter().all(is_stats) {
        server.not_needed("it serves only stats; see `metrics_bind_address`");
    } else {
        server.left_out(format!(
            "{name} on {listen} is an `http` server, and Ringway reads no HTTP"
        ));
    }
}

/// Sets `access_log` from the first that is on. nginx's own folder is not Ringway's to write to, so
/// a file becomes stdout.
fn access_log(lines: &[&Directive], settings: &mut Keys) {
    for line in lines.iter().filter(|line| line.take().arg(0) != "off") {
        let parameters = line.arg(0).strip_prefix("syslog:").unwrap_or_default();
        let server = parameters
            .split(',')
            .find_map(|it| it.strip_prefix("server="));
        let syslog = server.and_then(|server| match server.strip_prefix("unix:") {
            Some(path) => path.starts_with('/').then(|| path.to_owned()),
            None => plan::syslog_address(server),
        });
        let value = syslog.map_or("stdout".into(), |it| Value::text(format!("syslog://{it}")));
        let value = settings
            .get("access_log")
            .map_or(value, |it| it.value.clone());
        line.approximated(format!(
            "every listener logs to {value}, in Ringway's own format"
        ));
        settings.set("access_log", value);
    }
}
