//! The state that the clients, the backends and the fault injector share.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::addresses::Addresses;
use super::fault::{Fault, Loss};
use super::flag::Flag;
use super::mode::Mode;
use super::network::{self, Network};
use super::script::ScriptTable;
use crate::report::format::{Delivered, Tally};

/// How often a waiting thread looks at the flags.
pub(super) const TICK: Duration = Duration::from_millis(40);

/// How long direct return may still use the old backends after Ringway has reported a change.
const DIRECT_RETURN_LAG: Duration = Duration::from_secs(1);

const MAX_FAILURES: usize = 20;
/// How many past faults are remembered: far more than fit in the life of a connection.
const MAX_SPANS: usize = 1024;

pub(super) struct SoakState {
    pub(super) addresses: Addresses,
    pub(super) modes: Vec<Mode>,
    /// The namespaces, if a mode is routed.
    pub(super) network: Option<Network>,
    /// The certificate, if TLS is among the modes.
    pub(super) certificate: Option<NamedTempFile>,
    pub(super) timeout: Duration,
    /// Once this is off, clients finish without pauses and start nothing new.
    pub(super) traffic_on: Flag,
    pub(super) stalling: Flag,
    pub(super) resetting: Flag,
    pub(super) scripts: ScriptTable,
    started: Instant,
    spans: Mutex<VecDeque<Span>>,
    pub(super) tally: Mutex<Tally>,
}

impl SoakState {
    /// Makes the state. If a mode is routed, this moves the calling thread to the balancer's host.
    pub(super) fn new(addresses: Addresses, modes: Vec<Mode>, timeout: Duration) -> Result<Self> {
        let has_tls = modes.contains(&Mode::Tls);
        let is_routed = modes.iter().any(|mode| mode.is_routed());
        if modes.contains(&Mode::Offload) {
            crate::netns::mount_own_bpffs()?;
        }
        Ok(Self {
            addresses,
            certificate: has_tls.then(write_certificate).transpose()?,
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

    /// Moves the calling thread to where the clients of `mode` are, and returns the address to
    /// call.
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
            Mode::Offload => network::OFFLOAD,
        })
    }

    /// Counts traffic that has arrived intact.
    pub(super) fn count(&self, mode: Mode, delivered: Delivered) {
        let mut tally = self.tally.lock();
        tally.connections += delivered.connections;
        tally.bytes += delivered.bytes;
        tally.datagrams += delivered.datagrams;
        let of_mode = tally.modes.entry(mode.to_string()).or_default();
        of_mode.connections += delivered.connections;
        of_mode.bytes += delivered.bytes;
        of_mode.datagrams += delivered.datagrams;
    }

    /// Runs `work`, and records that `fault` is active meanwhile and may cause the losses in
    /// `costs`.
    pub(super) fn during<T>(
        &self,
        fault: Fault,
        costs: &'static [Loss],
        work: impl FnOnce() -> T,
    ) -> T {
        let mut spans = self.spans.lock();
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
        // Faults nest, so the last span that has not ended belongs to this call.
        let mut spans = self.spans.lock();
        if let Some(span) = spans.iter_mut().rfind(|span| span.ended.is_none()) {
            span.ended = Some(Instant::now());
        }
        result
    }

    /// Returns a fault that was active at some time in `period` and may have caused `loss`.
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
        Some(self.spans.lock().iter().rfind(applies)?.fault)
    }

    /// Records a failure that no fault explains, which ends the soak.
    pub(super) fn fail(&self, what: String) {
        let clock = |at: Instant| format!("{:.3} s", (at - self.started).as_secs_f64());
        let spans = self.spans.lock();
        let describe = |span: &Span| format!("{} at {}", span.fault, clock(span.began));
        let latest: Vec<_> = spans.iter().rev().take(3).map(describe).collect();
        let mut failure = format!("at {}: {what}", clock(Instant::now()));
        if !latest.is_empty() {
            failure += &format!(" (after {})", latest.join(", "));
        }
        let failures = &mut self.tally.lock().failures;
        if failures.len() < MAX_FAILURES {
            failures.push(failure);
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.tally.lock().failures.is_empty()
    }
}

fn write_certificate() -> Result<NamedTempFile> {
    let file = NamedTempFile::with_prefix("ringway-soak-")?;
    std::fs::write(&file, crate::tls::pem()?)?;
    Ok(file)
}

struct Span {
    fault: Fault,
    costs: &'static [Loss],
    began: Instant,
    ended: Option<Instant>,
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
