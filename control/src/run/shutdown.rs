//! Drains the connections, and shuts the process down.

use std::time::Duration;

use ringway_config::schema::{AfterTakeover, Settings};
use ringway_config::text::format_duration;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::signals::ShutdownSignals;
use super::{Process, SETTLE_TIMEOUT, notify};
use crate::lifecycle::Phase;

impl Process {
    pub(super) async fn drain_on_signal(&self, stop: &mut ShutdownSignals) {
        stop.requested().await;
        let Settings {
            drain_delay,
            drain_timeout,
            ..
        } = *self.settings.borrow();
        self.state.lifecycle.set_stopping();
        // The drain waits for any handover to end, so that it closes no socket that is moving.
        let no_handover = || {
            self.state
                .lifecycle
                .wait_for(|phase| phase == Phase::Serving)
        };
        let drain = async {
            // `STOPPING=1` waits too, because systemd would stop the unit and the successor in it.
            no_handover().await;
            notify::stopping();
            info!(
                connections = self.state.plane.connections(),
                drain_delay = %format_duration(drain_delay),
                drain_timeout = %format_duration(drain_timeout),
                "draining"
            );
            sleep(drain_delay).await;
            no_handover().await;
            self.reconciler.borrow_mut().stop_accepting();
            let _ = timeout(drain_timeout, self.wait_no_connections()).await;
            no_handover().await;
        };
        tokio::select! {
            () = drain => {}
            () = stop.forced() => {}
        }
    }

    /// Waits for the connections that could not move to the successor, up to `drain_timeout`.
    pub(super) async fn drain_remaining(&self, stop: &mut ShutdownSignals) {
        let connections = self.state.plane.connections();
        let drain_timeout = self.settings.borrow().drain_timeout;
        if connections > 0 {
            info!(connections, drain_timeout = %format_duration(drain_timeout), "draining what cannot move");
        }
        let stopped = async {
            if !self.state.lifecycle.now().is_stopping {
                stop.requested().await;
                self.state.lifecycle.set_stopping();
            }
            stop.forced().await;
        };
        tokio::select! {
            _ = timeout(drain_timeout, self.wait_no_connections()) => {}
            () = stopped => {}
        }
    }

    pub(super) async fn wait_no_connections(&self) {
        // Until the workers have closed the ports, they can still accept a client from the backlog.
        let _ = self.settle().await;
        self.state.plane.watch_for_idle();
        self.wait_until(|| self.state.plane.connections() == 0)
            .await;
    }

    pub(super) fn has_retired(&self) -> bool {
        self.state.lifecycle.now().phase == Phase::Retired
    }

    pub(super) async fn withdraw_host_state(&self) {
        let withdrawn = self.state.modes.host_state.withdraw();
        if timeout(SETTLE_TIMEOUT, withdrawn).await.is_err() {
            warn!("host state may be left behind; run `ringway cleanup`");
        }
    }

    /// Ends the data plane. Returns whether the process must stay until it is told to stop.
    pub(super) async fn finish(&self) -> bool {
        let state = &self.state;
        self.socket_file.take();
        let connections = state.plane.connections();
        if connections > 0 {
            warn!(connections, "resetting the connections that are left");
        }
        state.announcer.stop();
        if !state.plane.stop(Duration::from_secs(2)) {
            warn!("a worker did not stop");
        }
        let _ = state.state_file.save().await;
        // The host state goes last, because the resets that end the last connections still need it,
        // and the state file has the kernel path's affinity from it.
        self.withdraw_host_state().await;
        state.access_log.flush(Duration::from_millis(500));
        let must_wait = self.settings.borrow().after_takeover == AfterTakeover::Wait;
        must_wait && self.has_retired() && !state.lifecycle.now().is_stopping
    }
}
