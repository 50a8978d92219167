//! The Ringway under test, followed from process to process through upgrades.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus, getpid, getrlimit, kill_process,
    kill_process_group, prlimit, set_child_subreaper, test_kill_process, waitpid,
};
use serde::Deserialize;
use tempfile::TempDir;

use crate::report::format::Footprint;
use crate::{host, sys};

const CONFIG: &str = "ringway.toml";
const LOG: &str = "ringway.log";
const POLL: Duration = Duration::from_millis(5);

pub(super) struct Target {
    pub(super) version: String,
    pub(super) engine: String,
    binary: PathBuf,
    folder: TempDir,
    timeout: Duration,
    /// The process that serves now.
    pid: Pid,
    /// The processes that have handed over, and may still drain connections that could not move.
    predecessors: Vec<Pid>,
    /// The process group of all these processes. It is `None` once the last has been reaped.
    group: Option<Pid>,
}

#[derive(Deserialize)]
struct Status {
    version: String,
    engine: String,
    pid: i32,
    totals: Totals,
    pools: Vec<PoolStatus>,
}

#[derive(Deserialize)]
struct PoolStatus {
    name: String,
    backends: Vec<BackendStatus>,
}

#[derive(Deserialize)]
struct BackendStatus {
    state: String,
}

#[derive(Deserialize)]
struct Totals {
    backends: usize,
    backends_available: usize,
}

impl Target {
    /// Starts Ringway. If `first` is given, that binary starts, and the first upgrade replaces it
    /// with `binary`.
    pub(super) fn start(
        binary: PathBuf,
        first: Option<&Path>,
        engine: &str,
        workers: u16,
        config: &str,
        timeout: Duration,
    ) -> Result<Self> {
        // Each successor becomes our child when its predecessor exits.
        set_child_subreaper(Some(getpid()))?;
        let folder = tempfile::Builder::new().prefix("ringway-soak-").tempdir()?;
        fs::write(folder.path().join(CONFIG), config)?;
        let log = File::create(folder.path().join(LOG))?;
        // An upgrade executes the path that started the process, so use a link that can be changed.
        let link = folder.path().join("ringway");
        if let Some(first) = first {
            symlink(path::absolute(first)?, &link)?;
        }
        let mut command = ringway(if first.is_some() { &link } else { &binary }, &folder);
        command
            .args(["run", "--io", engine, "--workers", &workers.to_string()])
            .args(["--healthz-bind-address=off", "--metrics-bind-address=off"])
            .arg("--config")
            .arg(folder.path().join(CONFIG))
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0);
        sys::end_with_parent(&mut command);
        let name = first.unwrap_or(&binary).display();
        let child = command.spawn();
        let pid = Pid::from_child(&child.with_context(|| format!("cannot start {name}"))?);
        let mut target = Self {
            version: String::new(),
            engine: String::new(),
            binary,
            folder,
            timeout,
            pid,
            predecessors: Vec::new(),
            group: Some(pid),
        };
        let started = Instant::now();
        while !host::says_ready(&target.log()) {
            let running = target.check_running();
            running.with_context(|| target.log().trim().to_owned())?;
            ensure!(started.elapsed() < timeout, "Ringway does not get ready");
            thread::sleep(POLL);
        }
        if first.is_some() {
            fs::remove_file(&link)?;
            symlink(path::absolute(&target.binary)?, &link)?;
        }
        let status = target.status()?;
        target.version = status.version;
        target.engine = status.engine;
        Ok(target)
    }

    pub(super) fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    pub(super) fn footprint(&self) -> Result<Footprint> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid()));
        let entries = entries.context("cannot count Ringway's descriptors")?;
        Ok(Footprint {
            descriptors: entries.count() as u64,
            memory_bytes: host::memory_bytes(self.pid(), "Anonymous:")
                .context("cannot read Ringway's memory use")?,
        })
    }

    pub(super) fn reload(&mut self, config: &str) -> Result<()> {
        fs::write(self.folder.path().join(CONFIG), config)?;
        self.admin("reload").map(drop)
    }

    /// Checks that a reload refuses a broken file, then restores the good one for the next upgrade.
    pub(super) fn expect_refusal(&mut self, broken_config: &str) -> Result<()> {
        let path = self.folder.path().join(CONFIG);
        let good = fs::read(&path)?;
        fs::write(&path, broken_config)?;
        let status = self.try_admin("reload")?.status;
        ensure!(
            status.code() == Some(2),
            "a broken file's reload ended with {status}"
        );
        Ok(fs::write(path, good)?)
    }

    pub(super) fn upgrade(&mut self) -> Result<()> {
        self.admin("upgrade")?;
        let successor = Pid::from_raw(self.status()?.pid).filter(|&pid| pid != self.pid);
        let successor = successor.context("the old process still serves after an upgrade")?;
        self.predecessors.push(self.pid);
        self.pid = successor;
        Ok(())
    }

    /// Waits until each predecessor has exited cleanly, which it must after its last connection.
    pub(super) fn await_predecessors(&mut self) -> Result<()> {
        for pid in std::mem::take(&mut self.predecessors) {
            self.expect_exit(pid, "an upgrade")?;
        }
        Ok(())
    }

    pub(super) fn has_all_backends_up(&self) -> Result<bool> {
        let totals = self.status()?.totals;
        Ok(totals.backends_available == totals.backends)
    }

    /// How many connections and flows the kernel carries now.
    pub(super) fn offloaded(&self) -> Result<u64> {
        // So short a list fits the pipe.
        let list = self.admin("connections --listener offload --limit 200")?;
        Ok(String::from_utf8_lossy(&list).matches(",offloaded").count() as u64)
    }

    /// Whether some backend of this pool has yet to pass its check.
    pub(super) fn has_unchecked_backend(&self, pool: &str) -> Result<bool> {
        let pools = self.status()?.pools;
        let mut backends = pools
            .iter()
            .filter(|it| it.name == pool)
            .flat_map(|it| &it.backends);
        Ok(backends.any(|backend| ["checking", "down"].contains(&&*backend.state)))
    }

    /// Waits until the host's rules agree with the status, by reloading the same file.
    pub(super) fn settle_host_state(&self) -> Result<()> {
        self.admin("reload").map(drop)
    }

    /// Waits until the main thread, and after it each worker, has handled its pending work.
    pub(super) fn catch_up(&self) -> Result<()> {
        self.admin("resume")?;
        self.admin("connections --limit 1").map(drop)
    }

    /// Sets the soft limit, and returns the former one.
    pub(super) fn limit_descriptors(&self, limit: Option<u64>) -> Result<Option<u64>> {
        let limits = Rlimit {
            current: limit,
            maximum: getrlimit(Resource::Nofile).maximum,
        };
        let former = prlimit(Some(self.pid), Resource::Nofile, limits);
        let former = former.context("cannot set Ringway's descriptor limit")?;
        Ok(former.current)
    }

    pub(super) fn check_running(&mut self) -> Result<()> {
        let mut draining = Vec::new();
        for &pid in &self.predecessors {
            if !has_exited_cleanly(pid, "an upgrade")? {
                draining.push(pid);
            }
        }
        self.predecessors = draining;
        let how = match reap(self.pid)? {
            Liveness::Running => return Ok(()),
            Liveness::Exited(status) => describe(status),
            Liveness::Gone => "has ended".into(),
        };
        if self.predecessors.is_empty() {
            self.group = None;
        }
        bail!("Ringway {how}")
    }

    pub(super) fn stop(&mut self) -> Result<()> {
        kill_process(self.pid, Signal::TERM)?;
        self.expect_exit(self.pid, "SIGTERM")?;
        self.group = None;
        ensure!(!self.log().contains("panicked at"), "Ringway panicked");
        Ok(())
    }

    pub(super) fn keep_log(&mut self) -> PathBuf {
        self.folder.disable_cleanup(true);
        self.folder.path().join(LOG)
    }

    fn log(&self) -> String {
        let bytes = fs::read(self.folder.path().join(LOG)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn status(&self) -> Result<Status> {
        serde_json::from_slice(&self.admin("status --json")?)
            .context("cannot read Ringway's status")
    }

    fn admin(&self, arguments: &str) -> Result<Vec<u8>> {
        let output = self.try_admin(arguments)?;
        let message = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`ringway {arguments}` failed: {}",
            message.trim()
        );
        Ok(output.stdout)
    }

    /// Runs an admin command. Its output is far smaller than a pipe, so it can be read after the
    /// exit.
    fn try_admin(&self, arguments: &str) -> Result<Output> {
        let mut child = ringway(&self.binary, &self.folder)
            .args(arguments.split(' '))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Use a separate process group, so that a Ctrl-C for the soak does not reach the
            // command.
            .process_group(0)
            .spawn()?;
        let started = Instant::now();
        while child.try_wait()?.is_none() {
            if started.elapsed() > self.timeout {
                child.kill()?;
                child.wait()?;
                bail!("`ringway {arguments}` hung");
            }
            thread::sleep(POLL);
        }
        Ok(child.wait_with_output()?)
    }

    fn expect_exit(&self, pid: Pid, cause: &str) -> Result<()> {
        let started = Instant::now();
        while !has_exited_cleanly(pid, cause)? {
            ensure!(
                started.elapsed() < self.timeout,
                "after {cause}, process {} does not exit",
                pid.as_raw_pid()
            );
            thread::sleep(POLL);
        }
        Ok(())
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if let Some(group) = self.group {
            _ = kill_process_group(group, Signal::KILL);
            _ = waitpid(Some(self.pid), WaitOptions::empty());
        }
    }
}

enum Liveness {
    Running,
    Exited(WaitStatus),
    /// The exit status is unknown, because a predecessor that was still draining reaped the
    /// process.
    Gone,
}

fn reap(pid: Pid) -> Result<Liveness> {
    Ok(match waitpid(Some(pid), WaitOptions::NOHANG) {
        Ok(Some((_, status))) => Liveness::Exited(status),
        Err(Errno::CHILD) if test_kill_process(pid).is_err() => Liveness::Gone,
        Ok(None) | Err(Errno::CHILD) => Liveness::Running,
        Err(error) => return Err(error.into()),
    })
}

/// Whether the process has exited with status 0. Any other exit is an error.
fn has_exited_cleanly(pid: Pid, cause: &str) -> Result<bool> {
    match reap(pid)? {
        Liveness::Running => Ok(false),
        Liveness::Exited(status) if status.exit_status() != Some(0) => {
            bail!("after {cause}, Ringway {}", describe(status))
        }
        Liveness::Exited(_) | Liveness::Gone => Ok(true),
    }
}

fn ringway(binary: &Path, folder: &TempDir) -> Command {
    let mut command = host::ringway_command(binary);
    command
        .env("RINGWAY_ADMIN_SOCKET", folder.path().join("admin.sock"))
        .stdin(Stdio::null());
    command
}

fn describe(status: WaitStatus) -> String {
    host::describe_exit(status.exit_status(), status.terminating_signal())
}
