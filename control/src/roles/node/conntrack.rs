//! The node role's work on conntrack, which runs beside its updates and holds none of them up.

use std::cell::RefCell;
use std::time::Duration;

use ringway_host::blocking::BlockingPool;
use ringway_host::{Transport, conntrack};
use ringway_kube::node::dnat::StaleFlows;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::serving::Serving;

static THREADS: BlockingPool = BlockingPool::new("conntrack", 2);

/// The pause between two searches for old DNAT connections doubles from the first to the second.
const SEARCH_INTERVALS: [Duration; 2] = [Duration::from_secs(2), Duration::from_mins(1)];

/// Deletes stale UDP entries. Call it once the host has the rules that made them stale, or their
/// flows would get the same entries again.
pub(super) async fn delete_stale(stale: StaleFlows) {
    if stale.is_empty() {
        return;
    }
    let delete = move || conntrack::delete(Transport::Udp, |entry| stale.contains(entry));
    let cause = match THREADS.run(delete).await {
        Ok(Ok(entries)) => return debug!(entries, "deleted stale conntrack entries"),
        Ok(Err(error)) => error.to_string(),
        Err(error) => error.to_string(),
    };
    warn!(
        cause,
        "UDP flows may stay on endpoints that are gone, until they fall silent"
    );
}

/// After the node has left the kernel path, waits for the last connection that was opened on it, and
/// then lets the rules of that path go.
pub(super) async fn retire_kernel_path(serving: &RefCell<Serving>) -> ! {
    let [first, longest] = SEARCH_INTERVALS;
    let mut interval = first;
    loop {
        sleep(interval).await;
        let Some(frontends) = serving.borrow().frontends_with_old_dnat() else {
            interval = first;
            continue;
        };
        interval = longest.min(2 * interval);
        let is_ours = move |entry: &conntrack::Entry| {
            entry.server != entry.destination && frontends.contains(&entry.destination)
        };
        let search = THREADS.run(move || conntrack::any(Transport::Tcp, is_ours));
        if let Ok(Ok(false)) = search.await {
            serving.borrow_mut().forget_old_dnat();
        }
    }
}
