//! The `compare` command: proxies take turns on one core, under the same load.

mod candidates;
mod meter;
mod network;
mod process;
mod proxy;
mod scores;
mod spinner;
mod testbed;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::candidates::Candidates;
use self::proxy::Candidate;
use self::testbed::{Cores, Testbed, Topology};
use self::workload::Spec;
use crate::report::format::{Body, Comparison, Document, Kind, Metric, Round, Spread, Workload};
use crate::report::{JsonArg, Outputs};
use crate::units::{parse_duration, parse_nonzero_duration};
use crate::{Usage, host};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The workloads to run, separated by commas [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = workload_names())]
    workloads: Vec<String>,
    /// Rounds of each workload, in which every proxy runs once; `idle` takes at most 3
    #[arg(long, default_value_t = 25, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long each proxy is measured in a round
    #[arg(long, default_value = "500ms", value_parser = parse_nonzero_duration)]
    duration: Duration,
    /// How long it runs unmeasured before that, once every connection is up
    #[arg(long, default_value = "100ms", value_parser = parse_duration)]
    warmup: Duration,
    /// Decides the order within each round [default: random]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    json: JsonArg,
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "ringway-bench.html")]
    html: PathBuf,
    /// Also write the summary plot on its own
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// The core for the proxies [default: the last]
    #[arg(long, value_name = "CPU")]
    proxy_cpu: Option<usize>,
    /// The cores for generator and backend, a thread on each [default: up to 3 others]
    #[arg(long, value_name = "CPUS", value_delimiter = ',')]
    generator_cpus: Vec<usize>,
    /// Put generator, proxy and backend in three network namespaces, joined by veth with an MTU of
    /// 1500, and count all the work of the proxy's core; needs root
    #[arg(long)]
    veth: bool,
    #[command(flatten)]
    proxies: candidates::Args,
}

impl Args {
    fn topology(&self) -> Topology {
        if self.proxies.direct_return {
            Topology::Routed
        } else if self.veth {
            Topology::Veth
        } else {
            Topology::Loopback
        }
    }
}

pub(crate) fn command(args: Args) -> Result<()> {
    let machine = host::describe();
    let mut cores = Cores::choose(args.proxy_cpu, &args.generator_cpus)?;
    let mut warnings = Vec::new();
    let proxies = Candidates::new(&args.proxies, args.veth, &mut warnings)?;
    let outputs = Outputs::new(
        args.json.json.clone(),
        Some(args.html.clone()),
        args.svg.clone(),
    )?;
    if args.proxies.direct_return {
        cores.generator = vec![cores.proxy];
        warnings.push(
            "CPU time and memory are those of client, balancer and backend together, on one core; \
             the balancers alone differ by more than these ratios"
                .into(),
        );
    } else if cores.generator.contains(&cores.proxy) {
        warnings
            .push("the proxy shared its core with the generator, which spoils every figure".into());
    }
    let specs = choose_workloads(&args, &proxies, &mut warnings)?;
    let has_bulk = specs
        .iter()
        .any(|spec| spec.case.traffic.kind == Kind::Bulk);
    let is_loopback = args.topology() == Topology::Loopback;
    if has_bulk && is_loopback && machine.congestion_control.starts_with("bbr") {
        warnings.push(
            "BBR sends bulk from timers, whose work on an idle core is charged to no proxy; \
             docs/bench.md shows how to run without it"
                .into(),
        );
    }
    host::catch_interrupts()?;
    // The proxies inherit this affinity, and the meter must run on their core.
    host::pin_thread(cores.proxy)?;

    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let runs = specs
        .iter()
        .map(|spec| rounds(&args, spec) * proxies.for_workload(spec).len());
    let mut run = CompareRun {
        args: &args,
        proxies: &proxies,
        cores: &cores,
        order: fastrand::Rng::with_seed(seed),
        progress: ProgressBar::new(runs.sum::<usize>() as u64)
            .with_style(ProgressStyle::with_template(
                "{bar:30} {eta:>3} left  {msg}",
            )?)
            .with_finish(ProgressFinish::AndClear),
        failures: Vec::new(),
    };
    let mut workloads = Vec::new();
    for spec in specs.into_iter().take_while(|_| !host::interrupted()) {
        match run.run(spec) {
            Ok(workload) => workloads.extend(workload),
            Err(error) => run.failures.push(format!("{}: {error:#}", spec.name)),
        }
    }
    run.progress.finish_and_clear();
    let mut failures = run.failures;
    if host::interrupted() {
        failures.push("interrupted; only whole rounds are reported".into());
    }
    ensure!(
        !workloads.is_empty(),
        "nothing was measured: {}",
        failures.join("\n")
    );

    warnings.extend(failures.iter().cloned());
    failures.extend(workloads.iter().flat_map(scores::failures));
    let arguments = std::env::args_os().skip(1);
    let comparison = Comparison {
        arguments: arguments
            .map(|argument| argument.to_string_lossy().into())
            .collect(),
        round_seconds: args.duration.as_secs_f64(),
        seed,
        proxy_cpu: cores.proxy,
        generator_cpus: cores.generator,
        versions: proxies.versions,
        workloads,
        warnings,
    };
    outputs.write(&Document::new(machine, Body::Compare(comparison)))?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

struct CompareRun<'a> {
    args: &'a Args,
    proxies: &'a Candidates,
    cores: &'a Cores,
    order: fastrand::Rng,
    progress: ProgressBar,
    /// The runs that failed. The comparison continues without them.
    failures: Vec<String>,
}

impl CompareRun<'_> {
    fn run(&mut self, mut spec: Spec) -> Result<Option<Workload>> {
        let Args {
            warmup, duration, ..
        } = *self.args;
        let testbed = Testbed::new(&spec, self.cores, warmup, duration, self.args.topology())?;
        let candidates = self.proxies.for_workload(&spec);
        if spec.at_half_rate {
            self.progress
                .set_message(format!("{}: finding the top rate", spec.name));
            let top = self.top_rate(&testbed, &spec, &candidates)?;
            spec.case.traffic.rate = Some((top / 2.0).max(1.0) as u64);
        }
        if spec.case.traffic.kind == Kind::Connect {
            // Every run reuses the same ports, and so the same TIME_WAIT entries. This unmeasured
            // run creates them, so that the first measured run has no advantage.
            _ = testbed.run(&candidates[0], &spec.case);
        }

        let mut results: Vec<_> = candidates
            .into_iter()
            .map(|candidate| (candidate, Vec::new()))
            .collect();
        let mut order: Vec<_> = (0..results.len()).collect();
        'rounds: for number in 0..rounds(self.args, &spec) {
            self.order.shuffle(&mut order);
            for index in order.clone() {
                let (candidate, rounds) = &mut results[index];
                let label = format!("{}: {}", spec.name, candidate.name);
                self.progress.set_message(label.clone());
                let round = self.round(&testbed, &spec, candidate);
                self.progress.inc(1);
                match round {
                    _ if host::interrupted() => {
                        for (_, rounds) in &mut results {
                            rounds.truncate(number);
                        }
                        break 'rounds;
                    }
                    Ok(round) => rounds.push(round),
                    Err(error) => {
                        let failure = format!("{label} dropped out: {error:#}");
                        self.failures.push(failure);
                        rounds.clear();
                        order.retain(|&other| other != index);
                    }
                }
            }
        }
        results.retain(|(_, rounds)| !rounds.is_empty());
        let baseline = self.proxies.baseline.as_deref();
        Ok(scores::rank(&spec, results, baseline))
    }

    fn round(
        &mut self,
        testbed: &Testbed<'_>,
        spec: &Spec,
        candidate: &Candidate<'_>,
    ) -> Result<Round> {
        let run_control = || {
            spec.control
                .map(|case| testbed.run(candidate, &case))
                .transpose()
        };
        let early = self.order.bool().then(run_control).transpose()?;
        let run = testbed.run(candidate, &spec.case)?;
        let control = early.map_or_else(run_control, Ok)?;
        Ok(Round { run, control })
    }

    /// Finds the best median rate of three closed-loop runs among the third-party proxies, or among
    /// all candidates if there are none.
    fn top_rate(
        &self,
        testbed: &Testbed<'_>,
        spec: &Spec,
        candidates: &[Candidate<'_>],
    ) -> Result<f64> {
        let any_peer = candidates.iter().any(|it| it.proxy.is_peer());
        let mut top = 0.0;
        for candidate in candidates
            .iter()
            .filter(|it| it.proxy.is_peer() || !any_peer)
        {
            let rate = |_| {
                let run = testbed.run(candidate, &spec.case)?;
                Ok(run.outcome.throughput(spec.case.traffic.kind))
            };
            let rates: Result<Vec<_>> = (0..self.args.rounds.min(3)).map(rate).collect();
            let rates =
                rates.with_context(|| format!("cannot find the top rate of {}", candidate.name))?;
            top = Spread::of(rates).map_or(top, |rates| rates.median.max(top));
        }
        Ok(top)
    }
}

fn workload_names() -> PossibleValuesParser {
    workload::ALL
        .map(|spec| PossibleValue::new(spec.name).help(spec.title))
        .into()
}

fn choose_workloads(
    args: &Args,
    proxies: &Candidates,
    warnings: &mut Vec<String>,
) -> Result<Vec<Spec>> {
    let mut specs = Vec::new();
    for spec in workload::ALL {
        let named = args.workloads.iter().any(|name| name == spec.name);
        if !named && !args.workloads.is_empty() {
            continue;
        }
        if args.proxies.direct_return
            && (spec.metric != Metric::WorkPerCpuSecond || spec.case.traffic.tls)
        {
            let obstacle = "--direct-return measures only work per CPU-second, without TLS";
            ensure!(!named, Usage(format!("{}: {obstacle}", spec.name)));
            continue;
        }
        let obstacle = if proxies.for_workload(&spec).is_empty() {
            Some("none of these proxies can run it; see --command in --help".into())
        } else {
            testbed::reserve_descriptors(&spec)
                .and_then(|()| spec.case.traffic.tls.then(crate::tls::pem).transpose())
                .err()
                .map(|error| error.to_string())
        };
        match obstacle {
            None => specs.push(spec),
            Some(obstacle) if named => bail!(Usage(format!("{}: {obstacle}", spec.name))),
            Some(obstacle) => warnings.push(format!("{} was left out: {obstacle}", spec.name)),
        }
    }
    Ok(specs)
}

fn rounds(args: &Args, spec: &Spec) -> usize {
    match spec.case.traffic.kind {
        // Memory hardly varies, and opening the connections is slow.
        Kind::Idle => args.rounds.min(3).into(),
        _ => args.rounds.into(),
    }
}
