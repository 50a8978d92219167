//! Runs the process on the main thread: start or take over, serve, reload, drain or hand over,
//! exit.

mod backends;
mod cert_reload;
mod changes;
mod cuts;
mod drain;
mod handover;
pub(crate) mod notify;
mod recovery;
mod reload;
mod reporter;
mod shutdown;
pub(crate) mod signals;
mod staging;
mod start;
mod upgrade;
mod watchdog;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::keys::Error;
use ringway_config::load::{Config, Sources};
use ringway_config::schema::Settings;
use ringway_host::process;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use self::reload::Reloader;
use self::signals::{ReloadSignals, ShutdownSignals};
use crate::error::CommandError;
use crate::handover::{Handover, Receiver};
use crate::http;
use crate::reconcile::{Event, ListenerBindError, Reconciler};
use crate::roles::edge::EdgeRole;
use crate::roles::node::NodeRole;
use crate::state::ProcessState;
use crate::state_file::Stored;
use crate::{admin, task};

const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves until told to stop. `ready` is given the addresses of the status page.
pub(crate) fn run(
    sources: Sources,
    takeover: bool,
    ready: impl FnOnce(&[SocketAddr]),
) -> Result<(), CommandError> {
    process::raise_descriptor_limit();
    let runtime = task::runtime().map_err(cannot_start)?;
    let result = runtime.block_on(serve(sources, takeover, ready));
    // A plain drop would wait for blocking work, which may hang for ever.
    runtime.shutdown_background();
    result
}

async fn serve(
    sources: Sources,
    takeover: bool,
    ready: impl FnOnce(&[SocketAddr]),
) -> Result<(), CommandError> {
    let signals = ReloadSignals::listen().map_err(cannot_start)?;
    let document = sources.read()?;
    let config = sources.load(&document)?;
    let predecessor = if takeover {
        Receiver::call(config.takeover_socket()?)?
    } else {
        None
    };
    let mut stop = ShutdownSignals::listen().map_err(cannot_start)?;
    let (process, events) = Process::new(&config.settings, &sources).inspect_err(|error| {
        if let Some(old) = &predecessor {
            old.refuse(error);
        }
    })?;
    process.predecessor.replace(predecessor);
    let reloader = Reloader::new(&process, sources, &config, document, signals);

    let lifetime = async {
        let result = process
            .start_and_serve(config, reloader, &mut stop, ready)
            .await;
        match (&result, process.predecessor.take()) {
            (Err(error), Some(old)) => process.abort_takeover(&old, error, &mut stop).await,
            (Ok(()), _) if process.has_retired() => process.drain_remaining(&mut stop).await,
            _ => {}
        }
        result
    };
    let result = tokio::select! {
        result = lifetime => result,
        () = process.reconcile(events) => Ok(()),
        () = watchdog::watch(&process) => Ok(()),
        () = cert_reload::watch(&process) => Ok(()),
        never = notify::feed_watchdog(&process.state.lifecycle) => never,
    };
    let must_wait = process.finish().await;
    // A start that fails must not end the flows that have outlived a crash.
    process.state.modes.offload.stop(result.is_err());
    drop(process);
    if result.is_ok() && must_wait {
        info!("waiting for SIGTERM, as after_takeover says");
        stop.requested().await;
    }
    result?;
    info!("stopped");
    Ok(())
}

/// The state that the main thread's tasks share.
struct Process {
    state: Arc<ProcessState>,
    handover: Arc<Handover>,
    /// Notified when a worker has settled on a snapshot, or when the last connection has ended.
    progress: Arc<Notify>,
    reconciler: RefCell<Reconciler>,
    /// The settings of the last configuration that was loaded.
    settings: RefCell<Settings>,
    socket_file: RefCell<Option<admin::SocketFile>>,
    /// The old process, until this one has taken over from it.
    predecessor: RefCell<Option<Receiver>>,
    /// The process that has taken over from this one, unless it is in another PID namespace.
    successor_pid: Cell<Option<u32>>,
}

impl Process {
    /// Starts or takes over, and serves until it has drained or handed over.
    async fn start_and_serve(
        &self,
        config: Config,
        mut reloader: Reloader<'_>,
        stop: &mut ShutdownSignals,
        ready: impl FnOnce(&[SocketAddr]),
    ) -> Result<(), CommandError> {
        let Self {
            state, reconciler, ..
        } = self;
        let predecessor = self.predecessor.borrow().clone();
        if let Some(old) = &predecessor {
            self.inherit(old)?;
        }
        let (messages, received) = mpsc::channel(admin::MAX_CLIENTS);
        let sync_status = state.cluster.clone().unwrap_or_default();
        let node = NodeRole::start(
            &config,
            reconciler,
            &state.modes,
            sync_status.clone(),
            &state.state_file,
        )
        .await?;
        let edge = EdgeRole::start(&config, reconciler, state, sync_status).await?;
        let has_role = config.settings.kubernetes.is_some();
        if !has_role {
            state.state_file.open_without_role();
        }
        reconciler
            .borrow_mut()
            .restore(state.state_file.take_stored());
        let http = http::Context {
            runtime: task::runtime_thread("http").map_err(cannot_start)?,
            process: state.clone(),
            control_sockets: self.handover.control_sockets.clone(),
            inherited_fds: self.handover.inherited_fds.clone(),
        };
        let pages = self.start(config, &http, messages).await?;
        if !has_role {
            state.state_file.start_writing().await;
        }
        let on_first_sync = async || {
            self.wait_until(|| state.plane.is_settled()).await;
            self.claim_host();
            reconciler.borrow_mut().restore(Stored::default());
            state.state_file.start_writing().await;
        };
        let services = async {
            match (node, edge) {
                (Some(node), _) => node.serve(reconciler, http, on_first_sync).await,
                (_, Some(edge)) => edge.serve(reconciler, &self.settings, on_first_sync).await,
                (None, None) => std::future::pending().await,
            }
        };
        let serving = async {
            if let Some(old) = predecessor {
                self.take_over(&old, stop).await?;
                self.predecessor.take();
            }
            tokio::select! {
                // The branches are tried in order, so a handover during a drain retires the process
                // properly.
                biased;
                never = self.notify_ready(|| ready(&pages)) => never,
                never = self.adopt_orphans() => never,
                () = reloader.serve(received) => {
                    state.modes.offload.stop(true);
                    self.retire().await;
                }
                () = self.drain_on_signal(stop) => {}
            }
            Ok(())
        };
        tokio::select! {
            result = serving => result,
            Err(error) = services => Err(error),
        }
    }

    async fn reconcile(&self, mut events: mpsc::UnboundedReceiver<Event>) {
        let mut batch = Vec::new();
        while events.recv_many(&mut batch, usize::MAX).await > 0 {
            let began = Instant::now();
            let has_failover = batch.iter().any(|it| matches!(it, Event::Failover(_)));
            {
                let mut reconciler = self.reconciler.borrow_mut();
                for event in std::mem::take(&mut batch) {
                    reconciler.handle(event);
                }
                reconciler.publish();
            }
            if has_failover {
                self.state.state_file.save_soon();
            }
            // The pause gathers a storm of events into batches, and limits their cost to a third of
            // a core.
            sleep((2 * began.elapsed()).min(Duration::from_millis(200))).await;
        }
    }

    /// Waits for a condition that comes true only when a worker reports progress.
    async fn wait_until(&self, condition: impl Fn() -> bool) {
        loop {
            let progress = self.progress.notified();
            if condition() {
                return;
            }
            progress.await;
        }
    }

    /// Waits until the workers and the host serve what was last committed.
    async fn settle(&self) -> Result<(), CommandError> {
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        let workers = self.wait_until(|| self.reconciler.borrow().is_settled());
        timeout_at(deadline, workers).await.map_err(|_| {
            CommandError::Runtime(format!(
                "a worker has not taken up the change after {SETTLE_TIMEOUT:?}; it is stalled"
            ))
        })?;
        let modes = &self.state.modes;
        let host = async {
            modes.host_state.caught_up().await;
            modes.direct.applied().await
        };
        let applied = timeout_at(deadline, host).await.map_err(|_| {
            CommandError::Runtime(format!(
                "the host has not taken up the change after {SETTLE_TIMEOUT:?}; `nft` is slow or hangs"
            ))
        })?;
        applied.map_err(|error| CommandError::Runtime(format!("direct_return: {error}")))
    }
}

fn bind_error(
    config: &Config,
    ListenerBindError { listener, cause }: &ListenerBindError,
) -> CommandError {
    let error = Error::new(&config.listen_origins[listener], cause.to_string());
    CommandError::Runtime(error.within(listener).within("listener").to_string())
}

/// Logs warnings about a configuration, of which a generated one can have thousands.
fn log_warnings(warnings: impl IntoIterator<Item = String>) {
    const MAX_LINES: usize = 50;
    let mut warnings = warnings.into_iter();
    for warning in warnings.by_ref().take(MAX_LINES) {
        warn!("{warning}");
    }
    match warnings.count() {
        0 => {}
        more => warn!("{more} more warnings; `ringway check` lists them"),
    }
}

fn cannot_start(error: std::io::Error) -> CommandError {
    CommandError::Runtime(format!("cannot start: {error}"))
}
