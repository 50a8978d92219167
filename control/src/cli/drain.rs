//! `ringway drain` and `ringway resume`, and the wait for a backend to be empty.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use ringway_config::load::Sources;
use ringway_config::text::{format_duration, printable};

use super::args::{DrainArgs, WaitArgs};
use super::client::{call, change, command, parse};
use crate::error::CommandError;
use crate::protocol::admin::{AdminRequest, Filter, Load, Request};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The least time between two lines of progress.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn resume(args: DrainArgs) -> Result<String, CommandError> {
    let (backend, drained) = (args.pool.zip(args.backend), false);
    change(&args.process.into(), Request::Drain { backend, drained })
}

pub(crate) fn drain(args: DrainArgs, wait: &WaitArgs) -> Result<String, CommandError> {
    let sources = Sources::from(args.process);
    let target = args.pool.zip(args.backend);
    let (backend, drained) = (target.clone(), true);
    let mut output = change(&sources, Request::Drain { backend, drained })?;
    let Some((pool, backend)) = target.filter(|_| wait.wait) else {
        return Ok(output);
    };
    print_progress(output.trim_end());
    output.clear();
    let name = format!("{} in pool {}", printable(&backend), printable(&pool));
    let load = AdminRequest::Load {
        pool: pool.clone(),
        backend: backend.clone(),
    };
    let mut left = wait_until_empty(&sources, &load, wait.timeout)?;
    if left > 0 && wait.close {
        let filter = Filter {
            pool: Some(pool),
            backend: Some(backend),
            ..Filter::default()
        };
        output = command(&sources, &AdminRequest::Kill(filter))?;
        left = wait_until_empty(&sources, &load, Some(PROGRESS_INTERVAL))?;
    }
    if left == 0 {
        return Ok(format!("{output}{name} is empty\n"));
    }
    let advice = if wait.close {
        "an older process still serves them, for its drain_timeout at most"
    } else {
        "it stays drained, and --close would reset them"
    };
    let timeout = format_duration(wait.timeout.unwrap_or_default());
    Err(CommandError::Runtime(format!(
        "{name} is not empty after {timeout}: {left} left; {advice}"
    )))
}

/// Returns how many connections and flows are left at the timeout.
fn wait_until_empty(
    sources: &Sources,
    load: &AdminRequest,
    timeout: Option<Duration>,
) -> Result<usize, CommandError> {
    let began = Instant::now();
    let mut shown: Option<(usize, Instant)> = None;
    loop {
        let Load {
            sessions,
            is_resumed,
        } = parse(&call(sources, load)?)?;
        if is_resumed {
            let cause = "the backend has been resumed meanwhile, and takes new clients";
            return Err(CommandError::Runtime(cause.to_owned()));
        }
        if sessions == 0 || timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            return Ok(sessions);
        }
        if shown.is_none_or(|(last, at)| last != sessions && at.elapsed() >= PROGRESS_INTERVAL) {
            print_progress(&format!(
                "waiting for connections and flows: {sessions} left"
            ));
            shown = Some((sessions, Instant::now()));
        }
        thread::sleep(POLL_INTERVAL);
    }
}

fn print_progress(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
