//! Adopts the offloaded flows of a process that has died.

use tokio::task::yield_now;
use tokio::time::timeout;
use tracing::info;

use super::Process;
use crate::handover::Transferred;
use crate::lifecycle::Phase;
use crate::reconcile::WARM_UP_TIMEOUT;

/// The most flows that are recovered without a pause for the main thread's other tasks.
const BATCH: usize = 128;

impl Process {
    pub(super) async fn adopt_orphans(&self) -> ! {
        let running = self.state.modes.offload.wait_running().await;
        loop {
            running.wait_for_orphans().await;
            // A backend whose name has yet to resolve would count as removed.
            let is_warm = || !self.reconciler.borrow().is_starting();
            let _ = timeout(WARM_UP_TIMEOUT, self.wait_until(is_warm)).await;
            let mut adopted = Transferred::default();
            loop {
                let lifecycle = &self.state.lifecycle;
                lifecycle.wait_for(|phase| phase == Phase::Serving).await;
                let orphans = running.take_orphans(BATCH);
                if orphans.is_empty() {
                    break;
                }
                self.handover.recover(&running.table, orphans, &mut adopted);
                yield_now().await;
            }
            if !adopted.is_empty() {
                info!("adopted {adopted} that the kernel has carried on");
            }
        }
    }
}
