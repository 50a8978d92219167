//! The node role's work on conntrack, which runs beside its updates and holds none of them up.

use std::cell::RefCell;
use std::time::Duration;

use ringway_host::blocking::BlockingPool;
use ringway_host::{Error, Transport, conntrack};
use ringway_kube::node::dnat::StaleFlows;
use ringway_kube::node::tracking::ProxySockets;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::serving::Serving;

static THREADS: BlockingPool = BlockingPool::new("conntrack", 2);

/// The pause between two searches for old DNAT connections doubles from the first to the second.
const SEARCH_INTERVALS: [Duration; 2] = [Duration::from_secs(2), Duration::from_mins(1)];

/// A job that is repeated until it succeeds. Only the first failure in a row is logged.
#[derive(Default)]
pub(super) struct Job {
    has_failed: bool,
}

impl Job {
    /// Runs `work` on a thread, and returns whether it succeeded. `risk` says what a failure means.
    async fn run(
        &mut self,
        risk: &str,
        work: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> bool {
        let cause = match THREADS.run(work).await {
            Ok(result) => result.err().map(|error| error.to_string()),
            Err(error) => Some(error.to_string()),
        };
        if !std::mem::replace(&mut self.has_failed, cause.is_some()) && self.has_failed {
            warn!(cause, "{risk}; trying again");
        }
        !self.has_failed
    }
}

/// Deletes stale UDP entries, and returns whether that succeeded. Call it once the host has the rules
/// that made them stale, or their flows would get the same entries again.
pub(super) async fn delete_stale(job: &mut Job, stale: StaleFlows) -> bool {
    let delete = move || {
        let entries = conntrack::delete(Transport::Udp, |entry| stale.contains(entry))?;
        debug!(entries, "deleted stale conntrack entries");
        Ok(())
    };
    job.run("UDP flows may stay on endpoints that are gone", delete)
        .await
}

/// Puts the proxy's open connections into conntrack, and returns whether that succeeded. Call it once
/// `table` has the rules of both paths.
pub(super) async fn track(job: &mut Job, sockets: ProxySockets, table: String) -> bool {
    let track = move || {
        let sockets = sockets.track(&table)?;
        debug!(sockets, "put the proxy's open connections into conntrack");
        Ok(())
    };
    job.run(
        "the host's filter may stall open proxied connections",
        track,
    )
    .await
}

/// After the node has left the kernel path, waits for the last connection that was opened on it or
/// tracked for it, and then lets the rules of that path go.
pub(super) async fn retire_kernel_path(serving: &RefCell<Serving>) -> ! {
    let [first, longest] = SEARCH_INTERVALS;
    let mut interval = first;
    loop {
        sleep(interval).await;
        let Some(sockets) = serving.borrow().sockets_beside_old_dnat() else {
            interval = first;
            continue;
        };
        interval = longest.min(2 * interval);
        let search = THREADS.run(move || sockets.has_any_in_conntrack());
        if let Ok(Ok(false)) = search.await {
            serving.borrow_mut().forget_old_dnat();
        }
    }
}
