//! Injects faults into Ringway, its backends and its clients.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::addresses::Addresses;
use super::backend::Backend;
use super::config::{self, Weights};
use super::fault::{Fault, Loss};
use super::flag::Flag;
use super::mode::Mode;
use super::state::{SoakState, TICK};
use super::target::Target;
use crate::host;
use crate::report::format::Footprint;

pub(super) struct FaultInjector {
    pub(super) target: Target,
    state: Arc<SoakState>,
    backends: Vec<Backend>,
    /// The servers on each backend's own host, if there are such hosts.
    routed_backends: Vec<Vec<Backend>>,
    /// The backend that the present file leaves out.
    left_out: Option<usize>,
    /// The direct-return weights in the present file. `None` while the idle configuration is
    /// loaded.
    weights: Option<Weights>,
    pub(super) peak: Footprint,
    rng: Rng,
}

impl FaultInjector {
    pub(super) fn new(state: Arc<SoakState>, target: Target, rng: Rng) -> Result<Self> {
        let backends = (0..Addresses::BACKENDS).map(|index| Backend::on_loopback(&state, index));
        let routed = (0..Addresses::BACKENDS).map(|index| Backend::on_own_host(&state, index));
        Ok(Self {
            target,
            backends: backends.collect::<Result<_>>()?,
            routed_backends: routed.collect::<Result<_>>()?,
            state,
            left_out: None,
            weights: None,
            peak: Footprint::default(),
            rng,
        })
    }

    /// Injects `faults` in shuffled rounds until `deadline`. With `each`, every fault is injected
    /// at least once.
    pub(super) fn inject_until(
        &mut self,
        faults: &[Fault],
        deadline: Instant,
        each: bool,
    ) -> Result<()> {
        // With its own generator, a leg's faults depend on the seed alone, and not on how many the
        // previous leg had time for.
        let next_leg = self.rng.fork();
        let mut owed = if each { faults.len() } else { 0 };
        let mut deck = Vec::new();
        while (owed > 0 || Instant::now() < deadline)
            && !self.state.has_failed()
            && !host::interrupted()
        {
            self.pause(100, 500)?;
            if self.state.modes.contains(&Mode::Offload) {
                let offloaded = self.target.offloaded()?;
                let tally = &mut self.state.tally.lock();
                tally.most_offloaded = tally.most_offloaded.max(offloaded);
            }
            if deck.is_empty() {
                deck = faults.to_vec();
                self.rng.shuffle(&mut deck);
            }
            if let Some(fault) = deck.pop() {
                self.inject(fault, faults)?;
            }
            owed = owed.saturating_sub(1);
        }
        self.rng = next_leg;
        Ok(())
    }

    /// Replaces the idle configuration with one for use under traffic.
    pub(super) fn begin_leg(&mut self) -> Result<()> {
        self.weights = None;
        self.reconfigure()
    }

    /// Reloads Ringway with another valid configuration.
    fn reconfigure(&mut self) -> Result<()> {
        let left_out =
            Some(self.rng.usize(..2 * Addresses::BACKENDS)).filter(|&it| it < Addresses::BACKENDS);
        // Most reloads keep the direct-return backends, and must then lose none of their traffic.
        let weights = match self.weights {
            Some(weights) if self.rng.u8(..4) > 0 => weights,
            _ => std::array::from_fn(|index| {
                if Some(index) == left_out {
                    0
                } else {
                    self.rng.u8(1..=4)
                }
            }),
        };
        let file = config::varied(&self.state, left_out, weights, &mut self.rng);
        // A UDP flow that moves off a removed backend loses the replies that are in flight.
        let removes = left_out.is_some() && left_out != self.left_out;
        let moves = self.weights.replace(weights) != Some(weights);
        let costs: &[_] = match (removes, moves) {
            (true, true) => &[Loss::Datagram, Loss::DirectFlow],
            (true, false) => &[Loss::Datagram],
            (false, true) => &[Loss::DirectFlow],
            (false, false) => &[],
        };
        self.left_out = left_out;
        self.state.clone().during(Fault::Reload, costs, || {
            self.target.reload(&file)?;
            // Skip the wait while a backend is dead. `kill_routed` waits once it has restarted the
            // backend.
            if moves && !self.routed_backends.iter().any(Vec::is_empty) {
                self.await_direct_return()?;
            }
            thread::sleep(TICK);
            Ok(())
        })
    }

    /// Lets traffic build up, then upgrades while Ringway holds bytes for readers that have
    /// stopped.
    pub(super) fn upgrade_during_a_stall(&mut self) -> Result<()> {
        self.pause(1000, 1500)?;
        self.state.stalling.set(true);
        let result = self
            .pause(300, 500)
            .and_then(|()| self.inject(Fault::Upgrade, &[]));
        self.state.stalling.set(false);
        result
    }

    /// Injects one fault. During a lasting fault, one of `others` may be injected too.
    fn inject(&mut self, fault: Fault, others: &[Fault]) -> Result<()> {
        let state = self.state.clone();
        *state
            .tally
            .lock()
            .faults
            .entry(fault.to_string())
            .or_default() += 1;
        match fault {
            Fault::Reload if self.rng.u8(..5) == 0 => {
                state.during(fault, &[], || self.target.expect_refusal("[listener.half"))
            }
            Fault::Reload => self.reconfigure(),
            Fault::Upgrade => state.during(fault, &[], || self.target.upgrade()),
            Fault::BackendDeath if state.network.is_some() && self.rng.bool() => {
                state.during(fault, &[Loss::Datagram, Loss::DirectFlow], || {
                    self.kill_routed(others)
                })
            }
            Fault::BackendDeath => state.during(fault, &[Loss::Datagram], || self.kill(others)),
            Fault::Resets => state.during(fault, &[], || {
                self.set_for_a_while(&state.resetting, others)
            }),
            Fault::Stalls => {
                state.during(fault, &[], || self.set_for_a_while(&state.stalling, others))
            }
            Fault::Descriptors => {
                let costs = &[Loss::NewConnection, Loss::Datagram];
                state.during(fault, costs, || self.limit_descriptors())
            }
        }
    }

    fn set_for_a_while(&mut self, flag: &Flag, others: &[Fault]) -> Result<()> {
        flag.set(true);
        let result = self.hold_fault(others);
        flag.set(false);
        result
    }

    fn kill(&mut self, others: &[Fault]) -> Result<()> {
        let index = self.rng.usize(..Addresses::BACKENDS);
        // The connections in its accept queue die with it. Later clients must get another backend.
        let costs = &[Loss::NewConnection];
        self.state
            .during(Fault::BackendDeath, costs, || self.backends[index].kill());
        self.hold_fault(others)?;
        self.backends[index] = Backend::on_loopback(&self.state, index)?;
        self.await_recovery()
    }

    fn kill_routed(&mut self, others: &[Fault]) -> Result<()> {
        let index = self.rng.usize(..Addresses::BACKENDS);
        let servers = &mut self.routed_backends[index];
        let costs = &[Loss::NewConnection];
        self.state
            .during(Fault::BackendDeath, costs, || servers.clear());
        self.hold_fault(others)?;
        self.routed_backends[index] = Backend::on_own_host(&self.state, index)?;
        self.await_recovery()?;
        self.await_direct_return()
    }

    /// Waits until direct return uses every backend. A backend joins only after its first check,
    /// and flows keep moving until nftables has been updated.
    fn await_direct_return(&self) -> Result<()> {
        if !self.state.modes.contains(&Mode::DirectReturn) {
            return Ok(());
        }
        let started = Instant::now();
        while self.target.has_unchecked_backend("direct")? {
            ensure!(
                started.elapsed() < self.state.timeout,
                "a backend of direct return does not come up"
            );
            thread::sleep(TICK);
        }
        self.target.settle_host_state()
    }

    fn await_recovery(&mut self) -> Result<()> {
        let revived = Instant::now();
        while !self.target.has_all_backends_up()? {
            ensure!(
                revived.elapsed() < self.state.timeout,
                "a backend that came back is still not used"
            );
            thread::sleep(TICK);
        }
        self.target.catch_up()
    }

    fn limit_descriptors(&mut self) -> Result<()> {
        /// Ringway reads its limit once a second.
        const LIMIT_POLL_DELAY: Duration = Duration::from_millis(1100);
        let open = self.target.footprint()?.descriptors;
        let limit = open * self.rng.u64(50..=100) / 100;
        let former = self.target.limit_descriptors(Some(limit))?;
        self.pause(200, 1200)?;
        self.target.limit_descriptors(former)?;
        thread::sleep(LIMIT_POLL_DELAY);
        self.target.catch_up()
    }

    fn hold_fault(&mut self, others: &[Fault]) -> Result<()> {
        self.pause(100, 500)?;
        let brief = [Fault::Reload, Fault::Upgrade][self.rng.usize(..2)];
        if others.contains(&brief) {
            self.inject(brief, &[])?;
        }
        self.pause(0, 200)
    }

    /// Lets the traffic run for a random number of milliseconds, then samples Ringway's footprint.
    fn pause(&mut self, least: u64, most: u64) -> Result<()> {
        thread::sleep(Duration::from_millis(self.rng.u64(least..=most)));
        self.target.check_running()?;
        let now = self.target.footprint()?;
        self.peak.descriptors = self.peak.descriptors.max(now.descriptors);
        self.peak.memory_bytes = self.peak.memory_bytes.max(now.memory_bytes);
        Ok(())
    }
}
