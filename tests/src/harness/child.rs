//! Runs each test in a process of its own, inside new network and mount namespaces.
//!
//! The test binary starts itself again for the one test. So every test has the same ports to
//! itself, may change routes and sysctls, and leaves no thread or child behind, even if it hangs.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use tempfile::TempDir;

use crate::{Engine, Lab, millis, ringway, sys};

/// The variable that gives a child the selected scenarios, one on each line.
pub(super) const SCENARIOS: &str = "LAB_SCENARIOS";

const TIME_LIMIT: Duration = Duration::from_secs(420);
/// The exit status of a child whose test is skipped.
const SKIPPED: i32 = 77;
const LOG_TAIL_LINES: usize = 40;

/// A test function on one engine.
pub(super) struct Test {
    pub(super) path: &'static str,
    pub(super) engine: Engine,
    pub(super) body: fn(&Lab),
    pub(super) is_end_to_end: bool,
    pub(super) scenarios: Vec<String>,
}

impl Test {
    /// The name that filters match: `PATH[::SCENARIO][::ENGINE]`.
    pub(super) fn name(&self, scenario: Option<&str>) -> String {
        let engine = (self.engine != Engine::Auto).then(|| self.engine.name());
        let parts = [Some(self.path), scenario, engine];
        Vec::from_iter(parts.into_iter().flatten()).join("::")
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum Verdict {
    Passed,
    /// Holds the reason.
    Skipped(String),
    /// Holds the test's output and logs.
    Failed(String),
}

/// A child process that has ended, and its folder.
pub(super) struct Run {
    pub(super) verdict: Verdict,
    pub(super) dir: TempDir,
}

impl Run {
    /// Returns the test's output, and the end of each of its logs and configuration files.
    pub(super) fn report(&self) -> String {
        report(self.dir.path())
    }
}

/// Runs `test` in a child process, with these of its scenarios.
pub(super) fn run(test: &Test, scenarios: &[&str]) -> Run {
    let dir = TempDir::with_prefix("ringway-").unwrap();
    let status = spawn_and_wait(test, scenarios, dir.path());
    let output = read_lossy(&dir.path().join("output"));
    let verdict = match status {
        Some(status) if status.success() => {
            for figure in output
                .lines()
                .filter_map(|line| line.strip_prefix("figure: "))
            {
                eprintln!("{}: {figure}", test.name(None));
            }
            Verdict::Passed
        }
        Some(status) if status.code() == Some(SKIPPED) => {
            Verdict::Skipped(read_lossy(&dir.path().join("skipped")))
        }
        Some(status) => Verdict::Failed(format!("{}ended with {status}", report(dir.path()))),
        None => Verdict::Failed(format!(
            "{}still running after {TIME_LIMIT:?}",
            report(dir.path())
        )),
    };
    Run { verdict, dir }
}

/// If this process is the child for one of `tests`, runs that test and returns the exit code.
pub(super) fn run_if_child(tests: &[Test]) -> Option<ExitCode> {
    let name = env::var("LAB_TEST").ok()?;
    let test = tests.iter().find(|test| test.name(None) == name).unwrap();
    let dir = env::var_os("LAB_DIR").unwrap();
    let is_isolated = network_namespace() != env::var_os("LAB_OUTSIDE").unwrap();
    let engine = test.engine;
    let body = test.body;
    // A test moves its thread between namespaces. /proc/self follows the main thread, so that stays.
    let thread = thread::Builder::new().name(name);
    let thread = thread.spawn(move || body(&Lab::new(engine, dir.into(), is_isolated)));
    let result = thread.unwrap().join();
    Some(result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

/// Ends the test as skipped. `reason` says what is missing and how to get it.
pub fn skip(reason: &str) -> ! {
    let dir = PathBuf::from(env::var_os("LAB_DIR").unwrap());
    fs::write(dir.join("skipped"), reason).unwrap();
    process::exit(SKIPPED)
}

/// The options with which `unshare` works here, if any.
static UNSHARE: LazyLock<Option<&[&str]>> = LazyLock::new(|| {
    let choices: [&[&str]; 2] = [
        &["--net", "--mount"],
        &["--net", "--mount", "--map-root-user"],
    ];
    choices.into_iter().find(|options| {
        let probe = Command::new("unshare")
            .args(*options)
            .args(["ip", "link", "set", "lo", "up"])
            .output();
        probe.is_ok_and(|probe| probe.status.success())
    })
});

/// Runs the child to its end, and kills what it leaves. Returns `None` if it ran out of time.
fn spawn_and_wait(test: &Test, scenarios: &[&str], dir: &Path) -> Option<ExitStatus> {
    // Without namespaces the tests share the machine's loopback ports, so they take turns.
    static LOOPBACK: Mutex<()> = Mutex::new(());
    let _turn = (test.is_end_to_end && UNSHARE.is_none())
        .then(|| LOOPBACK.lock().unwrap_or_else(PoisonError::into_inner));

    let unshare = UNSHARE.filter(|_| test.is_end_to_end);
    let mut command = Command::new(if unshare.is_some() { "unshare" } else { "env" });
    if test.is_end_to_end {
        command.env("LAB_BIN_DIR", &*ringway::BIN_DIR);
    }
    let output = File::create(dir.join("output")).unwrap();
    command
        .args(unshare.unwrap_or_default())
        .arg(env::current_exe().unwrap())
        .env("LAB_TEST", test.name(None))
        .env(SCENARIOS, scenarios.join("\n"))
        .env("LAB_DIR", dir)
        .env("LAB_OUTSIDE", network_namespace())
        .stdin(Stdio::null())
        .stdout(output.try_clone().unwrap())
        .stderr(output)
        .process_group(0);
    sys::die_with_parent(&mut command);
    let mut child = command.spawn().unwrap();

    // Left unreaped, the child keeps its group's id from being reused before the kill.
    let pid = Pid::from_child(&child);
    let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let ended = || {
        rustix::process::waitid(WaitId::Pid(pid), unreaped)
            .unwrap()
            .is_some()
    };
    let deadline = Instant::now() + TIME_LIMIT;
    while !ended() && Instant::now() < deadline {
        thread::sleep(millis(10));
    }
    let in_time = ended();
    let _ = rustix::process::kill_process_group(pid, Signal::KILL);
    let status = child.wait().unwrap();
    in_time.then_some(status)
}

fn network_namespace() -> PathBuf {
    fs::read_link("/proc/self/ns/net").unwrap()
}

fn report(dir: &Path) -> String {
    let mut paths: Vec<_> = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.retain(|path| {
        path.is_file()
            && path
                .extension()
                .is_some_and(|end| end == "log" || end == "toml")
    });
    paths.sort();
    let mut report = read_lossy(&dir.join("output"));
    for path in paths {
        let text = read_lossy(&path);
        let lines: Vec<_> = text.lines().collect();
        if !lines.is_empty() {
            let tail = &lines[lines.len().saturating_sub(LOG_TAIL_LINES)..];
            let name = path.file_name().unwrap().display();
            report += &format!("── {name} ──\n{}\n", tail.join("\n"));
        }
    }
    report
}

pub(crate) fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
