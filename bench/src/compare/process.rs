//! Starts and stops a proxy's process group.

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use super::proxy::{Candidate, Setup};
use crate::endpoint::Protocol;
use crate::{host, sys};

const START_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Process {
    child: Child,
    log: PathBuf,
    /// The sockets that probed a UDP listener. They stay open, so that a probe's echo cannot reach
    /// a flow that reuses its port.
    udp_probes: Vec<UdpSocket>,
}

impl Process {
    /// Starts a proxy, and waits until it listens on all of the setup's addresses.
    pub(super) fn start(candidate: &Candidate<'_>, setup: &Setup<'_>) -> Result<Self> {
        let mut process = Self::spawn(candidate, setup)?;
        process.await_listening(setup)?;
        if let Some(proof) = candidate.proxy.proof() {
            ensure!(
                process.await_log(host::says_ready)?.contains(proof),
                "it does not say {proof:?}{}",
                process.log_tail()
            );
        }
        Ok(process)
    }

    /// Starts a packet forwarder, which opens no port, and waits until it prints `ready`. Fails if
    /// it runs without its fast path.
    pub(super) fn start_forwarder(candidate: &Candidate<'_>, setup: &Setup<'_>) -> Result<Self> {
        let mut process = Self::spawn(candidate, setup)?;
        let has_fallen_back = |log: &str| log.contains("no fast path");
        let log = process.await_log(|log| has_fallen_back(log) || host::says_ready(log))?;
        ensure!(
            !has_fallen_back(&log),
            "it does not forward as it should{}",
            process.log_tail()
        );
        Ok(process)
    }

    /// Returns the log, once `is_enough` holds for it.
    fn await_log(&mut self, is_enough: impl Fn(&str) -> bool) -> Result<String> {
        let started = Instant::now();
        loop {
            let log = fs::read_to_string(&self.log)?;
            if is_enough(&log) {
                return Ok(log);
            }
            self.check_running()?;
            ensure!(
                started.elapsed() < START_TIMEOUT,
                "it is not ready after {START_TIMEOUT:?}{}",
                self.log_tail()
            );
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn spawn(candidate: &Candidate<'_>, setup: &Setup<'_>) -> Result<Self> {
        let mut command = candidate.proxy.command(setup, &candidate.tuning)?;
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

    pub(super) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Returns the exit status without reaping the child, so that its PID cannot be reused yet.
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
        // A closed port answers at once with ICMP. An open one is silent, as the backend is not
        // running yet.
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
        // This is long enough for a wrapper such as `perf` to write its file, but not for a proxy
        // to drain.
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
