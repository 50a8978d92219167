//! The `soak` command: sends verified traffic through a real Ringway while it injects random
//! faults.
//!
//! Clients and backends are threads of this process, so both ends of a connection are known and
//! each failure can be compared with the faults that were injected.

mod addresses;
mod backend;
mod channel;
mod config;
mod fault;
mod flag;
mod injector;
mod mode;
mod network;
mod script;
mod state;
mod target;
mod tcp;
mod udp;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use fastrand::Rng;

use self::addresses::Addresses;
use self::fault::Fault;
use self::injector::FaultInjector;
use self::mode::Mode;
use self::state::SoakState;
use self::target::Target;
use crate::report::format::{Body, Document, Footprint, Leg, Soak};
use crate::report::{JsonArg, Outputs};
use crate::{Usage, host, units};

/// How much a heap may grow from fragmentation alone.
const MEMORY_ALLOWANCE: u64 = 2 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long traffic flows. A short run goes on until every fault has struck
    #[arg(long, default_value = "15m", value_parser = units::parse_nonzero_duration)]
    duration: Duration,
    /// Decides the faults, their order and the traffic [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Ringway's engine
    #[arg(long, default_value = "auto", value_parser = ["auto", "io_uring", "epoll"])]
    io: String,
    /// Ringway's forwarding threads
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=1024))]
    workers: u16,
    /// TCP clients, each with one connection at a time
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=1024))]
    connections: u16,
    /// The faults to inject, separated by commas [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    faults: Vec<Fault>,
    /// How traffic passes Ringway, separated by commas [default: all that this host allows]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    modes: Vec<Mode>,
    /// How long anything may hang before that is a failure
    #[arg(long, default_value = "30s", value_parser = parse_timeout)]
    timeout: Duration,
    /// The loopback address for Ringway and the backends [default: one made of the process id]
    #[arg(long, value_name = "IP", value_parser = parse_loopback)]
    address: Option<Ipv4Addr>,
    /// Ringway's binary [default: beside this one, else on PATH]
    #[arg(long, value_name = "PATH")]
    ringway: Option<PathBuf>,
    /// Start with this earlier Ringway, and upgrade from it under traffic before any other fault
    #[arg(long, value_name = "PATH")]
    upgrade_from: Option<PathBuf>,
    #[command(flatten)]
    output: JsonArg,
}

pub(crate) fn command(args: Args) -> Result<()> {
    let outputs = Outputs::new(args.output.json.clone(), None, None)?;
    let binary = host::given_or_find(args.ringway.as_deref(), "ringway")
        .map_err(|error| Usage(format!("{error:#}")))?;
    host::reserve_descriptors(4 * usize::from(args.connections) + 128)?;
    host::catch_interrupts()?;
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let addresses = args
        .address
        .map_or_else(Addresses::of_this_process, Addresses);
    let modes = Mode::choose(
        &args.modes,
        args.address.is_some(),
        args.upgrade_from.is_some(),
    )?;
    let machine = host::describe();
    let state = Arc::new(SoakState::new(addresses, modes, args.timeout)?);

    let config = config::at_rest(&state);
    let start = |first: Option<&Path>| {
        Target::start(
            binary.clone(),
            first,
            &args.io,
            args.workers,
            &config,
            args.timeout,
        )
    };
    let mut target = start(None)?;
    let mut soak = Soak {
        seed,
        version: target.version.clone(),
        engine: target.engine.clone(),
        at_start: target.footprint()?,
        ..Soak::default()
    };
    // Start the earlier release only now. The baseline footprint above must come from the binary
    // under test, since later footprints are compared with it.
    if let Some(earlier) = &args.upgrade_from {
        target.stop()?;
        target = start(Some(earlier))?;
    }
    eprintln!("soaking {} with --seed {seed}", soak.engine);
    let mut rng = Rng::with_seed(seed);
    let mut injector = FaultInjector::new(state.clone(), target, rng.fork())?;
    if let Err(error) = run(&args, &state, &mut injector, &mut rng, &mut soak) {
        state.fail(format!("{error:#}"));
    }
    soak.tally = std::mem::take(&mut state.tally.lock());
    let has_failed = !soak.tally.failures.is_empty();
    let log = has_failed.then(|| injector.target.keep_log());

    outputs.write(&Document::new(machine, Body::Soak(soak)))?;
    if let Some(log) = log {
        bail!("the soak failed; Ringway's log is {}", log.display());
    }
    Ok(())
}

/// Runs the legs, which are periods of traffic. After each the traffic stops, so that leaks show in
/// Ringway's idle footprint.
fn run(
    args: &Args,
    state: &SoakState,
    injector: &mut FaultInjector,
    rng: &mut Rng,
    soak: &mut Soak,
) -> Result<()> {
    let legs = (args.duration.as_secs() / 30).clamp(2, 10) as u32;
    let mut faults = match &args.faults[..] {
        [] => Fault::value_variants().to_vec(),
        chosen => chosen.to_vec(),
    };
    // A new process starts with a clean heap, which would hide a leak. So upgrades stop early, and
    // the last process has a leg to warm up in before its memory is first taken.
    let baseline_leg = (legs / 2) as usize;
    let last_upgrading_leg = (baseline_leg - 1).max(1);
    for number in 1..=legs as usize {
        let started = Instant::now();
        injector.begin_leg()?;
        under_traffic(state, args.connections, rng, || {
            if number == 1 && args.upgrade_from.is_some() {
                injector.upgrade_during_a_stall()?;
            }
            injector.inject_until(&faults, started + args.duration / legs, number == 1)
        });
        if state.has_failed() {
            return Ok(());
        }
        ensure!(!host::interrupted(), "interrupted");
        let leg = Leg {
            seconds: started.elapsed().as_secs_f64(),
            peak: std::mem::take(&mut injector.peak),
            at_rest: rest(&mut injector.target, state, soak.at_start)?,
            pid: injector.target.pid(),
        };
        eprintln!(
            "leg {number} of {legs}: {} descriptors and {} at rest",
            leg.at_rest.descriptors,
            units::bytes(leg.at_rest.memory_bytes as f64)
        );
        soak.legs.push(leg);
        check_descriptors(soak.at_start, leg.at_rest)?;
        if number == last_upgrading_leg {
            faults.retain(|&fault| fault != Fault::Upgrade);
        }
    }
    ensure!(
        !state.modes.contains(&Mode::Offload) || state.tally.lock().most_offloaded > 0,
        "nothing was offloaded"
    );
    let at_rest = |number: usize| soak.legs[number - 1].at_rest;
    check_memory(at_rest(baseline_leg), at_rest(legs as usize))?;
    injector.target.stop()
}

/// Runs `work` under traffic, then waits until every client has finished its connection or flow.
fn under_traffic(
    state: &SoakState,
    connections: u16,
    rng: &mut Rng,
    work: impl FnOnce() -> Result<()>,
) {
    state.traffic_on.set(true);
    thread::scope(|scope| {
        for index in 0..connections {
            let rng = rng.fork();
            scope.spawn(move || tcp::run_client(state, index, rng));
        }
        for _ in 0..udp::CLIENTS {
            let rng = rng.fork();
            scope.spawn(move || udp::run_client(state, rng));
        }
        if let Err(error) = work() {
            state.fail(format!("{error:#}"));
        }
        state.traffic_on.set(false);
    });
}

/// Returns Ringway's footprint once it has had time to release everything.
fn rest(target: &mut Target, state: &SoakState, at_start: Footprint) -> Result<Footprint> {
    /// Workers release their buffers after a whole idle second.
    const TRIM_DELAY: Duration = Duration::from_millis(2200);
    target.await_predecessors()?;
    target.reload(&config::at_rest(state))?;
    let started = Instant::now();
    thread::sleep(TRIM_DELAY);
    loop {
        let footprint = target.footprint()?;
        if footprint.descriptors <= at_start.descriptors || started.elapsed() > state.timeout {
            return Ok(footprint);
        }
        thread::sleep(state::TICK);
    }
}

fn check_descriptors(at_start: Footprint, at_rest: Footprint) -> Result<()> {
    let before = at_start.descriptors;
    let after = at_rest.descriptors;
    ensure!(
        after <= before,
        "descriptors are not flat: {after} at rest, and {before} at the start"
    );
    Ok(())
}

fn check_memory(halfway: Footprint, at_end: Footprint) -> Result<()> {
    ensure!(
        at_end.memory_bytes <= halfway.memory_bytes + MEMORY_ALLOWANCE,
        "memory is not flat: {} at the last rest, and {} halfway",
        units::bytes(at_end.memory_bytes as f64),
        units::bytes(halfway.memory_bytes as f64)
    );
    Ok(())
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    match units::parse_duration(text)? {
        timeout if timeout.as_secs() >= 5 => Ok(timeout),
        _ => Err("must be at least 5s, since the faults themselves hold traffic up".into()),
    }
}

fn parse_loopback(text: &str) -> Result<Ipv4Addr, String> {
    let address = text.parse().ok().filter(Ipv4Addr::is_loopback);
    address.ok_or_else(|| "expected an address in 127.0.0.0/8".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_may_wander_but_not_grow() {
        let holding = |mebibytes: u64| Footprint {
            descriptors: 20,
            memory_bytes: mebibytes << 20,
        };
        assert!(check_memory(holding(8), holding(5)).is_ok());
        assert!(check_memory(holding(8), holding(9)).is_ok());
        assert!(check_memory(holding(8), holding(11)).is_err());
    }
}
