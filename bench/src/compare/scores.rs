//! From rounds to ratios and warnings.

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
    let (metric, traffic) = (spec.metric, spec.case.traffic);
    let values = |rounds: &[Round]| -> Vec<f64> {
        rounds
            .iter()
            .map(|round| metric.of(round, &traffic))
            .collect()
    };
    let merit =
        |rounds| Spread::of(values(rounds)).map_or(0.0, |it| metric.advantage(it.median, 1.0));
    let best_peer = results
        .iter()
        .filter(|(candidate, _)| candidate.is_peer())
        .max_by(|(_, a), (_, b)| merit(a).total_cmp(&merit(b)));
    let (baseline, baseline_rounds) = results
        .iter()
        .find(|(candidate, _)| Some(candidate.name.as_str()) == named)
        .or(best_peer)
        .or(results.first())?;
    let (baseline, baseline_values) = (baseline.name.clone(), values(baseline_rounds));

    let score = |(candidate, rounds): (Candidate<'_>, Vec<Round>)| {
        let values = values(&rounds);
        let pairs = values.iter().zip(&baseline_values);
        Some(Score {
            ratio: Spread::of(pairs.map(|(&value, &base)| metric.advantage(value, base)))?,
            value: Spread::of(values)?,
            settings: candidate.settings(),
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

/// A line for each proxy that had errors.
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
        let counts = [
            (
                proxy.total(|outcome| outcome.datagrams.lost),
                "datagrams were lost",
            ),
            (
                proxy.total(|outcome| outcome.datagrams.reordered),
                "datagrams were reordered",
            ),
            (
                proxy.total(|outcome| outcome.datagrams.duplicated),
                "datagrams were duplicated",
            ),
            (
                proxy.total(|outcome| outcome.missed),
                "requests never got their turn",
            ),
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
            2 * proxy
                .rounds
                .iter()
                .filter(|round| holds(&round.run))
                .count()
                >= proxy.rounds.len()
        };
        let names: Vec<_> = proxies
            .iter()
            .filter(affected)
            .map(|proxy| &*proxy.name)
            .collect();
        (!names.is_empty()).then(|| names.join(", "))
    };
    if let Some(names) = mostly(|run| run.outcome.generator_busy > SATURATED.max(run.proxy_busy()))
    {
        warnings.push(format!(
            "the generator was the limit for {names}: go by work per CPU-second, not per second"
        ));
    }
    // The kernel reports idle time in ticks, so two of those are no evidence.
    if let Some(names) =
        mostly(|run| run.usage.foreign_cpu_seconds > 0.02 + 0.15 * run.outcome.seconds)
    {
        warnings.push(format!(
            "other work took over 15% of the core from {names}; use a quiet machine"
        ));
    }
    warnings
}
