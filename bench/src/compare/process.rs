//! A proxy's process, from its start to the end of all that it started.

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use super::proxy::Setup;
use crate::endpoint::Protocol;
use crate::{host, sys};

const START_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Process {
    child: Child,
    log: PathBuf,
    /// Kept open, so that the echo of a probe cannot reach a flow that took over its port.
    udp_probes: Vec<UdpSocket>,
}

impl Process {
    /// Returns once the proxy listens on all of the site's addresses.
    pub(super) fn start(command: Command, setup: &Setup<'_>) -> Result<Self> {
        let mut process = Self::spawn(command, setup)?;
        process.await_listening(setup)?;
        Ok(process)
    }

    /// For one that opens no port: returns once it has printed `ready`, and fails if it had to do
    /// without its fast path.
    pub(super) fn start_forwarder(command: Command, setup: &Setup<'_>) -> Result<Self> {
        let (mut process, started) = (Self::spawn(command, setup)?, Instant::now());
        loop {
            let log = fs::read_to_string(&process.log)?;
            let is_hopeless = log.contains("no fast path") || started.elapsed() > START_TIMEOUT;
            ensure!(
                !is_hopeless,
                "it does not forward as it should{}",
                process.log_tail()
            );
            if host::says_ready(&log) {
                return Ok(process);
            }
            process.check_running()?;
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn spawn(mut command: Command, setup: &Setup<'_>) -> Result<Self> {
        let log = setup.folder.join("log");
        let output = File::create(&log)?;
        command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .process_group(0);
        sys::end_with_parent(&mut command);
        let child = command
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self {
            child,
            log,
            udp_probes: Vec::new(),
        })
    }

    fn await_listening(&mut self, setup: &Setup<'_>) -> Result<()> {
        let started = Instant::now();
        for &address in &setup.listen {
            while !self.listens(setup.protocol, address)? {
                self.check_running()?;
                ensure!(!host::interrupted(), "interrupted");
                ensure!(
                    started.elapsed() < START_TIMEOUT,
                    "it does not listen on {}://{address} after {START_TIMEOUT:?}{}",
                    setup.protocol,
                    self.log_tail()
                );
                thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }

    pub(super) fn id(&self) -> i32 {
        self.pid().as_raw_pid()
    }

    pub(super) fn check_running(&mut self) -> Result<()> {
        let Some(status) = self.exit() else {
            return Ok(());
        };
        let how = match status.exit_status() {
            Some(0) => "exited; a proxy must stay in the foreground".into(),
            code => host::describe_exit(code, status.terminating_signal()),
        };
        bail!("it {how}{}", self.log_tail())
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Does not reap, so the id stays ours to signal.
    fn exit(&self) -> Option<rustix::process::WaitIdStatus> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.pid()), options).ok().flatten()
    }

    fn listens(&mut self, protocol: Protocol, address: SocketAddr) -> io::Result<bool> {
        if protocol == Protocol::Tcp {
            return Ok(TcpStream::connect_timeout(&address, Duration::from_secs(1)).is_ok());
        }
        let probe = UdpSocket::bind((address.ip(), 0))?;
        probe.connect(address)?;
        probe.set_read_timeout(Some(Duration::from_millis(5)))?;
        probe.send(b"?")?;
        // A closed port answers at once; the backend is not being served yet.
        if probe
            .recv(&mut [0])
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            return Ok(false);
        }
        self.udp_probes.push(probe);
        Ok(true)
    }

    fn log_tail(&self) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(600)..]);
        match tail.trim() {
            "" => String::new(),
            tail => format!(". Its output ends: {}", tail.replace(char::is_control, " ")),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Time for a wrapper such as `perf` to write its file, but not for a proxy to drain.
        const GRACE: Duration = Duration::from_millis(300);
        _ = kill_process_group(self.pid(), Signal::TERM);
        let asked = Instant::now();
        while self.exit().is_none() && asked.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(1));
        }
        _ = kill_process_group(self.pid(), Signal::KILL);
        _ = self.child.wait();
    }
}
