//! Turns the rounds of a workload into ratios and warnings.

use super::proxy::Candidate;
use super::workload::Spec;
use crate::report::figures::SATURATED;
use crate::report::format::{Kind, Round, Run, Score, Spread, Workload};

/// Takes every proxy's ratio to the baseline within each round. The baseline is the one named,
/// or else the peer with the best median, or else the first. Taking each round's best peer
/// instead would count the peers' luck against everyone else.
pub(super) fn rank(
    spec: &Spec,
    results: Vec<(Candidate<'_>, Vec<Round>)>,
    named: Option<&str>,
) -> Option<Workload> {
    let metric = spec.metric;
    let traffic = spec.case.traffic;
    let values = |rounds: &[Round]| -> Vec<f64> {
        let value = |round| metric.of(round, &traffic);
        rounds.iter().map(value).collect()
    };
    let merit =
        |rounds| Spread::of(values(rounds)).map_or(0.0, |it| metric.advantage(it.median, 1.0));
    let best_peer = results
        .iter()
        .filter(|(candidate, _)| candidate.proxy.is_peer())
        .max_by(|(_, a), (_, b)| merit(a).total_cmp(&merit(b)));
    let (baseline, baseline_rounds) = results
        .iter()
        .find(|(candidate, _)| Some(candidate.name.as_str()) == named)
        .or(best_peer)
        .or(results.first())?;
    let baseline = baseline.name.clone();
    let baseline_values = values(baseline_rounds);

    let score = |(candidate, rounds): (Candidate<'_>, Vec<Round>)| {
        let values = values(&rounds);
        let pairs = values.iter().zip(&baseline_values);
        Some(Score {
            ratio: Spread::of(pairs.map(|(&value, &base)| metric.advantage(value, base)))?,
            value: Spread::of(values)?,
            settings: candidate.proxy.settings(&candidate.tuning),
            name: candidate.name,
            rounds,
        })
    };
    let proxies: Vec<_> = results.into_iter().filter_map(score).collect();
    Some(Workload {
        name: spec.name.into(),
        title: match traffic.rate {
            Some(rate) => format!("{} ({rate}/s)", spec.title),
            None => spec.title.into(),
        },
        traffic,
        listeners: spec.case.listeners,
        metric,
        baseline,
        warnings: warnings(traffic.kind, &proxies),
        proxies,
    })
}

/// Returns a message for each proxy that had errors.
pub(super) fn failures(workload: &Workload) -> impl Iterator<Item = String> {
    let errors = workload.proxies.iter().filter_map(errors);
    errors.map(|errors| format!("{}: {errors}", workload.name))
}

fn errors(proxy: &Score) -> Option<String> {
    let mut runs = proxy.rounds.iter().flat_map(Round::runs);
    let first = runs.find_map(|run| run.outcome.first_error.as_ref())?;
    let count = proxy.total(|outcome| outcome.errors.total());
    Some(format!(
        "{} had {count} errors, the first being {first}",
        proxy.name
    ))
}

fn warnings(kind: Kind, proxies: &[Score]) -> Vec<String> {
    let mut warnings: Vec<_> = proxies.iter().filter_map(errors).collect();
    for proxy in proxies {
        let lost = proxy.total(|outcome| outcome.datagrams.lost);
        let reordered = proxy.total(|outcome| outcome.datagrams.reordered);
        let duplicated = proxy.total(|outcome| outcome.datagrams.duplicated);
        let missed = proxy.total(|outcome| outcome.missed);
        let counts = [
            (lost, "datagrams were lost"),
            (reordered, "datagrams were reordered"),
            (duplicated, "datagrams were duplicated"),
            (missed, "requests never got their turn"),
        ];
        for (count, what) in counts.into_iter().filter(|(count, _)| *count > 0) {
            warnings.push(format!("with {}, {count} {what}", proxy.name));
        }
    }
    if kind == Kind::Idle {
        return warnings;
    }
    let mostly = |holds: fn(&Run) -> bool| {
        let affected = |proxy: &&Score| {
            let rounds = proxy.rounds.iter().filter(|round| holds(&round.run));
            2 * rounds.count() >= proxy.rounds.len()
        };
        let affected = proxies.iter().filter(affected);
        let names: Vec<_> = affected.map(|proxy| &*proxy.name).collect();
        (!names.is_empty()).then(|| names.join(", "))
    };
    if let Some(names) = mostly(|run| run.outcome.generator_busy > SATURATED.max(run.proxy_busy()))
    {
        warnings.push(format!(
            "the generator was the limit for {names}: go by work per CPU-second, not per second"
        ));
    }
    // The kernel reports idle time in 10 ms ticks, so two ticks may be rounding.
    if let Some(names) =
        mostly(|run| run.usage.foreign_cpu_seconds > 0.02 + 0.15 * run.outcome.seconds)
    {
        warnings.push(format!(
            "other work took over 15% of the core from {names}; use a quiet machine"
        ));
    }
    warnings
}
