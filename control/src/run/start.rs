//! Builds the process from a configuration, and starts to serve it.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::keys::Error;
use ringway_config::load::{Config, Sources};
use ringway_config::schema::Settings;
use ringway_host::process;
use ringway_lb::{BindError, DataPlane};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::reporter::WorkerObserver;
use super::staging::Staging;
use super::{Process, bind_error, cannot_start, log_warnings, notify};
use crate::admin::{self, ControlMsg};
use crate::announce::Announcer;
use crate::error::CommandError;
use crate::fds::InheritedFds;
use crate::handover::Handover;
use crate::http;
use crate::lifecycle::Lifecycle;
use crate::log::{self, AccessLog};
use crate::modes::Modes;
use crate::reconcile::ListenerBindError;
use crate::reconcile::{Event, Reconciler};
use crate::state::ProcessState;
use crate::state_file::StateFile;
use crate::task;
use crate::views::SharedViews;

/// How long a start retries a port that is in use. The io_uring of a killed process keeps its
/// sockets open for some milliseconds.
const BIND_TIMEOUT: Duration = Duration::from_secs(1);

impl Process {
    /// Starts the workers and the log, and makes the parts of the control plane. Nothing is served
    /// yet.
    pub(super) fn new(
        settings: &Settings,
        sources: &Sources,
    ) -> Result<(Self, mpsc::UnboundedReceiver<Event>), CommandError> {
        let progress = Arc::new(tokio::sync::Notify::new());
        let access_log = Arc::new(AccessLog::default());
        let workers = NonZeroUsize::new(settings.workers as usize).unwrap_or(NonZeroUsize::MIN);
        let reporter = WorkerObserver {
            access_log: access_log.clone(),
            progress: progress.clone(),
        };
        // The workers start before any other thread. Starting them grows the descriptor table,
        // which is slow once threads share it: the kernel then waits for an RCU grace period.
        let plane = DataPlane::start(workers, settings.io, Arc::new(reporter));
        log::configure(settings.log_format, settings.log_level);
        log::start(&settings.log_to).map_err(cannot_start)?;
        let plane = plane.map_err(|error| CommandError::Runtime(error.to_string()))?;
        if let Some(refusal) = plane.uring_unavailable() {
            warn!("using epoll, because io_uring is not available: {refusal}");
        }
        let version = crate::VERSION;
        let descriptor_limit = process::descriptor_limit();
        info!(version, engine = %plane.engine(), workers, descriptor_limit, "starting");
        let plane = Arc::new(plane);
        let lifecycle = Lifecycle::default();
        let views = SharedViews::default();
        let modes = Arc::new(Modes::new(settings));
        let inherited_fds = Arc::new(InheritedFds::default());
        let announcer = Arc::new(Announcer::new(
            views.clone(),
            lifecycle.clone(),
            modes.host_state.clone(),
            settings,
            inherited_fds.clone(),
        ));
        let probes = task::runtime_thread("probes").map_err(cannot_start)?;
        let (reconciler, events) = Reconciler::new(
            plane.clone(),
            views.clone(),
            modes.clone(),
            inherited_fds.clone(),
            probes,
        );
        let state = ProcessState {
            state_file: StateFile::new(
                settings.state_file.clone(),
                lifecycle.clone(),
                views.clone(),
                &settings.instance,
            ),
            plane,
            lifecycle,
            views,
            modes,
            announcer,
            access_log,
            cluster: settings.kubernetes.map(|_| Arc::default()),
            dnat_counts: Default::default(),
            config_path: sources.path().cloned(),
            started: (std::time::Instant::now(), std::time::SystemTime::now()),
            healthz: Default::default(),
            livez: Default::default(),
            reloads: Default::default(),
            inherited_counts: Default::default(),
        };
        let state = Arc::new(state);
        let process = Self {
            handover: Arc::new(Handover::new(state.clone(), inherited_fds)),
            state,
            progress,
            reconciler: reconciler.into(),
            settings: settings.clone().into(),
            socket_file: Default::default(),
            predecessor: Default::default(),
            successor_pid: Default::default(),
        };
        Ok((process, events))
    }

    /// Binds every socket and applies the configuration. Returns the addresses of the status page.
    pub(super) async fn start(
        &self,
        config: Config,
        http: &http::Context,
        messages: mpsc::Sender<ControlMsg>,
    ) -> Result<Vec<SocketAddr>, CommandError> {
        let inherited_fds = &self.handover.inherited_fds;
        Staging::check(&self.state, &config)?;
        let mut staging = Staging::default();
        staging
            .prepare(&self.state, inherited_fds, &config, true)
            .await?;
        // A failure to start needs no rollback, since the exit removes all host state.
        let report_sessions = staging.commit(&self.state);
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
                result => break result.map_err(|error| bind_error(&config, &error))?,
            }
        };
        let servers = http::Servers::bind(&config, inherited_fds)?;
        let admin = admin::Server::bind(&config, inherited_fds)?;

        let limit = config.settings.total_max_connections;
        self.reconciler.borrow_mut().limit_connections(limit);
        let notes = self
            .reconciler
            .borrow_mut()
            .commit(change, bound, report_sessions);
        let warnings = config.warnings.iter().chain(&config.startup_warnings);
        log_warnings(warnings.map(Error::to_string).chain(notes));
        // A Kubernetes role does not know its listeners yet, so it claims the host at its first
        // sync.
        if config.settings.kubernetes.is_none() {
            // Direct return must first declare the host state that it adopts, because `claim_host`
            // removes whatever is not declared.
            self.settle().await?;
            self.claim_host();
        }
        self.settle().await?;
        let pages = servers.start(http);
        let admin = admin.map(|server| {
            server.start(
                &http.runtime,
                self.state.clone(),
                &http.control_sockets,
                messages,
            )
        });
        self.socket_file.replace(admin);
        log_listeners(&config);
        drop(config);
        ringway_lb::trim_heap();
        Ok(pages)
    }

    /// Removes what an earlier process has left on the host, and starts to announce. Call it once
    /// every listener is known.
    pub(super) fn claim_host(&self) {
        self.state.announcer.begin();
        self.state.modes.host_state.sweep();
    }

    /// Waits until the cluster's Services are served. It returns at once outside a Kubernetes role.
    pub(super) async fn wait_first_sync(&self) {
        if let Some(sync_status) = &self.state.cluster {
            sync_status.wait_first_sync().await;
        }
    }

    pub(super) async fn notify_ready(&self, also: impl FnOnce()) -> ! {
        self.wait_first_sync().await;
        match &self.state.cluster {
            Some(sync_status) => {
                let sync = sync_status.read();
                if let Some(heard_at) = sync.last_updated.filter(|_| sync.is_from_state_file) {
                    let heard_at = log::timestamp(heard_at);
                    warn!(%heard_at, "serving from the state file until the API server answers");
                }
                info!(services = sync.services, "ready");
            }
            None => {
                let views = self.state.views.lock();
                let listeners = views.listeners.len();
                let pools = views.pools.len();
                info!(listeners, pools, "ready");
            }
        }
        self.state.lifecycle.set_ready();
        notify::ready();
        also();
        std::future::pending().await
    }
}

fn log_listeners(config: &Config) {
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
