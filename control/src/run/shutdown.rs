//! Draining, and the end of the process.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringway_config::schema::{AfterTakeover, Settings};
use ringway_config::text::format_duration;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::signals::Stop;
use super::{Process, SETTLE_TIMEOUT, notify};
use crate::fds::Tenure;

impl Process {
    pub(super) async fn drain_on(&self, stop: &mut Stop) {
        stop.asked().await;
        let Settings {
            drain_delay,
            drain_timeout,
            ..
        } = *self.settings.borrow();
        self.inventory.stopping.store(true, Relaxed);
        let drain = async {
            // A successor that is about to serve is no reason for systemd to end the unit.
            drop(self.handing_over.lock().await);
            notify::stopping();
            info!(
                connections = self.inventory.plane.connections(),
                drain_delay = %format_duration(drain_delay),
                drain_timeout = %format_duration(drain_timeout),
                "draining"
            );
            sleep(drain_delay).await;
            drop(self.handing_over.lock().await);
            self.reconciler.borrow_mut().stop_accepting();
            let _ = timeout(drain_timeout, self.emptied()).await;
            drop(self.handing_over.lock().await);
        };
        tokio::select! {
            () = drain => {}
            () = stop.insisted() => {}
        }
    }

    /// For the connections that are left once another process has the ports.
    pub(super) async fn drain_the_rest(&self, stop: &mut Stop) {
        let connections = self.inventory.plane.connections();
        let drain_timeout = self.settings.borrow().drain_timeout;
        if connections > 0 {
            info!(connections, drain_timeout = %format_duration(drain_timeout), "draining what cannot move");
        }
        let stopped = async {
            if !self.inventory.stopping.load(Relaxed) {
                stop.asked().await;
                self.inventory.stopping.store(true, Relaxed);
            }
            stop.insisted().await;
        };
        tokio::select! {
            _ = timeout(drain_timeout, self.emptied()) => {}
            () = stopped => {}
        }
    }

    pub(super) async fn emptied(&self) {
        // Until the workers have let go of the ports, a queued client can still turn up.
        let _ = self.settle().await;
        while self.inventory.plane.connections() > 0 {
            sleep(Duration::from_millis(20)).await;
        }
    }

    pub(super) fn has_retired(&self) -> bool {
        self.inventory.control_sockets.tenure() == Tenure::Retired
    }

    pub(super) async fn withdraw_host_state(&self) {
        let withdrawn = self.inventory.network.host_state.withdraw();
        if timeout(SETTLE_TIMEOUT, withdrawn).await.is_err() {
            warn!("host state may be left behind; run `ringway cleanup`");
        }
    }

    /// Ends the data plane. Returns whether the process must stay until it is told to stop.
    pub(super) async fn finish(&self) -> bool {
        let inventory = &self.inventory;
        self.socket_file.take();
        let connections = inventory.plane.connections();
        if connections > 0 {
            warn!(connections, "resetting the connections that are left");
        }
        inventory.announcer.stop();
        if !inventory.plane.stop(Duration::from_secs(2)) {
            warn!("a worker did not stop");
        }
        // Only now: the resets that end the last connections need it too.
        self.withdraw_host_state().await;
        inventory.access_log.flush(Duration::from_millis(500));
        let must_wait = self.settings.borrow().after_takeover == AfterTakeover::Wait;
        must_wait && self.has_retired() && !inventory.stopping.load(Relaxed)
    }
}
