//! Looks at the workers, the descriptor limit and the access log once a second.

use std::time::Duration;

use tracing::{error, info};

use super::Process;

/// A worker is stalled after this many checks without a heartbeat. We count checks and not time, so
/// that workers do not look stalled after a SIGSTOP of the whole process.
const STALLED_AFTER_CHECKS: u32 = 5;

pub(super) async fn watch(process: &Process) {
    let state = &process.state;
    // This holds each worker's last heartbeat, and for how many checks it has not changed.
    let mut seen = vec![(0, 0); state.plane.workers().len()];
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        for (worker, (stats, (heartbeat, checks))) in
            state.plane.workers().zip(&mut seen).enumerate()
        {
            let was_stalled = *checks >= STALLED_AFTER_CHECKS;
            let before = std::mem::replace(heartbeat, stats.heartbeats.get());
            *checks = if before == *heartbeat { *checks + 1 } else { 0 };
            match (was_stalled, *checks >= STALLED_AFTER_CHECKS) {
                (false, true) => error!(worker, "worker is stalled; /livez fails"),
                (true, false) => info!(worker, "worker runs again"),
                _ => {}
            }
        }
        let stalled = seen
            .iter()
            .filter(|(_, checks)| *checks >= STALLED_AFTER_CHECKS)
            .count();
        state.lifecycle.set_stalled_workers(stalled);
        process.reconciler.borrow().budget_descriptors();
        state.access_log.ensure_writer();
    }
}
