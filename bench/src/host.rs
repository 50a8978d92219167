//! Access to the host: CPU affinity, descriptor limits, signals and other programs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::report::format::Machine;

/// The cores that the calling thread may run on.
pub(crate) fn usable_cpus() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&cpu| set.is_set(cpu))
        .collect())
}

/// Pins the calling thread, and whatever it starts from now on.
pub(crate) fn pin_thread(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).with_context(|| format!("cannot move to core {cpu}"))
}

/// Raises the descriptor limit as far as allowed, and checks that `needed` sockets fit under it.
pub(crate) fn reserve_descriptors(needed: usize) -> Result<()> {
    const SPARE: u64 = 64;
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).context("cannot raise the descriptor limit")?;
    let needed = needed as u64 + SPARE;
    let allowed = limit.maximum.unwrap_or(u64::MAX);
    ensure!(
        needed <= allowed,
        "this needs {needed} descriptors and the hard limit is {allowed}; raise it with `ulimit -n`"
    );
    Ok(())
}

/// Makes SIGINT and SIGTERM a request to stop and report.
pub(crate) fn catch_interrupts() -> io::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub(crate) fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// Describes the machine. Call it before pinning, which changes the number of usable cores.
pub(crate) fn describe() -> Machine {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let uname = rustix::system::uname();
    Machine {
        cpu: match model {
            Some((_, model)) => model.trim().into(),
            None => uname.machine().to_string_lossy().into(),
        },
        cores: usable_cpus().map_or(0, |cpus| cpus.len()),
        kernel: uname.release().to_string_lossy().into(),
        congestion_control: fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control")
            .map_or("unknown".into(), |name| name.trim().into()),
    }
}

/// Returns the path that the flag `--PROGRAM` gave, or else searches for the program.
pub(crate) fn given_or_find(given: Option<&Path>, program: &str) -> Result<PathBuf> {
    let path = given.map(PathBuf::from).or_else(|| search(program));
    path.with_context(|| {
        format!("cannot find {program}; install it, or give its path with --{program}")
    })
}

/// Searches for a program that the Debian package `package` installs.
pub(crate) fn find(program: &str, package: &str) -> Result<PathBuf> {
    search(program).with_context(|| format!("cannot find {program}; install {package}"))
}

/// Searches PATH, and then the folders of servers, which an ordinary user's PATH lacks. Ringway is
/// first looked for beside this binary.
fn search(program: &str) -> Option<PathBuf> {
    let own = env::current_exe().ok().filter(|_| program == "ringway");
    own.map(|own| own.with_file_name(program))
        .filter(|beside| beside.is_file())
        .or_else(|| which::which(program).ok())
        .or_else(|| which::which_in(program, Some("/usr/local/sbin:/usr/sbin"), "/").ok())
}

/// Builds a Ringway command that inherits no `RINGWAY_*` variable.
pub(crate) fn ringway_command(binary: &Path) -> Command {
    let mut command = Command::new(binary);
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"RINGWAY_") {
            command.env_remove(name);
        }
    }
    command
}

/// Whether a log has the whole word `ready`. An error that says "already" does not count.
pub(crate) fn says_ready(log: &str) -> bool {
    log.split(|c: char| !c.is_alphabetic())
        .any(|word| word == "ready")
}

/// How a process ended, from its exit status or else its signal.
pub(crate) fn describe_exit(status: Option<i32>, signal: Option<i32>) -> String {
    match status {
        Some(code) => format!("exited with status {code}"),
        None => format!("was ended by signal {}", signal.unwrap_or(0)),
    }
}

/// Reads one figure of `smaps_rollup`, which counts pages. The figures in `status` are estimates.
pub(crate) fn memory_bytes(pid: i32, label: &str) -> Option<u64> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let line = rollup.lines().find_map(|line| line.strip_prefix(label))?;
    Some(1024 * line.split_whitespace().next()?.parse::<u64>().ok()?)
}

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
