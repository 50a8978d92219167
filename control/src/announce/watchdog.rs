//! A child process that withdraws our routes while this process is stopped, as by SIGSTOP.
//!
//! No thread can do that, and the kernel has no route that expires in time. The child reads a pipe
//! to which the `announce` thread writes, and ends when that closes. Once this process runs again,
//! its host state puts the routes back.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use ringway_host::{Error, Instance, TaggedObjects};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The name by which the binary knows that it is the child.
const NAME: &str = "ringway-watchdog";
const CHECK_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 500_000_000,
};
/// We count checks and not time, so that a pause of the whole machine withdraws nothing.
const SILENT_CHECKS: u32 = 6;

pub(super) struct Watchdog(Child);

impl Watchdog {
    pub(super) fn spawn(instance: &Instance, table: u32) -> Result<Self, Error> {
        let failed = |error| Error::system("start the process that watches this one", error);
        let child = Command::new("/proc/self/exe")
            .arg0(NAME)
            .args([instance.to_string(), table.to_string()])
            // Its own process group keeps Ctrl-Z from stopping it too.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let watchdog = Self(child.map_err(failed)?);
        if let Some(pipe) = &watchdog.0.stdin {
            rustix::io::ioctl_fionbio(pipe, true).map_err(|error| failed(error.into()))?;
        }
        Ok(watchdog)
    }

    /// Shows that this process runs. Returns whether the child does.
    pub(super) fn feed(&mut self) -> bool {
        let written = self.0.stdin.as_mut().map(|pipe| pipe.write(&[0]));
        !matches!(written, Some(Err(error)) if error.kind() == io::ErrorKind::BrokenPipe)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Does the child's work, if this process was started as the child.
pub(crate) fn run_if_called() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().map(|it| it.into_string().unwrap_or_default());
    arguments.next().filter(|name| name == NAME)?;
    let instance = Instance::new(&arguments.next()?)?;
    let table = arguments.next()?.parse().ok()?;
    let pipe = io::stdin();
    let mut silent_checks = 0_u32;
    loop {
        match poll(
            &mut [PollFd::new(&pipe, PollFlags::IN)],
            Some(&CHECK_INTERVAL),
        ) {
            Ok(0) => silent_checks = silent_checks.saturating_add(1),
            Ok(_) if rustix::io::read(&pipe, &mut [0; 512]) == Ok(0) => break,
            _ => silent_checks = 0,
        }
        if silent_checks == SILENT_CHECKS && TaggedObjects::remove_routes(&instance, table).is_err()
        {
            // The next check tries again.
            silent_checks -= 1;
        }
    }
    Some(ExitCode::SUCCESS)
}
