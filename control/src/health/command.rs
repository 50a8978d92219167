//! Runs the program of a `command` check.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::{env, io};

use parking_lot::Mutex;
use ringway_config::keys::ScopedIp;
use ringway_config::schema::{Check, Kind};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::endpoint::Endpoint;
use super::io::{MAX_ANSWER_BYTES, ProbeError};

static TURNS: Semaphore = Semaphore::const_new(32);
/// The process groups of the commands that are running.
static GROUPS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// Waits until another command may run, if `check` is one. The wait is not part of its timeout.
pub(super) async fn turn(check: &Check) -> Option<SemaphorePermit<'static>> {
    match check.kind {
        Kind::Command => TURNS.acquire().await.ok(),
        _ => None,
    }
}

/// Kills the commands that are running, since nothing would time them out after we have exited.
pub(crate) fn kill_commands() {
    TURNS.close();
    for &group in GROUPS.lock().iter() {
        let _ = kill_process_group(group, Signal::KILL);
    }
}

/// Runs the program to its end. Dropping the future kills it, and whatever it has started.
pub(super) async fn run(check: &Check, endpoint: &Endpoint) -> Result<(), ProbeError> {
    let (reader, writer) = io::pipe()?;
    let mut reader = Receiver::from_owned_fd(reader.into())?;
    let mut child = spawn(check, endpoint, writer)?;
    let group = child
        .id()
        .and_then(|id| Pid::from_raw(id as i32))
        .map(Group::new);

    let mut output = Vec::new();
    let mut keep = |bytes: &[u8]| {
        output.extend(&bytes[..bytes.len().min(MAX_ANSWER_BYTES - output.len())]);
        output.len() < MAX_ANSWER_BYTES
    };
    let mut buffer = [0; 4096];
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            Ok(len @ 1..) = reader.read(&mut buffer) => drop(keep(&buffer[..len])),
        }
    };
    drop(group);
    // A process that has left the group may hold the pipe open, so its end is not awaited.
    while let Ok(len @ 1..) = rustix::io::read(&reader, &mut buffer)
        && keep(&buffer[..len])
    {}

    let reason = match (status.code(), status.signal()) {
        (Some(0), _) if check.is_met_by(&output) => return Ok(()),
        (Some(0), _) => "the command's output lacks the expected text".to_owned(),
        (Some(code), _) => format!("the command exited with status {code}"),
        (None, signal) => format!("the command was ended by signal {}", signal.unwrap_or(0)),
    };
    Err(ProbeError::Backend(reason).with_reply(check, &output))
}

fn spawn(check: &Check, endpoint: &Endpoint, output: io::PipeWriter) -> Result<Child, ProbeError> {
    if TURNS.is_closed() {
        return Err(ProbeError::Local(io::Error::other("the process is ending")));
    }
    let address = match &endpoint.socket_path {
        Some(path) => path.display().to_string(),
        None => ScopedIp::from(endpoint.address).to_string(),
    };
    let port = endpoint.address.port().to_string();
    let words = check.command.iter().map(|word| word.expose());
    let mut words = words.map(|word| word.replace("{address}", &address).replace("{port}", &port));
    let mut command = Command::new(words.next().unwrap_or_default());
    // After `env_clear`, the standard library would fork the whole process to search `PATH`.
    for (name, _) in env::vars_os().filter(|(name, _)| name != "PATH") {
        command.env_remove(name);
    }
    command
        .args(words)
        .env("RINGWAY_BACKEND_ADDRESS", &address)
        .env("RINGWAY_BACKEND_PORT", &port)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output)
        .process_group(0)
        .kill_on_drop(true);
    command.spawn().map_err(|error| {
        let cause = format!("cannot run the command: {error}");
        match error.kind() {
            io::ErrorKind::WouldBlock => ProbeError::Shortage("processes", error),
            _ => match error.into() {
                ProbeError::Backend(_) => ProbeError::Backend(cause),
                shortage => shortage,
            },
        }
    })
}

/// A command's process group, which is killed when this is dropped.
struct Group(Pid);

impl Group {
    fn new(leader: Pid) -> Self {
        GROUPS.lock().push(leader);
        Self(leader)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        GROUPS.lock().retain(|&group| group != self.0);
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}
