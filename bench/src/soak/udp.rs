//! UDP clients. Each waits for a burst's echoes before the next, so no buffer overflows, and a
//! missing datagram needs a fault to explain it.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;

use super::fault::{Fault, Loss};
use super::mode::Mode;
use super::state::{SoakState, TICK};
use crate::payload::{fill_datagram, verify_datagram};
use crate::report::format::Delivered;

/// The number of clients. All their bursts together fit in a socket buffer of the default size.
pub(super) const CLIENTS: usize = 8;
const MAX_BURST: usize = 6;
const MAX_BURST_BYTES: usize = 8 << 10;

/// How long to wait for a datagram before blaming its loss on a fault. It may still arrive later.
const MIN_WAIT: Duration = Duration::from_millis(200);
/// A fault that starts later than this after a datagram was sent does not explain its loss.
const MAX_ROUND_TRIP: Duration = Duration::from_secs(1);

pub(super) fn run_client(state: &SoakState, mut rng: Rng) {
    let mut modes = state.modes.clone();
    modes.retain(|&mode| mode != Mode::Tls);
    while state.traffic_on.get() && !state.has_failed() {
        let mut rng = rng.fork();
        let Some(&mode) = rng.choice(&modes) else {
            return;
        };
        let id = rng.u64(..);
        if let Err(error) = run_flow(state, mode, id, &mut rng) {
            state.fail(format!("UDP flow {id:016x} ({mode}): {error:#}"));
        }
    }
}

fn run_flow(state: &SoakState, mode: Mode, id: u64, rng: &mut Rng) -> Result<()> {
    let listener = state.enter(mode, rng)?;
    let source = if mode.is_routed() {
        Ipv4Addr::UNSPECIFIED
    } else {
        Ipv4Addr::LOCALHOST
    };
    let socket = UdpSocket::bind((source, 0))?;
    socket.connect(listener)?;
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
        flow.await_echoes(state, began)?;
        thread::sleep(Duration::from_millis(rng.u64(..40)));
        if !state.traffic_on.get() {
            break;
        }
    }
    let datagrams = flow.sent - flow.missing.len() as u64;
    let delivered = Delivered {
        datagrams,
        ..Delivered::default()
    };
    state.count(mode, delivered);
    let mut tally = state.tally.lock();
    for fault in flow
        .missing
        .values()
        .filter_map(|missing| missing.explanation)
    {
        *tally.datagrams_lost.entry(fault.to_string()).or_default() += 1;
    }
    Ok(())
}

struct Flow {
    id: u64,
    mode: Mode,
    socket: UdpSocket,
    sent: u64,
    /// The datagrams that have not been echoed, by sequence number.
    missing: BTreeMap<u64, Missing>,
}

struct Missing {
    len: usize,
    explanation: Option<Fault>,
}

impl Flow {
    /// Sends a burst. Half the bursts have datagrams of one length, which Ringway forwards with
    /// GSO.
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
            self.missing.insert(
                self.sent,
                Missing {
                    len,
                    explanation: None,
                },
            );
            self.sent += 1;
        }
        Ok(())
    }

    fn await_echoes(&mut self, state: &SoakState, began: Instant) -> Result<()> {
        const SILENCE: [ErrorKind; 2] = [ErrorKind::WouldBlock, ErrorKind::Interrupted];
        let loss = match self.mode {
            Mode::DirectReturn => Loss::DirectFlow,
            _ => Loss::Datagram,
        };
        let explanation = || state.explained_by(loss, began..began + MAX_ROUND_TRIP);
        let mut buffer = [0; MAX_BURST_BYTES + 1];
        while let Some((&sequence, _)) =
            self.missing.iter().find(|(_, it)| it.explanation.is_none())
        {
            match self.socket.recv(&mut buffer) {
                Ok(len) => self.take_echo(&buffer[..len], explanation)?,
                Err(error) if self.is_from_dead_backend(&error) => {}
                Err(error) if !SILENCE.contains(&error.kind()) => bail!("cannot receive: {error}"),
                Err(_) if began.elapsed() < MIN_WAIT => {}
                Err(_) => match explanation() {
                    Some(fault) => self.mark_lost(fault),
                    None => ensure!(
                        began.elapsed() < state.timeout,
                        "datagram {sequence} was lost, {:.3} s ago",
                        began.elapsed().as_secs_f64()
                    ),
                },
            }
        }
        Ok(())
    }

    fn take_echo(&mut self, echo: &[u8], explanation: impl Fn() -> Option<Fault>) -> Result<()> {
        let (flow, sequence) = echo
            .split_first_chunk()
            .map(|(flow, rest)| (u64::from_be_bytes(*flow), rest))
            .and_then(|(flow, rest)| Some((flow, verify_datagram(rest, flow)?)))
            .context("a datagram is corrupt")?;
        if flow != self.id {
            // A new socket can reuse the port of a flow that a fault ended, and so receive that
            // flow's late replies.
            ensure!(
                explanation().is_some(),
                "got a datagram of flow {flow:016x}"
            );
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

    /// Whether this is a dead backend's ICMP error, which reaches the client in direct return. A
    /// fault must still explain the lost datagram.
    fn is_from_dead_backend(&self, error: &io::Error) -> bool {
        self.mode == Mode::DirectReturn && error.kind() == ErrorKind::ConnectionRefused
    }

    fn mark_lost(&mut self, fault: Fault) {
        for missing in self.missing.values_mut() {
            missing.explanation.get_or_insert(fault);
        }
    }
}
