//! Reloads, one at a time and all or nothing, and the other orders that change the process.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::keys::{self, Error};
use ringway_config::load::{Config, Sources};
use ringway_config::schema::{Change, Listen, Listener, Settings};
use ringway_host::blocking::BlockingPool;
use ringway_host::files;
use ringway_lb::Protocol;
use rustix::process::{Pid, kill_process};
use tokio::signal::unix::Signal;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::staging::Staging;
use super::{Process, notify, report, unbindable, upgrade};
use crate::admin::ControlMsg;
use crate::error::CommandError;
use crate::log;
use crate::protocol::admin::{CommandResult, Request};
use crate::reconcile::PreparedSockets;

const POLL_GAP: Duration = Duration::from_millis(500);
/// Each file has its own, shorter deadline. This one is for what a library reads by itself.
const LOAD_TIMEOUT: Duration = Duration::from_secs(120);

static LOADS: BlockingPool = BlockingPool::new("config", 4);

/// The file's bytes, or why they cannot be had.
type Reading = keys::Result<Vec<u8>>;

pub(super) struct Reloader<'a> {
    process: &'a Process,
    sources: Arc<Sources>,
    hangups: Signal,
    at_start: Settings,
    may_be_empty: bool,
    /// A digest of the file as last tried, whether or not it was taken.
    tried: u64,
}

impl<'a> Reloader<'a> {
    pub(super) fn new(
        process: &'a Process,
        sources: Sources,
        config: &Config,
        document: Vec<u8>,
        hangups: Signal,
    ) -> Self {
        Self {
            process,
            sources: Arc::new(sources),
            hangups,
            at_start: config.settings.clone(),
            may_be_empty: config.file_is_empty,
            tried: digest(&Ok(document)),
        }
    }

    /// Returns once another process has taken over.
    pub(super) async fn serve(&mut self, mut orders: mpsc::Receiver<ControlMsg>) {
        // The file's digest at the last poll, and for how many polls it has stood.
        let (mut seen, mut polls) = (self.tried, 0_u32);
        let mut poll = std::pin::pin!(sleep(POLL_GAP));
        loop {
            let is_watching =
                self.process.settings.borrow().watch_config && self.sources.path().is_some();
            tokio::select! {
                _ = self.hangups.recv() => {
                    let reading = self.read().await;
                    let _ = self.reload(reading).await;
                }
                Some(order) = orders.recv() => {
                    if self.obey(order, &mut orders).await.is_break() {
                        return self.pass_on_hangup().await;
                    }
                }
                () = &mut poll, if is_watching => {
                    if self.sources.path().is_some_and(|path| files::is_hung(path)) {
                        poll.set(sleep(POLL_GAP));
                        continue;
                    }
                    let reading = self.read().await;
                    let before = std::mem::replace(&mut seen, digest(&reading));
                    polls = if before == seen { polls.saturating_add(1) } else { 0 };
                    if seen != self.tried && polls >= 2 {
                        let _ = self.reload(reading).await;
                    }
                    poll.set(sleep(POLL_GAP));
                }
            }
        }
    }

    /// One that came during the hand-over may be about an edit that the successor has not read.
    async fn pass_on_hangup(&mut self) {
        let heir = self
            .process
            .heir
            .get()
            .and_then(|pid| Pid::from_raw(pid as i32));
        if let (Some(heir), Ok(_)) = (heir, timeout(Duration::ZERO, self.hangups.recv()).await) {
            let _ = kill_process(heir, rustix::process::Signal::HUP);
        }
    }

    async fn obey(
        &mut self,
        order: ControlMsg,
        orders: &mut mpsc::Receiver<ControlMsg>,
    ) -> ControlFlow<()> {
        let has_handed_over = match order {
            ControlMsg::HandOver(successor) => self.process.hand_over(successor).await.1.is_ok(),
            ControlMsg::Change(request, reply) => {
                let is_upgrade = matches!(request, Request::Upgrade);
                let result = match request {
                    Request::Reload => {
                        let reading = self.read().await;
                        self.reload(reading).await
                    }
                    Request::Upgrade => self.upgrade(orders).await,
                    Request::Drain { backend, drained } => self.drain(backend, drained).await,
                };
                let has_handed_over = is_upgrade && result.is_ok();
                let _ = reply.send(result);
                has_handed_over
            }
        };
        match has_handed_over {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    async fn upgrade(
        &mut self,
        orders: &mut mpsc::Receiver<ControlMsg>,
    ) -> Result<CommandResult, CommandError> {
        if self.process.state.lifecycle.now().is_stopping {
            return Err(stopping());
        }
        // The new process would find no one to take over from.
        let named = self.with_sources(Sources::admin_socket).await;
        if named.is_ok_and(|path| path != self.at_start.admin_socket) {
            let cause = "cannot upgrade: admin_socket has changed; change it back, or restart";
            return Err(CommandError::Usage(cause.to_owned()));
        }
        upgrade::run(self.process, orders).await
    }

    async fn drain(
        &self,
        backend: Option<(String, String)>,
        drained: bool,
    ) -> Result<CommandResult, CommandError> {
        let message = match backend {
            Some((pool, backend)) => {
                let names = self
                    .process
                    .reconciler
                    .borrow_mut()
                    .drain(&pool, &backend, drained);
                let names = names
                    .map_err(|error| CommandError::Usage(error.to_string()))?
                    .join(", ");
                self.process.settle().await?;
                format!(
                    "{} {names} in pool {pool}",
                    if drained { "draining" } else { "resumed" }
                )
            }
            None if self.process.state.lifecycle.now().is_stopping => return Err(stopping()),
            None => {
                self.process.state.lifecycle.set_drained(drained);
                let message = if drained {
                    "draining: /healthz fails, and traffic is still served"
                } else {
                    "resumed"
                };
                message.to_owned()
            }
        };
        info!("{message}");
        Ok(CommandResult {
            message,
            warnings: Vec::new(),
        })
    }

    async fn read(&self) -> Reading {
        self.with_sources(Sources::read).await
    }

    /// Runs what reads files off the main thread.
    async fn with_sources<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Sources) -> keys::Result<T> + Send + 'static,
    ) -> keys::Result<T> {
        let sources = self.sources.clone();
        let job = LOADS.run_within(LOAD_TIMEOUT, move || work(&sources));
        job.await.map_err(|error| {
            Error::new(
                &self.sources.origin(),
                format!("cannot load the file: {error}"),
            )
        })?
    }

    async fn reload(&mut self, reading: Reading) -> Result<CommandResult, CommandError> {
        self.tried = digest(&reading);
        if self.process.state.lifecycle.now().is_stopping {
            warn!("no reload, since the process is shutting down");
            return Err(stopping());
        }
        let was_ready = self.process.state.lifecycle.now().is_ready;
        if was_ready {
            notify::reloading();
        }
        let result = self.apply_and_settle(reading).await;
        if was_ready {
            notify::ready();
        }
        result
    }

    async fn apply_and_settle(&self, reading: Reading) -> Result<CommandResult, CommandError> {
        let state = &self.process.state;
        let applied = self.apply(reading).await;
        // Parsing a large file takes many times its size.
        ringway_lb::trim_heap();
        let warnings = match applied {
            Ok(warnings) => warnings,
            Err(failure) => {
                error!("reload refused, and the old configuration serves on: {failure}");
                self.reopen_access_log().await;
                let mut reloads = state.reloads.lock();
                reloads.refused += 1;
                reloads.error = Some(failure.to_string());
                return Err(failure);
            }
        };
        report(warnings.iter().cloned());
        let settled = self.process.settle().await;
        let mut reloads = state.reloads.lock();
        reloads.applied += 1;
        reloads.error = None;
        let unsettled =
            |failure| CommandError::Runtime(format!("the file is in force, but {failure}"));
        settled
            .map_err(unsettled)
            .inspect_err(|failure| error!("{failure}"))?;
        let routes = state.views.lock();
        info!(
            listeners = routes.listeners.len(),
            pools = routes.pools.len(),
            "reloaded"
        );
        let message = match self.sources.path() {
            Some(path) => format!("reloaded {}", path.display()),
            None => "reloaded; the process was started without a file".to_owned(),
        };
        Ok(CommandResult { message, warnings })
    }

    /// Applies all of the file or nothing. Returns the warnings.
    async fn apply(&self, reading: Reading) -> Result<Vec<String>, CommandError> {
        let Process {
            state,
            reconciler,
            settings,
            ..
        } = self.process;
        let config = self.with_sources(|sources| sources.load(&reading?)).await?;
        if state.lifecycle.now().is_stopping {
            return Err(stopping());
        }
        if config.file_is_empty && !self.may_be_empty {
            return Err(Error::new(&self.sources.origin(), "the file is empty").into());
        }
        if config.settings.kubernetes != self.at_start.kubernetes {
            return Err((config
                .explicit
                .error("kubernetes", "this change needs a restart"))
            .into());
        }
        if Staging::check(state, &config)? {
            self.try_new_ports(&config)?;
        }
        let mut staging = Staging::default();
        let (change, bound) = match self.stage(&config, &mut staging).await {
            Ok(staged) => staged,
            Err(failure) => {
                staging.roll_back(state).await;
                return Err(failure);
            }
        };

        log::configure(config.settings.log_format, config.settings.log_level);
        let report_sessions = staging.commit(state);
        let mut reconciler = reconciler.borrow_mut();
        reconciler.resolve_again();
        let notes = reconciler.commit(change, bound, report_sessions);
        let restart_needed = self.at_start.needing_restart(&config.settings);
        let unapplied = restart_needed
            .iter()
            .map(|key| config.explicit.error(key, "this change needs a restart"));
        let warnings = unapplied
            .chain(config.warnings.iter().cloned())
            .map(|warning| warning.to_string());
        let warnings = warnings.chain(notes).collect();
        state.reloads.lock().restart_needed = restart_needed;
        settings.replace(config.settings);
        Ok(warnings)
    }

    /// Binds last, because a new socket beside one that serves takes clients from it at once.
    async fn stage(
        &self,
        config: &Config,
        staging: &mut Staging,
    ) -> Result<(Change, PreparedSockets), CommandError> {
        let state = &self.process.state;
        // In a Kubernetes role, a change of `announce` needs a restart.
        let may_start_announcer = config.settings.kubernetes.is_none();
        staging
            .prepare(
                state,
                &self.process.handover.inherited_fds,
                config,
                may_start_announcer,
            )
            .await?;
        if state.lifecycle.now().is_stopping {
            return Err(stopping());
        }
        let change = self.change_to(config);
        let bound = self.process.reconciler.borrow().bind(&change);
        Ok((change, bound.map_err(|error| unbindable(config, &error))?))
    }

    /// Finds a port that is taken before the host is touched. It leaves out the ports that we
    /// serve on some address, where a trial would take clients.
    fn try_new_ports(&self, config: &Config) -> Result<(), CommandError> {
        let reconciler = self.process.reconciler.borrow();
        let listeners = reconciler.desired().listeners.values();
        let served: HashSet<_> = listeners.flat_map(|listener| ports(listener)).collect();
        let is_apart = |listener: &Listener| !ports(listener).any(|port| served.contains(&port));
        let mut change = self.change_to(config);
        change
            .listeners
            .retain(|(_, listener)| listener.as_deref().is_some_and(is_apart));
        let bound = reconciler.bind(&change);
        bound.map(drop).map_err(|error| unbindable(config, &error))
    }

    fn change_to(&self, config: &Config) -> Change {
        let reconciler = self.process.reconciler.borrow();
        match config.settings.kubernetes {
            Some(_) => Change::default(),
            None => reconciler.desired().change_to(&config.desired),
        }
    }

    /// Log rotation must not depend on the file being good.
    async fn reopen_access_log(&self) {
        let Some(destination) = self.process.settings.borrow().access_log.clone() else {
            return;
        };
        match crate::log::LogFile::open(&destination).await {
            Ok(file) => self.process.state.access_log.write_to(Some(file)),
            Err(error) => {
                warn!("cannot reopen {destination}, so the access log stays where it was: {error}")
            }
        }
    }
}

fn ports(listener: &Listener) -> impl Iterator<Item = (Protocol, u16)> {
    let addresses = listener.sockets().iter().flat_map(Listen::addresses);
    addresses.map(|address| (address.protocol, address.port))
}

fn digest(reading: &Reading) -> u64 {
    let mut hasher = DefaultHasher::new();
    reading.as_ref().ok().hash(&mut hasher);
    hasher.finish()
}

fn stopping() -> CommandError {
    CommandError::Runtime("the process is shutting down".to_owned())
}
