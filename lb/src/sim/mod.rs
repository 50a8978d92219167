//! Real workers on a simulated kernel, with everything that can go wrong drawn from a seed.
//!
//! The kernel checks every call as it is made: each byte against the stream it belongs to, each FIN
//! and reset against what the other peer did, each descriptor and token against their rules.
//!
//! `SIM_SEED=7 cargo test -p ringway-lb sim` replays one run; `SIM_SEEDS=100000` searches longer.

mod datagram;
mod engine;
mod handover;
mod kernel;
mod scenario;
mod stream;

use self::scenario::Scenario;

const DEFAULT_SEEDS: u64 = 600;

#[test]
fn seeded_runs_keep_every_invariant() {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect(name))
    };
    let seeds = match number("SIM_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("SIM_SEEDS").unwrap_or(DEFAULT_SEEDS),
    };
    let replaying = seeds.end - seeds.start == 1;
    let mut seen = std::collections::BTreeSet::new();
    for seed in seeds {
        match std::panic::catch_unwind(|| Scenario::new(seed).run()) {
            Ok(outcome) => seen.extend(outcome.seen),
            Err(_) => panic!("replay this failure with SIM_SEED={seed}"),
        }
    }
    // A fault that is never injected proves nothing.
    for event in kernel::EVENTS.iter().filter(|_| !replaying) {
        assert!(seen.contains(event), "no run had: {event}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let trace = |seed| Scenario::new(seed).run().trace;
    for seed in 0..10 {
        assert_eq!(trace(seed), trace(seed));
    }
    assert_ne!(trace(1), trace(2));
}
