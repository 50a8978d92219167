//! Runs `nft` and the `iptables-save` programs, with a deadline.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::io::ioctl_fionbio;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::thread::{self, CapabilitySet};

use crate::{Error, files};

/// The timeout of one run. It is added once more for each whole MiB of input.
const TIMEOUT: Duration = Duration::from_secs(10);
const REAP_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_OUTPUT_BYTES: usize = 256 << 20;
const MAX_UNREAPED: usize = 4;

/// Children that were killed and have not ended, because they are stuck in the kernel.
static UNREAPED: Mutex<Vec<Child>> = Mutex::new(Vec::new());

/// Runs one of netfilter's programs, and returns its output.
pub fn run(program: &'static str, arguments: &[&str], input: &str) -> Result<String, Error> {
    let timeout = TIMEOUT * (1 + (input.len() >> 20) as u32);
    let is_running = |child: &mut Child| matches!(child.try_wait(), Ok(None));
    UNREAPED.lock().retain_mut(is_running);
    if UNREAPED.lock().len() >= MAX_UNREAPED {
        return Err(Error::TimedOut(program, timeout));
    }
    make_net_admin_ambient();
    let failed = |error| Error::system(format!("run {program}"), error);
    let mut child = Command::new(find(program).ok_or(Error::NoProgram(program))?)
        .args(arguments)
        // A separate process group keeps Ctrl-C from killing the child, since we still need the
        // nftables rules while we drain.
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(failed)?;
    let deadline = Instant::now() + timeout;
    let output = communicate(&mut child, input.as_bytes(), deadline).map_err(|error| {
        kill(child);
        match error.kind() {
            ErrorKind::TimedOut => Error::TimedOut(program, timeout),
            _ => failed(error),
        }
    })?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let errors = String::from_utf8_lossy(&output.stderr);
    // The first line is the cause. The second is the command, which can be very long.
    let lines = errors.lines().take(2);
    let lines = lines.map(|line| line.chars().take(200).collect::<String>());
    Err(Error::Refused {
        program,
        cause: lines.collect::<Vec<_>>().join(", in: "),
    })
}

/// Finds a program in `PATH`, /usr/sbin or /sbin; a service's `PATH` may lack the last two. Each
/// folder is tried with its own timeout, so that a dead mount hides no later folder.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(program))
        .find_map(|path| files::access(&path, |path| Ok(which::which_global(path).ok())).ok()?)
}

/// Writes the input and reads both outputs on this thread, then waits for the exit.
fn communicate(child: &mut Child, mut input: &[u8], deadline: Instant) -> io::Result<Output> {
    let mut stdin = child.stdin.take();
    let mut stdout = child.stdout.take();
    let mut stderr = child.stderr.take();
    let mut output = Vec::new();
    let mut errors = Vec::new();
    for pipe in [fd(&stdin), fd(&stdout), fd(&stderr)].into_iter().flatten() {
        ioctl_fionbio(pipe, true)?;
    }
    loop {
        match stdin.as_mut().map(|pipe| pipe.write(input)) {
            Some(Ok(written)) => input = &input[written..],
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            // If the child stops reading, its exit status says why.
            _ => input = &[],
        }
        stdin.take_if(|_| input.is_empty());
        read_available(&mut stdout, &mut output)?;
        read_available(&mut stderr, &mut errors)?;
        if stdout.is_none() && stderr.is_none() && stdin.is_none() {
            return Ok(Output {
                status: wait(child, deadline)?,
                stdout: output,
                stderr: errors,
            });
        }

        let pipes = [
            (fd(&stdin), PollFlags::OUT),
            (fd(&stdout), PollFlags::IN),
            (fd(&stderr), PollFlags::IN),
        ];
        let open = pipes
            .into_iter()
            .filter_map(|(pipe, events)| Some(PollFd::from_borrowed_fd(pipe?, events)));
        if Instant::now() > deadline || !files::poll_until(&mut Vec::from_iter(open), deadline)? {
            return Err(ErrorKind::TimedOut.into());
        }
    }
}

fn fd(pipe: &Option<impl AsFd>) -> Option<BorrowedFd<'_>> {
    pipe.as_ref().map(AsFd::as_fd)
}

/// Reads what the pipe has now, and closes it at end of file.
fn read_available(pipe: &mut Option<impl Read>, bytes: &mut Vec<u8>) -> io::Result<()> {
    let Some(reader) = pipe else {
        return Ok(());
    };
    let room = MAX_OUTPUT_BYTES - bytes.len();
    match reader.take(room as u64).read_to_end(bytes) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
        Err(error) => Err(error),
        Ok(_) if bytes.len() == MAX_OUTPUT_BYTES => Err(io::Error::other(format!(
            "its output is over the limit of {} MiB",
            MAX_OUTPUT_BYTES >> 20
        ))),
        Ok(_) => {
            *pipe = None;
            Ok(())
        }
    }
}

fn wait(child: &mut Child, deadline: Instant) -> io::Result<ExitStatus> {
    loop {
        match child.try_wait()? {
            Some(status) => return Ok(status),
            None if Instant::now() >= deadline => return Err(ErrorKind::TimedOut.into()),
            None => std::thread::sleep(Duration::from_micros(500)),
        }
    }
}

/// Kills the whole process group, since the program may be a wrapper script.
fn kill(mut child: Child) {
    let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
    if wait(&mut child, Instant::now() + REAP_TIMEOUT).is_err() {
        UNREAPED.lock().push(child);
    }
}

/// Lets children inherit `CAP_NET_ADMIN`. A capability that came from `setcap` is lost at `exec`
/// unless it is ambient. This affects only the calling thread, and root does not need it.
fn make_net_admin_ambient() {
    if let Ok(mut sets) = thread::capabilities(None) {
        sets.inheritable |= sets.permitted & CapabilitySet::NET_ADMIN;
        let _ = thread::set_capabilities(None, sets);
        let _ = thread::configure_capability_in_ambient_set(CapabilitySet::NET_ADMIN, true);
    }
}
