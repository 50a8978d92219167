//! What the clients, the backends and the faults have in common.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use tempfile::NamedTempFile;

use super::injector::Fault;
use super::mode::Mode;
use super::network::{self, Network};
use super::tcp::ScriptTable;
use crate::report::format::{Delivered, Tally};

/// How often a waiting thread looks at the flags.
pub(super) const TICK: Duration = Duration::from_millis(40);

/// How long after Ringway has reported a change of backends its packet paths may still follow the old ones.
const DIRECT_RETURN_LAG: Duration = Duration::from_secs(1);

const MAX_FAILURES: usize = 20;
/// Far more than fit in the life of a connection.
const MAX_SPANS: usize = 1024;

pub(super) struct SoakState {
    pub(super) addresses: Addresses,
    pub(super) modes: Vec<Mode>,
    /// Only if a mode is routed.
    pub(super) network: Option<Network>,
    /// Only if TLS is among the modes.
    pub(super) certificate: Option<NamedTempFile>,
    pub(super) timeout: Duration,
    /// Once this is off, clients hurry to finish and begin nothing new.
    pub(super) traffic_on: Flag,
    pub(super) stalling: Flag,
    pub(super) resetting: Flag,
    pub(super) scripts: ScriptTable,
    started: Instant,
    spans: Mutex<VecDeque<Span>>,
    tally: Mutex<Tally>,
}

impl SoakState {
    /// If a mode is routed, this moves the calling thread to the balancer's host.
    pub(super) fn new(addresses: Addresses, modes: Vec<Mode>, timeout: Duration) -> Result<Self> {
        let is_routed = modes.iter().any(|mode| mode.is_routed());
        Ok(Self {
            addresses,
            certificate: modes
                .contains(&Mode::Tls)
                .then(write_certificate)
                .transpose()?,
            modes,
            network: is_routed.then(Network::new).transpose()?,
            timeout,
            traffic_on: Flag::default(),
            stalling: Flag::default(),
            resetting: Flag::default(),
            scripts: ScriptTable::default(),
            started: Instant::now(),
            spans: Mutex::default(),
            tally: Mutex::default(),
        })
    }

    /// Moves the calling thread to where the clients of `mode` are, and returns the address to call.
    pub(super) fn enter(&self, mode: Mode, rng: &mut Rng) -> Result<SocketAddr> {
        match &self.network {
            Some(network) if mode.is_routed() => network.client.enter()?,
            Some(network) => network.balancer.enter()?,
            None => {}
        }
        Ok(match mode {
            Mode::Proxy if rng.u8(..4) == 0 => self.addresses.outer(),
            Mode::Proxy => self.addresses.front(),
            Mode::Tls => self.addresses.tls(),
            Mode::Transparent => network::TRANSPARENT,
            Mode::DirectReturn => network::VIP,
        })
    }

    /// Counts what has arrived whole.
    pub(super) fn count(&self, mode: Mode, delivered: Delivered) {
        let mut tally = self.tally();
        tally.connections += delivered.connections;
        tally.bytes += delivered.bytes;
        tally.datagrams += delivered.datagrams;
        let of_mode = tally.modes.entry(mode.to_string()).or_default();
        of_mode.connections += delivered.connections;
        of_mode.bytes += delivered.bytes;
        of_mode.datagrams += delivered.datagrams;
    }

    /// Notes that `fault` is in force while `work` runs, and what it may cost meanwhile.
    pub(super) fn during<T>(
        &self,
        fault: Fault,
        costs: &'static [Loss],
        work: impl FnOnce() -> T,
    ) -> T {
        let mut spans = lock(&self.spans);
        if spans.len() == MAX_SPANS {
            spans.pop_front();
        }
        spans.push_back(Span {
            fault,
            costs,
            began: Instant::now(),
            ended: None,
        });
        drop(spans);
        let result = work();
        // Spans nest, so the last open one is ours.
        if let Some(span) = lock(&self.spans)
            .iter_mut()
            .rfind(|span| span.ended.is_none())
        {
            span.ended = Some(Instant::now());
        }
        result
    }

    /// A fault that was in force at some time in `period`, and may have cost this.
    pub(super) fn explained_by(&self, loss: Loss, period: Range<Instant>) -> Option<Fault> {
        let lag = if loss == Loss::DirectFlow {
            DIRECT_RETURN_LAG
        } else {
            Duration::ZERO
        };
        let applies = |span: &&Span| {
            span.costs.contains(&loss)
                && span.began <= period.end
                && span.ended.is_none_or(|ended| ended + lag >= period.start)
        };
        lock(&self.spans)
            .iter()
            .rfind(applies)
            .map(|span| span.fault)
    }

    /// Records what no fault explains, which ends the soak.
    pub(super) fn fail(&self, what: String) {
        let clock = |at: Instant| format!("{:.3} s", (at - self.started).as_secs_f64());
        let spans = lock(&self.spans);
        let latest: Vec<_> = (spans.iter().rev().take(3))
            .map(|span| format!("{} at {}", span.fault, clock(span.began)))
            .collect();
        let mut failure = format!("at {}: {what}", clock(Instant::now()));
        if !latest.is_empty() {
            failure += &format!(" (after {})", latest.join(", "));
        }
        let failures = &mut self.tally().failures;
        if failures.len() < MAX_FAILURES {
            failures.push(failure);
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.tally().failures.is_empty()
    }

    pub(super) fn tally(&self) -> MutexGuard<'_, Tally> {
        lock(&self.tally)
    }

    pub(super) fn take_tally(&self) -> Tally {
        std::mem::take(&mut self.tally())
    }
}

fn write_certificate() -> Result<NamedTempFile> {
    let file = NamedTempFile::with_prefix("ringway-soak-")?;
    std::fs::write(&file, crate::tls::pem()?)?;
    Ok(file)
}

/// What a fault may cost without its victims being known. A connection that Ringway has relayed
/// is never among these: it is excused only by what one of its own ends did.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Loss {
    /// A connection that has not reached a backend yet.
    NewConnection,
    Datagram,
    /// A connection or datagram of direct return, whose backend has died or may have changed.
    DirectFlow,
}

struct Span {
    fault: Fault,
    costs: &'static [Loss],
    began: Instant,
    ended: Option<Instant>,
}

/// Where everything listens. The ports are below the ephemeral range, so that none is taken by
/// chance while its backend is dead.
#[derive(Clone, Copy)]
pub(super) struct Addresses(pub(super) Ipv4Addr);

impl Addresses {
    pub(super) const BACKENDS: usize = 4;

    /// Lets several soaks run on one host.
    pub(super) fn of_this_process() -> Self {
        Self(Ipv4Addr::from_bits(0x7f80_0000 | std::process::id()))
    }

    pub(super) fn front(self) -> SocketAddr {
        (self.0, 17_900).into()
    }

    /// Leads to [`inner`](Self::inner), with a PROXY header.
    pub(super) fn outer(self) -> SocketAddr {
        (self.0, 17_901).into()
    }

    pub(super) fn inner(self) -> SocketAddr {
        (self.0, 17_902).into()
    }

    /// Comes and goes with reloads.
    pub(super) fn spare(self) -> SocketAddr {
        (self.0, 17_903).into()
    }

    pub(super) fn tls(self) -> SocketAddr {
        (self.0, 17_904).into()
    }

    pub(super) fn backend(self, index: usize) -> SocketAddr {
        (self.0, 17_910 + index as u16).into()
    }
}

#[derive(Default)]
pub(super) struct Flag(AtomicBool);

impl Flag {
    pub(super) fn get(&self) -> bool {
        self.0.load(SeqCst)
    }

    pub(super) fn set(&self, value: bool) {
        self.0.store(value, SeqCst);
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_excuses_only_its_own_cost_in_its_own_time() {
        let state = SoakState::new(Addresses::of_this_process(), vec![Mode::Proxy], TICK).unwrap();
        let (before, now) = (Instant::now(), Instant::now);
        state.during(Fault::BackendDeath, &[Loss::Datagram], || {
            state.during(Fault::Upgrade, &[], || ());
            assert!(state.explained_by(Loss::Datagram, now()..now()).is_some());
        });
        let explanation = |period| state.explained_by(Loss::Datagram, period);
        assert_eq!(explanation(before..now()), Some(Fault::BackendDeath));
        assert_eq!(explanation(before - TICK..before - TICK), None);
        assert_eq!(explanation(now() + TICK..now() + TICK), None);
        assert_eq!(state.explained_by(Loss::NewConnection, before..now()), None);
        assert_eq!(state.explained_by(Loss::DirectFlow, before..now()), None);
    }
}
