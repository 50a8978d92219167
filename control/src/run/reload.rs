//! Reloads the configuration, one reload at a time and all or nothing.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use ringway_config::keys::{self, Error};
use ringway_config::load::{Config, Files, Sources};
use ringway_config::schema::{Change, Listen, Listener, Settings};
use ringway_host::blocking::BlockingPool;
use ringway_host::files;
use ringway_lb::Protocol;
use rustix::process::{Pid, kill_process};
use tokio::signal::unix::Signal;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::drain::stopping;
use super::staging::Staging;
use super::{Process, bind_error, log_warnings, notify, upgrade};
use crate::admin::ControlMsg;
use crate::error::CommandError;
use crate::log;
use crate::protocol::admin::{CommandResult, Request};
use crate::reconcile::PreparedSockets;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The timeout for loading the whole configuration. It covers the files that a library reads by
/// itself; each of our own reads has a shorter timeout.
const LOAD_TIMEOUT: Duration = Duration::from_secs(120);

static LOADS: BlockingPool = BlockingPool::new("config", 4);

/// The files' bytes, or the error from reading the main one.
type FileContents = keys::Result<Files>;

pub(super) struct Reloader<'a> {
    process: &'a Process,
    sources: Arc<Sources>,
    hangups: Signal,
    at_start: Settings,
    may_be_empty: bool,
    /// A digest of the file at the last reload, whether that was applied or refused.
    tried: u64,
}

impl<'a> Reloader<'a> {
    pub(super) fn new(
        process: &'a Process,
        sources: Sources,
        config: &Config,
        document: Files,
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

    /// Serves SIGHUP, the admin socket's commands and `watch_config`. Returns once another process
    /// has taken over.
    pub(super) async fn serve(&mut self, mut messages: mpsc::Receiver<ControlMsg>) {
        // A changed file is reloaded only after two more polls find it the same, so that a
        // half-written file is not loaded.
        let mut seen = self.tried;
        let mut polls = 0_u32;
        let mut poll = std::pin::pin!(sleep(POLL_INTERVAL));
        loop {
            let is_watching =
                self.process.settings.borrow().watch_config && self.sources.path().is_some();
            tokio::select! {
                _ = self.hangups.recv() => {
                    let _ = self.reload(self.read().await).await;
                }
                Some(message) = messages.recv() => {
                    if self.handle_message(message, &mut messages).await {
                        return self.pass_on_hangup().await;
                    }
                }
                () = &mut poll, if is_watching => {
                    if self.sources.path().is_some_and(|path| files::is_hung(path)) {
                        poll.set(sleep(POLL_INTERVAL));
                        continue;
                    }
                    let contents = self.read().await;
                    let before = std::mem::replace(&mut seen, digest(&contents));
                    polls = if before == seen { polls.saturating_add(1) } else { 0 };
                    if seen != self.tried && polls >= 2 {
                        let _ = self.reload(contents).await;
                    }
                    poll.set(sleep(POLL_INTERVAL));
                }
            }
        }
    }

    /// Forwards a SIGHUP that arrived during the handover to the successor, which may have read the
    /// file before it was edited.
    async fn pass_on_hangup(&mut self) {
        if let Some(pid) = self.process.successor_pid.get()
            && let Some(pid) = Pid::from_raw(pid as i32)
            && timeout(Duration::ZERO, self.hangups.recv()).await.is_ok()
        {
            let _ = kill_process(pid, rustix::process::Signal::HUP);
        }
    }

    /// Returns whether another process has taken over.
    async fn handle_message(
        &mut self,
        message: ControlMsg,
        messages: &mut mpsc::Receiver<ControlMsg>,
    ) -> bool {
        let (request, reply) = match message {
            ControlMsg::HandOver(successor) => {
                return self.process.hand_over(successor).await.1.is_ok();
            }
            ControlMsg::Change(request, reply) => (request, reply),
        };
        let is_upgrade = matches!(request, Request::Upgrade);
        let result = match request {
            Request::Reload => self.reload(self.read().await).await,
            Request::Upgrade => self.upgrade(messages).await,
            Request::Drain { backend, drained } => self.process.drain(backend, drained).await,
        };
        let has_handed_over = is_upgrade && result.is_ok();
        let _ = reply.send(result);
        has_handed_over
    }

    async fn upgrade(
        &mut self,
        messages: &mut mpsc::Receiver<ControlMsg>,
    ) -> Result<CommandResult, CommandError> {
        if self.process.state.lifecycle.now().is_stopping {
            return Err(stopping());
        }
        // With another admin socket, the new process would find no process to take over from.
        let named = self.with_sources(Sources::admin_socket).await;
        if named.is_ok_and(|path| path != self.at_start.admin_socket) {
            let cause = "cannot upgrade: admin_socket has changed; change it back, or restart";
            return Err(CommandError::Usage(cause.to_owned()));
        }
        upgrade::run(self.process, messages).await
    }

    async fn read(&self) -> FileContents {
        self.with_sources(Sources::read).await
    }

    /// Runs `work` on another thread, because reading a file can hang.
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

    async fn reload(&mut self, contents: FileContents) -> Result<CommandResult, CommandError> {
        self.tried = digest(&contents);
        if self.process.state.lifecycle.now().is_stopping {
            warn!("no reload, since the process is shutting down");
            return Err(stopping());
        }
        let was_ready = self.process.state.lifecycle.now().is_ready;
        if was_ready {
            notify::reloading();
        }
        let result = self.apply_and_settle(contents).await;
        if was_ready {
            notify::ready();
        }
        result
    }

    async fn apply_and_settle(
        &self,
        contents: FileContents,
    ) -> Result<CommandResult, CommandError> {
        let state = &self.process.state;
        let applied = self.apply(contents).await;
        // Parsing a large file takes many times its size, which the allocator would otherwise keep.
        ringway_lb::trim_heap();
        let warnings = match applied {
            Ok(warnings) => warnings,
            Err(error) => {
                error!("reload refused, and the old configuration serves on: {error}");
                self.reopen_logs().await;
                let mut reloads = state.reloads.lock();
                reloads.refused += 1;
                reloads.error = Some(error.to_string());
                return Err(error);
            }
        };
        log_warnings(warnings.iter().cloned());
        let settled = self.process.settle().await;
        let mut reloads = state.reloads.lock();
        reloads.applied += 1;
        reloads.error = None;
        let unsettled = |error| CommandError::Runtime(format!("the file is in force, but {error}"));
        settled
            .map_err(unsettled)
            .inspect_err(|error| error!("{error}"))?;
        let views = state.views.lock();
        info!(
            listeners = views.listeners.len(),
            pools = views.pools.len(),
            "reloaded"
        );
        let message = match self.sources.path() {
            Some(path) => format!("reloaded {}", path.display()),
            None => "reloaded; the process was started without a file".to_owned(),
        };
        Ok(CommandResult { message, warnings })
    }

    /// Applies all of the file or nothing. Returns the warnings.
    async fn apply(&self, contents: FileContents) -> Result<Vec<String>, CommandError> {
        let Process {
            state,
            reconciler,
            settings,
            ..
        } = self.process;
        let config = self
            .with_sources(|sources| sources.load(&contents?))
            .await?;
        if state.lifecycle.now().is_stopping {
            return Err(stopping());
        }
        if config.file_is_empty && !self.may_be_empty {
            return Err(Error::new(&self.sources.origin(), "the file is empty").into());
        }
        if config.settings.kubernetes != self.at_start.kubernetes {
            return Err(config
                .explicit
                .error("kubernetes", "this change needs a restart")
                .into());
        }
        if Staging::check(state, &config)? {
            self.try_new_ports(&config)?;
        }
        let mut staging = Staging::default();
        let (change, bound) = match self.prepare(&config, &mut staging).await {
            Ok(staged) => staged,
            Err(error) => {
                staging.roll_back(state).await;
                return Err(error);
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

    /// Does the steps of a reload that can fail. It binds last, because a new socket that overlaps
    /// one of ours receives clients at once, and a later failure would drop them.
    async fn prepare(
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
        Ok((change, bound.map_err(|error| bind_error(config, &error))?))
    }

    /// Binds the new ports as a trial, to find one that is in use before any host state changes. It
    /// skips listeners with a port number that we already serve, since a trial socket there would
    /// receive real clients.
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
        bound.map(drop).map_err(|error| bind_error(config, &error))
    }

    fn change_to(&self, config: &Config) -> Change {
        let reconciler = self.process.reconciler.borrow();
        match config.settings.kubernetes {
            Some(_) => Change::default(),
            None => reconciler.desired().change_to(&config.desired),
        }
    }

    /// Reopens the logs after a refused reload, so that log rotation does not depend on a
    /// good file.
    async fn reopen_logs(&self) {
        let log_to = self.process.settings.borrow().log_to.clone();
        if let Err(error) = log::reopen(&log_to).await {
            warn!("cannot reopen {log_to}, so the log stays where it was: {error}");
        }
        let Some(destination) = self.process.settings.borrow().access_log.clone() else {
            return;
        };
        match log::LogFile::open(&destination).await {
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

fn digest(contents: &FileContents) -> u64 {
    let mut hasher = DefaultHasher::new();
    contents.as_ref().ok().hash(&mut hasher);
    hasher.finish()
}
