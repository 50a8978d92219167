//! From a configuration to a process that serves it.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::keys::Error;
use ringway_config::load::{Config, Sources};
use ringway_config::schema::Settings;
use ringway_host::process;
use ringway_lb::{BindError, DataPlane};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::reporter::Reporter;
use super::staging::Staging;
use super::{Process, cannot_start, notify, report, unbindable};
use crate::admin::{self, ControlMsg};
use crate::error::CommandError;
use crate::http;
use crate::log::{self, AccessLog};
use crate::modes::Modes;
use crate::reconcile::ListenerBindError;
use crate::state::ProcessState;

/// A killed predecessor's rings keep its ports for some milliseconds.
const BIND_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn start_plane(
    settings: &Settings,
    sources: &Sources,
) -> Result<Arc<ProcessState>, CommandError> {
    let access_log = Arc::new(AccessLog::default());
    let workers = NonZeroUsize::new(settings.workers as usize).unwrap_or(NonZeroUsize::MIN);
    // Before any other thread, the log's included, while the descriptor table grows quickly.
    let plane = DataPlane::start(workers, settings.io, Arc::new(Reporter(access_log.clone())));
    log::configure(settings.log_format, settings.log_level);
    log::start().map_err(cannot_start)?;
    let plane = plane.map_err(|error| CommandError::Runtime(error.to_string()))?;
    if let Some(refusal) = plane.uring_unavailable() {
        warn!("using epoll, because io_uring is not available: {refusal}");
    }
    let (version, descriptor_limit) = (crate::VERSION, process::descriptor_limit());
    info!(version, engine = %plane.engine(), workers, descriptor_limit, "starting");
    Ok(Arc::new(ProcessState::new(
        plane,
        Modes::new(settings),
        access_log,
        sources.path().cloned(),
    )))
}

impl Process {
    /// Returns the addresses of the status page.
    pub(super) async fn start(
        &self,
        config: Config,
        http: &Handle,
        orders: mpsc::Sender<ControlMsg>,
    ) -> Result<Vec<SocketAddr>, CommandError> {
        let inherited_fds = &self.inventory.inherited_fds;
        Staging::check(&self.inventory, &config)?;
        let mut staging = Staging::default();
        staging.prepare(&self.inventory, &config, true).await?;
        // A failure to start needs no rollback, since the exit removes all host state.
        let report_sessions = staging.commit(&self.inventory);
        let change = self
            .reconciler
            .borrow()
            .desired()
            .change_to(&config.desired);
        let deadline = Instant::now() + BIND_TIMEOUT;
        let bound = loop {
            let result = self.reconciler.borrow().bind(&change);
            match result {
                Err(ListenerBindError {
                    cause: BindError::InUse(_),
                    ..
                }) if Instant::now() < deadline => {
                    sleep(Duration::from_millis(10)).await;
                }
                result => break result.map_err(|error| unbindable(&config, &error))?,
            }
        };
        let servers = http::Servers::bind(&config, inherited_fds)?;
        let admin = admin::Server::bind(&config, inherited_fds)?;

        let notes = self
            .reconciler
            .borrow_mut()
            .commit(change, bound, report_sessions);
        let warnings = config.warnings.iter().chain(&config.startup_warnings);
        report(warnings.map(Error::to_string).chain(notes));
        // A role has yet to hear what it must serve, and does the rest itself.
        if config.settings.kubernetes.is_none() {
            // Direct return first declares what it adopts.
            self.settle().await?;
            self.inventory.network.host_state.sweep();
            self.inventory.announcer.begin();
        }
        self.settle().await?;
        let pages = servers.start(http, &self.inventory);
        let admin = admin.map(|server| server.start(http, self.inventory.clone(), orders));
        self.socket_file.replace(admin);
        announce_listeners(&config);
        drop(config);
        ringway_lb::trim_heap();
        Ok(pages)
    }

    /// At once, outside a Kubernetes role.
    pub(super) async fn knows_the_cluster(&self) {
        let sync_status = self.inventory.cluster.get();
        while sync_status.is_some_and(|sync_status| sync_status.read().last_updated.is_none()) {
            sleep(Duration::from_millis(5)).await;
        }
    }

    pub(super) async fn announce_readiness(&self, also: impl FnOnce()) -> ! {
        self.knows_the_cluster().await;
        match self.inventory.cluster.get() {
            Some(sync_status) => info!(services = sync_status.read().services, "ready"),
            None => {
                let routes = self.inventory.views();
                let (listeners, pools) = (routes.listeners.len(), routes.pools.len());
                info!(listeners, pools, "ready");
            }
        }
        self.is_ready.set(true);
        notify::ready();
        also();
        std::future::pending().await
    }
}

fn announce_listeners(config: &Config) {
    const MAX_LINES: usize = 20;
    for (name, listener) in config.desired.listeners.iter().take(MAX_LINES) {
        let addresses: Vec<String> = listener.listen.iter().map(ToString::to_string).collect();
        info!(
            listener = &**name,
            on = addresses.join(","),
            pool = listener.pools().collect::<Vec<_>>().join(","),
            "listening"
        );
    }
}
