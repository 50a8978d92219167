//! `ringway upgrade`: starts our binary again as a successor, and hands over to it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::error;

use super::{Process, notify};
use crate::admin::ControlMsg;
use crate::error::CommandError;
use crate::handover::TakeoverRequest;
use crate::protocol::admin::CommandResult;

const TAKEOVER: &str = "--takeover";
/// How long the new process has to read its configuration and ask to take over.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a new process that has failed gets to log the cause and exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// A child process that is killed on drop, unless it may be serving. Otherwise, if we were stopped
/// before the child asked to take over, it would find no predecessor and start serving by itself.
struct ChildGuard {
    child: Child,
    may_serve: bool,
}

impl ChildGuard {
    fn spawn(command: &mut Command) -> io::Result<Self> {
        Ok(Self {
            child: command.spawn()?,
            may_serve: false,
        })
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        if !self.may_serve {
            let _ = self.child.start_kill();
        }
    }
}

/// Upgrades the process. After `Ok`, it has handed over.
pub(super) async fn run(
    process: &Process,
    messages: &mut mpsc::Receiver<ControlMsg>,
) -> Result<CommandResult, CommandError> {
    let log = |error: &CommandError| error!("{error}");
    let mut new = start().inspect_err(log)?;
    let called = tokio::select! {
        successor = next_successor(messages) => Ok(successor),
        status = new.child.wait() => Err(diagnose(status).await),
        () = sleep(CALL_TIMEOUT) => Err(CommandError::Runtime(format!(
            "the new process has not asked to take over within {CALL_TIMEOUT:?}, and the old one serves on"
        ))),
    };
    let successor = called.inspect_err(log)?;
    // The child may be a wrapper script, so the id of the process that called is preferred.
    let pid = successor.pid.or(new.child.id()).unwrap_or_default();
    let release = successor.hello.release.clone();
    new.may_serve = true;
    let (transferred, result) = process.hand_over(successor).await;
    if result.is_err() && transferred.is_empty() && !transferred.ports {
        new.may_serve = false;
        let _ = timeout(EXIT_TIMEOUT, new.child.wait()).await;
    }
    result.map(|()| {
        CommandResult::new(format!(
            "upgraded to ringway {release:.40}, pid {pid}, with {transferred}{}",
            process.staying_behind()
        ))
    })
}

fn start() -> Result<ChildGuard, CommandError> {
    let refuse = |cause: &str| CommandError::Runtime(format!("cannot upgrade: {cause}"));
    if std::env::args_os().nth(1).is_none_or(|word| word != "run") {
        return Err(refuse("it was not started by `ringway run`"));
    }
    if std::process::id() == 1 {
        return Err(refuse(
            "its container would end with it; start another with --takeover and the same admin socket",
        ));
    }
    let started = ChildGuard::spawn(command("run").env_remove(notify::WATCHDOG_PID));
    started.map_err(|error| refuse(&format!("cannot start {}: {error}", binary().display())))
}

/// The path that was given to `execve`. `/proc/self/exe` would name the old binary, even after a
/// symbolic link has changed or the file has been replaced.
fn binary() -> PathBuf {
    let transferred = OsStr::from_bytes(rustix::param::linux_execfn().to_bytes());
    std::path::absolute(transferred).unwrap_or_else(|_| transferred.into())
}

fn command(verb: &str) -> Command {
    let arguments: Vec<OsString> = std::env::args_os().skip(2).collect();
    let mut command = Command::new(binary());
    command.arg(verb).args(&arguments).stdin(Stdio::null());
    if !arguments.iter().any(|word| word == TAKEOVER) {
        command.arg(TAKEOVER);
    }
    command
}

async fn next_successor(messages: &mut mpsc::Receiver<ControlMsg>) -> TakeoverRequest {
    loop {
        match messages.recv().await {
            Some(ControlMsg::HandOver(successor)) => return successor,
            Some(ControlMsg::Change(_, reply)) => {
                let busy = "an upgrade is under way; ask again".to_owned();
                let _ = reply.send(Err(CommandError::Runtime(busy)));
            }
            None => std::future::pending().await,
        }
    }
}

/// Explains why the new process has exited. Its error went only to the log, so after a
/// configuration error this runs the new binary's `check` to get the message.
async fn diagnose(status: io::Result<ExitStatus>) -> CommandError {
    let lead = "the new process has ended, and the old one serves on";
    let is_usage = status.as_ref().is_ok_and(|status| status.code() == Some(2));
    match if is_usage { check_error().await } else { None } {
        Some(check_error) => CommandError::Usage(format!("{lead}: {check_error}")),
        None => {
            let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            CommandError::Runtime(format!("{lead}: {status}; the log has its words"))
        }
    }
}

async fn check_error() -> Option<String> {
    const MAX_BYTES: u64 = 4096;
    let mut check = command("check");
    let mut check = ChildGuard::spawn(check.stdout(Stdio::null()).stderr(Stdio::piped())).ok()?;
    let mut stderr = check.child.stderr.take()?.take(MAX_BYTES);
    let mut said = String::new();
    timeout(CALL_TIMEOUT, stderr.read_to_string(&mut said))
        .await
        .ok()?
        .ok()?;
    let causes = Vec::from_iter(said.lines().filter_map(|line| line.strip_prefix("error: ")));
    (!causes.is_empty()).then(|| causes.join("\n"))
}
