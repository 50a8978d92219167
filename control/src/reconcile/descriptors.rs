//! Shares the descriptor limit between listening sockets, clients and everything else.

use std::sync::Weak;
use std::time::{Duration, Instant};

use ringway_config::load::Config;
use ringway_host::process;
use ringway_lb::DataPlane;
use tracing::warn;

use super::{Reconciler, ports};

/// The descriptors of the standard streams, logs, runtimes and the sockets of HTTP and admin.
const FIXED: usize = 24;
/// There is no warning about too many ports while this many clients still fit in the limit.
const AMPLE_CLIENTS: usize = 1000;
const THROTTLING_WARNING_INTERVAL: Duration = Duration::from_secs(60);

impl Reconciler {
    /// Gives the workers what the descriptor limit leaves after everything else has had its share.
    pub(crate) fn budget_descriptors(&self) {
        self.plane.set_descriptor_budget(self.budget());
    }

    pub(super) fn descriptor_warning(&self) -> Option<String> {
        crowding_warning(self.ports.descriptors, self.budget())
    }

    /// How many descriptors are left for connections and flows.
    fn budget(&self) -> usize {
        let for_probes = self.context.checker.descriptors() + self.context.dns.descriptors();
        let for_sockets = self.ports.descriptors + self.tproxy.descriptors() + self.reserved;
        // Each DSR queue has two descriptors, and the thread that manages them needs a few.
        let direct = self.context.modes.direct.running();
        let for_direct = direct.map_or(0, |direct| 2 * direct.forwarder.descriptors().len() + 8);
        budget(self.context.workers, for_direct + for_probes + for_sockets)
    }
}

/// Returns the warning about too many ports that `run` would give under this process's limit.
pub(crate) fn descriptor_warning(config: &Config) -> Option<String> {
    process::raise_descriptor_limit();
    let workers = (config.settings.workers as usize).max(1);
    let listeners = config.desired.listeners.values();
    let sockets = listeners
        .flat_map(|listener| ports::shards(listener, workers))
        .map(|(listen, shards)| listen.ports.len() * shards.get())
        .sum();
    crowding_warning(sockets, budget(workers, sockets))
}

/// Logs when the workers come near the descriptor budget, for as long as the process runs.
pub(super) async fn warn_of_throttling(plane: Weak<DataPlane>) {
    let mut next_warning = Instant::now();
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let Some(plane) = plane.upgrade() else {
            return;
        };
        if Instant::now() >= next_warning && plane.take_throttled() {
            next_warning = Instant::now() + THROTTLING_WARNING_INTERVAL;
            warn!(
                limit = process::descriptor_limit(),
                connections = plane.connections(),
                flows = plane.flows(),
                "few descriptors are left, so accepts are rationed; raise the limit (ulimit -n, or LimitNOFILE)"
            );
        }
    }
}

/// Returns the descriptors left for connections and flows, after `configured` are set aside for
/// listening sockets, probes and the like.
fn budget(workers: usize, configured: usize) -> usize {
    let limit = process::descriptor_limit();
    let for_operators = (limit / 16).clamp(12, 256);
    // Under a low limit, fewer descriptors are reserved for `splice` pipes, to leave more for
    // clients.
    let for_workers = (workers * DataPlane::DESCRIPTORS_PER_WORKER).min(2 * workers + limit / 8);
    let reserved = FIXED + for_operators + for_workers + configured;
    limit.saturating_sub(reserved).max(8)
}

/// A warning if the listening sockets take more descriptors than they leave for clients.
fn crowding_warning(sockets: usize, budget: usize) -> Option<String> {
    let (clients, limit) = (budget / 2, process::descriptor_limit());
    (sockets > budget && clients < AMPLE_CLIENTS).then(|| {
        format!(
            "{sockets} listening sockets leave room for only {clients} connections under the limit \
             of {limit} descriptors; raise it (ulimit -n, or LimitNOFILE) or listen on fewer ports"
        )
    })
}
