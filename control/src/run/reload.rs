//! Reloads the configuration, one reload at a time and all or nothing.

use std::collections::BTreeSet;
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use ringway_config::keys::{self, Error};
use ringway_config::load::{Config, Files, Sources};
use ringway_config::schema::{Change, Listen, Listener, Settings};
use ringway_config::text::counted;
use ringway_host::blocking::BlockingPool;
use ringway_host::files;
use ringway_lb::Protocol;
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::cuts::Cuts;
use super::drain::stopping;
use super::signals::ReloadSignals;
use super::staging::Staging;
use super::{Process, bind_error, changes, log_warnings, notify, upgrade};
use crate::admin::ControlMsg;
use crate::error::CommandError;
use crate::log;
use crate::protocol::admin::{CommandResult, Request};
use crate::reconcile::{Override, PreparedSockets};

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
    signals: ReloadSignals,
    at_start: Settings,
    may_be_empty: bool,
    /// The `secret_keys` of the configuration in force.
    secret_keys: BTreeSet<String>,
    /// A digest of the file at the last reload, whether that was applied or refused.
    tried: u64,
}

impl<'a> Reloader<'a> {
    pub(super) fn new(
        process: &'a Process,
        sources: Sources,
        config: &Config,
        document: Files,
        signals: ReloadSignals,
    ) -> Self {
        Self {
            process,
            sources: Arc::new(sources),
            signals,
            at_start: config.settings.clone(),
            may_be_empty: config.file_is_empty,
            secret_keys: config.secret_keys.clone(),
            tried: digest(&Ok(document)),
        }
    }

    /// Serves SIGHUP, SIGUSR1, the admin socket's commands and `watch_config`. Returns once another process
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
                _ = self.signals.reload.recv() => {
                    let _ = self.reload(self.read().await).await;
                }
                _ = self.signals.reopen_logs.recv() => {
                    let _ = self.reopen_logs().await;
                }
                Some(message) = messages.recv() => {
                    if self.handle_message(message, &mut messages).await {
                        return self.pass_on_signals().await;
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

    /// Forwards the signals that arrived during the handover to the successor, which may have opened
    /// its files before they changed.
    async fn pass_on_signals(&mut self) {
        let ReloadSignals {
            reload,
            reopen_logs,
        } = &mut self.signals;
        for (stream, signal) in [(reload, Signal::HUP), (reopen_logs, Signal::USR1)] {
            if let Some(pid) = self.process.successor_pid.get()
                && let Some(pid) = Pid::from_raw(pid as i32)
                && timeout(Duration::ZERO, stream.recv()).await.is_ok()
            {
                let _ = kill_process(pid, signal);
            }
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
            Request::DryRun => self.dry_run().await,
            Request::ReopenLogs => self.reopen_logs().await,
            Request::Drain { backend, drained } => match backend {
                Some((pool, backend)) => {
                    let value = Override::Drained(drained);
                    self.process.set_backends(&pool, &backend, value).await
                }
                None => self.process.drain(drained),
            },
            Request::Weight {
                pool,
                backend,
                weight,
            } => {
                let value = Override::Weight(weight);
                self.process.set_backends(&pool, &backend, value).await
            }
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
        &mut self,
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
                // Log rotation must not depend on a good file.
                let _ = self.reopen_logs().await;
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
        Ok(CommandResult {
            warnings,
            ..CommandResult::new(message)
        })
    }

    /// Applies all of the file or nothing. Returns the warnings.
    async fn apply(&mut self, contents: FileContents) -> Result<Vec<String>, CommandError> {
        let Process {
            state,
            reconciler,
            settings,
            ..
        } = self.process;
        let config = self.load(contents).await?;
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
        log_changes(&self.describe(&config, &change));
        let mut reconciler = reconciler.borrow_mut();
        reconciler.resolve_again();
        reconciler.limit_connections(config.settings.total_max_connections);
        let notes = reconciler.commit(change, bound, report_sessions);
        let warnings = self.warnings(&config).chain(notes).collect();
        state.reloads.lock().restart_needed = self.at_start.needing_restart(&config.settings);
        settings.replace(config.settings);
        self.secret_keys = config.secret_keys;
        Ok(warnings)
    }

    /// Says what a reload would change and cut. It makes the checks that need no change to the host.
    async fn dry_run(&self) -> Result<CommandResult, CommandError> {
        let state = self.process.state.clone();
        let config = self.load(self.read().await).await?;
        Staging::check(&state, &config)?;
        self.try_new_ports(&config)?;
        let change = self.change_to(&config);
        let mut details = self.describe(&config, &change);
        let message = match details.len() {
            0 => "a reload would change nothing".to_owned(),
            count => format!("a reload would make {}:", counted(count, "change")),
        };
        let cuts = Cuts::new(&state.views.lock().pools, &change, &config.desired);
        let cuts = LOADS.run(move || cuts.describe(&state)).await;
        details.extend(cuts.map_err(|error| CommandError::Runtime(error.to_string()))?);
        let warnings = self.warnings(&config).collect();
        drop((config, change));
        ringway_lb::trim_heap();
        Ok(CommandResult {
            message,
            details,
            warnings,
        })
    }

    /// Loads the file, and refuses one that no reload can apply.
    async fn load(&self, contents: FileContents) -> Result<Config, CommandError> {
        let config = self
            .with_sources(|sources| sources.load(&contents?))
            .await?;
        if self.process.state.lifecycle.now().is_stopping {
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
        Ok(config)
    }

    fn describe(&self, config: &Config, change: &Change) -> Vec<String> {
        let settings = [&*self.process.settings.borrow(), &config.settings];
        let secret = &self.secret_keys | &config.secret_keys;
        let reconciler = self.process.reconciler.borrow();
        changes::describe(settings, reconciler.desired(), change, &secret)
    }

    fn warnings(&self, config: &Config) -> impl Iterator<Item = String> {
        let restart_needed = self.at_start.needing_restart(&config.settings).into_iter();
        let unapplied =
            restart_needed.map(|key| config.explicit.error(key, "this change needs a restart"));
        let warnings = unapplied.chain(config.warnings.iter().cloned());
        warnings.map(|warning| warning.to_string())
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

    /// Opens both logs again under their paths, as log rotation needs.
    async fn reopen_logs(&self) -> Result<CommandResult, CommandError> {
        let Settings {
            log_to, access_log, ..
        } = self.process.settings.borrow().clone();
        let mut failures = Vec::new();
        if let Err(error) = log::reopen(&log_to).await {
            failures.push(format!(
                "cannot reopen {log_to}, so the log stays where it was: {error}"
            ));
        }
        if let Some(destination) = access_log {
            match log::LogFile::open(&destination).await {
                Ok(file) => self.process.state.access_log.write_to(Some(file)),
                Err(error) => failures.push(format!(
                    "cannot reopen {destination}, so the access log stays where it was: {error}"
                )),
            }
        }
        if failures.is_empty() {
            info!("reopened the logs");
            return Ok(CommandResult::new("reopened the logs"));
        }
        let cause = failures.join("; ");
        warn!("{cause}");
        Err(CommandError::Runtime(cause))
    }
}

fn log_changes(lines: &[String]) {
    const MAX_LINES: usize = 50;
    for line in lines.iter().take(MAX_LINES) {
        info!("reload: {line}");
    }
    if let more @ 1.. = lines.len().saturating_sub(MAX_LINES) {
        info!("reload: {more} more changes");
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
