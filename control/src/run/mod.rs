//! The life of a running process: start or take over, serve, reload, drain or hand over, exit.
//!
//! Besides the workers there are three threads, so that none of their jobs can hold up another:
//! the main one reconciles and takes signals, `http` answers HTTP and the admin socket, and
//! `probes` runs health checks and DNS. A Kubernetes role adds one for the API server.

mod cert_reload;
mod handover;
mod notify;
mod reload;
mod reporter;
mod shutdown;
mod signals;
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
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use self::reload::Reloader;
use self::signals::Stop;
use self::start::start_plane;
use crate::error::CommandError;
use crate::handover::Receiver;
use crate::reconcile::{Event, ListenerBindError, Reconciler};
use crate::roles::edge::EdgeRole;
use crate::roles::node::NodeRole;
use crate::state::ProcessState;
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
    // A read of the file may hang for ever.
    runtime.shutdown_background();
    result
}

async fn serve(
    sources: Sources,
    takeover: bool,
    ready: impl FnOnce(&[SocketAddr]),
) -> Result<(), CommandError> {
    let hangups = signals::hangups().map_err(cannot_start)?;
    let document = sources.read()?;
    let config = sources.load(&document)?;
    let predecessor = match takeover {
        true => Receiver::call(config.takeover_socket()?)?,
        false => None,
    };
    let mut stop = Stop::listen().map_err(cannot_start)?;
    let inventory = start_plane(&config.settings, &sources)
        .inspect_err(|failure| predecessor.iter().for_each(|old| old.refuse(failure)))?;
    let probes = task::runtime_thread("probes").map_err(cannot_start)?;
    let (reconciler, events) = Reconciler::new(inventory.clone(), probes);
    let process = Process {
        inventory: inventory.clone(),
        reconciler: RefCell::new(reconciler),
        settings: RefCell::new(config.settings.clone()),
        socket_file: RefCell::default(),
        predecessor: RefCell::new(predecessor),
        heir: Cell::default(),
        is_ready: Cell::default(),
        handing_over: Mutex::default(),
    };
    let reloader = Reloader::new(&process, sources, &config, document, hangups);

    let life = async {
        let result = process
            .hold_office(config, reloader, &mut stop, ready)
            .await;
        match (&result, process.predecessor.take()) {
            (Err(failure), Some(old)) => process.give_up(&old, failure, &mut stop).await,
            (Ok(()), _) if process.has_retired() => process.drain_the_rest(&mut stop).await,
            _ => {}
        }
        result
    };
    let result = tokio::select! {
        result = life => result,
        () = process.reconcile(events) => Ok(()),
        () = watchdog::watch(&process) => Ok(()),
        () = cert_reload::watch(&process) => Ok(()),
        never = notify::feed_watchdog(&inventory) => never,
    };
    let must_wait = process.finish().await;
    drop(process);
    if result.is_ok() && must_wait {
        info!("waiting for SIGTERM, as after_takeover says");
        stop.asked().await;
    }
    result.inspect(|()| info!("stopped"))
}

/// What the main thread's jobs share.
struct Process {
    inventory: Arc<ProcessState>,
    reconciler: RefCell<Reconciler>,
    /// As last loaded.
    settings: RefCell<Settings>,
    socket_file: RefCell<Option<admin::SocketFile>>,
    /// Until we have taken over from it.
    predecessor: RefCell<Option<Receiver>>,
    /// The process that has taken over from us, if we can see it.
    heir: Cell<Option<u32>>,
    is_ready: Cell<bool>,
    /// Locked meanwhile, since a drain must not close what is on its way.
    handing_over: Mutex<()>,
}

impl Process {
    /// Starts or takes over, and serves until it has drained or handed over.
    async fn hold_office(
        &self,
        config: Config,
        mut reloader: Reloader<'_>,
        stop: &mut Stop,
        ready: impl FnOnce(&[SocketAddr]),
    ) -> Result<(), CommandError> {
        let Self {
            inventory,
            reconciler,
            ..
        } = self;
        let predecessor = self.predecessor.borrow().clone();
        predecessor.iter().try_for_each(|old| self.inherit(old))?;
        let (orders, received) = mpsc::channel(admin::MAX_CLIENTS);
        let node = NodeRole::start(&config, reconciler, inventory).await?;
        let edge = EdgeRole::start(&config, inventory).await?;
        let http = task::runtime_thread("http").map_err(cannot_start)?;
        let pages = self.start(config, &http, orders).await?;
        let services = async {
            match (node, edge) {
                (Some(node), _) => node.serve(reconciler, inventory, http).await,
                (_, Some(edge)) => edge.serve(reconciler, inventory).await,
                (None, None) => std::future::pending().await,
            }
        };
        let office = async {
            if let Some(old) = predecessor {
                self.take_over(&old, stop).await?;
                self.predecessor.take();
            }
            tokio::select! {
                // A hand-over that ends a drain must not be taken for that drain's end.
                biased;
                never = self.announce_readiness(|| ready(&pages)) => never,
                () = reloader.serve(received) => self.step_down().await,
                () = self.drain_on(stop) => {}
            }
            Ok(())
        };
        tokio::select! {
            result = office => result,
            Err(failure) = services => Err(failure),
        }
    }

    async fn reconcile(&self, mut events: mpsc::UnboundedReceiver<Event>) {
        let mut batch = Vec::new();
        while events.recv_many(&mut batch, usize::MAX).await > 0 {
            let began = Instant::now();
            {
                let mut reconciler = self.reconciler.borrow_mut();
                std::mem::take(&mut batch)
                    .into_iter()
                    .for_each(|event| reconciler.handle(event));
                reconciler.publish();
            }
            // In a storm of changes, this gathers them and keeps us to a third of a core.
            sleep((2 * began.elapsed()).min(Duration::from_millis(200))).await;
        }
    }

    /// Waits until the workers and the host serve what was last committed.
    async fn settle(&self) -> Result<(), CommandError> {
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        let workers = async {
            while !self.reconciler.borrow().is_settled() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout_at(deadline, workers).await.map_err(|_| {
            CommandError::Runtime(format!(
                "a worker has not taken up the change after {SETTLE_TIMEOUT:?}; it is stalled"
            ))
        })?;
        let network = &self.inventory.network;
        let host = async {
            network.host_state.caught_up().await;
            network.direct.applied().await
        };
        let applied = timeout_at(deadline, host).await.map_err(|_| {
            CommandError::Runtime(format!(
                "the host has not taken up the change after {SETTLE_TIMEOUT:?}; `nft` is slow or hangs"
            ))
        })?;
        applied.map_err(|error| CommandError::Runtime(format!("direct_return: {error}")))
    }
}

fn unbindable(
    config: &Config,
    ListenerBindError { listener, cause }: &ListenerBindError,
) -> CommandError {
    let error = Error::new(&config.listen_origins[listener], cause.to_string());
    CommandError::Runtime(error.within(listener).within("listener").to_string())
}

/// Logs warnings about a configuration, of which a generated one can have thousands.
fn report(warnings: impl IntoIterator<Item = String>) {
    const MAX_LINES: usize = 50;
    let mut warnings = warnings.into_iter();
    warnings
        .by_ref()
        .take(MAX_LINES)
        .for_each(|warning| warn!("{warning}"));
    match warnings.count() {
        0 => {}
        more => warn!("{more} more warnings; `ringway check` lists them"),
    }
}

fn cannot_start(error: std::io::Error) -> CommandError {
    CommandError::Runtime(format!("cannot start: {error}"))
}
