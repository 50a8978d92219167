//! Sets up the logs, the host state and the announcer for a configuration, so that a refused
//! reload can undo them.

use ringway_config::load::Config;
use ringway_config::schema::LogDestination;

use crate::error::CommandError;
use crate::lifecycle::Phase;
use crate::log::{self, LogFile};
use crate::modes::Preparation;
use crate::state::ProcessState;

/// The steps that have been done. The caller must commit them or roll them back.
#[derive(Default)]
pub(super) struct Staging {
    /// `None` stands for stderr.
    process_log: Option<LogFile>,
    access_log: Option<LogFile>,
    modes: Preparation,
    started_announcer: bool,
    /// Whether a listener asked for offload before this configuration.
    wanted_offload: Option<bool>,
}

impl Staging {
    /// Makes the checks that need no change to the host. Returns whether `prepare` would add host
    /// state or start the announcer.
    pub(super) fn check(state: &ProcessState, config: &Config) -> Result<bool, CommandError> {
        let is_new = state.modes.check(config)?;
        Ok(state.announcer.method_to_start(config)?.is_some() || is_new)
    }

    /// Does the steps. After an error, `self` still holds those that were done.
    pub(super) async fn prepare(
        &mut self,
        state: &ProcessState,
        inherited_fds: &crate::fds::InheritedFds,
        config: &Config,
        may_start_announcer: bool,
    ) -> Result<(), CommandError> {
        let open = async |key, destination: &LogDestination| {
            LogFile::open(destination).await.map_err(|error| {
                let cause = format!("cannot open {destination}: {error}");
                config.explicit.error(key, cause)
            })
        };
        if config.settings.log_to != LogDestination::Stderr {
            self.process_log = Some(open("log_to", &config.settings.log_to).await?);
        }
        if let Some(destination) = &config.settings.access_log {
            self.access_log = Some(open("access_log", destination).await?);
        }
        let modes = &state.modes;
        modes
            .prepare(config, inherited_fds, &mut self.modes)
            .await?;
        if may_start_announcer && let Some(method) = state.announcer.method_to_start(config)? {
            state.announcer.start(&config.settings, method).await?;
            self.started_announcer = true;
        }
        let is_taking_over = state.lifecycle.now().phase == Phase::TakingOver;
        let offload = modes.offload.prepare(config, &state.plane, is_taking_over);
        self.wanted_offload = Some(offload.await);
        Ok(())
    }

    /// Puts the steps into effect. Returns whether there is an access log.
    pub(super) fn commit(self, state: &ProcessState) -> bool {
        let has_access_log = self.access_log.is_some();
        log::write_to(self.process_log);
        state.access_log.write_to(self.access_log);
        state.modes.commit(self.modes);
        has_access_log
    }

    pub(super) async fn roll_back(self, state: &ProcessState) {
        if self.started_announcer {
            state.announcer.stop();
        }
        if let Some((running, wanted)) = state.modes.offload.running().zip(self.wanted_offload) {
            running.set_wanted(wanted);
        }
        state.modes.roll_back(self.modes).await;
        for file in self.access_log.into_iter().chain(self.process_log) {
            file.discard().await;
        }
    }
}
