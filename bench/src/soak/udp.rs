//! UDP clients. Each waits for a burst's echoes before the next, so no buffer overflows, and a
//! missing datagram needs a fault to explain it.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;

use super::faults::Fault;
use super::mode::Mode;
use super::stage::{Loss, Stage, TICK};
use crate::payload::{fill_datagram, verify_datagram};
use crate::report::format::Carried;

/// All their bursts together fit in a socket buffer of the default size.
pub(super) const CLIENTS: usize = 8;
const MAX_BURST: usize = 6;
const MAX_BURST_BYTES: usize = 8 << 10;

/// Before a datagram that has an excuse is written off. It may still come later.
const WORTH_WAITING: Duration = Duration::from_millis(200);
/// A fault that strikes later than this after a datagram was sent is no excuse for it.
const LONGEST_JOURNEY: Duration = Duration::from_secs(1);

pub(super) fn run_client(stage: &Stage, mut rng: Rng) {
    let mut modes = stage.modes.clone();
    modes.retain(|&mode| mode != Mode::Tls);
    while stage.flowing.get() && !stage.has_failed() {
        let mut rng = rng.fork();
        let Some(&mode) = rng.choice(&modes) else {
            return;
        };
        let id = rng.u64(..);
        if let Err(error) = run_flow(stage, mode, id, &mut rng) {
            stage.fail(format!("UDP flow {id:016x} ({mode}): {error:#}"));
        }
    }
}

fn run_flow(stage: &Stage, mode: Mode, id: u64, rng: &mut Rng) -> Result<()> {
    let entrance = stage.enter(mode, rng)?;
    let source = if mode.is_routed() {
        Ipv4Addr::UNSPECIFIED
    } else {
        Ipv4Addr::LOCALHOST
    };
    let socket = UdpSocket::bind((source, 0))?;
    socket.connect(entrance)?;
    socket.set_read_timeout(Some(TICK))?;
    let mut flow = Flow {
        id,
        mode,
        socket,
        sent: 0,
        missing: BTreeMap::new(),
    };
    for _ in 0..1 << rng.u8(..9) {
        let began = Instant::now();
        flow.send_burst(rng)?;
        flow.await_echoes(stage, began)?;
        thread::sleep(Duration::from_millis(rng.u64(..40)));
        if !stage.flowing.get() {
            break;
        }
    }
    let datagrams = flow.sent - flow.missing.len() as u64;
    stage.count(
        mode,
        Carried {
            datagrams,
            ..Carried::default()
        },
    );
    let mut tally = stage.tally();
    for fault in flow.missing.values().filter_map(|missing| missing.excuse) {
        *tally.datagrams_lost.entry(fault.to_string()).or_default() += 1;
    }
    Ok(())
}

struct Flow {
    id: u64,
    mode: Mode,
    socket: UdpSocket,
    sent: u64,
    /// By sequence number.
    missing: BTreeMap<u64, Missing>,
}

struct Missing {
    len: usize,
    excuse: Option<Fault>,
}

impl Flow {
    /// Half the bursts are of one length, which Ringway sends on in one piece.
    fn send_burst(&mut self, rng: &mut Rng) -> Result<()> {
        let count = rng.usize(1..=MAX_BURST);
        let lens = 24..=MAX_BURST_BYTES / count;
        let common_len = rng.bool().then(|| rng.usize(lens.clone()));
        for _ in 0..count {
            let len = common_len.unwrap_or_else(|| rng.usize(lens.clone()));
            let mut datagram = self.id.to_be_bytes().to_vec();
            datagram.resize(len, 0);
            fill_datagram(&mut datagram[size_of::<u64>()..], self.id, self.sent);
            while let Err(error) = self.socket.send(&datagram) {
                ensure!(self.is_from_dead_backend(&error), "cannot send: {error}");
            }
            self.missing
                .insert(self.sent, Missing { len, excuse: None });
            self.sent += 1;
        }
        Ok(())
    }

    fn await_echoes(&mut self, stage: &Stage, began: Instant) -> Result<()> {
        const SILENCE: [ErrorKind; 2] = [ErrorKind::WouldBlock, ErrorKind::Interrupted];
        let loss = match self.mode {
            Mode::DirectReturn => Loss::DirectFlow,
            _ => Loss::Datagram,
        };
        let excuse = || stage.excuse(loss, began..began + LONGEST_JOURNEY);
        let mut buffer = [0; MAX_BURST_BYTES + 1];
        while let Some((&sequence, _)) = self.missing.iter().find(|(_, it)| it.excuse.is_none()) {
            match self.socket.recv(&mut buffer) {
                Ok(len) => self.take_echo(&buffer[..len], excuse)?,
                Err(error) if self.is_from_dead_backend(&error) => {}
                Err(error) if !SILENCE.contains(&error.kind()) => bail!("cannot receive: {error}"),
                Err(_) if began.elapsed() < WORTH_WAITING => {}
                Err(_) => match excuse() {
                    Some(fault) => self.write_off(fault),
                    None => ensure!(
                        began.elapsed() < stage.patience,
                        "datagram {sequence} was lost, {:.3} s ago",
                        began.elapsed().as_secs_f64()
                    ),
                },
            }
        }
        Ok(())
    }

    fn take_echo(&mut self, echo: &[u8], excuse: impl Fn() -> Option<Fault>) -> Result<()> {
        let (flow, sequence) = (echo.split_first_chunk())
            .map(|(flow, rest)| (u64::from_be_bytes(*flow), rest))
            .and_then(|(flow, rest)| Some((flow, verify_datagram(rest, flow)?)))
            .context("a datagram is corrupt")?;
        if flow != self.id {
            // A new socket can get the port, and so the late replies, of one that a fault ended.
            ensure!(excuse().is_some(), "got a datagram of flow {flow:016x}");
            return Ok(());
        }
        let Some(Missing { len, .. }) = self.missing.remove(&sequence) else {
            bail!("datagram {sequence} was repeated");
        };
        ensure!(
            len == echo.len(),
            "datagram {sequence} has {} bytes of {len}",
            echo.len()
        );
        Ok(())
    }

    /// In direct return its ICMP errors reach the client. The lost datagram still needs an excuse.
    fn is_from_dead_backend(&self, error: &io::Error) -> bool {
        self.mode == Mode::DirectReturn && error.kind() == ErrorKind::ConnectionRefused
    }

    fn write_off(&mut self, fault: Fault) {
        for missing in self.missing.values_mut() {
            missing.excuse.get_or_insert(fault);
        }
    }
}
