//! The stored form of results.
//!
//! Every later release must open these files: add fields with `#[serde(default)]`, and never
//! rename or remove one. `tests/samples` holds a file of each version.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// The version of this format. It rises only when an older release could no longer read a file
/// correctly.
pub(crate) const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub(crate) struct Document {
    pub(crate) format_version: u32,
    pub(crate) bench_version: String,
    pub(crate) finished_at: String,
    pub(crate) machine: Machine,
    #[serde(flatten)]
    pub(crate) body: Body,
}

impl Document {
    pub(crate) fn new(machine: Machine, body: Body) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            bench_version: env!("CARGO_PKG_VERSION").into(),
            finished_at: format!("{:.0}", jiff::Timestamp::now()),
            machine,
            body,
        }
    }

    pub(crate) fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format_version: u32,
        }
        let Version { format_version } =
            serde_json::from_str(json).context("not the JSON of `load`, `compare` or `soak`")?;
        ensure!(
            (1..=FORMAT_VERSION).contains(&format_version),
            "it has format version {format_version}, and this release reads up to \
             {FORMAT_VERSION}; use a newer ringway-bench"
        );
        serde_json::from_str(json).context("the results are damaged")
    }
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Machine {
    pub(crate) cpu: String,
    pub(crate) cores: usize,
    pub(crate) kernel: String,
    pub(crate) congestion_control: String,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub(crate) enum Body {
    Load(Load),
    Compare(Comparison),
    Soak(Soak),
}

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Soak {
    pub(crate) seed: u64,
    pub(crate) version: String,
    pub(crate) engine: String,
    #[serde(flatten)]
    pub(crate) tally: Tally,
    pub(crate) at_start: Footprint,
    pub(crate) legs: Vec<Leg>,
}

/// The totals of a soak. The maps of counts are keyed by a fault's name.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Tally {
    pub(crate) faults: BTreeMap<String, u64>,
    /// The connections that completed intact, and their bytes.
    pub(crate) connections: u64,
    pub(crate) bytes: u64,
    pub(crate) connections_cut: BTreeMap<String, u64>,
    pub(crate) datagrams: u64,
    pub(crate) datagrams_lost: BTreeMap<String, u64>,
    /// The intact connections and echoed datagrams, by mode.
    #[serde(default)]
    pub(crate) modes: BTreeMap<String, Delivered>,
    /// The most connections and flows that were seen to be offloaded at once.
    #[serde(default)]
    pub(crate) most_offloaded: u64,
    /// The failures that no fault explains.
    pub(crate) failures: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Delivered {
    pub(crate) connections: u64,
    pub(crate) bytes: u64,
    pub(crate) datagrams: u64,
}

/// One period of a soak's traffic, and the idle time after it.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Leg {
    pub(crate) seconds: f64,
    pub(crate) pid: i32,
    pub(crate) peak: Footprint,
    pub(crate) at_rest: Footprint,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(crate) struct Footprint {
    pub(crate) descriptors: u64,
    pub(crate) memory_bytes: u64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Load {
    pub(crate) targets: Vec<String>,
    pub(crate) threads: usize,
    pub(crate) traffic: Traffic,
    pub(crate) outcome: Outcome,
    pub(crate) warnings: Vec<String>,
}

/// What the generator sends.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Traffic {
    pub(crate) kind: Kind,
    /// TCP connections or UDP flows.
    pub(crate) connections: usize,
    /// Bytes in a request or datagram; 0 for bulk.
    pub(crate) size: usize,
    pub(crate) burst: usize,
    /// Operations a second; none for a closed loop.
    pub(crate) rate: Option<u64>,
    /// Whether the proxy terminates TLS.
    #[serde(default)]
    pub(crate) tls: bool,
}

#[derive(Clone, Copy, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    RoundTrip,
    Connect,
    Bulk,
    Udp,
    Idle,
}

/// What the generator saw in one run.
#[derive(Deserialize, Serialize)]
pub(crate) struct Outcome {
    pub(crate) seconds: f64,
    pub(crate) operations: u64,
    /// Payload received and verified.
    pub(crate) bytes: u64,
    pub(crate) latency_us: Option<Latency>,
    pub(crate) errors: Errors,
    pub(crate) first_error: Option<String>,
    pub(crate) datagrams: Datagrams,
    /// Operations that were due at a fixed rate, but never got to start.
    pub(crate) missed: u64,
    /// The share of its time for which the busiest thread worked.
    pub(crate) generator_busy: f64,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Latency {
    pub(crate) p50: f64,
    pub(crate) p90: f64,
    pub(crate) p99: f64,
    pub(crate) p99_9: f64,
    pub(crate) max: f64,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(crate) struct Errors {
    pub(crate) connect: u64,
    pub(crate) closed: u64,
    pub(crate) timeout: u64,
    pub(crate) corrupt: u64,
}

impl Errors {
    pub(crate) fn total(self) -> u64 {
        let all = [self.connect, self.closed, self.timeout, self.corrupt];
        all.into_iter().fold(0, u64::saturating_add)
    }
}

impl AddAssign for Errors {
    fn add_assign(&mut self, other: Self) {
        self.connect += other.connect;
        self.closed += other.closed;
        self.timeout += other.timeout;
        self.corrupt += other.corrupt;
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Datagrams {
    pub(crate) sent: u64,
    pub(crate) lost: u64,
    pub(crate) reordered: u64,
    pub(crate) duplicated: u64,
}

impl AddAssign for Datagrams {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.lost += other.lost;
        self.reordered += other.reordered;
        self.duplicated += other.duplicated;
    }
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Comparison {
    pub(crate) arguments: Vec<String>,
    pub(crate) round_seconds: f64,
    pub(crate) seed: u64,
    pub(crate) proxy_cpu: usize,
    pub(crate) generator_cpus: Vec<usize>,
    /// The version of each proxy, by its name. A custom command has none.
    pub(crate) versions: BTreeMap<String, String>,
    pub(crate) workloads: Vec<Workload>,
    pub(crate) warnings: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Workload {
    pub(crate) name: String,
    pub(crate) title: String,
    pub(crate) traffic: Traffic,
    pub(crate) listeners: usize,
    pub(crate) metric: Metric,
    /// The proxy that ratios are taken against.
    pub(crate) baseline: String,
    pub(crate) proxies: Vec<Score>,
    pub(crate) warnings: Vec<String>,
}

/// The figure by which a workload is judged.
#[derive(Clone, Copy, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Metric {
    WorkPerCpuSecond,
    MemoryPerConnection,
    P50,
    P99,
    /// CPU per operation, as a multiple of that in a smaller control run.
    CostGrowth,
}

/// How one proxy did in one workload.
#[derive(Deserialize, Serialize)]
pub(crate) struct Score {
    pub(crate) name: String,
    pub(crate) settings: Vec<String>,
    /// The metric, over the rounds.
    pub(crate) value: Spread,
    /// The ratio to the baseline within each round, oriented so that above 1 is better.
    pub(crate) ratio: Spread,
    pub(crate) rounds: Vec<Round>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Spread {
    pub(crate) min: f64,
    pub(crate) q1: f64,
    pub(crate) median: f64,
    pub(crate) q3: f64,
    pub(crate) max: f64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Round {
    #[serde(flatten)]
    pub(crate) run: Run,
    /// The smaller case of a scaling workload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) control: Option<Run>,
}

/// One fresh proxy process under one load.
#[derive(Deserialize, Serialize)]
pub(crate) struct Run {
    pub(crate) outcome: Outcome,
    pub(crate) usage: Usage,
}

/// What the proxy used during the window.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(crate) struct Usage {
    pub(crate) cpu_seconds: f64,
    /// The part of `cpu_seconds` that the kernel spent on that core outside the proxy's tasks.
    pub(crate) deferred_cpu_seconds: f64,
    /// The rest of that core's busy time, to the nearest clock tick: other programs, the
    /// hypervisor, and interrupts that found it idle.
    pub(crate) foreign_cpu_seconds: f64,
    /// The busy time of the proxy's core and the generator's together, over veth.
    #[serde(default)]
    pub(crate) machine_cpu_seconds: Option<f64>,
    pub(crate) resident_bytes_before: u64,
    pub(crate) resident_bytes: u64,
    /// The packets on both sides of the proxy, in both directions. One that GSO has yet to cut
    /// counts once.
    #[serde(default)]
    pub(crate) packets: Option<u64>,
    /// How often the proxy's threads slept and were woken.
    #[serde(default)]
    pub(crate) wake_ups: Option<u64>,
}
