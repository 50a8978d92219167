//! `ringway kill`, and the count that `ringway drain --wait` follows. Both may block.

use ringway_config::text::counted;
use tracing::info;

use crate::error::CommandError;
use crate::protocol::admin::{CommandResult, Filter, Load};
use crate::report::filter::{Matcher, WORKER_TIMEOUT};
use crate::state::ProcessState;

pub(super) fn kill(process: &ProcessState, filter: Filter) -> Result<CommandResult, CommandError> {
    if filter == Filter::default() {
        let cause = "say what to kill, with --listener, --pool, --backend or --client";
        return Err(CommandError::Usage(cause.to_owned()));
    }
    let Filter {
        listener,
        pool,
        backend,
        client,
    } = filter.clone();
    let matcher = Matcher::new(process, filter);
    let (killed, stalled) = process.plane.kill_sessions(matcher.test(), WORKER_TIMEOUT);
    if stalled == 0 {
        matcher.check_names()?;
    }
    let connections = counted(killed.connections, "connection");
    let message = format!(
        "killed {connections} and {}",
        counted(killed.flows, "UDP flow")
    );
    info!(
        listener,
        pool,
        backend,
        client = client.map(String::from),
        "{message}"
    );
    if stalled > 0 {
        let workers = counted(stalled, "worker");
        return Err(CommandError::Runtime(format!(
            "{message}, but {workers} did not answer, and may be stalled"
        )));
    }
    let mut result = CommandResult::new(message);
    result.warnings.extend(matcher.unseen_traffic());
    Ok(result)
}

pub(super) fn load(
    process: &ProcessState,
    pool: String,
    backend: String,
) -> Result<Load, CommandError> {
    // A pool that a reload has removed still has its state, for as long as it has sessions.
    let removed = process.views.lock().states.pool(&pool).removed.in_use();
    let filter = Filter {
        pool: Some(pool.clone()),
        backend: Some(backend),
        ..Filter::default()
    };
    let matcher = Matcher::new(process, filter);
    if let Some(cause) = matcher.unseen_traffic() {
        let cause = format!("the backend is draining, but {cause}; watch them on the backend");
        return Err(CommandError::Runtime(cause));
    }
    let members = matcher.pools().flat_map(|view| view.members());
    let members = members.map(|(member, view)| (&member.backend, view.drained));
    let all = members.chain(removed.iter().map(|backend| (backend, true)));
    let selected = Vec::from_iter(all.filter(|(it, _)| matcher.has_backend(&pool, it, it.address)));
    Ok(Load {
        sessions: selected.iter().map(|(it, _)| it.load() as usize).sum(),
        is_resumed: selected.iter().any(|&(_, drained)| !drained),
    })
}
