//! Starts and stops offload: the BPF programs, their pinned maps and the thread that tends them.
//!
//! Offload is never a reason to refuse a configuration. If it cannot start, every flow stays in the
//! relay.

pub(crate) mod leftovers;
mod running;

use std::sync::Arc;

use parking_lot::Mutex;
use ringway_config::load::Config;
use ringway_config::schema::{OffloadMode, Settings};
use ringway_host::blocking::BlockingPool;
use ringway_host::tc_programs;
use ringway_lb::DataPlane;
use ringway_offload::{Pins, Programs};
use tokio::sync::watch;
use tracing::{info, warn};

pub(crate) use self::running::Running;
use self::running::{Params, StartError};

static THREADS: BlockingPool = BlockingPool::new("offload-start", 1);

pub(crate) struct Offload {
    params: Params,
    running: watch::Sender<Option<Arc<Running>>>,
    /// Why the last start failed, so that a reload does not repeat the warning.
    last_failure: Mutex<Option<String>>,
}

impl Offload {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            params: Params {
                instance: settings.instance.clone(),
                pins: settings.offload_pins.clone(),
                max_flows: settings.offload_max_flows,
            },
            running: watch::Sender::default(),
            last_failure: Mutex::default(),
        }
    }

    /// Starts offload if a listener asks for it, or if another process has left flows in the maps.
    /// Returns whether a listener had asked for it before.
    pub(crate) async fn prepare(
        &self,
        config: &Config,
        plane: &Arc<DataPlane>,
        is_taking_over: bool,
    ) -> bool {
        let mut listeners = config.desired.listeners.values();
        let is_wanted = listeners.any(|listener| listener.offload == OffloadMode::Auto);
        if let Some(running) = self.running() {
            return running.set_wanted(is_wanted);
        }
        let Params { instance, pins, .. } = &self.params;
        let has_leftovers = || {
            Programs::check_support().is_ok()
                && (Pins::instances(pins).contains(&instance.to_string())
                    || tc_programs::attached(instance).is_some())
        };
        if !is_wanted && !has_leftovers() {
            return false;
        }
        let (params, plane) = (self.params.clone(), plane.clone());
        let start = move || Running::start(params, plane, is_wanted, is_taking_over);
        let result = match config.settings.kubernetes {
            Some(_) => Err(StartError::Role),
            None => THREADS.run(start).await.unwrap_or_else(|it| Err(it.into())),
        };
        match result {
            Ok(running) => {
                info!(
                    "offload is on; the packets of offloaded flows pass no firewall of this host"
                );
                self.running.send_replace(Some(running));
            }
            Err(error) if is_wanted => {
                let cause = error.to_string();
                if self.last_failure.lock().replace(cause.clone()).as_ref() != Some(&cause) {
                    warn!("every flow stays in the relay, because offload cannot start: {cause}");
                }
            }
            Err(_) => {}
        }
        false
    }

    pub(crate) fn running(&self) -> Option<Arc<Running>> {
        self.running.borrow().clone()
    }

    pub(crate) async fn wait_running(&self) -> Arc<Running> {
        let mut changes = self.running.subscribe();
        let running = changes.wait_for(Option::is_some).await;
        let running = running.ok().and_then(|running| running.clone());
        running.expect("the sender is ours")
    }

    /// The id of the maps that a successor must share, if flows are in them or may soon be.
    pub(crate) fn table_in_use(&self) -> Option<u32> {
        let running = self.running().filter(|running| running.is_in_use())?;
        Some(running.table.id())
    }

    /// Lets go of the programs and maps, and removes them unless another process has them. With
    /// `spare_flows`, they also stay while they carry some flow, for the next process to adopt.
    pub(crate) fn stop(&self, spare_flows: bool) {
        if let Some(running) = self.running.send_replace(None) {
            running.stop(spare_flows);
        }
    }
}
