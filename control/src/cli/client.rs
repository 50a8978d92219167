//! The commands that talk to a running process. Each returns what to print.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use ringway_config::load::Sources;
use ringway_config::text::printable;
use serde::de::DeserializeOwned;

use super::table::{Table, duration, size};
use crate::error::CommandError;
use crate::log::print_warning;
use crate::protocol::admin::{AdminRequest, CommandResult, ConnectionsQuery, ReplyStatus, Request};
use crate::report::connections::Connections;
use crate::report::status::{self, Status};

/// How long to wait for an answer. An upgrade can take this long.
const TIMEOUT: Duration = Duration::from_secs(180);
const MAX_ANSWER_BYTES: u64 = 1 << 30;

pub(crate) fn status(sources: &Sources, json: bool) -> Result<String, CommandError> {
    let answer = call(sources, &AdminRequest::Status)?;
    if json {
        return Ok(answer + "\n");
    }
    let status: Status = parse(&answer)?;
    Ok([summary(&status), listeners(&status), backends(&status)].join("\n"))
}

pub(crate) fn connections(
    sources: &Sources,
    query: ConnectionsQuery,
    json: bool,
) -> Result<String, CommandError> {
    let answer = call(sources, &AdminRequest::Connections(query))?;
    let Connections {
        connections,
        truncated,
        workers_stalled,
    } = parse(&answer)?;
    if workers_stalled > 0 {
        print_warning(&format!(
            "the list is incomplete: {workers_stalled} of the workers did not answer, and may be stalled"
        ));
    }
    if json {
        return Ok(answer + "\n");
    }
    let mut table = Table::new([
        "LISTENER",
        "PROTOCOL",
        "CLIENT",
        "BACKEND",
        "STATE",
        ">AGE",
        ">IDLE",
        ">TO BACKEND",
        ">TO CLIENT",
    ]);
    for connection in &connections {
        let mark = if connection.offloaded {
            ",offloaded"
        } else {
            ""
        };
        table.row([
            &connection.listener,
            &connection.protocol,
            &connection.client,
            &connection.backend.as_deref().unwrap_or("-"),
            &format!("{}{mark}", connection.state),
            &duration(connection.age_seconds),
            &duration(connection.idle_seconds),
            &size(connection.bytes_to_backend),
            &size(connection.bytes_to_client),
        ]);
    }
    if truncated && workers_stalled == 0 {
        print_warning(
            "there are more; raise --limit, or narrow by --listener, --pool, --backend or --client",
        );
    }
    Ok(table.render())
}

pub(crate) fn change(sources: &Sources, request: Request) -> Result<String, CommandError> {
    command(sources, &AdminRequest::Change(request))
}

/// Sends a request that is answered with a [`CommandResult`].
pub(crate) fn command(sources: &Sources, request: &AdminRequest) -> Result<String, CommandError> {
    let result: CommandResult = parse(&call(sources, request)?)?;
    for warning in &result.warnings {
        print_warning(warning);
    }
    let lines = std::iter::once(&result.message).chain(&result.details);
    Ok(lines.map(|line| format!("{}\n", printable(line))).collect())
}

/// Sends `request` over the admin socket. Returns the JSON that follows the status line.
pub(super) fn call(sources: &Sources, request: &AdminRequest) -> Result<String, CommandError> {
    let off = || {
        CommandError::Usage(
            "admin_socket is off; name the process's socket with --admin-socket".into(),
        )
    };
    let path = sources.admin_socket()?.ok_or_else(off)?;
    let reply = exchange(&path, request).map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                "is it running, with this --admin-socket?"
            }
            io::ErrorKind::PermissionDenied => "only the socket's owner and root may use it",
            _ => "it did not answer",
        };
        CommandError::Runtime(format!(
            "cannot reach ringway at {}: {error}; {advice}",
            path.display()
        ))
    })?;
    let (status, answer) = reply.split_once('\n').unwrap_or_default();
    parse::<ReplyStatus>(status)??;
    // A process that exits while it answers leaves truncated JSON, which must not be printed.
    parse::<serde::de::IgnoredAny>(answer)?;
    Ok(answer.to_owned())
}

fn exchange(path: &Path, request: &AdminRequest) -> io::Result<String> {
    let mut stream = UnixStream::connect(path)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
    io::read_to_string(stream.take(MAX_ANSWER_BYTES))
}

pub(super) fn parse<T: DeserializeOwned>(json: &str) -> Result<T, CommandError> {
    serde_json::from_str(json).map_err(|error| {
        CommandError::Runtime(format!("the answer is cut short or not ringway's: {error}"))
    })
}

fn summary(status: &Status) -> String {
    let Status {
        version,
        state,
        pid,
        engine,
        workers,
        config,
        ..
    } = status;
    let uptime = duration(status.uptime_seconds);
    let mut out = format!(
        "ringway {version} is {state}: pid {pid}, up {uptime}, engine {engine}, workers {workers}\n"
    );
    let restart = Some(config.restart_needed.join(", ")).filter(|keys| !keys.is_empty());
    let stored = status.kubernetes.as_ref().filter(|it| it.from_state_file);
    let stored_at = stored.and_then(|it| it.last_updated.clone());
    for (label, note) in [
        (
            "not synced with the API server; serving the state file of",
            &stored_at,
        ),
        ("io_uring is not available", &status.engine_fallback_reason),
        ("config", &config.path),
        ("the last reload was refused", &config.last_reload_error),
        ("needs a restart", &restart),
    ] {
        if let Some(note) = note {
            let _ = writeln!(out, "{label}: {}", printable(note));
        }
    }
    out
}

fn listeners(status: &Status) -> String {
    let has_paths = status.listeners.iter().any(|it| it.path.is_some());
    let mut table = Table::new([
        "LISTENER",
        "ADDRESS",
        if has_paths { "PATH" } else { "" },
        "POOL",
        ">ACTIVE",
        ">TOTAL",
        ">TO BACKEND",
        ">TO CLIENT",
        "ERRORS",
    ]);
    for listener in &status.listeners {
        let pools = listener.pool.iter().chain(listener.sni.values());
        let pools = pools
            .chain(listener.first_bytes.values())
            .chain(&listener.on_silence);
        let pools: BTreeSet<&str> = pools.map(String::as_str).collect();
        let traffic = &listener.traffic;
        let errors = listener.connection_errors.iter();
        table.row([
            &listener.name,
            &listener.listen.join(","),
            &listener.path.as_deref().unwrap_or_default(),
            &Vec::from_iter(pools).join(","),
            &(traffic.connections_active + traffic.udp_flows_active),
            &(traffic.connections_total + traffic.udp_flows_total),
            &size(traffic.bytes_to_backend),
            &size(traffic.bytes_to_client),
            &causes(errors.chain(&listener.datagrams_dropped)),
        ]);
    }
    table.render()
}

fn backends(status: &Status) -> String {
    let mut table = Table::new([
        "POOL",
        "BACKEND",
        "STATE",
        ">WEIGHT",
        ">ACTIVE",
        ">TOTAL",
        "ERRORS",
        "LAST FAILURE",
    ]);
    for pool in &status.pools {
        for backend in &pool.backends {
            table.row([
                &pool.name,
                &name(backend),
                &state(backend, pool.active_backend.as_ref() == Some(&backend.name)),
                &weight(backend),
                &backend.connections_active,
                &backend.connections_total,
                &causes(backend.errors.iter()),
                &failures(backend),
            ]);
        }
        for (name, reason) in &pool.unresolved {
            table.row([
                &pool.name,
                name,
                &"unresolved",
                &"-",
                &"-",
                &"-",
                &"-",
                reason,
            ]);
        }
    }
    table.render()
}

fn name(backend: &status::Backend) -> String {
    let status::Backend { name, address, .. } = backend;
    if name.ends_with(address) {
        name.clone()
    } else {
        format!("{name} ({address})")
    }
}

fn weight(backend: &status::Backend) -> String {
    match backend.configured_weight.filter(|&it| it != backend.weight) {
        Some(configured) => format!("{} (configured {configured})", backend.weight),
        None => backend.weight.to_string(),
    }
}

fn state(backend: &status::Backend, is_active: bool) -> String {
    let drained = if backend.drained && backend.state != "draining" {
        ", drained"
    } else {
        ""
    };
    let backup = if backend.backup { ", backup" } else { "" };
    let active = if is_active { ", active" } else { "" };
    let since = backend
        .down_seconds
        .map(|it| format!(" for {}", duration(it as f64)));
    let agent = backend.agent.as_ref().filter(|it| it.weight_percent != 100);
    let share = agent.map(|it| format!(", at {}%", it.weight_percent));
    let (since, share) = (since.unwrap_or_default(), share.unwrap_or_default());
    format!("{}{since}{drained}{backup}{active}{share}", backend.state)
}

fn failures(backend: &status::Backend) -> String {
    let ago = |what: &str, seconds: u64| format!("{what} ({} ago)", duration(seconds as f64));
    let (agent, failing) = (backend.agent.as_ref(), backend.failing.as_ref());
    let all = [
        agent.and_then(|agent| agent.down.clone()),
        backend
            .last_failure
            .as_ref()
            .map(|it| ago(&it.reason, it.age_seconds)),
        failing.map(|it| {
            ago(
                &format!("clients failed in a row: {}", it.clients),
                it.age_seconds,
            )
        }),
        agent.and_then(|agent| Some(format!("agent: {}", agent.error.as_ref()?))),
    ];
    let all = Vec::from_iter(all.into_iter().flatten()).join("; ");
    if all.is_empty() { "-".to_owned() } else { all }
}

fn causes<'a>(counts: impl Iterator<Item = (&'a String, &'a u64)>) -> String {
    // TCP and UDP have some causes in common.
    let mut sums = BTreeMap::<_, u64>::new();
    for (cause, count) in counts {
        *sums.entry(cause).or_default() += count;
    }
    let causes: Vec<String> = sums
        .iter()
        .map(|(cause, count)| format!("{cause}={count}"))
        .collect();
    if causes.is_empty() {
        "-".to_owned()
    } else {
        causes.join(" ")
    }
}
