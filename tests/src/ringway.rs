//! Starts Ringway, and reads its metrics, status and admin replies.

use std::env;
use std::ffi::OsStr;
use std::fmt::Display;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit};
use rustix::thread::CapabilitySet;
use serde_json::Value;

use crate::{
    HEALTH, Lab, METRICS, Metrics, Outcome, Process, Refusal, eventually, eventually_eq, http, sys,
};

/// The path of `ringway` or `ringway-bench`.
pub fn binary(name: &str) -> PathBuf {
    let path = BIN_DIR.join(name);
    assert!(
        path.is_file(),
        "{} is not built: use tests/run",
        path.display()
    );
    path
}

/// The folder of the binaries under test. Cargo builds no other package's binaries for a test, so
/// under a bare `cargo test` they are built here.
pub(crate) static BIN_DIR: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(dir) = env::var_os("LAB_BIN_DIR") {
        return std::path::absolute(dir).unwrap();
    }
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--quiet", "--workspace", "--bins"]);
    if !cfg!(debug_assertions) {
        build.arg("--release");
    }
    assert!(
        build.status().unwrap().success(),
        "cannot build the binaries"
    );
    env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .to_owned()
});

/// A `ringway` command that has not started yet.
pub struct Launch<'lab> {
    lab: &'lab Lab,
    command: Command,
    stem: PathBuf,
}

impl<'lab> Launch<'lab> {
    pub(crate) fn new(lab: &'lab Lab) -> Self {
        let mut command = lab.command(binary("ringway"));
        command
            .env("RUNTIME_DIRECTORY", lab.path(""))
            .env("RUST_BACKTRACE", "1");
        let stem = lab.output_stem(&command);
        Process::capture(&mut command, &stem);
        Self { lab, command, stem }
    }

    /// Adds arguments, split at spaces.
    pub fn args(self, arguments: &str) -> Self {
        self.with(|command| command.args(arguments.split_whitespace()))
    }

    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.with(|command| command.env(name, value))
    }

    pub fn on_engine(self) -> Self {
        let engine = self.lab.engine.name();
        let launch = self.env("RINGWAY_IO", engine);
        if Lab::offloads_all() {
            return launch.env("RINGWAY_OFFLOAD", "auto");
        }
        launch
    }

    pub fn workers(self, count: usize) -> Self {
        self.env("RINGWAY_WORKERS", count.to_string())
    }

    pub fn stdout(self, target: impl Into<Stdio>) -> Self {
        self.with(|command| command.stdout(target))
    }

    pub fn stderr(self, target: impl Into<Stdio>) -> Self {
        self.with(|command| command.stderr(target))
    }

    pub fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.command);
        self
    }

    pub fn refusing(mut self, refusal: Refusal) -> Self {
        sys::refuse(&mut self.command, refusal);
        self
    }

    pub fn without(mut self, capability: CapabilitySet) -> Self {
        sys::withhold(&mut self.command, capability);
        self
    }

    pub fn limit(mut self, resource: Resource, soft: u64, hard: u64) -> Self {
        sys::limit(
            &mut self.command,
            resource,
            Rlimit {
                current: Some(soft),
                maximum: Some(hard),
            },
        );
        self
    }

    /// Starts Ringway, and waits until its log says that it serves.
    #[track_caller]
    pub fn start(self) -> Ringway<'lab> {
        let mut ringway = self.spawn();
        eventually("Ringway is ready", || {
            assert!(ringway.is_running(), "Ringway ended at start");
            ringway
                .log()
                .split(|letter: char| !letter.is_alphabetic())
                .any(|word| word == "ready")
        });
        ringway
    }

    /// Starts Ringway, and does not wait.
    pub fn spawn(mut self) -> Ringway<'lab> {
        Ringway {
            lab: self.lab,
            process: Process::spawn(&mut self.command, self.stem),
        }
    }

    /// Runs the command to its end.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.spawn().finish()
    }
}

/// A running Ringway, with its HTTP addresses and admin socket at their defaults.
pub struct Ringway<'lab> {
    lab: &'lab Lab,
    process: Process,
}

impl Ringway<'_> {
    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        Metrics::parse(&http::get(METRICS, "/metrics").ok())
    }

    /// Scrapes the metrics, and returns [`Metrics::sum`] of `selector`.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> usize {
        self.metrics().sum(selector)
    }

    #[track_caller]
    pub fn expect_metric(&self, selector: &str, value: usize) {
        eventually_eq(selector, || self.metric(selector), value);
    }

    /// Waits for this many connections to have ended for `cause`.
    #[track_caller]
    pub fn expect_errors(&self, cause: &str, count: usize) {
        self.expect_metric(
            &format!("ringway_connection_errors_total{{cause={cause}}}"),
            count,
        );
    }

    /// Waits for this many datagrams to have been dropped for `cause`.
    #[track_caller]
    pub fn expect_drops(&self, cause: &str, count: usize) {
        self.expect_metric(
            &format!("ringway_datagrams_dropped_total{{cause={cause}}}"),
            count,
        );
    }

    /// Waits until every connection has ended, and asserts that none counted as an error.
    #[track_caller]
    pub fn expect_clean_ends(&self) {
        self.expect_metric("ringway_connections_active", 0);
        assert_eq!(
            self.metrics()
                .values_of("cause", "ringway_connection_errors_total"),
            [""; 0]
        );
    }

    /// Waits until this backend, by its name, counts as up.
    #[track_caller]
    pub fn expect_up(&self, backend: impl Display) {
        self.expect_metric(&format!("ringway_backend_up{{backend={backend}}}"), 1);
        self.let_workers_catch_up();
    }

    #[track_caller]
    pub fn expect_count_up(&self, count: usize) {
        self.expect_metric("ringway_backend_up", count);
        self.let_workers_catch_up();
    }

    /// Waits until this backend, by its name, has failed its check.
    #[track_caller]
    pub fn expect_down(&self, backend: impl Display) {
        let is_it_down =
            |entry: &Value| entry["name"] == backend.to_string() && entry["state"] == "down";
        eventually(&format!("{backend} is down"), || {
            self.backends().iter().any(is_it_down)
        });
        assert_eq!(
            self.metric(&format!("ringway_backend_up{{backend={backend}}}")),
            0
        );
        self.let_workers_catch_up();
    }

    /// What `/status.json` says of the backends of all pools.
    #[track_caller]
    pub fn backends(&self) -> Vec<Value> {
        let status = self.status();
        let pools = status["pools"].as_array().unwrap().iter();
        pools
            .flat_map(|pool| pool["backends"].as_array().unwrap().clone())
            .collect()
    }

    /// Waits until every worker has the latest health results, which are reported a moment earlier.
    /// The first command waits for the main thread, and the second for each worker.
    #[track_caller]
    fn let_workers_catch_up(&self) {
        self.admin("resume").success();
        self.admin("connections --limit 1").success();
    }

    /// The status code of `/healthz` or `/livez`.
    #[track_caller]
    pub fn probe(&self, path: &str) -> u16 {
        http::get(HEALTH, path).status
    }

    /// Runs a command that goes through the admin socket.
    #[track_caller]
    pub fn admin(&self, arguments: &str) -> Outcome {
        self.lab.ringway(arguments).finish()
    }

    /// Rewrites the file, and runs `ringway reload`.
    #[track_caller]
    pub fn try_reload(&self, config: impl Display) -> Outcome {
        self.lab.write("ringway.toml", config.to_string());
        self.admin("reload")
    }

    #[track_caller]
    pub fn reload(&self, config: impl Display) {
        self.try_reload(config).success();
    }

    /// Runs an admin command with `--json`, and parses its output.
    #[track_caller]
    pub fn admin_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.admin(&format!("{arguments} --json")).success()).unwrap()
    }

    /// Fetches `/status.json`.
    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&http::get(METRICS, "/status.json").ok()).unwrap()
    }
}

impl Deref for Ringway<'_> {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Ringway<'_> {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for Ringway<'_> {
    fn drop(&mut self) {
        assert!(
            std::thread::panicking() || !self.log().contains("panicked at"),
            "Ringway panicked"
        );
    }
}

/// Asserts that `actual` has each field of `expected`, at any depth. `null` matches an absent one.
#[track_caller]
pub fn assert_fields(actual: &Value, expected: Value) {
    fn has(actual: &Value, expected: &Value) -> bool {
        match (actual, expected) {
            (Value::Object(_), Value::Object(fields)) => {
                fields.iter().all(|(key, value)| has(&actual[key], value))
            }
            (Value::Array(items), Value::Array(wanted)) => {
                items.len() == wanted.len()
                    && items
                        .iter()
                        .zip(wanted)
                        .all(|(item, value)| has(item, value))
            }
            _ => actual == expected,
        }
    }
    assert!(
        has(actual, &expected),
        "expected {expected}\nwithin   {actual}"
    );
}
